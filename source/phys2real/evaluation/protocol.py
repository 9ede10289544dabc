"""The standard trial, and the cases that it is run on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from phys2real.control.run import Run
from phys2real.errors import InputError
from phys2real.estimation.belief import Belief
from phys2real.estimation.prior import require_on_object, shape_prior
from phys2real.objects.model import Point, PushObject
from phys2real.pushing.conditions import Conditions, Sampler

START = (0.5, 0.2)
GOAL = (0.5, -0.2, 0.0)
SECONDS = 40.0
START_YAWS = 8
ROD_FARTHEST = 0.08
"""The rod starts anywhere clear of the object, up to this far outside the circle around it [m]."""
RANDOM_CASE = "random"


@dataclass(frozen=True)
class Case:
    name: str
    com: Point | None
    """None draws each trial's CoM from the training distribution."""
    prior: Belief
    prior_source: str


def choose_cases(
    obj: PushObject,
    names: Sequence[str] = (),
    prior: Belief | None = None,
    prior_source: str = "",
    sweep_y: Sequence[float] = (),
) -> list[Case]:
    """The named cases, by default the object's own; with `prior` in place of theirs; once for each of `sweep_y`."""
    known = {
        scenario.name: Case(
            scenario.name, scenario.com, Belief(scenario.prior_mean, scenario.prior_sigma), scenario.prior_source
        )
        for scenario in obj.scenarios
    }
    names = names or list(known) or [RANDOM_CASE]
    known[RANDOM_CASE] = Case(RANDOM_CASE, None, shape_prior(obj), "none given, so the centroid at uniform density")
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{obj.name} has no scenario {unknown[0]!r}. Choose from: {', '.join(known)}.")

    cases = [known[name] for name in dict.fromkeys(names)]
    if prior is not None:
        cases = [replace(case, prior=prior, prior_source=prior_source) for case in cases]
    if sweep_y:
        cases = [
            Case(
                f"{case.name}, prior y {100 * y:+g} cm",
                case.com,
                Belief((case.prior.mean[0], y), case.prior.sigma),
                "the sweep",
            )
            for case in cases
            for y in dict.fromkeys(sweep_y)
        ]
    for case in cases:
        require_on_object(case.prior, obj)
    return cases


def standard_trials(run: Run, cases: Sequence[Case], episodes: int, seed: int) -> Conditions:
    """`episodes` rows for each case in turn. Cases differ only in the CoM; all else is drawn as in training."""
    # The spawn key keeps these draws apart from those of a training run with the same seed.
    stream = np.random.SeedSequence(seed, spawn_key=(1,)).generate_state(1).item()
    sampler = Sampler(run.obj, run.info.settings, torch.Generator().manual_seed(stream))
    trials = sampler.draw(episodes)
    trials.start[:, :2] = torch.tensor(START)
    trials.start[:, 2] = torch.arange(episodes) % START_YAWS * (math.tau / START_YAWS)
    trials.goal[:] = torch.tensor(GOAL)
    trials.rod_start = sampler.rod_beside(trials.start, ROD_FARTHEST)

    trials = trials.rows(torch.arange(episodes).repeat(len(cases)))
    for case, com in zip(cases, trials.com.split(episodes), strict=True):
        if case.com is not None:
            com[:] = torch.tensor(case.com)
    return trials
