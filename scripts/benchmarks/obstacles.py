"""Push unseen objects through clutter, through gates and to a table's edge, in simulation; and time the controller.

The objects are scanned household objects and the 26 letters. Only layouts in which the planner finds a route are drawn.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import shapely
import torch
import tyro

from benchmarks.any_object.held_out import import_household, make_letters
from benchmarks.machine import describe_cpu, on_one_core
from benchmarks.tables_of_results import Rows, markdown, rate
from phys2real import Controller
from phys2real.control.registry import find_method
from phys2real.control.routing.plan import GOAL_GAP, ComArea, ComAreas, edge_gap
from phys2real.control.routing.planner import plan_routes
from phys2real.control.scenarios import Scenario
from phys2real.core.belief import Belief, Beliefs
from phys2real.core.episode import FELL, TOUCHED
from phys2real.core.processes import start_warp_quietly
from phys2real.core.terminal import Progress
from phys2real.estimation.prior import shape_prior
from phys2real.evaluation.grid import Experiment, evaluate_run, run_grid
from phys2real.evaluation.layouts import fits_a_gate
from phys2real.evaluation.outcomes import judge
from phys2real.evaluation.trials import ROD_FARTHEST, Batch, run_trials, standard_trials, trial_sampler
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import polar, rotate, to_base_frame
from phys2real.runs.info import TrialEngine
from phys2real.runs.run import ConfiguredRun
from phys2real.task.protocol import StandardTrial

type Part = Literal["clutter", "gate", "edge", "cost"]

SECONDS = 90.0
EDGE_SECONDS = 60.0
EDGE_PRIORS = ("none", "fair, ± 1 cm", "± 3 mm, at a random place")
RESULTS_SEED = 11
"""The seed of the figures in docs/results.md. It played no part in tuning."""


def _unseen_objects(run: str, household: Path, folder: Path) -> list[ConfiguredRun]:
    """The run with each household object and each letter. The objects are made in `folder`, unless they are there."""
    start_warp_quietly()
    return list(map(ConfiguredRun.open(run).with_object, [*import_household(household, folder), *make_letters(folder)]))


def _in_layout(run: ConfiguredRun, layout: Literal["clutter", "gate"]) -> ConfiguredRun:
    return run.with_protocol(trial=StandardTrial(layout=layout, seconds=SECONDS))


def _among_obstacles(
    runs: Sequence[ConfiguredRun], parts: Sequence[Part], engine: TrialEngine, method: str, seed: int
) -> Rows:
    """Push each object through 20 layouts of clutter, and through 10 gates if it is longer than its gate is wide."""
    groups = {}
    if "clutter" in parts:
        groups["Clutter"] = [_in_layout(run, "clutter") for run in runs], 20
    if "gate" in parts:
        groups["Gates"] = list(filter(fits_a_gate, (_in_layout(run, "gate") for run in runs))), 10

    rows = [["Layouts", "Objects", "Success", "Out of time", "Touched", "Median time"]]
    for title, (placed, episodes) in groups.items():
        outcomes = []
        for index, run in enumerate(placed):
            name = f"{title}, object {index + 1} of {len(placed)}"
            evaluation = evaluate_run(run, [method], episodes, engine=engine, seed=1000 * seed + 2 * index, name=name)
            outcomes += evaluation.outcomes_of(method)
        causes = Counter(outcome.cause for outcome in outcomes)
        success, touched = rate(causes[None], len(outcomes)), rate(causes[TOUCHED], len(outcomes))
        median = np.median([outcome.time for outcome in outcomes])
        rows.append([title, str(len(placed)), success, str(causes["time"]), touched, f"{median:.1f} s"])
    return rows


class EdgeTrial(NamedTuple):
    """How one trial towards the table's edge went."""

    prior: str
    """One of `EDGE_PRIORS`."""
    cause: str | None
    """Why it failed, or None."""
    goal_inside: float
    """How far inside the edge the true centre of mass would be at the goal [m]. Negative if the goal would drop it."""
    least_inside: float
    """The least such distance during the trial [m]."""


def _edge_trials(run: ConfiguredRun, engine: TrialEngine, method: str, seed: int) -> Iterator[EdgeTrial]:
    """Two trials for each of the `EDGE_PRIORS`, with random true centres of mass, at one random straight edge."""
    rng = np.random.default_rng(seed)
    outward = polar(1.0, rng.choice([-1, 1]) * rng.uniform(math.radians(45), math.radians(110)))
    on_edge = np.array([0.53, 0.0]) + 0.22 * outward * (0, 1) / abs(outward[1])
    corners = on_edge + rotate(np.array([(0, -2), (0, 2), (-2, 2), (-2, -2)]), math.atan2(outward[1], outward[0]))
    run = run.with_surroundings(table=tuple(map(tuple, corners.tolist())))

    kinds = [kind for kind in EDGE_PRIORS for _ in range(2)]
    trials = standard_trials(run, [Scenario("random", None, shape_prior(run.obj), "")], len(kinds), seed)
    sampler = trial_sampler(run, seed + 1)
    coms, elsewhere = trials.com.numpy(), sampler.inside(run.obj.com_region, len(kinds)).numpy()
    scenarios = []
    for row, kind in enumerate(kinds):
        fair = Belief(rng.normal(coms[row], 0.01), (0.01, 0.01))
        prior = (shape_prior(run.obj), fair, Belief(elsewhere[row], (0.003, 0.003)))[EDGE_PRIORS.index(kind)]
        scenarios.append(Scenario(kind, None, prior, "drawn"))
        area = ComAreas(run.obj, find_method(method)).believed(Beliefs.of(prior), 0)
        trials.start[row], trials.goal[row] = torch.tensor(_start_and_goal(run, area, outward, rng))
    trials.rod_start = sampler.rod_beside(trials.start, ROD_FARTHEST)

    steps = round(EDGE_SECONDS * run.settings.rate)
    batches = run_trials(run, scenarios, [method], trials, engine=engine, steps=steps, seed=seed, device="cpu")
    for batch, com, goal in zip(batches, coms, trials.goal.numpy(), strict=True):
        (episode,) = batch.episodes
        assert episode.true_pose is not None
        inside = (on_edge - to_base_frame(com, np.vstack([goal, episode.true_pose]))) @ outward
        yield EdgeTrial(batch.scenario.name, judge(episode, run, EDGE_SECONDS).cause, inside[0], inside[1:].min())


