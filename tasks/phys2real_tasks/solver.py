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
MIN_STANCE = 2.0
"""From the centroid to the support's edge, in heights of the centroid."""


def _needs_stiff_contacts(obj: PushObject) -> bool:
    """A contact takes two steps to resist, so at 50 Hz the rod sinks in by millimetres.

    That does not harm a broad, low object. But the rod climbs a thin one, and one that rocks is thrown off the table.
    """
    *below, height = obj.centroid
    stance = shapely.Polygon(obj.support).convex_hull.exterior.distance(shapely.Point(below)) / height
    return height < MIN_CENTROID_HEIGHT or stance < MIN_STANCE


def fit_solver(newton: "NewtonCfg", dt: float, obj: PushObject, colliders: int) -> None:
    solver, contact = newton.solver_cfg, newton.default_shape_cfg
    # Contacts that there is no room for are dropped.
    solver.nconmax = max(solver.nconmax, CONTACTS_PER_COLLIDER * (colliders + 1))
    solver.njmax = max(solver.njmax, ROWS_PER_CONTACT * (solver.nconmax + 1))

    if _needs_stiff_contacts(obj) and newton.num_substeps < SUBSTEPS:
        newton.num_substeps, newton.collision_decimation = SUBSTEPS, 1
        contact.kd = max(contact.kd, SUBSTEPS / dt)
        contact.ke = contact.kd**2 / 4  # critically damped
