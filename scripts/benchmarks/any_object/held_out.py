"""Push scanned household objects and the 26 letters, from random starts to random goals, with no prior."""

import json
import math
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import shapely
import tyro
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextPath

from phys2real import evaluate
from phys2real.commands.output import print_table
from phys2real.core.files import new_folder
from phys2real.core.terminal import console
from phys2real.evaluation.statistics import Result
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import flat_object
from phys2real.objects.outline import MAX_OUTLINE_CORNERS, corners_of, is_round
from phys2real.runs.info import Engine

MASS = 0.3
"""The scans come with none [kg]."""
LETTER_HEIGHT = 0.16
YAW_NOISE_PER_METRE = math.radians(0.6) / 0.001
"""As in `eval --sweep`, each millimetre of noise comes with 0.6° of yaw."""


def letter_outline(letter: str) -> tuple[tuple[float, float], ...]:
    """A capital of DejaVu Sans Bold with its holes filled, centred on its bounding box [m]."""
    path = TextPath((0, 0), letter, size=100, prop=FontProperties(family="DejaVu Sans", weight="bold"))
    corners = np.array(max(map(shapely.Polygon, path.to_polygons()), key=lambda ring: ring.area).exterior.coords)
    centred = corners - (corners.min(axis=0) + corners.max(axis=0)) / 2
    return corners_of(shapely.Polygon(centred * LETTER_HEIGHT / np.ptp(corners[:, 1])), MAX_OUTLINE_CORNERS)


def make_letters(folder: Path) -> list[Path]:
    letters = [folder / f"letter_{letter}" for letter in string.ascii_uppercase]
    for out in letters:
        if not out.exists():
            with new_folder(out) as scratch:
                write_prism_folder(scratch, flat_object(out.name, letter_outline(out.name[-1]), 0.03, MASS))
    return letters


def import_household(meshes: Path, folder: Path) -> dict[Path, list[str]]:
    """Each object's folder, and what `import` warned of. An earlier import into `folder` is used again."""
    warnings = {}
    for mesh in sorted(meshes.glob("*.stl")):
        out = folder / mesh.stem
        summary = out.with_suffix(".json")
        if not summary.exists():
            command = [sys.executable, "-m", "phys2real", "import", str(mesh), "--mass", str(MASS), "--out", str(out)]
            summary.write_bytes(subprocess.run([*command, "--json"], check=True, capture_output=True).stdout)
        warnings[out] = json.loads(summary.read_text())["warnings"]
    return warnings


def _row(name: str, result: Result) -> list[str]:
    counts = result.successes, result.tight_successes, result.fine_successes
    return [name, result.method, str(result.episodes), *map(str, counts), f"{result.time:.1f} s"]


def main(
    household: Path,
    /,
    folder: Path = Path("held-out"),
    run: str = "any",
    engine: Engine = "planar",
    methods: tuple[str, ...] = ("filter",),
    episodes: int = 200,
    noise: float | None = None,
    seed: int = 0,
) -> None:
    """Print the counts for each object, and over them all.

    Args:
        household: A folder of STL meshes, in metres.
        folder: Where the objects are made, and kept for the next time.
        run: A run that takes any object.
        engine: The planar one pushes every outline, as if it slid. In Isaac Lab there are no letters, and no object
            that `import` warns of.
        methods: The methods to try.
        episodes: Trials for each object and method.
        noise: The tracker's deviation [m]. If left out, it is drawn as in the run's training.
        seed: Decides the trials.
    """
    imported = import_household(household, folder)
    if engine == "planar":
        objects = [*imported, *make_letters(folder)]
    else:
        objects = [out for out, warnings in imported.items() if not warnings]
    task = "[trial]\nrandom = true\n"
    if noise is not None:
        task += f"[randomisation]\nposition_noise = {[noise] * 2}\nyaw_noise = {[noise * YAW_NOISE_PER_METRE] * 2}\n"

    with tempfile.TemporaryDirectory() as scratch:
        task_file = Path(scratch, "task.toml")
        task_file.write_text(task)
        evaluated = evaluate(
            run,
            object=objects,
            engine=engine,
            methods=methods,
            task=task_file,
            episodes=episodes,
            seed=seed,
            push_anyway=True,
        )
    rows = [
        _row(evaluation.run.obj.name + " (round)" * is_round(evaluation.run.obj.outline), result)
        for evaluation in evaluated.findings.evaluations
        for result in evaluation.results
    ]
    rows += [_row("all", each.result) for each in evaluated.findings.over_objects]
    print_table(console(sys.stdout), ("Object", "Method", "Trials", "Success", "Tight", "Fine", "Time"), rows, 2)
    print(f"Simulated. Report: {evaluated.report}")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
