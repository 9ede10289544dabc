"""The method `mpc`: sampling-based model-predictive control with the planar kernel. Nothing in it is trained.

At every control step, `PushPlanner` samples straight pushes, each with the pusher's way around the object to its start.
It simulates them on draws from the filter's posterior, and takes the first step of the push that lowers the expected
pose error fastest per metre of travel.

`StallRecovery` lends the same planner to a trained policy that has stalled on a route, as happens when the policy keeps
asking for a push that the guard holds back.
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
from phys2real.control.routing.clearance import ClearanceMap, clearance_maps
from phys2real.control.routing.navigator import RouteFollower
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length, moved, rotate, to_base_frame, to_object_frame, wrap
from phys2real.objects.feet import ELLIPSOID, Mechanics
from phys2real.objects.model import PushObject
from phys2real.runs.info import Graph
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Frame, Scene, is_position_alone, nearest_goal
from phys2real.task.settings import QUASI_STATIC_SPEED
from phys2real.task.workspace import Workspace

_LEAST_STANDOFF = 0.02
_SPACING = 0.01
_EDGE_MARGIN = 0.005
"""The pusher's path keeps this far from obstacles and from the workspace's edge [m]."""


class PerimeterPath:
    """A closed path of evenly spaced stops around the outline, in the object's frame. It skips narrow hollows.

    The stops are at least half a step from the object, so a straight step between two of them never touches it.
    """

    def __init__(self, obj: PushObject, pusher_radius: float, max_step: float) -> None:
        """Lay out the stops.

        Args:
            obj: The object.
            pusher_radius: The pusher's radius [m].
            max_step: The pusher's longest move [m].
        """
        self.standoff = max(_LEAST_STANDOFF, max_step / 2)
        """The gap between the pusher and the outline [m]."""
        ring = shapely.Polygon(obj.outline).buffer(pusher_radius + self.standoff).exterior
        count = math.ceil(ring.length / min(_SPACING, max_step / 2))
        self.spacing = ring.length / count
        self._stops_per_step = int(max_step / self.spacing)
        self.stops: Array = shapely.get_coordinates(ring.interpolate(self.spacing * np.arange(count)))
        """(n, 2): the stops' positions [m]."""
        self.inward: Array = -signed_distance(np.array(obj.outline), self.stops).normal
        """(n, 2): the unit vector from each stop to the nearest point of the outline."""

    def nearest(self, point: Array) -> int:
        return int(length(self.stops - point).argmin())

    def routes(self, start: int, is_open: np.ndarray) -> Array:
        """Return the signed number of stops (n,) from stop `start` to each stop, the shorter way around.

        A route passes only stops at which the mask `is_open` (n,) is true. An unreachable stop gets infinity.
        """
        count = len(self.stops)
        ahead = np.arange(count)
        is_passable = np.roll(is_open, -start)
        is_passable[0] = True
        forward = np.where(np.logical_and.accumulate(is_passable), ahead, np.inf)
        backward = np.where(np.logical_and.accumulate(is_passable[::-1])[::-1], count - ahead, np.inf)
        return np.roll(np.where(forward <= backward, forward, -backward), start)

    def step_towards(self, rod: Array, route: float) -> Array:
        """Return the stop (2,) one step along a `route`, which is an entry of `routes` from the stop nearest `rod`."""
        ahead = int(np.clip(route, -self._stops_per_step, self._stops_per_step))
        return self.stops[(self.nearest(rod) + ahead) % len(self.stops)]


def rod_room(workspace: Workspace, scene: Scene, num_envs: int) -> np.ndarray:
    """Return, for each environment (n,), the prepared region in which the pusher's centre may travel.

    Args:
        workspace: Where the pusher may go without obstacles.
        scene: Gives the obstacles and the pusher's radius.
        num_envs: The number of environments.
    """
    outlines = shapely.polygons(np.ascontiguousarray(scene.obstacles, float))
    grown = shapely.union_all(shapely.buffer(outlines, float(scene.pusher_radius[0])), axis=1)
    rooms = shapely.buffer(shapely.difference(workspace.region, grown), -_EDGE_MARGIN)
    shapely.prepare(rooms)
    return np.broadcast_to(rooms, num_envs)


_ARRIVED = 0.012
"""The pusher has reached the start of a push once it is this near [m]."""


