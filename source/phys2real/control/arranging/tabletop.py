"""The objects on a table as the planner of an arrangement sees them, and the routes of each among the others.

Poses are those of an object's origin in the robot's base frame [m, rad], unless they are called a centroid's.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike

from phys2real.control.routing.clearance import ClearanceMap
from phys2real.control.routing.plan import ComArea, polygons_to_avoid
from phys2real.control.routing.planner import MoveGraph, Node, Search, nodes_to_source, separation
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, to_base_frame
from phys2real.objects.outline import corners_of
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import footprint_at
from phys2real.task.surroundings import HEIGHT_MARGIN, Obstacle

type Poses = Mapping[str, Pose]
type Purpose = Literal["goal", "park", "part"]

PARKING_MARGIN = 0.04
"""The `goal_margin` of the moves themselves, since a small object may be parked outside the task's goal area [m]."""
_PUSHER_LANE = 0.03
"""There, the whole object stays this much more than the pusher's radius inside the workspace [m]."""
_OBSTACLE_CORNERS = 32
_TIGHT_COST = 0.8
"""The delay of a tight route grows in step with its extra price up to about this, and then as its square root [m]."""


class StuckError(InputError):
    """No plan takes every object to its goal. `name` is the object that is stuck."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def as_pose(values: ArrayLike) -> Pose:
    """Return three numbers as a `Pose`."""
    x, y, yaw = np.asarray(values, float).tolist()
    return x, y, yaw


def delay_of(extra_cost: float) -> float:
    """Return the time lost on a route that costs this much more than its length, as a distance pushed in the open [m].

    The planner's prices are steep, to keep routes away from hazards. The time that is lost grows more slowly.
    """
    return _TIGHT_COST * (math.sqrt(1 + 2 * max(extra_cost, 0.0) / _TIGHT_COST) - 1)


def with_parking_margin(run: ConfiguredRun) -> ConfiguredRun:
    """Return the run with which a `Controller` also accepts a parking place as its goal."""
    return run.with_settings(goal_margin=min(run.settings.goal_margin, PARKING_MARGIN))


@dataclass(frozen=True)
class Item:
    """One of the objects to arrange."""

    run: ConfiguredRun
    """The run with this object. Its obstacles are the fixed ones."""
    com_area: ComArea
    """Where its centre of mass may be."""

    @cached_property
    def shape(self) -> ClearanceMap:
        """Its hull, centroid and size, as routes see them."""
        return ClearanceMap.of(self.run, (), self.com_area)

    def centre(self, pose: ArrayLike) -> Array:
        """Return the centroid's position (..., 2) at poses (..., 3)."""
        return to_base_frame(self.shape.centroid, np.asarray(pose, float))

    def footprint(self, pose: Pose | Array) -> shapely.Polygon:
        return footprint_at(self.run.obj, pose)

    def hull(self, pose: Pose | Array) -> shapely.Polygon:
        """Return the convex polygon that a route keeps clear, with the object at `pose`."""
        return shapely.Polygon(to_base_frame(self._hull_corners, np.asarray(pose, float)))

    def sweep(self, route: Array) -> shapely.Geometry:
        """Return the area that the hull passes over along a route (k, 3)."""
        placed = to_base_frame(self._hull_corners, route[:, None])
        legs = shapely.linestrings(np.concatenate([placed, np.concatenate([placed[1:], placed[-1:]])], axis=1))
        return shapely.union_all(shapely.convex_hull(legs))

    def apart(self, pose: ArrayLike, other: ArrayLike) -> Array:
        """Return about how far the object moves between poses (..., 3), counting its turn [m]."""
        one, two = (self.shape.of_centroid(np.asarray(each, float)) for each in (pose, other))
        return separation(one, two, 0.0 if self.shape.is_round else self.shape.lever)

    def route_length(self, route: Array) -> float:
        """Return how far the object moves along a route (k, 3), counting its turns [m]."""
        return float(self.apart(route[1:], route[:-1]).sum())

    def delay(self, step: "Step") -> float:
        """Return the `delay_of` a step's tight places [m]."""
        return delay_of(step.cost - self.route_length(step.route))

    def accepts(self, pose: Pose | Array) -> bool:
        """Whether the pusher could get around the object at `pose`, which `Controller` requires of a goal."""
        return self.run.settings.accepts_goal(*self._checked_point(pose))

    def can_park(self, pose: Pose | Array, slack: float = 0.0) -> bool:
        """Whether the object may be left at `pose`, with room for the pusher less `slack` [m] to come back to it."""
        if self.accepts(pose):
            return True
        if not (self._parking_area.buffer(slack) if slack else self._parking_area).contains(self.hull(pose)):
            return False
        return with_parking_margin(self.run).settings.accepts_goal(*self._checked_point(pose))

    @cached_property
    def _parking_area(self) -> shapely.Geometry:
        return self.run.workspace.region.buffer(-self.run.settings.pusher.radius - _PUSHER_LANE)

    def _checked_point(self, pose: Pose | Array) -> Array:
        return self.centre(pose) if self.run.has_bare_outline else np.array(pose[:2])

    def obstacle(self, pose: Pose) -> Obstacle:
        """Return the object at `pose` as an obstacle to the others."""
        return Obstacle(polygon=to_base_frame(self._obstacle_corners, np.array(pose)).tolist(), height=self._height)

    @cached_property
    def _hull_corners(self) -> Array:
        return shapely.get_coordinates(self.shape.hull)[:-1] + self.shape.centroid

    @cached_property
    def _obstacle_corners(self) -> Array:
        return np.array(corners_of(shapely.Polygon(self.run.obj.footprint), _OBSTACLE_CORNERS))

    @cached_property
    def _height(self) -> float:
        """The wrist passes over an object that can be pushed, so it needs no room around it as an obstacle either."""
        pusher, height = self.run.settings.pusher, self.run.obj.height
        if height > pusher.tallest_object(self.run.tip_clearance):
            return height
        return min(height, pusher.shape.overhang_height - HEIGHT_MARGIN - 1e-6)


