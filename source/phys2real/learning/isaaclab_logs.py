"""Reading a log folder of `isaaclab train`, for `phys2real export`. It needs no Isaac Lab, and unpickles nothing.

A log folder holds the environment's config, the agent's config and checkpoints. From them come the objects, the task
and the weights of a run.

An actor can be exported if it is an MLP of any width, depth and activation, from rsl-rl (with or without its
normaliser) or from Stable-Baselines3 (without `normalize_input`). Its observation terms must be functions of
`(scene, state)`, with `params`, `clip` and one `scale` at most; their noise and delay are dropped. The modules that
define a user's terms are imported, so they must be installed or on `PYTHONPATH`.
"""

import inspect
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from phys2real.core.errors import InputError
from phys2real.core.files import MAX_TEXT_BYTES
from phys2real.core.migrations import isaac_lab_config_from_format_1
from phys2real.core.plugins import load
from phys2real.learning.checkpoint import StateDict, actor_from, load_weights
from phys2real.objects.model import OBJECT_FILE, find_object, load_object, outline_digest
from phys2real.objects.shapes import ANY
from phys2real.runs.info import Network
from phys2real.runs.run import ISAAC_LAB_CONFIG
from phys2real.task.file import TaskFile
from phys2real.task.presets import ObservationTerm
from phys2real.task.settings import TaskSettings
from phys2real.task.terms import Term, is_term, name_of, observation_terms
from phys2real.task.training import PAPER_HYPERPARAMETERS

_AGENT_CONFIG = "params/agent.yaml"
_CHECKPOINT = re.compile(r"model(?:_(\d+)(?:_steps)?)?\.(pt|zip)")


class _DataLoader(yaml.SafeLoader):
    """Isaac Lab tags tuples, slices and so on as Python objects. This reads the tuples, and the rest as None."""


_DataLoader.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: loader.construct_sequence(node))
_DataLoader.add_multi_constructor("tag:yaml.org,2002:python/", lambda loader, suffix, node: None)


@dataclass(frozen=True)
class IsaacLabLog:
    """A log folder: the environment's and the agent's configs as plain data, and the path of one checkpoint."""

    path: Path
    env: dict[str, Any]
    agent: dict[str, Any]
    checkpoint: Path

    @classmethod
    def open(cls, given: Path) -> "IsaacLabLog":
        """Open a log folder with its latest checkpoint, or the folder that holds the given checkpoint."""
        folder = given.parent if given.is_file() else given
        if not (folder / ISAAC_LAB_CONFIG).is_file():
            inner = sorted(path.parents[1] for path in folder.glob(f"*/{ISAAC_LAB_CONFIG}"))
            example = inner[-1] if inner else "logs/rsl_rl/EXPERIMENT/DATE"
            raise InputError(
                f"{given} is not a log of `isaaclab train`: it has no {ISAAC_LAB_CONFIG}. "
                f"Give a folder such as {example}."
            )
        env = _read_yaml(folder / ISAAC_LAB_CONFIG)
        if not {"object", "task", "com_noise"} <= env.keys():
            raise InputError(f"{given} is the log of another task. Give one of a Phys2Real task.")
        try:
            env = isaac_lab_config_from_format_1(env)
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{folder / ISAAC_LAB_CONFIG} is damaged. Restore it from a copy.") from None
        checkpoint = given if given.is_file() else _latest_checkpoint(folder)
        return cls(folder, env, _read_yaml(folder / _AGENT_CONFIG), checkpoint)

    @property
    def is_sb3(self) -> bool:
        """Whether Stable-Baselines3 wrote the checkpoint."""
        return self.checkpoint.suffix == ".zip"


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError("it is too large")
        content = yaml.load(path.read_bytes(), _DataLoader)
        if not isinstance(content, dict):
            raise ValueError("it holds no settings")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it from a copy.") from None
    return content


def _latest_checkpoint(folder: Path) -> Path:
    """The checkpoint with the highest number. Stable-Baselines3's final one has no number."""
    numbers = {}
    for path in folder.iterdir():
        if found := _CHECKPOINT.fullmatch(path.name):
            numbers[path] = float(found[1] or "inf")
    if not numbers:
        raise InputError(
            f"{folder} holds no checkpoint of rsl-rl or Stable-Baselines3. Train with one of them until it has saved."
        )
    return max(numbers, key=numbers.__getitem__)


_ISAAC_LAB_PACKAGES = ("isaaclab", "phys2real_tasks")


def object_folders_of(log: IsaacLabLog, given: str | Path | None) -> list[Path]:
    """The folders of the objects that were trained on; none for generated shapes. `given` replaces a single one."""
    digests = log.env.get("outline")
    is_generated = log.env["object"] in (ANY, [ANY]) and not digests
    if not is_generated and not isinstance(digests, list):
        return [_only_folder(log, given)]
    if given is not None:
        raise InputError(f"{log.path} was trained on many objects. Leave --object out; give it to `eval` or `deploy`.")
    if is_generated:
        return []
    folders = [Path(folder) for folder in log.env["object"]]
    for folder, digest in zip(folders, digests or (), strict=True):
        if not (folder / OBJECT_FILE).is_file() or outline_digest(load_object(folder)) != digest:
            raise InputError(f"An object of {log.path} is no longer at {folder}. Put it back as it was in training.")
    return folders


