"""The visual hull: the space that projects into the object's mask in every view, found by space carving.

The carving is robust. Masks that overlap the others' hull by less than 70% are left out, and a point may lie outside
about one in twelve of the rest.

The result is in the unit frame, which all later stages use: z is up, the hull's bounding box is centred on the origin,
and the box's longest side has a length of one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
import trimesh
from numpy.typing import NDArray
from scipy import ndimage

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.raycasting import RayCaster
from phys2real.objects.meshes import marching_cubes, outward_mesh
from phys2real.scanning.frames import MIN_FRAMES
from phys2real.scanning.sfm import SparseScene
from phys2real.scanning.stages import ShowProgress
from phys2real.scanning.table import table_height, upright
from phys2real.scanning.views import CameraView, Mask, Silhouette, diverse_views, iou, look_at_point, pixels_of, sample

type Field = NDArray[np.float32]
"""A signed distance at each point of a grid, negative inside."""

MIN_OBSERVED_SHARE = 0.3
"""A point counts as empty if a smaller share of the views can tell whether it is in their silhouette."""


@dataclass(frozen=True)
class VoxelGrid:
    """Evenly spaced points in a box."""

    corner: Array
    """The point (3,) with the least x, y and z."""
    pitch: float
    """The distance between neighbours."""
    shape: tuple[int, ...]

    @classmethod
    def over(cls, bounds: Array, cells: int, margin: float = 0.06) -> "VoxelGrid":
        """A grid that covers a box.

        Args:
            bounds: The box's lower and upper corner (2, 3).
            cells: The number of points along the grid's longest side.
            margin: The padding on every side, as a fraction of the box's longest side.
        """
        padding = margin * np.ptp(bounds, axis=0).max()
        low = bounds[0] - padding
        high = bounds[1] + padding
        pitch = float((high - low).max() / (cells - 1))
        counts = np.ceil((high - low) / pitch + 1 - 1e-6).astype(int)
        return cls(low, pitch, tuple(counts.tolist()))

    @classmethod
    def in_sight(cls, views: Sequence[CameraView], cells: int) -> "VoxelGrid":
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


def _cone_distance(grid: VoxelGrid, view: CameraView, mask: Mask) -> torch.Tensor:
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


def carve(grid: VoxelGrid, silhouettes: Iterable[Silhouette], outliers: int, on_table: bool) -> Field:
    """The signed distance to the visual hull, at each point of a grid.

    Args:
        grid: The points.
        silhouettes: The views with their masks.
        outliers: A point of the hull may lie outside this many masks, so that a bad mask does not cut into it.
        on_table: Whether the table is known, and lies at z = 0. It then closes the hull from below.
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


class NoObjectError(InputError):
    """The views agree on no object."""


COARSE_CELLS = 96
"""A rough hull is carved on a grid with this many cells along its longest side."""
MIN_VIEWS = 4
"""The object must be found in at least this many views."""


@dataclass(frozen=True)
class UserMask:
    """The object as the user pointed it out in one view."""

    view: CameraView
    mask: Mask

    def covers(self, points: Array) -> Mask:
        """Whether each of points (n, 3) projects into the mask."""
        return sample(self.mask, self.view.pixels(points))

    def points_along_ray(self, near: Array) -> Array:
        """Points (12, 3) on the ray through the mask's middle, at about the depth of the point `near`."""
        _, depth = self.view.project(near[None])
        depths = depth * np.linspace(0.7, 1.3, 12)[:, None]
        return self.view.position + depths * self.view.rays(innermost(self.mask, 1))


def innermost(mask: Mask, count: int) -> Array:
    """Pixels (count, 2) deep inside the mask, and spread over it by k-means."""
    depth = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    deep = pixels_of(depth >= 0.6 * depth.max())
    centres = deep[np.linspace(0, len(deep) - 1, count).astype(int)]
    for _ in range(5):
        nearest = np.linalg.norm(deep[:, None] - centres, axis=-1).argmin(axis=1)
        for cluster in np.unique(nearest):
            centres[cluster] = deep[nearest == cluster].mean(axis=0)
    return deep[np.linalg.norm(deep[:, None] - centres, axis=-1).argmin(axis=0)]


