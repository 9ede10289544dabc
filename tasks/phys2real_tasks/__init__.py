"""The Isaac Lab extension: the whole Franka FR3 pushes an object, in four manager-based tasks.

Importing this package registers the tasks, and does not import Isaac Lab. Each task is a config class in `env_cfg`, and
all of them run in `env.FrankaPushEnv`. The observations, the rewards, the domain randomisation, and the sensor and
servo models are those of the planar engine. Nothing is downloaded at run time.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import gymnasium as gym


def _agent(function: str, *arguments: str) -> Callable[[], Any]:
    """An entry point that calls this function of `agents.rsl_rl_cfg`, so that Isaac Lab is imported only on use."""

    def load() -> Any:
        return pkgutil.resolve_name(f"{__name__}.agents.rsl_rl_cfg:{function}")(*arguments)

    return load


def register_task(task_id: str, env_cfg_entry_point: str, name: str) -> None:
    """Register an environment config as a task, with all the agents that the built-in tasks have.

    Args:
        task_id: The name that `isaaclab train --task` takes.
        env_cfg_entry_point: A subclass of `env_cfg.PushEnvCfg`, as `module:Class`.
        name: The `NAME` in the names of its log folders, such as `phys2real_NAME_teacher`.
    """
    gym.register(
        id=task_id,
        entry_point=f"{__name__}.env:FrankaPushEnv",
        disable_env_checker=True,
        kwargs={
            "env_cfg_entry_point": env_cfg_entry_point,
            "rsl_rl_cfg_entry_point": _agent("runner_cfg", name, env_cfg_entry_point, "teacher"),
            "rsl_rl_students_cfg_entry_point": _agent("runner_cfg", name, env_cfg_entry_point, "students"),
            "rsl_rl_dr_cfg_entry_point": _agent("runner_cfg", name, env_cfg_entry_point, "dr"),
            "rsl_rl_stock_cfg_entry_point": _agent("stock_runner_cfg", name),
            "sb3_cfg_entry_point": f"{__name__}.agents:sb3_ppo_cfg.yaml",
            "default_agent": "rsl_rl",
        },
    )


for _title in ("TBlock", "Hammer", "Object", "Any"):
    register_task(f"Phys2Real-Push-{_title}-Franka", f"{__name__}.env_cfg:{_title}EnvCfg", _title.lower())
