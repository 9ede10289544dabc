"""Telling how far an object has turned by the pattern printed on it, where its shape does not tell.

Following one object from frame to frame, finding it again, and saying when it is not sure.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import rotate, wrap
from phys2real.perception.depth.registration import (
    COARSE_SCALES,
    LEAST_CONFIDENCE,
    MOST_CONTRADICTED,
    PUSHED_LEAN,
    WRONG_SHIFT,
    WRONG_TURN,
    PoseMatch,
    Registration,
    judge,
    weigh,
)
from phys2real.perception.depth.search import PoseCandidate, search
from phys2real.perception.depth.surface import CONTINUOUS, SurfaceModel
from phys2real.perception.depth.view import DepthView, Mask, PosedFrame

LEAST_CONTRAST = 3.0
"""A pattern's detail must have this standard deviation, in grey levels."""
LEAST_CORRELATION = 0.6
LEAST_LEAD = 0.15
"""The best yaw must correlate this well, and this much better than those that are `WRONG_TURN` away."""
_STEP = math.radians(2)
_TURNS = _STEP * np.arange(-12, 13)
_POINTS = 300
_BLUR = 4.0
"""Shading is what remains after a blur of this many pixels, and detail is the rest."""
_BLACK = 8.0
"""A pixel without colour is no brighter than this grey level after a recording has compressed it."""
_AROUND = np.ones((5, 5), np.uint8)


def _shows_pattern(view: DepthView) -> Mask:
    """The raised pixels that have a colour.

    Those that a colour lens cannot see are exactly black. Their edges stay with the camera or the arm, so they would
    pass for a pattern that never turns. A recording's compression lifts some a little above black, so those count too
    if, unlike a dark print on the object, their region reaches the border of the view.
    """
    assert view.grey is not None
    is_black = np.pad(view.grey <= _BLACK, 1, constant_values=True).astype(np.uint8)
    cv2.floodFill(is_black, None, (0, 0), 2, flags=8)
    lacks_colour = ((view.grey == 0) | (is_black[1:-1, 1:-1] == 2)).view(np.uint8)
    return view.is_raised & (cv2.dilate(lacks_colour, _AROUND) == 0)


def _detail(view: DepthView, shows_pattern: Mask) -> Array:
    """Each pixel's grey level less its shading, and zero where it does not show the pattern."""
    assert view.grey is not None
    mask = shows_pattern.astype(np.float32)
    shading = cv2.GaussianBlur(view.grey * mask, (0, 0), _BLUR) / cv2.GaussianBlur(mask, (0, 0), _BLUR).clip(min=1e-3)
    return (view.grey - shading) * mask


class TextureTemplate:
    """The fine detail in the brightness of an object that a view showed at a known `pose`."""

    def __init__(self, registration: Registration, pose: Array) -> None:
        view = registration.view
        self.pose = pose
        self._points: Array = np.empty((0, 3))
        self._detail: Array = np.empty(0)
        if view.grey is not None:
            shows_pattern = _shows_pattern(view)
            inner = cv2.erode(shows_pattern.view(np.uint8), _AROUND) > 0
            is_on = registration.off_surface(pose).distances < view.tolerance
            pixel = view.project(registration.measured).pixel
            kept = np.flatnonzero(is_on & inner[pixel])[:_POINTS]
            self._points = registration.surface.unplaced(registration.measured[kept], pose)
            self._detail = _detail(view, shows_pattern)[pixel][kept]

    def turned_to_fit(self, registration: Registration, pose: Array) -> Array | None:
        """`pose`, turned about the object's centre until the pattern matches; None if no one turn stands out."""
        view = registration.view
        if view.grey is None or len(self._points) < _POINTS / 8 or self._detail.std() < LEAST_CONTRAST:
            return None
        surface = registration.surface
        points = np.tile(surface.placed(self._points, pose), (len(_TURNS), 1, 1))
        centre = surface.centre_at(pose)
        points[..., :2] = centre + rotate(points[..., :2] - centre, _TURNS[:, None])
        position, pixel, is_in_view, depth = view.project(points)
        shows_pattern = _shows_pattern(view)
        is_seen = is_in_view & shows_pattern[pixel] & (np.abs(view.depth[pixel] - depth) < 2 * view.tolerance)
        found = is_seen * cv2.remap(_detail(view, shows_pattern), position.astype(np.float32), None, cv2.INTER_LINEAR)
        known = is_seen * self._detail
        correlation = np.sum(found * known, axis=1) / np.sqrt(np.sum(found**2, axis=1) * np.sum(known**2, axis=1) + 1)

        best = int(correlation.argmax())
        apart = round(WRONG_TURN / _STEP)
        if not apart <= best < len(_TURNS) - apart or is_seen[best].mean() < 0.4:
            return None
        rivals = correlation[np.abs(np.arange(len(_TURNS)) - best) >= apart]
        before, peak, after = correlation[best - 1 : best + 2]
        if peak < max(LEAST_CORRELATION, rivals.max() + LEAST_LEAD):
            return None
        turn = _TURNS[best] + _STEP * (after - before) / (2 * (2 * peak - before - after) + 1e-9)
        return surface.turned(pose, turn)


