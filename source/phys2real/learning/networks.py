"""The actor's and the critic's networks, which see each scene in a canonical frame.

Before the layers, every vector among the features is rotated so that the outline's normal at the pusher points along
+y, and the scene is reflected so that the rotation still to be made is positive. The action is transformed back. What
the policy learns at one face of the object then applies to every face, and to both directions of rotation. Few objects
are symmetric, so an extra input tells the layers whether they see a reflection.

The rotation and the reflection are computed from the features themselves, by weights that are stored in the checkpoint
(`FrameRule`). The task's observation is therefore the same for every network.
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
from phys2real.core.migrations import network_from_format_1
from phys2real.task.action import ACTION_MIRROR_SIGNS, ACTION_SIZE
from phys2real.task.observations import HasMirrorSigns, contact_normal, push_effect, rod_position, turn_to_goal
from phys2real.task.terms import Features

VECTOR_SIGNS = (-1, 1)
"""A term with these mirror signs is a vector in the object's frame."""
SIDEWAYS_WEIGHT = 0.8
"""The weight of the sideways error in the choice of the reflection. It decides when little rotation is left, where the
sign of the rotation would flicker with the tracker's noise."""


class FrameRule(NamedTuple):
    """How a network computes its canonical frame from its k features. All zeros leave the scene as it is."""

    side_weights: Tensor
    """(k,): the scene is reflected where the dot product of these weights and the features is negative."""
    normal_weights: Tensor
    """(2, k): these weights give the x and the y of the direction that is rotated to +y."""
    quarter_turn: Tensor
    """(k, k): rotates each vector among the features anticlockwise by 90°, and maps the other features to zero."""
    input_flips: Tensor
    """(k + 1,): 1 for each feature that a reflection negates, and for the extra input that marks a reflection."""

    @classmethod
    def zeros(cls, features: int) -> "FrameRule":
        """The rule that neither rotates nor reflects."""
        shapes = (features,), (2, features), (features, features), (features + 1,)
        return cls(*map(torch.zeros, shapes))

    @classmethod
    def of(cls, inputs: Sequence[Features]) -> "FrameRule":
        """The rule for these observation terms.

        It needs `turn_to_goal`, `push_effect` and `contact_normal`. Without them nothing is rotated, and the x of
        `rod_position` decides the reflection. Without that too, the rule is all zeros.
        """
        signs: list[int] = []
        starts: dict[Callable[..., Any], int] = {}
        vectors: list[int] = []
        for function, count in inputs:
            declared = function.mirror_signs if isinstance(function, HasMirrorSigns) else (1,) * count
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
    """An MLP that rotates and reflects its input into a canonical frame, and an action back out of it.

    It is a plain MLP until `use_mirror` is called or a checkpoint is loaded. Its buffers hold the `FrameRule`.
    """

    side_weights: Tensor
    normal_weights: Tensor
    quarter_turn: Tensor
    input_flips: Tensor
    output_flips: Tensor
    """1 for each output that a reflection negates."""

    def __init__(self, features: int, hidden: Sequence[int], activation: str, outputs: int) -> None:
        """Build the layers.

        Args:
            features: The number of input features, without the one that marks a reflection.
            hidden: The widths of the hidden layers.
            activation: The activation, as rsl-rl names it.
            outputs: 2 for an action, or 1 for a value.
        """
        sizes = [features + 1, *hidden]
        layers = []
        for shape in itertools.pairwise(sizes):
            layers += [nn.Linear(*shape), resolve_nn_activation(activation)]
            layers[-1].inplace = True  # saves a pass over memory, if the activation supports it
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
        """Derive the canonical frame from the observation terms that make up the input."""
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
        """Transform features (n, k) into the canonical frame.

        Returns:
            The layers' input (n, k + 1), and each environment's frame. The frame is a list of tensors (1, n). The
            first is 1 for a reflection and 0 otherwise. The cosine and the sine of any rotation follow it.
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
        """Apply the layers alone, to inputs that are already in the canonical frame."""
        for layer in self:
            values = layer(values)
        return values.float()

    def from_own_frame(self, outputs: Tensor, frame: list[Tensor]) -> Tensor:
        """Transform actions (n, 2) back to the features' frame. A value (n, 1) is returned unchanged."""
        rows = outputs.t() * (1.0 - (2.0 * self.output_flips[:, None]) * frame[0])
        if self._turns and self._gives_actions:
            x, y = rows.split(1)
            _, cos, sin = frame
            rows = torch.cat([cos * x + sin * y, cos * y - sin * x])
        return rows.t()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        network_from_format_1(state, prefix)
        zeros = {prefix + name: torch.zeros_like(buffer, device="cpu") for name, buffer in self.named_buffers()}
        if f"{prefix}input_flips" not in state:  # a plain MLP, which ignores the extra input
            state[f"{prefix}0.weight"] = nn.functional.pad(state[f"{prefix}0.weight"], (0, 1))
        state |= zeros | state
        super()._load_from_state_dict(state, prefix, *args)
        self._turns = bool(self.normal_weights.any())


def widened(weights: dict[str, Tensor], wider: dict[str, Tensor], at: int) -> dict[str, Tensor]:
    """Adapt a `MirrorModel`'s state dict to a model with more input features, which at first have no effect.

    Args:
        weights: The state dict of the narrower model.
        wider: The state dict of the wider model, which gives the shapes and the `FrameRule`.
        at: The index in the input at which the new features begin.
    """
    first = weights["mlp.0.weight"]
    zeros = first.new_zeros(len(first), wider["mlp.0.weight"].shape[1] - first.shape[1])
    frame_rule = {f"mlp.{name}": wider[f"mlp.{name}"] for name in FrameRule._fields}
    return weights | frame_rule | {"mlp.0.weight": torch.cat([first[:, :at], zeros, first[:, at:]], dim=1)}


class MirrorModel(MLPModel):
    """rsl-rl's `MLPModel`, with a `MirrorMLP` for its layers."""

    mlp: MirrorMLP

    def __init__(
        self, obs: TensorDict, obs_groups: dict[str, list[str]], obs_set: str, output_dim: int, **cfg: Any
    ) -> None:
        """Build the model, as rsl-rl's runner asks for it.

        Args:
            obs: An observation, which gives the sizes of the groups.
            obs_groups: The groups that each model reads.
            obs_set: This model's key in `obs_groups`: `actor` or `critic`.
            output_dim: 2 for an action, or 1 for a value.
            **cfg: The other options of `MLPModel`.
        """
        super().__init__(obs, obs_groups, obs_set, output_dim, **cfg)
        if self.obs_normalization:
            raise InputError(
                "A normaliser would shift the features, which breaks their reflection. Turn obs_normalization off."
            )
        self.mlp = MirrorMLP(self.obs_dim, cfg["hidden_dims"], cfg["activation"], output_dim)

    @property
    def log_std(self) -> Tensor:
        """The logarithm (2,) of the actor's exploration noise, clamped to its configured range."""
        gaussian = self.distribution
        if gaussian.std_type == "log":
            return gaussian.log_std_param.clamp(*gaussian.log_std_range)
        return gaussian.std_param.clamp(*gaussian.std_range).log()

    @property
    def output_std(self) -> Tensor:
        """The noise for rsl-rl's log. Its own value is stale, because `MuonPPO` samples the actions itself."""
        return self.log_std.detach().exp()

    def use_mirror_of(self, env: VecEnv) -> None:
        """Derive the canonical frame from the environment's observation terms."""
        layout = getattr(env, "unwrapped", env).layout  # `isaaclab train` wraps the environment
        self.mlp.use_mirror([features for group in self.obs_groups for features in layout[group]])
