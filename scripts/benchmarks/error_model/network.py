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
from phys2real.task.scene import FRAME_SIZE, Frame
from phys2real.task.settings import TaskSettings

WIDTH = 192
WEIGHT_DECAY = 0.5
LEARNING_RATE = 4e-3
BATCH_SIZE = 1024
ERRORS = 3
"""An error has an x, a y, and a yaw that is scaled by the radius of gyration."""
_MIRRORED_POINT = (1, -1)
_MIRRORED_FRAME = Frame(np.array([1, -1, -1]), np.array(_MIRRORED_POINT), np.array(_MIRRORED_POINT)).joined()


class ErrorNetwork(nn.Module):
    """From a push's features to the mean of the planar engine's error, and a triangular map that whitens it."""

    def __init__(self, features: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise((features, WIDTH, WIDTH, WIDTH)):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(WIDTH, 3 * ERRORS))

    def forward(self, features: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """The squared Mahalanobis distance of `errors` (3, n), and the log determinant of the map that gives it."""
        outputs = self.layers(features.clamp(-6.0, 6.0).T).T
        means, log_scales, (yx, zx, zy) = outputs.split(ERRORS)
        x, y, z = errors - means
        log_scales = 1.5 + 2.5 * torch.tanh(log_scales / 2.5)  # deviations from 0.2 to 27 mm
        whitened = torch.stack([x, y + yx * x, z + zx * x + zy * y]) * log_scales.exp()
        return (whitened * whitened).sum(dim=0), log_scales.sum(dim=0)


def _mirrored(obj: PushObject) -> PushObject:
    """The object, reflected in its x axis. Its corners stay anticlockwise."""
    outline = tuple((x, -y) for x, y in reversed(obj.outline))
    support = tuple((x, -y) for x, y in reversed(obj.support))
    x, y, z = obj.centroid
    return obj.model_copy(update={"outline": outline, "support": support, "centroid": (x, -y, z)})


def examples(obj: PushObject, rollouts: Path, mirror: bool, random: np.random.Generator) -> Tensor:
    """A row of features and then errors for each recorded push, under its true parameters.

    A third of the episodes get a noisier tracker than they were recorded with.
    """
    with np.load(rollouts) as stored:
        truth = dict(stored)
    frames = truth["frames"]
    com = truth["com"]
    size = obj.gyration_radius
    if mirror:
        obj = _mirrored(obj)
        frames = frames * _MIRRORED_FRAME
        com = com * _MIRRORED_POINT

    extra_noise = random.uniform(-0.008, 0.004, len(frames)).clip(min=0)
    poses = Frame.split(frames).object_pose  # a view
    poses += random.normal(size=poses.shape) * extra_noise[:, None, None] * (1, 1, 1 / size)
    recorded_variance = (2 * truth["position_noise"] ** 2 + (size * truth["yaw_noise"]) ** 2) / 3
    motion_noise = np.sqrt(2 * (recorded_variance + extra_noise**2))  # a motion is the difference of two poses

    settings = TaskSettings()
    triples = np.lib.stride_tricks.sliding_window_view(frames, 3, axis=1).swapaxes(-1, -2)
    pushes = latest_push(obj, settings.pusher.radius, settings.period, triples.reshape(-1, 3, FRAME_SIZE))
    pushes_per_episode = triples.shape[1]
    episode_of_push = np.flatnonzero(pushes.is_informative) // pushes_per_episode

    com_x, com_y = com.T
    of_episodes = Hypotheses(
        com_x=com_x,
        com_y=com_y,
        support_radius=np.full_like(motion_noise, PYRAMID_SUPPORT * size),
        rod_friction=truth["rod_friction"],
        noise=motion_noise.clip(min=1e-4),
        latency=truth["pose_latency"],
        roughness=np.zeros_like(motion_noise),  # the network does not read it
    )
    of_pushes = Hypotheses(*(values[episode_of_push, None].astype(np.float32) for values in of_episodes))
    likelihood = Likelihood(obj, settings.pusher.radius)
    features, errors = likelihood.network_inputs(pushes.rows(pushes.is_informative), of_pushes)
    return torch.tensor(np.concatenate([features, errors]).T)


def _network_inputs(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The features and the errors in rows of `examples`, with a column for each push."""
    return rows[:, :-ERRORS].T, rows[:, -ERRORS:].T


def loss(network: ErrorNetwork, rows: Tensor) -> Tensor:
    """The mean negative log likelihood of a Student-t distribution, less its constant."""
    squared_distance, log_determinant = network(*_network_inputs(rows))
    return ((TAILS + ERRORS) / 2 * torch.log1p(squared_distance / TAILS) - log_determinant).mean()


def train(rows: Tensor, steps: int) -> ErrorNetwork:
    """Fit a new network to rows of `examples`."""
    network = ErrorNetwork(rows.shape[1] - ERRORS)
    *hidden_weights, _ = (layer.weight for layer in network.layers if isinstance(layer, nn.Linear))
    optimiser = Muon(network.parameters(), hidden_weights)
    for step in range(steps):
        learning_rate = decayed(LEARNING_RATE, 0.0, step / steps)
        optimiser.param_groups[0]["lr"] = learning_rate
        optimiser.zero_grad()
        batch = rows[torch.randint(len(rows), (BATCH_SIZE,))]
        loss(network, batch).backward()
        optimiser.step()
        for weights in hidden_weights:
            weights.data *= 1 - WEIGHT_DECAY * learning_rate
    return network


def as_onnx(network: ErrorNetwork, rows: Tensor) -> bytes:
    """The network as the filter loads it, traced on a few rows of `examples`."""
    graph = io.BytesIO()
    inputs = ["features", "errors"]
    outputs = ["squared_distance", "log_determinant"]
    torch.onnx.export(
        network.eval(),
        _network_inputs(rows[:8]),
        graph,  # type: ignore[arg-type]
        input_names=inputs,
        output_names=outputs,
        dynamic_axes={name: {1: "n"} for name in inputs} | {name: {0: "n"} for name in outputs},
        opset_version=18,
        dynamo=False,  # the default embeds source paths
    )
    return graph.getvalue()
