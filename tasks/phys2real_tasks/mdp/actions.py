"""Driving the rod along the task's path with differential inverse kinematics."""

from typing import Any

import torch
from isaaclab.controllers import DifferentialIKController, DifferentialIKControllerCfg
from isaaclab.managers import ActionTerm, ActionTermCfg
from isaaclab.utils import configclass
from torch import Tensor

from phys2real.dynamics.servo import PATH_SEGMENTS
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.robot.fr3 import JOINT_DAMPING, JOINT_STIFFNESS
from phys2real.task.action import ACTION_SIZE
from phys2real_tasks.bodies import rod_pose
from phys2real_tasks.env import PushEnv

POINTING_DOWN = (1.0, 0.0, 0.0, 0.0)  # xyzw


class RodAction(ActionTerm):
    """Moves the rod in x and y. Its height and tilt are held at fixed values, never at measured ones, which sink."""

    cfg: "RodActionCfg"
    _env: PushEnv

    def __init__(self, cfg: "RodActionCfg", env: PushEnv) -> None:
        super().__init__(cfg, env)
        self._controller = DifferentialIKController(cfg.controller, self.num_envs, self.device)
        self._jacobian_row = self._asset.body_names.index("rod") - 1  # a fixed base has no row
        self._action = torch.zeros(self.num_envs, ACTION_SIZE, device=self.device)
        self._path = torch.zeros(self.num_envs, PATH_SEGMENTS + 1, 2, device=self.device)
        self._command = torch.tensor([0, 0, TIP_CLEARANCE, *POINTING_DOWN], device=self.device).repeat(self.num_envs, 1)
        self._physics_step = 0

    @property
    def action_dim(self) -> int:
        return ACTION_SIZE

    @property
    def raw_actions(self) -> Tensor:
        return self._action

    @property
    def processed_actions(self) -> Tensor:
        """Where the rod is to be at the end of the period."""
        return self._path[:, -1]

    def process_actions(self, actions: Tensor) -> None:
        self._action[:] = actions
        self._path[:] = self._env.task.command(self._env.state, actions)
        self._physics_step = 0

    def apply_actions(self) -> None:
        progress = PATH_SEGMENTS * self._physics_step / self._env.cfg.decimation
        segment = int(progress)
        self._physics_step += 1
        # The path already holds the randomised lag. Aiming ahead along it cancels the joint drives' own.
        ahead = self.cfg.drive_lag * PATH_SEGMENTS / self._env.step_dt
        self._command[:, :2] = torch.lerp(
            self._path[:, segment], self._path[:, segment + 1], progress - segment + ahead
        )
        self._controller.set_command(self._command)

        data = self._asset.data
        rod = rod_pose(self._env.scene)
        jacobian = data.body_link_jacobian_w.torch[:, self._jacobian_row]
        joint_target = self._controller.compute(rod[:, :3], rod[:, 3:], jacobian, data.joint_pos.torch)
        self._asset.actuators.target_command.set_position_index(value=joint_target)


@configclass
class RodActionCfg(ActionTermCfg):
    class_type: Any = RodAction
    controller = DifferentialIKControllerCfg(command_type="pose", ik_method="dls")
    drive_lag: float = JOINT_DAMPING / JOINT_STIFFNESS
    """How far the joints trail a moving target [s]."""
