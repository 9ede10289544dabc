"""A task's lists of terms, from which the planar engine, Isaac Lab's managers and the ONNX graphs are all built.

A term is a torch function of a `Scene` and a `State`. `TaskSettings` and its preset name the terms, and this module
looks the names up. To add a term, see `task.rewards` or `task.observations`; nothing here needs to change.
"""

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
from phys2real.task import contact_observations, observations, rewards, transitions
from phys2real.task.presets import POLICY_TERMS, REWARD_TERMS
from phys2real.task.scene import Scene
from phys2real.task.settings import TaskSettings
from phys2real.task.state import NotObservable, State

type TermFunction = Callable[..., Tensor]
"""A function of a `Scene` and a `State`. Any other parameter has a default, or is given in `Term.params`."""

GROUPS = ("policy", "com", "true_com", "privileged", "transition")
"""The observation groups. The baseline sees `policy`, and the teacher also `com`. The critic sees `policy`, `true_com`
and `privileged`. The adaptation ensemble learns to predict `true_com` from `transition`."""
_OBSERVATION_MODULES = (observations, contact_observations, transitions)


@dataclass(frozen=True)
class Term:
    """A term's function with its options. Calling it evaluates the term."""

    name: str
    function: TermFunction
    weight: float | None = None
    """A factor on the function's value."""
    params: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the function."""
    clip: tuple[float, float] | None = None
    """Bounds on the value, applied before the weight."""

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
            raise InputError(f"The term {self.name!r} raised {describe(error)}. Fix it.") from None
        if self.clip is not None:
            value = value.clamp(*self.clip)
        return value if self.weight is None else self.weight * value


class Features(NamedTuple):
    """One term's part of an observation group: its function, and the number of its features."""

    function: Callable[..., Any]
    size: int


type FeatureLayout = dict[str, list[Features]]
"""The parts of each observation group, in order."""


def is_term(function: Any) -> bool:
    """Return whether something is a function whose first two parameters are called `scene` and `state`."""
    return inspect.isfunction(function) and list(inspect.signature(function).parameters)[:2] == ["scene", "state"]


def name_of(function: TermFunction) -> str:
    """Return the name under which a task file lists this term."""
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
    """Return the task's reward terms, leaving out those of zero weight."""
    return [Term(name, _find(name, rewards), weight) for name, weight in settings.rewards.items() if weight]


def termination_terms(settings: TaskSettings) -> dict[str, Term]:
    """Return, by name, the terms that end an episode as a failure. Each gives a mask (n,)."""
    return {name: Term(name, _find(name, rewards)) for name in settings.terminations}


def observation_terms(settings: TaskSettings) -> dict[str, list[Term]]:
    """Return the terms of each of `GROUPS`."""

    def named(*names: str) -> list[Term]:
        return [Term(name, _find(name, *_OBSERVATION_MODULES)) for name in names]

    preset = settings.preset
    return {
        "policy": [
            Term(each.name, _find(each.name, *_OBSERVATION_MODULES), each.scale, each.params, each.clip)
            for each in settings.observations
        ],
        "com": named(preset.com_observation),
        "true_com": named(preset.com_label),
        "privileged": named(*preset.critic_observations),
        "transition": named("transition"),
    }


def com_group_from_estimate(scene: Scene, state: State, estimate: Tensor) -> Tensor:
    """Compute the teacher's observation group `com` from the adaptation ensemble's output.

    Args:
        scene: The environments' geometry.
        state: The present control step.
        estimate: The ensemble's mean (n, 2), in its own frame and unit.
    """
    preset = state.settings.preset
    com, _ = transitions.to_object_belief(scene, state.settings, estimate, torch.zeros_like(estimate))
    return _find(preset.com_observation, *_OBSERVATION_MODULES)(scene, state.with_com(com))


def as_features(value: Tensor, state: State) -> Tensor:
    """Reshape a term's value to (n, k). A term that depends on the scene alone may give a single row."""
    features = value[:, None] if value.ndim == 1 else value
    num_envs = state.rod.shape[0]
    return features if features.shape[0] == num_envs else features.expand(num_envs, -1)


def observe(terms: Sequence[Term], scene: Scene, state: State) -> Tensor:
    """Evaluate an observation group.

    Args:
        terms: The group's terms.
        scene: The environments' geometry.
        state: The present control step.

    Returns:
        The terms' features side by side (n, k), in new memory, because rsl-rl keeps them across the next step.
    """
    return join(*(as_features(term(scene, state), state) for term in terms))


def total_reward(terms: Sequence[Term], scene: Scene, state: State) -> Tensor:
    """Compute the reward (n,) of one control step.

    Args:
        terms: The weighted reward terms, each of which gives a rate.
        scene: The environments' geometry.
        state: The state that the step led to.
    """
    rate = sum((term(scene, state) for term in terms), start=torch.zeros_like(state.rod[:, 0]))
    return rate * state.settings.reward_interval
