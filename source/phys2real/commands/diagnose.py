"""`phys2real diagnose`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from phys2real.commands.output import print_answer, print_json, print_table
from phys2real.core.files import new_folder, output_folder
from phys2real.core.terminal import Progress, console
from phys2real.estimation.system_id.measurement import COLUMNS


@dataclass(frozen=True)
class Diagnose:
    """Find where push logs part from the simulation that a run was trained in."""

    run_folder: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder, or a shipped one: any, tblock or hammer. An object folder stands for a run with default ranges."""
    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG...")]
    """Folders from `deploy`, or CSV files with t, object_x, object_y, object_yaw, pusher_x and pusher_y."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """A new folder for the report. If left out: diagnoses/NAME-NUMBER."""
    object: Annotated[str | None, tyro.conf.arg(metavar="OBJECT")] = None
    """The object that was pushed, for a run that takes any. Logs in a folder from `deploy` or `eval` bring theirs."""
    pusher_radius: Annotated[float | None, tyro.conf.arg(metavar="M")] = None
    """In metres. If left out: that of the deployment that the logs belong to, or else the run's."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        with output_folder(self.out, "diagnoses", Path(self.run_folder).resolve().name) as out:
            self._diagnose(out, stdout)

    def _diagnose(self, out: Path, stdout: TextIO) -> None:
        from phys2real.core.reports import REPORT_FILE
        from phys2real.estimation.system_id.diagnosis import diagnose
        from phys2real.evaluation.logged_trials import open_setup, read_attempts
        from phys2real.evaluation.reports.system_id import write_report

        setup = open_setup(self.run_folder, self.pusher_radius, self.logs, self.object)
        with new_folder(out) as folder, Progress(brief=True) as progress:
            attempts, warnings = read_attempts(self.logs, setup, partial(progress.show, "logs"))
            diagnosis = diagnose(attempts, setup, warnings, partial(progress.show, "attempts"))
            write_report(folder, diagnosis)

        summary = console(None if self.json else stdout)
        print_answer(summary, diagnosis.summary)
        if diagnosis.outside and not self.json:
            print_table(summary, COLUMNS, (each.row() for each in diagnosis.outside), left=2)
        lines = [
            diagnosis.lacking,
            *(f"Warning: {text}" for text in diagnosis.further_warnings),
            *(f"{label}: {text}" for label, text in diagnosis.leads()),
            f"Report: {out / REPORT_FILE}",
        ]
        summary.print(*filter(None, lines), sep="\n", soft_wrap=True)
        if self.json:
            print_json(stdout, {**diagnosis.to_json(), "report": str(out / REPORT_FILE)})
