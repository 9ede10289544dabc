"""The method `probe`: active learning of the centre of mass (CoM), before the policy heads for the goal.

An ordinary trial has only about a dozen pushes, mostly in one direction. `Prober` first samples candidate pushes, has
the filter forecast what each would reveal, and makes the one with the most information per metre of travel. Pushes
that may take the object out of the goal area or near an obstacle are penalised. The task's `[probe]` says when to stop.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import shapely

from phys2real.control.estimators import FilterEstimator
from phys2real.control.method import Estimator, ForgetsTargets, Method, Policy, TakesNewRun, give_goal
from phys2real.control.mpc import PerimeterPath, rod_room
from phys2real.control.routing.clearance import ClearanceMap, clearance_maps
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import length, moved, rotate, to_base_frame, to_object_frame
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Frame, Scene

if TYPE_CHECKING:
    from phys2real.estimation.filter import ComFilter

STROKE = 0.09
"""How far the pusher goes on after it meets the object [m]. A small object gets a shorter stroke."""
_BORROWED_STEPS = 5
_CANDIDATES = 32
_SLANTS = np.radians([0, 20, -20])
"""The angles from the outline's normal at which pushes are tried."""
_STRAYING = 0.015
"""A push that may take the object this far out of the goal area has its score divided by e [m]."""
_CAUTION = 3.0
"""Lost clearance from an obstacle counts this many times as much as leaving the goal area."""
_ARRIVED = 0.012
"""The pusher is at a stop once it is this near [m]. It always trails its target a little."""


class _ProbingPush(NamedTuple):
    stop: int
    """The index of the stop at which the push starts."""
    end: Array
    """(2,): where the pusher ends, in the object's frame before the push."""


class _ProbePlanner:
    """Chooses exploratory pushes for one environment, in which the pusher must stay within `room`."""

    def __init__(
        self, run: ConfiguredRun, perimeter: PerimeterPath, room: shapely.Geometry, clearance: ClearanceMap | None
    ) -> None:
        self._clearance = clearance
        settings = run.settings
        self.max_step = run.stroke
        self.perimeter = perimeter
        self.stroke = self.perimeter.standoff + min(STROKE, 2 * run.obj.gyration_radius)
        self._centroid = np.array(run.obj.centroid[:2])
        self._room = room
        self._goal_area = settings.goal_area.region
        shapely.prepare(self._goal_area)

    def has_room(self, points: Array, pose: Array) -> np.ndarray:
        """Whether (...) the pusher may go to these points (..., 2) of an object at `pose`."""
        return shapely.contains_xy(self._room, *np.moveaxis(to_base_frame(points, pose), -1, 0))

    def routes(self, pose: Array, rod: Array) -> Array:
        """`PerimeterPath.routes` from the stop that is nearest the pusher."""
        here = self.perimeter.nearest(to_object_frame(rod, pose))
        return self.perimeter.routes(here, self.has_room(self.perimeter.stops, pose))

    def choose(
        self, estimator: "ComFilter", pose: Array, rod: Array, random: np.random.Generator
    ) -> _ProbingPush | None:
        """Return the most informative of some reachable pushes, for its travel; or None if none is reachable."""
        from phys2real.estimation.filter import forecast  # it needs Warp

        perimeter = self.perimeter
        routes = self.routes(pose, rod)
        stops = np.flatnonzero(np.isfinite(routes)).repeat(len(_SLANTS))
        headings = rotate(perimeter.inward[stops], np.resize(_SLANTS, len(stops)))
        paths = perimeter.stops[stops, None] + self.stroke * np.linspace(0, 1, 4)[:, None] * headings[:, None]
        possible = np.flatnonzero(self.has_room(paths, pose).all(axis=1))
        if len(possible) == 0:
            return None
        tried = random.permutation(possible)[:_CANDIDATES]
        gain, motions = forecast(estimator, paths[tried])

        ends = to_base_frame(self._centroid, moved(pose, motions[:, ::12]))
        straying = shapely.distance(self._goal_area, shapely.points(ends)).max(axis=1)
        if self._clearance is not None:
            straying += _CAUTION * self._clearance.crowding(moved(pose, motions[:, ::12])).max(axis=1)
        travel = perimeter.spacing * np.abs(routes[stops[tried]]) + self.stroke + 2 * self.max_step
        best = tried[np.argmax(np.log(gain / travel + 1e-30) - np.square(straying / _STRAYING))]
        return _ProbingPush(stops[best], paths[best, -1])


