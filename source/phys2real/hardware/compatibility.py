"""Whether a run can be deployed in a cell, and the workspace and the step that suit them both.

A cell is refused unless its pusher has the radius that the run was trained with, its limits allow the run's step, speed
and pushing force, its workspace overlaps the run's by twice the goal margin, and the arm can reach all of that overlap
without nearing a singularity.
"""

import logging
import math
from pathlib import Path

import shapely
from pydantic import ValidationError

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Point
from phys2real.hardware.arm import reach_of
from phys2real.hardware.cell import FASTEST, Cell, Limits, overlap_of
from phys2real.hardware.safety import require_room_for_links
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.objects.stability import GRAVITY, require_pushable
from phys2real.perception.cell_layout import NO_RING, CellWorkspace
from phys2real.task.settings import TaskSettings
from phys2real.task.workspace import FARTHEST_REACH, Workspace

RADIUS_TOLERANCE = 0.001
"""The cell's pusher may differ in radius from the run's by this much [m]."""
REACH_TOLERANCE = 0.025
"""A stated `workspace.outer` that is at most this far beyond the arm's reach is narrowed, as the default is [m]."""
_log = logging.getLogger(__name__)


def fit_cell(cell: Cell, obj: PushObject, trained: TaskSettings, lead: float | None = None) -> Cell:
    """The cell, narrowed to the run's workspace and step. Raises `InputError` if the run cannot work in it.

    Args:
        cell: The cell as its file describes it.
        obj: The object to push.
        trained: The task that the run was trained on.
        lead: How far a target may be from the pusher [m], as `ConfiguredRun.greatest_lead` says. By default, one step.
    """
    workspace = require_compatible(cell, obj, trained)
    if cell.pusher.shape.is_fixed:
        cell = _with_trained_disc(cell, trained.pusher)
    _warn_of_narrowing(workspace, trained)
    limits = cell.limits.model_copy(update={"step": min(lead or trained.max_step, cell.limits.step)})
    return cell.model_copy(update={"workspace": workspace, "limits": limits})


def require_compatible(cell: Cell, obj: PushObject, trained: TaskSettings) -> CellWorkspace:
    """Refuse a cell in which the run cannot push this object, and return the workspace that suits all three.

    Args:
        cell: The cell as its file describes it.
        obj: The object to push.
        trained: The task that the run was trained on.
    """
    if not cell.pusher.shape.is_fixed:
        _require_radius(cell.pusher, trained.pusher)
    _require_limits(cell.limits, obj, trained)
    require_room_for_links(cell.obstacles, cell)
    return _within_reach(cell, obj, _shared_workspace(cell.workspace, trained))


def check_pushable(cell: Cell, obj: PushObject, folder: Path | None, task: TaskSettings, push_anyway: bool) -> None:
    """Refuse an object that the cell's pusher would miss, hit with the wrist, wedge on or tip over.

    Args:
        cell: Gives the pusher, its clearance and the force limit.
        obj: The object to push.
        folder: The object's folder, which holds its mesh.
        task: Gives the range of the table's friction.
        push_anyway: Only warn.
    """
    require_pushable(
        obj,
        folder,
        cell.pusher,
        cell.clearance,
        table_friction=task.randomisation.table_friction,
        force_limit=cell.limits.force,
        push_anyway=push_anyway,
    )


def _with_trained_disc(cell: Cell, trained: Pusher) -> Cell:
    """The cell with the radius of the disc as which the policy treats a pusher of fixed shape, such as the Hand.

    No disc fits such a pusher exactly. A run for the same kind keeps the radius that it was trained with. A run for
    another kind and radius only gets a warning.
    """
    if trained.kind == cell.pusher.kind:
        return cell.model_copy(update={"pusher": trained})
    if abs(cell.pusher.radius - trained.radius) > RADIUS_TOLERANCE:
        _log.warning(
            "Warning: the run expects a pusher of radius %g m, and %s counts as one of %g m.",
            trained.radius,
            cell.pusher.shape.description,
            cell.pusher.radius,
        )
    return cell


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InputError(f"The cell does not suit this run: {problem}.")


def _require_radius(pusher: Pusher, trained: Pusher) -> None:
    _require(
        abs(pusher.radius - trained.radius) <= RADIUS_TOLERANCE,
        f"pusher.radius is {pusher.radius:g} m, and it was trained with {trained.radius:g} m. "
        "Fit such a pusher, use the run `any`, or train with --cell FILE",
    )


