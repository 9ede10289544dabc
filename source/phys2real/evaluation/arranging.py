"""Simulated trials of several objects: an `Arranger` for each scene, in the closed loop of `sim.rollout`.

A trial ends as soon as its arranger is done or stuck, something goes wrong, or its time is up. Its pusher then holds
still, which costs no physics, until the other trials of its world have ended too.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import shapely
import torch

from phys2real.control.arranging.arranger import Arranger
from phys2real.control.arranging.move import Move
from phys2real.control.registry import DEFAULT_METHOD, find_method
from phys2real.core.episode import FELL, NO_OBJECT, TOUCHED, Ending, Episode, ObjectTrack
from phys2real.core.errors import InputError
from phys2real.core.processes import start_warp_quietly
from phys2real.evaluation.outcomes import DONE, STRUCK, STUCK, TIME_LIMIT, Outcome, judge_arrangement
from phys2real.evaluation.scenes import TableScene
from phys2real.evaluation.trials import Spectator, TableView, WorldOpener, find_falls
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import Pose, Tolerance, to_base_frame, to_object_frame, within
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.runs.info import TrialEngine
from phys2real.sim.engines import open_world
from phys2real.sim.environment import sensor_model, servo_model
from phys2real.sim.rollout import RolloutStep, rollout
from phys2real.sim.sensors import Trail
from phys2real.sim.world import Motion, WorldSetup
from phys2real.task.state import Conditions

MOST_AT_ONCE = 128
"""The most trials in one world."""
BUMP = (0.005, 0.05)
"""An object that is not being pushed has been bumped once it has been touched, and has moved or turned by more than
this [m, rad]."""
_HELD_UP = 0.00025
"""A tip that is this far above its pushing height may be resting on something [m]."""


class ArrangedTrial(NamedTuple):
    """A finished trial of several objects."""

    outcome: Outcome
    episode: Episode
    """A row for each control step. Its last time is how long the whole trial took."""


def run_scenes(
    scenes: Sequence[TableScene],
    method: str = DEFAULT_METHOD,
    *,
    engine: TrialEngine | WorldOpener = "mujoco",
    seconds: float | None = None,
    tolerance: Tolerance | None = None,
    device: str = "cpu",
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    spectator: Spectator | None = None,
) -> list[ArrangedTrial]:
    """Run a trial of each scene, and return them in the same order. Success is by the tolerances of a scene's task.

    Scenes that have the same task and number of objects share a world, and one stream of the tracker's noise. So a
    scene always has the same physical parameters, but gives exactly the same trial only among the same other scenes.

    Args:
        scenes: The trials. Each may have its own objects.
        method: The name of the method that pushes each object.
        engine: `mujoco` or `isaaclab`, or a function that opens a world.
        seconds: A trial may take this long for each object that has a goal [s]. By default, the task's time limit.
        tolerance: How near its goal the arranger takes each object [m, rad]. By default, the task's tight tolerance.
        device: Where Isaac Lab runs.
        on_progress: Called at each control step with the number of goals that are settled, and their total.
        spectator: Shown the trials of each world at each control step.
    """
    start_warp_quietly()
    opener = partial(open_world, engine) if isinstance(engine, str) else engine
    finished: dict[int, ArrangedTrial] = {}
    total = sum(len(scene.goals) for scene in scenes)
    for indices in _sharing_a_world(scenes):
        settled = sum(len(scenes[index].goals) for index in finished)
        trials = [_Trial(scenes[index], method, seconds, tolerance) for index in indices]
        for number, step in enumerate(_run_together(trials, opener, device)):
            on_progress(settled + sum(trial.goals_settled for trial in trials), total)
            if spectator is not None:
                moves = [None if trial.ending else trial.arranger.move for trial in trials]
                spectator(TableView(method, number, step.truth.pose[:, -1], step.truth.pusher[:, -1], moves))
        finished |= {index: trial.result() for index, trial in zip(indices, trials, strict=True)}
    return [finished[index] for index in range(len(scenes))]


def _sharing_a_world(scenes: Sequence[TableScene]) -> Iterator[list[int]]:
    groups = defaultdict(list)
    for index, scene in enumerate(scenes):
        run = scene.first_run
        groups[len(scene.runs), run.settings.model_dump_json(), run.surroundings.table].append(index)
    for group in groups.values():
        yield from (group[first : first + MOST_AT_ONCE] for first in range(0, len(group), MOST_AT_ONCE))


def _run_together(trials: Sequence["_Trial"], opener: WorldOpener, device: str) -> Iterator[RolloutStep]:
    """Run the trials in one world until all have ended, and yield each control step."""
    scenes = [trial.scene for trial in trials]
    settings, table = scenes[0].first_run.settings, scenes[0].first_run.surroundings.table
    by_field = zip(*(vars(scene.conditions).values() for scene in scenes), strict=True)
    conditions = Conditions(*(torch.cat(parts) for parts in by_field))
    objects = [
        (run.obj, None if run.has_bare_outline else run.object_folder)
        for scene in scenes
        for run in scene.runs.values()
    ]
    layouts = [scene.first_run.surroundings.obstacles for scene in scenes]
    setup = WorldSetup.drawn(objects, settings, conditions, table, layouts, device)
    models = sensor_model(conditions), servo_model(conditions.rows(slice(None, None, len(scenes[0].runs))), settings)
    seed = np.random.SeedSequence(scenes[0].seed, spawn_key=(3,)).generate_state(1).item()

    def control(poses: Array, pusher: Array, trails: Sequence[Trail]) -> Array:
        return np.array([trial.choose_target(row, poses, pusher, trails) for row, trial in enumerate(trials)])

    with opener(setup._replace(pusher_start=np.array([scene.pusher_start for scene in scenes]))) as world:
        for step in rollout(world, control, *models, settings.period, seed):
            for row, trial in enumerate(trials):
                if trial.ending is None:
                    trial.record(row, step)
            yield step
            if all(trial.ending for trial in trials):
                return


class _Stop(NamedTuple):
    """Why a trial ended, the object that this concerns, and the arranger's own words."""

    reason: str
    culprit: str | None = None
    detail: str = ""


