"""Logging a training phase to TensorBoard or to Weights & Biases, with one read of the device for each iteration.

rsl-rl's logger reads the device at every step, and prints. Here the episodes' statistics are summed on the device, and
copied to the host together with the losses and the weights when the iteration ends.
"""

import contextlib
import io
import os
from collections import deque
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from rsl_rl.utils.logger import Logger
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.options import LoggerName
from phys2real.learning.checkpoint import Checkpoint
from phys2real.learning.distributed import Rank
from phys2real.runs.run import Run
from phys2real.sim.cuda_graphs import Graphed
from phys2real.sim.environment import SUCCESS_TAG
from phys2real.sim.tracing import tensors_in

RETURN = "return"
LENGTH = "length"
"""The tags of an episode's sum of rewards and of its count of steps."""


class Totals(NamedTuple):
    """Scalar sums over some steps of all environments."""

    rewards: Tensor
    episodes: Tensor
    """The number of episodes that ended."""
    at_endings: dict[str, Tensor]
    """For each tag, the sum over those episodes."""

    def means(self) -> dict[str, float]:
        """For each tag, the mean over the episodes that ended. It is empty if none did."""
        return {tag: float(total / self.episodes) for tag, total in self.at_endings.items() if self.episodes > 0}


class EpisodeStatistics:
    """Sums the returns, the lengths and the final metrics of episodes, without leaving the device."""

    def __init__(self, num_envs: int, device: str) -> None:
        self._returns = torch.zeros(num_envs, device=device)
        self._lengths = torch.zeros(num_envs, device=device)
        self._counts_endings = torch.ones((), dtype=torch.bool, device=device)
        self._totals = Totals(self._returns.new_zeros(()), self._returns.new_zeros(()), {})
        self._steps_to_skip = 0
        self._add = Graphed(self._add_on_device, "the episode statistics", device)

    @property
    def is_skipping(self) -> bool:
        """Whether episodes that end now are left out."""
        return self._steps_to_skip > 0

    def skip(self, steps: int) -> None:
        """Leave out the episodes that end within this many steps."""
        self._steps_to_skip = steps
        self._counts_endings.fill_(not self.is_skipping)

    def add_step(self, rewards: Tensor, dones: Tensor, goal_metrics: dict[str, Tensor]) -> None:
        """Add one step of every environment.

        Args:
            rewards: The rewards (n,).
            dones: Which episodes ended (n,).
            goal_metrics: Metrics (n,) by their tags. Only those of the episodes that ended are counted.
        """
        self._add(rewards, dones, goal_metrics)
        if self.is_skipping:
            self.skip(self._steps_to_skip - 1)

    def take_totals(self) -> Totals:
        """Return the totals since the last call, still on the device, and reset them."""
        taken = tree_map_only(Tensor, Tensor.clone, self._totals)
        with torch.inference_mode():
            torch._foreach_zero_(tensors_in(self._totals))
        return taken

    def _add_on_device(self, rewards: Tensor, dones: Tensor, goal_metrics: dict[str, Tensor]) -> None:
        self._returns.add_(rewards)
        self._lengths.add_(1.0)
        has_ended = dones.bool()
        is_counted = has_ended & self._counts_endings
        totals = self._totals
        totals.rewards.add_(rewards.sum())
        totals.episodes.add_(is_counted.sum())
        for tag, values in (goal_metrics | {RETURN: self._returns, LENGTH: self._lengths}).items():
            if tag not in totals.at_endings:
                totals.at_endings[tag] = values.new_zeros(())
            totals.at_endings[tag].add_(torch.where(is_counted, values, 0.0).sum())
        self._returns.masked_fill_(has_ended, 0.0)
        self._lengths.masked_fill_(has_ended, 0.0)


def copy_to_host(values: Any) -> Any:
    """Copy every tensor among nested values to the CPU, through float32, in a single transfer."""
    tensors = tensors_in(values)
    flat = torch.cat([tensor.detach().flatten().to(tensors[0].device, torch.float32) for tensor in tensors]).cpu()
    parts = iter(flat.split([tensor.numel() for tensor in tensors]))
    return tree_map_only(Tensor, lambda tensor: next(parts).view(tensor.shape).to(tensor.dtype, copy=True), values)


def require_logger(name: LoggerName, folder: Path) -> None:
    """Raise `InputError` if the logger could not start in this run folder. Call this before anything is written."""
    try:
        os.fspath(folder).encode()
    except UnicodeEncodeError:
        raise InputError(f"TensorBoard cannot write to {folder}, which is not UTF-8. Choose another --out.") from None
    if name == "tensorboard":
        return
    if name != "wandb":
        raise InputError(f"Unknown logger {name!r}. Choose tensorboard or wandb.")
    if find_spec("wandb") is None:
        raise InputError("--logger wandb needs that package. Use scripts/run, or install phys2real[wandb].")
    import wandb

    is_online = wandb.setup().settings.mode in ("online", "shared")
    if is_online and not wandb.api.api_key:
        raise InputError("wandb is not logged in. Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline.")


