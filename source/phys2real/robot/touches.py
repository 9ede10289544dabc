"""Calibration from touches: the rod is guided against the object at marked spots, in several places on the table.

Each touch says that the rod's surface lies on the object's outline. That ties the tracker to the robot and the marker
to the object at once, with no marker on the arm and no motion under power.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import Pose, to_object_frame
from phys2real.objects.model import PushObject
from phys2real.robot.calibration import Locator
from phys2real.robot.cell import Cell
from phys2real.robot.frames import transform, yaw_of
from phys2real.robot.messages import Touch

SPOTS = 4
MAX_RMS_GAP, MAX_GAP, MAX_SLIP, MAX_MISFIT = 0.0015, 0.003, 0.03, 0.003
"""A fit is poor beyond these [m]: gaps between rod and object, a touch's distance from its spot, and the marker's
departure from sliding in one plane."""
MIN_SPREAD = 0.04
"""Standard deviation of the object's places, across their narrowest direction [m]."""
MAX_LEAN = math.radians(8)
_SIGMA = {"gap": 0.0005, "slip": 0.02, "misfit": 0.0005, "tilt": 0.01}


def touch_spots(obj: PushObject, rod_radius: float) -> Array:
    """Where the rod's axis should stand (SPOTS, 2): away from corners, and so as to pin the pose down best."""
    path = shapely.Polygon(obj.outline).buffer(rod_radius).exterior
    distances = np.linspace(0, path.length, 240, endpoint=False)
    before, here, after = (
        shapely.get_coordinates(path.interpolate((distances + shift) % path.length)) for shift in (-0.012, 0, 0.012)
    )
    along = (after - before) / np.linalg.norm(after - before, axis=1, keepdims=True)
    bend = np.linalg.norm(before + after - 2 * here, axis=1)
    # What a touch measures of a shift and a turn of the object, and of an error in the rod's size. With that last
    # column the spots come to oppose each other, so that such an error shows in the gaps and does not shift the fit.
    rows = np.column_stack([along[:, 1], -along[:, 0], (here * along).sum(axis=1) / obj.radius, np.ones(len(here))])
    is_straight = bend <= max(0.001, float(np.median(bend)))
    chosen = list(range(0, len(here), len(here) // SPOTS))
    for _ in range(5 * SPOTS):  # swap the oldest for the one that adds most to the rest
        chosen.pop(0)
        unknown = np.linalg.inv(rows[chosen].T @ rows[chosen] + 0.01 * np.eye(4))
        chosen.append(int(np.argmax(is_straight * np.einsum("ni,ij,nj->n", rows, unknown, rows))))
    return here[sorted(chosen)]


def places(cell: Cell, obj: PushObject) -> dict[str, Pose]:
    """Four poses that span the workspace, with room for the rod all around."""
    space = cell.workspace
    middle, bearing = (space.inner + space.outer) / 2, min(0.6, 0.6 * space.half_angle)
    spread = max((space.outer - space.inner) / 2 - obj.radius, 0.07)
    corners = {"near left": (-1, 1), "far left": (1, 1), "far right": (1, -1), "near right": (-1, -1)}
    # The yaw changes only from side to side, or a marker far from the object's origin could undo the spread.
    return {
        name: (
            (middle + out * spread) * math.cos(bearing),
            (middle + out * spread) * math.sin(left * bearing),
            0.0 if left > 0 else math.pi,
        )
        for name, (out, left) in corners.items()
    }


def lean(touch: Touch) -> float:
    return math.acos(min(-touch.robot_from_tip[2, 2], 1.0))


@dataclass(frozen=True)
class Fit:
    robot_from_tracker: Array
    object_from_marker: Array
    table_height: float
    table_heights: Array
    """As each touch found it. This and the rest have one entry for each touch [m]."""
    gaps: Array
    slips: Array
    misfits: Array

    @property
    def rms_gap(self) -> float:
        return math.sqrt(np.mean(self.gaps**2))

    @property
    def badness(self) -> Array:
        """Of each touch. Above 1 is poor."""
        return np.max([np.abs(self.gaps) / MAX_GAP, self.slips / MAX_SLIP, self.misfits / MAX_MISFIT], axis=0)

    @property
    def is_good(self) -> bool:
        return bool(self.rms_gap <= MAX_RMS_GAP and self.badness.max() <= 1)


def _levelled_guess(touches: Sequence[Touch], spots: Array, marker_z: float, height: float) -> tuple[Array, Array]:
    """Both transforms, as if every touch were exactly on its spot. That is linear in complex numbers."""
    markers = np.array([touch.sighting.tracker_from_marker for touch in touches])
    tips = np.array([touch.robot_from_tip[:2, 3] for touch in touches])
    centre = markers[:, :3, 3].mean(axis=0)
    _, spreads, axes = np.linalg.svd(markers[:, :3, 3] - centre)
    if not MIN_SPREAD <= spreads[1] / math.sqrt(len(touches)) <= 1.0:
        raise InputError(
            f"The object's places spread over {spreads[1] / math.sqrt(len(touches)):.3g} m across. "
            "Put it in four corners of the workspace, and check that the tracker reports metres."
        )
    guesses = []
    for up in (axes[2], -axes[2]):  # the wrong one mirrors the table, and fits badly
        level = transform((0, 0, marker_z), Rotation.from_matrix([axes[0], np.cross(up, axes[0]), up]))
        level = level @ transform(-centre)
        levelled = level @ markers
        first = transform((0, 0, 0), Rotation.from_matrix(levelled[0, :3, :3]))
        heading = np.exp(1j * np.array([yaw_of(marker @ first.T) for marker in levelled]))
        terms = np.column_stack(
            [levelled[:, :2, 3] @ (1, 1j), np.ones(len(tips)), heading, heading * (spots @ (1, 1j))]
        )
        turn, shift, offset, object_turn = solution = np.linalg.lstsq(terms, tips @ (1, 1j))[0]
        marker = -offset / object_turn
        on_object = Rotation.from_euler("z", np.angle(turn / object_turn))
        guesses.append(
            (
                np.linalg.norm(terms @ solution - tips @ (1, 1j)),
                transform((shift.real, shift.imag, 0), Rotation.from_euler("z", np.angle(turn))) @ level,
                transform((marker.real, marker.imag, height), on_object) @ first,
            )
        )
    return min(guesses, key=lambda guess: guess[0])[1:]


def fit_touches(touches: Sequence[Touch], spots: Array, obj: PushObject, rod_radius: float) -> Fit:
    """`spots` (n, 2) is where each touch was meant to be. The marker is taken to be level with the object's top."""
    tips = np.array([touch.robot_from_tip for touch in touches])
    heights = tips[:, 2, 3] - rod_radius * np.sin([lean(touch) for touch in touches])
    table_height = float(np.median(heights))
    # A leaning rod meets the object at its foot or at the object's top edge, whichever is nearer.
    axes = np.stack([tips[:, :2, 3], tips[:, :2, 3] + obj.height * tips[:, :2, 2] / tips[:, 2:3, 2]], axis=1)
    tracker, marker = _levelled_guess(touches, spots, table_height + obj.height, obj.height)

    def unpack(change: Array) -> tuple[Array, Array]:
        moved = transform(marker[:3, 3] + (*change[6:8], 0), Rotation.from_rotvec(change[8:]))
        moved[:3, :3] = moved[:3, :3] @ marker[:3, :3]
        return transform(change[:3], Rotation.from_rotvec(change[3:6])) @ tracker, moved

    def errors(change: Array) -> dict[str, Array]:
        locator = Locator(*unpack(change), table_height)
        placements = [locator.place(touch.sighting) for touch in touches]
        rods = np.array(
            [to_object_frame(axis, placement.pose) for axis, placement in zip(axes, placements, strict=True)]
        )
        distances = signed_distance(obj.outline, rods).distance
        return {
            "gap": distances.min(axis=1, keepdims=True) - rod_radius,
            "slip": rods[:, 0] - spots,
            "misfit": np.array([placement.misfit for placement in placements]),
            "tilt": np.array([placement.up[:2] for placement in placements]),
        }

    def weighted(change: Array) -> Array:
        return np.concatenate([error.ravel() / _SIGMA[name] for name, error in errors(change).items()])

    # The robust loss leaves a bad touch with its own error, so that it can be named and repeated.
    change = least_squares(weighted, np.zeros(11), x_scale=0.01, loss="soft_l1", f_scale=2.0, max_nfev=100).x
    left = errors(change)
    slips, misfits = np.linalg.norm(left["slip"], axis=1), np.abs(left["misfit"]).max(axis=1)
    return Fit(*unpack(change), table_height, heights, left["gap"][:, 0], slips, misfits)
