"""The config of the rod's action term."""

from typing import Any

from isaaclab.controllers import DifferentialIKControllerCfg
from isaaclab.managers import ActionTermCfg
from isaaclab.utils import configclass
from isaaclab.utils.string import ResolvableString

from phys2real.objects.fr3 import JOINT_DAMPING, JOINT_STIFFNESS


@configclass
class RodActionCfg(ActionTermCfg):
    class_type: Any = "{DIR}.actions:RodAction"
    controller = DifferentialIKControllerCfg(command_type="pose", ik_method="dls")
    """It takes the closed form's place if it is changed, or if the arm's asset or its place is."""
    drive_lag: float = JOINT_DAMPING / JOINT_STIFFNESS
    """How far the joints trail a moving target [s]."""

    def choose_inverse_kinematics(self, is_usual_arm: bool) -> None:
        """Turn to differential IK for another arm or a changed `controller`, unless the user has chosen a class."""
        usual = RodActionCfg()
        if self.class_type == usual.class_type and not (is_usual_arm and self.controller == usual.controller):
            self.class_type = ResolvableString(f"{__package__}.actions:DifferentialRodAction")
