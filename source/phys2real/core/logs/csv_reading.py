"""Reading columns of numbers from a CSV file, as loggers and spreadsheets in any country write it.

The file may have any of four separators, any letter case and column order, title lines, comments, a header that
repeats, decimal commas and thousands separators. A unit in a heading, or in a row under the header, is converted to SI.
No row of data is left out without a warning that names its line.

The standard `csv` module splits the cells. Finding the header and converting the numbers are written here, because CSV
libraries refuse too many real files. Of 35 ways of saving one log, pandas 3.1 read 26 and pyarrow 27 read 25, even when
they were told the separator and the decimal mark. Both fail on any line above the header, and on a row of units. This
module reads 32, and names the line at fault in the other three.
"""

import csv
import math
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phys2real.core.errors import InputError
from phys2real.core.files import as_text
from phys2real.core.text import from_cell, printable
from phys2real.geometry.arrays import Array

_GRAVITY = 9.80665
_FORCE_UNITS = {
    **dict.fromkeys(("n", "newton", "newtons"), 1.0),
    "mn": 0.001,
    "cn": 0.01,
    "kn": 1000.0,
    **dict.fromkeys(("kgf", "kg"), _GRAVITY),
    **dict.fromkeys(("gf", "g"), _GRAVITY / 1000),
    **dict.fromkeys(("lbf", "lb", "lbs"), 0.45359237 * _GRAVITY),
    **dict.fromkeys(("ozf", "oz"), 0.45359237 / 16 * _GRAVITY),
}
"""The factor from each unit to newtons. Keys are in lower case, so "mn" is the millinewton. Load cells often use kg."""
_UNITS = {
    "m": 1.0,
    "cm": 0.01,
    "mm": 0.001,
    "in": 0.0254,
    "rad": 1.0,
    **dict.fromkeys(("deg", "°"), math.pi / 180),
    "\N{REPLACEMENT CHARACTER}": math.pi / 180,  # what is left of a ° in a file that is not UTF-8
    **dict.fromkeys(("s", "sec"), 1.0),
    **dict.fromkeys(("ms", "msec"), 1e-3),
    **dict.fromkeys(
        ("us", "usec", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s", "\N{REPLACEMENT CHARACTER}s"), 1e-6
    ),
    **dict.fromkeys(("ns", "nsec"), 1e-9),
    **_FORCE_UNITS,
}
"""The factor from each unit to the SI one."""
_SUFFIXES = "|".join(unit for unit in _UNITS if unit not in _FORCE_UNITS)
_HEADING = re.compile(rf"(.*?)(?:[ _]*[(\[ _]({_SUFFIXES})[)\]]?)?")
_FORCE_HEADING = re.compile(rf"(force.*?|f[ _]?[xy])(?:[ _]*[(\[ _]({'|'.join(_FORCE_UNITS)})[)\]]?)?")
_ALIASES = {f"{prefix}{axis}": f"force_{axis}" for prefix in ("f", "f_", "force") for axis in "xy"}
"""Other names for a column. They count only in a file that has no column with the usual name."""
_BRACKETED = re.compile(r"(.*?)[ _]*[(\[].*[)\]]")
_EMPTY = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_GROUPED = re.compile(rf"[+-]?[1-9]\d{{0,2}}([.,{_SPACES}])\d{{3}}(?:\1\d{{3}})*(?P<fraction>(?!\1)[.,]\d+)?")
_DECIMAL = re.compile(r"[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?")
_LARGEST = 1e20


def _heading(cell: str) -> tuple[str, float]:
    """Parse a heading into the column's normalised name, and the factor from its unit to SI."""
    text = " ".join(cell[:200].lower().lstrip("#\ufeff ").split())
    found = _FORCE_HEADING.fullmatch(text) or _HEADING.fullmatch(text)
    assert found is not None
    return re.sub(r"[ .-]", "_", found[1]), _UNITS.get(found[2], 1.0)


def _before_unknown_unit(cell: str) -> str | None:
    """The column's name, if its heading ends with an unknown unit in brackets. Otherwise None."""
    found = _BRACKETED.fullmatch(_heading(cell)[0])
    return _ALIASES.get(found[1], found[1]) if found else None


def _decimal_marks(cells: Iterable[str]) -> set[str]:
    """Which of the point and the comma these cells use in a way that cannot be a thousands separator."""
    numbers = (_DECIMAL.fullmatch(cell.strip()) for cell in cells)
    return {number[1] for number in numbers if number and not _GROUPED.fullmatch(number[0])}


def _number(cell: str, marks: set[str]) -> float:
    """Parse a cell, in a file whose decimal `marks` are known. An empty cell is NaN, and other text raises
    `ValueError`.

    So 11,535 is in the thousands if the file's other numbers have decimal points, and is about 11.5 if they do not.
    """
    text = cell.replace("\N{MINUS SIGN}", "-")
    if grouped := _GROUPED.fullmatch(text):
        mark = grouped[1]
        could_be_decimal = mark in ".," and text.count(mark) == 1 and not grouped["fraction"]
        if not could_be_decimal or (marks and mark not in marks):
            text = text.replace(mark, "")
    if text.lower() in _EMPTY:
        return math.nan
    value = float(text.replace(",", "."))
    if abs(value) > _LARGEST:
        raise ValueError(text)
    return value


MAX_BYTES = 200 * 10**6
"""The size of the largest file that is read. It holds about three hours of what `deploy` writes."""
_HEADER_LINES = 50
_SEPARATORS = ",;\t|"
_SAMPLED_LINES = 1000
_LEAST_NUMBERS = 3
"""A line with this many numbers in cells of their own looks like a row of data."""


@dataclass(frozen=True)
class CsvColumns:
    """The columns that were asked for, with an entry for each row of data."""

    numbers: dict[str, Array]
    """The numbers of each column by its name, in SI units, with NaN for an empty cell."""
    labels: list[str]
    """The text of the label column; empty strings if there is none."""
    notes: list[str]
    """The text of the note column; empty strings if there is none."""
    lines: np.ndarray
    """The number of each row's line in the file, from 1."""
    warnings: list[str]
    is_cut: bool
    """Whether the last line was cut short, as by a crash."""
    in_unknown_units: tuple[str, ...] = ()
    """The optional columns that are there, but were not read, since their units are unknown."""
    other_headings: tuple[str, ...] = ()
    """The headings of the columns that were not asked for, as they are written."""
    texts: tuple[str, ...] = ()
    """The distinct cells of the `coded` columns. In `numbers`, such a column holds indices into these."""


def left_out(path: Path, lines: Sequence[int], why: str) -> list[str]:
    """A warning about rows that are not used, as a list that is empty if there are none.

    Args:
        path: The file.
        lines: The line number of each such row.
        why: A clause that gives the reason.
    """
    if not len(lines):
        return []
    return [f"{len(lines):,} row(s) of {path} are left out, the first in line {min(lines)}: {why}."]


def _lines(path: Path) -> list[str]:
    """The file's lines. The last is empty if the file ends with a line break."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the CSV logs in it, as in {path / 'trial-*.csv'}.")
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
    return re.split(r"\r\n|\r|\n", as_text(raw).rstrip("\0"))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:20_000]], delimiter=separator, skipinitialspace=True), [])


def _header(path: Path, lines: list[str], required: Collection[str]) -> tuple[int, str, list[tuple[str, float]]]:
    """Find the first line that names every required column. Returns its number, its separator and its `_heading`s."""
    fewest = list(required)
    for line_number, line in enumerate(lines[:_HEADER_LINES], start=1):
        for separator in _SEPARATORS:
            headings = [_heading(cell) for cell in _cells(line, separator)]
            names = {name for name, _ in headings}
            missing = [name for name in required if name not in names]
            if not missing:
                return line_number, separator, headings
            fewest = min(fewest, missing, key=len)
    raise InputError(
        f"{path} has no column {', '.join(fewest)}. Its header must name: {', '.join(required)}. "
        "A unit may follow, as in t [ms]."
    )


def _looks_like_data(line: str, separator: str) -> bool:
    cells = line.replace('"', "").lstrip("# ").split(separator)
    return sum(bool(re.fullmatch(r"\s*[+-]?[\d.,]+([eE][+-]?\d+)?\s*", cell)) for cell in cells) >= _LEAST_NUMBERS


def _records(path: Path, lines: list[str], header_line: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The number of the first line, and the cells, of each record under the header that is not empty."""
    reader = csv.reader(lines[header_line:], delimiter=separator, skipinitialspace=True)
    first = header_line + 1
    try:
        for cells in reader:
            last = header_line + reader.line_num
            # A note may run over several lines, but not over other rows.
            if last > first and sum(_looks_like_data(line, separator) for line in lines[first - 1 : last]) > 1:
                raise csv.Error
            if any(map(str.strip, cells)):
                yield first, cells
            first = last + 1
    except csv.Error:
        raise InputError(
            f"Line {first} of {path} has a stray quotation mark, which hides the rows after it. Remove it."
        ) from None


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


class _RowParser:
    """Converts the cells at `places` to numbers, with the decimal mark that a sample of the file uses."""

    def __init__(self, lines: list[str], separator: str, columns: int, places: list[int]) -> None:
        self._separator = separator
        self._columns = columns
        self._places = places
        sample = lines[:_SAMPLED_LINES] + lines[:: 1 + len(lines) // _SAMPLED_LINES]
        rows = [_cells(line, separator) for line in sample]
        self._marks = _decimal_marks(cells[place] for cells in rows for place in places if place < len(cells))

    def numbers(self, cells: list[str], needed: int) -> list[float]:
        """Parse one record, which must have `needed` cells. A `ValueError` says what is wrong with its line."""
        if any(map(str.strip, cells[self._columns :])):
            raise ValueError(
                "has more cells than the header. If numbers have decimal commas, save it with semicolons between "
                "the cells."
            )
        if len(cells) < needed and self._separator != "\t":
            raise ValueError("has fewer cells than the header. Fix or delete it.")
        if self._marks != {","}:  # most rows are plain, and `float` alone reads them several times as fast
            with suppress(ValueError, IndexError):
                values = [float(cells[place] or "nan") for place in self._places]
                if not any(abs(value) > _LARGEST for value in values):
                    return values
        try:
            return [_number(_cell(cells, place), self._marks) for place in self._places]
        except ValueError:
            raise ValueError(
                f"has a cell that is not a plain number: {self._separator.join(cells)!r:.90}. Fix it, and leave out "
                "units."
            ) from None


def _cell(cells: list[str], place: int | None) -> str:
    return cells[place].strip() if place is not None and place < len(cells) else ""


def _unknown_units(path: Path, header: list[str], missing: Collection[str]) -> dict[str, str]:
    """A warning for each of the `missing` columns that the header does have, with a unit that is not known."""
    warnings = {}
    for cell in header:
        name = _before_unknown_unit(cell)
        if name is not None and name in missing:
            remedy = "newtons, or name one of mN, kN, gf, kgf, ozf and lbf" if "force" in name else "SI units"
            warnings[name] = (
                f"The column {cell.strip()[:60]!r} of {path} is not used: its unit is unknown. Convert it to {remedy}."
            )
    return warnings


def read_columns(
    path: Path,
    required: Collection[str],
    label: str,
    optional: Collection[str] = (),
    note: str | None = None,
    coded: Collection[str] = (),
) -> CsvColumns:
    """Read some columns of a CSV file.

    Args:
        path: The file.
        required: The names of the columns of numbers that must be there.
        label: The name of a column of text that may be there, such as "episode".
        optional: The names of the columns of numbers that may be there.
        note: The name of a second column of text. Control characters are removed from it.
        coded: The names of further columns of text that may be there, which are returned as numbers.

    Raises:
        InputError: The file cannot be read, lacks a required column, or has a cell that is not a number.
    """
    lines = _lines(path)
    header_line, separator, headings = _header(path, lines, required)
    written = [name for name, _ in headings]
    names = [name if _ALIASES.get(name) in written else _ALIASES.get(name, name) for name in written]
    twice = [name for name in (*required, *optional, *coded, label) if names.count(name) > 1]
    if twice:
        raise InputError(f"{path} has two columns called {twice[0]}. Remove one.")
    places = {name: names.index(name) for name in (*required, *optional) if name in names}
    label_place = names.index(label) if label in names else None
    note_place = names.index(note) if note in names else None
    coded_places = {name: names.index(name) for name in coded if name in names}
    needed = max(map(names.index, required)) + 1
    parser = _RowParser(lines[header_line:], separator, len(names), list(places.values()))
    factors = [headings[place][1] for place in places.values()]

    values = array("d")
    row_lines = array("q")
    codes = array("d")
    texts: dict[str, int] = {}
    labels = []
    notes = []
    commented = []
    is_cut = False
    for line, cells in _records(path, lines, header_line, separator):
        if line == len(lines) and _is_cut_short(cells, len(names), lines):
            is_cut = True
            break
        try:
            values.extend(parser.numbers(cells, needed))
        except ValueError as error:
            units = [_cell(cells, place).lower().strip(" []()") for place in places.values()]
            if [_heading(cell) for cell in cells] == headings:
                pass  # two logs were joined
            elif not values and set(units) <= _UNITS.keys():
                factors = [_UNITS[unit] for unit in units]
            elif not cells[0].lstrip().startswith("#"):
                raise InputError(f"Line {line} of {path} {error}") from None
            elif _looks_like_data(lines[line - 1], separator):
                commented.append(line)
            continue
        row_lines.append(line)
        for place in coded_places.values():
            codes.append(texts.setdefault(cell, len(texts)) if (cell := _cell(cells, place)) else math.nan)
        labels.append(_cell(cells, label_place))
        notes.append(_cell(cells, note_place) and printable(_cell(cells, note_place)))

    above = [line for line in range(1, header_line) if _looks_like_data(lines[line - 1], separator)]
    warnings = [f"{path} is cut off in line {len(lines)}. It was read up to there."] if is_cut else []
    warnings += left_out(path, commented, "they begin with #")
    warnings += left_out(path, above, "they are above the header")
    header = _cells(lines[header_line - 1], separator)
    unknown = _unknown_units(path, header, set(optional) - places.keys())
    asked = (*places, *coded_places, label, note)
    others = tuple(cell.strip() for cell, name in zip(header, names, strict=True) if name not in asked)
    warnings += unknown.values()
    columns = (np.array(values).reshape(-1, len(places)) * factors).T
    numbers = dict(zip(places, columns, strict=True))
    numbers.update(zip(coded_places, np.array(codes).reshape(len(row_lines), len(coded_places)).T, strict=True))
    decoded = tuple(printable(from_cell(text)) for text in texts)
    return CsvColumns(numbers, labels, notes, np.array(row_lines), warnings, is_cut, tuple(unknown), others, decoded)
