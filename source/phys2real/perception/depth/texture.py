"""Measuring an object's turn from its colour pattern, where its shape says little about it.

A keyframe holds the high-pass filtered brightness at some points of the surface, from one direction of view. Later
frames are compared with the keyframe that has the nearest direction, so an object that rocks back and forth, or turns
full circle, does not drift.
"""

import math
from functools import cached_property

import cv2
import numpy as np
import trimesh

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import rotate
from phys2real.perception.depth.registration import WRONG_TURN, IcpResiduals
from phys2real.perception.depth.surface import PlacedSurface
from phys2real.perception.depth.view import DepthView, Mask

LEAST_CONTRAST = 3.0
"""A usable texture has at least this standard deviation, in grey levels."""
LEAST_CORRELATION = 0.6
LEAST_LEAD = 0.15
"""The best yaw must reach `LEAST_CORRELATION`, and lead those that are `WRONG_TURN` away by this much."""
KEYFRAME_ANGLE = math.radians(12)
"""A new keyframe is taken once the direction of view is this far from that of all the others [rad]."""
_STEP = math.radians(2)
_TURNS = _STEP * np.arange(-12, 13)
_POINTS = 400
_FEWEST_POINTS = 40
_BLUR = 4.0
"""The scale of the high-pass filter that separates texture from shading [px]."""
_FARTHEST_SHIFT = 2.0
"""The brightness is taken to be linear over this many pixels."""
_BLACK = 8.0
"""After JPEG compression, a pixel without colour may be as bright as this grey level."""
_AROUND = np.ones((5, 5), np.uint8)


class TextureImage:
    """The texture of the raised things in a `view`."""

    def __init__(self, view: DepthView) -> None:
        self.view = view

    @cached_property
    def is_shown(self) -> Mask:
        """The raised pixels that have a colour.

        Pixels that the colour lens cannot see are exactly black. Their edges move with the camera or the arm, so they
        would pass for a texture that never turns. Compression lifts some of them slightly above black. Those are left
        out too if their region reaches the view's border, which a dark print on the object does not.
        """
        grey = self.view.grey
        if grey is None:
            return np.zeros_like(self.view.is_raised)
        is_black = np.pad(grey <= _BLACK, 1, constant_values=True).astype(np.uint8)
        cv2.floodFill(is_black, None, (0, 0), 2, flags=8)
        lacks_colour = ((grey == 0) | (is_black[1:-1, 1:-1] == 2)).view(np.uint8)
        return self.view.is_raised & (cv2.dilate(lacks_colour, _AROUND) == 0)

    @cached_property
    def detail(self) -> Array:
        """(rows, columns, 3): the high-pass filtered grey level, and its slopes to the right and downwards."""
        mask = self.is_shown.astype(np.float32)
        grey = mask if self.view.grey is None else self.view.grey * mask
        fine, shading = (
            cv2.GaussianBlur(grey, (0, 0), blur) / cv2.GaussianBlur(mask, (0, 0), blur).clip(min=1e-3)
            for blur in (0.7, _BLUR)
        )
        down, right = np.gradient(fine - shading)
        return np.dstack([fine - shading, right, down])

    def at(self, points: Array) -> tuple[Array, Mask]:
        """The `detail` (k, n, 3) at points (k, n, 3) of the table frame, and whether each point is seen."""
        view = self.view
        position, pixel, is_in_view, depth = view.project(points)
        is_seen = is_in_view & self.is_shown[pixel] & (np.abs(view.depth[pixel] - depth) < 2 * view.tolerance)
        detail: np.ndarray = cv2.remap(self.detail, position.astype(np.float32), None, cv2.INTER_LINEAR)
        return detail, is_seen


