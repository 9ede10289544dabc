"""PPO for the teacher and the baseline. Its returns and its loss are rsl-rl's, and a test holds them equal.

It differs from rsl-rl's `PPO` in these ways, all of which save time:

- The optimiser is Muon, and the learning rate decays linearly.
- Actions are sampled, stored and learned in the networks' canonical frame (see `networks`).
- Acting, storing a step and each mini-batch's update are captured as graphs, and never synchronise with the device.
- On a CPU, the actor and the critic are updated on a core each, in bfloat16 if the processor supports it.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from rsl_rl.algorithms import PPO
from rsl_rl.env import VecEnv
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict
from torch import Tensor, nn

from phys2real.geometry.arrays import join
from phys2real.learning.muon import GradientDescent, Muon, decayed
from phys2real.learning.networks import MirrorModel
from phys2real.sim.cuda_graphs import Graphed


class RolloutBuffer:
    """The samples of one rollout. Each buffer is (steps, n, ...); inputs and actions are in the canonical frame.

    The write position is a tensor too, so that a CUDA graph can hold the storing of a step.
    """

    def __init__(self, like: RolloutStorage, actor_inputs: int, critic_inputs: int, dtype: torch.dtype) -> None:
        """Allocate the buffers.

        Args:
            like: rsl-rl's storage, which gives the device and the numbers of steps, environments and actions.
            actor_inputs: The width of the actor's input.
            critic_inputs: The width of the critic's input.
            dtype: The precision in which the inputs are stored.
        """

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
        """Store the first half of a step: what the networks saw, and what the actor did.

        Args:
            actor_inputs: The input of the actor's layers (n, k).
            critic_inputs: The input of the critic's layers (n, k).
            actions: The sampled actions (n, 2).
            log_probs: Their log densities (n,).
        """
        self._store(self.actor_inputs, actor_inputs)
        self._store(self.critic_inputs, critic_inputs)
        self._store(self.actions, actions)
        self._store(self.log_probs, log_probs)

    def store_outcome(self, rewards: Tensor, dones: Tensor, time_outs: Tensor | None) -> None:
        """Store the second half of a step, and move on to the next.

        Args:
            rewards: The step's rewards (n,).
            dones: Which episodes ended (n,).
            time_outs: Which of those reached their time limit (n,). If None, every ending is a termination.
        """
        self._store(self.rewards, rewards)
        self._store(self.dones, dones)
        if time_outs is not None:
            self._store(self.time_outs, time_outs)
        self._step.add_(1)

    def close(self, values: Tensor, gamma: float, lam: float) -> None:
        """Compute the returns and the normalised advantages by GAE, and rewind to the first step.

        As in rsl-rl, an episode that times out is bootstrapped with the value of its last step.

        Args:
            values: The critic's values (steps + 1, n).
            gamma: The discount.
            lam: GAE's lambda.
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


MIN_MINI_BATCH = 2048
"""A small rollout is split into fewer mini-batches, so that each has at least this many samples."""


def product_dtype(device: str) -> torch.dtype:
    """The precision of matrix products: bfloat16 on a CPU that has it. On a GPU, casts would only add launches."""
    capabilities = torch.cpu.get_capabilities()
    is_native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if device == "cpu" and is_native else torch.float32


