"""Where an object's centre of mass (CoM) could be, and how far that area is from the table's edge.

An object falls once its CoM leaves the table's polygon. The rest of it may overhang. An area is a convex polygon in the
object's frame [m], and always lies within the hull of the support, since the object stands.
"""

from collections.abc import Sequence

import numpy as np
import shapely

from phys2real.control.method import Method
from phys2real.control.routing.chart import rim_of
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.model import PushObject
from phys2real.task.table_top import TablePolygon

SIGMAS = 3.0
"""The CoM could be this many standard deviations from a belief's mean, along each axis."""
TRUTH_SIGMA = 0.002
"""A CoM that is given as the truth is taken to be known this well [m], whatever its prior's sigma."""
_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])

type ComArea = tuple[Point, ...]


def anywhere_on_support(obj: PushObject) -> ComArea:
    """The area of an object of which nothing is known but that it stands."""
    return _corners(shapely.Polygon(obj.support).convex_hull)


def enclosing_area(areas: Sequence[ComArea]) -> ComArea:
    """The smallest area that holds them all."""
    return _corners(shapely.multipoints(np.vstack(list(set(areas)))).convex_hull)


class ComAreas:
    """The areas that follow from one method's beliefs about one object.

    `slack` [m] widens every belief. It allows for an estimator that works with an outline which is off by that much.
    """

    def __init__(self, obj: PushObject, method: Method, slack: float = 0.0) -> None:
        self._support = shapely.Polygon(obj.support).convex_hull
        self._usual = np.array(obj.com_region)
        self._method = method
        self._slack = slack

    def believed(self, beliefs: Beliefs, row: int) -> ComArea:
        """The area by which goals and starts are accepted, for one row of `beliefs`.

        A method that keeps no posterior would never find out that its belief is wrong, so its area also holds the
        object's whole `com_region`.
        """
        return self._on_support(self._points(beliefs, row, is_trusted=self._method.accumulates))

    def guarded(self, beliefs: Beliefs, row: int) -> ComArea:
        """The area that pushes keep on the table. A prior may be wrong, so only the pushes so far can narrow it."""
        points = self._points(beliefs, row, is_trusted=beliefs.unaided is not None)
        if beliefs.unaided is not None:
            points = np.vstack([points, self._box(beliefs.unaided.mean[row], beliefs.unaided.sigma[row])])
        return self._on_support(points)

    def sigma(self, beliefs: Beliefs, row: int) -> Array:
        """The standard deviation (2,) of the CoM [m]."""
        return np.full(2, TRUTH_SIGMA) if self._method.prior == "truth" else beliefs.sigma[row]

    def _points(self, beliefs: Beliefs, row: int, is_trusted: bool) -> Array:
        box = self._box(beliefs.mean[row], self.sigma(beliefs, row))
        return box if is_trusted or self._method.prior == "truth" else np.vstack([box, self._usual])

    def _box(self, mean: Array, sigma: Array) -> Array:
        """A box (4, 2) and not an ellipse, since a belief does not say how its two axes are correlated."""
        return mean + (SIGMAS * sigma.clip(0.0005, 10.0) + self._slack) * _CORNER_SIGNS

    def _on_support(self, points: Array) -> ComArea:
        area = shapely.multipoints(points).convex_hull.intersection(self._support)
        return _corners(area if area.area > 1e-8 else self._support)


def edge_gap(table: TablePolygon, area: ComArea, pose: Array) -> float:
    """How far inside the table's edge the whole area is [m], for an object at `pose` (3,). Negative if it is over."""
    rim = to_base_frame(rim_of(shapely.Polygon(area)), pose)
    return float(-signed_distance(np.array(table), rim).distance.max())


def _corners(polygon: shapely.Geometry) -> ComArea:
    return tuple(shapely.orient_polygons(polygon).exterior.coords[:-1])
