"""The task file: TOML that changes some of a task's settings. `task.example.toml` explains every key."""

import logging
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from phys2real.core.errors import InputError
from phys2real.core.files import first_problem, read_toml, remedy_for
from phys2real.task.plausibility import doubts, slips
from phys2real.task.settings import MAX_ROD_SPEED, TaskSettings

EXAMPLE_TASK = Path(__file__).with_name("task.example.toml")
_UNITS = {
    r"tolerances\..*|trial\.(start|goal|then).*": "metres and radians",
    r"max_step|goal_margin|radius|length|inner|outer|reach|polygon|height|sigma|size|pusher_radius": "metres",
    r"position_noise": "metres",
    r"half_angle|bearing|yaw|yaw_noise": "radians",
    r"seconds|\w+_latency|tracking_lag": "seconds",
    r"rate": "hertz",
}
_log = logging.getLogger(__name__)


def read_changes(path: Path) -> dict[str, Any]:
    """The keys that a task file gives."""
    return read_toml(path, EXAMPLE_TASK)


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
    changes = read_changes(path)
    if not changes:
        _log.warning("Warning: %s sets nothing, so the task is unchanged. Check that it was saved.", path)
    try:
        settings = changed(base, changes | (overrides or {}))
    except ValidationError as error:
        remedy = remedy_for(error, _UNITS, EXAMPLE_TASK)
        raise InputError(f"{path} is not a usable task file ({first_problem(error)}). {remedy}") from None
    for problem in slips(settings):
        raise InputError(f"{path} is not a usable task file ({problem}). See {EXAMPLE_TASK}.")
    for doubt in doubts(settings):
        _log.warning("Warning: in %s, %s.", path, doubt)
    return settings
