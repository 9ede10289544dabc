"""Converting between an Isaac Lab config and the `TaskSettings` that the planar engine and a run use.

A range of the domain randomisation has two places in the config: under `env.task`, and as a parameter of the event or
command that draws from it. A user may override either one, but not both with different values. The value is then copied
to the other place, so that a log folder records what was really used.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from phys2real.core.errors import InputError
from phys2real.core.files import first_problem
from phys2real.core.plugins import search_current_folder
from phys2real.objects.model import ASSETS
from phys2real.task.file import TaskFile, read_task
from phys2real.task.settings import TaskSettings
from phys2real.task.terms import observation_terms, reward_terms
from phys2real_tasks.terms import GroupCfg, RewardsCfg

OWN_VIDEO_SOURCE = "sensor:phys2real"
"""A video recorder's config with this source is served by `video.ClipRecorder`, and not by Isaac Lab."""
FRANKA_ASSET = ASSETS / "franka_fr3_rod.usda"
"""The arm's USD file, with the default pusher."""
_HELD_BY_MANAGERS = {"rewards", "observations"}
_RANDOMISED_BY = {
    "mass_properties": ("mass_scale",),
    "friction": ("table_friction", "rod_friction"),
    "tracker": ("position_noise", "yaw_noise", "pose_latency", "offset"),
    "servo": ("command_latency", "tracking_lag"),
}
"""The fields of `Randomisation` that each event draws."""
_AREA_FIELDS = ("reach", "bearing", "yaw")
_PRESET_GROUPS = ("com", "true_com", "privileged")


def task_dict(settings: TaskSettings) -> dict[str, Any]:
    """The settings as `env.task` holds them."""
    return _keys_of(TaskFile(settings=settings))


def _keys_of(task: TaskFile) -> dict[str, Any]:
    return {key: value for key, value in task.model_dump().items() if key not in _HELD_BY_MANAGERS}


def randomisation_params(event: str, settings: TaskSettings) -> dict[str, Any]:
    """The `params` that the event of this name has in this task."""
    return {name: getattr(settings.randomisation, name) for name in _RANDOMISED_BY[event]}


def use_settings(cfg: Any, settings: TaskSettings) -> None:
    """Put a task into a config. Its reward and policy terms are replaced only if they differ from the defaults."""
    defaults = cfg.default_task()
    cfg.task = task_dict(settings)
    if settings.rewards != defaults.rewards:
        cfg.rewards = RewardsCfg.of(reward_terms(settings))
    if settings.observations != defaults.observations:
        cfg.observations.policy = GroupCfg.of(observation_terms(settings)["policy"])


def resolve_settings(cfg: Any) -> TaskSettings:
    """Apply the config's task file and overrides, write the result back into it, and return the task."""
    default_task = cfg.default_task()
    defaults = task_dict(default_task)
    if cfg.task_file:
        search_current_folder()
        overrides = _changes(cfg.task, defaults)
        from_file = read_task(Path(cfg.task_file), TaskFile(settings=default_task))
        use_settings(cfg, from_file.settings)
        cfg.task = _keys_of(from_file)
        _update(cfg.task, overrides)
        cfg.task_file = ""  # its content is now in `cfg.task`

    for path, params, where in _links(cfg):
        *sections, key = path
        in_task = cfg.task.setdefault(sections[0], {}) if sections else cfg.task
        default = _plain((defaults[sections[0]] if sections else defaults)[key])
        values = {_plain(in_task.get(key, default)), _plain(params.get(key, default))} - {default}
        if len(values) > 1:
            raise InputError(f"env.task.{'.'.join(path)} and {where}.{key} are both changed, and differ. Give one.")
        in_task[key] = values.pop() if values else default
        params[key] = in_task[key]
    pusher = cfg.task.get("pusher")
    if _has_only_changed_kind(pusher, defaults["pusher"]):
        cfg.task["pusher"] = _changes(pusher, defaults["pusher"])  # so that the new kind's own sizes apply
    try:
        task = TaskFile.model_validate(cfg.task)
    except ValidationError as error:
        raise InputError(f"The task's settings are not usable ({first_problem(error)}). Fix the override.") from None
    cfg.task = _keys_of(task)
    _use_preset_groups(cfg, task.settings)
    return task.settings.as_trained


def _has_only_changed_kind(pusher: Any, default: dict[str, Any]) -> bool:
    """Whether the pusher is of another kind than the default one, but still has its length."""
    return _are_dicts(pusher) and pusher.get("kind") != default["kind"] and pusher.get("length") == default["length"]


def _use_preset_groups(cfg: Any, settings: TaskSettings) -> None:
    """Give the CoM and privileged groups the terms of the task's preset, which an override may have changed."""
    old = observation_terms(cfg.default_task())
    new = observation_terms(settings)
    for name in _PRESET_GROUPS:
        group = getattr(cfg.observations, name, None)
        if isinstance(group, GroupCfg):
            group.exchange(old[name], new[name])


def _links(cfg: Any) -> Iterator[tuple[tuple[str, ...], dict[str, Any], str]]:
    """For each setting with two places: its path in `env.task`, the term's parameters, and their name for users."""
    if getattr(cfg.commands, "goal", None) is None:
        raise InputError("This task needs its command `goal`. To fix the goal, narrow env.commands.goal.ranges.")
    for key in _AREA_FIELDS:
        yield ("goals", key), vars(cfg.commands.goal.ranges), "env.commands.goal.ranges"

    paths: dict[str, list[tuple[str, ...]]] = {
        event: [("randomisation", key) for key in keys] for event, keys in _RANDOMISED_BY.items()
    }
    paths["bodies"] = [*(("starts", key) for key in _AREA_FIELDS), ("near_start_share",)]
    for name, event_paths in paths.items():
        params = getattr(getattr(cfg.events, name, None), "params", {})
        # An event that a user has replaced has other parameters.
        yield from ((path, params, f"env.events.{name}.params") for path in event_paths if path[-1] in params)


def _plain(value: Any) -> Any:
    """Convert lists to tuples, so that an override (a list) compares equal to a setting (a tuple)."""
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _changes(content: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The keys of `content` that are not at their defaults, at any depth."""
    return {
        key: _changes(value, defaults[key]) if _are_dicts(value, defaults.get(key)) else value
        for key, value in content.items()
        if _plain(value) != _plain(defaults.get(key))
    }


def _update(content: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        content[key] = content[key] | value if _are_dicts(value, content.get(key)) else value


def _are_dicts(*values: Any) -> bool:
    return all(isinstance(value, dict) for value in values)
