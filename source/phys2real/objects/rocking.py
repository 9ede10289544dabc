"""How fast an object may be pushed, so that a sudden start or stop does not rock it over.

A pusher starts an object's base abruptly, and the table's friction stops it abruptly. Either pivots the object on an
edge of its support. Angular momentum about that edge is conserved, so a change of speed v leaves the kinetic energy

    m v² h² / 2 (k² + h² + b²),

where h is the height of the centre of mass (CoM), b its horizontal distance from the edge, and k the radius of
gyration. The object topples if that lifts the CoM over the edge, which takes m g (sqrt(h² + b²) - h). This is Housner's
rocking block. A block loses energy each time that it falls back on its base. A round base rolls on its rim and loses
little, and the jolts add up. So it is pushed much more slowly, unless it is stout and a rod steadies it.
"""

import math

import shapely
from scipy.constants import g as GRAVITY

from phys2real.objects.model import PushObject
from phys2real.objects.outline import narrowest
from phys2real.objects.pusher import Pusher

SAFE_SHARE = 0.7
"""The share of the toppling speed at which an object is pushed. A jolt then has half the energy that topples it."""
ROLLING_SHARE = 0.25
"""The same share for a round base. In MuJoCo, a slender can topples from a third of that speed up."""
ROLLING_ROUNDNESS = 0.85
"""A base rolls if its area is at least this share of that of a disc with its perimeter. A square's share is 0.79."""
STOUT = 2.0
"""A rod steadies a round object that is at most this many times as high as it is wide."""
LEAST_SPEED = 0.03
"""An object that needs a lower speed than this is refused, and no object is pushed more slowly [m/s]."""


def toppling_speed(obj: PushObject) -> float:
    """The least sudden change of speed [m/s] that topples the object.

    It holds for every CoM in the object's `com_region`, at the height of its centroid.
    """
    height = obj.centroid[2]
    margin = shapely.Polygon(obj.support).convex_hull.exterior.distance(shapely.Polygon(obj.com_region))
    inertia = min(obj.unit_inertia[0][0], obj.unit_inertia[1][1]) + height**2 + margin**2
    return math.sqrt(2 * GRAVITY * (math.hypot(height, margin) - height) * inertia) / height


def steady_speed(obj: PushObject, pusher: Pusher) -> float:
    """The greatest speed [m/s] at which to push an object that is taller than wide. For any other it is infinite."""
    slenderness = obj.height / narrowest(obj.footprint).metres
    if slenderness <= 1:
        return math.inf
    base = shapely.Polygon(obj.support).convex_hull
    is_steadied = slenderness <= STOUT and not pusher.shape.has_foot
    can_roll = not is_steadied and 4 * math.pi * base.area >= ROLLING_ROUNDNESS * base.length**2
    return (ROLLING_SHARE if can_roll else SAFE_SHARE) * toppling_speed(obj)
