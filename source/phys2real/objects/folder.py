"""The files of an object folder: description, mesh, USD asset and picture.

Drawings of an object from above, in its own frame and in centimetres.
"""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
import trimesh
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from trimesh.exchange.stl import export_stl

from phys2real.core.files import write_json, write_whole
from phys2real.objects.model import MESH_FILE, OBJECT_FILE, PICTURE_FILE, USD_FILE, PushObject
from phys2real.objects.prism import extrude, prism_cells, prism_pieces
from phys2real.objects.usd import write_object_usd

_BODY_COLOUR = np.array([0.91, 0.85, 0.75])
_LIGHT_DIRECTION = trimesh.unitize([-0.4, 0.5, 0.77])


def centimetres(metres: ArrayLike) -> np.ndarray:
    return 100 * np.asarray(metres)


def _shaded_faces(mesh: trimesh.Trimesh) -> PolyCollection:
    """The faces that point up, lowest first, so that higher ones are painted over them."""
    upward = np.flatnonzero(mesh.face_normals[:, 2] > 0)
    upward = upward[np.argsort(mesh.triangles_center[upward, 2])]
    brightness = 0.55 + 0.55 * (mesh.face_normals[upward] @ _LIGHT_DIRECTION).clip(0, 0.99)
    triangles = centimetres(mesh.triangles[upward, :, :2])
    return PolyCollection(list(triangles), facecolors=_BODY_COLOUR * brightness[:, None], antialiased=False)


def top_view(obj: PushObject, mesh: trimesh.Trimesh | None, inches: tuple[float, float]) -> tuple[Figure, Axes]:
    """The whole object on labelled axes. With `mesh` it is shaded, which shows its holes and which side is up."""
    figure = Figure(figsize=inches, layout="compressed")
    axes = figure.subplots()
    footprint = centimetres(obj.footprint)
    label = "outline" if obj.footprint == obj.outline else "footprint"
    fill = tuple(_BODY_COLOUR) if mesh is None else "none"
    axes.fill(*footprint.T, fc=fill, ec="#333", lw=1.2, zorder=1.5, label=label)
    if mesh is not None:
        axes.add_collection(_shaded_faces(mesh))

    corners = np.vstack([footprint, centimetres(obj.support)])
    middle = (corners.min(axis=0) + corners.max(axis=0)) / 2
    size = np.ptp(corners, axis=0)
    reach = 0.56 * np.maximum(size, 0.45 * size.max())  # room beside a thin object keeps the axis labels apart
    left, bottom = middle - reach
    right, top = middle + reach
    axes.set(aspect="equal", xlabel="x [cm]", ylabel="y [cm]", xlim=(left, right), ylim=(bottom, top))
    axes.grid(color="#00000022", lw=0.6)
    axes.axhline(0, color="#00000077", lw=0.8)
    axes.axvline(0, color="#00000077", lw=0.8)
    return figure, axes


def overview(obj: PushObject, mesh: trimesh.Trimesh | None) -> tuple[Figure, Axes]:
    """The top view, with the support and the centres of mass that training uses."""
    figure, axes = top_view(obj, mesh, (7.0, 5.5))
    axes.set_title(obj.name, parse_math=False)
    if obj.footprint != obj.outline:
        axes.fill(*centimetres(obj.outline).T, fc="none", ec="#d55e00", lw=1.2, zorder=1.6, label="outline at the rod")
    axes.fill(*centimetres(obj.support).T, fc="none", ec="#777", ls="--", lw=0.9, label="support")
    axes.fill(*centimetres(obj.com_region).T, fc="#0072b244", ec="#0072b2", label="CoM in training")
    axes.plot(*centimetres(obj.centroid[:2]), "k+", label="uniform density")
    return figure, axes


def to_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100, bbox_inches="tight", metadata={"Software": None})
    return png.getvalue()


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
    """Fill `folder`, which exists. `pieces` and `cells` are the colliders, as `write_object_usd` takes them."""
    write_object_usd(folder / USD_FILE, obj, pieces, cells)
    write_whole(folder / MESH_FILE, export_stl(mesh))
    figure, axes = overview(obj, mesh)
    for scenario in obj.scenarios:
        axes.plot(*centimetres(scenario.com), "o", label=f"CoM: {scenario.name}")
    figure.legend(loc="outside right center", frameon=False)
    write_whole(folder / PICTURE_FILE, to_png(figure))
    write_json(folder / OBJECT_FILE, obj.model_dump(exclude_none=True))


def write_prism_folder(folder: Path, obj: PushObject) -> None:
    """Fill `folder`, which exists, for an object that is its outline extruded."""
    mesh = extrude(shapely.Polygon(obj.outline), obj.height)
    write_object_folder(folder, obj, mesh, prism_pieces(obj), prism_cells(obj))