def _require_limits(limits: Limits, obj: PushObject, trained: TaskSettings) -> None:
    _require(
        trained.speed <= FASTEST + 1e-9,
        f"it moves at {trained.speed:g} m/s, and no cell allows an arm more than {FASTEST:g}. Give a lower --speed",
    )
    _require(
        limits.speed >= trained.speed - 1e-9,
        f"it moves at {trained.speed:g} m/s, and limits.speed is {limits.speed:g}. Give a lower --speed, or raise "
        "limits.speed in the cell file",
    )
    _require(
        limits.step >= trained.max_step - 1e-9,
        f"its steps are {trained.max_step:g} m. Raise limits.step, or give a higher --rate",
    )
    sliding_force = GRAVITY * obj.mass * max(trained.randomisation.table_friction)
    _require(
        limits.force >= sliding_force,
        f"{obj.name} may take {sliding_force:.0f} N to slide. Raise limits.force and collision.force",
    )


def _shared_workspace(allowed: CellWorkspace, trained: TaskSettings) -> CellWorkspace:
    expected = trained.workspace
    if not (allowed.has_ring or expected.polygon) and trained.preset.sees_polygon_workspace:
        return allowed
    problem = f"it needs most of {expected.describe()}, and the cell allows {allowed.describe()}. Widen [workspace]"
    try:
        if not allowed.has_ring:
            return CellWorkspace(**NO_RING, polygon=_shared_polygon(allowed.polygon, tuple(expected.outline())))
        shared = CellWorkspace(
            inner=max(allowed.inner, expected.inner),
            outer=min(allowed.outer, expected.outer),
            half_angle=min(allowed.half_angle, expected.half_angle),
            polygon=_shared_polygon(allowed.polygon, expected.polygon),
        )
    except ValidationError:
        raise InputError(f"The cell does not suit this run: {problem}.") from None
    _require(shared.outer - shared.inner >= 2 * trained.goal_margin, problem)
    return shared


def _shared_polygon(allowed: tuple[Point, ...], expected: tuple[Point, ...]) -> tuple[Point, ...]:
    """The overlap of two workspaces' polygons. An empty one bounds nothing."""
    if not (allowed and expected):
        return allowed or expected
    pieces = overlap_of(allowed, expected)
    _require(
        len(pieces) == 1, "its workspace's polygon and the cell's do not overlap in one piece. Give only one of them"
    )
    return tuple(pieces[0].exterior.coords[:-1])


def _within_reach(cell: Cell, obj: PushObject, workspace: CellWorkspace) -> CellWorkspace:
    """Refuse a workspace that the arm cannot cover, both pushing and passing over the object."""
    highest = cell.overhead_height(obj)
    reach = reach_of(cell, cell.pushing_height, highest)
    if reach is None:
        raise InputError(
            f"The arm's tip cannot go from z = {cell.pushing_height:.3f} m, where it pushes, to {highest:.3f} m, over "
            f"{obj.name}. Check table_height, or push a lower object."
        )
    inner, outer = reach
    nearest, farthest = workspace.inner, workspace.outer
    if not workspace.has_ring:
        nearest = workspace.region.distance(shapely.Point(0, 0))
        farthest = max(math.hypot(*corner) for corner in workspace.outline())
    if inner <= nearest and farthest <= outer:
        return workspace
    is_default = "outer" not in cell.workspace.model_fields_set
    farthest_in_words = f"{math.floor(100 * min(outer, FARTHEST_REACH)) / 100:g}"
    _require(
        inner <= nearest and (farthest <= outer + REACH_TOLERANCE or (is_default and outer > workspace.inner + 0.2)),
        f"with this table, pusher and object the arm reaches from {math.ceil(100 * inner) / 100:g} to "
        f"{farthest_in_words} m. Set workspace.inner and workspace.outer within that, in the cell file",
    )
    return workspace.model_copy(update={"outer": min(workspace.outer, math.floor(1000 * outer) / 1000)})


def _warn_of_narrowing(workspace: Workspace, trained: TaskSettings) -> None:
    if trained.preset.sees_polygon_workspace:  # such a policy is told the cell's workspace
        return
    expected = trained.workspace
    lost_inside = workspace.inner - expected.inner
    lost_outside = expected.outer - workspace.outer
    lost_beside = 0.5 * (expected.half_angle - workspace.half_angle)  # an arc at 0.5 m from the base
    if max(lost_inside, lost_outside, lost_beside) > trained.goal_margin / 2:
        _log.warning("Warning: the run expects to go %s. The cell's workspace may hinder it.", expected.describe())
