"""The cases that trials are run on. A case is a true centre of mass (CoM), with the prior that the method is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.estimation.prior import require_on_object, shape_prior
from phys2real.geometry.arrays import Point
from phys2real.objects.model import PushObject

RANDOM_CASE = "random"


@dataclass(frozen=True)
class Case:
    name: str
    com: Point | None
    """The true CoM in the object's frame [m]. With None, each trial draws one from the training distribution."""
    prior: Belief
    prior_source: str
    """Where the prior comes from, for reports."""


def choose_cases(
    obj: PushObject,
    names: Sequence[str] = (),
    prior: Belief | None = None,
    prior_source: str = "",
    sweep_y: Sequence[float] = (),
) -> list[Case]:
    """Return the cases to run on an object, or raise `InputError` if a name or a prior does not suit it.

    Args:
        obj: The object.
        names: Names of its scenarios, or `RANDOM_CASE`. By default all its scenarios, or `RANDOM_CASE` if it has none.
        prior: A prior to use in place of each case's own.
        prior_source: Where that prior comes from.
        sweep_y: If given, each case is repeated with the y of the prior's mean at each of these values [m].
    """
    known = {
        scenario.name: Case(
            scenario.name, scenario.com, Belief(scenario.prior_mean, scenario.prior_sigma), scenario.prior_source
        )
        for scenario in obj.scenarios
    }
    names = names or list(known) or [RANDOM_CASE]
    known[RANDOM_CASE] = Case(RANDOM_CASE, None, shape_prior(obj), "none given, so the centroid at uniform density")
    unknown = [name for name in names if name not in known]
    if unknown:
        raise InputError(f"{obj.name} has no scenario {unknown[0]!r}. Choose from: {', '.join(known)}.")

    cases = [known[name] for name in dict.fromkeys(names)]
    if prior is not None:
        cases = [replace(case, prior=prior, prior_source=prior_source) for case in cases]
    if sweep_y:
        cases = [
            Case(
                f"{case.name}, prior y {100 * y:+g} cm",
                case.com,
                Belief((case.prior.mean[0], y), case.prior.sigma),
                "the sweep",
            )
            for case in cases
            for y in dict.fromkeys(sweep_y)
        ]
    for case in cases:
        require_on_object(case.prior, obj)
    return cases
