"""Fitting a surface to a view from a pose that is nearly right.

Two kinds of residual are minimised. Each measured point should lie on the surface, as in ICP; and no point of the
surface should cover a pixel in which the bare table is seen. The second holds a flat object, whose top says nothing.

How far a view bears out a pose: whether the object is there, and whether it could as well be a little way off.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import is_inside_convex
from phys2real.perception.depth.surface import SurfaceModel, VisibleSurface
from phys2real.perception.depth.view import DepthView

REACH = 0.02
"""Measured points that are farther than this from the surface belong to something else [m]."""
FINE_SCALES = (0.012, 0.007, 0.004)
COARSE_SCALES = (0.02, 0.02, 0.015, 0.015, 0.012, 0.012, *FINE_SCALES, 0.004)
"""For each iteration, the residual beyond which a point hardly counts [m]."""
CLEAR_OF_TABLE = 0.002
"""A point of the surface is compared with the frame if it is this far above the view's `floor` [m]."""
RESTING_LEAN = np.array([0.004, 0.08, 0.08])
PUSHED_LEAN = np.array([0.01, 0.26, 0.26])
"""The greatest lift, roll and pitch [m, rad] of an object that is searched for, and of one that is followed."""
_LEVELLING = 0.025
"""They are drawn to zero as by this share of the points."""
_FLAT_CHANCE = 0.2
"""A level top says little of the pose, so its points are used this much less often."""
_EDGE_WIDTH = 0.01
"""Points of the surface that start this near the bare table, across the line of sight, may come to cover it [m]."""
_MODEL_POINTS = 800
_DAMPING = 0.5
"""Each step is held back as by this many points that do not want to move."""


class IcpResiduals(NamedTuple):
    """Each row asks a point of the object to move. Vectors are in the object's frame."""

    points: Array
    """(n, 3)."""
    directions: Array
    """(n, 3), of unit length."""
    distances: Array
    """(n,): how far along its direction [m]."""


