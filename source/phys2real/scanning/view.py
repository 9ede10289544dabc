"""A photo with its pinhole camera.

A camera looks along +z, with x to the right and y down. The first pixel's centre is at (0.5, 0.5), as in COLMAP.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from phys2real.geometry.arrays import Array

type Mask = NDArray[np.bool_]
type Box = tuple[int, int, int, int]
"""A part of a picture: left, top, right and bottom [px]."""
type Silhouette = tuple[View, Mask]
"""A view, and the object's mask (height, width) in it."""


def scale_of(similarity: Array) -> float:
    """The factor by which a similarity transform (4, 4) scales lengths."""
    return float(np.cbrt(np.linalg.det(similarity[:3, :3])))


def rotation_of(similarity: Array) -> Array:
    """The rotation (3, 3) in a similarity transform (4, 4)."""
    return similarity[:3, :3] / scale_of(similarity)


def homogeneous(pixels: Array) -> Array:
    """Pixels (n, 2) with a third coordinate of one."""
    return np.column_stack([pixels, np.ones(len(pixels))])


@dataclass(frozen=True, eq=False)
class View:
    """A photo, and the camera that took it."""

    path: Path
    """The picture, without lens distortion."""
    size: tuple[int, int]
    """Width and height [px]."""
    intrinsics: Array
    """The calibration matrix (3, 3) [px]."""
    rotation: Array
    """The rotation (3, 3) from the world's axes to the camera's."""
    position: Array
    """The camera's centre (3,) in the world."""

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def focal(self) -> float:
        return float(self.intrinsics[0, 0])

    @property
    def right(self) -> Array:
        """The camera's x axis in the world."""
        return self.rotation[0]

    @property
    def down(self) -> Array:
        """The camera's y axis in the world."""
        return self.rotation[1]

    @property
    def forward(self) -> Array:
        """The direction in which the camera looks, in the world."""
        return self.rotation[2]

    @property
    def world_to_camera(self) -> Array:
        """The rigid transform (4, 4) from the world to the camera's frame."""
        transform = np.eye(4)
        transform[:3, :3] = self.rotation
        transform[:3, 3:] = -self.rotation @ self.position[:, None]
        return transform

    def picture(self) -> Image.Image:
        with Image.open(self.path) as image:
            return image.convert("RGB")

    def project(self, points: Array) -> tuple[Array, Array]:
        """The pixels (n, 2) and depths (n,) of points (n, 3). What is behind the camera lands far outside."""
        scaled = (points - self.position) @ (self.intrinsics @ self.rotation).T
        depths = scaled[:, 2]
        pixels = scaled[:, :2] / np.maximum(depths[:, None], 1e-9)
        return np.where(depths[:, None] > 1e-9, pixels, -1e6), depths

    def pixels(self, points: Array) -> Array:
        """The pixels (n, 2) of points (n, 3), as `project` gives them."""
        return self.project(points)[0]

    def rays(self, pixels: Array) -> Array:
        """The directions (n, 3) through pixels (n, 2), scaled to a depth of one."""
        return homogeneous(pixels) @ np.linalg.inv(self.intrinsics @ self.rotation).T

    def in_frame(self, pixels: Array) -> Mask:
        """Whether each of pixels (n, 2) lies in the picture."""
        return ((pixels >= 0) & (pixels < self.size)).all(axis=1)

    def moved(self, transform: Array) -> "View":
        """The same view after a similarity `transform` (4, 4) of the world."""
        rotation = self.rotation @ rotation_of(transform).T
        position = transform[:3, :3] @ self.position + transform[:3, 3]
        return replace(self, rotation=rotation, position=position)

    def cropped(self, box: Box, size: tuple[int, int]) -> "View":
        """The camera of the picture's part in `box`, resized to `size`."""
        left, top, right, bottom = box
        zoom_x, zoom_y = np.divide(size, (right - left, bottom - top))
        crop = np.array([[zoom_x, 0, -zoom_x * left], [0, zoom_y, -zoom_y * top], [0, 0, 1]])
        return replace(self, size=size, intrinsics=crop @ self.intrinsics)


def pixels_of(mask: Mask) -> Array:
    """The centres (n, 2) of the pixels in a mask, as x and y."""
    return np.argwhere(mask)[:, ::-1].astype(float) + 0.5


def sample(mask: Mask, pixels: Array) -> Mask:
    """Whether each of pixels (n, 2) is in the mask."""
    inside = ((pixels >= 0) & (pixels < mask.shape[::-1])).all(axis=1)
    columns, rows = np.where(inside[:, None], pixels, 0).astype(int).T
    return inside & mask[rows, columns]


def bounding_box(mask: Mask, margin: float = 0.0) -> Box:
    """The box around a mask, widened by the share `margin` of its longer side as far as the picture allows."""
    height, width = mask.shape
    columns = np.flatnonzero(mask.any(axis=0)).tolist()
    rows = np.flatnonzero(mask.any(axis=1)).tolist()
    left, right = columns[0], columns[-1] + 1
    top, bottom = rows[0], rows[-1] + 1
    pad = round(margin * max(right - left, bottom - top))
    return max(left - pad, 0), max(top - pad, 0), min(right + pad, width), min(bottom + pad, height)


def iou(one: Mask, other: Mask) -> float:
    """The intersection over union of two masks."""
    return int(np.count_nonzero(one & other)) / max(1, int(np.count_nonzero(one | other)))


def triangulate(origins: Array, directions: Array) -> Array:
    """The point nearest to lines with these `origins` and `directions` (n, 3). Cauchy weights discount stray lines."""
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    projectors = np.eye(3) - units[:, :, None] * units[:, None, :]  # onto the plane normal to each line
    weights = np.ones(len(units))
    for _ in range(10):
        weighted = weights[:, None, None] * projectors
        point = np.linalg.lstsq(weighted.sum(axis=0), np.einsum("nij,nj->i", weighted, origins), rcond=None)[0]
        residuals = np.linalg.norm(np.einsum("nij,nj->ni", projectors, point - origins), axis=1)
        weights = 1 / (1 + (residuals / (2 * np.median(residuals) + 1e-12)) ** 2)
    return point


def look_at_point(views: Sequence[View]) -> tuple[Array, float]:
    """The point that the cameras look at, and their median distance from it."""
    positions = np.array([view.position for view in views])
    point = triangulate(positions, np.array([view.forward for view in views]))
    return point, float(np.median(np.linalg.norm(positions - point, axis=1)))


def diverse_views(views: Sequence[View], count: int, first: int = 0) -> list[int]:
    """The indices of `count` views that look in directions as different as can be, by farthest-point sampling."""
    directions = np.array([view.forward for view in views])
    chosen = [first]
    while len(chosen) < min(count, len(views)):
        similarity_to_chosen = (directions @ directions[chosen].T).max(axis=1)
        similarity_to_chosen[chosen] = np.inf
        chosen.append(int(similarity_to_chosen.argmin()))
    return chosen
