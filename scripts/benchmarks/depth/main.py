"""The depth tracker's tables of results, and the command that prints them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from benchmarks.any_object.held_out import import_household
from benchmarks.depth import cell, cost, crowded, real
from benchmarks.tables_of_results import Rows, markdown, rate
from phys2real.core.processes import map_on_cores
from phys2real.core.terminal import note
from phys2real.hardware.records import TrialRecord
from phys2real.perception.depth.registration import WRONG_SHIFT, WRONG_TURN

type Part = Literal["real", "none", "mesh", "crowded", "cost"]

OBJECTS = ("book", "c_clamp", "can_opener", "candy_bar", "dvd_case", "hard_drive", "magnifying_glass", "mouse")


def _object_folders(data: Path, work: Path, objects: Sequence[str]) -> list[Path]:
    """The folder of each object, which is named by its path or as one of the household meshes."""
    if not all(Path(name).is_dir() for name in objects):
        import_household(data / "household", work / "objects")
    return [Path(name) if Path(name).is_dir() else work / "objects" / name for name in objects]


def _results_folder(work: Path) -> Path:
    (work / "depth").mkdir(parents=True, exist_ok=True)
    return work / "depth"


def real_frames_table(data: Path, work: Path) -> Rows:
    """Search every real frame for every mesh, with no initial pose."""
    outcomes = list(real.outcomes(data / "depth", _results_folder(work) / "real"))
    present = [each for each in outcomes if each.is_there]
    absent = [each for each in outcomes if not each.is_there]
    means = [1000 * np.mean(each.errors) for each in present if each.errors]

    def found(group: list[real.MeshInScene]) -> str:
        return f"{sum(len(each.errors) for each in group)} of {sum(each.frames for each in group)}"

    add_s = f"{min(means):.1f} to {max(means):.1f} mm" if means else "-"
    return [
        ["Objects", "Frames in which found", "Mean ADD-S, by object", "Absent meshes found"],
        [str(len(present)), found(present), add_s, found(absent)],
    ]


def household_table(
    data: Path, work: Path, objects: Sequence[str] = OBJECTS, has_mesh: bool = False, trials: int = 1, seed: int = 5
) -> Rows:
    """Push each object in the simulated cell, and compare the tracked poses with the simulator's.

    Args:
        data: The folder that holds household/.
        work: Where the objects and the trials are kept.
        objects: Names of household meshes, or paths of object folders.
        has_mesh: Whether the tracker is given the mesh.
        trials: How many trials each object gets.
        seed: Seeds the trials and the camera's noise.
    """

    def push(object_folder: Path) -> cell.ObjectTrials:
        pushed = cell.push(object_folder, _results_folder(work), has_mesh, trials, seed)
        refusal = pushed.last_line * (len(pushed.trials) < trials)
        note(f"{object_folder.name}: {', '.join(trial.stop for trial in pushed.trials)} {refusal}")
        return pushed

    results = map_on_cores(push, _object_folders(data, work, objects))
    errors = np.concatenate([each.errors for each in results])
    distance, angle = np.sqrt(np.mean(errors**2, axis=0)) if len(errors) else (np.nan, np.nan)
    outlines = [each.outline_error for each in results if each.outline_error is not None]
    figures = {
        "Tracker": "With the mesh" if has_mesh else "With no mesh",
        "Goals reached": rate(sum(trial.success for each in results for trial in each.trials), trials * len(objects)),
        "RMS pose error": f"{1000 * distance:.1f} mm, {np.degrees(angle):.1f}°",
        "Poses 1 cm or 10° off": f"{np.sum((errors > (WRONG_SHIFT, WRONG_TURN)).any(axis=1))} of {len(errors):,}",
        "Outline error, on the sides seen": f"{1000 * np.mean(outlines):.1f} mm" if outlines else "-",
    }
    return [list(figures), list(figures.values())]


def _crowded_table(objects: list[Path], work: Path, scenes: int, seed: int) -> Rows:
    def push(number: int) -> TrialRecord | str:
        outcome = crowded.push(objects[number % len(objects)], _results_folder(work), number, seed)
        note(f"Scene {number}: " + (outcome if isinstance(outcome, str) else f"{outcome.stop}. {outcome.detail}"))
        return outcome

    trials = [each for each in map_on_cores(push, range(scenes)) if isinstance(each, TrialRecord)]
    counts = {
        "Touched something": sum(bool(trial.touched) for trial in trials),
        "The object fell": sum(bool(trial.fell) for trial in trials),
        "Arrived": sum(trial.success for trial in trials),
        "Arrived after waiting for something new": sum(trial.success and trial.waited > 0 for trial in trials),
        "Refused before moving": scenes - len(trials),
        **Counter(f"Stopped: {trial.stop}" for trial in trials if not trial.success),
    }
    return [["Outcome", "Crowded scenes"], *([name, rate(count, scenes)] for name, count in counts.items())]


def _cost_table(objects: list[Path]) -> Rows:
    rows = [["Object", "First search", "A frame: median", "99th percentile"]]
    for folder in objects:
        search, frames = cost.measure(folder)
        median, slow = 1000 * np.percentile(frames, (50, 99))
        rows.append([folder.name, f"{search:.2f} s", f"{median:.1f} ms", f"{slow:.1f} ms"])
    return rows


def main(
    data: Path,
    /,
    parts: tuple[Part, ...] = ("real", "none", "crowded", "cost"),
    folder: Path = Path("held-out"),
    objects: tuple[str, ...] = OBJECTS,
    trials: int = 1,
    scenes: int = 40,
    seed: int | None = None,
) -> None:
    """Print a table for each part. All but `real` are simulated.

    Args:
        data: A folder that holds household/, with STL meshes, and depth/, with scenes in BOP's layout.
        parts: Real frames; trials with no mesh, and with the mesh; crowded scenes; the tracker's CPU time.
        folder: Where objects and trials are made, and kept for the next time.
        objects: Names of household meshes, or paths of object folders.
        trials: How many trials each object gets.
        scenes: How many crowded scenes.
        seed: Seeds the trials, the scenes and the noise. The published figures have 5 for trials and 9 for scenes.
    """
    for part in parts:
        if part == "real":
            rows = real_frames_table(data, folder)
        elif part == "crowded":
            rows = _crowded_table(_object_folders(data, folder, objects), folder, scenes, 9 if seed is None else seed)
        elif part == "cost":
            rows = _cost_table(_object_folders(data, folder, objects))
        else:
            rows = household_table(data, folder, objects, part == "mesh", trials, 5 if seed is None else seed)
        print(markdown(rows), end="\n\n")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
