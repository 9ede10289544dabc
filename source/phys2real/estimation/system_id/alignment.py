"""Latency and extrinsic calibration of the tracker against the arm, from contact geometry alone.

Two constraints hold whatever the friction: a moving object touches the pusher, and no object overlaps it. A late pose
seems to overlap the pusher in proportion to the pusher's speed. A shifted pose overlaps it on one side, and leaves a
gap on the other. So the parameters minimise a Cauchy loss of

    gap = distance(outline at the corrected pose, rod(t - latency - drift * t)) - pusher radius - dilation

over the detections at which the object moves or overlaps the pusher, by iteratively reweighted Gauss-Newton steps. The
latency is always fitted. Any other group of parameters is kept only if it lowers the cost by its penalty.

Episodes whose latencies differ, as those of `eval --record` do, would make a joint fit invent an offset to reconcile
them. So an offset must also lower the cost when each episode may have a latency of its own.

An offset is observable only in the directions in which the object was pushed. A moved tracker is told from a moved
marker only if the object turns.

Throughout, `noise` is the apparent displacement between two detections of an object at rest [m].
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.core.episode import RodPath
from phys2real.estimation.system_id.measurement import Estimate
from phys2real.estimation.system_id.tracking import PoseTrack
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import OFFSET_PARTS, without_offset
from phys2real.geometry.poses import cross, dot, rotate, to_object_frame
from phys2real.objects.pusher import LEAST_RADIUS

PARAMETERS = ("latency", *OFFSET_PARTS, "drift", "dilation")
"""`drift` is the latency's rate of growth [s/s]. `dilation` is how far outside the outline contact is made [m].
"""
LEAST_TOUCHES = 8
"""An alignment needs this many detections of a moving object."""

_LATENCY = PARAMETERS.index("latency")
_OFFSET = slice(PARAMETERS.index("offset_x"), PARAMETERS.index("marker_yaw") + 1)
_MARKER_SHIFT = slice(PARAMETERS.index("marker_x"), PARAMETERS.index("marker_y") + 1)
_DRIFT = PARAMETERS.index("drift")
_DILATION = PARAMETERS.index("dilation")


def _vector(latency: float, offset: Sequence[float], drift: float = 0.0, dilation: float = 0.0) -> Array:
    return np.array([latency, *offset, drift, dilation])


_PRIOR_SIGMAS = _vector(latency=0.3, offset=(0.02, 0.02, 0.02, 0.02, 0.1), drift=0.03, dilation=0.01)
_LEAST_SIGMAS = _vector(latency=0.008, offset=(0.0007, 0.0007, 0.0007, 0.0007, 0.005), dilation=0.0005)
"""The systematic errors, which do not average out. A compliant contact causes one."""
_PENALTIES = {
    ("offset_x", "offset_y"): 9.0,
    ("marker_x", "marker_y"): 10.0,
    ("marker_yaw",): 8.0,
    ("drift",): 12.0,
    ("dilation",): 20.0,
}
"""The groups of parameters that are freed together, and by how much each must lower the cost to be kept."""
_MODELS = [groups for count in range(4) for groups in itertools.combinations(_PENALTIES, count)]
"""Each model fits the latency, and up to three groups. The simplest come first."""
_LATENCY_ONLY = _MODELS.index(())
_IS_FREE = np.array([np.isin(PARAMETERS, ["latency", *itertools.chain(*groups)]) for groups in _MODELS])
"""(models, parameters): what each model fits."""
_STARTING_LATENCIES = np.arange(-0.3, 0.81, 0.1)
_OWN_LATENCIES = np.linspace(-0.2, 0.2, 41)
"""By how much one episode's latency may differ from the joint one [s]. The middle entry is zero."""
_OWN_LATENCY_PENALTY = 4.0
_LEFT_SCALES = 3.0
"""At the end of a push, a gap of this many times the loss's scale means that the pusher has left the object."""
_MOST_SIGHTINGS = 1200
_LEAST_SCATTER = 0.0008
_ALIKE_SECONDS = 0.4
"""Detections within this time have correlated errors, and count as one [s]."""


