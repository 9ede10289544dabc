"""The task's manager terms, beside Isaac Lab's own.

The observations and rewards are not here: they are the functions of `phys2real.task`, which both engines use.
"""

from phys2real_tasks.mdp.actions import RodAction, RodActionCfg
from phys2real_tasks.mdp.commands import GoalCommand, GoalCommandCfg, GoalRangesCfg
from phys2real_tasks.mdp.curriculums import ramp_com_noise
from phys2real_tasks.mdp.events import place_bodies, randomise_mass_properties, randomise_servo, randomise_tracker
from phys2real_tasks.mdp.friction import RandomiseNewtonFriction, randomise_ovphysx_friction, randomise_physx_friction
from phys2real_tasks.mdp.terminations import object_fell, object_toppled, solver_diverged

__all__ = [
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
