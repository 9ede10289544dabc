"""Opening a physics engine by its name: as a training environment, or as a `World` for trials.

- `planar` is the quasi-static kernel of `sim.kernel`. It runs thousands of environments on a CPU, with one object each.
- `mujoco` is plain MuJoCo with a free pusher, where objects can tip, fall and hit obstacles. It serves only trials.
- `isaaclab` is the whole Franka in Isaac Lab. Its code is the extension in tasks/, found through an entry point.
"""

import ctypes
import importlib
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from types import ModuleType
from typing import assert_never

import numpy as np

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.objects.shapes import ObjectSource, load_objects
from phys2real.runs.info import Engine, TrialEngine
from phys2real.sim.environment import PlanarEnv, PushTask, PushVecEnv
from phys2real.sim.servo import PATH_SEGMENTS
from phys2real.sim.world import PlanarWorld, World, WorldSetup
from phys2real.task.settings import TaskSettings
from phys2real.task.terms import GROUPS

ENGINE_GROUP = "phys2real.engines"


def _keep_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the system: faulting them in again can double a step's cost."""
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
    """Open the task as an rsl-rl environment, for training.

    Args:
        engine: The engine's name.
        objects: The objects, which are assigned to the environments in turn.
        settings: The task.
        num_envs: The number of environments.
        episode_steps: The length of an episode, in control steps.
        device: Where the simulation runs, such as "cpu" or "cuda:0".
        groups: The observation groups to compute.
    """
    _keep_freed_memory()
    if engine == "planar":
        task = PushTask(load_objects(objects, num_envs, settings.pusher), settings, num_envs, device)
        yield PlanarEnv(task, episode_steps, groups)
        return
    with _extension(engine).open_engine(objects, settings, num_envs, episode_steps, device, groups) as env:
        yield env


@contextmanager
def open_world(engine: TrialEngine, setup: WorldSetup) -> Iterator[World]:
    """Open the physics of a batch of trials on this engine."""
    _keep_freed_memory()
    settings, first = setup.settings, setup.objects[0][0]
    if engine == "planar":
        if len(setup.objects[0]) > 1:
            raise InputError("The planar engine simulates one object. For several, use --engine mujoco or isaaclab.")
        assert setup.mechanics is not None
        learned = settings.twin.focus.learned_correction
        yield PlanarWorld(
            first.obj,
            settings.pusher.radius,
            setup.mechanics,
            (np.array([only.start for (only,) in setup.objects]), setup.pusher_start[:, :2]),
            settings.period / PATH_SEGMENTS,
            learned.network if learned else None,
            setup.device,
        )
    elif engine == "mujoco":
        from phys2real.sim.mujoco_world import MujocoWorld  # training must not need MuJoCo

        yield MujocoWorld(setup)
    elif engine == "isaaclab":
        with _extension(engine).open_world(setup) as world:
            yield world
    else:
        assert_never(engine)


def _extension(engine: str) -> ModuleType:
    """The module with an extension's `open_engine` and `open_world`.

    The Isaac Lab extension builds on this package, so it is found through its entry point.
    """
    provided = entry_points(group=ENGINE_GROUP, name=engine)
    if not provided:
        raise Phys2RealError(f"The engine {engine} is not registered. Use scripts/run, or install phys2real again.")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Isaac Lab uses an old flag of Warp's
        return importlib.import_module(provided[engine].module)
