"""Following one object from frame to frame, finding it again once it is lost, and reporting when the pose is unsure.

Each frame is registered by ICP from the last pose. Where the shape does not constrain the yaw, the object's texture
does. With neither, as for a plain mug whose handle is hidden, the yaw is reported as not fixed. A
symmetric object keeps the equivalent yaw that is nearest its last, also when it is found again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import wrap
from phys2real.perception.depth.registration import (
    COARSE_SCALES,
    FINE_SCALES,
    LEAST_CONFIDENCE,
    MOST_CONTRADICTED,
    PUSHED_LEAN,
    WRONG_SHIFT,
    WRONG_TURN,
    IcpResiduals,
    PoseMatch,
    Registration,
    judge,
    weigh,
)
from phys2real.perception.depth.search import PoseCandidate, search
from phys2real.perception.depth.surface import PlacedSurface, SurfaceModel
from phys2real.perception.depth.texture import Texture, TextureImage
from phys2real.perception.depth.view import PosedFrame

type Doubt = Literal["absent", "several", "hidden"]
"""Why there is no pose: nothing has the object's shape, several things have it, or too little of it is seen."""
type YawSource = Literal["shape", "colour"]

POINTING_REACH = 0.05
"""The point with which a user picks the object may be this far outside the object's bounding circle [m]."""
MOMENTUM = 0.6
"""ICP starts from the last pose plus this fraction of the last frame's motion."""
ABOUT_AS_GOOD = 1.4
"""Of two yaws with the same outline, the one nearer the last is kept unless its misfit is this many times larger."""


@dataclass(frozen=True)
class PoseEstimate:
    """The tracker's result for one frame."""

    pose: Array | None
    """The pose (6,), or None if the confidence is below `LEAST_CONFIDENCE`."""
    confidence: float
    """The confidence in the pose, from 0 to 1."""
    yaw_source: YawSource | None = None
    """What fixes the yaw, up to the object's symmetry. With None, the yaw is only a guess."""
    doubt: Doubt | None = None
    places: tuple[Array, ...] = ()
    """If the doubt is "several": the centre (2,) of each candidate [m]."""
    behind_arm: float = 0.0
    """The fraction of the object's visible surface that the arm occludes."""


