"""Opening either engine behind the same interface."""

import ctypes
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

from phys2real.core.errors import Phys2RealError
from phys2real.objects.shapes import ObjectSource, load_objects
from phys2real.runs.info import Engine
from phys2real.sim.environment import PlanarEnv, PushTask, PushVecEnv
from phys2real.task.settings import TaskSettings
from phys2real.task.terms import GROUPS

ENGINE_GROUP = "phys2real.engines"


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
