"""The way around an object on which the rod does not touch it.

The method `mpc`: sampling model-predictive control on the planar kernel, under the filter's belief.

At every control step it samples pushes, each with the rod's way around the object to it, and plays them on draws from
the belief. It takes the first step of the one that lowers the expected error fastest. Nothing in it is trained.

Getting an object on again where a policy has stalled on its route.

A trained policy may keep asking for a push that the guard holds back. The sampling planner of `mpc` then takes the
rod for a while, with a goal that is only a short way along the route.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from phys2real.control.estimators import FilterEstimator
from phys2real.control.method import Estimator, Method, Policy
from phys2real.control.policies import GoalHold
from phys2real.control.routing.navigator import RouteFollower
from phys2real.control.routing.planner import ClearanceMap, clearance_maps
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length, moved, rotate, to_base_frame, to_object_frame, without_offset, wrap
from phys2real.objects.feet import ELLIPSOID, Mechanics
from phys2real.objects.model import PushObject
from phys2real.runs.info import Graph
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Frame, Scene, is_position_alone, nearest_goal
from phys2real.task.workspace import Workspace

_LEAST_CLEARANCE = 0.02
_SPACING = 0.01
_EDGE_MARGIN = 0.005
"""The rod's route keeps this far inside the workspace, and from obstacles [m]."""


class PerimeterPath:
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


_ARRIVED = 0.012
"""The rod is at the start of a push once it is this near [m]."""


class MpcTuning(NamedTuple):
    """`scripts/benchmark.py mpc` chose these, on other seeds than it reports."""

    samples: int = 256
    """The pushes that are tried at each step. A third of them start where the rod is."""
    draws: int = 6
    """The draws from the belief that each is tried on."""
    lever: float = 2.5
    """An error of one radian counts as this many radii of gyration."""
    longest_stroke: float = 0.12
    """How far a push goes on after it meets the object, at most [m]."""
    overhead: float = 0.1
    """This much travel is added to each push's own. More of it favours a good push over a near one [m]."""
    caution: float = 4.0
    """A metre by which a push crowds an obstacle counts as this much error [m]."""
    loyalty: float = 1.2
    """The push that the rod is on its way to counts this many times its worth."""


class _PlannedPush(NamedTuple):
    stop: int
    """Where on the circuit it starts."""
    end: Array
    """(2,): where the rod ends, in the object's frame at the start."""


