"""The pictures in a scan's report."""

import io
from collections.abc import Sequence

import numpy as np
import torch
import trimesh
from matplotlib.figure import Figure
from PIL import Image
from scipy import ndimage

from phys2real.objects.folder import centimetres, to_png
from phys2real.scanning.coverage import is_seen
from phys2real.scanning.fitting import close_up
from phys2real.scanning.frames import Frame
from phys2real.scanning.raycasting import RayCaster
from phys2real.scanning.record import Camera
from phys2real.scanning.splat import Splat, render
from phys2real.scanning.view import Mask, View

_ROLE_COLOURS = {"fitted": "#0072b2", "held out": "#e69f00", "left out": "#d55e00"}
_SEEN_COLOUR = (205, 205, 210)
_UNSEEN_COLOUR = (240, 150, 70)
_VIEWPOINTS = ((0, 2), (45, 60), (135, 60), (225, 60), (315, 60), (0, 150))
"""The azimuth and the angle from the vertical of each picture of the mesh [°]."""


def _jpeg(pixels: np.ndarray) -> bytes:
    jpeg = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()


def frame_with_axes(view: View, frame: Frame) -> bytes:
    """A PNG of the frame, on axes in the pixels that --point and --box take."""
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    width, height = np.divide(frame.size, frame.shrink)
    axes.imshow(view.picture(), extent=(0, width, height, 0))
    axes.set(xlabel="x [px]", ylabel="y [px]")
    axes.grid(alpha=0.4)
    return to_png(figure)


def masked(view: View, mask: Mask) -> bytes:
    """A small JPEG, with what is outside the mask dimmed."""
    picture = view.picture()
    picture.thumbnail((300, 300))
    inside = np.asarray(Image.fromarray(mask).resize(picture.size))
    pixels = np.asarray(picture) * np.where(inside, 1.0, 0.5)[..., None]
    pixels[ndimage.binary_dilation(inside) & ~inside] = (0, 255, 160)
    return _jpeg(pixels)


@torch.no_grad()
def beside_render(splat: Splat, view: View, mask: Mask) -> bytes:
    """A JPEG of the photo and the splat."""
    target = close_up(view, mask, 400)
    rendered = 255 * render(splat, target.view).colour.clamp(max=1)
    pair = torch.cat([target.colour, rendered], dim=-1)
    return _jpeg(pair.permute(1, 2, 0).numpy())


def camera_positions(cameras: Sequence[Camera], mesh: trimesh.Trimesh) -> bytes:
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


def mesh_from_around(mesh: trimesh.Trimesh, views: Sequence[View], side: int = 330) -> bytes:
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
