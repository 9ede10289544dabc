"""What either engine offers to training and evaluation."""

from abc import abstractmethod
from typing import Any

from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from phys2real.task.state import State
from phys2real.task.task import PushTask
from phys2real.task.terms import FeatureLayout


class PushVecEnv(VecEnv):
    """An rsl-rl environment of the pushing task. Seed its task, then `reset`, before use.

    Beside rsl-rl's own keys, a step's extras hold `standing`, as `task.standing` gives it for the episodes that
    have just ended; and `failures`, a mask (n,) for each cause that ends an episode early.
    """

    task: PushTask

    @abstractmethod
    def watch(self) -> Tensor:
        """A buffer (n, k, 5) that each later step fills with the true object pose and the rod at k even times.

        The last is at the step's end. A table that was reset in the step has no true ones. Call this before any step.
        """

    @property
    @abstractmethod
    def state(self) -> State:
        """The present state, until the next step or reset."""

    @abstractmethod
    def read_state(self) -> State:
        """The present state, worked out anew from tensors that stay in place. A recorded function needs this one."""

    @property
    @abstractmethod
    def layout(self) -> FeatureLayout:
        """Which term each observed feature comes from."""

    @abstractmethod
    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        """Start a new episode on every table."""
