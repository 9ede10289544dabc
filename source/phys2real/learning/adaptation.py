"""Phase 2 as an rsl-rl algorithm: the students learn on rollouts that their own estimate steers."""

from typing import Any

import torch
from rsl_rl.env import VecEnv
from rsl_rl.utils import resolve_class
from tensordict import TensorDict
from torch import Tensor

from phys2real.core.errors import InputError
from phys2real.learning.adaptive_policy import AdaptivePolicy, teller_of
from phys2real.learning.descent import Descent
from phys2real.learning.ensemble import Ensemble
from phys2real.learning.muon import Muon, decayed
from phys2real.learning.sequences import SequenceBuffer, Sequences
from phys2real.sim.cuda_graphs.recorded import Recorded
from phys2real.task.observations import COM_SCALE

SEQUENCES_PER_BATCH = 24
"""A mini-batch holds this many sequences for each student, for every 1,024 environments."""
MAX_GRAD_NORM = 1.0
SCORING_STRIDE = 4
"""Neighbouring windows hold nearly the same steps, so a mini-batch scores only every fourth."""


class Adaptation:
    """Fits each student by Gaussian negative log-likelihood, on its own random draws from the latest rollouts."""

    def __init__(
        self,
        policy: AdaptivePolicy,
        rollout_steps: int,
        learning_rate: float,
        decay_iterations: int,
        num_mini_batches: int,
        ranks: int,
    ) -> None:
        self.policy = policy
        self.num_mini_batches = num_mini_batches
        self.learning_rate = learning_rate
        self.sequences = SequenceBuffer(policy.history, rollout_steps)
        self._peak_rate = learning_rate
        self._decay_iterations = decay_iterations
        self._updates = 0
        self._has_teacher = False
        self._is_rolling_out = False

        ensemble = policy.ensemble
        self._device = ensemble.prior_mean.device
        self.optimizer = Muon(ensemble.parameters(), [*ensemble.encoder.weights, *ensemble.head.weights])
        self._descent = Descent("the students", ensemble, self.optimizer, self._loss, MAX_GRAD_NORM, ranks)
        self._act = Recorded(self._steer, "the students' policy", self._device)
        self._end_step = Recorded(self._note_endings, "the storing of endings", self._device)

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: VecEnv, cfg: dict[str, Any], device: str) -> "Adaptation":
        algorithm_class, options = resolve_class(cfg["algorithm"])
        teacher_class, teacher_options = resolve_class(cfg["actor"])
        teacher = teacher_class(obs, cfg["obs_groups"], "actor", env.num_actions, **teacher_options)
        ensemble = Ensemble(options.pop("students"), obs["transition"].shape[1])
        policy = AdaptivePolicy(teacher, ensemble, obs.to(device), options.pop("window"), teller_of(env)).to(device)
        ranks = cfg["multi_gpu"]["world_size"] if cfg["multi_gpu"] else 1
        return algorithm_class(policy, cfg["num_steps_per_env"], ranks=ranks, **options)

    def act(self, obs: TensorDict) -> Tensor:
        if not self._has_teacher:
            raise InputError("The students need a trained teacher. Give its checkpoint with --checkpoint.")
        if not self._is_rolling_out:
            self.sequences.begin(self.policy.history)
            self._is_rolling_out = True
        return self._act(obs["policy"], obs["transition"], obs["true_com"])

    def process_env_step(self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]) -> None:
        self._end_step(dones)

    def compute_returns(self, obs: TensorDict) -> None:
        """There are no returns. This closes the rollout."""
        self.sequences.finish()
        self._is_rolling_out = False

    def update(self) -> dict[str, Tensor]:
        """The mean losses stay on the device, for the logger to read."""
        per_student = SEQUENCES_PER_BATCH * max(1, self.sequences.tables // 1024)
        shape = self.num_mini_batches, self.policy.ensemble.students, per_student
        batches = torch.randint(self.sequences.count, shape, device=self._device)
        strides = torch.arange(self.sequences.rollout_steps, device=self._device)
        scored_steps = strides[: len(strides) - len(strides) % SCORING_STRIDE].view(-1, SCORING_STRIDE).T

        figures = []
        for number, rows in enumerate(batches):
            done = self._updates + number / self.num_mini_batches
            self.learning_rate = decayed(self._peak_rate, 0.02 * self._peak_rate, done / self._decay_iterations)
            figures.append(self._descent.step(self.learning_rate, rows, scored_steps[number % SCORING_STRIDE]))
        self._updates += 1
        self.policy.weights_changed()
        nll, squared_error = torch.stack(figures).mean(dim=0)
        return {"nll": nll, "com_error": COM_SCALE * squared_error.sqrt()}

    def predict(self, batch: Sequences, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Each student's means and variances (students, sequences x steps, 2) at these steps of its own sequences.

        Each transition is encoded once, and shared among the windows that hold it.
        """
        window = self.sequences.window
        last = steps + window - 1
        age = last - torch.arange(batch.episode.shape[-1], device=self._device)[:, None]
        in_window = (age >= 0) & (age < window) & (batch.episode[..., None] == batch.episode[..., None, last])
        evidence = self.policy.ensemble.evidence(batch.transition).transpose(1, 2)
        return self.policy.ensemble.predict((evidence @ in_window.float()).transpose(1, 2).flatten(2))

    def _steer(self, features: Tensor, transition: Tensor, true_com: Tensor) -> Tensor:
        self.sequences.store(transition, true_com)
        return self.policy({"policy": features, "transition": transition})

    def _note_endings(self, dones: Tensor) -> None:
        self.sequences.end_step(dones)
        self.policy.reset(dones)

    def _loss(self, rows: Tensor, steps: Tensor) -> Tensor:
        """The mean negative log-likelihood, and the mean squared error, at these steps of these sequences."""
        batch = self.sequences.rows(rows)
        means, variances = self.predict(batch, steps)
        squared_error = (means - batch.true_com[:, :, steps].flatten(1, 2)).square()
        nll = 0.5 * (squared_error / variances + variances.log())
        return torch.stack([nll.mean(), squared_error.detach().sum(dim=-1).mean()])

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
