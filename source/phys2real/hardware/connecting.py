"""Finding a cell's files and connecting to it. Once connected, a real and a simulated cell use the same code."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from phys2real.core.errors import InputError
from phys2real.hardware.arm_client import ArmClient, require_franka_extra, start_arm
from phys2real.hardware.cell import Cell, read_cell
from phys2real.hardware.messages import Connect
from phys2real.hardware.simulated_cell.client import SimulatedCell, example_cell, start_simulator
from phys2real.hardware.simulated_cell.faults import Flaws
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.perception.calibration.file import Calibration
from phys2real.perception.cell_layout import DepthSettings, UdpSettings
from phys2real.perception.depth.client import WantedObject

if TYPE_CHECKING:  # only a depth camera needs their libraries
    from phys2real.perception.frames import DepthCamera

type TrackerChoice = Literal["depth"]

SEARCH_MARGIN = 0.05
"""A depth camera looks for the object this far beyond the workspace [m]."""
SIMULATED = "sim"
"""Given in place of an arm's address, this word asks for the simulated cell."""
UNSEEN_NAME = "object"
"""The name of a cell's only object, if a depth camera has yet to see it."""
CELL_FILE = Path("cell.toml")
CALIBRATION_FILE = "calibration.json"


def is_simulated(robot: str) -> bool:
    """Whether `robot` names the simulated cell, and not an arm's address."""
    return robot.strip().lower() == SIMULATED


def find_cell(robot: str, path: Path | None, pusher: Pusher, tracker: TrackerChoice | None = None) -> Cell:
    """Read the cell file.

    Args:
        robot: The arm's address, or "sim".
        path: The cell file. By default cell.toml for an arm, and the example cell for "sim".
        pusher: The example cell's pusher.
        tracker: "depth" puts a depth camera in place of the file's tracker.
    """
    if not robot.strip():
        raise InputError(f"--robot is empty. Give the arm's address, or {SIMULATED}.")
    if tracker not in (None, "depth"):
        raise InputError(f"Unknown tracker {tracker!r:.80}. Give depth, or leave it out for the cell file's.")
    cell = example_cell(pusher) if is_simulated(robot) and path is None else read_cell(path or CELL_FILE)
    if tracker is None or cell.has_depth_camera:
        return cell
    stated = {name: getattr(cell, name) for name in cell.model_fields_set}
    return Cell(**stated | {"tracker": DepthSettings()})


def beside_cell_file(cell_file: Path | None, name: str) -> Path:
    """The path of the file `name` in the folder of the cell file, which is cell.toml if None."""
    return (cell_file or CELL_FILE).with_name(name)


@dataclass(frozen=True)
class CellContents:
    """The objects in a cell, by name, and how they are found."""

    objects: Mapping[str, PushObject]
    """The objects that the safety checks assume. One that a depth camera has yet to see is left out."""
    calibration: Calibration | None
    """None while calibrating."""
    on_table: Mapping[str, Path]
    """For the simulated cell: the folders of the objects that are really there."""
    wanted: Mapping[str, WantedObject]
    """What a depth camera is to find."""
    takes_all: bool = False
    """Whether a depth camera takes every other thing in the workspace as an object too, and not as an obstacle."""
    marker_calibrations: Mapping[str, Calibration] = field(default_factory=dict)


type OpenCell = tuple[ArmClient, SimulatedCell | None]
"""The connected arm, and the simulated cell or None."""


@contextmanager
def connect_cell(robot: str, cell: Cell, contents: CellContents, flaws: Flaws | None = None) -> Iterator[OpenCell]:
    """Connect to a cell without moving anything.

    Args:
        robot: The arm's address, or "sim". The simulated cell has all of `cell` but its marker tracker.
        cell: The cell.
        contents: The objects in it.
        flaws: For "sim", these may put the table's edge elsewhere.
    """
    require_franka_extra(cell)
    true_cell = cell.model_copy(update={"table": (flaws or Flaws()).table_top(cell.table)})
    with ExitStack() as stack:
        if is_simulated(robot):
            simulator = stack.enter_context(start_simulator())
            arm = stack.enter_context(start_arm(simulator.pace))
            host, feed = simulator.build(true_cell, contents.on_table)
            if not cell.has_depth_camera:
                cell = cell.model_copy(update={"tracker": feed})
        else:
            simulator = None
            arm = stack.enter_context(start_arm())
            host = robot
            feed = None
        camera = _depth_tracker(true_cell, contents, feed) if cell.has_depth_camera else None
        arm.connect(Connect(host, cell, contents.objects, contents.calibration, camera, contents.marker_calibrations))
        yield arm, simulator


def open_cell(
    robot: str,
    cell: Cell,
    obj: PushObject | None,
    object_folder: Path,
    calibration: Calibration | None,
    tracked: WantedObject | None = None,
) -> AbstractContextManager[OpenCell]:
    """`connect_cell` for one object.

    Args:
        robot: The arm's address, or "sim".
        cell: The cell.
        obj: The object that the safety checks assume, or None.
        object_folder: For "sim", the folder of the object that is really on the table.
        calibration: None while calibrating.
        tracked: What a depth camera is to track.
    """
    name = UNSEEN_NAME if obj is None else obj.name
    objects = {} if obj is None else {name: obj}
    contents = CellContents(objects, calibration, {name: object_folder}, {name: tracked or WantedObject()})
    return connect_cell(robot, cell, contents)


def _depth_tracker(cell: Cell, contents: CellContents, feed: UdpSettings | None) -> bytes:
    """The pickled request that starts a depth tracker, on the cell's camera or on a simulator's `feed`."""
    from phys2real.hardware.simulated_cell.rendering import SimulatedCamera
    from phys2real.perception.cameras import open_camera
    from phys2real.perception.depth.hand_eye import CalibratedCamera
    from phys2real.perception.depth.pipeline import DepthPipeline, OpenCamera

    camera: Callable[[], DepthCamera]
    if feed is None:
        assert isinstance(cell.tracker, DepthSettings)
        camera = partial(open_camera, cell.tracker)
    else:
        camera = partial(SimulatedCamera, (feed.address, feed.port), cell, dict(contents.on_table))
    calibrated = None
    if (calibration := contents.calibration) is not None:
        calibrated = CalibratedCamera(np.array(calibration.robot_from_tracker), calibration.table_plane, cell.pusher)
    region = cell.workspace.region.buffer(SEARCH_MARGIN)
    pipeline = partial(
        DepthPipeline, calibrated, region, contents.wanted, takes_all=contents.takes_all, in_lock_step=feed is not None
    )
    return pickle.dumps(OpenCamera(camera, pipeline))
