"""How the rod answers a target: after a delay, its set point ramps there, and the rod trails the set point."""

from typing import NamedTuple

import torch
from torch import Tensor

from phys2real.geometry.poses import limit_length

PATH_SEGMENTS = 8
"""The straight pieces in which the rod's path over one period is handed to an engine."""


class ServoState(NamedTuple):
    """The arm between two control steps. Each field is (n, 2), in the robot's base frame."""

    rod: Tensor
    set_point: Tensor
    velocity: Tensor
    """The set point's velocity [m/s]."""


def follow(
    servo: ServoState, target: Tensor, latency: Tensor, lag: Tensor, period: float, max_step: float
) -> tuple[Tensor, ServoState]:
    """The rod's path (n, PATH_SEGMENTS + 1, 2) over one period [s], and the servo's state after it.

    The set point keeps its velocity v₀ for `latency` (n,). Then it heads straight for `target` at v₁, to arrive in one
    period or to cover `max_step` [m] in it. The rod trails it as a first-order system whose time constant τ is `lag`
    (n,). With s = max(t - latency, 0), and x₀ where a rod that had settled on the old ramp would be at t = 0,

        x(t) = x₀ + v₀ t + (x(0) - x₀) exp(-t / τ) + (v₁ - v₀) (s - τ (1 - exp(-s / τ))).
    """
    latency = latency[:, None]
    lag = lag[:, None]
    turning_point = servo.set_point + servo.velocity * latency
    velocity = limit_length(target - turning_point, max_step) / period
    settled = servo.set_point - servo.velocity * lag

    time = torch.linspace(0.0, period, PATH_SEGMENTS + 1, device=target.device)[:, None, None]
    since_turning = (time - latency).clamp(min=0.0)
    settling = (-time / lag).exp()
    ramp_response = since_turning - lag * (1.0 - (-since_turning / lag).exp())
    path = (
        settled + servo.velocity * time + (servo.rod - settled) * settling + (velocity - servo.velocity) * ramp_response
    )

    final_set_point = turning_point + velocity * (period - latency)
    return path.transpose(0, 1), ServoState(path[-1], final_set_point, velocity)
