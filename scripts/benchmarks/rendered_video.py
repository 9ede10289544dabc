"""A hand-held-style video of a mesh on the marker sheet: shake, blur, lens distortion, noise and compression.

The world is the sheet's frame. A ray caster draws it, so it shares no code with the splat's rasteriser.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np
import open3d
import trimesh
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from phys2real.objects.scan.sheet import PAPER, draw_sheet

type Array = NDArray[np.float64]
type Picture = NDArray[np.uint8]

_TABLE, _TEXELS = 1.6, 3200
"""The table's side [m], and that of its picture."""
_LAMP = np.array([0.35, -0.25, 0.9]) / np.linalg.norm([0.35, -0.25, 0.9])
_DISTORTION = 0.04


@dataclass(frozen=True)
class Walk:
    """Twice around the object, low and then high."""

    frames: int = 360
    size: tuple[int, int] = (1280, 720)
    distance: float = 0.55
    turns: float = 2.0
    elevations: tuple[float, float] = (22.0, 58.0)
    """At the start and at the end [°]."""
    seed: int = 0

    @property
    def intrinsics(self) -> Array:
        """With the first pixel's centre at (0, 0). A phone's main camera sees about 65° along its long side."""
        focal = 0.78 * max(self.size)
        return np.array([[focal, 0, (self.size[0] - 1) / 2], [0, focal, (self.size[1] - 1) / 2], [0, 0, 1]])

    def cameras(self, target: Array) -> Iterator[tuple[Array, Array]]:
        """Each frame's rotation from the world to the camera, and its position."""
        random, share = np.random.default_rng(self.seed), np.linspace(0, 1, self.frames)
        sway = np.sin(2 * np.pi * (random.uniform(3, 11, (7, 1)) * share + random.random((7, 1))))
        heading = 2 * np.pi * (self.turns * share + random.random()) + 0.05 * sway[0]
        tilt = np.radians(90 - np.interp(share, (0.3, 0.7), self.elevations) + 2.5 * sway[1])
        ways = trimesh.util.spherical_to_vector(np.column_stack([heading, tilt]))
        for way, near, wobble in zip(ways, sway[2], sway[3:6].T, strict=True):
            right = trimesh.unitize(np.cross(-way, (0, 0, 1)))
            level = np.array([right, np.cross(-way, right), -way])
            shake = Rotation.from_rotvec(0.035 * wobble + random.normal(0, 0.003, 3)).as_matrix()
            yield shake @ level, target + self.distance * (1 + 0.06 * near) * way