@dataclass
class _ProbeSequence:
    """One environment's exploratory pushes. The caller updates `pose` (3,) and `rod` (2,) before each step."""

    planner: _ProbePlanner
    estimator: "ComFilter"
    pose: Array
    rod: Array

    def targets(self) -> Generator[Array | None]:
        """Yield a target (2,) for each control step: around the object to a push, and then through it.

        Where the pusher has no room for any push, it yields None for a few steps, and the goal's policy acts instead.
        """
        random = np.random.default_rng(0)
        while True:
            yield from self._back_off()
            push = self.planner.choose(self.estimator, self.pose, self.rod, random)
            if push is None:
                yield from [None] * _BORROWED_STEPS
            elif (yield from self._go_around(push.stop)):
                end = to_base_frame(push.end, self.pose)
                yield from [end] * math.ceil(self.planner.stroke / self.planner.max_step)

    def _back_off(self) -> Generator[Array]:
        """One step away from the object, in which the filter catches up with the push."""
        perimeter = self.planner.perimeter
        yield to_base_frame(perimeter.stops[perimeter.nearest(to_object_frame(self.rod, self.pose))], self.pose)

    def _go_around(self, stop: int) -> Generator[Array, None, bool]:
        """Yield targets along the perimeter to a stop, and return whether the pusher got there."""
        planner = self.planner
        stops = planner.perimeter.stops
        for _ in range(len(stops)):
            on_table = to_base_frame(stops, self.pose)
            if length(on_table[stop] - self.rod) < _ARRIVED:
                return True
            routes = planner.routes(self.pose, self.rod)
            if np.isinf(routes[stop]):
                break
            ahead = planner.perimeter.step_towards(to_object_frame(self.rod, self.pose), routes[stop])
            yield to_base_frame(ahead, self.pose)
        return False


class Prober:
    """A policy that probes in each environment, and then hands that environment over to another policy."""

    is_probing: np.ndarray
    accepts_rescue = True
    accepts_prediction = True

    def __init__(self, run: ConfiguredRun, filters: FilterEstimator, policy: Policy, most_steps: int) -> None:
        """Prepare the policy.

        Args:
            run: Gives the object, the task and the rule for when to stop probing.
            filters: The estimator, which forecasts what each push would reveal.
            policy: The policy that takes the object to its goal afterwards.
            most_steps: The greatest number of decisions for which it probes.
        """
        self._most_steps = most_steps
        self._settings = run.settings
        self._filters = filters
        self._policy = policy
        self.set_run(run)

    def set_run(self, run: ConfiguredRun) -> None:
        """Plan with this run's outline and table from the next scene on."""
        self._run = run
        self._perimeter = PerimeterPath(run.obj, run.settings.pusher.radius, run.stroke)
        self._scene: Scene | None = None
        if isinstance(self._policy, TakesNewRun):
            self._policy.set_run(run)

    def reset(self, scene: Scene, goal: Array) -> None:
        self._policy.reset(scene, goal)
        self._plan_in(scene, len(goal))
        self._steps_left = self._most_steps
        self.is_probing = np.ones(len(goal), bool)

    def set_goal(self, scene: Scene, goal: Array) -> None:
        give_goal(self._policy, scene, goal)
        if self._scene is None or not np.array_equal(scene.obstacles, self._scene.obstacles):
            self._plan_in(scene, len(goal))

    def forget_targets(self, moved: np.ndarray) -> None:
        """Give up the present push in each environment of this mask (n,), and choose another."""
        for row in np.flatnonzero(moved):
            self._targets[row] = self._sequences[row].targets()
        if isinstance(self._policy, ForgetsTargets):
            self._policy.forget_targets(moved)

    def _plan_in(self, scene: Scene, num_envs: int) -> None:
        self._scene = scene
        rooms = rod_room(self._run.workspace, scene, num_envs)
        self._sequences = [
            _ProbeSequence(
                _ProbePlanner(self._run, self._perimeter, room, clearance), estimator, np.zeros(3), np.zeros(2)
            )
            for room, clearance, estimator in zip(
                rooms, clearance_maps(self._run, scene, num_envs), self._filters.filters, strict=True
            )
        ]
        self._targets = [each.targets() for each in self._sequences]

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        targets = np.array(self._policy.act(frame, beliefs), float)
        self.is_probing &= (beliefs.sigma.max(axis=1) > self._run.protocol.probe.sigma) & (self._steps_left > 0)
        self._steps_left -= 1
        poses = without_offset(frame.object_pose, self._settings.twin.correction)
        for row in np.flatnonzero(self.is_probing):
            self._sequences[row].pose = poses[row]
            self._sequences[row].rod = frame.pusher[row]
            if (target := next(self._targets[row])) is not None:
                targets[row] = target
        return targets


@dataclass(frozen=True, kw_only=True)
class ProbingMethod(Method):
    """The method `probe`. Its estimator is always the filter."""

    summary: str = "the prior, and pushes chosen to learn from"
    accumulates: bool = True
    probes: bool = True
    colour: str | None = "#cc79a7"

    def build(self, run: ConfiguredRun) -> tuple[Estimator, Policy]:
        filters = FilterEstimator(run)
        return filters, Prober(run, filters, self.policy(run), self.probing_steps(run) // run.steps_per_decision)
