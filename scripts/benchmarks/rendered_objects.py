"""Objects of two materials, whose centre of mass is known exactly, and rendered photos of them."""

from dataclasses import dataclass

import numpy as np
import trimesh
from PIL import Image
from scipy import ndimage

from phys2real.geometry.arrays import Array
from phys2real.geometry.raycasting import RayCaster
from phys2real.geometry.vision import image_rays

PIXELS = (900, 675)
"""The width and height of a photo."""
SUPERSAMPLING = 2
KINDS = ("mallet", "try square", "capped bar", "weighted plate")


@dataclass(frozen=True)
class Material:
    """What a part is made of, and how it looks."""

    name: str
    density: float
    """Its density [kg/m³]."""
    colour: tuple[float, float, float]
    shine: float
    """How strongly it mirrors the room, from 0 to 1."""
    grain: float
    """The contrast of its streaks, from 0 to 1."""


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
    """An object of random size and materials: a bar or plate with a head. `number` goes through `KINDS` in turn."""
    kind = KINDS[number % len(KINDS)]
    body_material = (WOOD, PLASTIC)[random.integers(2)]
    head_material = (STEEL, BRASS, RUBBER, WOOD)[random.integers(4)]
    length, width, height = random.uniform((0.15, 0.025, 0.018), (0.25, 0.04, 0.03))
    head_width, head_length = random.uniform((0.07, 0.025), (0.12, 0.045))
    if kind == "weighted plate":
        width = head_width + 0.02
        x, y = random.uniform(-1, 1, 2) * (head_width / 2 - 0.015, length / 2 - 0.025)
        weight = trimesh.creation.cylinder(0.022, head_length, sections=48)
        head = weight.apply_translation((x, y, height + head_length / 2))
    else:
        if kind == "capped bar":
            head_width = width
        x = (head_width - width) / 2 if kind == "try square" else 0.0
        head = _block(x, (length + head_length) / 2, head_width, head_length, height)
    body = _block(0, 0, width, length, height)
    name = f"{body_material.name} {kind}, {head_material.name}"
    return RenderedObject(name, [(body, body_material), (head, head_material)])


def photograph(obj: RenderedObject, random: np.random.Generator) -> Image.Image:
    """A photo from any side, 35° to 80° above the table, under one lamp."""
    table = trimesh.creation.box((9, 9, 0.1)).apply_translation((0, 0, -0.05))
    shapes, materials = zip(*obj.parts, (table, TABLE), strict=True)
    scene = RayCaster(*shapes)
    to_camera, to_lamp = trimesh.util.spherical_to_vector(random.uniform((0, 0.17), (2 * np.pi, 0.96), (2, 2)))
    middle = obj.mesh.bounds.mean(axis=0)
    eye = middle + 2.1 * obj.mesh.scale * to_camera
    width, height = (SUPERSAMPLING * side for side in PIXELS)
    focal = width / 2 / np.tan(np.radians(20))
    right = trimesh.unitize(np.cross((0, 0, 1), to_camera))
    camera_axes = np.array([right, np.cross(right, to_camera), -to_camera])
    directions = image_rays((focal, focal, (width - 1) / 2, (height - 1) / 2), (height, width)) @ camera_axes
    hits = scene.cast(eye, directions)
    points = eye + directions * hits.distance[..., None]
    normals = hits.normal

    is_shaded = scene.is_occluded(points + 1e-4 * normals, to_lamp)
    lit = ndimage.gaussian_filter(1.0 - is_shaded, 3)
    noise = random.normal(size=(32, 32, 32))
    streaks = ndimage.map_coordinates(noise, (points * (700, 25, 700)).T, order=1, mode="grid-wrap").T
    directions = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    reflected = directions - 2 * (directions * normals).sum(axis=-1, keepdims=True) * normals
    gleam = (0.5 + 0.5 * np.sin(9 * reflected @ to_lamp + 0.3 * streaks)) ** 2  # as if it mirrored a room

    part = hits.mesh
    colour = np.array([material.colour for material in materials])[part]
    shine = np.array([material.shine for material in materials])[part]
    grain = np.array([material.grain for material in materials])[part]
    diffuse = 0.55 + 0.5 * lit * (normals @ to_lamp).clip(min=0)
    brightness = diffuse * (1 + 0.5 * grain * streaks) + 0.7 * shine * gleam
    pixels = 255 * (colour * brightness[..., None]).clip(0, 1)
    return Image.fromarray(pixels.astype(np.uint8)).reduce(SUPERSAMPLING)
