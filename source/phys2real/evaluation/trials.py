"""Simulated trials: drawing their conditions, running a method through `sim.rollout`, and recording the episodes.

The methods run in a `BatchController`, the same code as in `Controller`. A trial ends early when its engine reports a
failure, or by two geometric rules that hold on every engine: nothing may touch an obstacle, and the object's centre of
mass must stay over the table. `evaluation.outcomes` then judges each episode.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import shapely
import torch
from torch import Tensor

from phys2real.control.batch import BatchController
from phys2real.control.registry import find_method
from phys2real.control.scenarios import Scenario
from phys2real.core.belief import Beliefs
from phys2real.core.episode import FELL, TOUCHED, Ending, Episode
from phys2real.evaluation.outcomes import TIME_LIMIT
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.runs.info import TrialEngine
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.engines import open_world
from phys2real.sim.environment import sensor_model, servo_model
from phys2real.sim.rollout import RolloutStep, pushing_one, rollout
from phys2real.sim.world import Motion, World, WorldSetup
from phys2real.task.sampling import Sampler
from phys2real.task.state import Conditions
from phys2real.task.surroundings import Layout, TablePolygon

if TYPE_CHECKING:
    from phys2real.control.arranging.move import Move

ROD_FARTHEST = 0.08
"""The pusher starts anywhere clear of the object, up to this far outside the circle around the object [m]."""
MOST_POSTERIORS = 4000
"""The most trials that run at once for a method that keeps a posterior. The filter holds about 0.6 MB for each."""


class TrialView(NamedTuple):
    """The state of n trials at one control step. Poses and positions are in the robot's base frame."""

    method: str
    step: int
    true_pose: Array
    """(n, 3)"""
    pusher: Array
    """(n, 2)"""
    goal: Array
    """(n, 3): the goal in force."""
    true_com: Array
    """(n, 2): the centre of mass, in the object's frame."""
    beliefs: Beliefs | None
    """The method's estimate of the centre of mass, if it makes one."""


class TableView(NamedTuple):
    """The true state of n trials of m objects at one control step, in the robot's base frame."""

    method: str
    step: int
    poses: Array
    """(n, m, 3)"""
    pusher: Array
    """(n, 3): the tip, with its height above the table."""
    moves: Sequence["Move | None"]
    """The move that each trial is making. Its controller has the belief."""


type Spectator = Callable[[TrialView | TableView], None]
type WorldOpener = Callable[[WorldSetup], AbstractContextManager[World]]
"""A function that opens a world other than the engines' own, such as a benchmark's."""


class Batch(NamedTuple):
    """One method's trials of one scenario."""

    scenario: Scenario
    method: str
    episodes: list[Episode]
    is_scored: bool
    """Whether the episodes' beliefs are estimates, which can be compared with the truth."""


def trial_sampler(run: ConfiguredRun, seed: int) -> Sampler:
    """The task's domain randomisation, on a random stream that is kept for trials."""
    # The spawn key keeps these draws apart from those of a training run with the same seed.
    stream = np.random.SeedSequence(seed, spawn_key=(1,)).generate_state(1).item()
    return Sampler(run.obj, run.settings, torch.Generator().manual_seed(stream))


def standard_trials(run: ConfiguredRun, scenarios: Sequence[Scenario], episodes: int, seed: int) -> Conditions:
    """Draw the conditions of an evaluation's trials.

    Args:
        run: The run, whose task gives the start, the goal and the ranges of the domain randomisation.
        scenarios: The loadings of the object. Their trials differ only in the centre of mass and the loads on the feet.
        episodes: The number of trials of each scenario.
        seed: Decides every draw.

    Returns:
        `episodes` rows for each scenario in turn.
    """
    sampler = trial_sampler(run, seed)
    trials = sampler.draw(episodes)
    if run.protocol.trial.random:
        trials.start = sampler.poses(episodes, run.settings.starts)  # none is put beside its goal on purpose
    else:
        trials.start[:] = torch.tensor([run.task.trial_start(index) for index in range(episodes)])
        trials.goal[:] = torch.tensor(run.task.trial_goal)
    trials.rod_start = sampler.rod_beside(trials.start, ROD_FARTHEST)

    trials = trials.rows(torch.arange(episodes).repeat(len(scenarios)))
    for scenario, com in zip(scenarios, trials.com.split(episodes), strict=True):
        if scenario.com is not None:
            com[:] = torch.tensor(scenario.com)
    trials.feet = torch.cat([trial_sampler(run, seed + 1).feet(com) for com in trials.com.split(episodes)])
    return trials


