"""From an empty folder to a finished run, phase by phase, from wherever it last stopped."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from phys2real.engines.opening import open_engine
from phys2real.files import new_folder, sole_user, write_record, write_whole
from phys2real.learning.aside import Reporter, baseline_aside, is_worthwhile
from phys2real.learning.checkpoint import read_checkpoint, write_checkpoint
from phys2real.learning.export import export_graphs
from phys2real.learning.plan import inherited, is_refining, learner_settings
from phys2real.learning.process_group import leading
from phys2real.learning.rank import Rank
from phys2real.learning.runner import PhaseRunner
from phys2real.objects.model import MESH_FILE, OBJECT_FILE, PICTURE_FILE, USD_FILE, load_object
from phys2real.runs.run import CURVES_FILE, OBJECT_FOLDER, PARENT_FOLDER, Curves, Learner, Phase, Run, RunInfo
from phys2real.twin.record import TWIN_FILE, Twin

MAX_THREADS = 8
LEARNERS: tuple[Learner, ...] = ("teacher", "students", "dr")


def installed_versions() -> dict[str, str]:
    return {name: version(name) for name in ("phys2real", "isaaclab", "newton", "rsl-rl-lib", "torch", "warp-lang")}


def create_run(
    out: Path, object_folder: Path, info: RunInfo, parent: Run | None = None, twin: Twin | None = None
) -> Run:
    """Make the run folder, with its own copy of the object and of the weights that it inherits from `parent`."""
    with new_folder(out) as folder:
        run = Run(folder, info, load_object(object_folder))
        (folder / OBJECT_FOLDER).mkdir()
        for name in (OBJECT_FILE, USD_FILE, MESH_FILE, PICTURE_FILE):
            if (object_folder / name).is_file():
                shutil.copyfile(object_folder / name, folder / OBJECT_FOLDER / name)
        run.final_checkpoint("teacher").parent.mkdir()
        if parent is not None:
            for learner in LEARNERS:
                write_checkpoint(run.checkpoint(inherited(learner)), read_checkpoint(parent.final_checkpoint(learner)))
        if twin is not None:
            write_record(folder / TWIN_FILE, twin)
        if twin is not None and parent is not None:
            _keep_for_comparison(parent, folder / PARENT_FOLDER)
        run.write_info()
    return replace(run, folder=out)


def _keep_for_comparison(run: Run, folder: Path) -> None:
    kept = replace(run, folder=folder)
    kept.object_folder.mkdir(parents=True)
    shutil.copyfile(run.object_folder / OBJECT_FILE, kept.object_folder / OBJECT_FILE)
    write_whole(kept.graph_path("policy"), run.read_graph("policy"))
    kept.write_info()


def sole_writer(run: Run) -> AbstractContextManager[None]:
    return sole_user(run.folder, f"Another process is training {run.folder}. Wait for it, or choose another --out.")


def iterations_done(run: Run, phase: Phase) -> int:
    path = run.checkpoint(phase.name)
    return read_checkpoint(path)["iter"] if path.exists() else 0


def train_learner(run: Run, learner: Learner, device: str, report: Reporter) -> None:
    for index, phase in enumerate(run.info.phases):
        if phase.learner == learner:
            report(phase, done := iterations_done(run, phase), None)
            if done < phase.iterations:
                with open_phase(run, index, done, device, report) as runner:
                    runner.train()


def train_phases(run: Run, device: str, report: Reporter) -> None:
    """Train whatever is left of `run`. Every rank calls this."""
    left = {phase.name: phase.iterations - iterations_done(run, phase) for phase in run.info.phases}
    if device == "cpu" and Rank.of_this_process().total == 1 and is_worthwhile(run, left):
        with baseline_aside(run, report) as baseline:

            def report_both(*state: Any) -> None:
                report(*state)
                baseline.relay()

            train_learner(run, "teacher", device, report_both)
            baseline.relay(until_finished=True)
    for learner in LEARNERS:
        train_learner(run, learner, device, report)


def train(run: Run, device: str, report: Reporter) -> Run:
    """Train whatever is left of `run`, leading any other ranks, export it, and return it finished."""
    with leading(run, device):
        train_phases(run, device, report)

    graphs = export_graphs(run)
    for name, graph in graphs.items():
        write_whole(run.graph_path(name), graph)
    success = {phase.name: read_checkpoint(run.checkpoint(phase.name))["success"] for phase in run.info.phases}
    write_record(run.folder / CURVES_FILE, Curves(success=success), indent=None)
    digests = {name: hashlib.sha256(graph).hexdigest() for name, graph in graphs.items()}
    finished = replace(run, info=run.info.model_copy(update={"graphs": digests}))
    finished.write_info()
    return finished


@contextmanager
def open_phase(run: Run, index: int, done: int, device: str, report: Reporter) -> Iterator[PhaseRunner]:
    """Yield a runner that is ready to carry on with this phase of `run`, after `done` iterations."""
    phase, settings = run.info.phases[index], run.settings
    learner = learner_settings(phase.learner, settings, phase.iterations, is_refining(phase.learner, phase.starts_from))
    groups = {group for named in learner["obs_groups"].values() for group in named}
    # `done` is in the seed so that a resumed phase does not replay the episodes that it began with.
    entropy = [run.info.seed, index, done, Rank.of_this_process().number]
    task_seed, learner_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
    opened = open_engine(
        phase.engine, run.object_folder, settings, phase.num_envs, settings.episode_steps, device, groups
    )
    with opened as (env, task), _threads(phase):
        task.com_noise = phase.com_noise
        task.generator.manual_seed(task_seed)
        env.reset()
        torch.manual_seed(learner_seed)
        log_dir = run.folder / "tensorboard" / phase.name
        runner = PhaseRunner(
            env, learner, phase.iterations, run.checkpoint(phase.name), log_dir, partial(report, phase)
        )
        if done:
            runner.resume()
        else:
            for name in phase.starts_from:
                runner.start_from(run.checkpoint(name))
        yield runner


@contextmanager
def _threads(phase: Phase) -> Iterator[None]:
    """Share out torch's threads: PPO's actor and critic take half each. Products this small gain little from many."""
    available = torch.get_num_threads()
    torch.set_num_threads(max(1, min(available, MAX_THREADS) // (1 if phase.learner == "students" else 2)))
    try:
        yield
    finally:
        torch.set_num_threads(available)
