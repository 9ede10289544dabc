"""PPO's rollout, in buffers whose write position is on the device too, so that storing a step can be recorded."""

import torch
from rsl_rl.storage import RolloutStorage
from torch import Tensor


class Rollout:
    """Each buffer is (steps, n, ...). Inputs and actions are in the networks' own frame."""

    def __init__(self, like: RolloutStorage, actor_inputs: int, critic_inputs: int, dtype: torch.dtype) -> None:
        """It has the steps, environments, actions and device of rsl-rl's storage. Inputs are kept in `dtype`."""

        def buffer(*width: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(like.num_transitions_per_env, like.num_envs, *width, dtype=dtype, device=like.device)

        self.actor_inputs = buffer(actor_inputs, dtype=dtype)
        self.critic_inputs = buffer(critic_inputs, dtype=dtype)
        self.actions = buffer(*like.actions_shape)
        self.log_probs = buffer()
        self.rewards = buffer()
        self.dones = buffer()
        self.time_outs = buffer()
        self.returns = buffer()
        self.advantages = buffer()
        self._step = torch.zeros(1, dtype=torch.long, device=like.device)

    def store_choice(self, actor_inputs: Tensor, critic_inputs: Tensor, actions: Tensor, log_probs: Tensor) -> None:
        """Begin a step."""
        self._store(self.actor_inputs, actor_inputs)
        self._store(self.critic_inputs, critic_inputs)
        self._store(self.actions, actions)
        self._store(self.log_probs, log_probs)

    def store_outcome(self, rewards: Tensor, dones: Tensor, time_outs: Tensor | None) -> None:
        """End that step. With no `time_outs`, every ending is a true one."""
        self._store(self.rewards, rewards)
        self._store(self.dones, dones)
        if time_outs is not None:
            self._store(self.time_outs, time_outs)
        self._step.add_(1)

    def close(self, values: Tensor, gamma: float, lam: float) -> None:
        """Fill in the returns and the normalised advantages, by GAE as rsl-rl does it, and go back to the first step.

        `values` (steps + 1, n) are the critic's. An episode that times out is credited with its last step's value.
        """
        discounts = gamma * (1.0 - self.dones)
        errors = self.rewards + gamma * self.time_outs * values[:-1] + discounts * values[1:] - values[:-1]
        backwards = [errors[-1]]
        for step in reversed(range(len(errors) - 1)):
            backwards.append(errors[step] + lam * discounts[step] * backwards[-1])
        advantages = torch.stack(backwards[::-1])
        self.returns.copy_(advantages + values[:-1])
        self.advantages.copy_((advantages - advantages.mean()) / (advantages.std() + 1e-8))
        self._step.zero_()

    def _store(self, buffer: Tensor, values: Tensor) -> None:
        buffer.index_copy_(0, self._step, values[None].to(buffer.dtype))
