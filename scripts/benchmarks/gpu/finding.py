"""What a part of the check hands back."""

from typing import Any

type Figures = dict[str, Any]


class Failed(Exception):
    """The part ran to its end, and its figures show a fault."""

    def __init__(self, fault: str, figures: Figures) -> None:
        super().__init__(fault)
        self.figures = figures


def require(is_met: bool, fault: str, figures: Figures) -> None:
    if not is_met:
        raise Failed(fault, figures)
