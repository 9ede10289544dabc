"""`phys2real deploy`."""

import shlex
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import tyro

from phys2real.commands.output import print_answer, print_json, print_table
from phys2real.commands.view import Page, PageOptions
from phys2real.core.terminal import console
from phys2real.hardware.simulated_cell.faults import Fault

if TYPE_CHECKING:
    from phys2real.commands.deploying import DeployResult

MOST_ROWS = 10
"""Of more trials than this, the terminal lists only so many, with the failures first."""


@dataclass(frozen=True)
class Deploy:
    """Push with a trained run on a Franka, or rehearse in a simulated cell."""

    run_folder: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder, or a shipped run: any, tblock or hammer."""
    robot: Annotated[str, tyro.conf.arg(metavar="HOST|sim")]
    """The arm's address, or sim for a simulated cell."""
    object: Annotated[str | None, tyro.conf.arg(metavar="OBJECT")] = None
    """For a run that takes any object: its folder, or a built-in object. If left out, a depth camera takes the
    shape of what lies on the table."""
    tracker: Literal["depth"] | None = None
    """Track with a depth camera and no marker, in place of the cell file's tracker."""
    goal: tuple[float, float, float] | None = None
    """x and y [m] and yaw [rad], in the robot's base frame. If left out: the run's, which is usually 0.5 -0.2 0.
    For a position alone, give any yaw, and --goal-yaw free."""
    trials: int = 1
    """How many to attempt."""
    dry_run: bool = False
    """Run the checks, show the policy's first target, and move nothing."""
    prior: Path | None = None
    """A prior file. If left out: the scenario's prior, or else the centroid at uniform density."""
    method: Annotated[str | None, tyro.conf.arg(metavar="METHOD")] = None
    """One of privileged, dr, vlm, rma, fused, filter and probe; or your own, as module:factory. If left out: filter."""
    cell: Path | None = None
    """The cell file. If left out: cell.toml for an arm, and for sim the example cell with the run's rod."""
    calibration: Path | None = None
    """From `calibrate`. If left out: calibration.json beside the cell file; sim needs none."""
    task: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """A task file that changes the run's task: its trial, tolerances, workspace or rod."""
    out: Path | None = None
    """A new folder for the logs and the report. If left out: deployments/NAME-NUMBER."""
    view: bool = False
    """Show the trials in a browser as they run. The page can neither command the arm nor hold it up."""
    video: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Afterwards, draw the first failure, or else the first trial, into a new MP4 or GIF."""
    json: bool = False
    """Print one JSON object in place of the summary."""
    goal_yaw: Literal["exact", "unless_round", "symmetric", "free"] | None = None
    """Which yaws satisfy a goal: its own; any for a round object; each that looks the same; or any."""
    seconds: float | None = None
    """Time limit for each goal. If left out: the run's, which is usually 40."""
    scenario: str | None = None
    """One of the object's cases, such as top or bottom. It gives the prior, and sim's centre of mass."""
    keep_learning: bool = False
    """Start each trial from the belief that the last one ended with, in place of the prior."""
    push_anyway: bool = False
    """Try an object that the pusher would miss, hit with the wrist, wedge on or tip over."""
    mass: float | None = None
    """That of an object whose shape the camera takes [kg]. If left out: 0.5."""
    point: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="X Y")] = None
    """For a depth camera: where the object is [m] in the base frame, if other things are on the table."""
    save_object: Annotated[Path | None, tyro.conf.arg(metavar="FOLDER")] = None
    """A new folder for that object. If left out: objects/seen-NUMBER."""
    no_vision: bool = False
    """Do not send that object's picture to Anthropic's API for a prior, though ANTHROPIC_API_KEY is set."""
    record_frames: bool = False
    """Write a depth camera's frames beside each trial's log, for `track`."""
    on_table: Annotated[str | None, tyro.conf.arg(metavar="OBJECT")] = None
    """For sim with a depth camera: what really lies there, which the controller is not told."""
    seed: int = 0
    """For sim: decides the physical parameters, the noise and the rod's start."""
    fault: Fault | None = None
    """For sim: a fault to plant in each trial, to rehearse a stop."""
    plant: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE...")] = ()
    """For sim: flaws that last, such as pose_latency=0.3 offset_x=0.01, to rehearse `diagnose` and `fit`."""
    page: Page = field(default_factory=PageOptions)

    def run(self, stdout: TextIO) -> None:
        from phys2real.commands.deploying import deploy

        deploy(
            self.run_folder,
            self.robot,
            prior=self.prior,
            object=self.object,
            trials=self.trials,
            out=self.out,
            cell=self.cell,
            calibration=self.calibration,
            task=self.task,
            method=self.method,
            goal=self.goal,
            goal_yaw=self.goal_yaw,
            seconds=self.seconds,
            scenario=self.scenario,
            keep_learning=self.keep_learning,
            dry_run=self.dry_run,
            fault=self.fault,
            seed=self.seed,
            plant=self.plant,
            tracker=self.tracker,
            on_table=self.on_table,
            point=self.point,
            mass=self.mass,
            save_object=self.save_object,
            vision=not self.no_vision,
            record_frames=self.record_frames,
            video=self.video,
            view=self.view,
            host=self.page.host,
            port=self.page.port,
            push_anyway=self.push_anyway,
            on_result=partial(self._print, stdout),
        )
        if self.video is not None and not self.json:
            print(f"Video: {self.video}", file=stdout)

    def _print(self, stdout: TextIO, result: "DeployResult") -> None:
        if self.json:
            print_json(stdout, result.to_json())
        elif result.dry_run is not None:
            landing = "({:.3f}, {:.3f})".format(*result.dry_run.landing)
            target = "({:.3f}, {:.3f})".format(*result.dry_run.target)
            print(f"Ready. The rod would land at {landing}, then head for {target}. Nothing has moved.", file=stdout)
        else:
            _print_trials(stdout, result)
        if result.object_folder is not None and not self.json:
            print(f"Object: {result.object_folder}", file=stdout)


def _print_trials(stdout: TextIO, result: "DeployResult") -> None:
    from phys2real.hardware.report import OUTCOME_COLUMNS, outcome_row

    out = console(stdout)
    print_answer(out, result.summary)
    trials = result.trials
    if len(trials) > MOST_ROWS:
        out.print(f"{MOST_ROWS} of the {len(trials)} trials are shown, failures first. The report has them all.")
        trials = sorted(trials, key=lambda trial: trial.success)[:MOST_ROWS]
    print_table(out, OUTCOME_COLUMNS, map(outcome_row, trials), left=2)
    if any(trial.duration for trial in result.trials):
        print(f"Replay: phys2real view {shlex.quote(str(result.folder))}", file=stdout)
    print(f"Report: {result.report}", file=stdout)
