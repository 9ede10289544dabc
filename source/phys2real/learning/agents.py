"""rsl-rl's settings for each learner. `phys2real train` and `isaaclab train` both take them from here."""

from typing import Any

from phys2real.runs.info import Learner, Network
from phys2real.task.settings import TaskSettings

ROLLOUT_STEPS = 12
STUDENTS = 10
FIRST_LEARNING_RATE = 8e-3
REFINING_LEARNING_RATE = 2.3e-3
"""PPO's first phase falls to this rate, and each later phase starts from it."""
LAST_LEARNING_RATE = 4e-4
ACTOR_GROUPS = {"teacher": ["policy", "com"], "dr": ["policy"]}
"""The observation groups of each actor. The `dr` baseline differs from the teacher in nothing else."""
CRITIC_GROUPS = ["policy", "true_com", "privileged"]
INITIAL_ACTION_NOISE = 0.9
GENERAL_NETWORK = Network(hidden_layers=(128, 128, 128))
GENERAL_DISCOUNT = 0.988
"""A policy for any outline looks farther ahead, as the way around a large object or out of a hollow is long."""
_FOR_ANY_OUTLINE = {"num_mini_batches": 16, "entropy_coef": 0.012, "lam": 0.92}


def learner_settings(
    learner: Learner, settings: TaskSettings, iterations: int, refining: bool = False, network: Network | None = None
) -> dict[str, Any]:
    """The runner's settings. The learning rate decays over `iterations`, from a lower start if `refining` weights."""
    actor = _model(network or Network()) | {
        "distribution_cfg": {
            "class_name": "GaussianDistribution",
            "init_std": INITIAL_ACTION_NOISE,
            "std_type": "log",
            "std_range": (0.03, 1.0),
        }
    }
    if learner == "students":
        return {"actor": actor} | _students(settings, iterations, refining)
    if settings.frame == "object":
        return {"actor": actor, "critic": _model(Network())} | _ppo(learner, settings, iterations, refining)
    general = _ppo(learner, settings, iterations, refining)
    general["algorithm"] |= _FOR_ANY_OUTLINE | {"gamma": GENERAL_DISCOUNT**settings.stride}
    return {"actor": actor, "critic": _model(GENERAL_NETWORK)} | general


def _model(network: Network) -> dict[str, Any]:
    return {
        "class_name": "phys2real.learning.mirror:MirrorModel",
        "hidden_dims": list(network.hidden_layers),
        "activation": network.activation,
    }


def _ppo(learner: Learner, settings: TaskSettings, iterations: int, refining: bool) -> dict[str, Any]:
    return {
        "num_steps_per_env": ROLLOUT_STEPS,
        "obs_groups": {"actor": list(ACTOR_GROUPS[learner]), "critic": list(CRITIC_GROUPS)},
        "algorithm": {
            "class_name": "phys2real.learning.ppo:MuonPPO",
            "num_learning_epochs": 1,
            "num_mini_batches": 12,
            "learning_rate": REFINING_LEARNING_RATE if refining else FIRST_LEARNING_RATE,
            "final_learning_rate": LAST_LEARNING_RATE if refining else REFINING_LEARNING_RATE,
            "decay_iterations": iterations,
            "entropy_coef": 0.008,
            "gamma": 0.98**settings.stride,
            "lam": 0.9,
            "clip_param": 0.2,
            "max_grad_norm": 1.0,
        },
    }


def _students(settings: TaskSettings, iterations: int, refining: bool) -> dict[str, Any]:
    return {
        "num_steps_per_env": 4 * ROLLOUT_STEPS,  # long beside the window, whose first steps are encoded twice
        "obs_groups": {"actor": list(ACTOR_GROUPS["teacher"]), "students": ["transition", "true_com"]},
        "algorithm": {
            "class_name": "phys2real.learning.adaptation:Adaptation",
            "students": STUDENTS,
            "window": settings.window,
            "learning_rate": 1e-3 if refining else 1e-2,
            "decay_iterations": iterations,
            "num_mini_batches": 120,
        },
    }
