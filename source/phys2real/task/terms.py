"""The task as lists of named terms, from which the planar engine, Isaac Lab and the exported graphs are all built."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phys2real.core.errors import InputError
from phys2real.core.plugins import describe, is_import_path, load
from phys2real.geometry.arrays import join
from phys2real.task import contact_observations, observations, rewards
from phys2real.task.presets import POLICY_TERMS, REWARD_TERMS
from phys2real.task.scene import Scene
from phys2real.task.settings import TaskSettings
from phys2real.task.state import NotObservable, State
from phys2real.task.transitions import principal_com, transition

type TermFunction = Callable[..., Tensor]
"""A function of a `Scene` and a `State`, whose other parameters have defaults or are given as `params`."""

GROUPS = ("policy", "com", "true_com", "privileged", "transition")
"""The observation groups. The actor sees the first two, or the first alone; the critic, `policy` and the next two."""


@dataclass(frozen=True)
class Term:
    name: str
    function: TermFunction
    weight: float | None = None
    """What the function's value is multiplied by, if anything."""
    params: dict[str, Any] = field(default_factory=dict)
    clip: tuple[float, float] | None = None
    """The bounds of the value, before the weight."""

    @property
    def is_built_in(self) -> bool:
        return self.function.__module__.startswith("phys2real.")

    def __call__(self, scene: Scene, state: State) -> Tensor:
        try:
            value = self.function(scene, state, **self.params)
        except NotObservable as error:
            raise InputError(
                f"A robot cannot observe the term {self.name!r}: it reads {error}. Keep it out of the policy's input."
            ) from None
        except Exception as error:
            if self.is_built_in:
                raise
            raise InputError(f"The term {self.name!r} raised {describe(error)}. Mend it.") from None
        if self.clip is not None:
            value = value.clamp(*self.clip)
        return value if self.weight is None else self.weight * value


class Features(NamedTuple):
    """Where a term's features lie in an observation group: they follow those of the terms before it."""

    function: Callable[..., Any]
    size: int


type FeatureLayout = dict[str, list[Features]]
"""The features of each observation group, in order."""


def is_term(function: Any) -> bool:
    """Whether something is a function of the scene and the state, by the names of its first two parameters."""
    return inspect.isfunction(function) and list(inspect.signature(function).parameters)[:2] == ["scene", "state"]


def name_of(function: TermFunction) -> str:
    """The name that a task file gives this term."""
    is_built_in = function.__module__ in (observations.__name__, contact_observations.__name__, rewards.__name__)
    if is_built_in and function.__name__ in {*POLICY_TERMS, *REWARD_TERMS}:
        return function.__name__
    return f"{function.__module__}:{function.__name__}"


def _find(name: str, *built_in: ModuleType) -> TermFunction:
    function = load(name) if is_import_path(name) else ChainMap(*map(vars, built_in))[name]
    if not is_term(function):
        raise InputError(f"{name} is no term. Write it as a function whose first parameters are (scene, state).")
    return function


def reward_terms(settings: TaskSettings) -> list[Term]:
    return [Term(name, _find(name, rewards), weight) for name, weight in settings.rewards.items() if weight]


def observation_terms(settings: TaskSettings) -> dict[str, list[Term]]:
    """The terms of each of `GROUPS`."""

    def named(*functions: TermFunction) -> list[Term]:
        return [Term(function.__name__, function) for function in functions]

    policy = [
        Term(each.name, _find(each.name, observations, contact_observations), each.scale, each.params, each.clip)
        for each in settings.observations
    ]
    groups = {
        "policy": policy,
        "com": named(observations.com),
        "true_com": named(observations.true_com),
        "privileged": named(observations.true_contact, observations.true_response, observations.true_error),
        "transition": named(transition),
    }
    if settings.frame == "contact":
        groups["com"] = named(contact_observations.contact_com)
        groups["true_com"] = named(principal_com)
        groups["privileged"] += named(contact_observations.true_contact_com, contact_observations.true_tracking)
    return groups


def as_features(value: Tensor, state: State) -> Tensor:
    """A term's value as (n, k). One that depends on the scene alone may come as a single row."""
    features = value[:, None] if value.ndim == 1 else value
    tables = state.rod.shape[0]
    return features if features.shape[0] == tables else features.expand(tables, -1)


def observe(terms: Sequence[Term], scene: Scene, state: State) -> Tensor:
    """The terms' features side by side (n, k), in new memory, because rsl-rl keeps them across the next step."""
    return join(*(as_features(term(scene, state), state) for term in terms))


def total_reward(terms: Sequence[Term], scene: Scene, state: State) -> Tensor:
    """The reward (n,) for the control step that led to `state`."""
    rate = sum((term(scene, state) for term in terms), start=torch.zeros_like(state.rod[:, 0]))
    return rate * state.settings.reward_interval
