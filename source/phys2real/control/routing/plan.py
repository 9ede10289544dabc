"""Where an object's centre of mass (CoM) could be, and how far that area is from the table's edge.

An object falls once its CoM leaves the table's polygon. The rest of it may overhang. An area is a convex polygon in the
object's frame [m], and always lies within the hull of the support, since the object stands.

One table's way to one goal, and the refusals of a goal or a start that has none. Every command uses these words.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import shapely

from phys2real.control.method import Method
from phys2real.control.routing.planner import (
    COMFORTABLE_GAP,
    ROUTE_GAP,
    BlockedByObstacleError,
    ClearanceMap,
    NoRouteError,
    RouteMap,
    plan_routes,
    rim_of,
)
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import to_base_frame
from phys2real.geometry.workspaces import ROD_MARGIN
from phys2real.objects.model import PushObject
from phys2real.objects.outline import moments, width_across
from phys2real.objects.pusher import Pusher
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import FREE
from phys2real.task.surroundings import Layout, Obstacle, TablePolygon, reaches_forearm
from phys2real.task.workspace import Workspace

SIGMAS = 3.0
"""The CoM could be this many standard deviations from a belief's mean, along each axis."""
TRUTH_SIGMA = 0.002
"""A CoM that is given as the truth is taken to be known this well [m], whatever its prior's sigma."""
_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])

type ComArea = tuple[Point, ...]


def anywhere_on_support(obj: PushObject) -> ComArea:
    """The area of an object of which nothing is known but that it stands."""
    return _corners(shapely.Polygon(obj.support).convex_hull)


def enclosing_area(areas: Sequence[ComArea]) -> ComArea:
    """The smallest area that holds them all."""
    return _corners(shapely.multipoints(np.vstack(list(set(areas)))).convex_hull)


class ComAreas:
    """The areas that follow from one method's beliefs about one object.

    `slack` [m] widens every belief. It allows for an estimator that works with an outline which is off by that much.
    """

    def __init__(self, obj: PushObject, method: Method, slack: float = 0.0) -> None:
        self._support = shapely.Polygon(obj.support).convex_hull
        self._usual = np.array(obj.com_region)
        self._method = method
        self._slack = slack

    def believed(self, beliefs: Beliefs, row: int) -> ComArea:
        """The area by which goals and starts are accepted, for one row of `beliefs`.

        A method that keeps no posterior would never find out that its belief is wrong, so its area also holds the
        object's whole `com_region`.
        """
        return self._on_support(self._points(beliefs, row, is_trusted=self._method.accumulates))

    def guarded(self, beliefs: Beliefs, row: int) -> ComArea:
        """The area that pushes keep on the table. A prior may be wrong, so only the pushes so far can narrow it."""
        points = self._points(beliefs, row, is_trusted=beliefs.unaided is not None)
        if beliefs.unaided is not None:
            points = np.vstack([points, self._box(beliefs.unaided.mean[row], beliefs.unaided.sigma[row])])
        return self._on_support(points)

    def sigma(self, beliefs: Beliefs, row: int) -> Array:
        """The standard deviation (2,) of the CoM [m]."""
        return np.full(2, TRUTH_SIGMA) if self._method.prior == "truth" else beliefs.sigma[row]

    def _points(self, beliefs: Beliefs, row: int, is_trusted: bool) -> Array:
        box = self._box(beliefs.mean[row], self.sigma(beliefs, row))
        return box if is_trusted or self._method.prior == "truth" else np.vstack([box, self._usual])

    def _box(self, mean: Array, sigma: Array) -> Array:
        """A box (4, 2) and not an ellipse, since a belief does not say how its two axes are correlated."""
        return mean + (SIGMAS * sigma.clip(0.0005, 10.0) + self._slack) * _CORNER_SIGNS

    def _on_support(self, points: Array) -> ComArea:
        area = shapely.multipoints(points).convex_hull.intersection(self._support)
        return _corners(area if area.area > 1e-8 else self._support)


def edge_gap(table: TablePolygon, area: ComArea, pose: Array) -> float:
    """How far inside the table's edge the whole area is [m], for an object at `pose` (3,). Negative if it is over."""
    rim = to_base_frame(rim_of(shapely.Polygon(area)), pose)
    return float(-signed_distance(np.array(table), rim).distance.max())


