"""Networks that see every scene with the rod on the object's right, so that a lesson on one side serves for both."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from rsl_rl.models import MLPModel
from rsl_rl.utils import resolve_nn_activation
from tensordict import TensorDict
from torch import Tensor, nn

from phys2real.errors import InputError
from phys2real.task.observation import MIRRORED_FEATURES, ROD_X_FEATURE


class MirrorMLP(nn.Sequential):
    """Reflects its input if the rod has x < 0, and an action back. Few objects are symmetric, so it is told when."""

    input_flips: Tensor
    output_flips: Tensor

    def __init__(self, input_flips: Sequence[bool], hidden: Sequence[int], activation: str, outputs: int) -> None:
        sizes, layers = [len(input_flips) + 1, *hidden], []
        for shape in itertools.pairwise(sizes):
            layers += [nn.Linear(*shape), resolve_nn_activation(activation)]
        last = nn.Linear(sizes[-1], outputs)
        last.weight.data *= 0.1
        last.bias.data.zero_()
        super().__init__(*layers, last)
        self.register_buffer("input_flips", torch.tensor([*input_flips, True], dtype=torch.float32))
        self.register_buffer("output_flips", torch.tensor([1.0, 0.0] if outputs == 2 else [0.0]))
        self.rod_x = ROD_X_FEATURE  # TorchScript, with which `isaaclab play` exports, takes no global

    def forward(self, features: Tensor) -> Tensor:
        reflected, change = self.reflect(features)
        return self.on_the_right(reflected) * (1.0 + change * self.output_flips)

    def reflect(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """What the layers take (n, features + 1), and (n, 1) that is -2 where it is a mirror image and else 0."""
        change = 2.0 * features[:, self.rod_x : self.rod_x + 1].sign().clamp(max=0.0)
        return torch.cat([features, torch.ones_like(change)], dim=1) * (1.0 + change * self.input_flips), change

    def on_the_right(self, values: Tensor) -> Tensor:
        for layer in self:
            values = layer(values)
        return values.float()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if f"{prefix}input_flips" not in state:  # a plain MLP is one of these that reflects nothing
            state[f"{prefix}0.weight"] = nn.functional.pad(state[f"{prefix}0.weight"], (0, 1))
            state |= {prefix + name: torch.zeros_like(flips) for name, flips in self.named_buffers()}
        super()._load_from_state_dict(state, prefix, *args)


class MirrorModel(MLPModel):
    mlp: MirrorMLP

    def __init__(
        self, obs: TensorDict, obs_groups: dict[str, list[str]], obs_set: str, output_dim: int, **cfg: Any
    ) -> None:
        super().__init__(obs, obs_groups, obs_set, output_dim, **cfg)
        if self.obs_normalization:
            raise InputError(
                "Features are scaled by hand, and a shift would spoil their mirror. Turn obs_normalization off."
            )
        flips = [
            index in MIRRORED_FEATURES.get(group, ())
            for group in self.obs_groups
            for index in range(obs[group].shape[1])
        ]
        self.mlp = MirrorMLP(flips, cfg["hidden_dims"], cfg["activation"], output_dim)
