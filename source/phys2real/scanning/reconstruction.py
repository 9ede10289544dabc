"""The fifth stage: one closed surface from the splat's depth, the silhouettes and the table.

The stages from footage to a splat and a surface, in order. Each is kept, and none depends on the true scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import open3d
import torch
import trimesh
from PIL import Image
from scipy import ndimage

from phys2real.core.errors import InputError
from phys2real.core.files import write_whole
from phys2real.scanning import sheet
from phys2real.scanning.frames import MAX_PHOTOS, ScanFrame, read_frames, write_frames
from phys2real.scanning.options import Options
from phys2real.scanning.rasteriser import splat_device
from phys2real.scanning.segmentation import Hint, Sam, frame_with_axes, mask_path, read_mask, write_masks
from phys2real.scanning.sfm import SparseScene, model_files, read_model, read_scene, register_frames, write_scene
from phys2real.scanning.splat import Budget, Splat, close_up, fit_splat, load_splat, render, save_splat
from phys2real.scanning.stages import ShowProgress, Stages, file_digests
from phys2real.scanning.table import fit_table
from phys2real.scanning.views import CameraView, Mask, Silhouette, scale_of
from phys2real.scanning.visual_hull import (
    Field,
    NoObjectError,
    VisualHull,
    VoxelGrid,
    largest_body,
    read_shape,
    write_shape,
)

_TRUNCATION_CELLS = 4.0
"""How far behind a surface a depth still counts, in cells."""
_MAX_DEPTH_SPREAD = 0.02
"""A pixel that blends depths farther apart lies on an edge or in fog, and is ignored [lengths of the object]."""


@torch.no_grad()
def fused_depth(
    grid: VoxelGrid, splat: Splat, silhouettes: Sequence[Silhouette], edge: int, show: ShowProgress
) -> tuple[Field, Field]:
    """The truncated signed distance at each point, and the number of views that it is the mean of."""
    cells = max(grid.shape)
    integration = open3d.pipelines.integration
    volume = integration.UniformTSDFVolume(
        cells * grid.pitch,
        cells,
        _TRUNCATION_CELLS * grid.pitch,
        integration.TSDFVolumeColorType.NoColor,
        grid.corner - grid.pitch / 2,
    )
    for done, (whole, mask) in enumerate(silhouettes):
        show("mesh", done, len(silhouettes))
        view = close_up(whole, mask, edge).view
        rendered = render(splat, view)
        is_surface = (rendered.alpha > 0.9) & (rendered.depth_variance < _MAX_DEPTH_SPREAD**2)
        depth = torch.where(is_surface, rendered.depth, 0.0)
        picture = open3d.geometry.RGBDImage()
        picture.depth = open3d.geometry.Image(depth.cpu().contiguous().numpy())
        camera = open3d.camera.PinholeCameraIntrinsic(*view.size, *view.opencv_intrinsics)
        volume.integrate(picture, camera, view.world_to_camera)
    show("mesh", len(silhouettes), len(silhouettes))
    cube = np.asarray(volume.extract_volume_tsdf()).reshape(cells, cells, cells, 2)
    size_x, size_y, size_z = grid.shape
    tsdf, weights = np.moveaxis(cube[:size_x, :size_y, :size_z], -1, 0)
    return (_TRUNCATION_CELLS * grid.pitch * tsdf).astype(np.float32), weights.astype(np.float32)


def carved_by_depth(grid: VoxelGrid, hull: Field, distance: Field, views: Field) -> Field:
    """The `hull`, less the space that the results of `fused_depth` show to be empty. What few views reach is kept."""
    truncation = _TRUNCATION_CELLS * grid.pitch
    cautious = (views * distance - 0.25 * truncation) / (views + 1.0)  # as if one more view had found it well inside
    cautious = np.where(views >= 3, cautious, -0.5 * truncation)
    return largest_body(np.maximum(hull, ndimage.gaussian_filter(cautious, 0.6)))


HELD_OUT_EVERY = 8
"""One in so many trusted views is not fitted, and scores the splat."""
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
    """What the stages found, in the unit frame of `VisualHull`."""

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
        return self.frames[view.path.name]


def _frames(footage: Path, digest: str, options: Options, stages: Stages, show: ShowProgress) -> Path:
    count = options.frames or (PHOTO_FRAMES if footage.is_dir() else VIDEO_FRAMES)
    if options.colmap:
        count = MAX_PHOTOS  # the model may name any of them
    upright = options.colmap is None
    return stages.result(
        "frames", (digest, count, upright), lambda out: write_frames(footage, out, count, show, upright)
    )


def _require_markers(folder: Path) -> None:
    """Refuse, before any costly work, frames of which fewer than three show the marker sheet."""
    sightings = 0
    for frame in read_frames(folder):
        with Image.open(folder / frame.file) as picture:
            if len(sheet.find_markers(picture)) >= sheet.MIN_MARKERS - 1:
                sightings += 1
        if sightings >= 3:
            return
    raise InputError(_ASK_FOR_SCALE.format("No marker sheet is in view,"))


def _cameras(source: Path, in_order: bool, options: Options, stages: Stages, show: ShowProgress) -> Path:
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


def _hint(options: Options, first: ScanFrame) -> Hint | None:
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
    shape_folder = stages.result("hull", inputs, lambda out: write_shape(scene, masks, on_table, out, show))
    return folder, masks, shape_folder


def reconstruct(
    footage: Path, digest: str, options: Options, device: str, stages: Stages, show: ShowProgress
) -> Reconstruction:
    """Run every stage that `stages` has not kept. `digest` is the footage's."""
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
    to_table = fit_table(scene) if to_sheet is None else to_sheet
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
    shape = read_shape(shape_folder)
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
