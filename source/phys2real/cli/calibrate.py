"""`phys2real calibrate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import numpy as np
import tyro

from phys2real.api.options import require_seed
from phys2real.cli.output import print_json
from phys2real.files import require_new_file, write_record
from phys2real.objects.model import find_object, load_object
from phys2real.runs.run import OBJECT_FOLDER, RUN_FILE
from phys2real.terminal import note

MAX_TABLE_UNEVENNESS = 0.002


@dataclass(frozen=True)
class Calibrate:
    """Find the tracker's pose beside the robot, and the marker's on the object, from touches of the rod."""

    object: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT")]
    """An object or run folder, or a shipped one: tblock or hammer."""
    robot: Annotated[str, tyro.conf.arg(metavar="HOST|sim")]
    """The arm's address, or sim for a simulated cell and operator. You guide the arm; it never moves by itself."""
    cell: Path | None = None
    """The cell file. If left out: cell.toml for an arm, and the example cell for sim."""
    out: Path | None = None
    """A new file. If left out: calibration.json beside the cell file, or calibration-sim.json for sim."""
    seed: int = 0
    """For sim: decides the noise and how exactly the operator works."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        from phys2real.robot.calibration import MAX_TABLE_DISAGREEMENT, make_calibration
        from phys2real.robot.connecting import is_simulated, open_cell
        from phys2real.robot.guide import Guide
        from phys2real.robot.operator import CALIBRATION_FILE, CELL_FILE, find_cell

        require_seed(self.seed)
        is_run = (Path(self.object) / RUN_FILE).is_file()
        folder = find_object(Path(self.object) / OBJECT_FOLDER if is_run else self.object)
        obj, cell, simulated = load_object(folder), find_cell(self.robot, self.cell), is_simulated(self.robot)
        out = self.out or (self.cell or CELL_FILE).with_name("calibration-sim.json" if simulated else CALIBRATION_FILE)
        require_new_file(out)

        with open_cell(self.robot, cell, obj, folder, None) as (arm, director):
            fit = Guide(arm, director, cell, obj, self.seed).calibrate()
        calibration = make_calibration(
            cell,
            obj,
            fit.robot_from_tracker,
            fit.object_from_marker,
            table_height=fit.table_height,
            residuals=fit.gaps.tolist(),
            simulated=simulated,
        )
        out.parent.mkdir(parents=True, exist_ok=True)
        write_record(out, calibration)

        if abs(fit.table_height - cell.table_height) > MAX_TABLE_DISAGREEMENT / 2:
            note(f"Warning: set table_height = {fit.table_height:.4f} in the cell file. It says {cell.table_height:g}.")
        if (uneven := np.abs(fit.table_heights - fit.table_height).max()) > MAX_TABLE_UNEVENNESS:
            note(
                f"Warning: the table's height varied by {1000 * uneven:.1f} mm. If the tip rested on it every time, "
                "level the table, or the rod will scrape."
            )
        if self.json:
            print_json(stdout, {**calibration.model_dump(), "rms_residual": fit.rms_gap, "calibration": str(out)})
        else:
            print(
                f"{'Simulated. ' if simulated else ''}Gap between rod and object over {len(fit.gaps)} touches: "
                f"{1000 * fit.rms_gap:.2f} mm RMS, {1000 * np.abs(fit.gaps).max():.2f} mm at most.\n"
                f"Table height: {fit.table_height:z.4f} m\nCalibration: {out}",
                file=stdout,
            )
