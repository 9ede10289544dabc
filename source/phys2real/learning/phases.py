"""Training one phase of a run, from wherever it last stopped."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from phys2real.core.errors import Phys2RealError
from phys2real.core.processes import MAX_THREADS
from phys2real.learning.agents import phase_settings
from phys2real.learning.checkpoint import read_checkpoint
from phys2real.learning.logger import LoggerName
from phys2real.learning.ppo import MuonPPO
from phys2real.learning.rank import Rank
from phys2real.learning.runner import PhaseRunner
from phys2real.runs.info import Learner, Phase
from phys2real.runs.run import Run
from phys2real.sim.devices import is_out_of_memory
from phys2real.sim.interface import PushVecEnv
from phys2real.sim.opening import open_engine
from phys2real.task.presets import OBSTACLE_OBSERVATIONS

type Reporter = Callable[[Phase, int, float | None], None]
"""A function that is told a phase, its iterations done and its latest success rate."""


def _report_nothing(phase: Phase, done: int, success: float | None) -> None:
    pass


@dataclass(frozen=True)
class Session:
    """Where this process trains and whom it tells. None of it is stored with the run."""

    device: str = "cpu"
    report: Reporter = _report_nothing
    logger: LoggerName = "tensorboard"
    has_every_core: bool = True
    """False while another process trains beside it."""
    spectate: Callable[[Phase, PushVecEnv], None] | None = None
    """It is given each phase's environment before the first step."""


def iterations_done(run: Run, phase: Phase) -> int:
    path = run.checkpoint(phase.name)
    return read_checkpoint(path)["iter"] if path.exists() else 0


def train_learner(run: Run, learner: Learner, session: Session) -> None:
    """Train whatever is left of this learner's phases."""
    for index, phase in enumerate(run.info.phases):
        if phase.learner != learner:
            continue
        done = iterations_done(run, phase)
        session.report(phase, done, None)
        if done < phase.iterations:
            with _explaining_lack_of_memory(phase), open_phase(run, index, done, session) as runner:
                runner.train()


@contextmanager
def open_phase(run: Run, index: int, done: int, session: Session) -> Iterator[PhaseRunner]:
    """Yield a runner that is ready to carry on with this phase of `run`, after `done` iterations."""
    phase = run.info.phases[index]
    settings = phase.task(run.settings)
    learner = phase_settings(phase, settings)
    groups = {group for named in learner["obs_groups"].values() for group in named}
    # `done` is in the seed so that a resumed phase does not replay the episodes that it began with.
    entropy = [run.info.seed, index, done, Rank.of_this_process().number]
    task_seed, learner_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
    opened = open_engine(
        phase.engine,
        run.training_objects(task_seed),
        settings,
        phase.num_envs,
        settings.episode_steps,
        session.device,
        groups,
    )
    with opened as env, _threads(phase), _libraries_kept_from_the_collector():
        env.task.com_noise = phase.com_noise
        env.task.hurries |= phase.learner != "students"  # students must also learn what idle steps tell
        env.task.seed(task_seed)
        env.reset()
        if session.spectate is not None:
            session.spectate(phase, env)
        torch.manual_seed(learner_seed)
        runner = PhaseRunner(env, learner, run, phase, session.logger, partial(session.report, phase))
        if isinstance(runner.alg, MuonPPO) and not session.has_every_core and len(os.sched_getaffinity(0)) < 4:
            runner.alg.second_core = None
        if done:
            runner.resume()
        else:
            for name in phase.starts_from:
                runner.start_from(
                    run.checkpoint(name), _features_before_obstacles(env) if phase.has_obstacles else None
                )
        yield runner


def _features_before_obstacles(env: PushVecEnv) -> int:
    """How many of the policy's features it also has on a free table."""
    return sum(features.size for features in env.layout["policy"][: -len(OBSTACLE_OBSERVATIONS)])


@contextmanager
def _explaining_lack_of_memory(phase: Phase) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise Phys2RealError(
            f"The phase {phase.name} ran out of memory with {phase.num_envs:,} environments. Run the command again "
            f"with --num-envs {max(1, phase.num_envs // 2)}: it keeps what has been trained."
        ) from None


@contextmanager
def _libraries_kept_from_the_collector() -> Iterator[None]:
    """Each full garbage collection would go through all of their objects again, for as long as two iterations take."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _threads(phase: Phase) -> Iterator[None]:
    """Share out torch's threads: PPO's actor and critic take half each. Products this small gain little from many."""
    available = torch.get_num_threads()
    torch.set_num_threads(max(1, min(available, MAX_THREADS) // (1 if phase.learner == "students" else 2)))
    try:
        yield
    finally:
        torch.set_num_threads(available)
