"""What the benchmarks share to present their figures as the tables of docs/results.md."""

from phys2real.core.reports import wilson

type Rows = list[list[str]]
"""A table's cells, with the headings in the first row."""
SEED = 3
"""The seed of published trials, where a table names no other. It played no part in tuning."""


def rate(count: int, total: int) -> str:
    """A count with its 95% Wilson interval, such as "15 of 16 (71.7-98.9%)"."""
    low, high = wilson(count, total)
    return f"{count:,} of {total:,} ({100 * low:.1f}-{high:.1%})"


def markdown(rows: Rows) -> str:
    """The table in Markdown, which reads well in a terminal too."""
    headings, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([headings, "|" + "---|" * len(rows[0]), *body])
