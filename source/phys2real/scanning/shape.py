"""What the masks say together: which of them to trust, where the table is, and the hull that bounds the object.

The result is in the unit frame: z up, the hull's box centred on the origin and its longest side one long.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.scanning.cameras import SparseScene
from phys2real.scanning.finding import COARSE_CELLS, consensus_hull
from phys2real.scanning.frames import MIN_FRAMES
from phys2real.scanning.hull import Field, Grid, carve, is_cut_off, largest_body
from phys2real.scanning.masks import NoObjectError
from phys2real.scanning.raycasting import RayCaster
from phys2real.scanning.stages import ShowProgress
from phys2real.scanning.table import table_height, upright
from phys2real.scanning.view import Mask, View, diverse_views, iou

CELLS = 176
"""The final grid has this many cells along its longest side."""
MIN_AGREEMENT = 0.7
"""A mask that overlaps the others' hull by less is left out."""
MIN_WHOLE_SHARE = 0.15
"""At least this share of the frames must show the whole object."""
_FILE = "shape.npz"


@dataclass(frozen=True)
class Shape:
    """The object's visual hull, in the unit frame."""

    from_scene: Array
    """The similarity (4, 4) from the scene's frame to the unit frame."""
    trusted: list[int]
    """The indices of the views whose masks agree."""
    grid: Grid
    hull: Field


def _trusted(views: list[View], masks: list[Mask], on_table: bool) -> tuple[list[int], trimesh.Trimesh]:
    """The indices of the views whose masks agree, and the rough body that they agree on."""
    silhouettes = [(view, mask) for view, mask in zip(views, masks, strict=True) if mask.any()]
    if len(silhouettes) < MIN_FRAMES:
        raise NoObjectError
    key_views = diverse_views([view for view, _ in silhouettes], 16)
    rough = consensus_hull(views, [silhouettes[index] for index in key_views], on_table)
    if rough is None:
        raise NoObjectError
    grid = Grid.over(rough.bounds, COARSE_CELLS)
    field = carve(grid, silhouettes, len(silhouettes) // 10, on_table)
    if not (field < 0).any():
        raise NoObjectError
    body = grid.surface(largest_body(field))
    caster = RayCaster(body)
    agreements = [iou(caster.silhouette(view), mask) for view, mask in zip(views, masks, strict=True)]
    trusted = [index for index, agreement in enumerate(agreements) if agreement >= MIN_AGREEMENT]
    if len(trusted) < max(MIN_FRAMES, len(silhouettes) / 2):
        raise NoObjectError
    return trusted, body


def write_shape(scene: SparseScene, masks: list[Mask], on_table: bool, folder: Path, show: ShowProgress) -> None:
    """Carve the hull and write it into `folder`. `on_table` says that the table is known, and at z = 0."""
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

    grid = Grid.over(trimesh.transform_points(bounds, level_to_unit), CELLS, margin=0.04)
    outliers = (len(trusted) - 6) // 12  # of few views, each may be the only one that bounds a side
    hull = carve(grid, [(view.moved(from_scene), mask) for view, mask in silhouettes], outliers, on_table=False)
    below_table = np.float32(scale * table_z + level_to_unit[2, 3]) - grid.heights()
    hull = largest_body(np.maximum(hull, below_table))
    np.savez(folder / _FILE, from_scene=from_scene, trusted=trusted, corner=grid.corner, pitch=grid.pitch, hull=hull)
    show("hull", 2, 2)


def read_shape(folder: Path) -> Shape:
    """The shape that `write_shape` left in `folder`."""
    with np.load(folder / _FILE) as stored:
        hull = stored["hull"]
        grid = Grid(stored["corner"], float(stored["pitch"]), hull.shape)
        return Shape(stored["from_scene"], stored["trusted"].tolist(), grid, hull)
