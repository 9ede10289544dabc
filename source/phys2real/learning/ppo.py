"""rsl-rl's PPO with a cheaper update. The loss is the same; docs/performance.md says what else differs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from rsl_rl.algorithms import PPO
from rsl_rl.env import VecEnv
from rsl_rl.storage import RolloutStorage
from rsl_rl.utils import reduce_gradients_in_buckets
from tensordict import TensorDict
from torch import Tensor, nn

from phys2real.learning.mirror import MirrorModel
from phys2real.learning.muon import Muon, decayed

MIN_MINI_BATCH = 2048


def product_dtype(device: str) -> torch.dtype:
    """bfloat16 on a processor that has it. With networks this small, a GPU would only wait for more launches."""
    capabilities = torch.cpu.get_capabilities()
    is_native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if device == "cpu" and is_native else torch.float32


class MuonPPO(PPO):
    """PPO on `MirrorModel`s, with Muon and a learning rate that falls on a straight line."""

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
        super().__init__(actor, critic, storage, **options)
        self._first_learning_rate = self.learning_rate
        self._final_learning_rate = final_learning_rate
        self._decay_iterations = decay_iterations
        self._updates = 0
        self._dtype = product_dtype(self.device)
        self.optimizer = self._muon_for(actor)
        self._critic_optimizer = self._muon_for(critic)
        # Ranks must average gradients in one order, and a GPU runs ahead of its thread anyway.
        self.second_core = ThreadPoolExecutor(1) if self.device == "cpu" and not self.is_multi_gpu else None

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: VecEnv, cfg: dict[str, Any], device: str) -> PPO:
        algorithm = PPO.construct_algorithm(obs, env, cfg, device)
        algorithm.actor.use_mirror_of(env)
        algorithm.critic.use_mirror_of(env)
        return algorithm

    def _muon_for(self, model: MirrorModel) -> Muon:
        """The hidden layers' matrices take orthogonalised steps."""
        *hidden, _ = (layer for layer in model.mlp if isinstance(layer, nn.Linear))
        return Muon(model.parameters(), [layer.weight for layer in hidden], self._dtype)

    def act(self, obs: TensorDict) -> Tensor:
        with self._autocast():
            return super().act(obs)

    def update(self) -> dict[str, float]:
        """Once the advantages are known, the actor and the critic share nothing, so they learn side by side."""
        progress = self._updates / self._decay_iterations
        self.learning_rate = decayed(self._first_learning_rate, self._final_learning_rate, progress)
        self._updates += 1
        samples = self.storage.num_envs * self.storage.num_transitions_per_env
        count = max(1, min(self.num_mini_batches, samples // MIN_MINI_BATCH))
        orders = [torch.randperm(samples, device=self.device) for _ in range(self.num_learning_epochs)]
        batches = [batch for order in orders for batch in order.tensor_split(count)]

        critic_update = self.second_core.submit(self._update_critic, batches) if self.second_core else None
        actor = self._update_actor(batches)
        value = critic_update.result() if critic_update else self._update_critic(batches)
        self.storage.clear()
        return {"value": value, "actor": actor, "entropy": self.actor.output_entropy[0].item()}

    def _update_actor(self, batches: list[Tensor]) -> float:
        mlp = self.actor.mlp
        noise = self.actor.distribution
        inputs, is_mirror_image = self._inputs(self.actor)
        actions = mlp.reflect_output(self.storage.actions.flatten(0, 1), is_mirror_image)
        old_log_prob = self.storage.actions_log_prob.flatten()
        advantages = self.storage.advantages.flatten()

        def loss(batch: Tensor) -> Tensor:
            noise.update(mlp.on_the_right(inputs.index_select(0, batch)))
            ratio = (noise.log_prob(actions.index_select(0, batch)) - old_log_prob[batch]).exp()
            clipped = ratio.clamp(1.0 - self.clip_param, 1.0 + self.clip_param)
            advantage = advantages[batch]
            gain = torch.minimum(advantage * ratio, advantage * clipped).mean()
            return -gain - self.entropy_coef * noise.std[0].log().sum()  # the entropy, less a constant

        return self._descend(self.actor, self.optimizer, loss, batches)

    def _update_critic(self, batches: list[Tensor]) -> float:
        inputs, _ = self._inputs(self.critic)
        returns = self.storage.returns.flatten(0, 1)

        def loss(batch: Tensor) -> Tensor:
            return nn.functional.mse_loss(self.critic.mlp.on_the_right(inputs.index_select(0, batch)), returns[batch])

        return self._descend(self.critic, self._critic_optimizer, loss, batches)

    def _inputs(self, model: MirrorModel) -> tuple[Tensor, Tensor]:
        """The whole rollout as `MirrorMLP.reflect` gives it."""
        inputs, is_mirror_image = model.mlp.reflect(model.get_latent(self.storage.observations).flatten(0, 1))
        return inputs.to(self._dtype), is_mirror_image

    def _descend(
        self, model: MirrorModel, optimizer: Muon, loss_of: Callable[[Tensor], Tensor], batches: list[Tensor]
    ) -> float:
        """One step on each mini-batch. Returns their mean loss, which is the only wait for the device."""
        optimizer.param_groups[0]["lr"] = self.learning_rate
        parameters = list(model.parameters())
        losses = []
        for batch in batches:
            with self._autocast():
                loss = loss_of(batch)
            optimizer.zero_grad()
            loss.backward()
            if self.is_multi_gpu:
                reduce_gradients_in_buckets(parameters, self.gpu_world_size, self.grad_reduce_bucket_mb)
            nn.utils.clip_grad_norm_(parameters, self.max_grad_norm, foreach=True)
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16)

    def save(self) -> dict[str, Any]:
        """The optimisers are left out: they remember a few iterations, and would be most of the file."""
        weights = {"actor_state_dict": self.actor.state_dict(), "critic_state_dict": self.critic.state_dict()}
        return {**weights, "updates": self._updates}

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None, strict: bool) -> bool:
        wanted = load_cfg or {"actor": True, "critic": True, "iteration": True}
        resumes = super().load(loaded_dict, {**wanted, "optimizer": False}, strict)
        if resumes:
            self._updates = loaded_dict.get("updates", loaded_dict["iter"])
        return resumes
