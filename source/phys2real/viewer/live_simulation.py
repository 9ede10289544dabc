"""What `train --view` and `eval --view` send to their live page."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from phys2real.control.registry import find_method
from phys2real.core.belief import Belief, Beliefs
from phys2real.core.text import counted
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.trials import Spectator, TableView, TrialView
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import unpadded
from phys2real.objects.model import load_object
from phys2real.runs.info import Phase
from phys2real.runs.run import Run
from phys2real.sim.environment import PushVecEnv
from phys2real.task.surroundings import Obstacle
from phys2real.viewer.live import MOST_SHOWN, LiveFeed
from phys2real.viewer.scene import MOST_UNCROWDED, Moment, ObjectState, SceneObject, Scenery, method_title, pushing_tip

CLIP_STEPS = 40
"""Training runs far faster than real time, so it sends this many steps, and no more until they have been played."""
MOST_TABLES = 4
"""The most trials of a few objects that are shown side by side. A crowd is shown alone, so its names can be read."""
TRAINING_INTRODUCTION = (
    "A policy is learning to push objects to their green goals. These are a few of its simulated environments, each "
    "with the pusher alone and no arm, for a few seconds at a time."
)
EVALUATION_INTRODUCTION = (
    "Each method in turn pushes each object to its goal, from the same starts. These are the evaluation's first "
    "simulated trials, side by side."
)


def show_training(feed: LiveFeed, run: Run, phase: Phase, env: PushVecEnv) -> None:
    """Wrap `env.step`, so that it sends a short clip of the first environments now and then.

    Args:
        feed: The feed of the live page.
        run: The run that is being trained.
        phase: The phase of training that `env` belongs to.
        env: The training environments.
    """
    sceneries = _training_sceneries(env, run.trained_folders)
    title = f"Training {run.name}: {phase.name}, {len(sceneries)} of {env.num_envs:,} environments."
    period = run.settings.period
    step = env.step
    steps_left = 0
    next_clip_at = 0.0

    def watched_step(actions: torch.Tensor) -> Any:
        nonlocal steps_left, next_clip_at
        if not steps_left and time.monotonic() >= next_clip_at:
            feed.begin(title, sceneries)
            steps_left = CLIP_STEPS
            next_clip_at = time.monotonic() + 0.7 * CLIP_STEPS * period
        if steps_left:
            seconds = (CLIP_STEPS - steps_left) * period
            state = env.state
            parts = state.truth.pose, state.rod, state.goal, state.truth.conditions.com
            moments = _moments([part[:MOST_SHOWN].cpu().numpy() for part in parts])
            feed.show(seconds, moments, f"{seconds:.1f} s of {CLIP_STEPS * period:g} s")
            steps_left -= 1
        return step(actions)

    env.step = watched_step


def _training_sceneries(env: PushVecEnv, folders: Sequence[Path]) -> list[Scenery]:
    """The sceneries of the first environments. An object that is in none of the `folders` is drawn as a prism."""
    by_outline = {load_object(folder).outline: folder for folder in folders}
    objects = list(itertools.islice(itertools.cycle(env.task.objects), min(env.num_envs, MOST_SHOWN)))
    radii = env.task.scene.pusher_radius.expand(env.num_envs)[: len(objects)].tolist()
    pushers = [env.task.settings.pusher.model_copy(update={"radius": radius}) for radius in radii]
    obstacles = env.task.scene.obstacles.expand(env.num_envs, -1, -1, -1)[: len(objects)].cpu().numpy()
    layouts = [[Obstacle.model_construct(polygon=polygon) for polygon in unpadded(padded)] for padded in obstacles]
    return [
        Scenery([SceneObject(obj, by_outline.get(obj.stored_outline))], pusher, layout, has_franka=len(objects) == 1)
        for obj, pusher, layout in zip(objects, pushers, layouts, strict=True)
    ]


def _moments(parts: Sequence[Array], beliefs: Beliefs | None = None) -> list[Moment]:
    """A moment for each of the first environments. `parts` are the true poses, pushers, goals and centres of mass."""
    rows = zip(*(part[:MOST_SHOWN].astype(float) for part in parts), strict=True)
    return [
        Moment([ObjectState(pose, goal, None if beliefs is None else beliefs.row(index), com)], pushing_tip(pusher))
        for index, (pose, pusher, goal, com) in enumerate(rows)
    ]


class _TableMoments:
    """Turns the views of a method's trials of several objects into moments. Each object keeps its last belief."""

    def __init__(self, sceneries: Sequence[Scenery], method: str) -> None:
        self._sceneries = sceneries
        self._is_scored = find_method(method).is_scored
        self._beliefs: dict[tuple[int, str], Belief] = {}

    def __call__(self, view: TableView) -> list[Moment]:
        moments = []
        for row, (scenery, move) in enumerate(zip(self._sceneries, view.moves, strict=False)):
            names = [each.name for each in scenery.objects]
            aims = {} if move is None else {move.name: move.goal}
            if move is not None and self._is_scored:
                self._beliefs[row, move.name] = move.controller.belief
            states = [
                each.state(pose, self._beliefs.get((row, each.name)), aims.get(each.name))
                for each, pose in zip(scenery.objects, view.poses[row], strict=True)
            ]
            moments.append(Moment(states, view.pusher[row], None if move is None else names.index(move.name)))
        return moments