def _start_and_goal(run: ConfiguredRun, area: ComArea, outward: Array, rng: np.random.Generator) -> Array:
    """A start that is wholly on the table, and a goal that is accepted with under 5 mm to spare: poses (2, 3)."""
    region = run.settings.goal_area.region
    table = run.surroundings.table
    for _ in range(10_000):
        poses = rng.uniform((*region.bounds[:2], -math.pi), (*region.bounds[2:], math.pi), (2, 3))
        start, goal = poses
        goal[:2] += outward * (edge_gap(table, area, goal) - GOAL_GAP - rng.uniform(0.0005, 0.005))
        is_in_reach = shapely.contains_xy(region, *poses[:, :2].T).all() and 0.2 < math.dist(start[:2], goal[:2]) < 0.5
        if is_in_reach and edge_gap(table, run.obj.footprint, start) > 0.02:
            return poses
    raise RuntimeError(f"No start and goal at this edge were found for {run.obj.name}.")


def _at_edges(runs: Sequence[ConfiguredRun], engine: TrialEngine, method: str, seed: int) -> Rows:
    """Push each object to goals at a table's edge. A goal that would drop the object must not be reached."""
    trials: list[EdgeTrial] = []
    with Progress() as progress:
        for index, run in enumerate(runs):
            trials += _edge_trials(run, engine, method, 1000 * seed + 2 * index)
            progress.show("edges, object", index + 1, len(runs))

    groups = {
        (prior, goal): [each for each in trials if each.prior == prior and (each.goal_inside > 0) == is_safe]
        for prior in EDGE_PRIORS
        for goal, is_safe in (("is safe", True), ("would drop the object", False))
    }
    rows = [["Prior", "The goal", "Arrived", "Fell", "Least distance from the CoM to the edge"]]
    for titles, own in (groups | {("all", ""): trials}).items():
        if own:
            causes = Counter(each.cause for each in own)
            least = 1000 * min(each.least_inside for each in own)
            rows.append([*titles, rate(causes[None], len(own)), rate(causes[FELL], len(own)), f"{least:.0f} mm"])
    return rows


def _cost(runs: Sequence[ConfiguredRun], method: str, seed: int) -> Rows:
    """Time `Controller` on the poses of simulated trials, against the same steps with no obstacles."""
    planning = []
    batches: list[Batch] = []
    steps: dict[bool, list[float]] = {True: [], False: []}
    for run in runs:
        experiment = Experiment({run.name: run}, [method], 10, seconds=30.0, seed=seed)
        (evaluation,) = run_grid([experiment], on_batch=lambda _, batch: batches.append(batch))
        controller = Controller(run, experiment.scenarios[0].prior, method)
        for episode, layout in zip(batches.pop().episodes, evaluation.trials.layouts, strict=True):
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
    samples = {"Planning": planning, "A step among obstacles": steps[True], "A step without them": steps[False]}
    return [
        [f"On {describe_cpu()}", "Median", "99th percentile"],
        *([name, *(f"{1000 * t:.1f} ms" for t in np.percentile(times, (50, 99)))] for name, times in samples.items()),
    ]


def obstacles_table(data: Path, work: Path) -> Rows:
    """Success in clutter and at gates, on the planar engine. `data` holds household/, and `work` keeps the objects."""
    runs = _unseen_objects("any", data / "household", work / "objects")
    return _among_obstacles(runs, ("clutter", "gate"), "planar", "filter", RESULTS_SEED)


def edges_table(data: Path, work: Path) -> Rows:
    """Arrivals and falls at an edge, on the planar engine. `data` holds household/, and `work` keeps the objects."""
    return _at_edges(_unseen_objects("any", data / "household", work / "objects"), "planar", "filter", RESULTS_SEED)


def main(
    household: Path,
    /,
    parts: tuple[Part, ...] = ("clutter", "gate", "edge", "cost"),
    folder: Path = Path("held-out"),
    run: str = "any",
    engine: TrialEngine = "planar",
    method: str = "filter",
    every: int = 1,
    seed: int = 0,
) -> None:
    """Print the figures of each part. Everything is simulated.

    Args:
        household: A folder of STL meshes, in metres.
        parts: What to measure.
        folder: Where the objects are made, and kept for the next time.
        run: A run that takes any object.
        engine: The simulator. Only in MuJoCo are the obstacles and the edge solid.
        method: The method to try.
        every: Push only one object in this many, for a quick look.
        seed: Decides the layouts.
    """
    runs = _unseen_objects(run, household, folder)[::every]
    if {"clutter", "gate"} & set(parts):
        print(markdown(_among_obstacles(runs, parts, engine, method, seed)), end="\n\n")
    if "edge" in parts:
        print(markdown(_at_edges(runs, engine, method, seed)), end="\n\n")
    if "cost" in parts:
        with on_one_core():
            print(markdown(_cost([_in_layout(each, "clutter") for each in runs[::10]], method, seed)))


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
