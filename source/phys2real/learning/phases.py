"""Training one phase of a run with rsl-rl's runner, from wherever the phase last stopped.

The weights are checked for NaN after each iteration, and saved at least every `CHECKPOINT_SECONDS`. SIGTERM or Ctrl-C
saves the last whole iteration. SIGKILL loses at most that many seconds, or one iteration if that takes longer.
"""

import contextlib
import gc
import io
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from torch import Tensor

from phys2real.core.errors import Phys2RealError
from phys2real.core.options import LoggerName
from phys2real.core.processes import MAX_THREADS
from phys2real.learning.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from phys2real.learning.distributed import Rank
from phys2real.learning.logger import PhaseLogger
from phys2real.learning.networks import widened
from phys2real.learning.plan import phase_settings
from phys2real.learning.ppo import MuonPPO
from phys2real.runs.info import Learner, Phase
from phys2real.runs.run import Run
from phys2real.sim.devices import is_out_of_memory
from phys2real.sim.engines import open_engine
from phys2real.sim.environment import PushVecEnv
from phys2real.sim.tracing import tensors_in

CHECKPOINT_SECONDS = 10.0


class TrainingDiverged(Phys2RealError):
    """A NaN or an infinity has appeared in the weights, the losses or the rewards."""


class PhaseRunner(OnPolicyRunner):
    """rsl-rl's runner for one phase. It writes checkpoints atomically, and stops at the first NaN."""

    def __init__(
        self,
        env: VecEnv,
        learner_settings: dict[str, Any],
        run: Run,
        phase: Phase,
        logger: LoggerName,
        on_iteration: Callable[[int, float | None], None],
    ) -> None:
        """Build the algorithm and the logger.

        Args:
            env: The environment, already reset.
            learner_settings: The runner's config, from `plan.phase_settings`.
            run: The run, in whose folder the checkpoint and the log are written.
            phase: The phase to train.
            logger: Where to log.
            on_iteration: Called with the iterations done and the latest success rate, or None until there is one.
        """
        # rsl-rl's own check misses infinities.
        cfg = {**learner_settings, "save_interval": phase.iterations, "check_for_nan": False}
        with contextlib.redirect_stdout(io.StringIO()):
            super().__init__(env, cfg, str(run.folder / "tensorboard" / phase.name), str(env.device))
        self.logger: PhaseLogger = PhaseLogger(self.logger, run, logger, self.alg.save, self._finish_iteration)
        self.iterations_done = 0
        self._iterations = phase.iterations
        self._checkpoint = run.checkpoint(phase.name)
        self._on_iteration = on_iteration
        self._success: list[tuple[int, float]] = []
        self._saved_at = -math.inf
        self._unsaved: dict[str, Any] | None = None

    def _configure_multi_gpu(self) -> None:
        """Use the process group that is already open. rsl-rl would demand NCCL, and open a new one for each phase."""
        rank = Rank.of_this_process()
        self.gpu_global_rank = rank.number
        self.gpu_local_rank = rank.on_this_machine
        self.gpu_world_size = rank.total
        self.is_distributed = rank.total > 1
        described = {"global_rank": rank.number, "local_rank": rank.on_this_machine, "world_size": rank.total}
        self.cfg["multi_gpu"] = described if self.is_distributed else None

    def start_from(self, path: Path, new_features_at: int | None = None) -> None:
        """Load the weights of another phase's checkpoint. One that `export` wrote has no critic.

        If this phase has more input features, they begin at the index `new_features_at`, and have no effect at first.
        """
        content = read_checkpoint(path)
        if new_features_at is not None:
            for name in ("actor", "critic"):
                own = getattr(self.alg, name).state_dict()
                content[f"{name}_state_dict"] = widened(content[f"{name}_state_dict"], own, new_features_at)
        self.alg.load(content, {"actor": True, "critic": "critic_state_dict" in content}, strict=True)

    def resume(self) -> None:
        """Continue from this phase's own checkpoint."""
        content = read_checkpoint(self._checkpoint)
        self.alg.load(content, None, strict=True)
        self.iterations_done = content["iter"]
        self.current_learning_iteration = self.iterations_done
        self.logger.first_iteration = self.iterations_done
        self._success = content["success"]

    def train(self) -> None:
        """Run the remaining iterations. The last whole one is saved, however this ends."""
        # Episodes start at random ages, so that they do not end together. Those first, short ones are not logged.
        self.logger.episodes.skip(int(self.env.max_episode_length) - 1)
        try:
            self.learn(self._iterations - self.iterations_done, init_at_random_ep_len=True)
        finally:
            with contextlib.closing(self.logger):
                self._write_unsaved()

    def _finish_iteration(self, success: float | None, losses: dict[str, float], saved: Checkpoint) -> None:
        """`saved` is a copy on the CPU, so it stays whole if the next update is interrupted or a rank is lost."""
        self._require_finite([*tensors_in(saved), torch.tensor(list(losses.values()))])
        self.iterations_done += 1
        if success is not None:
            self._success.append((self.iterations_done, round(success, 4)))

        progress = {"iter": self.iterations_done, "infos": None, "success": list(self._success)}
        self._unsaved = saved | progress
        if self.iterations_done == self._iterations or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self._write_unsaved()
        self._on_iteration(self.iterations_done, self._success[-1][1] if self._success else None)

    def save(self, path: str, infos: dict[str, Any] | None = None) -> None:
        """Do nothing. rsl-rl's own saves are neither atomic nor checked, so `_finish_iteration` saves instead."""

    def _require_finite(self, tensors: list[Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            kept = "Its last good checkpoint is intact" if self.iterations_done else "Earlier phases are intact"
            raise TrainingDiverged(
                f"Training stopped at a NaN or infinity in iteration {self.iterations_done + 1} of the phase "
                f"{self._checkpoint.stem}. {kept}. Run the command again; if it recurs, start anew with another --seed."
            )

    def _write_unsaved(self) -> None:
        if self._unsaved is not None:
            write_checkpoint(self._checkpoint, self._unsaved)
            self._unsaved = None
            self._saved_at = time.monotonic()


type Reporter = Callable[[Phase, int, float | None], None]
"""A callback that gets a phase, its iterations done and its latest success rate."""


def _report_nothing(phase: Phase, done: int, success: float | None) -> None:
    pass


@dataclass(frozen=True)
class TrainingSession:
    """Where this process trains, and to whom it reports. None of this is stored with the run."""

    device: str = "cpu"
    report: Reporter = _report_nothing
    logger: LoggerName = "tensorboard"
    has_every_core: bool = True
    """False while another process trains beside it."""
    spectate: Callable[[Phase, PushVecEnv], None] | None = None
    """Called with each phase's environment before its first step."""


def iterations_done(run: Run, phase: Phase) -> int:
    """The number of iterations in the phase's checkpoint, or 0 if it has none."""
    path = run.checkpoint(phase.name)
    return read_checkpoint(path)["iter"] if path.exists() else 0


def train_learner(run: Run, learner: Learner, session: TrainingSession) -> None:
    """Train whatever is left of one learner's phases.

    Args:
        run: The run.
        learner: The teacher, the students or the baseline.
        session: The device and the callbacks.
    """
    for index, phase in enumerate(run.info.phases):
        if phase.learner != learner:
            continue
        done = iterations_done(run, phase)
        session.report(phase, done, None)
        if done < phase.iterations:
            with _explaining_lack_of_memory(phase), open_phase(run, index, done, session) as runner:
                runner.train()


@contextmanager
def open_phase(run: Run, index: int, done: int, session: TrainingSession) -> Iterator[PhaseRunner]:
    """Open a phase's engine, and yield a runner with the right weights loaded.

    Args:
        run: The run.
        index: The phase's index in `run.info.phases`.
        done: The iterations that its checkpoint holds; 0 to start it.
        session: The device and the callbacks.
    """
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
    with opened as env, _threads(phase), _garbage_collector_frozen():
        env.task.com_noise = phase.com_noise
        env.task.ages_faster_at_goal |= phase.learner != "students"  # the students must also see idle steps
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
    """The number of the policy's features that it also has without obstacles."""
    added = len(env.task.settings.preset.obstacle_observations)
    return sum(features.size for features in env.layout["policy"][:-added])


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
def _garbage_collector_frozen() -> Iterator[None]:
    """Freeze the objects that exist now. A full garbage collection of them takes as long as two iterations."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _threads(phase: Phase) -> Iterator[None]:
    """Limit torch's threads, since small products gain little from many. PPO's actor and critic get half each."""
    available = torch.get_num_threads()
    torch.set_num_threads(max(1, min(available, MAX_THREADS) // (1 if phase.learner == "students" else 2)))
    try:
        yield
    finally:
        torch.set_num_threads(available)
