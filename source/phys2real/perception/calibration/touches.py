"""Extrinsic calibration of a marker tracker, from touches of the pusher against the object.

The operator guides the pusher against marked spots of the object, at several places on the table. Each touch constrains
the pusher's surface to lie on the object's outline. Robust nonlinear least squares then gives the tracker's pose in the
base frame and the marker's pose on the object together. No marker on the arm is needed, and the arm never moves under
power.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import dot, to_object_frame
from phys2real.geometry.transforms import planar_transform, transform, yaw_of
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher, PusherShape
from phys2real.perception.calibration.locator import Locator
from phys2real.perception.observations import TablePlane, fit_table
from phys2real.perception.trackers.interface import Detection

MAX_RMS_GAP = 0.0015
"""A good fit leaves gaps between pusher and object of at most this RMS [m]."""
MAX_GAP = 0.003
"""A good fit leaves no single gap larger than this [m]."""
MAX_SLIP = 0.03
"""In a good fit, no touch is farther than this from its intended spot [m]."""
MAX_MISFIT = 0.003
"""In a good fit, the marker stays this near the plane in which it slides [m]."""
MIN_SPREAD = 0.04
"""The marker's positions must have this standard deviation along their narrower direction [m]."""
MAX_SPREAD = 1.0
"""A larger standard deviation than this means that the tracker does not report metres."""
_FOOTPRINT_POINTS = 64


@dataclass(frozen=True)
class Touch:
    """One touch: the pose of the pusher's tip and the tracker's measurement, averaged while both were at rest."""

    robot_from_tip: Array
    detection: Detection

    @property
    def lean(self) -> float:
        """The angle between the pusher's axis and the vertical [rad]."""
        return math.acos(min(-self.robot_from_tip[2, 2], 1.0))


@dataclass(frozen=True)
class TouchFit:
    """The fitted transforms (4, 4) and table, with the residuals of each touch [m]."""

    robot_from_tracker: Array
    object_from_marker: Array
    table_plane: TablePlane
    table_errors: Array
    """(touches,): the height of the pusher's lowest point above the fitted table."""
    gaps: Array
    """(touches,): the signed distance from the pusher's surface to the object's; negative if they overlap."""
    slips: Array
    """(touches,): the distance from the pusher to the intended spot."""
    misfits: Array
    """(touches,): the marker's distance from its plane."""

    @property
    def rms_gap(self) -> float:
        """The root mean square of the gaps."""
        return math.sqrt(np.mean(self.gaps**2))

    @property
    def relative_errors(self) -> Array:
        """(touches,): each touch's largest residual, as a fraction of its limit."""
        return np.max([np.abs(self.gaps) / MAX_GAP, self.slips / MAX_SLIP, self.misfits / MAX_MISFIT], axis=0)

    @property
    def is_good(self) -> bool:
        """Whether every error is within its limit."""
        return bool(self.rms_gap <= MAX_RMS_GAP and self.relative_errors.max() <= 1)


class _Transforms(NamedTuple):
    robot_from_tracker: Array
    object_from_marker: Array


class _Residuals(NamedTuple):
    """The residuals of one pair of transforms. Each array has a row for each touch."""

    gap: Array
    slip: Array
    misfit: Array
    tilt: Array

    def standardised(self) -> Array:
        """All residuals in one vector, each divided by its expected standard deviation."""
        parts = (self.gap / 0.0005, self.slip / 0.02, self.misfit / 0.0005, self.tilt / 0.01)
        return np.concatenate([part.ravel() for part in parts])


class _Footprints(NamedTuple):
    """The pusher's footprint at each touch, as discs in the base frame. The nearest disc touches the object."""

    centres: Array
    """(discs, touches, 2)"""
    radius: float
    table_heights: Array
    """(touches,): the z of the pusher's lowest point."""


def _rod_footprints(touches: Sequence[Touch], radius: float, object_height: float) -> _Footprints:
    """A leaning pusher meets the object at its foot or at the object's top edge, whichever is nearer."""
    robot_from_tips = np.array([touch.robot_from_tip for touch in touches])
    tips = robot_from_tips[:, :3, 3]
    axes = robot_from_tips[:, :3, 2]
    feet = tips[:, :2]
    at_top_edge = feet + object_height * axes[:, :2] / axes[:, 2:]
    table_heights = tips[:, 2] - radius * np.sin([touch.lean for touch in touches])
    return _Footprints(np.stack([feet, at_top_edge]), radius, table_heights)


