"""The reward of one control step."""

import torch
from torch import Tensor

from phys2real.pushing.geometry import pose_error, within
from phys2real.pushing.settings import SUCCESS_TOLERANCE

YAW_LEVER = 0.09
"""Metres of position error that one radian counts as; the ratio of the two success tolerances."""


def _error(pose: Tensor, goal: Tensor) -> Tensor:
    distance, angle = pose_error(pose, goal)
    return distance + YAW_LEVER * angle


def reward_terms(before: Tensor, after: Tensor, goal: Tensor, gap: Tensor, stride: float) -> dict[str, Tensor]:
    """Terms (n) to be summed, from true poses (n, 3) and the gap between rod and object (n) [m].

    Terms paid for each step scale with `stride`, so that the step size does not change their balance with progress.
    """
    error = _error(after, goal)
    return {
        "progress": 10.0 * (_error(before, goal) - error),
        "at_goal": stride * (0.1 * within(after, goal, SUCCESS_TOLERANCE) + 0.15 * torch.exp(-error / 0.03)),
        "stay_close": -stride * 0.5 * (gap - 0.02).clamp(min=0.0),
    }
