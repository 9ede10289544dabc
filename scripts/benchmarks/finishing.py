"""What finishing in Isaac Lab, as the plan for CUDA does, adds to a run from the planar engine."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TextIO

import numpy as np
import torch
import tyro
from torch import Tensor

from phys2real.commands.main import execute
from phys2real.commands.options import require_seed
from phys2real.commands.output import print_json
from phys2real.control.cases import RANDOM_CASE, choose_cases
from phys2real.core.errors import InputError
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import wilson
from phys2real.core.terminal import Progress, note
from phys2real.evaluation.statistics import Z_90, paired_ratio
from phys2real.evaluation.trials import standard_trials
from phys2real.learning import pipeline
from phys2real.learning.checkpoint import read_checkpoint
from phys2real.learning.onnx_export import actor_from, ensemble_from
from phys2real.learning.phases import TrainingSession, train_learner
from phys2real.learning.plan import LAST_LEARNING_RATE, REFINING_LEARNING_RATE, Budget, plan_phases
from phys2real.objects.model import find_object, load_object
from phys2real.runs.info import Engine, Network, Phase, RunInfo
from phys2real.runs.run import Run
from phys2real.sim.devices import choose_device
from phys2real.sim.engines import open_engine
from phys2real.sim.environment import SUCCESS_TAG, PushVecEnv, standing
from phys2real.task.observations import COM_SCALE
from phys2real.task.settings import StandardTrial, TaskSettings

SETTINGS = TaskSettings(trial=StandardTrial(random=True, seconds=30.0))
TRIAL_STEPS = round(SETTINGS.trial.seconds * SETTINGS.rate)
PLANAR_TEACHER = "teacher-noise"
TEACHERS = {"restarted": REFINING_LEARNING_RATE, "continued": LAST_LEARNING_RATE}
"""The phases of fine-tuning that are compared, each with its first learning rate."""
STUDENTS: dict[str, Engine] = {"planar-students": "planar", "isaaclab-students": "isaaclab"}


class Trials(NamedTuple):
    """A teacher's trials, one on each table, in which it is told the true centre of mass."""

    successes: Tensor
    """(n,)"""
    seconds: Tensor
    """(n,): until first at the goal, or the whole trial."""
    transitions: Tensor
    """(n, window, features): the students' first window, with zeros after an early end."""
    true_com: Tensor
    """(n, 2), in the students' unit."""


@dataclass(frozen=True)
class BenchmarkFinishing:
    """Train on the planar engine, finish in Isaac Lab in two ways, and score each on random starts and goals."""

    object: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT")]
    """An object folder or a built-in name. It should be one that the planar teacher does not always succeed with."""
    out: Path | None = None
    """A folder to keep the checkpoints in, so that the same command carries on. (default: none is kept)"""
    num_envs: int = 4096
    """Environments in Isaac Lab."""
    iterations: int = 100
    """Of each fine-tuning."""
    student_iterations: int = 12
    trials: int = 512
    seed: int = 0
    """Of training. The trials take the next one."""
    device: Literal["auto", "cpu", "cuda"] = "auto"

    def run(self, stdout: TextIO) -> None:
        require_seed(self.seed)
        if min(self.num_envs, self.iterations, self.student_iterations) < 1 or self.trials < 2:
            raise InputError("Give at least one environment, one iteration of each kind and two trials.")
        device = choose_device(self.device)
        start_warp_quietly()
        with tempfile.TemporaryDirectory() as scratch:
            run = self._trained(self.out or Path(scratch, "run"), device)
            print_json(stdout, {"object": run.obj.name, "simulated": True} | self._scores(run, device))

    def _trained(self, folder: Path, device: str) -> Run:
        object_folder = find_object(self.object)
        name = load_object(object_folder).name
        phases = self._phases(device != "cpu")
        info = RunInfo(object=name, seed=self.seed, settings=SETTINGS, phases=phases, options={}, versions={})
        run = (
            Run.open(folder, finished=False) if folder.exists() else pipeline.create_run(folder, [object_folder], info)
        )
        if run.info.model_dump_json() != info.model_dump_json():
            raise InputError(f"{folder} was trained with other options. Choose another --out.")
        with Progress() as progress:
            session = TrainingSession(device, partial(_show, progress))
            train_learner(run, "teacher", session)
            train_learner(run, "students", session)
        return run

    def _phases(self, on_cuda: bool) -> tuple[Phase, ...]:
        budget = Budget(student_iterations=self.student_iterations)
        teacher, noise, students, *_ = plan_phases("planar", on_cuda, budget, SETTINGS)
        in_isaac_lab = {"engine": "isaaclab", "num_envs": self.num_envs}
        fine_tuning = in_isaac_lab | {"iterations": self.iterations, "starts_from": (noise.name,)}
        return (
            teacher,
            noise,
            *(
                noise.model_copy(update=fine_tuning | {"name": name, "learning_rate": rate})
                for name, rate in TEACHERS.items()
            ),
            *(
                students.model_copy(update={"name": name} | (in_isaac_lab if engine == "isaaclab" else {}))
                for name, engine in STUDENTS.items()
            ),
        )

    def _scores(self, run: Run, device: str) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        engines: tuple[Engine, ...] = ("planar", "isaaclab")
        for engine in engines:
            with open_engine(engine, run.object_folder, SETTINGS, self.trials, TRIAL_STEPS + 1, device) as env:
                trials = {name: _try_teacher(env, run, name, self.seed + 1) for name in (PLANAR_TEACHER, *TEACHERS)}
            before = trials[PLANAR_TEACHER]
            scores[engine] = {name: _teacher_scores(each, before) for name, each in trials.items()}
            scores[engine] |= {name: _student_scores(run, name, before) for name in STUDENTS}
        return scores