type Doubt = Literal["absent", "several", "hidden"]
"""Why there is no pose: nothing has the object's shape; several things have; or too little of it is seen."""
type YawSource = Literal["shape", "colour"]

POINTING_REACH = 0.05
"""A user's point may be this far beyond the object's radius from its centre [m]."""
MOMENTUM = 0.6
"""Each fit starts from the last pose, moved on by this share of the last motion."""
ABOUT_AS_GOOD = 1.4
"""Of two yaws with the same outline, the one nearer the last is taken unless it has this many times the misfit."""
PATTERN_TURN = math.radians(12)
PATTERN_SHIFT = 0.04
"""The pattern is taken anew once the object has turned or moved this far [rad, m]."""


@dataclass(frozen=True)
class PoseEstimate:
    """What one frame says of the object."""

    pose: Array | None
    """None if the follower is not sure."""
    confidence: float
    """From 0 to 1, that the object is at the pose. There is one from `LEAST_CONFIDENCE` on."""
    yaw_source: YawSource | None = None
    """What fixes the yaw, up to the object's symmetry. With None, the yaw is only a guess."""
    doubt: Doubt | None = None
    places: tuple[Array, ...] = ()
    """With the doubt "several": the centre (2,) of each."""


class PoseTracker:
    """Follows the object with this `surface` in `region` of the table.

    Among look-alikes it takes the one at `point` (2,). A lost object is searched for every `patience` seconds.
    If it looks the same at several yaws, it is first taken to be at the one nearest `yaw`.
    """

    def __init__(
        self,
        surface: SurfaceModel,
        region: shapely.Polygon,
        point: Array | None,
        patience: float,
        yaw: float | None = None,
    ) -> None:
        self.surface = surface
        self._region = region
        self._point = point
        self._patience = patience
        self._first_yaw = yaw
        self._pose: Array | None = None
        self._motion = np.zeros(6)
        self._pattern: TextureTemplate | None = None
        self._is_yaw_settled = False
        """Whether the last search left one yaw, or only such as a symmetry makes equal."""
        self._look_alikes: list[Array] = []
        self._search_at = -math.inf

    def update(self, sight: PosedFrame) -> PoseEstimate:
        """Take in the next frame."""
        finding = PoseEstimate(None, 0.0, doubt="absent")
        has_left = True
        if self._pose is not None:
            last = self._pose
            start = last + MOMENTUM * self._motion
            self._motion = np.zeros(6)
            registration = Registration(self.surface, sight.around(self.surface, start), start)
            match = judge(registration, registration.refined(start, most_lean=PUSHED_LEAN))
            if match.confidence < LEAST_CONFIDENCE:  # it may only have moved farther than a fine fit reaches
                registration = Registration(self.surface, registration.view, match.pose)
                rough = registration.refined(start, COARSE_SCALES, PUSHED_LEAN)
                # After a large turn, that fit has run out of steps, and has compared the wrong sides.
                registration = Registration(self.surface, registration.view, rough)
                match = judge(registration, registration.refined(rough, COARSE_SCALES, PUSHED_LEAN))
            if match.confidence >= LEAST_CONFIDENCE:
                finding = self._accept(registration, match)
                self._motion[:3] = (self._pose - last)[:3]
            else:
                has_left = weigh(registration, self._pose).contradicted > 3 * MOST_CONTRADICTED
                finding = PoseEstimate(None, match.confidence, doubt="absent" if has_left else "hidden")
        is_followed = finding.pose is not None and (self._is_yaw_settled or finding.yaw_source is None)
        # A recording's times need not be in order, so a search also comes if the clock has been set back.
        is_due = not 0 < self._search_at - sight.frame.time <= 2 * self._patience
        if not is_followed and is_due:
            finding = self._search(sight, has_left and finding.pose is None, finding)
        elif not is_followed:
            return finding
        self._search_at = sight.frame.time + self._patience
        return finding

    def _accept(self, registration: Registration, match: PoseMatch) -> PoseEstimate:
        """Settle the yaw of a match whose position is sure, and remember it."""
        pose = match.pose
        source: YawSource | None = "shape"
        # A scan's errors, or the part of a round object that has been seen so far, may seem to fix its yaw, and do not.
        may_mislead = self.surface.unseen is not None or self.surface.symmetry_order == CONTINUOUS
        if match.yaw_confidence < LEAST_CONFIDENCE or (self.surface.is_round and may_mislead):
            pose, source = self._without_help_from_shape(registration, pose)
        is_first_of_round = self._pattern is None and self.surface.is_round
        if is_first_of_round or (source is not None and self._needs_new_pattern(pose)):
            self._pattern = TextureTemplate(registration, pose)
        self._pose = pose
        return PoseEstimate(pose, match.confidence, source)

    def _without_help_from_shape(self, registration: Registration, pose: Array) -> tuple[Array, YawSource | None]:
        """The pose at the yaw that the pattern gives. Failing that, a round object keeps its last yaw."""
        assert self._pose is not None
        held = self.surface.turned(pose, self._pose[2] - pose[2])
        turned = None if self._pattern is None else self._pattern.turned_to_fit(registration, held)
        if turned is not None:
            return registration.refined(turned, (0.005,), PUSHED_LEAN, holds_yaw=True), "colour"
        return (held if self.surface.is_round else pose), None

    def _needs_new_pattern(self, pose: Array) -> bool:
        if self._pattern is None:
            return True
        taken_at = self._pattern.pose
        return abs(wrap(pose[2] - taken_at[2])) > PATTERN_TURN or math.dist(pose[:2], taken_at[:2]) > PATTERN_SHIFT

    def _search(self, sight: PosedFrame, has_left: bool, otherwise: PoseEstimate) -> PoseEstimate:
        """Search the whole view. The object may be far from its last place only if it `has_left` that."""
        surface = self.surface
        last_yaw = self._first_yaw if self._pose is None else self._pose[2]
        found = search(surface, sight, self._region, last_yaw)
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
        best = candidate.match.pose
        pose = self._pose = best if last_yaw is None else self._nearest_twin(candidate, last_yaw)
        has_one_yaw = all(self._is_symmetry(twin[2] - best[2]) for twin in candidate.twins)
        self._is_yaw_settled = has_one_yaw and (self._is_yaw_settled or self._is_symmetry(pose[2] - best[2]))
        self._pattern = None
        registration = Registration(surface, sight.around(surface, pose), pose)
        if last_yaw is not None and surface.symmetry_order > 1:  # a scan's axis is not exactly at its centre
            pose = registration.refined(pose, COARSE_SCALES)
        finding = self._accept(registration, replace(candidate.match, pose=pose))
        if self._is_yaw_settled:
            return finding
        self._pattern = None
        return replace(finding, yaw_source=None)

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

    def _nearest_twin(self, candidate: PoseCandidate, yaw: float) -> Array:
        """Of the poses that look alike, that whose yaw is nearest this one [rad], so that the yaw never flips.

        They are those that this view cannot tell apart, and all that the mesh's symmetry makes equal to them. A real
        camera's errors often favour one of the equal yaws, so the view alone would not list the others. A close
        second counts too if it is the last pose, or if it has the same outline and fits about as well.
        """
        surface = self.surface
        best = candidate.match.pose
        fits = [best, *candidate.twins]
        for pose, presence in candidate.close_seconds:
            is_about_as_good = presence.misfit < ABOUT_AS_GOOD * candidate.match.presence.misfit
            if self._has_stayed_at(pose) or (is_about_as_good and self._is_symmetry(pose[2] - best[2])):
                fits.append(pose)
        poses = (surface.turned(pose, surface.nearest_equal_turn(yaw - pose[2])) for pose in fits)
        return min(poses, key=lambda pose: abs(wrap(pose[2] - yaw)))
