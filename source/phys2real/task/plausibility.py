"""Settings that could be simulated, but are likelier a slip of the unit or of a digit."""

import math
from collections.abc import Iterator

from phys2real.objects.pusher import GREATEST_RADIUS, LEAST_RADIUS
from phys2real.task.settings import TaskSettings
from phys2real.task.workspace import FARTHEST_REACH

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
