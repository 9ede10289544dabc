"""Writing an object folder: the description, the mesh, the USD asset and the picture.

The picture shows the object from above, in its own frame and in centimetres. The vision prior and `identify` draw on
the same figure.
"""

import io
from collections.abc import Sequence
from pathlib import Path

import shapely
import trimesh
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from trimesh.exchange.stl import export_stl

from phys2real.core.files import write_json, write_whole
from phys2real.core.reports import to_png
from phys2real.core.top_view import centimetres, object_from_above
from phys2real.objects.model import MESH_FILE, OBJECT_FILE, PICTURE_FILE, USD_FILE, PushObject
from phys2real.objects.prism import extrude, prism_cells, prism_pieces
from phys2real.objects.usd import write_object_usd


def overview(obj: PushObject, mesh: trimesh.Trimesh | None) -> tuple[Figure, Axes]:
    """The top view, with the support and the centres of mass that training uses."""
    figure, axes = object_from_above(obj, mesh, (7.0, 5.5))
    axes.set_title(obj.name, parse_math=False)
    if obj.footprint != obj.outline:
        axes.fill(
            *centimetres(obj.outline).T, fc="none", ec="#d55e00", lw=1.2, zorder=1.6, label="outline at the pusher"
        )
    axes.fill(*centimetres(obj.support).T, fc="none", ec="#777", ls="--", lw=0.9, label="support")
    axes.fill(*centimetres(obj.com_region).T, fc="#0072b244", ec="#0072b2", label="CoM in training")
    axes.plot(*centimetres(obj.centroid[:2]), "k+", label="uniform density")
    return figure, axes


def load_mesh(folder: Path) -> trimesh.Trimesh | None:
    """The object's mesh, or None if the folder has no usable one. Only pictures need it."""
    try:
        mesh = trimesh.load_mesh(io.BytesIO((folder / MESH_FILE).read_bytes()), "stl", process=False)
    except (OSError, ValueError):
        return None
    return mesh if len(mesh.faces) else None


def write_object_folder(
    folder: Path,
    obj: PushObject,
    mesh: trimesh.Trimesh,
    pieces: Sequence[trimesh.Trimesh],
    cells: Sequence[trimesh.Trimesh],
) -> None:
    """Write all of an object's files.

    Args:
        folder: An existing folder.
        obj: The object's description.
        mesh: Its closed mesh, in the object's frame [m].
        pieces: A few convex colliders.
        cells: The same colliders, cut small enough for PhysX.
    """
    write_object_usd(folder / USD_FILE, obj, pieces, cells)
    write_whole(folder / MESH_FILE, export_stl(mesh))
    figure, axes = overview(obj, mesh)
    for scenario in obj.scenarios:
        axes.plot(*centimetres(scenario.com), "o", label=f"CoM: {scenario.name}")
    figure.legend(loc="outside right center", frameon=False)
    write_whole(folder / PICTURE_FILE, to_png(figure))
    write_json(folder / OBJECT_FILE, obj.model_dump(exclude_none=True))


def write_prism_folder(folder: Path, obj: PushObject) -> None:
    """Write the files of an object that is its outline extruded, into an existing folder."""
    mesh = extrude(shapely.Polygon(obj.outline), obj.height)
    write_object_folder(folder, obj, mesh, prism_pieces(obj), prism_cells(obj))
