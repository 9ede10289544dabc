"""rsl-rl's runner configs: the three learners of `phys2real train`, and rsl-rl's stock PPO."""

import pkgutil
from typing import Any

from isaaclab.utils import configclass
from isaaclab_rl.rsl_rl import RslRlMLPModelCfg, RslRlOnPolicyRunnerCfg, RslRlPpoAlgorithmCfg

from phys2real.learning.plan import ACTOR_GROUPS, CRITIC_GROUPS, learner_settings
from phys2real.runs.info import Learner

_RESUMING = "phys2real_tasks.agents.resuming:Resuming"
"""Followed by an algorithm's name, this is the subclass that also resumes the curriculum."""


@configclass
class MuonPpoCfg:
    """The options of `phys2real.learning.ppo.MuonPPO`. `learning.plan` gives the values."""

    class_name: str = ""
    num_learning_epochs: int = 0
    num_mini_batches: int = 0
    learning_rate: float = 0.0
    final_learning_rate: float = 0.0
    decay_iterations: int = 0
    entropy_coef: float = 0.0
    gamma: float = 0.0
    lam: float = 0.0
    clip_param: float = 0.0
    max_grad_norm: float = 0.0


@configclass
class AdaptationCfg:
    """The options of `phys2real.learning.adaptation.Adaptation`. `learning.plan` gives the values."""

    class_name: str = ""
    students: int = 0
    window: int = 0
    learning_rate: float = 0.0
    decay_iterations: int = 0
    num_mini_batches: int = 0


def runner_cfg(object_name: str, env_cfg_entry_point: str, learner: Learner) -> RslRlOnPolicyRunnerCfg:
    """The config of a learner of `phys2real train`, with the hyperparameters of the task's preset.

    The paper's preset has a fixed action noise, so there `entropy_coef` acts only with
    `agent.actor.distribution_cfg.learn_std=True`.

    Args:
        object_name: Goes into the name of the log folder.
        env_cfg_entry_point: The environment's config class, as `module:Class`.
        learner: The teacher, the adaptation ensemble (`students`) or the baseline (`dr`).
    """
    task = pkgutil.resolve_name(env_cfg_entry_point)().default_task()
    budget = task.preset.hyperparameters.budget
    iterations = budget.student_iterations if learner == "students" else budget.teacher_iterations
    settings = learner_settings(learner, task, iterations)
    algorithm_cfg, algorithm = (AdaptationCfg, "Adaptation") if learner == "students" else (MuonPpoCfg, "MuonPPO")
    parts: dict[str, Any] = {
        role: RslRlMLPModelCfg(**settings[role]) for role in ("actor", "critic") if role in settings
    }
    parts["algorithm"] = algorithm_cfg(**settings["algorithm"] | {"class_name": _RESUMING + algorithm})
    return RslRlOnPolicyRunnerCfg(
        **{**settings, **parts},
        experiment_name=f"phys2real_{object_name}_{learner}",
        max_iterations=iterations,
        save_interval=25,
    )


def stock_runner_cfg(object_name: str) -> RslRlOnPolicyRunnerCfg:
    """The config of a teacher that is trained with rsl-rl's own PPO and networks."""
    network: dict[str, Any] = {"hidden_dims": [128, 128], "activation": "relu", "obs_normalization": False}
    return RslRlOnPolicyRunnerCfg(
        experiment_name=f"phys2real_{object_name}_stock",
        max_iterations=300,
        save_interval=25,
        num_steps_per_env=24,
        obs_groups={"actor": list(ACTOR_GROUPS["teacher"]), "critic": list(CRITIC_GROUPS)},
        actor=RslRlMLPModelCfg(**network, distribution_cfg=RslRlMLPModelCfg.GaussianDistributionCfg(init_std=1.0)),
        critic=RslRlMLPModelCfg(**network),
        algorithm=RslRlPpoAlgorithmCfg(
            class_name=_RESUMING + "PPO",
            num_learning_epochs=3,
            num_mini_batches=8,
            schedule="adaptive",
            learning_rate=1e-3,
            desired_kl=0.02,
            gamma=0.97,
            lam=0.9,
            entropy_coef=0.004,
            clip_param=0.2,
            max_grad_norm=1.0,
            value_loss_coef=1.0,
            use_clipped_value_loss=True,
        ),
    )
