"""An action-chunking diffusion policy on state (Chi et al., 2023), learned from demonstrations with one object.

It differs from the published policy so that it trains on a CPU from few demonstrations. The denoiser is a small MLP.
It observes and acts in the object's frame. It is conditioned on a goal, which each sample gets by hindsight
relabelling. The demonstrations of a symmetric object are also mirrored.
"""

import copy
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import shapely
import torch
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from torch import Tensor, nn

from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import limit_length, motion_between, rotate, to_object_frame
from phys2real.learning.imitation import Demonstration
from phys2real.learning.muon import Muon, decayed
from phys2real.objects.model import PushObject

NOISE_LEVELS = 100
DENOISING_STEPS = 10
BATCH = 384
EARLY_GOAL_SHARE = 0.4
"""The share of samples whose goal is an intermediate pose instead of the final one. They teach fine placement."""
_EARLY_GOAL_STEPS = 30
"""How many steps ahead such a pose is, on average."""
_WIDTH = 192
_BLOCKS = 4
_LEARNING_RATE = 3e-3
_AVERAGING = 0.998
"""The decay of the exponential moving average of the weights, which is what is exported."""
_MIRROR = torch.tensor([-1.0, 1.0, -1.0, -1.0, 1.0])
"""The signs that a pose and a pusher position take when the world is reflected about its y axis."""


class Chunking(NamedTuple):
    """The number of control steps that the policy plans at once, and the number of those that it executes."""

    planned: int = 8
    executed: int = 1


class DiffusionFeatures(nn.Module):
    """Computes features (n, k) in the object's frame, from the last two steps (n, 2, 5) and a goal (n, 3)."""

    outline: Tensor

    def __init__(self, obj: PushObject) -> None:
        super().__init__()
        self.register_buffer("outline", torch.tensor(obj.outline, dtype=torch.float32))
        self._size = obj.gyration_radius

    def forward(self, steps: Tensor, goal: Tensor) -> Tensor:
        before, now = steps.unbind(dim=1)
        pose = now[:, :3]
        rod = to_object_frame(now[:, 3:], pose)
        distance, normal = signed_distance(self.outline, rod)
        gap = distance[:, None] / self._size
        way, turn = motion_between(pose, goal).split([2, 1], dim=1)
        slide, spin = motion_between(pose, before[:, :3]).split([2, 1], dim=1)
        rod_move = rod - to_object_frame(before[:, 3:], pose)
        features = [
            limit_length(rod / self._size, 5.0),
            normal,
            *((gap / scale).tanh() for scale in (0.4, 2.0)),
            *(limit_length(way / (scale * self._size), 1.0) * 2 for scale in (0.06, 0.25, 1.0, 5.0)),
            2 * turn.sin(),
            turn.cos(),
            *(2 * (turn / scale).tanh() for scale in (0.06, 0.25)),
            *(limit_length(5 * move / self._size, 3.0) for move in (rod_move, slide)),
            (5 * spin).tanh(),
        ]
        return torch.cat(features, dim=1)


class Denoiser(nn.Module):
    """The network that predicts the velocity (v-prediction) of a noisy chunk of actions."""

    def __init__(self, features: int, planned: int) -> None:
        super().__init__()
        self.level = nn.Embedding(NOISE_LEVELS, _WIDTH)
        self.level.weight.data.copy_(_waves())
        self.observed = nn.Sequential(nn.Linear(features, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH))
        self.chunk = nn.Linear(2 * planned, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH))
            for _ in range(_BLOCKS)
        )
        self.out = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 2 * planned))

    def forward(self, chunk: Tensor, level: Tensor, features: Tensor) -> Tensor:
        """Predict the velocity (n, planned, 2).

        Args:
            chunk: The noisy actions (n, planned, 2).
            level: The index of each one's noise level (n,).
            features: The observation's features (n, k).
        """
        values = self.chunk(chunk.flatten(1)) + self.level(level) + self.observed(features)
        for block in self.blocks:
            values = values + block(values)
        return self.out(values).reshape(chunk.shape)