class MpcTuning(NamedTuple):
    """The planner's parameters. They were tuned on other seeds than those of the reported results."""

    samples: int = 256
    """The number of pushes tried at each step. A third of them start at the pusher's present position."""
    draws: int = 6
    """The number of draws from the posterior on which each push is simulated."""
    lever: float = 2.5
    """An error of one radian counts as this many radii of gyration."""
    longest_stroke: float = 0.12
    """How far a push goes on after it meets the object, at most [m]."""
    overhead: float = 0.1
    """Travel added to each push's own. More of it favours a good push over a near one [m]."""
    caution: float = 4.0
    """The pose error that one metre of lost clearance from an obstacle counts as [m]."""
    loyalty: float = 1.2
    """A factor on the score of the push that the pusher is already heading for, to keep it from dithering."""


class _PlannedPush(NamedTuple):
    stop: int
    """The index of the stop at which the push starts."""
    end: Array
    """(2,): where the pusher ends, in the object's frame before the push."""


class PushPlanner:
    """Model-predictive control of one environment."""

    def __init__(
        self,
        run: ConfiguredRun,
        perimeter: PerimeterPath,
        draws: Callable[[int], Mechanics],
        tuning: MpcTuning,
        seed: int = 0,
    ) -> None:
        """Prepare to plan without obstacles. Set `room` and `clearance` to add them.

        Args:
            run: Gives the object, the pusher and the workspace.
            perimeter: The pusher's path around the object.
            draws: Returns the given number of rows of mechanics, on which pushes are simulated.
            tuning: The planner's parameters.
            seed: Seeds the sampling of pushes.
        """
        self._obj = run.obj
        self._settings = run.settings
        self._perimeter = perimeter
        self._draws = draws
        self._tuning = tuning
        self._outline = np.array(run.obj.outline)
        self._workspace = run.workspace.region
        self._random = np.random.default_rng(seed)
        self._heading_for: _PlannedPush | None = None
        self.room: shapely.Geometry = self._workspace
        """Where the pusher may go."""
        self.clearance: ClearanceMap | None = None

    def target(self, pose: Array, rod: Array, goal: Array, lever: float, com: Array) -> Array:
        """Return the pusher's next target (2,) in the base frame.

        Args:
            pose: The object's pose (3,).
            rod: The pusher's position (2,).
            goal: The goal pose (3,).
            lever: The distance that one radian of yaw error counts as [m].
            com: The belief's mean (2,), in the object's frame [m].
        """

        def has_room(points: Array) -> np.ndarray:
            return shapely.contains_xy(self.room, *np.moveaxis(to_base_frame(points, pose), -1, 0))

        perimeter = self._perimeter
        rod_in_object = to_object_frame(rod, pose)
        here = perimeter.nearest(rod_in_object)
        routes = perimeter.routes(here, has_room(perimeter.stops))
        error = float(self._cost(pose, goal, lever))
        stops, paths = self._sample(rod_in_object, np.flatnonzero(np.isfinite(routes)), error)

        is_direct = stops < 0
        around = perimeter.spacing * np.abs(routes[stops]) + length(perimeter.stops[here] - rod_in_object)
        travel = np.where(is_direct, 0.0, around) + length(paths[:, 1] - paths[:, 0]) + self._tuning.overhead
        outcomes = moved(pose, self._motions(paths, com))
        gain = error - self._cost(outcomes, goal, lever).mean(axis=1)
        if (
            self.clearance is not None
            and self.clearance.gap(self.clearance.of_centroid(pose)) < 2 * self._tuning.longest_stroke
        ):
            crowding = self.clearance.crowding(outcomes[:, :2]).max(axis=1)
            gain -= self._tuning.caution * (crowding - self.clearance.crowding(np.array([pose, goal])).max()).clip(
                min=0.0
            )
        worth = np.where(has_room(paths[:, 1]) & np.isfinite(travel), gain / travel, -np.inf)
        worth[-1] *= self._tuning.loyalty if self._heading_for else 1.0

        best = int(worth.argmax())
        self._heading_for = None if is_direct[best] else _PlannedPush(stops[best], paths[best, 1])
        if is_direct[best]:
            return (
                to_base_frame(paths[best, 1], pose) if worth[best] > 0 else to_base_frame(perimeter.stops[here], pose)
            )
        return to_base_frame(perimeter.step_towards(rod_in_object, routes[stops[best]]), pose)

    def _sample(self, rod: Array, reachable: np.ndarray, error: float) -> tuple[np.ndarray, Array]:
        """Sample pushes: their stops (k,), and their two ends (k, 2, 2) in the object's frame.

        A push that starts at the pusher has the stop -1. The last push is the one that the pusher is heading for.
        """
        perimeter = self._perimeter
        count = self._tuning.samples
        stops = self._random.choice(reachable, count)
        stops[: count // 3] = -1
        starts = np.where(stops[:, None] < 0, rod, perimeter.stops[stops])
        distance, outward = signed_distance(self._outline, starts)
        slants = self._random.uniform(-1, 1, count) * np.where(stops < 0, 1.2, 0.6)
        strokes = min(self._tuning.longest_stroke, 1.5 * error) * self._random.uniform(0.3, 1.0, count) ** 2
        gaps = (distance - self._settings.pusher.radius).clip(min=0.0) / np.cos(slants)
        ends = starts - rotate(outward, slants) * (gaps + strokes)[:, None]
        if self._heading_for is not None:
            stop, ends[-1] = self._heading_for
            has_arrived = length(perimeter.stops[stop] - rod) < _ARRIVED
            stops[-1], starts[-1] = (-1, rod) if has_arrived else (stop, perimeter.stops[stop])
        # A late pose shows the pusher inside the object, so such a push is played from where it would just touch.
        overlap = (self._settings.pusher.radius - distance).clip(min=0.0)
        return stops, np.stack([starts + outward * overlap[:, None], ends], axis=1)

    def _motions(self, paths: Array, com: Array) -> Array:
        """Simulate each path's motion (k, draws, 3). The draws ignore the prior, so they are centred on `com`."""
        from phys2real.sim.kernel import try_paths  # it needs Warp

        draws = self._draws(self._tuning.draws)
        draws = draws._replace(com=draws.com - draws.com.mean(axis=0) + com)
        return try_paths(self._outline, self._settings.pusher.radius, paths, draws)

    def _cost(self, poses: Array, goal: Array, lever: float) -> Array:
        """Return the pose error (...) [m], plus a penalty where the pusher could no longer get around the object."""
        centroid = np.array(self._obj.centroid[:2])
        centres = to_base_frame(centroid, poses)
        error = np.hypot(length(centres - to_base_frame(centroid, goal)), lever * wrap(poses[..., 2] - goal[2]))
        points = shapely.points(np.vstack([centres.reshape(-1, 2), to_base_frame(centroid, goal)]))
        inside = shapely.distance(self._workspace.exterior, points) * shapely.contains(self._workspace, points)
        wanted = min(self._obj.radius + self._perimeter.standoff, inside[-1])
        return error + 2 * (wanted - inside[:-1]).clip(min=0.0).reshape(error.shape)


class SamplingMpc:
    """The policy of the method `mpc`. It holds still at its goal."""

    accepts_prediction = True

    def __init__(self, run: ConfiguredRun, filters: FilterEstimator, tuning: MpcTuning) -> None:
        """Prepare the policy.

        Args:
            run: Gives the object and the task.
            filters: The estimator whose posteriors are drawn from.
            tuning: The planner's parameters.
        """
        self._filters = filters
        self._tuning = tuning
        self.set_run(run)

    def set_run(self, run: ConfiguredRun) -> None:
        """Plan with this run's outline and table from the next scene on."""
        self._run = run
        self._perimeter = PerimeterPath(run.obj, run.settings.pusher.radius, run.stroke)
        self._planners: list[PushPlanner] = []

    def reset(self, scene: Scene, goal: Array) -> None:
        self._planners = []
        self._take(scene)
        self._hold = GoalHold(self._run.settings.tolerances.fine, len(goal))
        self._goal = goal

    def set_goal(self, scene: Scene, goal: Array) -> None:
        self._hold.release((goal != self._goal).any(axis=1))
        if scene is not self._scene or not self._planners:
            self._take(scene)
        self._goal = goal

    def _take(self, scene: Scene) -> None:
        self._scene = scene
        if not self._planners:
            self._planners = [
                PushPlanner(self._run, self._perimeter, each.draws, self._tuning) for each in self._filters.filters
            ]
        rooms = rod_room(self._run.workspace, scene, len(self._planners))
        maps = clearance_maps(self._run, scene, len(rooms))
        for planner, room, clearance in zip(self._planners, rooms, maps, strict=True):
            planner.room = room
            planner.clearance = clearance

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        scene = self._scene
        poses = without_offset(frame.object_pose, self._run.settings.twin.correction)
        goals = nearest_goal(self._goal, poses, scene.equal_yaws, scene.centroid)
        lever = 0.0 if is_position_alone(scene.equal_yaws[0]) else self._tuning.lever * self._run.obj.gyration_radius
        targets = self._hold.apply(np.full_like(frame.pusher, np.nan), frame.pusher, poses, goals)
        for row in np.flatnonzero(np.isnan(targets[:, 0])):
            planner = self._planners[row]
            targets[row] = planner.target(poses[row], frame.pusher[row], goals[row], lever, beliefs.mean[row])
        return targets


@dataclass(frozen=True, kw_only=True)
class MpcMethod(Method):
    """The method `mpc`. Its estimator is always the filter, and it needs none of a run's graphs."""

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
"""The policy has stalled if the pusher could have gone around the object and this much farther [m] since the object
last advanced by `GAIN` along its route.
"""
GAIN = 0.015
RESCUE_TRAVEL = 0.7
"""The planner keeps control for one lap and this much more travel [m], or until the object advances `RESCUE_GAIN`."""
RESCUE_GAIN = 0.05
_LEAD = 0.05
"""The planner's goal is this far along the route [m]."""
_TUNING = MpcTuning(samples=192, draws=4, longest_stroke=0.05)


class StallRecovery:
    """Watches each environment's progress along its route, and takes over from a policy that has stalled."""

    def __init__(self, run: ConfiguredRun, scene: Scene, num_envs: int) -> None:
        """Start watching.

        Args:
            run: Gives the object and the task.
            scene: The policy's scene, with the obstacles.
            num_envs: The number of environments.
        """
        self._run = run
        self._scene = scene
        around = shapely.Polygon(run.obj.outline).convex_hull.length
        step = min(run.settings.max_step, QUASI_STATIC_SPEED * run.settings.period)  # it slows down in a tight place
        self._stall_steps = round((around + STALL_TRAVEL) / step)
        self._rescue_steps = round((around + RESCUE_TRAVEL) / step)
        self._least_left = np.full(num_envs, np.inf)
        self._steps = np.zeros(num_envs, int)
        """The steps since the object last advanced, or since the planner took over."""
        self._followers: list[RouteFollower | None] = [None] * num_envs
        self._planners: dict[int, PushPlanner] = {}
        self._rescues = np.zeros(num_envs, int)

    def target(self, row: int, follower: RouteFollower, pose: Array, rod: Array, beliefs: Beliefs) -> Array | None:
        """Return the planner's target (2,) for one environment, or None while the policy keeps control.

        Args:
            row: The environment's index.
            follower: Its route.
            pose: The object's pose (3,).
            rod: The pusher's position (2,).
            beliefs: The beliefs of all environments.
        """
        clearance = follower.routes.clearance
        left = follower.way_left
        is_rescuing = row in self._planners
        has_gained = left < self._least_left[row] - (RESCUE_GAIN if is_rescuing else GAIN)
        is_there = left < self._run.settings.tolerances.success[0] / 2
        self._steps[row] += 1
        if (
            has_gained
            or is_there
            or follower is not self._followers[row]
            or (is_rescuing and self._steps[row] > self._rescue_steps)
        ):
            self._followers[row] = follower
            self._least_left[row] = left
            self._steps[row] = 0
            self._planners.pop(row, None)
            return None
        if not is_rescuing:
            if self._steps[row] <= self._stall_steps:
                return None
            self._least_left[row] = left
            self._steps[row] = 0
            self._planners[row] = self._planner(row, follower)
        goal = clearance.of_origin(follower.pose_ahead(_LEAD))
        lever = 0.0 if clearance.is_round else clearance.lever
        return self._planners[row].target(pose, rod, goal, lever, beliefs.mean[row])

    def _planner(self, row: int, follower: RouteFollower) -> PushPlanner:
        run = self._run
        perimeter = PerimeterPath(run.obj, run.settings.pusher.radius, run.stroke)
        planner = PushPlanner(run, perimeter, self._usual_mechanics, _TUNING, seed=int(self._rescues[row]))
        self._rescues[row] += 1
        obstacles = self._scene.obstacles[min(row, len(self._scene.obstacles) - 1), None]
        (planner.room,) = rod_room(run.workspace, self._scene._replace(obstacles=obstacles), 1)
        planner.clearance = follower.routes.clearance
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