def _sampled_footprints(touches: Sequence[Touch], shape: PusherShape, object_height: float) -> _Footprints:
    """For a pusher that is no cylinder, such as the Hand: points along the edge of its footprint, as it was held."""
    table_heights = [shape.lowest_point(touch.robot_from_tip) for touch in touches]
    edges = []
    for touch, table_height in zip(touches, table_heights, strict=True):
        edge = shape.shadow(touch.robot_from_tip, table_height + object_height).exterior
        corners = shapely.get_coordinates(edge)
        shares = np.linspace(0.0, 1.0, _FOOTPRINT_POINTS - len(corners), endpoint=False)
        between = shapely.get_coordinates(edge.interpolate(shares, normalized=True))
        edges.append(np.concatenate([corners, between]))
    return _Footprints(np.stack(edges, axis=1), 0.0, np.array(table_heights))


def fit_touches(touches: Sequence[Touch], spots: Array, obj: PushObject, pusher: Pusher) -> TouchFit:
    """Fit the tracker's pose, the marker's pose on the object, and the table's plane.

    The touches do not determine the marker's height on the object, so it is taken to be level with the object's top.

    Args:
        touches: The measured touches.
        spots: Where each touch was meant to be (touches, 2), in the object's frame [m].
        obj: The object that was touched.
        pusher: The pusher that touched it.
    """
    if all(part.cylinder_radius == pusher.radius for part in pusher.shape.working_parts):
        footprints = _rod_footprints(touches, pusher.radius, obj.height)
    else:
        footprints = _sampled_footprints(touches, pusher.shape, obj.height)
    feet = np.array([touch.robot_from_tip[:2, 3] for touch in touches])
    table = fit_table(np.column_stack([feet, footprints.table_heights]))
    table_height = table.height  # the tracker's transform takes up the slope, which leaves x and y as they are

    def residuals(transforms: _Transforms) -> _Residuals:
        locator = Locator(*transforms, table_height)
        placements = [locator.place(touch.detection) for touch in touches]
        poses = np.array([placement.pose for placement in placements])
        distances = signed_distance(obj.outline, to_object_frame(footprints.centres, poses)).distance
        return _Residuals(
            gap=distances.min(axis=0) - footprints.radius,
            slip=to_object_frame(feet, poses) - spots,
            misfit=np.array([placement.misfit for placement in placements]),
            tilt=np.array([placement.up[:2] for placement in placements]),
        )

    guess = _first_guess(touches, spots, table_height, obj.height)
    # The robust loss leaves a bad touch with its own error, so that it can be named and repeated.
    solution = least_squares(
        lambda change: residuals(_adjusted(guess, change)).standardised(),
        np.zeros(11),
        x_scale=0.01,
        loss="soft_l1",
        f_scale=2.0,
        max_nfev=100,
    )
    fitted = _adjusted(guess, solution.x)
    left_over = residuals(fitted)
    return TouchFit(
        robot_from_tracker=fitted.robot_from_tracker,
        object_from_marker=fitted.object_from_marker,
        table_plane=table,
        table_errors=footprints.table_heights - [table.height_at(foot) for foot in feet],
        gaps=left_over.gap,
        slips=np.linalg.norm(left_over.slip, axis=1),
        misfits=np.abs(left_over.misfit).max(axis=1),
    )


def _adjusted(guess: _Transforms, change: Array) -> _Transforms:
    """The guess after a `change` (11,): a shift and a rotation vector for each transform. The marker keeps its z."""
    tracker_shift, tracker_turn, marker_shift, marker_turn = np.split(change, [3, 6, 8])
    robot_from_tracker = transform(tracker_shift, Rotation.from_rotvec(tracker_turn)) @ guess.robot_from_tracker
    object_from_marker = guess.object_from_marker.copy()
    object_from_marker[:2, 3] += marker_shift
    object_from_marker[:3, :3] = Rotation.from_rotvec(marker_turn).as_matrix() @ object_from_marker[:3, :3]
    return _Transforms(robot_from_tracker, object_from_marker)