def _corners(polygon: shapely.Geometry) -> ComArea:
    return tuple(shapely.orient_polygons(polygon).exterior.coords[:-1])


GOAL_GAP = 0.01
"""At a goal, the object must be this far from every obstacle, and its centre of mass from the table's edge [m]."""
_MOST_EQUAL_YAWS = 48


def polygons_to_avoid(run: ConfiguredRun, layout: Layout) -> dict[int, tuple[Point, ...]]:
    """The polygon to keep off for each obstacle, by its number from 1. Those that nothing can reach are left out."""
    across = width_across(run.obj.footprint)
    found = (_polygon_to_avoid(each, run.settings.pusher, run.workspace, across) for each in layout)
    return {number: polygon for number, polygon in enumerate(found, start=1) if polygon}


@lru_cache(maxsize=4096)
def _polygon_to_avoid(obstacle: Obstacle, pusher: Pusher, workspace: Workspace, across: float) -> tuple[Point, ...]:
    """The room that the arm needs around a tall obstacle counts only if it reaches into the workspace."""
    region = workspace.region
    keep_out = obstacle.keep_out(pusher)
    if region.dwithin(shapely.Polygon(keep_out), pusher.radius + 2 * ROD_MARGIN):
        return keep_out
    object_reach = pusher.radius + across + COMFORTABLE_GAP
    return obstacle.polygon if region.dwithin(shapely.Polygon(obstacle.polygon), object_reach) else ()


