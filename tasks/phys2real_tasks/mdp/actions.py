"""The action term, which makes the arm follow the pusher's path from the task's servo model.

The pusher is held upright, 3 mm above the table. Those are fixed targets, since feeding back the measured height would
make the arm sink.
"""

import torch
import warp as wp
from isaaclab.controllers import DifferentialIKController
from isaaclab.managers import ActionTerm
from torch import Tensor

from phys2real.geometry.poses import limit_length
from phys2real.objects.fr3 import pushing_posture
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.sim.cuda_graphs import Graphed
from phys2real.sim.servo import PATH_SEGMENTS
from phys2real.task.action import ACTION_SIZE
from phys2real_tasks.env import FrankaPushEnv
from phys2real_tasks.mdp.term_cfgs import RodActionCfg

POINTING_DOWN = (1.0, 0.0, 0.0, 0.0)  # xyzw


def aims_along(path: Tensor, steps: int, lead: float) -> Tensor:
    """Where (steps, n, ...) the arm aims in each physics step, so that it follows a path.

    The path already includes the randomised lag, so the arm aims ahead along it to cancel the joint drives' own lag.

    Args:
        path: (PATH_SEGMENTS + 1, n, ...): evenly timed waypoints.
        steps: The number of physics steps that the path lasts.
        lead: The drives' lag, as a share of the path's duration.
    """
    progress = torch.arange(steps, device=path.device) * PATH_SEGMENTS / steps
    segment = progress.long()
    return torch.lerp(path[segment], path[segment + 1], (progress - segment + lead * PATH_SEGMENTS)[:, None, None])


class RodAction(ActionTerm):
    """Moves the pusher in x and y, with the FR3's closed-form inverse kinematics for a whole control period at once."""

    cfg: RodActionCfg
    _env: FrankaPushEnv

    def __init__(self, cfg: RodActionCfg, env: FrankaPushEnv) -> None:
        super().__init__(cfg, env)
        self._action = torch.zeros(self.num_envs, ACTION_SIZE, device=self.device)
        self._path_end = torch.zeros(self.num_envs, 2, device=self.device)
        self._plan = Graphed(self._plan_period, "the pusher's action", self.device)
        self._targets = torch.empty(0)
        self._physics_step = 0

    @property
    def action_dim(self) -> int:
        return ACTION_SIZE

    @property
    def raw_actions(self) -> Tensor:
        return self._action

    @property
    def processed_actions(self) -> Tensor:
        """Where the pusher (n, 2) is to be at the end of the period [m]."""
        return self._path_end

    def process_actions(self, actions: Tensor) -> None:
        """Plan the targets of the whole control period from the policy's actions (n, 2)."""
        self._env.refresh_bodies()
        self._targets = self._plan(actions)
        self._physics_step = 0

    def apply_actions(self) -> None:
        """Send the joints their targets for the next physics step."""
        if self._physics_step:
            self._env.mark_trail(self._physics_step - 1)
        joint_target = self._joint_target(self._targets[self._physics_step])
        self._asset.actuators.target_command.set_position_index(value=wp.from_torch(joint_target))
        self._physics_step += 1

    def _plan_period(self, actions: Tensor) -> Tensor:
        """The targets (decimation, n, ...) of each physics step, as `_joint_target` takes them."""
        env = self._env
        path = env.task.command(env.read_state(), actions).transpose(0, 1)
        self._action.copy_(actions)
        self._path_end.copy_(path[-1])
        return self._targets_for(aims_along(path, env.cfg.decimation, self.cfg.drive_lag / env.step_dt))

    def _targets_for(self, aims: Tensor) -> Tensor:
        """Joint angles (..., 7) that put the pusher at the points (..., 2), limited to the workspace's radius."""
        return pushing_posture(limit_length(aims, self._env.task.settings.workspace.outer), self._env.flange_height)

    def _joint_target(self, target: Tensor) -> Tensor:
        return target


class DifferentialRodAction(RodAction):
    """The action for another arm or another base pose, by Isaac Lab's differential IK. It is far slower on a GPU."""

    def __init__(self, cfg: RodActionCfg, env: FrankaPushEnv) -> None:
        super().__init__(cfg, env)
        self._controller = DifferentialIKController(cfg.controller, self.num_envs, self.device)
        self._rod = self._asset.body_names.index("rod")
        self._command = torch.tensor([0, 0, TIP_CLEARANCE, *POINTING_DOWN], device=self.device).repeat(self.num_envs, 1)

    def _targets_for(self, aims: Tensor) -> Tensor:
        return aims

    def _joint_target(self, target: Tensor) -> Tensor:
        self._command[:, :2] = target
        self._controller.set_command(self._command)
        data = self._asset.data
        pose_w = data.body_link_pose_w.torch[:, self._rod]
        jacobian = data.body_link_jacobian_w.torch[:, self._rod - 1]  # a fixed base has no row
        position = pose_w[:, :3] - self._env.scene.env_origins
        return self._controller.compute(position, pose_w[:, 3:], jacobian, data.joint_pos.torch)
