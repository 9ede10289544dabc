"""The pushing task on the planar engine."""

from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from phys2real.geometry.poses import is_tolerated
from phys2real.sim.cuda_graphs import Graphed
from phys2real.sim.interface import PushVecEnv
from phys2real.sim.kernel import push
from phys2real.sim.servo import PATH_SEGMENTS
from phys2real.task.action import ACTION_SIZE
from phys2real.task.obstacle_terms import is_touching
from phys2real.task.settings import CorridorTask
from phys2real.task.state import State
from phys2real.task.task import PushTask, standing
from phys2real.task.terms import GROUPS, FeatureLayout, Features, observation_terms, observe, reward_terms, total_reward
from phys2real.task.twin import PredictedMotion, ResidualNetwork

SETTLED_AGEING = 4
"""In a task that hurries, an episode ages this many times as fast at its goal, so that time goes to the hard part."""


class PlanarEnv(PushVecEnv):
    """Episodes end by time, or at a touch. A step resets them by a mask, so it is the same work whichever end."""

    num_actions = ACTION_SIZE

    def __init__(self, task: PushTask, episode_steps: int, groups: Collection[str] = GROUPS) -> None:
        """Only the observation `groups` are computed."""
        self.task = task
        self.cfg = task.settings
        self.num_envs = task.num_envs
        self.device = task.scene.outline.device
        self.max_episode_length = episode_steps
        self.recorded_step = Graphed(self._step, "the planar step", self.device)
        self._ages = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        self._rewards = reward_terms(task.settings)
        self._groups = {name: terms for name, terms in observation_terms(task.settings).items() if name in groups}
        self._pose = task.conditions.start.clone()
        self._rod = task.conditions.rod_start.clone()
        self._everyone = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        self._upcoming = task.sampler.draw(self.num_envs)
        self._steps_since_drawing = 0
        self._state: State | None = None
        self._trail: Tensor | None = None
        self._network = None
        if learned := task.settings.focus.learned_correction:
            self._network = ResidualNetwork(*map(self._pose.new_tensor, learned.network))
        self.reset()

    @property
    def episode_length_buf(self) -> Tensor:
        """(n,): the age of each episode, in steps. rsl-rl assigns to it, which must reach the recorded step."""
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

    def watch(self) -> Tensor:
        self._trail = torch.zeros(self.num_envs, PATH_SEGMENTS, 5, device=self.device)
        return self._trail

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
        groups, reward, dones, extras = self.recorded_step(actions)

        # Few tables end two episodes between draws, and those only meet the same conditions twice.
        self._steps_since_drawing += 1
        if self._steps_since_drawing >= self.max_episode_length // (2 if self.task.hurries else 1):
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
        if self.task.hurries:
            is_settled = is_tolerated(state.truth.goal_distance, state.truth.goal_angle, self.cfg.tolerances.tight)
            self._ages.add_((SETTLED_AGEING - 1) * is_settled)
        timed_out = self._ages >= self.max_episode_length
        extras: dict[str, Any] = {"time_outs": timed_out, "standing": standing(state), "failures": {}}
        has_ended = timed_out
        if isinstance(self.cfg, CorridorTask):
            extras["failures"] = {"touched": is_touching(self.task.scene, state)}
            has_ended = timed_out | extras["failures"]["touched"]
        self._restart(has_ended)
        return self._observe(self.read_state()), reward, has_ended.long(), extras

    def _push(self, state: State, actions: Tensor) -> State:
        """Move the rods and the objects on from `state`, and return the state that follows."""
        scene = self.task.scene
        path = self.task.command(state, actions)
        kept = 1 if self._trail is None else PATH_SEGMENTS
        poses = push(scene.outline, scene.pusher_radius, path, self._pose, self.task.conditions.mechanics, kept)
        if self._network is not None:
            object_rows = scene.gyration_radius[:, None], self.task.conditions.com[:, None], self._pose[:, None]
            poses = PredictedMotion.of(scene.outline, *object_rows, poses, path[:, -kept:]).corrected(self._network)
        if self._trail is not None:
            torch.cat([poses, path[:, 1:]], dim=2, out=self._trail)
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
