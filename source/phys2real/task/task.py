"""The state of many pushing episodes, apart from their physics.

An engine owns the bodies and calls, for each control step: `command` to get the rod's path, its own physics,
`advance` with the poses that came of it, `reset` for episodes that ended, and `observe`.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from phys2real.geometry.arrays import columns, join
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import pose_error, wrap
from phys2real.objects.model import PushObject
from phys2real.task.action import Servo, action_to_target, follow
from phys2real.task.conditions import Conditions, Sampler
from phys2real.task.observation import COM_SCALE, FRAME_SIZE, Observer, split_frame
from phys2real.task.outline import squash
from phys2real.task.reward import reward_terms, room_needed, succeeds
from phys2real.task.settings import TaskSettings

SUCCESS_TAG = "Episode/success"
GROUPS = ("policy", "com", "true_com", "privileged", "transition")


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
        self.frame = torch.zeros(FRAME_SIZE, num_envs, device=device).T
        """What the robot knows of this step; see `observation`."""
        self.rewards: dict[str, Tensor] = {}
        self._servo = Servo(*torch.zeros(3, 2, num_envs, device=device).mT)
        self._target = torch.zeros(num_envs, 2, device=device)
        self._previous_frame = self.frame.clone()
        self._room_needed = room_needed(self.observer, self.conditions.goal)
        self._errors = columns(*pose_error(self.object_pose, self.conditions.goal))
        self._stock, self._in_stock = self.conditions, 0

    def reset(self, ids: Tensor) -> Conditions:
        """Start new episodes, and return the conditions that the engine must now give these environments."""
        fresh = self._next_conditions(len(ids)) if self.script is None else self.script.rows(ids)
        self.conditions.write(ids, fresh)
        self._room_needed[ids] = room_needed(self.observer, fresh.goal)
        self._errors[ids] = columns(*pose_error(fresh.start, fresh.goal))
        self.object_pose[ids] = fresh.start
        self._servo.rod[ids] = self._servo.set_point[ids] = fresh.rod_start
        self._servo.velocity[ids] = 0.0
        frame = torch.cat([self._tracked(fresh.start, fresh), fresh.rod_start, fresh.rod_start], dim=-1)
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
        old_errors, self._errors = self._errors, columns(*pose_error(object_pose, self.conditions.goal))
        self.rewards = reward_terms(self.observer, old_errors, self._errors, object_pose, rod, self._room_needed)

        motion = object_pose - self.object_pose
        motion[:, 2] = wrap(motion[:, 2])
        stale_pose = object_pose.addcmul(motion, self.conditions.pose_latency[:, None], value=-self.settings.rate)
        self._previous_frame = self.frame
        self.frame = join(self._tracked(stale_pose, self.conditions), rod, self._target)
        self.object_pose = object_pose.clone()

    def observe(self, groups: Collection[str] = GROUPS) -> dict[str, Tensor]:
        """These observation groups, each in new memory, because rsl-rl keeps them across the next step."""
        conditions = self.conditions
        recipes: dict[str, Callable[[], Tensor]] = {
            "policy": lambda: self.observer.state(self.frame, conditions.goal),
            "com": lambda: conditions.com.add(conditions.com_error, alpha=self.com_noise) / COM_SCALE,
            "true_com": lambda: conditions.com / COM_SCALE,
            "privileged": self._privileged,
            "transition": lambda: self.observer.transitions(torch.stack([self._previous_frame, self.frame], 1))[:, 0],
        }
        return {name: recipes[name]() for name in groups}

    def outcome(self, ids: Tensor) -> dict[str, Tensor]:
        """How these episodes stand, for the training log."""
        distance, angle = self._errors[ids].T
        return {
            SUCCESS_TAG: succeeds(distance, angle),
            "Episode/position_error": distance,
            "Episode/yaw_error": angle,
        }

    def _privileged(self) -> Tensor:
        conditions, (distance, angle) = self.conditions, self._errors.T
        return columns(
            conditions.support_radius / self.obj.gyration_radius - 1.0,
            conditions.rod_friction - 0.5,
            conditions.table_friction - 0.5,
            (conditions.command_latency + conditions.tracking_lag) / 0.1,
            squash(distance, 0.03),
            squash(angle, 0.35),
        )

    def _next_conditions(self, count: int) -> Conditions:
        """A draw costs much the same for few episodes as for many, so one serves a round of all environments."""
        if count > self._in_stock:
            self._stock, self._in_stock = self._sampler.draw(len(self.frame)), len(self.frame)
        self._in_stock -= count
        return self._stock.rows(slice(self._in_stock, self._in_stock + count))

    def _tracked(self, pose: Tensor, conditions: Conditions) -> Tensor:
        if self.script is not None or self.settings.randomisation.has_offset:
            pose = with_offset(pose, conditions.offset)
        deviation = columns(conditions.position_noise, conditions.position_noise, conditions.yaw_noise)
        return pose.addcmul(deviation, torch.randn(3, len(pose), generator=self.generator, device=pose.device).T)
