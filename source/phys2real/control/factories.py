"""A user's plain controller for one table, as a method."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from phys2real.control.method import Method
from phys2real.control.protocols import Estimator, Policy
from phys2real.control.routing.planner import NoRouteError
from phys2real.core.belief import Belief, Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.workspaces import unpadded
from phys2real.runs.info import Graph
from phys2real.runs.run import Run
from phys2real.task.scene import Frame, Scene

type Factory = Callable[[Path, Belief], Any]
"""A function of a run folder and a prior. What it returns has `reset(goal)` and `step(object_pose, pusher_xy)`."""


class RunFolder(Path):
    """A run's path that brings along the task and the cell that the run is being used in, for `Controller.load`."""

    run: Run

    @classmethod
    def of(cls, run: Run) -> "RunFolder":
        folder = cls(run.folder)
        folder.run = run
        return folder

    def with_segments(self, *segments: str | os.PathLike[str]) -> Path:  # type: ignore[override]
        """A path that is derived from this one is an ordinary path."""
        return Path(*segments)


class _Controllers:
    """One controller for each table, as an estimator. They estimate and act in one call, so `update` steps them."""

    def __init__(self, factory: Factory, run: Run) -> None:
        self._factory = factory
        self.folder = RunFolder.of(run)
        self._priors: list[Belief] = []
        self.controllers: list[Any] = []
        self.targets: list[Any] = []

    @property
    def is_scored(self) -> bool:
        """Whether they have a `belief`, as `Controller` does."""
        return all(isinstance(getattr(each, "belief", None), Belief) for each in self.controllers)

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        priors = [prior.row(table) for table in range(len(prior.mean))]
        if priors != self._priors:
            self.controllers = [self._factory(self.folder, each) for each in priors]
            self._priors = priors

    def update(self, frame: Frame) -> Beliefs:
        tables = zip(self.controllers, frame.object_pose.tolist(), frame.pusher.tolist(), strict=True)
        self.targets = [_step_or_hold(controller, tuple(pose), tuple(rod)) for controller, pose, rod in tables]
        return Beliefs.of(*([each.belief for each in self.controllers] if self.is_scored else self._priors))


def _step_or_hold(controller: Any, pose: tuple[float, ...], rod: tuple[float, ...]) -> Any:
    """One table that is left with no route must not end the trials on all the others."""
    try:
        return controller.step(pose, rod)
    except NoRouteError:
        return rod


class _TheirTargets:
    """The same controllers, as a policy."""

    def __init__(self, controllers: _Controllers) -> None:
        self._source = controllers

    @property
    def finds_routes(self) -> bool:
        """Whether their `reset` takes `obstacles`, as that of `Controller` does."""
        return "obstacles" in inspect.signature(self._source.controllers[0].reset).parameters

    def reset(self, scene: Scene, goal: Array) -> None:
        self._scene = scene
        self._goal = goal
        for table in range(len(goal)):
            self._start(table)

    def set_run(self, run: Run) -> None:
        """Pass a new outline or table on to those that take one, as `Controller` does."""
        before, self._source.folder.run = self._source.folder.run, run
        for controller in self._source.controllers:
            if run.obj != before.obj and hasattr(controller, "set_outline"):
                controller.set_outline(run.obj.outline)
            if run.settings.table != before.settings.table and hasattr(controller, "set_table"):
                controller.set_table(run.settings.table)

    def set_goal(self, scene: Scene, goal: Array) -> None:
        """A controller that has no `set_goal` starts anew. Along a route, only one whose goal has changed is told."""
        if self.finds_routes and not np.array_equal(scene.obstacles, self._scene.obstacles):
            self.reset(scene, goal)
            return
        is_told = (goal != self._goal).any(axis=1) | (
            not scene.has_obstacles and not self._source.folder.run.settings.table
        )
        self._goal = goal
        for table in np.flatnonzero(is_told).tolist():
            controller = self._source.controllers[table]
            if hasattr(controller, "set_goal"):
                controller.set_goal(tuple(goal[table].tolist()))
            else:
                self._start(table)

    def _start(self, table: int) -> None:
        obstacles = unpadded(self._scene.obstacles[min(table, len(self._scene.obstacles) - 1)])
        given = {"obstacles": obstacles} if obstacles and self.finds_routes else {}
        self._source.controllers[table].reset(tuple(self._goal[table].tolist()), **given)

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        return np.array(self._source.targets)


@dataclass(frozen=True, kw_only=True)
class FactoryMethod(Method):
    """The controllers that `factory` makes stand for both `policy` and `estimator`, which are not used."""

    factory: Factory
    summary: str = "a user's own controller"

    def build(self, run: Run) -> tuple[Estimator, Policy]:
        controllers = _Controllers(self.factory, run)
        return controllers, _TheirTargets(controllers)

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return ()
