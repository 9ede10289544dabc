"""How likely a push is under a hypothesis: the planar engine's prediction, and two models of how far it misses.

Arrays are (pushes, hypotheses). A motion is compared as (x, y, turn times the object's radius of gyration), in metres.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import shapely

from phys2real.dynamics.kernel import push_arrays
from phys2real.episodes.pushes import Pushes, latest_push
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import cross
from phys2real.objects.model import Point, PushObject
from phys2real.quiet import start_warp_quietly

NETWORK_FILE = Path(__file__).with_name("pyramid.onnx")
TAILS = 4.0
"""The degrees of freedom of the errors' Student-t distribution."""
UNIT = 0.01
"""The unit in which the network takes errors [m]."""
PYRAMID_SUPPORT = 1.2
"""The support's radius that the network corrects from, in radii of gyration."""
_OUTLIER = math.log(0.02 / 0.1**3)
"""The log density of a wild pose: one in fifty, anywhere within 5 cm."""
_T_CONSTANT = math.lgamma((TAILS + 3) / 2) - math.lgamma(TAILS / 2) - 1.5 * math.log(TAILS * math.pi)
_COLUMNS_AT_ONCE = 1024
"""So few that the network's activations stay in the processor's cache."""
_BEARINGS = np.arange(8) * np.pi / 4
"""The network is told how far the support reaches from the contact in each of these directions."""


class Hypotheses(NamedTuple):
    """Values (pushes, hypotheses) of all that is unknown. Lengths are in metres, in the object's frame."""

    com_x: Array
    com_y: Array
    support_radius: Array
    rod_friction: Array
    noise: Array
    """The standard deviation that the tracker adds to each part of a motion."""
    latency: Array
    """The age of a pose [s]."""
    roughness: Array
    """How far the planar engine misses on this table, as a share of the motion."""


def _log_density(squared_distance: Array, log_determinant: Array) -> Array:
    """A Student-t density, mixed with outliers. `log_determinant` is that of the map from errors to distances."""
    fit = _T_CONSTANT + log_determinant - (TAILS + 3) / 2 * np.log1p(squared_distance / TAILS)
    return _OUTLIER + np.log1p(np.exp(fit - _OUTLIER))


@cache
def _pyramid_network() -> onnxruntime.InferenceSession:
    """The one session that all likelihoods of a process share."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # idle worker threads spin, and take the core that the arm's loop needs
    return onnxruntime.InferenceSession(NETWORK_FILE, options, providers=["CPUExecutionProvider"])


def _as_complex(vectors: Array) -> Array:
    """Vectors (..., 2) as complex numbers (..., 1), which a product rotates."""
    return (vectors[..., :1] + 1j * vectors[..., 1:2]).astype(np.complex64)


def _fourfold(direction: Array, softening: float) -> Array:
    """The unit complex number at four times this one's angle. It fades out below a length of `softening`."""
    return np.square(np.square(direction / (np.abs(direction) + softening)))


def _without_needless_corners(outline: tuple[Point, ...]) -> Array:
    """The corners (n, 2) that give the outline to 0.3 mm. The kernel's cost grows with their number."""
    needed = set(shapely.Polygon(outline).simplify(0.0003).exterior.coords)
    return np.array([corner for corner in outline if corner in needed], np.float32)


