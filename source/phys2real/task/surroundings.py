"""The table's top, as a polygon in the robot's base frame [m]. An object falls once its centre of mass leaves it.

Things on the table that neither the object nor the pusher may touch. Metres, in the robot's base frame.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import shapely
from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record, first_problem
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import length
from phys2real.objects.model import read_polygon
from phys2real.objects.pusher import Pusher
from phys2real.task.workspace import FARTHEST_CORNER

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


MAX_OBSTACLES = 32
MAX_OBSTACLE_CORNERS = 64
USUAL_HEIGHT = 0.05
"""An obstacle whose height is not given is taken to be this high [m]. `deploy` does not accept that."""
GREATEST_HEIGHT = 2.5
HEIGHT_MARGIN = 0.01
"""An obstacle counts as this much higher than it is, to allow for the arm's errors in height and tilt [m]."""
FOREARM_CLEARANCE = 0.04
"""Beyond the wrist, a Franka that pushes is nowhere lower than this above its flange [m]."""
_BEYOND_REACH = 2.5


def _checked_polygon(corners: Any) -> tuple[Point, ...]:
    try:
        polygon = read_polygon(corners, "obstacle")
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None
    if len(polygon) > MAX_OBSTACLE_CORNERS:
        raise ValueError(f"The obstacle has {len(polygon)} corners. Give at most {MAX_OBSTACLE_CORNERS}")
    if (farthest := np.hypot(*np.transpose(polygon)).max()) > FARTHEST_CORNER:
        raise ValueError(f"The obstacle reaches {farthest:.4g} m from the base. Give its corners in metres")
    return polygon


def _checked_height(height: float) -> float:
    if not 0 < height <= GREATEST_HEIGHT:
        raise ValueError(f"give a height in metres, above 0 and up to {GREATEST_HEIGHT:g}, not {height:g}")
    return height


class Obstacle(Record):
    """An upright prism. Where one is expected, its corners alone will do."""

    polygon: Annotated[tuple[Point, ...], BeforeValidator(_checked_polygon)]
    """Its corners, anticlockwise."""
    height: Annotated[float, AfterValidator(_checked_height)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_corners_alone(cls, content: Any) -> Any:
        if isinstance(content, dict):
            return {str(key).lower(): value for key, value in content.items()}
        return content if isinstance(content, cls) else {"polygon": content}

    @property
    def top(self) -> float:
        """Its height, or `USUAL_HEIGHT` [m]."""
        return self.height or USUAL_HEIGHT

    def overhang(self, pusher: Pusher) -> float:
        """How much farther than the pusher's radius the wrist or the Hand reaches, below this obstacle's top [m]."""
        return max(pusher.reach(self.top + HEIGHT_MARGIN) - pusher.radius, 0.0)

    def keep_out(self, pusher: Pusher) -> tuple[Point, ...]:
        """The polygon that a controller keeps off: its own, grown by the `overhang`.

        Where the forearm could meet it, this takes in all that lies behind it, as seen from the base.
        """
        if not (overhang := self.overhang(pusher)):
            return self.polygon
        grown = shapely.Polygon(self.polygon).buffer(overhang, join_style="mitre", mitre_limit=1.1)
        if reaches_forearm(self, pusher):
            corners = shapely.get_coordinates(grown)
            far = corners * np.maximum(_BEYOND_REACH / length(corners), 1.0)[:, None]
            grown = shapely.multipoints(np.vstack([corners, far])).convex_hull
        return tuple(shapely.orient_polygons(grown).exterior.coords[:-1])


def reaches_forearm(obstacle: Obstacle, pusher: Pusher) -> bool:
    """Whether it is too tall for the arm to reach over."""
    return obstacle.top + HEIGHT_MARGIN > pusher.length + FOREARM_CLEARANCE


def tallest(obstacles: Sequence[Obstacle]) -> float:
    """The greatest of their heights [m], or zero."""
    return max((each.top for each in obstacles), default=0.0)


def _several(given: Any) -> Any:
    if given is None or isinstance(given, dict | Obstacle):
        raise ValueError("they must be a list; in a TOML file, head each one with [[obstacles]]")
    return given


type Obstacles = Annotated[tuple[Obstacle, ...], Field(max_length=MAX_OBSTACLES), BeforeValidator(_several)]
type Layout = Sequence[Obstacle]
"""The obstacles on one table."""
_OBSTACLES: TypeAdapter[tuple[Obstacle, ...]] = TypeAdapter(Obstacles)


def read_obstacles(given: Any) -> tuple[Obstacle, ...]:
    """A program's obstacles: each an `Obstacle`, or the corners (x, y) of a simple polygon."""
    try:
        return _OBSTACLES.validate_python(given)
    except ValidationError as error:
        raise InputError(f"The obstacles are not usable ({first_problem(error)}). Give a list of polygons.") from None
