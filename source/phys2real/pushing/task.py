"""The state of many pushing episodes, apart from their physics.

An engine owns the bodies and calls, for each control step: `command` to get the rod's path, its own physics,
`advance` with the poses that came of it, `reset` for episodes that ended, and `observe`.
"""

import torch
from torch import Tensor

from phys2real.objects.model import PushObject
from phys2real.pushing.action import Servo, action_to_target, follow
from phys2real.pushing.conditions import Conditions, Sampler
from phys2real.pushing.geometry import pose_error, to_object_frame, within, wrap
from phys2real.pushing.observation import COM_SCALE, FRAME_SIZE, Observer, split_frame
from phys2real.pushing.reward import reward_terms
from phys2real.pushing.settings import SUCCESS_TOLERANCE, TaskSettings

SUCCESS_TAG = "Episode/success"


class PushTask:
    script: Conditions | None = None
    """If set, a reset takes its environment's row from here instead of drawing at random."""

    def __init__(
        self, obj: PushObject, settings: TaskSettings, num_envs: int, device: str, seed: int, com_noise: float = 0.0
    ) -> None:
        """`com_noise` [m] is the deviation of the error, fixed for an episode, in the CoM that the policy is told."""
        self.obj, self.settings, self.com_noise = obj, settings, com_noise
        self.observer = Observer(obj, settings).to(device)
        self.generator = torch.Generator(device).manual_seed(seed)
        self._sampler = Sampler(obj, settings, self.generator)

        self.conditions = self._sampler.draw(num_envs)
        self.object_pose = self.conditions.start.clone()
        """The true pose (n, 3)."""
        self.frame = torch.zeros(num_envs, FRAME_SIZE, device=device)
        """What the robot knows of this step; see `observation`."""
        self.rewards: dict[str, Tensor] = {}
        self._servo = Servo(*torch.zeros(3, num_envs, 2, device=device))
        self._target = torch.zeros(num_envs, 2, device=device)
        self._previous_frame = self.frame.clone()

    def reset(self, ids: Tensor) -> Conditions:
        """Start new episodes, and return the conditions that the engine must now give these environments."""
        fresh = self._sampler.draw(len(ids)) if self.script is None else self.script.rows(ids)
        self.conditions.write(ids, fresh)
        self.object_pose[ids] = fresh.start
        self._servo.rod[ids] = self._servo.set_point[ids] = fresh.rod_start
        self._servo.velocity[ids] = 0.0
        frame = torch.cat([self._add_noise(fresh.start, fresh), fresh.rod_start, fresh.rod_start], dim=-1)
        self.frame[ids] = self._previous_frame[ids] = frame
        return fresh

    def command(self, action: Tensor) -> Tensor:
        """The waypoints (n, PATH_SEGMENTS + 1, 2) of the rod, evenly spaced over the coming period."""
        tracked_pose, rod, _ = split_frame(self.frame)
        self._target = action_to_target(action, tracked_pose, rod, self.settings)
        path, self._servo = follow(
            self._servo, self._target, self.conditions.command_latency, self.conditions.tracking_lag, self.settings
        )
        return path

    def advance(self, object_pose: Tensor, rod: Tensor) -> None:
        """Take in the true object pose (n, 3) and rod position (n, 2) at the end of the period."""
        self.rewards = reward_terms(self.observer, self.object_pose, object_pose, self.conditions.goal, rod)

        motion = object_pose - self.object_pose
        motion[:, 2] = wrap(motion[:, 2])
        stale_pose = object_pose - motion * (self.conditions.pose_latency / self.settings.period)[:, None]
        self._previous_frame = self.frame
        self.frame = torch.cat([self._add_noise(stale_pose, self.conditions), rod, self._target], dim=-1)
        self.object_pose = object_pose.clone()

    def observe(self) -> dict[str, Tensor]:
        """The observation groups, each in new memory, because rsl-rl keeps them across the next step."""
        conditions = self.conditions
        goal_o = to_object_frame(conditions.goal[:, :2], self.object_pose)
        hidden = [
            conditions.support_radius / self.obj.gyration_radius - 1.0,
            conditions.rod_friction - 0.5,
            conditions.table_friction - 0.5,
            (conditions.command_latency + conditions.tracking_lag) / 0.1,
            torch.tanh(goal_o.norm(dim=-1) / 0.03),
            torch.tanh(wrap(conditions.goal[:, 2] - self.object_pose[:, 2]).abs() / 0.35),
        ]
        return {
            "policy": self.observer.state(self.frame, conditions.goal),
            "com": (conditions.com + self.com_noise * conditions.com_error) / COM_SCALE,
            "true_com": conditions.com / COM_SCALE,
            "privileged": torch.stack(hidden, dim=-1),
            "transition": self.observer.transitions(torch.stack([self._previous_frame, self.frame], dim=1))[:, 0],
        }

    def outcome(self, ids: Tensor) -> dict[str, Tensor]:
        """How these episodes stand, for the training log."""
        pose, goal = self.object_pose[ids], self.conditions.goal[ids]
        distance, angle = pose_error(pose, goal)
        return {
            SUCCESS_TAG: within(pose, goal, SUCCESS_TOLERANCE).float(),
            "Episode/position_error": distance,
            "Episode/yaw_error": angle,
        }

    def _add_noise(self, pose: Tensor, conditions: Conditions) -> Tensor:
        deviation = torch.stack([conditions.position_noise, conditions.position_noise, conditions.yaw_noise], dim=-1)
        return pose + deviation * torch.randn(pose.shape, generator=self.generator, device=pose.device)
