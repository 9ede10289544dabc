"""Writing a reconstruction as an object folder, at metric scale.

The surface is scaled by the marker sheet, or by `--length`, which overrules the sheet. It then goes through the same
code as an imported mesh. The folder also gets, in the object's frame: `splat.ply` as splat viewers read it, five
`photos/` for the vision prior, `report.html` and `scan.json`.
"""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
import trimesh
from trimesh.exchange.ply import export_ply

from phys2real.core.errors import InputError
from phys2real.core.files import write_json, write_whole
from phys2real.geometry.arrays import Array
from phys2real.objects.importing.pipeline import STEPS, Imported, for_a_scan, import_mesh
from phys2real.objects.meshes import painted
from phys2real.objects.model import COLOURED_FILE, MESH_FILE, SCANNED_MESH
from phys2real.scanning.options import RULER, ScanOptions
from phys2real.scanning.reconstruction import Reconstruction
from phys2real.scanning.report import write_report
from phys2real.scanning.sfm import MIN_REGISTERED_SHARE
from phys2real.scanning.splat import as_ply, coloured_points, moved, psnr
from phys2real.scanning.stages import (
    PHOTOS_FOLDER,
    SCAN_FILE,
    SPLAT_FILE,
    CameraRecord,
    Role,
    ScanRecord,
    ShowProgress,
    folder_digests,
)
from phys2real.scanning.views import CameraView, best_photos, scale_of, unseen_sides
from phys2real.scanning.visual_hull import is_cut_off

LENGTH_TOLERANCE = 0.002
"""The object is imported again if its longest side misses --length by more than this share."""
MAX_SCALE_DISAGREEMENT = 0.03
"""The share by which --length and the marker sheet may differ without a warning."""
MAX_LOWEST_VIEW = np.radians(25)
"""There is a warning if no camera is below this elevation."""
MIN_PSNR = 18.0
"""There is a warning if the held-out frames score less [dB]."""


@dataclass(frozen=True)
class Scanned:
    """A finished scan: the object, with all warnings, and the record of how it was made."""

    imported: Imported
    record: ScanRecord


def _import(
    surface: trimesh.Trimesh,
    scale: float,
    folder: Path,
    name: str,
    mass: float,
    options: ScanOptions,
    show: ShowProgress,
) -> tuple[Imported, Array]:
    """The object, and the similarity (4, 4) from the unit frame to its own."""
    bottom = surface.bounds[0, 2]
    to_metres = trimesh.transformations.scale_and_translate(scale, (0, 0, -scale * bottom))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, SCANNED_MESH)
        surface.copy().apply_transform(to_metres).export(path)
        try:
            imported = import_mesh(
                path,
                folder,
                name,
                mass,
                units="m",
                lay_flat=options.lay_flat,
                com_range=options.com_range,
                support_tolerance=options.support_tolerance,
                on_step=lambda step: show("object", STEPS.index(step), len(STEPS)),
            )
        except InputError:
            raise InputError(
                f"The scan is {100 * scale * surface.extents.max():.1f} cm long and cannot be pushed. Check --length, "
                "or point the object out with --box."
            ) from None
    assert imported.obj.source is not None
    return imported, np.array(imported.obj.source.transform) @ to_metres


def _at_true_scale(
    reconstruction: Reconstruction, folder: Path, name: str, mass: float, options: ScanOptions, show: ShowProgress
) -> tuple[Imported, Array]:
    """As `_import`, at the scale that --length gives, or else the marker sheet."""
    if options.length is None:
        assert reconstruction.sheet_scale is not None
        return _import(
            reconstruction.surface,
            reconstruction.sheet_scale * options.ruler / RULER,
            folder,
            name,
            mass,
            options,
            show,
        )
    corners = shapely.multipoints(reconstruction.surface.convex_hull.vertices[:, :2]).oriented_envelope.exterior.coords
    footprint_sides = np.linalg.norm(np.diff(corners, axis=0), axis=1)
    height = reconstruction.surface.extents[2]
    scale = options.length / max(*footprint_sides, height)
    imported, to_object_frame = _import(reconstruction.surface, scale, folder, name, mass, options, show)
    # Which way the sides run is known only now that the object has its frame.
    correction = options.length / max(imported.size)
    if abs(correction - 1) > LENGTH_TOLERANCE:
        for file in folder.iterdir():
            file.unlink()
        return _import(reconstruction.surface, scale * correction, folder, name, mass, options, show)
    return imported, to_object_frame


