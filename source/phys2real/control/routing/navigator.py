"""Leading a policy along a route, by handing it a goal that it can reach on a straight way.

The rod's own way to the object, where an obstacle stands between them.

What stands between a method and the hazards on each of many tables: the obstacles, and the table's edge.
"""

from collections.abc import Callable, Sequence

import numpy as np
import shapely
from scipy import ndimage

from phys2real.control.routing.guard import PushContext, PushGuard, RecentMotion
from phys2real.control.routing.plan import (
    GOAL_GAP,
    ComArea,
    ComAreas,
    RoutePlan,
    edge_gap,
    edge_refusal,
    polygons_to_avoid,
)
from phys2real.control.routing.planner import (
    PIXELS_IN_CELL,
    ROUTE_GAP,
    ClearanceMap,
    NoRouteError,
    RouteMap,
    edges_of,
    rim_of,
    separation,
    straight_way,
)
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length, limit_length, to_base_frame, without_offset
from phys2real.geometry.workspaces import ROD_MARGIN, padded_obstacles, slid_off, stopped_short
from phys2real.objects.outline import narrowest
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Frame
from phys2real.task.surroundings import Layout

LOOKAHEAD = 0.3
"""The goal is at most this far along the route [m]."""
STRAYING = 0.05
"""An object that is this far from its route gets a new one [m]."""
_LEAST_LEAD = 0.04
"""The goal is at least this far along the route, even where the straight way there is tighter than the route [m]."""
_LEAST_ADVANCE = 0.05
"""A goal that is still ahead is kept until one this much farther is in sight, since a change may cost a detour [m]."""
_AMPLE_GAP = 0.04
_GAP_SHARE = 0.8
"""The straight way keeps an ample gap [m], or else this share of the route's own."""
_LONGEST_TURN = 2.5


class RouteFollower:
    """One table's route. Poses are those of the object's centroid."""

    _goal: int
    """The index on the route of the goal that the policy has."""

    def __init__(self, routes: RouteMap, route: Array) -> None:
        """`route` (k, 3) is one that `routes` has traced."""
        self.routes = routes
        self._chart = routes.chart
        self._lever = 0.0 if self._chart.is_round else self._chart.lever
        # A narrow object may be on the other side of a thin wall before it has strayed as far as others may.
        self._straying = min(STRAYING, narrowest(self._chart.footprint).metres + ROUTE_GAP)
        self._take(route)

    def goal_ahead(self, pose: Array, may_be_lost: bool = True) -> Array | None:
        """The goal (3,) for an object that is now at `pose` (3,). None if it has strayed and needs a new route."""
        apart = self._apart = separation(self.route, pose, self._lever)
        if self._goal == len(self.route) - 1 and apart[-1] < min(_LEAST_LEAD, self._straying):
            return self.route[-1]
        if may_be_lost and apart.min() > self._straying and not self._can_reach_goal(pose):
            return None
        if not self._chart.obstacles and self._chart.gap(straight_way(pose, self.route[-1], 24)).min() >= _AMPLE_GAP:
            self._goal = self._chosen_at = len(self.route) - 1
            return self.route[-1]
        here = int(apart.argmin())
        last = len(self.route) - 1

        ahead = self._along[here:] - self._along[here]
        turned = np.maximum.accumulate(np.abs(self.route[here:, 2] - self.route[here, 2]))
        farthest = here + np.count_nonzero((ahead <= LOOKAHEAD) & (turned <= _LONGEST_TURN)) - 1
        nearest = min(here + int(np.searchsorted(ahead, _LEAST_LEAD)), last)
        choices = np.arange(farthest, nearest, -2)
        best = int(choices[self._is_in_sight(pose, here, choices, 1.0)].max(initial=nearest))

        is_kept = self._goal >= nearest and self._can_reach_goal(pose)
        is_worth_it = best == last or self._along[best] - self._along[self._goal] >= _LEAST_ADVANCE
        if is_worth_it or not is_kept:
            self._goal = best
            self._chosen_at = here
        return self.route[self._goal]

    @property
    def way_left(self) -> float:
        """How far the object was from the route's end at the last `goal_ahead`, by way of its nearest pose [m]."""
        here = self._apart.argmin()
        return float(self._apart[here] + self._along[-1] - self._along[here])

    def pose_ahead(self, metres: float) -> Array:
        """The route's pose (3,) that lies so far beyond that nearest one, or its end."""
        index = np.searchsorted(self._along, self._along[self._apart.argmin()] + metres)
        return self.route[min(index, len(self.route) - 1)]

    def _take(self, route: Array) -> None:
        self.route = route
        self._gaps = self._chart.gap(route)
        self._along = np.concatenate([[0.0], separation(route[1:], route[:-1], self._lever).cumsum()])
        self._goal = self._chosen_at = 0

    def _can_reach_goal(self, pose: Array) -> bool:
        """A goal is kept on looser terms than it was chosen on."""
        return bool(self._is_in_sight(pose, self._chosen_at, np.array([self._goal]), 0.6)[0])

    def _is_in_sight(self, pose: Array, here: int, ends: np.ndarray, strictness: float) -> np.ndarray:
        """Whether the straight way to each of the route's poses `ends` is about as free as the route from `here`."""
        gaps = self._chart.gap(straight_way(pose, self.route[ends]))
        on_route = np.minimum.accumulate(self._gaps[here:])[ends - here]
        needed = np.minimum(np.minimum(_GAP_SHARE * on_route, _AMPLE_GAP), gaps[:, 0] - self._chart.pixel)
        return gaps.min(axis=1) >= strictness * needed.clip(min=0.001)


