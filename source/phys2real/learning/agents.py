"""rsl-rl's settings for each learner. `phys2real train` and `isaaclab train` both take them from here."""

from typing import Any

from phys2real.pushing.settings import TaskSettings

HIDDEN_LAYERS = [128, 128]
ACTIVATION = "relu"
ROLLOUT_STEPS = 24
STUDENTS = 10


def _mlp() -> dict[str, Any]:
    return {"class_name": "MLPModel", "hidden_dims": HIDDEN_LAYERS, "activation": ACTIVATION}


def _actor() -> dict[str, Any]:
    noise = {"class_name": "GaussianDistribution", "init_std": 0.7, "std_type": "log", "std_range": (0.03, 1.0)}
    return {**_mlp(), "distribution_cfg": noise}


def ppo(settings: TaskSettings, *, sees_com: bool, refining: bool = False) -> dict[str, Any]:
    """The teacher, or the `dr` baseline, which differs only in that its actor is not told the CoM."""
    return {
        "num_steps_per_env": ROLLOUT_STEPS,
        "obs_groups": {
            "actor": ["policy", "com"] if sees_com else ["policy"],
            "critic": ["policy", "true_com", "privileged"],
        },
        "actor": _actor(),
        "critic": _mlp(),
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": 3,
            "num_mini_batches": 8,
            "learning_rate": 3e-4 if refining else 1e-3,
            "schedule": "adaptive",
            "desired_kl": 0.006 if refining else 0.02,
            "entropy_coef": 0.001 if refining else 0.004,
            "gamma": 0.98**settings.stride,
            "lam": 0.9,
            "clip_param": 0.2,
            "value_loss_coef": 1.0,
            "use_clipped_value_loss": False,
            "max_grad_norm": 1.0,
        },
    }


def students(settings: TaskSettings, iterations: int, *, refining: bool = False) -> dict[str, Any]:
    """The ensemble, beside the frozen teacher. Its learning rate decays over `iterations`."""
    return {
        "num_steps_per_env": 2 * ROLLOUT_STEPS,  # long beside the window, whose first steps are encoded twice
        "obs_groups": {"actor": ["policy", "com"]},
        "actor": _actor(),
        "algorithm": {
            "class_name": "phys2real.learning.adaptation:Adaptation",
            "students": STUDENTS,
            "window": settings.window,
            "learning_rate": 1e-3 if refining else 1e-2,
            "decay_iterations": iterations,
            "num_mini_batches": 240,
        },
    }
