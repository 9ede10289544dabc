"""A scan's report: the mesh with its size, renders beside held-out photos, the cameras and the masks."""

from pathlib import Path

import trimesh

from phys2real.core.reports import REPORT_FILE, write_page
from phys2real.core.text import in_centimetres
from phys2real.objects.model import PICTURE_FILE, PushObject
from phys2real.scanning import pictures
from phys2real.scanning.reconstruction import Reconstruction
from phys2real.scanning.record import ScanRecord
from phys2real.scanning.view import View


def write_report(
    folder: Path,
    obj: PushObject,
    record: ScanRecord,
    reconstruction: Reconstruction,
    mesh: trimesh.Trimesh,
    views: list[View],
) -> None:
    """Write the report into the object's folder. The `mesh` and the `views` are in the object's frame."""
    renders = [
        (
            record.cameras[index],
            pictures.beside_render(reconstruction.splat, reconstruction.views[index], reconstruction.masks[index]),
        )
        for index in reconstruction.held_out
    ]
    masks = [
        (camera, pictures.masked(view, mask))
        for camera, view, mask in zip(record.cameras, reconstruction.views, reconstruction.masks, strict=True)
    ]
    write_page(
        folder / REPORT_FILE,
        "scanning/report.html.jinja",
        f"scan of {obj.name}",
        obj=obj,
        record=record,
        size=in_centimetres(record.size),
        mesh=pictures.mesh_from_around(mesh, [views[index] for index in reconstruction.shape.trusted]),
        outline=(folder / PICTURE_FILE).read_bytes(),
        renders=renders,
        positions=pictures.camera_positions(record.cameras, mesh),
        masks=masks,
        first_frame=pictures.frame_with_axes(reconstruction.views[0], reconstruction.frame_of(reconstruction.views[0])),
    )
