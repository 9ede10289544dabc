"""Following a route: at each step, the policy is given a waypoint as its goal, and its move is checked.

`RouteFollower` picks the farthest pose on the route that the object can reach in a straight line. `detour` leads the
pusher back to the object if an obstacle stands between them. `Navigator` does both for every environment, keeps the
pusher off the obstacles, and has the push guard check each move.
"""

from collections.abc import Callable, Sequence

import numpy as np
import shapely
from scipy import ndimage

from phys2real.control.routing.clearance import PIXELS_IN_CELL, ClearanceMap, edges_of, rim_of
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
from phys2real.control.routing.planner import ROUTE_GAP, NoRouteError, RouteMap, separation, straight_way
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import ROD_MARGIN, padded_obstacles, slid_off, stopped_short
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length, limit_length, to_base_frame
from phys2real.objects.outline import narrowest
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Frame
from phys2real.task.settings import QUASI_STATIC_SPEED
from phys2real.task.surroundings import Layout

LOOKAHEAD = 0.3
"""The waypoint is at most this far along the route [m]."""
STRAYING = 0.05
"""An object that is this far from its route gets a new one [m]."""
_LEAST_LEAD = 0.04
"""The waypoint is at least this far ahead, even if the straight way there is tighter than the route [m]."""
_LEAST_ADVANCE = 0.05
"""A waypoint is kept until one this much farther is reachable, since a change may cost the pusher a detour [m]."""
_AMPLE_GAP = 0.04
"""A straight way with this clearance is always accepted [m]."""
_GAP_SHARE = 0.8
"""Otherwise it must keep this share of the route's own clearance."""
_LONGEST_TURN = 2.5


class RouteFollower:
    """Picks waypoints on one environment's route. Poses are those of the object's centroid."""

    _goal: int
    """The index on the route of the present waypoint."""

    def __init__(self, routes: RouteMap, route: Array) -> None:
        """`route` (k, 3) is one that `routes` has traced."""
        self.routes = routes
        self._clearance = routes.clearance
        self._lever = 0.0 if self._clearance.is_round else self._clearance.lever
        # A narrow object may be on the other side of a thin wall before it has strayed as far as others may.
        self._straying = min(STRAYING, narrowest(self._clearance.footprint).metres + ROUTE_GAP)
        self._take(route)

    def goal_ahead(self, pose: Array, may_be_lost: bool = True) -> Array | None:
        """Return the waypoint (3,) for an object at `pose` (3,), or None if it has strayed and needs a new route."""
        apart = self._apart = separation(self.route, pose, self._lever)
        if self._goal == len(self.route) - 1 and apart[-1] < min(_LEAST_LEAD, self._straying):
            return self.route[-1]
        if may_be_lost and apart.min() > self._straying and not self._can_reach_goal(pose):
            return None
        if (
            not self._clearance.obstacles
            and self._clearance.gap(straight_way(pose, self.route[-1], 24)).min() >= _AMPLE_GAP
        ):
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
        """The object's distance to the route, plus the route's remaining length, as of the last `goal_ahead` [m]."""
        here = self._apart.argmin()
        return float(self._apart[here] + self._along[-1] - self._along[here])

    def pose_ahead(self, metres: float) -> Array:
        """Return the route's pose (3,) that lies this far beyond the one nearest the object, or its last pose."""
        index = np.searchsorted(self._along, self._along[self._apart.argmin()] + metres)
        return self.route[min(index, len(self.route) - 1)]

    def _take(self, route: Array) -> None:
        self.route = route
        self._gaps = self._clearance.gap(route)
        self._along = np.concatenate([[0.0], separation(route[1:], route[:-1], self._lever).cumsum()])
        self._goal = self._chosen_at = 0

    def _can_reach_goal(self, pose: Array) -> bool:
        """Return whether the waypoint is still reachable. The test is looser than the one that chose it."""
        return bool(self._is_in_sight(pose, self._chosen_at, np.array([self._goal]), 0.6)[0])

    def _is_in_sight(self, pose: Array, here: int, ends: np.ndarray, strictness: float) -> np.ndarray:
        """Whether the straight way to each of the route's poses `ends` is about as free as the route from `here`."""
        gaps = self._clearance.gap(straight_way(pose, self.route[ends]))
        on_route = np.minimum.accumulate(self._gaps[here:])[ends - here]
        needed = np.minimum(np.minimum(_GAP_SHARE * on_route, _AMPLE_GAP), gaps[:, 0] - self._clearance.pixel)
        return gaps.min(axis=1) >= strictness * needed.clip(min=0.001)


FAR = 0.06
"""A pusher that is nearer to the object than this is left to the policy [m]."""


