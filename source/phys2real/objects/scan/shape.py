"""What the masks say together: which of them to trust, where the table is, and the hull that bounds the object.

The result is in the unit frame: z up, the hull's box centred on the origin and its longest side one long.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

from phys2real.errors import InputError
from phys2real.objects.scan.cameras import Scene
from phys2real.objects.scan.finding import agreed_body
from phys2real.objects.scan.frames import MIN_FRAMES
from phys2real.objects.scan.hull import Caster, Field, Grid, carve, is_cut_off, largest_body, overlap
from phys2real.objects.scan.masks import NoObjectError
from phys2real.objects.scan.stages import Show
from phys2real.objects.scan.table import table_height, upright
from phys2real.objects.scan.view import Array, Mask, View, spread_out

CELLS = 176
MIN_AGREEMENT = 0.7
"""A mask that overlaps the others' hull by less is left out."""
MIN_WHOLE_SHARE = 0.15
_FILE = "shape.npz"


@dataclass(frozen=True)
class Shape:
    from_scene: Array
    """A similarity (4, 4) to the unit frame."""
    trusted: list[int]
    """Indices of views."""
    grid: Grid
    hull: Field


def _trusted(views: list[View], masks: list[Mask], on_table: bool) -> tuple[list[int], trimesh.Trimesh]:
    """The views whose masks agree, and the rough body that they agree on."""
    drawn = [(view, mask) for view, mask in zip(views, masks, strict=True) if mask.any()]
    if len(drawn) < MIN_FRAMES:
        raise NoObjectError
    rough = agreed_body(views, [drawn[index] for index in spread_out([view for view, _ in drawn], 16)], on_table)
    if rough is None:
        raise NoObjectError
    grid = Grid.over(rough.bounds, 96)
    if not ((field := carve(grid, drawn, len(drawn) // 10, on_table)) < 0).any():
        raise NoObjectError
    caster = Caster(body := grid.surface(largest_body(field)))
    trusted = [n for n, view in enumerate(views) if overlap(caster.silhouette(view), masks[n]) >= MIN_AGREEMENT]
    if len(trusted) < max(MIN_FRAMES, len(drawn) / 2):
        raise NoObjectError
    return trusted, body


def write_shape(scene: Scene, masks: list[Mask], on_table: bool, folder: Path, show: Show) -> None:
    show("hull", 0, 2)
    trusted, body = _trusted(scene.views, masks, on_table)
    if (whole := sum(not is_cut_off(masks[index]) for index in trusted)) < MIN_WHOLE_SHARE * len(masks):
        raise InputError(
            f"The object leaves the frame: only {whole} of {len(masks)} frames show all of it. Film again from "
            "farther away, with a margin all around it."
        )
    show("hull", 1, 2)
    views, transform, table = [scene.views[index] for index in trusted], np.eye(4), 0.0
    if not on_table:
        body.apply_transform(transform := upright(views, body))
        table = table_height(body, [(scene.views[index].moved(transform), masks[index]) for index in trusted])
    bounds = np.maximum(body.bounds, (-np.inf, -np.inf, table))
    scale = 1 / np.ptp(bounds, axis=0).max()
    to_unit = trimesh.transformations.scale_and_translate(scale, -scale * bounds.mean(axis=0))
    grid = Grid.over(trimesh.transform_points(bounds, to_unit), CELLS, margin=0.04)
    silhouettes = ((scene.views[index].moved(to_unit @ transform), masks[index]) for index in trusted)
    forgiven = (len(trusted) - 6) // 12  # of few views, each may be the only one that bounds a side
    hull = carve(grid, silhouettes, forgiven, on_table=False)
    hull = largest_body(np.maximum(hull, np.float32(scale * table + to_unit[2, 3]) - grid.axes()[2]))
    np.savez(
        folder / _FILE, from_scene=to_unit @ transform, trusted=trusted, corner=grid.corner, pitch=grid.pitch, hull=hull
    )
    show("hull", 2, 2)


def read_shape(folder: Path) -> Shape:
    with np.load(folder / _FILE) as stored:
        grid = Grid(stored["corner"], float(stored["pitch"]), (hull := stored["hull"]).shape)
        return Shape(stored["from_scene"], stored["trusted"].tolist(), grid, hull)
