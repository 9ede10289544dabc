"""The pushing task on the planar engine."""

from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from phys2real.dynamics.kernel import push
from phys2real.engines.interface import PushVecEnv
from phys2real.geometry.poses import is_tolerated
from phys2real.task.action import ACTION_SIZE
from phys2real.task.state import State
from phys2real.task.task import PushTask, standing
from phys2real.task.terms import GROUPS, Features, Layout, observation_terms, observe, reward_terms, total_reward

SETTLED_AGEING = 4
"""On varied tables, an episode ages this many times as fast at its goal, so that training's time goes to hard cases."""


class PlanarEnv(PushVecEnv):
    """Episodes end only by time. A step resets them by a mask, so it is the same work whichever of them end."""

    num_actions = ACTION_SIZE

    def __init__(self, task: PushTask, episode_steps: int, groups: Collection[str] = GROUPS) -> None:
        """Only the observation `groups` are computed."""
        self.task = task
        self.cfg = task.settings
        self.num_envs = task.num_envs
        self.device = task.scene.outline.device
        self.max_episode_length = episode_steps
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        self._hurries = task.settings.variety is not None
        self._rewards = reward_terms(task.settings)
        self._groups = {name: terms for name, terms in observation_terms(task.settings).items() if name in groups}
        self._pose = task.conditions.start.clone()
        self._rod = task.conditions.rod_start.clone()
        self._everyone = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        self._upcoming = task.sampler.draw(self.num_envs)
        self._steps_since_drawing = 0
        self.reset()

    @property
    def state(self) -> State:
        return self._state

    @property
    def layout(self) -> Layout:
        return {
            group: [Features(term.function, observe([term], self.task.scene, self.state).shape[1]) for term in terms]
            for group, terms in self._groups.items()
        }

    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        self._draw_upcoming()
        self._restart(self._everyone)
        self._draw_upcoming()
        return self.get_observations(), {}

    def get_observations(self) -> TensorDict:
        groups = {name: observe(terms, self.task.scene, self.state) for name, terms in self._groups.items()}
        return TensorDict(groups, batch_size=[self.num_envs])

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        reward = self.advance(actions)
        if self._hurries:
            truth = self.state.truth
            is_settled = is_tolerated(truth.goal_distance, truth.goal_angle, self.cfg.tolerances.tight)
            self.episode_length_buf += (SETTLED_AGEING - 1) * is_settled
        timed_out = self.episode_length_buf >= self.max_episode_length
        extras = {"time_outs": timed_out, "standing": standing(self.state), "failures": {}}
        self._restart(timed_out)

        # Few tables end two episodes between draws, and those only meet the same conditions twice.
        self._steps_since_drawing += 1
        if self._steps_since_drawing >= self.max_episode_length // (2 if self._hurries else 1):
            self._draw_upcoming()
        return self.get_observations(), reward, timed_out.long(), extras

    def advance(self, actions: Tensor) -> Tensor:
        """Carry out one control step, with no reset after it, and return its reward (n,)."""
        scene = self.task.scene
        conditions = self.task.conditions
        path = self.task.command(self.state, actions)
        contact = conditions.com, conditions.support_radius, conditions.rod_friction
        self._pose.copy_(push(scene.outline, scene.pusher_radius, path, self._pose, *contact))
        self._rod.copy_(path[:, -1])
        self.episode_length_buf += 1
        self._state = self.task.state(self._pose, self._rod)
        return total_reward(self._rewards, scene, self.state)

    def _restart(self, chosen: Tensor) -> None:
        conditions = self.task.conditions
        conditions.take(chosen, self.task.script or self._upcoming)
        torch.where(chosen[:, None], conditions.start, self._pose, out=self._pose)
        torch.where(chosen[:, None], conditions.rod_start, self._rod, out=self._rod)
        self.episode_length_buf.masked_fill_(chosen, 0)
        self.task.restart(chosen)
        self._state = self.task.state(self._pose, self._rod)

    def _draw_upcoming(self) -> None:
        if self.task.script is None:
            self._upcoming.take(self._everyone, self.task.sampler.draw(self.num_envs))
        self._steps_since_drawing = 0
