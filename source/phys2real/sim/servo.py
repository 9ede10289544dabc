"""The servo model: how the pusher follows the controller's targets, in training and in every simulated trial.

After a command latency, the set point ramps to the target over one control period, and the pusher follows the set
point with a first-order lag. `follow` is the closed-form solution for one control step, in NumPy or torch. `Servo`
keeps its state from step to step in a rollout.
"""

from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import AnyArray, Array, library
from phys2real.geometry.poses import limit_length

PATH_SEGMENTS = 8
"""The number of straight segments into which the planar engine and Isaac Lab divide one control period's path."""


class ServoModel(NamedTuple):
    """The servo's parameters. Each has a row (n,) for each environment; `Servo` also takes one number for all."""

    latency: AnyArray
    """The time from sending a target until the set point heads for it [s]. It is at most one control step."""
    lag: AnyArray
    """The time constant with which the pusher follows the set point [s]."""
    max_step: AnyArray
    """The farthest that the set point moves in one control period [m]. This is the speed limit."""
    latency_jitter: AnyArray = 0.0
    """`Servo` delays each command further by a uniform random time of up to this [s]."""


class ServoState(NamedTuple):
    """The servo between two control steps. Each field is (n, 2), or (n, 3) with a height, in the base frame."""

    pusher: AnyArray
    """The pusher's position [m]."""
    set_point: AnyArray
    """The position that the pusher is following [m]."""
    velocity: AnyArray
    """The velocity of the set point's latest ramp [m/s]."""


def follow(
    state: ServoState,
    target: AnyArray,
    model: ServoModel,
    period: float,
    times: AnyArray,
    ramp_left: AnyArray | None = None,
) -> tuple[AnyArray, ServoState]:
    """Solve the pusher's motion over one control step.

    The set point keeps its velocity v₀ until the target arrives. Then it heads straight for the target at v₁, which
    gets it there in one period unless the speed limit binds. With the lag τ, and x₀ where a pusher that had settled
    on the old ramp would be at t = 0, the pusher's position is

        x(t) = x₀ + v₀ t + (x(0) - x₀) exp(-t / τ) + (v₁ - v₀) r(t - latency),

    where r(s) = s - τ (1 - exp(-s / τ)) is the response to a unit ramp, and is zero for s < 0.

    Args:
        state: The servo's state at t = 0.
        target: (n, 2 or 3): the target that is sent at t = 0, in the robot's base frame [m].
        model: The servo's parameters.
        period: The nominal control period [s].
        times: (k,): the times at which to report the path, from 0 to the end of the step [s].
        ramp_left: (n,): how much longer the old ramp lasts [s]. Give it if targets may arrive irregularly: the set
            point then waits at the end of each ramp. Without it, each ramp ends just as the next target arrives.

    Returns:
        The pusher's positions (n, k, 2 or 3) at those times [m], and the servo's state at the last of them.
    """
    xp = library(target)
    latency = model.latency[:, None]
    lag = model.lag[:, None]
    time = times[:, None, None]

    def ramp_response(start: AnyArray) -> AnyArray:
        since = (time - start).clip(min=0.0)
        return since - lag * (1.0 - xp.exp(-since / lag))

    old_ramp_end = latency if ramp_left is None else xp.minimum(ramp_left[:, None], latency)
    turning_point = state.set_point + state.velocity * old_ramp_end
    velocity = limit_length(target - turning_point, model.max_step) / period
    settled = state.set_point - state.velocity * lag
    path = settled + state.velocity * time + (state.pusher - settled) * xp.exp(-time / lag)
    if ramp_left is None:
        path = path + (velocity - state.velocity) * ramp_response(latency)
        on_new_ramp = period - latency
    else:
        new_ramp = ramp_response(latency) - ramp_response(latency + period)
        path = path - state.velocity * ramp_response(old_ramp_end) + velocity * new_ramp
        on_new_ramp = (times[-1] - latency).clip(max=period)
    return path.swapaxes(0, 1), ServoState(path[-1], turning_point + velocity * on_new_ramp, velocity)


class Servo:
    """The servos of n environments in a rollout, in NumPy.

    Args:
        model: The servo's parameters.
        period: The nominal control period [s].
        pusher: (n, 2 or 3): where each pusher starts, at rest, in the robot's base frame [m].
        rng: The source of the latency's jitter.
    """

    def __init__(self, model: ServoModel, period: float, pusher: Array, rng: np.random.Generator) -> None:
        count = len(pusher)
        self.period = period
        self._model = ServoModel(*(np.broadcast_to(np.asarray(values, float), count) for values in model))
        self._rng = rng
        self._state = ServoState(pusher, pusher, np.zeros(pusher.shape))
        self._ramp_left = np.zeros(count)

    def path_to(self, target: Array, times: Array) -> Array:
        """Send the targets (n, 2 or 3), and return the pusher's positions (n, k, 2 or 3) at `times` (k,) from now [s].

        The first time is 0, and the last is when the next target will be sent.
        """
        latency = self._model.latency
        if self._model.latency_jitter.any():
            latency = latency + self._rng.uniform(0.0, self._model.latency_jitter)
        latency = np.minimum(latency, times[-1])
        model = self._model._replace(latency=latency)
        path, self._state = follow(self._state, target, model, self.period, times, self._ramp_left)
        self._ramp_left = np.maximum(latency + self.period - times[-1], 0.0)
        return path
