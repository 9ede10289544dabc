"""Drawings of an object from above, in its own frame and in centimetres."""

import io

import numpy as np
import trimesh
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from phys2real.objects.model import PushObject

_BODY = np.array([0.91, 0.85, 0.75])
_LIGHT = trimesh.unitize([-0.4, 0.5, 0.77])


def top_view(obj: PushObject, mesh: trimesh.Trimesh | None, inches: tuple[float, float]) -> tuple[Figure, Axes]:
    """The outline on labelled axes. With `mesh` it is shaded, which shows its holes and which side is up."""
    figure = Figure(figsize=inches, layout="compressed")
    axes = figure.subplots()
    outline = 100 * np.array(obj.outline)
    axes.fill(*outline.T, fc=tuple(_BODY) if mesh is None else "none", ec="#333", lw=1.2, zorder=1.5, label="outline")
    if mesh is not None:
        visible = np.flatnonzero(mesh.face_normals[:, 2] > 0)
        visible = visible[np.argsort(mesh.triangles_center[visible, 2])]
        colours = _BODY * (0.55 + 0.55 * (mesh.face_normals[visible] @ _LIGHT).clip(0, 0.99))[:, None]
        faces = PolyCollection(list(100 * mesh.triangles[visible, :, :2]), facecolors=colours, antialiased=False)
        axes.add_collection(faces)
    # Room beside a thin object keeps the axis labels apart.
    shown = np.vstack([outline, 100 * np.array(obj.support)])
    middle, span = (shown.min(axis=0) + shown.max(axis=0)) / 2, np.ptp(shown, axis=0)
    lower, upper = middle + np.outer([-0.56, 0.56], np.maximum(span, 0.45 * span.max()))
    axes.set(aspect="equal", xlabel="x [cm]", ylabel="y [cm]", xlim=(lower[0], upper[0]), ylim=(lower[1], upper[1]))
    axes.grid(color="#00000022", lw=0.6)
    for line in (axes.axhline, axes.axvline):
        line(0, color="#00000077", lw=0.8)
    return figure, axes


def overview(obj: PushObject, mesh: trimesh.Trimesh | None) -> tuple[Figure, Axes]:
    """The top view, with the support and the centres of mass that training uses."""
    figure, axes = top_view(obj, mesh, (7.0, 5.5))
    axes.set_title(obj.name, parse_math=False)
    axes.fill(*100 * np.array(obj.support).T, fc="none", ec="#777", ls="--", lw=0.9, label="support")
    axes.fill(*100 * np.array(obj.com_region).T, fc="#0072b244", ec="#0072b2", label="CoM in training")
    axes.plot(100 * obj.centroid[0], 100 * obj.centroid[1], "k+", label="uniform density")
    return figure, axes


def to_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100, bbox_inches="tight", metadata={"Software": None})
    return png.getvalue()
