"""The conditions of a batch of standard trials.

Whether anything touched an obstacle in a simulated step, or the object fell off the table, by the true poses.

Either ends its trial, so neither engine has to model what would follow it.

The tracker of a simulated trial, which also reports between control steps, as a real one does.

Running trials: an engine supplies the tables, and the code behind `Controller` pushes on them.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
import torch
from torch import Tensor

from phys2real.control.batch import BatchController
from phys2real.control.cases import Case
from phys2real.control.registry import find_method
from phys2real.core.belief import Beliefs
from phys2real.core.episode import Ending, Episode
from phys2real.core.errors import Phys2RealError
from phys2real.estimation.pushes import Trail
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import to_base_frame, wrap
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.runs.info import Engine
from phys2real.runs.run import Run
from phys2real.sim.engines import open_engine
from phys2real.sim.environment import PushVecEnv
from phys2real.task.action import target_to_action
from phys2real.task.sampling import Sampler
from phys2real.task.settings import TaskSettings
from phys2real.task.state import Conditions
from phys2real.task.surroundings import Layout, TablePolygon

ROD_FARTHEST = 0.08
"""The rod starts anywhere clear of the object, up to this far outside the circle around it [m]."""


def trial_sampler(run: Run, seed: int) -> Sampler:
    # The spawn key keeps these draws apart from those of a training run with the same seed.
    stream = np.random.SeedSequence(seed, spawn_key=(1,)).generate_state(1).item()
    return Sampler(run.obj, run.settings, torch.Generator().manual_seed(stream))


def standard_trials(run: Run, cases: Sequence[Case], episodes: int, seed: int) -> Conditions:
    """`episodes` rows for each case in turn. Cases differ only in the CoM, and in the loads on the feet."""
    sampler = trial_sampler(run, seed)
    trials = sampler.draw(episodes)
    if run.settings.trial.random:
        trials.start = sampler.poses(episodes, run.settings.starts)  # none is put beside its goal on purpose
    else:
        trials.start[:] = torch.tensor([run.settings.trial_start(index) for index in range(episodes)])
        trials.goal[:] = torch.tensor(run.settings.trial_goal)
    trials.rod_start = sampler.rod_beside(trials.start, ROD_FARTHEST)

    trials = trials.rows(torch.arange(episodes).repeat(len(cases)))
    for case, com in zip(cases, trials.com.split(episodes), strict=True):
        if case.com is not None:
            com[:] = torch.tensor(case.com)
    trials.feet = torch.cat([trial_sampler(run, seed + 1).feet(com) for com in trials.com.split(episodes)])
    return trials


TOUCHED = "touched"
FELL = "fell"
"""Why such trials stopped."""


class Touches:
    """There is one of the `layouts` for each table."""

    def __init__(self, obj: PushObject, pusher: Pusher, layouts: Sequence[Layout]) -> None:
        self.layouts = layouts
        self._footprint = np.array(obj.footprint)
        self._rod_radius = pusher.radius
        self._has_any = np.array(list(map(bool, layouts)))
        solids = {
            layout: [
                shapely.union_all([shapely.Polygon(each.polygon) for each in layout]),
                shapely.union_all([shapely.Polygon(each.keep_out(pusher)) for each in layout]),
            ]
            for layout in set(layouts)
        }
        self._for_object, self._for_pusher = np.array([solids[layout] for layout in layouts]).T
        shapely.prepare([self._for_object, self._for_pusher])

    def find(self, trail: Array, is_checked: np.ndarray) -> np.ndarray:
        """The indices of the checked tables (n,) whose `trail` (n, k, 5), of the pose and the rod, touches."""
        tables = np.flatnonzero(is_checked & self._has_any)
        if len(tables) == 0:
            return tables
        outlines = shapely.polygons(to_base_frame(self._footprint, trail[tables, :, None, :3]))
        by_object = shapely.intersects(self._for_object[tables, None], outlines).any(axis=1)
        ways = shapely.linestrings(trail[tables, :, 3:])
        return tables[by_object | (shapely.distance(self._for_pusher[tables], ways) <= self._rod_radius)]


def find_falls(table: TablePolygon, coms: Array, trail: Array, is_checked: np.ndarray) -> np.ndarray:
    """The indices of the checked tables (n,) whose true centre of mass left the table's polygon along the `trail`.

    `coms` (n, 2) are in the object's frame, and `trail` is as in `Touches.find`.
    """
    if not table:
        return np.zeros(0, int)
    points = to_base_frame(coms[:, None], trail[..., :3])
    is_on_table = shapely.contains_xy(shapely.Polygon(table), points[..., 0], points[..., 1]).all(axis=1)
    return np.flatnonzero(is_checked & ~is_on_table)


class Tracker:
    """Reports each table's poses late, offset and noisy, as its `conditions` say.

    `true_trail` is the buffer of `PushVecEnv.watch`, and `period` the time between two steps [s].
    """

    def __init__(self, conditions: Conditions, period: float, true_trail: Tensor, seed: int) -> None:
        moments = true_trail.shape[1]
        position_noise = conditions.position_noise.numpy()
        self._true_trail = true_trail
        self._noise = np.column_stack([position_noise, position_noise, conditions.yaw_noise.numpy()])[:, None]
        self._offset = conditions.offset.numpy()[:, None]
        self._random = np.random.default_rng(seed)
        self._ages = period * np.arange(moments - 1, 0, -1) / moments
        self._earlier: Array = np.zeros((len(true_trail), moments, 3))
        # Each report shows a place among the true poses of the last two periods.
        places = np.arange(moments, 2 * moments) - conditions.pose_latency.numpy()[:, None] * moments / period
        self._before = places.astype(int).clip(0, 2 * moments - 2)[..., None]
        self._share = places[..., None] - self._before

    @property
    def true_trail(self) -> Array:
        """(n, k, 5): the true pose and the rod at even times in the last step."""
        return self._true_trail.cpu().numpy().astype(float)

    def read(self, pose: Array, rod: Array, is_new: np.ndarray) -> tuple[Array, Trail]:
        """The tracked poses (n, 3) at a control step, and all since the last, given the true `pose` and `rod` now.

        Tables on which an episode `is_new` (n,) have lain still until now.
        """
        trail = self.true_trail
        trail[is_new] = np.hstack([pose, rod])[is_new, None]
        self._earlier[is_new] = pose[is_new, None]
        poses = np.hstack([self._earlier, trail[..., :3]])
        self._earlier = trail[..., :3]

        before = np.take_along_axis(poses, self._before, axis=1)
        change = np.take_along_axis(poses, self._before + 1, axis=1) - before
        change[..., 2] = wrap(change[..., 2])
        late = before + self._share * change
        tracked = with_offset(late, self._offset) + self._noise * self._random.normal(size=late.shape)
        return tracked[:, -1], Trail(self._ages, tracked[:, :-1], trail[:, :-1, 3:])


TIME_LIMIT = "time_limit"
"""Why an episode stopped, if the engine did not end it early."""
MOST_POSTERIORS = 4000
"""The most trials at once for a method that keeps a posterior. The filter holds about 0.6 MB for each."""


type Spectator = Callable[[PushVecEnv, str, int, Beliefs | None], None]
"""At each step it is shown the tables, the method's name, the step's number, and the beliefs if the method has any."""


class Batch(NamedTuple):
    """One method's trials of one case."""

    case: Case
    method: str
    episodes: list[Episode]
    is_scored: bool
    """Whether the episodes' beliefs are estimates."""


