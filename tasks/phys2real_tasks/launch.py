"""Opening the Franka task from Python, for `phys2real train` and `eval`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isaaclab.app import launch_simulation
from isaaclab_rl.rsl_rl import RslRlVecEnvWrapper
from isaaclab_tasks.utils.hydra import resolve_presets

from phys2real.quiet import DEBUG
from phys2real.task.settings import TaskSettings
from phys2real.task.task import PushTask
from phys2real_tasks.env import PushEnv
from phys2real_tasks.env_cfg import PushEnvCfg


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Isaac Lab warns of its seed, its rendering and the arm's fixed base, none of which matters here."""
    logging.disable(logging.NOTSET if DEBUG else logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def franka_cfg(
    object_folder: Path, settings: TaskSettings, num_envs: int, episode_steps: int, device: str
) -> PushEnvCfg:
    """The task on Newton."""
    cfg = resolve_presets(PushEnvCfg())
    cfg.object, cfg.task, cfg.episode_steps = str(object_folder), settings.model_dump(), episode_steps
    cfg.scene.num_envs, cfg.sim.device = num_envs, device
    cfg.sim.logging_level, cfg.sim.save_logs_to_file = "ERROR", False
    return cfg


@contextmanager
def open_franka(cfg: PushEnvCfg) -> Iterator[tuple[RslRlVecEnvWrapper, PushTask]]:
    """Yield the rsl-rl environment and its task."""
    failure = None
    with launch_simulation(cfg, {"device": cfg.sim.device}):
        with _without_warnings():
            env = PushEnv(cfg)
            wrapped = RslRlVecEnvWrapper(env)
        try:
            yield wrapped, env.task
        except Exception as error:
            failure = error  # Isaac Lab prints the traceback of whatever passes through its launcher
        finally:
            env.close()
    if failure is not None:
        raise failure
