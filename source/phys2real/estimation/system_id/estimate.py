"""A number that was measured."""

from pydantic import NonNegativeFloat

from phys2real.core.files import Record

VAGUE = 0.06
"""A time whose sigma is larger than this was not measured [s]."""


class Estimate(Record):
    """A mean and its standard deviation."""

    mean: float
    sigma: NonNegativeFloat
