"""The terminations that end an episode early. With the default limits, at most one holds in an environment."""

from typing import TYPE_CHECKING

from torch import Tensor

from phys2real_tasks.bodies import MAX_DROP, MAX_SPEED, MAX_TILT, Bodies

if TYPE_CHECKING:
    from phys2real_tasks.env import FrankaPushEnv


def object_toppled(env: "FrankaPushEnv", max_tilt: float = MAX_TILT) -> Tensor:
    """The object is on the table, and leans by more than `max_tilt` [rad]."""
    return env.replay(Bodies.has_toppled, env.bodies, max_tilt)


def object_fell(env: "FrankaPushEnv", max_drop: float = MAX_DROP) -> Tensor:
    """The object is more than `max_drop` [m] below the table."""
    return env.replay(Bodies.has_fallen, env.bodies, max_drop)


def solver_diverged(env: "FrankaPushEnv", max_speed: float = MAX_SPEED) -> Tensor:
    """The simulation has given a NaN, or has thrown the object: up, far, or faster than `max_speed` [m/s]."""
    return env.replay(Bodies.has_diverged, env.bodies, max_speed)
