"""One thing that a log shows, beside the range that the run was trained with."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

type Gap = Literal["visual", "sensor", "dynamics", "control", "task"]
type Unit = Literal["", "%", "mm", "cm", "°", "ms", "ms/s", "cm/s", "times"]

COLUMNS = ("Gap", "What", "Measured", "Trained with", "Tolerance", "")
_SHOWN: dict[Unit, tuple[float, int, str]] = {
    # how many make the SI unit, decimals, the SI unit
    "": (1, 2, ""),
    "times": (1, 0, ""),
    "%": (100, 0, ""),
    "mm": (1000, 1, "m"),
    "cm": (100, 1, "m"),
    "°": (math.degrees(1), 1, "rad"),
    "ms": (1000, 0, "s"),
    "ms/s": (1000, 0, "s/s"),
    "cm/s": (100, 1, "m/s"),
}
_CLEAR, _WELL_BEFORE, _FEW_SLIPS = 2.0, 5.0, 2


class Rank(IntEnum):
    """Each can be the effect of those before it."""

    EVENT = 0
    STANDING = 1
    CONTACT = 2
    AFTERMATH = 3


def scale_of(unit: Unit) -> float:
    """How many make the SI unit."""
    return _SHOWN[unit][0]


def shown(unit: Unit, *values: float, between: str = " ± ") -> str:
    scale, decimals, _ = _SHOWN[unit]
    suffix = "" if unit in ("", "times") else unit if unit in ("%", "°") else f" {unit}"
    numbers = [f"{scale * value:z.{decimals}f}" for value in values]
    return between.join(numbers if between == " ± " else dict.fromkeys(numbers)) + suffix


@dataclass(frozen=True)
class Measurement:
    gap: Gap
    name: str
    rank: Rank
    unit: Unit
    trained: tuple[float, float]
    tolerance: float
    value: float | None = None
    """In SI units. None if the log cannot tell, and then `needs` says what it lacks."""
    sigma: float | None = None
    excess: float = 0.0
    """How far outside `trained` it is, in tolerances."""
    time: float = 0.0
    """When it first shows, from the start of the trial."""
    detail: str = ""
    next_step: str = ""
    needs: str = ""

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
        """Of `COLUMNS`."""
        verdict = "cannot tell" if self.value is None else "OUTSIDE" if self.is_out else "ok"
        return self.gap, self.name, self.measured, self.trained_with, shown(self.unit, self.tolerance), verdict

    def __str__(self) -> str:
        if self.rank == Rank.EVENT and self.detail:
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
            "unit": _SHOWN[self.unit][2],
            "is_out": self.is_out,
            **({"needs": self.needs} if self.value is None else {}),
        }


def first_cause(measurements: Iterable[Measurement]) -> Measurement | None:
    """The earliest event; or else what is farthest out of range, among things that nothing else explains."""
    out = [each for each in measurements if each.is_out]
    event = min((each for each in out if each.rank == Rank.EVENT), key=lambda each: each.time, default=None)
    other = min((each for each in out if each.rank > Rank.EVENT), key=lambda m: (m.rank, -m.excess), default=None)
    if event is None or other is None:
        return event or other
    # A slip or two, late in a trial that was wrong from the start, are its effect.
    came_first = other.rank == Rank.STANDING and other.excess > _CLEAR and other.time + _WELL_BEFORE < event.time
    return other if came_first and (event.unit != "times" or (event.value or 0) <= _FEW_SLIPS) else event
