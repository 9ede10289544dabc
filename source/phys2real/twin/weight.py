"""What a user is told of an object's weight and the table's friction."""

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

from scipy.constants import g as GRAVITY

from phys2real.episodes.episode import Episode
from phys2real.errors import InputError
from phys2real.twin.estimate import Estimate

if TYPE_CHECKING:
    from phys2real.estimation.weighing import Weighing

MASSES = (0.001, 50.0)
"""What an arm could push weighs this much [kg]."""
FRICTIONS = (0.01, 3.0)
"""Any table has a coefficient of friction between these."""


class Weight(NamedTuple):
    mass_times_friction: Estimate | None = None
    """[kg]"""
    table_friction: Estimate | None = None
    warnings: tuple[str, ...] = ()


def require_mass(mass: float | None) -> None:
    least, most = MASSES
    if mass is not None and not (isinstance(mass, Real) and least <= mass <= most):
        raise InputError(f"A mass of {mass!r:.40} is not from {least:g} to {most:g}. Give it in kilograms.")


def weight_from(weighing: "Weighing | None", episodes: Sequence[Episode], mass: float | None) -> Weight:
    """What the `weighing` of these episodes tells, with the object's `mass` [kg] if that is known."""
    if weighing is None:
        if mass is None:
            return Weight()
        if any(episode.force is not None for episode in episodes):
            return Weight(warnings=("The logs have a force, but too little steady sliding to weigh the object by.",))
        return Weight(warnings=("The mass is not used: no force in newtons was read.",))
    if not weighing.is_sure:
        force = f"{GRAVITY * weighing.mean:.1f} ± {GRAVITY * weighing.sigma:.1f} N"
        return Weight(warnings=(f"The object is too light to weigh: the logs show {force} for sliding. Add trials.",))
    least, most = FRICTIONS
    if not least <= weighing.mean / (mass or min(max(weighing.mean, MASSES[0]), MASSES[1])) <= most:
        force = f"{GRAVITY * weighing.mean:.3g}"
        return Weight(warnings=(f"No table explains a sliding force of {force} N. Give newtons, and check the mass.",))
    friction = None if mass is None else Estimate(mean=weighing.mean / mass, sigma=weighing.sigma / mass)
    return Weight(Estimate(mean=weighing.mean, sigma=weighing.sigma), friction)
