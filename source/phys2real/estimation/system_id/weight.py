"""What `identify` and `fit` report of a `Weighing`: mass times friction, the table's friction, and warnings."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

from scipy.constants import g as GRAVITY

from phys2real.core.episode import Episode
from phys2real.core.errors import InputError
from phys2real.estimation.system_id.measurement import Estimate

if TYPE_CHECKING:
    from phys2real.estimation.weighing import ForceFrame, Weighing

MASSES = (0.001, 50.0)
"""The plausible range of a pushed object's mass [kg]."""
FRICTIONS = (0.01, 3.0)
"""The plausible range of a table's coefficient of friction."""
_TURNING_FRAME = (
    "The force is not used: force_x and force_y do not follow the direction in which the object slides. They may be in "
    "the frame of a sensor that is turned, or turns with the tool, or one may be the vertical force. Rotate them into "
    "the frame of pusher_x and pusher_y, or give only their magnitude, as `force`."
)


class Weight(NamedTuple):
    """What the logged force shows. None is what it does not determine."""

    mass_times_friction: Estimate | None = None
    """The object's mass times its coefficient of friction on the table [kg]."""
    table_friction: Estimate | None = None
    warnings: tuple[str, ...] = ()


def require_mass(mass: float | None) -> None:
    """Refuse a mass that is not plausible in kilograms."""
    least, most = MASSES
    if mass is not None and not (isinstance(mass, Real) and least <= mass <= most):
        raise InputError(f"A mass of {mass!r:.40} is not from {least:g} to {most:g}. Give it in kilograms.")


def _frame_warnings(frame: "ForceFrame") -> tuple[str, ...]:
    """A warning that says how the force was corrected, if it is in another fixed frame than the base frame."""
    if frame.is_mirrored:
        cause = "is mirrored, as when one axis is reversed or the two are swapped"
    elif frame.turn:
        side = "anticlockwise" if frame.turn > 0 else "clockwise"
        cause = (
            f"lies {abs(math.degrees(frame.turn)):.0f}° {side} of the line along which the object slides, as when the "
            "sensor is mounted turned"
        )
    else:
        return ()
    return (f"The force {cause}. That is corrected here. Log it in the frame of pusher_x and pusher_y.",)


def weight_from(weighing: "Weighing | None", episodes: Sequence[Episode], mass: float | None) -> Weight:
    """Keep a weighing only if it is precise and plausible, and otherwise explain why it is not.

    Args:
        weighing: The result of `weigh`.
        episodes: The episodes that it was given.
        mass: The object's mass [kg], if the user stated it. It gives the table's friction.
    """
    if weighing is None:
        if mass is None:
            return Weight()
        if any(episode.force is not None for episode in episodes):
            return Weight(warnings=("The logs have a force, but too little steady sliding to weigh the object by.",))
        return Weight(warnings=("The mass is not used: the logs have no usable force in newtons.",))
    if not weighing.frame.is_fixed:
        return Weight(warnings=(_TURNING_FRAME,))
    if not weighing.is_sure:
        force = f"{GRAVITY * weighing.mean:.1f} ± {GRAVITY * weighing.sigma:.1f} N"
        return Weight(warnings=(f"The object is too light to weigh: the logs show {force} for sliding. Add trials.",))
    least, most = FRICTIONS
    if not least <= weighing.mean / (mass or min(max(weighing.mean, MASSES[0]), MASSES[1])) <= most:
        force = f"{GRAVITY * weighing.mean:.3g}"
        return Weight(warnings=(f"No table explains a sliding force of {force} N. Give newtons, and check the mass.",))
    friction = None if mass is None else Estimate(mean=weighing.mean / mass, sigma=weighing.sigma / mass)
    return Weight(Estimate(mean=weighing.mean, sigma=weighing.sigma), friction, _frame_warnings(weighing.frame))
