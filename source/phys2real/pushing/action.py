"""What an action means, and how the rod answers it. Points are in the robot's base frame."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from phys2real.pushing.geometry import dot, length, limit_length, rotate
from phys2real.pushing.settings import TaskSettings, Workspace

PATH_SEGMENTS = 8
"""Straight pieces in which the rod's path over one period is handed to an engine."""
_ROUNDING_MARGIN = 1e-6  # keeps float32 results on the inside of every limit


def clamp_to_workspace(point: Tensor, workspace: Workspace) -> Tensor:
    """Turn `point` about the base into the sector, then move it radially into the ring."""
    half_angle = workspace.half_angle - _ROUNDING_MARGIN
    reach = length(point)
    x, y = point[..., 0] / reach, point[..., 1] / reach
    beside = x < math.cos(half_angle)
    side = torch.where(y < 0, -1.0, 1.0)
    direction = torch.stack(
        [torch.where(beside, math.cos(half_angle), x), torch.where(beside, side * math.sin(half_angle), y)], dim=-1
    )
    return direction * reach.clamp(workspace.inner + _ROUNDING_MARGIN, workspace.outer - _ROUNDING_MARGIN)[..., None]


def action_to_target(action: Tensor, object_pose: Tensor, rod: Tensor, settings: TaskSettings) -> Tensor:
    """An action (..., 2) is the rod's next move in the object's frame, in steps, and is cut to one step."""
    step = limit_length(action, 1.0) * (settings.max_step - 4 * _ROUNDING_MARGIN)
    target = rod + rotate(step, object_pose[..., 2])
    # Sliding along the inner circle's tangent keeps the step short; pushing out radially would lengthen it.
    outward = rod / length(rod)[..., None]
    target = target + outward * (settings.workspace.inner - dot(target, outward)).clamp(min=0.0)[..., None]
    return clamp_to_workspace(target, settings.workspace)


def target_to_action(target: Tensor, object_pose: Tensor, rod: Tensor, settings: TaskSettings) -> Tensor:
    """The action that `action_to_target` turns into `target`."""
    return rotate(target - rod, -object_pose[..., 2]) / (settings.max_step - 4 * _ROUNDING_MARGIN)


class Servo(NamedTuple):
    """The arm's state between two control steps; each field is (n, 2)."""

    rod: Tensor
    set_point: Tensor
    velocity: Tensor
    """Of the set point [m/s]."""


def follow(servo: Servo, target: Tensor, latency: Tensor, lag: Tensor, settings: TaskSettings) -> tuple[Tensor, Servo]:
    """The rod's path (n, PATH_SEGMENTS + 1, 2) over one period, and the servo's state after it.

    The set point keeps its course for `latency` (n), then heads straight for `target`, taking one period or
    moving at the speed limit. The rod trails it as a first-order system with the time constant `lag` (n).
    """
    time = torch.linspace(0.0, settings.period, PATH_SEGMENTS + 1, device=target.device)[:, None]
    latency, lag = latency[:, None, None], lag[:, None, None]
    rod, set_point, old_velocity = (field[:, None] for field in servo)

    turning_point = set_point + old_velocity * latency
    velocity = limit_length(target[:, None] - turning_point, settings.max_step) / settings.period

    def ramp_response(elapsed: Tensor) -> Tensor:
        return elapsed + lag * torch.expm1(-elapsed / lag)

    path = (
        set_point
        + (rod - set_point) * torch.exp(-time / lag)
        + old_velocity * ramp_response(time)
        + (velocity - old_velocity) * ramp_response((time - latency).clamp(min=0.0))
    )
    final_set_point = turning_point + velocity * (settings.period - latency)
    return path, Servo(path[:, -1].clone(), final_set_point[:, 0], velocity[:, 0])
