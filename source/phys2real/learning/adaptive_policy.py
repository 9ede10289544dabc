"""The policy of phase 2: the teacher, steered by the students."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from rsl_rl.env import VecEnv
from rsl_rl.models import MLPModel
from tensordict import TensorDict
from torch import Tensor, nn

from phys2real.learning.ensemble import EVIDENCE_SIZE, Ensemble, pool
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
        return contact_com(scene, tables.read_state().told(com))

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
        self._transitions = obs["transition"].new_zeros(window, *obs["transition"].shape)
        """(window, n, features): a ring of the latest transitions. A reset does not clear it."""
        self._evidence = self._transitions.new_zeros(window, ensemble.students, EVIDENCE_SIZE, len(obs))
        """A ring of the evidence in each of them."""
        self._oldest = torch.zeros(1, dtype=torch.long, device=self._transitions.device)
        """The place in both rings that the next step overwrites."""
        self._total = torch.zeros_like(self._evidence[0])
        """The sum of the evidence since the episode began, or over the window if that is shorter."""
        self._age = self._transitions.new_zeros(len(obs))

    @property
    def history(self) -> Tensor:
        """(window, n, features): the latest transitions, oldest first, with zeros before the episode began."""
        return self._transitions[self._oldest_first()] * self._is_in_episode()[..., None]

    @property
    def output_std(self) -> Tensor:
        """rsl-rl logs the action noise. There is none: students learn on the pushes that a robot would make."""
        return self._age.new_zeros(1)

    @torch.no_grad()
    def forward(self, obs: TensorDict) -> Tensor:
        """It changes nothing but the contents of tensors, so it can be recorded."""
        window = len(self._transitions)
        evidence = self.ensemble.evidence(obs["transition"][None])
        leaving = self._evidence.index_select(0, self._oldest)[0] * (self._age >= window).float()
        self._total.add_(evidence - leaving)
        self._transitions.index_copy_(0, self._oldest, obs["transition"][None])
        self._evidence.index_copy_(0, self._oldest, evidence[None])
        self._oldest.add_(1).remainder_(window)
        self._age.add_(1)

        estimate, _ = pool(*self.ensemble.predict(self._total))
        told = estimate if self._tell is None else self._tell(estimate)
        return self.teacher({"policy": obs["policy"], "com": told})

    def reset(self, dones: Tensor) -> None:
        goes_on = 1.0 - dones.float()
        self._total.mul_(goes_on)
        self._age.mul_(goes_on)

    @torch.no_grad()
    def weights_changed(self) -> None:
        """Each step's evidence is kept while it is in the window, and must now be worked out again."""
        for transitions, evidence in zip(self._transitions, self._evidence, strict=True):
            evidence.copy_(self.ensemble.evidence(transitions[None]))
        self._total.copy_((self._evidence[self._oldest_first()] * self._is_in_episode()[:, None, None]).sum(dim=0))

    def _oldest_first(self) -> Tensor:
        """(window,): the places of the rings, in the order of time."""
        window = len(self._transitions)
        return (self._oldest + torch.arange(window, device=self._oldest.device)) % window

    def _is_in_episode(self) -> Tensor:
        """(window, n): whether each step of the window, oldest first, belongs to its table's present episode."""
        steps_ago = torch.arange(len(self._transitions), 0, -1, device=self._age.device)
        return steps_ago[:, None] <= self._age

    def as_onnx(self, verbose: bool = False) -> Any:
        """For `isaaclab play`, which exports whatever it plays. For any outline, that can only be the teacher."""
        if self._tell is not None:
            return self.teacher.as_onnx(verbose)
        window, _, features = self._transitions.shape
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
