"""A scan's `report.html`: the mesh with its size, renders beside held-out photos, the cameras and the masks."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import trimesh
from matplotlib.figure import Figure
from PIL import Image
from scipy import ndimage

from phys2real.core.reports import REPORT_FILE, to_png, write_page
from phys2real.core.text import in_centimetres
from phys2real.core.top_view import centimetres
from phys2real.geometry.raycasting import RayCaster
from phys2real.objects.model import PICTURE_FILE, PushObject
from phys2real.scanning.reconstruction import Reconstruction
from phys2real.scanning.segmentation import frame_with_axes
from phys2real.scanning.splat import Splat, close_up, render
from phys2real.scanning.stages import CameraRecord, ScanRecord
from phys2real.scanning.views import CameraView, Mask, is_seen

_ROLE_COLOURS = {"fitted": "#0072b2", "held out": "#e69f00", "left out": "#d55e00"}
_SEEN_COLOUR = (205, 205, 210)
_UNSEEN_COLOUR = (240, 150, 70)
_VIEWPOINTS = ((0, 2), (45, 60), (135, 60), (225, 60), (315, 60), (0, 150))
"""The azimuth and the angle from the vertical of each picture of the mesh [°]."""


def _jpeg(pixels: np.ndarray) -> bytes:
    jpeg = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()


def _masked(view: CameraView, mask: Mask) -> bytes:
    """A small JPEG, with what is outside the mask dimmed."""
    picture = view.picture()
    picture.thumbnail((300, 300))
    inside = np.asarray(Image.fromarray(mask).resize(picture.size))
    pixels = np.asarray(picture) * np.where(inside, 1.0, 0.5)[..., None]
    pixels[ndimage.binary_dilation(inside) & ~inside] = (0, 255, 160)
    return _jpeg(pixels)


@torch.no_grad()
def _beside_render(splat: Splat, view: CameraView, mask: Mask) -> bytes:
    """A JPEG of the photo and the splat."""
    target = close_up(view, mask, 400)
    rendered = 255 * render(splat, target.view).colour.clamp(max=1)
    pair = torch.cat([target.colour, rendered], dim=-1)
    return _jpeg(pair.permute(1, 2, 0).numpy())


def _camera_positions(cameras: Sequence[CameraRecord], mesh: trimesh.Trimesh) -> bytes:
    """A PNG of the cameras around the mesh, from above and from the side."""
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    above, side = figure.subplots(1, 2)
    for axes, title, across, up in ((above, "From above", "x", "y"), (side, "From the side", "y", "z")):
        columns = ["xyz".index(across), "xyz".index(up)]
        axes.plot(*centimetres(mesh.vertices)[:, columns].T, ",", color="0.4")
        for role, colour in _ROLE_COLOURS.items():
            if positions := [camera.position for camera in cameras if camera.role == role]:
                axes.plot(*centimetres(positions)[:, columns].T, "o", color=colour, markersize=4, label=role)
        axes.set(title=title, xlabel=f"{across} [cm]", ylabel=f"{up} [cm]", aspect="equal")
    figure.legend(*side.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return to_png(figure)


def _mesh_from_around(mesh: trimesh.Trimesh, views: Sequence[CameraView], side: int = 330) -> bytes:
    """A JPEG of the mesh from six directions, each `side` pixels wide, with what the `views` never saw in orange."""
    caster = RayCaster(mesh)
    seen = is_seen(mesh, mesh.triangles_center, mesh.face_normals, views)
    colours = np.where(seen[:, None], _SEEN_COLOUR, _UNSEEN_COLOUR)
    smooth_normals = mesh.vertex_normals[mesh.faces].mean(axis=1)
    middle = mesh.bounds.mean(axis=0)
    reach = 1.03 * np.linalg.norm(mesh.vertices - middle, axis=1).max()
    offsets = np.linspace(-reach, reach, side)
    across, down = np.meshgrid(offsets, offsets)

    tiles = []
    for to_camera in trimesh.util.spherical_to_vector(np.radians(_VIEWPOINTS)):
        right = trimesh.unitize(np.cross((0, 0, 1), to_camera))
        up = np.cross(to_camera, right)
        origins = middle + 2 * reach * to_camera + across[..., None] * right - down[..., None] * up
        hits = caster.cast(origins, -to_camera)
        faces = hits.face[hits.is_hit]
        light = smooth_normals[faces] @ trimesh.unitize(to_camera + 0.6 * up - 0.4 * right)
        tile = np.full((side, side, 3), 255.0)
        tile[hits.is_hit] = colours[faces] * (0.25 + 0.75 * light.clip(min=0))[:, None]
        tiles.append(tile)
    return _jpeg(np.vstack([np.hstack(tiles[:3]), np.hstack(tiles[3:])]))


def write_report(
    folder: Path,
    obj: PushObject,
    record: ScanRecord,
    reconstruction: Reconstruction,
    mesh: trimesh.Trimesh,
    views: list[CameraView],
) -> None:
    """Write the report into the object's folder.

    Args:
        folder: The object's folder, which already holds `object.png`.
        obj: The scanned object.
        record: The scan's figures and warnings.
        reconstruction: The stages' results.
        mesh: The object's mesh, in its own frame [m].
        views: The reconstruction's views, in that frame.
    """
    renders = [
        (
            record.cameras[index],
            _beside_render(reconstruction.splat, reconstruction.views[index], reconstruction.masks[index]),
        )
        for index in reconstruction.held_out
    ]
    masks = [
        (camera, _masked(view, mask))
        for camera, view, mask in zip(record.cameras, reconstruction.views, reconstruction.masks, strict=True)
    ]
    write_page(
        folder / REPORT_FILE,
        "scanning/report.html.jinja",
        f"scan of {obj.name}",
        obj=obj,
        record=record,
        size=in_centimetres(record.size),
        mesh=_mesh_from_around(mesh, [views[index] for index in reconstruction.shape.trusted]),
        outline=(folder / PICTURE_FILE).read_bytes(),
        renders=renders,
        positions=_camera_positions(record.cameras, mesh),
        masks=masks,
        first_frame=frame_with_axes(reconstruction.views[0], reconstruction.frame_of(reconstruction.views[0])),
    )
