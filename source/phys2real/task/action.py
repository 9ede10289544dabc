"""What an action means, and how the rod answers it. Points are in the robot's base frame."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from phys2real.geometry.arrays import columns
from phys2real.geometry.poses import dot, length, limit_length, rotate
from phys2real.task.areas import Workspace
from phys2real.task.settings import TaskSettings

PATH_SEGMENTS = 8
"""Straight pieces in which the rod's path over one period is handed to an engine."""
_ROUNDING_MARGIN = 1e-6  # keeps float32 results on the inside of every limit


def clamp_to_workspace(point: Tensor, workspace: Workspace) -> Tensor:
    """Turn `point` about the base into the sector, then move it radially into the ring."""
    half_angle = workspace.half_angle - _ROUNDING_MARGIN
    reach = length(point)
    x, y = (point / reach[..., None]).unbind(dim=-1)
    y = y - 2.0 * (y + 1e-20).sign() * x.clamp(max=0.0)  # behind the base, the sine alone would be small again
    direction = columns(x.clamp(min=math.cos(half_angle)), y.clamp(-math.sin(half_angle), math.sin(half_angle)))
    return direction * reach.clamp(workspace.inner + _ROUNDING_MARGIN, workspace.outer - _ROUNDING_MARGIN)[..., None]


def action_to_target(action: Tensor, object_pose: Tensor, rod: Tensor, settings: TaskSettings) -> Tensor:
    """An action (..., 2) is the rod's next move in the object's frame, in steps, and is cut to one step."""
    step = limit_length(columns(*action.unbind(dim=-1)), 1.0) * (settings.max_step - 4 * _ROUNDING_MARGIN)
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
    turning_point = torch.addcmul(servo.set_point, servo.velocity, latency[:, None])
    velocity = limit_length(target - turning_point, settings.max_step) / settings.period

    # The response to the set point's old ramp and to its change, with weights (waypoints, n), for x and then y.
    rate, turned = -math.log2(math.e) / lag, (time - latency).clamp_(min=0.0)
    settling, turning = (time * rate).exp2_(), (turned * rate).exp2_().sub_(1.0).mul_(lag).add_(turned)
    trailing = torch.addcmul(servo.set_point, servo.velocity, lag[:, None], value=-1)  # where a settled rod would be
    path = target.new_empty(2, *settling.shape)
    terms = trailing.T, servo.velocity.T, (servo.rod - trailing).T, (velocity - servo.velocity).T
    for axis, start, old_velocity, offset, change in zip(path, *terms, strict=True):
        torch.mul(old_velocity, time, out=axis).add_(start).addcmul_(offset, settling).addcmul_(change, turning)

    final_set_point = torch.addcmul(turning_point, velocity, (settings.period - latency)[:, None])
    return path.permute(2, 1, 0), Servo(path[:, -1].clone().T, final_set_point, velocity)
