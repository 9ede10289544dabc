"""The task file: TOML that changes some keys of a task. `task.example.toml` explains every key.

The file is one flat list of keys, and `run.json` and Isaac Lab's `env.task` store the same keys. In memory they are
three separate values, which `TaskFile` converts to and from that list. This module also checks for values that could
be simulated, but are more likely a wrong unit or a typing error.

A run stores its task, so `eval` and `deploy` need a file only to depart from it. They cannot change what is built into
the run's graphs: `observations`, `window`, `frame`, `variety` and `correction`.
"""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field, SerializerFunctionWrapHandler, ValidationError, model_serializer, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record, first_problem, read_toml, remedy_for
from phys2real.geometry.poses import Pose
from phys2real.objects.pusher import GREATEST_RADIUS, LEAST_RADIUS
from phys2real.task.objects import mistakes_in_objects
from phys2real.task.protocol import StandardTrial, TrialProtocol
from phys2real.task.settings import QUASI_STATIC_SPEED, SPEEDS, TaskSettings
from phys2real.task.surroundings import Surroundings
from phys2real.task.twin import TwinFit
from phys2real.task.workspace import FARTHEST_REACH

EXAMPLE_TASK = Path(__file__).with_name("task.example.toml")
_UNITS = {
    r"tolerances\..*|(trial|objects)\.(start|goal|then).*": "metres and radians",
    r"max_step|goal_margin|radius|length|inner|outer|reach|polygon|height|sigma|size|pusher_radius": "metres",
    r"position_noise": "metres",
    r"half_angle|bearing|yaw|yaw_noise": "radians",
    r"seconds|\w+_latency|tracking_lag": "seconds",
    r"rate": "hertz",
    r"speed": "metres a second",
}
"""For error messages: the unit of the keys that match each pattern."""
_RANDOMISATION_LIMITS = {
    "mass_scale": (10.0, "a factor on the object's mass"),
    "table_friction": (3.0, "a coefficient of friction"),
    "rod_friction": (3.0, "a coefficient of friction"),
    "support_scale": (5.0, "radii of gyration"),
    "position_noise": (0.02, "metres"),
    "yaw_noise": (0.3, "radians"),
    "tracking_lag": (1.0, "seconds"),
}
"""For ranges of `Randomisation`: the value above which the unit is assumed to be wrong, and the right unit."""
_SETTINGS_KEYS = {name for name, field in TaskSettings.model_fields.items() if not field.exclude} - {"twin"}

_log = logging.getLogger(__name__)