def run_trials(
    run: ConfiguredRun,
    scenarios: Sequence[Scenario],
    methods: Sequence[str],
    trials: Conditions,
    *,
    engine: TrialEngine | WorldOpener,
    steps: int,
    seed: int,
    device: str,
    on_step: Callable[[str], None] = lambda method: None,
    spectator: Spectator | None = None,
    layouts: Sequence[Layout] | None = None,
    sends_trails: bool = True,
    most_posteriors: int = MOST_POSTERIORS,
) -> Iterator[Batch]:
    """Run every method on the same trials, with the same noise, and yield a batch for each method and scenario.

    Args:
        run: The policy, the object and the task.
        scenarios: The loadings of the object, each with its prior.
        methods: The names of the methods.
        trials: The conditions, with the same number of rows for each scenario in turn.
        engine: An engine's name, or a function that opens a world.
        steps: The number of control steps for each goal. A trial's own goal is followed by the task's further ones,
            and a method that probes gets the time for that in addition.
        seed: Decides the tracker's noise.
        device: Where the planar kernel or Isaac Lab runs. MuJoCo always runs on the CPU.
        on_step: Called with the method's name after each control step, to show progress.
        spectator: Shown the trials at each control step.
        layouts: The obstacles of each row of `trials`. By default, they are the task's.
        sends_trails: Whether methods are also given the poses that were tracked between control steps.
        most_posteriors: If a method keeps a posterior, more trials than this are run in parts, to save memory.
    """
    count = len(trials.goal)
    layouts = [run.surroundings.obstacles] * count if layouts is None else layouts
    opener = partial(open_world, engine) if isinstance(engine, str) else engine
    priors = [scenario.prior for scenario in scenarios for _ in range(count // len(scenarios))]

    def run_rows(
        rows: Tensor, names: Sequence[str], seed: int, on_step: Callable[[str], None]
    ) -> Iterator[list[Batch]]:
        """Each method's batches, for the trials in `rows` (scenarios, trials of each)."""
        controllers = [BatchController(run, name) for name in names]
        indices = rows.flatten().tolist()
        own_trials, own_layouts = trials.rows(rows.flatten()), [layouts[index] for index in indices]
        prior = Beliefs.of(*(priors[index] for index in indices))
        setup = WorldSetup.drawn(
            [(run.obj, run.object_folder)], run.settings, own_trials, run.surroundings.table, own_layouts, device
        )
        models = sensor_model(own_trials), servo_model(own_trials, run.settings)
        with opener(setup) as world:
            while controllers:
                controller = controllers.pop(0)  # so that each one's memory is freed before the next needs its own
                is_given_truth = controller.method.prior == "truth"
                given = prior._replace(mean=_numpy(own_trials.com)) if is_given_truth else prior
                controller.reset(_numpy(own_trials.goal), given, own_layouts)
                world.reset()
                control = controller.step if sends_trails else partial(_step_without_trail, controller)
                loop = rollout(world, pushing_one(control), *models, run.settings.period, seed)
                episodes = _record(loop, run, setup, own_trials, controller, steps, on_step, spectator)
                by_scenario = zip(scenarios, itertools.batched(episodes, rows.shape[1]), strict=True)
                yield [
                    Batch(scenario, controller.name, list(own), controller.is_scored) for scenario, own in by_scenario
                ]

    all_rows = torch.arange(count).view(len(scenarios), -1)
    if count <= most_posteriors or not any(find_method(name).accumulates for name in methods):
        yield from itertools.chain.from_iterable(run_rows(all_rows, methods, seed, on_step))
        return

    parts = all_rows.split(max(1, most_posteriors // len(scenarios)), dim=1)
    is_due = itertools.cycle([True] + [False] * (len(parts) - 1))

    def on_part_step(method: str) -> None:
        if next(is_due):
            on_step(method)

    for method in methods:
        by_part = [
            batches
            for number, part in enumerate(parts)
            for batches in run_rows(part, [method], seed + number, on_part_step)
        ]
        for batches in zip(*by_part, strict=True):
            yield batches[0]._replace(episodes=[episode for batch in batches for episode in batch.episodes])


def _numpy(values: Tensor) -> Array:
    return values.cpu().numpy().copy()


def _step_without_trail(controller: BatchController, object_pose: Array, pusher: Array, _: object) -> Array:
    return controller.step(object_pose, pusher)


def _record(
    loop: Iterator[RolloutStep],
    run: ConfiguredRun,
    setup: WorldSetup,
    conditions: Conditions,
    controller: BatchController,
    steps_per_goal: int,
    on_step: Callable[[str], None],
    spectator: Spectator | None,
) -> list[Episode]:
    """Follow a rollout through each of the task's goals, and return each trial's episode up to its first failure."""
    settings = run.settings
    true_com = _numpy(conditions.com)
    count = len(true_com)
    goals = [_numpy(conditions.goal), *(np.tile(goal, (count, 1)) for goal in run.protocol.trial.then)]
    probing_steps = controller.method.probing_steps(run)
    *goal_changes, steps = (probing_steps + steps_per_goal * (1 + index) for index in range(len(goals)))
    goal = goals[0]
    touches = Touches(run.obj, settings.pusher, setup.layouts)
    rows: dict[str, list[Array]] = defaultdict(list)
    endings: dict[int, tuple[int, str]] = {}

    for step in range(steps + 1):
        if step in goal_changes:
            goal = goals[1 + goal_changes.index(step)]
            controller.set_goal(goal)
        truth, tracked_pose, target = next(loop)
        true_pose, pusher = truth.pose[:, -1, 0], truth.pusher[:, -1, :2]
        row = {"pose": tracked_pose[:, -1, 0], "rod": pusher, "target": target[:, :2], "true_pose": true_pose}
        for name, values in (row | _belief_columns(controller.beliefs)).items():
            rows[name].append(values.astype(np.float32))
        if spectator is not None:
            beliefs = controller.beliefs if controller.is_scored else None
            spectator(TrialView(controller.name, step, true_pose, pusher, goal, true_com, beliefs))
        if step > 0:
            by_geometry = (TOUCHED, touches.find(truth)), (FELL, find_falls(setup.table, true_com, truth.pose[:, :, 0]))
            for cause, has_failed in (*truth.failures.items(), *by_geometry):
                for trial in np.flatnonzero(has_failed).tolist():
                    endings.setdefault(trial, (step, cause))
            on_step(controller.name)

    # An estimator may give an optional part at some steps only, and then there is no series of it.
    series: dict[str, Any] = {name: np.stack(values, 1) for name, values in rows.items() if len(values) == steps + 1}
    t = settings.period * np.arange(steps + 1)
    tracked_goals = with_offset(np.stack(goals, axis=1), settings.twin.correction).tolist()
    episodes = []
    for trial in range(count):
        last, reason = endings.get(trial, (steps, TIME_LIMIT))
        *earlier, last_goal = map(tuple, tracked_goals[trial][: 1 + sum(change <= last for change in goal_changes)])
        episode = Episode(
            t=t[: last + 1],
            goal=last_goal,
            earlier_goals=tuple(zip(goal_changes, earlier, strict=False)),
            stop=Ending(float(t[last]), reason),
            true_com=true_com[trial],
            obstacles=tuple(each.polygon for each in setup.layouts[trial]),
            **{name: values[trial, : last + 1] for name, values in series.items()},
        )
        episodes.append(episode)
    return episodes


def _belief_columns(beliefs: Beliefs) -> dict[str, Array]:
    """The fields of `Episode` that these beliefs fill."""
    columns = {"belief": np.stack([beliefs.mean, beliefs.sigma], axis=1)}
    if beliefs.ensemble is not None:
        columns["ensemble"] = np.stack([beliefs.ensemble.mean, beliefs.ensemble.sigma], axis=1)
    if beliefs.doubt is not None:
        columns["doubt"] = np.asarray(beliefs.doubt)
    return columns


class Touches:
    """Finds where the object's footprint, the pusher or the arm above it meets an obstacle, by the true poses.

    Args:
        obj: The object.
        pusher: The pusher, which decides how far the arm must keep from a tall obstacle.
        layouts: The obstacles of each environment.
    """

    def __init__(self, obj: PushObject, pusher: Pusher, layouts: Sequence[Layout]) -> None:
        self._footprint = np.array(obj.footprint)
        self._pusher_radius = pusher.radius
        self._has_obstacles = np.array(list(map(bool, layouts)))
        solids = {
            layout: [
                shapely.union_all([shapely.Polygon(each.polygon) for each in layout]),
                shapely.union_all([shapely.Polygon(each.keep_out(pusher)) for each in layout]),
            ]
            for layout in set(layouts)
        }
        self._for_object, self._for_pusher = np.array([solids[layout] for layout in layouts])[self._has_obstacles].T
        shapely.prepare([self._for_object, self._for_pusher])

    def find(self, motion: Motion) -> np.ndarray:
        """A mask (n,) of the environments in which something touched an obstacle at any sample of the motion."""
        checked = self._has_obstacles
        has_touched = np.zeros_like(checked)
        if checked.any():
            footprints = shapely.polygons(to_base_frame(self._footprint, motion.pose[checked]))
            by_object = shapely.intersects(self._for_object[:, None], footprints).any(axis=1)
            gaps = shapely.distance(self._for_pusher, shapely.linestrings(motion.pusher[checked, :, :2]))
            has_touched[checked] = by_object | (gaps <= self._pusher_radius)
        return has_touched


def find_falls(table: TablePolygon, coms: Array, poses: Array) -> np.ndarray:
    """A mask (n,) of the objects whose true centre of mass passed the table's edge.

    Args:
        table: The table top in the robot's base frame. An empty one is endless.
        coms: (n, 2): each centre of mass, in the object's frame [m].
        poses: (n, k, 3): each object's true poses.
    """
    if not table:
        return np.zeros(len(coms), bool)
    points = to_base_frame(coms[:, None], poses)
    return ~shapely.contains_xy(shapely.Polygon(table), points[..., 0], points[..., 1]).all(axis=1)