FAR = 0.06
"""A rod that is nearer the object than this [m] is left to the policy."""


def detour(chart: ClearanceMap, pose: Array, rod: Array, max_step: float) -> Array | None:
    """The rod's next target (2,) on its way to an object whose centroid is at `pose` (3,).

    It is None if the rod is near the object, has a straight way there, or has no way.
    """
    if not chart.obstacles:
        return None
    rim = to_base_frame(chart.rim, pose)
    apart = length(rim - rod)
    if apart.min() < FAR or chart.distance(np.linspace(rod, rim[apart.argmin()], 64)).min() > chart.rod_radius:
        return None
    cell = PIXELS_IN_CELL * chart.pixel
    shape = chart.millimetres[::PIXELS_IN_CELL, ::PIXELS_IN_CELL].shape
    centres = chart.corner + cell * np.moveaxis(np.indices(shape), 0, -1)
    is_open = chart.workspace_pixels[::PIXELS_IN_CELL, ::PIXELS_IN_CELL].copy()
    is_open &= chart.distance(centres) >= chart.rod_radius + 2 * ROD_MARGIN

    # A wave spreads from the object until it meets the rod, which then heads for the oldest part that it can see.
    from_rod = length(centres - rod)
    is_near = is_open & (from_rod <= 2 * cell)
    reached = is_open & (length(centres - pose[:2]) <= chart.radius) & ~is_near
    waves = [reached]
    while not (reached & is_near).any():
        reached = ndimage.binary_dilation(reached, mask=is_open)
        if reached.sum() == waves[-1].sum():
            return None
        waves.append(reached)
    within_a_step = waves[-1 - int(max_step / cell) :]
    ends = np.array([centres[wave][from_rod[wave].argmin()] for wave in within_a_step if wave.any()])
    is_in_sight = chart.distance(np.linspace(rod, ends, 9)[1:]).min(axis=0) >= chart.rod_radius + ROD_MARGIN
    return ends[is_in_sight.argmax() if is_in_sight.any() else -1]


_AT_REST = 1e-4
_HOLDING = 0.005
"""A rod that is asked to move by less than this [m] is holding still, and is not sent on a detour."""
_LONGEST_LEAD = 0.5
"""The rod goes on towards its last target by at most this share of a step."""
_NEAR_EDGE = 0.03
"""The guard lets the centre of mass come little nearer than this to the table's edge [m]."""

type Limit = Callable[[Array, Array], Array]
"""A function that brings the targets (n, 2) of rods at (n, 2) within a step and the workspace."""


def require_route(
    run: ConfiguredRun,
    layout: Layout,
    start: Sequence[float] | Array,
    goal: Sequence[float] | Array,
    com_area: ComArea | None = None,
) -> Array:
    """The poses (k, 3) of the object on its route from `start` to `goal`, as in `RoutePlan`. Raises `NoRouteError`."""
    course = RoutePlan(run, layout, goal, com_area)
    return course.chart.of_origin(course.route_from(course.chart.of_centroid(np.array(start, float))))


