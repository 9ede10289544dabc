"""A table on which something pulls the object steadily, as a cable or a slope does.

Take a pull F, as a share of the sliding friction, and its torque T about the centre of friction. While a rod that
sticks moves the object by s, they turn it about the contact by s (r x F + T) / (c² + r²). There r leads from the
contact to that centre, and c is the support radius.
"""

import numpy as np

from phys2real.estimation.bank import Bank
from phys2real.estimation.hypotheses import UNKNOWNS, Model
from phys2real.estimation.pushes import Pushes
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import cross, dot, length, polar, rotate

PULL_SIGMA = 0.15
"""Of the prior, on each part of the pull and of its torque over the radius of gyration."""
_PULL = slice(UNKNOWNS, None)


class PulledModel(Model):
    """It has four more unknowns: the pull along the table's x and y, and its torque at a yaw of 0° and of 90°."""

    unknowns = UNKNOWNS + 4

    def predict(self, pushes: Pushes, vectors: Array, stances: Array, start_errors: Array) -> Array:
        seen = super().predict(pushes, vectors, stances, start_errors).reshape(len(pushes), -1, 2, 3)
        mechanics = self.hypotheses(vectors, stances).mechanics
        size = self.obj.gyration_radius
        pull, torques = np.split(PULL_SIGMA * vectors[:, _PULL], 2, axis=1)
        yaw = pushes.start[:, 2:]
        lever = mechanics.com - pushes.contact[:, None]
        torque = cross(lever, rotate(pull, -yaw)) + size * dot(polar(1.0, yaw), torques)
        turn_per_metre = torque / (mechanics.support_radius**2 + dot(lever, lever))

        turn = seen[..., 2] / size
        shift = seen[..., :2] + rotate(mechanics.com[:, None], turn) - mechanics.com[:, None]
        extra_turn = turn_per_metre[..., None] * np.hypot(length(shift), mechanics.support_radius[:, None] * turn)
        x, y = pushes.contact.T
        about_contact = np.column_stack([y, -x, np.full_like(x, size)])[:, None, None]
        return (seen + extra_turn[..., None] * about_contact).reshape(len(pushes), -1, 6)


def pull_in(bank: Bank) -> tuple[float, float]:
    """The size of the pull with its torque, and its sigma, from a bank over a `PulledModel`."""
    means = PULL_SIGMA * bank.guesses.mean[:, _PULL]
    mean = bank.weights @ means
    between = (means - mean)[:, None] * (means - mean)[..., None]
    covariance = np.tensordot(bank.weights, PULL_SIGMA**2 * bank.guesses.covariance[:, _PULL, _PULL] + between, 1)
    size = float(np.linalg.norm(mean))
    return size, size / float(np.sqrt(mean @ np.linalg.solve(covariance, mean)) + 1e-9)
