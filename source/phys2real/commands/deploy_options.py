"""Checking the options of `deploy`, and what stands in for those that are left out."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from phys2real.commands.viewing import require_film
from phys2real.control.cases import RANDOM_CASE, Case, choose_cases
from phys2real.core.belief import Belief, finite_numbers
from phys2real.core.errors import InputError
from phys2real.core.terminal import at_terminal
from phys2real.estimation.prior import read_prior
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Cell
from phys2real.hardware.connecting import CALIBRATION_FILE, beside_cell_file
from phys2real.hardware.simulated_cell.faults import Fault
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.objects.model import PushObject
from phys2real.perception.calibration.file import Calibration, read_calibration
from phys2real.task.surroundings import Layout
from phys2real.viewer.serving import Address

MAX_TRIALS = 999
"""Trials are numbered with three digits."""
MAX_SECONDS = 600.0
"""The longest time limit that a trial may have."""


def check_trials(trials: int, seconds: float, needs_operator: bool) -> None:
    """Refuse trials that are too many or too long [s], or that nobody could arm or stop."""
    if trials not in range(1, MAX_TRIALS + 1):
        raise InputError(f"--trials must be from 1 to {MAX_TRIALS}, not {trials!r}.")
    if not 0 < seconds <= MAX_SECONDS:
        raise InputError(f"--seconds must be above 0 and at most {MAX_SECONDS:g}, not {seconds:g}.")
    if trials > 1 and needs_operator and not at_terminal():
        raise InputError("Each trial on an arm is armed by hand. Run this at a terminal, or leave out --trials.")
    if threading.current_thread() is not threading.main_thread():
        raise InputError("Only the main thread can pass Ctrl-C on to the arm. Call deploy from there.")


def check_planting(fault: Fault | None, plant: Sequence[str], simulated: bool) -> None:
    """Refuse an unknown fault, and any fault or flaw on a real arm."""
    if fault is not None and fault not in get_args(Fault):
        raise InputError(f"Unknown fault {fault!r}. Choose one of: {', '.join(get_args(Fault))}.")
    if (fault is not None or plant) and not simulated:
        raise InputError(f"{'--fault' if fault else '--plant'} is for --robot sim only. Leave it out.")


def check_watching(page: Address | None, video: str | Path | None, out: str | Path | None, dry_run: bool) -> None:
    """Refuse a live page that cannot be served, or a video that cannot be made."""
    if page is not None:
        page.require_usable()
    if video is not None and dry_run:
        raise InputError("A dry run has no trial to film. Leave out --video.")
    if video is not None:
        require_film(Path(video), out)


def checked_goal(goal: Sequence[float]) -> Pose:
    """The goal as x and y [m] and yaw [rad]."""
    x, y, yaw = finite_numbers(goal, "goal", "x", "y", "yaw")
    if abs(yaw) > math.tau + 0.01:
        raise InputError(f"The goal's yaw, {yaw:g}, is more than a turn. Give it in radians.")
    return x, y, yaw


def require_room_around(goal: Pose, cell: Cell, margin: float) -> None:
    """Refuse a goal that is nearer than `margin` [m] to the edge of the cell's workspace."""
    x, y, _ = goal
    if not cell.workspace.contains(x, y, tolerance=-margin):
        is_small = cell.workspace.widest_room <= 2 * margin
        remedy = "Widen it" if is_small else f"Choose one {cell.workspace.shrunk(margin).describe()}"
        raise InputError(f"The cell's workspace leaves no room around the goal. {remedy}.")


def with_heights(obstacles: Layout) -> Layout:
    """A task's obstacles, as a cell takes them."""
    if any(each.height is None for each in obstacles):
        raise InputError("An obstacle in the task has no height. Give it one, so that the arm can keep clear of it.")
    return obstacles


def choose_case(obj: PushObject, scenario: str | None, prior: Belief | str | Path | None, simulated: bool) -> Case:
    """A real object's loading is unknown, so it gets a scenario's prior only if that is asked for."""
    if scenario is not None:
        names = [scenario]
    elif simulated:
        names = []  # the object's first scenario
    else:
        names = [RANDOM_CASE]
    if isinstance(prior, str | Path):
        return choose_cases(obj, names, read_prior(Path(prior), obj), Path(prior).name)[0]
    if prior is not None and not isinstance(prior, Belief):
        raise InputError(f"The prior must be a Belief(mean=(x, y), sigma=(x, y)) or a file, not {prior!r:.80}.")
    return choose_cases(obj, names, prior, "the calling program")[0]


def with_true_prior(case: Case, method: str) -> Case:
    """The case with its true centre of mass as the prior's mean, for a method that is told the truth."""
    if case.com is None:
        raise InputError(f"The method {method!r} needs the true centre of mass. Give it as --prior's mean.")
    return replace(case, prior=Belief(case.com, case.prior.sigma), prior_source=f"the truth of {case.name}")


def find_calibration(
    given: str | Path | None, cell_file: Path | None, cell: Cell, obj: PushObject, simulated: bool
) -> Calibration:
    """The given calibration; or else the simulated cell's true one, or the one beside the cell file."""
    if given is not None:
        return read_calibration(Path(given), cell, obj, simulated)
    if simulated:
        return true_calibration(cell, obj)
    return read_calibration(beside_cell_file(cell_file, CALIBRATION_FILE), cell, obj, simulated)