def detour(clearance: ClearanceMap, pose: Array, rod: Array, max_step: float) -> Array | None:
    """Lead the pusher around an obstacle that stands between it and the object.

    Args:
        clearance: The environment's obstacles.
        pose: The pose (3,) of the object's centroid.
        rod: The pusher's position (2,).
        max_step: The pusher's longest move [m].

    Returns:
        The next target (2,). It is None if the pusher is near the object, has a straight way there, or has no way.
    """
    if not clearance.obstacles:
        return None
    rim = to_base_frame(clearance.rim, pose)
    apart = length(rim - rod)
    if (
        apart.min() < FAR
        or clearance.distance(np.linspace(rod, rim[apart.argmin()], 64)).min() > clearance.pusher_radius
    ):
        return None
    cell = PIXELS_IN_CELL * clearance.pixel
    shape = clearance.millimetres[::PIXELS_IN_CELL, ::PIXELS_IN_CELL].shape
    centres = clearance.corner + cell * np.moveaxis(np.indices(shape), 0, -1)
    is_open = clearance.workspace_pixels[::PIXELS_IN_CELL, ::PIXELS_IN_CELL].copy()
    is_open &= clearance.distance(centres) >= clearance.pusher_radius + 2 * ROD_MARGIN

    # A wave spreads from the object until it meets the pusher, which then heads for the oldest part that it can see.
    from_rod = length(centres - rod)
    is_near = is_open & (from_rod <= 2 * cell)
    reached = is_open & (length(centres - pose[:2]) <= clearance.radius) & ~is_near
    waves = [reached]
    while not (reached & is_near).any():
        reached = ndimage.binary_dilation(reached, mask=is_open)
        if reached.sum() == waves[-1].sum():
            return None
        waves.append(reached)
    within_a_step = waves[-1 - int(max_step / cell) :]
    ends = np.array([centres[wave][from_rod[wave].argmin()] for wave in within_a_step if wave.any()])
    is_in_sight = clearance.distance(np.linspace(rod, ends, 9)[1:]).min(axis=0) >= clearance.pusher_radius + ROD_MARGIN
    return ends[is_in_sight.argmax() if is_in_sight.any() else -1]


_AT_REST = 1e-4
_HOLDING = 0.005
"""A pusher that is asked to move by less than this is holding still, and is not sent on a detour [m]."""
_LONGEST_LEAD = 0.5
"""The pusher is assumed to go on towards its last target by at most this share of a step."""
_NEAR_EDGE = 0.03
"""The push guard stops the centre of mass at about this distance from the table's edge [m]."""
_CAREFUL_WITHIN = 0.06
"""This near to an obstacle or an edge, pushes are slow enough for the push guard's quasi-static model [m]."""
_STOPPING_TIME = 0.45
"""Farther away, the speed may be greater by the further distance over this time, which covers all delays [s]."""

type Limit = Callable[[Array, Array], Array]
"""A function of the pushers (n, 2) and their targets (n, 2) that limits the targets to a step and the workspace."""


def require_route(
    run: ConfiguredRun,
    layout: Layout,
    start: Sequence[float] | Array,
    goal: Sequence[float] | Array,
    com_area: ComArea | None = None,
) -> Array:
    """Return the route (k, 3) of the object's origin from a start to a goal, or raise `NoRouteError`.

    Args:
        run: Gives the object, the pusher, the workspace and the table.
        layout: The obstacles.
        start: The object's pose (3,).
        goal: The goal pose (3,) or position (2,).
        com_area: Where the centre of mass may be. By default, anywhere over the support.
    """
    plan = RoutePlan(run, layout, goal, com_area)
    return plan.clearance.of_origin(plan.route_from(plan.clearance.of_centroid(np.array(start, float))))


