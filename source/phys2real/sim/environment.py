"""The batched training environment: `PushTask`, which both training engines share, and `PlanarEnv` on the kernel.

`PushTask` holds everything about n episodes except the physics: their randomised conditions, and the state of the
sensor model and the servo model. In each control step an engine calls `command` for the pusher's path, moves the
bodies, and calls `state` with their poses. For episodes that have ended, it sets new conditions and calls `restart`.

All of that uses fixed shapes and buffers and never synchronises with the device, so a CUDA graph can capture it. For
that reason a latency is at most one control period here: the delay buffer is the previous step's pose. Trials use the
same formulas through `sim.rollout`, with no such limit on the tracker's latency.
"""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from phys2real.geometry.arrays import join
from phys2real.geometry.poses import is_tolerated
from phys2real.objects.model import PushObject
from phys2real.sim.cuda_graphs import Graphed
from phys2real.sim.kernel import push
from phys2real.sim.sensors import SensorModel, measured_pose
from phys2real.sim.servo import PATH_SEGMENTS, ServoModel, ServoState, follow
from phys2real.task.action import ACTION_SIZE, action_to_target
from phys2real.task.sampling import Sampler
from phys2real.task.scene import FRAME_SIZE, Frame, Scene
from phys2real.task.settings import TaskSettings
from phys2real.task.state import Conditions, State, Truth
from phys2real.task.terms import (
    GROUPS,
    FeatureLayout,
    Features,
    observation_terms,
    observe,
    reward_terms,
    termination_terms,
    total_reward,
)
from phys2real.task.twin import PredictedMotion, ResidualNetwork

SUCCESS_TAG = "Episode/success"


def sensor_model(conditions: Conditions) -> SensorModel:
    """The tracker's errors in these episodes, as tensors."""
    return SensorModel(conditions.position_noise, conditions.yaw_noise, conditions.pose_latency, conditions.offset)


def servo_model(conditions: Conditions, settings: TaskSettings) -> ServoModel:
    """The servo's parameters in these episodes, as tensors."""
    return ServoModel(conditions.command_latency, conditions.tracking_lag, settings.max_step)


@dataclass(frozen=True)
class StepBuffers:
    """The tensors that carry over from one control step to the next. They are overwritten in place."""

    is_first: Tensor
    """(n,): whether this is the episode's first step. If so, the next three fields are stale."""
    previous_pose: Tensor
    """(n, 3): the object's true pose at the step before."""
    previous_frame: Tensor
    """(n, 7): the tracked pose, the pusher and its target at the step before, as in `Frame`."""
    target: Tensor
    """(n, 2): the target that was sent at the step before [m]."""
    pose_noise: Tensor
    """(n, 3): standard normal, for this step's tracked pose."""


class SimulatedState(State):
    """The `State` of simulated episodes, whose tracked pose comes from the sensor model.

    Args:
        scene: The objects, the pushers and the workspaces.
        settings: The task.
        pose: (n, 3): the objects' true poses, in the robot's base frame.
        rod: (n, 2): the pushers' positions [m].
        conditions: Each episode's goal and physical parameters.
        memory: What the previous control step left.
        com_noise: (): the standard deviation of the error in the centre of mass that the policy is told [m].
    """

    def __init__(
        self,
        scene: Scene,
        settings: TaskSettings,
        pose: Tensor,
        rod: Tensor,
        conditions: Conditions,
        memory: StepBuffers,
        com_noise: Tensor,
    ) -> None:
        super().__init__(scene, settings, rod, conditions.goal)
        self._memory = memory
        self._com_noise = com_noise
        self._is_first = memory.is_first[:, None]
        previous_pose = torch.where(self._is_first, pose, memory.previous_pose)
        self._truth = Truth(scene, pose, rod, previous_pose, conditions, self._has_equal_yaws)

    @property
    def truth(self) -> Truth:
        return self._truth

    @cached_property
    def frame(self) -> Frame:
        conditions = self.truth.conditions
        periods_late = conditions.pose_latency * self.settings.rate
        poses = self.truth.pose, self.truth.previous_pose
        tracked = measured_pose(*poses, periods_late, sensor_model(conditions), self._memory.pose_noise)
        return Frame(tracked, self.rod, torch.where(self._is_first, self.rod, self._memory.target))

    @property
    def com(self) -> Tensor:
        if self._given_com is not None:
            return self._given_com
        return self.truth.conditions.com + self._com_noise * self.truth.conditions.com_error

    @property
    def last_two_frames(self) -> Tensor:
        frame = join(*self.frame)
        return torch.stack([torch.where(self._is_first, frame, self._memory.previous_frame), frame], dim=1)


