"""Posed photos: projection, masks, triangulation, and which parts of a mesh the photos saw.

A camera looks along +z, with x to the right and y down. The first pixel's centre is at (0.5, 0.5), as in COLMAP.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import NDArray
from PIL import Image

from phys2real.geometry.arrays import Array
from phys2real.geometry.raycasting import RayCaster
from phys2real.geometry.transforms import transform_points
from phys2real.geometry.vision import NEAR_PLANE, Intrinsics, intrinsics_of, project, unproject

type Mask = NDArray[np.bool_]
type Box = tuple[int, int, int, int]
"""A part of a picture: left, top, right and bottom [px]."""
type Silhouette = tuple[CameraView, Mask]
"""A view, and the object's mask (height, width) in it."""


def scale_of(similarity: Array) -> float:
    """The factor by which a similarity transform (4, 4) scales lengths."""
    return float(np.cbrt(np.linalg.det(similarity[:3, :3])))


def rotation_of(similarity: Array) -> Array:
    """The rotation (3, 3) in a similarity transform (4, 4)."""
    return similarity[:3, :3] / scale_of(similarity)


@dataclass(frozen=True, eq=False)
class CameraView:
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
        return np.block([[self.rotation, -self.rotation @ self.position[:, None]], [np.eye(4)[3]]])

    def picture(self) -> Image.Image:
        """The photo, read from its file, in RGB."""
        with Image.open(self.path) as image:
            return image.convert("RGB")

    def project(self, points: Array) -> tuple[Array, Array]:
        """The pixels (n, 2) and depths (n,) of points (n, 3). What is behind the camera lands far outside."""
        in_camera = transform_points(self.world_to_camera, points)
        pixels = project(intrinsics_of(self.intrinsics), in_camera)
        return np.where(in_camera[:, 2:] > NEAR_PLANE, pixels, -1e6), in_camera[:, 2]

    def pixels(self, points: Array) -> Array:
        """The pixels (n, 2) of points (n, 3), as `project` gives them."""
        return self.project(points)[0]

    def rays(self, pixels: Array) -> Array:
        """The directions (n, 3) through pixels (n, 2), scaled to a depth of one."""
        return unproject(intrinsics_of(self.intrinsics), pixels) @ self.rotation

    def in_frame(self, pixels: Array) -> Mask:
        """Whether each of pixels (n, 2) lies in the picture."""
        return ((pixels >= 0) & (pixels < self.size)).all(axis=1)

    @property
    def opencv_intrinsics(self) -> Intrinsics:
        """The intrinsics with the first pixel's centre at (0, 0), as OpenCV and Open3D have it."""
        fx, fy, cx, cy = intrinsics_of(self.intrinsics)
        return fx, fy, cx - 0.5, cy - 0.5

    def silhouette(self, mesh: RayCaster) -> Mask:
        """The mask (height, width) of a mesh in this view."""
        width, height = self.size
        seen = mesh.render(self.opencv_intrinsics, (height, width), np.linalg.inv(self.world_to_camera))
        mask = np.zeros((height, width), bool)
        mask[seen.rows, seen.columns] = True
        return mask

    def sees(self, mesh: RayCaster, points: Array, tolerance: float) -> Mask:
        """Whether each of some points on a mesh's surface is in the image, and not occluded.

        Args:
            mesh: The mesh.
            points: The points (n, 3), in the world frame.
            tolerance: A surface that is less than this far in front of a point does not occlude it.
        """
        offsets = points - self.position
        distances = np.linalg.norm(offsets, axis=1)
        is_unoccluded = mesh.cast(self.position, offsets / distances[:, None]).distance > distances - tolerance
        return is_unoccluded & self.in_frame(self.pixels(points))

    def moved(self, transform: Array) -> "CameraView":
        """The same view after a similarity `transform` (4, 4) of the world."""
        rotation = self.rotation @ rotation_of(transform).T
        position = transform_points(transform, self.position)
        return replace(self, rotation=rotation, position=position)

    def cropped(self, box: Box, size: tuple[int, int]) -> "CameraView":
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


