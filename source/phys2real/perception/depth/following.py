"""Following all the objects on the table from frame to frame, without ever taking one for another.

Each measured point belongs to the object whose outline is nearest, and the others see it as an occluder. An object is
only ever fitted from its last pose. One that has left its place stays lost until the next look (see `inventory`).

An object at rest is not fitted at all. It keeps its pose until the pusher or a moving object comes near it, or the
camera sees through the place where its surface was, which takes up to 1 cm of motion. So it costs little, and occlusion
cannot make it drift.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from phys2real.geometry.transforms import inverse_transform_points
from phys2real.perception.depth.obstacles import DEPTH_CHANGE
from phys2real.perception.depth.registration import LEAST_CONFIDENCE, Registration, weigh
from phys2real.perception.depth.shape_learning import ShapeLearner
from phys2real.perception.depth.surface import PlacedSurface, SurfaceModel
from phys2real.perception.depth.tracking import PoseEstimate, PoseTracker
from phys2real.perception.depth.view import Mask, PosedFrame

WAKING_GAP = 0.02
"""An object is fitted in every frame while the pusher, or an object that moves, is within this distance of it [m]."""
RESTING_STEP = 0.0015
"""An object whose rim moves less than this from one frame to the next may be at rest [m]."""
UNCOVERED_SHARE = 0.02
"""A resting object is fitted again once the camera sees through this fraction of its surface."""
CHECK_FRAMES = 10
"""Once in this many frames, a resting object is checked for whether it is still in view."""
LOST_SECONDS = 0.5
"""An object whose place has been empty for this long is no longer followed, since another could come there [s]."""
_SAMPLES = 600


class _RestingSurface:
    """The pixels in which a resting object's surface lies, and the depth beyond which the camera sees through it."""

    def __init__(self, placed: PlacedSurface, posed: PosedFrame) -> None:
        surface, pose = placed
        side = surface.seen_from(surface.unplaced(posed.table_from_camera[:3, 3], pose))
        points = inverse_transform_points(posed.table_from_camera, surface.placed(side.points[:_SAMPLES], pose))
        last = np.array(posed.frame.depth.shape[::-1]) - 1
        columns, rows = np.rint(posed.frame.project(points)).clip(0, last).astype(int).T
        self._pixels = rows, columns
        self._farthest = points[:, 2] + DEPTH_CHANGE * points[:, 2] ** 2
        # Along a silhouette, holes come and go, and what shows in them is no sign of motion.
        self._was_covered = (posed.frame.depth[self._pixels] > 0) & ~self._sees_through(posed)

    def is_uncovered(self, posed: PosedFrame) -> bool:
        """Whether the object has moved. An occluder only ever brings the depths nearer."""
        return bool(np.mean(self._sees_through(posed) & self._was_covered) > UNCOVERED_SHARE)

    def _sees_through(self, posed: PosedFrame) -> Mask:
        return posed.frame.depth[self._pixels] > self._farthest


