"""The Isaac Lab extension. Importing it registers the tasks, and leaves Isaac Lab itself unloaded."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from phys2real.runs.run import Learner


def _agent(object_name: str, learner: Learner) -> Callable[[], Any]:
    def load() -> Any:
        from phys2real_tasks.agents import runner_cfg

        return runner_cfg(object_name, learner)

    return load


for _title in ("TBlock", "Hammer", "Object"):
    gym.register(
        id=f"Phys2Real-Push-{_title}-Franka",
        entry_point=f"{__name__}.env:PushEnv",
        disable_env_checker=True,
        kwargs={
            "env_cfg_entry_point": f"{__name__}.env_cfg:{_title}EnvCfg",
            "rsl_rl_cfg_entry_point": _agent(_title.lower(), "teacher"),
            "rsl_rl_students_cfg_entry_point": _agent(_title.lower(), "students"),
            "rsl_rl_dr_cfg_entry_point": _agent(_title.lower(), "dr"),
            "default_agent": "rsl_rl",
        },
    )
