"""Saving every trial: its conditions and outcome in one table, and its push log if that is asked for.

Keeping some of an evaluation's trials for `view`, with a copy of each object.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from phys2real.core.files import write_record, write_whole
from phys2real.core.logs.writing import write_episode
from phys2real.core.text import one_line
from phys2real.evaluation.grid import EXAMPLE_TRIAL, Evaluation
from phys2real.evaluation.outcomes import Outcome
from phys2real.evaluation.trials import Batch
from phys2real.geometry.offsets import OFFSET_PARTS
from phys2real.objects.model import copy_object
from phys2real.runs.replay_list import REPLAYS_FILE, ListedTrial, ReplayList, TrialGroup
from phys2real.task.state import Conditions

TRIALS_FILE = "trials.csv"
LOGS_FOLDER = "logs"
FORMAT_VERSION = 1
_CONDITION_COLUMNS = {
    "start": ("start_x", "start_y", "start_yaw"),
    "goal": ("goal_x", "goal_y", "goal_yaw"),
    "rod_start": ("rod_x", "rod_y"),
    "com": ("com_x", "com_y"),
    "offset": OFFSET_PARTS,
}
"""The columns of those fields of `Conditions` that have several. The others have one, of their own name."""

type Row = dict[str, str | int | float | None]


def write_trials(folder: Path, evaluations: Sequence[Evaluation]) -> None:
    """A CSV file with a row for every trial, in SI units."""
    rows = [row for evaluation in evaluations for row in _rows(evaluation)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    write_whole(folder / TRIALS_FILE, text.getvalue().encode(errors="replace"))


class Recorder:
    """Writes each batch's push logs into a folder of its own, which `diagnose` takes as a whole."""

    def __init__(self, folder: Path) -> None:
        self._logs = folder / LOGS_FOLDER
        self.folders: dict[tuple[int, str, str], Path] = {}
        """Each batch's folder, by the `id` of its evaluation, its case and its method."""

    def record(self, evaluation: Evaluation, label: str, batch: Batch) -> None:
        name = re.sub(r"[^\w.+]+", "-", f"{label} {batch.case.name} {batch.method}").strip("-.")[-120:]
        folder = self._logs / name
        while folder.exists():  # two names may differ only in what was left out of them
            folder = folder.with_name(f"{folder.name}+")
        folder.mkdir(parents=True)
        self.folders[id(evaluation), batch.case.name, batch.method] = folder
        for number, episode in enumerate(batch.episodes, start=1):
            write_episode(folder / log_name(number), episode, number)


def log_name(number: int) -> str:
    """The name of the log of a batch's trial, which are numbered from 1."""
    return f"trial-{number:04d}.csv"


def _rows(evaluation: Evaluation) -> Iterator[Row]:
    assert evaluation.conditions is not None
    conditions = _condition_rows(evaluation.conditions)
    per_case = len(conditions) // len(evaluation.cases)
    for case_index, case in enumerate(evaluation.cases):
        for method in evaluation.methods:
            for index, outcome in enumerate(evaluation.outcomes[case.name, method]):
                yield {
                    "run": evaluation.label or evaluation.run.name,
                    "object": evaluation.run.obj.name,
                    "engine": evaluation.engine,
                    "scenario": case.name,
                    "method": method,
                    "trial": index + 1,
                    **_outcome_row(outcome),
                    **conditions[case_index * per_case + index],
                    "format_version": FORMAT_VERSION,
                }


def _outcome_row(outcome: Outcome) -> Row:
    error_x, error_y = outcome.final_com.error.tolist() if outcome.final_com else (None, None)
    return {
        "success": int(outcome.success),
        "tight": int(outcome.tight),
        "fine": int(outcome.fine),
        "cause": outcome.cause,
        "time": outcome.time,
        "position_error": outcome.position_error,
        "yaw_error": outcome.yaw_error,
        "com_error_x": error_x,
        "com_error_y": error_y,
    }


def _condition_rows(conditions: Conditions) -> list[Row]:
    columns: dict[str, list[float]] = {}
    for field, values in vars(conditions).items():
        if field in ("com_error", "feet"):  # only training uses the first, and the second is a table of its own
            continue
        names = _CONDITION_COLUMNS.get(field, (field,))
        columns |= dict(zip(names, values.reshape(len(values), -1).T.tolist(), strict=True))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _cell(value: str | float | None) -> str | float | None:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, str):
        text = one_line(value)
        # A spreadsheet would run a user's name as a formula, if it began like one.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return value


REPLAYS_FOLDER = "replays"
MOST_RECORDED = 5000
"""Of the trials that `--record` wrote, about this many are listed too."""


def keep_replays(folder: Path, evaluations: Sequence[Evaluation], recorder: Recorder) -> None:
    """Write the episodes that the evaluations hold, and list them with those that the `recorder` has written."""
    share = MOST_RECORDED // max(len(recorder.folders), 1)
    first = evaluations[0]
    copies: dict[Path, Path] = {}
    groups = []
    has_cases = (
        any(len(each.cases) > 1 for each in evaluations) or len({each.cases[0].name for each in evaluations}) > 1
    )
    for number, evaluation in enumerate(evaluations, start=1):
        run = evaluation.run
        if run.object_folder not in copies:
            copies[run.object_folder] = Path(REPLAYS_FOLDER, f"object-{len(copies) + 1}")
            copy_object(run.object_folder, folder / copies[run.object_folder])
        trials = []
        for batch, ((case, method), outcomes) in enumerate(evaluation.outcomes.items(), start=1):
            example = min(EXAMPLE_TRIAL, len(outcomes) - 1)
            episodes = evaluation.failures[case, method] | evaluation.successes[case, method]
            episodes[example] = evaluation.examples[case, method]
            logs = recorder.folders.get((id(evaluation), case, method))
            indices = set(episodes)
            if logs is None:
                logs = folder / REPLAYS_FOLDER / f"{number}-{batch}"
                logs.mkdir()
                for index, episode in episodes.items():
                    shown = replace(episode, belief=None) if outcomes[index].final_com is None else episode
                    write_episode(logs / log_name(index + 1), shown, index + 1)
            else:
                indices.update(sorted(range(len(outcomes)), key=lambda index: outcomes[index].success)[:share])
            is_first = run.object_folder == first.run.object_folder and case == first.cases[0].name
            for index in sorted(indices):
                names = method, evaluation.label, run.obj.name, case * has_cases, f"trial {index + 1}"
                trial = ListedTrial(
                    title=", ".join(filter(None, names)),
                    log=str((logs / log_name(index + 1)).relative_to(folder)),
                    cause=outcomes[index].cause,
                    is_compared=is_first and index == example,
                    obstacles=tuple(evaluation.layouts[index]),
                )
                trials.append(trial)
        settings = run.settings
        copy = str(copies[run.object_folder])
        groups.append(
            TrialGroup(
                object=copy,
                pusher=settings.pusher,
                goal_yaw=settings.goal_yaw,
                trials=tuple(trials),
                table=settings.table,
            )
        )
    write_record(folder / REPLAYS_FILE, ReplayList(groups=tuple(groups)), indent=None)