def _central_bounds(
    views: Sequence[CameraView], silhouettes: Sequence[Silhouette], on_table: bool, user_mask: UserMask | None
) -> Array | None:
    """The box (2, 3) around the large, central body that lies inside most of the `silhouettes`."""
    grid = VoxelGrid.in_sight(views, COARSE_CELLS)
    inside = carve(grid, silhouettes, len(silhouettes) // 4, on_table) < 0.25 * grid.pitch
    if user_mask:
        inside[inside.copy()] = user_mask.covers(grid.points(inside))
    if not inside.any():
        return None
    parts, _ = ndimage.label(inside, np.ones((3, 3, 3)))
    centre, _ = look_at_point(views)
    off_centre = np.linalg.norm(grid.points(inside) - centre, axis=1) / (0.15 * grid.shape[0] * grid.pitch)
    central_volumes = np.bincount(parts[inside], weights=1 / (1 + off_centre**4))
    body = grid.points(parts == central_volumes.argmax())
    return np.array([body.min(axis=0) - grid.pitch, body.max(axis=0) + grid.pitch])


def consensus_hull(
    views: Sequence[CameraView], silhouettes: Sequence[Silhouette], on_table: bool, user_mask: UserMask | None = None
) -> trimesh.Trimesh | None:
    """A coarse visual hull of the central body that most masks agree on; None if they agree on none.

    It is carved with several numbers of outliers, and the hull whose projections overlap the masks best is returned.

    Args:
        views: All the views. They decide where the scene's middle is.
        silhouettes: The views that have a mask, with that mask.
        on_table: Whether the table is known, and lies at z = 0. It then closes the hull from below.
        user_mask: A mask that the hull must stay inside.
    """
    silhouettes = [(view, mask) for view, mask in silhouettes if mask.any()]  # a view that found nothing has no say
    if len(silhouettes) < MIN_VIEWS:
        return None
    bounds = _central_bounds(views, silhouettes, on_table, user_mask)
    if bounds is None:
        return None
    grid = VoxelGrid.over(bounds, COARSE_CELLS)
    # The user's mask is never an outlier. It is given twice, as `carve` empties what only one view observes.
    user_cone = carve(grid, [(user_mask.view, user_mask.mask)] * 2, 0, on_table) if user_mask else -np.inf
    bodies = []
    for outliers in sorted({0, 1, len(silhouettes) // 8, len(silhouettes) // 4}):
        field = np.maximum(carve(grid, silhouettes, outliers, on_table), user_cone)
        if np.count_nonzero(field < 0) > 20:
            bodies.append(grid.surface(largest_body(field)))

    def total_iou(body: trimesh.Trimesh) -> float:
        caster = RayCaster(body)
        return sum(iou(view.silhouette(caster), mask) for view, mask in silhouettes)

    return max(bodies, key=total_iou, default=None)


CELLS = 176
"""The final grid has this many cells along its longest side."""
MIN_AGREEMENT = 0.7
"""A mask is left out if its IoU with the projection of the others' hull is less than this."""
MIN_WHOLE_SHARE = 0.15
"""At least this share of the frames must show the whole object."""
_FILE = "shape.npz"


@dataclass(frozen=True)
class VisualHull:
    """The object's visual hull, in the unit frame."""

    from_scene: Array
    """The similarity (4, 4) from the scene's frame to the unit frame."""
    trusted: list[int]
    """The indices of the views whose masks agree."""
    grid: VoxelGrid
    hull: Field
    """The signed distance to the hull, at each point of the grid."""


def _trusted(views: list[CameraView], masks: list[Mask], on_table: bool) -> tuple[list[int], trimesh.Trimesh]:
    """The indices of the views whose masks agree, and the rough body that they agree on."""
    silhouettes = [(view, mask) for view, mask in zip(views, masks, strict=True) if mask.any()]
    if len(silhouettes) < MIN_FRAMES:
        raise NoObjectError
    key_views = diverse_views([view for view, _ in silhouettes], 16)
    rough = consensus_hull(views, [silhouettes[index] for index in key_views], on_table)
    if rough is None:
        raise NoObjectError
    grid = VoxelGrid.over(rough.bounds, COARSE_CELLS)
    field = carve(grid, silhouettes, len(silhouettes) // 10, on_table)
    if not (field < 0).any():
        raise NoObjectError
    body = grid.surface(largest_body(field))
    caster = RayCaster(body)
    agreements = [iou(view.silhouette(caster), mask) for view, mask in zip(views, masks, strict=True)]
    trusted = [index for index, agreement in enumerate(agreements) if agreement >= MIN_AGREEMENT]
    if len(trusted) < max(MIN_FRAMES, len(silhouettes) / 2):
        raise NoObjectError
    return trusted, body


def write_hull(scene: SparseScene, masks: list[Mask], on_table: bool, folder: Path, show: ShowProgress) -> None:
    """Carve the final hull from the masks that agree, and save it in the unit frame, for `read_hull`.

    Args:
        scene: The views.
        masks: The object's mask (height, width) in each view.
        on_table: Whether the table is known, and lies at z = 0. It then closes the hull from below.
        folder: An empty folder for the result.
        show: Reports progress.

    Raises:
        NoObjectError: The masks agree on no object.
        InputError: Too few frames show the whole object.
    """
    show("hull", 0, 2)
    trusted, body = _trusted(scene.views, masks, on_table)
    silhouettes = [(scene.views[index], masks[index]) for index in trusted]
    whole = sum(not is_cut_off(mask) for _, mask in silhouettes)
    if whole < MIN_WHOLE_SHARE * len(masks):
        raise InputError(
            f"The object leaves the frame: only {whole} of {len(masks)} frames show all of it. Film again from "
            "farther away, with a margin all around it."
        )
    show("hull", 1, 2)

    to_level: Array = np.eye(4)
    table_z = 0.0
    if not on_table:
        to_level = upright([view for view, _ in silhouettes], body)
        body.apply_transform(to_level)
        table_z = table_height(body, [(view.moved(to_level), mask) for view, mask in silhouettes])
    bounds = np.maximum(body.bounds, (-np.inf, -np.inf, table_z))
    scale = 1 / np.ptp(bounds, axis=0).max()
    level_to_unit = trimesh.transformations.scale_and_translate(scale, -scale * bounds.mean(axis=0))
    from_scene = level_to_unit @ to_level

    grid = VoxelGrid.over(trimesh.transform_points(bounds, level_to_unit), CELLS, margin=0.04)
    outliers = (len(trusted) - 6) // 12  # of few views, each may be the only one that bounds a side
    hull = carve(grid, [(view.moved(from_scene), mask) for view, mask in silhouettes], outliers, on_table=False)
    below_table = np.float32(scale * table_z + level_to_unit[2, 3]) - grid.heights()
    hull = largest_body(np.maximum(hull, below_table))
    np.savez(folder / _FILE, from_scene=from_scene, trusted=trusted, corner=grid.corner, pitch=grid.pitch, hull=hull)
    show("hull", 2, 2)


def read_hull(folder: Path) -> VisualHull:
    """The visual hull that `write_hull` saved in `folder`."""
    with np.load(folder / _FILE) as stored:
        hull = stored["hull"]
        grid = VoxelGrid(stored["corner"], float(stored["pitch"]), hull.shape)
        return VisualHull(stored["from_scene"], stored["trusted"].tolist(), grid, hull)
