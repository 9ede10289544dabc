"""The two parts of a method. Both serve many tables at once, in NumPy, with a row for each table."""

from typing import Any, Protocol

from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.task.scene import Frame, Scene


class Estimator(Protocol):
    """Tells where the centre of mass is.

    If it has `observe_trail(trail)`, that is given what was measured since the last step, just before `update`.
    """

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        """Start new trials, one for each row of `prior`."""

    def update(self, frame: Frame) -> Beliefs:
        """Take in this control step, and return what is now believed."""


class Policy(Protocol):
    """Tells the rod where to go.

    Among obstacles it is given one goal after another along a route, unless its attribute `finds_routes` is true.
    If its `accepts_rescue` is true, a planner takes the rod for a while wherever it stalls on that route.
    If it has `set_run(run)`, that is called when the object's outline or the table changes, before the new scene comes.
    If it has `forget_targets(tables)`, that is called with a mask (n,) of the rods that someone else has moved.
    """

    def reset(self, scene: Scene, goal: Array) -> None:
        """Start new trials towards these goal poses (n, 3).

        It is also called for each later goal of a trial, unless the policy has a `set_goal` that takes the same.
        """

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        """The rod's targets (n, 2) in the robot's base frame. They are cut to one step and kept in the workspace."""


def give_goal(policy: Policy, scene: Scene, goal: Array) -> None:
    """Have the policy go on to other goal poses (n, 3) in the same trials."""
    getattr(policy, "set_goal", policy.reset)(scene, goal)


def tell(part: Policy | Estimator, hook: str, news: Any) -> None:
    """Call the optional method of this name, if the policy or the estimator has it."""
    if hasattr(part, hook):
        getattr(part, hook)(news)
