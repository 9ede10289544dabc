"""`phys2real diagnose`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import tyro

from phys2real.cli.identify import require_pusher_radius
from phys2real.cli.output import print_json, print_table
from phys2real.files import new_folder, numbered_folder, require_free
from phys2real.task.settings import ROD_RADIUS
from phys2real.terminal import Progress, console
from phys2real.twin.measurement import COLUMNS

if TYPE_CHECKING:
    from phys2real.twin.diagnosis import Diagnosis


@dataclass(frozen=True)
class Diagnose:
    """Find where push logs part from the simulation that a run was trained in."""

    run_folder: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder, or a shipped run: tblock or hammer. An object folder stands for a run with the default ranges."""
    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG...")]
    """Folders from `deploy`, or CSV files with t, object_x, object_y, object_yaw, pusher_x and pusher_y."""
    pusher_radius: Annotated[float, tyro.conf.arg(metavar="M")] = ROD_RADIUS
    """In metres."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """A new folder for the report. If left out: diagnoses/NAME-NUMBER."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        require_pusher_radius(self.pusher_radius)
        require_free(out := self.out or numbered_folder("diagnoses", Path(self.run_folder).resolve().name))

        from phys2real.pages import REPORT_FILE
        from phys2real.reports.diagnosis import write_report
        from phys2real.twin.attempts import read_attempts
        from phys2real.twin.diagnosis import diagnose
        from phys2real.twin.subject import Subject

        subject = Subject.open(self.run_folder, self.pusher_radius)
        with new_folder(out) as folder, Progress(brief=True) as progress:
            attempts, warnings = read_attempts(self.logs, subject, partial(progress.show, "logs"))
            diagnosis = diagnose(attempts, subject, warnings, partial(progress.show, "attempts"))
            write_report(folder, diagnosis)

        if self.json:
            _print(diagnosis, None, out / REPORT_FILE, in_full=False)
            print_json(stdout, {**diagnosis.to_json(), "report": str(out / REPORT_FILE)})
        else:
            _print(diagnosis, stdout, out / REPORT_FILE, in_full=True)


def _print(diagnosis: "Diagnosis", file: TextIO | None, report: Path, in_full: bool) -> None:
    out, lines = console(file), [diagnosis.tally]
    if in_full:
        print_table(out, COLUMNS, (each.row() for each in diagnosis.measurements), left=2)
    lines += [f"  {len(names)} failed, {group}" for group, names in diagnosis.groups.items()]
    lines += [*diagnosis.unknown, *(f"Warning: {text}" for text in diagnosis.warnings), ""]
    lines += [f"{label}: {text}" for label, text in diagnosis.headline()]
    out.print(*lines, f"Report: {report}", sep="\n", soft_wrap=True)
