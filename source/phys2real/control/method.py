"""What a method consists of: a policy, an estimator, and the optional hooks that either may offer.

Both parts handle n environments at once, as NumPy arrays with one row for each. Positions are in metres, and poses are
(x, y, yaw) in the robot's base frame. The centre of mass (CoM) is in the object's frame.

Each optional hook is declared by a protocol below. A part offers the hook by having the protocol's members, and need
not inherit from it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np

from phys2real.control.estimators import FixedPrior
from phys2real.control.policies import Teacher
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.runs.info import Graph
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.sensors import Trail
from phys2real.task.scene import Frame, Scene


@runtime_checkable
class Estimator(Protocol):
    """Estimates the CoM from the object's motion."""

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        """Start new trials, one for each row of `prior`."""

    def update(self, frame: Frame) -> Beliefs:
        """Take in this control step's measurements, and return the present beliefs."""


@runtime_checkable
class Policy(Protocol):
    """Chooses the pusher's next target. Among obstacles, it is given the waypoints of a route as its goals."""

    def reset(self, scene: Scene, goal: Array) -> None:
        """Start new trials towards these goal poses (n, 3). Without `TakesNewGoals`, later goals come here too."""

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        """Return the pusher's targets (n, 2). The controller limits them to one step, and to the workspace."""


@runtime_checkable
class NeedsGraphs(Protocol):
    """The class of a policy or an estimator that runs some of the run's ONNX graphs."""

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The graphs' names, as a class attribute. A run that lacks one is refused."""


@runtime_checkable
class ObservesTrail(Protocol):
    """An estimator that also uses measurements from between control steps."""

    def observe_trail(self, trail: Trail) -> None:
        """Take in what was measured since the last step. It is called just before `update`."""


@runtime_checkable
class MayBeUnscored(Protocol):
    """An estimator that can tell only after `reset` whether its beliefs are estimates."""

    @property
    def is_scored(self) -> bool:
        """Whether evaluation should compare its beliefs with the true CoM."""


@runtime_checkable
class TakesNewGoals(Protocol):
    """A policy that keeps its state when the goal changes within a trial."""

    def set_goal(self, scene: Scene, goal: Array) -> None:
        """Go on to other goal poses (n, 3)."""


@runtime_checkable
class TakesNewRun(Protocol):
    """A policy that reads the object's outline or the table from the run, and not only from the scene."""

    def set_run(self, run: ConfiguredRun) -> None:
        """Take in a changed outline or table. It is called before the policy is given the new scene."""


@runtime_checkable
class ForgetsTargets(Protocol):
    """A policy that plans several targets ahead."""

    def forget_targets(self, moved: np.ndarray) -> None:
        """Drop the plans of the environments in this mask (n,), whose pushers were moved by someone else."""


@runtime_checkable
class FindsRoutes(Protocol):
    """A policy that may plan around `scene.obstacles` itself."""

    @property
    def finds_routes(self) -> bool:
        """If true, the policy is given the final goal, and no waypoints."""


@runtime_checkable
class AcceptsRescue(Protocol):
    """A policy that may be interrupted when it stalls on a route."""

    @property
    def accepts_rescue(self) -> bool:
        """If true, model-predictive control takes over for a few pushes after a stall."""


@runtime_checkable
class Probes(Protocol):
    """A policy that makes exploratory pushes before it heads for the goal."""

    @property
    def is_probing(self) -> np.ndarray:
        """Whether (n,) the last target was chosen to learn about the CoM."""


@runtime_checkable
class AcceptsPrediction(Protocol):
    """A policy that leaves it to the controller to allow for delays, at another pace than the run was trained at."""

    @property
    def accepts_prediction(self) -> bool:
        """If true, `act` is then given the predicted frame in which its next move will begin.

        It is called once in `run.steps_per_decision` control steps, and may move the pusher by `run.stroke`.
        """


def give_goal(policy: Policy, scene: Scene, goal: Array) -> None:
    """Send a policy on to other goals within the same trials.

    Args:
        policy: The policy. It is reset if it does not offer `TakesNewGoals`.
        scene: The environments' geometry.
        goal: The goal poses (n, 3).
    """
    if isinstance(policy, TakesNewGoals):
        policy.set_goal(scene, goal)
    else:
        policy.reset(scene, goal)


@dataclass(frozen=True, kw_only=True)
class Method:
    """A policy and an estimator, with what evaluation and deployment need to know about them."""

    policy: Callable[[ConfiguredRun], Policy] = Teacher
    """Makes the policy from the run, so it is usually a class. The default is the run's CoM-conditioned policy."""
    estimator: Callable[[ConfiguredRun], Estimator] = FixedPrior
    """Makes the estimator from the run. The default keeps the prior."""
    learner: str | None = None
    """For a method that `imitate` trains: the training function as `module:function`, imported only by `imitate`.

    It is called with the object, the demonstrations, the number of gradient steps, a seed and a progress callback. It
    returns an ONNX graph, which the run stores under the first name in the policy's `graphs`.
    """
    summary: str = "a user's own"
    """For reports: a few words on what the policy is told about the CoM."""
    prior: Literal["used", "ignored", "truth"] = "used"
    """Whether the prior matters. With `truth`, a simulator gives the true CoM as the prior's mean."""
    is_scored: bool = True
    """Whether the belief is an estimate, which evaluation compares with the true CoM."""
    accumulates: bool = False
    """Whether the belief is a posterior, and so can be the next trial's prior without counting evidence twice."""
    probes: bool = False
    """Whether the method first makes exploratory pushes. A trial then lasts up to `probe.seconds` longer."""
    is_reference: bool = False
    """Whether evaluation reports every other method's time relative to this one's."""
    colour: str | None = None
    """The method's colour in plots."""

    def build(self, run: ConfiguredRun) -> tuple[Estimator, Policy]:
        return self.estimator(run), self.policy(run)

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The names of the run's graphs that the method needs, with the policy's first."""
        parts: tuple[object, ...] = self.policy, self.estimator
        return tuple(name for part in parts if isinstance(part, NeedsGraphs) for name in part.graphs)

    def probing_seconds(self, run: ConfiguredRun) -> float:
        """Return the longest time for which the method probes before it heads for the first goal [s]."""
        return run.protocol.probe.seconds if self.probes else 0.0

    def probing_steps(self, run: ConfiguredRun) -> int:
        return round(self.probing_seconds(run) * run.settings.rate)

    def suits(self, run: ConfiguredRun) -> bool:
        """Return whether the run has the method's graphs for its object. A run from `export` may lack some."""
        return all(map(run.has_graph, self.graphs))
