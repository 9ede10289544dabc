"""Overrides such as `env.rewards.at_goal.weight=2` that users hold from a release with fewer, coarser terms.

A former name stands for the terms that took its place. Its weight was 1, so a new one multiplies theirs.
"""

from typing import Any

from isaaclab.managers import ManagerTermBaseCfg


class _Successors:
    """Passes what is set on it to each of some terms."""

    def __init__(self, terms: list[Any]) -> None:
        vars(self)["terms"] = terms

    def __setattr__(self, name: str, value: Any) -> None:
        for term in vars(self)["terms"]:
            setattr(term, name, term.weight * value if name == "weight" else value)


class _FormerNames:
    def successors(self, name: str) -> list[str]:
        """The names of the terms that replaced `name`; none, if it is no former name."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if not self.successors(name):
            raise AttributeError(f"There is no term {name!r}. There are: {', '.join(vars(self))}.")
        return _Successors([term for each in self.successors(name) if (term := vars(self).get(each)) is not None])

    def __setattr__(self, name: str, value: Any) -> None:
        """A former name that is set to None, or to another term, takes its successors away."""
        for successor in self.successors(name):
            vars(self)[successor] = None
        vars(self)[name] = value


class FormerRewardNames(_FormerNames):
    def successors(self, name: str) -> list[str]:
        return {
            "at_goal": ["success", "nearness"],
            "stay_close": ["rod_distance"],
            "keep_room": ["object_crowding", "rod_crowding"],
        }.get(name, [])


class FormerTerminationNames(_FormerNames):
    def successors(self, name: str) -> list[str]:
        return ["toppled", "fell", "solver"] if name == "object_lost" else []


class FormerObservationNames(_FormerNames):
    def successors(self, name: str) -> list[str]:
        terms = [each for each, term in vars(self).items() if isinstance(term, ManagerTermBaseCfg)]
        return terms if name == "values" else []
