"""The simulation behind the demo's table: several objects in MuJoCo, which an `Arranger` takes to goals that may move.

Like `demo_simulation`, it runs `rollout` one sample at a time. Poses are (x, y, yaw) in the robot's base frame, in
metres and radians.
"""

import itertools
import json
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from phys2real.control.arranging.arranger import Arranger
from phys2real.core.belief import Belief
from phys2real.core.episode import DIVERGED, FELL, TOPPLED
from phys2real.core.errors import InputError
from phys2real.evaluation.scenes import TableScene, checked_priors
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, rotate
from phys2real.objects.model import ASSETS, built_in_objects
from phys2real.runs.objects import open_objects
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.mujoco_world import MujocoWorld
from phys2real.sim.rollout import RolloutStep, rollout
from phys2real.sim.sensors import Trail
from phys2real.sim.servo import ServoModel
from phys2real.sim.world import SimulatedObject, WorldSetup
from phys2real.task.file import read_changes
from phys2real.task.goals import Goal, Region, footprint_at
from phys2real.viewer.demo_simulation import COMMAND_LATENCY, KNOCK, ROD_FRICTION, TRACKER, TRACKING_LAG
from phys2real.viewer.scene import Moment, SceneObject, Scenery

LETTERS_TASK = ASSETS / "letters" / "task.toml"
"""The table that the demo shows unless it is given another."""
_LOSSES = {TOPPLED: "has toppled", FELL: "has fallen off the table", DIVERGED: "was thrown by the simulation"}
_KNOCK_ROOM = 0.02
"""A knocked object lands at least this far from everything else [m]."""
_PATH_POINTS = 240