class _Trial:
    """One scene's arranger, and the record of what it does."""

    def __init__(self, scene: TableScene, method: str, seconds: float | None, tolerance: Tolerance | None) -> None:
        run = scene.first_run
        self.scene = scene
        self.arranger = Arranger(scene.runs, scene.priors_for(method), method, tolerance)
        self.ending: _Stop | None = None
        self._names = list(scene.runs)
        self._period = run.settings.period
        self._is_scored = find_method(method).is_scored
        for_each = (seconds or run.protocol.trial.seconds) + find_method(method).probing_seconds(run)
        self._steps = max(1, math.floor(for_each * len(scene.goals) / self._period + 1e-9))
        self._refusal: _Stop | None = None
        self._target = scene.pusher_start
        self._rows: dict[str, list[Array]] = defaultdict(list)
        self._moves: list[Move] = []
        self._first_rows: list[int] = []
        self._resting = np.array([scene.starts[name] for name in self._names], float)
        """(m, 3): where each object was when it was last allowed to move, or else just before it was first touched."""
        self._is_touched = np.zeros(len(self._names), bool)
        self._bumped: dict[str, None] = {}

    @property
    def goals_settled(self) -> int:
        """The number of goals that need no more work, as far as is known."""
        if self.ending:
            return len(self.scene.goals)
        return len({move.name for move in self._moves[:-1] if move.purpose == "goal"} & self.scene.goals.keys())

    def choose_target(self, row: int, poses: Array, pusher: Array, trails: Sequence[Trail]) -> Array:
        """The next target (3,) of this trial, which is number `row` in the arguments of a `ControlLaw`."""
        if self.ending is None:
            between = {
                name: np.column_stack([trail.age, trail.object_pose[row], trail.pusher[row]])
                for name, trail in zip(self._names, trails, strict=True)
            }
            try:
                if not self._rows:
                    self.arranger.reset(self.scene.goals)
                tracked = dict(zip(self._names, poses[row], strict=True))
                self._target = np.array(self.arranger.step(tracked, pusher[row], between))
            except InputError as error:
                self._refusal = _Stop(STUCK, getattr(error, "name", self._pushed_name), str(error))
        return self._target

    def record(self, row: int, step: RolloutStep) -> None:
        """Add a control step of the world in which this trial is number `row`, and end the trial if it is over."""
        truth = step.truth
        failure = self._find_failure(row, truth) if self._rows else None
        self._note_bumps(row, truth)
        move = self.arranger.move
        if move is not None and not (self._moves and move is self._moves[-1]):
            self._moves.append(move)
            self._first_rows.append(len(self._rows["pusher"]))
        belief = move.controller.belief if move is not None and self._is_scored else None
        values = {
            "tracked": step.tracked_pose[row, -1],
            "true": truth.pose[row, -1],
            "pusher": truth.pusher[row, -1],
            "target": step.target[row, :2],
            "pushed": NO_OBJECT if move is None else self._names.index(move.name),
            "belief": np.full((2, 2), np.nan) if belief is None else (belief.mean, belief.sigma),
        }
        for name, value in values.items():
            self._rows[name].append(np.array(value))
        self.ending = failure or self._refusal
        if self.ending is None and self.arranger.is_done:
            self.ending = _Stop(DONE)
        elif self.ending is None and len(self._rows["pusher"]) > self._steps:
            self.ending = _Stop(TIME_LIMIT, self._pushed_name)

    def result(self) -> ArrangedTrial:
        """The ended trial, judged by the true poses."""
        assert self.ending is not None
        run = self.scene.first_run
        rows = {name: np.array(values) for name, values in self._rows.items()}
        pushed = np.array(self._rows["pushed"], dtype=np.int64)
        t = self._period * np.arange(len(pushed))

        def of_pushed(poses: Array) -> Array:
            return np.where(pushed[:, None] == NO_OBJECT, np.nan, poses[np.arange(len(t)), pushed])

        goals: list[Pose] = [
            tuple(with_offset(np.array(move.goal), run.settings.twin.correction).tolist()) for move in self._moves
        ]
        episode = Episode(
            t=t,
            pose=of_pushed(rows["tracked"]),
            rod=rows["pusher"][:, :2],
            target=rows["target"],
            goal=goals[-1] if goals else None,
            earlier_goals=tuple((first - 1, goal) for first, goal in zip(self._first_rows[1:], goals, strict=False)),
            stop=Ending(float(t[-1]), self.ending.reason),
            belief=rows["belief"] if self._is_scored else None,
            true_pose=of_pushed(rows["true"]),
            obstacles=tuple(each.polygon for each in run.surroundings.obstacles),
            pusher_height=rows["pusher"][:, 2],
            objects=tuple(
                ObjectTrack(name, rows["tracked"][:, index], rows["true"][:, index])
                for index, name in enumerate(self._names)
            ),
            pushed=pushed,
        )
        outcome = judge_arrangement(episode, self.scene, self._steps * self._period, self.ending.culprit)
        outcome = replace(outcome, detail=self.ending.detail, moves=len(self._moves), bumped=tuple(self._bumped))
        return ArrangedTrial(outcome, episode)

    @property
    def _pushed_name(self) -> str | None:
        return self._moves[-1].name if self._moves else None

    def _note_bumps(self, row: int, truth: Motion) -> None:
        """Only a touch counts, since a scan that trembles on its colliders may walk by itself."""
        poses, met = truth.pose[row, -1], truth.contacts
        self._is_touched |= met is None or met.objects[row].any(axis=1) | met.pusher[row] | met.flange[row]
        allowed = (self._moves[-1].name, *self._moves[-1].may_touch) if self._moves else ()
        for index, name in enumerate(self._names):
            if name in allowed or not self._rows or not self._is_touched[index]:
                self._resting[index], self._is_touched[index] = poses[index], False
            elif not within(poses[index], self._resting[index], BUMP):
                self._bumped[name] = None

    def _find_failure(self, row: int, truth: Motion) -> _Stop | None:
        """What the engine reports, or else what the geometry shows, since some engines have no obstacles or edges."""
        found = [(cause, mask[row]) for cause, mask in truth.failures.items()]
        run = self.scene.first_run
        poses, path = truth.pose[row].swapaxes(0, 1), truth.pusher[row]
        objects = [each.obj for each in self.scene.runs.values()]
        found.append((FELL, find_falls(run.surroundings.table, self.scene.conditions.com.numpy(), poses)))
        if obstacles := run.surroundings.obstacles:
            solid = shapely.union_all([shapely.Polygon(each.polygon) for each in obstacles])
            swept = [
                shapely.polygons(to_base_frame(np.array(obj.footprint), own[:, None]))
                for obj, own in zip(objects, poses, strict=True)
            ]
            found.append((TOUCHED, shapely.intersects(solid, swept).any(axis=1)))
            found.append((TOUCHED, np.full(len(objects), self._arm_meets_obstacle(path))))
        if truth.contacts is not None:
            # The outline of an object that leans may cover the pusher's axis too, but it does not hold the tip up.
            is_under_tip = [
                is_touched
                and path[-1, 2] > TIP_CLEARANCE + _HELD_UP
                and shapely.contains_xy(shapely.Polygon(obj.outline), *to_object_frame(path[-1, :2], own[-1]))
                for obj, own, is_touched in zip(objects, poses, truth.contacts.pusher[row], strict=True)
            ]
            found.append((STRUCK, truth.contacts.flange[row] | is_under_tip))
        for cause, mask in found:
            if mask.any():
                return _Stop(cause, None if mask.all() and len(mask) > 1 else self._names[mask.argmax()])
        return None

    def _arm_meets_obstacle(self, path: Array) -> bool:
        """Whether the pusher, or the arm above it, meets an obstacle at any of the tip's positions (k, 3)."""
        run = self.scene.first_run
        pusher = run.settings.pusher
        for obstacle in run.surroundings.obstacles:
            gaps = shapely.distance(shapely.Polygon(obstacle.keep_out(pusher)), shapely.points(path[:, :2]))
            for x, y, z in path[(gaps <= pusher.radius) & (path[:, 2] < obstacle.top)]:
                above_tip = obstacle.model_copy(update={"height": obstacle.top - z + TIP_CLEARANCE})
                if shapely.Polygon(above_tip.keep_out(pusher)).distance(shapely.Point(x, y)) <= pusher.radius:
                    return True
        return False
