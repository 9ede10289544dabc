"""rsl-rl's settings for each learner. `phys2real train` and `isaaclab train` both take them from here.

Which phases a run goes through, on which engine, and for how long.
"""

from collections.abc import Mapping
from typing import Any, Literal

import shapely
from pydantic import Field

from phys2real.core.files import Record
from phys2real.objects.model import PushObject
from phys2real.runs.info import Engine, Learner, Network, Phase, among_obstacles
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
        "class_name": "phys2real.learning.networks:MirrorModel",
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


COM_NOISE = 0.015
"""The deviation of the error in the centre of mass that the teacher is told in phase 1.5 [m]."""
MAX_ENVS = 2**20
COMPACT_SHARE = 0.55
"""An object is compact if it spans at most this share of the workspace's width."""
SHORT_ROLLOUT_STEPS = 6
"""Half of PPO's usual steps are enough for such an object, and on a CPU they take half of the time."""


class Budget(Record):
    """Iterations of each phase. The `dr` baseline always gets what the teacher gets."""

    teacher_iterations: int = Field(180, ge=1)
    noise_iterations: int = Field(60, ge=1)
    finetune_iterations: int = Field(100, ge=1)
    student_iterations: int = Field(20, ge=1)
    obstacle_iterations: int = Field(0, ge=0)
    num_envs: int | None = Field(None, ge=1, le=MAX_ENVS)


GENERAL_BUDGET = Budget(teacher_iterations=270, noise_iterations=330, finetune_iterations=200, student_iterations=24)
"""For a policy of more than one object."""
FINISHING_ITERATIONS = 10
"""Of fine-tuning in Isaac Lab after the planar phases, where `scripts/benchmark.py finishing` found no gain in more."""
SPECIALISING_BUDGET = Budget(finetune_iterations=16, student_iterations=2)
"""For fitting such a policy to one object."""


def default_num_envs(engine: Engine, learner: Learner, on_cuda: bool, is_varied: bool = False) -> int:
    """Environments for each rank. A GPU's time goes by the count of operations, so it gets large batches."""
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
    return span <= COMPACT_SHARE * settings.workspace.widest_room


def inherited(learner: Learner) -> str:
    """The name of a checkpoint that was copied from another run."""
    return f"inherited-{learner}"


def plan_phases(
    engine: Literal["auto", "planar", "isaaclab"],
    on_cuda: bool,
    budget: Budget,
    settings: TaskSettings,
    inherits: Mapping[Learner, Network] | None = None,
    has_short_rollouts: bool = False,
) -> tuple[Phase, ...]:
    """The teacher's phases, the students', the baseline's, and then any among obstacles.

    A learner whose weights the run `inherits` is only fine-tuned, and keeps its network.
    """
    networks = inherits or {}
    usual_network = GENERAL_NETWORK if settings.frame == "contact" else Network()
    first_engine: Engine = "isaaclab" if engine == "isaaclab" else "planar"
    last_engine: Engine = "isaaclab" if engine == "auto" and on_cuda else first_engine

    def phase(
        name: str, learner: Learner, on: Engine, iterations: int, after: tuple[str, ...], has_obstacles: bool = False
    ) -> Phase:
        network = networks.get("dr" if learner == "dr" else "teacher", usual_network)
        rollout_steps = SHORT_ROLLOUT_STEPS if has_short_rollouts and learner != "students" else None
        changes_engine = learner != "students" and learner not in networks and on != first_engine and not has_obstacles
        planned = Phase(
            name=name,
            learner=learner,
            engine=on,
            iterations=iterations,
            num_envs=budget.num_envs or default_num_envs(on, learner, on_cuda, settings.variety is not None),
            rollout_steps=rollout_steps,
            learning_rate=LAST_LEARNING_RATE if changes_engine else None,  # it goes on as the last phase ended
            network=network,
            com_noise=COM_NOISE if learner == "teacher" and after else 0.0,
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