class PushTask:
    """The conditions, the sensor model and the servo model of n training episodes. An engine adds the physics.

    Args:
        objects: One object, or several that are assigned to the environments in turn.
        settings: The task, with the ranges of the domain randomisation.
        num_envs: The number of environments.
        device: Where the tensors live, such as "cpu" or "cuda:0".
        seed: Decides the episodes and the tracker's noise.
        com_noise: The standard deviation of the error in the centre of mass (CoM) that the policy is told [m]. The
            error is fixed for an episode.
    """

    script: Conditions | None = None
    """If this is set, each environment starts its episodes with its row from here, in place of a random draw.

    It takes effect at the next reset of all environments.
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
        def buffer(width: int) -> Tensor:
            return torch.zeros(width, num_envs, device=device).T  # in the layout of `columns`

        dealt = [objects] if isinstance(objects, PushObject) else list(objects)
        if len(dealt) > 1 or settings.variety is not None or settings.corridors is not None:
            dealt = [dealt[index % len(dealt)] for index in range(num_envs)]
        self.objects = dealt
        """The object of each environment, or a single one that they all share."""
        self.settings = settings
        self._com_noise = torch.zeros((), device=device)
        self.com_noise = com_noise
        self.ages_faster_at_goal = settings.variety is not None
        """Whether time runs `AGEING_AT_GOAL` times as fast for a planar episode at its goal. Set it before any step."""
        self.num_envs = num_envs
        self._episode_generator = torch.Generator(device)
        self._noise_generator = torch.Generator(device)
        self.sampler = Sampler(dealt, settings, self._episode_generator)
        self.scene = self.sampler.scene

        self._memory = StepBuffers(
            is_first=torch.ones(num_envs, dtype=torch.bool, device=device),
            previous_pose=buffer(3),
            previous_frame=buffer(FRAME_SIZE),
            target=buffer(2),
            pose_noise=buffer(3),
        )
        self._servo = ServoState(buffer(2), buffer(2), buffer(2))
        self._waypoint_times = torch.linspace(0.0, settings.period, PATH_SEGMENTS + 1, device=device)
        self.seed(seed)
        self.conditions = self.sampler.draw(num_envs)

    @property
    def obj(self) -> PushObject:
        """The object of the first environment."""
        return self.objects[0]

    @property
    def com_noise(self) -> float:
        """The standard deviation of the error in the CoM that the policy is told [m]. It may change after capture."""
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
        """Clear the history of the environments in the mask `chosen` (n,), whose bodies now rest at a new start."""
        self._memory.is_first.logical_or_(chosen)

    def state(self, pose: Tensor, rod: Tensor, conditions: Conditions | None = None) -> State:
        """The state for these true poses. Calling this changes nothing.

        The result reads the task's buffers, so it is valid until the next `command` or `restart`.

        Args:
            pose: (n, 3): the objects' true poses, in the robot's base frame.
            rod: (n, 2): the pushers' positions [m].
            conditions: The conditions as an engine has measured them, if a user's code may have changed its bodies.
        """
        return SimulatedState(
            self.scene, self.settings, pose, rod, conditions or self.conditions, self._memory, self._com_noise
        )

    def command(self, state: State, action: Tensor) -> Tensor:
        """Begin the next control step, and return the pusher's evenly timed waypoints (n, PATH_SEGMENTS + 1, 2)."""
        at_rest = ServoState(state.rod, state.rod, torch.zeros_like(state.rod))
        is_first = self._memory.is_first[:, None]
        servo = ServoState(*(torch.where(is_first, *pair) for pair in zip(at_rest, self._servo, strict=True)))
        self._memory.target.copy_(action_to_target(action, self.scene, state))
        model = servo_model(self.conditions, self.settings)
        path, servo = follow(servo, self._memory.target, model, self.settings.period, self._waypoint_times)
        for stored, new in zip(self._servo, servo, strict=True):
            stored.copy_(new)
        self._memory.previous_pose.copy_(state.truth.pose)
        self._memory.previous_frame.copy_(join(*state.frame))
        self._memory.is_first.zero_()
        self._draw_noise()
        return path

    @property
    def previous_placement(self) -> tuple[Tensor, Tensor]:
        """The true pose (n, 3) and the pusher's position (n, 2) at the last `command`."""
        return self._memory.previous_pose, Frame.split(self._memory.previous_frame).pusher

    def _draw_noise(self) -> None:
        self._memory.pose_noise.T.normal_(generator=self._noise_generator)


