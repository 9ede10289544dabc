"""The reward of one control step."""

import torch
from torch import Tensor

from phys2real.pushing.geometry import length, pose_error, to_object_frame, within
from phys2real.pushing.observation import Observer
from phys2real.pushing.settings import ROD_RADIUS, SUCCESS_TOLERANCE

YAW_LEVER = 0.09
"""Metres of position error that one radian counts as; the ratio of the two success tolerances."""
ROOM_TO_PASS = 0.04
"""Between the object and the edge of the workspace [m]. With less, the rod gets caught between the two."""


def _error(pose: Tensor, goal: Tensor) -> Tensor:
    distance, angle = pose_error(pose, goal)
    return distance + YAW_LEVER * angle


def reward_terms(observer: Observer, before: Tensor, after: Tensor, goal: Tensor, rod: Tensor) -> dict[str, Tensor]:
    """Terms (n) to be summed, from the true object poses (n, 3) around the step and the rod (n, 2) after it.

    Terms paid for each step scale with the stride, so that the step size does not change their balance with progress.
    """
    stride, workspace = observer.settings.stride, observer.settings.workspace
    error = _error(after, goal)
    gap = observer.outline(to_object_frame(rod, after))[0] - ROD_RADIUS
    room_needed = observer.room_around(goal).clamp(max=ROOM_TO_PASS)  # the goal itself may leave less
    crowding = (room_needed - observer.room_around(after)).clamp(0.0, 0.1).sum(dim=-1)
    rod_room = torch.minimum(length(rod) - workspace.inner, workspace.outer - length(rod))
    return {
        "progress": 10.0 * (_error(before, goal) - error),
        "at_goal": stride * (0.1 * within(after, goal, SUCCESS_TOLERANCE) + 0.15 * torch.exp(-error / 0.03)),
        "stay_close": -stride * 0.5 * (gap - 0.02).clamp(min=0.0),
        "keep_room": -stride * (crowding + 0.05 * (1.0 - rod_room / 0.01).clamp(0.0, 1.0)),
    }
