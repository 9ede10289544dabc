"""Phase 2 as an rsl-rl algorithm: the students learn on rollouts that their own estimate steers."""

import math
from collections import deque
from typing import Any

import torch
from rsl_rl.env import VecEnv
from rsl_rl.utils import reduce_gradients_in_buckets, resolve_class
from tensordict import TensorDict
from torch import Tensor, nn

from phys2real.errors import InputError
from phys2real.learning.adaptive_policy import AdaptivePolicy, teller_of
from phys2real.learning.ensemble import Ensemble
from phys2real.learning.muon import Muon, decayed
from phys2real.task.observations import COM_SCALE

REPLAYED_ROLLOUTS = 8
SEQUENCES_PER_BATCH = 24
"""A mini-batch holds this many sequences for each student, for every 1,024 environments."""
SCORING_STRIDE = 4
"""Neighbouring windows hold nearly the same steps, so a mini-batch scores only every fourth."""


class Adaptation:
    """Fits each student by Gaussian negative log-likelihood, on its own random draws from the latest rollouts."""

    def __init__(
        self, policy: AdaptivePolicy, learning_rate: float, decay_iterations: int, num_mini_batches: int, ranks: int
    ) -> None:
        self.policy = policy
        self.num_mini_batches = num_mini_batches
        self.ranks = ranks
        ensemble = policy.ensemble
        self.optimizer = Muon(ensemble.parameters(), [*ensemble.encoder.weights, *ensemble.head.weights])
        self.learning_rate = learning_rate
        self._peak_rate = learning_rate
        self._decay_iterations = decay_iterations
        self._updates = 0
        self._has_teacher = False
        self._steps: list[TensorDict] = []
        self._lead_in = policy.history
        self._replay: deque[TensorDict] = deque(maxlen=REPLAYED_ROLLOUTS)

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: VecEnv, cfg: dict[str, Any], device: str) -> "Adaptation":
        _, options = resolve_class(cfg["algorithm"])
        teacher_class, teacher_options = resolve_class(cfg["actor"])
        teacher = teacher_class(obs, cfg["obs_groups"], "actor", env.num_actions, **teacher_options)
        ensemble = Ensemble(options.pop("students"), obs["transition"].shape[1])
        policy = AdaptivePolicy(teacher, ensemble, obs.to(device), options.pop("window"), teller_of(env)).to(device)
        return Adaptation(policy, ranks=cfg["multi_gpu"]["world_size"] if cfg["multi_gpu"] else 1, **options)

    def act(self, obs: TensorDict) -> Tensor:
        if not self._has_teacher:
            raise InputError("The students need a trained teacher. Give its checkpoint with --checkpoint.")
        if not self._steps:
            self._lead_in = self.policy.history[1:].clone()
        self._steps.append(obs.select("transition", "true_com"))
        return self.policy(obs)

    def process_env_step(self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]) -> None:
        self._steps[-1]["done"] = dones
        self.policy.reset(dones)

    def compute_returns(self, obs: TensorDict) -> None:
        """There are no returns. This closes the rollout as one sequence per environment, with the steps before it."""
        steps = TensorDict.stack(self._steps, dim=1)
        self._steps = []
        transitions = torch.cat([self._lead_in.transpose(0, 1), steps["transition"]], dim=1)
        episode = steps["done"].cumsum(dim=1) - steps["done"]
        sequences = {
            "transition": transitions,
            "episode": nn.functional.pad(episode, (len(self._lead_in), 0)),
            "true_com": steps["true_com"],
        }
        self._replay.append(TensorDict(sequences, batch_size=[len(transitions)]))

    def update(self) -> dict[str, float]:
        ensemble = self.policy.ensemble
        replay = TensorDict.cat(list(self._replay))
        shape = ensemble.students, SEQUENCES_PER_BATCH * max(1, len(self._replay[0]) // 1024)
        totals = self._lead_in.new_zeros(2)
        for number in range(self.num_mini_batches):
            done = self._updates + number / self.num_mini_batches
            self.learning_rate = decayed(self._peak_rate, 0.02 * self._peak_rate, done / self._decay_iterations)
            self.optimizer.param_groups[0]["lr"] = self.learning_rate
            batch = replay[torch.randint(len(replay), shape, device=totals.device)]
            scored = slice(number % SCORING_STRIDE, None, SCORING_STRIDE)
            means, variances = self._predict(batch, scored)
            squared_error = (means - batch["true_com"][:, :, scored].flatten(1, 2)).square()
            nll = 0.5 * (squared_error / variances + variances.log())
            self.optimizer.zero_grad()
            nll.mean().backward()
            if self.ranks > 1:
                reduce_gradients_in_buckets(ensemble.parameters(), self.ranks, 25)
            nn.utils.clip_grad_norm_(ensemble.parameters(), 1.0, foreach=True)
            self.optimizer.step()
            totals += torch.stack([nll.mean(), squared_error.sum(dim=-1).mean()]).detach()

        self._updates += 1
        self.policy.weights_changed()
        nll_mean, square_mean = (totals / self.num_mini_batches).tolist()
        return {"nll": nll_mean, "com_error": COM_SCALE * math.sqrt(square_mean)}

    def _predict(self, batch: TensorDict, steps: slice) -> tuple[Tensor, Tensor]:
        """Encode each step of the sequences (students, batch) once, and share it among the windows that hold it."""
        episode = batch["episode"]
        window = len(self.policy.history)
        index = torch.arange(episode.shape[-1], device=episode.device)
        last = index[window - 1 :][steps]
        age = last - index[:, None]
        in_window = (age >= 0) & (age < window) & (episode[..., None] == episode[..., None, last])
        evidence = self.policy.ensemble.evidence(batch["transition"]).transpose(1, 2)
        return self.policy.ensemble.predict((evidence @ in_window.float()).transpose(1, 2).flatten(2))

    def save(self) -> dict[str, Any]:
        return {
            "actor_state_dict": self.policy.teacher.state_dict(),
            "ensemble_state_dict": self.policy.ensemble.state_dict(),
            "updates": self._updates,
        }

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None, strict: bool) -> bool:
        """Take the teacher from a PPO checkpoint, or everything from the students' own. True if that resumes them."""
        self.policy.teacher.load_state_dict(loaded_dict["actor_state_dict"], strict=strict)
        self._has_teacher = True
        if "ensemble_state_dict" not in loaded_dict:
            return False
        self.policy.ensemble.load_state_dict(loaded_dict["ensemble_state_dict"], strict=strict)
        self.policy.weights_changed()
        resumes = load_cfg is None or load_cfg.get("iteration", False)
        if resumes:
            self._updates = loaded_dict["updates"]
        return resumes

    def get_policy(self) -> AdaptivePolicy:
        return self.policy

    def train_mode(self) -> None:
        self.policy.train()

    def eval_mode(self) -> None:
        self.policy.eval()

    def broadcast_parameters(self) -> None:
        for tensor in self.policy.state_dict().values():
            torch.distributed.broadcast(tensor, src=0)
