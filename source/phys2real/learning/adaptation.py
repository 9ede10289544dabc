"""Phase 2 as an rsl-rl algorithm: training the adaptation ensemble (the students), as in rapid motor adaptation.

The teacher is frozen, and is given the ensemble's estimate in place of the true CoM (`AdaptivePolicy`), so the students
learn from the pushes that they will cause on a robot. Recent rollouts are kept in a `SequenceBuffer`. `Adaptation` fits
each student to its own random mini-batches of them, by Gaussian negative log-likelihood.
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
from phys2real.task.observations import COM_SCALE
from phys2real.task.terms import com_group_from_estimate

type EstimateToComGroup = Callable[[Tensor], Tensor]
"""Converts the ensemble's estimate (n, 2) into the teacher's observation group `com`."""


def _com_group_of(env: VecEnv) -> EstimateToComGroup | None:
    """The conversion that the task's preset needs, or None if the teacher takes the estimate as it is."""
    unwrapped = getattr(env, "unwrapped", env)  # `isaaclab train` wraps it
    scene = unwrapped.task.scene
    settings = unwrapped.task.settings
    if settings.preset.com_group_is_estimate:
        return None

    def to_com_group(estimate: Tensor) -> Tensor:
        return com_group_from_estimate(scene, unwrapped.read_state(), estimate)

    return to_com_group


class AdaptivePolicy(nn.Module):
    """The frozen teacher, acting on the ensemble's estimate of the CoM. Call `reset` after each environment step."""

    def __init__(
        self,
        teacher: MLPModel,
        ensemble: AdaptationEnsemble,
        obs: TensorDict,
        window: int,
        to_com_group: EstimateToComGroup | None = None,
    ) -> None:
        """Allocate the history of each environment.

        Args:
            teacher: The trained actor, which takes the groups `policy` and `com`.
            ensemble: The students.
            obs: An observation, which gives the sizes and the device.
            window: The number of steps over which the students sum their evidence.
            to_com_group: Converts an estimate into the group `com`. If None, the estimate is that group.
        """
        super().__init__()
        self._to_com_group = to_com_group
        self.teacher = teacher.requires_grad_(False)
        self.ensemble = ensemble
        self._state_size = obs["policy"].shape[1]
        self._transitions = obs["transition"].new_zeros(window, *obs["transition"].shape)
        """A ring buffer (window, n, features) of the latest transitions. A reset does not clear it."""
        self._evidence = self._transitions.new_zeros(window, ensemble.students, EVIDENCE_SIZE, len(obs))
        """A ring buffer of the evidence in each of those transitions."""
        self._oldest = torch.zeros(1, dtype=torch.long, device=self._transitions.device)
        """The index in both ring buffers that the next step overwrites."""
        self._total = torch.zeros_like(self._evidence[0])
        """The sum of the evidence since the episode began, or over the window if that is shorter."""
        self._age = self._transitions.new_zeros(len(obs))

    @property
    def history(self) -> Tensor:
        """The latest transitions (window, n, features), oldest first, with zeros before each episode's start."""
        return self._transitions[self._oldest_first()] * self._is_in_episode()[..., None]

    @property
    def output_std(self) -> Tensor:
        """The action noise, which rsl-rl logs. There is none, as there is none on a robot."""
        return self._age.new_zeros(1)

    @torch.no_grad()
    def forward(self, obs: TensorDict) -> Tensor:
        """Add the latest transition to the window, and return actions (n, 2). All state is updated in place."""
        window = len(self._transitions)
        evidence = self.ensemble.evidence(obs["transition"][None])
        leaving = self._evidence.index_select(0, self._oldest)[0] * (self._age >= window).float()
        self._total.add_(evidence - leaving)
        self._transitions.index_copy_(0, self._oldest, obs["transition"][None])
        self._evidence.index_copy_(0, self._oldest, evidence[None])
        self._oldest.add_(1).remainder_(window)
        self._age.add_(1)

        estimate, _ = pool(*self.ensemble.predict(self._total))
        com = estimate if self._to_com_group is None else self._to_com_group(estimate)
        return self.teacher({"policy": obs["policy"], "com": com})

    def reset(self, dones: Tensor) -> None:
        """Clear the window of each environment whose episode has ended, as `dones` (n,) marks them."""
        goes_on = 1.0 - dones.float()
        self._total.mul_(goes_on)
        self._age.mul_(goes_on)

    @torch.no_grad()
    def weights_changed(self) -> None:
        """Recompute the cached evidence of every step in the window. Call this after the ensemble has changed."""
        for transitions, evidence in zip(self._transitions, self._evidence, strict=True):
            evidence.copy_(self.ensemble.evidence(transitions[None]))
        self._total.copy_((self._evidence[self._oldest_first()] * self._is_in_episode()[:, None, None]).sum(dim=0))

    def _oldest_first(self) -> Tensor:
        """The indices (window,) into the ring buffers, in order of time."""
        window = len(self._transitions)
        return (self._oldest + torch.arange(window, device=self._oldest.device)) % window

    def _is_in_episode(self) -> Tensor:
        """Whether each step of the window (window, n), oldest first, belongs to its environment's current episode."""
        steps_ago = torch.arange(len(self._transitions), 0, -1, device=self._age.device)
        return steps_ago[:, None] <= self._age

    def as_onnx(self, verbose: bool = False) -> Any:
        """The module that `isaaclab play` exports: only the teacher, if the group `com` depends on the state."""
        if self._to_com_group is not None:
            return self.teacher.as_onnx(verbose)
        window, _, features = self._transitions.shape
        return _Stateless(self, self._state_size, (window, features)).cpu()

    def as_jit(self) -> nn.Module:
        """The same module as `as_onnx` gives, traced for TorchScript."""
        module = self.as_onnx()
        return torch.jit.trace(module, module.get_dummy_inputs())


