"""The task file: TOML that changes some of a task's settings. `task.example.toml` explains every key.

Settings that could be simulated, but are likelier a slip of the unit or of a digit.
"""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from phys2real.core.errors import InputError
from phys2real.core.files import first_problem, read_toml, remedy_for
from phys2real.objects.pusher import GREATEST_RADIUS, LEAST_RADIUS
from phys2real.task.settings import MAX_ROD_SPEED, TaskSettings
from phys2real.task.workspace import FARTHEST_REACH

_log = logging.getLogger(__name__)


_SHAPE_SIZES = (0.02, 0.6)
_GREATEST = {
    "mass_scale": (10.0, "a factor on the object's mass"),
    "table_friction": (3.0, "a coefficient of friction"),
    "rod_friction": (3.0, "a coefficient of friction"),
    "support_scale": (5.0, "radii of gyration"),
    "position_noise": (0.02, "metres"),
    "yaw_noise": (0.3, "radians"),
    "tracking_lag": (1.0, "seconds"),
}
"""For ranges of `Randomisation`, the value beyond which one is taken to be in another unit, and its right unit."""
_GREATEST_OFFSET = 0.5
_GREATEST_FACTOR = 1000.0


def slips(settings: TaskSettings) -> Iterator[str]:
    """What a task file is refused for. Each clause names the cause and, where that is not plain, the remedy."""
    workspace = settings.workspace
    if workspace.outer > FARTHEST_REACH:
        yield f"workspace.outer is {workspace.outer:g} m, beyond any arm's reach; give metres"
    for name, (greatest, unit) in _GREATEST.items():
        if getattr(settings.randomisation, name)[1] > greatest:
            yield f"randomisation.{name} may be at most {greatest:g}; give {unit}"
    offset_ranges = zip(*settings.randomisation.offset, strict=True)
    if any(low > high or max(-low, high) > _GREATEST_OFFSET for low, high in offset_ranges):
        yield "randomisation.offset must give the lower bounds and then the upper ones, each within 0.5 m or rad"
    if max(map(abs, settings.correction)) > _GREATEST_OFFSET:
        yield "correction must be within 0.5 m or rad"
    if not any(settings.rewards.values()):
        yield "every reward has a weight of zero; give at least one a weight"

    for name in ("starts", "goals"):
        reach, bearing, yaw = getattr(settings, name).ranges(settings.goal_area)
        if reach[0] < workspace.inner or reach[1] > workspace.outer or max(map(abs, bearing)) > workspace.half_angle:
            yield f"{name} reach outside the workspace, which is {workspace.describe()}"
        if max(map(abs, yaw)) > math.tau + 0.01:
            yield f"{name}.yaw is more than a turn; give radians"
    if (variety := settings.variety) is not None:
        if not _SHAPE_SIZES[0] <= variety.size[0] <= variety.size[1] <= _SHAPE_SIZES[1]:
            yield f"variety.size must be within {_SHAPE_SIZES[0]:g} to {_SHAPE_SIZES[1]:g} m"
        if not LEAST_RADIUS <= variety.pusher_radius[0] <= variety.pusher_radius[1] <= GREATEST_RADIUS:
            yield f"variety.pusher_radius must be within {LEAST_RADIUS:g} to {GREATEST_RADIUS:g} m"

    goals = {"goal": settings.trial_goal} | {f"then[{index}]": goal for index, goal in enumerate(settings.trial.then)}
    for name, pose in ({"start": settings.trial_start(0)} | goals).items():
        if abs(pose[2]) > math.tau + 0.01:
            yield f"the yaw of trial.{name} is more than a turn; give radians"
    if not workspace.contains(*settings.trial_start(0)[:2]):
        yield f"trial.start is outside the workspace, which is {workspace.describe()}"
    for name, (x, y, _) in goals.items():
        if not settings.accepts_goal(x, y):
            yield f"the rod could not get around the object at trial.{name}; choose one {settings.goal_area.describe()}"
    if settings.trial.seconds < settings.period:
        yield "trial.seconds is less than one control period; allow more time"


def doubts(settings: TaskSettings) -> Iterator[str]:
    """What it is only warned of."""
    factors = {f"rewards.{name}": weight for name, weight in settings.rewards.items()}
    factors |= {f"the scale of {term.name}": term.scale or 1.0 for term in settings.observations}
    for name, factor in factors.items():
        if abs(factor) > _GREATEST_FACTOR:
            yield f"{name} is {factor:g}, which will swamp the other terms; give a smaller one"
    if any(math.hypot(*corner) > FARTHEST_REACH for corner in settings.focus.com):
        yield "focus.com is far from the object; give metres"
    if not all(situation.is_plausible for situation in settings.focus.situations):
        yield "one of focus.situations is in another unit; give metres and radians"


EXAMPLE_TASK = Path(__file__).with_name("task.example.toml")
_UNITS = {
    r"tolerances\..*|trial\.(start|goal|then).*": "metres and radians",
    r"max_step|goal_margin|radius|length|inner|outer|reach|polygon|height|sigma|size|pusher_radius": "metres",
    r"position_noise": "metres",
    r"half_angle|bearing|yaw|yaw_noise": "radians",
    r"seconds|\w+_latency|tracking_lag": "seconds",
    r"rate": "hertz",
}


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