def goal_metrics(state: State) -> dict[str, Tensor]:
    """Each episode's success, position error [m] and yaw error [rad], each (n,), by their tags in the training log."""
    distance = state.truth.goal_distance
    angle = state.truth.goal_angle
    return {
        SUCCESS_TAG: is_tolerated(distance, angle, state.settings.tolerances.success).float(),
        "Episode/position_error": distance,
        "Episode/yaw_error": angle,
    }


class PushVecEnv(VecEnv):
    """An rsl-rl environment of the pushing task. Seed its task, then `reset`, before use.

    Beside rsl-rl's own keys, a step's extras hold `goal_metrics`, measured before any reset, and `failures`, a mask
    (n,) for each cause that ends an episode early.
    """

    task: PushTask

    @property
    @abstractmethod
    def state(self) -> State:
        """The present state, until the next step or reset."""

    @abstractmethod
    def read_state(self) -> State:
        """The present state, computed anew from fixed buffers. Use this one inside a CUDA graph."""

    @property
    @abstractmethod
    def layout(self) -> FeatureLayout:
        """Which term each observed feature comes from."""

    @abstractmethod
    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        """Start a new episode in every environment."""


AGEING_AT_GOAL = 4
"""With `ages_faster_at_goal`, a step at the goal counts as this many, so that few samples go to standing still."""


