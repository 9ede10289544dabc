"""`phys2real calibrate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import numpy as np
import tyro

from phys2real.api.options import require_seed
from phys2real.cli.output import print_json
from phys2real.errors import InputError
from phys2real.files import require_new_file, write_record
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.objects.model import PushObject, find_object, load_object
from phys2real.objects.pusher import Pusher
from phys2real.runs.run import RUN_FILE, Run
from phys2real.terminal import note

if TYPE_CHECKING:
    from phys2real.robot.calibration.fitting import TouchFit
    from phys2real.robot.cell import Cell

MAX_TABLE_UNEVENNESS = 0.002
"""A touch that finds the table farther than this from its plane earns a warning [m]."""
SIMULATED_CALIBRATION_FILE = "calibration-sim.json"


@dataclass(frozen=True)
class Calibrate:
    """Find the tracker's pose beside the robot, and the marker's on the object, from touches of the rod."""

    object: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT")]
    """An object or run folder, or a shipped one: tblock or hammer."""
    robot: Annotated[str, tyro.conf.arg(metavar="HOST|sim")]
    """The arm's address, or sim for a simulated cell and operator. You guide the arm; it never moves by itself."""
    cell: Path | None = None
    """The cell file. If left out: cell.toml for an arm, and for sim the example cell, with a run's own rod."""
    out: Path | None = None
    """A new file. If left out: calibration.json beside the cell file, or calibration-sim.json for sim."""
    seed: int = 0
    """For sim: decides the noise and how exactly the operator works."""
    json: bool = False
    """Print one JSON object in place of the summary."""
    plant: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE...")] = ()
    """For sim: flaws of the cell, as `deploy` takes them, such as table_slope_x=0.01."""

    def run(self, stdout: TextIO) -> None:
        from phys2real.robot.calibration import make_calibration
        from phys2real.robot.connecting import CALIBRATION_FILE, beside_cell_file, find_cell, is_simulated

        require_seed(self.seed)
        folder, pusher = self._find_object()
        obj = load_object(folder)
        cell = find_cell(self.robot, self.cell, pusher)
        simulated = is_simulated(self.robot)
        if self.plant and not simulated:
            raise InputError("--plant is for --robot sim only.")
        out = self.out or beside_cell_file(self.cell, SIMULATED_CALIBRATION_FILE if simulated else CALIBRATION_FILE)
        require_new_file(out)

        fit = self._take_touches(cell, obj, folder)
        calibration = make_calibration(
            cell,
            obj,
            fit.robot_from_tracker,
            fit.object_from_marker,
            table=fit.table,
            residuals=fit.gaps.tolist(),
            simulated=simulated,
        )
        out.parent.mkdir(parents=True, exist_ok=True)
        write_record(out, calibration)

        _warn_about_table(fit, cell)
        if self.json:
            print_json(stdout, {**calibration.model_dump(), "rms_residual": fit.rms_gap, "calibration": str(out)})
        else:
            print(
                f"{'Simulated. ' if simulated else ''}Gap between rod and object over {len(fit.gaps)} touches: "
                f"{1000 * fit.rms_gap:.2f} mm RMS, {1000 * np.abs(fit.gaps).max():.2f} mm at most.\n"
                f"Table height: {fit.table.height:z.4f} m, rising by {1000 * fit.table.slope[0]:z.1f} and "
                f"{1000 * fit.table.slope[1]:z.1f} mm a metre along x and y\nCalibration: {out}",
                file=stdout,
            )

    def _find_object(self) -> tuple[Path, Pusher]:
        """The object's folder, and the rod that `deploy` would give the example cell."""
        if (Path(self.object) / RUN_FILE).is_file():
            run = Run.open(self.object, finished=False)
            if run.info.takes_any_object:
                raise InputError(f"{self.object} pushes any object, and a calibration is of one. Give that object.")
            return run.object_folder, run.settings.pusher
        return find_object(self.object), Pusher()

    def _take_touches(self, cell: "Cell", obj: PushObject, object_folder: Path) -> "TouchFit":
        from phys2real.robot.calibration.guide import Guide
        from phys2real.robot.connecting import open_cell
        from phys2real.robot.sim.faults import parse_flaws
        from phys2real.robot.sim.staging import touch_staging

        flaws = parse_flaws(self.plant)
        with open_cell(self.robot, cell, obj, object_folder, None) as (arm, director):
            if director is None:
                return Guide(cell, obj, arm.measure).calibrate()
            random = np.random.default_rng(self.seed)

            def simulated_operator(pose: Pose, spot: Array) -> None:
                director.stage(touch_staging(cell, obj, pose, spot, random, flaws))

            return Guide(cell, obj, arm.measure, simulated_operator).calibrate()


def _warn_about_table(fit: "TouchFit", cell: "Cell") -> None:
    from phys2real.robot.calibration.record import MAX_TABLE_DISAGREEMENT

    if abs(fit.table.height - cell.table_height) > MAX_TABLE_DISAGREEMENT / 2:
        note(f"Warning: set table_height = {fit.table.height:.4f} in the cell file. It says {cell.table_height:g}.")
    unevenness = np.abs(fit.table_errors).max()
    if unevenness > MAX_TABLE_UNEVENNESS:
        note(
            f"Warning: the table is {1000 * unevenness:.1f} mm from flat. If the tip rested on it every time, raise "
            "the cell's clearance, or the rod will scrape."
        )
