"""The filter's measurement model: the unknown parameters, their prior, and the motion that they predict for a push.

The filter's state is one vector of 17 numbers, scaled so that its prior is a standard normal. It holds the pose
latency, the centre of mass (CoM), five contact parameters and the positions of the four feet that the object stands on.
`PushParameters` gives their physical meaning. The prediction comes from the planar engine's kernel, which models
quasi-static pushing with a limit surface.

The model assumes that the object slides without tipping, and that the outline and the calibration are true to a
millimetre or two. What it calls the CoM is strictly the centre of friction. The two coincide if the coefficient of
friction is the same under every foot.

Motions are compared as (x, y, rotation times the object's radius of gyration), so that all three are in metres.
"""

from typing import NamedTuple

import numpy as np
import shapely

from phys2real.core.processes import start_warp_quietly
from phys2real.estimation.pushes import Pushes, proximity_in_chunks
from phys2real.geometry.arrays import Array, Point
from phys2real.objects.feet import FEET, Mechanics, corners_around, standing_on
from phys2real.objects.model import PushObject
from phys2real.objects.outline import moments
from phys2real.sim.kernel import push_arrays

LATENCY = 0
COM = slice(1, 3)
SPREAD = 3
ROD_FRICTION = 4
PATCH = 5
PENETRATION = 6
CREEP = 7
LOAD_SHIFT = 8
FOOT_PLACES = slice(9, 9 + 2 * FEET)
UNKNOWNS = FOOT_PLACES.stop
"""The index of each parameter in the state vector, and the vector's length."""


class LogNormal(NamedTuple):
    """A log-normal prior, by its median and the standard deviation of its logarithm."""

    median: float
    log_sigma: float

    def at(self, sigmas: Array) -> Array:
        """The value that lies this many standard deviations above the median."""
        return self.median * np.exp(self.log_sigma * sigmas)


SPREAD_PRIOR = LogNormal(1.0, 0.25)
"""The prior on the support radius, as a multiple of the radius that the feet's positions imply."""
ROD_FRICTION_PRIOR = LogNormal(0.4, 0.8)
_PATCH_PRIOR = LogNormal(0.6, 0.7)
"""The prior on each foot's radius, in radii of gyration. Large feet model an object with a flat underside."""
_USUAL_LATENCY = 0.05
_LATENCY_SIGMA = 0.07
_PENETRATION_SIGMA = 0.0007
_USUAL_LOAD_SHIFT = 0.001
_LOAD_SHIFT_SIGMA = 0.003
_COM_SIGMA = 1.2
_FOOT_SIGMA = 0.3
"""The priors' widths for the CoM and for a foot's position, in standard deviations of a point in the support's hull."""
_LEAST_FOOT_REACH = 0.4
"""A foot's prior mean lies between this share of the way from the support's centre to its rim, and the rim."""


class PushParameters(NamedTuple):
    """The physical parameters that state vectors (..., UNKNOWNS) encode."""

    mechanics: Mechanics
    latency: Array
    """(...): the pose latency [s]."""
    penetration: Array
    """(...): how far inside the outline the pusher makes contact, as when the contact is compliant [m]."""
    load_shift: Array
    """(...): how far a push moves the centre of friction forwards, because the pusher touches above the table [m]."""


def _without_needless_corners(outline: tuple[Point, ...]) -> Array:
    """Simplify an outline to corners (n, 2) that are true to 0.3 mm. The kernel's cost grows with their number."""
    needed = set(shapely.Polygon(outline).simplify(0.0003).exterior.coords)
    return np.array([corner for corner in outline if corner in needed], np.float32)


