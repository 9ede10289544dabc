"""Saving every trial: its conditions and outcome in one table, and its push log if that is asked for."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from phys2real.core.files import write_whole
from phys2real.core.logs.writing import write_episode
from phys2real.core.text import one_line
from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.outcomes import Outcome
from phys2real.evaluation.trials import Batch
from phys2real.geometry.offsets import OFFSET_PARTS
from phys2real.task.conditions import Conditions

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
