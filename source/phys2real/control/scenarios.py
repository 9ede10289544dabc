"""Choosing the scenarios that `eval` and `deploy` run their trials on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.estimation.prior import require_on_object, shape_prior
from phys2real.geometry.arrays import Point
from phys2real.objects.model import PushObject

RANDOM_SCENARIO = "random"


@dataclass(frozen=True)
class Scenario:
    """A true centre of mass (CoM), with the prior that the method is given."""

    name: str
    com: Point | None
    """The true CoM in the object's frame [m]. With None, each trial draws one from the training distribution."""
    prior: Belief
    prior_source: str
    """Where the prior comes from, for reports."""


def choose_scenarios(
    obj: PushObject,
    names: Sequence[str] = (),
    prior: Belief | None = None,
    prior_source: str = "",
    sweep_y: Sequence[float] = (),
) -> list[Scenario]:
    """Return the scenarios to run on an object, or raise `InputError` if a name or a prior does not suit it.

    Args:
        obj: The object.
        names: Names of its scenarios, or `RANDOM_SCENARIO`. By default all its own, or the random one if it has none.
        prior: A prior to use in place of each scenario's own.
        prior_source: Where that prior comes from.
        sweep_y: If given, each scenario is repeated with the y of the prior's mean at each of these values [m].
    """
    known = {
        each.name: Scenario(each.name, each.com, Belief(each.prior_mean, each.prior_sigma), each.prior_source)
        for each in obj.scenarios
    }
    names = names or list(known) or [RANDOM_SCENARIO]
    known[RANDOM_SCENARIO] = Scenario(
        RANDOM_SCENARIO, None, shape_prior(obj), "none given, so the centroid at uniform density"
    )
    unknown = [name for name in names if name not in known]
    if unknown:
        raise InputError(f"{obj.name} has no scenario {unknown[0]!r}. Choose from: {', '.join(known)}.")

    scenarios = [known[name] for name in dict.fromkeys(names)]
    if prior is not None:
        scenarios = [replace(scenario, prior=prior, prior_source=prior_source) for scenario in scenarios]
    if sweep_y:
        scenarios = [
            Scenario(
                f"{scenario.name}, prior y {100 * y:+g} cm",
                scenario.com,
                Belief((scenario.prior.mean[0], y), scenario.prior.sigma),
                "the sweep",
            )
            for scenario in scenarios
            for y in dict.fromkeys(sweep_y)
        ]
    for scenario in scenarios:
        require_on_object(scenario.prior, obj)
    return scenarios