class TableSimulation:
    """The objects of a task file, their goals, and the arranger that pushes them.

    Args:
        run: The policy, which must take any object.
        task: A task file with `[[objects]]`. It also gives the pusher, the table and the obstacles.
        push_anyway: Accept an object that the pusher would miss, hit with the wrist or tip over.
        seed: Decides the centres of mass, the tracker's noise and the knocks.

    Raises:
        InputError: The task cannot be used, as in `eval`. Having no plan is only a `problem`, since goals can move.
    """

    def __init__(self, run: ConfiguredRun, task: Path = LETTERS_TASK, push_anyway: bool = False, seed: int = 0) -> None:
        self.run = run = run.with_task(task)
        self.runs = open_objects(run)
        if not self.runs:
            raise InputError(f"{task} lists no [[objects]] to tidy. Add some, or leave out --task to push one object.")
        self.goals: dict[str, Goal] = run.protocol.object_goals
        priors = checked_priors(self.runs, push_anyway)
        self._start = TableScene(self.runs, run.protocol.object_starts(0), self.goals, seed, priors)
        self._other_keys = {key: value for key, value in read_changes(task).items() if key != "objects"}
        self._random = np.random.default_rng(seed)
        objects = []
        for name, own in self.runs.items():
            corners = np.array(own.obj.com_region)
            x, y = ((corners.mean(axis=0) + self._random.choice(corners)) / 2).tolist()
            objects.append(
                SceneObject(own.obj, own.object_folder, name, self.goals.get(name), run.settings.goal_yaw, (x, y))
            )
        self.scenery = Scenery(objects, run.settings.pusher, run.surroundings.obstacles, run.surroundings.table)
        self._time_owed = 0.0
        self._rollout: Iterator[RolloutStep]
        self.restart()

    @property
    def poses(self) -> dict[str, Array]:
        """Each object's true pose (3,), by its name."""
        return dict(zip(self.runs, self._world.pose[0], strict=True))

    @property
    def is_done(self) -> bool:
        """Whether the arranger has found every object where it should be."""
        return self._arranger.is_done

    def moment(self, goals: Mapping[str, Goal] | None = None) -> Moment:
        """What the page draws now. Any `goals` that are given are drawn in place of the present ones."""
        move = None if self.problem else self._arranger.move
        aims = {} if move is None else {move.name: move.goal}
        states = []
        for each, pose in zip(self.scenery.objects, self._world.pose[0], strict=True):
            name = each.name
            state = each.state(pose, self._beliefs.get(name), aims.get(name))
            if goals and name in goals:
                state = state._replace(goal=replace(each, goal=goals[name]).state(pose, None).goal)
            states.append(state)
        pushed = None if move is None else list(self.runs).index(move.name)
        route = None if move is None else move.controller.route
        return Moment(states, self._world.pusher[0], pushed, np.reshape(self._path, (-1, 3)), route)

    def place_of_goal(self, name: str) -> Pose:
        """The pose by which an object's goal is moved: a region's centre, or the start if there is no goal."""
        goal = self.goals.get(name, self._start.starts[name])
        x, y, yaw = (*(goal.polygon.centroid.coords[0] if isinstance(goal, Region) else goal), 0.0)[:3]
        return x, y, yaw

    def has_goal_yaw(self, name: str) -> bool:
        """Whether the object's goal can be turned, which a region and a position cannot."""
        goal = self.goals.get(name, self._start.starts[name])
        return not isinstance(goal, Region) and len(goal) == 3

    def moved_goals(self, name: str, place: Sequence[float]) -> dict[str, Goal]:
        """The goals that change if `place_of_goal` moves to this pose: the object's, and any that share its region."""
        goal = self.goals.get(name)
        if isinstance(goal, Region):
            shift = np.subtract(place[:2], self.place_of_goal(name)[:2])
            moved = Region(np.add(goal.corners, shift).round(4))
            return {other: moved for other, wanted in self.goals.items() if wanted == goal}
        x, y, yaw = round(place[0], 3), round(place[1], 3), round(math.remainder(place[2], math.tau), 5)
        return {name: (x, y, yaw) if self.has_goal_yaw(name) else (x, y)}

    def set_goals(self, changed: Mapping[str, Goal]) -> None:
        """Replace some goals. If one is out of reach or two overlap, raise `InputError` and change nothing."""
        goals = {**self.goals, **changed}
        self._arranger.reset(goals)
        self.goals = goals
        objects = [replace(each, goal=goals.get(each.name)) for each in self.scenery.objects]
        self.scenery = replace(self.scenery, objects=objects)
        self._refusal = ""

    @property
    def problem(self) -> str:
        """Why the pusher stands still though the table is not tidy, with the remedy; or an empty string."""
        return self._loss or self._refusal

    def restart(self) -> None:
        """Put every object back at its start, and forget what has been learned of it. The goals stay."""
        self._arranger = Arranger(self.runs, self._start.priors)
        self._arranger.reset(self.goals)
        self._beliefs: dict[str, Belief] = {}
        self._path: deque[Array] = deque(maxlen=_PATH_POINTS)
        self._open_world(self._start.starts, self._start.pusher_start)

    def knock(self, name: str) -> None:
        """Move an object at once to a free place nearby. Raises `InputError` if there is none."""
        poses, obj, (distance, angle) = self.poses, self.runs[name].obj, KNOCK
        taken = shapely.union_all(
            [footprint_at(self.runs[other].obj, pose) for other, pose in poses.items() if other != name]
            + [shapely.Polygon(each.polygon) for each in self.scenery.obstacles]
            + [shapely.Point(self._world.pusher[0, :2]).buffer(self.scenery.pusher.reach(obj.height))]
        )
        table = shapely.Polygon(self.scenery.table)
        for _ in range(100):
            x, y = poses[name][:2] + rotate(np.array([distance, 0.0]), self._random.uniform(0, math.tau))
            pose = (*self.run.settings.goal_area.nearest(x, y), poses[name][2] + self._random.uniform(-angle, angle))
            footprint = footprint_at(obj, pose)
            if not footprint.dwithin(taken, _KNOCK_ROOM) and (table.is_empty or table.covers(footprint)):
                self._open_world({**poses, name: pose}, self._world.pusher[0])
                return
        raise InputError(f"There is no room to knock {name} into. Try another object.")

    def advance(self, seconds: float) -> None:
        """Simulate this much time, with a control step whenever one is due. One that plans may take seconds."""
        samples, self._time_owed = divmod(self._time_owed + seconds, self._world.interval)
        for step in itertools.islice(self._rollout, int(samples)):
            tip = self._world.pusher[0]
            if not self._path or math.dist(tip, self._path[-1]) > 0.004:
                self._path.append(tip)
            for cause, words in _LOSSES.items():
                for name in itertools.compress(self.runs, step.truth.failures.get(cause, [()])[0]):
                    self._loss = f"{name} {words}, so the simulation has stopped. Start again."

    def as_task(self) -> str:
        """The text of the task file with the present goals. It names folders and priors by their full paths."""
        built_in = {folder.resolve(): name for name, folder in built_in_objects().items()}
        sections = ["\n".join(_toml_pairs(self._other_keys))] * bool(self._other_keys)
        for each in self.run.protocol.objects:
            folder, goal = Path(each.object).resolve(), self.goals.get(each.name)
            keys: dict[str, object] = {
                "name": each.name,
                "object": built_in.get(folder, str(folder)),
                "start": each.start,
            }
            keys |= {"region": goal.corners} if isinstance(goal, Region) else {"goal": goal}
            keys["prior"] = each.prior and str(Path(each.prior).resolve())
            sections.append("\n".join(["[[objects]]", *_toml_pairs(keys)]))
        return "\n\n".join(sections) + "\n"

    def _open_world(self, poses: Mapping[str, Any], tip: Array) -> None:
        """Begin a closed loop from rest, with the objects at these poses and the pusher's tip at this point (3,)."""
        settings = self.run.settings
        friction = float(np.mean(settings.randomisation.table_friction))
        objects = [
            SimulatedObject(each.obj, each.folder, tuple(poses[each.name]), each.obj.mass, com, friction, ROD_FRICTION)
            for each in self.scenery.objects
            if (com := each.true_com) is not None
        ]
        self._world = MujocoWorld(
            WorldSetup([objects], tip[None], settings, self.scenery.table, [self.scenery.obstacles])
        )
        self._target = tip
        self._loss = self._refusal = ""
        servo = ServoModel(COMMAND_LATENCY, TRACKING_LAG, settings.max_step)
        seed = int(self._random.integers(2**32))
        self._rollout = rollout(self._world, self._control, TRACKER, servo, settings.period, seed, stride=1)

    def _control(self, poses: Array, pusher: Array, trails: Sequence[Trail]) -> Array:
        """One step of the arranger, as `rollout` calls it. Without a plan, the pusher holds still until a change."""
        if self.problem:
            return self._target[None]
        between = {
            name: np.column_stack([trail.age, trail.object_pose[0], trail.pusher[0]])
            for name, trail in zip(self.runs, trails, strict=True)
        }
        last_move = self._arranger.move
        try:
            self._target = np.array(
                self._arranger.step(dict(zip(self.runs, poses[0], strict=True)), pusher[0], between)
            )
        except InputError as error:
            self._refusal = f"There is no plan, so the arm waits. {error}"
        if (move := self._arranger.move) is not None:
            self._beliefs[move.name] = move.controller.belief
        if move is not last_move:
            self._path.clear()
        return self._target[None]


def _toml_pairs(content: Mapping[str, Any]) -> list[str]:
    """`key = value` in TOML for each value that is not None. A section is written as an inline table."""

    def written(value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ", ".join(_toml_pairs(value)) + "}"
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(written, value)) + "]"
        return json.dumps(value, ensure_ascii=False)

    return [
        f"{key if re.fullmatch(r'\w+', key, re.ASCII) else written(key)} = {written(value)}"
        for key, value in content.items()
        if value is not None
    ]
