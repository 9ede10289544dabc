"""The run `any` at higher speeds and rates, on the household scans that the standard rod may push."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.any_object.held_out import import_household
from benchmarks.tables_of_results import SEED, Rows, rate
from phys2real import deploy
from phys2real.core.processes import start_warp_quietly
from phys2real.evaluation.grid import evaluate_run
from phys2real.evaluation.outcomes import Outcome
from phys2real.hardware.cell import EXAMPLE_CELL
from phys2real.hardware.records import TrialRecord
from phys2real.runs.info import TrialEngine
from phys2real.runs.run import ConfiguredRun
from phys2real.task.protocol import StandardTrial

METHOD = "filter"
THROUGH_THE_CLIENT = 16


class PacedTrials(NamedTuple):
    """One row of the table."""

    title: str
    engine: TrialEngine
    speed: float
    rate: float
    episodes: int
    """The number of trials of each object."""
    trial: StandardTrial = StandardTrial()


PLAN = (
    PacedTrials("Plain MuJoCo", "mujoco", 0.1, 2.5, 8),
    PacedTrials("Plain MuJoCo", "mujoco", 0.25, 10, 24),
    PacedTrials("Plain MuJoCo", "mujoco", 0.5, 20, 8),
    PacedTrials("Franka in Isaac Lab", "isaaclab", 0.25, 10, 8),
    PacedTrials("Planar, among obstacles", "planar", 0.25, 10, 8, StandardTrial(layout="clutter", seconds=60.0)),
)


def _row(
    title: str, speed: float, hertz: float, trials: Sequence[Outcome | TrialRecord], causes: Counter[str]
) -> list[str]:
    limit = StandardTrial().seconds
    return [
        title,
        f"{speed:g} m/s, {hertz:g} Hz",
        rate(sum(each.success for each in trials), len(trials)),
        f"{np.mean([each.tight for each in trials]):.1%}",
        f"{np.mean([limit if each.time is None else each.time for each in trials]):.1f} s",
        ", ".join(f"{count} `{cause}`" for cause, count in causes.most_common()),
    ]


def _simulated_row(folders: Sequence[Path], plan: PacedTrials) -> list[str]:
    paced = ConfiguredRun.open("any").with_pace(plan.speed, plan.rate).with_protocol(trial=plan.trial)
    outcomes: list[Outcome] = []
    for index, folder in enumerate(folders):
        run, seed = paced.with_object(folder), 1000 * SEED + 2 * index
        evaluation = evaluate_run(run, [METHOD], plan.episodes, engine=plan.engine, seed=seed, name=folder.name)
        outcomes += evaluation.outcomes_of(METHOD)
    return _row(plan.title, plan.speed, plan.rate, outcomes, Counter(each.cause for each in outcomes if each.cause))


def _real_client_row(folders: Sequence[Path]) -> list[str]:
    """The objects take turns, in the example cell with its speed limit raised."""
    trials: list[TrialRecord] = []
    with TemporaryDirectory() as scratch:
        cell = Path(scratch, "cell.toml")
        cell.write_text(EXAMPLE_CELL.read_text().replace("\nspeed = 0.1 ", "\nspeed = 0.25 "))
        for index, turns in Counter(trial % len(folders) for trial in range(THROUGH_THE_CLIENT)).items():
            folder, out = folders[index], Path(scratch, str(index))
            options = {"object": str(folder), "trials": turns, "seed": SEED + index, "out": out}
            result = deploy("any", "sim", cell=cell, speed=0.25, rate=10, **options)
            trials += [each for each in result.trials if isinstance(each, TrialRecord)]
    return _row("Through the real client", 0.25, 10, trials, Counter(each.stop for each in trials if not each.success))


def pace_table(data: Path, work: Path) -> Rows:
    """The standard trial with no prior, in each engine and through the arm's real client."""
    start_warp_quietly()
    folders = [out for out, warnings in import_household(data / "household", work / "objects").items() if not warnings]
    rows = [_simulated_row(folders, plan) for plan in PLAN]
    return [
        ["Simulated in", "Speed and rate", "Success", "Tight", "Time", "Failures"],
        *rows,
        _real_client_row(folders),
    ]
