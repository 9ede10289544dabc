"""The reward of one control step."""

import torch
from torch import Tensor

from phys2real.geometry.poses import length, to_object_frame
from phys2real.task.observation import Observer
from phys2real.task.settings import ROD_RADIUS, SUCCESS_TOLERANCE

YAW_LEVER = 0.09
"""Metres of position error that one radian counts as; the ratio of the two success tolerances."""
ROOM_TO_PASS = 0.04
"""Between the object and the edge of the workspace [m]. With less, the rod gets caught between the two."""


def succeeds(distance: Tensor, angle: Tensor) -> Tensor:
    """1 where a `pose_error` is within the success tolerance, else 0."""
    return torch.maximum(distance / SUCCESS_TOLERANCE[0], angle / SUCCESS_TOLERANCE[1]).le_(1.0)


def room_needed(observer: Observer, goal: Tensor) -> Tensor:
    """(n, 2): what `Observer.room_around` should leave on the way to `goal`, which itself may leave less."""
    return observer.room_around(goal).clamp(max=ROOM_TO_PASS)


def reward_terms(
    observer: Observer, old_errors: Tensor, errors: Tensor, pose: Tensor, rod: Tensor, room: Tensor
) -> dict[str, Tensor]:
    """Terms (n) to be summed, from the `pose_error` (n, 2) before and after the step, and the true poses after it.

    `room` is `room_needed` for the goal. Terms paid for each step scale with the stride, so that the step size
    does not change their balance with progress.
    """
    stride, workspace = observer.settings.stride, observer.settings.workspace
    (old_distance, old_angle), (distance, angle) = old_errors.T, errors.T
    error = distance.add(angle, alpha=YAW_LEVER)
    rod_o, base_o = to_object_frame(torch.stack([rod.T, torch.zeros_like(rod.T)]).mT, pose)
    beyond_reach = observer.outline.distance(rod_o) - (ROD_RADIUS + 0.02)
    crowding = (room - observer.room_from(base_o)).clamp(0.0, 0.1).sum(dim=-1)
    reach = length(rod)
    rod_crowding = (torch.maximum(workspace.inner - reach, reach - workspace.outer) + 0.01).clamp(0.0, 0.01)
    return {
        "progress": 10.0 * (old_distance.add(old_angle, alpha=YAW_LEVER) - error),
        "at_goal": (0.1 * stride * succeeds(distance, angle)).add(torch.exp(error / -0.03), alpha=0.15 * stride),
        "stay_close": -0.5 * stride * beyond_reach.clamp(min=0.0),
        "keep_room": -stride * crowding.add(rod_crowding, alpha=5.0),
    }