class TaskFile(Record):
    """Everything that a task file describes. `TaskFile()` is the default task for one object.

    Build it from its three parts. `model_validate` takes the file's flat keys, and `model_dump` returns them.
    """

    settings: TaskSettings = TaskSettings()
    """What is trained."""
    protocol: TrialProtocol = TrialProtocol()
    """How the result is tested."""
    surroundings: Surroundings = Surroundings()
    """The table and the obstacles in those tests."""

    @model_validator(mode="before")
    @classmethod
    def _from_flat_keys(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        if any(isinstance(value, TaskSettings | TrialProtocol | Surroundings) for value in content.values()):
            return content
        unread = dict(content)

        def take(keys: Any) -> dict[str, Any]:
            return {key: unread.pop(key) for key in keys if key in unread}

        settings = take(_SETTINGS_KEYS)
        twin, protocol, surroundings = (take(part.model_fields) for part in (TwinFit, TrialProtocol, Surroundings))
        # Each part is validated here, and not as a field, so that errors name the file's own keys.
        Record.model_validate(unread)  # refuses any unknown key
        return {
            "settings": TaskSettings(**settings, twin=TwinFit(**twin)),
            "protocol": TrialProtocol(**protocol),
            "surroundings": Surroundings(**surroundings),
        }

    @model_serializer(mode="wrap")
    def _to_flat_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        parts = dump(self)
        twin = parts["settings"].pop("twin")
        return parts["settings"] | parts["protocol"] | parts["surroundings"] | twin

    @property
    def trial_goals(self) -> tuple[Pose, ...]:
        """The standard trial's goal poses, in order."""
        return self.protocol.trial.goals_in(self.settings.goal_area)

    @property
    def trial_goal(self) -> Pose:
        """The standard trial's first goal pose."""
        return self.trial_goals[0]

    def trial_start(self, index: int) -> Pose:
        """Return the object's start pose in standard trial number `index`, counted from 0."""
        return self.protocol.trial.start_in(self.settings.goal_area, index)

    def with_settings(self, **changes: Any) -> "TaskFile":
        """Return a copy in which these fields of `settings` are replaced. The values are not validated."""
        return self.model_copy(update={"settings": _replaced(self.settings, changes)})

    def with_protocol(self, **changes: Any) -> "TaskFile":
        """Return a copy in which these fields of `protocol` are replaced. The values are not validated."""
        return self.model_copy(update={"protocol": _replaced(self.protocol, changes)})

    def with_surroundings(self, **changes: Any) -> "TaskFile":
        """Return a copy in which these fields of `surroundings` are replaced. The values are not validated."""
        return self.model_copy(update={"surroundings": _replaced(self.surroundings, changes)})


def _replaced[Part: Record](part: Part, changes: dict[str, Any]) -> Part:
    if unknown := changes.keys() - type(part).model_fields.keys():
        raise TypeError(f"{type(part).__name__} has no field {min(unknown)!r}.")
    return part.model_copy(update=changes)


def read_changes(path: Path) -> dict[str, Any]:
    """Return the keys that a task file sets, without validating them."""
    return read_toml(path, EXAMPLE_TASK)


class _Pace(Record):
    """The keys of a task file that say how fast the pusher goes."""

    speed: float | None = Field(None, ge=SPEEDS[0], le=SPEEDS[1])
    rate: float | None = Field(None, gt=0)
    max_step: Any = None

    @model_validator(mode="after")
    def _says_it_once(self) -> "_Pace":
        if self.speed is not None and self.max_step is not None:
            raise ValueError("speed and max_step both set the pusher's top speed; give one of them")
        return self


def changed(base: TaskFile, changes: dict[str, Any]) -> TaskFile:
    """Return `base` with these keys of the task file replaced. A section changes only in the keys that it gives.

    The key `speed` is another way to give `max_step`. Raising `rate` without either keeps the pusher's top speed.

    Raises:
        pydantic.ValidationError: The result is not a valid task.
    """
    content = base.model_dump() | {"objects": base.protocol.objects}
    pace = _Pace.model_validate({key: changes[key] for key in _Pace.model_fields if key in changes})
    changes = {key: value for key, value in changes.items() if key != "speed"}
    if pace.speed is not None or base.settings.speed > QUASI_STATIC_SPEED * (1 + 1e-9):
        content |= base.settings.at_pace(pace.speed, pace.rate)
    elif pace.rate is not None:
        content["max_step"] = min(base.settings.max_step, QUASI_STATIC_SPEED / pace.rate)
    pusher, kind = changes.get("pusher"), base.settings.pusher.kind
    if isinstance(pusher, dict) and str(pusher.get("kind", kind)).lower() != kind:
        content["pusher"] = {}  # another kind of pusher has its own default sizes
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(content.get(key), dict)
        content[key] = content[key] | value if is_section else value
    return TaskFile.model_validate(content)


def read_task(path: Path, base: TaskFile, overrides: dict[str, Any] | None = None) -> TaskFile:
    """Read a task file, refuse values that are clearly mistakes, and warn of doubtful ones.

    Args:
        path: The TOML file.
        base: The task that supplies every key which the file leaves out.
        overrides: Keys that take precedence over the file's.

    Raises:
        InputError: The file cannot be read, or does not describe a usable task.
    """
    changes = read_changes(path)
    if not changes:
        _log.warning("Warning: %s sets nothing, so the task is unchanged. Check that it was saved.", path)
    try:
        task = changed(base, changes | (overrides or {}))
    except ValidationError as error:
        remedy = remedy_for(error, _UNITS, EXAMPLE_TASK)
        raise InputError(f"{path} is not a usable task file ({first_problem(error)}). {remedy}") from None
    if changes.get("objects"):
        task = _with_objects_of(path, task, changes.get("trial", {}))
    for mistake in task_mistakes(task):
        raise InputError(f"{path} is not a usable task file ({mistake}). See {EXAMPLE_TASK}.")
    for warning in task_warnings(task):
        _log.warning("Warning: in %s, %s.", path, warning)
    return task


def _with_objects_of(path: Path, task: TaskFile, trial_keys: dict[str, Any]) -> TaskFile:
    """Finish a task whose file lists `[[objects]]`: find their folders, and drop the trial of one object."""
    if conflicts := [key for key, value in trial_keys.items() if key != "seconds" and value]:
        raise InputError(
            f"{path} has both [[objects]] and trial.{conflicts[0]}, which is for one object. Each of the [[objects]] "
            f"has its own start and goal, so leave out trial.{conflicts[0]}."
        )
    objects = tuple(each.relative_to(path.parent) for each in task.protocol.objects)
    return task.with_protocol(objects=objects, trial=StandardTrial(seconds=task.protocol.trial.seconds))


def task_mistakes(task: TaskFile) -> Iterator[str]:
    """Yield each reason to refuse a task, as a clause that names the cause and, unless it is obvious, the remedy."""
    yield from _mistakes_in_settings(task.settings)
    yield from _mistakes_in_trial(task)
    if task.protocol.objects:
        yield from mistakes_in_objects(task.protocol.objects)


def _mistakes_in_settings(settings: TaskSettings) -> Iterator[str]:
    workspace = settings.workspace
    if workspace.outer > FARTHEST_REACH:
        yield f"workspace.outer is {workspace.outer:g} m, beyond any arm's reach; give metres"
    for name, (greatest, unit) in _RANDOMISATION_LIMITS.items():
        if getattr(settings.randomisation, name)[1] > greatest:
            yield f"randomisation.{name} may be at most {greatest:g}; give {unit}"
    offset_ranges = zip(*settings.randomisation.offset, strict=True)
    if any(low > high or max(-low, high) > 0.5 for low, high in offset_ranges):
        yield "randomisation.offset must give the lower bounds and then the upper ones, each within 0.5 m or rad"
    if max(map(abs, settings.twin.correction)) > 0.5:
        yield "correction must be within 0.5 m or rad"
    if not any(settings.rewards.values()):
        yield "every reward has a weight of zero; give at least one a weight"

    for name, area in {"starts": settings.starts, "goals": settings.goals}.items():
        reach, bearing, yaw = area.ranges(settings.goal_area)
        if reach[0] < workspace.inner or reach[1] > workspace.outer or max(map(abs, bearing)) > workspace.half_angle:
            yield f"{name} reach outside the workspace, which is {workspace.describe()}"
        if max(map(abs, yaw)) > math.tau + 0.01:
            yield f"{name}.yaw is more than a turn; give radians"
    if variety := settings.variety:
        if variety.size[0] < 0.02 or variety.size[1] > 0.6:
            yield "variety.size must be within 0.02 to 0.6 m"
        if variety.pusher_radius[0] < LEAST_RADIUS or variety.pusher_radius[1] > GREATEST_RADIUS:
            yield f"variety.pusher_radius must be within {LEAST_RADIUS:g} to {GREATEST_RADIUS:g} m"


def _mistakes_in_trial(task: TaskFile) -> Iterator[str]:
    settings, trial = task.settings, task.protocol.trial
    start = task.trial_start(0)
    goals = {"goal": task.trial_goal} | {f"then[{index}]": goal for index, goal in enumerate(trial.then)}
    for name, pose in ({"start": start} | goals).items():
        if abs(pose[2]) > math.tau + 0.01:
            yield f"the yaw of trial.{name} is more than a turn; give radians"
    if not settings.workspace.contains(*start[:2]):
        yield f"trial.start is outside the workspace, which is {settings.workspace.describe()}"
    for name, (x, y, _) in goals.items():
        if not settings.accepts_goal(x, y):
            yield (
                f"the pusher could not get around the object at trial.{name}; "
                f"choose one {settings.goal_area.describe()}"
            )
    if trial.seconds < settings.period:
        yield "trial.seconds is less than one control period; allow more time"


def task_warnings(task: TaskFile) -> Iterator[str]:
    """Yield each value that is usable but unlikely to be meant, as a clause for a warning."""
    settings = task.settings
    factors = {f"rewards.{name}": weight for name, weight in settings.rewards.items()}
    factors |= {f"the scale of {term.name}": term.scale or 1.0 for term in settings.observations}
    for name, factor in factors.items():
        if abs(factor) > 1000:
            yield f"{name} is {factor:g}, which will swamp the other terms; give a smaller one"
    focus = settings.twin.focus
    if any(math.hypot(*corner) > FARTHEST_REACH for corner in focus.com):
        yield "focus.com is far from the object; give metres"
    if not all(situation.is_plausible for situation in focus.situations):
        yield "one of focus.situations is in another unit; give metres and radians"