class FollowedObject:
    """One object that has been found on the table.

    Args:
        tracker: Its model and its pose.
        learner: What refines the model, if the object has no mesh.
    """

    def __init__(self, tracker: PoseTracker, learner: ShapeLearner | None = None) -> None:
        self.tracker = tracker
        self.learner = learner
        self.estimate = PoseEstimate(None, 0.0, doubt="absent")
        """The result for the last frame."""
        self.is_moving = False
        self._resting: _RestingSurface | None = None
        self._frames_to_check = 0
        self._present_at = -math.inf

    @property
    def surface(self) -> SurfaceModel:
        """Its model."""
        return self.tracker.surface

    @property
    def placed(self) -> PlacedSurface:
        """Its model at its last pose."""
        assert self.tracker.pose is not None
        return PlacedSurface(self.surface, self.tracker.pose)

    @property
    def is_on_table(self) -> bool:
        """Whether it is seen, or may be hidden in its last place."""
        return self.estimate.doubt != "absent"

    @property
    def is_usable(self) -> bool:
        """Whether the arm may push by the `estimate`: it has a pose, and a fixed yaw unless the object is round."""
        has_yaw = self.estimate.yaw_source is not None and self.tracker.is_yaw_settled
        return self.estimate.pose is not None and (has_yaw or self.surface.is_round)

    def shows_new_side(self, posed: PosedFrame) -> bool:
        """Whether the frame that gave the `estimate` would add to the shape of an object that has no mesh."""
        pose = self.estimate.pose
        if self.learner is None or pose is None or self.estimate.yaw_source is None:
            return False
        return self.learner.is_new_view(posed.table_from_camera[:3, 3], pose, self.estimate.behind_arm)

    def take_refined_model(self) -> None:
        """Go on with the `learner`'s newest model."""
        assert self.learner is not None
        self.tracker.surface = self.learner.surface

    def resume(self, estimate: PoseEstimate, time: float) -> None:
        """Go on from what a look at this time [s] has found."""
        self.estimate = estimate
        self.is_moving = False
        self._resting = None
        self._present_at = time if self.is_on_table else -math.inf

    def follow(self, posed: PosedFrame, is_touched: bool) -> None:
        """Update the `estimate` from a frame, in which something may be pushing the object if it `is_touched`."""
        if not self.is_on_table and posed.frame.time - self._present_at > LOST_SECONDS:
            return
        self._frames_to_check -= 1
        if is_touched or self._resting is None or self._resting.is_uncovered(posed):
            self._fit(posed, is_touched)
        elif self._frames_to_check <= 0:
            self._check_in_place(posed)
        if self.is_on_table:
            self._present_at = posed.frame.time

    def _fit(self, posed: PosedFrame, is_touched: bool) -> None:
        before = self.placed.pose
        self.estimate = self.tracker.follow(posed)
        x, y, yaw = (self.placed.pose - before)[:3]
        self.is_moving = math.hypot(x, y) + abs(yaw) * self.surface.radius > RESTING_STEP
        is_at_rest = self.is_on_table and not (is_touched or self.is_moving)
        self._resting = _RestingSurface(self.placed, posed) if is_at_rest else None
        self._frames_to_check = CHECK_FRAMES

    def _check_in_place(self, posed: PosedFrame) -> None:
        if not self.is_usable:
            self._fit(posed, is_touched=False)
            return
        surface, pose = self.placed
        evidence = weigh(Registration(surface, posed.around(surface, pose), pose), pose)
        self.estimate = replace(self.estimate, confidence=evidence.confidence, behind_arm=evidence.behind_arm)
        self._frames_to_check = CHECK_FRAMES
        if evidence.confidence < LEAST_CONFIDENCE:
            self._fit(posed, is_touched=False)


def among_others(posed: PosedFrame, own: FollowedObject, objects: Sequence[FollowedObject]) -> PosedFrame:
    """The frame as one object's tracker sees it.

    Args:
        posed: The frame.
        own: The object.
        objects: The objects whose points it must leave alone. It may be among them.
    """
    placed = own.placed
    others = [each.placed for each in objects if each is not own and each.is_on_table]
    return posed.among([other for other in others if _may_adjoin(placed, other)], placed)


def follow_all(objects: Sequence[FollowedObject], posed: PosedFrame, may_rest: bool = True) -> None:
    """Update each object's estimate from the next frame.

    Args:
        objects: The objects.
        posed: The frame.
        may_rest: Whether an object at rest is spared the fit. That needs a camera that is fixed.
    """
    arm = np.concatenate([np.empty((0, 3)), *(solid.corners for solid in posed.arm)])
    # An object that moves comes first, so that its neighbours are fitted to what it leaves them.
    for own in sorted(objects, key=lambda each: not each.is_moving):
        if own.estimate.pose is None and any(_has_taken_place_of(own, each) for each in objects):
            own.resume(PoseEstimate(None, 0.0, doubt="absent"), posed.frame.time)
            continue
        moving = [each.placed for each in objects if each is not own and each.is_moving]
        pushing = np.concatenate([arm, *(surface.placed(surface.points[:_SAMPLES], pose) for surface, pose in moving)])
        is_touched = not may_rest or bool((own.placed.distance(pushing) < WAKING_GAP).any())
        own.follow(among_others(posed, own, objects), is_touched)


def _has_taken_place_of(lost: FollowedObject, other: FollowedObject) -> bool:
    """Whether another object is so near the place of one that has no pose that a fit could settle on it."""
    if other.estimate.pose is None:
        return False
    if lost.is_on_table:
        return lost.placed.overlaps(other.placed)
    return bool(lost.placed.outline.dwithin(other.placed.outline, WAKING_GAP))


def _may_adjoin(placed: PlacedSurface, other: PlacedSurface) -> bool:
    """Whether points of the other object could pass for points of the first, or for a part not yet seen of it."""
    corners = placed.surface.envelope_corners - placed.surface.centre
    reach = np.linalg.norm(corners, axis=1).max() + other.surface.radius + 2 * WAKING_GAP
    return bool(math.dist(placed.centre, other.centre) < reach)
