"""The table of the benchmarks that have an arm."""

from pathlib import Path

from benchmarks.outside import fetch, maniskill
from benchmarks.outside.arms import ScoringOptions, rows_of
from benchmarks.tables_of_results import Rows


def arms_table(data: Path, work: Path) -> Rows:
    """The run `any` on the seeds 0 to 499."""
    return rows_of(maniskill.score(ScoringOptions()), fetch.score(ScoringOptions()))
