"""`phys2real eval`, and `phys2real.evaluate` in Python."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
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
from phys2real.core.files import new_folder, output_folder
from phys2real.core.options import DeviceRequest, device_option, flag_of, option
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import console, note
from phys2real.evaluation.options import ISAAC_LAB_START, EvaluationOptions
from phys2real.viewer.serving import Address

if TYPE_CHECKING:
    from phys2real.evaluation.findings import Findings
    from phys2real.evaluation.statistics import Result

_NOT_FOR_SUITE = (
    "object",
    "task",
    "prior",
    "scenarios",
    "seconds",
    "sweep_prior",
    "sweep",
    "envelope",
    "record",
    "video",
    "view",
)


@dataclass(frozen=True)
class Evaluated:
    """What `evaluate` measured, and the folder that holds it."""

    findings: "Findings"
    folder: Path

    @property
    def results(self) -> list["Result"]:
        """The figures of each object, run, scenario and method, in that order."""
        return self.findings.results

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / REPORT_FILE

    def to_json(self) -> dict[str, Any]:
        """The object that `phys2real eval --json` prints."""
        from phys2real.evaluation.reports.summary import summary_of

        return {"summary": summary_of(self.findings).text} | self.findings.to_json() | {"report": str(self.report)}


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(EvaluationOptions, CommandConfig):
    """Evaluate each method in simulation, from the same starts, and write a report."""

    LISTED_FIRST = ("object", "methods", "episodes", "out", "task", "prior", "engine", "suite", "view", "video", "json")

    out: Path | None = folder_option("the report", "evals")
    view: bool = option(
        "Play each method's first trials in a browser. The command ends once they are played, or if no tab opens "
        "within 30 s.",
        False,
    )
    video: Path | None = option(
        "Also render one trial into a new MP4 or GIF, with the methods side by side.", None, metavar="FILE"
    )
    json: bool = json_option()
    record: bool = option("Also write every trial's push log, for `diagnose`, `identify`, `fit` and `imitate`.", False)
    device: DeviceRequest = device_option("Where the simulation runs.")
    on_result: Callable[..., Any] | None = on_result_option("which with `view` is before the page has finished playing")
    host: str = host_option()
    port: int = port_option()

    def check(self) -> None:
        super().check()
        for each in fields(self):
            if self.suite and each.name in _NOT_FOR_SUITE and getattr(self, each.name) != each.default:
                raise InputError(
                    f"The suite's tasks are fixed, and it takes no {flag_of(each)}. Leave one of the two out."
                )

    def evaluate(self) -> Evaluated:
        """Evaluate each run and method in simulation, from the same starts, and write a report into a new folder.

        Raises:
            InputError: An argument or a file cannot be used.
        """
        from phys2real.evaluation.planning import plan_evaluation, plan_suite

        with ExitStack() as stack:
            grid = (
                plan_suite(self, Path(stack.enter_context(TemporaryDirectory())))
                if self.suite
                else plan_evaluation(self)
            )
            if self.video is not None:
                require_film(self.video, self.out)
            address = Address(self.host, self.port)
            if self.view:
                address.require_usable()
            name = grid[0].first_run.name + ("-suite" if self.suite else "")
            folder = stack.enter_context(output_folder(self.out, "evals", name))

            # These load torch, so they wait until all input has been checked.
            from phys2real.evaluation.reports.folder import evaluate_into
            from phys2real.sim.devices import choose_device
            from phys2real.viewer.live import live_page
            from phys2real.viewer.live_simulation import EVALUATION_INTRODUCTION, show_evaluation

            device = choose_device(self.device)
            start_warp_quietly()
            spectate = None
            if self.view:
                feed = stack.enter_context(live_page(address, "eval", EVALUATION_INTRODUCTION, plays_every_clip=True))
                spectate = partial(show_evaluation, feed)
            if self.engine == "isaaclab":
                note(ISAAC_LAB_START)
            with new_folder(folder) as scratch:
                findings = evaluate_into(scratch, grid, device, self.record, spectate)
            if self.video is not None:
                film(folder, self.video)
            evaluated = Evaluated(findings, folder)
            if self.on_result is not None:
                self.on_result(evaluated)
        return evaluated

    def main(self, stdout: TextIO) -> None:
        def report(evaluated: Evaluated) -> None:
            self._print(stdout, evaluated)
            stdout.flush()  # with --view, the page may go on playing

        replace(self, on_result=report).evaluate()

    def _print(self, stdout: TextIO, evaluated: Evaluated) -> None:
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


evaluate = python_function(EvaluateConfig, EvaluateConfig.evaluate)


def print_findings(stdout: TextIO, findings: "Findings") -> None:
    """Print the summary of `train` or `eval`: a few sentences and one table. Everything else is in the report."""
    from phys2real.evaluation.reports.summary import summary_of

    summary = summary_of(findings)
    table = summary.listing
    out = console(stdout)
    print_answer(out, summary.text)
    if table.title:
        out.print(f"{table.title}:")
    print_table(out, table.columns, table.rows, table.words)
    if table.legend:
        out.print(table.legend, style="dim")
