"""Which starts and goals are safe, and the messages that refuse the others. Every command uses these messages.

An object falls once its centre of mass (CoM) leaves the table; the rest of it may overhang. The CoM is uncertain, so a
whole region of the object is kept on the table. `ComAreas` derives that region from a method's belief:

| Method                   | Goals, starts and routes allow for    | Each push also allows for               |
|--------------------------|---------------------------------------|-----------------------------------------|
| `filter`, `probe`, `mpc` | the mean ± 3 sigma                    | ± 3 sigma of the pushes' own estimate   |
| `privileged`             | the given CoM ± 6 mm                  |                                         |
| any other                | the mean ± 3 sigma, and `com_region`  |                                         |

Each region is cut to the convex hull of the object's support, since the object stands.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import shapely

from phys2real.control.method import Method
from phys2real.control.routing.clearance import ClearanceMap, rim_of
from phys2real.control.routing.planner import (
    COMFORTABLE_GAP,
    ROUTE_GAP,
    BlockedByObstacleError,
    NoRouteError,
    RouteMap,
    plan_routes,
)
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.obstacles import ROD_MARGIN
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.model import PushObject
from phys2real.objects.outline import moments, width_across
from phys2real.objects.pusher import Pusher
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import FREE
from phys2real.task.surroundings import Layout, Obstacle, TablePolygon, reaches_forearm
from phys2real.task.workspace import Workspace

SIGMAS = 3.0
"""The CoM may be this many standard deviations from a belief's mean, along each axis."""
TRUTH_SIGMA = 0.002
"""The standard deviation assumed for a CoM that is given as the truth, whatever its prior says [m]."""
_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])

type ComArea = tuple[Point, ...]
"""A convex polygon in the object's frame that holds the CoM [m]."""


def anywhere_on_support(obj: PushObject) -> ComArea:
    """Return the area for an object of which nothing is known except that it stands."""
    return _corners(shapely.Polygon(obj.support).convex_hull)


def enclosing_area(areas: Sequence[ComArea]) -> ComArea:
    """Return the convex hull of several areas."""
    return _corners(shapely.multipoints(np.vstack(list(set(areas)))).convex_hull)


class ComAreas:
    """Converts one method's beliefs about one object into the areas that must stay on the table."""

    def __init__(self, obj: PushObject, method: Method, slack: float = 0.0) -> None:
        """Keep what the areas depend on.

        Args:
            obj: The object, whose support bounds every area.
            method: The method, which decides how far a belief is trusted.
            slack: Widens every belief, for an estimator whose outline is off by this much [m].
        """
        self._support = shapely.Polygon(obj.support).convex_hull
        self._usual = np.array(obj.com_region)
        self._method = method
        self._slack = slack

    def believed(self, beliefs: Beliefs, row: int) -> ComArea:
        """Return the area by which goals and starts are accepted, for one row of `beliefs`.

        A method without a posterior would never find out that its belief is wrong, so its area also covers the
        object's whole `com_region`.
        """
        return self._on_support(self._points(beliefs, row, is_trusted=self._method.accumulates))

    def guarded(self, beliefs: Beliefs, row: int) -> ComArea:
        """Return the area that each push keeps on the table. A prior may be wrong, so only pushes can narrow it."""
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
    """Return how far inside the table's edge a whole area lies [m]. It is negative if part of the area is beyond it.

    Args:
        table: The table's corners in the base frame [m].
        area: The area, in the object's frame [m].
        pose: The pose (3,) of the object's origin.
    """
    rim = to_base_frame(rim_of(shapely.Polygon(area)), pose)
    return float(-signed_distance(np.array(table), rim).distance.max())


def _corners(polygon: shapely.Geometry) -> ComArea:
    return tuple(shapely.orient_polygons(polygon).exterior.coords[:-1])


GOAL_GAP = 0.01
"""At a goal, the object must be this far from every obstacle, and its centre of mass from the table's edge [m]."""
_MOST_EQUAL_YAWS = 48


