"""The headings and the numbers of a CSV file, as spreadsheets in any country write them."""

import math
import re
from collections.abc import Iterable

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
"""In lower case, so mn is the millinewton. A load cell often names a force by the mass that weighs as much."""
UNITS = {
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
_SUFFIXES = "|".join(unit for unit in UNITS if unit not in _FORCE_UNITS)
_HEADING = re.compile(rf"(.*?)(?:[ _]*[(\[ _]({_SUFFIXES})[)\]]?)?")
_FORCE_HEADING = re.compile(rf"(force.*?)(?:[ _]*[(\[ _]({'|'.join(_FORCE_UNITS)})[)\]]?)?")
_BRACKETED = re.compile(r"(.*?)[ _]*[(\[].*[)\]]")
_EMPTY = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_GROUPED = re.compile(rf"[+-]?[1-9]\d{{0,2}}([.,{_SPACES}])\d{{3}}(?:\1\d{{3}})*(?P<fraction>(?!\1)[.,]\d+)?")
_DECIMAL = re.compile(r"[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?")
_LARGEST = 1e20


def heading(cell: str) -> tuple[str, float]:
    """A column's name, and the factor from its unit to the SI one."""
    text = " ".join(cell[:200].lower().lstrip("#\ufeff ").split())
    found = _FORCE_HEADING.fullmatch(text) or _HEADING.fullmatch(text)
    assert found is not None
    return re.sub(r"[ .-]", "_", found[1]), UNITS.get(found[2], 1.0)


def before_unknown_unit(cell: str) -> str | None:
    """The name in a heading that ends with something in brackets that is none of its units, or else None."""
    found = _BRACKETED.fullmatch(heading(cell)[0])
    return found[1] if found else None


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Which of the point and the comma these cells use in a way that cannot be a thousands separator."""
    numbers = (_DECIMAL.fullmatch(cell.strip()) for cell in cells)
    return {number[1] for number in numbers if number and not _GROUPED.fullmatch(number[0])}


def number(cell: str, marks: set[str]) -> float:
    """The number in a cell of a file with these `decimal_marks`, or NaN if it is empty. Raises `ValueError`.

    So 11,535 is in the thousands if the file's other numbers have decimal points, and is about 11.5 if not.
    """
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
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
