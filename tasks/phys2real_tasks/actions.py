"""Driving the rod along the task's path with differential inverse kinematics."""

from typing import TYPE_CHECKING

import torch
from isaaclab.controllers import DifferentialIKController
from isaaclab.managers import ActionTerm
from torch import Tensor

from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.task.action import PATH_SEGMENTS

if TYPE_CHECKING:
    from phys2real_tasks.env import PushEnv
    from phys2real_tasks.env_cfg import RodActionCfg

POINTING_DOWN = (1.0, 0.0, 0.0, 0.0)  # xyzw


class RodAction(ActionTerm):
    """Moves the rod in x and y. Its height and tilt are held at fixed values, never at measured ones, which sink."""

    cfg: "RodActionCfg"
    _env: "PushEnv"

    def __init__(self, cfg: "RodActionCfg", env: "PushEnv") -> None:
        super().__init__(cfg, env)
        self._controller = DifferentialIKController(cfg.controller, self.num_envs, self.device)
        self._jacobian_row = self._asset.body_names.index("rod") - 1  # a fixed base has no row
        self._action = torch.zeros(self.num_envs, 2, device=self.device)
        self._path = torch.zeros(self.num_envs, PATH_SEGMENTS + 1, 2, device=self.device)
        self._command = torch.tensor([0, 0, TIP_CLEARANCE, *POINTING_DOWN], device=self.device).repeat(self.num_envs, 1)
        self._physics_step = 0

    @property
    def action_dim(self) -> int:
        return 2

    @property
    def raw_actions(self) -> Tensor:
        return self._action

    @property
    def processed_actions(self) -> Tensor:
        """Where the rod is to be at the end of the period."""
        return self._path[:, -1]

    def process_actions(self, actions: Tensor) -> None:
        self._action[:] = actions
        self._path[:] = self._env.task.command(actions)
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

        data, rod = self._asset.data, self._env.rod_pose()
        jacobian = data.body_link_jacobian_w.torch[:, self._jacobian_row]
        joint_target = self._controller.compute(rod[:, :3], rod[:, 3:], jacobian, data.joint_pos.torch)
        self._asset.actuators.target_command.set_position_index(value=joint_target)
