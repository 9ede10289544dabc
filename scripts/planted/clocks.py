"""A logger that joins the tracker's stream to the arm's by clocks that disagree. The trial itself is unharmed."""

import numpy as np

from phys2real.estimation.belief import Array
from planted.catalogue import Plan


def rows_logged(plan: Plan, t: Array) -> np.ndarray:
    """For each row, the one whose pose is written beside it."""
    shift = {"clock_lead": plan.size, "clock_drift": -plan.size * t}.get(plan.kind, 0.0)
    return np.interp(t + shift, t, np.arange(len(t))).round().astype(int)
