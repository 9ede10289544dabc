"""A hand-held-style video of a mesh on the marker sheet: shake, blur, lens distortion, noise and compression.

The world is the sheet's frame. A ray caster draws it, so it shares no code with the splat's rasteriser.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np
import trimesh
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.geometry.raycasting import RayCaster
from phys2real.geometry.transforms import transform
from phys2real.geometry.vision import intrinsics_of
from phys2real.scanning.sheet import PAPER, draw_sheet
from phys2real.scanning.views import CameraView

type Picture = NDArray[np.uint8]

_TABLE_SIDE = 1.6
"""The side of the square table [m]."""
_TEXELS = 3200
"""The side of the table's texture [px]."""
_SHADOW_TEXELS = 800
_TO_LAMP = np.array([0.35, -0.25, 0.9]) / np.linalg.norm([0.35, -0.25, 0.9])
_RADIAL_DISTORTION = 0.04
_PLAIN_COLOUR = np.array([40.0, 90.0, 190.0])


@dataclass(frozen=True)
class Walk:
    """The path of a hand-held camera. By default it goes twice around the object, low and then high."""

    frames: int = 360
    size: tuple[int, int] = (1280, 720)
    distance: float = 0.55
    turns: float = 2.0
    elevations: tuple[float, float] = (22.0, 58.0)
    """The camera's elevation at the start and at the end [°]."""
    seed: int = 0

    @property
    def intrinsics(self) -> Array:
        """The calibration matrix (3, 3), with the first pixel's centre at (0, 0)."""
        width, height = self.size
        focal = 0.78 * max(self.size)  # a phone's main camera sees about 65° along its long side
        return np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])

    def cameras(self, target: Array) -> Iterator[tuple[Array, Array]]:
        """Each frame's rotation (3, 3) from the world to the camera, and its position (3,), around `target`."""
        random = np.random.default_rng(self.seed)
        progress = np.linspace(0, 1, self.frames)
        sway = np.sin(2 * np.pi * (random.uniform(3, 11, (7, 1)) * progress + random.random((7, 1))))
        heading_sway, tilt_sway, distance_sway, *wobble, _ = sway
        heading = 2 * np.pi * (self.turns * progress + random.random()) + 0.05 * heading_sway
        tilt = np.radians(90 - np.interp(progress, (0.3, 0.7), self.elevations) + 2.5 * tilt_sway)
        outwards = trimesh.util.spherical_to_vector(np.column_stack([heading, tilt]))
        distances = self.distance * (1 + 0.06 * distance_sway)
        for outward, distance, turn in zip(outwards, distances, 0.035 * np.column_stack(wobble), strict=True):
            forward = -outward
            right = trimesh.unitize(np.cross(forward, (0, 0, 1)))
            level = np.array([right, np.cross(forward, right), forward])
            shake = Rotation.from_rotvec(turn + random.normal(0, 0.003, 3)).as_matrix()
            yield shake @ level, target + distance * outward


ORBIT = Walk(frames=14, size=(640, 480), distance=0.4, turns=0.93, elevations=(30, 60))
"""A short walk, once around."""


def _table_texture(sheet: bool) -> Array:
    """The colours (_TEXELS, _TEXELS, 3) of a wooden table, with the marker sheet in its middle if `sheet`."""
    random = np.random.default_rng(1)
    grain = sum(
        cv2.resize(random.normal(size=shape), (_TEXELS, _TEXELS), interpolation=cv2.INTER_CUBIC)
        for shape in ((300, 12), (900, 120), (30, 30))
    )
    table = np.multiply.outer(1 + 0.045 * grain, (150, 118, 88), dtype=np.float32)
    if sheet:
        texels_per_metre = _TEXELS / _TABLE_SIDE
        width, height = (2 * round(side * texels_per_metre / 2) for side in PAPER)
        page = cv2.resize(np.asarray(draw_sheet()), (width, height), interpolation=cv2.INTER_AREA)
        top = (_TEXELS - height) // 2
        left = (_TEXELS - width) // 2
        table[top : top + height, left : left + width] = 25 + 0.82 * page[..., None]
    return table


def _lens_map(walk: Walk) -> Array:
    """The x and y (2, height, width) in the undistorted picture that each pixel of the distorted one shows."""
    width, height = walk.size
    principal_point = walk.intrinsics[:2, 2, None, None]
    focal = walk.intrinsics[0, 0]
    offsets = np.stack(np.meshgrid(np.arange(width), np.arange(height))) - principal_point
    bent = offsets * (1 - _RADIAL_DISTORTION * (offsets**2).sum(axis=0) / focal**2)
    return (bent + principal_point).astype(np.float32)


def _motion_blur_kernel(long_side: int, random: np.random.Generator) -> Array:
    """A streak, as the hand turns while the shutter is open: 4 pixels in 1,280 at the median, and now and then 15."""
    smear = np.outer(np.linspace(-0.5, 0.5, 30), random.normal(size=2)) * random.lognormal(1.2, 0.6)
    down, across = (smear.T * long_side / 1280).clip(-15, 15)
    counts, _, _ = np.histogram2d(down, across, bins=np.arange(-15.5, 16))
    return counts / len(smear)


