"""Training a run, and its closing trials."""

import errno
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from phys2real.commands.evaluating import ISAAC_LAB_START
from phys2real.commands.options import require_seed
from phys2real.commands.recipe import UNFINISHED_FILE, Recipe
from phys2real.control.registry import BUILT_IN_METHODS, default_method, methods_of
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import NO_SPACE
from phys2real.core.plugins import search_current_folder
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import Progress, note
from phys2real.estimation.system_id.twin import read_twin
from phys2real.evaluation.comparison import comparison_grid
from phys2real.evaluation.findings import Findings, to_json_together
from phys2real.evaluation.grid import Evaluation, Experiment, run_grid
from phys2real.evaluation.reports.folder import write_report
from phys2real.evaluation.reports.summary import summary_of
from phys2real.evaluation.statistics import Result
from phys2real.learning import distributed, pipeline
from phys2real.learning.distributed import Rank
from phys2real.learning.logger import LoggerName, require_logger
from phys2real.learning.onnx_export import check_terms
from phys2real.learning.phases import TrainingSession
from phys2real.objects.model import PushObject, built_in_objects, load_object, require_usd
from phys2real.objects.shapes import find_objects, generate_shape
from phys2real.objects.stability import find_hazard
from phys2real.runs.info import Engine, Phase
from phys2real.runs.run import Run, default_run_folder
from phys2real.sim.devices import DeviceRequest, choose_device
from phys2real.viewer.live import live_page
from phys2real.viewer.live_simulation import TRAINING_INTRODUCTION, show_training
from phys2real.viewer.serving import DEFAULT_PORT, LOOPBACK, Address

CLOSING_EPISODES = 64
GENERAL_CLOSING_EPISODES = 32
"""For a run that is, or came from, one for several objects. `eval` is the place to measure those."""
MAX_CLOSING_EPISODES = 10_000
_START_YAWS = 8
"""The standard trials start at this many yaws in turn."""
_CANNOT_WRITE = {
    **dict.fromkeys(NO_SPACE, "free some space"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), "make it writable"),
}


@dataclass(frozen=True)
class Trained:
    """A finished run, and its closing trials. It can be given wherever a run's folder can."""

    folder: Path
    findings: Findings

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def results(self) -> list[Result]:
        """The figures of each object, case and method on the planar engine."""
        return [result for evaluation in self._on("planar") for result in evaluation.results]

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    def to_json(self) -> dict[str, Any]:
        verification = self._on("isaaclab")
        summary = {
            "summary": summary_of(self.findings).text,
            "run": str(self.folder),
            "report": str(self.report),
            "verification": to_json_together(verification) if verification else None,
        }
        return summary | to_json_together(self._on("planar")) | self.findings.studies_to_json()

    def _on(self, engine: Engine) -> list[Evaluation]:
        return [evaluation for evaluation in self.findings.evaluations if evaluation.experiment.engine == engine]


