"""The learners of `phys2real.learning.agents`, in the form that `isaaclab train` and `play` take."""

from typing import Any

from isaaclab.utils import configclass
from isaaclab_rl.rsl_rl import RslRlMLPModelCfg, RslRlOnPolicyRunnerCfg

from phys2real.learning.plan import Budget, learner_settings
from phys2real.runs.run import Learner
from phys2real.task.settings import TaskSettings


@configclass
class MuonPpoCfg:
    """The options of `phys2real.learning.ppo.MuonPPO`. Values come from `learning.agents`."""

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
    """The options of `phys2real.learning.adaptation.Adaptation`. Values come from `learning.agents`."""

    class_name: str = ""
    students: int = 0
    window: int = 0
    learning_rate: float = 0.0
    decay_iterations: int = 0
    num_mini_batches: int = 0


def runner_cfg(object_name: str, learner: Learner) -> RslRlOnPolicyRunnerCfg:
    iterations = Budget().student_iterations if learner == "students" else Budget().teacher_iterations
    settings = learner_settings(learner, TaskSettings(), iterations, refining=False)
    algorithm_class = AdaptationCfg if learner == "students" else MuonPpoCfg
    parts: dict[str, Any] = {
        role: RslRlMLPModelCfg(**settings[role]) for role in ("actor", "critic") if role in settings
    }
    parts["algorithm"] = algorithm_class(**settings["algorithm"])
    return RslRlOnPolicyRunnerCfg(
        **{**settings, **parts},
        experiment_name=f"phys2real_{object_name}_{learner}",
        max_iterations=iterations,
        save_interval=25,
    )
