"""The frame that a network sees each scene in, so that one lesson serves at every face of the object and on both sides.

Vectors are turned until the outline's normal at the rod points along +y, and the scene is reflected so that the turn
still to make is positive. Both are read off the features themselves, so the task's observation stays in the object's
frame, and a checkpoint says how its own network sees it.

Networks that see each scene in a frame of their own, which `frames` describes.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from rsl_rl.env import VecEnv
from rsl_rl.models import MLPModel
from rsl_rl.utils import resolve_nn_activation
from tensordict import TensorDict
from torch import Tensor, nn

from phys2real.core.errors import InputError
from phys2real.core.migrations import FORMAT_1_SIDE_FEATURE
from phys2real.task.action import ACTION_MIRROR_SIGNS, ACTION_SIZE
from phys2real.task.observations import contact_normal, push_effect, rod_position, turn_to_goal
from phys2real.task.terms import Features

VECTOR_SIGNS = (-1, 1)
"""A term with these mirror signs is a vector in the object's frame."""
SIDEWAYS_WEIGHT = 0.8
"""With little of a turn left, the side that the object must move to decides the reflection. The turn's own sign would
flicker with the tracker's noise there."""


class FrameRule(NamedTuple):
    """How a network's frame follows from its features (n, k). All zeros leave the scene as it is."""

    side_weights: Tensor
    """(k,): the scene is reflected where the features' sum with these weights is negative."""
    normal_weights: Tensor
    """(2, k): the same for the x and y of the direction that is turned to +y."""
    quarter_turn: Tensor
    """(k, k): it takes the features to their vectors, turned anticlockwise by 90°, and to zero for all others."""
    input_flips: Tensor
    """(k + 1,): one for each feature that a reflection negates, and for the extra input that tells of it."""

    @classmethod
    def zeros(cls, features: int) -> "FrameRule":
        shapes = (features,), (2, features), (features, features), (features + 1,)
        return cls(*map(torch.zeros, shapes))

    @classmethod
    def of(cls, inputs: Sequence[Features]) -> "FrameRule":
        """The rule for these terms. If those that it reads are missing, the rod's side decides and nothing turns."""
        signs: list[int] = []
        starts: dict[Callable[..., Any], int] = {}
        vectors: list[int] = []
        for function, count in inputs:
            declared = tuple(getattr(function, "mirror_signs", [1] * count))
            if count % len(declared):
                raise InputError(f"The term {function.__name__!r} has {count} features. Give `mirrored` a sign each.")
            # A term with a history repeats its features, and the latest come last.
            starts[function] = len(signs) + count - len(declared)
            if declared == VECTOR_SIGNS and function is not contact_normal:
                vectors += range(len(signs), len(signs) + count, 2)
            signs += declared * (count // len(declared))

        rule = cls.zeros(len(signs))
        if {turn_to_goal, push_effect, contact_normal} <= starts.keys():
            rule.side_weights[starts[turn_to_goal] + 2] = 1.0
            rule.side_weights[starts[push_effect] + 2] = SIDEWAYS_WEIGHT
            rule.normal_weights[0, starts[contact_normal]] = 1.0
            rule.normal_weights[1, starts[contact_normal] + 1] = 1.0
            for x in vectors:
                rule.quarter_turn[x, x + 1] = -1.0
                rule.quarter_turn[x + 1, x] = 1.0
        elif rod_position in starts:
            rule.side_weights[starts[rod_position]] = 1.0
        else:
            return rule
        rule.input_flips.copy_(torch.tensor([*signs, -1]) < 0)
        return rule


class MirrorMLP(nn.Sequential):
    """Turns and reflects its input, and an action back. Few objects are symmetric, so it is told when it reflects.

    It does neither until `use_mirror` is called, or a checkpoint says how to. The buffers are those of `FrameRule`.
    """

    side_weights: Tensor
    normal_weights: Tensor
    quarter_turn: Tensor
    input_flips: Tensor
    output_flips: Tensor
    """One for each output that a reflection negates."""

    def __init__(self, features: int, hidden: Sequence[int], activation: str, outputs: int) -> None:
        sizes = [features + 1, *hidden]
        layers = []
        for shape in itertools.pairwise(sizes):
            layers += [nn.Linear(*shape), resolve_nn_activation(activation)]
            layers[-1].inplace = True  # which saves a pass over memory, where the activation can
        last = nn.Linear(sizes[-1], outputs)
        last.weight.data *= 0.1
        last.bias.data.zero_()
        super().__init__(*layers, last)
        for name, values in FrameRule.zeros(features)._asdict().items():
            self.register_buffer(name, values)
        self.register_buffer("output_flips", torch.zeros(outputs))
        self.input_size = features + 1
        self._gives_actions = outputs == ACTION_SIZE
        self._turns = False

    def use_mirror(self, inputs: Sequence[Features]) -> None:
        """Take the frame that follows from the input's terms."""
        rule = FrameRule.of(inputs)
        for name, values in rule._asdict().items():
            self.get_buffer(name).copy_(values)
        if self._gives_actions and rule.input_flips.any():
            self.output_flips.copy_(torch.tensor(ACTION_MIRROR_SIGNS) < 0)
        self._turns = bool(rule.normal_weights.any())

    def forward(self, features: Tensor) -> Tensor:
        inputs, frame = self.to_own_frame(features)
        return self.from_own_frame(self.in_own_frame(inputs), frame)

    def to_own_frame(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """What the layers take (n, features + 1), and each table's frame.

        That is a (1, n) which is one for a mirror image, else zero; and any turn's cosine and sine, each (1, n).
        """
        rows = features.t()
        frame = [(self.side_weights[None] @ rows < 0).to(rows.dtype)]
        if self._turns:
            normal = self.normal_weights @ rows
            sin, cos = (normal / ((normal * normal).sum(dim=0) + 1e-12).sqrt()).split(1)
            is_vector = self.quarter_turn.abs().sum(dim=1, keepdim=True)
            rows = rows * (1.0 + is_vector * (cos - 1.0)) + (self.quarter_turn @ rows) * sin
            frame += [cos, sin]
        with_side = torch.cat([rows, torch.ones_like(frame[0])])
        return (with_side * (1.0 - (2.0 * self.input_flips[:, None]) * frame[0])).t(), frame

    def in_own_frame(self, values: Tensor) -> Tensor:
        """The layers alone."""
        for layer in self:
            values = layer(values)
        return values.float()

    def from_own_frame(self, outputs: Tensor, frame: list[Tensor]) -> Tensor:
        """Actions (n, 2) in the frame of the features. A value (n, 1) is the same in every frame."""
        rows = outputs.t() * (1.0 - (2.0 * self.output_flips[:, None]) * frame[0])
        if self._turns and self._gives_actions:
            x, y = rows.split(1)
            _, cos, sin = frame
            rows = torch.cat([cos * x + sin * y, cos * y - sin * x])
        return rows.t()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        zeros = {prefix + name: torch.zeros_like(buffer, device="cpu") for name, buffer in self.named_buffers()}
        if f"{prefix}input_flips" not in state:  # a plain MLP is one of these that reflects nothing
            state[f"{prefix}0.weight"] = nn.functional.pad(state[f"{prefix}0.weight"], (0, 1))
        elif f"{prefix}side_weights" not in state:  # in format 1, the sign of one feature decides
            side_feature = int(state.pop(f"{prefix}side_feature", FORMAT_1_SIDE_FEATURE))
            zeros[f"{prefix}side_weights"][side_feature] = 1.0
        state |= zeros | state
        super()._load_from_state_dict(state, prefix, *args)
        self._turns = bool(self.normal_weights.any())


def widened(weights: dict[str, Tensor], wider: dict[str, Tensor], at: int) -> dict[str, Tensor]:
    """A `MirrorModel`'s weights for a `wider` one, whose further features begin at the index `at` and are ignored."""
    first = weights["mlp.0.weight"]
    zeros = first.new_zeros(len(first), wider["mlp.0.weight"].shape[1] - first.shape[1])
    frame_rule = {f"mlp.{name}": wider[f"mlp.{name}"] for name in FrameRule._fields}
    return weights | frame_rule | {"mlp.0.weight": torch.cat([first[:, :at], zeros, first[:, at:]], dim=1)}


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

    @property
    def log_std(self) -> Tensor:
        """(2,): the logarithm of an actor's noise, in the range that its Gaussian was given. No state changes it."""
        gaussian = self.distribution
        if gaussian.std_type == "log":
            return gaussian.log_std_param.clamp(*gaussian.log_std_range)
        return gaussian.std_param.clamp(*gaussian.std_range).log()

    @property
    def output_std(self) -> Tensor:
        """For rsl-rl's log. Its own would be that of the last sample, and `MuonPPO` draws its samples itself."""
        return self.log_std.detach().exp()

    def use_mirror_of(self, env: VecEnv) -> None:
        """Take the frame from the terms of the environment, which `isaaclab train` wraps."""
        layout = getattr(env, "unwrapped", env).layout
        self.mlp.use_mirror([features for group in self.obs_groups for features in layout[group]])
