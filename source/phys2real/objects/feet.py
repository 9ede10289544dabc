"""The limit surface of an object that stands on a few feet, each a small patch with a share of the load.

An array `feet` is (..., FEET, 4), in NumPy or torch. Each foot has its x and y from the centre of friction, its patch's
radius, and its share of the load. Lengths are in units of the support radius, which is the ratio of the greatest
frictional torque to the greatest frictional force. If the object moves with the velocity v at the centre of friction
and turns at the rate w, friction dissipates a power that is proportional to

    Σ load · sqrt(|v + w x position|² + (w · radius)²).

One patch of radius 1 at the centre gives the usual ellipsoidal limit surface.
"""

import math
from typing import Annotated, NamedTuple

from pydantic import Field

from phys2real.geometry.arrays import AnyArray, library
from phys2real.geometry.outlines import farthest_corner
from phys2real.geometry.poses import dot, polar

FEET = 4
ELLIPSOID = ((0.0, 0.0, 1.0, 1 / FEET),) * FEET
"""The feet that make an ellipsoidal limit surface."""
_LEAST_LOAD = 0.005
_FOOT_VARIANCE = 0.003**2
"""Feet that lie in one line can still balance a little to either side of it [m²]."""

type _Place = Annotated[float, Field(ge=-1000, le=1000)]
type _Foot = tuple[_Place, _Place, Annotated[float, Field(ge=0.001, le=1000)], Annotated[float, Field(gt=0, le=1)]]
type Feet = tuple[_Foot, _Foot, _Foot, _Foot]
"""One object's feet, as a file holds them."""


class Mechanics(NamedTuple):
    """The parameters that, with the outline, decide how each of n objects moves under a push."""

    com: AnyArray
    """(n, 2): the centre of friction, in the object's frame [m]. With even friction, it is the centre of mass."""
    support_radius: AnyArray
    """(n,): the ratio of the greatest frictional torque to the greatest frictional force [m]."""
    feet: AnyArray
    """(n, FEET, 4): the feet, as the module's docstring describes them."""
    rod_friction: AnyArray
    """(n,): the coefficient of friction between the pusher and the object."""
    rod_creep: AnyArray
    """(n,): how far a pusher that sticks still slips, for each unit that its friction moves the object."""


def corners_around(support: AnyArray, chances: AnyArray) -> AnyArray:
    """Pick `FEET` corners (n, FEET, 2) of a support polygon at random, one in each quadrant of directions.

    `support` is (n or 1, corners, 2), and `chances` (n, FEET) are uniform random numbers in [0, 1].
    """
    xp = library(chances)
    sides = xp.cumsum(xp.ones_like(chances), -1)
    headings = math.tau * (chances[:, :1] + (sides + chances) / FEET)
    return farthest_corner(support, polar(1.0, headings))


def standing_on(places: AnyArray, patch_radius: AnyArray, com: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Share an object's weight among its feet, as if they were equal springs.

    A foot that would have to pull lifts off instead, and all the feet are shifted so that the loads still balance.

    Args:
        places: (..., FEET, 2): the feet's positions in the object's frame [m].
        patch_radius: (...): the radius of each foot's patch [m].
        com: (..., 2): the centre of mass in the object's frame [m].

    Returns:
        The array `feet`, and the support radius (...) [m].
    """
    xp = library(places)
    middle = places.mean(-2)
    x, y = xp.moveaxis(places - middle[..., None, :], -1, 0)
    com_x, com_y = xp.moveaxis(com - middle, -1, 0)
    xx = (x * x).mean(-1) + _FOOT_VARIANCE
    yy = (y * y).mean(-1) + _FOOT_VARIANCE
    xy = (x * y).mean(-1)
    slope_x = (yy * com_x - xy * com_y) / (xx * yy - xy * xy)
    slope_y = (xx * com_y - xy * com_x) / (xx * yy - xy * xy)
    loads = (1 + slope_x[..., None] * x + slope_y[..., None] * y).clip(min=_LEAST_LOAD * FEET)
    loads = loads / loads.sum(-1)[..., None]

    x = x - dot(loads, x)[..., None]
    y = y - dot(loads, y)[..., None]
    radii = patch_radius[..., None] + xp.zeros_like(x)
    support_radius = dot(loads, xp.sqrt(x * x + y * y + radii * radii))
    unit = support_radius[..., None]
    return xp.stack([x / unit, y / unit, radii / unit, loads], -1), support_radius
