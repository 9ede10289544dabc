"""How likely a push is under a hypothesis: the planar engine's prediction, and two models of how far it misses.

Arrays are (pushes, hypotheses). A motion is compared as (x, y, turn times the object's radius of gyration), in metres.
"""

import math
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

from phys2real.dynamics.kernel import push_arrays
from phys2real.episodes.pushes import Pushes, latest_push
from phys2real.geometry.arrays import Array
from phys2real.objects.model import PushObject
from phys2real.quiet import start_warp_quietly

NETWORK_FILE = Path(__file__).with_name("pyramid.onnx")
TAILS = 4.0
"""The degrees of freedom of the errors' Student-t distribution."""
UNIT = 0.01
"""Of the network's motions [m]."""
PYRAMID_SUPPORT = 1.2
"""The support's radius that the network corrects from, in radii of gyration."""
_OUTLIER = math.log(0.02 / 0.1**3)
"""The log density of a wild pose: one in fifty, anywhere within 5 cm."""
_T_CONSTANT = math.lgamma((TAILS + 3) / 2) - math.lgamma(TAILS / 2) - 1.5 * math.log(TAILS * math.pi)
_BEARINGS = np.arange(8) * np.pi / 4


class Hypotheses(NamedTuple):
    com_x: Array
    com_y: Array
    support_radius: Array
    rod_friction: Array
    noise: Array
    """The tracker's, on each part of a motion [m]."""
    latency: Array
    """The age of a pose [s]."""
    roughness: Array
    """How far the planar engine misses on this table, as a share of the motion."""


def _log_density(squared_distance: Array, log_determinant: Array) -> Array:
    """`log_determinant` is that of the map from errors to distances."""
    fit = _T_CONSTANT + log_determinant - (TAILS + 3) / 2 * np.log1p(squared_distance / TAILS)
    return _OUTLIER + np.log1p(np.exp(fit - _OUTLIER))


