"""Whether a run suits the object, the pusher and the workspace that it has been configured with.

The `require_` functions refuse what cannot work. `departures` lists what may work, but was not trained for.
"""

from collections.abc import Iterator

from phys2real.core.errors import InputError
from phys2real.objects.model import load_object, same_outline
from phys2real.objects.outline import width_across
from phys2real.objects.stability import Hazard, find_hazard, require_pushable
from phys2real.runs.run import ConfiguredRun
from phys2real.task.settings import Variety

RADIUS_TOLERANCE = 0.001
"""A pusher's radius may differ from the trained one by this much without a warning [m]."""


def require_room(run: ConfiguredRun) -> None:
    """Refuse a workspace in which no circle holds both the object and the pusher."""
    needed = width_across(run.obj.outline) + 2 * run.settings.pusher.radius
    room = run.workspace.widest_room
    if room < needed:
        raise InputError(
            f"The workspace is too small for {run.obj.name}: it takes a circle of {100 * needed:.0f} cm to get "
            f"around it, and the largest that fits is {100 * room:.0f} cm. Widen the workspace."
        )


def require_pushable_in_task(run: ConfiguredRun, push_anyway: bool = False) -> None:
    """Refuse an object that the task's pusher would miss, hit with the wrist, wedge on or tip over."""
    friction = run.settings.randomisation.table_friction
    require_pushable(run.obj, run.object_folder, run.settings.pusher, table_friction=friction, push_anyway=push_anyway)


def hazard_in_task(run: ConfiguredRun) -> Hazard | None:
    """What `require_pushable_in_task` refuses, for a caller that goes on."""
    friction = run.settings.randomisation.table_friction
    return find_hazard(run.obj, run.object_folder, run.settings.pusher, table_friction=friction)


def departures(run: ConfiguredRun) -> list[str]:
    """Return a warning for each way in which the configured task differs from what the policy was trained for."""
    has_obstacles = run.surroundings.obstacles or run.protocol.trial.layout or len(run.protocol.objects) > 1
    unready = unready_for_obstacles(run) if has_obstacles else None
    return [*_of_motion(run), *_of_object(run), *_of_pusher(run), *_of_workspace(run), *filter(None, [unready])]


def unready_for_obstacles(run: ConfiguredRun) -> str | None:
    """Return a warning if the run was trained without obstacles, and otherwise None."""
    if any(phase.has_obstacles for phase in run.info.phases):
        return None
    return f"{run.name} was not trained among obstacles, so it may stall in a tight place. The run `any` was."


def _of_motion(run: ConfiguredRun) -> Iterator[str]:
    longest, settings = run.info.settings.as_trained.max_step, run.settings
    if settings.max_step > longest * (1 + 1e-9):
        yield (
            f"{run.name} moves at most {longest:g} m in a step, so at {settings.rate:g} Hz it reaches only "
            f"{longest * settings.rate:g} m/s. For {settings.speed:g} m/s, raise the rate."
        )


def _of_object(run: ConfiguredRun) -> Iterator[str]:
    if not run.info.takes_any_object:
        return
    if run.info.objects:
        if not any(same_outline(run.obj, load_object(folder)) for folder in run.trained.trained_folders):
            yield f"{run.name} was trained on {', '.join(run.info.objects)}, and not on {run.obj.name}."
        return
    least, greatest = (run.info.settings.variety or Variety()).size
    across = width_across(run.obj.outline)
    if not least <= round(across, 4) <= greatest:
        yield (
            f"{run.obj.name} is {100 * across:.1f} cm across, and {run.name} was trained on shapes of "
            f"{100 * least:g} to {100 * greatest:g} cm."
        )


def _of_pusher(run: ConfiguredRun) -> Iterator[str]:
    trained = run.info.settings
    radius = run.settings.pusher.radius
    if trained.variety is not None:
        least, greatest = trained.variety.pusher_radius
        if not least <= radius <= greatest:
            yield (
                f"The pusher's radius is {1000 * radius:g} mm, and {run.name} was trained with radii of "
                f"{1000 * least:g} to {1000 * greatest:g} mm."
            )
    elif abs(radius - trained.pusher.radius) > RADIUS_TOLERANCE:
        yield f"{run.name} was trained with a pusher of radius {trained.pusher.radius:g} m."


def _of_workspace(run: ConfiguredRun) -> Iterator[str]:
    trained = run.info.settings
    settings = run.settings
    is_other_scene = (settings.pusher.radius, settings.workspace) != (trained.pusher.radius, trained.workspace)
    if is_other_scene and not run.info.graphs_take_scene:
        yield (
            f"{run.name} is of format 1, so its policy cannot be told of another rod or workspace. To renew its "
            "graphs, repeat its train command with --resume."
        )
    if run.workspace.polygon and not settings.preset.sees_polygon_workspace:
        yield f"{run.name} keeps to the workspace's polygon, but cannot see it coming. The run `any` can."
