"""Reading a CSV file as spreadsheets save it: any separator, encoding, case and column order, under any title."""

import csv
import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phys2real.errors import InputError
from phys2real.geometry.arrays import Array

MAX_BYTES = 200 * 10**6
"""The largest file that is read. It holds some three hours of what `deploy` writes."""
_HEADER_LINES = 50
_SEPARATORS = ",;\t|"
_EMPTY = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_UNITS = {
    "m": 1.0,
    "cm": 0.01,
    "mm": 0.001,
    "in": 0.0254,
    "rad": 1.0,
    "deg": math.pi / 180,
    "°": math.pi / 180,
    "s": 1.0,
    "ms": 0.001,
}
_HEADING = re.compile(rf"(.*?)(?:[ _]*[(\[ _]({'|'.join(_UNITS)})[)\]]?)?")


@dataclass(frozen=True)
class Table:
    """The columns that were asked for, with an entry for each row of data."""

    numbers: dict[str, Array]
    """The numbers by column, in SI units if its heading names another, with NaN for an empty cell."""
    labels: list[str]
    """The text of the label column; empty strings if there is none."""
    notes: list[str]
    """The text of the note column; empty strings if there is none."""
    warnings: list[str]


def _heading(cell: str) -> tuple[str, float]:
    """A column's name, and the factor from its unit to the SI one."""
    found = _HEADING.fullmatch(" ".join(cell[:200].lower().lstrip("#\ufeff ").split()))
    assert found is not None
    return re.sub(r"[ .-]", "_", found[1]), _UNITS.get(found[2], 1.0)


def _text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the paths of the CSV logs.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 10**6} MB. Split it, or keep every tenth row.")
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from None
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook. Save it as CSV.")
    try:
        return raw.decode(json.detect_encoding(raw)).rstrip("\0")
    except UnicodeError:
        return raw.decode("cp1252", errors="replace")  # Excel's plain CSV on Windows


def _header(path: Path, lines: list[str], required: Collection[str]) -> tuple[int, str, list[tuple[str, float]]]:
    """The index of the header's line, the separator, and each column's name and unit."""
    fewest = list(required)
    for index, line in enumerate(lines[:_HEADER_LINES]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:20_000]], delimiter=separator, skipinitialspace=True), [])
            headings = [_heading(cell) for cell in cells]
            names = {name for name, _ in headings}
            missing = [name for name in required if name not in names]
            if not missing:
                return index, separator, headings
            fewest = min(fewest, missing, key=len)
    raise InputError(
        f"{path} has no column {', '.join(fewest)}. Its header must name: {', '.join(required)}. "
        "A unit may follow, as in t [ms]."
    )


def _number(cell: str) -> float:
    try:
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        if cell.strip().lower() in _EMPTY:
            return math.nan
        raise
    if abs(value) > 1e20:
        raise ValueError
    return value


def _trailing_decimals(line: str) -> int:
    found = re.search(r"\.(\d+)$", line[-40:])
    return len(found[1]) if found else 0


def _is_cut_short(cells: list[str], columns: int, lines: list[str]) -> bool:
    """Whether the last line, with these cells, was cut short."""
    ends_within_a_number = re.fullmatch(r"[+-]|.*\d[eE][+-]?|[+-]?\d*[.,]", cells[-1][-40:])
    if len(cells) < columns or ends_within_a_number:
        return True
    # A logger gives every line as many decimals, so a last line with fewer was cut, though it may look whole.
    *above, last = map(_trailing_decimals, lines[-40:])
    return len(above) > 30 and min(above) == max(above) > max(last, 3)


def read_table(
    path: Path, required: Collection[str], label: str, optional: Collection[str] = (), note: str | None = None
) -> Table:
    """Read the `required` and `optional` columns as numbers, and the `label` and `note` columns as text.

    A last line that a crash cut short is left out, with a warning.
    """
    text = _text(path)
    lines = text.splitlines()
    start, separator, headings = _header(path, lines, required)
    names = [name for name, _ in headings]
    twice = [name for name in (*required, *optional, label) if names.count(name) > 1]
    if twice:
        raise InputError(f"{path} has two columns called {twice[0]}. Remove one.")
    places = {name: names.index(name) for name in (*required, *optional) if name in names}
    needed = max(map(names.index, required)) + 1

    def rows() -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
        for cells in reader:
            if any(map(str.strip, cells)) and not cells[0].lstrip().startswith("#"):
                yield start + 1 + reader.line_num, cells

    values: list[list[float]] = []
    labels = []
    notes = []
    warnings = []
    factors = [headings[place][1] for place in places.values()]
    line = start + 1
    try:
        for line, cells in rows():
            if line == len(lines) and not text.endswith(("\n", "\r")) and _is_cut_short(cells, len(names), lines):
                warnings.append(f"{path} is cut off in line {line}. It was read up to there.")
                break
            if any(map(str.strip, cells[len(names) :])):
                raise InputError(
                    f"Line {line} of {path} has more cells than the header. If numbers have decimal commas, save it "
                    "with semicolons between the cells."
                )
            if len(cells) < needed and separator != "\t":
                raise InputError(f"Line {line} of {path} has fewer cells than the header. Mend or delete it.")
            cells += [""] * (len(names) - len(cells))
            try:
                values.append([_number(cells[place]) for place in places.values()])
            except ValueError:
                if [_heading(cell) for cell in cells] == headings:
                    continue  # two logs were joined
                units = [cells[place].lower().strip(" []()") for place in places.values()]
                if not values and set(units) <= _UNITS.keys():
                    factors = [_UNITS[unit] for unit in units]  # a row of units under the header
                    continue
                raise InputError(
                    f"Line {line} of {path} has a cell that is not a plain number: {separator.join(cells)!r:.90}. "
                    "Mend it, and leave out units and thousands separators."
                ) from None
            labels.append(cells[names.index(label)].strip() if label in names else "")
            notes.append(cells[names.index(note)].strip() if note in names else "")
    except csv.Error:
        raise InputError(f"{path} is not valid CSV after line {line}. Look for a stray quotation mark.") from None
    columns = (np.array(values, float).reshape(-1, len(places)) * factors).T
    return Table(dict(zip(places, columns, strict=True)), labels, notes, warnings)