class Likelihood:
    def __init__(self, obj: PushObject, rod_radius: float) -> None:
        self.obj, self._rod_radius = obj, rod_radius
        self._outline, self._support = np.array(obj.outline, np.float32), np.array(obj.support)
        self._scale = np.array([1, 1, obj.gyration_radius], np.float32)
        start_warp_quietly()

    @cached_property
    def _network(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # idle worker threads spin, and take the core that the arm's loop needs
        return onnxruntime.InferenceSession(NETWORK_FILE, options, providers=["CPUExecutionProvider"])

    def prepare(self) -> None:
        """Compile and load now what the first push would otherwise wait for."""
        nothing = latest_push(self.obj, self._rod_radius, 1.0, np.zeros((1, 3, 7)))
        self.on_a_pyramid(nothing, Hypotheses(*np.ones((len(Hypotheses._fields), 1, 1), np.float32)))

    def predict(self, pushes: Pushes, guess: Hypotheses) -> Array:
        """The planar engine's motions (3, pushes, hypotheses)."""
        path, velocities = (each.T[..., None].astype(np.float32) for each in (pushes.path, pushes.velocities))
        # Late poses show the object as it was while the rod went a way that began and ended earlier.
        start, end = (path[:, n] - velocities[:, n] * guess.latency for n in (0, -1))
        late = np.empty((2, path.shape[1] + 2, *guess.latency.shape), np.float32)
        # Noise may put a thin rod inside the object at first. Coming in from outside, it pushes the object clear.
        late[:, 0], late[:, 1] = start - (pushes.normal.T * pushes.start_depth.clip(0, 0.004))[..., None], start
        late[:, 2:] = np.where(pushes.ages.T[..., None] > guess.latency, path, end[:, None])
        com = np.stack([guess.com_x.ravel(), guess.com_y.ravel()]).T
        rows = late.reshape(*late.shape[:2], -1).T, com, guess.support_radius.ravel(), guess.rod_friction.ravel()
        motion = push_arrays(self._outline, self._rod_radius, *rows)
        return (motion * self._scale).T.reshape(3, *guess.latency.shape)

    def observed(self, pushes: Pushes) -> Array:
        """(3, pushes, 1)"""
        return (pushes.motion * self._scale).T[..., None].astype(np.float32)

    def on_any_table(self, pushes: Pushes, guess: Hypotheses) -> Array:
        """Log densities, with errors that grow with the motion. Whatever else is wrong, the outline meets the rod."""
        predicted, (x, y), (nx, ny) = self.predict(pushes, guess), pushes.contact.T, pushes.normal.T
        firm = np.stack([nx, ny, (x * ny - y * nx) / self._scale[2]])[..., None].astype(np.float32)
        error, size = self.observed(pushes) - predicted, (predicted**2).sum(axis=0)
        along = (error * firm).sum(axis=0) ** 2 / (firm**2).sum(axis=0)
        # Where the rod was for a late pose is known only roughly.
        speed = np.linalg.norm(pushes.velocities[:, -1], axis=-1, keepdims=True).astype(np.float32)
        tracking = guess.noise**2 + pushes.slack[:, None].astype(np.float32) ** 2 + (0.12 * speed * guess.latency) ** 2
        narrow = tracking + size * (0.02**2 + (0.3 * guess.roughness) ** 2)
        wide = tracking + size * (0.02**2 + guess.roughness**2)
        return _log_density(along / narrow + ((error**2).sum(axis=0) - along) / wide, -np.log(wide * np.sqrt(narrow)))

    def on_a_pyramid(self, pushes: Pushes, guess: Hypotheses) -> Array:
        """Log densities where friction depends on the direction, as in Isaac Lab. A network corrects the prediction."""
        features, errors = self.network_inputs(pushes, guess)
        squared_distance, log_determinant = self._network.run(None, {"features": features, "errors": errors})
        return _log_density(squared_distance, log_determinant - 3 * math.log(UNIT)).reshape(guess.latency.shape)

    def network_inputs(self, pushes: Pushes, guess: Hypotheses) -> tuple[Array, Array]:
        """Features (k, pushes x hypotheses) and the prediction's errors (3, the same), with x along the normal."""
        size = self.obj.gyration_radius
        predicted = self.predict(pushes, guess)

        def plane(vectors: Array) -> Array:
            """Complex numbers, which turn by a product."""
            return (vectors[..., :1] + 1j * vectors[..., 1:2]).astype(np.complex64)

        back, contact = plane(pushes.normal).conj(), plane(pushes.contact)
        com = guess.com_x + 1j * guess.com_y
        on_table = np.exp(1j * pushes.yaw[:, None]).astype(np.complex64) / back

        def at(motion: Array, point: Array) -> Array:
            return (motion[0] + 1j * motion[1] + 1j * point * (motion[2] / size)) * back

        slide, error = at(predicted, com), self.observed(pushes) - predicted
        ways = np.exp(1j * _BEARINGS) / back
        reach = ((plane(self._support).T - contact)[:, None] * ways.conj()[..., None]).real.max(axis=-1)
        lever = (com - contact) * back
        vectors = [
            lever / 0.05,
            slide / 0.02,
            at(predicted, contact) / 0.02,
            plane(pushes.path[:, -1] - pushes.path[:, 0]) * back / 0.03,
            plane(pushes.path[:, 0] - pushes.contact) * back / 0.02,
            plane(pushes.velocities[:, 0]) * back / 0.1,
            (com - complex(*self.obj.centroid[:2])) * back / 0.05,
            at(origin := (pushes.origin * self._scale).T[..., None].astype(np.float32), com) / 0.02,
            # The pyramid repeats with each quarter turn of the table.
            on_table**4,
            np.square(np.square(on_table * slide / (np.abs(slide) + 1e-5))),
            np.square(np.square(on_table * lever / (np.abs(lever) + 1e-3))),
        ]
        scalars = [
            predicted[2] / 0.02,
            origin[2] / 0.02,
            pushes.start_depth[:, None].clip(-0.01, 0.01) / 0.005,
            pushes.depth[:, None] / 0.02,
            np.log(guess.rod_friction / 0.5),
            np.log(guess.noise / 0.001),
            np.minimum(guess.latency / 0.04, 1.5),
            np.float32(size / 0.03 - 2),
            *(reach.T[..., None] / 0.1 - 1),
        ]
        columns = [*scalars, *(part for vector in vectors for part in (vector.real, vector.imag))]
        features = np.empty((len(columns), *com.shape), np.float32)
        for feature, column in zip(features, columns, strict=True):
            feature[:] = column
        missed = at(error, contact)
        return features.reshape(len(columns), -1), np.stack([missed.real, missed.imag, error[2]]).reshape(3, -1) / UNIT
