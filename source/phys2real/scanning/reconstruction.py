"""Running a scan's stages in order, from the footage to a splat and a closed surface.

No stage depends on the metric scale. So a changed `--length`, `--ruler` or `--mass` repeats none of them. `--point` and
`--box` repeat them from the masks on, and a mask that the user has painted over repeats them from the hull on.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

from phys2real.core.errors import InputError
from phys2real.core.files import write_whole
from phys2real.scanning import sheet
from phys2real.scanning.frames import MAX_PHOTOS, ScanFrame, read_frames, write_frames
from phys2real.scanning.options import ScanOptions
from phys2real.scanning.rasteriser import splat_device
from phys2real.scanning.segmentation import Hint, Sam, frame_with_axes, mask_path, read_mask, write_masks
from phys2real.scanning.sfm import SparseScene, model_files, read_model, read_scene, register_frames, write_scene
from phys2real.scanning.splat import Budget, Splat, carved_by_depth, fit_splat, fused_depth, load_splat, save_splat
from phys2real.scanning.stages import ShowProgress, Stages, file_digests
from phys2real.scanning.table import find_table_frame
from phys2real.scanning.views import CameraView, Mask, scale_of
from phys2real.scanning.visual_hull import (
    NoObjectError,
    VisualHull,
    read_hull,
    write_hull,
)

HELD_OUT_EVERY = 8
"""One in this many trusted views is held out of the fit, to score the splat. Its mask still shapes the hull."""
CPU_BUDGET = Budget(steps=2000, edge=480, gaussians=30_000)
CUDA_BUDGET = Budget(steps=7000, edge=1000, gaussians=150_000)
VIDEO_FRAMES = 60
PHOTO_FRAMES = 100
_ASK_FOR_SCALE = (
    "How long is the object? {} and the scale is never guessed. Add --length with its longest side in metres, or "
    "film it on the page that `phys2real sheet` writes."
)


@dataclass(frozen=True)
class Reconstruction:
    """The results of all stages, in the unit frame (see `visual_hull`)."""

    frames: dict[str, ScanFrame]
    """Every frame by its file's name, even those that could not be placed."""
    views: list[CameraView]
    masks: list[Mask]
    masks_folder: Path
    shape: VisualHull
    held_out: list[int]
    """The indices of the trusted views that the splat was not fitted to."""
    splat: Splat
    surface: trimesh.Trimesh
    table_is_seen: bool
    sheet_scale: float | None
    """Metres per unit, if the sheet was found and is printed at 100%."""

    def frame_of(self, view: CameraView) -> ScanFrame:
        """The frame that this view was made from."""
        return self.frames[view.path.name]


def _frames(footage: Path, digest: str, options: ScanOptions, stages: Stages, show: ShowProgress) -> Path:
    count = options.frames or (PHOTO_FRAMES if footage.is_dir() else VIDEO_FRAMES)
    if options.colmap:
        count = MAX_PHOTOS  # the model may name any of them
    upright = options.colmap is None
    return stages.result(
        "frames", (digest, count, upright), lambda out: write_frames(footage, out, count, show, upright)
    )


def _require_markers(folder: Path) -> None:
    """Refuse, before any costly work, frames of which fewer than three show the marker sheet."""
    detections = 0
    for frame in read_frames(folder):
        with Image.open(folder / frame.file) as picture:
            if len(sheet.find_markers(picture)) >= sheet.MIN_MARKERS - 1:
                detections += 1
        if detections >= 3:
            return
    raise InputError(_ASK_FOR_SCALE.format("No marker sheet is in view,"))


def _cameras(source: Path, in_order: bool, options: ScanOptions, stages: Stages, show: ShowProgress) -> Path:
    def make(out: Path) -> None:
        frames = read_frames(source)
        if options.colmap:
            model = read_model(options.colmap, frames)
        else:
            model = register_frames(source, frames, in_order, options.seed, show)
        write_scene(model, source, frames, out)

    method = file_digests(model_files(options.colmap)) if options.colmap else options.seed
    return stages.result("cameras", (source.name, method), make)


def _in_frame_pixels(coordinates: tuple[float, ...] | None, frame: ScanFrame) -> tuple[float, ...] | None:
    """A point or a box in the original picture's pixels, in those of the frame that was made of it."""
    if coordinates is None:
        return None
    width, height = np.round(np.divide(frame.size, frame.shrink))
    corners = np.reshape(coordinates, (-1, 2))
    if (corners < 0).any() or (corners > (width, height)).any():
        raise InputError(f"--point and --box must lie within {frame.origin}: {width:.0f} x {height:.0f} pixels.")
    return tuple(frame.shrink * value for value in coordinates)


