"""The visual hull: the space that lies inside the object's silhouettes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import trimesh
from numpy.typing import NDArray
from scipy import ndimage

from phys2real.geometry.arrays import Array
from phys2real.objects.meshes import marching_cubes, outward_mesh
from phys2real.scanning.view import Mask, Silhouette, View, look_at_point

type Field = NDArray[np.float32]
"""A signed distance at each point of a grid, negative inside."""

MIN_OBSERVED_SHARE = 0.3
"""A point counts as empty if a smaller share of the views can tell whether it is in their silhouette."""


@dataclass(frozen=True)
class Grid:
    """Evenly spaced points in a box."""

    corner: Array
    """The point (3,) with the least x, y and z."""
    pitch: float
    """The distance between neighbours."""
    shape: tuple[int, ...]

    @classmethod
    def over(cls, bounds: Array, cells: int, margin: float = 0.06) -> "Grid":
        """A grid over `bounds` (2, 3), widened by the share `margin` of its longest side, with `cells` along that."""
        padding = margin * np.ptp(bounds, axis=0).max()
        low = bounds[0] - padding
        high = bounds[1] + padding
        pitch = float((high - low).max() / (cells - 1))
        counts = np.ceil((high - low) / pitch + 1 - 1e-6).astype(int)
        return cls(low, pitch, tuple(counts.tolist()))

    @classmethod
    def in_sight(cls, views: Sequence[View], cells: int) -> "Grid":
        """A cubic grid around the point that the cameras look at, as far as their pictures reach."""
        centre, distance = look_at_point(views)
        tan_half_field = float(np.median([max(view.size) / 2 / view.focal for view in views]))
        reach = distance * min(0.8, tan_half_field)
        return cls.over(np.array([centre - reach, centre + reach]), cells, margin=0.0)

    def axes(self) -> list[Field]:
        """The x, y and z of the points, shaped to broadcast."""
        steps = np.ogrid[tuple(map(slice, self.shape))]
        return [(start + self.pitch * step).astype(np.float32) for start, step in zip(self.corner, steps, strict=True)]

    def heights(self) -> Field:
        """The z of the points, shaped to broadcast."""
        return self.axes()[2]

    def points(self, chosen: Mask) -> Array:
        """The positions (n, 3) of the points at which `chosen` is true."""
        return self.corner + self.pitch * np.argwhere(chosen)

    def surface(self, field: Field) -> trimesh.Trimesh:
        """The closed surface where `field` is zero."""
        padded = np.pad(np.clip(field / self.pitch, -4, 4), 1, constant_values=1)  # closes it at the grid's edge
        vertices, faces = marching_cubes(padded)
        return outward_mesh(self.corner + self.pitch * (vertices - 1), faces)


def is_cut_off(mask: Mask) -> bool:
    """Whether the mask touches the picture's edge."""
    return bool(mask[:2].any() or mask[-2:].any() or mask[:, :2].any() or mask[:, -2:].any())


def _cone_distance(grid: Grid, view: View, mask: Mask) -> torch.Tensor:
    """The signed distance from each point to the cone of one silhouette; minus infinity where the view cannot tell."""
    inside = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 0)
    outside = cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 0)
    distance_image = torch.from_numpy(np.where(mask, 0.5 - inside, outside - 0.5).clip(-1e4, 1e4))

    # Project every point to the coordinates of `grid_sample`, in which the picture runs from -1 to 1.
    width, height = view.size
    normalise = np.array([[2 / width, 0, -1], [0, 2 / height, -1], [0, 0, 1]])
    projection = (normalise @ view.intrinsics @ view.world_to_camera[:3]).tolist()
    x, y, z = map(torch.from_numpy, grid.axes())
    across, down, depth = (a * x + b * y + (c * z + d) for a, b, c, d in projection)
    depth = depth.clamp(min=1e-6)
    projected = torch.stack([across / depth, down / depth], dim=-1)

    in_pixels = torch.nn.functional.grid_sample(
        distance_image[None, None], projected.flatten(0, 1)[None], padding_mode="border", align_corners=False
    )
    distance = in_pixels.view(grid.shape) * depth / view.focal
    if is_cut_off(mask):
        distance[(projected.abs() > 1).any(dim=-1)] = -torch.inf
    return distance


def carve(grid: Grid, silhouettes: Iterable[Silhouette], outliers: int, on_table: bool) -> Field:
    """The signed distance to the visual hull, which the table at z = 0 closes if `on_table`.

    A point may lie outside `outliers` of the silhouettes, so that a bad mask takes no bite.
    """
    largest = [torch.full(grid.shape, -torch.inf) for _ in range(outliers + 1)]  # at each point, in falling order
    observations = torch.zeros(grid.shape)
    views = 0
    for view, mask in silhouettes:
        distance = _cone_distance(grid, view, mask)
        observations += distance.isfinite()
        views += 1
        for rank, kept in enumerate(largest):
            largest[rank] = torch.maximum(kept, distance)
            distance = torch.minimum(kept, distance)
    is_unknown = observations < max(MIN_OBSERVED_SHARE * views, outliers + 2)
    field = largest[-1].masked_fill(is_unknown, grid.pitch).numpy()
    return np.maximum(field, -grid.heights()) if on_table else field


def largest_body(field: Field) -> Field:
    """The field of the largest connected body alone, with its closed hollows filled."""
    labels, _ = ndimage.label(field < 0)
    sizes = np.bincount(labels.ravel(), minlength=2)
    largest = 1 + sizes[1:].argmax()  # label 0 is the outside
    body = ndimage.binary_fill_holes(labels == largest)
    return np.where(body, -np.abs(field), np.abs(field))
