"""The closed loop of every simulated trial: world, sensor, controller and servo, in turn.

    World ── true poses ──► PoseSensor ── tracked poses ──► controller
      ▲                                                         │
      └──────── pusher's path ──────── Servo ◄───── target ─────┘

Evaluation, the demo and the benchmarks all iterate over `rollout`. Training closes the same loop on the same sensor
and servo formulas in `sim.environment`, where it stays on the device. The loop on a real arm is `hardware.trial`.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from phys2real.core.errors import Phys2RealError
from phys2real.geometry.arrays import Array
from phys2real.sim.sensors import PoseSensor, SensorModel, Trail
from phys2real.sim.servo import Servo, ServoModel
from phys2real.sim.world import Motion, World


class ControlLaw(Protocol):
    """What `rollout` needs of a controller. `BatchController.step` is one."""

    def __call__(self, object_pose: Array, pusher: Array, trail: Trail, /) -> Array:
        """Choose the pushers' next targets (n, 2), in the robot's base frame [m].

        Args:
            object_pose: (n, 3): the latest pose at which the tracker saw each object.
            pusher: (n, 2): each pusher's position.
            trail: What was measured between the last control step and this one.
        """


class RolloutStep(NamedTuple):
    """What happened in n environments since `rollout` last yielded, at k samples. The last sample is the present."""

    truth: Motion
    tracked_pose: Array
    """(n, k, 3): the object's pose as the tracker reported it, and NaN where the object was not seen."""
    target: Array
    """(n, 2): the controller's latest targets. After a whole control step, they are those that it has just chosen."""


def rollout(
    world: World,
    control: ControlLaw,
    sensor_model: SensorModel,
    servo_model: ServoModel,
    period: float,
    seed: int = 0,
    *,
    stride: int | None = None,
    period_jitter: float = 0.0,
) -> Iterator[RolloutStep]:
    """Run the closed loop from the world's present state, for as long as the caller iterates.

    The first item shows the world at rest, with the first targets. Between two items the caller may change
    the controller, for example to give it a new goal.

    Args:
        world: The physics.
        control: The controller's step.
        sensor_model: The tracker's noise, latency and faults.
        servo_model: The servo's latency, lag and speed limit.
        period: The control period, which is a whole number of the world's intervals [s].
        seed: Decides the noise and the jitter.
        stride: The most samples in one item. By default there is one item for each control step.
        period_jitter: The width of the uniform range in which the time between control steps varies [s].

    Raises:
        Phys2RealError: If the world gives a pose that is not finite.
    """
    timing_rng = np.random.default_rng([seed, 1])
    sensor = PoseSensor(sensor_model, world.interval, world.pose, np.random.default_rng(seed))
    servo = Servo(servo_model, period, world.pusher, timing_rng)

    def choose_target(tracked: Array, pusher: Array) -> Array:
        ages = world.interval * np.arange(tracked.shape[1] - 1, 0, -1)
        return control(sensor.last_seen, world.pusher, Trail(ages, tracked[:, :-1], pusher[:, :-1]))

    samples = round(period / world.interval)
    at_rest = Motion(world.pose[:, None].repeat(samples, axis=1), world.pusher[:, None].repeat(samples, axis=1), {})
    tracked = sensor.read(at_rest.pose, faults_advance=False)
    target = choose_target(tracked, at_rest.pusher)
    yield RolloutStep(Motion(at_rest.pose[:, -1:], at_rest.pusher[:, -1:], {}), tracked[:, -1:], target)

    while True:
        duration = period + period_jitter * timing_rng.uniform(-0.5, 0.5)
        samples = max(1, round(duration / world.interval))
        path = servo.path_to(target, world.interval * np.arange(samples + 1))
        tracked, pusher = np.empty((len(path), samples, 3)), np.empty((len(path), samples, 2))
        for first, last in itertools.pairwise([*range(0, samples, stride or samples), samples]):
            motion = world.step(path[:, first : last + 1])
            if not (np.isfinite(motion.pose).all() and np.isfinite(motion.pusher).all()):
                raise Phys2RealError("The simulation gave a pose that is not finite. Check the object's mass and size.")
            tracked[:, first:last], pusher[:, first:last] = sensor.read(motion.pose), motion.pusher
            if last == samples:
                target = choose_target(tracked, pusher)
            yield RolloutStep(motion, tracked[:, first:last], target)
