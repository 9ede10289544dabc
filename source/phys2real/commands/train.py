"""`phys2real train`, and `phys2real.train` in Python."""

import errno
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from phys2real.commands.config import CommandConfig, host_option, json_option, port_option, python_function
from phys2real.commands.evaluate import print_findings
from phys2real.commands.main import prompt_stop
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import NO_SPACE
from phys2real.core.options import DeviceRequest, LoggerName, device_option, option
from phys2real.core.plugins import search_current_folder
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import Progress, note
from phys2real.estimation.system_id.twin import read_twin
from phys2real.evaluation.options import ISAAC_LAB_START
from phys2real.learning.distributed import Rank, following
from phys2real.learning.training_options import UNFINISHED_FILE, CellChanges, TrainingOptions
from phys2real.objects.model import PushObject, load_object, require_usd
from phys2real.objects.shapes import find_objects, generate_shape
from phys2real.runs.info import Engine, Phase
from phys2real.runs.run import Run, default_run_folder
from phys2real.task.presets import GENERAL, PAPER
from phys2real.viewer.serving import Address

if TYPE_CHECKING:
    from phys2real.evaluation.findings import Findings
    from phys2real.evaluation.grid import Evaluation
    from phys2real.evaluation.statistics import Result

MAX_FINAL_EPISODES = 10_000
_CANNOT_WRITE = {
    **dict.fromkeys(NO_SPACE, "free some space"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), "make it writable"),
}


@dataclass(frozen=True)
class Trained:
    """A finished run, and its final evaluation. It can be given wherever a run's folder can."""

    folder: Path
    findings: "Findings"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def results(self) -> list["Result"]:
        """The figures of each object, scenario and method on the planar engine."""
        return [result for evaluation in self._on("planar") for result in evaluation.results]

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / REPORT_FILE

    def to_json(self) -> dict[str, Any]:
        """The object that `phys2real train --json` prints."""
        from phys2real.evaluation.findings import to_json_together
        from phys2real.evaluation.reports.summary import summary_of

        verification = self._on("isaaclab")
        summary = {
            "summary": summary_of(self.findings).text,
            "run": str(self.folder),
            "report": str(self.report),
            "verification": to_json_together(verification) if verification else None,
        }
        return summary | to_json_together(self._on("planar")) | self.findings.studies_to_json()

    def _on(self, engine: Engine) -> list["Evaluation"]:
        return [evaluation for evaluation in self.findings.evaluations if evaluation.experiment.engine == engine]


