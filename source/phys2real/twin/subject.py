"""What logs are held against: an object, a pusher, and the ranges that a run was trained with."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import rotate
from phys2real.objects.model import OBJECT_FILE, PushObject, load_object
from phys2real.quiet import start_warp_quietly
from phys2real.runs.run import RUN_FILE, Run
from phys2real.task.settings import ROD_RADIUS, TaskSettings

_CELLS, _BORDER = 320, 0.06


@dataclass(frozen=True)
class Subject:
    name: str
    obj: PushObject
    settings: TaskSettings
    rod_radius: float = ROD_RADIUS
    run: Run | None = None

    def __post_init__(self) -> None:
        start_warp_quietly()

    @classmethod
    def open(cls, name: str, rod_radius: float = ROD_RADIUS) -> "Subject":
        """A run; or an object folder, which stands for a run with the default settings."""
        if (Path(name) / OBJECT_FILE).is_file() and not (Path(name) / RUN_FILE).exists():
            return cls(name, load_object(name), TaskSettings(), rod_radius)
        run = Run.open(name)
        return cls(name, run.obj, run.settings, rod_radius, run)

    def size_of(self, motion: Array) -> Array:
        """How far a motion (..., 3) moves a typical point of the object [m]."""
        return np.linalg.norm(motion * (1, 1, self.obj.gyration_radius), axis=-1)

    @cached_property
    def _field(self) -> tuple[Array, float, Array]:
        """A grid's first point and its spacing; and on it, the distance to the outline and that distance's slope."""
        low, high = np.min(self.obj.outline, axis=0) - _BORDER, np.max(self.obj.outline, axis=0) + _BORDER
        spacing = max(high - low) / _CELLS
        axes = (np.arange(start, end, spacing) for start, end in zip(low, high, strict=True))
        grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        distance = np.array([signed_distance(self.obj.outline, row).distance for row in grid])
        return low, spacing, np.stack([distance, *np.gradient(distance, spacing)])

    def gap(self, points: Array) -> tuple[Array, Array]:
        """From a rod at `points` (..., 2) in the object's frame to the outline, and the way out (..., 2)."""
        low, spacing, field = self._field
        places = (points - low) / spacing
        inside = places.clip(0, np.subtract(field.shape[1:], 1))
        distance = ndimage.map_coordinates(field[0], np.moveaxis(inside, -1, 0), order=1)
        slope = field[1:, *np.moveaxis(inside.round().astype(int), -1, 0)]
        beyond = spacing * np.linalg.norm(places - inside, axis=-1)
        return distance + beyond - self.rod_radius, np.moveaxis(slope, 0, -1)

    def gap_at(self, pose: Array, rod: Array) -> Array:
        """Between objects at `pose` (..., 3) and rods (..., 2), both on the table; negative where they overlap."""
        return self.gap(rotate(rod - pose[..., :2], -pose[..., 2]))[0]
