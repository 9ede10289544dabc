"""A Gaussian-sum filter over the parameters of `PushModel`, which are constant during a trial.

The posterior is a weighted sum of Gaussians. Each component starts from a different stance of the object's feet, as in
multiple-model estimation. A particle filter would need millions of particles in these 17 dimensions.

Each component gets an iterated Kalman update in information form. The push model is linearised as z = H x + e, where
the noise e has the covariance R. With the prior's information matrix Λ₀ and information vector η₀,

    Λ = Λ₀ + Σ w Hᵀ R⁻¹ H,    η = η₀ + Σ w Hᵀ R⁻¹ z,    mean = Λ⁻¹ η,    covariance = Λ⁻¹.

- H comes from statistical linearisation: central differences between sigma points. A derivative at the mean would not
  do, since a contact that sticks says nothing about one that is about to slip.
- The noise is Student-t, so each push has the weight w = (4 + d) / (4 + eᵀ R⁻¹ e), where d is its dimension.
- R is a sum of four kinds of noise, whose variances each component learns by variance component estimation.
- A component's weight is its evidence, by Laplace's approximation.

The latest pushes form a sliding window, and are linearised again as the components move. Older pushes are folded into
Λ₀ and η₀, so the cost of an update is bounded. The filter is deterministic.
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
"""The prior standard deviation of each kind of noise, in the order of `LinearMeasurements.noise_terms`:

- the tracker's noise in position [m];
- the tracker's noise in yaw, times the radius of gyration [m];
- the relative variation of the centre of friction, the support radius and the pusher's friction from push to push;
- any other model error, as a share of the motion.
"""
MODEL_ERRORS = slice(2, 4)
"""The kinds of noise that come from the push model, and not from the tracker."""
_SIGMA_POINT_SPREAD = 1.3
"""The distance of the sigma points from a component's mean, in standard deviations."""
_START_STEP = 0.0007
"""The finite-difference step for the object's pose at the start of a push [m]."""
_CURVATURE_SHARE = 0.15
"""The share of the squared second difference between sigma points that is added to the noise as linearisation error."""
_ROD_FRICTION_VARIES = 1.5
"""The pusher's friction varies from push to push this many times as much as the other parameters do."""
_LEAST_SLACK = 0.0002
_HALVES_ALIKE = np.kron([[1.0, 0.8], [0.8, 1.0]], np.ones((3, 3)))
"""The correlation (6, 6) of the model's errors between the two halves of a push."""
_IS_TURN = np.array([0, 0, 1, 0, 0, 1])
_PUSHES_AT_ONCE = 16


class Components(NamedTuple):
    """The Gaussians of the sum, over the state vector of `PushModel`."""

    mean: Array
    """(components, unknowns)"""
    covariance: Array
    """(components, unknowns, unknowns)"""
    stances: Array
    """(components, FEET, 2): the stance that each component's feet are relative to [m]."""


class LinearMeasurements(NamedTuple):
    """Pushes linearised about each component: `value = jacobian @ state + noise`, in metres.

    A push measures six numbers, the mean motion in each of its halves. Arrays are (pushes, components, ...).
    """

    value: Array
    """(..., 6)"""
    jacobian: Array
    """(..., 6, unknowns)"""
    fixed_noise: Array
    """(..., 6, 6): the part of the noise covariance that is not learned."""
    noise_terms: Array
    """(..., kinds, 6, 6): the covariance that each kind of noise in `NOISE_PRIOR` adds at unit variance."""

    def rows(self, chosen: np.ndarray | slice) -> "LinearMeasurements":
        return LinearMeasurements(*(values[chosen] for values in self))

    def noise_covariance(self, variances: Array) -> Array:
        """R (pushes, components, 6, 6), given the variance (components, kinds) of each kind of noise."""
        return self.fixed_noise + np.einsum("pgkij,gk->pgij", self.noise_terms, variances)

    def residuals(self, unknowns: Array) -> Array:
        """The residuals (pushes, components, 6) at a state (components, unknowns) for each component."""
        return self.value - np.matvec(self.jacobian, unknowns)


