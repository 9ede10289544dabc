"""Writing and reading checkpoints, and rebuilding networks from them.

A checkpoint has rsl-rl's own keys, so `isaaclab train` and `isaaclab play` can load it. Beside the weights it holds
`iter`, the number of iterations done, and `success`, the learning curve. Unlike rsl-rl, we write it atomically, verify
its checksums, and never unpickle it.
"""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from phys2real.core.errors import InputError
from phys2real.core.files import write_whole
from phys2real.learning.ensemble import AdaptationEnsemble
from phys2real.learning.networks import MirrorMLP
from phys2real.runs.info import Learner, Network
from phys2real.runs.run import Run
from phys2real.task.action import ACTION_SIZE

FORMAT_VERSION = 2

type Checkpoint = dict[str, Any]
type StateDict = dict[str, Tensor]


def write_checkpoint(path: Path, content: Checkpoint) -> None:
    """Write the file whole or not at all."""
    buffer = io.BytesIO()
    torch.save({**content, "format_version": FORMAT_VERSION}, buffer)
    path.parent.mkdir(exist_ok=True)  # cloud buckets drop empty folders
    write_whole(path, buffer.getvalue())


def load_weights(path: Path, complaint: str, member: str | None = None) -> dict[str, Any]:
    """Load a file that torch saved, without unpickling any code.

    It is loaded to the CPU, so that a fault of the GPU cannot be mistaken for damage to the file.

    Args:
        path: The file, which is a ZIP archive.
        complaint: The message of the `InputError` if the file is missing or damaged.
        member: The name of the torch file inside the archive, if the archive is not itself one.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not verify the checksums itself
                raise ValueError("bad checksum")
            source = io.BytesIO(archive.read(member)) if member else path
        return dict(torch.load(source, weights_only=True, map_location="cpu"))
    except (MemoryError, PermissionError):
        raise
    except Exception:  # torch reports a bad file through many kinds of exception
        raise InputError(complaint) from None


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of a run, to the CPU."""
    complaint = f"{path} is missing or damaged. Restore it from a copy, or delete it and --resume to repeat its phase."
    content = load_weights(path, complaint)
    if not {"format_version", "iter", "success"} <= content.keys():
        raise InputError(complaint)
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} comes from a newer release. Upgrade phys2real.")
    return content


def actor_from(weights: StateDict, network: Network) -> MirrorMLP:
    """Build an actor's MLP from its state dict. It maps the concatenated observation groups to the mean action."""
    layers = {name.removeprefix("mlp."): value for name, value in weights.items() if name.startswith("mlp.")}
    has_reflection_input = "input_flips" in layers
    features = layers["0.weight"].shape[1] - has_reflection_input
    mlp = MirrorMLP(features, network.hidden_layers, network.activation, ACTION_SIZE)
    mlp.load_state_dict(layers)
    return mlp


def ensemble_from(weights: StateDict) -> AdaptationEnsemble:
    """Build the adaptation ensemble from its state dict."""
    students, _, transition_size = weights["encoder.weights.0"].shape
    ensemble = AdaptationEnsemble(students, transition_size)
    ensemble.load_state_dict(weights)
    return ensemble


def read_actor(run: Run, learner: Learner) -> MirrorMLP:
    """The trained teacher or baseline of a run, as it was after its last phase without obstacles."""
    weights = read_checkpoint(run.final_checkpoint(learner))["actor_state_dict"]
    return actor_from(weights, run.final_phase(learner).network)
