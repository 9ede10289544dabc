"""The depth tracker's accuracy, on real frames and in trials in the simulated cell."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from benchmarks.depth import cell, real
from benchmarks.tables_of_results import Rows, markdown, rate
from phys2real.core.processes import map_on_cores
from phys2real.core.terminal import note
from phys2real.perception.depth.registration import WRONG_SHIFT, WRONG_TURN

type Part = Literal["real", "none", "mesh"]

SEED = 5
"""The seed of the published trials."""


def real_frames_table(data: Path, work: Path) -> Rows:
    """Search every real frame for every mesh, with no initial pose."""
    outcomes = []
    for each in real.outcomes(data / "depth", cell.results_folder(work) / "real"):
        note(f"{each.mesh} in scene {each.scene}: found in {len(each.errors)} of {each.frames} frames")
        outcomes.append(each)
    present = [each for each in outcomes if each.is_there]
    absent = [each for each in outcomes if not each.is_there]
    means = [1000 * np.mean(each.errors) for each in present if np.isfinite(each.errors).any()]

    def found(group: list[real.MeshInScene]) -> str:
        return f"{sum(len(each.errors) for each in group)} of {sum(each.frames for each in group)}"

    add_s = f"{min(means):.1f} to {max(means):.1f} mm" if means else "-"
    return [
        ["Objects", "Frames in which found", "Mean ADD-S, by object", "Absent meshes found"],
        [str(len(present)), found(present), add_s, found(absent)],
    ]


def household_table(
    data: Path,
    work: Path,
    objects: Sequence[str] = cell.OBJECTS,
    has_mesh: bool = False,
    trials: int = 1,
    seed: int = SEED,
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
        pushed = cell.push(object_folder, cell.results_folder(work), has_mesh, trials, seed)
        refusal = pushed.last_line * (len(pushed.trials) < trials)
        note(f"{object_folder.name}: {', '.join(trial.stop for trial in pushed.trials)} {refusal}")
        return pushed

    results = map_on_cores(push, cell.object_folders(data, work, objects))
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


def main(
    data: Path,
    /,
    parts: tuple[Part, ...] = ("real", "none"),
    folder: Path = Path("held-out"),
    objects: tuple[str, ...] = cell.OBJECTS,
    trials: int = 1,
    seed: int = SEED,
) -> None:
    """Print a table for each part.

    Args:
        data: A folder that holds household/, with STL meshes, and depth/, with scenes in BOP's layout.
        parts: Real frames; simulated trials with no mesh; and simulated trials with the mesh.
        folder: Where objects and trials are made, and kept for the next time.
        objects: Names of household meshes, or paths of object folders.
        trials: How many trials each object gets.
        seed: Seeds the trials and the camera's noise.
    """
    for part in parts:
        if part == "real":
            rows = real_frames_table(data, folder)
        else:
            rows = household_table(data, folder, objects, part == "mesh", trials, seed)
        print(markdown(rows), end="\n\n")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
