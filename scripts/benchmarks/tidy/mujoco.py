"""Arrange several objects in plain MuJoCo, where they change places or are sorted, and time the planning."""

import json
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import trimesh
import tyro
from numpy.random import Generator

from benchmarks.tables_of_results import Rows, markdown, rate
from benchmarks.tidy.scenes import TOLERANCE, Arrangement, draw_sorting, draw_swap
from benchmarks.topple import imported
from phys2real.control.arranging.sequencer import Sequencer
from phys2real.control.arranging.tabletop import StuckError
from phys2real.core.episode import TOPPLED
from phys2real.core.files import new_folder, write_json, write_whole
from phys2real.core.terminal import Progress
from phys2real.evaluation.arranging import run_scenes
from phys2real.evaluation.outcomes import STRUCK
from phys2real.evaluation.scenes import TableScene
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import PushObject, load_object
from phys2real.objects.outline import width_across
from phys2real.objects.shapes import generate_shapes
from phys2real.runs.compatibility import hazard_in_task
from phys2real.runs.info import TrialEngine
from phys2real.runs.run import ConfiguredRun
from phys2real.task.settings import Tolerances

SEED = 2702
"""The seed of the published trials. It played no part in tuning."""
SORTED = 8
"""The number of objects that are sorted. Any other number of objects changes places."""
SMALL = 0.08
"""A scan is shrunk to this diameter to be sorted [m]."""
SMALL_MASS = 0.05
"""Its mass then [kg]. With the mass of the full size, a flat one would be denser than lead."""
TRIALS = {2: 100, 3: 100, 4: 100, SORTED: 50}
"""The number of published trials, by the number of objects."""
SECONDS = 60.0
"""A trial may take this long for each object [s]. One that fails counts with all that time."""
BATCH = {"mujoco": 10, "isaaclab": 32}
"""Trials run, and are kept, in batches of this many."""

type Pool = Mapping[str, ConfiguredRun]


class TrialSummary(NamedTuple):
    """What the table needs of one trial. See `Outcome`."""

    cause: str | None
    culprit: str | None
    time: float
    duration: float
    """The time until the trial ended, which for a success is when the arranger said that it was done [s]."""
    moves: int
    bumped: Sequence[str]


def accepted(folders: Sequence[Path]) -> Pool:
    """The run `any` with each of the objects that is not refused as unsafe for the standard rod, by its name."""
    run = ConfiguredRun.open("any").with_settings(tolerances=Tolerances(success=TOLERANCE))
    runs = {folder.name: run.with_object(folder) for folder in folders}
    return {name: each for name, each in runs.items() if hazard_in_task(each) is None}


def scans(meshes: Path, work: Path, are_small: bool) -> Pool:
    """The accepted ones among a folder's STL meshes [m], at their own sizes or shrunk to `SMALL`."""
    work.mkdir(parents=True, exist_ok=True)
    folders = []
    for mesh in sorted(meshes.glob("*.stl")):
        folder = imported(mesh, work)
        if are_small:
            shrunk = work / "small" / mesh.name
            if not shrunk.exists():
                shrunk.parent.mkdir(exist_ok=True)
                scale = SMALL / width_across(load_object(folder).footprint)
                write_whole(shrunk, trimesh.load_mesh(mesh).apply_scale(scale).export(file_type="stl"))
            folder = imported(shrunk, work)
        folders.append(folder)
    pool = accepted(folders)
    if not are_small:
        return pool
    return {name: replace(run, pushed=run.obj.model_copy(update={"mass": SMALL_MASS})) for name, run in pool.items()}


def generated(work: Path, are_small: bool) -> Pool:
    """The accepted ones among 24 generated shapes, for tuning."""
    folders = []
    for obj in generate_shapes(24, 27, (0.05, 0.09) if are_small else (0.08, 0.3)):
        folders.append(work / f"{'small' if are_small else 'large'}-{obj.name}")
        if not folders[-1].exists():
            with new_folder(folders[-1]) as scratch:
                write_prism_folder(scratch, obj)
    return accepted(folders)


def draw_scene(pool: Pool, count: int, seed: int, index: int) -> TableScene:
    """Draw one trial.

    Args:
        pool: The objects to draw from.
        count: How many are on the table.
        seed: The seed of a series of trials.
        index: The trial's place in that series.
    """
    draw: Callable[[Mapping[str, PushObject], int, Generator], Arrangement]
    draw = draw_sorting if count == SORTED else draw_swap
    starts, goals = draw(
        {name: run.obj for name, run in pool.items()}, count, np.random.default_rng([seed, count, index])
    )
    return TableScene({name: pool[name] for name in starts}, starts, goals, (seed, count, index))