class Registration:
    """A surface and a view of it at about the pose `start`. About `count` measured points are used."""

    def __init__(self, surface: SurfaceModel, view: DepthView, start: Array, count: int = 450) -> None:
        self.surface = surface
        self.view = view
        self.side: VisibleSurface = surface.seen_from(surface.unplaced(view.camera, start))
        x, y, z = surface.unplaced(view.raised, start).T
        left, bottom, _ = surface.bounds[0] - REACH
        right, top, highest = surface.bounds[1] + REACH
        near = np.flatnonzero((x > left) & (x < right) & (y > bottom) & (y < top) & (z < highest))
        is_flat = view.is_flat[view.is_raised][near]
        chances = np.where(is_flat, _FLAT_CHANCE, 1.0)
        chances = (chances * count / max(chances.sum(), 1.0)).clip(max=1.0)
        is_taken = np.random.default_rng(0).random(len(near)) < chances
        self.measured = view.raised[near[is_taken]]
        """(n, 3), in the table's frame."""
        self._is_flat = is_flat[is_taken]
        distance = float((surface.placed(surface.middle, start) - view.camera) @ view.axes[:, 2])
        self.pixel_size = max(distance, 0.1) / view.focal
        self.measured_areas = self.pixel_size**2 / chances[is_taken]
        """(n,): the area across the line of sight that each of `measured` stands for [m²]."""

        high = np.flatnonzero(self.side.points[:, 2] > view.floor + CLEAR_OF_TABLE)
        self.expected = self.side.points[high[:_MODEL_POINTS]]
        """(m, 3): points of the surface that the camera should see, in the object's frame."""
        self.expected_normals = self.side.normals[high[:_MODEL_POINTS]]
        pixel = view.project(surface.placed(self.side.points[high[: 5 * _MODEL_POINTS]], start)).pixel
        is_at_edge = view.to_table[pixel] * self.pixel_size < _EDGE_WIDTH
        self._edge = self.side.points[high[np.flatnonzero(is_at_edge)[:_MODEL_POINTS]]]
        self.expected_area = surface.spacing**2 * len(high) / max(len(self.expected), 1)
        """The area of the surface that each of `expected` stands for [m²]."""

        self.information: Array = np.eye(6)
        """The matrix of the last step's normal equations: how firmly the view holds each part of the pose."""

    def share_points(self, other: "Registration") -> None:
        """Use the measured points of another registration of the same frame, so that their misfits can be compared."""
        self.measured = other.measured
        self.measured_areas = other.measured_areas
        self._is_flat = other._is_flat

    def refined(
        self,
        pose: Array,
        scales: Sequence[float] = FINE_SCALES,
        most_lean: Array = RESTING_LEAN,
        holds_yaw: bool = False,
    ) -> Array:
        """The pose that fits best, by Gauss-Newton steps with Geman-McClure weights."""
        free = np.array([True, True, not holds_yaw, True, True, True])
        for scale in scales:
            self.information, gradient = self._normal_equations(pose, scale)
            step = np.zeros(6)
            step[free] = np.linalg.solve(self.information[np.ix_(free, free)], gradient[free])
            pose = self.surface.stepped(pose, step)
            pose[3:] = pose[3:].clip(-most_lean, most_lean)
        return pose

    def _normal_equations(self, pose: Array, scale: float) -> tuple[Array, Array]:
        """The matrix (6, 6) and the right-hand side (6,) of the step, as `SurfaceModel.stepped` takes it, that fits best."""
        parts = zip(self.off_surface(pose), self._over_table(pose), strict=True)
        points, directions, distances = (np.concatenate(part) for part in parts)
        distances = np.nan_to_num(distances, nan=REACH)
        x, y, z = (points - self.surface.middle).T
        along_x, along_y, along_z = directions.T
        yaw = x * along_y - y * along_x
        roll = y * along_z - z * along_y
        pitch = z * along_x - x * along_z
        jacobian = np.array([along_x, along_y, yaw, along_z, roll, pitch])
        weights = (distances < REACH) / (1 + (distances / scale) ** 2) ** 2

        lever = self.surface.radius**2
        levelling = _LEVELLING * np.array(
            [0.0, 0.0, 0.0, weights.sum(), weights @ (y * y + z * z), weights @ (x * x + z * z)]
        )
        damping = _DAMPING * np.array([1.0, 1.0, lever, 1.0, lever, lever])
        information = (jacobian * weights) @ jacobian.T + np.diag(levelling + damping)
        return information, jacobian @ (weights * distances) - levelling * pose

    def off_surface(self, pose: Array) -> IcpResiduals:
        """For each of `measured`, the way to it from the surface. Its distance is `REACH` if it is farther.

        It is NaN for a point that may be on a part which the surface lacks.
        """
        side = self.side
        points = self.surface.unplaced(self.measured, pose)
        gaps, nearest = side.tree.query(points, eps=0.3, distance_upper_bound=REACH)
        is_near = np.isfinite(gaps)
        nearest = nearest * is_near
        offsets = points - side.points[nearest]
        normals = side.normals[nearest]
        # Noise in the normals of a level top would seem to hold it in place.
        normals[self._is_flat & (normals[:, 2] > 0.8)] = (0.0, 0.0, 1.0)
        above = np.einsum("ij,ij->i", offsets, normals)[:, None] * normals
        # Each point of the surface stands for a small disc. Only what is beyond that disc's rim counts sideways.
        sideways = offsets - above
        beyond_rim = 1 - self.surface.spacing / np.linalg.norm(sideways, axis=1).clip(min=self.surface.spacing)
        ways = above + beyond_rim[:, None] * sideways
        distances = np.linalg.norm(ways, axis=1).clip(min=1e-9)
        directions = ways / distances[:, None]
        distances[~is_near] = REACH
        if self.surface.unseen is not None:
            is_low = points[:, 2] < self.surface.height + self.view.tolerance
            may_be_new = is_low & is_inside_convex(self.surface.unseen_corners, points[:, :2])
            distances[may_be_new & ((beyond_rim > 1 / 3) | (distances > self.view.tolerance))] = np.nan
        return IcpResiduals(points, directions, distances)

    def _over_table(self, pose: Array) -> IcpResiduals:
        """For each point of the surface that covers the bare table, the way back across the line of sight."""
        view = self.view
        projection = view.project(self.surface.placed(self._edge, pose))
        is_over = projection.is_in_view & (view.overshoot[projection.pixel] > 0)
        row, column = (index[is_over] for index in projection.pixel)
        rows, columns = view.overshoot.shape
        right = view.overshoot[row, (column + 1).clip(max=columns - 1)] - view.overshoot[row, (column - 1).clip(min=0)]
        down = view.overshoot[(row + 1).clip(max=rows - 1), column] - view.overshoot[(row - 1).clip(min=0), column]
        uphill = np.column_stack([right, down]) / np.hypot(right, down).clip(min=1e-9)[:, None]
        within_pixel = np.sum((projection.position[is_over] - np.column_stack([column, row])) * uphill, axis=1)
        directions = -uphill @ view.axes[:, :2].T @ self.surface.table_from_object(pose)[:3, :3]
        pixels = (view.overshoot[row, column] + within_pixel).clip(min=0)
        return IcpResiduals(self._edge[is_over], directions, pixels * self.pixel_size)


