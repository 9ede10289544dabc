"""Connecting to a cell, real or simulated. From here on, the two go through the same code."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from phys2real.objects.model import PushObject
from phys2real.robot.arm import Arm, require_franka_extra, start_arm
from phys2real.robot.calibration import Calibration
from phys2real.robot.cell import Cell
from phys2real.robot.messages import Connect
from phys2real.robot.sim.director import Director, start_simulator

SIMULATED = "sim"


def is_simulated(robot: str) -> bool:
    return robot.strip().lower() == SIMULATED


@contextmanager
def open_cell(
    robot: str, cell: Cell, obj: PushObject, object_folder: Path, calibration: Calibration | None
) -> Iterator[tuple[Arm, Director | None]]:
    """`robot` is an address, or `sim`, which takes all of `cell` but its tracker. Nothing moves."""
    require_franka_extra()
    with ExitStack() as stack:
        director = stack.enter_context(start_simulator()) if is_simulated(robot) else None
        arm = stack.enter_context(start_arm(None if director is None else director.pace))
        if director is not None:
            robot, tracker = director.build(cell, obj, object_folder)
            cell = cell.model_copy(update={"tracker": tracker})
        arm.connect(Connect(robot, cell, obj, calibration))
        yield arm, director
