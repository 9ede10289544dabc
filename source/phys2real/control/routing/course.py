"""One table's way to one goal, and the refusals of a goal or a start that has none. Every command uses these words."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import shapely

from phys2real.control.routing.chart import Chart
from phys2real.control.routing.edge import ComArea, anywhere_on_support, edge_gap
from phys2real.control.routing.search import COMFORTABLE_GAP, ROUTE_GAP, NoRouteError, RouteMap, plan_routes
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.obstacles import ROD_MARGIN
from phys2real.objects.outline import moments, width_across
from phys2real.objects.pusher import Pusher
from phys2real.runs.run import Run
from phys2real.task.goals import FREE
from phys2real.task.obstacles import Layout, Obstacle, reaches_forearm
from phys2real.task.workspace import Workspace

GOAL_GAP = 0.01
"""At a goal, the object must be this far from every obstacle, and its centre of mass from the table's edge [m]."""
_MOST_EQUAL_YAWS = 48


def polygons_to_avoid(run: Run, layout: Layout) -> dict[int, tuple[Point, ...]]:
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


class Course:
    """The routes of the run's object to a goal, around the obstacles of a `layout` and within the task's table.

    `goal` is a pose (3,) or a position (2,) in the base frame. `com_area` is where the centre of mass could be; by
    default, anywhere over the support. A goal that cannot be reached safely gives a course that has a `refusal`.
    """

    def __init__(
        self, run: Run, layout: Layout, goal: Sequence[float] | Array, com_area: ComArea | None = None
    ) -> None:
        self._run = run
        self._layout = layout
        self._table = run.settings.table
        self._avoided = polygons_to_avoid(run, layout)
        self._com_area = com_area or anywhere_on_support(run.obj)
        self.goal = tuple(round(float(value), 6) for value in (*goal, 0.0)[:3])
        self.chart = Chart.of(run, tuple(self._avoided.values()), self._com_area)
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
            raise NoRouteError(str(self.refusal))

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
            return NoRouteError(message)
        part = "the Hand's palm" if pusher.kind == "hand" else "the wrist"
        behind = ", and takes in all behind it for the forearm" * reaches_forearm(tallest, pusher)
        return NoRouteError(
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
