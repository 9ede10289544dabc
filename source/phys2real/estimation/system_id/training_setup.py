"""What logs are compared with: an object, a pusher, and the domain randomisation that a run was trained with."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from phys2real.core.processes import start_warp_quietly
from phys2real.estimation.pushes import proximity_in_chunks
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import Proximity
from phys2real.geometry.poses import to_object_frame
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.objects.stability import Hazard, find_hazard
from phys2real.runs.run import ConfiguredRun
from phys2real.task.settings import Pace, TaskSettings

_GRID_CELLS = 320
_GRID_BORDER = 0.06
"""The distance field reaches this far beyond the outline [m]."""


class _DistanceField(NamedTuple):
    """The outline's signed distance field on a square grid. The alignment looks up millions of points in it."""

    first_point: Array
    spacing: float
    distance: Array
    """(x, y)"""
    gradient: Array
    """(x, y, 2)"""


@dataclass(frozen=True)
class TrainingSetup:
    """A run's object and settings, with the pusher that made the logs. `logged_trials.open_setup` makes one."""

    name: str
    """The run or the object folder, as the user named it."""
    obj: PushObject
    settings: TaskSettings
    pusher_radius: float
    """The radius of the pusher that made the logs [m]. The run may have been trained with another."""
    run: ConfiguredRun | None = None
    out_of_round: float = 0.0
    """How far from a disc of that radius the pusher may touch [m]. Only the Hand is not round."""
    pusher: Pusher | None = None
    """The pusher that made the logs, if it is not the task's."""
    logged_pace: Pace | None = None
    """The speed and the rate that were asked for when the logs were made, if they are known."""

    def __post_init__(self) -> None:
        start_warp_quietly()

    @property
    def pace(self) -> Pace:
        """The speed and the rate that the arm should have kept."""
        return self.logged_pace or self.settings.pace

    @cached_property
    def hazard(self) -> Hazard | None:
        """The risk, such as toppling, that the object's shape carries when this pusher pushes it."""
        folder = Path(self.name) if self.run is None else self.run.object_folder
        friction = self.settings.randomisation.table_friction
        return find_hazard(self.obj, folder, self.pusher or self.settings.pusher, table_friction=friction)

    def displacement(self, motion: Array) -> Array:
        """The size (...) of motions (..., 3), with the rotation weighted by the object's radius of gyration [m]."""
        return np.linalg.norm(motion * (1, 1, self.obj.gyration_radius), axis=-1)

    @cached_property
    def _field(self) -> _DistanceField:
        low = np.min(self.obj.outline, axis=0) - _GRID_BORDER
        high = np.max(self.obj.outline, axis=0) + _GRID_BORDER
        spacing = max(high - low) / _GRID_CELLS
        axes = (np.arange(start, end, spacing) for start, end in zip(low, high, strict=True))
        grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        distance = proximity_in_chunks(self.obj.outline, grid).distance
        gradient = np.stack(list(np.gradient(distance, spacing)), axis=-1)
        return _DistanceField(low, spacing, distance, gradient)

    def gap(self, rod: Array) -> Proximity:
        """The gap [m] between the outline and pushers at (..., 2) in the object's frame, with the outward normal."""
        field = self._field
        cells = (rod - field.first_point) / field.spacing
        on_grid = cells.clip(0, np.subtract(field.distance.shape, 1))
        indices = np.moveaxis(on_grid, -1, 0)
        distance = ndimage.map_coordinates(field.distance, indices, order=1)
        beyond_grid = field.spacing * np.linalg.norm(cells - on_grid, axis=-1)
        return Proximity(distance + beyond_grid - self.pusher_radius, field.gradient[*indices.round().astype(int)])

    def gap_at(self, pose: Array, rod: Array) -> Array:
        """The signed gap [m] between objects at `pose` (..., 3) and pushers (..., 2) in the base frame."""
        return self.gap(to_object_frame(rod, pose)).distance
