"""The ways in which an episode ends early. With their default limits, no two hold at once."""

from torch import Tensor

from phys2real_tasks.bodies import MAX_DROP, MAX_SPEED, MAX_TILT, has_diverged, has_dropped, is_tilted
from phys2real_tasks.env import PushEnv


def object_toppled(env: PushEnv, max_tilt: float = MAX_TILT) -> Tensor:
    """The object is on the table, and leans by more than `max_tilt` [rad]."""
    return is_tilted(env.scene, max_tilt) & ~has_dropped(env.scene) & ~has_diverged(env.scene)


def object_fell(env: PushEnv, max_drop: float = MAX_DROP) -> Tensor:
    """The object is more than `max_drop` [m] below the table."""
    return has_dropped(env.scene, max_drop) & ~has_diverged(env.scene)


def solver_diverged(env: PushEnv, max_speed: float = MAX_SPEED) -> Tensor:
    """The simulation has given a NaN, or has thrown the object: up, far, or faster than `max_speed` [m/s]."""
    return has_diverged(env.scene, max_speed)
