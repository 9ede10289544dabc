"""Score the estimate of the centre of mass (CoM) at the end of trials with the run `any`."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import numpy as np
import torch
import tyro

from benchmarks.tables.shapes import Shape, built_in, generated, wrong_prior
from benchmarks.tables.world import Table
from phys2real import Belief, Controller
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.control.cases import Case, choose_cases
from phys2real.core.reports import wilson
from phys2real.core.terminal import Progress
from phys2real.estimation.prior import shape_prior
from phys2real.evaluation.outcomes import judge
from phys2real.evaluation.trials import run_trials, standard_trials
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import within
from phys2real.objects.folder import write_prism_folder
from phys2real.runs.info import Engine
from phys2real.runs.run import Run
from phys2real.task.settings import StandardTrial

SECONDS = 40.0
PROBING_SECONDS = 60.0
_COVER_SIGMAS = 1.645

type Check = Literal["no prior", "wrong prior", "probe", "control steps only"]


class Ending(NamedTuple):
    """How one trial ended. Arrays are (2,), in metres."""

    check: str
    shape: str
    error: Array
    sigma: Array
    has_arrived: bool


def summary(endings: list[Ending]) -> dict[str, Any]:
    """The RMS error per axis and the cover of the 90% interval, with 95% intervals from resampling the trials."""
    errors = np.array([each.error for each in endings], float)
    is_covered = np.abs(errors) < _COVER_SIGMAS * np.array([each.sigma for each in endings])
    resampled = np.random.default_rng(0).integers(len(endings), size=(1000, len(endings)))
    resampled_rms = np.sqrt(np.square(errors[resampled]).mean(axis=(1, 2)))
    arrivals = sum(each.has_arrived for each in endings)
    return {
        "trials": len(endings),
        "rms_mm": 1000 * np.sqrt(np.square(errors).mean()),
        "rms_interval": np.percentile(1000 * resampled_rms, (2.5, 97.5)).tolist(),
        "median_distance_mm": 1000 * np.median(np.linalg.norm(errors, axis=1)),
        "cover": is_covered.mean(),
        "cover_interval": np.percentile(is_covered[resampled].mean(axis=(1, 2)), (2.5, 97.5)).tolist(),
        "at_goal": arrivals,
        "at_goal_interval": wilson(arrivals, len(endings)),
    }


def in_mujoco(run_name: str, shape: Shape, seeds: range, checks: tuple[Check, ...]) -> Iterator[Ending]:
    run = Run.open(run_name).with_object(shape.obj.outline)
    controllers = {method: Controller(run, shape_prior(run.obj), method) for method in ("filter", "probe")}
    for seed in seeds:
        for check in checks:
            table = Table(shape, seed)
            controller = controllers["probe" if check == "probe" else "filter"]
            is_misled = check == "wrong prior"
            random = np.random.default_rng([seed, 2])
            controller.prior = wrong_prior(shape.obj, table.com, random) if is_misled else shape_prior(run.obj)
            table.push(controller, PROBING_SECONDS if check == "probe" else SECONDS, check != "control steps only")
            has_arrived = bool(within(table.pose, table.goal, run.settings.tolerances.success))
            belief = controller.belief
            yield Ending(check, shape.obj.name, belief.mean - table.com, np.array(belief.sigma), has_arrived)


def on_engine(engine: Engine, run_name: str, shape: Shape, seeds: range, checks: tuple[Check, ...]) -> Iterator[Ending]:
    """Every check meets the same trials, which are drawn as in training."""
    random = np.random.default_rng([seeds.start, 3])

    def prior(check: Check, com: Array) -> Belief:
        return wrong_prior(shape.obj, com, random) if check == "wrong prior" else shape_prior(shape.obj)

    with tempfile.TemporaryDirectory() as folder:
        write_prism_folder(Path(folder), shape.obj)
        run = Run.open(run_name).with_object(folder).with_settings(trial=StandardTrial(random=True))
        drawn = standard_trials(run, choose_cases(run.obj), len(seeds), seeds.start)
        coms = drawn.com.numpy()
        for method, names, seconds in (("filter", ("no prior", "wrong prior"), SECONDS), ("probe", ("probe",), 0.0)):
            cases = [Case(name, tuple(com), prior(name, com), "") for name in names if name in checks for com in coms]
            if not cases:
                continue
            trials = drawn.rows(torch.arange(len(cases)) % len(coms))
            steps = round(seconds * run.settings.rate)
            for batch in run_trials(run, cases, [method], trials, engine=engine, steps=steps, seed=0, device="cpu"):
                outcome = judge(batch.episodes[0], run, seconds)
                assert outcome.final_com is not None
                yield Ending(batch.case.name, shape.obj.name, *outcome.final_com, outcome.cause is None)


@dataclass(frozen=True)
class BenchmarkTables:
    """Score the estimate of the centre of mass on the T-block, the hammer and random shapes of boxes."""

    world: Literal["mujoco", "isaaclab", "planar"] = "mujoco"
    run_name: str = "any"
    checks: tuple[Check, ...] = ("no prior", "wrong prior", "probe", "control steps only")
    """The last gives `Controller.step` no poses in between, and is only for plain MuJoCo."""
    shapes: int = 18
    """How many random shapes there are."""
    trials: int = 8
    """For each object and check."""
    seed: int = 5000
    """The first seed of the shapes. Those below 1000 were used in development, and only on the other two engines."""

    def run(self, stdout: TextIO) -> None:
        shapes = [built_in("tblock"), built_in("hammer"), *map(generated, range(self.seed, self.seed + self.shapes))]
        endings: dict[str, list[Ending]] = defaultdict(list)
        with Progress() as progress:
            for number, shape in enumerate(shapes):
                first = 1000 * (self.seed + number)
                task = self.run_name, shape, range(first, first + self.trials), self.checks
                for ending in in_mujoco(*task) if self.world == "mujoco" else on_engine(self.world, *task):
                    endings[ending.check].append(ending)
                progress.show("objects", number + 1, len(shapes))
        figures = {}
        for check, found in endings.items():
            groups = defaultdict(list, all=found)
            for ending in found:
                groups[ending.shape.partition("-")[0]].append(ending)
            figures[check] = {name: summary(group) for name, group in groups.items()}
        print_json(stdout, figures)


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkTables, args=arguments, prog=program))