class MuonPPO(PPO):
    """PPO on two `MirrorModel`s, with the Muon optimiser and a linearly decaying learning rate."""

    actor: MirrorModel
    critic: MirrorModel
    learning_rate: float

    def __init__(
        self,
        actor: MirrorModel,
        critic: MirrorModel,
        storage: RolloutStorage,
        final_learning_rate: float,
        decay_iterations: int,
        **options: Any,
    ) -> None:
        """Set up the buffers, the optimisers and the graphs.

        Args:
            actor: The policy.
            critic: The value function.
            storage: rsl-rl's storage, of which only the sizes are used.
            final_learning_rate: The rate to which `learning_rate` decays.
            decay_iterations: The number of iterations over which it decays.
            **options: The options of rsl-rl's `PPO`.
        """
        super().__init__(actor, critic, storage, **options)
        self._first_learning_rate = self.learning_rate
        self._final_learning_rate = final_learning_rate
        self._decay_iterations = decay_iterations
        self._updates = 0
        self._dtype = product_dtype(self.device)
        self.rollout = RolloutBuffer(storage, actor.mlp.input_size, critic.mlp.input_size, self._dtype)
        del self.storage  # rsl-rl's storage counts its steps in Python, which a graph cannot replay
        self._groups = sorted({*actor.obs_groups, *critic.obs_groups})

        self.optimizer = self._muon_for(actor)
        clip_and_ranks = self.max_grad_norm, self.gpu_world_size
        self._actor_descent = GradientDescent("the actor", actor, self.optimizer, self._actor_loss, *clip_and_ranks)
        self._critic_descent = GradientDescent(
            "the critic", critic, self._muon_for(critic), self._critic_loss, *clip_and_ranks
        )
        self._act = Graphed(self._sample_actions, "the policy", self.device)
        self._store_outcome = Graphed(self.rollout.store_outcome, "the storing of rewards", self.device)
        self._estimate_returns = Graphed(self._evaluate_rollout, "the estimate of the returns", self.device)
        # Several ranks must average their gradients in one order, and a GPU needs no second thread.
        self.second_core = ThreadPoolExecutor(1) if self.device == "cpu" and not self.is_multi_gpu else None

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: VecEnv, cfg: dict[str, Any], device: str) -> PPO:
        """Build the algorithm for rsl-rl's runner, with the networks' frames taken from the environment's terms.

        Args:
            obs: An observation, which gives the sizes of the groups.
            env: The environment.
            cfg: The runner's config.
            device: Where to train.
        """
        algorithm = PPO.construct_algorithm(obs, env, cfg, device)
        algorithm.actor.use_mirror_of(env)
        algorithm.critic.use_mirror_of(env)
        return algorithm

    def _muon_for(self, model: MirrorModel) -> Muon:
        """Muon updates the hidden layers' matrices, and Adam the other parameters."""
        *hidden, _ = (layer for layer in model.mlp if isinstance(layer, nn.Linear))
        return Muon(model.parameters(), [layer.weight for layer in hidden], self._dtype)

    def act(self, obs: TensorDict) -> Tensor:
        """Sample actions (n, 2), and store them with the networks' inputs."""
        return self._act({group: obs[group] for group in self._groups})

    def process_env_step(self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]) -> None:
        """Store the outcome of the environment's step.

        Args:
            obs: The new observation, which is not needed.
            rewards: The rewards (n,).
            dones: Which episodes ended (n,).
            extras: The environment's extras, which may hold `time_outs`.
        """
        self._store_outcome(rewards, dones, extras.get("time_outs"))

    def compute_returns(self, obs: TensorDict) -> None:
        """Evaluate the whole rollout and the last observation with the critic, and compute the advantages."""
        self._estimate_returns({group: obs[group] for group in self.critic.obs_groups})

    def update(self) -> dict[str, Tensor]:
        """Update the actor and the critic on the rollout. They share nothing, so on a CPU they run in parallel.

        Returns:
            The mean losses. They stay on the device, until the logger reads them.
        """
        progress = self._updates / self._decay_iterations
        self.learning_rate = decayed(self._first_learning_rate, self._final_learning_rate, progress)
        self._updates += 1
        batches = [batch for _ in range(self.num_learning_epochs) for batch in self._mini_batches()]

        def descend(descent: GradientDescent) -> Tensor:
            return torch.stack([descent.step(self.learning_rate, batch) for batch in batches]).mean()

        critic_update = self.second_core.submit(descend, self._critic_descent) if self.second_core else None
        actor = descend(self._actor_descent)
        value = critic_update.result() if critic_update else descend(self._critic_descent)
        return {"value": value, "actor": actor, "entropy": self._entropy().detach()}

    def _mini_batches(self) -> Tensor:
        """Shuffled sample indices (mini-batches, size). The few samples that are left over are not used."""
        samples = self.rollout.returns.numel()
        count = max(1, min(self.num_mini_batches, samples // MIN_MINI_BATCH))
        return torch.randperm(samples, device=self.device)[: samples - samples % count].view(count, -1)

    def _sample_actions(self, groups: dict[str, Tensor]) -> Tensor:
        """Sample actions in the canonical frame, and return them in the task's frame."""
        inputs, frame = _inputs(self.actor, groups)
        with self._autocast():
            mean = self.actor.mlp.in_own_frame(inputs).T.contiguous()
        noise = torch.randn_like(mean)  # `torch.distributions` would synchronise, to validate its arguments
        actions = mean + self.actor.log_std[:, None].exp() * noise
        critic_inputs, _ = _inputs(self.critic, groups)
        self.rollout.store_choice(inputs, critic_inputs, actions.T, self._log_prob(noise))
        return self.actor.mlp.from_own_frame(actions.T, frame)

    def _evaluate_rollout(self, last_groups: dict[str, Tensor]) -> None:
        last_inputs, _ = _inputs(self.critic, last_groups)
        with self._autocast():
            values = [self.critic.mlp.in_own_frame(inputs) for inputs in (*self.rollout.critic_inputs, last_inputs)]
        self.rollout.close(torch.stack(values)[..., 0], self.gamma, self.lam)

    def _actor_loss(self, batch: Tensor) -> Tensor:
        rollout = self.rollout
        with self._autocast():
            mean = self.actor.mlp.in_own_frame(_samples(rollout.actor_inputs, batch))
        noise = (_samples(rollout.actions, batch) - mean).T.contiguous() / self.actor.log_std[:, None].exp()
        ratio = (self._log_prob(noise) - _samples(rollout.log_probs, batch)).exp()
        clipped = ratio.clamp(1.0 - self.clip_param, 1.0 + self.clip_param)
        advantage = _samples(rollout.advantages, batch)
        gain = torch.minimum(advantage * ratio, advantage * clipped).mean()
        return -gain - self.entropy_coef * self._entropy()

    def _critic_loss(self, batch: Tensor) -> Tensor:
        with self._autocast():
            values = self.critic.mlp.in_own_frame(_samples(self.rollout.critic_inputs, batch))
        return (values.flatten() - _samples(self.rollout.returns, batch)).square().mean()

    def _log_prob(self, noise: Tensor) -> Tensor:
        """The log density (n,) of actions that lie `noise` (2, n) standard deviations from their means."""
        return -(0.5 * noise.square() + (self.actor.log_std[:, None] + 0.5 * math.log(math.tau))).sum(dim=0)

    def _entropy(self) -> Tensor:
        return (self.actor.log_std + 0.5 * math.log(math.tau * math.e)).sum()

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16)

    def save(self) -> dict[str, Any]:
        """The checkpoint. It omits the optimisers' state, which is short-lived and would be most of the file."""
        weights = {"actor_state_dict": self.actor.state_dict(), "critic_state_dict": self.critic.state_dict()}
        return {**weights, "updates": self._updates}

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None, strict: bool) -> bool:
        """Load a checkpoint, and return whether its iteration count was resumed.

        Args:
            loaded_dict: The checkpoint.
            load_cfg: Whether to load each of `actor`, `critic` and `iteration`. If None, all are loaded.
            strict: Whether the state dicts must match exactly.
        """
        wanted = load_cfg or {"actor": True, "critic": True, "iteration": True}
        resumes = super().load(loaded_dict, {**wanted, "optimizer": False}, strict)
        if resumes:
            self._updates = loaded_dict.get("updates", loaded_dict["iter"])
        return resumes


def _inputs(model: MirrorModel, groups: dict[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The input of the model's layers, and the canonical frame that it is in."""
    return model.mlp.to_own_frame(join(*(groups[name] for name in model.obs_groups)))


def _samples(steps: Tensor, batch: Tensor) -> Tensor:
    """Select from a buffer (steps, n, ...), by flat indices into its first two dimensions."""
    return steps.flatten(0, 1).index_select(0, batch)
