"""The plan of a run: its phases, the engine of each, and the config that rsl-rl's runner gets for each.

| Phase | Name                 | What it trains                                                                  |
|-------|----------------------|---------------------------------------------------------------------------------|
| 1     | `teacher`            | PPO, with the true CoM as an input                                              |
| 1.5   | `teacher-noise`      | the same policy, with an error in the CoM that is fixed for each episode        |
| 2     | `students`           | the adaptation ensemble, which estimates the CoM; the teacher is frozen         |
|       | `dr`, `dr-refine`    | the domain randomisation baseline: the teacher's training without the CoM input |
|       | `*-finetune`         | weights from another run, or from the planar engine in Isaac Lab                |
|       | `*-obstacles`        | the teacher and the baseline among obstacles, if that is asked for              |

`phys2real train` and `isaaclab train` both take their configs from here. This module does not import torch.
"""

from collections.abc import Mapping
from typing import Any, Literal

import shapely

from phys2real.objects.model import PushObject
from phys2real.runs.info import Engine, Learner, Network, Phase, among_obstacles
from phys2real.task.settings import TaskSettings
from phys2real.task.training import TrainingBudget

ACTOR_GROUPS = {"teacher": ["policy", "com"], "dr": ["policy"]}
"""The observation groups of each actor. The `dr` baseline differs from the teacher in nothing else."""
CRITIC_GROUPS = ["policy", "true_com", "privileged"]
"""The critic is asymmetric: it also sees the simulator's true state."""


def learner_settings(
    learner: Learner,
    settings: TaskSettings,
    iterations: int,
    refining: bool = False,
    network: Network | None = None,
) -> dict[str, Any]:
    """The config of rsl-rl's runner for one learner.

    Args:
        learner: The teacher, the adaptation ensemble (`students`) or the baseline (`dr`).
        settings: The task, whose preset gives the hyperparameters.
        iterations: The number of iterations over which the learning rate decays.
        refining: Whether the learner starts from trained weights, and so from a lower learning rate.
        network: The actor's layers, if they are not the preset's.
    """
    training = settings.preset.hyperparameters
    usual_network = Network(hidden_layers=training.hidden_layers)
    actor = _model(network or usual_network) | {
        "distribution_cfg": {
            "class_name": "GaussianDistribution",
            "init_std": training.action_noise,
            "learn_std": training.learns_action_noise,
            "std_type": "log",
            "std_range": (0.03, training.max_action_noise),
        }
    }
    if learner == "students":
        return {
            "actor": actor,
            # A rollout is long beside the window, because the steps that precede it are encoded a second time.
            "num_steps_per_env": 4 * training.rollout_steps,
            "obs_groups": {"actor": list(ACTOR_GROUPS["teacher"]), "students": ["transition", "true_com"]},
            "algorithm": {
                "class_name": "phys2real.learning.adaptation:Adaptation",
                "students": training.students,
                "window": settings.window,
                "learning_rate": 1e-3 if refining else 1e-2,
                "decay_iterations": iterations,
                "num_mini_batches": 120,
            },
        }
    return {
        "actor": actor,
        "critic": _model(usual_network),
        "num_steps_per_env": training.rollout_steps,
        "obs_groups": {"actor": list(ACTOR_GROUPS[learner]), "critic": list(CRITIC_GROUPS)},
        "algorithm": {
            "class_name": "phys2real.learning.ppo:MuonPPO",
            "num_learning_epochs": 1,  # fresh samples cost less than a second pass over old ones
            "num_mini_batches": training.num_mini_batches,
            "learning_rate": training.refining_learning_rate if refining else training.learning_rate,
            "final_learning_rate": training.final_learning_rate if refining else training.refining_learning_rate,
            "decay_iterations": iterations,
            "entropy_coef": training.entropy_coef,
            "gamma": training.gamma**settings.as_trained.stride,
            "lam": training.lam,
            "clip_param": training.clip_param,
            "max_grad_norm": 1.0,
        },
    }


def phase_settings(phase: Phase, settings: TaskSettings) -> dict[str, Any]:
    """The config of rsl-rl's runner for one phase of a run."""
    # The students always load one checkpoint that is not their own: the teacher's.
    has_own_weights = len(phase.starts_from) > (phase.learner == "students")
    cfg = learner_settings(phase.learner, settings, phase.iterations, has_own_weights, phase.network)
    if phase.has_obstacles:
        cfg["algorithm"]["learning_rate"] = settings.preset.hyperparameters.obstacle_learning_rate
    if phase.rollout_steps is not None:
        cfg["num_steps_per_env"] = phase.rollout_steps
    if phase.learning_rate is not None:
        cfg["algorithm"]["learning_rate"] = phase.learning_rate
    return cfg


