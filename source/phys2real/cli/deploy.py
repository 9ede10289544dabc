"""`phys2real deploy`."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import tyro
from rich.table import Table

from phys2real.api.options import require_seed
from phys2real.cli.output import print_json
from phys2real.errors import InputError
from phys2real.estimation.belief import Belief
from phys2real.estimation.prior import read_prior
from phys2real.files import numbered_folder, require_free, require_writable
from phys2real.geometry.offsets import describe
from phys2real.methods.batch import Method
from phys2real.methods.cases import GOAL, RANDOM_CASE, SECONDS, Case, choose_cases
from phys2real.methods.controller import Controller
from phys2real.methods.registry import DEFAULT_METHOD
from phys2real.robot.sim.faults import Fault, parse_flaws
from phys2real.runs.run import Run
from phys2real.task.settings import Randomisation
from phys2real.terminal import console, note

if TYPE_CHECKING:
    from phys2real.robot.records import Folder
    from phys2real.robot.session import Session

MAX_TRIALS, MAX_SECONDS = 999, 600.0


@dataclass(frozen=True)
class Deploy:
    """Push with a trained run on a Franka, or rehearse in a simulated cell."""

    run_folder: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder, or a shipped run: tblock or hammer."""
    robot: Annotated[str, tyro.conf.arg(metavar="HOST|sim")]
    """The arm's address, or sim for a simulated cell."""
    prior: Path | None = None
    """A prior file. If left out: the scenario's prior, or else the centroid at uniform density."""
    trials: int = 1
    """How many to attempt."""
    out: Path | None = None
    """A new folder for the logs and the report. If left out: deployments/NAME-NUMBER."""
    cell: Path | None = None
    """The cell file. If left out: cell.toml for an arm, and the example cell for sim."""
    calibration: Path | None = None
    """From `calibrate`. If left out: calibration.json beside the cell file; sim needs none."""
    method: Method = DEFAULT_METHOD
    """What the policy is told of the centre of mass."""
    goal: tuple[float, float, float] = GOAL
    """x and y [m] and yaw [rad], in the robot's base frame."""
    seconds: float = SECONDS
    """Time limit of a trial's pushing."""
    scenario: str | None = None
    """One of the object's cases, such as top or bottom. It gives the prior, and sim's centre of mass."""
    keep_learning: bool = False
    """Start each trial from the belief that the last one ended with, in place of the prior."""
    dry_run: bool = False
    """Run the checks, show the policy's first target, and move nothing."""
    fault: Fault | None = None
    """For sim: a fault to plant in each trial, to rehearse a stop."""
    seed: int = 0
    """For sim: decides the physical parameters, the noise and the rod's start."""
    json: bool = False
    """Print one JSON object in place of the table."""
    plant: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE...")] = ()
    """For sim: flaws that last, such as pose_latency=0.3 offset_x=0.01, to rehearse `diagnose` and `fit`."""

    def run(self, stdout: TextIO) -> None:
        from phys2real.robot.arm import on_stop_signals
        from phys2real.robot.calibration import read_calibration
        from phys2real.robot.cell import fit_cell
        from phys2real.robot.connecting import is_simulated, open_cell
        from phys2real.robot.operator import CALIBRATION_FILE, CELL_FILE, find_cell
        from phys2real.robot.records import Deployment, Folder
        from phys2real.robot.session import Session
        from phys2real.robot.sim.staging import standard_staging, true_calibration

        run, simulated = Run.open(self.run_folder), is_simulated(self.robot)
        self._check_options(simulated)
        settings, case = run.settings, self._case(run, simulated)
        if self.keep_learning and simulated and case.com is None:
            raise InputError(
                "This simulated object has another centre of mass in each trial. Leave --keep-learning out."
            )
        controller = Controller(run, case.prior, self.method)
        controller.reset(self.goal)
        cell = fit_cell(find_cell(self.robot, self.cell), run.obj, settings)
        if not cell.workspace.contains(*self.goal[:2], tolerance=-settings.goal_margin / 2):
            area = cell.workspace.shrunk(settings.goal_margin / 2)
            raise InputError(f"The cell's workspace leaves no room around the goal. Choose one {area.describe()}.")
        if simulated and self.calibration is None:
            calibration = true_calibration(cell, run.obj)
        else:
            path = self.calibration or (self.cell or CELL_FILE).with_name(CALIBRATION_FILE)
            calibration = read_calibration(path, cell, run.obj, simulated)
        # The cell is the same whatever the run was trained for.
        flaws, numbers = parse_flaws(self.plant), range(1, 1 + self.trials * simulated)
        stagings = [standard_staging(cell, run.obj, Randomisation(), case.com, n, self.seed, flaws) for n in numbers]
        folder = Folder(self._out(run))
        deployment = Deployment(
            run=self.run_folder,
            policy=run.info.graphs["dr" if self.method == "dr" else "policy"],
            object=run.obj.name,
            outline=run.obj.outline,
            method=self.method,
            prior=case.prior,
            prior_source=case.prior_source,
            goal=self.goal,
            seconds=self.seconds,
            period=settings.period,
            simulated=simulated,
            seed=self.seed,
            keep_learning=self.keep_learning,
            cell=cell,
            calibration=calibration,
            correction=settings.correction,
            planted=(*filter(None, [self.fault]), *self.plant),
        )

        note(f"{'Simulated cell' if simulated else self.robot}. Prior: {case.prior}. Source: {case.prior_source}.")
        note(f"Goal: ({self.goal[0]:g}, {self.goal[1]:g}) m, turned by {math.degrees(self.goal[2]):z.0f}°.")
        if any(settings.correction):
            note(
                f"This run corrects the tracker by {describe(settings.correction)}. After `calibrate`, fit a new twin."
            )
        with open_cell(self.robot, cell, run.obj, run.object_folder, calibration) as (arm, director):
            session = Session(arm, controller, deployment, folder)
            if self.dry_run:
                self._print_dry_run(stdout, session)
                return
            try:
                if director is None:
                    session.with_operator(self.trials)
                else:
                    session.rehearse(director, [replace(staging, fault=self.fault) for staging in stagings])
            finally:
                if session.attempts:
                    with on_stop_signals(lambda _: None):  # a second Ctrl-C must not cost the report
                        self._print_results(stdout, folder, simulated)

    def _check_options(self, simulated: bool) -> None:
        from phys2real.robot.operator import at_terminal

        require_seed(self.seed)
        if not 1 <= self.trials <= MAX_TRIALS:
            raise InputError(f"--trials must be from 1 to {MAX_TRIALS}, not {self.trials}.")
        if not 0 < self.seconds <= MAX_SECONDS:
            raise InputError(f"--seconds must be above 0 and at most {MAX_SECONDS:g}, not {self.seconds:g}.")
        if abs(self.goal[2]) > math.tau + 0.01:
            raise InputError(f"The goal's yaw, {self.goal[2]:g}, is more than a turn. Give it in radians.")
        if self.trials > 1 and not (simulated or self.dry_run or at_terminal()):
            raise InputError("Each trial on an arm is armed by hand. Run this at a terminal, or leave out --trials.")
        if self.keep_learning and self.method != "filter":
            raise InputError("--keep-learning needs the method 'filter'. The others would count a belief twice.")
        if (self.fault is not None or self.plant) and not simulated:
            raise InputError(f"{'--fault' if self.fault else '--plant'} is for --robot sim only. Leave it out.")

    def _case(self, run: Run, simulated: bool) -> Case:
        """A real object's loading is unknown, so it gets a scenario's prior only if that is asked for."""
        prior = None if self.prior is None else read_prior(self.prior, run.obj)
        names = [self.scenario] if self.scenario is not None else [] if simulated else [RANDOM_CASE]
        case = choose_cases(run.obj, names, prior, self.prior.name if self.prior else "")[0]
        if self.method != "privileged" or prior is not None:
            return case
        if case.com is None:
            raise InputError("The method 'privileged' needs the true centre of mass. Give it as --prior's mean.")
        return replace(case, prior=Belief(case.com, case.prior.sigma), prior_source=f"the truth of {case.name}")

    def _out(self, run: Run) -> Path:
        out = self.out or numbered_folder("deployments", run.folder.resolve().name)
        require_free(out)
        require_writable(out, "Choose another --out.")
        return out

    def _print_dry_run(self, stdout: TextIO, session: "Session") -> None:
        checks, spot, target = session.dry_run()
        if self.json:
            print_json(stdout, {"trials": [], "checks": list(map(asdict, checks)), "landing": spot, "target": target})
        else:
            where = "The rod would land at ({:.3f}, {:.3f}), then head for ({:.3f}, {:.3f}).".format(*spot, *target)
            print(f"Ready. {where} Nothing has moved.", file=stdout)

    def _print_results(self, stdout: TextIO, folder: "Folder", simulated: bool) -> None:
        from phys2real.pages import REPORT_FILE
        from phys2real.robot import report

        report.write_report(folder)
        trials, page = folder.trials(), str(folder.path / REPORT_FILE)
        if self.json:
            records = [{**trial.model_dump(), "log": str(folder.log(trial.number))} for trial in trials]
            print_json(stdout, {"trials": records, **report.summarise(trials), "simulated": simulated, "report": page})
            return
        table = Table(*report.COLUMNS[:-1], box=None, pad_edge=False)
        for trial in trials:
            table.add_row(*report.row(trial)[:-1])
        console(stdout).print(table)
        print(f"{'Simulated: ' if simulated else ''}{report.headline(trials)}\nReport: {page}", file=stdout)