def _waves() -> Tensor:
    """A sinusoidal embedding (NOISE_LEVELS, width), with which the learned one is initialised."""
    angles = torch.linspace(0, 1, NOISE_LEVELS)[:, None] * torch.logspace(0, 1.3, _WIDTH // 2)
    return 0.3 * torch.cat([angles.sin(), angles.cos()], dim=1)


def _scheduler() -> DDIMScheduler:
    return DDIMScheduler(
        NOISE_LEVELS,
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
    )


class DiffusionSampler(nn.Module):
    """The whole policy, as it is exported: features, DDIM sampling, and the conversion to targets."""

    def __init__(self, observation: DiffusionFeatures, denoiser: Denoiser, spread: Tensor, executed: int) -> None:
        """Assemble the policy.

        Args:
            observation: Computes the features.
            denoiser: The trained network.
            spread: The scale (planned, 1) by which each step of a chunk was normalised [m].
            executed: The number of targets to return.
        """
        super().__init__()
        self.observation = observation
        self.denoiser = denoiser
        self._spread = spread
        self._executed = executed
        self._scheduler = _scheduler()
        self._scheduler.set_timesteps(DENOISING_STEPS)

    def forward(self, steps: Tensor, goal: Tensor, noise: Tensor) -> Tensor:
        """Sample the pusher's next targets (n, executed, 2), in the robot's base frame [m].

        Args:
            steps: The object's pose and the pusher's position at the last two steps (n, 2, 5), oldest first.
            goal: The goal pose (n, 3).
            noise: Standard normal noise (n, planned, 2).
        """
        features = self.observation(steps, goal)
        chunk = noise
        for level in self._scheduler.timesteps.tolist():
            velocity = self.denoiser(chunk, torch.tensor([level]), features)
            chunk = self._scheduler.step(velocity, level, chunk, return_dict=False)[0]
        now = steps[:, 1:]
        return now[..., 3:] + rotate((chunk * self._spread)[:, : self._executed], now[..., 2])


def learn(
    obj: PushObject,
    demonstrations: Sequence[Demonstration],
    steps: int,
    seed: int,
    show: Callable[[int], None],
    chunking: Chunking = Chunking(),  # noqa: B008
) -> bytes:
    """Train the policy, and return it as a serialised ONNX model.

    Args:
        obj: The object that was pushed.
        demonstrations: The episodes to imitate.
        steps: The number of gradient steps.
        seed: Decides the initial weights and the samples.
        show: Called with the number of steps done.
        chunking: How many steps the policy plans and executes.
    """
    torch.manual_seed(seed)
    observation = DiffusionFeatures(obj)
    samples = _Samples(obj, demonstrations, chunking.planned)
    histories, goals, chunks = samples.draw(4096)
    spread = chunks.square().mean(dim=(0, 2)).sqrt()[:, None] + 1e-6
    denoiser = Denoiser(observation(histories, goals).shape[1], chunking.planned)
    average = copy.deepcopy(denoiser)
    matrices = [layer.weight for layer in denoiser.blocks.modules() if isinstance(layer, nn.Linear)]
    optimiser = Muon(denoiser.parameters(), matrices)
    scheduler = _scheduler()

    for step in range(steps):
        histories, goals, chunks = samples.draw(BATCH)
        clean = chunks / spread
        noise = torch.randn_like(clean)
        level: Any = torch.randint(NOISE_LEVELS, (BATCH,))  # diffusers annotates it as a legacy IntTensor
        predicted = denoiser(scheduler.add_noise(clean, noise, level), level, observation(histories, goals))
        loss = (predicted - scheduler.get_velocity(clean, noise, level)).square().mean()
        denoiser.zero_grad()
        loss.backward()
        optimiser.rate.fill_(decayed(_LEARNING_RATE, 0.0, step / steps))
        optimiser.step()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), denoiser.parameters(), strict=True):
                mean.lerp_(weight, max(1 - _AVERAGING, 10 / (step + 10)))
        show(step + 1)
    return _to_onnx(
        DiffusionSampler(observation, average, spread, chunking.executed), histories[:3], goals[:3], chunks[:3]
    )


class _Samples:
    """All the steps of the demonstrations, concatenated."""

    def __init__(self, obj: PushObject, demonstrations: Sequence[Demonstration], planned: int) -> None:
        rows = torch.tensor(np.vstack(list(map(np.hstack, demonstrations))), dtype=torch.float32)
        self._states, self._targets = rows.split([5, 2], dim=1)
        lengths = torch.tensor([len(each.pose) for each in demonstrations])
        self._first = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        self._last = (lengths.cumsum(0) - 1).repeat_interleave(lengths)
        self._planned = planned
        self._is_symmetric = _is_symmetric(obj)

    def draw(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Draw training samples at random steps.

        Returns:
            The previous and the current step (n, 2, 5), a goal (n, 3), and the next targets (n, planned, 2). The
            targets are relative to the pusher, in the object's frame, and stop moving once the goal has been reached.
        """
        now = torch.randint(len(self._states), (count,))
        ahead = torch.empty(count).geometric_(1 / _EARLY_GOAL_STEPS).long()
        end = torch.where(torch.rand(count) < EARLY_GOAL_SHARE, (now + ahead).minimum(self._last[now]), self._last[now])
        states = self._states[now]
        histories = torch.stack([self._states[(now - 1).maximum(self._first[now])], states], dim=1)
        steps = now[:, None] + torch.arange(self._planned)
        targets = torch.where(
            (steps < end[:, None])[..., None], self._targets[steps.minimum(end[:, None])], self._states[end, None, 3:]
        )
        chunks = rotate(targets - states[:, None, 3:], -states[:, 2:3])
        signs = torch.where((torch.rand(count, 1) < 0.5) & self._is_symmetric, _MIRROR, 1.0)
        return histories * signs[:, None], self._states[end, :3] * signs[:, :3], chunks * signs[:, None, 3:]


def _is_symmetric(obj: PushObject) -> bool:
    """Whether the outline is its own mirror image in its y axis."""
    outline = np.array(obj.outline)
    mismatch = shapely.LinearRing(outline).hausdorff_distance(shapely.LinearRing(outline * (-1, 1)))
    return mismatch < 0.01 * obj.gyration_radius


def _to_onnx(sampler: DiffusionSampler, *example: Tensor) -> bytes:
    descriptions = {
        "steps": "(n, 2, 5): the last two steps: object x, y, yaw; pusher x, y, in the base frame [m, rad]",
        "goal": "(n, 3): x, y, yaw in the robot's base frame [m, rad]",
        "noise": "(n, planned, 2): standard normal",
        "targets": "(n, executed, 2): the pusher's next targets, in the robot's base frame [m]",
    }
    *inputs, output = descriptions
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            sampler.eval(),
            example,
            buffer,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=[output],
            dynamic_axes={name: {0: "n"} for name in descriptions},
            opset_version=18,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    for value in (*model.graph.input, *model.graph.output):
        value.doc_string = descriptions[value.name]
    return model.SerializeToString()
