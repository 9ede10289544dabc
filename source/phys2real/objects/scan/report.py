"""A scan's report: the mesh with its size, renders beside held-out photos, the cameras and the masks."""

from pathlib import Path

import trimesh

from phys2real.objects.importing.units import in_centimetres
from phys2real.objects.model import PICTURE_FILE, PushObject
from phys2real.objects.scan import pictures
from phys2real.objects.scan.reconstruction import Reconstruction
from phys2real.objects.scan.record import ScanRecord
from phys2real.objects.scan.view import View
from phys2real.pages import REPORT_FILE, write_page


def write_report(
    folder: Path, obj: PushObject, record: ScanRecord, found: Reconstruction, mesh: trimesh.Trimesh, views: list[View]
) -> None:
    """The `mesh` and the `views` are in the object's frame."""
    silhouettes = list(zip(found.views, found.masks, strict=True))
    write_page(
        folder / REPORT_FILE,
        "objects/scan/report.html.jinja",
        f"scan of {obj.name}",
        obj=obj,
        record=record,
        size=in_centimetres(record.size),
        mesh=pictures.mesh_from_around(mesh, [views[index] for index in found.shape.trusted]),
        outline=(folder / PICTURE_FILE).read_bytes(),
        renders=[(record.cameras[n], pictures.beside_render(found.splat, *silhouettes[n])) for n in found.held_out],
        positions=pictures.camera_positions(record.cameras, mesh),
        masks=[(camera, pictures.masked(*each)) for camera, each in zip(record.cameras, silhouettes, strict=True)],
        first_frame=pictures.picking_aid(found.views[0], found.frames[found.views[0].path.name]),
    )
