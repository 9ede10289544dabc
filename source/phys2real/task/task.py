"""Many pushing episodes, apart from their physics: their conditions, the tracker and the servo.

An engine owns the bodies. In each control step it calls `command` for the rod's path, moves the bodies, and calls
`state` with their poses; for episodes that have ended, it sets new conditions and calls `restart`. All of that keeps
to fixed shapes and buffers, and never waits for the device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from phys2real.geometry.arrays import join
from phys2real.geometry.poses import is_tolerated
from phys2real.objects.model import PushObject
from phys2real.sim.servo import ServoState, follow
from phys2real.task.action import action_to_target
from phys2real.task.sampling import Sampler
from phys2real.task.scene import FRAME_SIZE, Frame
from phys2real.task.settings import TaskSettings
from phys2real.task.state import Conditions, Memory, SimulatedState, State

SUCCESS_TAG = "Episode/success"


class PushTask:
    script: Conditions | None = None
    """If this is set, each table starts its episodes with its row from here, in place of a random draw.

    It takes effect at the next reset of all tables.
    """

    def __init__(
        self,
        objects: PushObject | Sequence[PushObject],
        settings: TaskSettings,
        num_envs: int,
        device: str,
        seed: int = 0,
        com_noise: float = 0.0,
    ) -> None:
        """Several `objects` are dealt out to the tables in turn.

        `com_noise` [m] is the deviation of the error, fixed for an episode, in the CoM that the policy is told.
        """

        def buffer(width: int) -> Tensor:
            return torch.zeros(width, num_envs, device=device).T  # in the layout of `columns`

        dealt = [objects] if isinstance(objects, PushObject) else list(objects)
        if len(dealt) > 1 or settings.variety is not None:
            dealt = [dealt[table % len(dealt)] for table in range(num_envs)]
        self.objects = dealt
        """The object on each table, or one that is on them all."""
        self.settings = settings
        self._com_noise = torch.zeros((), device=device)
        self.com_noise = com_noise
        self.hurries = settings.variety is not None
        """Whether a planar episode ages faster at its goal. Set it before the first step."""
        self.num_envs = num_envs
        self._episode_generator = torch.Generator(device)
        self._noise_generator = torch.Generator(device)
        self.sampler = Sampler(dealt, settings, self._episode_generator)
        self.scene = self.sampler.scene

        self._memory = Memory(
            is_first=torch.ones(num_envs, dtype=torch.bool, device=device),
            previous_pose=buffer(3),
            previous_frame=buffer(FRAME_SIZE),
            target=buffer(2),
            pose_noise=buffer(3),
        )
        self._servo = ServoState(buffer(2), buffer(2), buffer(2))
        self.seed(seed)
        self.conditions = self.sampler.draw(num_envs)

    @property
    def obj(self) -> PushObject:
        """The object on the first table."""
        return self.objects[0]

    @property
    def com_noise(self) -> float:
        """The deviation of the error in the CoM that the policy is told [m]. A recorded step follows its changes."""
        return self._com_noise_on_host

    @com_noise.setter
    def com_noise(self, deviation: float) -> None:
        self._com_noise_on_host = deviation
        self._com_noise.fill_(deviation)

    def seed(self, seed: int) -> None:
        """Decide the episodes to come, and the tracker's noise, which does not depend on when episodes end."""
        self._episode_generator.manual_seed(seed)
        self._noise_generator.manual_seed(seed + 2**31)
        self._draw_noise()

    def restart(self, chosen: Tensor) -> None:
        """Forget the past of the tables in the mask `chosen` (n,). Their bodies are at rest at a new start."""
        self._memory.is_first.logical_or_(chosen)

    def state(self, pose: Tensor, rod: Tensor, conditions: Conditions | None = None) -> State:
        """The state that the true object poses (n, 3) and rod positions (n, 2) make. Asking changes nothing.

        It reads the task's buffers, so it holds until the next `command` or `restart`. An engine in which others may
        change the bodies gives the `conditions` that it has measured.
        """
        return SimulatedState(
            self.scene, self.settings, pose, rod, conditions or self.conditions, self._memory, self._com_noise
        )

    def command(self, state: State, action: Tensor) -> Tensor:
        """Begin the next control step, and return the rod's evenly timed waypoints (n, PATH_SEGMENTS + 1, 2) for it."""
        at_rest = ServoState(state.rod, state.rod, torch.zeros_like(state.rod))
        is_first = self._memory.is_first[:, None]
        servo = ServoState(*(torch.where(is_first, *pair) for pair in zip(at_rest, self._servo, strict=True)))
        self._memory.target.copy_(action_to_target(action, self.scene, state))
        path, servo = follow(
            servo,
            self._memory.target,
            self.conditions.command_latency,
            self.conditions.tracking_lag,
            self.settings.period,
            self.settings.max_step,
        )
        for stored, new in zip(self._servo, servo, strict=True):
            stored.copy_(new)
        self._memory.previous_pose.copy_(state.truth.pose)
        self._memory.previous_frame.copy_(join(*state.frame))
        self._memory.is_first.zero_()
        self._draw_noise()
        return path

    @property
    def previous_placement(self) -> tuple[Tensor, Tensor]:
        """The true pose (n, 3) and the rod (n, 2) at the last `command`."""
        return self._memory.previous_pose, Frame.split(self._memory.previous_frame).pusher

    def _draw_noise(self) -> None:
        self._memory.pose_noise.T.normal_(generator=self._noise_generator)


def standing(state: State) -> dict[str, Tensor]:
    """How each episode (n,) stands, under the tags of the training log."""
    distance = state.truth.goal_distance
    angle = state.truth.goal_angle
    return {
        SUCCESS_TAG: is_tolerated(distance, angle, state.settings.tolerances.success).float(),
        "Episode/position_error": distance,
        "Episode/yaw_error": angle,
    }
