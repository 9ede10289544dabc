"""A logger that joins the tracker's stream to the arm's by clocks that disagree. The trial itself is unharmed."""

import numpy as np

from benchmarks.planted.catalogue import Plan
from phys2real.geometry.arrays import Array


def rows_logged(plan: Plan, t: Array) -> np.ndarray:
    """For each row, the one whose pose is written beside it."""
    shift = plan.size * ((plan.kind == "clock_lead") - (plan.kind == "clock_drift") * t)
    return np.interp(t + shift, t, np.arange(len(t))).round().astype(int)
