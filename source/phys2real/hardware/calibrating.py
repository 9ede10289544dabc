"""Calibrating a cell: a depth camera once for all objects, or a tracker and its marker on one object."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from phys2real.core.errors import InputError
from phys2real.core.terminal import Progress, ask, note
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.hardware.arm_client import ArmClient
from phys2real.hardware.cell import Cell
from phys2real.hardware.connecting import is_simulated, open_cell
from phys2real.hardware.session import ARMING_WORD, require_ready, show_checks
from phys2real.hardware.simulated_cell.faults import Flaws
from phys2real.hardware.simulated_cell.setups import TrialSetup, touch_setup
from phys2real.hardware.touch_guide import TouchGuide
from phys2real.objects.model import find_object, load_object
from phys2real.perception.calibration.file import MAX_TABLE_DISAGREEMENT, Calibration, make_calibration
from phys2real.perception.observations import TablePlane

_PUT_AWAY = (-1.0, 1.0, 0.0)
"""The simulated cell cannot do without an object, so one lies here, out of the arm's reach."""


def calibrate_marker(robot: str, cell: Cell, object_folder: Path, seed: int, flaws: Flaws) -> Calibration:
    """Fit the touches that an operator makes by guiding the arm. `seed` and `flaws` are for the simulated cell."""
    obj = load_object(object_folder)
    with open_cell(robot, cell, obj, object_folder, None) as (arm, director):
        random = np.random.default_rng(seed)

        def simulated_operator(pose: Pose, spot: Array) -> None:
            assert director is not None
            director.stage(touch_setup(cell, obj, pose, spot, random, flaws))

        fit = TouchGuide(cell, obj, arm.measure, None if director is None else simulated_operator).calibrate()

    _warn_of_table_height(fit.table, cell)
    return make_calibration(
        cell,
        obj,
        fit.robot_from_tracker,
        fit.object_from_marker,
        table=fit.table,
        residuals=fit.gaps.tolist(),
        simulated=is_simulated(robot),
    )


def calibrate_camera(robot: str, cell: Cell, seed: int, flaws: Flaws) -> Calibration:
    """Have the arm show its rod to a depth camera, once the operator has armed it, and fit what the camera saw."""
    from phys2real.hardware.calibration import require_room_for_calibration
    from phys2real.perception.depth.hand_eye import fit_camera

    require_room_for_calibration(cell)
    with open_cell(robot, cell, None, find_object("tblock"), None) as (arm, director):
        if director is not None:
            x, y = cell.workspace.nearest(0.45, 0.0)
            empty = TrialSetup(_PUT_AWAY, (x, y, cell.table_height + 0.1), com=(0.0, 0.0), mass=0.2, seed=seed)
            director.stage(replace(empty, flaws=flaws.model_copy(update={"copies": 0})))
        readiness = arm.preflight(period=1.0)
        show_checks(readiness)
        require_ready(readiness)
        if director is None:
            _require_arming(arm)
        with Progress() as progress:
            stills = arm.show_rod(lambda showing: progress.show("poses", showing.done, showing.total))

    fit = fit_camera(stills, cell)
    _warn_of_table_height(fit.table, cell)
    return make_calibration(
        cell,
        None,
        fit.robot_from_camera,
        np.eye(4),
        table=fit.table,
        residuals=fit.offsets.tolist(),
        simulated=is_simulated(robot),
    )


def _require_arming(arm: ArmClient) -> None:
    answer = ask(
        "The arm will move across the whole workspace, with its tip 5 to 16 cm above the table. Take everything off "
        f"the table, clear the cell and keep a hand at the stop button. Type {ARMING_WORD} to start the arm:"
    )
    if (answer or "").lower() != ARMING_WORD:
        raise InputError(f"The arm was not armed, so nothing moved. To calibrate, type {ARMING_WORD}.")
    require_ready(arm.preflight(period=1.0))


def _warn_of_table_height(table: TablePlane, cell: Cell) -> None:
    if abs(table.height - cell.table_height) > MAX_TABLE_DISAGREEMENT / 2:
        note(f"Warning: set table_height = {table.height:.4f} in the cell file. It says {cell.table_height:g}.")
