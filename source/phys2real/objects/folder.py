"""Writing an object folder: description, mesh, USD asset and picture."""

import io
from pathlib import Path

import shapely
from matplotlib.figure import Figure
from trimesh.exchange.stl import export_stl

from phys2real.files import write_json, write_whole
from phys2real.objects.model import MESH_FILE, OBJECT_FILE, PICTURE_FILE, USD_FILE, PushObject
from phys2real.objects.prism import convex_pieces, extrude, split_into_cells
from phys2real.objects.usd import write_object_usd

# PhysX puts friction at two anchors per collider, and with large colliders turns an object the wrong way.
PHYSX_CELL_SIZE = 0.05


def write_prism_folder(folder: Path, obj: PushObject) -> None:
    """Fill `folder`, which exists, for an object that is its outline extruded."""
    outline = shapely.Polygon(obj.outline)
    pieces = convex_pieces(outline)
    cells = [cell for piece in pieces for cell in split_into_cells(piece, PHYSX_CELL_SIZE)]
    write_object_usd(
        folder / USD_FILE,
        obj,
        pieces=[extrude(piece, obj.height) for piece in pieces],
        cells=[extrude(cell, obj.height) for cell in cells],
    )
    write_whole(folder / MESH_FILE, export_stl(extrude(outline, obj.height)))
    write_whole(folder / PICTURE_FILE, _picture(obj))
    write_json(folder / OBJECT_FILE, obj.model_dump())


def _picture(obj: PushObject) -> bytes:
    figure = Figure(figsize=(5.5, 4), layout="compressed")
    axes = figure.subplots()
    for ring, colour, label in ((obj.outline, "#e9d8c0", "outline"), (obj.com_region, "#0072b255", "CoM in training")):
        axes.fill([100 * x for x, _ in ring], [100 * y for _, y in ring], fc=colour, ec="#555", label=label)
    axes.plot(100 * obj.centroid[0], 100 * obj.centroid[1], "k+", label="uniform density")
    for scenario in obj.scenarios:
        axes.plot(100 * scenario.com[0], 100 * scenario.com[1], "o", label=f"CoM: {scenario.name}")
    axes.set(aspect="equal", xlabel="x [cm]", ylabel="y [cm]", title=obj.name)
    figure.legend(loc="outside right center", frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90, bbox_inches="tight", metadata={"Software": None})
    return png.getvalue()
