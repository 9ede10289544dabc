"""The policy of phase 2: the teacher, steered by the students.

The students' latest rollouts, in buffers whose write position is on the device, so that storing can be recorded.

Phase 2 as an rsl-rl algorithm: the students learn on rollouts that their own estimate steers.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from rsl_rl.env import VecEnv
from rsl_rl.models import MLPModel
from rsl_rl.utils import resolve_class
from tensordict import TensorDict
from torch import Tensor, nn

from phys2real.core.errors import InputError
from phys2real.learning.ensemble import EVIDENCE_SIZE, AdaptationEnsemble, pool
from phys2real.learning.muon import GradientDescent, Muon, decayed
from phys2real.sim.cuda_graphs import Graphed
from phys2real.task.contact_observations import contact_com
from phys2real.task.observations import COM_SCALE
from phys2real.task.transitions import to_object_belief

type Teller = Callable[[Tensor], Tensor]
"""Turns the students' estimate (n, 2) into the teacher's observation group `com`."""


def teller_of(env: VecEnv) -> Teller | None:
    """A teacher for any outline is told how the estimate bears on the present contact, which takes the state."""
    tables = getattr(env, "unwrapped", env)  # `isaaclab train` wraps it
    scene = tables.task.scene
    settings = tables.task.settings
    if settings.frame == "object":
        return None

    def tell(estimate: Tensor) -> Tensor:
        com, _ = to_object_belief(scene, settings, estimate, torch.zeros_like(estimate))
        return contact_com(scene, tables.read_state().told(com))

    return tell


class AdaptivePolicy(nn.Module):
    """The frozen teacher, told the students' estimate in place of the CoM. Call `reset` after each step."""

    def __init__(
        self, teacher: MLPModel, ensemble: AdaptationEnsemble, obs: TensorDict, window: int, tell: Teller | None = None
    ) -> None:
        """Without `tell`, the teacher takes the estimate as it is."""
        super().__init__()
        self._tell = tell
        self.teacher = teacher.requires_grad_(False)
        self.ensemble = ensemble
        self._state_size = obs["policy"].shape[1]
        self._transitions = obs["transition"].new_zeros(window, *obs["transition"].shape)
        """(window, n, features): a ring of the latest transitions. A reset does not clear it."""
        self._evidence = self._transitions.new_zeros(window, ensemble.students, EVIDENCE_SIZE, len(obs))
        """A ring of the evidence in each of them."""
        self._oldest = torch.zeros(1, dtype=torch.long, device=self._transitions.device)
        """The place in both rings that the next step overwrites."""
        self._total = torch.zeros_like(self._evidence[0])
        """The sum of the evidence since the episode began, or over the window if that is shorter."""
        self._age = self._transitions.new_zeros(len(obs))

    @property
    def history(self) -> Tensor:
        """(window, n, features): the latest transitions, oldest first, with zeros before the episode began."""
        return self._transitions[self._oldest_first()] * self._is_in_episode()[..., None]

    @property
    def output_std(self) -> Tensor:
        """rsl-rl logs the action noise. There is none: students learn on the pushes that a robot would make."""
        return self._age.new_zeros(1)

    @torch.no_grad()
    def forward(self, obs: TensorDict) -> Tensor:
        """It changes nothing but the contents of tensors, so it can be recorded."""
        window = len(self._transitions)
        evidence = self.ensemble.evidence(obs["transition"][None])
        leaving = self._evidence.index_select(0, self._oldest)[0] * (self._age >= window).float()
        self._total.add_(evidence - leaving)
        self._transitions.index_copy_(0, self._oldest, obs["transition"][None])
        self._evidence.index_copy_(0, self._oldest, evidence[None])
        self._oldest.add_(1).remainder_(window)
        self._age.add_(1)

        estimate, _ = pool(*self.ensemble.predict(self._total))
        told = estimate if self._tell is None else self._tell(estimate)
        return self.teacher({"policy": obs["policy"], "com": told})

    def reset(self, dones: Tensor) -> None:
        goes_on = 1.0 - dones.float()
        self._total.mul_(goes_on)
        self._age.mul_(goes_on)

    @torch.no_grad()
    def weights_changed(self) -> None:
        """Each step's evidence is kept while it is in the window, and must now be worked out again."""
        for transitions, evidence in zip(self._transitions, self._evidence, strict=True):
            evidence.copy_(self.ensemble.evidence(transitions[None]))
        self._total.copy_((self._evidence[self._oldest_first()] * self._is_in_episode()[:, None, None]).sum(dim=0))

    def _oldest_first(self) -> Tensor:
        """(window,): the places of the rings, in the order of time."""
        window = len(self._transitions)
        return (self._oldest + torch.arange(window, device=self._oldest.device)) % window

    def _is_in_episode(self) -> Tensor:
        """(window, n): whether each step of the window, oldest first, belongs to its table's present episode."""
        steps_ago = torch.arange(len(self._transitions), 0, -1, device=self._age.device)
        return steps_ago[:, None] <= self._age

    def as_onnx(self, verbose: bool = False) -> Any:
        """For `isaaclab play`, which exports whatever it plays. For any outline, that can only be the teacher."""
        if self._tell is not None:
            return self.teacher.as_onnx(verbose)
        window, _, features = self._transitions.shape
        return _Stateless(self, self._state_size, (window, features)).cpu()

    def as_jit(self) -> nn.Module:
        module = self.as_onnx()
        return torch.jit.trace(module, module.get_dummy_inputs())


