"""The visual hull: the space that lies inside the object's silhouettes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import open3d
import torch
import trimesh
from numpy.typing import NDArray
from scipy import ndimage

from phys2real.objects.scan.view import Array, Mask, View, focus, pixels_of

type Field = NDArray[np.float32]
"""A signed distance at each point of a grid, negative inside."""

MIN_WITNESSES = 0.3
"""Space that a smaller share of the views can judge counts as empty."""


@dataclass(frozen=True)
class Grid:
    corner: Array
    """The first point."""
    pitch: float
    shape: tuple[int, ...]

    @classmethod
    def over(cls, bounds: Array, cells: int, margin: float = 0.06) -> "Grid":
        """`cells` along the longest side of `bounds` (2, 3), which are first widened by a share of that side."""
        low, high = bounds + np.array([[-margin], [margin]]) * np.ptp(bounds, axis=0).max()
        pitch = float((high - low).max() / (cells - 1))
        return cls(low, pitch, tuple(np.ceil((high - low) / pitch + 1 - 1e-6).astype(int).tolist()))

    @classmethod
    def in_sight(cls, views: Sequence[View], cells: int) -> "Grid":
        """Around the point that the cameras look at, as far as their pictures reach."""
        centre, distance = focus(views)
        reach = distance * min(0.8, float(np.median([max(view.size) / 2 / view.focal for view in views])))
        return cls.over(np.array([centre - reach, centre + reach]), cells, margin=0.0)

    def axes(self) -> list[Field]:
        """The x, y and z of the points, shaped to broadcast."""
        steps = np.ogrid[tuple(map(slice, self.shape))]
        return [(start + self.pitch * step).astype(np.float32) for start, step in zip(self.corner, steps, strict=True)]

    def points(self, chosen: Mask) -> Array:
        return self.corner + self.pitch * np.argwhere(chosen)

    def surface(self, field: Field) -> trimesh.Trimesh:
        """The closed surface where `field` is zero."""
        cells = np.pad(np.clip(field / self.pitch, -4, 4), 1, constant_values=1)
        cells[np.abs(cells) < 0.02] = 0.02  # a zero would give faces without area
        found = open3d.t.geometry.TriangleMesh.create_isosurfaces(open3d.core.Tensor(cells.T.astype(np.float32).copy()))
        vertices = self.corner + self.pitch * (found.vertex.positions.numpy().astype(float) - 1)
        mesh = trimesh.Trimesh(vertices, found.triangle.indices.numpy(), process=False)
        if mesh.volume < 0:
            mesh.invert()
        return mesh


def is_cut_off(mask: Mask) -> bool:
    return bool(mask[:2].any() or mask[-2:].any() or mask[:, :2].any() or mask[:, -2:].any())


def _distance(grid: Grid, view: View, mask: Mask) -> torch.Tensor:
    """From each point to the cone of one silhouette; minus infinity where the view cannot tell."""
    inside, outside = (cv2.distanceTransform(side.astype(np.uint8), cv2.DIST_L2, 0) for side in (mask, ~mask))
    pixels = torch.from_numpy(np.where(mask, 0.5 - inside, outside - 0.5).clip(-1e4, 1e4))
    to_unit = np.array([[2 / view.size[0], 0, -1], [0, 2 / view.size[1], -1], [0, 0, 1]])
    x, y, z = map(torch.from_numpy, grid.axes())
    rows = (to_unit @ view.intrinsics @ view.world_to_camera[:3]).tolist()
    across, down, depth = (a * x + b * y + (c * z + d) for a, b, c, d in rows)
    depth = depth.clamp(min=1e-6)
    places = torch.stack([across / depth, down / depth], dim=-1)
    found = torch.nn.functional.grid_sample(
        pixels[None, None], places.flatten(0, 1)[None], padding_mode="border", align_corners=False
    )
    distance = found.view(grid.shape) * depth / view.focal
    return distance.masked_fill_((places.abs() > 1).any(dim=-1), -torch.inf) if is_cut_off(mask) else distance


def carve(grid: Grid, silhouettes: Iterable[tuple[View, Mask]], forgiven: int, on_table: bool) -> Field:
    """A point may lie outside `forgiven` silhouettes, so that a bad mask takes no bite. The table is at z = 0."""
    largest = [torch.full(grid.shape, -torch.inf) for _ in range(forgiven + 1)]
    witnesses, count = torch.zeros(grid.shape), 0
    for view, mask in silhouettes:
        distance, count = _distance(grid, view, mask), count + 1
        witnesses += distance.isfinite()
        for rank, kept in enumerate(largest):
            largest[rank], distance = torch.maximum(kept, distance), torch.minimum(kept, distance)
    field = largest[-1].masked_fill(witnesses < max(MIN_WITNESSES * count, forgiven + 2), grid.pitch).numpy()
    return np.maximum(field, -grid.axes()[2]) if on_table else field


def largest_body(field: Field) -> Field:
    """Without loose parts and closed hollows."""
    parts, _ = ndimage.label(field < 0)
    body = ndimage.binary_fill_holes(parts == 1 + np.bincount(parts.ravel(), minlength=2)[1:].argmax())
    return np.where(body, -np.abs(field), np.abs(field))


class Caster:
    """What a mesh looks like from a view."""

    def __init__(self, mesh: trimesh.Trimesh) -> None:
        self._corners, self._scene = mesh.convex_hull.vertices, open3d.t.geometry.RaycastingScene()
        self._scene.add_triangles(np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32))

    def cast(self, origin: Array, ways: Array) -> dict[str, np.ndarray]:
        rays = np.concatenate(np.broadcast_arrays(origin, ways), axis=-1, dtype=np.float32)
        return {name: values.numpy() for name, values in self._scene.cast_rays(rays).items()}

    def silhouette(self, view: View) -> Mask:
        covered = cv2.convexHull(view.project(self._corners)[0].clip(-3e4, 3e4).astype(np.int32))
        mask = cv2.fillConvexPoly(np.zeros(view.size[::-1], np.uint8), covered, 1).astype(bool)
        if mask.any():
            pixels = pixels_of(mask)
            mask[mask.copy()] = np.isfinite(self.cast(view.position, view.rays(pixels))["t_hit"])
        return mask

    def shows(self, view: View, points: Array, tolerance: float) -> Mask:
        """Whether each point on the surface is in the picture, with nothing in front of it."""
        ways = points - view.position
        lengths = np.linalg.norm(ways, axis=1)
        reached = self.cast(view.position, ways / lengths[:, None])["t_hit"] > lengths - tolerance
        return reached & view.frames(view.project(points)[0])


def overlap(one: Mask, other: Mask) -> float:
    """Intersection over union."""
    return int(np.count_nonzero(one & other)) / max(1, int(np.count_nonzero(one | other)))
