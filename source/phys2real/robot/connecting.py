"""Finding a cell's files and connecting to it, real or simulated. From here on, the two go through the same code."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from phys2real.errors import InputError
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.robot.arm.client import Arm, require_franka_extra, start_arm
from phys2real.robot.calibration.record import Calibration
from phys2real.robot.cell import Cell, read_cell
from phys2real.robot.messages import Connect
from phys2real.robot.sim.director import Director, example_cell, start_simulator

SIMULATED = "sim"
"""Given in place of an arm's address, this word asks for the simulated cell."""
CELL_FILE = Path("cell.toml")
CALIBRATION_FILE = "calibration.json"


def is_simulated(robot: str) -> bool:
    """Whether `robot` names the simulated cell, and not an arm's address."""
    return robot.strip().lower() == SIMULATED


def find_cell(robot: str, path: Path | None, pusher: Pusher) -> Cell:
    """The cell in the file at `path`. Without one: cell.toml for an arm, and the example cell with `pusher` for sim."""
    if not robot.strip():
        raise InputError(f"--robot is empty. Give the arm's address, or {SIMULATED}.")
    if is_simulated(robot) and path is None:
        return example_cell(pusher)
    return read_cell(path or CELL_FILE)


def beside_cell_file(cell_file: Path | None, name: str) -> Path:
    """The path of the file `name` in the folder of the cell file, which is cell.toml if None."""
    return (cell_file or CELL_FILE).with_name(name)


@contextmanager
def open_cell(
    robot: str, cell: Cell, obj: PushObject, object_folder: Path, calibration: Calibration | None
) -> Iterator[tuple[Arm, Director | None]]:
    """Connect without moving anything, and yield the arm and the simulated cell's director, if there is one.

    `robot` is an address, or `sim`, which takes all of `cell` but its tracker.
    """
    require_franka_extra()
    with ExitStack() as stack:
        if is_simulated(robot):
            director = stack.enter_context(start_simulator())
            arm = stack.enter_context(start_arm(director.pace))
            host, tracker = director.build(cell, obj, object_folder)
            cell = cell.model_copy(update={"tracker": tracker})
        else:
            director = None
            arm = stack.enter_context(start_arm())
            host = robot
        arm.connect(Connect(host, cell, obj, calibration))
        yield arm, director
