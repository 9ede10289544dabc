"""The hyperparameters and iteration counts with which each preset is trained. `learning.plan` makes phases of them."""

from dataclasses import dataclass

from pydantic import Field

from phys2real.core.files import Record

MAX_ENVS = 2**20


class TrainingBudget(Record):
    """The iterations of each phase. The `dr` baseline always gets as many as the teacher."""

    teacher_iterations: int = Field(180, ge=1)
    """Phase 1: PPO with the true CoM."""
    noise_iterations: int = Field(60, ge=1)
    """Phase 1.5: PPO with a noisy CoM."""
    finetune_iterations: int = Field(100, ge=1)
    """Fine-tuning, from another run's weights or in Isaac Lab."""
    student_iterations: int = Field(20, ge=1)
    """Phase 2: the adaptation ensemble."""
    obstacle_iterations: int = Field(0, ge=0)
    """PPO among obstacles, after all other phases."""
    num_envs: int | None = Field(None, ge=1, le=MAX_ENVS)
    """Environments on each rank. If None, each phase gets a number that suits its engine and the device."""


GENERAL_BUDGET = TrainingBudget(
    teacher_iterations=270, noise_iterations=330, finetune_iterations=200, student_iterations=24
)
"""The budget of a policy for more than one object."""
SPECIALISING_BUDGET = TrainingBudget(finetune_iterations=16, student_iterations=2)
"""The budget for fine-tuning such a policy on one object."""
FINISHING_ITERATIONS = 10
"""Iterations of fine-tuning in Isaac Lab after the planar phases. More gave no measurable gain."""


@dataclass(frozen=True)
class Hyperparameters:
    """How a preset is trained. Actions and their noise are in units of the task's `max_step`."""

    budget: TrainingBudget
    hidden_layers: tuple[int, ...]
    """The widths of the actor's and of the critic's hidden layers."""
    action_noise: float
    """The standard deviation of the exploration noise at the start."""
    max_action_noise: float
    learns_action_noise: bool
    """Whether PPO adapts that standard deviation."""
    gamma: float
    """The discount for a step of 4 cm. It is rescaled for other step sizes."""
    lam: float
    """The lambda of generalised advantage estimation."""
    learning_rate: float
    """The learning rate at the start of phase 1."""
    clip_param: float
    num_mini_batches: int
    compact_rollout_steps: int | None = None
    """A shorter rollout, if one is enough for an object that is small beside the workspace. It saves time on a CPU."""
    rollout_steps: int = 12
    """The steps of each environment in one PPO iteration."""
    entropy_coef: float = 0.012
    refining_learning_rate: float = 2.3e-3
    """Phase 1 decays to this learning rate, and each later phase starts from it."""
    final_learning_rate: float = 4e-4
    """The later phases decay to this learning rate."""
    obstacle_learning_rate: float = 4e-3
    """A phase among obstacles starts from this higher rate, because it has new features to learn."""
    com_noise: float = 0.015
    """The standard deviation of the error in the CoM that the teacher is given in phase 1.5 [m]."""
    students: int = 10
    """The number of networks in the adaptation ensemble."""


PAPER_HYPERPARAMETERS = Hyperparameters(
    budget=TrainingBudget(),
    hidden_layers=(128, 128),
    # Noise that stays this high to the end gives quicker and finer pushes than noise that is learned.
    action_noise=1.2,
    max_action_noise=1.2,
    learns_action_noise=False,
    gamma=0.98,
    lam=0.9,
    learning_rate=1.4e-2,
    clip_param=0.3,
    num_mini_batches=12,
    compact_rollout_steps=6,
)

GENERAL_HYPERPARAMETERS = Hyperparameters(
    budget=GENERAL_BUDGET,
    hidden_layers=(128, 128, 128),
    action_noise=0.9,
    max_action_noise=1.0,
    learns_action_noise=True,
    gamma=0.988,  # a longer horizon: the way around a large object, or out of a hollow, takes many steps
    lam=0.92,
    learning_rate=8e-3,
    clip_param=0.2,
    num_mini_batches=16,
)
