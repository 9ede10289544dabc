from .actions import DifferentialRodAction, RodAction
from .commands import GoalCommand
from .events import (
    RandomiseNewtonFriction,
    place_bodies,
    ramp_com_noise,
    randomise_mass_properties,
    randomise_ovphysx_friction,
    randomise_physx_friction,
    randomise_servo,
    randomise_tracker,
)
from .term_cfgs import GoalCommandCfg, GoalRangesCfg, RodActionCfg
from .terminations import object_fell, object_toppled, solver_diverged

__all__ = [
    "DifferentialRodAction",
    "GoalCommand",
    "GoalCommandCfg",
    "GoalRangesCfg",
    "RandomiseNewtonFriction",
    "RodAction",
    "RodActionCfg",
    "object_fell",
    "object_toppled",
    "place_bodies",
    "ramp_com_noise",
    "randomise_mass_properties",
    "randomise_ovphysx_friction",
    "randomise_physx_friction",
    "randomise_servo",
    "randomise_tracker",
    "solver_diverged",
]
