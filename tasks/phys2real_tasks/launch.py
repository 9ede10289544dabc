"""The engine `isaaclab`: opening the Franka from Python, as a task for `train` and as a world for `eval`."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from isaaclab.app import launch_simulation
from isaaclab.sim import SimulationContext
from isaaclab_rl.rsl_rl import RslRlVecEnvWrapper
from isaaclab_tasks.utils.hydra import resolve_presets
from tensordict import TensorDict
from torch import Tensor

from phys2real.core.processes import DEBUG
from phys2real.objects.shapes import ANY, GeneratedShapes, ObjectSource
from phys2real.sim.environment import PushVecEnv
from phys2real.sim.world import WorldSetup
from phys2real.task.settings import TaskSettings, Variety
from phys2real.task.state import State
from phys2real.task.terms import GROUPS, FeatureLayout
from phys2real_tasks.env import FrankaPushEnv
from phys2real_tasks.env_cfg import PushEnvCfg
from phys2real_tasks.settings import use_settings
from phys2real_tasks.world import FrankaWorld


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Isaac Lab warns of its seed, its rendering and the arm's fixed base, none of which matters here."""
    logging.disable(logging.NOTSET if DEBUG else logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class FrankaVecEnv(RslRlVecEnvWrapper, PushVecEnv):
    """Isaac Lab's wrapper for rsl-rl, extended to the interface that the planar engine has."""

    def __init__(self, env: FrankaPushEnv) -> None:
        self.task = env.task
        super().__init__(env)

    @property
    def state(self) -> State:
        return self.unwrapped.state

    def read_state(self) -> State:
        return self.unwrapped.read_state()

    @property
    def layout(self) -> FeatureLayout:
        return self.unwrapped.layout

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        obs, reward, dones, extras = super().step(actions)
        terminations = self.unwrapped.termination_manager
        causes = [name for name in terminations.active_terms if not terminations.get_term_cfg(name).time_out]
        failures = {name: terminations.get_term(name).clone() for name in causes}
        return obs, reward, dones, extras | {"goal_metrics": self.unwrapped.goal_metrics, "failures": failures}


def franka_cfg(
    objects: ObjectSource,
    settings: TaskSettings,
    num_envs: int,
    episode_steps: int,
    device: str,
    groups: Collection[str] = GROUPS,
) -> PushEnvCfg:
    """The config of a task on Newton.

    Args:
        objects: An object folder, several of them, or generated shapes.
        settings: The task.
        num_envs: The number of environments.
        episode_steps: The length of an episode, in control steps.
        device: Where the simulation runs.
        groups: The observation groups to compute.
    """
    cfg = _newton_cfg(device)
    use_settings(cfg, settings)
    for group in set(GROUPS) - set(groups):
        setattr(cfg.observations, group, None)
    _use_objects(cfg, objects)
    cfg.episode_steps = episode_steps
    cfg.curriculum = None  # type: ignore[assignment]  # the phase sets the noise
    cfg.scene.num_envs = num_envs
    return cfg


def _newton_cfg(device: str) -> PushEnvCfg:
    cfg = resolve_presets(PushEnvCfg())
    cfg.sim.device = device
    cfg.sim.logging_level = "ERROR"
    cfg.sim.save_logs_to_file = False
    return cfg


def _use_objects(cfg: PushEnvCfg, objects: ObjectSource) -> None:
    if isinstance(objects, GeneratedShapes):
        cfg.object = ANY
        cfg.shape_seed = objects.seed
        cfg.task["variety"] = Variety(size=objects.sizes).model_dump()
    else:
        cfg.object = str(objects) if isinstance(objects, Path) else [str(folder) for folder in objects]


@contextmanager
def _launched[Built](cfg: PushEnvCfg, build: Callable[[ExitStack], Built]) -> Iterator[Built]:
    """Start the simulator, and yield what `build` makes in it. `build` registers its clean-up with the stack."""
    failure = None
    with launch_simulation(cfg, {"device": cfg.sim.device}), ExitStack() as cleanup:
        try:
            with _without_warnings():
                built = build(cleanup)
            yield built
        except Exception as error:
            failure = error  # Isaac Lab prints the traceback of whatever passes through its launcher
    if failure is not None:
        raise failure


def open_franka(cfg: PushEnvCfg) -> AbstractContextManager[FrankaVecEnv]:
    """Start the simulator, and yield the environment of this config."""
    return _launched(cfg, lambda cleanup: FrankaVecEnv(cleanup.enter_context(closing(FrankaPushEnv(cfg)))))


def open_engine(*arguments: Any) -> AbstractContextManager[FrankaVecEnv]:
    """The entry point of the engine `isaaclab`, which takes the arguments of `franka_cfg`."""
    return open_franka(franka_cfg(*arguments))


def open_world(setup: WorldSetup) -> AbstractContextManager[FrankaWorld]:
    """Start the simulator, and yield the world of a batch of trials."""
    cfg = _newton_cfg(setup.device)

    def build(cleanup: ExitStack) -> FrankaWorld:
        cleanup.callback(SimulationContext.clear_instance)
        return FrankaWorld(cfg, setup)

    return _launched(cfg, build)
