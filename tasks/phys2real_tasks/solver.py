"""Fitting Newton's settings to the objects. A setting that is already high enough is left alone."""

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

import shapely

from phys2real.objects.model import PushObject

if TYPE_CHECKING:
    from isaaclab_newton.physics import NewtonCfg

CONTACTS_PER_COLLIDER = 5
COLLIDERS_AT_ROD = 2
"""Each collider touches the table, and at a seam or in a corner this many touch the rod."""
ROWS_PER_CONTACT = 4
SUBSTEPS = 4
MIN_CENTROID_HEIGHT = 0.0125
"""An object whose centroid is lower than this counts as thin [m]."""
MIN_STANCE = 2.0
"""An object rocks if its support's edge is closer to the centroid than this many of the centroid's heights."""


def _needs_stiff_contacts(obj: PushObject, colliders: int) -> bool:
    """A contact takes two steps to resist, so at 50 Hz the rod sinks in by millimetres.

    That does not harm a broad, low object. But the rod climbs a thin one, and one that rocks is thrown off the table.
    An object of one collider rocks whatever its shape, since it has too few contacts with the table to stand firmly.
    """
    *below, height = obj.centroid
    stance = shapely.Polygon(obj.support).convex_hull.exterior.distance(shapely.Point(below)) / height
    return colliders == 1 or height < MIN_CENTROID_HEIGHT or stance < MIN_STANCE


def fit_solver(newton: "NewtonCfg", dt: float, objects: Sequence[PushObject], colliders: Sequence[int]) -> None:
    """Make room for the contacts of each object's `colliders`, and stiffen all if any needs it. `dt` is in seconds."""
    solver = newton.solver_cfg
    # Contacts that there is no room for are dropped. The environments pool their contacts, but not their rows.
    contacts = [CONTACTS_PER_COLLIDER * (count + COLLIDERS_AT_ROD) for count in colliders]
    solver.nconmax = max(solver.nconmax, math.ceil(statistics.mean(contacts)))
    solver.njmax = max(solver.njmax, ROWS_PER_CONTACT * (max(solver.nconmax, *contacts) + 1))

    if any(map(_needs_stiff_contacts, objects, colliders)):
        use_substeps(newton, dt, SUBSTEPS)


def use_substeps(newton: "NewtonCfg", dt: float, substeps: int) -> None:
    """Solve each step of `dt` [s] in at least so many parts, with contacts as stiff as that allows."""
    contact = newton.default_shape_cfg
    if newton.num_substeps < substeps:
        newton.num_substeps = substeps
        newton.collision_decimation = 1
        contact.kd = max(contact.kd, substeps / dt)
        contact.ke = contact.kd**2 / 4  # critically damped