class PushPlanner:
    """The controller of one table. `draws(count)` gives so many rows of the mechanics that pushes are tried on."""

    def __init__(
        self,
        run: ConfiguredRun,
        circuit: PerimeterPath,
        draws: Callable[[int], Mechanics],
        tuning: MpcTuning,
        seed: int = 0,
    ) -> None:
        self._obj = run.obj
        self._settings = run.settings
        self._circuit = circuit
        self._draws = draws
        self._tuning = tuning
        self._outline = np.array(run.obj.outline)
        self._workspace = run.workspace.region
        self._random = np.random.default_rng(seed)
        self._heading_for: _PlannedPush | None = None
        self.room: shapely.Geometry = self._workspace
        """Where the rod may go."""
        self.chart: ClearanceMap | None = None

    def target(self, pose: Array, rod: Array, goal: Array, lever: float, com: Array) -> Array:
        """The rod's next target (2,). A turn counts by the `lever` [m]."""

        def has_room(points: Array) -> np.ndarray:
            return shapely.contains_xy(self.room, *np.moveaxis(to_base_frame(points, pose), -1, 0))

        circuit = self._circuit
        rod_in_object = to_object_frame(rod, pose)
        here = circuit.nearest(rod_in_object)
        routes = circuit.routes(here, has_room(circuit.stops))
        error = float(self._cost(pose, goal, lever))
        stops, paths = self._sample(rod_in_object, np.flatnonzero(np.isfinite(routes)), error)

        is_direct = stops < 0
        around = circuit.spacing * np.abs(routes[stops]) + length(circuit.stops[here] - rod_in_object)
        travel = np.where(is_direct, 0.0, around) + length(paths[:, 1] - paths[:, 0]) + self._tuning.overhead
        outcomes = moved(pose, self._motions(paths, com))
        gain = error - self._cost(outcomes, goal, lever).mean(axis=1)
        if self.chart is not None and self.chart.gap(self.chart.of_centroid(pose)) < 2 * self._tuning.longest_stroke:
            crowding = self.chart.crowding(outcomes[:, :2]).max(axis=1)
            gain -= self._tuning.caution * (crowding - self.chart.crowding(np.array([pose, goal])).max()).clip(min=0.0)
        worth = np.where(has_room(paths[:, 1]) & np.isfinite(travel), gain / travel, -np.inf)
        worth[-1] *= self._tuning.loyalty if self._heading_for else 1.0

        best = int(worth.argmax())
        self._heading_for = None if is_direct[best] else _PlannedPush(stops[best], paths[best, 1])
        if is_direct[best]:
            return to_base_frame(paths[best, 1], pose) if worth[best] > 0 else to_base_frame(circuit.stops[here], pose)
        return to_base_frame(circuit.step_towards(rod_in_object, routes[stops[best]]), pose)

    def _sample(self, rod: Array, reachable: np.ndarray, error: float) -> tuple[np.ndarray, Array]:
        """Each push's stop (k,), or -1 if it starts at the rod; and its two ends (k, 2, 2), in the object's frame.

        The last is the one that the rod is heading for, if any.
        """
        circuit = self._circuit
        count = self._tuning.samples
        stops = self._random.choice(reachable, count)
        stops[: count // 3] = -1
        starts = np.where(stops[:, None] < 0, rod, circuit.stops[stops])
        distance, outward = signed_distance(self._outline, starts)
        slants = self._random.uniform(-1, 1, count) * np.where(stops < 0, 1.2, 0.6)
        strokes = min(self._tuning.longest_stroke, 1.5 * error) * self._random.uniform(0.3, 1.0, count) ** 2
        gaps = (distance - self._settings.pusher.radius).clip(min=0.0) / np.cos(slants)
        ends = starts - rotate(outward, slants) * (gaps + strokes)[:, None]
        if self._heading_for is not None:
            stop, ends[-1] = self._heading_for
            has_arrived = length(circuit.stops[stop] - rod) < _ARRIVED
            stops[-1], starts[-1] = (-1, rod) if has_arrived else (stop, circuit.stops[stop])
        # A late pose shows the rod inside the object, so such a push is played from where it would just touch.
        overlap = (self._settings.pusher.radius - distance).clip(min=0.0)
        return stops, np.stack([starts + outward * overlap[:, None], ends], axis=1)

    def _motions(self, paths: Array, com: Array) -> Array:
        """(k, draws, 3). The filter's draws follow the pushes alone, so they are centred on the belief's mean."""
        from phys2real.sim.kernel import try_paths  # it needs Warp

        draws = self._draws(self._tuning.draws)
        draws = draws._replace(com=draws.com - draws.com.mean(axis=0) + com)
        return try_paths(self._outline, self._settings.pusher.radius, paths, draws)

    def _cost(self, poses: Array, goal: Array, lever: float) -> Array:
        """The error (...) of these poses [m], and more where the rod could no longer get around the object."""
        centroid = np.array(self._obj.centroid[:2])
        centres = to_base_frame(centroid, poses)
        error = np.hypot(length(centres - to_base_frame(centroid, goal)), lever * wrap(poses[..., 2] - goal[2]))
        points = shapely.points(np.vstack([centres.reshape(-1, 2), to_base_frame(centroid, goal)]))
        inside = shapely.distance(self._workspace.exterior, points) * shapely.contains(self._workspace, points)
        wanted = min(self._obj.radius + self._circuit.clearance, inside[-1])
        return error + 2 * (wanted - inside[:-1]).clip(min=0.0).reshape(error.shape)


class SamplingMpc:
    """The policy. It holds still at its goal."""

    def __init__(self, run: ConfiguredRun, filters: FilterEstimator, tuning: MpcTuning) -> None:
        self._filters = filters
        self._tuning = tuning
        self.set_run(run)

    def set_run(self, run: ConfiguredRun) -> None:
        """Plan with this run's outline and table from the next scene on."""
        self._run = run
        self._circuit = PerimeterPath(run.obj, run.settings.pusher.radius, run.settings.max_step)
        self._tables: list[PushPlanner] = []

    def reset(self, scene: Scene, goal: Array) -> None:
        self._tables = []
        self._take(scene)
        self._hold = GoalHold(self._run.settings.tolerances.fine, len(goal))
        self._goal = goal

    def set_goal(self, scene: Scene, goal: Array) -> None:
        self._hold.release((goal != self._goal).any(axis=1))
        if scene is not self._scene or not self._tables:
            self._take(scene)
        self._goal = goal

    def _take(self, scene: Scene) -> None:
        self._scene = scene
        if not self._tables:
            self._tables = [
                PushPlanner(self._run, self._circuit, each.draws, self._tuning) for each in self._filters.filters
            ]
        rooms = rod_room(self._run.workspace, scene, len(self._tables))
        for table, room, chart in zip(self._tables, rooms, clearance_maps(self._run, scene, len(rooms)), strict=True):
            table.room = room
            table.chart = chart

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        scene = self._scene
        poses = without_offset(frame.object_pose, self._run.settings.twin.correction)
        goals = nearest_goal(self._goal, poses, scene.equal_yaws, scene.centroid)
        lever = 0.0 if is_position_alone(scene.equal_yaws[0]) else self._tuning.lever * self._run.obj.gyration_radius
        targets = self._hold.apply(np.full_like(frame.pusher, np.nan), frame.pusher, poses, goals)
        for row in np.flatnonzero(np.isnan(targets[:, 0])):
            table = poses[row], frame.pusher[row], goals[row], lever, beliefs.mean[row]
            targets[row] = self._tables[row].target(*table)
        return targets


@dataclass(frozen=True, kw_only=True)
class MpcMethod(Method):
    """Its estimator is always the filter, whose draws the policy plans on. It needs none of a run's graphs."""

    tuning: MpcTuning = MpcTuning()
    summary: str = "the filter's whole belief; it plans, and is not trained"
    accumulates: bool = True
    colour: str | None = "#882255"

    def build(self, run: ConfiguredRun) -> tuple[Estimator, Policy]:
        filters = FilterEstimator(run)
        return filters, SamplingMpc(run, filters, self.tuning)

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return ()


STALL_TRAVEL = 0.3
"""A table has stalled if the rod could have gone once around the object, and this much farther [m], since the object
last gained `GAIN` along its route."""
GAIN = 0.015
RESCUE_TRAVEL = 0.7
"""The same for how long the planner keeps the rod [m], unless the object gains `RESCUE_GAIN` before that."""
RESCUE_GAIN = 0.05
_LEAD = 0.05
"""The planner's goal is this far along the route [m]."""
_TUNING = MpcTuning(samples=192, draws=4, longest_stroke=0.05)


class StallRecovery:
    """Watches the progress on each of many tables."""

    def __init__(self, run: ConfiguredRun, scene: Scene, tables: int) -> None:
        """`scene` is the one that the policy has, with the obstacles."""
        self._run = run
        self._scene = scene
        around = shapely.Polygon(run.obj.outline).convex_hull.length
        self._stall_steps = round((around + STALL_TRAVEL) / run.settings.max_step)
        self._rescue_steps = round((around + RESCUE_TRAVEL) / run.settings.max_step)
        self._least_left = np.full(tables, np.inf)
        self._steps = np.zeros(tables, int)
        """Since the last gain, or since the planner took over."""
        self._guides: list[RouteFollower | None] = [None] * tables
        self._planners: dict[int, PushPlanner] = {}
        self._rescues = np.zeros(tables, int)

    def target(self, table: int, guide: RouteFollower, pose: Array, rod: Array, beliefs: Beliefs) -> Array | None:
        """The rod's target (2,) for an object at `pose` (3,), or None while the policy is to go on by itself."""
        chart = guide.routes.chart
        left = guide.way_left
        is_rescuing = table in self._planners
        has_gained = left < self._least_left[table] - (RESCUE_GAIN if is_rescuing else GAIN)
        is_there = left < self._run.settings.tolerances.success[0] / 2
        self._steps[table] += 1
        if (
            has_gained
            or is_there
            or guide is not self._guides[table]
            or (is_rescuing and self._steps[table] > self._rescue_steps)
        ):
            self._guides[table] = guide
            self._least_left[table] = left
            self._steps[table] = 0
            self._planners.pop(table, None)
            return None
        if not is_rescuing:
            if self._steps[table] <= self._stall_steps:
                return None
            self._least_left[table] = left
            self._steps[table] = 0
            self._planners[table] = self._planner(table, guide)
        goal = chart.of_origin(guide.pose_ahead(_LEAD))
        lever = 0.0 if chart.is_round else chart.lever
        return self._planners[table].target(pose, rod, goal, lever, beliefs.mean[table])

    def _planner(self, table: int, guide: RouteFollower) -> PushPlanner:
        run = self._run
        circuit = PerimeterPath(run.obj, run.settings.pusher.radius, run.settings.max_step)
        planner = PushPlanner(run, circuit, self._usual_mechanics, _TUNING, seed=int(self._rescues[table]))
        self._rescues[table] += 1
        obstacles = self._scene.obstacles[min(table, len(self._scene.obstacles) - 1), None]
        (planner.room,) = rod_room(run.workspace, self._scene._replace(obstacles=obstacles), 1)
        planner.chart = guide.routes.chart
        return planner

    def _usual_mechanics(self, count: int) -> Mechanics:
        """Rows that span the usual supports and frictions. The planner puts their CoM at the belief's mean."""
        return Mechanics(
            com=np.zeros((count, 2)),
            support_radius=self._run.obj.gyration_radius * np.resize([0.7, 1.3], count),
            feet=np.tile(ELLIPSOID, (count, 1, 1)),
            rod_friction=np.resize([0.25, 0.6, 0.6, 0.25], count),
            rod_creep=np.zeros(count),
        )
