"""Refining an object's pose by ICP, and scoring how well the frame supports that pose.

The refinement minimises two kinds of residual by Gauss-Newton steps with Geman-McClure weights. The point-to-plane
residual draws each measured point onto the model. The silhouette residual moves model points off pixels that show the
bare table; it constrains a flat object, whose top alone says nothing about x, y and yaw.

A pose's confidence is the lowest of these tests, each of which gives 0.5 at its threshold:

- Enough of the expected surface is measured in place. This catches heavy occlusion.
- Little of the model lies in space that the camera sees through, and the rest fits closely. This catches another shape.
- Almost nothing is measured just off the surface. This catches a larger object. A neighbour that touches the object
  hardly counts, if its surface faces another way than the object's does there.
- Poses 1 cm and 10° away fit clearly worse. This catches a view that leaves the pose unconstrained.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import is_inside_convex
from phys2real.perception.depth.surface import SurfaceModel, VisibleSurface
from phys2real.perception.depth.view import DepthView, Mask

REACH = 0.02
"""The largest correspondence distance: measured points farther from the model belong to something else [m]."""
FINE_SCALES = (0.012, 0.007, 0.004)
COARSE_SCALES = (0.02, 0.02, 0.015, 0.015, 0.012, 0.012, *FINE_SCALES, 0.004)
"""The scale of the robust kernel at each ICP iteration [m], for a close and for a rough initial pose."""
CLEAR_OF_TABLE = 0.002
"""Only model points that are this far above the view's `floor` are compared with the frame [m]."""
RESTING_LEAN = np.array([0.004, 0.08, 0.08])
PUSHED_LEAN = np.array([0.01, 0.26, 0.26])
"""The largest lift [m], roll and pitch [rad] of an object that is searched for, and of one that is being followed."""
_LEVELLING = 0.025
"""The weight of the prior that draws lift, roll and pitch to zero, relative to that of all the points."""
_FLAT_CHANCE = 0.2
"""Points on a level top constrain the pose little, so they are sampled with this relative probability."""
_EDGE_WIDTH = 0.01
"""Only model points that start within this distance of the silhouette get a silhouette residual [m]."""
_MODEL_POINTS = 800
_DAMPING = 0.5
"""The Levenberg damping of each step, in units of one point's weight."""


class IcpResiduals(NamedTuple):
    """Residuals, each of which asks one point of the object to move. Vectors are in the object's frame."""

    points: Array
    """(n, 3): the points [m]."""
    directions: Array
    """(n, 3): the unit vector along which each should move."""
    distances: Array
    """(n,): how far each should move [m]."""


class Registration:
    """One ICP problem: a model, and a sample of the points that were measured near it.

    Args:
        surface: The object's model.
        view: The window of the frame around the object.
        start: The approximate pose (6,), which decides the visible side of the model and the points to use.
        count: About how many measured points to use.
    """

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
        """(n, 3): the sampled measured points, in the table frame [m]."""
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
        """The information matrix (6, 6) of the last step: how firmly the frame constrains each part of the pose."""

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
        more: Callable[[Array], IcpResiduals] | None = None,
    ) -> Array:
        """Run ICP, and return the refined pose (6,).

        Args:
            pose: The initial pose (6,).
            scales: The robust kernel's scale at each iteration [m].
            most_lean: The bounds on the lift [m], the roll and the pitch [rad].
            holds_yaw: Whether to keep the yaw fixed.
            more: Gives further residuals at a pose, such as those of the object's texture.
        """
        free = np.array([True, True, not holds_yaw, True, True, True])
        for scale in scales:
            residuals = [self.off_surface(pose), self._over_table(pose), *([more(pose)] if more else [])]
            self.information, gradient = self._normal_equations(pose, residuals, scale)
            step = np.zeros(6)
            step[free] = np.linalg.solve(self.information[np.ix_(free, free)], gradient[free])
            pose = self.surface.stepped(pose, step)
            pose[3:] = pose[3:].clip(-most_lean, most_lean)
        return pose

    def _normal_equations(self, pose: Array, residuals: list[IcpResiduals], scale: float) -> tuple[Array, Array]:
        """The matrix (6, 6) and right-hand side (6,) of one Gauss-Newton step, as `SurfaceModel.stepped` takes it."""
        points, directions, distances = (np.concatenate(part) for part in zip(*residuals, strict=True))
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
        """The point-to-plane residual of each of `measured`, with the object at `pose`.

        Its distance is `REACH` for a point with no correspondence, and NaN for one that may lie on a part which the
        model does not have yet.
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
        """The silhouette residuals: how far each model point that covers bare table lies outside the silhouette."""
        view = self.view
        projection = view.project(self.surface.placed(self._edge, pose))
        is_over = projection.is_in_view & view.is_bare_beside_raised[projection.pixel]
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
"""The lowest confidence at which a pose is reported. Each test gives exactly this at its threshold."""
LEAST_SEEN = 0.2
"""At least this fraction of the model's visible surface must be measured where it is expected."""
MOST_EXCUSED = 0.6
"""Surface that the arm occludes does not count against `LEAST_SEEN`, up to this fraction of the object."""
MOST_CONTRADICTED = 0.1
"""The camera may see through at most this fraction of the model's unoccluded surface."""
WIDEST_FRINGE = 0.001
"""Points measured just off the surface may add up to a rim of at most this width around the object [m]."""
MOST_ROUGHNESS = 0.5
"""The largest RMS residual of the inliers, as a fraction of the view's tolerance."""
WRONG_SHIFT = 0.01
WRONG_TURN = math.radians(10)
"""A pose that is off by this distance [m] or angle [rad] counts as wrong, and must fit clearly worse."""
LEAST_MARGIN = 0.3e-4
MARGIN_SHARE = 0.04
"""A rival fits clearly worse if its misfit is larger by `LEAST_MARGIN` [m²] plus this fraction of the best misfit."""
WELL_SEEN = 0.55
"""A search needs this fraction of the surface to be seen. With less, a tracked pose needs a larger margin."""
NEIGHBOUR_WEIGHT = 0.1
"""The weight in the fringe of a point on another thing, as opposed to one that continues the object's own surface."""
CLOSE_FIT = (0.15, 0.25)
"""That weight rises to 1 as the inliers' median residual rises over this range, in units of the view's tolerance. A
loose fit among other things is more likely a part of one of them."""
HOLLOW_WEIGHT = 0.5
"""The weight of a contradiction whose ray ends inside the model. Scans often close a hollow, such as a jug's mouth."""
_FRINGE_DEPTH = 0.01
_SAME_FACING = math.cos(math.radians(35))
_NORMAL_SPAN = 0.005
"""A measured normal is taken from the points this far to either side [m]."""


