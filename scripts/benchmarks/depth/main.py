"""The command line of the depth tracker's benchmark."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from benchmarks.any_object.held_out import import_household
from benchmarks.depth import cell, cost, crowded, doubts, real
from phys2real.commands.output import print_table
from phys2real.core.processes import map_on_cores
from phys2real.core.reports import wilson
from phys2real.core.terminal import console, note
from phys2real.hardware.records import TrialRecord
from phys2real.perception.depth.registration import WRONG_SHIFT, WRONG_TURN

type Part = Literal["real", "mesh", "none", "crowded", "doubts", "calibration", "cost"]

OBJECTS = ("book", "c_clamp", "can_opener", "candy_bar", "dvd_case", "hard_drive", "magnifying_glass", "mouse")
SLOPING_TABLE = ("table_slope_x=0.01", "table_slope_y=-0.015", "table_rise=0.004")


def _show(columns: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
    print_table(console(sys.stdout), columns, rows, left)


def _real(scenes: Path, folder: Path) -> None:
    rows = []
    for each in real.outcomes(scenes, folder / "real"):
        errors = 1000 * np.array(each.errors)
        figures = (f"{errors.mean():.1f}", f"{errors.max():.1f}") if each.is_there and each.errors else ("-", "-")
        found = f"{len(errors)} of {each.frames}"
        rows.append([each.scene, each.mesh, "yes" if each.is_there else "no", found, str(each.with_yaw), *figures])
    _show(("Scene", "Mesh", "Is there", "Found in", "With a yaw", "Mean ADD-S [mm]", "Worst"), sorted(rows), 3)


def _pushing_row(name: str, results: Sequence[cell.Pushed], trials: int) -> list[str]:
    records = [trial for each in results for trial in each.trials]
    successes = sum(trial.success for trial in records)
    errors = np.concatenate([each.errors for each in results])
    distance, angle = np.sqrt(np.mean(errors**2, axis=0)) if len(errors) else (np.nan, np.nan)
    farthest, most_turned = errors.max(axis=0, initial=0.0)
    outlines = [each.outline_error for each in results if each.outline_error is not None]
    low, high = wilson(successes, trials)
    return [
        name,
        f"{successes} of {trials}" + f" ({low:.0%}-{high:.0%})" * (len(results) > 1),
        str(sum(trial.tight for trial in records)),
        f"{1000 * distance:.1f} mm {np.degrees(angle):.2f}°",
        f"{1000 * farthest:.1f} mm {np.degrees(most_turned):.1f}°",
        f"{np.sum((errors > (WRONG_SHIFT, WRONG_TURN)).any(axis=1))} of {len(errors)}",
        f"{1000 * np.mean(outlines):.1f} mm" if outlines else "-",
    ]


def _pushing(objects: list[Path], folder: Path, has_mesh: bool, trials: int, seed: int) -> None:
    def push(object_folder: Path) -> cell.Pushed:
        pushed = cell.push(object_folder, folder, has_mesh, trials, seed)
        refusal = pushed.last_line * (len(pushed.trials) < trials)
        note(f"{object_folder.name}: {', '.join(trial.stop for trial in pushed.trials)} {refusal}")
        return pushed

    results = map_on_cores(push, objects)
    rows = [_pushing_row(each.name, [result], trials) for each, result in zip(objects, results, strict=True)]
    rows.append(_pushing_row("all", results, trials * len(objects)))
    _show(
        ("With the mesh" if has_mesh else "With none", "Success", "Tight", "RMS", "Worst", "Wrong poses", "Outline"),
        rows,
    )


def _crowded(objects: list[Path], folder: Path, scenes: int, seed: int) -> None:
    def push(number: int) -> TrialRecord | str:
        outcome = crowded.push(objects[number % len(objects)], folder, number, seed)
        note(f"Scene {number}: " + (outcome if isinstance(outcome, str) else f"{outcome.stop}. {outcome.detail}"))
        return outcome

    trials = [each for each in map_on_cores(push, range(scenes)) if isinstance(each, TrialRecord)]
    counts = {
        "touched something": sum(bool(trial.touched) for trial in trials),
        "fell": sum(bool(trial.fell) for trial in trials),
        "arrived": sum(trial.success for trial in trials),
        "arrived, after waiting for something new": sum(trial.success and trial.waited > 0 for trial in trials),
        "refused before moving": scenes - len(trials),
        **Counter(f"failed: {trial.stop}" for trial in trials if not trial.success),
    }
    rows = [[name, f"{n} of {scenes}", "{:.1%}-{:.1%}".format(*wilson(n, scenes))] for name, n in counts.items()]
    _show(("Crowded tables", "Scenes", "95% interval"), rows)


def _calibration(folder: Path, seed: int) -> None:
    cases = [(seed + index, SLOPING_TABLE * (index % 2)) for index in range(4)]
    errors = map_on_cores(lambda case: cell.calibration_errors(folder, *case), cases)
    rows = [
        ["sloping" if plant else "level", f"{1000 * distance:.2f} mm", f"{np.degrees(angle):.2f}°"]
        for (_, plant), (distance, angle) in zip(cases, errors, strict=True)
    ]
    _show(("Table", "The camera's position", "Its orientation"), rows)


def _cost(objects: list[Path]) -> None:
    rows = []
    for folder in objects:
        finding, following = cost.measure(folder)
        median, slow = 1000 * np.percentile(following, (50, 99))
        rows.append(
            [folder.name, f"{finding:.2f} s", f"{median:.1f} ms", f"{slow:.1f} ms", f"{median * 30 / 1000:.0%}"]
        )
    _show(("Object", "Finding", "A frame: median", "99th percentile", "Of a frame's time at 30 Hz"), rows)


def main(
    data: Path,
    /,
    parts: tuple[Part, ...] = ("real", "mesh", "none", "crowded", "doubts", "calibration", "cost"),
    folder: Path = Path("held-out"),
    objects: tuple[str, ...] = OBJECTS,
    trials: int = 2,
    scenes: int = 40,
    seed: int = 0,
) -> None:
    """Print a table for each part. All but `real` are simulated.

    Args:
        data: A folder that holds household/, with STL meshes, and depth/, with scenes in BOP's layout.
        parts: Real frames; trials with the mesh, and with none; crowded tables; scenes to doubt; calibrations; time.
        folder: Where objects, trials and calibrations are made, and kept for the next time.
        objects: Names of household meshes, or paths of object folders.
        trials: For each object.
        scenes: How many crowded tables.
        seed: Decides the trials, the scenes and the noise.
    """
    if any(not Path(name).is_dir() for name in objects) and set(parts) - {"real", "calibration"}:
        import_household(data / "household", folder)
    folders = [Path(name) if Path(name).is_dir() else folder / name for name in objects]
    results = folder / "depth"
    results.mkdir(parents=True, exist_ok=True)
    for part in parts:
        if part == "real":
            _real(data / "depth", results)
        elif part == "doubts":
            counts = doubts.count_verdicts(folders, scenes=8, seed=seed)
            rows = [[kind, *(str(count[key]) for key in ("right", "none", "wrong"))] for kind, count in counts.items()]
            _show(("On the table", "Right pose", "No pose", "Wrong pose"), rows)
        elif part == "crowded":
            _crowded(folders, results, scenes, seed)
        elif part == "calibration":
            _calibration(results, seed)
        elif part == "cost":
            _cost(folders)
        else:
            _pushing(folders, results, part == "mesh", trials, seed)


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
