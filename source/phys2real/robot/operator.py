"""What `deploy` and `calibrate` share: finding the cell, and asking the person beside the arm."""

import sys
import termios
from pathlib import Path

from phys2real.errors import InputError
from phys2real.robot.cell import Cell, read_cell
from phys2real.robot.connecting import SIMULATED, is_simulated
from phys2real.robot.sim.director import DEFAULT_CELL
from phys2real.terminal import console

CELL_FILE, CALIBRATION_FILE = Path("cell.toml"), "calibration.json"


def find_cell(robot: str, path: Path | None) -> Cell:
    if not robot.strip():
        raise InputError(f"--robot is empty. Give the arm's address, or {SIMULATED}.")
    return DEFAULT_CELL if is_simulated(robot) and path is None else read_cell(path or CELL_FILE)


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def ask(question: str) -> str | None:
    """The operator's answer, or None if there is nobody to answer. Keys pressed before the question do not count."""
    if sys.stdin is None:
        return None
    if at_terminal():
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    console().print(question, end=" " if at_terminal() else "\n", soft_wrap=True)
    line = sys.stdin.readline(1000)
    return line.encode(errors="replace").decode().strip() if line else None
