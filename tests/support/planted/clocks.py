"""A logger that joins the tracker's stream to the arm's by clocks that disagree. The trial itself is unharmed."""

import numpy as np

from phys2real.geometry.arrays import Array
from planted.catalogue import Plan


def rows_logged(plan: Plan, t: Array) -> np.ndarray:
    """For each of the times `t` [s], the index of the row whose pose is written beside it."""
    pose_times = t
    if plan.kind == "clock_lead":
        pose_times = t + plan.size
    elif plan.kind == "clock_drift":
        pose_times = t - plan.size * t
    return np.interp(pose_times, t, np.arange(len(t))).round().astype(int)
