"""The stages from footage to a splat and a surface, in order. Each is kept, and none depends on the true scale."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

from phys2real.errors import InputError
from phys2real.files import write_whole
from phys2real.objects.scan import cameras, sfm, sheet
from phys2real.objects.scan.cameras import Scene
from phys2real.objects.scan.fitting import Budget, fit_splat
from phys2real.objects.scan.frames import MAX_PHOTOS, Frame, read_frames, write_frames
from phys2real.objects.scan.masks import Hint, NoObjectError, mask_path, read_mask, write_masks
from phys2real.objects.scan.options import Options
from phys2real.objects.scan.pictures import picking_aid
from phys2real.objects.scan.sam import Sam
from phys2real.objects.scan.shape import Shape, read_shape, write_shape
from phys2real.objects.scan.splat import Splat, load_splat, save_splat
from phys2real.objects.scan.stages import Show, Stages, file_digests
from phys2real.objects.scan.surface import carved_by_depth, fused_depth
from phys2real.objects.scan.table import seen_table
from phys2real.objects.scan.view import Mask, View

HELD_OUT_EVERY = 8
CPU_BUDGET, CUDA_BUDGET = Budget(2000, 480, 30_000), Budget(7000, 1000, 150_000)
_ASK_FOR_SCALE = (
    "How long is the object? {} and the scale is never guessed. Add --length with its longest side in metres, or "
    "film it on the page that `phys2real sheet` writes."
)


@dataclass(frozen=True)
class Reconstruction:
    """In the unit frame."""

    frames: dict[str, Frame]
    """By file, with those that could not be placed."""
    views: list[View]
    masks: list[Mask]
    masks_folder: Path
    shape: Shape
    held_out: list[int]
    splat: Splat
    surface: trimesh.Trimesh
    table_is_seen: bool
    sheet_scale: float | None
    """Metres per unit, if the sheet was found and is printed at 100%."""


def _frames(footage: Path, digest: str, options: Options, stages: Stages, show: Show) -> Path:
    count = MAX_PHOTOS if options.colmap else options.frames or (100 if footage.is_dir() else 60)
    upright = options.colmap is None
    return stages.result(
        "frames", (digest, count, upright), lambda out: write_frames(footage, out, count, show, upright)
    )


def _require_markers(folder: Path) -> None:
    """Before any costly work."""
    sightings = 0
    for frame in read_frames(folder):
        with Image.open(folder / frame.file) as picture:
            if (sightings := sightings + (len(sheet.find_markers(picture)) >= sheet.MIN_MARKERS - 1)) >= 3:
                return
    raise InputError(_ASK_FOR_SCALE.format("No marker sheet is in view,"))


def _cameras(source: Path, in_order: bool, options: Options, stages: Stages, show: Show) -> Path:
    def make(out: Path) -> None:
        frames = read_frames(source)
        if options.colmap:
            model = cameras.read_model(options.colmap, frames)
        else:
            model = sfm.reconstruct(source, frames, in_order, options.seed, show)
        cameras.write_scene(model, source, frames, out)

    method = file_digests(cameras.model_files(options.colmap)) if options.colmap else options.seed
    return stages.result("cameras", (source.name, method), make)


def _hint(options: Options, first: Frame) -> Hint | None:
    if options.point is None and options.box is None:
        return None
    size, given = np.round(np.divide(first.size, first.shrink)), (options.point, options.box)
    if any(((pixels := np.reshape(each, (-1, 2))) < 0).any() or (pixels > size).any() for each in given if each):
        raise InputError(f"--point and --box must lie within {first.origin}: {size[0]:.0f} x {size[1]:.0f} pixels.")
    return Hint(*(each and tuple(first.shrink * value for value in each) for each in given))


def _masked_shape(
    scene: Scene, source: str, on_table: bool, hint: Hint | None, model: str, device: str, stages: Stages, show: Show
) -> tuple[Path, list[Mask], Path]:
    """The masks' folder, the masks, and the shape's folder, which depends on the masks as they are now."""
    folder = stages.result(
        "masks", (source, hint, model), lambda out: write_masks(Sam(model, device), scene, on_table, hint, out, show)
    )
    masks = [read_mask(folder, view) for view in scene.views]
    files = [path for view in scene.views if (path := mask_path(folder, view)).exists()]
    inputs = (source, [path.name for path in files], file_digests(files))
    return folder, masks, stages.result("hull", inputs, lambda out: write_shape(scene, masks, on_table, out, show))


def reconstruct(
    footage: Path, digest: str, options: Options, device: str, stages: Stages, show: Show
) -> Reconstruction:
    frames_folder = _frames(footage, digest, options, stages, show)
    frames = {frame.file: frame for frame in read_frames(frames_folder)}
    if options.length is None:
        _require_markers(frames_folder)

    cameras_folder = _cameras(frames_folder, footage.is_file(), options, stages, show)
    scene = cameras.read_scene(cameras_folder)
    to_sheet = sheet.locate_sheet(scene.views)
    if to_sheet is None and options.length is None:
        raise InputError(_ASK_FOR_SCALE.format("The marker sheet is bent, or too little of it shows,"))
    to_table = seen_table(scene) if to_sheet is None else to_sheet
    scene = scene if to_table is None else scene.moved(to_table)

    first = frames[scene.views[0].path.name]
    try:
        masks_folder, masks, shape_folder = _masked_shape(
            scene, cameras_folder.name, to_table is not None, _hint(options, first), options.model, device, stages, show
        )
    except NoObjectError:
        write_whole(aid := stages.folder / "first-frame.png", picking_aid(scene.views[0], first))
        raise InputError(
            f"No object was found that the views agree on. Read its place off {aid} and add --point X Y or --box, "
            "or film again with the object alone in the middle."
        ) from None
    shape = read_shape(shape_folder)
    views = scene.moved(shape.from_scene).views

    held_out = shape.trusted[HELD_OUT_EVERY // 2 :: HELD_OUT_EVERY]
    fitted = [(views[index], masks[index]) for index in shape.trusted if index not in held_out]
    budget = CPU_BUDGET if device == "cpu" else CUDA_BUDGET
    budget = replace(budget, steps=options.steps or budget.steps)

    def fit(out: Path) -> None:
        save_splat(
            out / "splat.pt", fit_splat(shape.grid.surface(shape.hull), fitted, budget, device, options.seed, show)
        )

    splat_folder = stages.result("splat", (shape_folder.name, budget, options.seed), fit)
    splat = load_splat(splat_folder / "splat.pt")

    def fuse(out: Path) -> None:
        depths = fused_depth(
            shape.grid, {name: each.to(device) for name, each in splat.items()}, fitted, budget.edge, show
        )
        shape.grid.surface(carved_by_depth(shape.grid, shape.hull, *depths)).export(out / "surface.ply")

    surface = trimesh.load_mesh(stages.result("mesh", (splat_folder.name,), fuse) / "surface.ply", process=False)
    sheet_scale = None if to_sheet is None else float(1 / np.cbrt(np.linalg.det(shape.from_scene)))
    return Reconstruction(
        frames, views, masks, masks_folder, shape, held_out, splat, surface, to_table is not None, sheet_scale
    )