def _cautions(reconstruction: Reconstruction, options: ScanOptions, scale: float, mean_psnr: float) -> Iterator[str]:
    placed = len(reconstruction.views)
    trusted = reconstruction.shape.trusted
    if placed < MIN_REGISTERED_SHARE * len(reconstruction.frames):
        yield f"Only {placed} of {len(reconstruction.frames)} frames could be placed. Move in smaller steps."
    if len(trusted) < MIN_REGISTERED_SHARE * placed:
        names = ", ".join(view.name for index, view in enumerate(reconstruction.views) if index not in trusted)
        yield f"These masks are empty or disagree with the rest, and were left out: {names}."
    cut = sum(is_cut_off(reconstruction.masks[index]) for index in trusted)
    if cut > 0.1 * placed:
        yield f"The object leaves the frame in {cut} of {placed} frames. Film from farther away."
    positions = np.array([reconstruction.views[index].position for index in trusted])
    lowest = np.arcsin(positions[:, 2] / np.linalg.norm(positions, axis=1)).min()
    if lowest > MAX_LOWEST_VIEW:
        yield f"No view is lower than {np.degrees(lowest):.0f}°, so a plain flat top comes out too high. Film lower."
    if not reconstruction.table_is_seen:
        yield "The table is too plain to see, so it was taken to lie under the lowest part seen. Check the height."
    if reconstruction.sheet_scale and options.length:
        by_sheet = options.length * reconstruction.sheet_scale * options.ruler / RULER / scale
        if abs(by_sheet / options.length - 1) > MAX_SCALE_DISAGREEMENT:
            yield f"By the marker sheet it is {100 * by_sheet:.1f} cm long, but --length was used. Measure both again."
    if mean_psnr < MIN_PSNR:
        yield f"The splat is unlike the held-out frames ({mean_psnr:.0f} dB), so the mesh may be wrong. Use even light."


def _write_photos(reconstruction: Reconstruction, views: list[CameraView], folder: Path) -> None:
    """Copy the best photos for `prior` into a new `folder`. The `views` are in the object's frame."""
    whole = [views[index] for index in reconstruction.shape.trusted if not is_cut_off(reconstruction.masks[index])]
    blurs = [reconstruction.frame_of(view).blur for view in whole]
    folder.mkdir()
    for number, view in enumerate(best_photos(whole, blurs), start=1):
        shutil.copyfile(view.path, folder / f"{number}.jpg")


def _role(reconstruction: Reconstruction, index: int) -> Role:
    if index in reconstruction.held_out:
        return "held out"
    return "fitted" if index in reconstruction.shape.trusted else "left out"


def write_scan(
    reconstruction: Reconstruction,
    digest: str,
    folder: Path,
    name: str,
    mass: float,
    options: ScanOptions,
    show: ShowProgress,
) -> Scanned:
    """Write the object with its splat, photos, report and record, and collect the scan's warnings.

    Args:
        reconstruction: The stages' results.
        digest: The footage's `footage_digest`.
        folder: An empty folder for the object.
        name: The object's name.
        mass: Its mass [kg].
        options: The user's options.
        show: Reports progress.
    """
    imported, to_object_frame = _at_true_scale(reconstruction, folder, name, mass, options, show)
    mesh = trimesh.load_mesh(folder / MESH_FILE)
    views = [view.moved(to_object_frame) for view in reconstruction.views]
    splat = moved(reconstruction.splat, to_object_frame)
    write_whole(folder / SPLAT_FILE, as_ply(splat))
    write_whole(folder / COLOURED_FILE, export_ply(painted(mesh, *coloured_points(splat))))
    _write_photos(reconstruction, views, folder / PHOTOS_FOLDER)

    scores = {
        index: psnr(reconstruction.splat, reconstruction.views[index], reconstruction.masks[index])
        for index in reconstruction.held_out
    }
    mean_psnr = float(np.mean(list(scores.values())))
    warnings = (
        *unseen_sides(mesh, [views[index] for index in reconstruction.shape.trusted]),
        *_cautions(reconstruction, options, scale_of(to_object_frame), mean_psnr),
        *map(for_a_scan, imported.warnings),
    )
    cameras = [
        CameraRecord(
            frame=view.name,
            origin=reconstruction.frame_of(view).origin,
            position=view.position.round(6).tolist(),
            role=_role(reconstruction, index),
            psnr=scores.get(index),
        )
        for index, view in enumerate(views)
    ]
    record = ScanRecord(
        footage=digest,
        frames=len(reconstruction.frames),
        scale_from="sheet" if options.length is None else "length",
        size=imported.size,
        from_unit=to_object_frame.tolist(),
        from_sheet=(to_object_frame @ reconstruction.shape.from_scene).tolist() if reconstruction.sheet_scale else None,
        gaussians=len(reconstruction.splat["means"]),
        psnr=mean_psnr,
        cameras=cameras,
        warnings=warnings,
    )
    write_report(folder, imported.obj, record, reconstruction, mesh, views)
    write_json(folder / SCAN_FILE, record.model_dump(exclude_none=True) | {"files": folder_digests(folder)})
    show("object", len(STEPS), len(STEPS))
    return Scanned(replace(imported, warnings=list(warnings)), record)