def look_at_point(views: Sequence[CameraView]) -> tuple[Array, float]:
    """The point that the cameras look at, and their median distance from it."""
    positions = np.array([view.position for view in views])
    point = triangulate(positions, np.array([view.forward for view in views]))
    return point, float(np.median(np.linalg.norm(positions - point, axis=1)))


def diverse_views(views: Sequence[CameraView], count: int, first: int = 0) -> list[int]:
    """The indices of views that look in directions as different as possible, by farthest-point sampling.

    Args:
        views: The views to choose from.
        count: The most views to choose.
        first: The index of the view to start with.
    """
    directions = np.array([view.forward for view in views])
    chosen = [first]
    while len(chosen) < min(count, len(views)):
        similarity_to_chosen = (directions @ directions[chosen].T).max(axis=1)
        similarity_to_chosen[chosen] = np.inf
        chosen.append(int(similarity_to_chosen.argmin()))
    return chosen


MAX_SLANT = np.radians(75)
"""A surface that faces away from a camera by more than this is not seen by it."""
MAX_UNSEEN_SHARE = 0.4
"""A side of which more was never seen gets a warning."""
_SIDES = {
    "+x side": (1, 0, 0),
    "-x side": (-1, 0, 0),
    "+y end": (0, 1, 0),
    "-y end": (0, -1, 0),
    "top": (0, 0, 1),
    "underside": (0, 0, -1),
}


def is_seen(mesh: trimesh.Trimesh, points: Array, normals: Array, views: Sequence[CameraView]) -> Mask:
    """Whether at least two views show each point of a surface, unoccluded and not edge on.

    Args:
        mesh: The surface.
        points: Points (n, 3) on it.
        normals: Their outward unit normals (n, 3).
        views: The views, in the mesh's frame.
    """
    caster = RayCaster(mesh)
    detections = np.zeros(len(points))
    for view in views:
        facing = (trimesh.unitize(view.position - points) * normals).sum(axis=1) > np.cos(MAX_SLANT)
        if facing.any():
            detections[facing] += view.sees(caster, points[facing], 0.003 * mesh.scale)
    return detections >= 2


def sample_visibility(mesh: trimesh.Trimesh, views: Sequence[CameraView]) -> tuple[Array, Array, Mask]:
    """Points spread evenly over the surface, their normals, and whether each was seen."""
    points, faces = trimesh.sample.sample_surface(mesh, 20_000, seed=0)[:2]
    normals = mesh.face_normals[faces]
    return points, normals, is_seen(mesh, points, normals, views)


def unseen_sides(mesh: trimesh.Trimesh, views: Sequence[CameraView]) -> Iterator[str]:
    """A warning for each side that the views mostly missed. The `mesh` and the `views` are in the object's frame."""
    _, normals, seen = sample_visibility(mesh, views)
    sides = (normals @ np.array(list(_SIDES.values())).T).argmax(axis=1)
    for number, side in enumerate(_SIDES):
        if number not in sides:
            continue
        unseen = 1 - seen[sides == number].mean()
        if unseen > MAX_UNSEEN_SHARE:
            remedy = "It was closed on the table." if side == "underside" else "Its shape is a guess: film it too."
            yield f"{unseen:.0%} of the {side} was never seen. {remedy}"


def best_photos(views: Sequence[CameraView], blurs: Sequence[float], count: int = 5) -> list[CameraView]:
    """Sharp views from different sides, for the vision prior. The first is the one that looks down most steeply.

    Args:
        views: The views to choose from, in a frame whose z is up.
        blurs: The blur of each.
        count: The most views to choose.
    """
    sharp = [views[index] for index in np.argsort(blurs)[: max(count, len(views) // 2)]]
    steepest = int(np.argmin([view.forward[2] for view in sharp]))
    return [sharp[index] for index in diverse_views(sharp, count, first=steepest)]
