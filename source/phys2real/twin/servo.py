"""How the arm answered its targets, measured with the model that training uses: a delay, a ramp and a lag."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import signal

from phys2real.episodes.episode import Episode
from phys2real.geometry.arrays import Array
from phys2real.twin.estimate import Estimate
from phys2real.twin.track import holes, steady_clock

_TICK = 0.01
_DELAYS = np.arange(0.0, 0.61, 0.01)
_LAGS = np.array([0.005, 0.02, 0.035, 0.05, 0.07, 0.09, 0.12, 0.15, 0.19, 0.24, 0.3, 0.38, 0.48, 0.6])
_SPEED_SHARES = np.array([1.0, 0.85, 0.72, 0.6, 0.5, 0.4, 0.3])
_LEAST_STEPS, _MOST_ROWS, _LONGEST = 6, 1500, 3600.0
_RECOVERY = 1.5
MISSED = 0.012
"""A rod that strays farther than this from where the model has it did not do as it was told [m]."""


@dataclass(frozen=True)
class Servo:
    latency: Estimate
    """From an observation until the arm acts on its target."""
    lag: Estimate
    response: Estimate
    """The two together, which even a log with one row to a step can tell."""
    spread: float
    """Standard deviation of `response` from step to step."""
    period: float
    jitter: float
    """Standard deviation of the period, less what the log's own rate makes of it."""
    top_speed: float
    missed: float
    """The share of the targets."""
    first_step: float
    first_miss: float


