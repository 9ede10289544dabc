"""The last stage: the surface at true scale goes to the import code, and the splat, photos and report join it."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
import trimesh

from phys2real.errors import InputError
from phys2real.files import write_json, write_whole
from phys2real.objects.importing.pipeline import STEPS, Imported, import_mesh
from phys2real.objects.model import MESH_FILE
from phys2real.objects.scan.coverage import best_photos, unseen_sides
from phys2real.objects.scan.fitting import psnr
from phys2real.objects.scan.hull import is_cut_off
from phys2real.objects.scan.options import RULER, Options
from phys2real.objects.scan.reconstruction import Reconstruction
from phys2real.objects.scan.record import PHOTOS_FOLDER, SCAN_FILE, SPLAT_FILE, Camera, ScanRecord, folder_digests
from phys2real.objects.scan.report import write_report
from phys2real.objects.scan.sfm import ENOUGH
from phys2real.objects.scan.splat import as_ply, moved
from phys2real.objects.scan.stages import Show
from phys2real.objects.scan.view import Array

LENGTH_TOLERANCE = 0.002
MAX_SCALE_DISAGREEMENT = 0.03
MAX_LOWEST_VIEW = np.radians(25)
MIN_PSNR = 18.0


@dataclass(frozen=True)
class Scanned:
    imported: Imported
    record: ScanRecord


def _import(
    surface: trimesh.Trimesh, scale: float, folder: Path, name: str, mass: float, options: Options, show: Show
) -> tuple[Imported, Array]:
    """The object, and the similarity (4, 4) from the unit frame to its own."""
    to_metres = trimesh.transformations.scale_and_translate(scale, (0, 0, -scale * surface.bounds[0, 2]))
    with tempfile.TemporaryDirectory() as scratch:
        surface.copy().apply_transform(to_metres).export(path := Path(scratch, "scan.ply"))
        try:
            imported = import_mesh(
                path, folder, name, mass, units="m", lay_flat=options.lay_flat, com_range=options.com_range,
                on_step=lambda step: show("object", STEPS.index(step), len(STEPS)),
            )  # fmt: skip
        except InputError:
            raise InputError(
                f"The scan is {100 * scale * surface.extents.max():.1f} cm long and cannot be pushed. Check --length, "
                "or point the object out with --box."
            ) from None
    assert imported.obj.source is not None
    return imported, np.array(imported.obj.source.transform) @ to_metres


def _at_true_scale(
    found: Reconstruction, folder: Path, name: str, mass: float, options: Options, show: Show
) -> tuple[Imported, Array]:
    if options.length is None:
        assert found.sheet_scale is not None
        return _import(found.surface, found.sheet_scale * options.ruler / RULER, folder, name, mass, options, show)
    corners = shapely.multipoints(found.surface.convex_hull.vertices[:, :2]).oriented_envelope.exterior.coords
    scale = options.length / max(*np.linalg.norm(np.diff(corners, axis=0), axis=1), found.surface.extents[2])
    imported, to_object_frame = _import(found.surface, scale, folder, name, mass, options, show)
    # Which way the sides run is known only now that the object has its frame.
    if abs((correction := options.length / max(imported.size)) - 1) > LENGTH_TOLERANCE:
        for file in folder.iterdir():
            file.unlink()
        return _import(found.surface, scale * correction, folder, name, mass, options, show)
    return imported, to_object_frame


def _cautions(found: Reconstruction, options: Options, scale: float, mean_psnr: float) -> Iterator[str]:
    placed, trusted = len(found.views), found.shape.trusted
    if placed < ENOUGH * len(found.frames):
        yield f"Only {placed} of {len(found.frames)} frames could be placed. Move in smaller steps."
    if len(trusted) < ENOUGH * placed:
        names = ", ".join(view.name for index, view in enumerate(found.views) if index not in trusted)
        yield f"These masks are empty or disagree with the rest, and were left out: {names}."
    if (cut := sum(is_cut_off(found.masks[index]) for index in trusted)) > 0.1 * placed:
        yield f"The object leaves the frame in {cut} of {placed} frames. Film from farther away."
    lowest = min(
        np.arcsin(found.views[index].position[2] / np.linalg.norm(found.views[index].position)) for index in trusted
    )
    if lowest > MAX_LOWEST_VIEW:
        yield f"No view is lower than {np.degrees(lowest):.0f}°, so a plain flat top comes out too high. Film lower."
    if not found.table_is_seen:
        yield "The table is too plain to see, so it was taken to lie under the lowest part seen. Check the height."
    if found.sheet_scale and options.length:
        by_sheet = options.length * found.sheet_scale * options.ruler / RULER / scale
        if abs(by_sheet / options.length - 1) > MAX_SCALE_DISAGREEMENT:
            yield f"By the marker sheet it is {100 * by_sheet:.1f} cm long, but --length was used. Measure both again."
    if mean_psnr < MIN_PSNR:
        yield f"The splat is unlike the held-out frames ({mean_psnr:.0f} dB), so the mesh may be wrong. Use even light."


def write_scan(
    found: Reconstruction, digest: str, folder: Path, name: str, mass: float, options: Options, show: Show
) -> Scanned:
    """Fill `folder`, which exists. `digest` is the footage's."""
    imported, to_object_frame = _at_true_scale(found, folder, name, mass, options, show)
    mesh, views = trimesh.load_mesh(folder / MESH_FILE), [view.moved(to_object_frame) for view in found.views]
    write_whole(folder / SPLAT_FILE, as_ply(moved(found.splat, to_object_frame)))

    whole = [views[index] for index in found.shape.trusted if not is_cut_off(found.masks[index])]
    (folder / PHOTOS_FOLDER).mkdir()
    for number, view in enumerate(best_photos(whole, [found.frames[view.path.name].blur for view in whole]), start=1):
        shutil.copyfile(view.path, folder / PHOTOS_FOLDER / f"{number}.jpg")

    scores = {index: psnr(found.splat, found.views[index], found.masks[index]) for index in found.held_out}
    mean_psnr = float(np.mean(list(scores.values())))
    warnings = (
        *unseen_sides(mesh, [views[index] for index in found.shape.trusted]),
        *_cautions(found, options, float(np.cbrt(np.linalg.det(to_object_frame))), mean_psnr),
        *(warning.replace("--units", "the scale").replace(" (--up)", "") for warning in imported.warnings),
    )
    cameras = [
        Camera(
            frame=view.name,
            origin=found.frames[view.path.name].origin,
            position=view.position.round(6).tolist(),
            role="held out" if index in scores else "fitted" if index in found.shape.trusted else "left out",
            psnr=scores.get(index),
        )
        for index, view in enumerate(views)
    ]
    record = ScanRecord(
        footage=digest,
        frames=len(found.frames),
        scale_from="sheet" if options.length is None else "length",
        size=imported.size,
        from_unit=to_object_frame.tolist(),
        from_sheet=(to_object_frame @ found.shape.from_scene).tolist() if found.sheet_scale else None,
        gaussians=len(found.splat["means"]),
        psnr=mean_psnr,
        cameras=cameras,
        warnings=warnings,
    )
    write_report(folder, imported.obj, record, found, mesh, views)
    write_json(folder / SCAN_FILE, record.model_dump(exclude_none=True) | {"files": folder_digests(folder)})
    show("object", len(STEPS), len(STEPS))
    return Scanned(replace(imported, warnings=list(warnings)), record)
