"""rsl-rl's settings for each learner. `phys2real train` and `isaaclab train` both take them from here."""

from typing import Any

from phys2real.runs.info import Learner, Network, Phase
from phys2real.task.settings import TaskSettings

ROLLOUT_STEPS = 12
STUDENTS = 10
REFINING_LEARNING_RATE = 2.3e-3
"""PPO's first phase falls to this rate, and each later phase starts from it."""
LAST_LEARNING_RATE = 4e-4
OBSTACLE_LEARNING_RATE = 4e-3
"""A phase among obstacles starts from this rate, as it has new features to learn."""
ACTOR_GROUPS = {"teacher": ["policy", "com"], "dr": ["policy"]}
"""The observation groups of each actor. The `dr` baseline differs from the teacher in nothing else."""
CRITIC_GROUPS = ["policy", "true_com", "privileged"]
ACTION_NOISE = 1.2
"""The deviation of a policy's exploration in the object's frame, in steps. Kept this high to the end, it gives quicker
and finer pushes than one that is learned."""
GENERAL_ACTION_NOISE = 0.9
"""That of a policy for any outline, at first. It is learned."""
GENERAL_NETWORK = Network(hidden_layers=(128, 128, 128))
GENERAL_DISCOUNT = 0.988
"""A policy for any outline looks farther ahead, as the way around a large object or out of a hollow is long."""
_FOR_ONE_OBJECT = {"learning_rate": 1.4e-2, "clip_param": 0.3, "num_mini_batches": 12, "lam": 0.9}
_FOR_ANY_OUTLINE = {"learning_rate": 8e-3, "clip_param": 0.2, "num_mini_batches": 16, "lam": 0.92}


def learner_settings(
    learner: Learner,
    settings: TaskSettings,
    iterations: int,
    refining: bool = False,
    network: Network | None = None,
) -> dict[str, Any]:
    """The runner's settings. The learning rate decays over `iterations`, from a lower start if `refining` weights."""
    is_general = settings.frame == "contact"
    actor = _model(network or Network()) | {
        "distribution_cfg": {
            "class_name": "GaussianDistribution",
            "init_std": GENERAL_ACTION_NOISE if is_general else ACTION_NOISE,
            "learn_std": is_general,
            "std_type": "log",
            "std_range": (0.03, 1.0 if is_general else ACTION_NOISE),
        }
    }
    if learner == "students":
        chosen = _students(settings, iterations, refining)
    else:
        critic = _model(GENERAL_NETWORK if is_general else Network())
        chosen = {"critic": critic} | _ppo(learner, settings, iterations, refining)
    return {"actor": actor} | chosen


def phase_settings(phase: Phase, settings: TaskSettings) -> dict[str, Any]:
    """The runner's settings for a phase of a run. Students always load one checkpoint: their teacher's."""
    has_own_weights = len(phase.starts_from) > (phase.learner == "students")
    chosen = learner_settings(phase.learner, settings, phase.iterations, has_own_weights, phase.network)
    if phase.has_obstacles:
        chosen["algorithm"]["learning_rate"] = OBSTACLE_LEARNING_RATE
    if phase.rollout_steps is not None:
        chosen["num_steps_per_env"] = phase.rollout_steps
    if phase.learning_rate is not None:
        chosen["algorithm"]["learning_rate"] = phase.learning_rate
    return chosen


def _model(network: Network) -> dict[str, Any]:
    return {
        "class_name": "phys2real.learning.mirror:MirrorModel",
        "hidden_dims": list(network.hidden_layers),
        "activation": network.activation,
    }


def _ppo(learner: Learner, settings: TaskSettings, iterations: int, refining: bool) -> dict[str, Any]:
    is_general = settings.frame == "contact"
    algorithm = {
        "class_name": "phys2real.learning.ppo:MuonPPO",
        "num_learning_epochs": 1,
        "final_learning_rate": REFINING_LEARNING_RATE,
        "decay_iterations": iterations,
        "entropy_coef": 0.012,
        "gamma": (GENERAL_DISCOUNT if is_general else 0.98) ** settings.stride,
        "max_grad_norm": 1.0,
        **(_FOR_ANY_OUTLINE if is_general else _FOR_ONE_OBJECT),
    }
    if refining:
        algorithm |= {"learning_rate": REFINING_LEARNING_RATE, "final_learning_rate": LAST_LEARNING_RATE}
    return {
        "num_steps_per_env": ROLLOUT_STEPS,
        "obs_groups": {"actor": list(ACTOR_GROUPS[learner]), "critic": list(CRITIC_GROUPS)},
        "algorithm": algorithm,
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
