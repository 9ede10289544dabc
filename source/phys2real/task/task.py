"""Many pushing episodes, apart from their physics: their conditions, the tracker and the servo.

An engine owns the bodies. In each control step it calls `command` for the rod's path, moves the bodies, and calls
`state` with their poses; for episodes that have ended, it sets new conditions and calls `restart`. All of that keeps
to fixed shapes and buffers, and never waits for the device.
"""

import torch
from torch import Tensor

from phys2real.dynamics.servo import ServoState, follow
from phys2real.geometry.arrays import columns, join
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import within, wrap
from phys2real.objects.model import PushObject
from phys2real.task.action import action_to_target
from phys2real.task.conditions import Conditions
from phys2real.task.sampling import Sampler
from phys2real.task.scene import FRAME_SIZE, Frame
from phys2real.task.settings import TaskSettings
from phys2real.task.state import Hidden, State, Truth

SUCCESS_TAG = "Episode/success"


class PushTask:
    script: Conditions | None = None
    """If this is set, each table starts its episodes with its row from here, in place of a random draw."""

    def __init__(
        self, obj: PushObject, settings: TaskSettings, num_envs: int, device: str, seed: int = 0, com_noise: float = 0.0
    ) -> None:
        """`com_noise` [m] is the deviation of the error, fixed for an episode, in the CoM that the policy is told."""

        def buffer(width: int) -> Tensor:
            return torch.zeros(width, num_envs, device=device).T  # in the layout of `columns`

        self.obj = obj
        self.settings = settings
        self.com_noise = com_noise
        self.num_envs = num_envs
        self._episode_generator = torch.Generator(device)
        self._noise_generator = torch.Generator(device)
        self.sampler = Sampler(obj, settings, self._episode_generator)
        self.scene = self.sampler.scene

        self._is_first = torch.ones(num_envs, dtype=torch.bool, device=device)
        self._previous_pose = buffer(3)
        self._previous_frame = buffer(FRAME_SIZE)
        self._target = buffer(2)
        self._servo = ServoState(buffer(2), buffer(2), buffer(2))
        self._pose_noise = buffer(3)
        self.seed(seed)
        self.conditions = self.sampler.draw(num_envs)

    def seed(self, seed: int) -> None:
        """Decide the episodes to come, and the tracker's noise, which does not depend on when episodes end."""
        self._episode_generator.manual_seed(seed)
        self._noise_generator.manual_seed(seed + 2**31)
        self._draw_noise()

    def restart(self, chosen: Tensor) -> None:
        """Forget the past of the tables in the mask `chosen` (n,). Their bodies are at rest at a new start."""
        self._is_first |= chosen

    def state(self, pose: Tensor, rod: Tensor, conditions: Conditions | None = None) -> State:
        """The state that the true object poses (n, 3) and rod positions (n, 2) make. Asking changes nothing.

        It reads the task's buffers, so it holds until the next `command` or `restart`. An engine in which others may
        change the bodies gives the `conditions` that it has measured.
        """
        conditions = conditions or self.conditions
        is_first = self._is_first[:, None]
        previous_pose = torch.where(is_first, pose, self._previous_pose)
        last_target = torch.where(is_first, rod, self._target)
        frame = join(self._tracked(pose, previous_pose), rod, last_target)
        told_com = conditions.com + self.com_noise * conditions.com_error
        truth = Truth(self.scene, pose, rod, previous_pose, conditions)
        hidden = Hidden(truth, self._previous_frame, self._is_first)
        return State(self.scene, self.settings, frame, conditions.goal, told_com, hidden)

    def command(self, state: State, action: Tensor) -> Tensor:
        """Begin the next control step, and return the rod's evenly timed waypoints (n, PATH_SEGMENTS + 1, 2) for it."""
        at_rest = ServoState(state.rod, state.rod, torch.zeros_like(state.rod))
        is_first = self._is_first[:, None]
        servo = ServoState(*(torch.where(is_first, *pair) for pair in zip(at_rest, self._servo, strict=True)))
        self._target.copy_(action_to_target(action, self.scene, state))
        path, servo = follow(
            servo,
            self._target,
            self.conditions.command_latency,
            self.conditions.tracking_lag,
            self.settings.period,
            self.settings.max_step,
        )
        for stored, new in zip(self._servo, servo, strict=True):
            stored.copy_(new)
        self._previous_pose.copy_(state.truth.pose)
        self._previous_frame.copy_(join(*state.frame))
        self._is_first.zero_()
        self._draw_noise()
        return path

    @property
    def previous_placement(self) -> tuple[Tensor, Tensor]:
        """The true pose (n, 3) and the rod (n, 2) at the last `command`."""
        return self._previous_pose, Frame.split(self._previous_frame).pusher

    def _tracked(self, pose: Tensor, previous_pose: Tensor) -> Tensor:
        """What the tracker reports: a pose that is late, offset and noisy."""
        conditions = self.conditions
        x, y, yaw = (pose - previous_pose).unbind(dim=-1)
        velocity = columns(x, y, wrap(yaw)) * self.settings.rate
        late = pose - velocity * conditions.pose_latency[:, None]
        deviation = columns(conditions.position_noise, conditions.position_noise, conditions.yaw_noise)
        return with_offset(late, conditions.offset) + deviation * self._pose_noise

    def _draw_noise(self) -> None:
        self._pose_noise.T.normal_(generator=self._noise_generator)


def standing(state: State) -> dict[str, Tensor]:
    """How each episode (n,) stands, under the tags of the training log."""
    return {
        SUCCESS_TAG: within(state.truth.pose, state.goal, state.settings.tolerances.success).float(),
        "Episode/position_error": state.truth.goal_distance,
        "Episode/yaw_error": state.truth.turn.abs(),
    }
