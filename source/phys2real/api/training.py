"""Training a run, and its closing trials."""

import errno
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from phys2real.api.evaluating import ISAAC_LAB_START, measure
from phys2real.api.options import require_seed
from phys2real.api.recipe import UNFINISHED_FILE, Recipe
from phys2real.engines.opening import DeviceRequest, choose_device
from phys2real.errors import InputError, Phys2RealError
from phys2real.evaluation.comparison import Comparison, compare
from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.statistics import Result
from phys2real.learning import pipeline, process_group
from phys2real.learning.logger import LoggerName, require_logger
from phys2real.learning.phases import Session
from phys2real.learning.rank import Rank
from phys2real.learning.term_checks import check_terms
from phys2real.methods.cases import choose_cases
from phys2real.methods.registry import default_method, methods_of
from phys2real.objects.model import PushObject, find_object, load_object
from phys2real.objects.usd_reading import require_usd
from phys2real.pages import REPORT_FILE
from phys2real.plugins import search_current_folder
from phys2real.quiet import start_warp_quietly
from phys2real.reports.evaluation import write_report
from phys2real.runs.info import Phase
from phys2real.runs.run import PARENT_FOLDER, Run, default_run_folder
from phys2real.terminal import Progress, note
from phys2real.twin.record import read_twin

MAX_CLOSING_EPISODES = 10_000
_CANNOT_WRITE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "free some space"),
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
        """The figures of each case and method on the planar engine."""
        return self.findings.evaluations[0].results

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    def to_json(self) -> dict[str, Any]:
        planar, *verification = self.findings.evaluations
        summary = {
            "run": str(self.folder),
            "report": str(self.report),
            "verification": verification[0].to_json() if verification else None,
        }
        return summary | planar.to_json() | self.findings.extras_to_json()


def train(
    object: str | Path,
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
    num_envs: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    verify: bool = True,
    episodes: int = 256,
    verify_episodes: int = 16,
    logger: LoggerName = "tensorboard",
    device: DeviceRequest = "auto",
) -> Trained:
    """Train the teacher, the students and the baseline into a run folder, then evaluate them and write a report.

    The arguments are those of `phys2real train`, with `parent` for --from and `verify=False` for --no-verify. If it
    is stopped, the same call carries on. Under torchrun, ranks other than 0 call `follow` in its place.
    """
    rank = Rank.of_this_process()
    if not rank.leads:
        raise InputError("Only rank 0 calls train. On the other ranks, call phys2real.api.training.follow.")
    recipe = Recipe(
        engine=engine,
        rate=None if rate is None else float(rate),
        max_step=max_step,
        window=window,
        teacher_iterations=teacher_iterations,
        noise_iterations=noise_iterations,
        finetune_iterations=finetune_iterations,
        student_iterations=student_iterations,
        num_envs=num_envs,
        seed=seed,
        twin=_path(twin),
        parent=_path(parent),
        task=_path(task),
        cell=_path(cell),
    )
    object_folder = find_object(object)
    folder = _path(out) or default_run_folder(object_folder)
    require_seed(seed or 0)
    if not all(1 <= count <= MAX_CLOSING_EPISODES for count in (episodes, verify_episodes)):
        raise InputError(f"--episodes and --verify-episodes must be from 1 to {MAX_CLOSING_EPISODES:,}.")
    require_logger(logger)
    chosen_device = choose_device(device, rank.on_this_machine)

    try:
        run = _begin(recipe, folder, object_folder, resume, verify, chosen_device)
        with pipeline.sole_writer(run):
            (folder / UNFINISHED_FILE).touch()
            with Progress() as progress:
                run = pipeline.train(run, Session(chosen_device, partial(_show, progress), logger))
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
    with process_group.following(chosen_device) as run:
        pipeline.train_phases(run, Session(chosen_device))


def _path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)


def _begin(recipe: Recipe, folder: Path, object_folder: Path, resume: bool, verify: bool, device: str) -> Run:
    """Check all that can be checked, and only then make the run folder, unless there is one to carry on with."""
    obj = load_object(object_folder)
    twin = None if recipe.twin is None else read_twin(recipe.twin, obj)
    if recipe.task is not None:
        search_current_folder()
    stored = recipe.stored_run(folder, obj, resume)
    parent = None if stored or recipe.parent is None else _open_parent(recipe.parent, obj)
    info = stored.info if stored else recipe.plan(obj, parent, twin, device != "cpu", pipeline.installed_versions())
    check_terms(obj, info.settings, has_baseline="dr" in info.learners)
    trains_in_isaac_lab = any(phase.engine == "isaaclab" for phase in info.phases)
    if trains_in_isaac_lab or verify:
        require_usd(stored.object_folder if stored else object_folder)
    run = stored or pipeline.create_run(folder, object_folder, info, parent, twin, recipe.task)
    start_warp_quietly()

    ranks = Rank.of_this_process().total
    where = device if ranks == 1 else f"{ranks} ranks ({device.partition(':')[0]})"
    verb = "Carrying on with" if stored else "Training"
    note(f"{verb} {obj.name} on {where}, into {folder}. If it is stopped or killed, the same command carries on.")
    if trains_in_isaac_lab:
        note(ISAAC_LAB_START)
    return run


def _open_parent(name: Path, obj: PushObject) -> Run:
    parent = Run.open(name)
    if parent.obj.outline != obj.outline:
        raise InputError(f"{name} was trained on another outline, {parent.obj.name}. Leave --from out.")
    return parent


def _close(run: Run, episodes: int, verify_episodes: int, device: str) -> Findings:
    """Run the closing trials, in Isaac Lab too unless there are no `verify_episodes`, and write the report."""
    cases = choose_cases(run.obj)
    planar = Evaluation(run, "planar", cases, run.settings.trial.seconds, run.info.seed)
    measure(planar, methods_of(run), episodes, device)
    findings = Findings([planar], comparison=_compare_with_parent(run, episodes, device))
    write_report(run.folder, findings)  # now, so that it is there even if Isaac Lab fails
    if not verify_episodes:
        return findings

    note(ISAAC_LAB_START)
    franka = Evaluation(run, "isaaclab", cases, planar.seconds, planar.seed)
    measure(franka, [default_method(run)], verify_episodes, device)
    findings = Findings([planar, franka], comparison=findings.comparison)
    write_report(run.folder, findings)
    return findings


def _compare_with_parent(run: Run, episodes: int, device: str) -> Comparison | None:
    if not (run.folder / PARENT_FOLDER).is_dir():
        return None
    with Progress() as progress:
        show = partial(progress.show, "old against new")
        return compare(Run.open(run.folder / PARENT_FOLDER), run, episodes, device, show)


def _show(progress: Progress, phase: Phase, done: int, success: float | None) -> None:
    status = "" if success is None else f"success {success:4.0%}"
    progress.show(f"{phase.name} ({phase.engine})", done, phase.iterations, status)