def _only_folder(log: IsaacLabLog, given: str | Path | None) -> Path:
    named = log.env["object"]
    recorded = Path(log.env["scene"]["object"]["spawn"]["usd_path"]).parent
    if given is None and (recorded / OBJECT_FILE).is_file():
        folder = recorded
    else:
        try:
            folder = find_object(given or (named[0] if isinstance(named, list) else named))
        except InputError:
            if given is not None:
                raise
            raise InputError(f"The object of {log.path} is no longer at {recorded}. Give it as --object.") from None
    if log.env.get("outline") not in (None, "", outline_digest(load_object(folder))):
        raise InputError(f"{log.path} was trained on another outline than {folder} has. Give that object as --object.")
    return folder


def actor_terms(log: IsaacLabLog) -> tuple[list[Term], Term | None]:
    """The terms of the actor's input without the CoM, and the CoM's term if the actor is a teacher."""
    groups = ["policy"] if log.is_sb3 else log.agent["obs_groups"]["actor"]
    terms = [term for group in groups for term in group_terms(log, group)]
    last = terms[-1]
    (told,) = observation_terms(TaskSettings(frame=log.env["task"]["frame"]))["com"]
    is_teacher = last.function is told.function and last.weight is None and last.clip is None
    return (terms[:-1], last) if is_teacher else (terms, None)


def group_terms(log: IsaacLabLog, group: str) -> Iterator[Term]:
    """The terms of an observation group, named `group.term` as in the config."""
    content = log.env["observations"][group]
    for name, cfg in _term_cfgs(content):
        label = f"{group}.{name}"
        has_history = cfg.get("history_length") or content.get("history_length")
        if has_history or cfg.get("modifiers") or isinstance(cfg.get("scale"), list):
            raise InputError(
                f"The term {label!r} has a history, a modifier or a scale for each feature, which a run's graph cannot "
                "hold. Train without it."
            )
        options: dict[str, Any] = {"weight": cfg.get("scale"), "clip": tuple(cfg["clip"]) if cfg.get("clip") else None}
        function = _term_function(cfg["func"])
        if function is None:
            raise InputError(
                f"A robot cannot observe the term {label!r}: {cfg['func']} reads the simulator. Write it as a function "
                "of (scene, state), as docs/extending.md shows, or keep it out of the actor's groups."
            )
        yield Term(label, function, params=cfg.get("params") or {}, **options)


def task_of(log: IsaacLabLog, terms: list[Term]) -> tuple[TaskFile, list[str]]:
    """The log's task with these observation terms, and the names of the rewards that a run cannot hold."""
    actions = [name for name, cfg in log.env["actions"].items() if cfg]
    if actions != ["rod"] or not log.env["actions"]["rod"]["class_type"].endswith(
        (":RodAction", ":DifferentialRodAction")
    ):
        raise InputError(f"{log.path} was trained with other actions than the pusher's moves. A run has no others.")
    listed = [
        ObservationTerm(name=name_of(term.function), params=term.params, clip=term.clip, scale=term.weight)
        for term in terms
    ]
    rewards, left_out = _rewards(log)
    content = log.env["task"] | {"observations": listed, "rewards": rewards}
    content["window"] = log.agent.get("algorithm", {}).get("window", content["window"])  # the students have their own
    return TaskFile.model_validate(content), left_out


def _rewards(log: IsaacLabLog) -> tuple[dict[str, float], list[str]]:
    weights: dict[str, float] = {}
    left_out = []
    for name, cfg in _term_cfgs(log.env["rewards"] or {}):
        try:
            function = _term_function(cfg["func"])
        except InputError:
            function = None  # a reward's module need not be here for the policy to run
        if function is not None:
            weights[name_of(function)] = cfg["weight"]
        if function is None or not _has_default_params(function, cfg.get("params") or {}):
            left_out.append(name)
    return weights, left_out


def _has_default_params(function: Any, params: dict[str, Any]) -> bool:
    parameters = inspect.signature(function).parameters
    return all(name in parameters and parameters[name].default == value for name, value in params.items())


def _term_cfgs(section: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, cfg) for name, cfg in section.items() if isinstance(cfg, dict) and "func" in cfg)


def _term_function(import_path: str) -> Any:
    """The term of `(scene, state)` at this import path, or None if the function takes Isaac Lab's environment."""
    if import_path.startswith((*_ISAAC_LAB_PACKAGES, "lambda")):
        return None
    function = load(import_path)
    return function if is_term(function) else None


_MLP_CLASSES = ("MLPModel", "MirrorModel")
"""A log's classes are matched by name alone and never imported, so it does not matter which module held them."""
_NORMALISER_EPSILON = 0.01
"""rsl-rl's normaliser adds this to each standard deviation."""
_SB3_ACTIVATIONS = {"nn.ReLU": "relu", "nn.Tanh": "tanh", "nn.ELU": "elu", "nn.SiLU": "swish", "nn.GELU": "gelu"}
_SB3_ACTION_BOUND = 1.0


