"""The Isaac Lab extension. Importing it registers the tasks, and leaves Isaac Lab itself unloaded."""

import pkgutil
from collections.abc import Callable
from typing import Any

import gymnasium as gym


def _agent(function: str, *arguments: str) -> Callable[[], Any]:
    """An entry point that calls this function of `agents.rsl_rl_cfg`, which imports Isaac Lab."""

    def load() -> Any:
        return pkgutil.resolve_name(f"{__name__}.agents.rsl_rl_cfg:{function}")(*arguments)

    return load


def register_task(task_id: str, env_cfg_entry_point: str, name: str) -> None:
    """Register a config, given as `module:Class`, with every agent. `name` goes into the names of its log folders."""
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