class Keyframe:
    """The texture of an object, sampled at points of its surface in an `image` in which it is known to be `placed`."""

    def __init__(self, image: TextureImage, placed: PlacedSurface) -> None:
        view = image.view
        self.direction = _direction_of_view(view, placed)
        rows, columns = np.nonzero(cv2.erode(image.is_shown.view(np.uint8), np.ones((3, 3), np.uint8)))
        own = np.flatnonzero(placed.distance(view.points[rows, columns]) < view.tolerance)
        kept = np.random.default_rng(0).permutation(own)[:_POINTS]
        self._points = placed.surface.unplaced(view.points[rows[kept], columns[kept]], placed.pose)
        self._detail = image.detail[rows[kept], columns[kept], 0] if len(kept) else np.empty(0)
        self.is_textured = len(kept) >= _FEWEST_POINTS and self._detail.std() >= LEAST_CONTRAST

    def seen_share(self, image: TextureImage, placed: PlacedSurface) -> float:
        """The fraction of its points that an image shows."""
        return float(image.at(placed.surface.placed(self._points, placed.pose)[None])[1].mean())

    def residuals(self, image: TextureImage, placed: PlacedSurface) -> IcpResiduals:
        """How far each point must move across the line of sight to match its brightness, as in optical flow."""
        view, (surface, pose) = image.view, placed
        points = surface.placed(self._points, pose)
        (found,), (is_seen,) = image.at(points[None])
        slopes = np.hypot(found[:, 1], found[:, 2])
        is_used = np.zeros_like(is_seen)
        known, detail = self._detail * is_seen, found[:, 0] * is_seen
        power, known_power = np.sum(detail**2) + 1, np.sum(known**2) + 1
        if is_seen.sum() >= _FEWEST_POINTS and known @ detail > LEAST_CORRELATION * math.sqrt(power * known_power):
            is_used = is_seen & (slopes > np.median(slopes[is_seen]))
        pixels = (known * math.sqrt(power / known_power) - detail)[is_used] / slopes[is_used]
        uphill = found[is_used, 1:] / slopes[is_used, None] * np.sign(pixels)[:, None]
        offsets = (points[is_used] - view.camera) @ view.axes
        across = np.column_stack([uphill, -np.sum(uphill * offsets[:, :2], axis=1) / offsets[:, 2]])
        directions = across @ view.axes.T @ surface.table_from_object(pose)[:3, :3]
        distances = np.abs(pixels).clip(max=_FARTHEST_SHIFT) * offsets[:, 2] / view.focal
        return IcpResiduals(self._points[is_used], directions, distances)

    def best_turn(self, image: TextureImage, placed: PlacedSurface) -> float | None:
        """The turn about the object's centre [rad] to the peak of the normalised correlation; None if none is clear."""
        points = np.tile(placed.surface.placed(self._points, placed.pose), (len(_TURNS), 1, 1))
        points[..., :2] = placed.centre + rotate(points[..., :2] - placed.centre, _TURNS[:, None])
        details, is_seen = image.at(points)
        found = is_seen * details[..., 0]
        known = is_seen * self._detail
        correlation = np.sum(found * known, axis=1) / np.sqrt(np.sum(found**2, axis=1) * np.sum(known**2, axis=1) + 1)
        correlation[is_seen.sum(axis=1) < _FEWEST_POINTS] = 0.0

        best = int(correlation.argmax())
        apart = round(WRONG_TURN / _STEP)
        if not apart <= best < len(_TURNS) - apart:
            return None
        rivals = correlation[np.abs(np.arange(len(_TURNS)) - best) >= apart]
        before, peak, after = correlation[best - 1 : best + 2]
        if peak < max(LEAST_CORRELATION, rivals.max() + LEAST_LEAD):
            return None
        return float(_TURNS[best] + _STEP * (after - before) / (2 * (2 * peak - before - after) + 1e-9))


class Texture:
    """The keyframes of one object."""

    def __init__(self) -> None:
        self.keyframes: list[Keyframe] = []

    def nearest(self, view: DepthView, placed: PlacedSurface) -> Keyframe | None:
        """The keyframe whose direction of view is nearest to this one, and of two alike the newer."""
        direction = _direction_of_view(view, placed)
        return max(reversed(self.keyframes), key=lambda each: each.direction @ direction, default=None)

    def note(self, image: TextureImage, placed: PlacedSurface) -> None:
        """Take a keyframe of an object whose pose is sure, unless the nearest one still serves."""
        nearest = self.nearest(image.view, placed)
        if nearest is not None and nearest.direction @ _direction_of_view(image.view, placed) > math.cos(
            KEYFRAME_ANGLE
        ):
            if not nearest.is_textured or nearest.seen_share(image, placed) > 0.5:
                return
            self.keyframes.remove(nearest)
        self.keyframes.append(Keyframe(image, placed))


def _direction_of_view(view: DepthView, placed: PlacedSurface) -> Array:
    return trimesh.unitize(placed.surface.unplaced(view.camera, placed.pose) - placed.surface.middle)
