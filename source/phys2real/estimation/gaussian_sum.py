"""Pushes as linear measurements of the unknowns, near each of several Gaussian guesses.

A push measures six numbers: the mean motion that was seen in each half of it. The slopes are taken across the width of
each guess, and not at its mean, since a push that sticks tells nothing of one that would just slip.

A bank of Gaussians over the unknowns of one table, each of which starts from other feet.

Particles would need millions to fill so many dimensions. Here each member is fitted to the pushes by robust, iterated
least squares, learns how large each kind of error is, and is weighted by its evidence. The latest pushes are kept, and
linearised again as the members move. Older ones become part of each member's prior, so the cost of a push is bounded.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from phys2real.estimation.push_model import (
    COM,
    FOOT_PLACES,
    ROD_FRICTION,
    ROD_FRICTION_PRIOR,
    SPREAD,
    SPREAD_PRIOR,
    PushModel,
)
from phys2real.estimation.pushes import Pushes
from phys2real.geometry.arrays import Array

NOISE_PRIOR = np.array([0.001, 0.001, 0.05, 0.025])
"""The usual size of each kind of error, in the order of `LinearMeasurements.errors`:

- the tracker's noise in position [m];
- its noise in yaw, times the radius of gyration [m];
- the share by which the centre of friction, the support and the rod's friction vary from push to push;
- any other miss, as a share of the motion.
"""
MODEL_ERRORS = slice(2, 4)
"""Those errors that are the model's and not the tracker's."""
_REACH = 1.3
"""Slopes are taken between points that lie this many sigmas to either side of a guess."""
_START_STEP = 0.0007
"""The same, for the pose at the start of the push [m]."""
_BEND_SHARE = 0.15
"""This share of the squared bend between those points counts as error."""
_ROD_FRICTION_VARIES = 1.5
"""How many times as much the rod's friction varies as the rest."""
_LEAST_SLACK = 0.0002
_HALVES_ALIKE = np.kron([[1.0, 0.8], [0.8, 1.0]], np.ones((3, 3)))
"""The correlation (6, 6) that the model's errors have between the halves of a push."""
_IS_TURN = np.array([0, 0, 1, 0, 0, 1])
_PUSHES_AT_ONCE = 16


class Components(NamedTuple):
    """Gaussians over the unknowns of `PushModel.hypotheses`."""

    mean: Array
    """(guesses, unknowns)"""
    covariance: Array
    """(guesses, unknowns, unknowns)"""
    stances: Array
    """(guesses, FEET, 2)"""


class LinearMeasurements(NamedTuple):
    """For each push and guess: `target` = `slopes` @ unknowns + an error, in metres. All are (pushes, guesses, ...)."""

    target: Array
    """(..., 6)"""
    slopes: Array
    """(..., 6, unknowns)"""
    least_error: Array
    """(..., 6, 6): the part of the error's covariance that is known."""
    errors: Array
    """(..., kinds, 6, 6): the other parts, each for an error of size one."""

    def rows(self, chosen: np.ndarray | slice) -> "LinearMeasurements":
        return LinearMeasurements(*(values[chosen] for values in self))

    def scatter(self, variances: Array) -> Array:
        """The error's covariance (pushes, guesses, 6, 6), given each kind's variance (guesses, kinds)."""
        return self.least_error + np.einsum("pgkij,gk->pgij", self.errors, variances)

    def misses(self, unknowns: Array) -> Array:
        """The errors (pushes, guesses, 6) that these values (guesses, unknowns) leave."""
        return self.target - np.matvec(self.slopes, unknowns)


