"""Push unseen objects through clutter and gates and to a table's edge, in simulation; and time the controller."""

import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from benchmarks.any_object.held_out import import_household, make_letters
from benchmarks.edges import PRIORS, edge_trials
from benchmarks.machine import describe_cpu, on_one_core
from phys2real import Controller, deploy
from phys2real.control.cases import choose_cases
from phys2real.control.routing.planner import plan_routes
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import wilson
from phys2real.evaluation.grid import Experiment, evaluate_run, run_grid
from phys2real.evaluation.layouts import among_obstacles, fits_a_gate
from phys2real.evaluation.trials import Batch, standard_trials
from phys2real.runs.compatibility import hazard_in_task
from phys2real.runs.info import Engine
from phys2real.runs.run import Run
from phys2real.sim.world import FELL
from phys2real.task.settings import StandardTrial
from phys2real.task.workspace import Workspace

type Part = Literal["clutter", "gate", "edge", "isaaclab", "client", "cost"]
type Kind = Literal["clutter", "gate"]

SECONDS = 90.0
CELL_WORKSPACE = Workspace(inner=0.33, outer=0.76)


def placed(run: Run, folder: Path, kind: Kind) -> Run:
    return run.with_object(folder).with_settings(trial=StandardTrial(layout=kind, seconds=SECONDS))


def summary(title: str, causes: Sequence[str | None]) -> str:
    successes = causes.count(None)
    low, high = wilson(successes, len(causes))
    return f"{title}: {successes} of {len(causes)} ({low:.1%} to {high:.1%}); {dict(Counter(filter(None, causes)))}"


def score(title: str, runs: Sequence[Run], engine: Engine, method: str, episodes: int, seed: int) -> None:
    """Each object has a seed, and so layouts, of its own."""
    outcomes = []
    for index, run in enumerate(runs):
        evaluation = evaluate_run(run, [method], episodes, engine=engine, seconds=SECONDS, seed=1000 * seed + 2 * index)
        (own,) = evaluation.outcomes.values()
        outcomes += own
        print(summary(f"  {run.obj.name}", [outcome.cause for outcome in own]), flush=True)
    median = np.median([outcome.time for outcome in outcomes])
    print(f"{summary(title, [outcome.cause for outcome in outcomes])}; median {median:.1f} s", flush=True)


def at_edges(runs: Sequence[Run], method: str, seed: int) -> None:
    """Two trials for each object and each kind of prior. A goal that would drop the object must not be reached."""
    trials = [trial for index, run in enumerate(runs) for trial in edge_trials(run, method, 2, 1000 * seed + 2 * index)]
    for prior in PRIORS:
        for title, is_safe in {"safe goals": True, "goals that would drop it": False}.items():
            if own := [each for each in trials if each.prior == prior and (each.goal_inside > 0) == is_safe]:
                print(summary(f"  Edge, {prior}, {title}", [each.cause for each in own]))
    falls = sum(each.cause == FELL for each in trials)
    print(
        f"Edge: {falls} of {len(trials)} fell (up to {wilson(falls, len(trials))[1]:.1%}). The true centre of mass "
        f"came within {1000 * min(each.least_inside for each in trials):.0f} mm of the edge."
    )


def through_the_client(run: Run, folders: Sequence[Path], method: str, seed: int) -> None:
    """One layout of clutter for each object, drawn for the cell's workspace, and judged by the simulator's contacts."""
    causes = []
    for index, folder in enumerate(folders):
        drawing = placed(run, folder, "clutter").with_settings(workspace=CELL_WORKSPACE)
        drawn = standard_trials(drawing, choose_cases(drawing.obj), 5, 1000 * seed + index)
        trials, layouts = among_obstacles(drawing, drawn, 1, 1000 * seed + index)
        row = index % len(layouts)
        trial = StandardTrial(start=trials.start[row].tolist(), goal=trials.goal[row].tolist(), seconds=SECONDS)
        with tempfile.TemporaryDirectory() as scratch:
            task = run.with_settings(trial=trial, obstacles=layouts[row])
            (done,) = deploy(task, "sim", object=folder, method=method, seed=seed, out=Path(scratch, "out")).trials
        causes.append(None if done.success else done.stop)
        print(f"  {folder.name}, {len(layouts[row])} obstacles: {done.stop}, {done.success}. {done.detail}", flush=True)
    print(summary("Simulated cell", causes))


def cost(runs: Sequence[Run], method: str, seed: int) -> None:
    """Time `Controller` on the poses of simulated trials, against the same steps with no obstacles."""
    planning = []
    steps: dict[bool, list[float]] = {True: [], False: []}
    for run in runs:
        experiment = Experiment({run.name: run}, [method], 10, seconds=30.0, seed=seed)
        batches: list[Batch] = []
        (evaluation,) = run_grid([experiment], on_batch=lambda _, batch, kept=batches: kept.append(batch))
        controller = Controller(run, experiment.cases[0].prior, method)
        for episode, layout in zip(batches[0].episodes, evaluation.trials.layouts, strict=True):
            assert episode.goal is not None
            for has_obstacles, times in steps.items():
                plan_routes.cache_clear()
                began = time.perf_counter()
                controller.reset(episode.goal, layout if has_obstacles else ())
                planning += [time.perf_counter() - began] * has_obstacles
                for pose, rod in zip(episode.pose, episode.rod, strict=True):
                    began = time.perf_counter()
                    controller.step(pose, rod)
                    times.append(time.perf_counter() - began)
    print(describe_cpu())
    print("Planning: median {:.2f} s; 99th percentile {:.2f} s".format(*np.percentile(planning, (50, 99))))
    (median, slow), (_, free) = (1000 * np.percentile(times, (50, 99)) for times in steps.values())
    print(f"A step: median {median:.1f} ms; 99th percentile {slow:.1f} ms, {slow / free:.1f} times a free table's")


def main(
    household: Path,
    /,
    parts: tuple[Part, ...] = ("clutter", "gate", "edge", "isaaclab", "client", "cost"),
    folder: Path = Path("held-out"),
    run: str = "any",
    method: str = "filter",
    seed: int = 0,
) -> None:
    """Print the counts for each object, and over them all. Everything is simulated.

    Args:
        household: A folder of STL meshes, in metres.
        parts: What to measure.
        folder: Where the objects are made, and kept for the next time.
        run: A run that takes any object.
        method: The method to try.
        seed: Decides the layouts.
    """
    start_warp_quietly()
    imported = import_household(household, folder)
    objects = [*imported, *make_letters(folder)]
    opened = Run.open(run)
    unwarned = [out for out, warnings in imported.items() if not (warnings or hazard_in_task(opened.with_object(out)))]
    if "clutter" in parts:
        score("Clutter", [placed(opened, each, "clutter") for each in objects], "planar", method, 20, seed)
    if "gate" in parts:
        gated = list(filter(fits_a_gate, (placed(opened, each, "gate") for each in objects)))
        score("Gates", gated, "planar", method, 10, seed)
    if "edge" in parts:
        at_edges(list(map(opened.with_object, objects)), method, seed)
    if "isaaclab" in parts:
        score("Franka", [placed(opened, each, "clutter") for each in unwarned[::3]], "isaaclab", method, 32, seed)
    if "client" in parts:
        through_the_client(opened, unwarned[:8], method, seed)
    if "cost" in parts:
        with on_one_core():
            cost([placed(opened, each, "clutter") for each in objects[::10]], method, seed)


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