def linearise(model: PushModel, pushes: Pushes, components: Components) -> LinearMeasurements:
    """Linearise the push model about each component, by central differences between sigma points.

    Args:
        model: The measurement model.
        pushes: At least one push.
        components: The Gaussians whose means and covariances place the sigma points.
    """
    roots = np.linalg.cholesky(components.covariance)
    # The model is evaluated at each mean, at two sigma points for each unknown, and with the start moved each way.
    steps = np.zeros((len(roots), 1 + 2 * model.unknowns + 6, model.unknowns))
    steps[:, 1:-6] = _SIGMA_POINT_SPREAD * np.hstack([roots.mT, -roots.mT])
    starts = np.zeros((*steps.shape[:2], 3))
    starts[:, -6:] = _START_STEP * np.vstack([np.eye(3), -np.eye(3)])
    vectors = (components.mean[:, None] + steps).reshape(-1, model.unknowns)
    stances = components.stances.repeat(steps.shape[1], axis=0)
    batches = (pushes.rows(slice(first, first + _PUSHES_AT_ONCE)) for first in range(0, len(pushes), _PUSHES_AT_ONCE))
    tried = np.concatenate([model.predict(batch, vectors, stances, starts.reshape(-1, 3)) for batch in batches])
    tried = tried.reshape(len(pushes), len(roots), -1, 6)
    centre, ahead, behind, start_ahead, start_behind = np.split(tried, [1, 1 + model.unknowns, -6, -3], axis=2)

    predicted = centre[:, :, 0]
    jacobian = (ahead - behind).mT / (2 * _SIGMA_POINT_SPREAD) @ np.linalg.inv(roots)
    curvature = (ahead + behind - 2 * centre) / _SIGMA_POINT_SPREAD**2
    by_start = (start_ahead - start_behind).mT / (2 * _START_STEP)
    detections = pushes.counts.repeat(3, axis=1)[:, None, :, None]
    slack = np.square(pushes.slack)[:, None, None, None] + _LEAST_SLACK**2
    is_unseen = detections == 0  # a half with no detection gets a noise of 1 m, and so no weight
    seen = (pushes.seen * model.to_metres).reshape(-1, 1, 6)
    return LinearMeasurements(
        value=seen - predicted + np.matvec(jacobian, components.mean),
        jacobian=jacobian,
        fixed_noise=_CURVATURE_SHARE * curvature.mT @ curvature + np.eye(6) * (slack + is_unseen),
        noise_terms=np.stack(
            [*_tracking_errors(by_start, detections), *_model_errors(model, predicted, jacobian)], axis=2
        ),
    )


def _tracking_errors(by_start: Array, detections: Array) -> tuple[Array, Array]:
    """The noise terms of the tracked position and yaw.

    Noise averages out over the detections in a half, but the noise of the starting pose affects the whole push.
    """
    own = np.eye(6) / detections.clip(min=1)
    by_position, by_yaw = np.split(by_start, [2], axis=-1)
    return by_position @ by_position.mT + own * (1 - _IS_TURN), by_yaw @ by_yaw.mT + own * _IS_TURN


def _model_errors(model: PushModel, predicted: Array, jacobian: Array) -> tuple[Array, Array]:
    """The noise terms of the parameters that vary from push to push, and of any other model error."""
    by_com = jacobian[..., COM] @ np.linalg.inv(model.com_scale) * model.obj.gyration_radius
    by_spread = jacobian[..., [SPREAD]] / SPREAD_PRIOR.log_sigma
    by_friction = jacobian[..., [ROD_FRICTION]] * _ROD_FRICTION_VARIES / ROD_FRICTION_PRIOR.log_sigma
    varying = np.concatenate([by_com, by_spread, by_friction], axis=-1)
    sizes = np.linalg.norm(predicted.reshape(*predicted.shape[:2], 2, 3), axis=-1).repeat(3, axis=-1)
    any_way = sizes[..., None] * sizes[..., None, :] * np.tile(np.eye(3), (2, 2))
    return varying @ varying.mT * _HALVES_ALIKE, any_way * _HALVES_ALIKE


STUDENT_T_DOF = 4.0
"""The degrees of freedom of the noise's Student-t distribution."""
_COMPONENT_SHARE = 0.8
"""Each component starts with this share of the prior's variance. The spread of their means makes up the rest."""
_NOISE_PRIOR_WEIGHT = 2.0
"""`NOISE_PRIOR` counts as this many measurements of each kind of noise."""
_LONGEST_STEP = 1.5
_FARTHEST = 4.5
"""The longest step of a mean in one iteration, and its bound, both in standard deviations of the prior."""
_EVIDENCE_POWER = 0.5
"""The evidence is only approximate, so it is tempered by this exponent. No component is then given up too soon."""
_SOLVES = 2


class FilterBudget(NamedTuple):
    """How much computation the filter spends on each update."""

    components: int
    """The number of Gaussians. It must be even."""
    window: int
    """The number of latest pushes that are kept for linearising again."""
    relinearised: int
    """How many of those are linearised again in each round. The ones with the oldest linearisation are chosen."""
    rounds: int
    """The number of rounds of linearising and solving in one update."""


