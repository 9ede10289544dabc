"""rsl-rl's runner for one phase, which saves when it is stopped, survives a kill, and ends at the first NaN."""

import contextlib
import io
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from torch import Tensor

from phys2real.core.errors import Phys2RealError
from phys2real.learning.checkpoint import read_checkpoint, write_checkpoint
from phys2real.learning.logger import Checkpoint, LoggerName, PhaseLogger
from phys2real.learning.mirror import widened
from phys2real.learning.rank import Rank
from phys2real.runs.info import Phase
from phys2real.runs.run import Run
from phys2real.sim.cuda_graphs.trace import tensors_in

CHECKPOINT_SECONDS = 10.0


class TrainingDiverged(Phys2RealError):
    """A NaN or an infinity has appeared."""


class PhaseRunner(OnPolicyRunner):
    def __init__(
        self,
        env: VecEnv,
        learner_settings: dict[str, Any],
        run: Run,
        phase: Phase,
        logger: LoggerName,
        on_iteration: Callable[[int, float | None], None],
    ) -> None:
        """`on_iteration` gets the iterations done and the latest success rate, once there is one."""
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
        """rsl-rl's own would demand NCCL, and open a process group for each phase. One is open already."""
        rank = Rank.of_this_process()
        self.gpu_global_rank = rank.number
        self.gpu_local_rank = rank.on_this_machine
        self.gpu_world_size = rank.total
        self.is_distributed = rank.total > 1
        described = {"global_rank": rank.number, "local_rank": rank.on_this_machine, "world_size": rank.total}
        self.cfg["multi_gpu"] = described if self.is_distributed else None

    def start_from(self, path: Path, new_features_at: int | None = None) -> None:
        """Take the weights in a checkpoint of another phase. One from `export` may have no critic.

        If this phase has more features, those begin at the index `new_features_at`, and have no effect at first.
        """
        content = read_checkpoint(path)
        if new_features_at is not None:
            for name in ("actor", "critic"):
                own = getattr(self.alg, name).state_dict()
                content[f"{name}_state_dict"] = widened(content[f"{name}_state_dict"], own, new_features_at)
        self.alg.load(content, {"actor": True, "critic": "critic_state_dict" in content}, strict=True)

    def resume(self) -> None:
        content = read_checkpoint(self._checkpoint)
        self.alg.load(content, None, strict=True)
        self.iterations_done = content["iter"]
        self.current_learning_iteration = self.iterations_done
        self.logger.first_iteration = self.iterations_done
        self._success = content["success"]

    def train(self) -> None:
        # Episodes start at random ages so that they do not all end together. The first ones say nothing of the policy.
        self.logger.tally.skip(int(self.env.max_episode_length) - 1)
        try:
            self.learn(self._iterations - self.iterations_done, init_at_random_ep_len=True)
        finally:
            with contextlib.closing(self.logger):
                self._write_unsaved()

    def _finish_iteration(self, success: float | None, losses: dict[str, float], saved: Checkpoint) -> None:
        """`saved` is a copy on the CPU. So a stop in the next update, or behind a lost rank, has whole weights."""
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
        """rsl-rl's own saves are neither whole nor checked, so they are turned off. `_finish_iteration` saves."""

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
