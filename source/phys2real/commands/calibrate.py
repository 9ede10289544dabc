"""`phys2real calibrate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO

import numpy as np

from phys2real.commands.config import (
    CommandConfig,
    json_option,
)
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError
from phys2real.core.files import require_new_file, write_record
from phys2real.core.options import (
    cell_option,
    option,
    plant_option,
    robot_option,
    seed_option,
    tracker_option,
)
from phys2real.objects.model import find_object, load_object
from phys2real.objects.pusher import Pusher
from phys2real.perception.cell_layout import MarkerSettings
from phys2real.runs.run import RUN_FILE, Run

SIMULATED_CALIBRATION_FILE = "calibration-sim.json"


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(CommandConfig):
    """Find a depth camera's pose in the robot's frame; or a tracker's, and its marker's pose on the object.

    For a marker, you guide the arm by hand. For a depth camera, the arm moves by itself once you have armed it.
    """

    object: str | None = option(
        "For a marker: an object folder, a run folder, or a built-in object (tblock or hammer). A depth camera needs "
        "none.",
        None,
        metavar="OBJECT",
        positional=True,
    )
    robot: str = robot_option()
    tracker: Literal["depth"] | None = tracker_option()
    cell: Path | None = cell_option()
    name: str | None = option(
        "For a cell with several markers: the object's name in tracker.ids. Default: the name of its folder.",
        None,
        metavar="NAME",
    )
    out: Path | None = option(
        "A new file. Default: calibration.json beside the cell file, or calibration-sim.json for sim. With several "
        "markers, the object's name is added, as in calibration-mug.json.",
        None,
        metavar="FILE",
    )
    json: bool = json_option()
    seed: int = seed_option("For sim: random seed for the noise and for the simulated operator's errors.")
    plant: tuple[str, ...] = plant_option()

    def main(self, stdout: TextIO) -> None:
        from phys2real.hardware.connecting import CALIBRATION_FILE, beside_cell_file, find_cell, is_simulated
        from phys2real.hardware.simulated_cell.faults import parse_flaws
        from phys2real.perception.calibration.file import marker_calibration_file

        folder, pusher = (None, Pusher()) if self.object is None else _find_object(self.object)
        cell = find_cell(self.robot, self.cell, pusher, self.tracker)
        if folder is None and not cell.has_depth_camera:
            raise InputError(
                "A marker is calibrated on its object. Give OBJECT, or --tracker depth for a depth camera."
            )
        simulated = is_simulated(self.robot)
        if self.plant and not simulated:
            raise InputError("--plant is for --robot sim only.")
        flaws = parse_flaws(self.plant)
        flaws.require_suited(cell.has_depth_camera)
        out = beside_cell_file(self.cell, SIMULATED_CALIBRATION_FILE if simulated else CALIBRATION_FILE)
        if folder is not None and isinstance(cell.tracker, MarkerSettings) and cell.tracker.ids:
            name = self.name or _default_name(folder)
            (number,) = cell.tracker.names_by_id([name])
            one_marker = cell.tracker.model_copy(update={"ids": {load_object(folder).name: number}})
            cell = cell.model_copy(update={"tracker": one_marker})
            out = marker_calibration_file(out, name)
        elif self.name is not None:
            raise InputError("--name picks one of several markers. Leave it out, or give ids under [tracker].")
        out = self.out or out
        require_new_file(out)

        if folder is None or cell.has_depth_camera:
            from phys2real.hardware.calibration import calibrate_camera

            calibration = calibrate_camera(self.robot, cell, self.seed, flaws)
            measured = f"The camera sees the pusher this far from its place, over {len(calibration.residuals)} poses"
        else:
            from phys2real.hardware.calibration import calibrate_marker

            calibration = calibrate_marker(self.robot, cell, folder, self.seed, flaws)
            measured = f"Gap between pusher and object over {len(calibration.residuals)} touches"
        out.parent.mkdir(parents=True, exist_ok=True)
        write_record(out, calibration)

        rms = float(np.sqrt(np.mean(np.square(calibration.residuals))))
        if self.json:
            content = calibration.model_dump()
            content["rod"] = content["pusher"]  # the key that earlier releases printed
            print_json(stdout, {**content, "rms_residual": rms, "calibration": str(out)})
        else:
            height, (slope_x, slope_y) = calibration.table_plane
            print(
                f"{'Simulated. ' if simulated else ''}{measured}: "
                f"{1000 * rms:.2f} mm RMS, {1000 * np.abs(calibration.residuals).max():.2f} mm at most.\n"
                f"Table height: {height:z.4f} m, rising by {1000 * slope_x:z.1f} and "
                f"{1000 * slope_y:z.1f} mm a metre along x and y\nCalibration: {out}",
                file=stdout,
            )


def _default_name(folder: Path) -> str:
    """The folder's name, as in a task file. A run's copy of its object has only the name that is stored in it."""
    return load_object(folder).name if (folder.parent / RUN_FILE).is_file() else folder.resolve().name


def _find_object(name: str) -> tuple[Path, Pusher]:
    """The object's folder, and the pusher that `deploy` would give the example cell."""
    if (Path(name) / RUN_FILE).is_file():
        run = Run.open(name, finished=False)
        if run.info.takes_any_object:
            raise InputError(f"{name} pushes any object, and a calibration is of one. Give that object.")
        return run.object_folder, run.settings.pusher
    return find_object(name), Pusher()
