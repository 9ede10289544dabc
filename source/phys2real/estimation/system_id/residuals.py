"""What fitted physics still misses, and the network that learns it."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from phys2real.estimation.pushes import Pushes
from phys2real.estimation.system_id.replay import Physics, from_outside
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import motion_between, moved
from phys2real.sim.correction import FEATURES, HIDDEN, PULL_FEATURES, Correction, Network

LEAST_PUSHES = 30
"""No network is trained on fewer."""
_USUAL_MISS = 0.001
"""Misses beyond this count by their size, and no longer by its square [m]."""
_PULL_DECAY = 60.0
_OUTPUT_DECAY = 2000.0
"""Weights are kept small by these: those from the `PULL_FEATURES` to the turn, and all the other outputs'."""
_HIDDEN_DECAY = 0.3
_ITERATIONS = 300


class _Misses(NamedTuple):
    """Pushes as linear measurements of the turn and the slide that a correction should add, in metres."""

    features: Array
    """(n, FEATURES)"""
    effects: Array
    """(n, 3, 2): how each of the two moves the object, for a share of one."""
    misses: Array
    """(n, 3): the logged motion, less the predicted one."""


def _between(physics: Physics, before: Array, after: Array) -> Array:
    """From poses (..., 3) to others: the shift of the centre of mass, and the turn times the radius of gyration."""
    com = np.append(physics.mechanics.com[0], 0.0)
    return motion_between(moved(before, com), moved(after, com)) * (1, 1, physics.obj.gyration_radius)


def _misses(physics: Physics, pushes: Pushes) -> _Misses:
    steps = physics.steps(pushes.start, from_outside(pushes))
    effects = [_between(physics, steps.after, steps.changed(0.01 * unit))[:, 0] / 0.01 for unit in np.eye(2)]
    misses = _between(physics, steps.after[:, 0], moved(pushes.start, pushes.motion))
    return _Misses(steps.features[:, 0], np.stack(effects, axis=-1), misses)


def learn_correction(physics: Physics, pushes: Pushes) -> Correction | None:
    """The network that best mends the physics on these informative pushes. None if they are too few."""
    if len(pushes) < LEAST_PUSHES:
        return None
    features, effects, misses = _misses(physics, pushes)
    first_hidden = np.random.default_rng(0).normal(0, FEATURES**-0.5, (FEATURES + 1, HIDDEN))
    scale = 1 / features.std(axis=0).clip(min=0.1)
    first = Network(features.mean(axis=0), scale, first_hidden, np.zeros((FEATURES + HIDDEN + 1, 2)))
    inputs = np.column_stack([first.standardised(features), np.ones(len(features))])
    output_decay = np.full(first.output.shape, _OUTPUT_DECAY)
    output_decay[PULL_FEATURES, 0] = output_decay[-1, 0] = _PULL_DECAY

    def unpacked(weights: Array) -> tuple[Array, Array]:
        hidden, output = np.split(weights, [first.hidden.size])
        return hidden.reshape(first.hidden.shape), output.reshape(first.output.shape)

    def loss_and_gradient(weights: Array) -> tuple[float, Array]:
        hidden, output = unpacked(weights)
        units = np.tanh(inputs @ hidden)
        layer = np.hstack([inputs[:, :-1], units, inputs[:, -1:]])
        left = (np.matvec(effects, layer @ output) - misses) / _USUAL_MISS
        losses = np.sqrt(1 + np.vecdot(left, left))
        by_shares = np.vecmat(left / losses[:, None], effects) / _USUAL_MISS
        by_hidden = inputs.T @ (by_shares @ output[FEATURES:-1].T * (1 - units**2)) + _HIDDEN_DECAY * hidden
        by_output = layer.T @ by_shares + output_decay * output
        decay = _HIDDEN_DECAY * np.square(hidden).sum() + (output_decay * np.square(output)).sum()
        return losses.sum() + decay / 2, np.append(by_hidden, by_output)

    start = np.append(first.hidden, first.output)
    found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS})
    hidden, output = unpacked(found.x)
    weights = first._replace(hidden=hidden, output=output)._asdict()
    return Correction(**{name: values.round(5).tolist() for name, values in weights.items()})
