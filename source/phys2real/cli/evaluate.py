"""`phys2real eval`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import tyro

from phys2real.api.options import require_seed
from phys2real.cli.output import print_evaluation, print_json, print_table
from phys2real.errors import InputError
from phys2real.estimation.prior import read_prior
from phys2real.files import new_folder, numbered_folder
from phys2real.methods.batch import DEFAULT_METHOD, METHODS, Method
from phys2real.methods.cases import choose_cases
from phys2real.quiet import start_warp_quietly
from phys2real.runs.run import Run
from phys2real.terminal import Progress, console, note

if TYPE_CHECKING:
    from phys2real.evaluation.evaluation import Evaluation

MAX_TRIAL_STEPS = 20_000_000
"""Trials times control steps, for one method: about 2 GB of traces."""
MAX_FILTER_TRIALS = 40_000
"""Each has 64 kB of samples."""
ISAAC_LAB_START = "Starting Isaac Lab. The first time on a machine, it compiles its kernels for about 4 minutes."


@dataclass(frozen=True)
class Evaluate:
    """Run the standard trial for each method on the same starts, and write a report."""

    run_folder: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder, or a shipped run: tblock or hammer."""
    engine: Literal["planar", "isaaclab"] = "planar"
    """The planar model, or the whole Franka in Isaac Lab."""
    methods: tuple[Method, ...] = METHODS
    """What the policy is told of the centre of mass."""
    episodes: int | None = None
    """Trials for each case and method. If left out: 1,000 on the planar engine, 128 in Isaac Lab."""
    prior: Path | None = None
    """A prior file, used in place of each case's own prior."""
    scenarios: tuple[str, ...] = ()
    """Cases to run: the object's own (the default), or `random` for the training distribution."""
    sweep_prior: tuple[float, ...] = ()
    """Repeat each case with its prior's y moved to each of these values [m]."""
    sweep: bool = False
    """Also vary the prior's error, pose noise, latency and control rate, one at a time. It takes 13 times as long."""
    seconds: float = 40.0
    """Length of a trial."""
    out: Path | None = None
    """A new folder for the report. If left out: evals/NAME-NUMBER."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the simulation runs."""
    seed: int = 0
    """Decides the starts, the physical parameters and the noise."""
    json: bool = False
    """Print one JSON object in place of the table."""
    envelope: bool = False
    """Also find where success falls off, one factor at a time, with 64 trials a value (8 in Isaac Lab)."""

    def run(self, stdout: TextIO) -> None:
        run = Run.open(self.run_folder)
        run.read_curves()  # the report needs them; find any damage before the trials
        prior = None if self.prior is None else read_prior(self.prior, run.obj)
        episodes = self.episodes if self.episodes is not None else 1000 if self.engine == "planar" else 128
        require_seed(self.seed)
        if episodes < 1 or not self.methods:
            raise InputError("There is nothing to run. Give --episodes of at least 1 and at least one of --methods.")
        if not run.settings.period <= self.seconds < math.inf:
            raise InputError(f"--seconds must be at least one control period, {run.settings.period:g}.")

        from phys2real.engines.opening import choose_device
        from phys2real.evaluation.envelope import MOST_VALUES, measure_envelope
        from phys2real.evaluation.evaluation import Evaluation
        from phys2real.evaluation.sweep import sweep_points
        from phys2real.objects.usd_reading import require_usd
        from phys2real.pages import REPORT_FILE
        from phys2real.reports.evaluation import extras_to_json, write_report

        cases = choose_cases(run.obj, self.scenarios, prior, self.prior.name if self.prior else "", self.sweep_prior)
        evaluation = Evaluation(run, self.engine, cases, self.seconds, self.seed)
        per_value = self.episodes or (64 if self.engine == "planar" else 8)
        at_once = max(len(cases) * episodes, self.envelope * MOST_VALUES * per_value)
        if at_once * evaluation.steps > MAX_TRIAL_STEPS:
            raise InputError(f"That is more than {MAX_TRIAL_STEPS:,} steps a method. Lower --episodes or --seconds.")
        if "filter" in self.methods and at_once > MAX_FILTER_TRIALS:
            raise InputError(f"The filter runs at most {MAX_FILTER_TRIALS:,} trials at once. Lower --episodes.")
        points = list(sweep_points(evaluation)) if self.sweep else []
        device = choose_device(self.device)
        if self.engine == "isaaclab":
            require_usd(run.object_folder)

        out = self.out or numbered_folder("evals", run.folder.resolve().name)
        start_warp_quietly()
        with new_folder(out) as folder:
            measure(evaluation, methods := list(dict.fromkeys(self.methods)), episodes, device)
            for point in points:
                measure(point.evaluation, methods, episodes, device, f"{point.factor} {point.value:g}")
            envelope = None
            if self.envelope:
                method = DEFAULT_METHOD if DEFAULT_METHOD in methods else methods[0]
                with Progress() as progress:
                    envelope = measure_envelope(
                        evaluation, method, per_value, device, partial(progress.show, "envelope")
                    )
            write_report(folder, [evaluation], points, envelope)

        if self.json:
            extras = extras_to_json(points, envelope, None)
            print_json(stdout, {**evaluation.to_json(), **extras, "report": str(out / REPORT_FILE)})
        else:
            print_evaluation(stdout, evaluation)
            if envelope:
                console(stdout).print(envelope.title, style="bold")
                print_table(console(stdout), envelope.columns, envelope.table())
            print(f"Report: {out / REPORT_FILE}", file=stdout)


def measure(
    evaluation: "Evaluation", methods: Sequence[Method], episodes: int, device: str, label: str = "trials"
) -> None:
    """Run the trials under a progress bar."""
    if evaluation.engine == "isaaclab" and label == "trials":
        note(ISAAC_LAB_START)
    name, total, counter = f"{label} ({evaluation.engine})", len(methods) * evaluation.steps, itertools.count(1)
    with Progress() as progress:
        progress.show(name, 0, total)
        evaluation.measure(methods, episodes, device, lambda method: progress.show(name, next(counter), total, method))