def train(
    object: str | Path | Sequence[str | Path],
    *,
    out: str | Path | None = None,
    task: str | Path | None = None,
    cell: str | Path | None = None,
    twin: str | Path | None = None,
    parent: str | Path | None = None,
    engine: Literal["auto", "planar", "isaaclab"] | None = None,
    rate: float | None = None,
    max_step: float | None = None,
    window: int | None = None,
    teacher_iterations: int | None = None,
    noise_iterations: int | None = None,
    finetune_iterations: int | None = None,
    student_iterations: int | None = None,
    obstacle_iterations: int | None = None,
    num_envs: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    verify: bool = True,
    episodes: int | None = None,
    verify_episodes: int = 16,
    logger: LoggerName = "tensorboard",
    device: DeviceRequest = "auto",
    view: bool = False,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
) -> Trained:
    """Train the teacher, the students and the baseline into a run folder, then evaluate them and write a report.

    `object` is one object, several, or "any" for generated shapes. The other arguments are those of
    `phys2real train`, with `parent` for --from and `verify=False` for --no-verify. If it
    is stopped, the same call carries on. Under torchrun, ranks other than 0 call `follow` in its place.
    """
    rank = Rank.of_this_process()
    if not rank.leads:
        raise InputError("Only rank 0 calls train. On the other ranks, call phys2real.commands.training.follow.")
    recipe = Recipe(
        engine=engine,
        rate=None if rate is None else float(rate),
        max_step=max_step,
        window=window,
        teacher_iterations=teacher_iterations,
        noise_iterations=noise_iterations,
        finetune_iterations=finetune_iterations,
        student_iterations=student_iterations,
        obstacle_iterations=obstacle_iterations,
        num_envs=num_envs,
        seed=seed,
        twin=_path(twin),
        parent=_path(parent),
        task=_path(task),
        cell=_path(cell),
    )
    object_folders = find_objects(object)
    folder = _path(out) or default_run_folder(*object_folders)
    require_seed(seed or 0)
    if not all(1 <= count <= MAX_CLOSING_EPISODES for count in (episodes, verify_episodes) if count is not None):
        raise InputError(f"--episodes and --verify-episodes must be from 1 to {MAX_CLOSING_EPISODES:,}.")
    require_logger(logger, folder)
    address = Address(host, port)
    if view:
        address.require_usable()
    chosen_device = choose_device(device, rank.on_this_machine)

    try:
        run = _begin(recipe, folder, object_folders, resume, verify, chosen_device)
        with pipeline.sole_writer(run):
            (folder / UNFINISHED_FILE).touch()
            if num_envs is not None and recipe.resizes(run):
                run = pipeline.with_num_envs(run, num_envs)
            page = live_page(address, "train", TRAINING_INTRODUCTION) if view else nullcontext()
            with page as feed, Progress() as progress:
                spectate = None if feed is None else partial(show_training, feed, run)
                run = pipeline.train(
                    run, TrainingSession(chosen_device, partial(_show, progress), logger, spectate=spectate)
                )
            findings = _close(run, episodes, verify_episodes if verify else 0, chosen_device)
            (folder / UNFINISHED_FILE).unlink()
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
        raise Phys2RealError(
            f"Cannot write {error.filename or folder} ({error.strerror}). The run keeps its last checkpoint: "
            f"{_CANNOT_WRITE[error.errno]}, and the same command carries on."
        ) from None
    return Trained(folder, findings)


def follow(device: DeviceRequest = "auto", has_task_file: bool = False) -> None:
    """Train as one of torchrun's other ranks, which say nothing and leave the run folder alone."""
    if has_task_file:
        search_current_folder()
    chosen_device = choose_device(device, Rank.of_this_process().on_this_machine)
    start_warp_quietly()
    with distributed.following(chosen_device) as run:
        pipeline.train_phases(run, TrainingSession(chosen_device))


def _path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)


def _begin(
    recipe: Recipe, folder: Path, object_folders: Sequence[Path], resume: bool, verify: bool, device: str
) -> Run:
    """Check all that can be checked, and only then make the run folder, unless there is one to carry on with."""
    objects = [load_object(each) for each in object_folders]
    if recipe.twin is not None and len(objects) != 1:
        raise InputError("A twin is of one object. Give that object alone, with --from any to start from that run.")
    twin = None if recipe.twin is None else read_twin(recipe.twin, objects[0])
    if recipe.task is not None:
        search_current_folder()
    stored = recipe.stored_run(folder, objects, resume)
    parent = None if stored or recipe.parent is None else _open_parent(recipe.parent, objects)
    info = stored.info if stored else recipe.plan(objects, parent, twin, device != "cpu", pipeline.installed_versions())
    check_terms(objects[0] if objects else generate_shape(0, 0), info.settings, has_baseline="dr" in info.learners)
    trains_in_isaac_lab = any(phase.engine == "isaaclab" for phase in info.phases)
    if trains_in_isaac_lab or verify:
        for each in stored.trained_folders if stored else object_folders:
            require_usd(each)
    friction = info.settings.randomisation.table_friction
    for obj, each in zip(objects, object_folders, strict=True):
        if hazard := find_hazard(obj, each, info.settings.pusher, table_friction=friction):
            note(f"Warning: {hazard} The closing trials assume that it slides; `eval` and `deploy` will refuse it.")
    if stored is None:
        _closing_runs(Run(folder, info, None if info.takes_any_object else objects[0]), object_folders)
    run = stored or pipeline.create_run(folder, object_folders, info, parent, twin, recipe.task)

    ranks = Rank.of_this_process().total
    where = device if ranks == 1 else f"{ranks} ranks ({device.partition(':')[0]})"
    verb = "Carrying on with" if stored else "Training"
    note(f"{verb} {info.object} on {where}, into {folder}. If it is stopped or killed, the same command carries on.")
    if trains_in_isaac_lab:
        note(ISAAC_LAB_START)
    return run