class _Stateless(nn.Module):
    """An `AdaptivePolicy` that takes its whole window as an input."""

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
"""The number of rollouts that the buffer keeps."""


class Sequences(NamedTuple):
    """Rollouts of one environment each. The first two fields begin with the steps that preceded the rollout."""

    transition: Tensor
    """(..., window - 1 + steps, features)"""
    episode: Tensor
    """(..., window - 1 + steps): how many episodes have ended since the rollout began."""
    true_com: Tensor
    """(..., steps, 2)"""


class SequenceBuffer:
    """The latest rollouts. For each, call `begin`; then `store` and `end_step` at every step; then `finish`.

    The write position is a tensor, so that a CUDA graph can hold the storing of a step.
    """

    def __init__(self, history: Tensor, rollout_steps: int) -> None:
        """`history` (window, n, features) is the policy's, and gives the sizes and the device."""
        self.window, self.num_envs, features = history.shape
        self.rollout_steps = rollout_steps
        length = self.window - 1 + rollout_steps

        def zeros(rows: int) -> Sequences:
            shapes = (length, features), (length,), (rollout_steps, 2)
            return Sequences(*(history.new_zeros(rows, *shape) for shape in shapes))

        self._current = zeros(self.num_envs)
        self._kept = zeros(REPLAYED_ROLLOUTS * self.num_envs)
        self._rollouts = 0
        self._step = torch.zeros(1, dtype=torch.long, device=history.device)
        self._endings = history.new_zeros(self.num_envs)

    @property
    def count(self) -> int:
        """The number of stored sequences."""
        return self.num_envs * min(self._rollouts, REPLAYED_ROLLOUTS)

    def rows(self, ids: Tensor) -> Sequences:
        """The sequences with these indices (...), each below `count`."""
        return Sequences(*(field.index_select(0, ids.flatten()).unflatten(0, ids.shape) for field in self._kept))

    def begin(self, history: Tensor) -> None:
        """Start a rollout with the policy's `history` (window, n, features)."""
        self._current.transition[:, : self.window - 1] = history[1:].transpose(0, 1)
        self._step.zero_()
        self._endings.zero_()

    def store(self, transition: Tensor, true_com: Tensor) -> None:
        """Store a step's transition (n, features) and its label (n, 2)."""
        place = self._step + (self.window - 1)
        self._current.transition.index_copy_(1, place, transition[:, None])
        self._current.episode.index_copy_(1, place, self._endings[:, None])
        self._current.true_com.index_copy_(1, self._step, true_com[:, None])

    def end_step(self, dones: Tensor) -> None:
        """Note which episodes (n,) ended in the step, and move on to the next."""
        self._endings.add_(dones)
        self._step.add_(1)

    def finish(self) -> None:
        """Keep the rollout, in place of the oldest."""
        first = self._rollouts % REPLAYED_ROLLOUTS * self.num_envs
        for kept, current in zip(self._kept, self._current, strict=True):
            kept[first : first + self.num_envs] = current
        self._rollouts += 1


SEQUENCES_PER_BATCH = 24
"""A mini-batch holds this many sequences for each student, for every 1,024 environments."""
SCORING_STRIDE = 4
"""Neighbouring windows hold nearly the same steps, so the loss is computed at every fourth step only."""