@dataclass(frozen=True)
class TrainConfig(TrainingOptions, CommandConfig):
    """Train the policy, its adaptation ensemble and the baseline, then evaluate them and write a report."""

    LISTED_FIRST = (
        "out",
        "parent",
        "task",
        "cell",
        "twin",
        "resume",
        "engine",
        "device",
        "verify",
        "view",
        "json",
        "seed",
    )

    object: tuple[str, ...] = option(
        "Object folders or built-in objects (tblock, hammer); or `any`, for generated shapes.",
        metavar="OBJECT...",
        positional=True,
    )
    _: KW_ONLY
    out: Path | None = option("A new folder for the run. Default: runs/OBJECT.", None, metavar="DIR")
    cell: Path | None = option("A cell file to take the pusher and the workspace from.", None, metavar="FILE")
    resume: bool = option(
        "Continue the run in --out with its stored settings. Repeating an interrupted command continues it too.", False
    )
    device: DeviceRequest = device_option("Where to train.")
    verify: bool = option("Skip the final evaluation on the Franka in Isaac Lab.", True)
    view: bool = option("Show some of the environments in a browser during training.", False)
    json: bool = json_option()
    episodes: int | None = option(
        "Trials of the final evaluation on the planar engine, for each scenario and method. "
        f"Default: {PAPER.final_episodes}; {GENERAL.final_episodes} for several objects, for `any` and with "
        "`--from any`.",
        None,
        within=(1, MAX_FINAL_EPISODES),
    )
    verify_episodes: int = option(
        "Trials of the final evaluation in Isaac Lab, for each scenario.", 16, within=(1, MAX_FINAL_EPISODES)
    )
    logger: LoggerName = option(
        "With wandb, each phase is also logged to Weights & Biases, in the project phys2real or WANDB_PROJECT.",
        "tensorboard",
    )
    host: str = host_option()
    port: int = port_option()

    @property
    def folder(self) -> Path:
        """The run folder."""
        return self.out or default_run_folder(*find_objects(self.object))

    def cell_changes(self) -> CellChanges | None:
        """What the cell file changes in the task, if one is given."""
        if self.cell is None:
            return None
        from phys2real.hardware.cell import read_cell

        cell = read_cell(self.cell)
        return CellChanges(self.cell, {"pusher": cell.pusher.model_dump(), "workspace": cell.workspace.model_dump()})

    def train(self) -> Trained:
        """Train the policy, its adaptation ensemble and the baseline, then evaluate them and write a report.

        If training is interrupted, the same call continues it. An unfinished run accepts another `num_envs` for its
        remaining phases. `resume` also accepts a finished run, or a folder that does not exist yet. The options of the
        final evaluation, `logger` and `device` are not stored with the run.

        On one machine's CPU, an uninterrupted run depends only on `seed`. Under torchrun, only rank 0 calls this
        function, and the other ranks call `phys2real.commands.train.follow`.

        Raises:
            InputError: An argument or a file cannot be used.
            Phys2RealError: The run folder cannot be written, or the memory ran out. The run keeps its checkpoints.
        """
        from phys2real.learning.logger import require_logger
        from phys2real.sim.devices import choose_device

        rank = Rank.of_this_process()
        if not rank.leads:
            raise InputError("Only rank 0 calls train. On the other ranks, call phys2real.commands.train.follow.")
        folder = self.folder
        require_logger(self.logger, folder)
        if self.view:
            Address(self.host, self.port).require_usable()
        device = choose_device(self.device, rank.on_this_machine)
        try:
            return Trained(folder, self._train_and_evaluate(self._begin(folder, device), device))
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
            raise Phys2RealError(
                f"Cannot write {error.filename or folder} ({error.strerror}). The run keeps its last checkpoint: "
                f"{_CANNOT_WRITE[error.errno]}, and the same command carries on."
            ) from None

    def main(self, stdout: TextIO) -> None:
        rank = Rank.of_this_process()
        if not rank.leads:
            with prompt_stop(f"Rank {rank.number} stopped."):
                follow(self.device, has_task_file=self.task is not None)
            return
        with prompt_stop(f"Stopped. {self.folder} keeps its checkpoints: the same command carries on."):
            trained = self.train()
        if self.json:
            print_json(stdout, trained.to_json())
        else:
            print_findings(stdout, trained.findings)
            print(f"Run: {trained.folder}\nReport: {trained.report}", file=stdout)

    def _begin(self, folder: Path, device: str) -> Run:
        """Check all that can be checked, and only then make the run folder, unless it holds a run to continue."""
        from phys2real.evaluation.final_evaluation import runs_to_evaluate
        from phys2real.learning import pipeline
        from phys2real.learning.onnx_export import check_terms
        from phys2real.objects.stability import find_hazard

        object_folders = find_objects(self.object)
        objects = [load_object(each) for each in object_folders]
        if self.twin is not None and len(objects) != 1:
            raise InputError("A twin is of one object. Give that object alone, with --from any to start from that run.")
        twin = None if self.twin is None else read_twin(self.twin, objects[0])
        if self.task is not None:
            search_current_folder()
        cell = self.cell_changes()
        stored = self.stored_run(folder, objects, self.resume, cell)
        parent = None if stored or self.parent is None else _open_parent(self.parent, objects)
        versions = pipeline.installed_versions()
        info = stored.info if stored else self.plan(objects, parent, twin, device != "cpu", versions, cell)
        check_terms(objects[0] if objects else generate_shape(0, 0), info.settings, has_baseline="dr" in info.learners)
        trains_in_isaac_lab = any(phase.engine == "isaaclab" for phase in info.phases)
        if trains_in_isaac_lab or self.verify:
            for each in stored.trained_folders if stored else object_folders:
                require_usd(each)
        friction = info.settings.randomisation.table_friction
        for obj, each in zip(objects, object_folders, strict=True):
            if hazard := find_hazard(obj, each, info.settings.pusher, table_friction=friction):
                note(
                    f"Warning: {hazard} The final evaluation assumes that it slides; "
                    "`eval` and `deploy` will refuse it."
                )
        if stored is None:
            runs_to_evaluate(Run(folder, info, None if info.takes_any_object else objects[0]), object_folders)
        run = stored or pipeline.create_run(folder, object_folders, info, parent, twin, self.task)

        ranks = Rank.of_this_process().total
        where = device if ranks == 1 else f"{ranks} ranks ({device.partition(':')[0]})"
        verb = "Carrying on with" if stored else "Training"
        note(
            f"{verb} {info.object} on {where}, into {folder}. If it is stopped or killed, the same command carries on."
        )
        if trains_in_isaac_lab:
            note(ISAAC_LAB_START)
        return run

    def _train_and_evaluate(self, run: Run, device: str) -> "Findings":
        from phys2real.evaluation.final_evaluation import run_final_evaluation
        from phys2real.learning import pipeline
        from phys2real.learning.phases import TrainingSession
        from phys2real.viewer.live import live_page
        from phys2real.viewer.live_simulation import TRAINING_INTRODUCTION, show_training

        with pipeline.sole_writer(run):
            (run.folder / UNFINISHED_FILE).touch()
            if self.num_envs is not None and self.resizes(run):
                run = pipeline.with_num_envs(run, self.num_envs)
            address = Address(self.host, self.port)
            page = live_page(address, "train", TRAINING_INTRODUCTION) if self.view else nullcontext()
            with page as feed, Progress() as progress:
                spectate = None if feed is None else partial(show_training, feed, run)
                session = TrainingSession(device, partial(_show, progress), self.logger, spectate=spectate)
                run = pipeline.train(run, session)
            findings = run_final_evaluation(run, self.episodes, self.verify_episodes if self.verify else 0, device)
            (run.folder / UNFINISHED_FILE).unlink()
        return findings


