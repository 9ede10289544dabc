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


for _title in ("TBlock", "Hammer", "Object"):
    gym.register(
        id=f"Phys2Real-Push-{_title}-Franka",
        entry_point=f"{__name__}.env:PushEnv",
        disable_env_checker=True,
        kwargs={
            "env_cfg_entry_point": f"{__name__}.env_cfg:{_title}EnvCfg",
            "rsl_rl_cfg_entry_point": _agent("runner_cfg", _title.lower(), "teacher"),
            "rsl_rl_students_cfg_entry_point": _agent("runner_cfg", _title.lower(), "students"),
            "rsl_rl_dr_cfg_entry_point": _agent("runner_cfg", _title.lower(), "dr"),
            "rsl_rl_stock_cfg_entry_point": _agent("stock_runner_cfg", _title.lower()),
            "sb3_cfg_entry_point": f"{__name__}.agents:sb3_ppo_cfg.yaml",
            "default_agent": "rsl_rl",
        },
    )
