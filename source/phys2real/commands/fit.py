"""`phys2real fit`."""

import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from phys2real.commands.config import (
    CommandConfig,
    json_option,
    logged_mass_option,
    logged_name_option,
    logged_object_option,
    logged_rate_option,
    logged_speed_option,
    logs_argument,
    pusher_radius_option,
    trained_setup_argument,
)
from phys2real.commands.output import print_answer, print_json, print_table
from phys2real.core.files import require_new_file, write_record
from phys2real.core.options import (
    option,
)
from phys2real.core.terminal import Progress, console
from phys2real.core.text import counted
from phys2real.estimation.system_id.weight import require_mass
from phys2real.objects.model import USD_FILE, built_in_objects

if TYPE_CHECKING:
    from phys2real.runs.run import ConfiguredRun


@dataclass(frozen=True, kw_only=True)
class FitConfig(CommandConfig):
    """Fit the simulator to push logs (system identification), and write a digital twin for `train --twin`."""

    run: str = trained_setup_argument()
    logs: tuple[Path, ...] = logs_argument("Folders that `deploy` or `eval --record` wrote work too.")
    out: Path = option("A new file for the twin, such as twin.json.", metavar="FILE")
    mass: float | None = logged_mass_option()
    object: str | None = logged_object_option()
    name: str | None = logged_name_option()
    pusher_radius: float | None = pusher_radius_option()
    speed: float | None = logged_speed_option()
    rate: float | None = logged_rate_option()
    json: bool = json_option()

    def main(self, stdout: TextIO) -> None:
        require_new_file(self.out)
        require_mass(self.mass)

        from phys2real.estimation.system_id.attempts import object_mismatch
        from phys2real.estimation.system_id.fitting import fit
        from phys2real.evaluation.logged_trials import open_setup, read_attempts
        from phys2real.evaluation.reports.system_id import PARAMETER_COLUMNS, parameter_rows, twin_summary, unmeasured

        setup = open_setup(
            self.run, self.pusher_radius, self.logs, self.object, self.name, speed=self.speed, rate=self.rate
        )
        with Progress(brief=True) as progress:
            attempts, log_warnings = read_attempts(self.logs, setup, partial(progress.show, "logs"), self.name)
            twin, fit_warnings = fit(attempts, setup, partial(progress.show, "fits"), self.mass)
        warnings = [*log_warnings, *fit_warnings]
        self.out.parent.mkdir(parents=True, exist_ok=True)
        write_record(self.out, twin)

        summary = twin_summary(twin, len(attempts))
        next_step = ""
        if setup.run is not None and not twin.predicts_worse:
            next_step = f"phys2real {shlex.join(self._training_command(setup.run))}"
        printed = warnings
        if mismatch := object_mismatch(attempts, setup):
            summary = f"{mismatch.summary} {summary}"
            next_step = f"{mismatch.next_step} If all that is right: {next_step}" if next_step else mismatch.next_step
            if mismatch.is_general and fit_warnings and not self.json:  # their advice would not fix a wrong object
                held_back = counted(len(fit_warnings), "more warning")
                printed = [*log_warnings, f"If the object is right, see {held_back} about the fit with --json."]
            printed = mismatch.not_in_summary(printed)
        out = console(None if self.json else stdout)
        print_answer(out, summary)
        if not self.json:
            print_table(out, PARAMETER_COLUMNS, parameter_rows(twin))
        lines = [unmeasured(twin), *(f"Warning: {text}" for text in printed), f"Twin: {self.out}"]
        if next_step:
            lines.append(f"Next step: {next_step}")
        out.print(*filter(None, lines), sep="\n", soft_wrap=True)
        if self.json:
            print_json(stdout, {"summary": summary, **twin.model_dump(), "warnings": warnings, "twin": str(self.out)})

    def _training_command(self, run: "ConfiguredRun") -> list[str]:
        """The arguments of the `train` command that fine-tunes the run in the twin."""
        folder = run.object_folder
        is_shipped = run.folder != Path(self.run) and not run.info.takes_any_object
        is_built_in = folder in built_in_objects().values()
        name = self.object or (self.run if is_shipped else folder.name if is_built_in else str(folder))
        # The copy of an object that lies beside its logs has no asset for Isaac Lab.
        engine = [] if (folder / USD_FILE).is_file() else ["--engine", "planar", "--no-verify"]
        return ["train", name, "--from", self.run, "--twin", str(self.out), *engine, "--out", "NEW_RUN"]
