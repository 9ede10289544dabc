"""`Arranger`: the interface through which a robot's program takes several objects to their goals.

It carries out a `Sequencer`'s moves. Each one has three phases: the pusher flies to its landing, pushes under the
move's `Controller`, and is released from the object.
"""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike

from phys2real.control.arranging.move import Move, MoveProgress
from phys2real.control.arranging.resting import RestingPose
from phys2real.control.arranging.sequencer import Sequencer
from phys2real.control.arranging.tabletop import Poses, StuckError
from phys2real.control.arranging.transit import Airspace
from phys2real.control.controller import configure_run
from phys2real.control.routing.planner import NoRouteError
from phys2real.core.belief import Belief, finite_numbers
from phys2real.core.episode import MAX_OBJECTS
from phys2real.core.errors import InputError
from phys2real.estimation.prior import read_prior
from phys2real.geometry.arrays import Array, Vector3
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import Pose, Tolerance, length, limit_length, to_base_frame
from phys2real.objects.model import flat_object
from phys2real.runs.compatibility import departures
from phys2real.runs.run import ConfiguredRun, GivenObject
from phys2real.task.scene import GoalYaw
from phys2real.task.settings import QUASI_STATIC_SPEED
from phys2real.task.surroundings import USUAL_HEIGHT, Obstacle

_log = logging.getLogger(__name__)

TOLERANCE = (0.02, 0.1)
"""How near to its goal pose `Arranger.load` takes each object by default [m, rad]."""
_DISTURBED = 0.01
"""A move is planned again if an object that it avoids has shifted this far [m]."""
_LANDED_WITHIN = 0.025
_GRAZE = 0.002
_SURE_AFTER = 10
"""This many readings settle whether an object is at its goal, however near to the limit it lies."""
_HIGHEST = 1.5
_SLOW_DESCENT = 0.03
"""Below this height the tip sinks no faster than by default, so that it does not overshoot into the table [m]."""