class Likelihood:
    """The probability of pushes of this object by a rod of this radius [m]."""

    def __init__(self, obj: PushObject, rod_radius: float) -> None:
        self.obj = obj
        self._rod_radius = rod_radius
        self._outline = _without_needless_corners(obj.outline)
        self._support = np.array(obj.support)
        self._to_metres = np.array([1, 1, obj.gyration_radius], np.float32)
        start_warp_quietly()

    def prepare(self) -> None:
        """Compile and load now what the first push would otherwise wait for."""
        nothing = latest_push(self.obj, self._rod_radius, 1.0, np.zeros((1, 3, 7)))
        self.on_a_pyramid(nothing, Hypotheses(*np.ones((len(Hypotheses._fields), 1, 1), np.float32)))

    def _late_paths(self, pushes: Pushes, latency: Array) -> Array:
        """The rod's paths (2, waypoints + 2, pushes, hypotheses) between the moments that late poses really show."""
        path = pushes.path.T[..., None].astype(np.float32)
        velocities = pushes.velocities.T[..., None].astype(np.float32)
        start = path[:, 0] - velocities[:, 0] * latency
        end = path[:, -1] - velocities[:, -1] * latency
        late = np.empty((2, path.shape[1] + 2, *latency.shape), np.float32)
        # Noise may put a thin rod inside the object at first. Coming in from outside, it pushes the object clear.
        late[:, 0] = start - (pushes.normal.T * pushes.start_depth.clip(0, 0.004))[..., None]
        late[:, 1] = start
        late[:, 2:] = np.where(pushes.ages.T[..., None] > latency, path, end[:, None])
        return late

    def predict(self, pushes: Pushes, hypotheses: Hypotheses) -> Array:
        """The planar engine's motions (3, pushes, hypotheses)."""
        paths = self._late_paths(pushes, hypotheses.latency)
        motion = push_arrays(
            self._outline,
            self._rod_radius,
            paths.reshape(*paths.shape[:2], -1).T,
            np.stack([hypotheses.com_x.ravel(), hypotheses.com_y.ravel()]).T,
            hypotheses.support_radius.ravel(),
            hypotheses.rod_friction.ravel(),
        )
        return (motion * self._to_metres).T.reshape(3, *hypotheses.latency.shape)

    def _like_predictions(self, motions: Array) -> Array:
        """Motions (pushes, 3) in the units and the layout (3, pushes, 1) of `predict`."""
        return (motions * self._to_metres).T[..., None].astype(np.float32)

    def on_any_table(self, pushes: Pushes, hypotheses: Hypotheses) -> Array:
        """Log densities (pushes, hypotheses), with errors that grow with the motion.

        Whatever else is wrong, the outline meets the rod. So errors that move the contact along its normal are smaller.
        """
        predicted = self.predict(pushes, hypotheses)
        error = self._like_predictions(pushes.motion) - predicted
        turning_arm = cross(pushes.contact, pushes.normal) / self.obj.gyration_radius
        constrained = np.stack([*pushes.normal.T, turning_arm])[..., None].astype(np.float32)
        squared_along = (error * constrained).sum(axis=0) ** 2 / (constrained**2).sum(axis=0)
        squared_across = (error**2).sum(axis=0) - squared_along

        # Where the rod was for a late pose is known only roughly.
        speed = pushes.end_speed[:, None].astype(np.float32)
        slack = pushes.slack[:, None].astype(np.float32)
        tracking_variance = hypotheses.noise**2 + slack**2 + (0.12 * speed * hypotheses.latency) ** 2
        squared_motion = (predicted**2).sum(axis=0)
        variance_along = tracking_variance + squared_motion * (0.02**2 + (0.3 * hypotheses.roughness) ** 2)
        variance_across = tracking_variance + squared_motion * (0.02**2 + hypotheses.roughness**2)
        squared_distance = squared_along / variance_along + squared_across / variance_across
        return _log_density(squared_distance, -np.log(variance_across * np.sqrt(variance_along)))

    def on_a_pyramid(self, pushes: Pushes, hypotheses: Hypotheses) -> Array:
        """Log densities where friction depends on the direction, as in Isaac Lab. A network corrects the prediction."""
        features, errors = self.network_inputs(pushes, hypotheses)
        parts = [slice(start, start + _COLUMNS_AT_ONCE) for start in range(0, features.shape[1], _COLUMNS_AT_ONCE)]
        given = ({"features": features[:, part], "errors": errors[:, part]} for part in parts)
        squared_distance, log_determinant = np.hstack([_pyramid_network().run(None, each) for each in given])
        return _log_density(squared_distance, log_determinant - 3 * math.log(UNIT)).reshape(hypotheses.latency.shape)

    def network_inputs(self, pushes: Pushes, hypotheses: Hypotheses) -> tuple[Array, Array]:
        """Features (k, pushes x hypotheses) and the prediction's errors (3, the same), with x along the normal.

        The network in `NETWORK_FILE` is trained on exactly these, in this order and at these scales.
        """
        size = self.obj.gyration_radius
        predicted = self.predict(pushes, hypotheses)
        error = self._like_predictions(pushes.motion) - predicted
        earlier = self._like_predictions(pushes.earlier_pose)

        to_contact_frame = _as_complex(pushes.normal).conj()
        to_table_frame = np.exp(1j * pushes.yaw[:, None]).astype(np.complex64) / to_contact_frame
        contact = _as_complex(pushes.contact)
        com = hypotheses.com_x + 1j * hypotheses.com_y

        def shift_of(point: Array, motion: Array) -> Array:
            """How a small motion moves a point of the object, in the contact's frame."""
            x, y, turn = motion
            return (x + 1j * y + 1j * point * (turn / size)) * to_contact_frame

        slide = shift_of(com, predicted)
        lever = (com - contact) * to_contact_frame
        directions = np.exp(1j * _BEARINGS) / to_contact_frame
        to_support = _as_complex(self._support).T - contact
        support_reach = (to_support[:, None] * directions.conj()[..., None]).real.max(axis=-1)
        vectors = [
            lever / 0.05,
            slide / 0.02,
            shift_of(contact, predicted) / 0.02,
            _as_complex(pushes.path[:, -1] - pushes.path[:, 0]) * to_contact_frame / 0.03,
            _as_complex(pushes.path[:, 0] - pushes.contact) * to_contact_frame / 0.02,
            _as_complex(pushes.velocities[:, 0]) * to_contact_frame / 0.1,
            (com - complex(*self.obj.centroid[:2])) * to_contact_frame / 0.05,
            shift_of(com, earlier) / 0.02,
            # The pyramid repeats with each quarter turn of the table.
            to_table_frame**4,
            _fourfold(to_table_frame * slide, 1e-5),
            _fourfold(to_table_frame * lever, 1e-3),
        ]
        scalars = [
            predicted[2] / 0.02,
            earlier[2] / 0.02,
            pushes.start_depth[:, None].clip(-0.01, 0.01) / 0.005,
            pushes.depth[:, None] / 0.02,
            np.log(hypotheses.rod_friction / 0.5),
            np.log(hypotheses.noise / 0.001),
            np.minimum(hypotheses.latency / 0.04, 1.5),
            np.float32(size / 0.03 - 2),
            *(support_reach.T[..., None] / 0.1 - 1),
        ]
        columns = [*scalars, *(part for vector in vectors for part in (vector.real, vector.imag))]
        features = np.empty((len(columns), *com.shape), np.float32)
        for feature, column in zip(features, columns, strict=True):
            feature[:] = column
        miss = shift_of(contact, error)
        errors = np.stack([miss.real, miss.imag, error[2]]) / UNIT
        return features.reshape(len(columns), -1), errors.reshape(3, -1)
