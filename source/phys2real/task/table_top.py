"""The table's top, as a polygon in the robot's base frame [m]. An object falls once its centre of mass leaves it."""

from typing import Annotated, Any

import numpy as np
import shapely
from pydantic import BeforeValidator

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Point
from phys2real.objects.model import read_polygon

FARTHEST_TABLE_CORNER = 10.0
"""A table that reaches farther from the base than this [m] is taken to be in another unit."""


def read_table(corners: Any) -> tuple[Point, ...]:
    """A user's corners (x, y) of the table's top, in either order, as a simple anticlockwise polygon.

    The polygon need not be convex. An empty list stands for an endless table, and gives an empty tuple.
    Anything else that is no polygon in metres raises `InputError`.
    """
    if isinstance(corners, list | tuple) and not corners:
        return ()
    if isinstance(corners, dict):
        raise InputError(
            "The table is a list of corners. In a file, write table = [[x, y], ...] above the first [heading]."
        )
    polygon = read_polygon(corners, "table")
    if (farthest := np.hypot(*np.transpose(polygon)).max()) > FARTHEST_TABLE_CORNER:
        raise InputError(f"The table reaches {farthest:.4g} m from the base. Give its corners in metres.")
    return polygon


def largest_piece(area: shapely.Geometry) -> shapely.Polygon:
    """The largest connected piece of what a cut has left of a table's top. Its area is zero if nothing is left."""
    return max(shapely.get_parts(area), key=lambda piece: piece.area, default=shapely.Polygon())


def _validated(corners: Any) -> tuple[Point, ...]:
    try:
        return read_table(corners)
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None


type TablePolygon = Annotated[tuple[Point, ...], BeforeValidator(_validated)]
"""What `read_table` gives, as the type of a record's field. The empty tuple is an endless table."""