def run_trials(
    run: Run,
    cases: Sequence[Case],
    methods: Sequence[str],
    trials: Conditions,
    *,
    engine: Engine,
    steps: int,
    seed: int,
    device: str,
    on_step: Callable[[str], None] = lambda method: None,
    spectator: Spectator | None = None,
    layouts: Sequence[Layout] | None = None,
) -> Iterator[Batch]:
    """Every method meets the same `trials`, which hold as many rows for each case in turn, and the same noise.

    A trial's own goal is followed by the further ones of the run's task, and each lasts for `steps`. A method that
    probes has the time for that besides. Each row has its own of the `layouts`, or else the task's obstacles.
    """
    count = len(trials.goal)
    layouts = [run.settings.obstacles] * count if layouts is None else layouts
    needs_parts = count > MOST_POSTERIORS and any(find_method(name).accumulates for name in methods)
    options: dict[str, Any] = {"engine": engine, "steps": steps, "device": device, "spectator": spectator}
    if not needs_parts:
        yield from _run_at_once(run, cases, methods, trials, layouts, seed=seed, on_step=on_step, **options)
        return

    rows = torch.arange(count).view(len(cases), -1)
    parts = rows.split(max(1, MOST_POSTERIORS // len(cases)), dim=1)
    is_due = itertools.cycle([True] + [False] * (len(parts) - 1))

    def on_part_step(method: str) -> None:
        if next(is_due):
            on_step(method)

    for method in methods:
        by_part = []
        for number, part in enumerate(parts):
            own = trials.rows(part.flatten()), [layouts[row] for row in part.flatten().tolist()]
            by_part.append(list(_run_at_once(run, cases, [method], *own, seed + number, on_part_step, **options)))
        for batches in zip(*by_part, strict=True):
            yield batches[0]._replace(episodes=[episode for batch in batches for episode in batch.episodes])


def _run_at_once(
    run: Run,
    cases: Sequence[Case],
    methods: Sequence[str],
    trials: Conditions,
    layouts: Sequence[Layout],
    seed: int,
    on_step: Callable[[str], None],
    engine: Engine,
    steps: int,
    device: str,
    spectator: Spectator | None,
) -> Iterator[Batch]:
    controllers = [BatchController(run, method) for method in methods]
    count = len(trials.goal)
    per_case = count // len(cases)
    prior = Beliefs.of(*(case.prior for case in cases for _ in range(per_case)))
    # Trials need no terms, so a run that was trained with a user's own is evaluated without importing them.
    plain = {"rewards": {}, "observations": TaskSettings().observations, "frame": "object", "goal_yaw": "exact"}
    world = run.settings.model_copy(update=plain)
    probing_steps = {each.name: each.method.probing_steps(run) for each in controllers}
    all_steps = steps * len(world.trial_goals) + max(probing_steps.values(), default=0)

    with open_engine(engine, run.object_folder, world, count, all_steps + 1, device, groups=()) as env:
        env.task.script = trials.to(device)
        true_trail = env.watch()
        while controllers:
            controller = controllers.pop(0)  # so that each one's memory is freed before the next needs its own
            env.task.seed(seed)
            env.reset()
            is_told_truth = controller.method.prior == "truth"
            told = prior._replace(mean=_numpy(trials.com)) if is_told_truth else prior
            controller.reset(_numpy(trials.goal), told, layouts)
            tracker = Tracker(trials, world.period, true_trail, seed)
            goal_ends = [
                probing_steps[controller.name] + steps * (1 + index) for index in range(len(world.trial_goals))
            ]
            touches = Touches(run.obj, world.pusher, layouts)
            episodes = _push(env, tracker, touches, controller, goal_ends, on_step, spectator)
            for index, case in enumerate(cases):
                of_case = episodes[index * per_case : (index + 1) * per_case]
                yield Batch(case, controller.name, of_case, controller.is_scored)


def _numpy(values: Tensor) -> Array:
    return values.cpu().numpy().copy()


def _push(
    env: PushVecEnv,
    tracker: Tracker,
    touches: Touches,
    controller: BatchController,
    goal_ends: list[int],
    on_step: Callable[[str], None],
    spectator: Spectator | None,
) -> list[Episode]:
    """`goal_ends` are the steps at which the time for each goal is up."""
    settings = env.task.settings
    true_com = _numpy(env.state.truth.conditions.com)
    goals = [_numpy(env.state.goal), *(np.tile(goal, (env.num_envs, 1)) for goal in settings.trial.then)]
    *changes, steps = goal_ends
    is_new = np.ones(env.num_envs, bool)
    rows: dict[str, list[Array]] = defaultdict(list)
    endings: dict[int, tuple[int, str]] = {}

    for step in range(steps + 1):
        state = env.state
        true_pose = _numpy(state.truth.pose)
        rod = _numpy(state.rod)
        pose, trail = tracker.read(true_pose, rod, is_new)
        if not (np.isfinite(pose).all() and np.isfinite(rod).all()):
            raise Phys2RealError("The simulation gave a pose that is not finite. Check the object's mass and size.")
        if step in changes:
            controller.set_goal(goals[1 + changes.index(step)])
        target = controller.step(pose, rod, trail)
        if spectator is not None:
            spectator(env, controller.name, step, controller.beliefs if controller.is_scored else None)
        row = {"pose": pose, "rod": rod, "target": target, "true_pose": true_pose}
        for name, values in (row | _belief_columns(controller.beliefs)).items():
            rows[name].append(values.astype(np.float32))
        if step == steps:
            break
        *_, dones, extras = env.step(target_to_action(state.rod.new_tensor(target), state))
        is_new = _numpy(dones) > 0
        for cause, has_failed in extras["failures"].items():
            for table in torch.nonzero(has_failed)[:, 0].tolist():
                endings.setdefault(table, (step, cause))  # the engine starts it again, but there is no second try
        for table in touches.find(tracker.true_trail, ~is_new).tolist():
            endings.setdefault(table, (step + 1, TOUCHED))
        for table in find_falls(settings.table, true_com, tracker.true_trail, ~is_new).tolist():
            endings.setdefault(table, (step + 1, FELL))
        on_step(controller.name)

    # An estimator may give an optional part at some steps only, and then there is no series of it.
    series = {name: np.stack(values, axis=1) for name, values in rows.items() if len(values) == steps + 1}
    t = settings.period * np.arange(steps + 1)
    tracked_goals = with_offset(np.stack(goals, axis=1), settings.correction).tolist()
    episodes = []
    for table in range(env.num_envs):
        last, reason = endings.get(table, (steps, TIME_LIMIT))
        *earlier, goal = map(tuple, tracked_goals[table][: 1 + sum(change <= last for change in changes)])
        episode = Episode(
            t=t[: last + 1],
            goal=goal,
            earlier_goals=tuple(zip(changes, earlier, strict=False)),
            stop=Ending(float(t[last]), reason),
            true_com=true_com[table],
            obstacles=tuple(each.polygon for each in touches.layouts[table]),
            **{name: values[table, : last + 1] for name, values in series.items()},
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
