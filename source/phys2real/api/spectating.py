"""What `train --view` and `eval --view` send to their page."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from phys2real.engines.interface import PushVecEnv
from phys2real.estimation.belief import Belief, Beliefs
from phys2real.evaluation.evaluation import Evaluation
from phys2real.geometry.obstacles import unpadded
from phys2real.objects.model import load_object
from phys2real.runs.info import Phase
from phys2real.runs.run import Run
from phys2real.task.obstacles import Obstacle
from phys2real.viewer.live import MOST_TABLES, LiveFeed
from phys2real.viewer.moments import Moment, Setting, pushing_tip

CLIP_STEPS = 40
"""Training is far faster than anyone can watch. So it sends this many steps, and no more until they are played."""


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


def _moments(env: PushVecEnv, beliefs: Beliefs | None = None) -> list[Moment]:
    state = env.state
    parts = state.truth.pose, state.rod, state.goal, state.truth.conditions.com
    rows = torch.cat([part[:MOST_TABLES] for part in parts], dim=1).cpu().numpy().astype(float)
    moments = []
    for table, row in enumerate(rows):
        pose, rod, goal, com = np.split(row, (3, 5, 8))
        belief: Belief | None = None if beliefs is None else beliefs.row(table)
        moments.append(Moment(pose, pushing_tip(rod), goal, belief, com))
    return moments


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
            feed.begin(
                f"Training {run.name}: {phase.name}, {len(settings)} of {env.num_envs:,} tables. Simulated.", settings
            )
            left = CLIP_STEPS
            next_clip_at = time.monotonic() + 0.7 * CLIP_STEPS * period
        if left:
            feed.show((CLIP_STEPS - left) * period, _moments(env))
            left -= 1
        return step(actions)

    env.step = watched_step


def show_trials(
    feed: LiveFeed, evaluation: Evaluation, env: PushVecEnv, method: str, step: int, beliefs: Beliefs | None
) -> None:
    """Show a step of an evaluation's first trials."""
    run = evaluation.run
    if step == 0:
        tables = zip(_settings(env, [run.object_folder]), itertools.cycle(evaluation.layouts))
        settings = [replace(setting, obstacles=layout, table=run.settings.table) for setting, layout in tables]
        feed.begin(f"{run.obj.name}, {method}: {len(settings)} of {env.num_envs:,} trials. Simulated.", settings)
    feed.show(step * run.settings.period, _moments(env, beliefs))