class Set:
    """`mesh` rests on z = 0. Without a texture, it is of one colour."""

    def __init__(self, mesh: trimesh.Trimesh, sheet: bool = True) -> None:
        self.mesh, self._scene = mesh, open3d.t.geometry.RaycastingScene()
        self._scene.add_triangles(np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32))
        self._texture = np.asarray(mesh.visual.material.image.convert("RGB")) if mesh.visual.kind == "texture" else None  # type: ignore[union-attr]

        random, density = np.random.default_rng(1), _TEXELS / _TABLE
        grain = sum(
            cv2.resize(random.normal(size=shape), (_TEXELS, _TEXELS), interpolation=cv2.INTER_CUBIC)
            for shape in ((300, 12), (900, 120), (30, 30))
        )
        table = np.multiply.outer(1 + 0.045 * grain, (150, 118, 88), dtype=np.float32)
        if sheet:
            width, height = (2 * round(side * density / 2) for side in PAPER)
            page = cv2.resize(np.asarray(draw_sheet()), (width, height), interpolation=cv2.INTER_AREA)
            top, left = (_TEXELS - height) // 2, (_TEXELS - width) // 2
            table[top : top + height, left : left + width] = 25 + 0.82 * page[..., None]
        x, y = np.meshgrid(*np.outer((1, -1), (np.arange(800) + 0.5) / 800 - 0.5) * _TABLE)
        shade = ndimage.gaussian_filter(self._is_shaded(np.stack([x, y, 0 * x + 1e-4], axis=-1)).astype(float), 2)
        table *= 1 - 0.35 * cv2.resize(shade, (_TEXELS, _TEXELS))[..., None]
        self._table = table.clip(0, 255).astype(np.uint8)

    def _is_shaded(self, points: Array) -> NDArray[np.bool_]:
        rays = np.concatenate([points, np.broadcast_to(_LAMP, points.shape)], axis=-1, dtype=np.float32)
        return self._scene.test_occlusions(rays).numpy()

    def photograph(self, intrinsics: Array, size: tuple[int, int], rotation: Array, position: Array) -> Picture:
        """Drawn at twice the size, and then reduced."""
        to_pixels = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]]) @ intrinsics @ rotation
        texel, corner = _TABLE / _TEXELS, _TABLE / 2 * (1 - 1 / _TEXELS)
        from_table = np.column_stack([(texel, 0, 0), (0, -texel, 0), np.array([-corner, corner, 0]) - position])
        large = (2 * size[0], 2 * size[1])
        picture = cv2.warpPerspective(self._table, to_pixels @ from_table, large, borderValue=(95, 98, 104))

        corners = (self.mesh.convex_hull.vertices - position) @ to_pixels.T
        covered = cv2.convexHull((corners[:, :2] / corners[:, 2:]).round().astype(np.int32))
        rows, columns = np.nonzero(cv2.fillConvexPoly(np.zeros(large[::-1], np.uint8), covered, 1))
        ways = trimesh.unitize(np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(to_pixels).T)
        rays = np.concatenate([np.broadcast_to(position, ways.shape), ways], axis=-1, dtype=np.float32)
        hits = {name: values.numpy() for name, values in self._scene.cast_rays(rays).items()}
        hit = np.isfinite(hits["t_hit"])
        normals, ways = hits["primitive_normals"][hit], ways[hit]
        colours = np.array([40.0, 90.0, 190.0])
        if self._texture is not None:
            weights = np.column_stack([1 - hits["primitive_uvs"][hit].sum(axis=1), hits["primitive_uvs"][hit]])
            at_corners = self.mesh.visual.uv[self.mesh.faces[hits["primitive_ids"][hit]]]  # type: ignore[union-attr]
            u, v = np.einsum("nc,nck->kn", weights, at_corners) * (np.array(self._texture.shape[1::-1])[:, None] - 1)
            colours = self._texture[-1 - v.round().astype(int), u.round().astype(int)]
        lit = ~self._is_shaded(position + ways * hits["t_hit"][hit, None] + 5e-4 * normals)
        gleam = lit * (normals * trimesh.unitize(_LAMP - ways)).sum(axis=1).clip(min=0) ** 30
        brightness = 0.6 + 0.12 * normals[:, 2] + 0.4 * lit * (normals @ _LAMP).clip(min=0)
        picture[rows[hit], columns[hit]] = (colours * brightness[:, None] + 25 * gleam[:, None]).clip(0, 255)
        return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)

    def film(self, walk: Walk) -> Iterator[Picture]:
        random, intrinsics = np.random.default_rng(walk.seed), walk.intrinsics
        offsets = np.stack(np.meshgrid(*map(np.arange, walk.size))) - intrinsics[:2, 2, None, None]
        bent = offsets * (1 - _DISTORTION * (offsets**2).sum(axis=0) / intrinsics[0, 0] ** 2)
        lens = (bent + intrinsics[:2, 2, None, None]).astype(np.float32)
        for rotation, position in walk.cameras(self.mesh.bounds.mean(axis=0)):
            picture = cv2.remap(
                self.photograph(intrinsics, walk.size, rotation, position), lens[0], lens[1], cv2.INTER_LINEAR
            )
            # The hand turns while the shutter is open: by 4 pixels in 1,280 at the median, and now and then by 15.
            smear = np.outer(np.linspace(-0.5, 0.5, 30), random.normal(size=2)) * random.lognormal(1.2, 0.6)
            down, across = (smear.T * max(walk.size) / 1280).clip(-15, 15)
            kernel = np.histogram2d(down, across, bins=np.arange(-15.5, 16))[0] / 30
            exposed = cv2.filter2D(picture, cv2.CV_32F, kernel) * random.normal(1, 0.01)
            yield (exposed + 2 * random.standard_normal(exposed.shape, np.float32)).clip(0, 255).astype(np.uint8)


def write_video(path: Path, pictures: Iterable[Picture], codec: str = "libx264", rotation: int = 0) -> None:
    """`rotation` is the tag that a phone writes: a player turns each stored picture by it, anticlockwise [°]."""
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