train = python_function(TrainConfig, TrainConfig.train)


def follow(device: DeviceRequest = "auto", has_task_file: bool = False) -> None:
    """Train as one of torchrun's other ranks, which print nothing and write nothing."""
    from phys2real.learning import pipeline
    from phys2real.learning.phases import TrainingSession
    from phys2real.sim.devices import choose_device

    if has_task_file:
        search_current_folder()
    chosen_device = choose_device(device, Rank.of_this_process().on_this_machine)
    start_warp_quietly()
    with following(chosen_device) as run:
        pipeline.train_phases(run, TrainingSession(chosen_device))


def _open_parent(name: Path, objects: Sequence[PushObject]) -> Run:
    parent = Run.open(name)
    if len(objects) != 1:
        if not parent.settings.preset.takes_many_objects:
            raise InputError(f"{name} can only ever push {parent.obj.name}. Give --from any, or leave --from out.")
    elif not parent.info.takes_any_object and parent.obj.outline != objects[0].outline:
        raise InputError(f"{name} was trained on another outline, {parent.obj.name}. Leave --from out.")
    return parent


def _show(progress: Progress, phase: Phase, done: int, success: float | None) -> None:
    status = "" if success is None else f"success {success:4.0%}"
    progress.show(f"{phase.name} ({phase.engine})", done, phase.iterations, status)
