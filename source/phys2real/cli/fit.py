"""`phys2real fit`."""

import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, TextIO

import tyro
from rich.console import Console

from phys2real.cli.output import print_json, print_table
from phys2real.files import require_new_file, write_record
from phys2real.terminal import Progress, console
from phys2real.twin.measurement import shown
from phys2real.twin.record import QUANTITIES, Errors, Twin
from phys2real.twin.weight import require_mass


@dataclass(frozen=True)
class Fit:
    """Fit the simulator to push logs, and write the twin that `train --twin` takes."""

    run_folder: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder, or a shipped one: any, tblock or hammer. An object folder stands for a run with default ranges."""
    logs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG...")]
    """Folders from `deploy`, or CSV files with t, object_x, object_y, object_yaw, pusher_x and pusher_y."""
    out: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """A new file for the twin, such as twin.json."""
    pusher_radius: Annotated[float | None, tyro.conf.arg(metavar="M")] = None
    """In metres. If left out: that of the deployment that the logs belong to, or else the run's."""
    object: Annotated[str | None, tyro.conf.arg(metavar="OBJECT")] = None
    """For a run that takes any object: the folder or the built-in name of the one that was pushed."""
    mass: Annotated[float | None, tyro.conf.arg(metavar="KG")] = None
    """What the object weighed in these logs. If left out, a log's force gives only mass times friction."""
    json: bool = False
    """Print one JSON object in place of the tables."""

    def run(self, stdout: TextIO) -> None:
        require_new_file(self.out)
        require_mass(self.mass)

        from phys2real.twin.attempts import read_attempts
        from phys2real.twin.fitting import fit
        from phys2real.twin.training_setup import TrainingSetup

        setup = TrainingSetup.open(self.run_folder, self.pusher_radius, self.logs, self.object)
        with Progress(brief=True) as progress:
            attempts, log_warnings = read_attempts(self.logs, setup, partial(progress.show, "logs"))
            twin, fit_warnings = fit(attempts, setup, partial(progress.show, "fits"), self.mass)
        warnings = [*log_warnings, *fit_warnings]
        self.out.parent.mkdir(parents=True, exist_ok=True)
        write_record(self.out, twin)

        out = console(None if self.json else stdout)
        if not self.json:
            _print(twin, out)
        lines = [*(f"Warning: {text}" for text in warnings), f"Twin: {self.out}"]
        if setup.run is not None and not twin.predicts_worse:
            is_shipped = setup.run.folder != Path(self.run_folder)
            name = self.object or (self.run_folder if is_shipped else str(setup.run.object_folder))
            command = ["train", name, "--from", self.run_folder, "--twin", str(self.out), "--out", "NEW_RUN"]
            lines.append(f"Next step: phys2real {shlex.join(command)}")
        out.print(*lines, sep="\n", soft_wrap=True)
        if self.json:
            print_json(stdout, {**twin.model_dump(), "warnings": warnings, "twin": str(self.out)})


def _error_cells(errors: Errors) -> tuple[str, ...]:
    return (
        shown("mm", errors.position_median),
        shown("mm", errors.position_mean),
        shown("°", errors.yaw_median),
        shown("°", errors.yaw_mean),
    )


def _print(twin: Twin, out: Console) -> None:
    rows = []
    for name, quantity in QUANTITIES.items():
        estimate = getattr(twin, name)
        rows.append((name, shown(quantity.unit, estimate.mean, estimate.sigma) if estimate else "cannot tell"))
    print_table(out, ("Parameter", "Fitted ± sigma"), rows)
    prediction = twin.prediction
    if prediction is None:
        out.print("Too few pushes to test the twin on unseen ones.")
        return
    errors = [("before", *_error_cells(prediction.before)), ("after", *_error_cells(prediction.after))]
    out.print(f"Error of predicting {prediction.pushes} pushes, each by a twin that was fitted without it:")
    print_table(out, ("Twin", "Median position", "Mean position", "Median yaw", "Mean yaw"), errors)
    out.print(f"The fitted twin is closer on {prediction.better} of {prediction.pushes}.")
    if tested := prediction.correction:
        verdict = "It is kept, and counts in these figures" if tested.is_kept else "It is left out"
        out.print(f"A learned correction leaves {tested.error_share:.0%} of the fitted physics' error. {verdict}.")