class PoseTracker:
    """Follows one object through successive frames.

    If several things match the model, it reports no pose unless `point` picks one, and it then stays on that one. A
    lost object is accepted elsewhere only once its last place is seen to be empty.

    Args:
        surface: The object's model.
        region: The part of the table to search.
        point: The object's approximate x and y [m], or None.
        search_interval: The time between two searches for a lost object [s].
        yaw: The expected yaw [rad]. Of a symmetric object's equivalent yaws, the nearest to it is taken at first.
    """

    def __init__(
        self,
        surface: SurfaceModel,
        region: shapely.Polygon,
        point: Array | None,
        search_interval: float,
        yaw: float | None = None,
    ) -> None:
        self.surface = surface
        self._region = region
        self._point = point
        self._search_interval = search_interval
        self._first_yaw = yaw
        self._pose: Array | None = None
        self._motion = np.zeros(6)
        self._texture = Texture()
        self._is_yaw_settled = False
        self._look_alikes: list[Array] = []
        self._search_at = -math.inf

    @property
    def pose(self) -> Array | None:
        """The last pose (6,) that was sure, if there has been one."""
        return self._pose

    @property
    def is_yaw_settled(self) -> bool:
        """Whether the last search left a single yaw, up to the object's symmetry."""
        return self._is_yaw_settled

    def begin(self, pose: Array, posed: PosedFrame) -> None:
        """Start from the pose (6,) at which the model has just been learned from this frame."""
        self._pose = pose
        self._is_yaw_settled = True
        self._texture.note(TextureImage(posed.around(self.surface, pose)), PlacedSurface(self.surface, pose))

    def move_to(self, pose: Array) -> None:
        """Go on from this pose (6,), which is known by other means."""
        self._pose = pose
        self._motion = np.zeros(6)

    def follow(self, posed: PosedFrame) -> PoseEstimate:
        """Estimate the pose in the next frame by ICP from the last pose, with no search.

        Without a pose, the doubt is "absent" if the last place is seen to be empty, and otherwise "hidden".
        """
        if self._pose is None:
            return PoseEstimate(None, 0.0, doubt="absent")
        last = self._pose
        start = last + MOMENTUM * self._motion
        self._motion = np.zeros(6)
        registration = Registration(self.surface, posed.around(self.surface, start), start)
        image = TextureImage(registration.view)
        textured = self._texture_residuals(image, start)
        match = judge(registration, registration.refined(start, FINE_SCALES, PUSHED_LEAN, more=textured))
        if match.confidence < LEAST_CONFIDENCE:  # it may only have moved farther than a fine fit reaches
            registration = Registration(self.surface, registration.view, match.pose)
            rough = registration.refined(start, COARSE_SCALES, PUSHED_LEAN)
            # After a large turn, that fit has run out of steps, and has compared the wrong sides.
            registration = Registration(self.surface, registration.view, rough)
            match = judge(registration, registration.refined(rough, COARSE_SCALES, PUSHED_LEAN, more=textured))
        if textured and match.position_confidence < LEAST_CONFIDENCE and len(textured(match.pose).points):
            match = replace(match, position_confidence=LEAST_CONFIDENCE)  # the texture holds it along a flat face
        if match.confidence < LEAST_CONFIDENCE:
            has_left = weigh(registration, last).contradicted > 3 * MOST_CONTRADICTED
            return PoseEstimate(None, match.confidence, doubt="absent" if has_left else "hidden")
        estimate = self._accept(registration, image, match)
        self._motion[:3] = (self._pose - last)[:3]
        return estimate

    def update(self, posed: PosedFrame) -> PoseEstimate:
        """Estimate the pose in the next frame, and search for the object if it is lost and a search is due."""
        estimate = self.follow(posed)
        is_followed = estimate.pose is not None and (self._is_yaw_settled or estimate.yaw_source is None)
        # A recording's times need not be in order, so a search also comes if the clock has been set back.
        is_due = not 0 < self._search_at - posed.frame.time <= 2 * self._search_interval
        if not is_followed and is_due:
            estimate = self._search(posed, estimate.doubt == "absent", estimate)
        elif not is_followed:
            return estimate
        self._search_at = posed.frame.time + self._search_interval
        return estimate

    def _texture_residuals(self, image: TextureImage, start: Array) -> Callable[[Array], IcpResiduals] | None:
        """What the texture adds to the fit of a learned model, along which a smooth object would slip as it turns."""
        keyframe = self._texture.nearest(image.view, PlacedSurface(self.surface, start))
        if self.surface.unseen is None or keyframe is None or not keyframe.is_textured:
            return None
        return lambda pose: keyframe.residuals(image, PlacedSurface(self.surface, pose))

    def _accept(self, registration: Registration, image: TextureImage, match: PoseMatch) -> PoseEstimate:
        """Settle the yaw of a match whose position is sure, and remember it."""
        pose = match.pose
        source: YawSource | None = "shape"
        if match.yaw_confidence < LEAST_CONFIDENCE:
            pose, source = self._without_help_from_shape(registration, image, pose)
        if source is not None or (self.surface.is_round and not self._texture.keyframes):
            self._texture.note(image, PlacedSurface(self.surface, pose))
        self._pose = pose
        return PoseEstimate(pose, match.confidence, source, behind_arm=match.evidence.behind_arm)

    def _without_help_from_shape(
        self, registration: Registration, image: TextureImage, pose: Array
    ) -> tuple[Array, YawSource | None]:
        """The pose at the yaw that the texture gives. Failing that, a round object keeps its last yaw."""
        assert self._pose is not None
        surface = self.surface
        held = surface.turned(pose, self._pose[2] - pose[2]) if surface.is_round else pose
        placed = PlacedSurface(surface, held)
        keyframe = self._texture.nearest(image.view, placed)
        turn = keyframe.best_turn(image, placed) if keyframe and keyframe.is_textured else None
        if turn is None:
            return held, None
        turned = surface.turned(held, turn)
        textured = self._texture_residuals(image, turned)
        return registration.refined(turned, (0.005,), PUSHED_LEAN, textured is None, textured), "colour"

    @property
    def _last_yaw(self) -> float | None:
        return self._first_yaw if self._pose is None else self._pose[2]

    def _search(self, posed: PosedFrame, has_left: bool, otherwise: PoseEstimate) -> PoseEstimate:
        """Search the whole frame. A distant candidate is accepted only if the object `has_left` its last place."""
        surface = self.surface
        found = search(surface, posed, self._region, self._last_yaw)
        centres = [surface.centre_at(candidate.match.pose) for candidate in found]
        eligible = [index for index, centre in enumerate(centres) if self._may_be_at(centre, has_left)]
        if self._pose is None and self._point is not None and eligible:
            point = self._point
            eligible = [min(eligible, key=lambda index: math.dist(centres[index], point))]
        if len(eligible) > 1:
            return PoseEstimate(None, 0.0, doubt="several", places=tuple(centres[index] for index in eligible))
        if not eligible:
            return otherwise if otherwise.pose is None else replace(otherwise, yaw_source=None)
        (chosen,) = eligible
        candidate = found[chosen]
        if candidate.match.confidence < LEAST_CONFIDENCE:
            return PoseEstimate(None, candidate.match.confidence, doubt="hidden")

        self._look_alikes += centres[:chosen] + centres[chosen + 1 :]
        return self.adopt(candidate, posed)

    def adopt(self, candidate: PoseCandidate, posed: PosedFrame) -> PoseEstimate:
        """Take a candidate that a search of this frame has found for the object, at the yaw nearest its last."""
        surface = self.surface
        last_yaw = self._last_yaw
        self._motion = np.zeros(6)
        best = candidate.match.pose
        pose = self._pose = best if last_yaw is None else self._nearest_equivalent(candidate, last_yaw)
        has_one_yaw = all(self._is_symmetry(tie[2] - best[2]) for tie in candidate.ties)
        self._is_yaw_settled = has_one_yaw and (self._is_yaw_settled or self._is_symmetry(pose[2] - best[2]))
        self._texture = Texture()
        registration = Registration(surface, posed.around(surface, pose), pose)
        if last_yaw is not None and surface.symmetry_order > 1:  # a scan's axis is not exactly at its centre
            pose = registration.refined(pose, COARSE_SCALES)
        estimate = self._accept(registration, TextureImage(registration.view), replace(candidate.match, pose=pose))
        if self._is_yaw_settled:
            return estimate
        self._texture = Texture()
        return replace(estimate, yaw_source=None)

    def _may_be_at(self, centre: Array, has_left: bool) -> bool:
        radius = self.surface.radius
        if self._pose is None:
            return self._point is None or math.dist(centre, self._point) < radius + POINTING_REACH
        if any(math.dist(centre, other) < radius / 2 for other in self._look_alikes):
            return False
        return has_left or math.dist(centre, self.surface.centre_at(self._pose)) < radius / 2

    def _is_symmetry(self, turn: float) -> bool:
        """Whether this turn [rad] between two fits leaves the whole shape, or at least the outline, as it was."""
        is_equal = abs(wrap(turn - self.surface.nearest_equal_turn(turn))) < WRONG_TURN
        return bool(is_equal) or self.surface.looks_same_after(turn)

    def _has_stayed_at(self, pose: Array) -> bool:
        """Whether this is about the last pose."""
        if self._pose is None:
            return False
        shift = math.dist(self.surface.centre_at(pose), self.surface.centre_at(self._pose))
        return shift < WRONG_SHIFT and bool(abs(wrap(pose[2] - self._pose[2])) < WRONG_TURN)

    def _nearest_equivalent(self, candidate: PoseCandidate, yaw: float) -> Array:
        """Of the equivalent poses, the one whose yaw is nearest `yaw` [rad], so that the reported yaw never flips.

        Equivalent are the poses that fit this frame equally well, and their images under the mesh's symmetry. A real
        camera's errors often favour one symmetric yaw, so the frame alone would not list the others. A close second
        counts too if it is the last pose, or if it has the same outline and fits about as well.
        """
        surface = self.surface
        best = candidate.match.pose
        fits = [best, *candidate.ties]
        for pose, evidence in candidate.close_seconds:
            is_about_as_good = evidence.misfit < ABOUT_AS_GOOD * candidate.match.evidence.misfit
            if self._has_stayed_at(pose) or (is_about_as_good and self._is_symmetry(pose[2] - best[2])):
                fits.append(pose)
        poses = (surface.turned(pose, surface.nearest_equal_turn(yaw - pose[2])) for pose in fits)
        return min(poses, key=lambda pose: abs(wrap(pose[2] - yaw)))
