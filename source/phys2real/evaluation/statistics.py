"""From the traces of trials to the figures of a table."""

import math

import torch
from pydantic import Field
from scipy import stats
from torch import Tensor

from phys2real.estimation.belief import CONTRADICTION
from phys2real.evaluation.trials import Trace
from phys2real.files import Record
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import pose_error, within
from phys2real.intervals import wilson
from phys2real.methods.batch import Method
from phys2real.task.settings import SUCCESS_TOLERANCE, TIGHT_TOLERANCE

CONTACTS = 10
"""Estimates are scored at the step of this contact."""
CONTACT_MOTION = (0.001, math.radians(1))
"""A contact is a control step in which the object moved farther than this, or turned more."""
Z_90 = stats.norm.ppf(0.95)


class Result(Record):
    """One method on one case, in metres, radians and seconds. Intervals are 95%."""

    scenario: str
    method: str
    episodes: int
    successes: int
    success_rate: float
    success_interval: tuple[float, float]
    tight_successes: int
    tight_rate: float
    tight_interval: tuple[float, float]
    position_error: float
    """Mean, at the end of a trial; so is `yaw_error`."""
    yaw_error: float
    time: float
    """Mean time until first within the success tolerance. A trial that never gets there counts in full."""
    time_interval: tuple[float, float] | None
    com_episodes: int = 0
    """Trials that made `CONTACTS` contacts. The next two are measured on them, for methods that estimate."""
    com_error: float | None = None
    """Root mean square distance from the true CoM."""
    com_coverage: tuple[float, float] | None = None
    """How often the 90% interval held the truth, along x and along y."""
    final_com_error: tuple[float, float] | None = None
    """Root mean square, along x and along y, at the end of every trial; so is `final_com_coverage`."""
    final_com_coverage: tuple[float, float] | None = None
    contradictions: int | None = None
    """Trials that ended with the prior contradicted, if the method can tell."""
    time_against: dict[str, tuple[float, float, float]] = Field(default_factory=dict)
    """`time` over that of each baseline on the same trials, and that ratio's interval."""


def arrival_times(trace: Trace, period: float) -> Tensor:
    arrived = within(trace.pose, trace.goal[:, None], SUCCESS_TOLERANCE)
    return period * torch.where(arrived.any(dim=1), arrived.int().argmax(dim=1), arrived.shape[1] - 1).double()


def paired_ratio(times: Array, baseline: Array) -> tuple[float, float, float]:
    """The ratio of the means, and its 95% interval by the delta method."""
    ratio = times.mean() / baseline.mean()
    margin = stats.t.ppf(0.975, len(times) - 1) * stats.sem(times - ratio * baseline) / baseline.mean()
    return float(ratio), float(ratio - margin), float(ratio + margin)


def final_errors(trace: Trace) -> tuple[Tensor, Tensor]:
    return pose_error(trace.pose[:, -1], trace.goal)


def summarise(scenario: str, method: Method, trace: Trace, period: float) -> Result:
    episodes = len(trace.pose)
    successes = int(within(trace.pose[:, -1], trace.goal, SUCCESS_TOLERANCE).sum())
    tight = int(within(trace.pose[:, -1], trace.goal, TIGHT_TOLERANCE).sum())
    distance, angle = final_errors(trace)
    times = arrival_times(trace, period).numpy()
    margin = stats.t.ppf(0.975, episodes - 1) * stats.sem(times) if episodes > 1 else None
    result = Result(
        scenario=scenario,
        method=method,
        episodes=episodes,
        successes=successes,
        success_rate=successes / episodes,
        success_interval=wilson(successes, episodes),
        tight_successes=tight,
        tight_rate=tight / episodes,
        tight_interval=wilson(tight, episodes),
        position_error=distance.mean().item(),
        yaw_error=angle.mean().item(),
        time=times.mean(),
        time_interval=None if margin is None else (max(times.mean() - margin, 0.0), times.mean() + margin),
    )
    if method in ("privileged", "dr"):
        return result
    error, doubt = trace.belief[:, -1, 0] - trace.com, trace.doubt[:, -1]
    at_the_end = {
        "final_com_error": tuple(error.square().mean(dim=0).sqrt().tolist()),
        "final_com_coverage": tuple((error.abs() <= Z_90 * trace.belief[:, -1, 1]).double().mean(dim=0).tolist()),
        "contradictions": None if doubt.isnan().all() else int((doubt > CONTRADICTION).sum()),
    }
    result = result.model_copy(update=at_the_end)
    contacts = (~within(trace.pose[:, :-1], trace.pose[:, 1:], CONTACT_MOTION)).cumsum(dim=1)
    if not (enough := contacts[:, -1] >= CONTACTS).any():
        return result

    step = 1 + (contacts[enough] >= CONTACTS).int().argmax(dim=1)
    mean, sigma = trace.belief[enough.nonzero()[:, 0], step].unbind(dim=1)
    error = mean - trace.com[enough]
    estimation = {
        "com_episodes": len(error),
        "com_error": error.square().sum(dim=1).mean().sqrt().item(),
        "com_coverage": tuple((error.abs() <= Z_90 * sigma).double().mean(dim=0).tolist()),
    }
    return result.model_copy(update=estimation)
