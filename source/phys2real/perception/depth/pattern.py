"""Telling how far an object has turned by the pattern printed on it, where its shape does not tell."""

import math

import cv2
import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import rotate
from phys2real.perception.depth.evidence import WRONG_TURN
from phys2real.perception.depth.registration import Registration
from phys2real.perception.depth.view import Mask, View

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


def _shows_pattern(view: View) -> Mask:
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


def _detail(view: View, shows_pattern: Mask) -> Array:
    """Each pixel's grey level less its shading, and zero where it does not show the pattern."""
    assert view.grey is not None
    mask = shows_pattern.astype(np.float32)
    shading = cv2.GaussianBlur(view.grey * mask, (0, 0), _BLUR) / cv2.GaussianBlur(mask, (0, 0), _BLUR).clip(min=1e-3)
    return (view.grey - shading) * mask


class Pattern:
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
