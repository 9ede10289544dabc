"""A log folder's weights, in the form that a run's checkpoints have."""

import io
import math
import zipfile
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phys2real.core.errors import InputError
from phys2real.learning.agents import ACTION_NOISE
from phys2real.learning.graphs import actor_from
from phys2real.learning.isaac_logs.folder import LogFolder
from phys2real.runs.info import Network

type StateDict = dict[str, Tensor]

_MLP_CLASSES = ("MLPModel", "MirrorModel")
_NORMALISER_EPSILON = 0.01
"""rsl-rl's normaliser adds this to each deviation."""
_SB3_ACTIVATIONS = {"nn.ReLU": "relu", "nn.Tanh": "tanh", "nn.ELU": "elu", "nn.SiLU": "swish", "nn.GELU": "gelu"}
_SB3_ACTION_BOUND = 1.0


@dataclass(frozen=True)
class Weights:
    network: Network
    actor: StateDict
    iterations: int
    ensemble: StateDict | None = None
    com_noise: float | None = None
    """Where the curriculum had taken the error in the CoM that the actor is told [m], if the checkpoint says."""

    @property
    def features(self) -> int:
        """How many features the actor takes."""
        return len(self.actor["mlp.input_flips"]) - 1

    def checkpoint(self, with_students: bool) -> dict[str, Any]:
        """The critic is left out, since it may have seen terms that only Isaac Lab has."""
        content = {"actor_state_dict": self.actor, "iter": self.iterations, "updates": self.iterations, "success": []}
        return content | {"ensemble_state_dict": self.ensemble} if with_students else content


def read_weights(log: LogFolder) -> Weights:
    weights = _from_sb3(log) if log.is_sb3 else _from_rsl_rl(log)
    if not all(values.isfinite().all() for values in (weights.actor | (weights.ensemble or {})).values()):
        raise InputError(f"{log.checkpoint} holds a NaN or an infinity. Give an earlier checkpoint of that folder.")
    return weights


def _load(log: LogFolder, member: str | None = None) -> dict[str, Any]:
    """The checkpoint, or this file inside it."""
    try:
        with zipfile.ZipFile(log.checkpoint) as archive:
            if archive.testzip():  # torch does not verify the checksums itself
                raise ValueError("bad checksum")
            content = archive.read(member) if member else log.checkpoint.read_bytes()
        return torch.load(io.BytesIO(content), weights_only=True, map_location="cpu")
    except (MemoryError, PermissionError):
        raise
    except Exception:  # torch reports a bad file through many kinds of exception
        raise InputError(
            f"{log.checkpoint} is damaged, or holds more than weights. Give another checkpoint of that folder."
        ) from None


def _from_rsl_rl(log: LogFolder) -> Weights:
    cfg = log.agent["actor"]
    distribution = (cfg.get("distribution_cfg") or {}).get("class_name")
    if cfg["class_name"].rpartition(":")[2] not in _MLP_CLASSES or distribution != "GaussianDistribution":
        raise InputError(
            f"The actor of {log.path} is a {cfg['class_name']} with a {distribution}. Only a plain MLP with a "
            "GaussianDistribution becomes a run; use any other as a method of your own."
        )
    content = _load(log)
    actor = dict(content["actor_state_dict"])
    if "obs_normalizer._mean" in actor:  # (x - mean) / deviation is linear, so the first layer takes it in
        weight = actor["mlp.0.weight"] / (actor["obs_normalizer._std"] + _NORMALISER_EPSILON)
        actor["mlp.0.bias"] = actor["mlp.0.bias"] - weight @ actor["obs_normalizer._mean"].flatten()
        actor["mlp.0.weight"] = weight
    network = Network(
        hidden_layers=cfg["hidden_dims"], activation=cfg["activation"], clip_actions=log.agent.get("clip_actions")
    )
    students, com_noise = content.get("ensemble_state_dict"), content.get("com_noise")
    return Weights(network, _in_our_form(actor, network), content["iter"] + 1, students, com_noise)


def _from_sb3(log: LogFolder) -> Weights:
    options = log.agent.get("policy_kwargs") or {}
    activation = _SB3_ACTIVATIONS.get(options.get("activation_fn", "nn.Tanh"))
    is_plain = log.agent["policy"] == "MlpPolicy" and not (log.agent.get("normalize_input") or log.agent.get("use_sde"))
    if activation is None or not is_plain:
        raise InputError(
            f"The policy of {log.path} is not a plain MlpPolicy. Train without normalize_input, whose statistics are "
            f"pickled, without use_sde, and with one of: {', '.join(_SB3_ACTIVATIONS)}."
        )
    stored = _load(log, "policy.pth")
    prefix = "mlp_extractor.policy_net."
    actor = {name.replace(prefix, "mlp."): values for name, values in stored.items() if name.startswith(prefix)}
    hidden = [len(values) for name, values in actor.items() if name.endswith(".bias")]
    actor |= {f"mlp.{2 * len(hidden)}.{part}": stored[f"action_net.{part}"] for part in ("weight", "bias")}
    actor["distribution.log_std_param"] = stored["log_std"]
    network = Network(hidden_layers=hidden, activation=activation, clip_actions=_SB3_ACTION_BOUND)
    samples_per_iteration = log.agent["n_steps"] * log.env["scene"]["num_envs"]
    return Weights(network, _in_our_form(actor, network), max(1, log.agent["n_timesteps"] // samples_per_iteration))


def _in_our_form(actor: StateDict, network: Network) -> StateDict:
    """The state dict of a `MirrorModel` that acts as this actor does, and explores as much."""
    layers = {f"mlp.{name}": values for name, values in actor_from(actor, network).state_dict().items()}
    if "distribution.std_param" in actor:
        log_std = actor["distribution.std_param"].clamp(min=1e-3).log()
    else:
        log_std = actor["distribution.log_std_param"]
    return layers | {"distribution.log_std_param": log_std.clamp(max=math.log(ACTION_NOISE))}
