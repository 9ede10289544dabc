"""The conditions of a batch of standard trials."""

from collections.abc import Sequence

import numpy as np
import torch

from phys2real.control.cases import Case
from phys2real.runs.run import Run
from phys2real.task.sampling import Sampler
from phys2real.task.state import Conditions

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
