"""What `train --view` and `eval --view` send to their live page."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from phys2real.core.belief import Beliefs
from phys2real.core.text import counted
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.trials import Spectator, TrialView
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import unpadded
from phys2real.objects.model import load_object
from phys2real.runs.info import Phase
from phys2real.runs.run import Run
from phys2real.sim.environment import PushVecEnv
from phys2real.task.surroundings import Obstacle
from phys2real.viewer.live import MOST_SHOWN, LiveFeed
from phys2real.viewer.scene import Moment, Scenery, method_title, pushing_tip

CLIP_STEPS = 40
"""Training runs far faster than real time, so it sends this many steps, and no more until they have been played."""
TRAINING_INTRODUCTION = (
    "A policy is learning to push objects to their green goals. These are a few of its simulated environments, each "
    "with the pusher alone and no arm, for a few seconds at a time."
)
EVALUATION_INTRODUCTION = (
    "Each method in turn pushes the object to the green goal, from the same starts. These are the evaluation's first "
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
        Scenery(obj, by_outline.get(obj.stored_outline), pusher, layout)
        for obj, pusher, layout in zip(objects, pushers, layouts, strict=True)
    ]


def _moments(parts: Sequence[Array], beliefs: Beliefs | None = None) -> list[Moment]:
    """A moment for each of the first environments. `parts` are the true poses, pushers, goals and centres of mass."""
    rows = zip(*(part[:MOST_SHOWN].astype(float) for part in parts), strict=True)
    return [
        Moment(pose, pushing_tip(pusher), goal, None if beliefs is None else beliefs.row(index), com)
        for index, (pose, pusher, goal, com) in enumerate(rows)
    ]


@contextmanager
def show_evaluation(feed: LiveFeed, evaluation: Evaluation) -> Iterator[Spectator]:
    """Yield a spectator that sends a clip of each method's first trials, followed by its count of successes."""
    run = evaluation.run
    label = f" of {evaluation.label}" if evaluation.shown_label else ""
    shown_method: str | None = None
    is_first_part = True  # a method's trials may run in several parts, of which only the first is shown

    def begin(method: str, environments: int, seconds: float) -> None:
        layouts = itertools.islice(itertools.cycle(evaluation.trials.layouts), min(environments, MOST_SHOWN))
        scenery = Scenery(run.obj, run.object_folder, run.settings.pusher, table=run.surroundings.table)
        sceneries = [replace(scenery, obstacles=layout) for layout in layouts]
        trials = counted(evaluation.experiment.episodes * len(evaluation.experiment.scenarios), "trial")
        title = f"{method_title(method)}{label} on {run.obj.name}. Shown here: {len(sceneries)} of {trials}."
        feed.begin(title, sceneries, seconds)

    def conclude() -> None:
        if shown_method is not None:
            outcomes = evaluation.outcomes_of(shown_method)
            tally = f"{sum(each.success for each in outcomes):,} of {counted(len(outcomes), 'trial')}"
            feed.conclude(f"{shown_method}{label} on {run.obj.name}: {tally} succeeded.")

    def show(view: TrialView) -> None:
        nonlocal shown_method, is_first_part
        seconds = evaluation.total_steps(view.method) * run.settings.period
        if view.step == 0:
            is_first_part = view.method != shown_method
            if is_first_part:
                conclude()
                shown_method = view.method
                begin(view.method, len(view.goal), seconds)
        if is_first_part:
            now = view.step * run.settings.period
            moments = _moments((view.true_pose, view.pusher, view.goal, view.true_com), view.beliefs)
            feed.show(now, moments, f"{now:.1f} s of {seconds:g} s")

    yield show
    conclude()
