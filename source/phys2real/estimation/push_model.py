"""All that is unknown about a table, as a vector with a standard normal prior, and the pushes that it would make.

A motion is compared as (x, y, turn times the object's radius of gyration), in metres.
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
GIVE = 6
CREEP = 7
LEAN = 8
FOOT_PLACES = slice(9, 9 + 2 * FEET)
UNKNOWNS = FOOT_PLACES.stop
"""Where each part is in the vector, and its length."""


class LogNormal(NamedTuple):
    median: float
    log_sigma: float

    def at(self, sigmas: Array) -> Array:
        """The value that lies so many sigmas above the median."""
        return self.median * np.exp(self.log_sigma * sigmas)


SPREAD_PRIOR = LogNormal(1.0, 0.25)
"""Of the support radius, over that which the feet's places give."""
ROD_FRICTION_PRIOR = LogNormal(0.4, 0.8)
_PATCH_PRIOR = LogNormal(0.6, 0.7)
"""Of the radius of each foot, in radii of gyration. Large feet are an object that rests all over its underside."""
_USUAL_LATENCY = 0.05
_LATENCY_SIGMA = 0.07
_GIVE_SIGMA = 0.0007
_USUAL_LEAN = 0.001
_LEAN_SIGMA = 0.003
_COM_SIGMA = 1.2
_FOOT_SIGMA = 0.3
"""These two are in standard deviations of the points in the support's hull."""
_LEAST_FOOT_REACH = 0.4
"""Feet are looked for between this share of the way to the support's rim, and the rim."""


class PushParameters(NamedTuple):
    """What some vectors (..., UNKNOWNS) stand for."""

    mechanics: Mechanics
    latency: Array
    """(...): the age of a pose [s]."""
    give: Array
    """(...): how far inside its outline the rod meets the object [m]."""
    lean: Array
    """(...): how far a push moves the centre of friction ahead, since the rod is above the table [m]."""


def _without_needless_corners(outline: tuple[Point, ...]) -> Array:
    """The corners (n, 2) that give the outline to 0.3 mm. The kernel's cost grows with their number."""
    needed = set(shapely.Polygon(outline).simplify(0.0003).exterior.coords)
    return np.array([corner for corner in outline if corner in needed], np.float32)


class PushModel:
    """The planar engine's account of how a rod of this radius [m] pushes this object.

    The filters of many tables share one model across threads. So it holds only arrays that never change, and no
    shapely geometry.
    """

    unknowns = UNKNOWNS
    creep_prior = LogNormal(0.3, 1.4)

    def __init__(self, obj: PushObject, rod_radius: float) -> None:
        self.obj = obj
        self.rod_radius = rod_radius
        self.outline = _without_needless_corners(obj.outline)
        self.to_metres = np.array([1, 1, obj.gyration_radius], np.float32)
        hull = shapely.Polygon(obj.support).convex_hull.buffer(0.002, quad_segs=1)
        self.hull = shapely.get_coordinates(hull)[:-1]
        """(corners, 2): an object that stands has its centre of mass over this convex polygon [m]."""
        self.hull_area: float = hull.area
        self.middle, covariance = moments(hull.exterior.coords[:-1])
        self._extent = np.linalg.cholesky(covariance)
        self.com_scale = _COM_SIGMA * self._extent
        """(2, 2): how the vector's part `COM` moves the centre of mass from `middle` [m]."""
        start_warp_quietly()

    def prepare(self) -> None:
        """Compile and load now what the first push would otherwise wait for. Call it before threads share the model."""
        mechanics = self.hypotheses(np.zeros((1, UNKNOWNS)), np.zeros((1, FEET, 2))).mechanics
        push_arrays(self.outline, np.array([self.rod_radius]), np.zeros((1, 2, 2)), np.zeros((1, 3)), mechanics)

    def draw_stances(self, count: int, rng: np.random.Generator) -> Array:
        """Places (count, FEET, 2) around which feet are looked for, one on each side of the support."""
        corners = corners_around(np.array([self.obj.support]), rng.random((count, FEET)))
        return self.middle + (corners - self.middle) * rng.uniform(_LEAST_FOOT_REACH, 1.0, (count, FEET, 1))

    def hypotheses(self, vectors: Array, stances: Array) -> PushParameters:
        """`vectors` are (..., UNKNOWNS), and `stances` (..., FEET, 2) are from `draw_stances`."""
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
            give=_GIVE_SIGMA * vectors[..., GIVE],
            lean=_USUAL_LEAN + _LEAN_SIGMA * vectors[..., LEAN],
        )

    def _paths(self, pushes: Pushes, latency: Array) -> Array:
        """The rod's paths (pushes, k, 1 + waypoints, 2) between the moments that poses of this `latency` (k,) show."""
        latencies, chosen = np.unique(latency, return_inverse=True)
        paths = pushes.rod_at(pushes.ages[:, None] + latencies[:, None])
        # Noise may put a thin rod inside the object at first. Coming in from outside, it pushes the object clear.
        distance, outward = proximity_in_chunks(self.outline, paths[:, :, :1])
        outside = paths[:, :, :1] + outward * (self.rod_radius + 0.001 - distance).clip(min=0)[..., None]
        return np.concatenate([outside, paths], axis=2, dtype=np.float32).take(chosen, axis=1)

    def predict(self, pushes: Pushes, vectors: Array, stances: Array, start_errors: Array) -> Array:
        """`Pushes.seen` in metres, as (pushes, k, 6), under each of k `hypotheses`.

        `start_errors` (k, 3) is where the object truly starts, from where it was seen [m].
        """
        hypotheses = self.hypotheses(vectors, stances)
        count, _, waypoints = pushes.shares.shape

        def for_each_push(values: Array) -> Array:
            return np.concatenate([values.astype(np.float32)] * count)

        mechanics = Mechanics(*map(for_each_push, hypotheses.mechanics))
        lean = hypotheses.lean[:, None] * pushes.normal[:, None]
        poses = push_arrays(
            self.outline,
            for_each_push((self.rod_radius - hypotheses.give).clip(min=self.rod_radius / 2)),
            self._paths(pushes, hypotheses.latency).reshape(-1, 1 + waypoints, 2),
            for_each_push(start_errors / self.to_metres),
            mechanics._replace(com=mechanics.com + lean.reshape(-1, 2)),
            kept=waypoints,
        )
        averaging = np.einsum("phw,ij->pwihj", pushes.shares, np.diag(self.to_metres)).reshape(count, -1, 6)
        return (poses.reshape(count, -1, 3 * waypoints) @ averaging).astype(float)


class LowCreepModel(PushModel):
    """The rod creeps little. One that may creep a lot moves the object as a slick one does, and hides that."""

    creep_prior = LogNormal(0.3, 0.6)