def _evaluation_sceneries(evaluation: Evaluation, environments: int) -> list[Scenery]:
    """The sceneries of the first of this many trials that run together."""
    run = evaluation.run
    scenery = Scenery([SceneObject(run.obj, run.object_folder)], run.settings.pusher, table=run.surroundings.table)
    if not evaluation.objects:
        layouts = itertools.islice(itertools.cycle(evaluation.trials.layouts), min(environments, MOST_SHOWN))
        return [replace(scenery, obstacles=layout, has_franka=environments == 1) for layout in layouts]
    sceneries = []
    for scene in evaluation.scenes[: MOST_TABLES if len(evaluation.objects) <= MOST_UNCROWDED else 1]:
        objects = [
            SceneObject(own.obj, own.object_folder, name, scene.goals.get(name), own.settings.goal_yaw, tuple(com))
            for (name, own), com in zip(scene.runs.items(), scene.conditions.com.tolist(), strict=True)
        ]
        sceneries.append(replace(scenery, objects=objects, obstacles=run.surroundings.obstacles))
    return sceneries


@contextmanager
def show_evaluation(feed: LiveFeed, evaluation: Evaluation) -> Iterator[Spectator]:
    """Yield a spectator that sends a clip of each method's first trials, followed by its count of successes."""
    run = evaluation.run
    label = f" of {evaluation.label}" if evaluation.shown_label else ""
    shown_method: str | None = None
    is_first_part = True  # a method's trials may run in several parts, of which only the first is shown
    table_moments: _TableMoments | None = None

    def begin(view: TrialView | TableView, seconds: float) -> None:
        nonlocal table_moments
        sceneries = _evaluation_sceneries(evaluation, len(view.pusher))
        table_moments = _TableMoments(sceneries, view.method)
        trials = counted(evaluation.experiment.episodes * len(evaluation.experiment.scenarios), "trial")
        title = f"{method_title(view.method)}{label} on {evaluation.subject}. Shown here: {len(sceneries)} of {trials}."
        feed.begin(title, sceneries, 0.0 if evaluation.objects else seconds)  # an arrangement ends when it is done

    def conclude() -> None:
        if shown_method is not None:
            outcomes = evaluation.outcomes_of(shown_method)
            tally = f"{sum(each.success for each in outcomes):,} of {counted(len(outcomes), 'trial')}"
            feed.conclude(f"{shown_method}{label} on {evaluation.subject}: {tally} succeeded.")

    def show(view: TrialView | TableView) -> None:
        nonlocal shown_method, is_first_part
        seconds = evaluation.total_steps(view.method) * run.settings.period
        if view.step == 0:
            is_first_part = view.method != shown_method
            if is_first_part:
                conclude()
                shown_method = view.method
                begin(view, seconds)
        now = view.step * run.settings.period
        if is_first_part and isinstance(view, TableView):
            assert table_moments is not None
            feed.show(now, table_moments(view), f"{now:.1f} s")
        elif is_first_part and isinstance(view, TrialView):
            moments = _moments((view.true_pose, view.pusher, view.goal, view.true_com), view.beliefs)
            feed.show(now, moments, f"{now:.1f} s of {seconds:g} s")

    yield show
    conclude()
