"""A photo with its pinhole camera.

A camera looks along +z, with x to the right and y down. The first pixel's centre is at (0.5, 0.5), as in COLMAP.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Array = NDArray[np.float64]
type Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class View:
    path: Path
    """The picture, without lens distortion."""
    size: tuple[int, int]
    """Width and height [px]."""
    intrinsics: Array
    """(3, 3)"""
    rotation: Array
    """(3, 3), from the world's axes to the camera's."""
    position: Array

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def focal(self) -> float:
        return float(self.intrinsics[0, 0])

    @property
    def world_to_camera(self) -> Array:
        return np.block([[self.rotation, -self.rotation @ self.position[:, None]], [np.eye(4)[3]]])

    def picture(self) -> Image.Image:
        with Image.open(self.path) as image:
            return image.convert("RGB")

    def project(self, points: Array) -> tuple[Array, Array]:
        """The pixels (n, 2) and depths (n,) of points (n, 3). What is behind the camera lands far outside."""
        scaled = (points - self.position) @ (self.intrinsics @ self.rotation).T
        depths = scaled[:, 2]
        return np.where(depths[:, None] > 1e-9, scaled[:, :2] / np.maximum(depths[:, None], 1e-9), -1e6), depths

    def rays(self, pixels: Array) -> Array:
        """The directions (n, 3) through pixels (n, 2), scaled to a depth of one."""
        return np.column_stack([pixels, np.ones(len(pixels))]) @ np.linalg.inv(self.intrinsics @ self.rotation).T

    def frames(self, pixels: Array) -> Mask:
        return ((pixels >= 0) & (pixels < self.size)).all(axis=1)

    def moved(self, transform: Array) -> "View":
        """The same view after a similarity `transform` (4, 4) of the world."""
        linear = transform[:3, :3]
        turn = linear / np.cbrt(np.linalg.det(linear))
        return replace(self, rotation=self.rotation @ turn.T, position=linear @ self.position + transform[:3, 3])

    def cropped(self, box: tuple[int, int, int, int], size: tuple[int, int]) -> "View":
        """The camera of the part in `box` (left, top, right, bottom), resized to `size`."""
        zoom = np.divide(size, np.subtract(box[2:], box[:2]))
        crop = np.array([[zoom[0], 0, -zoom[0] * box[0]], [0, zoom[1], -zoom[1] * box[1]], [0, 0, 1]])
        return replace(self, size=size, intrinsics=crop @ self.intrinsics)


def pixels_of(mask: Mask) -> Array:
    """Their centres (n, 2)."""
    return np.argwhere(mask)[:, ::-1].astype(float) + 0.5


def sample(mask: Mask, pixels: Array) -> Mask:
    """Whether each of pixels (n, 2) is in the mask."""
    inside = ((pixels >= 0) & (pixels < mask.shape[::-1])).all(axis=1)
    columns, rows = np.where(inside[:, None], pixels, 0).astype(int).T
    return inside & mask[rows, columns]


def box_around(mask: Mask, margin: float = 0.0) -> tuple[int, int, int, int]:
    """Left, top, right and bottom, widened by a share of the longer side as far as the picture allows."""
    columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
    low, high = np.array([columns[0], rows[0]]), np.array([columns[-1], rows[-1]]) + 1
    pad = round(margin * (high - low).max())
    (left, top), (right, bottom) = np.maximum(low - pad, 0).tolist(), np.minimum(high + pad, mask.shape[::-1]).tolist()
    return left, top, right, bottom


def meeting_point(origins: Array, directions: Array) -> Array:
    """The point nearest to the lines (n, 3), with stray ones counting for little."""
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    across, weights = np.eye(3) - units[:, :, None] * units[:, None, :], np.ones(len(units))
    for _ in range(10):
        weighted = weights[:, None, None] * across
        point = np.linalg.lstsq(weighted.sum(axis=0), np.einsum("nij,nj->i", weighted, origins), rcond=None)[0]
        misses = np.linalg.norm(np.einsum("nij,nj->ni", across, point - origins), axis=1)
        weights = 1 / (1 + (misses / (2 * np.median(misses) + 1e-12)) ** 2)
    return point


def focus(views: Sequence[View]) -> tuple[Array, float]:
    """The point that the cameras look at, and their median distance from it."""
    positions = np.array([view.position for view in views])
    point = meeting_point(positions, np.array([view.rotation[2] for view in views]))
    return point, float(np.median(np.linalg.norm(positions - point, axis=1)))


def spread_out(views: Sequence[View], count: int, first: int = 0) -> list[int]:
    """The indices of views that look from directions as different as can be."""
    ways, chosen = np.array([view.rotation[2] for view in views]), [first]
    while len(chosen) < min(count, len(views)):
        likeness = (ways @ ways[chosen].T).max(axis=1)
        likeness[chosen] = np.inf
        chosen.append(int(likeness.argmin()))
    return chosen
