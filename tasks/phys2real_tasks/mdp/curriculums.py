"""Making the task harder as training goes on."""

from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from phys2real_tasks.env import PushEnv


def ramp_com_noise(env: "PushEnv", env_ids: Tensor, final: float, first_step: int, last_step: int) -> float:
    """Raise the error in the centre of mass that the teacher is told, from `env.com_noise` to `final` [m].

    It rises on a straight line between two counts of control steps, so one training covers phases 1 and 1.5.
    It is never lowered.
    """
    progress = (env.common_step_counter - first_step) / max(last_step - first_step, 1)
    rise = max(final - env.cfg.com_noise, 0.0)
    env.task.com_noise = env.cfg.com_noise + rise * min(max(progress, 0.0), 1.0)
    return env.task.com_noise
