"""Identifying how the arm follows its targets, from a log's targets and rod positions.

The model is that of `sim.servo`. After a pure delay, a set point ramps to each target in one control period, at no more
than a top speed. The rod follows the set point as a first-order lag. Delay, lag and top speed are found by a grid
search under a Cauchy loss.

`sim.servo` steps one period at a time. Here a whole log's response is one linear filter for each lag, and a delay is
only a shift in time, which makes the 6,000 combinations of the grid affordable.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import signal

from phys2real.core.episode import Episode, RodPath, monotonic_clock, rows_before_holes
from phys2real.estimation.system_id.measurement import Estimate
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import dot

MISSED = 0.012
"""A target counts as missed if the rod is farther than this from the model's prediction [m]."""
_TICK = 0.01
"""The model's time step [s]."""
_DELAYS = np.arange(0.0, 0.61, 0.01)
_LAGS = np.array([0.005, 0.02, 0.035, 0.05, 0.07, 0.09, 0.12, 0.15, 0.19, 0.24, 0.3, 0.38, 0.48, 0.6])
_SPEED_SHARES = np.array([1.0, 0.85, 0.72, 0.6, 0.5, 0.4, 0.3])
"""The speed limits that are tried, as shares of the trained top speed. The first stands for no limit."""
_LEAST_STEPS = 6
_MOST_ROWS = 1500
_LONGEST_SECONDS = 3600.0
_RECOVERY_SECONDS = 1.5
"""Where rows are missing, the unknown targets in them still affect the rod for this long afterwards [s]."""


@dataclass(frozen=True)
class ServoFit:
    """The timing of the control loop and the arm. Times are in seconds."""

    latency: Estimate
    """The time from an observation until the arm acts on its target."""
    lag: Estimate
    """The time constant with which the rod follows its set point."""
    response: Estimate
    """The sum of `latency` and `lag`. Even a log with one row for each control step determines it."""
    spread: float
    """The standard deviation of `response` from step to step."""
    period: float
    jitter: float
    """The standard deviation of the control period, less the part that the log's sampling explains."""
    top_speed: float
    """The rod's speed limit [m/s], up to the trained top speed."""
    missed: float
    """The share of the targets that the rod missed."""
    first_step: float
    first_miss: float
    """The times at which the first target, and the first missed target, were sent."""


class _StepErrors(NamedTuple):
    """The rod's residuals from the model, with an entry for each control step."""

    t: Array
    lateness: Array
    """How much later than the model the rod moved [s]."""
    weight: Array
    """The least-squares weight of `lateness`: the sum of the rod's squared speeds in the step."""
    farthest: Array
    """The largest distance between the rod and the model [m]."""


