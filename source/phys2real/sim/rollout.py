"""The closed loop of every simulated trial: world, sensor, controller and servo, in turn.

    World ── true poses ──► PoseSensor ── tracked poses ──► controller
      ▲                                                         │
      └──────── pusher's path ──────── Servo ◄───── target ─────┘

Evaluation, the demo and the benchmarks all iterate over `rollout`. Training closes the same loop on the same sensor
and servo formulas in `sim.environment`, where it stays on the device. The loop on a real arm is `hardware.trial`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from phys2real.core.errors import Phys2RealError
from phys2real.geometry.arrays import Array
from phys2real.sim.sensors import PoseSensor, SensorModel, Trail
from phys2real.sim.servo import Servo, ServoModel
from phys2real.sim.world import Motion, World, at_pushing_height


class ControlLaw(Protocol):
    """What `rollout` needs of a controller."""

    def __call__(self, object_poses: Array, pusher: Array, trails: Sequence[Trail], /) -> Array:
        """Choose the pushers' next targets (n, 3): x and y in the robot's base frame, and the tip's height [m].

        Args:
            object_poses: (n, m, 3): the latest pose at which the tracker saw each object.
            pusher: (n, 3): each pusher's position.
            trails: For each of the m objects, what was measured between the last control step and this one.
        """


def pushing_one(step: Callable[[Array, Array, Trail], Array]) -> ControlLaw:
    """The control law that pushes the first object and never lifts the pusher.

    `step` is like `BatchController.step`: it takes poses (n, 3), pushers (n, 2) and a trail, and gives targets (n, 2).
    """
    return lambda object_poses, pusher, trails: at_pushing_height(step(object_poses[:, 0], pusher[:, :2], trails[0]))


class RolloutStep(NamedTuple):
    """What happened in n environments since `rollout` last yielded, at k samples. The last sample is the present."""

    truth: Motion
    tracked_pose: Array
    """(n, k, m, 3): each object's pose as the tracker reported it, and NaN where the object was not seen."""
    target: Array
    """(n, 3): the controller's latest targets. After a whole control step, they are those that it has just chosen."""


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
        sensor_model: The tracker's noise, latency and faults. Its n m rows are each environment's objects in turn.
        servo_model: The servo's latency, lag and speed limit.
        period: The control period, which is a whole number of the world's intervals [s].
        seed: Decides the noise and the jitter.
        stride: The most samples in one item. By default there is one item for each control step.
        period_jitter: The width of the uniform range in which the time between control steps varies [s].

    Raises:
        Phys2RealError: If the world gives a pose that is not finite.
    """
    timing_rng = np.random.default_rng([seed, 1])
    count, objects, _ = world.pose.shape
    sensor = PoseSensor(sensor_model, world.interval, world.pose.reshape(-1, 3), np.random.default_rng(seed))
    servo = Servo(servo_model, period, world.pusher, timing_rng)

    def track(poses: Array, faults_advance: bool = True) -> Array:
        by_object = sensor.read(poses.swapaxes(1, 2).reshape(count * objects, -1, 3), faults_advance)
        return by_object.reshape(count, objects, -1, 3).swapaxes(1, 2)

    def choose_target(tracked: Array, pusher: Array) -> Array:
        ages = world.interval * np.arange(tracked.shape[1] - 1, 0, -1)
        trails = [Trail(ages, tracked[:, :-1, index], pusher[:, :-1, :2]) for index in range(objects)]
        return control(sensor.last_seen.reshape(count, objects, 3), world.pusher, trails)

    samples = round(period / world.interval)
    at_rest = Motion(world.pose[:, None].repeat(samples, axis=1), world.pusher[:, None].repeat(samples, axis=1), {})
    tracked = track(at_rest.pose, faults_advance=False)
    target = choose_target(tracked, at_rest.pusher)
    yield RolloutStep(Motion(at_rest.pose[:, -1:], at_rest.pusher[:, -1:], {}), tracked[:, -1:], target)

    while True:
        duration = period + period_jitter * timing_rng.uniform(-0.5, 0.5)
        samples = max(1, round(duration / world.interval))
        path = servo.path_to(target, world.interval * np.arange(samples + 1))
        tracked, pusher = np.empty((count, samples, objects, 3)), np.empty((count, samples, 3))
        for first, last in itertools.pairwise([*range(0, samples, stride or samples), samples]):
            motion = world.step(path[:, first : last + 1])
            if not (np.isfinite(motion.pose).all() and np.isfinite(motion.pusher).all()):
                raise Phys2RealError("The simulation gave a pose that is not finite. Check the object's mass and size.")
            tracked[:, first:last], pusher[:, first:last] = track(motion.pose), motion.pusher
            if last == samples:
                target = choose_target(tracked, pusher)
            yield RolloutStep(motion, tracked[:, first:last], target)
