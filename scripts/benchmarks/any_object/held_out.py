"""Push scanned household objects and the 26 letters, from random starts to random goals, with no prior."""

import json
import string
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import tyro
from filelock import FileLock
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextPath

from benchmarks.tables_of_results import SEED, Rows, markdown, rate
from phys2real import evaluate
from phys2real.core.files import new_folder
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import flat_object
from phys2real.objects.outline import MAX_OUTLINE_CORNERS, corners_of
from phys2real.runs.info import TrialEngine

MASS = 0.3
"""The scans come with none [kg]."""
LETTER_HEIGHT = 0.16
HEADINGS = ("Success", "Tight", "Fine", "Time")


def letter_outline(letter: str) -> tuple[tuple[float, float], ...]:
    """A capital of DejaVu Sans Bold with its holes filled, centred on its bounding box [m]."""
    path = TextPath((0, 0), letter, size=100, prop=FontProperties(family="DejaVu Sans", weight="bold"))
    corners = np.array(max(map(shapely.Polygon, path.to_polygons()), key=lambda ring: ring.area).exterior.coords)
    centred = corners - (corners.min(axis=0) + corners.max(axis=0)) / 2
    return corners_of(shapely.Polygon(centred * LETTER_HEIGHT / np.ptp(corners[:, 1])), MAX_OUTLINE_CORNERS)


def make_letters(folder: Path) -> list[Path]:
    letters = [folder / f"letter_{letter}" for letter in string.ascii_uppercase]
    for out in letters:
        with FileLock(folder / ".lock"):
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
        with FileLock(folder / ".lock"):  # several benchmarks may share the folder
            if not summary.exists():
                command = [sys.executable, "-m", "phys2real", "import", str(mesh), f"--mass={MASS}", f"--out={out}"]
                summary.write_bytes(subprocess.run([*command, "--json"], check=True, capture_output=True).stdout)
        warnings[out] = json.loads(summary.read_text())["warnings"]
    return warnings


def push_unseen_objects(
    household: Path, folder: Path, run: str, engine: TrialEngine, methods: Sequence[str], episodes: int, seed: int
) -> dict[str, Any]:
    """Evaluate a run on the unseen objects, and return what `eval --json` prints.

    Args:
        household: A folder of STL meshes, in metres.
        folder: Where the objects are made, and kept for the next time.
        run: A run that takes any object.
        engine: The planar engine pushes every outline, as if it slid. The others push no letters, and no object that
            `import` warns of.
        methods: The methods to try.
        episodes: Trials for each object and method.
        seed: Decides the trials.
    """
    imported = import_household(household, folder)
    if engine == "planar":
        objects = [*imported, *make_letters(folder)]
    else:
        objects = [out for out, warnings in imported.items() if not warnings]
    with tempfile.TemporaryDirectory() as scratch:
        task = Path(scratch, "task.toml")
        task.write_text("[trial]\nrandom = true\n")
        evaluated = evaluate(
            run,
            object=objects,
            engine=engine,
            methods=methods,
            task=task,
            episodes=episodes,
            seed=seed,
            push_anyway=True,
            out=Path(scratch, "evaluation"),
        )
        return evaluated.to_json()


def _cells(result: dict[str, Any]) -> list[str]:
    """The cells under `HEADINGS`, for one result of `eval --json`."""
    success = rate(result["successes"], result["episodes"])
    return [success, f"{result['tight_rate']:.1%}", f"{result['fine_rate']:.1%}", f"{result['time']:.1f} s"]


def unseen_table(data: Path, work: Path) -> Rows:
    """The run `any` on the unseen objects, in each engine."""
    rows = [["Engine", "Method", "Objects", *HEADINGS, "Worst object"]]
    plans: tuple[tuple[str, TrialEngine, str, int], ...] = (
        ("Planar", "planar", "fused", 100),
        ("Plain MuJoCo", "mujoco", "filter", 16),
        ("Franka in Isaac Lab", "isaaclab", "filter", 16),
    )
    for title, engine, method, episodes in plans:
        evaluated = push_unseen_objects(data / "household", work / "objects", "any", engine, [method], episodes, SEED)
        (pooled,) = evaluated["over_objects"]
        worst = f"{pooled['worst_object'].replace('_', ' ')}, {pooled['worst']['successes']} of {episodes}"
        if pooled["worst"]["successes"] == episodes:
            worst = ""
        rows.append([title, f"`{method}`", str(pooled["objects"]), *_cells(pooled["result"]), worst])
    return rows


def main(
    household: Path,
    /,
    folder: Path = Path("held-out"),
    run: str = "any",
    engine: TrialEngine = "planar",
    methods: tuple[str, ...] = ("filter",),
    episodes: int = 200,
    seed: int = 0,
) -> None:
    """Print the simulated success rate for each object, and over them all.

    Args:
        household: A folder of STL meshes, in metres.
        folder: Where the objects are made, and kept for the next time.
        run: A run that takes any object.
        engine: The planar engine pushes every object. The others push only those that `import` does not warn of.
        methods: The methods to try.
        episodes: Trials for each object and method.
        seed: Decides the trials.
    """
    evaluated = push_unseen_objects(household, folder, run, engine, methods, episodes, seed)
    results = [*evaluated["results"], *(each["result"] | {"object": "all"} for each in evaluated["over_objects"])]
    rows = [[result["object"], result["method"], *_cells(result)] for result in results]
    print(markdown([["Object", "Method", *HEADINGS], *rows]))


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
