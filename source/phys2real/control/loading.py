"""Opening a run for a `Controller`, with the object, the pusher and the workspace that a program gives."""

import os
from dataclasses import replace
from pathlib import Path

import shapely
from numpy.typing import ArrayLike
from pydantic import ValidationError

from phys2real.control.single_table import RunFolder
from phys2real.core.errors import InputError
from phys2real.objects.model import LARGEST_OBJECT, PushObject, read_polygon
from phys2real.objects.outline import enclosing, width_across
from phys2real.objects.pusher import GREATEST_RADIUS, LEAST_RADIUS, Pusher
from phys2real.runs.run import GivenObject, Run
from phys2real.runs.suitability import require_room
from phys2real.task.goals import GoalYaw
from phys2real.task.workspace import PolygonWorkspace, Workspace, checked_polygon


def open_run(
    run: str | os.PathLike[str],
    task: str | Path | None,
    obj: GivenObject | None,
    pusher_radius: float | None,
    polygon: ArrayLike | None,
    goal_yaw: GoalYaw | None,
) -> Run:
    """The arguments are those of `Controller.load`. What is None stays as the run or the task file has it."""
    opened = (run.run if isinstance(run, RunFolder) else Run.open(run)).with_task(task).with_object(obj)
    if pusher_radius is not None:
        opened = opened.with_settings(pusher=_with_radius(opened.settings.pusher, pusher_radius))
    opened = opened.with_goal_yaw(goal_yaw)
    if polygon is not None:
        opened = _within(opened, polygon)
    if polygon is not None or opened.info.takes_any_object:
        require_room(opened)
    return opened


def with_outline(run: Run, outline: ArrayLike, footprint: ArrayLike | None) -> Run:
    """The run with a better outline of its object. The arguments are those of `Controller.set_outline`."""
    old = run.obj
    new = run.with_object(outline).obj
    content = dict(new) | {"name": old.name, "mass": old.mass, "height": max(old.height, new.centroid[2])}
    if footprint is not None:
        corners = read_polygon(footprint, "footprint")
        if (across := width_across(corners)) > 2 * LARGEST_OBJECT:
            raise InputError(f"The footprint is {across:.4g} m across. Give its corners in metres.")
        content["footprint"] = content["support"] = enclosing(
            [shapely.Polygon(corners), shapely.Polygon(new.footprint)]
        )
    elif old.footprint != old.outline:
        content["footprint"] = enclosing([shapely.Polygon(old.footprint), shapely.Polygon(new.outline)])
    return replace(run, pushed=PushObject(**content))


def _with_radius(pusher: Pusher, radius: float) -> Pusher:
    try:
        return Pusher.model_validate(pusher.model_dump() | {"radius": radius})
    except ValidationError:
        raise InputError(
            f"pusher_radius must be from {LEAST_RADIUS:g} to {GREATEST_RADIUS:g}, not {radius!r:.80}. Give metres."
        ) from None


def _within(run: Run, corners: ArrayLike) -> Run:
    """For a policy that sees polygons, this is the whole workspace. Any other also keeps to the ring that it knows."""
    polygon = checked_polygon(corners)
    settings = run.settings
    workspace: Workspace = PolygonWorkspace(polygon=polygon)
    if settings.frame == "object":
        try:
            workspace = Workspace.model_validate(settings.workspace.model_dump() | {"polygon": polygon})
        except ValidationError:
            raise InputError(
                f"{run.name} works {settings.workspace.describe()}, and the workspace does not overlap that in one "
                "piece. Use the run `any`, which takes any polygon."
            ) from None
    margin = min(settings.goal_margin / 2, width_across(run.obj.outline) / 2)
    return run.with_settings(workspace=workspace, goal_margin=margin)