class Step(NamedTuple):
    """One planned move of one object."""

    name: str
    purpose: Purpose
    route: Array
    """(k, 3): the object's poses, from where it lies to where the move ends."""
    cost: float
    """The route's cost, in metres of pushing in the open."""
    carried: Poses = MappingProxyType({})
    """Where the neighbours end that a parting move pushes along."""
    may_touch: tuple[str, ...] = ()
    """The neighbours that a parting move may nudge."""

    @property
    def end(self) -> Pose:
        return as_pose(self.route[-1])

    def applied_to(self, poses: Poses) -> dict[str, Pose]:
        """Return all the objects' poses after this step."""
        return {**poses, **self.carried, self.name: self.end}


def open_price(graph: MoveGraph) -> float:
    """Return the price of a metre where the object has the most room. A long object is near an edge even there."""
    return float(graph.price.min()) if graph.is_free.any() else 1.0


class Reach:
    """Everywhere that one object can be pushed from where it lies, and at what cost."""

    def __init__(self, graph: MoveGraph, start: Pose) -> None:
        self.graph = graph
        self.grid = graph.grid
        self._start = start
        centre = self.grid.clearance.of_centroid(np.array(start))
        self._search: Search = graph.search_from(self.grid.entries(centre, graph.is_free, graph.is_free))
        self.cost = self._search.cost / open_price(graph)
        """(x, y, yaw): the cost of the route to each node, which is infinite if there is none."""

    def pose(self, node: Node) -> Pose:
        """Return the object's pose at a node."""
        return as_pose(self.grid.clearance.of_origin(self.grid.poses(node)))

    def node_beside(self, pose: Pose | Array) -> Node | None:
        """Return the node from which a route ends at `pose`, or None if no route leads there."""
        nodes = self.grid.joined(self.grid.clearance.of_centroid(np.array(pose)), np.isfinite(self.cost))
        return nodes[0] if nodes else None

    def route(self, node: Node, end: Pose) -> Array:
        """Return the poses (k, 3) from the start, by way of a node that has been reached, to `end`."""
        centres = self.grid.poses(nodes_to_source(self._search.towards_source, node)[::-1])
        return np.vstack([self._start, self.grid.clearance.of_origin(centres), end])