@dataclass(frozen=True)
class Alignment:
    """The tracker's latency and calibration offset, relative to the arm's clock and base frame."""

    values: Array
    """A value for each of `PARAMETERS`. One that was not freed is zero, or the offset that the run already corrects."""
    sigmas: Array
    misfit: float
    """The share of the moving detections at which the pusher is still not at the outline."""

    def __getitem__(self, name: str) -> Estimate:
        index = PARAMETERS.index(name)
        return Estimate(mean=self.values[index], sigma=self.sigmas[index])

    @property
    def offset(self) -> Array:
        """(5,): the calibration offset, as `geometry.poses` takes it."""
        return self.values[_OFFSET]

    @property
    def offset_sigmas(self) -> Array:
        return self.sigmas[_OFFSET]

    def applied(self, track: PoseTrack) -> PoseTrack:
        """The track with this latency allowed for, and this offset removed from its poses."""
        return track.corrected(self.values[_LATENCY] + self.values[_DRIFT] * track.episode.t, self.offset)

    def apparent_radius(self, setup: TrainingSetup) -> float:
        """The pusher's radius plus the dilation [m]."""
        return max(setup.pusher_radius + self.values[_DILATION], LEAST_RADIUS)


def expected_alignment(setup: TrainingSetup) -> Alignment:
    """The alignment that the run expects: the middle of its range of pose latency, and the offset that it corrects."""
    latency = sum(setup.settings.randomisation.pose_latency) / 2
    return Alignment(_vector(latency, setup.settings.twin.correction), _PRIOR_SIGMAS, misfit=0.0)


def pushed(track: PoseTrack, setup: TrainingSetup, noise: float) -> np.ndarray:
    """Whether (k - 1,) the object moved by more than noise explains in each interval, with no fault of the tracker.

    Args:
        track: A track with k detections.
        setup: The object and the pusher.
        noise: The tracker's noise [m].
    """
    return track.is_followed & (setup.displacement(track.motions) > 0.002 + 1.7 * noise)


def touching(track: PoseTrack, setup: TrainingSetup, noise: float) -> Array:
    """How surely (k,), from 0 to 1, the pusher touches the object at each detection.

    Args:
        track: A track with k detections.
        setup: The object and the pusher.
        noise: The tracker's noise [m].
    """
    moves = pushed(track, setup, noise)
    moves_on = np.append(moves, False)[1:]
    # In a sparse log the pusher turns just after a row, so it is still pushing when the interval ends.
    is_sparse = np.diff(track.t) > 0.3
    certainty = np.zeros(len(track.t))
    certainty[1:] = moves * np.where(moves_on, 1.0, 0.5 * is_sparse)
    return certainty


def _independence(track: PoseTrack) -> Array:
    """The weight (k,), from 0 to 1, of each detection as an independent measurement."""
    return np.diff(track.t, prepend=-np.inf).clip(max=_ALIKE_SECONDS) / _ALIKE_SECONDS


class _Fits(NamedTuple):
    """The outcome of k fits."""

    guesses: Array
    """(k, parameters)"""
    costs: Array
    """(k,)"""
    sigmas: Array
    """(k, parameters)"""