class RoutePlan:
    """The routes of the run's object to a goal, around the obstacles of a `layout` and within the task's table.

    `goal` is a pose (3,) or a position (2,) in the base frame. `com_area` is where the centre of mass could be; by
    default, anywhere over the support. A goal that cannot be reached safely gives a course that has a `refusal`.
    """

    def __init__(
        self, run: ConfiguredRun, layout: Layout, goal: Sequence[float] | Array, com_area: ComArea | None = None
    ) -> None:
        self._run = run
        self._layout = layout
        self._table = run.surroundings.table
        self._avoided = polygons_to_avoid(run, layout)
        self._com_area = com_area or anywhere_on_support(run.obj)
        self.goal = tuple(round(float(value), 6) for value in (*goal, 0.0)[:3])
        self.chart = ClearanceMap.of(run, tuple(self._avoided.values()), self._com_area)
        self.routes: RouteMap | None = None
        """None if the goal is refused, or if nothing is in the way anywhere in the workspace."""
        self.refusal: NoRouteError | None = None

        equal_yaws = int(run.scene.equal_yaws[0]) if len(goal) == 3 else FREE
        count = _MOST_EQUAL_YAWS if equal_yaws == FREE else min(equal_yaws, _MOST_EQUAL_YAWS)
        turns = np.outer(np.arange(count), (0, 0, math.tau / count))
        of_centroid = self.chart.of_centroid
        goals = of_centroid(self.goal + turns) if equal_yaws == FREE else of_centroid(np.array(self.goal)) + turns
        try:
            goals = self._safe_goals(goals)
        except NoRouteError as error:
            self.refusal = error
            return
        if self.chart.obstacles or self.chart.table:
            self.routes = plan_routes(self.chart, tuple(map(tuple, goals.tolist())))

    def require_goal(self) -> None:
        """Raise the `refusal`, if there is one."""
        if self.refusal is not None:
            raise type(self.refusal)(str(self.refusal))

    def route_from(self, start: Array, com_area: ComArea | None = None) -> Array:
        """The poses (k, 3) of the centroid, from that of `start` (3,) to the goal. Raises `NoRouteError`.

        The start is judged by `com_area`, if more has been learned since the course was planned.
        """
        self.require_goal()
        pose = self.chart.of_origin(start)
        place = "({:z.3f}, {:z.3f})".format(*pose[:2])
        gaps = self.chart.exact_gaps(start)
        if gaps.min(initial=1.0) <= 0:
            raise self._at_obstacles(
                f"Obstacle {self._number(gaps)} is over the object's start, at {place}, or in a hollow of it. "
                f"That obstacle {self._place(self._number(gaps))}. Move one of them."
            )
        if self._table and (gap := edge_gap(self._table, com_area or self._com_area, pose)) < 0:
            raise edge_refusal(f"Where the object lies, at {place},", gap, "the object")
        if self.routes is None:
            return np.array([start, self.chart.of_centroid(np.array(self.goal))])
        route = self.routes.trace(start)
        if route is None:
            hazards = ["the obstacles"] * bool(self.chart.obstacles) + ["the table's edge"] * bool(self.chart.table)
            raise self._at_obstacles(
                f"There is no route from {place} to the goal that keeps {100 * ROUTE_GAP:g} cm from "
                f"{' and '.join(hazards)} and leaves the pusher room. "
                f"Move {'an obstacle, ' * bool(self.chart.obstacles)}the object or the goal."
            )
        return route

    def _safe_goals(self, goals: Array) -> Array:
        """Those of the centroid's poses (k, 3) that keep `GOAL_GAP`. Raises `NoRouteError` if none does."""
        gaps = np.array([self.chart.exact_gaps(each) for each in goals])
        goals = goals[gaps.min(axis=1, initial=1.0) >= GOAL_GAP]
        if len(goals) == 0:
            raise self._at_obstacles(
                f"Obstacle {self._number(gaps[0])} is over the goal ({self.goal[0]:g}, {self.goal[1]:g}), or within "
                f"{100 * GOAL_GAP:g} cm of the object there. "
                f"That obstacle {self._place(self._number(gaps[0]))}. Move one of them."
            )
        if not self._table:
            return goals
        inside = np.array([edge_gap(self._table, self._com_area, each) for each in self.chart.of_origin(goals)])
        if inside.max() < GOAL_GAP:
            raise self.goal_at_edge(inside.max())
        return goals[inside >= GOAL_GAP]

    def goal_at_edge(self, gap: float) -> NoRouteError:
        """The refusal of this goal, at which the centre of mass could be only `gap` [m] inside the table's edge."""
        return edge_refusal(f"At the goal ({self.goal[0]:g}, {self.goal[1]:g})", gap, "the goal")

    def _number(self, gaps: Array) -> int:
        """The layout's number for the nearest of the chart's obstacles."""
        return list(self._avoided)[gaps.argmin()]

    def _place(self, number: int) -> str:
        """A user knows an obstacle that a camera found only by where it is."""
        return "stands at ({:z.2f}, {:z.2f})".format(*moments(self._layout[number - 1].polygon).centroid)

    def _at_obstacles(self, message: str) -> NoRouteError:
        """What blocks a route may be the room that the arm needs around an obstacle, and not the obstacle itself."""
        pusher = self._run.settings.pusher
        grown = [number for number, polygon in self._avoided.items() if polygon != self._layout[number - 1].polygon]
        number = max(grown, key=lambda number: self._layout[number - 1].top, default=None)
        if number is None or (overhang := (tallest := self._layout[number - 1]).overhang(pusher)) < 0.005:
            return BlockedByObstacleError(message) if self.chart.obstacles else NoRouteError(message)
        part = "the Hand's palm" if pusher.kind == "hand" else "the wrist"
        behind = ", and takes in all behind it for the forearm" * reaches_forearm(tallest, pusher)
        return BlockedByObstacleError(
            f"{message} Heights count too: at {100 * tallest.top:g} cm, obstacle {number} is taken to be "
            f"{100 * overhang:.0f} cm wider all round for {part}{behind}. It {self._place(number)}."
        )


def edge_refusal(where: str, gap: float, what: str) -> NoRouteError:
    """The refusal of a pose at which the centre of mass could be only `gap` [m] inside the table's edge."""
    lies = f"{-100 * gap:.1f} cm beyond" if gap < 0 else f"within {100 * GOAL_GAP:g} cm of"
    return NoRouteError(
        f"{where} the centre of mass could be {lies} the table's edge, and the object could fall. Move {what} "
        f"{math.ceil(100 * (GOAL_GAP - gap))} cm farther onto the table."
        + " A narrow prior of the centre of mass lets the method `filter` go nearer."
        * bool(gap > -0.15)
    )
