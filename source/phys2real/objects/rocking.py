"""How fast a tall object may be pushed, so that a sudden start or stop does not rock it over.

A pusher starts an object's base abruptly, and the table's friction stops it abruptly. Either pivots the object on an
edge of its support. Angular momentum about that edge is conserved, so a change of speed v leaves the kinetic energy

    m v² h² / 2 (k² + h² + b²),

where h is the height of the centre of mass (CoM), b its horizontal distance from the edge, and k the radius of
gyration. The object topples if that lifts the CoM over the edge, which takes m g (sqrt(h² + b²) - h). This is Housner's
rocking block.
"""

import math

import shapely
from scipy.constants import g as GRAVITY

from phys2real.objects.model import PushObject
from phys2real.objects.outline import narrowest

SAFE_SHARE = 0.7
"""The share of the toppling speed at which an object is pushed. A jolt then has half the energy that topples it."""
LEAST_SPEED = 0.03
"""No object is pushed more slowly than this [m/s]."""


def steady_speed(obj: PushObject) -> float:
    """The greatest speed [m/s] at which to push the object. It is infinite unless the object is taller than wide.

    It holds for every CoM in the object's `com_region`, at the height of its centroid.
    """
    if obj.height <= narrowest(obj.footprint).metres:
        return math.inf
    height = obj.centroid[2]
    margin = shapely.Polygon(obj.support).convex_hull.exterior.distance(shapely.Polygon(obj.com_region))
    inertia = min(obj.unit_inertia[0][0], obj.unit_inertia[1][1]) + height**2 + margin**2
    rise = math.hypot(height, margin) - height
    return max(SAFE_SHARE * math.sqrt(2 * GRAVITY * rise * inertia) / height, LEAST_SPEED)
