"""Opening a physics engine by its name: as a training environment, or as a `World` for trials.

- `planar` is the quasi-static kernel of `sim.kernel`. It runs thousands of environments on a CPU.
- `mujoco` is plain MuJoCo with a free pusher, where objects can tip, fall and hit obstacles. It serves only trials.
- `isaaclab` is the whole Franka in Isaac Lab. Its code is the extension in tasks/, found through an entry point.
"""

import ctypes
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import assert_never

import numpy as np
import torch
from scipy.interpolate import make_interp_spline

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.geometry.arrays import Array
from phys2real.objects.model import require_usd
from phys2real.objects.shapes import ObjectSource, load_objects
from phys2real.runs.info import Engine, TrialEngine
from phys2real.sim.environment import PlanarEnv, PushTask, PushVecEnv
from phys2real.sim.servo import PATH_SEGMENTS
from phys2real.sim.world import Motion, PlanarWorld, World, WorldSetup, at_pushing_height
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
        yield PlanarEnv(PushTask(load_objects(objects, num_envs), settings, num_envs, device), episode_steps, groups)
        return
    # The Isaac Lab extension builds on this package, so it is found through its entry point.
    provided = entry_points(group=ENGINE_GROUP, name=engine)
    if not provided:
        raise Phys2RealError(f"The engine {engine} is not registered. Use scripts/run, or install phys2real again.")
    with provided[engine].load()(objects, settings, num_envs, episode_steps, device, groups) as env:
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
        assert first.folder is not None
        require_usd(first.folder)
        # A world needs no terms, so a run that was trained with a user's own is evaluated without importing them.
        plain = {"rewards": {}, "observations": TaskSettings().observations, "frame": "object", "goal_yaw": "exact"}
        bare = settings.model_copy(update=plain)
        count, endless = len(setup.objects), 10**8
        with open_engine(engine, first.folder, bare, count, endless, setup.device, groups=()) as env:
            script = env.task.script = env.task.sampler.draw(count)
            _, _, *drawn = zip(*(only for (only,) in setup.objects), strict=True)
            fields = script.start, script.mass, script.com, script.table_friction, script.rod_friction, script.rod_start
            for field, values in zip(fields, (*drawn, setup.pusher_start[:, :2]), strict=True):
                field[:] = torch.tensor(values)
            yield ScriptedWorld(env)
    else:
        assert_never(engine)


class ScriptedWorld:
    """A training environment as a `World`: its pushers follow given paths, and not a policy's actions.

    A path must last a whole number of the environment's steps.

    Args:
        env: An environment that has not yet been stepped, and whose task has a `script`.
        samples_within_steps: Whether to sample at every physics step, or only at the end of each environment step.
    """

    def __init__(self, env: PushVecEnv, samples_within_steps: bool = True) -> None:
        self._env = env
        self._trail = env.watch() if samples_within_steps else env.watch()[:, -1:]
        self._path = env.task.scripted_path = torch.zeros(env.num_envs, PATH_SEGMENTS + 1, 2, device=env.device)
        self.interval = env.task.settings.period / self._trail.shape[1]
        self.reset()

    def reset(self) -> None:
        self._env.task.seed(0)
        self._env.reset()
        state = self._env.state
        self.pose: Array = state.truth.pose.cpu().numpy().astype(float)[:, None]
        self.pusher: Array = at_pushing_height(state.rod.cpu().numpy().astype(float))
        self._pusher_start = self.pusher[:, :2]
        self._has_failed = np.zeros(len(self.pose), bool)

    def step(self, path: Array) -> Motion:
        samples = self._trail.shape[1]
        path_at = make_interp_spline(np.arange(path.shape[1]), path[..., :2], k=1, axis=1)
        failures: dict[str, np.ndarray] = {}
        trails = []
        for first in range(0, path.shape[1] - 1, samples):
            waypoints = path_at(np.linspace(first, first + samples, PATH_SEGMENTS + 1))
            # The environment restarts an episode that has failed. There the pusher then waits at its start.
            waypoints[self._has_failed] = self._pusher_start[self._has_failed, None]
            self._path.copy_(torch.from_numpy(waypoints))
            *_, extras = self._env.step(self._path.new_zeros(len(path), self._env.num_actions))
            for cause, mask in extras["failures"].items():
                failures[cause] = failures.get(cause, False) | mask.cpu().numpy()
                self._has_failed |= failures[cause]
            trail = self._trail.cpu().numpy().astype(float)
            trail[self._has_failed] = np.hstack([self.pose[:, 0], self.pusher[:, :2]])[self._has_failed, None]
            self.pose, self.pusher = trail[:, -1:, :3], at_pushing_height(trail[:, -1, 3:])
            trails.append(trail)
        whole = np.concatenate(trails, axis=1)
        return Motion(
            whole[:, :, None, :3],
            at_pushing_height(whole[..., 3:]),
            {cause: mask[:, None] for cause, mask in failures.items()},
        )
