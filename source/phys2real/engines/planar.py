"""The pushing task on the planar engine, as an rsl-rl environment."""

from collections.abc import Collection
from typing import Any

import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from phys2real.dynamics.kernel import push
from phys2real.task.settings import ROD_RADIUS
from phys2real.task.task import GROUPS, PushTask


class PlanarEnv(VecEnv):
    num_actions = 2

    def __init__(self, task: PushTask, episode_steps: int, groups: Collection[str] = GROUPS) -> None:
        """Only the observation `groups` are computed."""
        self.task, self._groups = task, groups
        self.cfg = task.settings
        self.num_envs, self.device = len(task.frame), task.frame.device
        self.max_episode_length = episode_steps
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        self.reset()

    @property
    def episode_length_buf(self) -> Tensor:
        return self._ages

    @episode_length_buf.setter
    def episode_length_buf(self, ages: Tensor) -> None:
        """rsl-rl sets random ages. Sorted, they serve as well, and episodes that end together are neighbours."""
        self._ages = ages.sort().values

    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        self.task.reset(torch.arange(self.num_envs, device=self.device))
        self.episode_length_buf.zero_()
        return self.get_observations(), {}

    def get_observations(self) -> TensorDict:
        return TensorDict(self.task.observe(self._groups), batch_size=[self.num_envs])

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        task, conditions = self.task, self.task.conditions
        path = task.command(actions)
        pose = push(
            task.observer.outline.corners,
            ROD_RADIUS,
            path,
            task.object_pose,
            conditions.com,
            conditions.support_radius,
            conditions.rod_friction,
        )
        task.advance(pose, path[:, -1])
        reward = torch.stack(list(task.rewards.values())).sum(dim=0)

        self._ages += 1
        timed_out = self._ages >= self.max_episode_length
        extras: dict[str, Any] = {"time_outs": timed_out}
        if len(ids := timed_out.nonzero()[:, 0]):
            extras["log"] = task.outcome(ids)
            task.reset(ids)
            self._ages[ids] = 0
        return self.get_observations(), reward, timed_out.long(), extras
