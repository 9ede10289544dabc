"""One measured quantity beside its trained range, how it is displayed, and which of several is the root cause."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeFloat

from phys2real.core.files import Record

VAGUE = 0.06
"""A latency or a lag whose sigma is larger than this counts as not measured [s]."""


class Estimate(Record):
    """A mean and its standard deviation."""

    mean: float
    sigma: NonNegativeFloat


type Gap = Literal["visual", "sensor", "dynamics", "control", "task"]
"""The kinds of sim-to-real gap. `visual` is a fault of the tracker, and `sensor` is its noise or calibration."""
type Unit = Literal["", "%", "mm", "cm", "°", "ms", "ms/s", "cm/s", "kg", "times"]

COLUMNS = ("Kind of gap", "Quantity", "Measured", "Trained range", "Tolerance", "Verdict")
"""The headings above a list of `Measurement.row`."""
_CLEARLY_OUT = 2.0
"""A measurement that is this many tolerances outside its trained range is clearly wrong."""
_WELL_BEFORE = 5.0
"""A persistent flaw that shows this long before an event may have caused that event [s]."""
_FEW_FAULTS = 2


class _Format(NamedTuple):
    per_si_unit: float
    decimals: int
    suffix: str
    si_unit: str


_FORMATS: dict[Unit, _Format] = {
    "": _Format(1, 2, "", ""),
    "times": _Format(1, 0, "", ""),
    "%": _Format(100, 0, "%", ""),
    "mm": _Format(1000, 1, " mm", "m"),
    "cm": _Format(100, 1, " cm", "m"),
    "°": _Format(math.degrees(1), 1, "°", "rad"),
    "ms": _Format(1000, 0, " ms", "s"),
    "ms/s": _Format(1000, 0, " ms/s", "s/s"),
    "kg": _Format(1, 3, " kg", "kg"),
    "cm/s": _Format(100, 1, " cm/s", "m/s"),
}


class CausalRank(IntEnum):
    """The order in which flaws are blamed. A flaw of each rank can be an effect of those before it."""

    EVENT = 0
    """It happens at one moment, as a lost object does."""
    STANDING = 1
    """It holds throughout, as a latency does."""
    CONTACT = 2
    """It is in how the object responds to a push."""
    AFTERMATH = 3
    """Any other flaw may lead to it, as to a clipped target."""


def scale_of(unit: Unit) -> float:
    """The factor from the SI unit to this unit."""
    return _FORMATS[unit].per_si_unit


def shown(unit: Unit, *values: float, between: str = " ± ") -> str:
    """Format values for display.

    Args:
        unit: The unit to display them in.
        *values: In SI units: one value, a mean and its sigma, or the two ends of a range.
        between: The text between them. Unless it is " ± ", equal ends are shown once.
    """
    style = _FORMATS[unit]
    numbers = [f"{style.per_si_unit * value:z.{style.decimals}f}" for value in values]
    if between != " ± ":
        numbers = list(dict.fromkeys(numbers))
    return between.join(numbers) + style.suffix


@dataclass(frozen=True)
class Measurement:
    """One quantity, compared with its `trained` range. Numbers are in SI units, and `unit` is only for display."""

    gap: Gap
    name: str
    rank: CausalRank
    unit: Unit
    trained: tuple[float, float]
    tolerance: float
    value: float | None = None
    """None if the logs do not determine it. `needs` then says what they lack."""
    sigma: float | None = None
    excess: float = 0.0
    """How far the value is outside `trained`, in units of the tolerance plus two sigmas."""
    time: float = 0.0
    """When the flaw first shows, from the start of the trial [s]."""
    detail: str = ""
    next_step: str = ""
    needs: str = ""
    explains_all: bool = False
    """Whether this flaw invalidates every other measurement, as an object that tips over does."""

    @property
    def is_out(self) -> bool:
        return self.excess > 1

    @property
    def measured(self) -> str:
        if self.value is None:
            return "-"
        return shown(self.unit, self.value, self.sigma) if self.sigma else shown(self.unit, self.value)

    @property
    def trained_with(self) -> str:
        return shown(self.unit, *self.trained, between=" to ")

    def row(self) -> tuple[str, ...]:
        """The cells under `COLUMNS`."""
        verdict = "OUTSIDE" if self.is_out else "ok"
        return self.gap, self.name, self.measured, self.trained_with, shown(self.unit, self.tolerance), verdict

    def __str__(self) -> str:
        if self.rank == CausalRank.EVENT and self.detail:
            return self.detail
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.name} is {self.measured}{detail}; trained with {self.trained_with}"

    def to_json(self) -> dict[str, Any]:
        return {
            "gap": self.gap,
            "name": self.name,
            "value": self.value,
            "sigma": self.sigma,
            "trained": self.trained,
            "tolerance": self.tolerance,
            "unit": _FORMATS[self.unit].si_unit,
            "is_out": self.is_out,
            **({"needs": self.needs} if self.value is None else {}),
        }


def first_cause(measurements: Iterable[Measurement]) -> Measurement | None:
    """The root cause among the measurements that are out of range, or None if none is.

    A flaw that `explains_all` comes first. Otherwise it is the earliest event, and without an event it is the
    measurement that is farthest out among those of the first `CausalRank`.
    """
    out = [each for each in measurements if each.is_out]
    if decisive := [each for each in out if each.explains_all]:
        return decisive[0]
    events = [each for each in out if each.rank == CausalRank.EVENT]
    others = [each for each in out if each.rank > CausalRank.EVENT]
    event = min(events, key=lambda each: each.time, default=None)
    other = min(others, key=lambda each: (each.rank, -each.excess), default=None)
    if event is None or other is None:
        return event or other
    # If a trial was wrong from the start, one or two late faults of the tracker are an effect and not the cause.
    came_first = (
        other.rank == CausalRank.STANDING and other.excess > _CLEARLY_OUT and other.time + _WELL_BEFORE < event.time
    )
    is_frequent = event.unit == "times" and (event.value or 0) > _FEW_FAULTS
    return other if came_first and not is_frequent else event
