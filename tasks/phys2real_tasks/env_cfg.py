"""The scene and the managers of the pushing tasks."""

from dataclasses import MISSING
from typing import Any

import isaaclab.sim as sim_utils
from isaaclab.actuators import ImplicitActuatorCfg
from isaaclab.assets import ArticulationCfg, AssetBaseCfg, RigidObjectCfg
from isaaclab.controllers import DifferentialIKControllerCfg
from isaaclab.envs import ManagerBasedRLEnvCfg, mdp
from isaaclab.managers import (
    ActionTermCfg,
    EventTermCfg,
    ObservationGroupCfg,
    ObservationTermCfg,
    RewardTermCfg,
    TerminationTermCfg,
)
from isaaclab.scene import InteractiveSceneCfg
from isaaclab.utils import configclass
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg, NewtonShapeCfg
from isaaclab_newton.sim.schemas import MujocoRigidBodyCfg, NewtonArticulationCfg
from isaaclab_ov.physics import OvPhysxCfg
from isaaclab_physx.physics import PhysxCfg
from isaaclab_physx.sim.schemas import PhysxArticulationCfg, PhysxRigidBodyCfg
from isaaclab_tasks.utils import PresetCfg, preset

from phys2real.objects.model import ASSETS
from phys2real.robot.fr3 import JOINT_DAMPING, JOINT_STIFFNESS, JOINTS, pushing_posture
from phys2real.task.settings import TaskSettings
from phys2real_tasks import terms

_JOINT_NAMES = [f"fr3_joint{number}" for number in range(1, 8)]


@configclass
class PhysicsPresets(PresetCfg):
    # With MuJoCo's own contacts in place of Newton's, the object rocks and turns twice as far.
    newton_mjwarp = NewtonCfg(
        solver_cfg=MJWarpSolverCfg(
            class_type="phys2real_tasks.physics:NewtonCpuGraphManager",
            njmax=100,
            nconmax=24,
            integrator="implicitfast",
            tolerance=1e-4,
            use_mujoco_contacts=False,
        ),
        # At 50 Hz, twice the default stiffness brings the reference push as near to MuJoCo's as 100 Hz does.
        default_shape_cfg=NewtonShapeCfg(gap=0.002, ke=5e3),
    )
    ovphysx = OvPhysxCfg()
    isaacsim_physx = PhysxCfg()
    default = newton_mjwarp


@configclass
class SceneCfg(InteractiveSceneCfg):
    table = AssetBaseCfg(
        prim_path="{ENV_REGEX_NS}/Table", spawn=sim_utils.UsdFileCfg(usd_path=str(ASSETS / "table.usda"))
    )
    robot = ArticulationCfg(
        prim_path="{ENV_REGEX_NS}/Robot",
        spawn=sim_utils.UsdFileCfg(
            usd_path=str(ASSETS / "franka_fr3_rod.usda"),
            # The real arm compensates its own weight.
            rigid_props=[PhysxRigidBodyCfg(disable_gravity=True), MujocoRigidBodyCfg(gravcomp=1.0)],
            articulation_props=[
                PhysxArticulationCfg(enabled_self_collisions=False),
                NewtonArticulationCfg(self_collision_enabled=False),
            ],
        ),
        init_state=ArticulationCfg.InitialStateCfg(
            joint_pos=dict(zip(_JOINT_NAMES, pushing_posture((0.3, -0.3)).tolist(), strict=True))
        ),
        actuators={
            "arm": ImplicitActuatorCfg(
                joint_names_expr=_JOINT_NAMES,
                stiffness=JOINT_STIFFNESS,
                damping=JOINT_DAMPING,
                armature=0.1,
                joint_effort_limit={name: joint.torque for name, joint in zip(_JOINT_NAMES, JOINTS, strict=True)},
                joint_velocity_limit={name: joint.speed for name, joint in zip(_JOINT_NAMES, JOINTS, strict=True)},
            )
        },
    )
    object = RigidObjectCfg(
        prim_path="{ENV_REGEX_NS}/Object",
        spawn=sim_utils.UsdFileCfg(
            usd_path="",  # `PushEnv` fills it in from `PushEnvCfg.object`
            variants={"colliders": preset(default="pieces", ovphysx="cells", isaacsim_physx="cells")},
        ),
        init_state=RigidObjectCfg.InitialStateCfg(pos=(0.5, 0.2, 0.0)),
    )
    light = AssetBaseCfg(prim_path="/World/light", spawn=sim_utils.DomeLightCfg(intensity=2000.0))


