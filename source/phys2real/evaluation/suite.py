"""The suite: a fixed grid of tasks, harder than the standard trial, on which any method can be scored.

The pusher, the workspace and the ranges of domain randomisation are those of the default task, whatever the run was
trained with. Scores are comparable only within one `SUITE_VERSION`, so any change to a task needs a new version.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from phys2real.control.scenarios import RANDOM_SCENARIO, choose_scenarios
from phys2real.core.files import write_record
from phys2real.evaluation.grid import Experiment
from phys2real.geometry.arrays import Point
from phys2real.objects.model import OBJECT_FILE, built_in_objects, flat_object, load_object, same_outline
from phys2real.runs.info import TrialEngine
from phys2real.runs.run import ConfiguredRun
from phys2real.task.protocol import StandardTrial
from phys2real.task.settings import TaskSettings, Tolerances

SUITE_VERSION = 1
SUITE_BASELINE = "dr"
"""The method that the others are compared with. It is told nothing of the centre of mass. Without it, the first is."""

_OUTLINES_IN_CM = {
    "angle": [(-5, -9), (5, -9), (5, -5), (-1, -5), (-1, 9), (-5, 9)],
    "bar": [(-4, -15), (4, -15), (4, 15), (-4, 15)],
    "channel": [(-4, -9), (4, -9), (4, -6), (-1, -6), (-1, 6), (4, 6), (4, 9), (-4, 9)],
    "paddle": [(-1, -13), (1, -13), (1, -2), (4, 0), (4, 7), (-4, 7), (-4, 0), (-1, -2)],
    "step": [(-4, -9), (0, -9), (0, -2), (4, -2), (4, 9), (0, 9), (0, 2), (-4, 2)],
    "wedge": [(-4, -6), (4, -6), (0, 12)],
}
"""The suite's own objects. No shipped run was trained on them."""
_UNSEEN = ("angle", "channel", "paddle", "step", "wedge")
_FINE = (0.003, math.radians(2))


class SuiteTask(NamedTuple):
    """One task of the suite. Its trials are divided evenly among its objects."""

    name: str
    objects: tuple[str, ...]
    scenario: str = RANDOM_SCENARIO
    """A scenario of a built-in object, with its prior. In `RANDOM_SCENARIO`, the prior is the centroid."""
    trial: StandardTrial = StandardTrial()
    tolerances: Tolerances = Tolerances()
    com: Point | None = None
    """A fixed centre of mass in the object's frame [m], which the prior does not reflect."""


SUITE = (
    SuiteTask("T, weight at top", ("tblock",), "top"),
    SuiteTask("T, weight at bottom", ("tblock",), "bottom"),
    SuiteTask("hammer", ("hammer",), "hammer"),
    SuiteTask("unseen shapes", _UNSEEN, trial=StandardTrial(random=True)),
    SuiteTask("fine placement", ("tblock",), tolerances=Tolerances(success=_FINE, tight=_FINE, fine=_FINE)),
    SuiteTask("off-centre load, 12 s", ("bar",), trial=StandardTrial(seconds=12.0), com=(0.0, 0.11)),
    SuiteTask("gates", _UNSEEN, trial=StandardTrial(layout="gate", seconds=90.0)),
    SuiteTask("clutter", _UNSEEN, trial=StandardTrial(layout="clutter", seconds=90.0)),
)


def suite_grid(
    run: ConfiguredRun, methods: Sequence[str], episodes: int, seed: int, folder: Path, engine: TrialEngine = "planar"
) -> list[Experiment]:
    """An experiment for each task and each of its objects that the run can push.

    Args:
        run: The run to score. One that was trained on a single object gets only the tasks with that object.
        methods: The names of the methods to score.
        episodes: Trials for each task and method.
        seed: Decides the trials.
        folder: Where the suite's own objects are written. It must exist for as long as the grid is in use.
        engine: The simulator.
    """
    grid = []
    for task in SUITE:
        for index, name in enumerate(task.objects):
            object_folder = built_in_objects().get(name) or _write_object(name, folder / name, engine)
            share = len(range(index, episodes, len(task.objects)))
            if share and (run.info.takes_any_object or same_outline(run.obj, load_object(object_folder))):
                placed = _in_task(run.with_object(object_folder), task)
                (scenario,) = choose_scenarios(placed.obj, [task.scenario])
                experiment = Experiment(
                    runs={run.name: placed},
                    methods=methods,
                    episodes=share,
                    scenarios=[replace(scenario, name=task.name, com=task.com or scenario.com)],
                    engine=engine,
                    seed=seed + 2 * index,
                    study="suite",
                    name=f"{task.name}: {placed.obj.name}",
                )
                grid.append(experiment)
    return grid


def _in_task(run: ConfiguredRun, task: SuiteTask) -> ConfiguredRun:
    default = TaskSettings()
    names = "pusher", "workspace", "goal_margin", "starts", "goals", "randomisation"
    settings = {name: getattr(default, name) for name in names}
    run = run.with_settings(**settings, goal_yaw="exact", tolerances=task.tolerances)
    return run.with_focus(default.twin.focus).with_protocol(trial=task.trial).with_surroundings(table=(), obstacles=())


def _write_object(name: str, folder: Path, engine: TrialEngine) -> Path:
    if not folder.exists():
        folder.mkdir(parents=True)
        obj = flat_object(name, [(x / 100, y / 100) for x, y in _OUTLINES_IN_CM[name]], height=0.03, mass=0.5)
        if engine == "planar":
            write_record(folder / OBJECT_FILE, obj)
        else:
            from phys2real.objects.folder import write_prism_folder  # slow to import; only 3D engines need colliders

            write_prism_folder(folder, obj)
    return folder
