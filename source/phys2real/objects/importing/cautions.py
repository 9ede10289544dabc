"""Warnings about shapes that will not push well."""

from collections.abc import Iterator

import shapely

from phys2real.objects.model import PushObject
from phys2real.objects.outline import width_across
from phys2real.objects.stability import Hazard

MAX_LENGTH = 0.40
"""The longest object that the rod can get around in a workspace 50 cm deep [m]."""
MIN_DENSITY = 10.0
MAX_DENSITY = 23_000.0
"""Plausible densities run from light foam to the heaviest metal [kg/m³]."""


def pushing_cautions(obj: PushObject, hazard: Hazard | None, volume: float) -> Iterator[str]:
    """A warning for each thing that will hinder pushing an object of this volume [m³], starting with its hazard."""
    if hazard:
        yield f"{hazard} As it is, `eval`, `demo` and `deploy` refuse it with the standard rod."
    outline = shapely.Polygon(obj.outline)
    if shapely.Polygon(obj.support).area > 3 * outline.convex_hull.area:
        yield "It stands on a sheet much wider than itself. If that is the table, crop it out of the mesh."
    length = width_across(obj.footprint)
    if length > MAX_LENGTH:
        yield (
            f"It is too large for the workspace: {100 * length:.0f} cm across, and the rod can get around about "
            f"{100 * MAX_LENGTH:g} cm. Check --units."
        )
    away = outline.convex_hull.distance(shapely.Point(0, 0))
    if away > 0.05:
        yield f"Its origin is {100 * away:.0f} cm outside it, and goals are set for the origin. Leave --keep-frame out."
    density = obj.mass / volume
    if not MIN_DENSITY < density < MAX_DENSITY:
        yield f"Its density would be {density:,.0f} kg/m³. Check --units, and that --mass is in kilograms."