class Arranger:
    """Chooses the pusher's next target in 3D, so that it pushes several objects to their goals, one at a time.

    It chooses the order, parks an object that is in the way, parts objects that touch, and puts back one that has been
    disturbed. Poses are (x, y, yaw) in the robot's base frame, in metres and radians. Like `Controller`, it limits
    targets but not forces, and it cannot tell that a pose is stale.
    """

    _last_target: Array | None

    def __init__(
        self,
        runs: Mapping[str, ConfiguredRun],
        priors: Mapping[str, Belief] | None = None,
        method: str | None = None,
        tolerance: Tolerance | None = None,
    ) -> None:
        """Make an arranger for runs that are already open. Most programs call `load` instead.

        Args:
            runs: For each object's name, a run with that object. The runs agree on everything else.
            priors: Beliefs about the centres of mass, by name.
            method: A method's name, or `module:attribute`.
            tolerance: How near to its goal pose an object must be [m, rad]. By default, the task's `tight`.
        """
        self.sequencer = Sequencer(runs, priors, method, tolerance)
        self._has_goals = False
        self._start_over()

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str] | ConfiguredRun,
        objects: Mapping[str, GivenObject],
        prior: Mapping[str, Belief | str | Path] | None = None,
        method: str | None = None,
        *,
        task: str | Path | None = None,
        pusher: str | None = None,
        pusher_radius: float | None = None,
        workspace: ArrayLike | None = None,
        goal_yaw: GoalYaw | None = None,
        table: ArrayLike | None = None,
        push_anyway: bool = False,
        tolerance: Tolerance = TOLERANCE,
        speed: float | None = None,
        rate: float | None = None,
    ) -> "Arranger":
        """Open a run folder, or a shipped run by name, for several objects.

        Args:
            run: A folder, or a shipped run's name such as "any".
            objects: Every object on the table, by a name of your choice: its folder, its built-in name, or its outline.
                A bare outline counts as 5 cm high.
            prior: For any of those names, a belief about the centre of mass, or the path of a prior file.
            method: As in `Controller.load`.
            task: As in `Controller.load`. Its obstacles are never moved.
            pusher: As in `Controller.load`.
            pusher_radius: As in `Controller.load`.
            workspace: As in `Controller.load`. The lifted pusher stays in it too.
            goal_yaw: As in `Controller.load`.
            table: As in `Controller.load`.
            push_anyway: As in `Controller.load`.
            tolerance: How near to its goal pose each object must come [m, rad].
            speed: As in `Controller.load`. It holds for the lifted pusher too.
            rate: As in `Controller.load`.
        """
        if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
            raise InputError(f'objects must be a dict by name, such as {{"block": "tblock"}}, not {objects!r:.80}.')
        if not 1 <= len(objects) <= MAX_OBJECTS:
            raise InputError(f"There are {len(objects):,} objects to arrange. Give 1 to {MAX_OBJECTS}.")
        if not isinstance(prior, Mapping | None):
            raise InputError(f"prior must be a dict from an object's name to its Belief, not {prior!r:.80}.")
        opened = (run if isinstance(run, ConfiguredRun) else ConfiguredRun.open(run)).with_task(task)
        opened = opened.with_pace(speed, rate)
        runs = {}
        for name, given in objects.items():
            try:
                runs[name] = configure_run(
                    opened, None, given, pusher, pusher_radius, workspace, goal_yaw, table, push_anyway
                )
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            if runs[name].has_bare_outline:
                bare = runs[name].obj
                runs[name] = replace(runs[name], pushed=flat_object(name, bare.outline, USUAL_HEIGHT, bare.mass))
        for departure in dict.fromkeys(each for configured in runs.values() for each in departures(configured)):
            _log.warning("Warning: %s", departure)
        priors = {
            name: read_prior(Path(given), runs[name].obj) if isinstance(given, str | Path) and name in runs else given
            for name, given in (prior or {}).items()
        }
        return cls(runs, priors, method, tolerance)  # type: ignore[arg-type]

    @property
    def period(self) -> float:
        """The time between calls of `step` [s]."""
        return self._run.settings.period

    @property
    def beliefs(self) -> dict[str, Belief]:
        """Each object's present belief about its centre of mass, in its own frame. They outlast `reset`."""
        return self.sequencer.beliefs

    @property
    def _run(self) -> ConfiguredRun:
        return next(iter(self.sequencer.runs.values()))

    def reset(self, goals: Mapping[str, Any]) -> None:
        """Take new goals: for any of the objects' names, a pose, a position (x, y), or a `Region`.

        An object without a goal stays where the next `step` finds it, and is put back if it is moved. If it lies on
        another's goal, it is pushed aside.

        Raises:
            InputError: A name is unknown, or a goal is unreachable, or two goals overlap. Nothing has changed.
        """
        self.sequencer.reset(goals)
        self._has_goals = True
        self._start_over()

    def step(
        self,
        object_poses: Mapping[str, Sequence[float] | Array],
        pusher_xyz: Sequence[float] | Array,
        between: Mapping[str, ArrayLike] | None = None,
    ) -> Vector3:
        """Return the pusher's next target (x, y, z). Move the pusher there in a straight line over the next period.

        A call that plans takes up to a few seconds, so the pusher must stop at its last target meanwhile.

        Args:
            object_poses: Every object's tracked pose, by its name.
            pusher_xyz: The position of the pusher's tip, where z is its height above the table.
            between: For any of the objects, the readings since the last call, as `Controller.step` takes them.

        Raises:
            InputError: An argument is unusable, an object has no pose, or no plan takes every object to its goal.
                Hold the pusher still. A later call carries on if the cause is gone.
        """
        if not self._has_goals:
            raise InputError("There are no goals yet. Call reset(goals) before step.")
        poses = self.sequencer.read_poses(object_poses)
        pusher = self._read_pusher(pusher_xyz)
        if not isinstance(between, Mapping | None):
            raise InputError(f"between must be a dict from an object's name to its rows, not {between!r:.80}.")
        self._observe(poses)
        target = self._target(poses, pusher, between or {})
        if self._run.is_paced and self._push is None:
            target = self._paced_flight(pusher, target)
        self._last_target = target
        x, y, z = target.tolist()
        return x, y, z

    def _paced_flight(self, pusher: Array, wanted: Array) -> Array:
        """The target (3,) that is one step from the last one, which the pusher trails. It comes down slowly."""
        run, step = self._run, self._run.settings.max_step
        last = pusher if self._last_target is None else self._last_target
        start = last if math.dist(last, pusher) <= run.greatest_lead(step) * (1 + 1e-6) else pusher
        if wanted[2] < min(start[2], _SLOW_DESCENT):
            step = min(step, QUASI_STATIC_SPEED * self.period)
        return start + limit_length(wanted - start, step)

    def _start_over(self) -> None:
        self.move: Move | None = None
        """The move that is under way, if there is one."""
        self.is_done = False
        """Whether every object was surely where it should be at the last `step`."""
        self._resting: dict[str, RestingPose] = {}
        self._push: MoveProgress | None = None
        self._released: str | None = None
        """The object that the pusher has been told to leave since the last step."""
        self._rest: Array | None = None
        self._last_target = None
        self._has_moved = False
        self._was_interrupted = False
        """Whether the last move was ended because another object shifted."""

    def _read_pusher(self, given: Sequence[float] | Array) -> Array:
        x, y, z = finite_numbers(given, "pusher_xyz", "x", "y", "z")
        workspace = self._run.workspace
        if not workspace.contains(x, y, tolerance=self._run.stroke):
            raise InputError(
                f"The pusher at ({x:g}, {y:g}) is more than a step outside the workspace. "
                f"First move it to {workspace.describe()}."
            )
        if not -0.02 <= z <= _HIGHEST:
            raise InputError(f"The pusher's z is {z:g}. Give the tip's height above the table, in metres.")
        return np.array([x, y, z])

    def _observe(self, poses: Poses) -> None:
        ranges = self._run.settings.randomisation
        pushed = self.move.name if self.move is not None and self._push is not None else self._released
        for name, pose in poses.items():
            if name not in self._resting:
                self._resting[name] = RestingPose((ranges.position_noise[1], ranges.yaw_noise[1]))
            self._resting[name].add(pose, is_pushed=name == pushed)
        self._released = None

    @property
    def _at_rest(self) -> dict[str, Pose]:
        return {name: resting.mean for name, resting in self._resting.items()}

    def _target(self, poses: Poses, pusher: Array, between: Mapping[str, ArrayLike]) -> Array:
        move = self.move
        if move is not None and self._is_disturbed(move):
            if self._push is not None:
                return self._release(move, pusher, is_interrupted=True)
            self._was_interrupted = True
            self._next_move(pusher)
        elif move is not None and self._push is not None and self._push.is_over(poses[move.name]):
            return self._release(move, pusher)
        elif move is None:
            self._next_move(pusher)

        move = self.move
        if move is None:
            return self._wait(pusher)
        self._has_moved = True
        if not self._is_down(move, pusher):
            self._push = None
        elif self._push is None and math.dist(pusher[:2], move.landing) < _LANDED_WITHIN:
            self._push = MoveProgress(move)
        if self._push is None:
            return self._fly(move, pusher)
        try:
            x, y = move.controller.step(poses[move.name], pusher[:2], between.get(move.name))
        except NoRouteError:
            return self._release(move, pusher)
        if move.may_touch and self._meets_neighbour(move, pusher[:2], np.array([x, y])):
            return self._release(move, pusher)
        change = np.array([x, y, self._run.tip_clearance]) - pusher
        # At another pace than the trained one, the controller measures its step from its last target.
        return pusher + (change if self._run.is_paced else limit_length(change, self._run.settings.max_step))

    def _meets_neighbour(self, move: Move, pusher: Array, target: Array) -> bool:
        """Whether the pusher would run into a neighbour, which a parting move's controller knows only in part."""
        way, radius = shapely.LineString([pusher, target]), self._run.settings.pusher.radius
        neighbours = [shapely.Polygon(self._body(name).polygon) for name in move.may_touch]
        return any(
            way.distance(each) < min(radius, each.distance(shapely.Point(pusher))) - _GRAZE for each in neighbours
        )

    def _next_move(self, pusher: Array) -> None:
        was_interrupted, self._was_interrupted = self._was_interrupted, False
        self.move = self._push = None
        self.is_done = False
        self._planned_among = self._at_rest
        self.move = self.sequencer.next_move(self._planned_among, pusher[:2], was_interrupted)
        if self.move is not None:
            self._rest = None

    def _is_disturbed(self, move: Move) -> bool:
        """Whether an object has shifted that the move takes to be at rest."""
        for name, pose in self._at_rest.items():
            if self._push is None or name not in (move.name, *move.may_touch):
                corners = np.array(self.sequencer.runs[name].obj.footprint)
                shift = to_base_frame(corners, np.array(pose)) - to_base_frame(
                    corners, np.array(self._planned_among[name])
                )
                if length(shift).max() > _DISTURBED:
                    return True
        return False

    def _is_down(self, move: Move, pusher: Array) -> bool:
        """Whether the tip is low enough to push. It may still be sinking, or never get quite there."""
        height = self.sequencer.runs[move.name].obj.height
        return bool(pusher[2] <= self._run.tip_clearance + np.clip(height / 2, 0.004, 0.012))

    def _fly(self, move: Move, pusher: Array) -> Array:
        airspace = self._airspace(move.name)
        if not airspace.is_clear(move.landing) and self._planned_among != self._at_rest:
            self._was_interrupted = True
            self._next_move(pusher)
            return self._wait(pusher) if self.move is None else self._fly(self.move, pusher)
        target = airspace.towards(pusher, move.landing)
        if target is None:
            raise StuckError(
                f"{move.name} is stuck: a tall obstacle keeps the arm from getting to it. Move one of them.", move.name
            )
        return target

    def _release(self, move: Move, pusher: Array, is_interrupted: bool = False) -> Array:
        self._was_interrupted = is_interrupted
        self.move = self._push = None
        self._released = move.name
        return self._airspace(move.name).release(pusher)

    def _wait(self, pusher: Array) -> Array:
        """Rise clear of the objects and stay there. A pusher that has had nothing to do stays where it is."""
        self.is_done = all(map(self._is_surely_met, self._resting))
        if self._rest is None or math.dist(self._rest[:2], pusher[:2]) > _DISTURBED:
            airspace = self._airspace(None)
            if self._has_moved and pusher[2] < self._run.tip_clearance + 0.005:
                return airspace.release(pusher)
            self._rest = airspace.rest_above(pusher) if self._has_moved else pusher
        return pusher + limit_length(self._rest - pusher, self._run.settings.max_step * (1 - 1e-6))

    def _is_surely_met(self, name: str) -> bool:
        resting = self._resting[name]
        if resting.count >= _SURE_AFTER:
            return True
        position, yaw = 2.5 * resting.noise / math.sqrt(resting.count)
        errors = np.vstack([np.diag([position, position, yaw]), -np.diag([position, position, yaw])])
        return all(self.sequencer.is_met(name, resting.mean + error) for error in errors)

    def _body(self, name: str) -> Obstacle:
        """An object where it rests, as a prism."""
        run = self.sequencer.runs[name]
        pose = without_offset(np.array(self._resting[name].mean), run.settings.twin.correction)
        corners = tuple(map(tuple, to_base_frame(np.array(run.obj.footprint), pose).tolist()))
        return Obstacle.model_construct(polygon=corners, height=run.obj.height)

    def _airspace(self, pushed: str | None) -> Airspace:
        bodies = {name: self._body(name) for name in self._resting}
        everything = [*self._run.surroundings.obstacles, *bodies.values()]
        return Airspace(self._run, everything, None if pushed is None else bodies[pushed])