def _first_guess(touches: Sequence[Touch], spots: Array, table_height: float, object_height: float) -> _Transforms:
    """A closed-form initial guess of both transforms, which assumes that every touch is exactly on its spot."""
    tracker_from_markers = np.array([touch.detection.tracker_from_marker for touch in touches])
    tips = np.array([touch.robot_from_tip[:2, 3] for touch in touches])
    positions = tracker_from_markers[:, :3, 3]
    centre = positions.mean(axis=0)
    _, singular_values, (long_axis, _, normal) = np.linalg.svd(positions - centre)
    spread = singular_values[1] / math.sqrt(len(touches))
    if not MIN_SPREAD <= spread <= MAX_SPREAD:
        raise InputError(
            f"The object's places spread over {spread:.3g} m across. "
            "Put it in four corners of the workspace, and check that the tracker reports metres."
        )

    guesses = []
    for up in (normal, -normal):  # the wrong one mirrors the table, and fits badly
        levelling = Rotation.from_matrix([long_axis, np.cross(up, long_axis), up])
        level_from_tracker = transform((0, 0, table_height + object_height), levelling) @ transform(-centre)
        guesses.append(_fit_in_plane(level_from_tracker, tracker_from_markers, tips, spots, object_height))
    _, best = min(guesses, key=lambda guess: guess[0])
    return best


def _fit_in_plane(
    level_from_tracker: Array, tracker_from_markers: Array, tips: Array, spots: Array, object_height: float
) -> tuple[float, _Transforms]:
    """The fit's error [m] and both transforms, given a frame `level` whose z is up.

    With points of the plane as complex numbers, each touch is linear in four unknowns:

        tip = turn * marker_position + shift + heading * (origin_offset + object_turn * spot)

    where `heading` is the marker's turn since the first touch.
    """
    level_from_markers = level_from_tracker @ tracker_from_markers
    first_orientation = transform((0, 0, 0), Rotation.from_matrix(level_from_markers[0, :3, :3]))
    yaws = np.array([yaw_of(marker @ first_orientation.T) for marker in level_from_markers])
    headings = np.exp(1j * yaws)
    marker_positions = _as_complex(level_from_markers[:, :2, 3])
    terms = np.column_stack([marker_positions, np.ones(len(tips)), headings, headings * _as_complex(spots)])
    solution, *_ = np.linalg.lstsq(terms, _as_complex(tips))
    error = float(np.linalg.norm(terms @ solution - _as_complex(tips)))

    turn, shift, origin_offset, object_turn = solution
    robot_from_level = planar_transform((shift.real, shift.imag, np.angle(turn)), 0.0)
    marker = -origin_offset / object_turn
    marker_on_object = planar_transform((marker.real, marker.imag, np.angle(turn / object_turn)), object_height)
    return error, _Transforms(robot_from_level @ level_from_tracker, marker_on_object @ first_orientation)


def _as_complex(points: Array) -> np.ndarray:
    x, y = points.T
    return x + 1j * y


SPOTS = 4
"""How many spots around the object are touched in each place."""
_CANDIDATES = 240
_STRAIGHT_SPAN = 0.012  # the outline should run straight for this far on either side of a spot [m]
_MAX_BEND = 0.001  # [m]


def touch_spots(obj: PushObject, pusher_radius: float) -> Array:
    """Choose where the pusher's axis should stand for each touch: (SPOTS, 2), in the object's frame [m].

    The spots avoid corners, and constrain the pose best: they are a D-optimal design, found by an exchange algorithm.
    """
    path = shapely.Polygon(obj.outline).buffer(pusher_radius).exterior
    distances = np.linspace(0, path.length, _CANDIDATES, endpoint=False)

    def points_at(shift: float) -> Array:
        return shapely.get_coordinates(path.interpolate((distances + shift) % path.length))

    candidates = points_at(0.0)
    before = points_at(-_STRAIGHT_SPAN)
    after = points_at(_STRAIGHT_SPAN)
    tangents = (after - before) / np.linalg.norm(after - before, axis=1, keepdims=True)
    bend = np.linalg.norm(before + after - 2 * candidates, axis=1)
    is_straight = bend <= max(_MAX_BEND, float(np.median(bend)))

    # What a touch measures of a shift and a turn of the object, and of an error in the pusher's size. With that last
    # column the spots come to oppose each other, so that such an error shows in the gaps and does not shift the fit.
    tangent_x, tangent_y = tangents.T
    lever = dot(candidates, tangents) / obj.radius
    sensitivities = np.column_stack([tangent_y, -tangent_x, lever, np.ones(_CANDIDATES)])

    chosen = list(range(0, _CANDIDATES, _CANDIDATES // SPOTS))
    for _ in range(5 * SPOTS):  # swap the oldest for the one that adds most to the rest
        chosen.pop(0)
        information = sensitivities[chosen].T @ sensitivities[chosen] + 0.01 * np.eye(4)
        variances = np.einsum("ni,ij,nj->n", sensitivities, np.linalg.inv(information), sensitivities)
        chosen.append(int(np.argmax(np.where(is_straight, variances, 0.0))))
    return candidates[sorted(chosen)]