@configclass
class RodActionCfg(ActionTermCfg):
    class_type: Any = "phys2real_tasks.actions:RodAction"
    controller = DifferentialIKControllerCfg(command_type="pose", ik_method="dls")
    drive_lag: float = JOINT_DAMPING / JOINT_STIFFNESS
    """How far the joints trail a moving target [s]."""


@configclass
class ActionsCfg:
    rod = RodActionCfg(asset_name="robot")


@configclass
class _GroupCfg(ObservationGroupCfg):
    values: Any = MISSING


def _group(name: str) -> ObservationGroupCfg:
    return _GroupCfg(values=ObservationTermCfg(func=terms.observation, params={"group": name}))


@configclass
class ObservationsCfg:
    policy = _group("policy")
    com = _group("com")
    true_com = _group("true_com")
    privileged = _group("privileged")
    transition = _group("transition")


def _on_reset(func: Any) -> EventTermCfg:
    return EventTermCfg(func=func, mode="reset")


@configclass
class EventsCfg:
    mass_properties = _on_reset(terms.set_mass_properties)
    friction = preset(
        default=_on_reset("phys2real_tasks.friction:NewtonFriction"),
        ovphysx=_on_reset("phys2real_tasks.friction:set_ovphysx_friction"),
        isaacsim_physx=_on_reset("phys2real_tasks.friction:set_physx_friction"),
    )
    bodies = _on_reset(terms.place_bodies)


@configclass
class RewardsCfg:
    progress = RewardTermCfg(func=terms.reward, weight=1.0, params={"name": "progress"})
    at_goal = RewardTermCfg(func=terms.reward, weight=1.0, params={"name": "at_goal"})
    stay_close = RewardTermCfg(func=terms.reward, weight=1.0, params={"name": "stay_close"})
    keep_room = RewardTermCfg(func=terms.reward, weight=1.0, params={"name": "keep_room"})


@configclass
class TerminationsCfg:
    time_out = TerminationTermCfg(func=mdp.time_out, time_out=True)
    object_lost = TerminationTermCfg(func=terms.object_lost)


@configclass
class PushEnvCfg(ManagerBasedRLEnvCfg):
    object: Any = MISSING
    """An object folder, or the name of a built-in object."""
    task: dict[str, Any] = TaskSettings().model_dump()
    """The fields of `TaskSettings`."""
    com_noise: float = 0.0
    """Deviation of the error in the CoM that the teacher is told [m]: 0 in phase 1, 0.015 in phase 1.5."""
    episode_steps: int = 0
    """Control steps in an episode; 0 for the task's own training length."""

    scene = SceneCfg(num_envs=4096, env_spacing=2.5)
    actions = ActionsCfg()
    observations = ObservationsCfg()
    events = EventsCfg()
    rewards = RewardsCfg()
    terminations = TerminationsCfg()

    def __post_init__(self) -> None:
        self.decimation, self.episode_length_s = 1, 1.0  # `PushEnv` derives both from `task`
        self.sim.dt = 0.02
        self.sim.render_interval = 2
        self.sim.physics = PhysicsPresets()
        # Newton's actuators would run a whole control period at once, with no inverse kinematics in between.
        self.sim.use_newton_actuators = False


@configclass
class TBlockEnvCfg(PushEnvCfg):
    object: Any = "tblock"


@configclass
class HammerEnvCfg(PushEnvCfg):
    object: Any = "hammer"


@configclass
class ObjectEnvCfg(PushEnvCfg):
    """Any object folder, given as `env.object=FOLDER`."""

    object: Any = ""
