"""Lining up the tracker with the arm, in time and in space, by geometry alone.

Whatever the friction, a moving object touches the rod, and no object overlaps it. A late pose seems to overlap the rod
the more the faster that goes; a shifted pose overlaps it on one side, and leaves a gap on the other.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import OFFSET_PARTS, without_offset
from phys2real.geometry.poses import rotate
from phys2real.twin.estimate import Estimate
from phys2real.twin.subject import Subject
from phys2real.twin.track import Track

PARAMETERS = ("latency", *OFFSET_PARTS, "drift", "swell")
"""`drift` is the latency's growth with each second. `swell` is how far outside its outline the object is met."""
_PRIOR = np.array([0.3, 0.02, 0.02, 0.02, 0.02, 0.1, 0.03, 0.01])
_FLOOR = np.array([0.008, *[0.0007] * 4, 0.005, 0.0, 0.0005])
"""Errors that do not average out, such as the give of a contact."""
_GROUPS = {(1, 2): 9.0, (3, 4): 10.0, (5,): 8.0, (6,): 12.0, (7,): 20.0}
"""Parameters that come together, and by how much they must lower the cost to be believed. Latency is always fitted."""
_LATENCIES = np.arange(-0.3, 0.81, 0.1)
LEAST_TOUCHES = 8
_MOST_SIGHTINGS = 1200
_LEAST_SCATTER = 0.0008
_ALIKE_SECONDS = 0.4
"""Sightings that are closer together err alike, and count as one."""


@dataclass(frozen=True)
class Alignment:
    values: Array
    """One for each of `PARAMETERS`; those that the log gives no reason to change are zero, or as the run corrects."""
    sigmas: Array
    misfit: float
    """The share of the moving sightings at which the rod is still not at the outline."""

    def __getitem__(self, name: str) -> Estimate:
        index = PARAMETERS.index(name)
        return Estimate(mean=self.values[index], sigma=self.sigmas[index])

    @property
    def offset(self) -> Array:
        return self.values[1:6]

    def applied(self, track: Track) -> Track:
        latency, *_, drift, _ = self.values
        return replace(track, t=track.t * (1 - drift) - latency, pose=without_offset(track.pose, self.offset))

    def pusher(self, subject: Subject) -> float:
        """The radius that the rod seems to have."""
        return max(subject.rod_radius + self.values[-1], 0.0005)


def as_trained(subject: Subject) -> Alignment:
    """The middle of the run's ranges."""
    settings = subject.settings
    values = np.array([np.mean(settings.randomisation.pose_latency), *settings.correction, 0.0, 0.0])
    return Alignment(values, _PRIOR, 0.0)


def pushed(track: Track, subject: Subject, noise: float) -> np.ndarray:
    """For each interval, whether the object was followed through it and moved by more than noise explains."""
    return track.is_whole & (subject.size_of(track.motions) > 0.002 + 1.7 * noise)


def touching(track: Track, subject: Subject, noise: float) -> Array:
    """How surely, from 0 to 1, the rod touches the object at each sighting."""
    moves = pushed(track, subject, noise)
    # In a sparse log the rod turns just after a row, so it is still pushing when the interval ends.
    is_sparse = np.diff(track.t) > 0.3
    return np.r_[0.0, moves * np.where(np.r_[moves[1:], False][: len(moves)], 1.0, 0.5 * is_sparse)][: len(track.t)]


