"""rsl-rl's settings for each learner. `phys2real train` and `isaaclab train` both take them from here."""

from typing import Any

from phys2real.task.settings import TaskSettings

HIDDEN_LAYERS = [128, 128]
ACTIVATION = "relu"
ROLLOUT_STEPS = 12
STUDENTS = 10
LEARNING_RATES = (8e-3, 2.3e-3, 4e-4)
"""At the start, where refining takes over, and at the end."""


def _mlp() -> dict[str, Any]:
    return {
        "class_name": "phys2real.learning.mirror:MirrorModel",
        "hidden_dims": HIDDEN_LAYERS,
        "activation": ACTIVATION,
    }


def _actor() -> dict[str, Any]:
    noise = {"class_name": "GaussianDistribution", "init_std": 0.9, "std_type": "log", "std_range": (0.03, 1.0)}
    return {**_mlp(), "distribution_cfg": noise}


def ppo(settings: TaskSettings, iterations: int, *, sees_com: bool, refining: bool = False) -> dict[str, Any]:
    """The teacher, or the `dr` baseline, which differs only in that its actor is not told the CoM."""
    first_rate, last_rate = LEARNING_RATES[1:] if refining else LEARNING_RATES[:2]
    return {
        "num_steps_per_env": ROLLOUT_STEPS,
        "obs_groups": {
            "actor": ["policy", "com"] if sees_com else ["policy"],
            "critic": ["policy", "true_com", "privileged"],
        },
        "actor": _actor(),
        "critic": _mlp(),
        "algorithm": {
            "class_name": "phys2real.learning.ppo:MuonPPO",
            "num_learning_epochs": 1,
            "num_mini_batches": 12,
            "learning_rate": first_rate,
            "final_learning_rate": last_rate,
            "decay_iterations": iterations,
            "entropy_coef": 0.008,
            "gamma": 0.98**settings.stride,
            "lam": 0.9,
            "clip_param": 0.2,
            "max_grad_norm": 1.0,
        },
    }


def students(settings: TaskSettings, iterations: int, *, refining: bool = False) -> dict[str, Any]:
    """The ensemble, beside the frozen teacher. Its learning rate decays over `iterations`."""
    return {
        "num_steps_per_env": 4 * ROLLOUT_STEPS,  # long beside the window, whose first steps are encoded twice
        "obs_groups": {"actor": ["policy", "com"], "students": ["transition", "true_com"]},
        "actor": _actor(),
        "algorithm": {
            "class_name": "phys2real.learning.adaptation:Adaptation",
            "students": STUDENTS,
            "window": settings.window,
            "learning_rate": 1e-3 if refining else 1e-2,
            "decay_iterations": iterations,
            "num_mini_batches": 120,
        },
    }
