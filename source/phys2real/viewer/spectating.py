"""What `train --view` and `eval --view` send to their page."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from phys2real.core.belief import Beliefs
from phys2real.core.text import counted
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.trials import TrialView
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import unpadded
from phys2real.objects.model import load_object
from phys2real.runs.info import Phase
from phys2real.runs.run import Run
from phys2real.sim.environment import PushVecEnv
from phys2real.task.surroundings import Obstacle
from phys2real.viewer.live import MOST_TABLES, LiveFeed
from phys2real.viewer.moments import Moment, Setting, method_title, pushing_tip

CLIP_STEPS = 40
"""Training is far faster than anyone can watch. So it sends this many steps, and no more until they are played."""
TRAINING_INTRODUCTION = (
    "A policy is learning to push objects to their green goals. These are a few of its simulated environments, each "
    "with the rod alone and no arm, for a few seconds at a time."
)
EVALUATION_INTRODUCTION = (
    "Each method in turn pushes the object to the green goal, from the same starts. These are the evaluation's first "
    "simulated trials, side by side."
)


def _settings(env: PushVecEnv, folders: Sequence[Path]) -> list[Setting]:
    """Those of the first tables. An object that is in none of the `folders` is drawn as a prism."""
    by_outline = {load_object(folder).outline: folder for folder in folders}
    objects = [env.task.objects[table % len(env.task.objects)] for table in range(min(env.num_envs, MOST_TABLES))]
    radii = env.task.scene.pusher_radius.expand(env.num_envs)[: len(objects)].tolist()
    pushers = [env.task.settings.pusher.model_copy(update={"radius": radius}) for radius in radii]
    obstacles = env.task.scene.obstacles.expand(env.num_envs, -1, -1, -1)[: len(objects)].cpu().numpy()
    return [
        Setting(
            obj, by_outline.get(obj.outline), pusher, [Obstacle.model_construct(polygon=each) for each in unpadded(own)]
        )
        for obj, pusher, own in zip(objects, pushers, obstacles, strict=True)
    ]


def _moments(parts: Sequence[Array], beliefs: Beliefs | None = None) -> list[Moment]:
    """Those of the first environments, from the `parts`: the true poses, the pushers, the goals and the true CoMs."""
    rows = zip(*(part[:MOST_TABLES].astype(float) for part in parts), strict=True)
    return [
        Moment(pose, pushing_tip(pusher), goal, None if beliefs is None else beliefs.row(index), com)
        for index, (pose, pusher, goal, com) in enumerate(rows)
    ]


def show_training(feed: LiveFeed, run: Run, phase: Phase, env: PushVecEnv) -> None:
    """Have the environment's steps shown, a clip at a time."""
    settings = _settings(env, run.trained_folders)
    period = run.settings.period
    step = env.step
    left = 0
    next_clip_at = 0.0

    def watched_step(actions: torch.Tensor) -> Any:
        nonlocal left, next_clip_at
        if not left and time.monotonic() >= next_clip_at:
            feed.begin(f"Training {run.name}: {phase.name}, {len(settings)} of {env.num_envs:,} tables.", settings)
            left = CLIP_STEPS
            next_clip_at = time.monotonic() + 0.7 * CLIP_STEPS * period
        if left:
            seconds = (CLIP_STEPS - left) * period
            state = env.state
            parts = state.truth.pose, state.rod, state.goal, state.truth.conditions.com
            moments = _moments([part[:MOST_TABLES].cpu().numpy() for part in parts])
            feed.show(seconds, moments, f"{seconds:.1f} s of {CLIP_STEPS * period:g} s")
            left -= 1
        return step(actions)

    env.step = watched_step


class EvaluationShow:
    """Sends an evaluation's first trials to a feed, as a clip for each method, with that method's success count."""

    def __init__(self, feed: LiveFeed, evaluation: Evaluation) -> None:
        self._feed = feed
        self._evaluation = evaluation
        self._method: str | None = None
        self._is_first_part = True

    def show(self, view: TrialView) -> None:
        """Show one step, as a `Spectator`. Of a method whose trials are run in parts, only the first part is shown."""
        evaluation = self._evaluation
        run = evaluation.run
        method, step = view.method, view.step
        seconds = evaluation.total_steps(method) * run.settings.period
        if step == 0:
            self._is_first_part = method != self._method
        if step == 0 and self._is_first_part:
            self.conclude()
            self._method = method
            layouts = itertools.islice(itertools.cycle(evaluation.layouts), min(len(view.goal), MOST_TABLES))
            setting = Setting(run.obj, run.object_folder, run.settings.pusher)
            settings = [replace(setting, obstacles=layout, table=run.settings.table) for layout in layouts]
            trials = counted(len(evaluation.layouts) * len(evaluation.cases), "trial")
            title = f"{self._subject(method_title(method))}. Shown here: {len(settings)} of {trials}."
            self._feed.begin(title, settings, seconds)
        if self._is_first_part:
            now = step * run.settings.period
            moments = _moments((view.true_pose, view.pusher, view.goal, view.true_com), view.beliefs)
            self._feed.show(now, moments, f"{now:.1f} s of {seconds:g} s")

    def conclude(self) -> None:
        """Say how the method that was shown last did, now that all its trials are over."""
        if self._method is not None:
            evaluation = self._evaluation
            outcomes = [each for case in evaluation.cases for each in evaluation.outcomes[case.name, self._method]]
            tally = f"{sum(each.success for each in outcomes):,} of {counted(len(outcomes), 'trial')}"
            self._feed.conclude(f"{self._subject(self._method)}: {tally} succeeded.")

    def _subject(self, method: str) -> str:
        label = self._evaluation.label
        return f"{method}{f' of {label}' * bool(label)} on {self._evaluation.run.obj.name}"
