"""rsl-rl's logger, writing to TensorBoard or to Weights & Biases, and printing nothing."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import torch
from rsl_rl.utils.logger import Logger
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from phys2real.errors import InputError, Phys2RealError
from phys2real.learning.rank import Rank
from phys2real.runs.run import Run
from phys2real.task.task import SUCCESS_TAG

type LoggerName = Literal["tensorboard", "wandb"]

WANDB_PROJECT = "phys2real"


def require_logger(name: LoggerName, folder: Path) -> None:
    """Refuse, before anything is written, a logger that could not start in the run's folder."""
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
    """It also logs how episodes stood when they ended, and tells `on_iteration` their success rate.

    With that go the losses and the sum of the rewards, in which any NaN or infinity shows.
    """

    cfg: dict[str, Any]
    writer: Any

    def __init__(
        self,
        stock: Logger,
        run: Run,
        name: LoggerName,
        on_iteration: Callable[[float | None, dict[str, float]], None],
    ) -> None:
        """`stock` is the logger that rsl-rl's runner made, which this one replaces."""
        ranks = stock.gpu_world_size > 1, stock.gpu_world_size, Rank.of_this_process().number
        super().__init__(stock.log_dir, stock.cfg, stock.env_cfg, stock.num_envs, *ranks, stock.device)
        self._run = run
        self._name = name
        self._on_iteration = on_iteration
        self._endings: list[dict[str, Tensor]] = []
        self.first_iteration = 0
        self.cut_short_steps = 0
        """For how many more steps the episodes that end are left out, because they began at a random age."""

    def init_logging_writer(self) -> None:
        if self.disable_logs or self.writer is not None:
            return
        if self._name == "tensorboard":
            # `purge_step` hides what a killed process logged after its last checkpoint.
            self.writer = SummaryWriter(self.log_dir, flush_secs=10, purge_step=self.first_iteration)
            return
        import wandb

        project = os.environ.get("WANDB_PROJECT", WANDB_PROJECT)
        self.cfg = self.cfg | {"logger": {"class_name": "WandbLogWriter", "project_name": project}}
        self.env_cfg = SimpleNamespace(to_dict=self._run.settings.model_dump)
        folder = os.fspath(Path(self._run.folder).resolve())
        try:
            with _environment_defaults(WANDB_RUN_GROUP=self._run.name, WANDB_DIR=folder, WANDB_SILENT="true"):
                wandb.teardown()  # it reads the environment only when it is set up
                super().init_logging_writer()
        except wandb.errors.Error as error:
            raise Phys2RealError(f"wandb cannot start ({error}). Check the login, or set WANDB_MODE=offline.") from None

    def _store_code_state(self) -> list[str]:
        """rsl-rl's own would copy, and upload, the git diff of whichever repository holds the virtual environment."""
        return []

    def process_env_step(self, rewards: Tensor, dones: Tensor, extras: dict[str, Any], *args: Any) -> None:
        is_cut_short = self.cut_short_steps > 0
        self.cut_short_steps -= is_cut_short
        ended = dones.bool() & (not is_cut_short)
        sums = {tag: torch.where(ended, values, 0.0).sum() for tag, values in extras["standing"].items()}
        self._endings.append(sums | {"episodes": ended.sum(), "rewards": rewards.sum()})
        # Isaac Lab's own log has these tags too.
        log = {tag: value for tag, value in extras.get("log", {}).items() if tag not in sums}
        super().process_env_step(rewards, dones, {"log": log} if log and not is_cut_short else {}, *args)
        if is_cut_short:
            self.rewbuffer.clear()
            self.lenbuffer.clear()

    def log(self, **report: Any) -> None:
        totals = {tag: torch.stack([step[tag] for step in self._endings]).sum().item() for tag in self._endings[0]}
        self._endings.clear()
        episodes = totals.pop("episodes")
        checked = report["loss_dict"] | {"rewards": totals.pop("rewards")}
        means = {tag: total / episodes for tag, total in totals.items()} if episodes else {}
        if self.writer is not None:
            self.ep_extras.append(means.copy())
        with contextlib.redirect_stdout(io.StringIO()):
            super().log(**report)
        self._on_iteration(means.get(SUCCESS_TAG), checked)

    def close(self) -> None:
        """Flush and close the writer, also after a failure, which rsl-rl's runner does not."""
        if self.writer is not None:
            self.stop_logging_writer()
            self.writer.close()
