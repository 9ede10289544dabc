"""How much a push that is yet to be made would tell of the centre of mass (CoM)."""

from typing import NamedTuple

import numpy as np

from phys2real.estimation.filter import Filter
from phys2real.geometry.arrays import Array
from phys2real.sim.kernel import try_paths

_DRAWS = 96


class Forecast(NamedTuple):
    """What is expected of each of n pushes."""

    gain: Array
    """(n,): by how much it lowers the CoM's variance, summed over both axes [m²]."""
    motions: Array
    """(n, draws, 3): the ways in which it may move the object."""


def forecast(estimator: Filter, paths: Array) -> Forecast:
    """Try paths (n, waypoints, 2) of the object's frame on draws from the belief, and regress the CoM on the motion."""
    bank = estimator.bank
    model = bank.model
    draws = estimator.draws(_DRAWS)
    motions = try_paths(model.outline, model.rod_radius, paths, draws)

    in_metres = motions * model.to_metres
    mean = in_metres.mean(axis=1, keepdims=True)
    deviations = in_metres - mean
    position_noise, yaw_noise, varying, any_way = bank.weights @ bank.variances
    error = position_noise + yaw_noise + (varying + any_way) * np.square(mean).sum(axis=-1, keepdims=True)
    scatter = deviations.mT @ deviations / _DRAWS + error * np.eye(3)
    with_com = deviations.mT @ (draws.com - draws.com.mean(axis=0)) / _DRAWS
    explained = (with_com * np.linalg.solve(scatter, with_com)).sum(axis=(1, 2))
    return Forecast(explained, motions)
