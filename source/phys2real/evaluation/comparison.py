"""A fine-tuned run against the one that it came from, on the same trials, in the twin and in the default world."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from phys2real.control.cases import RANDOM_CASE, choose_cases
from phys2real.control.registry import DEFAULT_METHOD
from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.outcomes import Outcome
from phys2real.evaluation.pairing import Pairing
from phys2real.evaluation.protocol import standard_trials, trial_sampler
from phys2real.geometry.offsets import describe
from phys2real.runs.run import Run
from phys2real.task.conditions import Conditions
from phys2real.task.settings import Focus, Randomisation

_WORLD = (
    "pusher",
    "workspace",
    "obstacles",
    "table",
    "goal_margin",
    "starts",
    "goals",
    "near_start_share",
    "trial",
    "tolerances",
    "goal_yaw",
    "randomisation",
    "focus",
)
"""The settings that make the trials. The others belong to a policy."""


@dataclass(frozen=True)
class Comparison:
    pairings: dict[str, Pairing]
    """The new run against the old one, by the name of the world."""
    note: str

    def to_json(self) -> list[dict[str, Any]]:
        return [{"world": world} | pairing.to_json() for world, pairing in self.pairings.items()]


def in_world_of(run: Run, other: Run) -> Run:
    """`run` on the trials of `other`. It keeps its own rate, step and correction."""
    world = {name: getattr(other.settings, name) for name in _WORLD}
    return replace(run.with_settings(**world), pushed=other.obj)


def _worlds(new: Run, episodes: int) -> Iterator[tuple[str, Run, Conditions]]:
    seed = new.info.seed
    focus = new.settings.focus
    cases = choose_cases(new.obj, [RANDOM_CASE])
    sampler = trial_sampler(new, seed + 1)
    in_twin = standard_trials(new, cases, episodes, seed)
    if focus.com:
        in_twin.com = sampler.inside(focus.com, episodes)
    yield "twin", new, in_twin
    if focus.situations:
        # A twin keeps no obstacles, and a start near a logged one may have no route among those of the task.
        trial = new.settings.trial.model_copy(update={"layout": None})
        free = new.with_settings(obstacles=(), table=(), trial=trial)
        yield "twin, logged failures", free, replace(in_twin, **sampler.near(focus.situations, episodes))
    default = new.with_settings(randomisation=Randomisation(), focus=Focus())
    yield "default", default, standard_trials(default, cases, episodes, seed)


def compare(old: Run, new: Run, episodes: int, device: str, show: Callable[[int, int], None]) -> Comparison:
    """Both runs use the default method, with no prior, on the planar engine."""
    worlds = list(_worlds(new, episodes))
    cases = choose_cases(new.obj, [RANDOM_CASE])

    def outcomes(run: Run, trials: Conditions) -> list[Outcome]:
        evaluation = Evaluation(run, "planar", cases, new.settings.trial.seconds, new.info.seed)
        evaluation.measure([DEFAULT_METHOD], trials, device)
        return evaluation.outcomes[RANDOM_CASE, DEFAULT_METHOD]

    pairings: dict[str, Pairing] = {}
    for name, there, trials in worlds:
        show(len(pairings), len(worlds))
        before = outcomes(in_world_of(old, there), trials)
        pairings[name] = Pairing.of(name, DEFAULT_METHOD, before, outcomes(there, trials))
    show(len(worlds), len(worlds))

    correction = new.settings.correction
    note = (
        f"The new run takes {describe(correction)} off every pose, also in the default world, which has no offset. "
        "Once the cell is calibrated anew, go back to the old run, or fit again."
    )
    return Comparison(pairings, note if any(correction) else "")
