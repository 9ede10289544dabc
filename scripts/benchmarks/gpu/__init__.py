"""`scripts/check_gpu`. `check` is the command, which runs each function of `parts` in a process of its own."""

from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[3]

type Figures = dict[str, Any]
"""What a part has measured, as JSON values."""
