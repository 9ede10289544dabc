"""The suite: fixed tasks on which any method can be scored. A change to any of them needs a new `SUITE_VERSION`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from phys2real.control.cases import RANDOM_CASE, choose_cases
from phys2real.core.files import write_record
from phys2real.evaluation.comparison import Pairing
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.statistics import Result, summarise
from phys2real.geometry.arrays import Point
from phys2real.objects.model import OBJECT_FILE, built_in_objects, flat_object, load_object, same_outline
from phys2real.runs.run import Run
from phys2real.task.settings import StandardTrial, TaskSettings, Tolerances

SUITE_VERSION = 1
SUITE_EPISODES = 100
"""The trials of each task, which its objects share."""
REFERENCE = "dr"
"""The method that knows nothing of the centre of mass. The others are compared with it, or else with the first."""

_CENTIMETRES = {
    "angle": [(-5, -9), (5, -9), (5, -5), (-1, -5), (-1, 9), (-5, 9)],
    "bar": [(-4, -15), (4, -15), (4, 15), (-4, 15)],
    "channel": [(-4, -9), (4, -9), (4, -6), (-1, -6), (-1, 6), (4, 6), (4, 9), (-4, 9)],
    "paddle": [(-1, -13), (1, -13), (1, -2), (4, 0), (4, 7), (-4, 7), (-4, 0), (-1, -2)],
    "step": [(-4, -9), (0, -9), (0, -2), (4, -2), (4, 9), (0, 9), (0, 2), (-4, 2)],
    "wedge": [(-4, -6), (4, -6), (0, 12)],
}
"""The suite's own outlines. No shipped run was trained on them."""
_UNSEEN = ("angle", "channel", "paddle", "step", "wedge")
_FINE = (0.003, math.radians(2))
_WORLD = {
    name: getattr(TaskSettings(), name)
    for name in ("pusher", "workspace", "obstacles", "goal_margin", "starts", "goals", "randomisation", "focus")
} | {"goal_yaw": "exact", "table": ()}


class SuiteTask(NamedTuple):
    name: str
    objects: tuple[str, ...]
    scenario: str = RANDOM_CASE
    """One of a built-in object's, with its prior. In `RANDOM_CASE` the prior is the centroid."""
    trial: StandardTrial = StandardTrial()
    tolerances: Tolerances = Tolerances()
    com: Point | None = None
    """A centre of mass that the prior knows nothing of."""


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


class SuiteRow(NamedTuple):
    """One task and method."""

    task: str
    method: str
    result: Result | None
    """None if the run cannot push the task's objects by this method."""
    reference: str | None = None
    pairing: Pairing | None = None
    """Against the `reference` method, on the same trials."""

    def to_json(self) -> dict[str, Any]:
        against = None
        if self.pairing is not None:
            pairing = self.pairing
            against = {"method": self.reference, "gained": pairing.gained, "lost": pairing.lost, "time": pairing.time}
        result = None if self.result is None else self.result.model_dump()
        return {"task": self.task, "method": self.method, "result": result, "against": against}


def suite_evaluations(run: Run, episodes: int, seed: int, folder: Path) -> Iterator[tuple[Evaluation, int]]:
    """An evaluation for each task and object that the run can push, with its count of trials.

    The suite's own objects are written into `folder`.
    """
    for task in SUITE:
        for index, name in enumerate(task.objects):
            object_folder = built_in_objects().get(name) or _written(name, folder / name)
            count = len(range(index, episodes, len(task.objects)))
            if count and (run.info.takes_any_object or same_outline(run.obj, load_object(object_folder))):
                placed = run.with_object(object_folder).with_settings(
                    **_WORLD, trial=task.trial, tolerances=task.tolerances
                )
                (case,) = choose_cases(placed.obj, [task.scenario])
                case = replace(case, name=task.name, com=task.com or case.com)
                yield Evaluation(placed, "planar", [case], task.trial.seconds, seed + 2 * index), count


def suite_rows(evaluations: Sequence[Evaluation], methods: Sequence[str]) -> list[SuiteRow]:
    """A row for every task and method, of evaluations that have been measured."""
    reference = REFERENCE if REFERENCE in methods else methods[0]
    rows = []
    for task in SUITE:
        outcomes = {
            method: [outcome for each in evaluations for outcome in each.outcomes.get((task.name, method), [])]
            for method in methods
        }
        for method, own in outcomes.items():
            row = SuiteRow(task.name, method, summarise(task.name, method, own) if own else None)
            if own and method != reference and len(own) == len(outcomes[reference]):
                row = row._replace(reference=reference, pairing=Pairing.of(task.name, method, outcomes[reference], own))
            rows.append(row)
    return rows


def _written(name: str, folder: Path) -> Path:
    if not folder.exists():
        folder.mkdir(parents=True)
        outline = [(x / 100, y / 100) for x, y in _CENTIMETRES[name]]
        write_record(folder / OBJECT_FILE, flat_object(name, outline, height=0.03, mass=0.5))
    return folder