class PlanarEnv(PushVecEnv):
    """The pushing task on the planar kernel. An episode ends at its time limit, or by a termination term.

    A step resets episodes through a mask, so it launches the same kernels however many have ended.

    Args:
        task: The episodes' conditions, sensors and servos.
        episode_steps: The time limit, in control steps.
        groups: The observation groups to compute.
    """

    num_actions = ACTION_SIZE

    def __init__(self, task: PushTask, episode_steps: int, groups: Collection[str] = GROUPS) -> None:
        self.task = task
        self.cfg = task.settings
        self.num_envs = task.num_envs
        self.device = task.scene.outline.device
        self.max_episode_length = episode_steps
        self.graphed_step = Graphed(self._step, "the planar step", self.device)
        self._ages = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        self._rewards = reward_terms(task.settings)
        self._terminations = termination_terms(task.settings)
        self._groups = {name: terms for name, terms in observation_terms(task.settings).items() if name in groups}
        self._pose = task.conditions.start.clone()
        self._rod = task.conditions.rod_start.clone()
        self._everyone = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        self._upcoming = task.sampler.draw(self.num_envs)
        self._steps_since_drawing = 0
        self._state: State | None = None
        self._network = None
        if learned := task.settings.twin.focus.learned_correction:
            self._network = ResidualNetwork(*map(self._pose.new_tensor, learned.network))
        self.reset()

    @property
    def episode_length_buf(self) -> Tensor:
        """(n,): the age of each episode, in steps. rsl-rl assigns to it, which must reach the CUDA graph."""
        return self._ages

    @episode_length_buf.setter
    def episode_length_buf(self, ages: Tensor) -> None:
        self._ages.copy_(ages)

    @property
    def state(self) -> State:
        if self._state is None:
            self._state = self.read_state()
        return self._state

    def read_state(self) -> State:
        return self.task.state(self._pose, self._rod)

    @property
    def layout(self) -> FeatureLayout:
        return {
            group: [Features(term.function, observe([term], self.task.scene, self.state).shape[1]) for term in terms]
            for group, terms in self._groups.items()
        }

    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        self._draw_upcoming()
        self._restart(self._everyone)
        self._draw_upcoming()
        self._state = None
        return self.get_observations(), {}

    def get_observations(self) -> TensorDict:
        return TensorDict(self._observe(self.state), batch_size=[self.num_envs])

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        self._state = None
        groups, reward, dones, extras = self.graphed_step(actions)

        # Few environments end two episodes between draws, and those only meet the same conditions twice.
        self._steps_since_drawing += 1
        if self._steps_since_drawing >= self.max_episode_length // (2 if self.task.ages_faster_at_goal else 1):
            self._draw_upcoming()
        return TensorDict(groups, batch_size=[self.num_envs]), reward, dones, extras

    def advance(self, actions: Tensor) -> Tensor:
        """Carry out one control step, with no reset after it, and return its reward (n,)."""
        self._state = self._push(self.state, actions)
        return total_reward(self._rewards, self.task.scene, self._state)

    def _step(self, actions: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, dict[str, Any]]:
        """All of a step's work on the device. It changes nothing but the contents of tensors."""
        state = self._push(self.read_state(), actions)
        reward = total_reward(self._rewards, self.task.scene, state)
        if self.task.ages_faster_at_goal:
            is_settled = is_tolerated(state.truth.goal_distance, state.truth.goal_angle, self.cfg.tolerances.tight)
            self._ages.add_((AGEING_AT_GOAL - 1) * is_settled)
        timed_out = self._ages >= self.max_episode_length
        extras: dict[str, Any] = {"time_outs": timed_out, "goal_metrics": goal_metrics(state), "failures": {}}
        has_ended = timed_out
        for name, term in self._terminations.items():
            extras["failures"][name] = term(self.task.scene, state)
            has_ended = has_ended | extras["failures"][name]
        self._restart(has_ended)
        return self._observe(self.read_state()), reward, has_ended.long(), extras

    def _push(self, state: State, actions: Tensor) -> State:
        """Move the pushers and the objects on from `state`, and return the state that follows."""
        scene = self.task.scene
        path = self.task.command(state, actions)
        poses = push(scene.outline, scene.pusher_radius, path, self._pose, self.task.conditions.mechanics, 1)
        if self._network is not None:
            object_rows = scene.gyration_radius[:, None], self.task.conditions.com[:, None], self._pose[:, None]
            poses = PredictedMotion.of(scene.outline, *object_rows, poses, path[:, -1:]).corrected(self._network)
        self._pose.copy_(poses[:, -1])
        self._rod.copy_(path[:, -1])
        self._ages.add_(1)
        return self.read_state()

    def _observe(self, state: State) -> dict[str, Tensor]:
        return {name: observe(terms, self.task.scene, state) for name, terms in self._groups.items()}

    def _restart(self, chosen: Tensor) -> None:
        conditions = self.task.conditions
        conditions.take(chosen, vars(self._upcoming))
        torch.where(chosen[:, None], conditions.start, self._pose, out=self._pose)
        torch.where(chosen[:, None], conditions.rod_start, self._rod, out=self._rod)
        self._ages.masked_fill_(chosen, 0)
        self.task.restart(chosen)

    def _draw_upcoming(self) -> None:
        self._upcoming.take(self._everyone, vars(self.task.script or self.task.sampler.draw(self.num_envs)))
        self._steps_since_drawing = 0