LEAST_CONFIDENCE = 0.5
"""A pose is reported from this confidence on. Each threshold below gives just so much."""
LEAST_SEEN = 0.2
"""Of what the camera should see of the object, this share must be measured where it is expected."""
MOST_EXCUSED = 0.6
"""What the arm hides does not count against it, up to this share of the object."""
MOST_CONTRADICTED = 0.1
"""Of what is not hidden, the camera may see through this share."""
WIDEST_FRINGE = 0.001
"""What is measured just off the surface may amount to a rim of this width [m]."""
MOST_ROUGHNESS = 0.5
"""The RMS distance of the points on the surface may be this share of the view's tolerance."""
WRONG_SHIFT = 0.01
WRONG_TURN = math.radians(10)
"""The view must speak against a pose that is off by this much [m, rad]."""
LEAST_MARGIN = 0.3e-4
MARGIN_SHARE = 0.04
"""It does so if that pose's misfit is larger by this area [m²], and by this share of the best one's."""
WELL_SEEN = 0.55
"""The less than this share of the object is seen, the larger that area. One that is searched for must show so much."""
_FRINGE_DEPTH = 0.01


class PoseEvidence(NamedTuple):
    """What speaks for and against the object's being at a pose. The thresholds above say what each field means."""

    seen: float
    contradicted: float
    fringe: float
    roughness: float
    misfit: float
    """The area, across the line of sight, of what is measured but not explained or expected but seen through [m²]."""
    behind_arm: float = 0.0

    @property
    def confidence(self) -> float:
        """From 0 to 1, as the worst of the four tests decides."""
        return min(
            _confidence(LEAST_SEEN * (1 - min(self.behind_arm, MOST_EXCUSED)), self.seen),
            _confidence(self.contradicted, MOST_CONTRADICTED),
            _confidence(self.fringe, WIDEST_FRINGE),
            _confidence(self.roughness, MOST_ROUGHNESS),
        )

    def margin_over(self, rival: "PoseEvidence") -> float:
        """The confidence that this pose is right and not the rival, which the same `Registration` has weighed."""
        needed = LEAST_MARGIN * max(1.0, WELL_SEEN / max(self.seen, 0.01)) + MARGIN_SHARE * self.misfit
        return _confidence(needed, rival.misfit - self.misfit)