class _Steps:
    def __init__(self, episode: Episode) -> None:
        clock, targets = steady_clock(episode), episode.target
        assert targets is not None
        rows = np.flatnonzero(np.isfinite(targets).all(axis=1))
        rows = rows[np.diff(targets[rows], axis=0, prepend=np.nan).any(axis=1)]
        self.targets, self.row_seconds = targets[rows], float(np.median(np.diff(clock))) if len(clock) > 1 else 0.0
        if len(rows) > 2 and np.median(np.diff(rows)) == 1:
            self.row_seconds = 0.0  # each row is a step, so its time is exact
            now, later = (np.linalg.norm(self.targets[:-1] - episode.rod[rows[:-1] + n], axis=1) for n in (0, 1))
            if np.mean(now) < 0.7 * np.mean(later):
                rows, self.targets = rows[1:] - 1, self.targets[1:]  # a row holds the target that led to it
        self.t = clock[rows]
        self.periods = np.diff(self.t)[~np.isin(rows[:-1], holes(episode) + 1)]
        self.thinking = np.nan_to_num((0 * clock if episode.latency is None else episode.latency)[rows])
        end = min(_LONGEST, episode.stop[0] - episode.t.min() if episode.stop else np.inf)
        is_kept = (clock >= self.t[:1].sum()) & (clock <= end)
        for after in clock[holes(episode) + 1]:
            is_kept &= (clock < after) | (clock > after + _RECOVERY)  # the targets that went with those rows still act
        kept = np.flatnonzero(is_kept)
        kept = kept[np.unique(clock[kept] // 0.04, return_index=True)[1]]
        kept = kept[:: 1 + len(kept) // _MOST_ROWS]
        self.row_t, self.rod, self.start = clock[kept], episode.rod[kept], episode.rod[rows[:1].sum()]

    def set_point(self, period: float, top_speed: float) -> tuple[Array, Array]:
        """Times, and its path at them with no delay: to each target in one period, if the speed allows."""
        times, points = [self.t[0]], [self.start]
        for start, end, target in zip(self.t, [*self.t[1:], self.t[-1] + period], self.targets, strict=True):
            way, seconds = target - points[-1], min(end - start, period)
            reached = points[-1] + way * seconds / max(period, np.hypot(*way) / top_speed)
            times += [start + seconds, end]
            points += [reached, reached]
        grid = np.arange(self.t[0], self.row_t[-1] + _TICK, _TICK)
        return grid, np.array([np.interp(grid, times, axis) for axis in np.transpose(points)])

    def rod_at(self, set_point: tuple[Array, Array], lag: float, delays: Array) -> Array:
        """(delays, rows, 2)"""
        (grid, path), gain = set_point, _TICK / (lag + _TICK)
        lagged = path[:, :1] + signal.lfilter([gain], [1, gain - 1], path - path[:, :1])
        return np.stack([np.interp(self.row_t - delays[:, None], grid, axis) for axis in lagged], axis=-1)

    def costs(self, period: float, top_speed: float) -> Array:
        """(lags, delays)"""
        set_point = self.set_point(period, top_speed)
        misses = (np.square(self.rod_at(set_point, lag, _DELAYS) - self.rod).sum(axis=-1) for lag in _LAGS)
        return np.array([np.log1p(miss / 0.003**2).sum(axis=1) for miss in misses])

    def by_step(self, period: float, top_speed: float, lag: float, delay: float) -> Array:
        """(steps, time | how late [s] | how well that is known | the farthest miss [m])"""
        before, model, after = self.rod_at(self.set_point(period, top_speed), lag, delay + np.array([0.02, 0, -0.02]))
        miss, velocity = model - self.rod, (after - before) / 0.04
        steps = np.searchsorted(self.t + delay + period / 4, self.row_t).clip(1) - 1
        along, speed = (np.bincount(steps, (velocity * each).sum(axis=1), len(self.t)) for each in (miss, velocity))
        farthest = np.zeros(len(self.t))
        np.maximum.at(farthest, steps, np.linalg.norm(miss, axis=1))
        return np.column_stack([self.t, along / (speed + 1e-9), speed, farthest])


def measure_servo(episodes: Sequence[Episode], top_speed: float) -> Servo | None:
    """None without target_x and target_y. `top_speed` is the one that the run was trained with."""
    logs = [_Steps(episode) for episode in episodes if episode.target is not None]
    logs = [log for log in logs if len(log.t) >= _LEAST_STEPS and len(log.row_t) >= _LEAST_STEPS]
    if not logs or max(np.ptp(log.rod, axis=0).max() for log in logs) < 0.02:
        return None
    periods = np.concatenate([log.periods for log in logs])
    period, row_seconds = max(float(np.median(periods)), _TICK), max(log.row_seconds for log in logs)
    strays = periods[periods <= 1.75 * period] - period  # a step that a held target or missing rows hide is no jitter

    speeds = top_speed * np.where(_SPEED_SHARES == 1, 1.5, _SPEED_SHARES)
    costs = np.array([np.sum([log.costs(period, speed) for log in logs], axis=0) for speed in speeds])
    limit = int(np.argmin(costs.min(axis=(1, 2)) * np.where(_SPEED_SHARES == 1, 0.7, 1.0)))
    lag, delay = np.unravel_index(costs[limit].argmin(), costs[limit].shape)
    t, late, known, farthest = np.concatenate(
        [log.by_step(period, speeds[limit], float(_LAGS[lag]), float(_DELAYS[delay])) for log in logs]
    ).T
    known = known.clip(max=np.percentile(known, 80)) + 1e-12
    spread = float(np.sqrt(np.cov(late.clip(-period, period), aweights=known, ddof=0)))

    # Rows within a step err alike, so the cost is worth as many measurements as there are steps.
    excess = costs[limit] / (costs[limit].min() + 1e-3 * len(t)) * len(t) / 2
    weights = np.exp(excess.min() - excess)
    delays, lags = np.meshgrid(_DELAYS + np.mean(np.concatenate([log.thinking for log in logs])), _LAGS)

    def estimate(values: Array) -> Estimate:
        mean = np.average(values, weights=weights)
        return Estimate(mean=mean, sigma=np.hypot(np.sqrt(np.average((values - mean) ** 2, weights=weights)), 0.008))

    return Servo(
        latency=estimate(delays),
        lag=estimate(lags),
        response=estimate(delays + lags),
        spread=spread,
        period=period,
        jitter=float(np.sqrt(max(np.mean(strays**2) - row_seconds**2 / 4, 0.0))),
        top_speed=top_speed * _SPEED_SHARES[limit],
        missed=float(np.mean(farthest > MISSED)),
        first_step=t[0],
        first_miss=t[np.argmax(farthest > MISSED)],
    )
