"""Choosing a device, and opening either engine behind the same interface."""

import ctypes
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Literal

import torch

from phys2real.engines.interface import PushVecEnv
from phys2real.engines.planar import PlanarEnv
from phys2real.errors import InputError, Phys2RealError
from phys2real.objects.sources import ObjectSource, load_objects
from phys2real.runs.info import Engine
from phys2real.task.settings import TaskSettings
from phys2real.task.task import PushTask
from phys2real.task.terms import GROUPS

ENGINE_GROUP = "phys2real.engines"

type DeviceRequest = Literal["auto", "cpu", "cuda"]


def choose_device(request: DeviceRequest, gpu: int = 0) -> str:
    """torch's name of the device. With CUDA, the machine's GPU of the number `gpu` becomes the current one."""
    if request not in ("auto", "cpu", "cuda"):
        raise InputError(f"Unknown device {request!r}. Choose auto, cpu or cuda.")
    if request == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        count = torch.cuda.device_count()
        if gpu >= count:
            raise InputError(f"There are more ranks than GPUs ({count}). Give torchrun --nproc-per-node gpu.")
        torch.cuda.set_device(gpu)
        return f"cuda:{gpu}"
    if request == "cuda":
        raise InputError("CUDA was asked for but is not usable here. Use --device cpu, or see `phys2real doctor`.")
    return "cpu"


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again at every step can double its cost."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold = -1
        mmap_threshold = -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)  # the most that it allows


@contextmanager
def open_engine(
    engine: Engine,
    objects: ObjectSource,
    settings: TaskSettings,
    num_envs: int,
    episode_steps: int,
    device: str,
    groups: Collection[str] = GROUPS,
) -> Iterator[PushVecEnv]:
    """Yield the task on this engine, with only the observation `groups`."""
    _keep_freed_memory()
    if engine == "planar":
        yield PlanarEnv(PushTask(load_objects(objects, num_envs), settings, num_envs, device), episode_steps, groups)
        return
    # The Isaac Lab extension builds on this package, so it is found through its entry point.
    provided = entry_points(group=ENGINE_GROUP, name=engine)
    if not provided:
        raise Phys2RealError(f"The engine {engine} is not registered. Use scripts/run, or install phys2real again.")
    with provided[engine].load()(objects, settings, num_envs, episode_steps, device, groups) as env:
        yield env