class _Stateless(nn.Module):
    """The same policy, given its whole window at once."""

    input_names = ("policy", "transitions")
    output_names = ("actions",)

    def __init__(self, policy: AdaptivePolicy, state_size: int, window_shape: tuple[int, int]) -> None:
        super().__init__()
        self.mlp = copy.deepcopy(policy.teacher.mlp)
        self.ensemble = copy.deepcopy(policy.ensemble)
        self._shapes = (1, state_size), (1, *window_shape)

    def forward(self, state: Tensor, transitions: Tensor) -> Tensor:
        estimate, _ = self.ensemble.estimate(transitions)
        return self.mlp(torch.cat([state, estimate], dim=-1))

    def get_dummy_inputs(self) -> tuple[Tensor, ...]:
        return tuple(torch.zeros(shape) for shape in self._shapes)


REPLAYED_ROLLOUTS = 8


class Sequences(NamedTuple):
    """One table's part of a rollout in each row. The first two fields begin with the steps that led up to it."""

    transition: Tensor
    """(..., window - 1 + steps, features)"""
    episode: Tensor
    """(..., window - 1 + steps): how many episodes have ended since the rollout began."""
    true_com: Tensor
    """(..., steps, 2)"""


class SequenceBuffer:
    """A rollout goes: `begin`; then `store` and `end_step` for each step; then `finish`."""

    def __init__(self, history: Tensor, rollout_steps: int) -> None:
        """`history` (window, tables, features) gives the sizes and the device."""
        self.window, self.tables, features = history.shape
        self.rollout_steps = rollout_steps
        length = self.window - 1 + rollout_steps

        def zeros(rows: int) -> Sequences:
            shapes = (length, features), (length,), (rollout_steps, 2)
            return Sequences(*(history.new_zeros(rows, *shape) for shape in shapes))

        self._current = zeros(self.tables)
        self._kept = zeros(REPLAYED_ROLLOUTS * self.tables)
        self._rollouts = 0
        self._step = torch.zeros(1, dtype=torch.long, device=history.device)
        self._endings = history.new_zeros(self.tables)

    @property
    def count(self) -> int:
        """How many sequences there are to draw from."""
        return self.tables * min(self._rollouts, REPLAYED_ROLLOUTS)

    def rows(self, ids: Tensor) -> Sequences:
        """The sequences with these indices (...), each below `count`."""
        return Sequences(*(field.index_select(0, ids.flatten()).unflatten(0, ids.shape) for field in self._kept))

    def begin(self, history: Tensor) -> None:
        """`history` (window, tables, features) is the policy's."""
        self._current.transition[:, : self.window - 1] = history[1:].transpose(0, 1)
        self._step.zero_()
        self._endings.zero_()

    def store(self, transition: Tensor, true_com: Tensor) -> None:
        place = self._step + (self.window - 1)
        self._current.transition.index_copy_(1, place, transition[:, None])
        self._current.episode.index_copy_(1, place, self._endings[:, None])
        self._current.true_com.index_copy_(1, self._step, true_com[:, None])

    def end_step(self, dones: Tensor) -> None:
        self._endings.add_(dones)
        self._step.add_(1)

    def finish(self) -> None:
        """Keep the rollout, in place of the oldest."""
        first = self._rollouts % REPLAYED_ROLLOUTS * self.tables
        for kept, current in zip(self._kept, self._current, strict=True):
            kept[first : first + self.tables] = current
        self._rollouts += 1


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
        self._descent = GradientDescent("the students", ensemble, self.optimizer, self._loss, MAX_GRAD_NORM, ranks)
        self._act = Graphed(self._steer, "the students' policy", self._device)
        self._end_step = Graphed(self._note_endings, "the storing of endings", self._device)

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: VecEnv, cfg: dict[str, Any], device: str) -> "Adaptation":
        algorithm_class, options = resolve_class(cfg["algorithm"])
        teacher_class, teacher_options = resolve_class(cfg["actor"])
        teacher = teacher_class(obs, cfg["obs_groups"], "actor", env.num_actions, **teacher_options)
        ensemble = AdaptationEnsemble(options.pop("students"), obs["transition"].shape[1])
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
