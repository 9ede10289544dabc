"""The way around an object on which the rod does not touch it."""

import math

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length
from phys2real.objects.model import PushObject
from phys2real.task.scene import Scene
from phys2real.task.workspace import Workspace

_LEAST_CLEARANCE = 0.02
_SPACING = 0.01
_EDGE_MARGIN = 0.005
"""The rod's route keeps this far inside the workspace, and from obstacles [m]."""


class Circuit:
    """Evenly spaced stops around the outline, in the object's frame. It passes by any gap that is too narrow.

    The rod keeps half a step away, or more, so a straight step between two stops never reaches the object.
    """

    def __init__(self, obj: PushObject, rod_radius: float, max_step: float) -> None:
        self.clearance = max(_LEAST_CLEARANCE, max_step / 2)
        """The gap between the rod and the outline [m]."""
        ring = shapely.Polygon(obj.outline).buffer(rod_radius + self.clearance).exterior
        count = math.ceil(ring.length / min(_SPACING, max_step / 2))
        self.spacing = ring.length / count
        self._stops_per_step = int(max_step / self.spacing)
        self.stops: Array = shapely.get_coordinates(ring.interpolate(self.spacing * np.arange(count)))
        """(n, 2)"""
        self.inward: Array = -signed_distance(np.array(obj.outline), self.stops).normal
        """(n, 2): the unit vector from each stop to the nearest point of the outline."""

    def nearest(self, point: Array) -> int:
        return int(length(self.stops - point).argmin())

    def routes(self, start: int, is_open: np.ndarray) -> Array:
        """How many stops (n,) lead from `start` to each, the shorter way round, and negative for the way back.

        A route passes only stops that are open (n,). Where there is none, it is infinite.
        """
        count = len(self.stops)
        ahead = np.arange(count)
        is_passable = np.roll(is_open, -start)
        is_passable[0] = True
        forward = np.where(np.logical_and.accumulate(is_passable), ahead, np.inf)
        backward = np.where(np.logical_and.accumulate(is_passable[::-1])[::-1], count - ahead, np.inf)
        return np.roll(np.where(forward <= backward, forward, -backward), start)

    def step_towards(self, rod: Array, route: float) -> Array:
        """The stop (2,) that is one step along a route, of those that `routes` gives from the stop nearest the rod."""
        ahead = int(np.clip(route, -self._stops_per_step, self._stops_per_step))
        return self.stops[(self.nearest(rod) + ahead) % len(self.stops)]


def rod_room(workspace: Workspace, scene: Scene, tables: int) -> np.ndarray:
    """For each table (n,), the prepared region in which a route may take the rod's centre."""
    outlines = shapely.polygons(np.ascontiguousarray(scene.obstacles, float))
    grown = shapely.union_all(shapely.buffer(outlines, float(scene.pusher_radius[0])), axis=1)
    rooms = shapely.buffer(shapely.difference(workspace.region, grown), -_EDGE_MARGIN)
    shapely.prepare(rooms)
    return np.broadcast_to(rooms, tables)
