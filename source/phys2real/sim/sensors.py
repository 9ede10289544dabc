"""The sensor model: what a simulated tracker reports of an object's true pose.

A measurement is the pose of `latency` seconds ago, interpolated between two samples, plus a calibration offset and
Gaussian noise. `measured_pose` is that formula, in NumPy or torch. Training applies it to the poses of the last two
control steps. `PoseSensor` applies it to a delay buffer of any length, and adds the faults of a real tracker: it
serves evaluation, the demo, the benchmarks and the simulated cell.
"""

import math
from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import AnyArray, Array, columns
from phys2real.geometry.offsets import NO_OFFSET, with_offset
from phys2real.geometry.poses import wrap

FAULT_PERIOD = 3.0
"""A sensor's dropout, freeze or glitch comes back at this interval, and first after it [s]."""
GLITCH_SECONDS = 0.5
"""How long a glitch lasts [s]."""


class SensorModel(NamedTuple):
    """A tracker's errors. Each has a row for each environment; `PoseSensor` also takes one value for all."""

    position_noise: AnyArray = 0.0
    """The standard deviation of the noise on each coordinate [m]."""
    yaw_noise: AnyArray = 0.0
    """The standard deviation of the noise on each angle [rad]."""
    latency: AnyArray = 0.0
    """The age of a reported pose [s]."""
    offset: AnyArray = NO_OFFSET
    """(5,): the calibration offset, as `geometry.poses` defines it."""
    dropout: AnyArray = 0.0
    """For how long the tracker loses the object, in each `FAULT_PERIOD` [s]."""
    freeze: AnyArray = 0.0
    """For how long it repeats its last pose, in each `FAULT_PERIOD` [s]."""
    glitch: AnyArray = (0.0, 0.0, 0.0)
    """(3,): a jump in x, y [m] and yaw [rad] that lasts for `GLITCH_SECONDS` in each `FAULT_PERIOD`."""


class Trail(NamedTuple):
    """The measurements of n environments at k times since the last control step, oldest first, in the base frame."""

    age: Array
    """(k,): how long before the present control step each was made, which is less than one period [s]."""
    object_pose: Array
    """(n, k, 3): the object's pose as the tracker reported it, and NaN where the object was not seen."""
    pusher: Array
    """(n, k, 2): the pusher's position."""


def measured_pose(
    newer: AnyArray, older: AnyArray, fraction: AnyArray, model: SensorModel, standard_normal: AnyArray
) -> AnyArray:
    """The pose (..., 3) that a tracker reports of a moment between two true poses.

    Args:
        newer: (..., 3): the true pose just after that moment.
        older: (..., 3): the true pose one sample earlier.
        fraction: (...): how far back the moment lies, from 0 at `newer` to 1 at `older`.
        model: The noise and the offset, which broadcast against the poses.
        standard_normal: (..., 3): the random numbers that the noise is made from.
    """
    change = newer - older
    delayed = newer - columns(change[..., 0], change[..., 1], wrap(change[..., 2])) * fraction[..., None]
    deviation = columns(model.position_noise, model.position_noise, model.yaw_noise)
    return with_offset(delayed, model.offset) + deviation * standard_normal


class PoseSensor:
    """The trackers of n environments, which sample the true poses at a fixed interval. NumPy only.

    A pose is x, y and yaw in the robot's base frame. It may go on with z, roll and pitch, which get the same latency
    and noise.

    Args:
        model: The trackers' errors.
        interval: The time between two samples [s].
        first_poses: (n, 3 or 6): the poses at which the objects have been at rest until now.
        rng: The source of the noise.
    """

    def __init__(self, model: SensorModel, interval: float, first_poses: Array, rng: np.random.Generator) -> None:
        count = len(first_poses)
        rows = (
            np.broadcast_to(np.asarray(values, float), (count, *np.shape(default)))[:, None]
            for values, default in zip(model, SensorModel(), strict=True)
        )
        self._model = SensorModel(*rows)
        self._interval = interval
        self._rng = rng
        self._fraction, whole_samples = np.modf(self._model.latency / interval)
        self._samples_late = whole_samples.astype(int)
        self._history = np.repeat(first_poses[:, None], self._samples_late.max() + 1, axis=1)
        self._has_faults = any(np.any(fault) for fault in (model.dropout, model.freeze, model.glitch))
        self._fault_samples = 0
        self.last_seen: Array = np.array(first_poses, float)
        """(n, 3 or 6): the latest pose that each tracker has reported, which is never NaN."""

    def read(self, true_poses: Array, faults_advance: bool = True) -> Array:
        """Measure the next k samples.

        Args:
            true_poses: (n, k, 3 or 6): the true poses, oldest first.
            faults_advance: Whether these samples count on the clock that schedules the faults.

        Returns:
            The reported poses, of the same shape. They are NaN during a dropout.
        """
        samples = true_poses.shape[1]
        buffer = np.concatenate([self._history, true_poses], axis=1)
        index = (self._history.shape[1] + np.arange(samples) - self._samples_late)[..., None]
        newer, older = np.take_along_axis(buffer, index, axis=1), np.take_along_axis(buffer, index - 1, axis=1)
        self._history = buffer[:, samples:]

        model = self._model
        normal = self._rng.normal(size=true_poses.shape)
        poses = measured_pose(newer[..., :3], older[..., :3], self._fraction, model, normal[..., :3])
        if true_poses.shape[2] > 3:
            change = (newer - older)[..., 3:]
            change[..., 1:] = wrap(change[..., 1:])
            noise = columns(model.position_noise, model.yaw_noise, model.yaw_noise) * normal[..., 3:]
            poses = np.concatenate([poses, newer[..., 3:] - change * self._fraction[..., None] + noise], axis=2)

        if self._has_faults:
            for sample in range(samples):
                self._fault_samples += faults_advance
                self._add_faults(poses[:, sample])
        else:
            self.last_seen = poses[:, -1]
        return poses

    def _add_faults(self, poses: Array) -> None:
        """Change one sample's poses (n, 3 or 6) in place, by the faults that are now in force."""
        periods, phase = divmod(self._fault_samples * self._interval + 1e-9, FAULT_PERIOD)
        phase = phase if periods else math.inf
        if phase < GLITCH_SECONDS:
            poses[:, :3] += self._model.glitch[:, 0]
        is_lost = phase < self._model.dropout
        self.last_seen = np.where(is_lost | (phase < self._model.freeze), self.last_seen, poses)
        poses[:] = np.where(is_lost, np.nan, self.last_seen)