class Adaptation:
    """The rsl-rl algorithm of phase 2. It needs a teacher's checkpoint to be loaded before it learns."""

    def __init__(
        self,
        policy: AdaptivePolicy,
        rollout_steps: int,
        learning_rate: float,
        decay_iterations: int,
        num_mini_batches: int,
        ranks: int,
    ) -> None:
        """Set up the buffer, the optimiser and the graphs.

        Args:
            policy: The teacher with the ensemble.
            rollout_steps: The steps of each environment in an iteration.
            learning_rate: The learning rate at the start. It decays linearly to 2% of this.
            decay_iterations: The number of iterations over which it decays.
            num_mini_batches: The gradient steps in an iteration.
            ranks: The number of processes whose gradients are averaged.
        """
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
        self._descent = GradientDescent(
            "the students", ensemble, self.optimizer, self._loss, max_grad_norm=1.0, ranks=ranks
        )
        self._act = Graphed(self._steer, "the students' policy", self._device)
        self._end_step = Graphed(self._note_endings, "the storing of endings", self._device)

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: VecEnv, cfg: dict[str, Any], device: str) -> "Adaptation":
        """Build the algorithm for rsl-rl's runner.

        Args:
            obs: An observation, which gives the sizes of the groups.
            env: The environment.
            cfg: The runner's config.
            device: Where to train.
        """
        algorithm_class, options = resolve_class(cfg["algorithm"])
        teacher_class, teacher_options = resolve_class(cfg["actor"])
        teacher = teacher_class(obs, cfg["obs_groups"], "actor", env.num_actions, **teacher_options)
        ensemble = AdaptationEnsemble(options.pop("students"), obs["transition"].shape[1])
        policy = AdaptivePolicy(teacher, ensemble, obs.to(device), options.pop("window"), _com_group_of(env)).to(device)
        ranks = cfg["multi_gpu"]["world_size"] if cfg["multi_gpu"] else 1
        return algorithm_class(policy, cfg["num_steps_per_env"], ranks=ranks, **options)

    def act(self, obs: TensorDict) -> Tensor:
        """The teacher's actions (n, 2) under the ensemble's estimate. The step is stored."""
        if not self._has_teacher:
            raise InputError("The students need a trained teacher. Give its checkpoint with --checkpoint.")
        if not self._is_rolling_out:
            self.sequences.begin(self.policy.history)
            self._is_rolling_out = True
        return self._act(obs["policy"], obs["transition"], obs["true_com"])

    def process_env_step(self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]) -> None:
        """Note which episodes have ended.

        Args:
            obs: Not needed.
            rewards: Not needed.
            dones: Which episodes ended (n,).
            extras: Not needed.
        """
        self._end_step(dones)

    def compute_returns(self, obs: TensorDict) -> None:
        """Finish the rollout. Supervised learning has no returns."""
        self.sequences.finish()
        self._is_rolling_out = False

    def update(self) -> dict[str, Tensor]:
        """Fit the students, and return the mean losses. They stay on the device, until the logger reads them."""
        per_student = SEQUENCES_PER_BATCH * max(1, self.sequences.num_envs // 1024)
        shape = self.num_mini_batches, self.policy.ensemble.students, per_student
        batches = torch.randint(self.sequences.count, shape, device=self._device)
        strides = torch.arange(self.sequences.rollout_steps, device=self._device)
        scored_steps = strides[: len(strides) - len(strides) % SCORING_STRIDE].view(-1, SCORING_STRIDE).T

        metrics = []
        for number, rows in enumerate(batches):
            done = self._updates + number / self.num_mini_batches
            self.learning_rate = decayed(self._peak_rate, 0.02 * self._peak_rate, done / self._decay_iterations)
            metrics.append(self._descent.step(self.learning_rate, rows, scored_steps[number % SCORING_STRIDE]))
        self._updates += 1
        self.policy.weights_changed()
        nll, squared_error = torch.stack(metrics).mean(dim=0)
        return {"nll": nll, "com_error": COM_SCALE * squared_error.sqrt()}

    def predict(self, batch: Sequences, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Each student's means and variances (students, sequences * steps, 2) at these steps of its own sequences.

        Each transition is encoded once, and shared by all the windows that contain it.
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
        """The checkpoint, which holds the teacher too."""
        return {
            "actor_state_dict": self.policy.teacher.state_dict(),
            "ensemble_state_dict": self.policy.ensemble.state_dict(),
            "updates": self._updates,
        }

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None, strict: bool) -> bool:
        """Load the teacher from a PPO checkpoint, or everything from one of this phase.

        Args:
            loaded_dict: The checkpoint.
            load_cfg: Its key `iteration` says whether to resume the iteration count. If None, it is resumed.
            strict: Whether the state dicts must match exactly.

        Returns:
            Whether the iteration count was resumed.
        """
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
        """Give every rank the weights of rank 0."""
        for tensor in self.policy.state_dict().values():
            torch.distributed.broadcast(tensor, src=0)