class FilmSet:
    """A mesh that rests on a table at z = 0, in one plain colour, under one lamp."""

    def __init__(self, mesh: trimesh.Trimesh, sheet: bool = True) -> None:
        self.mesh = mesh
        self._caster = RayCaster(mesh)
        table = _table_texture(sheet)
        table *= 1 - 0.35 * self._shadow()[..., None]
        self._table = table.clip(0, 255).astype(np.uint8)

    def _is_shaded(self, points: Array) -> NDArray[np.bool_]:
        return self._caster.is_occluded(points, _TO_LAMP)

    def _shadow(self) -> Array:
        """How deep in the mesh's soft shadow each texel of the table lies, from 0 to 1."""
        steps = ((np.arange(_SHADOW_TEXELS) + 0.5) / _SHADOW_TEXELS - 0.5) * _TABLE_SIDE
        x, y = np.meshgrid(steps, -steps)
        is_shaded = self._is_shaded(np.stack([x, y, np.full_like(x, 1e-4)], axis=-1))
        return cv2.resize(ndimage.gaussian_filter(is_shaded.astype(float), 2), (_TEXELS, _TEXELS))

    def _draw_mesh(self, picture: np.ndarray, intrinsics: Array, rotation: Array, position: Array) -> None:
        """Paint the mesh over `picture`, with diffuse and specular shading and its own shadow."""
        pose = transform(position, Rotation.from_matrix(rotation.T))
        rows, columns, directions, hits = self._caster.render(intrinsics_of(intrinsics), picture.shape[:2], pose)
        normals = hits.normal
        lit = ~self._is_shaded(position + directions * hits.distance[:, None] + 5e-4 * normals)
        halfway = trimesh.unitize(_TO_LAMP - trimesh.unitize(directions))
        gleam = lit * (normals * halfway).sum(axis=1).clip(min=0) ** 30
        brightness = 0.6 + 0.12 * normals[:, 2] + 0.4 * lit * (normals @ _TO_LAMP).clip(min=0)
        picture[rows, columns] = (_PLAIN_COLOUR * brightness[:, None] + 25 * gleam[:, None]).clip(0, 255)

    def photograph(self, intrinsics: Array, size: tuple[int, int], rotation: Array, position: Array) -> Picture:
        """A flawless photo (height, width, 3). It is drawn at twice the size, and then reduced."""
        width, height = size
        doubled = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]]) @ intrinsics
        texel = _TABLE_SIDE / _TEXELS
        reach = _TABLE_SIDE / 2 * (1 - 1 / _TEXELS)
        first_texel = np.array([-reach, reach, 0])
        from_texels = np.column_stack([(texel, 0, 0), (0, -texel, 0), first_texel - position])
        homography = doubled @ rotation @ from_texels
        picture = cv2.warpPerspective(self._table, homography, (2 * width, 2 * height), borderValue=(95, 98, 104))
        self._draw_mesh(picture, doubled, rotation, position)
        return cv2.resize(picture, size, interpolation=cv2.INTER_AREA).astype(np.uint8)

    def film(self, walk: Walk) -> Iterator[Picture]:
        """The frames of a walk around the mesh, with lens distortion, motion blur, flicker and noise."""
        random = np.random.default_rng(walk.seed)
        lens_x, lens_y = _lens_map(walk)
        for rotation, position in walk.cameras(self.mesh.bounds.mean(axis=0)):
            flawless = self.photograph(walk.intrinsics, walk.size, rotation, position)
            distorted = cv2.remap(flawless, lens_x, lens_y, cv2.INTER_LINEAR)
            blurred = cv2.filter2D(distorted, cv2.CV_32F, _motion_blur_kernel(max(walk.size), random))
            exposed = blurred * random.normal(1, 0.01)
            noisy = exposed + 2 * random.standard_normal(exposed.shape, np.float32)
            yield noisy.clip(0, 255).astype(np.uint8)


def write_video(path: Path, pictures: Iterable[Picture], codec: str = "libx264", rotation: int = 0) -> None:
    """Encode at 15 frames a second. `rotation` is a phone's tag, by which players turn it anticlockwise [°]."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 15, {"crf": "25", "preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, picture in enumerate(pictures):
            if number == 0:
                stream.cctx.height, stream.cctx.width = picture.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")))
        container.mux(stream.encode())


def write_colmap_model(views: Sequence[CameraView], folder: Path, shrink: int = 1) -> None:
    """Write the views as a COLMAP model in text, as if it was made of pictures that are `shrink` times smaller."""
    folder.mkdir(parents=True)
    width, height = (side // shrink for side in views[0].size)
    fx, fy, cx, cy = intrinsics_of(views[0].intrinsics / shrink)
    (folder / "cameras.txt").write_text(f"1 PINHOLE {width} {height} {fx} {fy} {cx} {cy}\n")
    lines = []
    for number, view in enumerate(views, start=1):
        pose = *Rotation.from_matrix(view.rotation).as_quat(scalar_first=True), *view.world_to_camera[:3, 3]
        lines.append(f"{number} {' '.join(map(str, pose))} 1 images/{view.path.name.upper()}\n\n")
    (folder / "images.txt").write_text("".join(lines))
    (folder / "points3D.txt").write_text("")
