"""`phys2real diagnose`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

from phys2real.commands.config import (
    CommandConfig,
    folder_option,
    json_option,
    logged_name_option,
    logged_object_option,
    logged_rate_option,
    logged_speed_option,
    logs_argument,
    pusher_radius_option,
    trained_setup_argument,
)
from phys2real.commands.output import print_answer, print_json, print_table
from phys2real.core.files import new_folder, output_folder
from phys2real.core.terminal import Progress, console
from phys2real.estimation.system_id.measurement import COLUMNS


@dataclass(frozen=True, kw_only=True)
class DiagnoseConfig(CommandConfig):
    """Compare push logs with the simulation that a run was trained in, and say where they differ."""

    run: str = trained_setup_argument()
    logs: tuple[Path, ...] = logs_argument("Folders that `deploy` or `eval --record` wrote work too.")
    out: Path | None = folder_option("the report", "diagnoses")
    object: str | None = logged_object_option()
    name: str | None = logged_name_option()
    pusher_radius: float | None = pusher_radius_option()
    speed: float | None = logged_speed_option()
    rate: float | None = logged_rate_option()
    json: bool = json_option()

    def main(self, stdout: TextIO) -> None:
        with output_folder(self.out, "diagnoses", Path(self.run).resolve().name) as out:
            self._diagnose(out, stdout)

    def _diagnose(self, out: Path, stdout: TextIO) -> None:
        from phys2real.core.reports import REPORT_FILE
        from phys2real.estimation.system_id.diagnosis import diagnose
        from phys2real.evaluation.logged_trials import open_setup, read_attempts
        from phys2real.evaluation.reports.system_id import write_report

        setup = open_setup(
            self.run, self.pusher_radius, self.logs, self.object, self.name, speed=self.speed, rate=self.rate
        )
        with new_folder(out) as folder, Progress(brief=True) as progress:
            attempts, warnings = read_attempts(self.logs, setup, partial(progress.show, "logs"), self.name)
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