class PushModel:
    """Predicts how a pusher moves one object, for any value of the unknown parameters.

    The filters of many environments share one model across threads. So it holds only arrays that never change, and no
    shapely geometry.

    Args:
        obj: The object that is pushed.
        pusher_radius: The pusher's radius [m].
    """

    unknowns = UNKNOWNS
    creep_prior = LogNormal(0.3, 1.4)

    def __init__(self, obj: PushObject, pusher_radius: float) -> None:
        self.obj = obj
        self.pusher_radius = pusher_radius
        self.outline = _without_needless_corners(obj.outline)
        self.to_metres = np.array([1, 1, obj.gyration_radius], np.float32)
        hull = shapely.Polygon(obj.support).convex_hull.buffer(0.002, quad_segs=1)
        self.hull = shapely.get_coordinates(hull)[:-1]
        """(corners, 2): an object that stands has its centre of mass over this convex polygon [m]."""
        self.hull_area: float = hull.area
        self.middle, covariance = moments(hull.exterior.coords[:-1])
        self._extent = np.linalg.cholesky(covariance)
        self.com_scale = _COM_SIGMA * self._extent
        """(2, 2): the CoM is `middle + com_scale @ state[COM]` [m]."""
        start_warp_quietly()

    def prepare(self) -> None:
        """Compile and load the kernel, so that the first push does not wait. Call it before threads share the model."""
        mechanics = self.parameters(np.zeros((1, UNKNOWNS)), np.zeros((1, FEET, 2))).mechanics
        push_arrays(self.outline, np.array([self.pusher_radius]), np.zeros((1, 2, 2)), np.zeros((1, 3)), mechanics)

    def draw_stances(self, count: int, rng: np.random.Generator) -> Array:
        """Draw `count` stances (count, FEET, 2) [m]. A stance is a prior mean for each foot, one on each side."""
        corners = corners_around(np.array([self.obj.support]), rng.random((count, FEET)))
        return self.middle + (corners - self.middle) * rng.uniform(_LEAST_FOOT_REACH, 1.0, (count, FEET, 1))

    def parameters(self, vectors: Array, stances: Array) -> PushParameters:
        """Decode state vectors (..., UNKNOWNS). Their feet are relative to `stances` (..., FEET, 2)."""
        com = self.middle + vectors[..., COM] @ self.com_scale.T
        shifts = _FOOT_SIGMA * vectors[..., FOOT_PLACES].reshape(*com.shape[:-1], FEET, 2) @ self._extent.T
        patch_radius = self.obj.gyration_radius * _PATCH_PRIOR.at(vectors[..., PATCH])
        feet, support_radius = standing_on(stances + shifts, patch_radius, com)
        return PushParameters(
            mechanics=Mechanics(
                com=com,
                support_radius=support_radius * SPREAD_PRIOR.at(vectors[..., SPREAD]),
                feet=feet,
                rod_friction=ROD_FRICTION_PRIOR.at(vectors[..., ROD_FRICTION]),
                rod_creep=self.creep_prior.at(vectors[..., CREEP]),
            ),
            latency=_USUAL_LATENCY + _LATENCY_SIGMA * vectors[..., LATENCY],
            penetration=_PENETRATION_SIGMA * vectors[..., PENETRATION],
            load_shift=_USUAL_LOAD_SHIFT + _LOAD_SHIFT_SIGMA * vectors[..., LOAD_SHIFT],
        )

    def _paths(self, pushes: Pushes, latency: Array) -> Array:
        """The pusher's paths (pushes, k, 1 + waypoints, 2), shifted in time by each of k pose latencies (k,) [s]."""
        latencies, chosen = np.unique(latency, return_inverse=True)
        paths = pushes.rod_at(pushes.ages[:, None] + latencies[:, None])
        # Noise may put a thin pusher inside the object at first. Coming in from outside, it pushes the object clear.
        distance, outward = proximity_in_chunks(self.outline, paths[:, :, :1])
        outside = paths[:, :, :1] + outward * (self.pusher_radius + 0.001 - distance).clip(min=0)[..., None]
        return np.concatenate([outside, paths], axis=2, dtype=np.float32).take(chosen, axis=1)

    def predict(self, pushes: Pushes, vectors: Array, stances: Array, start_errors: Array) -> Array:
        """Predict the measurement `Pushes.seen` under each of k states.

        Args:
            pushes: The n pushes.
            vectors: (k, unknowns): the state vectors.
            stances: (k, FEET, 2): the stance that each one's feet are relative to [m].
            start_errors: (k, 3): the object's true pose at the start, relative to its tracked pose [m].

        Returns:
            (n, k, 6): the mean motion in the first half of each push, and in the second [m].
        """
        parameters = self.parameters(vectors, stances)
        count, _, waypoints = pushes.shares.shape

        def for_each_push(values: Array) -> Array:
            return np.concatenate([values.astype(np.float32)] * count)

        mechanics = Mechanics(*map(for_each_push, parameters.mechanics))
        load_shift = parameters.load_shift[:, None] * pushes.normal[:, None]
        poses = push_arrays(
            self.outline,
            for_each_push((self.pusher_radius - parameters.penetration).clip(min=self.pusher_radius / 2)),
            self._paths(pushes, parameters.latency).reshape(-1, 1 + waypoints, 2),
            for_each_push(start_errors / self.to_metres),
            mechanics._replace(com=mechanics.com + load_shift.reshape(-1, 2)),
            kept=waypoints,
        )
        averaging = np.einsum("phw,ij->pwihj", pushes.shares, np.diag(self.to_metres)).reshape(count, -1, 6)
        return (poses.reshape(count, -1, 3 * waypoints) @ averaging).astype(float)


class LowCreepModel(PushModel):
    """A `PushModel` with a narrow prior on the pusher's creep, for estimating the pusher's friction.

    High creep moves the object as low friction does, so under the wide prior a slippery pusher would go unnoticed.
    """

    creep_prior = LogNormal(0.3, 0.6)