class Navigator:
    """Gives the policy a waypoint in each environment, and checks every move of the pusher.

    In an environment that has no route, the pusher holds still, and `refusals` says why.
    """

    def __init__(
        self, run: ConfiguredRun, layouts: Sequence[Layout], areas: ComAreas, limit: Limit, recent: RecentMotion
    ) -> None:
        """Prepare for these environments. Call `set_goal` next.

        Args:
            run: Gives the object, the pusher, the workspace and the table.
            layouts: The obstacles of each environment.
            areas: Converts beliefs into the areas that must stay on the table.
            limit: Limits targets to a step and the workspace.
            recent: The history of these trials, which outlives a navigator when the obstacles change.
        """
        distinct = layouts[:1] if len(set(layouts)) == 1 else layouts
        self.obstacles = padded_obstacles([list(polygons_to_avoid(run, layout).values()) for layout in distinct])
        """The polygons to avoid, shaped as `Scene.obstacles`."""
        self.refusals: list[NoRouteError | None] = [None] * len(layouts)
        """For each environment, why it had no route at the last call of `goals_ahead`."""
        self._run = run
        self._layouts = layouts
        self._areas = areas
        self._limit = limit
        self._recent = recent
        self._table = np.array(run.surroundings.table)
        self._pusher_radius = np.array([run.settings.pusher.radius])
        self._guard = PushGuard(run.obj, run.settings.pusher.radius)
        self.followers: list[RouteFollower | None] = [None] * len(layouts)
        """For each environment, its present route, if it has one and needs one."""

    def set_goal(self, goals: Array, beliefs: Beliefs) -> None:
        """Plan for each goal pose (n, 3) or position (n, 2). An environment whose goal is unchanged keeps its route."""
        self._plans = [
            RoutePlan(self._run, layout, goal, self._areas.believed(beliefs, row))
            for row, (layout, goal) in enumerate(zip(self._layouts, goals, strict=True))
        ]
        self.followers = [
            follower if follower is not None and follower.routes is plan.routes else None
            for follower, plan in zip(self.followers, self._plans, strict=True)
        ]
        self._has_started = np.array([follower is not None for follower in self.followers])

    @property
    def has_routes(self) -> bool:
        """Whether anything is in the way. If not, the navigator only guards, and the policy keeps its own goal."""
        return any(plan.routes is not None for plan in self._plans)

    def route(self, row: int) -> Array | None:
        """Return the present route (k, 3) of the object's origin in one environment, or None."""
        follower = self.followers[row]
        return None if follower is None else self._plans[row].clearance.of_origin(follower.route)

    def goals_ahead(self, tracked: Array, beliefs: Beliefs) -> Array:
        """Return the waypoints (n, 3) to give the policy, for objects that are tracked at these poses (n, 3)."""
        goals = without_offset(tracked, self._run.settings.twin.correction).astype(float)
        for row in range(len(goals)):
            try:
                goals[row] = self._goal_ahead(row, goals[row], beliefs)
                self.refusals[row] = None
            except NoRouteError as error:
                self.refusals[row] = error.with_traceback(None)
                self.followers[row] = None
                self._has_started[row] = False
        return goals

    def _goal_ahead(self, row: int, pose: Array, beliefs: Beliefs) -> Array:
        plan = self._plans[row]
        centre = plan.clearance.of_centroid(pose)
        follower = self.followers[row]
        ahead = None if follower is None else follower.goal_ahead(centre)
        if ahead is None and (plan.routes is not None or not self._has_started[row]):
            route = plan.route_from(centre, self._areas.believed(beliefs, row))
            if plan.routes is not None:
                follower = self.followers[row] = RouteFollower(plan.routes, route)
                ahead = follower.goal_ahead(centre, may_be_lost=False)
            self._has_started[row] = True
        if len(self._table):
            goal = np.array(plan.goal) if follower is None else plan.clearance.of_origin(follower.route[-1])
            self._require_on_table(row, pose, goal, beliefs)
        return np.array(plan.goal) if ahead is None else plan.clearance.of_origin(ahead)

    def _require_on_table(self, row: int, pose: Array, goal: Array, beliefs: Beliefs) -> None:
        """Refuse to go on if what has been learned since the goal was accepted puts the CoM over the edge.

        A belief may widen for a few pushes and narrow again, so a doubtful goal is given up only at the edge itself.
        """
        polygon = self._run.surroundings.table
        plan = self._plans[row]
        centres = plan.clearance.of_centroid(np.array([pose, goal]))[:, :2]
        if signed_distance(self._table, centres).distance.max() < -plan.clearance.radius:
            return
        area = self._areas.believed(beliefs, row)
        here = edge_gap(polygon, area, pose)
        if here < -GOAL_GAP:
            raise edge_refusal("Where the object lies, at ({:z.3f}, {:z.3f}),".format(*pose[:2]), here, "the object")
        if (there := edge_gap(polygon, area, goal)) < 0:
            is_likely_over = signed_distance(self._table, to_base_frame(beliefs.mean[row], goal)).distance > 0
            if is_likely_over or (here < _NEAR_EDGE and there < -GOAL_GAP):
                raise plan.goal_at_edge(there)

    def guarded(self, frame: Frame, wanted: Array, beliefs: Beliefs, was_moved: np.ndarray) -> Array:
        """Return safe targets (n, 2), as close to the wanted ones as the guards allow.

        Args:
            frame: This step's measurements.
            wanted: The policy's targets (n, 2).
            beliefs: The present beliefs about the centre of mass.
            was_moved: Whether (n,) each pusher has left the way to its last target.
        """
        rods = frame.pusher
        poses = without_offset(frame.object_pose, self._run.settings.twin.correction)
        max_step = self._run.settings.max_step
        any_clearance = self._plans[0].clearance
        centres = any_clearance.of_centroid(poses)
        self._recent.add(
            centres, rods, was_moved, any_clearance.outline - any_clearance.centroid, any_clearance.pusher_radius
        )
        is_held = np.array([refusal is not None for refusal in self.refusals])
        wanted = wanted.copy()
        starts = frame.last_target if self._run.is_paced else rods
        for row in np.flatnonzero(~is_held & (length(wanted - starts) > _HOLDING)).tolist():
            if (way := detour(self._plans[row].clearance, centres[row], starts[row], self._run.stroke)) is not None:
                wanted[row] = way

        # The pusher trails its target, so it goes on some way towards the last one, whatever it is told now.
        leads = rods + limit_length(frame.last_target - rods, _LONGEST_LEAD * max_step)
        if self._run.is_paced:
            leads, wanted = starts, starts + limit_length(wanted - starts, self._careful_steps(centres, starts))
        targets = np.where(is_held[:, None], rods, self._off_obstacles(rods, leads, wanted, self.obstacles))
        may_push = (length(targets - rods) > _AT_REST) & (
            length(centres[:, :2] - rods) < any_clearance.radius + 3 * self._run.stroke
        )
        noise, unseen_paths = self._recent.noise, self._recent.unseen_path
        for row in np.flatnonzero(may_push).tolist():
            clearance = self._plans[row].clearance
            if not (hazards := self._hazards_near(row, clearance, poses[row], beliefs)):
                continue
            recent = noise[row], unseen_paths[row], leads[row]
            belief = beliefs.mean[row], self._areas.sigma(beliefs, row)
            context = PushContext(clearance, hazards, poses[row], *recent, *belief)
            if self._guard.are_safe(context, targets[row, None])[0]:
                continue
            others = self._guard.other_targets(rods[row], targets[row])
            rod, lead = (np.broadcast_to(each[row], others.shape) for each in (rods, leads))
            others = self._off_obstacles(rod, lead, others, self.obstacles[min(row, len(self.obstacles) - 1), None])
            targets[row] = next(iter(others[self._guard.are_safe(context, others)]), rods[row])
        return targets

    def _careful_steps(self, centres: Array, rods: Array) -> Array:
        """The longest steps (n,), shorter where a centroid's pose (n, 3) or a pusher (n, 2) is near a hazard."""
        gaps = [
            min(plan.clearance.gap(centre), plan.clearance.distance(rod) - plan.clearance.pusher_radius)
            for plan, centre, rod in zip(self._plans, centres, rods, strict=True)
        ]
        speeds = ((np.array(gaps) - _CAREFUL_WITHIN) / _STOPPING_TIME).clip(min=0.0) + QUASI_STATIC_SPEED
        return np.minimum(speeds * self._run.settings.period, self._run.longest_step)

    def _hazards_near(
        self, row: int, clearance: ClearanceMap, pose: Array, beliefs: Beliefs
    ) -> list[tuple[Array, Array]]:
        """The `PushContext.hazards` that one push could bring the object at `pose` (3,) near to."""
        centre = clearance.of_centroid(pose)
        reach = 4 * max(self._run.stroke, 0.02)
        hazards: list[tuple[Array, Array]] = []
        if clearance.obstacles and clearance.obstacle_gap(centre) < min(reach, 0.25):
            hazards.append((clearance.rim + clearance.centroid, clearance.obstacle_edges))
        if len(self._table) and signed_distance(self._table, centre[:2]).distance > -clearance.radius - reach:
            rim = rim_of(shapely.Polygon(self._areas.guarded(beliefs, row)))
            # The object has not fallen, so its centre of mass is not at a point that is clearly beyond the edge.
            is_possible = signed_distance(self._table, to_base_frame(rim, pose)).distance < GOAL_GAP
            hazards.append((rim[is_possible], edges_of([self._table])))
        return hazards

    def _off_obstacles(self, rods: Array, leads: Array, wanted: Array, obstacles: Array) -> Array:
        """Return targets (n, 2) that are clear from both the `rods` and their `leads`. The true path lies between."""
        targets = self._limit(rods, slid_off(self._limit(rods, wanted), obstacles, self._pusher_radius))
        targets = stopped_short(rods, targets, obstacles, self._pusher_radius)
        from_leads = stopped_short(leads, targets, obstacles, self._pusher_radius)
        is_cut = length(from_leads - targets) > _AT_REST
        if not is_cut.any():
            return targets
        shorter = stopped_short(rods, self._limit(rods, from_leads), obstacles, self._pusher_radius)
        return np.where(is_cut[:, None], shorter, targets)