class PoseEvidence(NamedTuple):
    """The statistics by which a pose is scored.

    Attributes:
        seen: The fraction of the model's visible surface that is measured in place.
        contradicted: The fraction of its unoccluded surface that the camera sees through.
        fringe: The width of a rim with the area of the points measured just off the surface [m].
        roughness: The inliers' RMS residual, as a fraction of the view's tolerance.
        behind_arm: The fraction of the visible surface that the arm occludes.
    """

    seen: float
    contradicted: float
    fringe: float
    roughness: float
    misfit: float
    """The area of all that is measured but unexplained, or expected but seen through [m²]."""
    behind_arm: float = 0.0

    @property
    def confidence(self) -> float:
        """The confidence that the object is at about this pose, from 0 to 1."""
        return min(
            _confidence(LEAST_SEEN * (1 - min(self.behind_arm, MOST_EXCUSED)), self.seen),
            _confidence(self.contradicted, MOST_CONTRADICTED),
            _confidence(self.fringe, WIDEST_FRINGE),
            _confidence(self.roughness, MOST_ROUGHNESS),
        )

    def margin_over(self, rival: "PoseEvidence") -> float:
        """The confidence that this pose is right and not the rival, which was scored on the same measured points."""
        needed = LEAST_MARGIN * max(1.0, WELL_SEEN / max(self.seen, 0.01)) + MARGIN_SHARE * self.misfit
        return _confidence(needed, rival.misfit - self.misfit)


@dataclass(frozen=True)
class PoseMatch:
    """A refined pose (6,), its evidence, and the confidences (0 to 1) that its position and its yaw are constrained."""

    pose: Array
    evidence: PoseEvidence
    position_confidence: float
    yaw_confidence: float

    @property
    def confidence(self) -> float:
        """The confidence that the object is at this position, whatever its yaw."""
        return min(self.evidence.confidence, self.position_confidence)


def _confidence(small: float, large: float) -> float:
    """A soft test of `small < large`: 0.5 where they are equal, and towards 1 as `small` falls."""
    return large**3 / (large**3 + small**3) if large > 0 else 0.0


