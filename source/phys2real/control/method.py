"""A method: a policy and an estimator, with what evaluation and deployment need to know of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from phys2real.control.estimators import FixedPrior
from phys2real.control.policies import Teacher
from phys2real.control.protocols import Estimator, Policy
from phys2real.runs.info import Graph
from phys2real.runs.run import Run


@dataclass(frozen=True, kw_only=True)
class Method:
    """`policy` and `estimator` are each called with the run, once, so they are usually classes.

    Either may list, as its attribute `graphs`, those of the run's ONNX graphs that it needs.
    """

    policy: Callable[[Run], Policy] = Teacher
    estimator: Callable[[Run], Estimator] = FixedPrior
    learner: str | None = None
    """For a method that `imitate` trains: `module:function`, which is imported only then.

    It is called with the object, the demonstrations, a count of gradient steps, a seed and a function to tell its
    progress. It returns an ONNX graph, which is kept in the run under the first name in the policy's `graphs`.
    """
    summary: str = "a user's own"
    """What the policy is told of the centre of mass, in a few words for reports."""
    prior: Literal["used", "ignored", "truth"] = "used"
    """Whether the prior matters. With `truth`, a simulator gives the true centre of mass as its mean."""
    is_scored: bool = True
    """Whether its belief is an estimate, to be held against the truth."""
    accumulates: bool = False
    """Whether its belief is a posterior, which may be the next trial's prior without counting anything twice."""
    probes: bool = False
    """Whether it first pushes only to learn. A trial then lasts longer, by up to the task's `probe.seconds`."""
    is_reference: bool = False
    """Whether evaluations compare every other method's time with this one's."""
    colour: str | None = None
    """Its colour in plots."""

    def build(self, run: Run) -> tuple[Estimator, Policy]:
        return self.estimator(run), self.policy(run)

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The graphs of a run that it needs, with the policy's first."""
        return (*getattr(self.policy, "graphs", ()), *getattr(self.estimator, "graphs", ()))

    def probing_seconds(self, run: Run) -> float:
        """The longest that it pushes before it heads for the first goal."""
        return run.settings.probe.seconds if self.probes else 0.0

    def probing_steps(self, run: Run) -> int:
        return round(self.probing_seconds(run) * run.settings.rate)

    def suits(self, run: Run) -> bool:
        """Whether the run has those graphs, for its object. One from `export` may not."""
        return all(map(run.has_graph, self.graphs))
