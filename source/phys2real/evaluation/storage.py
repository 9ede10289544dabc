"""The trials that an evaluation's folder stores: trials.csv, the push logs, and the list of replays for `view`."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from phys2real.core.files import write_record, write_whole
from phys2real.core.logs.writing import write_episode
from phys2real.core.text import as_cell, listed
from phys2real.evaluation.grid import Evaluation, ScenarioAndMethod
from phys2real.evaluation.scenes import OF_THE_CELL, TableScene
from phys2real.geometry.offsets import OFFSET_PARTS
from phys2real.objects.model import copy_object
from phys2real.runs.info import LOGS_FOLDER, REPLAYS_FILE, ListedTrial, ReplayedObject, ReplayList, TrialGroup

if TYPE_CHECKING:
    from phys2real.evaluation.outcomes import Outcome
    from phys2real.evaluation.trials import Batch
    from phys2real.task.state import Conditions

TRIALS_FILE = "trials.csv"
REPLAYS_FOLDER = "replays"
FORMAT_VERSION = 1
_MOST_LISTED = 5000
"""About this many of the trials that `--record` wrote are listed for replay, failures first."""
_CONDITION_COLUMNS = {
    "start": ("start_x", "start_y", "start_yaw"),
    "goal": ("goal_x", "goal_y", "goal_yaw"),
    "rod_start": ("rod_x", "rod_y"),
    "com": ("com_x", "com_y"),
    "offset": OFFSET_PARTS,
}
"""Column names for the vector fields of `Conditions`. A scalar field has one column, with the field's name."""
_OBJECT_COLUMNS = ("start_x", "start_y", "start_yaw", "com_x", "com_y", "mass", "table_friction", "rod_friction")
"""The conditions that each of several objects has for itself."""

type _Row = dict[str, str | int | float | None]


