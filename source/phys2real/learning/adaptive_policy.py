"""The policy of phase 2: the teacher, steered by the students."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from rsl_rl.env import VecEnv
from rsl_rl.models import MLPModel
from tensordict import TensorDict
from torch import Tensor, nn

from phys2real.learning.ensemble import Ensemble, pool
from phys2real.task.contact_observations import contact_com
from phys2real.task.transitions import to_object_belief

type Teller = Callable[[Tensor], Tensor]
"""Turns the students' estimate (n, 2) into the teacher's observation group `com`."""


def teller_of(env: VecEnv) -> Teller | None:
    """A teacher for any outline is told how the estimate bears on the present contact, which takes the state."""
    tables = getattr(env, "unwrapped", env)  # `isaaclab train` wraps it
    scene = tables.task.scene
    settings = tables.task.settings
    if settings.frame == "object":
        return None

    def tell(estimate: Tensor) -> Tensor:
        com, _ = to_object_belief(scene, settings, estimate, torch.zeros_like(estimate))
        return contact_com(scene, tables.state.told(com))

    return tell


class AdaptivePolicy(nn.Module):
    """The frozen teacher, told the students' estimate in place of the CoM. Call `reset` after each step."""

    def __init__(
        self, teacher: MLPModel, ensemble: Ensemble, obs: TensorDict, window: int, tell: Teller | None = None
    ) -> None:
        """Without `tell`, the teacher takes the estimate as it is."""
        super().__init__()
        self._tell = tell
        self.teacher = teacher.requires_grad_(False)
        self.ensemble = ensemble
        self._state_size = obs["policy"].shape[1]
        self.history = obs["transition"].new_zeros(window, *obs["transition"].shape)
        """(window, n, features): the latest transitions, oldest first, with zeros before the episode began."""
        self._evidence: deque[Tensor] = deque()
        """The evidence of each step in `history`. A reset does not clear it."""
        self._total = self.history.new_zeros(len(obs))
        self._age = self.history.new_zeros(len(obs))

    @property
    def output_std(self) -> Tensor:
        """rsl-rl logs the action noise. There is none: students learn on the pushes that a robot would make."""
        return torch.zeros(1)

    def forward(self, obs: TensorDict) -> Tensor:
        if not self._evidence:
            self._evidence.extend(self.ensemble.evidence(step[None]) for step in self.history)
            self._total = sum(self._evidence, start=self.history.new_zeros(()))
        self.history = torch.cat([self.history[1:], obs["transition"][None]])
        self._evidence.append(self.ensemble.evidence(obs["transition"][None]))
        self._age = self._age + 1
        leaving = self._evidence.popleft() * (self._age > len(self.history)).float()
        self._total = self._total - leaving + self._evidence[-1]
        estimate, _ = pool(*self.ensemble.predict(self._total))
        told = estimate if self._tell is None else self._tell(estimate)
        return self.teacher(TensorDict(policy=obs["policy"], com=told, batch_size=obs.batch_size))

    def reset(self, dones: Tensor) -> None:
        goes_on = 1.0 - dones.float()
        self.history = self.history * goes_on[:, None]
        self._total = self._total * goes_on
        self._age = self._age * goes_on

    def weights_changed(self) -> None:
        """Each step's evidence is kept while it is in the window, and must now be worked out again."""
        self._evidence.clear()

    def as_onnx(self, verbose: bool = False) -> Any:
        """For `isaaclab play`, which exports whatever it plays. For any outline, that can only be the teacher."""
        if self._tell is not None:
            return self.teacher.as_onnx(verbose)
        window, _, features = self.history.shape
        return _Stateless(self, self._state_size, (window, features)).cpu()

    def as_jit(self) -> nn.Module:
        module = self.as_onnx()
        return torch.jit.trace(module, module.get_dummy_inputs())


class _Stateless(nn.Module):
    """The same policy, given its whole window at once."""

    input_names = ("policy", "transitions")
    output_names = ("actions",)

    def __init__(self, policy: AdaptivePolicy, state_size: int, window_shape: tuple[int, int]) -> None:
        super().__init__()
        self.mlp = copy.deepcopy(policy.teacher.mlp)
        self.ensemble = copy.deepcopy(policy.ensemble)
        self._shapes = (1, state_size), (1, *window_shape)

    def forward(self, state: Tensor, transitions: Tensor) -> Tensor:
        estimate, _ = self.ensemble.estimate(transitions)
        return self.mlp(torch.cat([state, estimate], dim=-1))

    def get_dummy_inputs(self) -> tuple[Tensor, ...]:
        return tuple(torch.zeros(shape) for shape in self._shapes)
