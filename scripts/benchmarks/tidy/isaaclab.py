"""Have the Franka in Isaac Lab make three objects change places, in the scenes of the benchmark in plain MuJoCo."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import tyro

from benchmarks.tables_of_results import Rows, markdown
from benchmarks.tidy.mujoco import SEED, Pool, arranging_rows, generated, scans

OBJECTS = 3
TRIALS = 64
"""The number of published trials."""


def _rows(pool_of: Callable[[bool], Pool], trials: int, seed: int, work: Path) -> Rows:
    (work / "isaaclab").mkdir(parents=True, exist_ok=True)
    return arranging_rows(pool_of, {OBJECTS: trials}, seed, work / "isaaclab", "isaaclab")


def isaac_lab_table(data: Path, work: Path) -> Rows:
    """Three household scans change places."""
    return _rows(partial(scans, data / "household", work / "tidy"), TRIALS, SEED, work / "tidy")


def arrange_with_franka(meshes: Path | None = None, work: Path = Path("tidy"), trials: int = 8, seed: int = 0) -> Rows:
    """Count the trials in which all three objects end within 2 cm and 0.1 rad of their goals.

    Args:
        meshes: A folder of STL meshes, in metres. The default is generated shapes.
        work: Where the objects and the finished trials are kept. Use a new one for other meshes.
        trials: The number of trials.
        seed: Decides the trials.
    """
    return _rows(partial(generated, work) if meshes is None else partial(scans, meshes, work), trials, seed, work)


def cli(arguments: list[str], program: str) -> int:
    print(markdown(tyro.cli(arrange_with_franka, args=arguments, prog=program)))
    return 0