def linearise(model: PushModel, pushes: Pushes, guesses: Components) -> LinearMeasurements:
    """The lines of these pushes, of which there is at least one."""
    roots = np.linalg.cholesky(guesses.covariance)
    # Each guess is tried at its mean, to both sides along each unknown, and with the start moved each way.
    steps = np.zeros((len(roots), 1 + 2 * model.unknowns + 6, model.unknowns))
    steps[:, 1:-6] = _REACH * np.hstack([roots.mT, -roots.mT])
    starts = np.zeros((*steps.shape[:2], 3))
    starts[:, -6:] = _START_STEP * np.vstack([np.eye(3), -np.eye(3)])
    vectors = (guesses.mean[:, None] + steps).reshape(-1, model.unknowns)
    stances = guesses.stances.repeat(steps.shape[1], axis=0)
    batches = (pushes.rows(slice(first, first + _PUSHES_AT_ONCE)) for first in range(0, len(pushes), _PUSHES_AT_ONCE))
    tried = np.concatenate([model.predict(batch, vectors, stances, starts.reshape(-1, 3)) for batch in batches])
    tried = tried.reshape(len(pushes), len(roots), -1, 6)
    centre, ahead, behind, start_ahead, start_behind = np.split(tried, [1, 1 + model.unknowns, -6, -3], axis=2)

    predicted = centre[:, :, 0]
    slopes = (ahead - behind).mT / (2 * _REACH) @ np.linalg.inv(roots)
    bends = (ahead + behind - 2 * centre) / _REACH**2
    by_start = (start_ahead - start_behind).mT / (2 * _START_STEP)
    sightings = pushes.counts.repeat(3, axis=1)[:, None, :, None]
    slack = np.square(pushes.slack)[:, None, None, None] + _LEAST_SLACK**2
    is_unseen = sightings == 0  # such a half gets an error of a metre
    seen = (pushes.seen * model.to_metres).reshape(-1, 1, 6)
    return LinearMeasurements(
        target=seen - predicted + np.matvec(slopes, guesses.mean),
        slopes=slopes,
        least_error=_BEND_SHARE * bends.mT @ bends + np.eye(6) * (slack + is_unseen),
        errors=np.stack([*_tracking_errors(by_start, sightings), *_model_errors(model, predicted, slopes)], axis=2),
    )


def _tracking_errors(by_start: Array, sightings: Array) -> tuple[Array, Array]:
    """Noise averages out over a half's sightings, but that of the first pose runs through the whole push."""
    own = np.eye(6) / sightings.clip(min=1)
    by_position, by_yaw = np.split(by_start, [2], axis=-1)
    return by_position @ by_position.mT + own * (1 - _IS_TURN), by_yaw @ by_yaw.mT + own * _IS_TURN


def _model_errors(model: PushModel, predicted: Array, slopes: Array) -> tuple[Array, Array]:
    by_com = slopes[..., COM] @ np.linalg.inv(model.com_scale) * model.obj.gyration_radius
    by_spread = slopes[..., [SPREAD]] / SPREAD_PRIOR.log_sigma
    by_friction = slopes[..., [ROD_FRICTION]] * _ROD_FRICTION_VARIES / ROD_FRICTION_PRIOR.log_sigma
    varying = np.concatenate([by_com, by_spread, by_friction], axis=-1)
    sizes = np.linalg.norm(predicted.reshape(*predicted.shape[:2], 2, 3), axis=-1).repeat(3, axis=-1)
    any_way = sizes[..., None] * sizes[..., None, :] * np.tile(np.eye(3), (2, 2))
    return varying @ varying.mT * _HALVES_ALIKE, any_way * _HALVES_ALIKE


TAILS = 4.0
"""The degrees of freedom of the Student-t distribution that a push's error follows."""
_MEMBER_SHARE = 0.8
"""Each member starts with this share of the prior's variance. The rest lies between the members."""
_USUAL_WEIGHT = 2.0
"""`NOISE_PRIOR` count as this many measurements of each kind of error."""
_LONGEST_STEP = 1.5
_FARTHEST = 4.5
"""A member moves by at most the first at a time, and stays within the second, in sigmas of the prior."""
_EVIDENCE_POWER = 0.5
"""The evidence is itself a rough estimate, so it counts for less, and no member is given up too soon."""
_SOLVES = 2


class FilterBudget(NamedTuple):
    """How much work a bank does."""

    members: int
    """An even number."""
    kept: int
    """How many pushes are kept."""
    revisited: int
    """How many of those are linearised again with each new batch: those for which it is longest ago."""
    rounds: int
    """How often that is done."""