def write_trials(folder: Path, evaluations: Sequence[Evaluation]) -> None:
    """Write trials.csv, with the outcome and the conditions of every trial in SI units."""
    rows = [row for evaluation in evaluations for row in _rows(evaluation)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    write_whole(folder / TRIALS_FILE, text.getvalue().encode(errors="replace"))


def _rows(evaluation: Evaluation) -> Iterator[_Row]:
    experiment = evaluation.experiment
    conditions = (
        [_scene_row(scene) for scene in evaluation.scenes]
        if evaluation.objects
        else _condition_rows(evaluation.trials.conditions)
    )
    for scenario_index, scenario in enumerate(experiment.scenarios):
        for method in evaluation.methods:
            for index, outcome in enumerate(evaluation.outcomes[scenario.name, method]):
                yield {
                    "run": evaluation.label,
                    "object": evaluation.subject,
                    "engine": experiment.engine,
                    "scenario": scenario.name,
                    "method": method,
                    "trial": index + 1,
                    **_outcome_row(outcome),
                    **conditions[scenario_index * experiment.episodes + index],
                    "format_version": FORMAT_VERSION,
                }


def _outcome_row(outcome: "Outcome") -> _Row:
    error_x, error_y = outcome.final_com.error.tolist() if outcome.final_com else (None, None)
    row: _Row = {
        "success": int(outcome.success),
        "tight": int(outcome.tight),
        "fine": int(outcome.fine),
        "cause": outcome.cause,
        "time": outcome.time,
        "position_error": outcome.position_error,
        "yaw_error": outcome.yaw_error,
    }
    if outcome.moves is None:
        return row | {"com_error_x": error_x, "com_error_y": error_y}
    return row | {"culprit": outcome.culprit, "moves": outcome.moves, "bumped": listed(outcome.bumped)}


def _scene_row(scene: TableScene) -> _Row:
    """The conditions of a trial of several objects: those of the cell, and then each object's, as `object1_*`."""
    of_objects = _condition_rows(scene.conditions)
    row: _Row = dict(zip(("rod_x", "rod_y", "rod_height"), scene.pusher_start.tolist(), strict=True))
    row |= {
        column: of_objects[0][column] for field in OF_THE_CELL for column in _CONDITION_COLUMNS.get(field, (field,))
    }
    for number, (name, own) in enumerate(zip(scene.runs, of_objects, strict=True), start=1):
        row[f"object{number}_name"] = name
        row |= {f"object{number}_{column}": own[column] for column in _OBJECT_COLUMNS}
    return row


def _condition_rows(conditions: "Conditions") -> list[_Row]:
    columns: dict[str, list[float]] = {}
    for field, values in vars(conditions).items():
        if field in ("com_error", "feet"):  # only training uses the first, and the second is a matrix for each trial
            continue
        names = _CONDITION_COLUMNS.get(field, (field,))
        columns |= dict(zip(names, values.reshape(len(values), -1).T.tolist(), strict=True))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _cell(value: str | float | None) -> str | float | None:
    if isinstance(value, float):
        return f"{value:.5g}"
    return as_cell(value) if isinstance(value, str) else value


class LogWriter:
    """Writes the push logs of an evaluation's folder, and the list of those that `view` can replay.

    Args:
        folder: The evaluation's folder.
        has_several_objects: Whether the names of the log folders need the object's name to tell them apart.
    """

    def __init__(self, folder: Path, has_several_objects: bool) -> None:
        self._folder = folder
        self._has_several_objects = has_several_objects
        self._recorded: dict[tuple[Evaluation, ScenarioAndMethod], Path] = {}

    def record(self, evaluation: Evaluation, batch: "Batch") -> None:
        """Write every log of a scenario and method into a folder of its own, which `diagnose` can take as a whole."""
        words = evaluation.shown_label, evaluation.subject * self._has_several_objects, batch.scenario.name
        name = re.sub(r"[^\w.+]+", "-", " ".join([*words, batch.method])).strip("-.")[-120:]
        logs = self._folder / LOGS_FOLDER / name
        while logs.exists():  # two names may differ only in the characters that were replaced
            logs = logs.with_name(f"{logs.name}+")
        logs.mkdir(parents=True)
        self._recorded[evaluation, (batch.scenario.name, batch.method)] = logs
        for index, episode in enumerate(batch.episodes):
            write_episode(logs / _log_name(index), episode, index + 1)

    def write_replays(self, evaluations: Sequence[Evaluation]) -> None:
        """Write replays.json and a copy of each object. Without recorded logs, write the kept episodes too."""
        first = evaluations[0]
        names_scenarios = len({scenario.name for each in evaluations for scenario in each.experiment.scenarios}) > 1
        copies: dict[Path, Path] = {}
        groups = []
        for number, evaluation in enumerate(evaluations, start=1):
            run = evaluation.run
            for original in (each.object_folder for each in (run, *evaluation.objects.values())):
                if original not in copies:
                    copies[original] = Path(REPLAYS_FOLDER, f"object-{len(copies) + 1}")
                    copy_object(original, self._folder / copies[original])
            trials = []
            for batch, (scenario, method) in enumerate(evaluation.outcomes, start=1):
                logs, indices = self._logs_to_list(evaluation, (scenario, method), f"{number}-{batch}")
                is_first = (
                    run.object_folder == first.run.object_folder and scenario == first.experiment.scenarios[0].name
                )
                subject = "" if evaluation.objects else evaluation.subject  # the viewer labels each of several
                names = method, evaluation.shown_label, subject, scenario * names_scenarios
                trials += [
                    ListedTrial(
                        title=", ".join([*filter(None, names), f"trial {index + 1}"]),
                        log=str((logs / _log_name(index)).relative_to(self._folder)),
                        cause=evaluation.outcomes[scenario, method][index].cause,
                        is_compared=is_first and index == evaluation.example,
                        obstacles=tuple(evaluation.layout(index)),
                        culprit=evaluation.outcomes[scenario, method][index].culprit,
                        true_coms=evaluation.scenes[index].conditions.com.tolist() if evaluation.objects else (),
                    )
                    for index in indices
                ]
            group = TrialGroup(
                object=str(copies[run.object_folder]),
                pusher=run.settings.pusher,
                goal_yaw=run.settings.goal_yaw,
                trials=tuple(trials),
                pace=run.settings.pace,
                table=run.surroundings.table,
                objects=tuple(
                    ReplayedObject(
                        name=each.name,
                        object=str(copies[evaluation.objects[each.name].object_folder]),
                        goal=each.goal,
                        region=each.region,
                    )
                    for each in run.protocol.objects
                ),
            )
            groups.append(group)
        write_record(self._folder / REPLAYS_FILE, ReplayList(groups=tuple(groups)), indent=None)

    def _logs_to_list(self, evaluation: Evaluation, key: ScenarioAndMethod, name: str) -> tuple[Path, list[int]]:
        """The folder with the logs of a scenario and method, and the indices of the trials to list."""
        outcomes = evaluation.outcomes[key]
        kept = evaluation.episodes[key]
        if (logs := self._recorded.get((evaluation, key))) is not None:
            failures_first = sorted(range(len(outcomes)), key=lambda index: outcomes[index].success)
            return logs, sorted({*kept, *failures_first[: _MOST_LISTED // len(self._recorded)]})

        logs = self._folder / REPLAYS_FOLDER / name
        logs.mkdir()
        for index, episode in kept.items():
            has_estimate = outcomes[index].final_com is not None or bool(episode.objects)
            write_episode(
                logs / _log_name(index), episode if has_estimate else replace(episode, belief=None), index + 1
            )
        return logs, list(kept)


def _log_name(index: int) -> str:
    return f"trial-{index + 1:04d}.csv"