@dataclass(frozen=True)
class PoseMatch:
    """A fitted pose, with confidences from 0 to 1."""

    pose: Array
    presence: PoseEvidence
    position_confidence: float
    yaw_confidence: float

    @property
    def confidence(self) -> float:
        """That the object is here, at whatever yaw."""
        return min(self.presence.confidence, self.position_confidence)


def _confidence(small: float, large: float) -> float:
    """One half where the two are equal, and towards 1 as `small` falls below `large`."""
    return large**3 / (large**3 + small**3) if large > 0 else 0.0


def weigh(registration: Registration, pose: Array) -> PoseEvidence:
    """Compare the view with the object at this pose."""
    view = registration.view
    surface = registration.surface
    expected = registration.expected
    to_camera = surface.unplaced(view.camera, pose) - expected
    facing = (np.sum(registration.expected_normals * to_camera, axis=1) / np.linalg.norm(to_camera, axis=1)).clip(min=0)
    areas = registration.expected_area * facing
    _, pixel, is_in_view, depth = view.project(surface.placed(expected, pose))
    allowed = view.tolerance / facing.clip(min=0.3)
    is_seen = is_in_view & view.is_raised[pixel] & (np.abs(view.depth[pixel] - depth) < allowed)
    is_behind = view.is_known[pixel] & (view.nearest_depth[pixel] > depth + allowed)
    is_contradicted = is_in_view & ~is_seen & (is_behind | (view.overshoot[pixel] > 1))
    seen = areas[is_seen].sum()
    contradicted = areas[is_contradicted].sum()

    points, _, distances = registration.off_surface(pose)
    errors = distances / view.tolerance
    is_on = errors < 1
    if not (seen and is_on.any()):
        return PoseEvidence(seen=0.0, contradicted=float(contradicted > 0), fringe=0.0, roughness=1.0, misfit=1.0)
    is_fringe = (errors >= 1) & (distances < view.tolerance + _FRINGE_DEPTH)
    if surface.unseen is not None:
        is_high = points[:, 2] > surface.height + view.tolerance
        is_fringe &= is_high | ~is_inside_convex(surface.envelope_corners, points[:, :2])
    roughness = math.sqrt(np.mean(errors[is_on] ** 2))
    return PoseEvidence(
        seen=seen / areas.sum(),
        contradicted=contradicted / (seen + contradicted),
        fringe=registration.measured_areas[is_fringe].sum() / (4 * math.sqrt(seen)),
        roughness=roughness,
        misfit=registration.measured_areas @ np.nan_to_num(errors, nan=roughness).clip(max=1) ** 2 + contradicted,
        behind_arm=areas[is_in_view & view.is_arm[pixel]].sum() / areas.sum(),
    )


def judge(registration: Registration, pose: Array) -> PoseMatch:
    """Weigh the pose that was just `refined` against the four wrong ones that the view has least to say against."""
    presence = weigh(registration, pose)
    if presence.confidence < LEAST_CONFIDENCE:
        return PoseMatch(pose, presence, 0.0, 0.0)
    # Each wrong pose is off in one way, and makes up for that in the other as well as it can.
    shifting = registration.information[:2, :2]
    coupling = registration.information[:2, 2]
    turning = registration.information[2, 2]
    weakest = WRONG_SHIFT * np.linalg.eigh(shifting - np.outer(coupling, coupling) / turning).eigenvectors[:, 0]
    shift = np.array([*weakest, np.clip(-coupling @ weakest / turning, -WRONG_TURN, WRONG_TURN), 0.0, 0.0, 0.0])
    turn = WRONG_TURN * np.array([*-np.linalg.solve(shifting, coupling), 1.0, 0.0, 0.0, 0.0])

    def margin(step: Array) -> float:
        rivals = (weigh(registration, registration.surface.stepped(pose, sign * step)) for sign in (1, -1))
        return min(map(presence.margin_over, rivals))

    return PoseMatch(pose, presence, margin(shift), margin(turn))
