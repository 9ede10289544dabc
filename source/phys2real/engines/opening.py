"""Choosing a device, and opening either engine behind the same interface."""

import ctypes
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from rsl_rl.env import VecEnv

from phys2real.engines.planar import PlanarEnv
from phys2real.errors import InputError
from phys2real.objects.model import load_object
from phys2real.runs.run import Engine
from phys2real.task.settings import TaskSettings
from phys2real.task.task import GROUPS, PushTask


def choose_device(request: Literal["auto", "cpu", "cuda"], gpu: int = 0) -> str:
    """With CUDA, the machine's GPU of this number becomes the current one."""
    if request == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        if gpu >= (count := torch.cuda.device_count()):
            raise InputError(f"There are more ranks than GPUs ({count}). Give torchrun --nproc-per-node gpu.")
        torch.cuda.set_device(gpu)
        return f"cuda:{gpu}"
    if request == "cuda":
        raise InputError("CUDA was asked for but is not usable here. Use --device cpu, or see `phys2real doctor`.")
    return "cpu"


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again at every step can double its cost."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)  # the most that it allows


@contextmanager
def open_engine(
    engine: Engine,
    object_folder: Path,
    settings: TaskSettings,
    num_envs: int,
    episode_steps: int,
    device: str,
    groups: Collection[str] = GROUPS,
) -> Iterator[tuple[VecEnv, PushTask]]:
    """Yield an rsl-rl environment and the task inside it. Seed the task's generator, then `reset()`, before use.

    The planar engine computes only the observation `groups`.
    """
    _keep_freed_memory()
    if engine == "planar":
        task = PushTask(load_object(object_folder), settings, num_envs, device, seed=0)
        yield PlanarEnv(task, episode_steps, groups), task
    else:
        from phys2real_tasks.launch import franka_cfg, open_franka  # seconds of imports that only it needs

        with open_franka(franka_cfg(object_folder, settings, num_envs, episode_steps, device)) as opened:
            yield opened
