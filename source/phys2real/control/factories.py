"""Adapts a user's controller for a single environment, so that it can be evaluated and deployed as a `Method`.

The user writes `factory(run, prior)`, which returns a `PlainController`. That may also offer any of the hooks declared
below it. `Controller` offers them all, so a factory can wrap `Controller.load(run, prior)`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from phys2real.control.method import Estimator, Method, Policy
from phys2real.control.routing.planner import NoRouteError
from phys2real.core.belief import Belief, Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import unpadded
from phys2real.runs.info import Graph
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Frame, Scene


@runtime_checkable
class PlainController(Protocol):
    """A controller for one environment. Poses are (x, y, yaw) in the robot's base frame [m, rad]."""

    def reset(self, goal: Any) -> None:
        """Start a trial towards this goal pose.

        If the method also takes a keyword `obstacles`, it is given their polygons, and must find its own route.
        Otherwise it is given the waypoints of a route as its goals.
        """

    def step(self, object_pose: Any, pusher_xy: Any) -> Any:
        """Return the pusher's next target (x, y)."""


@runtime_checkable
class HasBelief(Protocol):
    @property
    def belief(self) -> Belief:
        """The present estimate of the centre of mass, which evaluation compares with the truth."""


@runtime_checkable
class HasSetGoal(Protocol):
    def set_goal(self, goal: Any) -> None:
        """Go on to another goal pose within a trial. A controller without this hook is reset."""


@runtime_checkable
class HasSetOutline(Protocol):
    def set_outline(self, outline: Any) -> None:
        """Take in a better outline of the object: corners (x, y) in the object's frame [m]."""


@runtime_checkable
class HasSetTable(Protocol):
    def set_table(self, polygon: Any) -> None:
        """Take in the table's top: corners (x, y) in the base frame [m]."""


type Factory = Callable[[ConfiguredRun, Belief], PlainController]


class _ControllersAsEstimator:
    """One controller for each environment, as an estimator. They estimate and act in one call, which `update` makes."""

    def __init__(self, factory: Factory, run: ConfiguredRun) -> None:
        self._factory = factory
        self.run = run
        self._priors: list[Belief] = []
        self.controllers: list[Any] = []
        self.targets: list[Any] = []

    @property
    def is_scored(self) -> bool:
        """Whether every controller offers `HasBelief`."""
        return all(isinstance(each, HasBelief) and isinstance(each.belief, Belief) for each in self.controllers)

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        priors = [prior.row(row) for row in range(len(prior.mean))]
        if priors != self._priors:
            self.controllers = [self._factory(self.run, each) for each in priors]
            self._priors = priors

    def update(self, frame: Frame) -> Beliefs:
        rows = zip(self.controllers, frame.object_pose.tolist(), frame.pusher.tolist(), strict=True)
        self.targets = [_step_or_hold(controller, tuple(pose), tuple(rod)) for controller, pose, rod in rows]
        return Beliefs.of(*([each.belief for each in self.controllers] if self.is_scored else self._priors))


def _step_or_hold(controller: Any, pose: tuple[float, ...], rod: tuple[float, ...]) -> Any:
    """Step a controller, or hold its pusher still if it has no route, so that the other environments carry on."""
    try:
        return controller.step(pose, rod)
    except NoRouteError:
        return rod


class _ControllersAsPolicy:
    """The same controllers, as a policy. It returns the targets that they gave in the estimator's `update`."""

    def __init__(self, controllers: _ControllersAsEstimator) -> None:
        self._source = controllers

    @property
    def finds_routes(self) -> bool:
        """Whether their `reset` takes `obstacles`, as that of `Controller` does."""
        return "obstacles" in inspect.signature(self._source.controllers[0].reset).parameters

    def reset(self, scene: Scene, goal: Array) -> None:
        self._scene = scene
        self._goal = goal
        for row in range(len(goal)):
            self._start(row)

    def set_run(self, run: ConfiguredRun) -> None:
        """Pass a new outline or table on to those that take one, as `Controller` does."""
        before, self._source.run = self._source.run, run
        for controller in self._source.controllers:
            if run.obj != before.obj and isinstance(controller, HasSetOutline):
                controller.set_outline(run.obj.outline)
            if run.surroundings.table != before.surroundings.table and isinstance(controller, HasSetTable):
                controller.set_table(run.surroundings.table)

    def set_goal(self, scene: Scene, goal: Array) -> None:
        """Pass on new goals. Along a route, only the controllers whose waypoint has changed are called."""
        if self.finds_routes and not np.array_equal(scene.obstacles, self._scene.obstacles):
            self.reset(scene, goal)
            return
        is_told = (goal != self._goal).any(axis=1) | (
            not scene.has_obstacles and not self._source.run.surroundings.table
        )
        self._goal = goal
        for row in np.flatnonzero(is_told).tolist():
            controller = self._source.controllers[row]
            if isinstance(controller, HasSetGoal):
                controller.set_goal(tuple(goal[row].tolist()))
            else:
                self._start(row)

    def _start(self, row: int) -> None:
        obstacles = unpadded(self._scene.obstacles[min(row, len(self._scene.obstacles) - 1)])
        given = {"obstacles": obstacles} if obstacles and self.finds_routes else {}
        self._source.controllers[row].reset(tuple(self._goal[row].tolist()), **given)

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        return np.array(self._source.targets)


@dataclass(frozen=True, kw_only=True)
class FactoryMethod(Method):
    """A method made from a factory. Its controllers replace both `policy` and `estimator`."""

    factory: Factory
    summary: str = "a user's own controller"

    def build(self, run: ConfiguredRun) -> tuple[Estimator, Policy]:
        controllers = _ControllersAsEstimator(self.factory, run)
        return controllers, _ControllersAsPolicy(controllers)

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return ()
