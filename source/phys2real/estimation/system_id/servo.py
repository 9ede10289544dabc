"""Identifying how the arm follows its targets, from a log's targets and pusher positions.

The logged targets are replayed through the simulator's own servo model, `sim.servo`. Its delay, lag and top speed are
found by a grid search under a Cauchy loss. A delay only shifts the path in time, so each combination of lag and top
speed is simulated once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.core.episode import Episode, RodPath, monotonic_clock, rows_before_holes
from phys2real.estimation.system_id.measurement import Estimate
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import dot
from phys2real.sim.servo import Servo, ServoModel

MISSED = 0.012
"""A target counts as missed if the pusher is farther than this from the model's prediction [m]."""
_TICK = 0.02
"""The simulated path is sampled at least this often [s]."""
_DELAYS = np.arange(0.0, 0.61, 0.01)
_LAGS = np.array([0.005, 0.02, 0.035, 0.05, 0.07, 0.09, 0.12, 0.15, 0.19, 0.24, 0.3, 0.38, 0.48, 0.6])
_SPEED_SHARES = np.array([1.0, 0.85, 0.72, 0.6, 0.5, 0.4, 0.3])
"""The speed limits that are tried, as shares of the intended top speed. The first stands for no limit."""
_LEAST_STEPS = 6
_MOST_ROWS = 1500
_LONGEST_SECONDS = 3600.0
_RECOVERY_SECONDS = 1.5
"""Where rows are missing, the unknown targets in them still affect the pusher for this long afterwards [s]."""


@dataclass(frozen=True)
class ServoFit:
    """The timing of the control loop and the arm. Times are in seconds."""

    latency: Estimate
    """The time from an observation until the arm acts on its target."""
    lag: Estimate
    """The time constant with which the pusher follows its set point."""
    response: Estimate
    """The sum of `latency` and `lag`. Even a log with one row for each control step determines it."""
    spread: float
    """The standard deviation of `response` from step to step."""
    period: float
    jitter: float
    """The standard deviation of the control period, less the part that the log's sampling explains."""
    top_speed: float
    """The pusher's speed limit [m/s], up to the intended top speed."""
    missed: float
    """The share of the targets that the pusher missed."""
    first_step: float
    first_miss: float
    """The times at which the first target, and the first missed target, were sent."""


class _StepErrors(NamedTuple):
    """The pusher's residuals from the model, with an entry for each control step."""

    t: Array
    lateness: Array
    """How much later than the model the pusher moved [s]."""
    weight: Array
    """The least-squares weight of `lateness`: the sum of the pusher's squared speeds in the step."""
    farthest: Array
    """The largest distance between the pusher and the model [m]."""


def _compared_rows(episode: Episode, clock: Array, first_step: float) -> np.ndarray:
    """The indices of the rows in which the pusher is compared with the model."""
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
    """One episode's control steps, and the pusher's logged response to them."""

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

    def simulated(self, model: ServoModel, period: float) -> list[RodPath]:
        """The pusher's path under each of a batch of servo models, which have no delay."""
        count = len(model.lag)
        servo = Servo(model, period, np.tile(self.start, (count, 1)), np.random.default_rng(0))
        starts = self.t[self.t < self.rod_t[-1]]
        seconds = np.diff(starts, append=self.rod_t[-1])
        ticks = np.ceil(seconds / _TICK).astype(int)
        t = np.full(1 + ticks.sum(), self.t[0])
        points = np.full((count, len(t), 2), self.start, np.float32)
        for start, length, end, own, target in zip(
            starts, seconds, 1 + ticks.cumsum(), ticks, self.targets, strict=False
        ):
            times = np.linspace(0.0, length, own + 1)
            t[end - own : end] = start + times[1:]
            points[:, end - own : end] = servo.path_to(np.tile(target, (count, 1)), times)[:, 1:]
        return [RodPath(t, path) for path in points]

    def costs(self, path: RodPath) -> Array:
        """The Cauchy loss (delays,) of a simulated path, shifted by each of `_DELAYS`."""
        squared_misses = np.square(path.at(self.rod_t - _DELAYS[:, None]) - self.rod).sum(axis=-1)
        return np.log1p(squared_misses / 0.003**2).sum(axis=1)

    def errors(self, path: RodPath, period: float, delay: float) -> _StepErrors:
        """The logged pusher's residuals from a simulated path, shifted by `delay` [s]."""
        before, modelled, after = path.at(self.rod_t - delay - np.array([[0.02], [0], [-0.02]]))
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
    """Fit the servo model. `top_speed` [m/s] is the intended one. Returns None if too few targets are logged."""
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
    grid = ServoModel(latency=0.0, lag=np.tile(_LAGS, len(speeds)), max_step=period * speeds.repeat(len(_LAGS)))
    grid_costs = np.sum([[log.costs(path) for path in log.simulated(grid, period)] for log in logs], axis=0)
    costs_by_speed = grid_costs.reshape(len(speeds), len(_LAGS), len(_DELAYS))
    # A speed limit is accepted only if it fits far better than no limit.
    best_speed = int(np.argmin(costs_by_speed.min(axis=(1, 2)) * np.where(is_unlimited, 0.7, 1.0)))
    costs = costs_by_speed[best_speed]
    best_lag, best_delay = np.unravel_index(costs.argmin(), costs.shape)
    best = ServoModel(latency=0.0, lag=_LAGS[[best_lag]], max_step=period * speeds[best_speed])
    by_log = [log.errors(log.simulated(best, period)[0], period, float(_DELAYS[best_delay])) for log in logs]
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