class Tabletop:
    """The objects, each of which is an obstacle to the others. Route searches are kept for use again.

    Args:
        items: The objects by name. Their runs agree on the pusher, the workspace, the table and the fixed obstacles.
        coarseness: See `ClearanceMap.coarseness`.
    """

    def __init__(self, items: Mapping[str, Item], coarseness: int = 1) -> None:
        self.items = items
        self.coarseness = coarseness
        self.run = next(iter(items.values())).run
        self._obstacles: dict[tuple[str, Pose], Obstacle] = {}
        self._graphs: dict[ClearanceMap, MoveGraph] = {}
        self._reaches: dict[tuple[ClearanceMap, Pose], Reach] = {}

    @property
    def graphs_built(self) -> int:
        """The number of route graphs so far, which measures the work that has been done."""
        return len(self._graphs)

    def obstacle(self, name: str, pose: Pose) -> Obstacle:
        if (name, pose) not in self._obstacles:
            self._obstacles[name, pose] = self.items[name].obstacle(pose)
        return self._obstacles[name, pose]

    def layout(self, poses: Poses, without: Collection[str]) -> tuple[Obstacle, ...]:
        """Return the fixed obstacles, and then the objects at these poses, except those named in `without`."""
        others = (self.obstacle(name, pose) for name, pose in poses.items() if name not in without)
        return *self.run.surroundings.obstacles, *others

    def keep_out(self, name: str, pose: Pose) -> shapely.Polygon:
        """Return the area that an object at `pose` denies to the others and to the pusher."""
        return shapely.Polygon(self.obstacle(name, pose).keep_out(self.run.settings.pusher))

    def occupied(self, name: str, poses: Poses) -> shapely.Geometry:
        """Return all that the named object must stay clear of."""
        return shapely.GeometryCollection(list(map(shapely.Polygon, self._clearance(name, poses).obstacles)))

    def near(self, area: shapely.Geometry, poses: Poses, distance: float) -> list[str]:
        """Return the names of the objects within `distance` [m] of an area, the nearest first."""
        gaps = {name: area.distance(self.keep_out(name, pose)) for name, pose in poses.items()}
        return sorted((name for name in gaps if gaps[name] < distance), key=gaps.__getitem__)

    def graph(self, name: str, poses: Poses) -> MoveGraph:
        """Return the moves of one object among the others at these poses."""
        clearance = self._clearance(name, poses)
        if clearance not in self._graphs:
            self._graphs[clearance] = MoveGraph(clearance)
        return self._graphs[clearance]

    def reach(self, name: str, poses: Poses) -> Reach:
        """Return the routes of one object from its pose, among the others at theirs."""
        key = self._clearance(name, poses), poses[name]
        if key not in self._reaches:
            self._reaches[key] = Reach(self.graph(name, poses), poses[name])
        return self._reaches[key]

    def _clearance(self, name: str, poses: Poses) -> ClearanceMap:
        item = self.items[name]
        polygons = tuple(polygons_to_avoid(item.run, self.layout(poses, [name])).values())
        return replace(item.shape, obstacles=polygons, coarseness=self.coarseness)


def without(poses: Poses, names: Collection[str]) -> dict[str, Pose]:
    """Return the poses of all the other objects."""
    return {name: pose for name, pose in poses.items() if name not in names}


def gap_between(shape: shapely.Geometry, other: shapely.Geometry) -> float:
    """Return the distance between two areas [m]. It is a metre if either is empty."""
    return 1.0 if shape.is_empty or other.is_empty else shape.distance(other)
