from .actions import DifferentialRodAction, RodAction
from .actions_cfg import RodActionCfg
from .commands import GoalCommand
from .commands_cfg import GoalCommandCfg, GoalRangesCfg
from .curriculums import ramp_com_noise
from .events import place_bodies, randomise_mass_properties, randomise_servo, randomise_tracker
from .friction import RandomiseNewtonFriction, randomise_ovphysx_friction, randomise_physx_friction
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
