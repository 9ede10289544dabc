"""The configs of the action term and of the goal's command term. They are apart from the terms, which load USD."""

from typing import Any

import isaaclab.sim as sim_utils
from isaaclab.controllers import DifferentialIKControllerCfg
from isaaclab.managers import ActionTermCfg, CommandTermCfg
from isaaclab.markers import VisualizationMarkersCfg
from isaaclab.utils import configclass
from isaaclab.utils.string import ResolvableString

from phys2real.objects.fr3 import JOINT_DAMPING, JOINT_STIFFNESS
from phys2real.task.settings import Area


@configclass
class RodActionCfg(ActionTermCfg):
    """The config of the pusher's action."""

    class_type: Any = "{DIR}.actions:RodAction"
    controller = DifferentialIKControllerCfg(command_type="pose", ik_method="dls")
    """Used instead of the closed form if it is changed, or if the arm's asset or base pose is changed."""
    drive_lag: float = JOINT_DAMPING / JOINT_STIFFNESS
    """The time by which the joints lag a moving target [s]."""

    def choose_inverse_kinematics(self, is_usual_arm: bool) -> None:
        """Switch to differential IK for another arm or a changed `controller`, unless `class_type` was changed."""
        usual = RodActionCfg()
        if self.class_type == usual.class_type and not (is_usual_arm and self.controller == usual.controller):
            self.class_type = ResolvableString(f"{__package__}.actions:DifferentialRodAction")


MARKER_HEIGHT = 0.002
"""How far above the table the middle of the goal's marker is [m]."""


@configclass
class GoalRangesCfg:
    """Uniform ranges [m, rad]. One that is None spans the workspace, less `env.task.goal_margin`."""

    reach: tuple[float, float] | None = None
    """The distance from the robot's base."""
    bearing: tuple[float, float] | None = None
    """The angle about the base, from +x towards +y."""
    yaw: tuple[float, float] = Area().yaw


@configclass
class GoalCommandCfg(CommandTermCfg):
    """The config of the goal, which is shown as a green outline."""

    class_type: Any = "{DIR}.commands:GoalCommand"
    resampling_time_range: tuple[float, float] = (1e9, 1e9)
    """By default a goal lasts for its whole episode."""
    debug_vis: bool = True
    ranges: GoalRangesCfg = GoalRangesCfg()
    markers: VisualizationMarkersCfg = VisualizationMarkersCfg(
        prim_path="/Visuals/Command/goal",
        markers={
            "edge": sim_utils.CuboidCfg(
                size=(1.0, 0.004, 2 * MARKER_HEIGHT),
                visual_material=sim_utils.PreviewSurfaceCfg(diffuse_color=(0.0, 0.62, 0.45)),
            )
        },
    )
    """Isaac Lab's own frame markers would be downloaded."""