def _run_batch(
    pool: Pool, count: int, seed: int, indices: range, work: Path, engine: TrialEngine
) -> list[TrialSummary]:
    """The trials are kept in `work`, and not run again."""
    kept = work / f"trials-{count}-{seed}-{indices.start}-{indices.stop}.json"
    if not kept.exists():
        scenes = [draw_scene(pool, count, seed, index) for index in indices]
        trials = run_scenes(scenes, engine=engine, seconds=SECONDS, tolerance=TOLERANCE)
        rows = [
            TrialSummary(each.cause, each.culprit, each.time, float(episode.t[-1]), each.moves or 0, each.bumped)
            for each, episode in trials
        ]
        write_json(kept, {"trials": [row._asdict() for row in rows]})
    return [TrialSummary(**each) for each in json.loads(kept.read_text())["trials"]]


def _cells(trials: Sequence[TrialSummary]) -> list[str]:
    causes = Counter(each.cause for each in trials)
    successes = causes.pop(None, 0)
    return [
        rate(successes, len(trials)),
        f"{np.mean([each.time for each in trials]):.1f} s",
        f"{np.mean([each.time if each.cause else each.duration for each in trials]):.1f} s",
        f"{np.mean([each.moves for each in trials]):.1f}",
        str(sum(bool(each.bumped) for each in trials)),
        str(causes[STRUCK] + causes[TOPPLED]),
        ", ".join(f"{cause} {count}" for cause, count in causes.most_common()),
    ]


def arranging_rows(
    pool_of: Callable[[bool], Pool], trials: Mapping[int, int], seed: int, work: Path, engine: TrialEngine = "mujoco"
) -> Rows:
    """Run the trials, and give a row for each number of objects.

    Args:
        pool_of: Gives the objects to draw from, by whether they must be small.
        trials: The number of trials, by the number of objects.
        seed: Decides the trials.
        work: Where this engine's finished trials are kept.
        engine: The physics engine.
    """
    rows = [["Task", "Success", "Time", "Until done", "Moves", "Bumped", "Struck or toppled", "Failures"]]
    with Progress() as progress:
        for count, total in trials.items():
            task = f"{count} objects {'are sorted' if count == SORTED else 'change places'}"
            pool, done = pool_of(count == SORTED), []
            for first in range(0, total, BATCH[engine]):
                progress.show(task, first, total)
                done += _run_batch(pool, count, seed, range(first, min(first + BATCH[engine], total)), work, engine)
            rows.append([task, *_cells(done)])
    return rows


def _planning_rows(pool: Pool, scenes: int, seed: int) -> Rows:
    """The CPU time from the goals to the first move, which includes the search for the whole plan."""
    seconds, found = [], 0
    for index in range(scenes):
        scene = draw_scene(pool, SORTED, seed, index)
        sequencer = Sequencer(scene.runs, tolerance=TOLERANCE)
        began = time.process_time()
        try:
            sequencer.reset(scene.goals)
            found += sequencer.next_move(scene.starts, scene.pusher_start[:2]) is not None
        except StuckError:
            pass
        seconds.append(time.process_time() - began)
    cells = [f"{found} of {scenes}", f"{np.median(seconds):.2f} s", f"{max(seconds):.2f} s"]
    return [["Objects", "Plans found", "Median time", "Longest time"], [str(SORTED), *cells]]


def arranging_table(data: Path, work: Path) -> Rows:
    """Household scans change places, and the same scans, shrunk, are sorted."""
    return arranging_rows(partial(scans, data / "household", work / "tidy"), TRIALS, SEED, work / "tidy")


def planning_table(data: Path, work: Path) -> Rows:
    """The planning of the sorting trials of `arranging_table`."""
    return _planning_rows(scans(data / "household", work / "tidy", are_small=True), TRIALS[SORTED], SEED)


def arrange_objects(
    meshes: Path | None = None,
    work: Path = Path("tidy"),
    measure: Literal["trials", "planning"] = "trials",
    objects: tuple[int, ...] = tuple(TRIALS),
    trials: int = BATCH["mujoco"],
    seed: int = 0,
) -> Rows:
    """Count the trials in which every object ends within 2 cm and 0.1 rad of its goal, or within its region.

    Args:
        meshes: A folder of STL meshes, in metres. The default is generated shapes.
        work: Where the objects and the finished trials are kept. Use a new one for other meshes.
        measure: Whether to run the trials, or to time the planning for 8 objects.
        objects: The numbers of objects. 2, 3 or 4 change places, and 8 are sorted.
        trials: The number of trials for each.
        seed: Decides the trials.
    """
    work.mkdir(parents=True, exist_ok=True)
    pool_of = partial(generated, work) if meshes is None else partial(scans, meshes, work)
    if measure == "planning":
        return _planning_rows(pool_of(True), trials, seed)
    return arranging_rows(pool_of, dict.fromkeys(objects, trials), seed, work)


def cli(arguments: list[str], program: str) -> int:
    print(markdown(tyro.cli(arrange_objects, args=arguments, prog=program)))
    return 0