class _Quadratic(NamedTuple):
    """For each member, the log density -x @ `precision` @ x / 2 + `pull` @ x + `constant`."""

    precision: Array
    pull: Array
    constant: Array

    def plus(self, other: "_Quadratic") -> "_Quadratic":
        return _Quadratic(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def at(self, values: Array) -> Array:
        return self.constant + np.vecdot(values, self.pull - np.matvec(self.precision, values) / 2)


def _weighted_sum(lines: LinearMeasurements, precisions: Array) -> _Quadratic:
    """The log density, but for a constant, of lines whose errors have these precisions (pushes, members, 6, 6)."""
    _, members, _, unknowns = lines.slopes.shape
    weighted = (precisions @ lines.slopes).swapaxes(0, 1).reshape(members, -1, unknowns)
    slopes = lines.slopes.swapaxes(0, 1).reshape(members, -1, unknowns)
    target = lines.target.swapaxes(0, 1).reshape(members, -1)
    return _Quadratic(weighted.mT @ slopes, np.vecmat(target, weighted), np.zeros(members))


def _robust_weights(squared_misses: Array, dimensions: Array) -> Array:
    """What a Student-t error counts for, at this squared Mahalanobis distance."""
    return (TAILS + dimensions) / (TAILS + squared_misses)


def _log_likelihoods(squared_misses: Array, scatter: Array, dimensions: Array) -> Array:
    return -np.linalg.slogdet(scatter).logabsdet / 2 - (TAILS + dimensions) / 2 * np.log1p(squared_misses / TAILS)


def _dimensions(pushes: Pushes) -> np.ndarray:
    """How many numbers (pushes, 1) each push measures."""
    return 3 * np.count_nonzero(pushes.counts, axis=1, keepdims=True)


class GaussianSum:
    """`guesses` with their `weights` (members,) are the posterior under the model's own, wide prior."""

    _pushes: Pushes
    _lines: LinearMeasurements

    def __init__(self, model: PushModel, effort: FilterBudget) -> None:
        self.model = model
        self._effort = effort
        rng = np.random.default_rng(0)
        stances = model.draw_stances(effort.members, rng)
        variance = np.full(model.unknowns, _MEMBER_SHARE)
        variance[FOOT_PLACES] = 1.0  # the stances differ already
        draws = rng.normal(size=(effort.members // 2, model.unknowns))
        draws = np.vstack([draws, -draws])
        mean = draws / draws.std(axis=0) * np.sqrt(1 - variance)
        covariance = np.tile(np.diag(variance), (effort.members, 1, 1))
        self.guesses = Components(mean, covariance, stances)
        self.weights = np.full(effort.members, 1 / effort.members)
        self.variances = np.tile(NOISE_PRIOR**2, (effort.members, 1))
        """(members, kinds): the square of each kind of error, as `NOISE_PRIOR` lists them."""
        self._prior = _Quadratic(np.linalg.inv(covariance), mean / variance, -np.vecdot(mean, mean / variance) / 2)
        self._staleness = np.zeros(0)
        """For each kept push, how many rounds ago it was linearised, or infinity if it never was."""

    def take_in(self, pushes: Pushes) -> None:
        """Learn from one push or more."""
        new = len(pushes)
        self._pushes = Pushes.joined([self._pushes, pushes]) if len(self._staleness) else pushes
        self._staleness = np.append(self._staleness, np.full(new, np.inf))
        for round_number in range(self._effort.rounds):
            self._linearise_stalest(new + self._effort.revisited)
            for solve in range(_SOLVES):
                self._solve(unseen=new if round_number == solve == 0 else 0)
        self._staleness[-new:] += 1  # they were linearised before the members had seen much of them
        if len(self._pushes) > self._effort.kept:
            self._retire(len(self._pushes) - self._effort.kept)

    def _linearise_stalest(self, count: int) -> None:
        chosen = np.argsort(-self._staleness, kind="stable")[:count]
        fresh = linearise(self.model, self._pushes.rows(chosen), self.guesses)
        had = np.count_nonzero(np.isfinite(self._staleness))
        lines = LinearMeasurements(*(np.empty((len(self._pushes), *values.shape[1:])) for values in fresh))
        for part, values in enumerate(lines):
            if had:
                values[:had] = self._lines[part]
            values[chosen] = fresh[part]
        self._lines = lines
        self._staleness += 1
        self._staleness[chosen] = 0

    def _solve(self, unseen: int) -> None:
        """One step of the fit. The last `unseen` pushes are judged by how far the members could expect to miss them."""
        lines = self._lines
        mean, covariance, _ = self.guesses
        dimensions = _dimensions(self._pushes)
        scatter = lines.scatter(self.variances)
        precisions = np.linalg.inv(scatter)
        misses = lines.misses(mean)
        squared = np.vecdot(misses, np.matvec(precisions, misses))
        if unseen:
            slopes = lines.slopes[-unseen:]
            expected = np.linalg.inv(scatter[-unseen:] + slopes @ covariance @ slopes.mT)
            squared[-unseen:] = np.vecdot(misses[-unseen:], np.matvec(expected, misses[-unseen:]))
        trusted = precisions * _robust_weights(squared, dimensions)[..., None, None]

        posterior = self._prior.plus(_weighted_sum(lines, trusted))
        covariance = np.linalg.inv((posterior.precision + posterior.precision.mT) / 2)
        step = np.matvec(covariance, posterior.pull) - mean
        step /= (np.abs(step).max(axis=1, keepdims=True) / _LONGEST_STEP).clip(min=1)
        mean = (mean + step).clip(-_FARTHEST, _FARTHEST)
        self.guesses = self.guesses._replace(mean=mean, covariance=covariance)

        misses = lines.misses(mean)
        pulls = np.matvec(precisions, misses)
        squared = np.vecdot(misses, pulls)
        self._weigh_members(_log_likelihoods(squared, scatter, dimensions).sum(axis=0))
        shown = _robust_weights(squared, dimensions)[..., None, None] * pulls[..., None] * pulls[..., None, :]
        unabsorbed = precisions - trusted @ (lines.slopes @ covariance @ lines.slopes.mT) @ precisions
        self._learn_errors(shown, unabsorbed)

    def _weigh_members(self, log_likelihood: Array) -> None:
        """By Laplace's approximation of each one's evidence."""
        mean, covariance, _ = self.guesses
        ratios = self.variances / NOISE_PRIOR**2
        of_errors = -_USUAL_WEIGHT / 2 * (np.log(ratios) + 1 / ratios).sum(axis=1)
        width = np.linalg.slogdet(covariance).logabsdet / 2
        self.weights = softmax(_EVIDENCE_POWER * (log_likelihood + self._prior.at(mean) + of_errors + width))

    def _learn_errors(self, shown: Array, unabsorbed: Array) -> None:
        """One step of variance component estimation: each kind's share of the misses, over its degrees of freedom."""
        squares = self.variances**2 * np.einsum("pgkij,pgij->gk", self._lines.errors, shown)
        freedom = self.variances * np.einsum("pgkij,pgij->gk", self._lines.errors, unabsorbed)
        self.variances = (squares + _USUAL_WEIGHT * NOISE_PRIOR**2) / (freedom.clip(min=0) + _USUAL_WEIGHT)

    def _retire(self, count: int) -> None:
        """Make the oldest pushes part of the prior, as they now stand."""
        lines = self._lines.rows(slice(count))
        mean = self.guesses.mean
        dimensions = _dimensions(self._pushes)[:count]
        scatter = lines.scatter(self.variances)
        precisions = np.linalg.inv(scatter)
        misses = lines.misses(mean)
        squared = np.vecdot(misses, np.matvec(precisions, misses))
        retired = _weighted_sum(lines, precisions * _robust_weights(squared, dimensions)[..., None, None])
        constant = _log_likelihoods(squared, scatter, dimensions).sum(axis=0) - retired.at(mean)
        self._prior = self._prior.plus(retired._replace(constant=constant))
        self._pushes = self._pushes.rows(slice(count, None))
        self._lines = self._lines.rows(slice(count, None))
        self._staleness = self._staleness[count:]
