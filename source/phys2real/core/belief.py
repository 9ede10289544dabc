"""Gaussian beliefs about the centre of mass (CoM), and their fusion."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array

CONTRADICTION = 0.8
"""The pushes contradict a prior once it is this likely to be wrong, which takes a miss of about three sigma."""


def _is_finite_number(value: Any) -> bool:
    try:
        return not isinstance(value, bool) and math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def finite_numbers(values: Any, name: str, *parts: str) -> tuple[float, ...]:
    """Convert a user's argument to a tuple of finite floats, or raise an `InputError` that says what was expected.

    Args:
        values: A list, a tuple or an array.
        name: The argument's name, for the message.
        *parts: The name of each number that is expected.
    """
    items = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, list | tuple) and len(items) == len(parts) and all(map(_is_finite_number, items)):
        return tuple(float(item) for item in items)
    raise InputError(f"{name} must be {len(parts)} finite numbers ({', '.join(parts)}), not {items!r:.80}.")


@dataclass(frozen=True)
class Belief:
    """Independent Gaussians over the CoM's x and y, in metres, in the object's frame."""

    mean: tuple[float, float]
    sigma: tuple[float, float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", finite_numbers(self.mean, "mean", "x", "y"))
        object.__setattr__(self, "sigma", finite_numbers(self.sigma, "sigma", "x", "y"))
        if min(self.sigma) <= 0:
            raise InputError(f"sigma must be above zero on both axes, not {self.sigma}. Try 0.01 for ±1 cm.")

    def __str__(self) -> str:
        x, y = (f"{100 * mean:+z.1f} ± {100 * sigma:.1f}" for mean, sigma in zip(self.mean, self.sigma, strict=True))
        return f"x {x} cm, y {y} cm"


class Beliefs(NamedTuple):
    """A batch of beliefs, one for each of n environments, with an estimator's optional extras."""

    mean: Array
    """(n, 2): the CoM in the object's frame [m]."""
    sigma: Array
    """(n, 2): its standard deviation [m]."""
    ensemble: "Beliefs | None" = None
    """The adaptation ensemble's own estimate, if the estimator has one."""
    doubt: Array | None = None
    """(n,): the probability that the prior is wrong, if the estimator can tell."""
    unaided: "Beliefs | None" = None
    """What the pushes alone say, without the prior, if the estimator can tell."""

    @classmethod
    def of(cls, *beliefs: Belief) -> "Beliefs":
        return cls(np.array([each.mean for each in beliefs]), np.array([each.sigma for each in beliefs]))

    def row(self, index: int) -> Belief:
        return Belief(self.mean[index].tolist(), self.sigma[index].tolist())


def fuse(mean_a: Array, sigma_a: Array, mean_b: Array, sigma_b: Array) -> tuple[Array, Array]:
    """Fuse two independent Gaussian estimates by inverse-variance weighting, element by element.

        mean = (m₁/s₁² + m₂/s₂²) / (1/s₁² + 1/s₂²),    sigma = (1/s₁² + 1/s₂²)^(-1/2)

    Args:
        mean_a: m₁, the first estimate's mean.
        sigma_a: s₁, its standard deviation.
        mean_b: m₂, the second estimate's mean.
        sigma_b: s₂, its standard deviation.
    """
    spread = np.hypot(sigma_a, sigma_b)  # this form neither overflows nor divides by zero at extreme sigmas
    return mean_a + (sigma_a / spread) ** 2 * (mean_b - mean_a), sigma_a / spread * sigma_b