@contextlib.contextmanager
def _environment_defaults(**values: str) -> Iterator[None]:
    """Within the block, set those of these environment variables that the user has not."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


class PhaseLogger(Logger):
    """rsl-rl's logger, which here prints nothing and also logs each episode's final errors."""

    cfg: dict[str, Any]
    writer: Any

    def __init__(
        self,
        stock: Logger,
        run: Run,
        name: LoggerName,
        snapshot: Callable[[], Checkpoint],
        on_iteration: Callable[[float | None, dict[str, float], Checkpoint], None],
    ) -> None:
        """Take the place of the runner's logger.

        Args:
            stock: The logger that rsl-rl's runner made.
            run: The run that is being trained.
            name: Where to write.
            snapshot: Returns the current checkpoint, on the device.
            on_iteration: Called after each iteration with the success rate (None if no episode ended); the losses and
                the sum of the rewards, in which any NaN or infinity shows; and a copy of the checkpoint on the CPU.
        """
        ranks = stock.gpu_world_size > 1, stock.gpu_world_size, Rank.of_this_process().number
        super().__init__(stock.log_dir, stock.cfg, stock.env_cfg, stock.num_envs, *ranks, "cpu")
        self._run = run
        self._name = name
        self._snapshot = snapshot
        self._on_iteration = on_iteration
        self._engine_logs: list[dict[str, Any]] = []
        self.episodes = EpisodeStatistics(stock.num_envs, stock.device)
        self.first_iteration = 0

    def init_logging_writer(self) -> None:
        """Open the writer, on rank 0 only."""
        if self.disable_logs or self.writer is not None:
            return
        if self._name == "tensorboard":
            # `purge_step` hides what a killed process logged after its last checkpoint.
            self.writer = SummaryWriter(self.log_dir, flush_secs=10, purge_step=self.first_iteration)
            return
        import wandb

        project = os.environ.get("WANDB_PROJECT", "phys2real")
        self.cfg = self.cfg | {"logger": {"class_name": "WandbLogWriter", "project_name": project}}
        self.env_cfg = SimpleNamespace(to_dict=self._run.info.task.model_dump)
        folder = os.fspath(Path(self._run.folder).resolve())
        try:
            with _environment_defaults(WANDB_RUN_GROUP=self._run.name, WANDB_DIR=folder, WANDB_SILENT="true"):
                wandb.teardown()  # it reads the environment only when it is set up
                super().init_logging_writer()
        except wandb.errors.Error as error:
            raise Phys2RealError(f"wandb cannot start ({error}). Check the login, or set WANDB_MODE=offline.") from None

    def _store_code_state(self) -> list[str]:
        """Store nothing. rsl-rl would upload the git diff of whichever repository holds the virtualenv."""
        return []

    def process_env_step(self, rewards: Tensor, dones: Tensor, extras: dict[str, Any], *args: Any) -> None:
        """Add a step to the statistics.

        Args:
            rewards: The rewards (n,).
            dones: Which episodes ended (n,).
            extras: The environment's extras, with `goal_metrics` and possibly `log`.
            *args: rsl-rl's intrinsic rewards, which are not used.
        """
        self.episodes.add_step(rewards, dones, extras["goal_metrics"])
        # Isaac Lab's own log has the tags of `goal_metrics` too.
        log = {tag: value for tag, value in extras.get("log", {}).items() if tag not in extras["goal_metrics"]}
        if log and not self.episodes.is_skipping:
            self._engine_logs.append(log)

    def log(self, **report: Any) -> None:
        """Read the iteration's results from the device, write them, and call `on_iteration`."""
        on_device = self.episodes.take_totals(), self._engine_logs, report, self._snapshot()
        totals, engine_logs, report, snapshot = copy_to_host(on_device)
        self._engine_logs = []
        means = totals.means()
        losses = {name: float(loss) for name, loss in report["loss_dict"].items()}
        if self.writer is not None:
            self.ep_extras = [*engine_logs, {tag: mean for tag, mean in means.items() if tag not in (RETURN, LENGTH)}]
        if means:
            self.rewbuffer = deque([means[RETURN]])
            self.lenbuffer = deque([means[LENGTH]])
        with contextlib.redirect_stdout(io.StringIO()):
            super().log(**report | {"loss_dict": losses})
        self._on_iteration(means.get(SUCCESS_TAG), losses | {"rewards": float(totals.rewards)}, snapshot)

    def close(self) -> None:
        """Flush and close the writer. rsl-rl's runner does not do that after a failure."""
        if self.writer is not None:
            self.stop_logging_writer()
            self.writer.close()