class _Sightings:
    """Those of several tracks, with all the rods' paths on one clock."""

    def __init__(self, tracks: Sequence[Track], subject: Subject, noise: float) -> None:
        starts = np.cumsum([0.0] + [2 * track.rod_t[-1] + 10.0 for track in tracks])[:-1]
        clocks = [np.r_[-4.0, track.rod_t, track.rod_t[-1] + 4.0] for track in tracks]
        self._rod_t = np.concatenate([clock + start for clock, start in zip(clocks, starts, strict=True)])
        self._rod = np.concatenate([np.pad(track.rod, ((1, 1), (0, 0)), "edge") for track in tracks])
        rows = np.concatenate(
            [
                np.column_stack([track.t + start, track.t, track.pose, touching(track, subject, noise), _counts(track)])
                for track, start in zip(tracks, starts, strict=True)
            ]
        )
        rows = rows[subject.gap_at(rows[:, 2:5], self._rod_at(rows[:, 0])) < np.where(rows[:, 5] > 0, np.inf, 0.06)]
        rows = rows[:: 1 + len(rows) // _MOST_SIGHTINGS]
        self._t, self._age, self._pose = rows[:, 0], rows[:, 1], rows[:, 2:5]
        self.touch, self._count, self._subject = rows[:, 5], rows[:, 6], subject
        self.assumed = np.array([0.0, *subject.settings.correction, 0.0, 0.0])
        """Guesses are changes from this."""

    def _rod_at(self, times: Array) -> Array:
        return np.stack([np.interp(times, self._rod_t, axis) for axis in self._rod.T], axis=-1)

    def gaps(self, guesses: Array) -> tuple[Array, Array]:
        """For guesses (k, parameters): the gaps (k, n), and their slopes (k, n, parameters)."""
        guesses = guesses + self.assumed
        times = self._t - guesses[:, :1] - guesses[:, 6:7] * self._age
        pose, rod = without_offset(self._pose, guesses[:, None, 1:6]), self._rod_at(times)
        gap, outward = self._subject.gap(local := rotate(rod - pose[..., :2], -pose[..., 2]))
        on_table, arm = rotate(outward, pose[..., 2]), local - guesses[:, None, 3:5]
        approach = (on_table * (self._rod_at(times - 0.03) - self._rod_at(times + 0.03))).sum(axis=-1) / 0.06
        turn = arm[..., 0] * outward[..., 1] - arm[..., 1] * outward[..., 0]
        slopes = approach, on_table, outward, turn, approach * self._age, -np.ones_like(gap)
        return gap - guesses[:, 7:], np.dstack(slopes)

    def weights(self, gaps: Array) -> Array:
        """A resting object counts only where it would overlap the rod."""
        return self._count * np.where(gaps < 0, 1.0, self.touch)

    def scatter(self, gaps: Array) -> Array:
        return 1.48 * np.median(np.abs(gaps[..., self.touch > 0]), axis=-1)

    def descend(self, guesses: Array, free: np.ndarray, scales: Sequence[float]) -> tuple[Array, Array, Array]:
        """Reweighted least squares under a Cauchy loss, a step for each scale. Returns guesses, costs and sigmas."""
        for scale in scales:
            gaps, slopes = self.gaps(guesses)
            slopes *= free[:, None]
            weighted = (slopes * (self.weights(gaps) / (scale**2 + gaps**2 / 4))[..., None]).swapaxes(1, 2)
            curvature = weighted @ slopes + np.diag(_PRIOR**-2)
            step = np.linalg.solve(curvature, weighted @ gaps[..., None] + (guesses / _PRIOR**2)[..., None])[..., 0]
            guesses = guesses - step / (4 * np.abs(step) / _PRIOR).max(axis=1, keepdims=True).clip(min=1.0)
        gaps, _ = self.gaps(guesses)
        costs = (4 * self.weights(gaps) * np.log1p((gaps / scale) ** 2 / 4)).sum(1) + ((guesses / _PRIOR) ** 2).sum(1)
        return guesses, costs, np.sqrt(np.linalg.inv(curvature).diagonal(axis1=1, axis2=2))


def _counts(track: Track) -> Array:
    return np.diff(track.t, prepend=-np.inf).clip(max=_ALIKE_SECONDS) / _ALIKE_SECONDS


def align(tracks: Sequence[Track], subject: Subject, noise: float) -> Alignment | None:
    """The simplest explanation that fits. None if the object is seldom seen moving."""
    if sum(np.count_nonzero(touching(track, subject, noise)) for track in tracks) < LEAST_TOUCHES:
        return None
    sightings, least = _Sightings(tracks, subject, noise), max(noise / 2, _LEAST_SCATTER)
    if not sightings.touch.any():
        return None
    models = [each for count in range(4) for each in itertools.combinations(_GROUPS, count)]
    free = np.array([np.isin(np.arange(len(PARAMETERS)), [0, *itertools.chain(*model)]) for model in models])

    # A rough search over the latency, for the models with one group at most. The rest start from each one's best.
    simple = 1 + len(_GROUPS)
    starts = np.tile(np.outer(_LATENCIES, free[0]), (simple, 1))
    found, costs, _ = sightings.descend(
        starts, free[:simple].repeat(len(_LATENCIES), axis=0), np.geomspace(0.01, max(least, 0.002), 12).tolist()
    )
    costs, found = costs.reshape(simple, -1), found.reshape(simple, len(_LATENCIES), -1)
    best = found[np.arange(simple), costs.argmin(axis=1)]
    pairs = [(model, part) for model, part in itertools.product(range(len(models)), range(simple))]
    which, origins = np.transpose([(model, part) for model, part in pairs if (free[model] >= free[part]).all()])
    found, costs, _ = sightings.descend(best[origins], free[which], [max(least, 0.003)] * 4 + [least] * 4)
    found = np.array([found[which == model][costs[which == model].argmin()] for model in range(len(models))])

    scale = max(least, float(sightings.scatter(sightings.gaps(found)[0]).min()))
    found, costs, sigmas = sightings.descend(found, free, [scale] * 5)
    # In a long log, a fraction of a millimetre would lower the cost by any fixed amount.
    strictness = max(1.0, sightings.touch.sum() / 150)
    chosen = np.argmin(costs + [strictness * sum(map(_GROUPS.__getitem__, model)) for model in models])
    # How large a group that was not chosen could be is seen by setting it free beside the chosen ones.
    wider = np.array([free[chosen] | np.isin(np.arange(len(PARAMETERS)), group) for group in ((), *_GROUPS)])
    sigmas = sightings.descend(found[[chosen] * len(wider)], wider, [scale])[2]
    sigmas = np.array([sigmas[np.argmax(wider[:, index]), index] for index in range(len(PARAMETERS))])
    gaps = sightings.gaps(found[[chosen]])[0][0]
    misfit = np.average(np.abs(gaps) > 0.004 + 1.5 * noise, weights=sightings.touch)
    return Alignment(sightings.assumed + found[chosen] * free[chosen], np.hypot(sigmas, _FLOOR), float(misfit))