def _compared_rows(episode: Episode, clock: Array, first_step: float) -> np.ndarray:
    """The indices of the rows in which the rod is compared with the model."""
    stop = episode.stop.time - episode.t.min() if episode.stop else np.inf
    is_kept = (clock >= first_step) & (clock <= min(_LONGEST_SECONDS, stop))
    for hole_end in clock[rows_before_holes(episode) + 1]:
        is_kept &= (clock < hole_end) | (clock > hole_end + _RECOVERY_SECONDS)
    rows = np.flatnonzero(is_kept)
    _, one_each_40_ms = np.unique(clock[rows] // 0.04, return_index=True)
    rows = rows[one_each_40_ms]
    return rows[:: 1 + len(rows) // _MOST_ROWS]


def _holds_last_target(rod: Array, targets: Array, rows: np.ndarray) -> bool:
    """Whether each of these rows holds the target that led to it, and not the one that was chosen in it."""
    to_this_row = np.linalg.norm(targets[:-1] - rod[rows[:-1]], axis=1)
    to_next_row = np.linalg.norm(targets[:-1] - rod[rows[:-1] + 1], axis=1)
    return bool(np.mean(to_this_row) < 0.7 * np.mean(to_next_row))


class _Steps:
    """One episode's control steps, and the rod's logged response to them."""

    def __init__(self, episode: Episode, targets: Array) -> None:
        clock = monotonic_clock(episode)
        rows = np.flatnonzero(np.isfinite(targets).all(axis=1))
        rows = rows[np.diff(targets[rows], axis=0, prepend=np.nan).any(axis=1)]
        self.targets = targets[rows]
        self.resolution = float(np.median(np.diff(clock))) if len(clock) > 1 else 0.0
        """How precisely the time of a step is known [s]."""
        is_each_row_a_step = len(rows) > 2 and np.median(np.diff(rows)) == 1
        if is_each_row_a_step:
            self.resolution = 0.0
            if _holds_last_target(episode.rod, self.targets, rows):
                rows = rows[1:] - 1
                self.targets = self.targets[1:]
        self.t = clock[rows]
        self.periods = np.diff(self.t)[~np.isin(rows[:-1], rows_before_holes(episode) + 1)]
        self.policy_latency = np.zeros(len(rows)) if episode.latency is None else np.nan_to_num(episode.latency[rows])

        first_row = rows[0] if len(rows) else 0
        compared = _compared_rows(episode, clock, clock[first_row])
        self.start = episode.rod[first_row]
        self.rod_t = clock[compared]
        self.rod = episode.rod[compared]

    def _set_point(self, period: float, top_speed: float) -> RodPath:
        """The set point at each tick, with no delay: it goes to each target in one period, if the speed allows."""
        times = [self.t[0]]
        points = [self.start]
        for start, end, target in zip(self.t, [*self.t[1:], self.t[-1] + period], self.targets, strict=True):
            move = target - points[-1]
            seconds = min(end - start, period)
            reached = points[-1] + move * seconds / max(period, np.hypot(*move) / top_speed)
            times += [start + seconds, end]
            points += [reached, reached]
        ticks = np.arange(self.t[0], self.rod_t[-1] + _TICK, _TICK)
        return RodPath(ticks, RodPath(np.array(times), np.array(points)).at(ticks))

    def _modelled(self, set_point: RodPath, lag: float, delays: Array) -> Array:
        """The rod's predicted position (delays, rows, 2)."""
        gain = _TICK / (lag + _TICK)
        start = set_point.points[0]
        lagged = start + signal.lfilter([gain], [1, gain - 1], set_point.points - start, axis=0)
        return RodPath(set_point.t, lagged).at(self.rod_t - delays[:, None])

    def costs(self, period: float, top_speed: float) -> Array:
        """The model's Cauchy loss (lags, delays)."""
        set_point = self._set_point(period, top_speed)
        squared_misses = (np.square(self._modelled(set_point, lag, _DELAYS) - self.rod).sum(axis=-1) for lag in _LAGS)
        return np.array([np.log1p(squared / 0.003**2).sum(axis=1) for squared in squared_misses])

    def errors(self, period: float, top_speed: float, lag: float, delay: float) -> _StepErrors:
        set_point = self._set_point(period, top_speed)
        before, modelled, after = self._modelled(set_point, lag, delay + np.array([0.02, 0, -0.02]))
        miss = modelled - self.rod
        velocity = (after - before) / 0.04
        step_of_row = np.searchsorted(self.t + delay + period / 4, self.rod_t).clip(1) - 1
        miss_along = np.bincount(step_of_row, dot(velocity, miss), len(self.t))
        squared_speed = np.bincount(step_of_row, dot(velocity, velocity), len(self.t)).astype(float)
        farthest = np.zeros(len(self.t))
        np.maximum.at(farthest, step_of_row, np.linalg.norm(miss, axis=1))
        return _StepErrors(self.t, miss_along / (squared_speed + 1e-9), squared_speed, farthest)


def _weighted_estimate(values: Array, weights: Array) -> Estimate:
    mean = np.average(values, weights=weights)
    deviation = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    return Estimate(mean=mean, sigma=np.hypot(deviation, 0.008))


def measure_servo(episodes: Sequence[Episode], top_speed: float) -> ServoFit | None:
    """Fit the servo model. `top_speed` [m/s] is the trained one. Returns None if too few targets are logged."""
    logs = [_Steps(episode, episode.target) for episode in episodes if episode.target is not None]
    logs = [log for log in logs if min(len(log.t), len(log.rod_t)) >= _LEAST_STEPS]
    if not logs or max(np.ptp(log.rod, axis=0).max() for log in logs) < 0.02:
        return None
    periods = np.concatenate([log.periods for log in logs])
    period = max(float(np.median(periods)), _TICK)
    # A step that a held target or missing rows hide is no jitter.
    period_errors = periods[periods <= 1.75 * period] - period
    resolution = max(log.resolution for log in logs)

    is_unlimited = _SPEED_SHARES == 1
    speeds = top_speed * np.where(is_unlimited, 1.5, _SPEED_SHARES)
    costs_by_speed = np.array([np.sum([log.costs(period, speed) for log in logs], axis=0) for speed in speeds])
    # A speed limit is accepted only if it fits far better than no limit.
    best_speed = int(np.argmin(costs_by_speed.min(axis=(1, 2)) * np.where(is_unlimited, 0.7, 1.0)))
    costs = costs_by_speed[best_speed]
    best_lag, best_delay = np.unravel_index(costs.argmin(), costs.shape)
    by_log = [
        log.errors(period, speeds[best_speed], float(_LAGS[best_lag]), float(_DELAYS[best_delay])) for log in logs
    ]
    errors = _StepErrors(*np.concatenate(by_log, axis=1))
    step_weights = errors.weight.clip(max=np.percentile(errors.weight, 80)) + 1e-12
    is_missed = errors.farthest > MISSED

    # Errors within a step are correlated, so the likelihood counts one measurement for each step.
    steps = len(errors.t)
    log_likelihood = -costs / (costs.min() + 1e-3 * steps) * steps / 2
    weights = np.exp(log_likelihood - log_likelihood.max())
    policy_latency = np.mean(np.concatenate([log.policy_latency for log in logs]))
    latencies, lags = np.meshgrid(_DELAYS + policy_latency, _LAGS)
    return ServoFit(
        latency=_weighted_estimate(latencies, weights),
        lag=_weighted_estimate(lags, weights),
        response=_weighted_estimate(latencies + lags, weights),
        spread=float(np.sqrt(np.cov(errors.lateness.clip(-period, period), aweights=step_weights, ddof=0))),
        period=period,
        jitter=float(np.sqrt(max(np.mean(period_errors**2) - resolution**2 / 4, 0.0))),
        top_speed=top_speed * _SPEED_SHARES[best_speed],
        missed=float(np.mean(is_missed)),
        first_step=errors.t[0],
        first_miss=errors.t[np.argmax(is_missed)],
    )