@dataclass(frozen=True)
class LoggedWeights:
    """The networks of a log folder, in the form that a run's checkpoints have."""

    network: Network
    actor: StateDict
    iterations: int
    ensemble: StateDict | None = None
    com_noise: float | None = None
    """The standard deviation of the CoM's error that the curriculum had reached [m], if the checkpoint records it."""

    @property
    def features(self) -> int:
        """The number of the actor's input features."""
        return len(self.actor["mlp.input_flips"]) - 1

    def checkpoint(self, with_students: bool) -> dict[str, Any]:
        """The content of a run's checkpoint. It has no critic, which may have used terms that only Isaac Lab has."""
        content = {"actor_state_dict": self.actor, "iter": self.iterations, "updates": self.iterations, "success": []}
        return content | {"ensemble_state_dict": self.ensemble} if with_students else content


def read_weights(log: IsaacLabLog) -> LoggedWeights:
    """Read the log's checkpoint."""
    weights = _from_sb3(log) if log.is_sb3 else _from_rsl_rl(log)
    if not all(values.isfinite().all() for values in (weights.actor | (weights.ensemble or {})).values()):
        raise InputError(f"{log.checkpoint} holds a NaN or an infinity. Give an earlier checkpoint of that folder.")
    return weights


def _damaged(log: IsaacLabLog) -> str:
    return f"{log.checkpoint} is damaged, or holds more than weights. Give another checkpoint of that folder."


def _from_rsl_rl(log: IsaacLabLog) -> LoggedWeights:
    cfg = log.agent["actor"]
    distribution = (cfg.get("distribution_cfg") or {}).get("class_name")
    if cfg["class_name"].rpartition(":")[2] not in _MLP_CLASSES or distribution != "GaussianDistribution":
        raise InputError(
            f"The actor of {log.path} is a {cfg['class_name']} with a {distribution}. Only a plain MLP with a "
            "GaussianDistribution becomes a run; use any other as a method of your own."
        )
    content = load_weights(log.checkpoint, _damaged(log))
    actor = dict(content["actor_state_dict"])
    if "obs_normalizer._mean" in actor:  # (x - mean) / deviation is linear, so it folds into the first layer
        weight = actor["mlp.0.weight"] / (actor["obs_normalizer._std"] + _NORMALISER_EPSILON)
        actor["mlp.0.bias"] = actor["mlp.0.bias"] - weight @ actor["obs_normalizer._mean"].flatten()
        actor["mlp.0.weight"] = weight
    network = Network(
        hidden_layers=cfg["hidden_dims"], activation=cfg["activation"], clip_actions=log.agent.get("clip_actions")
    )
    students, com_noise = content.get("ensemble_state_dict"), content.get("com_noise")
    return LoggedWeights(network, _in_our_form(actor, network), content["iter"] + 1, students, com_noise)


def _from_sb3(log: IsaacLabLog) -> LoggedWeights:
    options = log.agent.get("policy_kwargs") or {}
    activation = _SB3_ACTIVATIONS.get(options.get("activation_fn", "nn.Tanh"))
    is_plain = log.agent["policy"] == "MlpPolicy" and not (log.agent.get("normalize_input") or log.agent.get("use_sde"))
    if activation is None or not is_plain:
        raise InputError(
            f"The policy of {log.path} is not a plain MlpPolicy. Train without normalize_input, whose statistics are "
            f"pickled, without use_sde, and with one of: {', '.join(_SB3_ACTIVATIONS)}."
        )
    stored = load_weights(log.checkpoint, _damaged(log), "policy.pth")
    prefix = "mlp_extractor.policy_net."
    actor = {name.replace(prefix, "mlp."): values for name, values in stored.items() if name.startswith(prefix)}
    hidden = [len(values) for name, values in actor.items() if name.endswith(".bias")]
    actor |= {f"mlp.{2 * len(hidden)}.{part}": stored[f"action_net.{part}"] for part in ("weight", "bias")}
    actor["distribution.log_std_param"] = stored["log_std"]
    network = Network(hidden_layers=hidden, activation=activation, clip_actions=_SB3_ACTION_BOUND)
    samples_per_iteration = log.agent["n_steps"] * log.env["scene"]["num_envs"]
    return LoggedWeights(
        network, _in_our_form(actor, network), max(1, log.agent["n_timesteps"] // samples_per_iteration)
    )


def _in_our_form(actor: StateDict, network: Network) -> StateDict:
    """The state dict of a `MirrorModel` with the same actions and the same exploration noise as this actor."""
    layers = {f"mlp.{name}": values for name, values in actor_from(actor, network).state_dict().items()}
    if "distribution.std_param" in actor:
        log_std = actor["distribution.std_param"].clamp(min=1e-3).log()
    else:
        log_std = actor["distribution.log_std_param"]
    return layers | {"distribution.log_std_param": log_std.clamp(max=math.log(PAPER_HYPERPARAMETERS.max_action_noise))}
