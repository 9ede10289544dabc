"""`phys2real deploy`, and `phys2real.deploy` in Python."""

import shlex
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from phys2real.commands.config import (
    CommandConfig,
    folder_option,
    host_option,
    json_option,
    on_result_option,
    port_option,
    python_function,
)
from phys2real.commands.output import print_answer, print_json, print_table
from phys2real.commands.view import film, require_film
from phys2real.core.errors import InputError
from phys2real.core.files import output_folder
from phys2real.core.options import option
from phys2real.core.terminal import console
from phys2real.hardware.deployment_options import DeploymentOptions
from phys2real.viewer.serving import Address

if TYPE_CHECKING:
    from phys2real.hardware.deployment import DeployResult

MOST_ROWS = 10
"""The terminal lists at most this many trials, with the failures first."""


@dataclass(frozen=True, kw_only=True)
class DeployConfig(DeploymentOptions, CommandConfig):
    """Push an object with a trained run on a Franka, or rehearse in a simulated cell."""

    LISTED_FIRST = ("object", "tracker", "goal", "trials", "dry_run", "out", "view", "video", "json")

    out: Path | None = folder_option("the logs and the report", "deployments")
    view: bool = option("Show the trials live in a browser. The page cannot command or delay the arm.", False)
    video: Path | None = option(
        "Afterwards, render the first failed trial, or else the first trial, into a new MP4 or GIF.",
        None,
        metavar="FILE",
    )
    json: bool = json_option()
    on_result: Callable[..., Any] | None = on_result_option("even if Ctrl-C or an error ends the trials early")
    host: str = host_option()
    port: int = port_option()

    def check(self) -> None:
        super().check()
        if self.video is not None and self.dry_run:
            raise InputError("A dry run has no trial to film. Leave out --video.")

    def deploy(self) -> "DeployResult":
        """Push an object with a trained run on a Franka, or rehearse in a simulated cell.

        Call it from the main thread. On a real arm, the operator arms every trial through standard input. Once a trial
        has begun, the report is written, whatever ends the deployment.

        Raises:
            InputError: An argument or a file cannot be used, or the operator never armed the arm.
            Phys2RealError: The cell was not ready, or the arm or the method failed.
        """
        from phys2real.hardware.deployment import carry_out
        from phys2real.hardware.deployment_plan import plan_deployment
        from phys2real.viewer.live import live_page
        from phys2real.viewer.live_deployment import INTRODUCTION, DeploymentFeed

        address = Address(self.host, self.port)
        if self.view:
            address.require_usable()
        if self.video is not None:
            require_film(self.video, self.out)
        plan = plan_deployment(self)
        page = live_page(address, "deploy", INTRODUCTION) if self.view else nullcontext()
        with output_folder(self.out, "deployments", plan.connection.workcell.run.name) as path, page as feed:
            result = carry_out(plan, path, None if feed is None else partial(DeploymentFeed, feed), self.on_result)
        if self.video is not None:
            film(result.folder, self.video)
        return result

    def main(self, stdout: TextIO) -> None:
        replace(self, on_result=partial(self._print, stdout)).deploy()
        if self.video is not None and not self.json:
            print(f"Video: {self.video}", file=stdout)

    def _print(self, stdout: TextIO, result: "DeployResult") -> None:
        if self.json:
            print_json(stdout, result.to_json())
            return
        if result.dry_run is None:
            print_trials(stdout, result)
        else:
            landing = "({:.3f}, {:.3f})".format(*result.dry_run.landing)
            target = "({:.3f}, {:.3f})".format(*result.dry_run.target)
            print(f"Ready. The pusher would land at {landing}, then head for {target}. Nothing has moved.", file=stdout)
        if result.object_folder is not None:
            print(f"Object: {result.object_folder}", file=stdout)


deploy = python_function(DeployConfig, DeployConfig.deploy)


def print_trials(stdout: TextIO, result: "DeployResult") -> None:
    """Print a deployment's summary, a table of its trials, and where its report is."""
    from phys2real.hardware.records import Arrangement
    from phys2real.hardware.report import ARRANGEMENT_COLUMNS, OUTCOME_COLUMNS, arrangement_row, outcome_row

    out = console(stdout)
    print_answer(out, result.summary)
    trials = result.trials
    if len(trials) > MOST_ROWS:
        out.print(f"{MOST_ROWS} of the {len(trials)} trials are shown, failures first. The report has them all.")
        trials = sorted(trials, key=lambda trial: trial.success)[:MOST_ROWS]
    is_arranging = any(isinstance(trial, Arrangement) for trial in trials)
    rows = [arrangement_row(trial) if isinstance(trial, Arrangement) else outcome_row(trial) for trial in trials]
    print_table(out, ARRANGEMENT_COLUMNS if is_arranging else OUTCOME_COLUMNS, rows, left=2)
    if any(trial.moves if isinstance(trial, Arrangement) else trial.duration for trial in result.trials):
        print(f"Replay: phys2real view {shlex.quote(str(result.folder))}", file=stdout)
    print(f"Report: {result.report}", file=stdout)
