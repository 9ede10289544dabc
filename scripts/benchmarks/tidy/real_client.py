"""Three objects change places through the arm's real client, in the simulated cell, by depth alone and with no mesh.

Each trial makes the calls of examples/tidy.py: one `look`, and one `arrange`. The simulator's truth judges it.
"""

import json
import math
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import shapely
import tyro

import phys2real
from benchmarks.tables_of_results import Rows, markdown, rate
from benchmarks.tidy.mujoco import Pool, generated, scans
from benchmarks.tidy.scenes import TOLERANCE, draw_swap
from phys2real.core.files import write_json
from phys2real.core.terminal import note
from phys2real.geometry.poses import Pose, motion_between, moved
from phys2real.objects.model import PushObject
from phys2real.objects.stability import find_hazard
from phys2real.perception.cell_layout import CAMERA_CLEARANCE
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import Goal, footprint_at, is_goal_met

SEED = 2703
"""The seed of the published trials. It played no part in tuning."""
OBJECTS = 3


class TidyingTrial(NamedTuple):
    """What the table needs of one trial."""

    objects: list[str]
    cause: str | None
    """Why it failed, or None if it succeeded."""
    detail: str = ""
    has_swapped: bool = False
    """Whether a name ended on another object than it began on."""
    seconds: float = 0.0
    moves: int = 0


def tidy(pool: Pool, seed: int, number: int, out: Path) -> TidyingTrial:
    """Draw a scene and run it.

    Args:
        pool: A run with each object that may be drawn, by its name. The robot is told of none.
        seed: With `number`, it decides the scene, the physical parameters and the camera's noise.
        number: The trial's number.
        out: A free path for the logs.
    """
    objects = {name: run.obj for name, run in pool.items()}
    starts, goals = draw_swap(objects, OBJECTS, np.random.default_rng([seed, number]))
    on_table = {pool[name].object_folder: pose for name, pose in starts.items()}
    drawn = list(starts)
    with phys2real.connect("sim", tracker="depth", on_table=on_table, seed=seed + number, out=out) as robot:
        assert robot.simulator is not None
        try:
            first = {seen: _nearest(seen.pose, objects, starts) for seen in robot.look()}
            if sorted(first.values()) != sorted(drawn):
                return TidyingTrial(drawn, "not found", f"The camera found {', '.join(first.values())}.")
            # The camera gives each object a frame of its own, so each goal is restated in that frame.
            frames = {seen: motion_between(np.array(starts[name]), np.array(seen.pose)) for seen, name in first.items()}
            result = robot.arrange({seen: moved(np.array(goals[name]), frames[seen]) for seen, name in first.items()})
        except phys2real.Phys2RealError as error:
            return TidyingTrial(drawn, "error", str(error))
        ends = dict(zip(drawn, (each.pose for each in robot.simulator.truth().objects.values()), strict=True))
    tracked = {seen: result.objects[seen.name].end for seen in first}
    has_swapped = any(pose and _nearest(pose, objects, ends) != first[seen] for seen, pose in tracked.items())
    off = [name for name in drawn if not is_goal_met(objects[name], ends[name], goals[name], TOLERANCE, "unless_round")]
    cause = None
    if has_swapped or off or not result.success:
        cause = "off its goal" if result.stop == "settled" else result.stop
    errors = (f"{name} is {_error(ends[name], goals[name])} off." for name in off)
    return TidyingTrial(
        drawn, cause, " ".join([result.detail, *errors]), has_swapped, result.seconds, len(result.moves)
    )


def _is_accepted(run: ConfiguredRun) -> bool:
    return find_hazard(run.obj, run.object_folder, run.settings.pusher, CAMERA_CLEARANCE) is None


def _nearest(pose: Pose, objects: Mapping[str, PushObject], true_poses: Mapping[str, Pose]) -> str:
    """The name of the object that truly lies nearest to a tracked pose."""
    point = shapely.Point(pose[:2])
    return min(true_poses, key=lambda name: footprint_at(objects[name], true_poses[name]).distance(point))


def _error(pose: Pose, goal: Goal) -> str:
    assert isinstance(goal, tuple) and len(goal) == 3
    return (
        f"{100 * math.dist(pose[:2], goal[:2]):.1f} cm and {abs(math.remainder(pose[2] - goal[2], math.tau)):.2f} rad"
    )


def tidy_many(pool: Pool, work: Path, seed: int, trials: int) -> Rows:
    """The table of some trials. Each is kept in `work` with its logs, and is not run again.

    Args:
        pool: As in `tidy`. An object that is refused even with its mesh, at a depth camera's clearance, is left out.
        work: A folder for this pool's trials.
        seed: As in `tidy`.
        trials: The number of trials.
    """
    work.mkdir(parents=True, exist_ok=True)
    pool = {name: run for name, run in pool.items() if _is_accepted(run)}
    note(f"The objects are drawn from {len(pool)}: {', '.join(pool)}.")
    results = []
    for number in range(trials):
        logs = work / f"{seed}-{number}"
        kept = logs.with_suffix(".json")
        if not kept.exists():
            shutil.rmtree(logs, ignore_errors=True)  # those of a trial that was interrupted
            write_json(kept, tidy(pool, seed, number, logs)._asdict())
        content = json.loads(kept.read_text())
        results.append(trial := TidyingTrial(*(content[field] for field in TidyingTrial._fields)))
        note(f"{number + 1} of {trials}, {', '.join(trial.objects)}: {trial.cause or 'success'}. {trial.detail}")
    successes = [trial for trial in results if trial.cause is None]
    causes = Counter(trial.cause for trial in results if trial.cause is not None)
    row = [
        rate(len(successes), trials),
        str(sum(trial.has_swapped for trial in results)),
        f"{fmean(trial.seconds for trial in successes):.0f} s" if successes else "-",
        f"{fmean(trial.moves for trial in successes):.1f}" if successes else "-",
        ", ".join(f"{count} {cause}" for cause, count in causes.most_common()) or "none",
    ]
    return [["Arranged", "Swaps of identity", "Mean time", "Mean moves", "Failures"], row]


def tidying_by_depth_table(data: Path, work: Path) -> Rows:
    """The published table: ten trials with the household scans that the standard rod may push."""
    return tidy_many(scans(data / "household", work / "tidy", are_small=False), work / "tidy-by-depth", SEED, 10)


def main(meshes: Path | None = None, work: Path = Path("tidy"), seed: int = 0, trials: int = 10) -> None:
    """Print the table. A trial takes about two minutes of one core.

    Args:
        meshes: A folder of STL meshes [m] from which to draw the objects. By default, they are generated shapes.
        work: Where the objects, the logs and the outcomes are kept.
        seed: Decides the scenes, the physical parameters and the camera's noise.
        trials: The number of trials.
    """

    pool = generated(work, are_small=False) if meshes is None else scans(meshes, work, are_small=False)
    print(markdown(tidy_many(pool, work / f"depth-{'generated' if meshes is None else meshes.name}", seed, trials)))


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
