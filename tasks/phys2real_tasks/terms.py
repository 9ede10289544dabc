"""The task's observation and reward terms, in the form that Isaac Lab's managers take.

A manager's term may be a function of `(scene, state)`, as the built-in ones are, or Isaac Lab's usual function of
`(env)`. Only observations of the first kind can be exported to a robot.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from isaaclab.managers import ManagerTermBaseCfg, ObservationGroupCfg, ObservationTermCfg, RewardTermCfg
from isaaclab.utils import configclass
from isaaclab.utils.string import string_to_callable
from torch import Tensor

from phys2real.sim.cuda_graphs import Graphed
from phys2real.task.state import State
from phys2real.task.terms import Term, TermFunction, as_features, is_term


@configclass
class GroupCfg(ObservationGroupCfg):
    """An observation group. Its terms are its other attributes, in the order in which they were set."""

    @classmethod
    def of(cls, terms: Sequence[Term]) -> "GroupCfg":
        """A group with these terms, each named after its function."""
        group = cls()
        for term in terms:
            _add(group, term, _observation_cfg(term))
        return group

    def exchange(self, old: Sequence[Term], new: Sequence[Term]) -> None:
        """Remove the terms that only `old` has, and append those that only `new` has. The others are not changed."""
        old_names = {term.name for term in old}
        for name in old_names - {term.name for term in new}:
            self.__dict__.pop(name, None)
        for term in new:
            if term.name not in old_names and term.name not in vars(self):
                _add(self, term, _observation_cfg(term))


@configclass
class RewardsCfg:
    """The rewards. Its terms are its attributes."""

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            """Any name may be given to a term."""

    @classmethod
    def of(cls, terms: Sequence[Term]) -> "RewardsCfg":
        """A config with these terms, each named after its function."""
        rewards = cls()
        for term in terms:
            _add(rewards, term, RewardTermCfg(func=term.function, weight=term.weight, params=dict(term.params)))
        return rewards


def _observation_cfg(term: Term) -> ObservationTermCfg:
    return ObservationTermCfg(func=term.function, params=dict(term.params), clip=term.clip, scale=term.weight)


def _add(section: object, term: Term, cfg: ManagerTermBaseCfg) -> None:
    name = term.function.__name__
    while name in vars(section):
        name += "_"
    setattr(section, name, cfg)


def term_cfgs(section: object) -> Iterator[tuple[str, Any]]:
    """The names and settings of the terms in a manager's part of the config, or in an observation group."""
    entries = section if isinstance(section, dict) else getattr(section, "__dict__", {})
    for name, entry in entries.items():
        if isinstance(entry, ObservationGroupCfg):
            yield from term_cfgs(entry)
        elif isinstance(entry, ManagerTermBaseCfg):
            yield name, entry


def bind_terms(cfg: Any) -> None:
    """Replace each function of `(scene, state)` in an environment's config by an equivalent function of `(env)`."""
    kinds = {"observations": _as_observation, "rewards": _as_reward, "terminations": _as_it_is}
    for kind, finish in kinds.items():
        together = _TermsTogether(kind, finish, cfg.sim.device)
        for _, term in term_cfgs(getattr(cfg, kind)):
            function = string_to_callable(term.func) if isinstance(term.func, str) else term.func
            if is_term(function):
                term.func = together.bound(function)


class _TermsTogether:
    """Evaluates all of one manager's terms in a single graph, at the first request after the state has changed."""

    def __init__(self, kind: str, finish: Callable[[Any, State, Tensor], Tensor], device: str) -> None:
        self._finish = finish
        self._functions: list[TermFunction] = []
        self._params: dict[int, dict[str, Any]] = {}
        """The latest parameters of each term, by its index. A term that was never requested is not evaluated."""
        self._values: dict[int, Tensor] = {}
        self._reading: int | None = None
        self._evaluate_all = Graphed(self._evaluate, f"the {kind} in Isaac Lab", device)

    def bound(self, function: TermFunction) -> Callable[..., Tensor]:
        """Wrap a term as a function of the environment. It keeps its name, which logs record, and its parameters."""
        index = len(self._functions)
        self._functions.append(function)

        @functools.wraps(function)
        def of_env(env: Any, **params: Any) -> Tensor:
            return self._value(env, index, params)

        _, _, *others = inspect.signature(function).parameters.values()
        env_parameter = inspect.Parameter("env", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        of_env.__signature__ = inspect.Signature([env_parameter, *others])  # type: ignore[attr-defined]
        return of_env

    def _value(self, env: Any, index: int, params: dict[str, Any]) -> Tensor:
        reading = env.refresh_bodies()
        if self._params.get(index) != params:
            self._params[index] = params
            self._values |= self._evaluate(env, {index: params})
        elif self._reading != reading:
            self._values = self._evaluate_all(env, self._params)
            self._reading = reading
        return self._values[index]

    def _evaluate(self, env: Any, params_of: dict[int, dict[str, Any]]) -> dict[int, Tensor]:
        state = env.read_state()
        return {
            index: self._finish(env, state, self._functions[index](env.task.scene, state, **params))
            for index, params in params_of.items()
        }


def _as_observation(env: Any, state: State, value: Tensor) -> Tensor:
    return as_features(value, state)


def _as_reward(env: Any, state: State, value: Tensor) -> Tensor:
    """The manager multiplies a reward by the control period. Rescale it, to get the task's `reward_interval`."""
    return value * (env.task.settings.reward_interval / env.step_dt)


def _as_it_is(env: Any, state: State, value: Tensor) -> Tensor:
    return value
