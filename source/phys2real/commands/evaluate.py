"""`phys2real eval`."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import tyro

from phys2real.commands.output import print_json
from phys2real.commands.view import Page, PageOptions

if TYPE_CHECKING:
    from phys2real.commands.evaluating import Evaluated


@dataclass(frozen=True)
class Evaluate:
    """Run the standard trial for each method on the same starts, and write a report."""

    runs: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="RUN...")]
    """Run folders, or shipped runs: any, tblock or hammer. Several are compared, and their training seeds pooled."""
    object: Annotated[tuple[str, ...], tyro.conf.arg(metavar="OBJECT...")] = ()
    """For a run that takes any object: object folders, or built-in objects. Each is tried in turn. If left out: that of
    another run given here, or those that the run was trained on. The shipped run any has none, and needs this."""
    methods: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="METHOD...")] = None
    """Of privileged, dr, vlm, rma, fused, filter (the default six), probe, mpc and diffusion; or module:factory."""
    episodes: int | None = None
    """Trials for each case and method. If left out: 1,000 on the planar engine, 32 in MuJoCo, 128 in Isaac Lab."""
    out: Path | None = None
    """A new folder for the report. If left out: evals/NAME-NUMBER."""
    task: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """A task file that changes the run's task: its rod, workspace, ranges, trial or tolerances."""
    prior: Path | None = None
    """A prior file, used in place of each case's own prior."""
    engine: Literal["planar", "mujoco", "isaaclab"] = "planar"
    """The planar model; plain MuJoCo, where objects can tip, fall and hit obstacles; or the whole Franka in Isaac Lab."""
    suite: bool = False
    """Score one run's methods on the suite's fixed tasks, with 100 trials each, in place of the standard trial."""
    view: bool = False
    """Play each method's first trials in a browser. It ends once they are played, or if no tab opens in 30 s."""
    video: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Also write a new MP4 or GIF of one trial, with the methods side by side."""
    json: bool = False
    """Print one JSON object in place of the summary."""
    seconds: float | None = None
    """Length of a trial. If left out: the task's, which is 40 by default."""
    scenarios: tuple[str, ...] = ()
    """Cases to run: the object's own (the default), or `random` for the training distribution."""
    record: bool = False
    """Also write every trial's push log, for `diagnose`, `identify` and `fit`."""
    sweep: bool = False
    """Also vary the prior's error, pose noise, latency and control rate, one at a time. It takes 13 times as long."""
    sweep_prior: tuple[float, ...] = ()
    """Repeat each case with its prior's y moved to each of these values [m]."""
    envelope: bool = False
    """Also find where success falls off, one factor at a time, with 64 trials a value (8 in Isaac Lab)."""
    push_anyway: bool = False
    """Try an object that the pusher would miss, hit with the wrist, wedge on or tip over."""
    seed: int = 0
    """Decides the starts, the physical parameters and the noise."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the simulation runs."""
    page: Page = field(default_factory=PageOptions)

    def run(self, stdout: TextIO) -> None:
        from phys2real.commands.evaluating import evaluate

        options = {name: value for name, value in vars(self).items() if name not in ("json", "page")}

        def report(evaluated: "Evaluated") -> None:
            self._print(stdout, evaluated)
            stdout.flush()  # with --view, the page may go on playing

        evaluate(**options, **vars(self.page), on_result=report)

    def _print(self, stdout: TextIO, evaluated: "Evaluated") -> None:
        from phys2real.commands.findings import print_findings

        if self.json:
            print_json(stdout, evaluated.to_json())
            return
        print_findings(stdout, evaluated.findings)
        if self.record:
            print(f"Push logs: {evaluated.folder / 'logs'}", file=stdout)
        if self.video:
            print(f"Video: {self.video}", file=stdout)
        print(f"Replay: phys2real view {shlex.quote(str(evaluated.folder))}", file=stdout)
        print(f"Report: {evaluated.report}", file=stdout)