def _show(progress: Progress, phase: Phase, done: int, success: float | None) -> None:
    progress.show(phase.name, done, phase.iterations, "" if success is None else f"success {success:4.0%}")


@torch.no_grad()
def _try_teacher(env: PushVecEnv, run: Run, phase: str, seed: int) -> Trials:
    note(f"Trying {phase}")
    actor = actor_from(read_checkpoint(run.checkpoint(phase))["actor_state_dict"], Network()).to(env.device)
    env.task.script = standard_trials(run, choose_cases(run.obj, [RANDOM_CASE]), env.num_envs, seed).to(env.device)
    env.task.seed(seed)
    obs, _ = env.reset()
    true_com = obs["true_com"]
    goes_on = torch.ones(env.num_envs, dtype=torch.bool, device=env.device)
    at_goal = []
    transitions = []
    for _ in range(TRIAL_STEPS):
        obs, _, dones, _ = env.step(actor(torch.cat([obs["policy"], obs["com"]], dim=1)))
        goes_on = goes_on & (dones == 0)
        at_goal.append(goes_on & (standing(env.state)[SUCCESS_TAG] > 0))
        transitions.append(obs["transition"] * goes_on[:, None])
    steps_before = (torch.stack(at_goal).cumsum(dim=0) == 0).sum(dim=0)
    seconds = (steps_before + 1).clamp(max=TRIAL_STEPS) * SETTINGS.period
    return Trials(
        at_goal[-1].cpu(), seconds.cpu(), torch.stack(transitions[: SETTINGS.window], 1).cpu(), true_com.cpu()
    )


def _teacher_scores(trials: Trials, before: Trials) -> dict[str, Any]:
    successes = int(trials.successes.sum())
    return {
        "successes": successes,
        "trials": len(trials.successes),
        "interval": wilson(successes, len(trials.successes)),
        "gained": int((trials.successes & ~before.successes).sum()),
        "lost": int((~trials.successes & before.successes).sum()),
        "mean_seconds": float(trials.seconds.mean()),
        "time_against_planar_teacher": paired_ratio(np.asarray(trials.seconds), np.asarray(before.seconds)),
    }


@torch.no_grad()
def _student_scores(run: Run, phase: str, trials: Trials) -> dict[str, float]:
    """The error (RMS) and the cover of the 90% interval, at the end of the first window."""
    students = ensemble_from(read_checkpoint(run.checkpoint(phase))["ensemble_state_dict"])
    mean, variance = students.estimate(trials.transitions)
    error = mean - trials.true_com
    return {
        "com_error": COM_SCALE * float(error.square().sum(dim=1).mean().sqrt()),
        "cover": float((error.abs() < Z_90 * variance.sqrt()).float().mean()),
    }


def cli(arguments: Sequence[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkFinishing, args=arguments, prog=program))
