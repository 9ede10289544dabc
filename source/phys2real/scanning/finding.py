"""Finding the object without help: the thing that stands in the middle, and that several views agree on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import trimesh
from scipy import ndimage

from phys2real.geometry.arrays import Array
from phys2real.scanning.cameras import SparseScene
from phys2real.scanning.hull import Grid, carve, largest_body
from phys2real.scanning.raycasting import RayCaster
from phys2real.scanning.sam import MASK_SIDE, Encoded, Proposal, Sam
from phys2real.scanning.table import FLATNESS
from phys2real.scanning.view import Mask, Silhouette, View, iou, look_at_point, pixels_of, sample

COARSE_CELLS = 96
"""A rough hull is carved on a grid with this many cells along its longest side."""
MIN_VIEWS = 4
"""The object must be found in at least this many views."""
_PROMPT_GRID = np.stack(np.meshgrid(np.linspace(-0.3, 0.3, 6), np.linspace(-0.3, 0.3, 6)), axis=-1).reshape(-1, 2)
"""The points (36, 2) that SAM 2 is prompted with, from the scene's middle, in short sides of the picture."""
_MIN_CONFIDENCE = 0.7
_MIN_STABILITY = 0.8
_MIN_AREA_SHARE = 0.002
_MAX_AREA_SHARE = 0.7
_MAX_BORDER_SHARE = 0.15
"""A mask that covers more of the picture's border is background."""


@dataclass(frozen=True)
class UserMask:
    """The object as the user pointed it out in one view."""

    view: View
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


def _is_foreground(proposal: Proposal, table: Array, others: Array) -> bool:
    """Whether a proposal shows something on the table, and not a patch of the table or the background.

    `table` and `others` are the matched points (n, 2) on and off the table, in the proposal's pixels.
    """
    mask = proposal.logits > 0
    border = np.concatenate([mask[1], mask[-2], mask[:, 1], mask[:, -2]])
    if proposal.confidence < _MIN_CONFIDENCE or proposal.stability < _MIN_STABILITY:
        return False
    if not _MIN_AREA_SHARE < mask.mean() < _MAX_AREA_SHARE or border.mean() > _MAX_BORDER_SHARE:
        return False
    filled = ndimage.binary_fill_holes(mask)
    around = ndimage.maximum_filter(filled, 25) & ~filled
    # A few of the table's points fall just inside a true outline, but far fewer than would lie in a patch of the table.
    expected_if_table = sample(around, table).sum() * filled.sum() / max(1, int(around.sum()))
    return bool(sample(filled, table).sum() <= 0.5 * sample(filled, others).sum() + 0.25 * expected_if_table)


def foreground_mask(
    sam: Sam, encoded: Encoded, scene: SparseScene, index: int, on_table: bool, user_mask: UserMask | None
) -> Mask:
    """The mask of everything near the middle of view `index` that is neither the table nor a pattern on it."""
    view = scene.views[index]
    centre, distance = look_at_point(scene.views)
    points = scene.points[scene.seen[index]]
    is_table = on_table & (np.abs(points[:, 2]) < FLATNESS * distance)
    prompts = view.pixels(centre[None]) + min(view.size) * _PROMPT_GRID
    if user_mask:
        is_table &= ~user_mask.covers(points)
        prompts = np.vstack([prompts, view.pixels(user_mask.points_along_ray(centre))])
    pixels = view.pixels(points) * MASK_SIDE / view.size
    union = np.zeros(view.size[::-1], bool)
    for batch in itertools.batched(prompts[view.in_frame(prompts)], 6):
        for proposal in sam.propose(encoded, np.array(batch)[:, None]):
            if _is_foreground(proposal, pixels[is_table], pixels[~is_table]):
                union |= proposal.mask(view.size)
    return union


def _central_bounds(
    views: Sequence[View], silhouettes: Sequence[Silhouette], on_table: bool, user_mask: UserMask | None
) -> Array | None:
    """The box (2, 3) around the large, central body that lies inside most of the `silhouettes`."""
    grid = Grid.in_sight(views, COARSE_CELLS)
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
    views: Sequence[View], silhouettes: Sequence[Silhouette], on_table: bool, user_mask: UserMask | None = None
) -> trimesh.Trimesh | None:
    """The visual hull that best explains the `silhouettes`, of those that ignore a few; None if they agree on none."""
    silhouettes = [(view, mask) for view, mask in silhouettes if mask.any()]  # a view that found nothing has no say
    if len(silhouettes) < MIN_VIEWS:
        return None
    bounds = _central_bounds(views, silhouettes, on_table, user_mask)
    if bounds is None:
        return None
    grid = Grid.over(bounds, COARSE_CELLS)
    # The user's mask is never an outlier. It is given twice, as `carve` empties what only one view observes.
    user_cone = carve(grid, [(user_mask.view, user_mask.mask)] * 2, 0, on_table) if user_mask else -np.inf
    bodies = []
    for outliers in sorted({0, 1, len(silhouettes) // 8, len(silhouettes) // 4}):
        field = np.maximum(carve(grid, silhouettes, outliers, on_table), user_cone)
        if np.count_nonzero(field < 0) > 20:
            bodies.append(grid.surface(largest_body(field)))

    def total_iou(body: trimesh.Trimesh) -> float:
        caster = RayCaster(body)
        return sum(iou(caster.silhouette(view), mask) for view, mask in silhouettes)

    return max(bodies, key=total_iou, default=None)