def _model(network: Network) -> dict[str, Any]:
    return {
        "class_name": "phys2real.learning.networks:MirrorModel",
        "hidden_dims": list(network.hidden_layers),
        "activation": network.activation,
    }


def default_num_envs(engine: Engine, learner: Learner, on_cuda: bool, is_varied: bool = False) -> int:
    """The number of environments on each rank. The numbers for CUDA are reasoned, and were not tuned on a GPU.

    Args:
        engine: The phase's engine.
        learner: The phase's learner.
        on_cuda: Whether it trains on a GPU, where a large batch takes hardly longer than a small one.
        is_varied: Whether the environments differ in their object, pusher and workspace.
    """
    if engine == "isaaclab":
        return 4096 if on_cuda else 256
    if learner == "students":
        return 4096 if on_cuda else 1024
    if on_cuda:
        return 16384
    return 4096 if is_varied else 2048


def is_compact(obj: PushObject, settings: TaskSettings) -> bool:
    """Whether an object has room to turn. One that spans most of the workspace's width gets stuck at its edges."""
    span = 2 * shapely.minimum_bounding_radius(shapely.Polygon(obj.outline))
    return span <= 0.55 * settings.workspace.widest_room


def inherited(learner: Learner) -> str:
    """The name of a checkpoint that was copied from another run."""
    return f"inherited-{learner}"


def plan_phases(
    engine: Literal["auto", "planar", "isaaclab"],
    on_cuda: bool,
    budget: TrainingBudget,
    settings: TaskSettings,
    inherits: Mapping[Learner, Network] | None = None,
    has_short_rollouts: bool = False,
) -> tuple[Phase, ...]:
    """The phases of a new run: the teacher's, the students', the baseline's, and then any among obstacles.

    Args:
        engine: Where to train. `auto` is the planar engine; with CUDA it then fine-tunes the policies in Isaac Lab,
            and trains the students there, because they are most accurate on the engine that they were trained on.
        on_cuda: Whether the run trains on a GPU.
        budget: The iterations of each phase.
        settings: The task.
        inherits: The actor's layers of each learner whose weights come from another run. Those are only fine-tuned.
        has_short_rollouts: Whether to use the preset's shorter rollouts, if it has any. See `is_compact`.
    """
    training = settings.preset.hyperparameters
    networks = inherits or {}
    first_engine: Engine = "isaaclab" if engine == "isaaclab" else "planar"
    last_engine: Engine = "isaaclab" if engine == "auto" and on_cuda else first_engine

    def phase(
        name: str, learner: Learner, on: Engine, iterations: int, after: tuple[str, ...], has_obstacles: bool = False
    ) -> Phase:
        is_ppo = learner != "students"
        changes_engine = is_ppo and learner not in networks and on != first_engine and not has_obstacles
        planned = Phase(
            name=name,
            learner=learner,
            engine=on,
            iterations=iterations,
            num_envs=budget.num_envs or default_num_envs(on, learner, on_cuda, settings.variety is not None),
            rollout_steps=training.compact_rollout_steps if has_short_rollouts and is_ppo else None,
            # On the new engine, it continues at the rate at which the last phase ended.
            learning_rate=training.final_learning_rate if changes_engine else None,
            network=networks.get(learner if is_ppo else "teacher", Network(hidden_layers=training.hidden_layers)),
            com_noise=training.com_noise if learner == "teacher" and after else 0.0,
            starts_from=after,
            has_obstacles=has_obstacles,
            rsl_rl={},
        )
        return planned.model_copy(update={"rsl_rl": phase_settings(planned, settings)})

    def policy_phases(learner: Learner, second_name: str) -> list[Phase]:
        def fine_tuning(previous: str) -> Phase:
            return phase(f"{learner}-finetune", learner, last_engine, budget.finetune_iterations, (previous,))

        if learner in networks:
            return [fine_tuning(inherited(learner))]
        phases = [
            phase(learner, learner, first_engine, budget.teacher_iterations, ()),
            phase(second_name, learner, first_engine, budget.noise_iterations, (learner,)),
        ]
        return phases if last_engine == first_engine else [*phases, fine_tuning(second_name)]

    teacher = policy_phases("teacher", "teacher-noise")
    weights = (inherited("students"), teacher[-1].name) if "students" in networks else (teacher[-1].name,)
    students = phase("students", "students", last_engine, budget.student_iterations, weights)
    baseline = policy_phases("dr", "dr-refine")
    with_obstacles = [
        phase(among_obstacles(last.learner), last.learner, "planar", budget.obstacle_iterations, (last.name,), True)
        for last in (teacher[-1], baseline[-1])
        if budget.obstacle_iterations
    ]
    return (*teacher, students, *baseline, *with_obstacles)
