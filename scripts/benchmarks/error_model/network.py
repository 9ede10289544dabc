"""The network that says how Isaac Lab departs from the planar engine, and its training by maximum likelihood."""

import io
import itertools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from phys2real.episodes.pushes import latest_push
from phys2real.estimation.likelihood import PYRAMID_SUPPORT, TAILS, Hypotheses, Likelihood
from phys2real.learning.muon import Muon, decayed
from phys2real.objects.model import PushObject
from phys2real.task.settings import TaskSettings

WIDTH = 192
WEIGHT_DECAY = 0.5


class ErrorNetwork(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        sizes = (features, WIDTH, WIDTH, WIDTH)
        hidden = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(WIDTH, 9))

    def forward(self, features: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """The squared Mahalanobis distance of `errors` (3, n), and the log determinant of the map that gives it."""
        means, logs, (yx, zx, zy) = self.layers(features.clamp(-6.0, 6.0).T).T.split(3)
        x, y, z = errors - means
        logs = 1.5 + 2.5 * torch.tanh(logs / 2.5)  # deviations from 0.2 to 27 mm
        distances = torch.stack([x, y + yx * x, z + zx * x + zy * y]) * logs.exp()
        return (distances * distances).sum(dim=0), logs.sum(dim=0)


def _mirrored(obj: PushObject) -> PushObject:
    flipped = {name: tuple((x, -y) for x, y in getattr(obj, name))[::-1] for name in ("outline", "support")}
    return obj.model_copy(update=flipped | {"centroid": (obj.centroid[0], -obj.centroid[1], obj.centroid[2])})


def examples(obj: PushObject, rollouts: Path, mirror: bool, random: np.random.Generator) -> Tensor:
    """Rows of features and three errors, for each push under its true parameters. A third get more noise."""
    with np.load(rollouts) as stored:
        truth = dict(stored)
    frames, com, size = truth["frames"], truth["com"], obj.gyration_radius
    if mirror:
        obj, frames, com = _mirrored(obj), frames * (1, -1, -1, 1, -1, 1, -1), com * (1, -1)
    extra = random.uniform(-0.008, 0.004, len(frames)).clip(min=0)
    frames[..., :3] += random.normal(size=frames[..., :3].shape) * extra[:, None, None] * (1, 1, 1 / size)
    noise = np.sqrt(2 * ((2 * truth["position_noise"] ** 2 + (size * truth["yaw_noise"]) ** 2) / 3 + extra**2))

    triples = np.lib.stride_tricks.sliding_window_view(frames, 3, axis=1).swapaxes(-1, -2)
    settings = TaskSettings()
    pushes = latest_push(obj, settings.pusher.radius, settings.period, triples.reshape(-1, 3, 7))
    episode = np.flatnonzero(pushes.is_informative) // triples.shape[1]
    support = np.full_like(noise, PYRAMID_SUPPORT * size)
    values = (*com.T, support, truth["rod_friction"], noise.clip(min=1e-4), truth["pose_latency"], noise)
    guess = Hypotheses(*(each[episode, None].astype(np.float32) for each in values))
    return torch.tensor(
        np.concatenate(
            Likelihood(obj, settings.pusher.radius).network_inputs(pushes.rows(pushes.is_informative), guess)
        ).T
    )


def loss(network: ErrorNetwork, rows: Tensor) -> Tensor:
    squared_distance, log_determinant = network(rows[:, :-3].T, rows[:, -3:].T)
    return ((TAILS + 3) / 2 * torch.log1p(squared_distance / TAILS) - log_determinant).mean()


def train(rows: Tensor, steps: int) -> ErrorNetwork:
    network = ErrorNetwork(rows.shape[1] - 3)
    hidden = [layer.weight for layer in network.layers if isinstance(layer, nn.Linear)][:-1]
    optimiser = Muon(network.parameters(), hidden)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate = decayed(4e-3, 0.0, step / steps)
        optimiser.zero_grad()
        loss(network, rows[torch.randint(len(rows), (1024,))]).backward()
        optimiser.step()
        for weights in hidden:
            weights.data *= 1 - WEIGHT_DECAY * rate
    return network


def as_onnx(network: ErrorNetwork, rows: Tensor) -> bytes:
    graph, inputs, outputs = io.BytesIO(), ["features", "errors"], ["squared_distance", "log_determinant"]
    torch.onnx.export(
        network.eval(),
        (rows[:8, :-3].T, rows[:8, -3:].T),
        graph,  # type: ignore[arg-type]
        input_names=inputs,
        output_names=outputs,
        dynamic_axes={name: {1: "n"} for name in inputs} | {name: {0: "n"} for name in outputs},
        opset_version=18,
        dynamo=False,  # the default embeds source paths
    )
    return graph.getvalue()
