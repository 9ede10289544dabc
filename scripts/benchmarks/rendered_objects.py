"""Objects of two materials, whose centre of mass is known exactly, and rendered photos of them."""

from dataclasses import dataclass

import numpy as np
import open3d
import trimesh
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

type Array = NDArray[np.float64]

PIXELS = (900, 675)


@dataclass(frozen=True)
class Material:
    name: str
    density: float
    """[kg/m³]"""
    colour: tuple[float, float, float]
    shine: float
    grain: float


STEEL = Material("steel", 7850, (0.42, 0.44, 0.47), 0.9, 0.05)
BRASS = Material("brass", 8500, (0.72, 0.56, 0.20), 0.9, 0.04)
RUBBER = Material("rubber", 1150, (0.09, 0.09, 0.09), 0.05, 0.02)
WOOD = Material("wood", 680, (0.74, 0.54, 0.32), 0.05, 0.25)
PLASTIC = Material("plastic", 1050, (0.12, 0.35, 0.75), 0.3, 0.0)
TABLE = Material("table", 0, (0.85, 0.85, 0.82), 0.0, 0.03)


@dataclass(frozen=True)
class RenderedObject:
    """Solid parts that touch but do not overlap, on a table at z = 0, in metres."""

    name: str
    parts: list[tuple[trimesh.Trimesh, Material]]

    @property
    def mesh(self) -> trimesh.Trimesh:
        return sum((shape for shape, _ in self.parts), trimesh.Trimesh())

    @property
    def _masses(self) -> list[float]:
        return [shape.volume * material.density for shape, material in self.parts]

    @property
    def mass(self) -> float:
        return sum(self._masses)

    @property
    def com(self) -> Array:
        return np.average([shape.center_mass for shape, _ in self.parts], axis=0, weights=self._masses)


def _block(x: float, y: float, width: float, length: float, height: float) -> trimesh.Trimesh:
    return trimesh.creation.box((width, length, height)).apply_translation((x, y, height / 2))


def draw_object(number: int, random: np.random.Generator) -> RenderedObject:
    """In turn a mallet, a try square, a bar with a cap and a plate with a weight on it."""
    body, head = (WOOD, PLASTIC)[random.integers(2)], (STEEL, BRASS, RUBBER, WOOD)[random.integers(4)]
    length, width, height = random.uniform((0.15, 0.025, 0.018), (0.25, 0.04, 0.03))
    across, along = random.uniform((0.07, 0.025), (0.12, 0.045))
    kind = ("mallet", "try square", "capped bar", "weighted plate")[number % 4]
    if kind == "weighted plate":
        width, spot = across + 0.02, random.uniform(-1, 1, 2) * (across / 2 - 0.015, length / 2 - 0.025)
        top = trimesh.creation.cylinder(0.022, along, sections=48).apply_translation((*spot, height + along / 2))
    else:
        across = width if kind == "capped bar" else across
        top = _block((across - width) / 2 * (kind == "try square"), (length + along) / 2, across, along, height)
    return RenderedObject(
        f"{body.name} {kind}, {head.name}", [(_block(0, 0, width, length, height), body), (top, head)]
    )


def photograph(subject: RenderedObject, random: np.random.Generator) -> Image.Image:
    """From any side, 35° to 80° above the table, under one lamp."""
    table = trimesh.creation.box((9, 9, 0.1)).apply_translation((0, 0, -0.05))
    parts, scene = [*subject.parts, (table, TABLE)], open3d.t.geometry.RaycastingScene()
    for shape, _ in parts:
        scene.add_triangles(np.array(shape.vertices, np.float32), np.array(shape.faces, np.uint32))
    view, lamp = trimesh.util.spherical_to_vector(random.uniform((0, 0.17), (2 * np.pi, 0.96), (2, 2)))
    middle = subject.mesh.bounds.mean(axis=0)
    eye = middle + 2.1 * subject.mesh.scale * view
    rays = scene.create_rays_pinhole(
        40, middle.tolist(), eye.tolist(), [0, 0, -1], *(2 * side for side in PIXELS)
    ).numpy()
    hits = {name: values.numpy() for name, values in scene.cast_rays(rays).items()}
    points, normals = rays[..., :3] + rays[..., 3:] * hits["t_hit"][..., None], hits["primitive_normals"]

    to_lamp = np.concatenate([points + 1e-4 * normals, np.broadcast_to(lamp, points.shape)], axis=-1, dtype=np.float32)
    lit = ndimage.gaussian_filter(1.0 - scene.test_occlusions(to_lamp).numpy(), 3)
    streaks = ndimage.map_coordinates(
        random.normal(size=(32,) * 3), (points * (700, 25, 700)).T, order=1, mode="grid-wrap"
    ).T
    ways = rays[..., 3:] / np.linalg.norm(rays[..., 3:], axis=-1, keepdims=True)
    mirrored = ways - 2 * (ways * normals).sum(axis=-1, keepdims=True) * normals
    gleam = (0.5 + 0.5 * np.sin(9 * mirrored @ lamp + 0.3 * streaks)) ** 2  # as if it mirrored a room

    colour, shine, grain = (
        np.array([getattr(material, name) for _, material in parts])[hits["geometry_ids"]]
        for name in ("colour", "shine", "grain")
    )
    brightness = (0.55 + 0.5 * lit * (normals @ lamp).clip(min=0)) * (1 + 0.5 * grain * streaks) + 0.7 * shine * gleam
    return Image.fromarray((255 * (colour * brightness[..., None]).clip(0, 1)).astype(np.uint8)).reduce(2)