def polygons_to_avoid(run: ConfiguredRun, layout: Layout) -> dict[int, tuple[Point, ...]]:
    """Return each obstacle's polygon to avoid, by its number from 1, leaving out those that nothing can reach."""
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
    """The routes of one object to one goal, around the obstacles and with its CoM on the table."""

    def __init__(
        self, run: ConfiguredRun, layout: Layout, goal: Sequence[float] | Array, com_area: ComArea | None = None
    ) -> None:
        """Plan the routes. An unsafe goal raises nothing here, but sets `refusal`.

        Args:
            run: Gives the object, the pusher, the workspace and the table.
            layout: The obstacles.
            goal: The goal pose (3,) or position (2,) of the object's origin, in the base frame.
            com_area: Where the CoM may be. By default, anywhere over the support.
        """
        self._run = run
        self._layout = layout
        self._table = run.surroundings.table
        self._avoided = polygons_to_avoid(run, layout)
        self._com_area = com_area or anywhere_on_support(run.obj)
        self.goal = tuple(round(float(value), 6) for value in (*goal, 0.0)[:3])
        self.clearance = ClearanceMap.of(run, tuple(self._avoided.values()), self._com_area)
        self.routes: RouteMap | None = None
        """None if the goal is refused, or if nothing is in the way anywhere in the workspace."""
        self.refusal: NoRouteError | None = None

        equal_yaws = int(run.scene.equal_yaws[0]) if len(goal) == 3 else FREE
        count = _MOST_EQUAL_YAWS if equal_yaws == FREE else min(equal_yaws, _MOST_EQUAL_YAWS)
        turns = np.outer(np.arange(count), (0, 0, math.tau / count))
        of_centroid = self.clearance.of_centroid
        goals = of_centroid(self.goal + turns) if equal_yaws == FREE else of_centroid(np.array(self.goal)) + turns
        try:
            goals = self._safe_goals(goals)
        except NoRouteError as error:
            self.refusal = error
            return
        if self.clearance.obstacles or self.clearance.table:
            self.routes = plan_routes(self.clearance, tuple(map(tuple, goals.tolist())))

    def require_goal(self) -> None:
        """Raise the `refusal`, if there is one."""
        if self.refusal is not None:
            raise type(self.refusal)(str(self.refusal))

    def route_from(self, start: Array, com_area: ComArea | None = None) -> Array:
        """Return the centroid's route (k, 3) from its pose `start` (3,) to the goal, or raise `NoRouteError`.

        If `com_area` is given, the start is judged by it, and not by the area that the routes were planned with.
        """
        self.require_goal()
        pose = self.clearance.of_origin(start)
        place = "({:z.3f}, {:z.3f})".format(*pose[:2])
        gaps = self.clearance.exact_gaps(start)
        if gaps.min(initial=1.0) <= 0:
            raise self._at_obstacles(
                f"Obstacle {self._number(gaps)} is over the object's start, at {place}, or in a hollow of it. "
                f"That obstacle {self._place(self._number(gaps))}. Move one of them."
            )
        if self._table and (gap := edge_gap(self._table, com_area or self._com_area, pose)) < 0:
            raise edge_refusal(f"Where the object lies, at {place},", gap, "the object")
        if self.routes is None:
            return np.array([start, self.clearance.of_centroid(np.array(self.goal))])
        route = self.routes.trace(start)
        if route is None:
            hazards = ["the obstacles"] * bool(self.clearance.obstacles) + ["the table's edge"] * bool(
                self.clearance.table
            )
            raise self._at_obstacles(
                f"There is no route from {place} to the goal that keeps {100 * ROUTE_GAP:g} cm from "
                f"{' and '.join(hazards)} and leaves the pusher room. "
                f"Move {'an obstacle, ' * bool(self.clearance.obstacles)}the object or the goal."
            )
        return route

    def _safe_goals(self, goals: Array) -> Array:
        """Those of the centroid's poses (k, 3) that keep `GOAL_GAP`. Raises `NoRouteError` if none does."""
        gaps = np.array([self.clearance.exact_gaps(each) for each in goals])
        goals = goals[gaps.min(axis=1, initial=1.0) >= GOAL_GAP]
        if len(goals) == 0:
            raise self._at_obstacles(
                f"Obstacle {self._number(gaps[0])} is over the goal ({self.goal[0]:g}, {self.goal[1]:g}), or within "
                f"{100 * GOAL_GAP:g} cm of the object there. "
                f"That obstacle {self._place(self._number(gaps[0]))}. Move one of them."
            )
        if not self._table:
            return goals
        inside = np.array([edge_gap(self._table, self._com_area, each) for each in self.clearance.of_origin(goals)])
        if inside.max() < GOAL_GAP:
            raise self.goal_at_edge(inside.max())
        return goals[inside >= GOAL_GAP]

    def goal_at_edge(self, gap: float) -> NoRouteError:
        """The refusal of this goal, at which the centre of mass could be only `gap` [m] inside the table's edge."""
        return edge_refusal(f"At the goal ({self.goal[0]:g}, {self.goal[1]:g})", gap, "the goal")

    def _number(self, gaps: Array) -> int:
        """Return the number in the layout of the obstacle that has the least of these gaps."""
        return list(self._avoided)[gaps.argmin()]

    def _place(self, number: int) -> str:
        """Describe where an obstacle is, since one that a camera found has no number that the user knows."""
        return "stands at ({:z.2f}, {:z.2f})".format(*moments(self._layout[number - 1].polygon).centroid)

    def _at_obstacles(self, message: str) -> NoRouteError:
        """Make the error, and mention any room that the arm needs around a tall obstacle, which may be the cause."""
        pusher = self._run.settings.pusher
        grown = [number for number, polygon in self._avoided.items() if polygon != self._layout[number - 1].polygon]
        number = max(grown, key=lambda number: self._layout[number - 1].top, default=None)
        if number is None or (overhang := (tallest := self._layout[number - 1]).overhang(pusher)) < 0.005:
            return BlockedByObstacleError(message) if self.clearance.obstacles else NoRouteError(message)
        part = pusher.shape.overhang_name
        behind = ", and takes in all behind it for the forearm" * reaches_forearm(tallest, pusher)
        return BlockedByObstacleError(
            f"{message} Heights count too: at {100 * tallest.top:g} cm, obstacle {number} is taken to be "
            f"{100 * overhang:.0f} cm wider all round for {part}{behind}. It {self._place(number)}."
        )


def edge_refusal(where: str, gap: float, what: str) -> NoRouteError:
    """Make the error for a pose at which the CoM may be too near the table's edge.

    Args:
        where: The start of the message, which names the pose.
        gap: How far inside the edge the CoM is sure to be [m].
        what: What the user should move, such as "the goal".
    """
    lies = f"{-100 * gap:.1f} cm beyond" if gap < 0 else f"within {100 * GOAL_GAP:g} cm of"
    return NoRouteError(
        f"{where} the centre of mass could be {lies} the table's edge, and the object could fall. Move {what} "
        f"{math.ceil(100 * (GOAL_GAP - gap))} cm farther onto the table."
        + " A narrow prior of the centre of mass lets the method `filter` go nearer."
        * bool(gap > -0.15)
    )
