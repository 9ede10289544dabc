"""Networks that see every scene with the rod on the object's right, so that a lesson on one side serves for both."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from rsl_rl.env import VecEnv
from rsl_rl.models import MLPModel
from rsl_rl.utils import resolve_nn_activation
from tensordict import TensorDict
from torch import Tensor, nn

from phys2real.errors import InputError
from phys2real.runs.migrations import FORMAT_1_SIDE_FEATURE
from phys2real.task.action import ACTION_MIRROR_SIGNS, ACTION_SIZE
from phys2real.task.observations import rod_position
from phys2real.task.terms import Features


class MirrorMLP(nn.Sequential):
    """Reflects its input if the rod has x < 0, and an action back. Few objects are symmetric, so it is told when.

    It reflects nothing until `use_mirror` is called, or a checkpoint says what to.
    """

    input_flips: Tensor
    """One for each feature that a reflection negates, and for the extra input that tells of it; else zero."""
    output_flips: Tensor
    side_feature: Tensor
    """(1,): the index of the feature that is the rod's x."""

    def __init__(self, features: int, hidden: Sequence[int], activation: str, outputs: int) -> None:
        sizes = [features + 1, *hidden]
        layers = []
        for shape in itertools.pairwise(sizes):
            layers += [nn.Linear(*shape), resolve_nn_activation(activation)]
        last = nn.Linear(sizes[-1], outputs)
        last.weight.data *= 0.1
        last.bias.data.zero_()
        super().__init__(*layers, last)
        self.register_buffer("input_flips", torch.zeros(features + 1))
        self.register_buffer("output_flips", torch.zeros(outputs))
        self.register_buffer("side_feature", torch.zeros(1, dtype=torch.long))

    def use_mirror(self, inputs: Sequence[Features]) -> None:
        """Reflect each of the input's terms as it declares. Without `rod_position` among them, there is no side."""
        signs: list[int] = []
        side = None
        for function, count in inputs:
            if function is rod_position:
                side = len(signs)
            declared = getattr(function, "mirror_signs", [1] * count)
            if count % len(declared):
                raise InputError(f"The term {function.__name__!r} has {count} features. Give `mirrored` a sign each.")
            signs += list(declared) * (count // len(declared))  # a term with a history repeats its features
        if side is None:
            return
        self.side_feature.fill_(side)
        self.input_flips.copy_(torch.tensor([*signs, -1]) < 0)
        if len(self.output_flips) == ACTION_SIZE:
            self.output_flips.copy_(torch.tensor(ACTION_MIRROR_SIGNS) < 0)

    def forward(self, features: Tensor) -> Tensor:
        reflected, is_mirror_image = self.reflect(features)
        return self.reflect_output(self.on_the_right(reflected), is_mirror_image)

    def reflect(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """What the layers take (n, features + 1); and (n, 1), which is one where that is a mirror image, else zero."""
        is_mirror_image = (features.index_select(1, self.side_feature) < 0).to(features.dtype)
        with_side = torch.cat([features, torch.ones_like(is_mirror_image)], dim=1)
        return with_side * (1.0 - 2.0 * is_mirror_image * self.input_flips), is_mirror_image

    def reflect_output(self, outputs: Tensor, is_mirror_image: Tensor) -> Tensor:
        return outputs * (1.0 - 2.0 * is_mirror_image * self.output_flips)

    def on_the_right(self, values: Tensor) -> Tensor:
        """The layers alone."""
        for layer in self:
            values = layer(values)
        return values.float()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if f"{prefix}input_flips" not in state:  # a plain MLP is one of these that reflects nothing
            state[f"{prefix}0.weight"] = nn.functional.pad(state[f"{prefix}0.weight"], (0, 1))
            state |= {prefix + name: torch.zeros_like(buffer) for name, buffer in self.named_buffers()}
        state.setdefault(f"{prefix}side_feature", torch.tensor([FORMAT_1_SIDE_FEATURE]))
        super()._load_from_state_dict(state, prefix, *args)


class MirrorModel(MLPModel):
    """rsl-rl's model, around a `MirrorMLP`."""

    mlp: MirrorMLP

    def __init__(
        self, obs: TensorDict, obs_groups: dict[str, list[str]], obs_set: str, output_dim: int, **cfg: Any
    ) -> None:
        super().__init__(obs, obs_groups, obs_set, output_dim, **cfg)
        if self.obs_normalization:
            raise InputError(
                "Features are scaled by hand, and a shift would spoil their mirror. Turn obs_normalization off."
            )
        self.mlp = MirrorMLP(self.obs_dim, cfg["hidden_dims"], cfg["activation"], output_dim)

    def use_mirror_of(self, env: VecEnv) -> None:
        """Take the reflection from the terms of the environment, which `isaaclab train` wraps."""
        layout = getattr(env, "unwrapped", env).layout
        self.mlp.use_mirror([features for group in self.obs_groups for features in layout[group]])
