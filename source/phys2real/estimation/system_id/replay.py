"""Replaying logged pushes in the planar engine, and learning a residual model of what the replay gets wrong.

The residual model, or learned correction, is a network with one hidden layer. It sees the predicted motion in the
contact's frame, and the position on the table. It adds a rotation about the pusher and a slide along the outline, both
in proportion to the motion. So the pusher still touches the object, and an object at rest stays at rest.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from phys2real.estimation.pushes import Pushes
from phys2real.estimation.system_id.tracking import PoseTrack
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import motion_between, moved, to_base_frame, to_object_frame
from phys2real.objects.feet import Mechanics
from phys2real.objects.model import PushObject
from phys2real.sim.kernel import try_paths
from phys2real.task.twin import FEATURES, HIDDEN, PULL_FEATURES, LearnedCorrection, PredictedMotion, ResidualNetwork

_ROWS_AT_ONCE = 2**13


class ReplayModel(NamedTuple):
    """The planar engine for one object and one pusher, with k alternative sets of mechanics and any residual model."""

    obj: PushObject
    pusher_radius: float
    mechanics: Mechanics
    """A row for each of k alternatives."""
    correction: LearnedCorrection | None = None

    def _uncorrected(self, starts: Array, paths: Array) -> Array:
        return moved(starts[:, None], try_paths(np.array(self.obj.outline), self.pusher_radius, paths, self.mechanics))

    def steps(self, starts: Array, paths: Array) -> PredictedMotion:
        """Simulate n pushes without the residual model, and return the steps (n, k) that it takes as its input.

        `starts` (n, 3) are in the robot's base frame, and `paths` (n, waypoints, 2) are in the frames of those poses.
        """
        before = starts[:, None]
        after = self._uncorrected(starts, paths)
        rod = to_base_frame(paths[:, -1:], before)
        size = np.array(self.obj.gyration_radius)
        return PredictedMotion.of(np.array(self.obj.outline), size, self.mechanics.com, before, after, rod)

    def push(self, starts: Array, paths: Array) -> Array:
        """The poses (n, k, 3) after n pushes, with the residual model applied. The arguments are those of `steps`."""
        if self.correction is None:
            return self._uncorrected(starts, paths)
        return self.steps(starts, paths).corrected(self.correction.network)

    def one_step(self, pushes: Pushes) -> Array:
        """The one-step prediction: the motion (pushes, k, 3) in each push, from its tracked starting pose."""
        paths = from_outside(pushes)
        at_once = math.ceil(_ROWS_AT_ONCE / len(self.mechanics.com))
        poses = np.empty((len(paths), len(self.mechanics.com), 3))
        for first in range(0, len(paths), at_once):
            rows = slice(first, first + at_once)
            poses[rows] = self.push(pushes.start[rows], paths[rows])
        return motion_between(pushes.start[:, None], poses)

    def open_loop(self, track: PoseTrack) -> Array:
        """The open-loop prediction: a pose (n, 3) at each detection, from the first pose and the pusher's path."""
        poses = [track.pose[0]]
        for path in track.paths:
            poses.append(self.push(poses[-1][None], to_object_frame(path, poses[-1])[None])[0, 0])
        return np.array(poses)


def from_outside(pushes: Pushes) -> Array:
    """The pushes' paths (n, waypoints + 1, 2), each with a first point that is outside the object.

    Noise can put the pusher inside the object at the start. Coming in from outside, it pushes the object clear.
    """
    outside = pushes.path[:, 0] - pushes.normal * pushes.start_depth.clip(min=0)[:, None]
    return np.concatenate([outside[:, None], pushes.path], axis=1)


LEAST_RESIDUAL_PUSHES = 30
"""The fewest pushes on which a residual model is trained."""
_USUAL_MISS = 0.001
"""The scale of the pseudo-Huber loss: larger errors count linearly [m]."""
_PULL_DECAY = 60.0
_OUTPUT_DECAY = 2000.0
"""The weight decay from the `PULL_FEATURES` to the rotation, and that of all other output weights."""
_HIDDEN_DECAY = 0.3
_ITERATIONS = 300


class _Misses(NamedTuple):
    """Pushes as linear measurements of the rotation and the slide that the residual model should add, in metres."""

    features: Array
    """(n, FEATURES)"""
    effects: Array
    """(n, 3, 2): the Jacobian of the object's motion with respect to those two outputs."""
    misses: Array
    """(n, 3): the logged motion minus the predicted one."""


def _between(physics: ReplayModel, before: Array, after: Array) -> Array:
    """The motion between poses (..., 3): the shift of the centre of mass, and the rotation in metres."""
    com = np.append(physics.mechanics.com[0], 0.0)
    return motion_between(moved(before, com), moved(after, com)) * (1, 1, physics.obj.gyration_radius)


def _misses(physics: ReplayModel, pushes: Pushes) -> _Misses:
    steps = physics.steps(pushes.start, from_outside(pushes))
    effects = [_between(physics, steps.after, steps.changed(0.01 * unit))[:, 0] / 0.01 for unit in np.eye(2)]
    misses = _between(physics, steps.after[:, 0], moved(pushes.start, pushes.motion))
    return _Misses(steps.features[:, 0], np.stack(effects, axis=-1), misses)


def learn_correction(physics: ReplayModel, pushes: Pushes) -> LearnedCorrection | None:
    """Train a residual model of `physics` on informative pushes, by L-BFGS. Returns None if they are too few."""
    if len(pushes) < LEAST_RESIDUAL_PUSHES:
        return None
    features, effects, misses = _misses(physics, pushes)
    first_hidden = np.random.default_rng(0).normal(0, FEATURES**-0.5, (FEATURES + 1, HIDDEN))
    scale = 1 / features.std(axis=0).clip(min=0.1)
    first = ResidualNetwork(features.mean(axis=0), scale, first_hidden, np.zeros((FEATURES + HIDDEN + 1, 2)))
    inputs = np.column_stack([first.standardised(features), np.ones(len(features))])
    output_decay = np.full(first.output.shape, _OUTPUT_DECAY)
    output_decay[PULL_FEATURES, 0] = output_decay[-1, 0] = _PULL_DECAY

    def unpacked(weights: Array) -> tuple[Array, Array]:
        hidden, output = np.split(weights, [first.hidden.size])
        return hidden.reshape(first.hidden.shape), output.reshape(first.output.shape)

    def loss_and_gradient(weights: Array) -> tuple[float, Array]:
        hidden, output = unpacked(weights)
        units = np.tanh(inputs @ hidden)
        layer = np.hstack([inputs[:, :-1], units, inputs[:, -1:]])
        left = (np.matvec(effects, layer @ output) - misses) / _USUAL_MISS
        losses = np.sqrt(1 + np.vecdot(left, left))
        by_shares = np.vecmat(left / losses[:, None], effects) / _USUAL_MISS
        by_hidden = inputs.T @ (by_shares @ output[FEATURES:-1].T * (1 - units**2)) + _HIDDEN_DECAY * hidden
        by_output = layer.T @ by_shares + output_decay * output
        decay = _HIDDEN_DECAY * np.square(hidden).sum() + (output_decay * np.square(output)).sum()
        return losses.sum() + decay / 2, np.append(by_hidden, by_output)

    start = np.append(first.hidden, first.output)
    found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS})
    hidden, output = unpacked(found.x)
    weights = first._replace(hidden=hidden, output=output)._asdict()
    return LearnedCorrection(**{name: values.round(5).tolist() for name, values in weights.items()})
