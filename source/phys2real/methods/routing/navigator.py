"""What stands between a method and the obstacles on each of many tables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from phys2real.estimation.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import padded_obstacles, slid_off, stopped_short
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import length
from phys2real.methods.routing.chart import Chart
from phys2real.methods.routing.detour import detour
from phys2real.methods.routing.guide import Guide
from phys2real.methods.routing.search import NoRouteError, RouteMap, plan_routes
from phys2real.runs.run import Run
from phys2real.task.goals import FREE
from phys2real.task.obstacles import Layout, reaches_forearm
from phys2real.task.scene import Frame

_AT_REST = 1e-4

type Limit = Callable[[Array, Array], Array]
"""A function that brings the targets (n, 2) of rods at (n, 2) within a step and the workspace."""


def routes_to(run: Run, layout: Layout, goal: Sequence[float] | Array) -> RouteMap:
    """The routes of the run's object to a goal pose or position. A goal under an obstacle is refused."""
    pusher = run.settings.pusher
    chart = Chart(run.obj.outline, pusher.radius, run.workspace, tuple(each.keep_out(pusher) for each in layout))
    equal_yaws = int(run.scene.equal_yaws[0]) if len(goal) == 3 else FREE
    with _naming_tall_obstacles(run, layout):
        return plan_routes(chart, tuple(round(float(value), 6) for value in (*goal, 0.0)[:3]), equal_yaws)


def require_route(run: Run, layout: Layout, start: Sequence[float] | Array, goal: Sequence[float] | Array) -> Array:
    """The poses (k, 3) of the object on its route from `start` to `goal`. Raises `NoRouteError`."""
    routes = routes_to(run, layout, goal)
    with _naming_tall_obstacles(run, layout):
        return routes.chart.of_origin(routes.route_from(routes.chart.of_centroid(np.array(start, float))))


@contextmanager
def _naming_tall_obstacles(run: Run, layout: Layout) -> Iterator[None]:
    """What blocks a route may be the room that the arm needs around an obstacle, and not the obstacle itself."""
    try:
        yield
    except NoRouteError as error:
        pusher = run.settings.pusher
        number, tallest = max(enumerate(layout, start=1), key=lambda pair: pair[1].top)
        if (overhang := tallest.overhang(pusher)) < 0.005:
            raise
        part = "the Hand's palm" if pusher.kind == "hand" else "the wrist"
        behind = ", and takes in all behind it for the forearm" * reaches_forearm(tallest, pusher)
        raise NoRouteError(
            f"{error} Heights count too: at {100 * tallest.top:g} cm, obstacle {number} is taken to be "
            f"{100 * overhang:.0f} cm wider all round for {part}{behind}."
        ) from None


class Navigator:
    """It gives the policy a goal ahead on each table's route, and keeps the rod and the object off the obstacles.

    On a table that has no route, the rod stays where it is.
    """

    def __init__(self, run: Run, layouts: Sequence[Layout], limit: Limit) -> None:
        """There is a layout for each table, and none is empty."""
        from phys2real.methods.routing.shield import Shield  # it needs Warp

        pusher = run.settings.pusher
        distinct = layouts[:1] if len(set(layouts)) == 1 else layouts
        self.obstacles = padded_obstacles([[each.keep_out(pusher) for each in layout] for layout in distinct])
        """As in `Scene`."""
        self._run = run
        self._layouts = layouts
        self._limit = limit
        self._rod_radius = np.array([pusher.radius])
        self._shield = Shield(np.array(run.obj.outline), run.obj.gyration_radius, pusher.radius)
        self._guides: list[Guide | None] = [None] * len(layouts)
        self._last_rod: Array | None = None

    def set_goal(self, goals: Array) -> None:
        """Plan for each table's goal pose (n, 3) or position (n, 2). One whose goal stays the same keeps its route."""
        self._routes = [routes_to(self._run, *table) for table in zip(self._layouts, goals, strict=True)]
        self._guides = [
            guide if guide is not None and guide.routes is routes else None
            for guide, routes in zip(self._guides, self._routes, strict=True)
        ]

    def route(self, table: int) -> Array | None:
        """The object's poses (k, 3) along its present route."""
        guide = self._guides[table]
        return None if guide is None else self._routes[table].chart.of_origin(guide.route)

    def goals_ahead(self, tracked: Array) -> Array:
        """The goals (n, 3) to hand the policy, for objects that are tracked at these poses (n, 3)."""
        goals = without_offset(tracked, self._run.settings.correction).astype(float)
        for table, routes in enumerate(self._routes):
            pose = routes.chart.of_centroid(goals[table])
            try:
                guide = self._guides[table] = self._guides[table] or Guide(routes, pose)
            except NoRouteError:
                continue
            goals[table] = routes.chart.of_origin(guide.goal_ahead(pose))
        return goals

    def guarded(self, frame: Frame, wanted: Array, beliefs: Beliefs) -> Array:
        """The targets (n, 2) that the rods are given in place of the `wanted` ones, within every limit."""
        rods = frame.pusher
        poses = without_offset(frame.object_pose, self._run.settings.correction)
        max_step = self._run.settings.max_step
        wanted = wanted.copy()
        for table, routes in enumerate(self._routes):
            way = detour(routes.chart, routes.chart.of_centroid(poses[table]), rods[table], max_step)
            if way is not None:
                wanted[table] = way
        targets = self._off_obstacles(rods, wanted, self.obstacles)

        # The rod trails its target, so it goes on some way towards the last one, whatever it is told now.
        so_far = np.stack([rods if self._last_rod is None else self._last_rod, rods, (rods + frame.last_target) / 2], 1)
        self._last_rod = rods.copy()
        for table, routes in enumerate(self._routes):
            if self._guides[table] is None:
                targets[table] = rods[table]
                continue
            if length(targets[table] - rods[table]) < _AT_REST:
                continue
            chart = routes.chart
            centre = chart.of_centroid(poses[table])
            if chart.gap(centre) > 4 * max_step or length(centre[:2] - rods[table]) > chart.radius + 3 * max_step:
                continue
            situation = chart, poses[table], so_far[table]
            belief = beliefs.mean[table], beliefs.sigma[table]
            if self._shield.are_safe(*situation, targets[table, None], *belief)[0]:
                continue
            others = self._shield.other_targets(rods[table], targets[table])
            obstacles = self.obstacles[min(table, len(self.obstacles) - 1), None]
            others = self._off_obstacles(np.broadcast_to(rods[table], others.shape), others, obstacles)
            targets[table] = next(iter(others[self._shield.are_safe(*situation, others, *belief)]), rods[table])
        return targets

    def _off_obstacles(self, rods: Array, wanted: Array, obstacles: Array) -> Array:
        targets = self._limit(rods, slid_off(self._limit(rods, wanted), obstacles, self._rod_radius))
        return stopped_short(rods, targets, obstacles, self._rod_radius)
