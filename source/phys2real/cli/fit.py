"""`phys2real fit`."""

import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import tyro

from phys2real.cli.identify import require_pusher_radius
from phys2real.cli.output import print_json, print_table
from phys2real.files import require_new_file, write_record
from phys2real.task.settings import ROD_RADIUS
from phys2real.terminal import Progress, console

if TYPE_CHECKING:
    from rich.console import Console

    from phys2real.twin.record import Twin


@dataclass(frozen=True)
class Fit:
    """Fit the simulator to push logs, and write the twin that `train --twin` takes."""

    run_folder: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder, or a shipped run: tblock or hammer. An object folder stands for a run with the default ranges."""
    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG...")]
    """Folders from `deploy`, or CSV files with t, object_x, object_y, object_yaw, pusher_x and pusher_y."""
    out: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """A new file for the twin, such as twin.json."""
    pusher_radius: Annotated[float, tyro.conf.arg(metavar="M")] = ROD_RADIUS
    """In metres."""
    json: bool = False
    """Print one JSON object in place of the tables."""

    def run(self, stdout: TextIO) -> None:
        require_pusher_radius(self.pusher_radius)
        require_new_file(self.out)

        from phys2real.twin.attempts import read_attempts
        from phys2real.twin.fitting import fit
        from phys2real.twin.subject import Subject

        subject = Subject.open(self.run_folder, self.pusher_radius)
        with Progress(brief=True) as progress:
            attempts, warnings = read_attempts(self.logs, subject, partial(progress.show, "logs"))
            twin, cautions = fit(attempts, subject, partial(progress.show, "fits"))
        if is_worse := twin.prediction is not None and twin.prediction.is_worse:
            cautions.append(
                "The twin predicts unseen pushes worse than before. Fit more trials, all of one state of the cell."
            )
        self.out.parent.mkdir(parents=True, exist_ok=True)
        write_record(self.out, twin)

        out = console(None if self.json else stdout)
        if not self.json:
            _print(twin, out)
        lines = [*(f"Warning: {text}" for text in (*warnings, *cautions)), f"Twin: {self.out}"]
        if subject.run is not None and not is_worse:
            name = str(subject.run.object_folder) if subject.run.folder == Path(self.run_folder) else self.run_folder
            command = ["train", name, "--from", self.run_folder, "--twin", str(self.out), "--out", "NEW_RUN"]
            lines.append(f"Next step: phys2real {shlex.join(command)}")
        out.print(*lines, sep="\n", soft_wrap=True)
        if self.json:
            print_json(stdout, {**twin.model_dump(), "warnings": [*warnings, *cautions], "twin": str(self.out)})


def _print(twin: "Twin", out: "Console") -> None:
    from phys2real.twin.measurement import Unit, shown
    from phys2real.twin.record import QUANTITIES

    found = ((name, unit, getattr(twin, name)) for name, (unit, *_) in QUANTITIES.items())
    rows = [(name, shown(unit, each.mean, each.sigma) if each else "cannot tell") for name, unit, each in found]
    print_table(out, ("Parameter", "Fitted ± sigma"), rows)
    if (prediction := twin.prediction) is None:
        out.print("Too few pushes to test the twin on unseen ones.")
        return
    units: list[Unit] = ["mm", "mm", "°", "°"]
    errors = [
        (name, *map(shown, units, (each.position_median, each.position_mean, each.yaw_median, each.yaw_mean)))
        for name, each in (("before", prediction.before), ("after", prediction.after))
    ]
    out.print(f"Error of predicting {prediction.pushes} pushes, each by a twin that was fitted without it:")
    print_table(out, ("Twin", "Median position", "Mean position", "Median yaw", "Mean yaw"), errors)
    out.print(f"The fitted twin is closer on {prediction.better} of {prediction.pushes}.")