class _InformationForm(NamedTuple):
    """For each component, the log density `-x @ precision @ x / 2 + information @ x + constant`."""

    precision: Array
    information: Array
    constant: Array

    def plus(self, other: "_InformationForm") -> "_InformationForm":
        return _InformationForm(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def at(self, values: Array) -> Array:
        return self.constant + np.vecdot(values, self.information - np.matvec(self.precision, values) / 2)


def _weighted_sum(measurements: LinearMeasurements, precisions: Array) -> _InformationForm:
    """Σ Hᵀ R⁻¹ H and Σ Hᵀ R⁻¹ z over the pushes, where `precisions` (pushes, components, 6, 6) is R⁻¹."""
    _, count, _, unknowns = measurements.jacobian.shape
    weighted = (precisions @ measurements.jacobian).swapaxes(0, 1).reshape(count, -1, unknowns)
    jacobian = measurements.jacobian.swapaxes(0, 1).reshape(count, -1, unknowns)
    value = measurements.value.swapaxes(0, 1).reshape(count, -1)
    return _InformationForm(weighted.mT @ jacobian, np.vecmat(value, weighted), np.zeros(count))


def _robust_weights(squared_distances: Array, dimensions: Array) -> Array:
    """The weight w of a Student-t measurement at this squared Mahalanobis distance."""
    return (STUDENT_T_DOF + dimensions) / (STUDENT_T_DOF + squared_distances)


def _log_likelihoods(squared_distances: Array, noise_covariance: Array, dimensions: Array) -> Array:
    return -np.linalg.slogdet(noise_covariance).logabsdet / 2 - (STUDENT_T_DOF + dimensions) / 2 * np.log1p(
        squared_distances / STUDENT_T_DOF
    )


def _dimensions(pushes: Pushes) -> np.ndarray:
    """The dimension d (pushes, 1) of each measurement: 3 for each half of the push that has a detection."""
    return 3 * np.count_nonzero(pushes.counts, axis=1, keepdims=True)


class GaussianSum:
    """The posterior over the state of `model`: the Gaussians `components`, with their `weights` (components,).

    It starts from the model's own wide prior. The user's prior on the centre of mass is applied later, by `ComFilter`.
    """

    _pushes: Pushes
    _measurements: LinearMeasurements

    def __init__(self, model: PushModel, budget: FilterBudget) -> None:
        self.model = model
        self._budget = budget
        rng = np.random.default_rng(0)
        stances = model.draw_stances(budget.components, rng)
        variance = np.full(model.unknowns, _COMPONENT_SHARE)
        variance[FOOT_PLACES] = 1.0  # the stances differ already
        draws = rng.normal(size=(budget.components // 2, model.unknowns))
        draws = np.vstack([draws, -draws])
        mean = draws / draws.std(axis=0) * np.sqrt(1 - variance)
        covariance = np.tile(np.diag(variance), (budget.components, 1, 1))
        self.components = Components(mean, covariance, stances)
        self.weights = np.full(budget.components, 1 / budget.components)
        self.variances = np.tile(NOISE_PRIOR**2, (budget.components, 1))
        """(components, kinds): the learned variance of each kind of noise in `NOISE_PRIOR`."""
        self._prior = _InformationForm(
            np.linalg.inv(covariance), mean / variance, -np.vecdot(mean, mean / variance) / 2
        )
        self._staleness = np.zeros(0)
        """For each push in the window, how many rounds ago it was linearised. It is infinite for a new push."""

    def update(self, pushes: Pushes) -> None:
        """Update the components and their weights with one or more pushes."""
        new = len(pushes)
        self._pushes = Pushes.joined([self._pushes, pushes]) if len(self._staleness) else pushes
        self._staleness = np.append(self._staleness, np.full(new, np.inf))
        for round_number in range(self._budget.rounds):
            self._linearise_stalest(new + self._budget.relinearised)
            for solve in range(_SOLVES):
                self._solve(unseen=new if round_number == solve == 0 else 0)
        self._staleness[-new:] += 1  # they were linearised about means that they have since moved
        if len(self._pushes) > self._budget.window:
            self._fold_into_prior(len(self._pushes) - self._budget.window)

    def _linearise_stalest(self, count: int) -> None:
        chosen = np.argsort(-self._staleness, kind="stable")[:count]
        fresh = linearise(self.model, self._pushes.rows(chosen), self.components)
        had = np.count_nonzero(np.isfinite(self._staleness))
        measurements = LinearMeasurements(*(np.empty((len(self._pushes), *values.shape[1:])) for values in fresh))
        for part, values in enumerate(measurements):
            if had:
                values[:had] = self._measurements[part]
            values[chosen] = fresh[part]
        self._measurements = measurements
        self._staleness += 1
        self._staleness[chosen] = 0

    def _solve(self, unseen: int) -> None:
        """One iteration of the Kalman update, followed by an update of the weights and the noise.

        The last `unseen` pushes have not yet moved the means. So their robust weights use the innovation covariance H P
        Hᵀ + R in place of R.
        """
        measurements = self._measurements
        mean, covariance, _ = self.components
        dimensions = _dimensions(self._pushes)
        noise_covariance = measurements.noise_covariance(self.variances)
        precisions = np.linalg.inv(noise_covariance)
        residuals = measurements.residuals(mean)
        squared = np.vecdot(residuals, np.matvec(precisions, residuals))
        if unseen:
            jacobian = measurements.jacobian[-unseen:]
            expected = np.linalg.inv(noise_covariance[-unseen:] + jacobian @ covariance @ jacobian.mT)
            squared[-unseen:] = np.vecdot(residuals[-unseen:], np.matvec(expected, residuals[-unseen:]))
        trusted = precisions * _robust_weights(squared, dimensions)[..., None, None]

        posterior = self._prior.plus(_weighted_sum(measurements, trusted))
        covariance = np.linalg.inv((posterior.precision + posterior.precision.mT) / 2)
        step = np.matvec(covariance, posterior.information) - mean
        step /= (np.abs(step).max(axis=1, keepdims=True) / _LONGEST_STEP).clip(min=1)
        mean = (mean + step).clip(-_FARTHEST, _FARTHEST)
        self.components = self.components._replace(mean=mean, covariance=covariance)

        residuals = measurements.residuals(mean)
        scaled_residuals = np.matvec(precisions, residuals)
        squared = np.vecdot(residuals, scaled_residuals)
        self._weigh_components(_log_likelihoods(squared, noise_covariance, dimensions).sum(axis=0))
        shown = (
            _robust_weights(squared, dimensions)[..., None, None]
            * scaled_residuals[..., None]
            * scaled_residuals[..., None, :]
        )
        unabsorbed = precisions - trusted @ (measurements.jacobian @ covariance @ measurements.jacobian.mT) @ precisions
        self._learn_noise(shown, unabsorbed)

    def _weigh_components(self, log_likelihood: Array) -> None:
        """Set each component's weight to Laplace's approximation of its evidence, tempered."""
        mean, covariance, _ = self.components
        ratios = self.variances / NOISE_PRIOR**2
        of_errors = -_NOISE_PRIOR_WEIGHT / 2 * (np.log(ratios) + 1 / ratios).sum(axis=1)
        width = np.linalg.slogdet(covariance).logabsdet / 2
        self.weights = softmax(_EVIDENCE_POWER * (log_likelihood + self._prior.at(mean) + of_errors + width))

    def _learn_noise(self, shown: Array, unabsorbed: Array) -> None:
        """One step of variance component estimation: each kind's sum of squared residuals, over its redundancy."""
        squares = self.variances**2 * np.einsum("pgkij,pgij->gk", self._measurements.noise_terms, shown)
        freedom = self.variances * np.einsum("pgkij,pgij->gk", self._measurements.noise_terms, unabsorbed)
        self.variances = (squares + _NOISE_PRIOR_WEIGHT * NOISE_PRIOR**2) / (freedom.clip(min=0) + _NOISE_PRIOR_WEIGHT)

    def _fold_into_prior(self, count: int) -> None:
        """Move the oldest `count` pushes out of the window and into the prior, at their present linearisation."""
        measurements = self._measurements.rows(slice(count))
        mean = self.components.mean
        dimensions = _dimensions(self._pushes)[:count]
        noise_covariance = measurements.noise_covariance(self.variances)
        precisions = np.linalg.inv(noise_covariance)
        residuals = measurements.residuals(mean)
        squared = np.vecdot(residuals, np.matvec(precisions, residuals))
        retired = _weighted_sum(measurements, precisions * _robust_weights(squared, dimensions)[..., None, None])
        constant = _log_likelihoods(squared, noise_covariance, dimensions).sum(axis=0) - retired.at(mean)
        self._prior = self._prior.plus(retired._replace(constant=constant))
        self._pushes = self._pushes.rows(slice(count, None))
        self._measurements = self._measurements.rows(slice(count, None))
        self._staleness = self._staleness[count:]
