"""The configs of the pushing tasks: the scene, the managers' terms, and one small subclass for each task.

Isaac Lab builds configs before Kit starts, so this module must load neither USD nor SciPy. In a config of your own,
import them only inside functions.
"""

from dataclasses import MISSING
from typing import Any

import isaaclab.sim as sim_utils
from isaaclab.actuators import ImplicitActuatorCfg
from isaaclab.assets import ArticulationCfg, AssetBaseCfg, RigidObjectCfg
from isaaclab.envs import ManagerBasedRLEnvCfg
from isaaclab.envs.mdp import time_out
from isaaclab.envs.utils.video_recorder_cfg import VideoRecorderCfg
from isaaclab.managers import (
    CurriculumTermCfg,
    EventTermCfg,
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

from phys2real.objects.fr3 import JOINT_DAMPING, JOINT_STIFFNESS, JOINTS, pushing_posture
from phys2real.objects.model import ASSETS
from phys2real.objects.shapes import ANY
from phys2real.task.settings import GENERAL_TASK, TaskSettings
from phys2real.task.terms import observation_terms, reward_terms
from phys2real_tasks import mdp
from phys2real_tasks.settings import FRANKA_ASSET, OWN_VIDEO_SOURCE, randomisation_params, task_dict
from phys2real_tasks.terms import GroupCfg, RewardsCfg

_TASK = TaskSettings()
_OBSERVATIONS = observation_terms(_TASK)
_GENERAL_OBSERVATIONS = observation_terms(GENERAL_TASK)
_JOINT_NAMES = [f"fr3_joint{number}" for number in range(1, 8)]


@configclass
class PhysicsPresets(PresetCfg):
    """The back ends that `physics=NAME` selects. Only Newton has been run; the PhysX configs are untested."""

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
    """The table, the FR3 with its pusher, and the object."""

    table = AssetBaseCfg(
        prim_path="{ENV_REGEX_NS}/Table", spawn=sim_utils.UsdFileCfg(usd_path=str(ASSETS / "table.usda"))
    )
    robot = ArticulationCfg(
        prim_path="{ENV_REGEX_NS}/Robot",
        spawn=sim_utils.UsdFileCfg(
            usd_path=str(FRANKA_ASSET),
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
            usd_path="",  # `FrankaPushEnv` fills it in from `PushEnvCfg.object`
            # With large colliders PhysX turns the object the wrong way, so it gets them cut into 5 cm cells.
            variants={"colliders": preset(default="pieces", ovphysx="cells", isaacsim_physx="cells")},
        ),
        init_state=RigidObjectCfg.InitialStateCfg(pos=(0.5, 0.2, 0.0)),
    )
    light = AssetBaseCfg(prim_path="/World/light", spawn=sim_utils.DomeLightCfg(intensity=2000.0))


@configclass
class ActionsCfg:
    """The action: the pusher's next move in the table's plane."""

    rod = mdp.RodActionCfg(asset_name="robot")


@configclass
class CommandsCfg:
    """The goal pose."""

    goal = mdp.GoalCommandCfg()


@configclass
class ObservationsCfg:
    """Each group has an attribute for each of its terms, named as the function in `phys2real.task`."""

    policy = GroupCfg.of(_OBSERVATIONS["policy"])
    com = GroupCfg.of(_OBSERVATIONS["com"])
    true_com = GroupCfg.of(_OBSERVATIONS["true_com"])
    privileged = GroupCfg.of(_OBSERVATIONS["privileged"])
    transition = GroupCfg.of(_OBSERVATIONS["transition"])


def _on_reset(func: Any, params: dict[str, Any]) -> EventTermCfg:
    return EventTermCfg(func=func, mode="reset", params=params)


def _events(task: TaskSettings) -> dict[str, Any]:
    """The events that draw this task's episodes, by their names in `EventsCfg`."""
    mass = randomisation_params("mass_properties", task) | {"com_region": None}
    friction = randomisation_params("friction", task)
    return {
        "mass_properties": _on_reset(mdp.randomise_mass_properties, mass),
        "friction": preset(
            default=_on_reset(mdp.RandomiseNewtonFriction, friction),
            ovphysx=_on_reset(mdp.randomise_ovphysx_friction, friction),
            isaacsim_physx=_on_reset(mdp.randomise_physx_friction, friction),
        ),
        "tracker": _on_reset(mdp.randomise_tracker, randomisation_params("tracker", task)),
        "servo": _on_reset(mdp.randomise_servo, randomisation_params("servo", task)),
        "bodies": _on_reset(mdp.place_bodies, task.starts.model_dump() | {"near_start_share": task.near_start_share}),
    }


_EVENTS = _events(_TASK)


@configclass
class EventsCfg:
    """The domain randomisation and the placement of the bodies, at each reset."""

    mass_properties = _EVENTS["mass_properties"]
    friction = _EVENTS["friction"]
    tracker = _EVENTS["tracker"]
    servo = _EVENTS["servo"]
    bodies = _EVENTS["bodies"]


@configclass
class TerminationsCfg:
    """What ends an episode. `eval` reports a failed trial under the name of its termination."""

    time_out = TerminationTermCfg(func=time_out, time_out=True)
    toppled = TerminationTermCfg(func=mdp.object_toppled)
    fell = TerminationTermCfg(func=mdp.object_fell)
    solver = TerminationTermCfg(func=mdp.solver_diverged)


@configclass
class CurriculumCfg:
    """The noise on the teacher's CoM input. It is off by default."""

    com_noise = CurriculumTermCfg(func=mdp.ramp_com_noise, params={"final": 0.0, "first_step": 1500, "last_step": 2000})
    """With `final` at 0.015, the teacher's 180 iterations of 12 steps end in phase 1.5."""


@configclass
class PushEnvCfg(ManagerBasedRLEnvCfg):
    """The base of every task's config, with the paper's preset. A subclass names the object."""

    object: Any = MISSING
    """An object folder, or the name of a built-in object; a list of those; or `any`, for generated shapes."""
    outline: Any = ""
    """`FrankaPushEnv` puts a digest of each folder's outline here, which `phys2real export` checks."""
    shape_count: int = 256
    """The most shapes to generate; further environments share them. Each adds 0.1 s or more to the start."""
    shape_seed: int = 0
    """The seed of the generated shapes. They also depend on `task.variety.size`."""
    task_file: str = ""
    """A task file, as `phys2real train --task` takes it. Overrides of `task` go on top of it."""
    task: dict[str, Any] = task_dict(_TASK)
    """The fields of `TaskSettings`, but for the rewards and observations, which are below."""
    com_noise: float = 0.0
    """The standard deviation of the error in the teacher's CoM input [m]: 0 in phase 1, 0.015 in phase 1.5."""
    episode_steps: int = 0
    """The control steps in an episode; 0 for the task's own training length."""

    scene = SceneCfg(num_envs=4096, env_spacing=2.5)
    actions = ActionsCfg()
    commands = CommandsCfg()
    observations = ObservationsCfg()
    events = EventsCfg()
    rewards = RewardsCfg.of(reward_terms(_TASK))
    terminations = TerminationsCfg()
    curriculum = CurriculumCfg()

    def __post_init__(self) -> None:
        # `FrankaPushEnv` derives these two from `task`.
        self.decimation = 1
        self.episode_length_s = 1.0
        self.sim.dt = 0.02
        self.sim.render_interval = 2
        self.sim.physics = PhysicsPresets()
        # Newton's actuators would run a whole control period at once, with no inverse kinematics in between.
        self.sim.use_newton_actuators = False
        # It records only once `--video` has given it a folder.
        self.video_recorders = [VideoRecorderCfg(source=OWN_VIDEO_SOURCE, video_length=50, video_interval=2000)]

    def default_task(self) -> TaskSettings:
        """The task that this class's terms were built from. Overrides and a task file are applied on top of it."""
        return _TASK


@configclass
class TBlockEnvCfg(PushEnvCfg):
    """The paper's T-block."""

    object: Any = "tblock"


@configclass
class HammerEnvCfg(PushEnvCfg):
    """The paper's hammer."""

    object: Any = "hammer"


@configclass
class ObjectEnvCfg(PushEnvCfg):
    """Any object folder, given as `env.object=FOLDER`."""

    object: Any = ""


_GENERAL_GOAL = mdp.GoalCommandCfg(ranges=mdp.GoalRangesCfg(**GENERAL_TASK.goals.model_dump()))


@configclass
class AnyEnvCfg(PushEnvCfg):
    """One policy for many objects, with the general preset: generated shapes, or `env.object='["A","B"]'`.

    The objects are dealt to the environments in turn. Unlike in the planar engine, every environment has the same
    pusher and workspace, so `task.variety.pusher_radius` has no effect.

    Newton supports a collider at a few points only. A round shape whose CoM is within millimetres of its edge can
    therefore topple untouched, which ends its episode. One of 256 generated shapes did.
    """

    object: Any = ANY
    task: dict[str, Any] = task_dict(GENERAL_TASK)
    commands = CommandsCfg(goal=_GENERAL_GOAL)  # type: ignore[call-arg]
    observations = ObservationsCfg(**{name: GroupCfg.of(terms) for name, terms in _GENERAL_OBSERVATIONS.items()})
    events = EventsCfg(**_events(GENERAL_TASK))
    rewards = RewardsCfg.of(reward_terms(GENERAL_TASK))

    def default_task(self) -> TaskSettings:
        """The general preset's task."""
        return GENERAL_TASK
