"""Warnings about shapes that will not push well."""

from collections.abc import Iterator

import shapely

from phys2real.geometry.arrays import Array
from phys2real.objects.importing.units import METRES_PER, PLAUSIBLE_LENGTH, in_centimetres
from phys2real.objects.model import PushObject
from phys2real.objects.outline import width_across
from phys2real.objects.stability import Hazard

MAX_LENGTH = 0.40
"""The longest object that the rod can get around in a workspace 50 cm deep [m]."""
MIN_DENSITY = 10.0
MAX_DENSITY = 23_000.0
"""Plausible densities run from light foam to the heaviest metal [kg/m³]."""
_OTHER_UNITS = " It would be "


def size_cautions(obj: PushObject, size: Array, volume: float, scale: float) -> list[str]:
    """Warnings that the mesh may have been read in the wrong unit. The last names the units that would fit.

    Args:
        obj: The object as it was read.
        size: The sides (3,) of its bounding box [m].
        volume: Its volume [m³].
        scale: The metres per unit of the file that it was read with.
    """
    cautions = []
    length = width_across(obj.footprint)
    if length > MAX_LENGTH:
        cautions.append(
            f"It is too large for the workspace: {100 * length:.0f} cm across, and the rod can get around about "
            f"{100 * MAX_LENGTH:g} cm. Check --units."
        )
    density = obj.mass / volume
    if not MIN_DENSITY < density < MAX_DENSITY:
        cautions.append(f"Its density would be {density:,.0f} kg/m³. Check --units, and that --mass is in kilograms.")
    factors = {unit: metres / scale for unit, metres in METRES_PER.items()}
    fitting = [
        f"{in_centimetres(factor * size)} with --units {unit}"
        for unit, factor in factors.items()
        if PLAUSIBLE_LENGTH[0] <= factor * length <= MAX_LENGTH and MIN_DENSITY < density / factor**3 < MAX_DENSITY
    ]
    if cautions and fitting:
        cautions[-1] += f"{_OTHER_UNITS}{', or '.join(fitting)}."
    return cautions


def for_a_scan(warning: str) -> str:
    """An importer's warning as it applies to a scan, which has a scale and no --units."""
    return warning.partition(_OTHER_UNITS)[0].replace("--units", "the scale") if "--units" in warning else warning


def pushing_cautions(obj: PushObject, hazard: Hazard | None, is_size_in_doubt: bool) -> Iterator[str]:
    """A warning for each other thing that will hinder pushing the object, starting with its hazard."""
    if hazard:
        condition = "If its size is right: " if is_size_in_doubt else ""
        yield f"{condition}{hazard} As it is, `eval`, `demo` and `deploy` refuse it with the standard rod."
    outline = shapely.Polygon(obj.outline)
    if shapely.Polygon(obj.support).area > 3 * outline.convex_hull.area:
        yield "It stands on a sheet much wider than itself. If that is the table, crop it out of the mesh."
    away = outline.convex_hull.distance(shapely.Point(0, 0))
    if away > 0.05:
        yield f"Its origin is {100 * away:.0f} cm outside it, and goals are set for the origin. Leave --keep-frame out."
