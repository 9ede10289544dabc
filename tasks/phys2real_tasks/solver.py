"""Fitting Newton's settings to the object. A setting that is already high enough is left alone."""

from typing import TYPE_CHECKING

import shapely

from phys2real.objects.model import PushObject

if TYPE_CHECKING:
    from isaaclab_newton.physics import NewtonCfg

CONTACTS_PER_COLLIDER = 5
ROWS_PER_CONTACT = 4
SUBSTEPS = 4
MIN_CENTROID_HEIGHT = 0.0125
"""An object whose centroid is lower than this counts as thin [m]."""
MIN_STANCE = 2.0
"""An object rocks if its support's edge is closer to the centroid than this many of the centroid's heights."""


def _needs_stiff_contacts(obj: PushObject) -> bool:
    """A contact takes two steps to resist, so at 50 Hz the rod sinks in by millimetres.

    That does not harm a broad, low object. But the rod climbs a thin one, and one that rocks is thrown off the table.
    """
    *below, height = obj.centroid
    stance = shapely.Polygon(obj.support).convex_hull.exterior.distance(shapely.Point(below)) / height
    return height < MIN_CENTROID_HEIGHT or stance < MIN_STANCE


def fit_solver(newton: "NewtonCfg", dt: float, obj: PushObject, colliders: int) -> None:
    """Make room for the contacts of the object's `colliders`, and stiffen them if it needs that. `dt` is in seconds."""
    solver = newton.solver_cfg
    contact = newton.default_shape_cfg
    # Contacts that there is no room for are dropped.
    solver.nconmax = max(solver.nconmax, CONTACTS_PER_COLLIDER * (colliders + 1))
    solver.njmax = max(solver.njmax, ROWS_PER_CONTACT * (solver.nconmax + 1))

    if _needs_stiff_contacts(obj) and newton.num_substeps < SUBSTEPS:
        newton.num_substeps = SUBSTEPS
        newton.collision_decimation = 1
        contact.kd = max(contact.kd, SUBSTEPS / dt)
        contact.ke = contact.kd**2 / 4  # critically damped