class Navigator:
    """Gives the policy a goal ahead on each table's route, and guards every move of the rod.

    On a table that has no route, the rod stays where it is, and `refusals` says why.
    """

    def __init__(
        self, run: ConfiguredRun, layouts: Sequence[Layout], areas: ComAreas, limit: Limit, recent: RecentMotion
    ) -> None:
        """There is a layout for each table. `recent` may have served an earlier navigator of the same trials."""
        distinct = layouts[:1] if len(set(layouts)) == 1 else layouts
        self.obstacles = padded_obstacles([list(polygons_to_avoid(run, layout).values()) for layout in distinct])
        """As in `Scene`."""
        self.refusals: list[NoRouteError | None] = [None] * len(layouts)
        """For each table, why it had no route at the last call of `goals_ahead`."""
        self._run = run
        self._layouts = layouts
        self._areas = areas
        self._limit = limit
        self._recent = recent
        self._table = np.array(run.surroundings.table)
        self._rod_radius = np.array([run.settings.pusher.radius])
        self._shield = PushGuard(run.obj, run.settings.pusher.radius)
        self.guides: list[RouteFollower | None] = [None] * len(layouts)
        """For each table, its present route, if it has one and needs one."""

    def set_goal(self, goals: Array, beliefs: Beliefs) -> None:
        """Plan for each table's goal pose (n, 3) or position (n, 2). One whose goal stays the same keeps its route."""
        self._courses = [
            RoutePlan(self._run, layout, goal, self._areas.believed(beliefs, table))
            for table, (layout, goal) in enumerate(zip(self._layouts, goals, strict=True))
        ]
        self.guides = [
            guide if guide is not None and guide.routes is course.routes else None
            for guide, course in zip(self.guides, self._courses, strict=True)
        ]
        self._has_started = np.array([guide is not None for guide in self.guides])

    @property
    def has_routes(self) -> bool:
        """Whether anything is in the way. If not, the navigator only guards, and the policy keeps its own goal."""
        return any(course.routes is not None for course in self._courses)

    def route(self, table: int) -> Array | None:
        """The object's poses (k, 3) along its present route."""
        guide = self.guides[table]
        return None if guide is None else self._courses[table].chart.of_origin(guide.route)

    def goals_ahead(self, tracked: Array, beliefs: Beliefs) -> Array:
        """The goals (n, 3) to hand the policy, for objects that are tracked at these poses (n, 3)."""
        goals = without_offset(tracked, self._run.settings.twin.correction).astype(float)
        for table in range(len(goals)):
            try:
                goals[table] = self._goal_ahead(table, goals[table], beliefs)
                self.refusals[table] = None
            except NoRouteError as error:
                self.refusals[table] = error.with_traceback(None)
                self.guides[table] = None
                self._has_started[table] = False
        return goals

    def _goal_ahead(self, table: int, pose: Array, beliefs: Beliefs) -> Array:
        course = self._courses[table]
        centre = course.chart.of_centroid(pose)
        guide = self.guides[table]
        ahead = None if guide is None else guide.goal_ahead(centre)
        if ahead is None and (course.routes is not None or not self._has_started[table]):
            route = course.route_from(centre, self._areas.believed(beliefs, table))
            if course.routes is not None:
                guide = self.guides[table] = RouteFollower(course.routes, route)
                ahead = guide.goal_ahead(centre, may_be_lost=False)
            self._has_started[table] = True
        if len(self._table):
            goal = np.array(course.goal) if guide is None else course.chart.of_origin(guide.route[-1])
            self._require_on_table(table, pose, goal, beliefs)
        return np.array(course.goal) if ahead is None else course.chart.of_origin(ahead)

    def _require_on_table(self, table: int, pose: Array, goal: Array, beliefs: Beliefs) -> None:
        """Refuse to go on if what has been learned since the goal was accepted puts the CoM over the edge.

        A belief may widen for a few pushes and narrow again, so a doubtful goal is given up only at the edge itself.
        """
        polygon = self._run.surroundings.table
        course = self._courses[table]
        centres = course.chart.of_centroid(np.array([pose, goal]))[:, :2]
        if signed_distance(self._table, centres).distance.max() < -course.chart.radius:
            return
        area = self._areas.believed(beliefs, table)
        here = edge_gap(polygon, area, pose)
        if here < -GOAL_GAP:
            raise edge_refusal("Where the object lies, at ({:z.3f}, {:z.3f}),".format(*pose[:2]), here, "the object")
        if (there := edge_gap(polygon, area, goal)) < 0:
            is_likely_over = signed_distance(self._table, to_base_frame(beliefs.mean[table], goal)).distance > 0
            if is_likely_over or (here < _NEAR_EDGE and there < -GOAL_GAP):
                raise course.goal_at_edge(there)

    def guarded(self, frame: Frame, wanted: Array, beliefs: Beliefs, was_moved: np.ndarray) -> Array:
        """The targets (n, 2) that the rods are given in place of the `wanted` ones, within every limit.

        `was_moved` (n,) says which rods are not on their way to their last target.
        """
        rods = frame.pusher
        poses = without_offset(frame.object_pose, self._run.settings.twin.correction)
        max_step = self._run.settings.max_step
        any_chart = self._courses[0].chart
        centres = any_chart.of_centroid(poses)
        self._recent.add(centres, rods, was_moved, any_chart.outline - any_chart.centroid, any_chart.rod_radius)
        is_held = np.array([refusal is not None for refusal in self.refusals])
        wanted = wanted.copy()
        for table in np.flatnonzero(~is_held & (length(wanted - rods) > _HOLDING)).tolist():
            if (way := detour(self._courses[table].chart, centres[table], rods[table], max_step)) is not None:
                wanted[table] = way

        # The rod trails its target, so it goes on some way towards the last one, whatever it is told now.
        leads = rods + limit_length(frame.last_target - rods, _LONGEST_LEAD * max_step)
        targets = np.where(is_held[:, None], rods, self._off_obstacles(rods, leads, wanted, self.obstacles))
        may_push = (length(targets - rods) > _AT_REST) & (
            length(centres[:, :2] - rods) < any_chart.radius + 3 * max_step
        )
        noise, unseen_paths = self._recent.noise, self._recent.unseen_path
        for table in np.flatnonzero(may_push).tolist():
            chart = self._courses[table].chart
            if not (hazards := self._hazards_near(table, chart, poses[table], beliefs)):
                continue
            recent = noise[table], unseen_paths[table], leads[table]
            belief = beliefs.mean[table], self._areas.sigma(beliefs, table)
            situation = PushContext(chart, hazards, poses[table], *recent, *belief)
            if self._shield.are_safe(situation, targets[table, None])[0]:
                continue
            others = self._shield.other_targets(rods[table], targets[table])
            rod, lead = (np.broadcast_to(each[table], others.shape) for each in (rods, leads))
            others = self._off_obstacles(rod, lead, others, self.obstacles[min(table, len(self.obstacles) - 1), None])
            targets[table] = next(iter(others[self._shield.are_safe(situation, others)]), rods[table])
        return targets

    def _hazards_near(
        self, table: int, chart: ClearanceMap, pose: Array, beliefs: Beliefs
    ) -> list[tuple[Array, Array]]:
        """The `PushContext.hazards` that one push could bring the object at `pose` (3,) near to."""
        centre = chart.of_centroid(pose)
        reach = 4 * max(self._run.settings.max_step, 0.02)
        hazards: list[tuple[Array, Array]] = []
        if chart.obstacles and chart.obstacle_gap(centre) < min(reach, 0.25):
            hazards.append((chart.rim + chart.centroid, chart.obstacle_edges))
        if len(self._table) and signed_distance(self._table, centre[:2]).distance > -chart.radius - reach:
            rim = rim_of(shapely.Polygon(self._areas.guarded(beliefs, table)))
            # The object has not fallen, so its centre of mass is not at a point that is clearly beyond the edge.
            is_possible = signed_distance(self._table, to_base_frame(rim, pose)).distance < GOAL_GAP
            hazards.append((rim[is_possible], edges_of([self._table])))
        return hazards

    def _off_obstacles(self, rods: Array, leads: Array, wanted: Array, obstacles: Array) -> Array:
        """Targets (n, 2) with a clear way from the `rods` and from their `leads`. The true way lies between those."""
        targets = self._limit(rods, slid_off(self._limit(rods, wanted), obstacles, self._rod_radius))
        targets = stopped_short(rods, targets, obstacles, self._rod_radius)
        from_leads = stopped_short(leads, targets, obstacles, self._rod_radius)
        is_cut = length(from_leads - targets) > _AT_REST
        if not is_cut.any():
            return targets
        shorter = stopped_short(rods, self._limit(rods, from_leads), obstacles, self._rod_radius)
        return np.where(is_cut[:, None], shorter, targets)