def _open_parent(name: Path, objects: Sequence[PushObject]) -> Run:
    parent = Run.open(name)
    if len(objects) != 1:
        if parent.settings.frame == "object":
            raise InputError(f"{name} can only ever push {parent.obj.name}. Give --from any, or leave --from out.")
    elif not parent.info.takes_any_object and parent.obj.outline != objects[0].outline:
        raise InputError(f"{name} was trained on another outline, {parent.obj.name}. Leave --from out.")
    return parent


def _closing_runs(run: Run, object_folders: Sequence[Path]) -> list[Run]:
    """The run with each object of its closing trials. A task in which they cannot be held is refused.

    A run of generated shapes has no `object_folders`, and is tried on those built-in objects that the task suits.
    """
    placed = []
    refusals = []
    for folder in object_folders or built_in_objects().values():
        each = run.with_object(folder)
        try:
            Experiment({each.name: each}, BUILT_IN_METHODS, _START_YAWS, seed=run.info.seed).require_routes()
        except InputError as error:
            refusals.append(f"The closing trials cannot be held with {each.obj.name}. {error}")
        else:
            placed.append(each)
    if refusals and (object_folders or not placed):
        raise InputError(refusals[0])
    return placed


def _close(run: Run, episodes: int | None, verify_episodes: int, device: str) -> Findings:
    """Run the closing trials, in Isaac Lab too unless there are no `verify_episodes`, and write the report."""
    episodes = episodes or (CLOSING_EPISODES if run.settings.frame == "object" else GENERAL_CLOSING_EPISODES)
    placed = _closing_runs(run, run.trained_folders)

    def grid(engine: Engine, methods: Sequence[str], count: int) -> list[Experiment]:
        return [Experiment({each.name: each}, methods, count, engine=engine, seed=run.info.seed) for each in placed]

    planar = grid("planar", methods_of(run), episodes)
    if (parent := run.open_parent()) is not None:
        planar += comparison_grid(parent, run, episodes)
    findings = Findings(run_grid(planar, device))
    write_report(run.folder, findings)  # now, so that it is there even if Isaac Lab fails
    # Students are at their best, and their sigma is honest, only on the engine that they trained on.
    with_students = ["rma", "fused"] if run.final_phase("students").engine == "isaaclab" else []
    if not verify_episodes:
        if with_students:
            note(
                "The students trained in Isaac Lab, but were tried on the planar engine. Add `eval --engine isaaclab`."
            )
        return findings

    note(ISAAC_LAB_START)
    franka = grid("isaaclab", [default_method(run), *with_students], verify_episodes)
    findings = Findings([*findings.measured, *run_grid(franka, device)])
    write_report(run.folder, findings)
    return findings


def _show(progress: Progress, phase: Phase, done: int, success: float | None) -> None:
    status = "" if success is None else f"success {success:4.0%}"
    progress.show(f"{phase.name} ({phase.engine})", done, phase.iterations, status)
