"""`phys2real train`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

import tyro

from phys2real.commands.output import print_json
from phys2real.commands.stopping import prompt_stop
from phys2real.commands.view import Page, PageOptions
from phys2real.learning.distributed import Rank
from phys2real.objects.shapes import find_objects
from phys2real.runs.run import default_run_folder
from phys2real.task.settings import TaskSettings
from phys2real.task.training import FINISHING_ITERATIONS, GENERAL_BUDGET, SPECIALISING_BUDGET, TrainingBudget


def _option(help: str, name: str | None = None, metavar: str | None = None) -> Any:
    """An option that stays None if left out, so that --resume and --from can tell which ones were given."""
    return tyro.conf.arg(help=help, help_behavior_hint="", name=name, metavar=metavar)


def _iterations(help: str, field: str) -> Any:
    usual, general, specialising = (
        getattr(each, field) for each in (TrainingBudget(), GENERAL_BUDGET, SPECIALISING_BUDGET)
    )
    from_any = "" if specialising == usual else f"; {specialising} for one object with `--from any`"
    defaults = f"{usual}; {general} for several objects or `any`{from_any}"
    if field == "finetune_iterations":
        defaults += f"; {FINISHING_ITERATIONS} without --from"
    return _option(f"{help} (default: {defaults})")


@dataclass(frozen=True)
class Train:
    """Train the teacher, the students and the baseline, then evaluate them and write a report."""

    object: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT...")]
    """Object folders or built-in objects (tblock, hammer); or `any`, for generated shapes."""
    out: Annotated[Path | None, _option("A new folder for the run. (default: runs/OBJECT)")] = None
    parent: Annotated[
        str | None, _option("Fine-tune this run's weights into a new run.", name="from", metavar="RUN")
    ] = None
    task: Annotated[
        Path | None, _option("A task file: rod, workspace, ranges, rewards, goals and more.", metavar="FILE")
    ] = None
    cell: Annotated[Path | None, _option("A cell file to take the rod and the workspace from.", metavar="FILE")] = None
    twin: Annotated[
        Path | None, _option("Train around what `fit` measured. With --from, the runs are compared.", metavar="FILE")
    ] = None
    resume: bool = False
    """Carry on with the run in --out and its stored settings. Repeating a command that was cut short needs no flag."""
    engine: Annotated[
        Literal["auto", "planar", "isaaclab"] | None,
        _option("auto is planar on a CPU; with CUDA it then fine-tunes in Isaac Lab. (default: auto)"),
    ] = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train."""
    no_verify: bool = False
    """Skip the closing check on the Franka in Isaac Lab."""
    view: bool = False
    """Show some of the environments in a browser while it trains."""
    json: bool = False
    """Print one JSON object in place of the summary."""
    seed: Annotated[int | None, _option("Decides the weights and the episodes. (default: 0)")] = None
    rate: Annotated[float | None, _option(f"Control rate [Hz]. (default: {TaskSettings().rate})")] = None
    max_step: Annotated[
        float | None, _option("Longest move of the rod in a period [m]. (default: as far as 10 cm/s goes, up to 0.04)")
    ] = None
    window: Annotated[
        int | None, _option(f"Steps of history that the students see. (default: {TaskSettings().window})")
    ] = None
    teacher_iterations: Annotated[
        int | None, _iterations("Rollouts, each with its update, of `teacher` and `dr`.", "teacher_iterations")
    ] = None
    noise_iterations: Annotated[
        int | None, _iterations("Those of `teacher-noise` and `dr-refine`, which follow.", "noise_iterations")
    ] = None
    finetune_iterations: Annotated[
        int | None, _iterations("Those of fine-tuning: with --from, or in Isaac Lab with CUDA.", "finetune_iterations")
    ] = None
    student_iterations: Annotated[int | None, _iterations("Those of `students`.", "student_iterations")] = None
    obstacle_iterations: Annotated[
        int | None,
        _option(
            "Those that follow among obstacles, for `any` or with --from any. (default: 0; the shipped run had 700)"
        ),
    ] = None
    num_envs: Annotated[
        int | None, _option("Environments for each rank. (default: chosen for the device and the phase)")
    ] = None
    episodes: Annotated[
        int | None,
        _option("Closing planar trials, for each case and method. (default: 64; with any, 32)"),
    ] = None
    verify_episodes: int = 16
    """Closing trials in Isaac Lab, for each case."""
    logger: Literal["tensorboard", "wandb"] = "tensorboard"
    """With wandb, each phase is also logged to Weights & Biases."""
    page: Page = field(default_factory=PageOptions)

    def run(self, stdout: TextIO) -> None:
        rank = Rank.of_this_process()
        if not rank.leads:
            with prompt_stop(f"Rank {rank.number} stopped."):
                from phys2real.commands.training import follow

                follow(self.device, has_task_file=self.task is not None)
            return

        out = self.out or default_run_folder(*find_objects(self.object))
        options = {name: value for name, value in vars(self).items() if name not in ("no_verify", "json", "page")}
        with prompt_stop(f"Stopped. {out} keeps its checkpoints: the same command carries on."):
            from phys2real.commands.findings import print_findings
            from phys2real.commands.training import train

            trained = train(**options, **vars(self.page), verify=not self.no_verify)

        if self.json:
            print_json(stdout, trained.to_json())
        else:
            print_findings(stdout, trained.findings)
            print(f"Run: {trained.folder}\nReport: {trained.report}", file=stdout)