def _hint(options: ScanOptions, first: ScanFrame) -> Hint | None:
    if options.point is None and options.box is None:
        return None
    return Hint(_in_frame_pixels(options.point, first), _in_frame_pixels(options.box, first))


def _masked_shape(
    scene: SparseScene,
    source: str,
    on_table: bool,
    hint: Hint | None,
    model: str,
    device: str,
    stages: Stages,
    show: ShowProgress,
) -> tuple[Path, list[Mask], Path]:
    """The masks' folder, the masks, and the shape's folder, which depends on the masks as they are now."""
    folder = stages.result(
        "masks", (source, hint, model), lambda out: write_masks(Sam(model, device), scene, on_table, hint, out, show)
    )
    masks = [read_mask(folder, view) for view in scene.views]
    paths = [mask_path(folder, view) for view in scene.views]
    files = [path for path in paths if path.exists()]
    inputs = (source, [path.name for path in files], file_digests(files))
    shape_folder = stages.result("hull", inputs, lambda out: write_hull(scene, masks, on_table, out, show))
    return folder, masks, shape_folder


def reconstruct(
    footage: Path, digest: str, options: ScanOptions, device: str, stages: Stages, show: ShowProgress
) -> Reconstruction:
    """Run every stage whose result is not cached.

    Args:
        footage: A video, or a folder of photos.
        digest: Its `footage_digest`.
        options: The user's options.
        device: The torch device for segmentation and the splat.
        stages: The cache.
        show: Reports progress.
    """
    drawing_device = splat_device(device)  # now, and not after the slow stages
    frames_folder = _frames(footage, digest, options, stages, show)
    frames = {frame.file: frame for frame in read_frames(frames_folder)}
    if options.length is None:
        _require_markers(frames_folder)

    cameras_folder = _cameras(frames_folder, footage.is_file(), options, stages, show)
    scene = read_scene(cameras_folder)
    to_sheet = sheet.locate_sheet(scene.views)
    if to_sheet is None and options.length is None:
        raise InputError(_ASK_FOR_SCALE.format("The marker sheet is bent, or too little of it shows,"))
    to_table = find_table_frame(scene) if to_sheet is None else to_sheet
    if to_table is not None:
        scene = scene.moved(to_table)
    on_table = to_table is not None

    first = frames[scene.views[0].path.name]
    hint = _hint(options, first)
    try:
        masks_folder, masks, shape_folder = _masked_shape(
            scene, cameras_folder.name, on_table, hint, options.model, device, stages, show
        )
    except NoObjectError:
        picture = stages.folder / "first-frame.png"
        write_whole(picture, frame_with_axes(scene.views[0], first))
        raise InputError(
            f"No object was found that the views agree on. Read its place off {picture} and add --point X Y or --box, "
            "or film again with the object alone in the middle."
        ) from None
    shape = read_hull(shape_folder)
    views = scene.moved(shape.from_scene).views

    held_out = shape.trusted[HELD_OUT_EVERY // 2 :: HELD_OUT_EVERY]
    fitted = [(views[index], masks[index]) for index in shape.trusted if index not in held_out]
    budget = CPU_BUDGET if drawing_device == "cpu" else CUDA_BUDGET
    budget = replace(budget, steps=options.steps or budget.steps)

    def fit(out: Path) -> None:
        hull = shape.grid.surface(shape.hull)
        save_splat(out / "splat.pt", fit_splat(hull, fitted, budget, drawing_device, options.seed, show))

    splat_folder = stages.result("splat", (shape_folder.name, budget, options.seed), fit)
    splat = load_splat(splat_folder / "splat.pt")

    def fuse(out: Path) -> None:
        on_device = {name: values.to(drawing_device) for name, values in splat.items()}
        distance, view_counts = fused_depth(shape.grid, on_device, fitted, budget.edge, show)
        carved = carved_by_depth(shape.grid, shape.hull, distance, view_counts)
        shape.grid.surface(carved).export(out / "surface.ply")

    mesh_folder = stages.result("mesh", (splat_folder.name,), fuse)
    return Reconstruction(
        frames=frames,
        views=views,
        masks=masks,
        masks_folder=masks_folder,
        shape=shape,
        held_out=held_out,
        splat=splat,
        surface=trimesh.load_mesh(mesh_folder / "surface.ply", process=False),
        table_is_seen=on_table,
        sheet_scale=None if to_sheet is None else 1 / scale_of(shape.from_scene),
    )
