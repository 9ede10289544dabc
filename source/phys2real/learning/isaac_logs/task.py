"""The task that a log folder's policy was trained in."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from phys2real.core.errors import InputError
from phys2real.core.migrations import FORMAT_1_TASK
from phys2real.core.plugins import load
from phys2real.learning.isaac_logs.folder import LogFolder
from phys2real.objects.model import OBJECT_FILE, find_object, load_object, outline_digest
from phys2real.objects.shapes import ANY
from phys2real.task.presets import ObservationTerm
from phys2real.task.settings import TaskSettings
from phys2real.task.terms import Term, is_term, name_of, observation_terms

_FORMAT_1_OBSERVATION = "phys2real_tasks.terms:observation"
_FORMAT_1_REWARD = "phys2real_tasks.terms:reward"
"""In a log of the first release, these stood for a whole group of the terms that a run of format 1 has."""
_ISAAC_LAB_PACKAGES = ("isaaclab", "phys2real_tasks")


def object_folders_of(log: LogFolder, given: str | Path | None) -> list[Path]:
    """The folders of the objects that were trained on; none for generated shapes. One alone may be `given` instead."""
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


def _only_folder(log: LogFolder, given: str | Path | None) -> Path:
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


def actor_terms(log: LogFolder) -> tuple[list[Term], Term | None]:
    """The terms of the actor's input; and the one that follows them with the centre of mass, if it is a teacher."""
    groups = ["policy"] if log.is_sb3 else log.agent["obs_groups"]["actor"]
    terms = [term for group in groups for term in group_terms(log, group)]
    last = terms[-1]
    (told,) = observation_terms(TaskSettings(frame=log.env["task"].get("frame", "object")))["com"]
    is_teacher = last.function is told.function and last.weight is None and last.clip is None
    return (terms[:-1], last) if is_teacher else (terms, None)


def group_terms(log: LogFolder, group: str) -> Iterator[Term]:
    """A group's terms, under the names that the config gives them."""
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
        if cfg["func"] == _FORMAT_1_OBSERVATION:
            stood_for = observation_terms(TaskSettings.model_validate(FORMAT_1_TASK))[cfg["params"]["group"]]
            yield from (Term(f"{group}.{term.name}", term.function, **options) for term in stood_for)
            continue
        function = _term_function(cfg["func"])
        if function is None:
            raise InputError(
                f"A robot cannot observe the term {label!r}: {cfg['func']} reads the simulator. Write it as a function "
                "of (scene, state), as docs/extending.md shows, or keep it out of the actor's groups."
            )
        yield Term(label, function, params=cfg.get("params") or {}, **options)


def settings_of(log: LogFolder, terms: list[Term]) -> tuple[TaskSettings, list[str]]:
    """The task with these observations; and the names of the rewards that the planar engine cannot give."""
    actions = [name for name, cfg in log.env["actions"].items() if cfg]
    if actions != ["rod"] or not log.env["actions"]["rod"]["class_type"].endswith(":RodAction"):
        raise InputError(f"{log.path} was trained with other actions than the rod's. A run can only move the rod.")
    listed = [
        ObservationTerm(name=name_of(term.function), params=term.params, clip=term.clip, scale=term.weight)
        for term in terms
    ]
    rewards, left_out = _rewards(log)
    # A log of the first release leaves unsaid what a run of format 1 does.
    content = FORMAT_1_TASK | log.env["task"] | {"observations": listed, "rewards": rewards}
    content["window"] = log.agent.get("algorithm", {}).get("window", content["window"])  # the students have their own
    return TaskSettings.model_validate(content), left_out


def _rewards(log: LogFolder) -> tuple[dict[str, float], list[str]]:
    weights: dict[str, float] = {}
    left_out = []
    for name, cfg in _term_cfgs(log.env["rewards"] or {}):
        if cfg["func"] == _FORMAT_1_REWARD:
            weights |= FORMAT_1_TASK["rewards"]
            left_out += [name] if cfg["weight"] != 1 else []
            continue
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
    """The function of the scene and the state that has this name; None if it is one of the environment."""
    if import_path.startswith((*_ISAAC_LAB_PACKAGES, "lambda")):
        return None
    function = load(import_path)
    return function if is_term(function) else None
