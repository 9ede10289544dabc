"""Pushes as linear measurements of the unknowns, near each of several Gaussian guesses.

A push measures six numbers: the mean motion that was seen in each half of it. The slopes are taken across the width of
each guess, and not at its mean, since a push that sticks tells nothing of one that would just slip.
"""

from typing import NamedTuple

import numpy as np

from phys2real.estimation.hypotheses import COM, ROD_FRICTION, ROD_FRICTION_PRIOR, SPREAD, SPREAD_PRIOR, Model
from phys2real.estimation.pushes import Pushes
from phys2real.geometry.arrays import Array

USUAL_ERRORS = np.array([0.001, 0.001, 0.05, 0.025])
"""The usual size of each kind of error, in the order of `Lines.errors`:

- the tracker's noise in position [m];
- its noise in yaw, times the radius of gyration [m];
- the share by which the centre of friction, the support and the rod's friction vary from push to push;
- any other miss, as a share of the motion.
"""
ROUGHNESS = slice(2, 4)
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


class Guesses(NamedTuple):
    """Gaussians over the unknowns of `Model.hypotheses`."""

    mean: Array
    """(guesses, unknowns)"""
    covariance: Array
    """(guesses, unknowns, unknowns)"""
    stances: Array
    """(guesses, FEET, 2)"""


class Lines(NamedTuple):
    """For each push and guess: `target` = `slopes` @ unknowns + an error, in metres. All are (pushes, guesses, ...)."""

    target: Array
    """(..., 6)"""
    slopes: Array
    """(..., 6, unknowns)"""
    least_error: Array
    """(..., 6, 6): the part of the error's covariance that is known."""
    errors: Array
    """(..., kinds, 6, 6): the other parts, each for an error of size one."""

    def rows(self, chosen: np.ndarray | slice) -> "Lines":
        return Lines(*(values[chosen] for values in self))

    def scatter(self, variances: Array) -> Array:
        """The error's covariance (pushes, guesses, 6, 6), given each kind's variance (guesses, kinds)."""
        return self.least_error + np.einsum("pgkij,gk->pgij", self.errors, variances)

    def misses(self, unknowns: Array) -> Array:
        """The errors (pushes, guesses, 6) that these values (guesses, unknowns) leave."""
        return self.target - np.matvec(self.slopes, unknowns)


def linearise(model: Model, pushes: Pushes, guesses: Guesses) -> Lines:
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
    return Lines(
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


def _model_errors(model: Model, predicted: Array, slopes: Array) -> tuple[Array, Array]:
    by_com = slopes[..., COM] @ np.linalg.inv(model.com_scale) * model.obj.gyration_radius
    by_spread = slopes[..., [SPREAD]] / SPREAD_PRIOR.log_sigma
    by_friction = slopes[..., [ROD_FRICTION]] * _ROD_FRICTION_VARIES / ROD_FRICTION_PRIOR.log_sigma
    varying = np.concatenate([by_com, by_spread, by_friction], axis=-1)
    sizes = np.linalg.norm(predicted.reshape(*predicted.shape[:2], 2, 3), axis=-1).repeat(3, axis=-1)
    any_way = sizes[..., None] * sizes[..., None, :] * np.tile(np.eye(3), (2, 2))
    return varying @ varying.mT * _HALVES_ALIKE, any_way * _HALVES_ALIKE
