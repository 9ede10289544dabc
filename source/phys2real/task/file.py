"""The task file: TOML that changes some of a task's settings. `task.example.toml` explains every key."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from phys2real.errors import InputError
from phys2real.files import first_problem, read_toml
from phys2real.objects.pusher import GREATEST_RADIUS, LEAST_RADIUS
from phys2real.task.settings import MAX_ROD_SPEED, TaskSettings

EXAMPLE_TASK = Path(__file__).with_name("task.example.toml")
_REMEDY = f"Give metres, radians and seconds, as in {EXAMPLE_TASK}."
_FARTHEST_REACH = 1.5
_SHAPE_SIZES = (0.02, 0.6)
_GREATEST = {
    "mass_scale": 10.0,
    "table_friction": 3.0,
    "rod_friction": 3.0,
    "support_scale": 5.0,
    "position_noise": 0.02,
    "yaw_noise": 0.3,
    "tracking_lag": 1.0,
}
"""Beyond these, a range of `Randomisation` is taken to be in another unit."""


def read_changes(path: Path) -> dict[str, Any]:
    """The keys that a task file gives."""
    return read_toml(path, _REMEDY)


def changed(base: TaskSettings, changes: dict[str, Any]) -> TaskSettings:
    """`base` with these keys replaced, table by table. A higher rate alone shortens the step to keep the speed.

    Raises pydantic's `ValidationError`.
    """
    content = base.model_dump()
    rate = changes.get("rate")
    if isinstance(rate, int | float) and rate > 0:
        content["max_step"] = min(base.max_step, MAX_ROD_SPEED / rate)
    pusher = changes.get("pusher")
    if isinstance(pusher, dict) and str(pusher.get("kind", base.pusher.kind)).lower() != base.pusher.kind:
        content["pusher"] = {}  # another kind has its own sizes
    for key, value in changes.items():
        is_table = isinstance(value, dict) and isinstance(content.get(key), dict)
        content[key] = content[key] | value if is_table else value
    return TaskSettings.model_validate(content)


def read_task(path: Path, base: TaskSettings, overrides: dict[str, Any] | None = None) -> TaskSettings:
    """`base`, as the task file changes it. `overrides` are keys that take the place of the file's."""
    try:
        settings = changed(base, read_changes(path) | (overrides or {}))
    except ValidationError as error:
        raise InputError(f"{path} is not a usable task file ({first_problem(error)}). {_REMEDY}") from None
    for problem in _implausible(settings):
        raise InputError(f"{path} is not a usable task file ({problem}). {_REMEDY}")
    return settings


def _implausible(settings: TaskSettings) -> Iterator[str]:
    """What could be simulated, but can only be a slip."""
    workspace = settings.workspace
    if workspace.outer > _FARTHEST_REACH:
        yield f"workspace.outer is {workspace.outer:g} m, beyond any arm's reach"
    for name, greatest in _GREATEST.items():
        if getattr(settings.randomisation, name)[1] > greatest:
            yield f"randomisation.{name} may be at most {greatest:g}"
    if any(low > high or max(-low, high) > 0.5 for low, high in zip(*settings.randomisation.offset, strict=True)):
        yield "randomisation.offset must give the lower bounds and then the upper ones, each within 0.5"
    if not any(settings.rewards.values()):
        yield "every reward has a weight of zero"

    for name in ("starts", "goals"):
        reach, bearing, yaw = getattr(settings, name).ranges(settings.goal_area)
        if reach[0] < workspace.inner or reach[1] > workspace.outer or max(map(abs, bearing)) > workspace.half_angle:
            yield f"{name} reach outside the workspace, which is {workspace.describe()}"
        if max(map(abs, yaw)) > math.tau + 0.01:
            yield f"{name}.yaw is more than a turn"
    if (variety := settings.variety) is not None:
        if not _SHAPE_SIZES[0] <= variety.size[0] <= variety.size[1] <= _SHAPE_SIZES[1]:
            yield f"variety.size must be within {_SHAPE_SIZES[0]:g} to {_SHAPE_SIZES[1]:g}"
        if not LEAST_RADIUS <= variety.pusher_radius[0] <= variety.pusher_radius[1] <= GREATEST_RADIUS:
            yield f"variety.pusher_radius must be within {LEAST_RADIUS:g} to {GREATEST_RADIUS:g}"

    goals = {"goal": settings.trial_goal} | {f"then[{index}]": goal for index, goal in enumerate(settings.trial.then)}
    for name, pose in ({"start": settings.trial_start(0)} | goals).items():
        if abs(pose[2]) > math.tau + 0.01:
            yield f"the yaw of trial.{name} is more than a turn"
    if not workspace.contains(*settings.trial_start(0)[:2]):
        yield f"trial.start is outside the workspace, which is {workspace.describe()}"
    for name, (x, y, _) in goals.items():
        if not settings.accepts_goal(x, y):
            yield f"the rod could not get around the object at trial.{name}; choose one {settings.goal_area.describe()}"
    if settings.trial.seconds < settings.period:
        yield "trial.seconds is less than one control period"
