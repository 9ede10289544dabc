"""Formatting text for messages and reports: removing control characters, and putting counts into words."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "'")
_NUMBER_WORDS = ("None", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")


def printable(text: str) -> str:
    """The text with U+FFFD for each control character but tabs and newlines, and for each byte that is not UTF-8."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def one_line(text: str) -> str:
    """Make text `printable`, and replace each tab and line break with a space."""
    return re.sub(r"[\t\n\u2028\u2029]", " ", printable(text))


def as_cell(text: str) -> str:
    """A user's text for a CSV cell, with a ' before it if a spreadsheet would run it as a formula."""
    return f"'{one_line(text)}" if text.lstrip().startswith(_FORMULA_STARTS) else one_line(text)


def from_cell(cell: str) -> str:
    """The text that `as_cell` wrote."""
    return cell[1:] if cell.startswith("'") and cell[1:].lstrip().startswith(_FORMULA_STARTS) else cell


def counted(count: int, noun: str) -> str:
    """A count with a noun whose plural ends in s, such as "1 trial" or "1,000 trials"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def all_of(count: int, noun: str) -> str:
    """The start of a sentence about two or more: "Both trials" or "All 3 trials"."""
    return f"Both {noun}s" if count == 2 else f"All {counted(count, noun)}"


def listed(words: Sequence[str]) -> str:
    """Join words into a list, such as "a", "a and b" or "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def failures_shown(failed: int, total: int, shown: int, noun: str = "trial") -> str:
    """Say how many trials failed, and how many of those a page shows: "16 of 24 trials failed. Six are shown."

    Args:
        failed: How many of the trials failed.
        total: How many trials there were.
        shown: How many of the failed ones the page shows.
        noun: What a trial is called there.
    """
    if not failed:
        return f"The one {noun} succeeded." if total == 1 else f"All {counted(total, noun)} succeeded."
    tally = f"The one {noun} failed." if total == 1 else f"{failed:,} of {counted(total, noun)} failed."
    if shown == failed:
        return f"{tally} {'It is' if failed == 1 else 'All of them are'} shown."
    number = _NUMBER_WORDS[shown] if shown < len(_NUMBER_WORDS) else f"{shown:,}"
    return f"{tally} {number} {'is' if shown < 2 else 'are'} shown."


def in_centimetres(size: Iterable[float]) -> str:
    """Format the sides of a box [m] in centimetres, to three significant digits."""
    return " × ".join(format(Decimal(f"{100 * side:.3g}"), "f") for side in size) + " cm"
