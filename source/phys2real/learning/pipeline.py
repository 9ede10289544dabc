"""A whole training run: create its folder, train its phases in order, and export the networks as ONNX graphs.

`plan` decides the phases, and `phases` trains one. Every step can be repeated, so a run that was stopped or killed
continues when the same command is given again.
"""

import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from phys2real.core.files import new_folder, sole_user, write_record, write_whole
from phys2real.core.terminal import note
from phys2real.estimation.system_id.twin import TWIN_FILE, Twin
from phys2real.learning.baseline_process import baseline_process, is_worthwhile
from phys2real.learning.checkpoint import read_checkpoint, write_checkpoint
from phys2real.learning.distributed import Rank, leading
from phys2real.learning.onnx_export import write_graphs
from phys2real.learning.phases import TrainingSession, iterations_done, train_learner
from phys2real.learning.plan import inherited
from phys2real.objects.model import OBJECT_FILE, load_object
from phys2real.runs.info import LEARNERS, Curves, Phase, RunInfo, among_obstacles
from phys2real.runs.run import CURVES_FILE, PARENT_FOLDER, TASK_FILE, Run


def installed_versions() -> dict[str, str]:
    """The versions of the installed packages that affect a run's result."""
    names = "phys2real", "isaaclab", "newton", "rsl-rl-lib", "torch", "warp-lang"
    return {name: package.version for name in names for package in distributions(name=name)}


def create_run(
    out: Path,
    object_folders: Sequence[Path],
    info: RunInfo,
    parent: Run | None = None,
    twin: Twin | None = None,
    task_file: Path | None = None,
) -> Run:
    """Create a run folder that holds its own copy of everything that training needs.

    Args:
        out: The new folder.
        object_folders: The objects to train on; none for generated shapes.
        info: The content of run.json.
        parent: A run whose weights are to be fine-tuned.
        twin: A digital twin to train around. With a parent, that run's policy is kept for a comparison.
        task_file: The task file that was given, to be kept as a record.
    """
    with new_folder(out) as folder:
        run = Run(folder, info, None if info.takes_any_object else load_object(object_folders[0]))
        run.copy_objects_from(object_folders)
        if parent is not None:
            for learner in parent.info.learners:
                write_checkpoint(run.checkpoint(inherited(learner)), read_checkpoint(parent.final_checkpoint(learner)))
        if task_file is not None:
            shutil.copyfile(task_file, folder / TASK_FILE)
        if twin is not None:
            write_record(folder / TWIN_FILE, twin)
        if twin is not None and parent is not None and "policy" in parent.info.graphs:
            _keep_for_comparison(parent, folder / PARENT_FOLDER)
        run.write_info()
    return replace(run, folder=out)


def _keep_for_comparison(run: Run, folder: Path) -> None:
    """Copy what the default method needs of `run`. The copy's run.json lists only the graphs that it holds."""
    graphs = {name: digest for name, digest in run.info.graphs.items() if name in ("policy", among_obstacles("policy"))}
    kept = replace(run, folder=folder, info=run.info.model_copy(update={"graphs": graphs, "imitations": {}}))
    folder.mkdir()
    for original, copy in zip(run.trained_folders, kept.trained_folders, strict=True):
        copy.mkdir(parents=True)
        shutil.copyfile(original / OBJECT_FILE, copy / OBJECT_FILE)
    for name in graphs:
        write_whole(kept.graph_path(name), run.read_graph(name))
    kept.write_info()


def with_num_envs(run: Run, num_envs: int) -> Run:
    """Store another number of environments for the unfinished phases, as is needed after running out of memory.

    A baseline phase keeps its number if the matching teacher phase has finished, so that both get the same budget. The
    exception is the next phase to run, which may be the one that did not fit.
    """
    phases = run.info.phases
    kept = {phase.name for phase in phases if iterations_done(run, phase) >= phase.iterations}
    upcoming = next((phase.name for phase in phases if phase.name not in kept), None)
    teacher, baseline = ([phase.name for phase in phases if phase.learner == each] for each in ("teacher", "dr"))
    for pair in zip(reversed(teacher), reversed(baseline), strict=False):
        if kept.intersection(pair):
            kept.update(set(pair) - {upcoming})
    changes = {
        "phases": tuple(
            each if each.name in kept else each.model_copy(update={"num_envs": num_envs}) for each in phases
        ),
        "options": run.info.options | {"--num-envs": str(num_envs)},
    }
    if resized_names := [phase.name for phase in phases if phase.name not in kept]:
        note(f"These phases get {num_envs:,} environments: {', '.join(resized_names)}.")
    resized = replace(run, info=run.info.model_copy(update=changes))
    resized.write_info()
    return resized


def sole_writer(run: Run) -> AbstractContextManager[None]:
    """Lock the run's folder, or raise `InputError` if another process is training it."""
    return sole_user(run.folder, f"Another process is training {run.folder}. Wait for it, or choose another --out.")


def train_phases(run: Run, session: TrainingSession) -> None:
    """Train whatever is left of `run`. Every rank calls this."""
    left = {phase.name: phase.iterations - iterations_done(run, phase) for phase in run.info.phases}
    if session.device == "cpu" and Rank.of_this_process().total == 1 and is_worthwhile(run, left):
        with baseline_process(run, session) as baseline:

            def report_both(phase: Phase, done: int, success: float | None) -> None:
                session.report(phase, done, success)
                baseline.relay()

            train_learner(run, "teacher", replace(session, report=report_both, has_every_core=False))
            baseline.relay(until_finished=True)
    for learner in LEARNERS:
        train_learner(run, learner, session)


def train(run: Run, session: TrainingSession) -> Run:
    """Train whatever is left of `run`, as rank 0 if there are several, and return the finished run."""
    with leading(run, session.device):
        train_phases(run, session)
    return finish(run)


def finish(run: Run) -> Run:
    """Write the learning curves and the ONNX graphs of a run whose checkpoints are complete."""
    success = {phase.name: read_checkpoint(run.checkpoint(phase.name))["success"] for phase in run.info.phases}
    write_record(run.folder / CURVES_FILE, Curves(success=success), indent=None)
    return write_graphs(run)