def weigh(registration: Registration, pose: Array, excuses_neighbours: bool = True) -> PoseEvidence:
    """Compare the frame with the model.

    Args:
        registration: The model and the measured points.
        pose: The model's pose (6,).
        excuses_neighbours: Whether to discount the fringe that lies on other things. The misfit does not depend on it.
    """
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
    ends = surface.unplaced(view.points[pixel][is_contradicted], pose)
    is_hollow = view.is_raised[pixel][is_contradicted] & is_inside_convex(surface.envelope_corners, ends[:, :2])
    contradicted = areas[is_contradicted] @ np.where(is_hollow, HOLLOW_WEIGHT, 1.0)
    # Depth cameras leave holes along a silhouette, which are most of a thing as thin as a pen.
    is_edge_hole = is_in_view & ~is_contradicted & ~view.is_known[pixel] & (facing < 0.8)
    measurable = areas.sum() - areas[is_edge_hole].sum()

    points, _, distances = registration.off_surface(pose)
    errors = distances / view.tolerance
    is_on = errors < 1
    if not (seen and is_on.any()):
        return PoseEvidence(seen=0.0, contradicted=float(contradicted > 0), fringe=0.0, roughness=1.0, misfit=1.0)
    is_fringe = (errors >= 1) & (distances < view.tolerance + _FRINGE_DEPTH)
    if surface.unseen is not None:
        is_high = points[:, 2] > surface.height + view.tolerance
        is_fringe &= is_high | ~is_inside_convex(surface.envelope_corners, points[:, :2])
    fringe_areas = registration.measured_areas[is_fringe] / (4 * math.sqrt(seen))
    if excuses_neighbours and fringe_areas.sum() > WIDEST_FRINGE / 2:  # a narrower fringe passes anyway
        is_own = is_inside_convex(surface.envelope_corners, points[is_fringe, :2])
        is_own |= _continues_surface(registration, pose, is_fringe)
        neighbour_weight = np.interp(np.median(errors[is_on]), CLOSE_FIT, (NEIGHBOUR_WEIGHT, 1.0))
        fringe_areas *= np.where(is_own, 1.0, neighbour_weight)
    roughness = math.sqrt(np.mean(errors[is_on] ** 2))
    return PoseEvidence(
        seen=seen / measurable,
        contradicted=contradicted / (seen + contradicted),
        fringe=fringe_areas.sum(),
        roughness=roughness,
        misfit=registration.measured_areas @ np.nan_to_num(errors, nan=roughness).clip(max=1) ** 2 + contradicted,
        behind_arm=areas[is_in_view & view.is_arm[pixel]].sum() / areas.sum(),
    )


def _continues_surface(registration: Registration, pose: Array, chosen: Mask) -> Mask:
    """For each `chosen` measured point: whether the surface there faces the same way as the model does nearest to it.

    A larger object goes on where the model ends. A neighbour meets it at a crease, or lies beyond its silhouette.
    """
    view, surface, side = registration.view, registration.surface, registration.side
    measured = registration.measured[chosen]
    row, column = view.project(measured).pixel
    span = max(2, round(_NORMAL_SPAN / registration.pixel_size))
    rows, columns = view.depth.shape
    tangents = []
    for down, right in ((span, 0), (0, span)):
        # Of the two one-sided differences, the shorter is the less likely to cross an edge or a hole.
        after = view.points[(row + down).clip(max=rows - 1), (column + right).clip(max=columns - 1)] - measured
        before = measured - view.points[(row - down).clip(min=0), (column - right).clip(min=0)]
        is_after = np.linalg.norm(after, axis=1) < np.linalg.norm(before, axis=1)
        tangents.append(np.where(is_after[:, None], after, before))
    normals = np.cross(*tangents) @ surface.table_from_object(pose)[:3, :3]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-12)
    points = surface.unplaced(measured, pose)
    nearest = side.tree.query(points, k=[*range(1, min(12, len(side.points)) + 1)])[1]
    is_parallel = np.einsum("ij,ikj->ik", normals, side.normals[nearest]) > _SAME_FACING
    steps = np.einsum("ij,ikj->ik", normals, points[:, None] - side.points[nearest])
    return (is_parallel & (np.abs(steps) < 1.5 * view.tolerance)).any(axis=1)


def judge(registration: Registration, pose: Array) -> PoseMatch:
    """Score a pose that was just `refined`, against four wrong poses along the least constrained directions."""
    evidence = weigh(registration, pose)
    if evidence.confidence < LEAST_CONFIDENCE:
        return PoseMatch(pose, evidence, 0.0, 0.0)
    # Each wrong pose is off in one way, and makes up for that in the other as well as it can.
    shifting = registration.information[:2, :2]
    coupling = registration.information[:2, 2]
    turning = registration.information[2, 2]
    weakest = WRONG_SHIFT * np.linalg.eigh(shifting - np.outer(coupling, coupling) / turning).eigenvectors[:, 0]
    shift = np.array([*weakest, np.clip(-coupling @ weakest / turning, -WRONG_TURN, WRONG_TURN), 0.0, 0.0, 0.0])
    turn = WRONG_TURN * np.array([*-np.linalg.solve(shifting, coupling), 1.0, 0.0, 0.0, 0.0])

    def margin(step: Array, is_refitted: bool = False) -> float:
        rivals = [registration.surface.stepped(pose, sign * step) for sign in (1, -1)]
        if is_refitted:
            rivals = [registration.refined(each, FINE_SCALES[1:], PUSHED_LEAN, holds_yaw=True) for each in rivals]
        return min(evidence.margin_over(weigh(registration, rival, excuses_neighbours=False)) for rival in rivals)

    is_learned = registration.surface.unseen is not None
    if registration.surface.hides_yaw:
        return PoseMatch(pose, evidence, margin(shift), 0.0)
    # The noisy normals of a learned model misjudge the shift that makes up for a turn, so its rivals are fitted.
    return PoseMatch(pose, evidence, margin(shift), margin(turn, is_refitted=is_learned))
