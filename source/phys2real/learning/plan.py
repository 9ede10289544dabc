"""Which phases a run goes through, on which engine, and for how long."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from phys2real.files import Record
from phys2real.learning.agents import GENERAL_NETWORK, learner_settings
from phys2real.runs.info import Engine, Learner, Network, Phase
from phys2real.task.settings import TaskSettings

COM_NOISE = 0.015
"""The deviation of the error in the centre of mass that the teacher is told in phase 1.5 [m]."""
MAX_ENVS = 2**20


class Budget(Record):
    """Iterations of each phase. The `dr` baseline always gets what the teacher gets."""

    teacher_iterations: int = Field(180, ge=1)
    noise_iterations: int = Field(60, ge=1)
    finetune_iterations: int = Field(100, ge=1)
    student_iterations: int = Field(20, ge=1)
    num_envs: int | None = Field(None, ge=1, le=MAX_ENVS)


GENERAL_BUDGET = Budget(teacher_iterations=270, noise_iterations=330, finetune_iterations=200, student_iterations=24)
"""For a policy of more than one object."""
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


def inherited(learner: Learner) -> str:
    """The name of a checkpoint that was copied from another run."""
    return f"inherited-{learner}"


def is_refining(learner: Learner, starts_from: tuple[str, ...]) -> bool:
    """Whether a learner begins with weights of its own. Students always load one checkpoint: their teacher's."""
    return len(starts_from) > (learner == "students")


def plan_phases(
    engine: Literal["auto", "planar", "isaaclab"],
    on_cuda: bool,
    budget: Budget,
    settings: TaskSettings,
    inherits: Mapping[Learner, Network] | None = None,
) -> tuple[Phase, ...]:
    """The teacher's phases, the students', then the baseline's.

    A learner whose weights the run `inherits` is only fine-tuned, and keeps its network.
    """
    networks = inherits or {}
    usual_network = GENERAL_NETWORK if settings.frame == "contact" else Network()
    first_engine: Engine = "isaaclab" if engine == "isaaclab" else "planar"
    last_engine: Engine = "isaaclab" if engine == "auto" and on_cuda else first_engine

    def phase(name: str, learner: Learner, on: Engine, iterations: int, after: tuple[str, ...]) -> Phase:
        network = networks.get("dr" if learner == "dr" else "teacher", usual_network)
        return Phase(
            name=name,
            learner=learner,
            engine=on,
            iterations=iterations,
            num_envs=budget.num_envs or default_num_envs(on, learner, on_cuda, settings.variety is not None),
            network=network,
            com_noise=COM_NOISE if learner == "teacher" and after else 0.0,
            starts_from=after,
            rsl_rl=learner_settings(learner, settings, iterations, is_refining(learner, after), network),
        )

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
    return (*teacher, students, *policy_phases("dr", "dr-refine"))
