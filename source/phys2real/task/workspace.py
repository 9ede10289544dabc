"""The workspace: where the pusher may go. Metres and radians, in the robot's base frame.

It is a sector of a ring around the base, which suits an arm, and it may be cut by a polygon that need not be convex.
Only the general preset observes that polygon. For the paper's, targets are merely limited to it.
"""

import math
from typing import Annotated, override

import numpy as np
import shapely
from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record
from phys2real.geometry.arrays import Point
from phys2real.geometry.workspaces import clamp_to_workspace
from phys2real.objects.model import read_polygon

FARTHEST_REACH = 1.5
"""No arm reaches farther from its base than this [m]."""
FARTHEST_CORNER = 3.0
"""A polygon that reaches farther from the base than this [m] is taken to be in another unit."""
_ARC_STEPS = 24
_ARC_MARGIN = 0.0006
"""A ring that is cut by a polygon is narrowed by this much [m], so that the chords along its arcs stay inside it."""


def checked_polygon(corners: object) -> tuple[Point, ...]:
    """Check a user's corners (x, y) of a workspace, and return them anticlockwise."""
    polygon = read_polygon(corners, "workspace")
    farthest = np.hypot(*np.transpose(polygon)).max()
    if farthest > FARTHEST_CORNER:
        raise InputError(f"The workspace reaches {farthest:.4g} m from the base. Give its corners in metres.")
    return polygon


def _optional_polygon(corners: tuple[Point, ...]) -> tuple[Point, ...]:
    try:
        return corners and checked_polygon(corners)
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None


class Workspace(Record):
    """A sector of a ring around the robot's base, centred on +x, or the part of that sector within a polygon."""

    inner: PositiveFloat = 0.28
    outer: PositiveFloat = 0.78
    half_angle: float = Field(math.radians(70), gt=0, lt=math.pi / 2)
    polygon: Annotated[tuple[Point, ...], AfterValidator(_optional_polygon)] = ()

    @model_validator(mode="after")
    def _is_one_piece(self) -> "Workspace":
        if self.polygon and self.inner < self.outer and not _is_one_piece(self.region):
            raise ValueError("the polygon must overlap the ring (inner, outer and half_angle) in one piece")
        return self

    @property
    def bounds(self) -> tuple[float, float, float]:
        """The ring's inner radius, outer radius and half angle, as `geometry.workspaces` takes them."""
        return self.inner, self.outer, self.half_angle

    @property
    def region(self) -> shapely.Polygon:
        """The workspace as a polygon, with chords in place of arcs."""
        if not self.polygon:
            return shapely.Polygon(_ring_corners(*self.bounds))
        ring = shapely.Polygon(_ring_corners(self.inner + _ARC_MARGIN, self.outer, self.half_angle))
        return shapely.orient_polygons(ring.intersection(shapely.Polygon(self.polygon)))

    @property
    def boundary(self) -> list[Point]:
        """The polygon that, with the ring's two circles, bounds the workspace. For a plain ring it is a wedge."""
        if self.polygon:
            return self.outline()
        side = 2 * self.outer * math.tan(self.half_angle)
        return [(0.0, 0.0), (2 * self.outer, -side), (2 * self.outer, side)]

    @property
    def widest_room(self) -> float:
        """The diameter of the largest circle that fits inside [m]."""
        return 2 * float(shapely.maximum_inscribed_circle(self.region, 0.001).length)

    def contains(self, x: float, y: float, tolerance: float = 0.0) -> bool:
        """Return whether a point is in the workspace.

        Args:
            x: The point's x [m].
            y: The point's y [m].
            tolerance: How far outside it may lie [m]. If negative, it must lie that far inside.
        """
        reach = math.hypot(x, y)
        beside = reach * (abs(math.atan2(y, x)) - self.half_angle)
        is_in_ring = self.inner - tolerance <= reach <= self.outer + tolerance and beside <= tolerance
        return is_in_ring and (not self.polygon or self._beyond_polygon(x, y) <= tolerance)

    def shrunk(self, margin: float) -> "Workspace":
        """Return the workspace less a border of this width [m]. Raises `ValueError` if nothing is left."""
        middle = (self.inner + self.outer) / 2
        return Workspace(
            inner=self.inner + margin,
            outer=self.outer - margin,
            half_angle=self.half_angle - margin / middle,
            polygon=self._shrunk_polygon(margin),
        )

    def nearest(self, x: float, y: float) -> Point:
        """Return the point itself if it is inside, and otherwise a nearby point on the edge."""
        if self.contains(x, y):
            return x, y
        if self.polygon:
            x, y = shapely.shortest_line(self.region.buffer(-1e-6), shapely.Point(x, y)).coords[0]
        else:
            x, y = clamp_to_workspace(np.array([x, y]), np.array(self.bounds)).tolist()
        return x, y

    def outline(self) -> list[Point]:
        """The corners of `region`, anticlockwise."""
        return self.region.exterior.coords[:-1]

    def describe(self) -> str:
        degrees = math.floor(math.degrees(self.half_angle) + 1e-9)
        ring = f"{self.inner:.2f} to {self.outer:.2f} m from the base and within {degrees}° of +x"
        return f"{ring}, {self._describe_polygon()}" if self.polygon else ring

    def _describe_polygon(self) -> str:
        left, bottom, right, top = shapely.Polygon(self.polygon).bounds
        return f"inside a polygon that spans x {left:z.2f} to {right:z.2f} m and y {bottom:z.2f} to {top:z.2f} m"

    def _beyond_polygon(self, x: float, y: float) -> float:
        """How far the point is outside the polygon [m]; negative inside."""
        polygon = shapely.Polygon(self.polygon)
        distance = polygon.exterior.distance(shapely.Point(x, y))
        return -distance if shapely.contains_xy(polygon, x, y) else distance

    def _shrunk_polygon(self, margin: float) -> tuple[Point, ...]:
        if not self.polygon:
            return ()
        pieces = shapely.get_parts(shapely.Polygon(self.polygon).buffer(-margin, quad_segs=2))
        largest = max(pieces, key=lambda piece: piece.area)
        if largest.is_empty:
            raise ValueError(f"no point of the workspace's polygon is {margin:g} m from its edge")
        return tuple(largest.exterior.coords[:-1])


class PolygonWorkspace(Workspace):
    """A workspace that is only a polygon, for a robot of any kind. Its ring is too large to limit anything."""

    inner: float = -2 * FARTHEST_CORNER
    outer: float = 2 * FARTHEST_CORNER
    half_angle: float = math.tau

    @property
    def region(self) -> shapely.Polygon:
        return shapely.Polygon(self.polygon)

    @override
    def contains(self, x: float, y: float, tolerance: float = 0.0) -> bool:
        return self._beyond_polygon(x, y) <= tolerance

    def shrunk(self, margin: float) -> "PolygonWorkspace":
        return PolygonWorkspace(polygon=self._shrunk_polygon(margin))

    def describe(self) -> str:
        return self._describe_polygon()


def _is_one_piece(region: shapely.Geometry) -> bool:
    return isinstance(region, shapely.Polygon) and not region.is_empty


def _ring_corners(inner: float, outer: float, half_angle: float) -> list[Point]:
    bearings = [half_angle * step / _ARC_STEPS for step in range(-_ARC_STEPS, _ARC_STEPS + 1)]
    arcs = ((outer, bearings), (inner, bearings[::-1]))
    return [(reach * math.cos(bearing), reach * math.sin(bearing)) for reach, arc in arcs for bearing in arc]