class _Detections:
    """The least-squares problem: the detections of several tracks, concatenated on one clock."""

    def __init__(self, tracks: Sequence[PoseTrack], setup: TrainingSetup, noise: float) -> None:
        self._setup = setup
        self.assumed = _vector(0.0, setup.settings.twin.correction)
        """Each guess is a change from these values."""

        # The pusher rests before and after each track for longer than any latency or drift can shift a detection.
        starts = np.cumsum([0.0] + [2 * track.rod.t[-1] + 10.0 for track in tracks[:-1]])
        clocks = [np.r_[-4.0, track.rod.t, track.rod.t[-1] + 4.0] for track in tracks]
        self._rod = RodPath(
            np.concatenate([clock + start for clock, start in zip(clocks, starts, strict=True)]),
            np.concatenate([np.pad(track.rod.points, ((1, 1), (0, 0)), "edge") for track in tracks]),
        )
        t = np.concatenate([track.t + start for track, start in zip(tracks, starts, strict=True)])
        pose = np.concatenate([track.pose for track in tracks])
        touch = np.concatenate([touching(track, setup, noise) for track in tracks])
        is_near = setup.gap_at(pose, self._rod.at(t)) < 0.06
        kept = np.flatnonzero((touch > 0) | is_near)
        kept = kept[:: 1 + len(kept) // _MOST_SIGHTINGS]

        self._t = t[kept]
        self._elapsed = np.concatenate([track.t for track in tracks])[kept]
        self._pose = pose[kept]
        self._independence = np.concatenate([_independence(track) for track in tracks])[kept]
        self._track = np.repeat(np.arange(len(tracks)), [len(track.t) for track in tracks])[kept]
        self.touch = touch[kept]

    def gaps(self, guesses: Array) -> tuple[Array, Array]:
        """The pusher's gaps (k, n) to the outline at guesses (k, parameters), and their Jacobian (k, n, parameters)."""
        values = (guesses + self.assumed)[:, None]
        times = self._t - values[..., _LATENCY] - values[..., _DRIFT] * self._elapsed
        pose = without_offset(self._pose, values[..., _OFFSET])
        rod = to_object_frame(self._rod.at(times), pose)
        gap, outward = self._setup.gap(rod)

        outward_on_table = rotate(outward, pose[..., 2])
        approach_speed = dot(outward_on_table, self._rod.at(times - 0.03) - self._rod.at(times + 0.03)) / 0.06
        by_marker_yaw = cross(rod - values[..., _MARKER_SHIFT], outward)
        by_drift = approach_speed * self._elapsed
        slopes = np.dstack([approach_speed, outward_on_table, outward, by_marker_yaw, by_drift, -np.ones_like(gap)])
        return gap - values[..., _DILATION], slopes

    def _weights(self, gaps: Array) -> Array:
        """A resting object counts only where it would overlap the pusher."""
        return self._independence * np.where(gaps < 0, 1.0, self.touch)

    def _widest_gaps(self, scale: float) -> Array:
        """The gap (n,) at which each detection's loss stops growing. The pusher may have left by a push's end [m]."""
        return np.where(self.touch < 1, _LEFT_SCALES * scale, np.inf)

    def _losses(self, guesses: Array, scale: float) -> Array:
        """The Cauchy loss (k, n) of each detection under each guess."""
        gaps, _ = self.gaps(guesses)
        gaps = np.minimum(gaps, self._widest_gaps(scale))
        return 4 * self._weights(gaps) * np.log1p((gaps / scale) ** 2 / 4)

    def gain_from_own_latencies(self, guess: Array, scale: float) -> float:
        """How far the cost of a guess falls if each track may have its own latency, at a penalty."""
        guesses = np.tile(guess, (len(_OWN_LATENCIES), 1))
        guesses[:, _LATENCY] += _OWN_LATENCIES
        by_track = np.array([np.bincount(self._track, losses) for losses in self._losses(guesses, scale)])
        gains = by_track[len(by_track) // 2] - by_track.min(axis=0)
        return float((gains - _OWN_LATENCY_PENALTY).clip(min=0).sum())

    def scatter(self, guesses: Array) -> Array:
        """A robust standard deviation (k,) of the gaps that each guess leaves while the pusher touches [m]."""
        gaps, _ = self.gaps(guesses)
        return 1.48 * np.median(np.abs(gaps[:, self.touch > 0]), axis=-1)

    def fit(self, guesses: Array, is_free: np.ndarray, scales: Sequence[float]) -> _Fits:
        """Refine k guesses at once by reweighted Gauss-Newton steps under a Cauchy loss.

        Args:
            guesses: (k, parameters): the starting points.
            is_free: (k, parameters): which parameters each fit may change.
            scales: The loss's scale in each step [m].
        """
        for scale in scales:
            gaps, slopes = self.gaps(guesses)
            slopes *= is_free[:, None]
            weights = self._weights(gaps) * (gaps < self._widest_gaps(scale)) / (scale**2 + gaps**2 / 4)
            weighted = (slopes * weights[..., None]).mT
            curvature = weighted @ slopes + np.diag(_PRIOR_SIGMAS**-2)
            gradient = weighted @ gaps[..., None] + (guesses / _PRIOR_SIGMAS**2)[..., None]
            step = np.linalg.solve(curvature, gradient)[..., 0]
            in_quarter_sigmas = (4 * np.abs(step) / _PRIOR_SIGMAS).max(axis=1, keepdims=True)
            guesses = guesses - step / in_quarter_sigmas.clip(min=1.0)
        costs = self._losses(guesses, scale).sum(axis=1) + ((guesses / _PRIOR_SIGMAS) ** 2).sum(axis=1)
        return _Fits(guesses, costs, np.sqrt(np.linalg.inv(curvature).diagonal(axis1=1, axis2=2)))


def _best_of_each(fits: _Fits, models: np.ndarray) -> Array:
    """The guess with the least cost for each model, given which model each fit is of."""
    best = [np.where(models == model, fits.costs, np.inf).argmin() for model in np.unique(models)]
    return fits.guesses[best]


def _rough_guesses(detections: _Detections, least_scale: float) -> Array:
    """A first guess (models, parameters) for every model."""
    # The models with at most one group search over the latency. Every model then starts from those that it contains.
    simple = np.arange(1 + len(_PENALTIES))
    models = simple.repeat(len(_STARTING_LATENCIES))
    starts = np.zeros((len(models), len(PARAMETERS)))
    starts[:, _LATENCY] = np.tile(_STARTING_LATENCIES, len(simple))
    scales = np.geomspace(0.01, max(least_scale, 0.002), 12).tolist()
    simple_guesses = _best_of_each(detections.fit(starts, _IS_FREE[models], scales), models)

    contains = (_IS_FREE[:, None] >= _IS_FREE[simple]).all(axis=-1)
    models, origins = np.nonzero(contains)
    scales = [max(least_scale, 0.003)] * 4 + [least_scale] * 4
    return _best_of_each(detections.fit(simple_guesses[origins], _IS_FREE[models], scales), models)


def _sigmas(detections: _Detections, guess: Array, is_free: np.ndarray, scale: float) -> Array:
    """The standard deviation of each parameter. A group that was not kept is freed for this purpose only."""
    widened = np.array([is_free, *(is_free | np.isin(PARAMETERS, group) for group in _PENALTIES)])
    sigmas = detections.fit(np.tile(guess, (len(widened), 1)), widened, [scale]).sigmas
    first_to_free = widened.argmax(axis=0)
    return np.hypot(sigmas[first_to_free, np.arange(len(PARAMETERS))], _LEAST_SIGMAS)


def align(tracks: Sequence[PoseTrack], setup: TrainingSetup, noise: float) -> Alignment | None:
    """Fit every model, and choose the one with the least penalised cost.

    Args:
        tracks: The tracks, as they were logged.
        setup: The object, the pusher and the offset that the run corrects.
        noise: The tracker's noise [m].

    Returns:
        The alignment, or None if the object is seen moving fewer than `LEAST_TOUCHES` times.
    """
    if sum(np.count_nonzero(touching(track, setup, noise)) for track in tracks) < LEAST_TOUCHES:
        return None
    detections = _Detections(tracks, setup, noise)
    if not detections.touch.any():
        return None
    least_scale = max(noise / 2, _LEAST_SCATTER)
    guesses = _rough_guesses(detections, least_scale)
    scale = max(least_scale, float(detections.scatter(guesses).min()))
    fits = detections.fit(guesses, _IS_FREE, [scale] * 5)

    # In a long log, a fraction of a millimetre would lower the cost by any fixed amount.
    strictness = max(1.0, detections.touch.sum() / 150)
    penalties = np.array([sum(_PENALTIES[group] for group in groups) for groups in _MODELS])
    costs = fits.costs + strictness * penalties
    chosen = int(costs.argmin())
    if chosen != _LATENCY_ONLY and len(tracks) > 1:
        rivals = (_LATENCY_ONLY, chosen)
        chosen = min(
            rivals, key=lambda model: costs[model] - detections.gain_from_own_latencies(fits.guesses[model], scale)
        )
    guess = fits.guesses[chosen]
    (gaps,), _ = detections.gaps(guess[None])
    return Alignment(
        values=detections.assumed + guess * _IS_FREE[chosen],
        sigmas=_sigmas(detections, guess, _IS_FREE[chosen], scale),
        misfit=float(np.average(np.abs(gaps) > 0.004 + 1.5 * noise, weights=detections.touch)),
    )
