"""Finding the object without help: the thing that stands in the middle, and that several views agree on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import trimesh
from scipy import ndimage

from phys2real.objects.scan.cameras import Scene
from phys2real.objects.scan.hull import Caster, Grid, carve, largest_body, overlap
from phys2real.objects.scan.sam import Encoded, Proposal, Sam
from phys2real.objects.scan.table import FLATNESS
from phys2real.objects.scan.view import Array, Mask, View, focus, pixels_of, sample

MIN_VIEWS = 4
_GRID = np.stack(np.meshgrid(np.linspace(-0.3, 0.3, 6), np.linspace(-0.3, 0.3, 6)), axis=-1).reshape(-1, 2)
"""Where to ask, from the middle, in short sides of the picture."""
_MIN_CONFIDENCE, _MIN_STABILITY = 0.7, 0.8
_AREA = (0.002, 0.7)
"""Shares of the picture."""


@dataclass(frozen=True)
class Pointed:
    """The object as the user pointed it out in one view."""

    view: View
    mask: Mask


def innermost(mask: Mask, count: int) -> Array:
    """Pixels (count, 2) deep inside the mask, and far from each other."""
    depth = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    deep = pixels_of(depth >= 0.6 * depth.max())
    centres = deep[np.linspace(0, len(deep) - 1, count).astype(int)]
    for _ in range(5):  # k-means
        nearest = np.linalg.norm(deep[:, None] - centres, axis=-1).argmin(axis=1)
        centres = np.array([deep[nearest == n].mean(axis=0) if n in nearest else centres[n] for n in range(count)])
    return deep[np.linalg.norm(deep[:, None] - centres, axis=-1).argmin(axis=0)]


def _is_a_thing(proposal: Proposal, table: Array, others: Array) -> bool:
    """`table` and `others` are the matched points (n, 2) on and off the table, in the proposal's pixels."""
    mask = proposal.logits > 0
    edges = np.concatenate([mask[1], mask[-2], mask[:, 1], mask[:, -2]])
    if proposal.confidence < _MIN_CONFIDENCE or proposal.stability < _MIN_STABILITY:
        return False
    if not _AREA[0] < mask.mean() < _AREA[1] or edges.mean() > 0.15:
        return False
    filled = ndimage.binary_fill_holes(mask)
    around = ndimage.maximum_filter(filled, 25) & ~filled
    # A few of the table's points fall just inside a true outline, but far fewer than would lie in a patch of the table.
    if_flat = sample(around, table).sum() * filled.sum() / max(1, int(around.sum()))
    return bool(sample(filled, table).sum() <= 0.5 * sample(filled, others).sum() + 0.25 * if_flat)


def things_in(sam: Sam, encoded: Encoded, scene: Scene, index: int, on_table: bool, pointed: Pointed | None) -> Mask:
    """Everything near the middle of a view that is neither the table nor a pattern on it."""
    view, (centre, distance) = scene.views[index], focus(scene.views)
    points = scene.points[scene.seen[index]]
    is_table = on_table & (np.abs(points[:, 2]) < FLATNESS * distance)
    asked = view.project(centre[None])[0] + min(view.size) * _GRID
    if pointed:
        is_table &= ~sample(pointed.mask, pointed.view.project(points)[0])
        depths = pointed.view.project(centre[None])[1] * np.linspace(0.7, 1.3, 12)[:, None]
        along = pointed.view.position + depths * pointed.view.rays(innermost(pointed.mask, 1))
        asked = np.vstack([asked, view.project(along)[0]])
    pixels = view.project(points)[0] * 256 / view.size
    union = np.zeros(view.size[::-1], bool)
    for batch in itertools.batched(asked[view.frames(asked)], 6):
        for proposal in sam.propose(encoded, np.array(batch)[:, None]):
            if _is_a_thing(proposal, pixels[is_table], pixels[~is_table]):
                union |= proposal.mask(view.size)
    return union


def _central_bounds(
    views: Sequence[View], silhouettes: Sequence[tuple[View, Mask]], on_table: bool, pointed: Pointed | None
) -> Array | None:
    """The box (2, 3) around the large, central body that lies inside most of the `silhouettes`."""
    grid = Grid.in_sight(views, 96)
    inside = carve(grid, silhouettes, len(silhouettes) // 4, on_table) < 0.25 * grid.pitch
    if pointed:
        inside[inside.copy()] = sample(pointed.mask, pointed.view.project(grid.points(inside))[0])
    if not inside.any():
        return None
    parts, _ = ndimage.label(inside, np.ones((3, 3, 3)))
    away = np.linalg.norm(grid.points(inside) - focus(views)[0], axis=1) / (0.15 * grid.shape[0] * grid.pitch)
    body = grid.points(parts == np.bincount(parts[inside], 1 / (1 + away**4)).argmax())
    return np.array([body.min(axis=0) - grid.pitch, body.max(axis=0) + grid.pitch])


def agreed_body(
    views: Sequence[View], silhouettes: Sequence[tuple[View, Mask]], on_table: bool, pointed: Pointed | None = None
) -> trimesh.Trimesh | None:
    """The body that best explains the `silhouettes`. Each one that it may ignore makes it fatter."""
    silhouettes = [(view, mask) for view, mask in silhouettes if mask.any()]  # a view that found nothing has no say
    if len(silhouettes) < MIN_VIEWS or (bounds := _central_bounds(views, silhouettes, on_table, pointed)) is None:
        return None
    grid, bodies = Grid.over(bounds, 96), []
    cone = carve(grid, [(pointed.view, pointed.mask)] * 2, 0, on_table) if pointed else -np.inf
    for forgiven in sorted({0, 1, len(silhouettes) // 8, len(silhouettes) // 4}):
        if ((field := np.maximum(carve(grid, silhouettes, forgiven, on_table), cone)) < 0).sum() > 20:
            bodies.append(grid.surface(largest_body(field)))

    def likeness(body: trimesh.Trimesh) -> float:
        caster = Caster(body)
        return sum(overlap(caster.silhouette(view), mask) for view, mask in silhouettes)

    return max(bodies, key=likeness, default=None)
