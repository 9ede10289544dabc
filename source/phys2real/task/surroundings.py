"""The table and the obstacles on it, as polygons in the robot's base frame [m].

An object falls once its centre of mass leaves the table's top. Neither the object nor the arm may touch an obstacle.
Both apply in trials only: training uses an endless table, and draws its own obstacles (see `task.environments`).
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
"""A table that reaches farther from the base than this is assumed to be given in the wrong unit [m]."""
MAX_OBSTACLES = 32
MAX_OBSTACLE_CORNERS = 64
USUAL_HEIGHT = 0.05
"""The height assumed for an obstacle that has none [m]. `deploy` requires real heights."""
GREATEST_HEIGHT = 2.5
HEIGHT_MARGIN = 0.01
"""Every obstacle counts as this much taller, to allow for the arm's errors in height and tilt [m]."""
FOREARM_CLEARANCE = 0.04
"""While a Franka pushes, all of the arm beyond the wrist is at least this far above the flange [m]."""


def read_table(corners: Any) -> tuple[Point, ...]:
    """Check a user's corners (x, y) of the table's top, and return them anticlockwise.

    The polygon need not be convex. An empty list means an endless table, and gives an empty tuple.

    Raises:
        InputError: The corners are not a simple polygon in metres.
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
    """Return the largest connected part of an area, or an empty polygon if the area is empty."""
    return max(shapely.get_parts(area), key=lambda piece: piece.area, default=shapely.Polygon())


def _checked_table(corners: Any) -> tuple[Point, ...]:
    try:
        return read_table(corners)
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None


type TablePolygon = Annotated[tuple[Point, ...], BeforeValidator(_checked_table)]
"""The result of `read_table`, as the type of a record's field. The empty tuple is an endless table."""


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
    """An upright prism on the table. Wherever an obstacle is expected, a bare list of corners is accepted too."""

    polygon: Annotated[tuple[Point, ...], BeforeValidator(_checked_polygon)]
    """Its 3 to 64 corners (x, y) in the base frame [m]. They are stored anticlockwise, and need not be convex."""
    height: Annotated[float, AfterValidator(_checked_height)] | None = None
    """Its height above the table [m]."""

    @model_validator(mode="before")
    @classmethod
    def _from_corners_alone(cls, content: Any) -> Any:
        if isinstance(content, dict):
            return {str(key).lower(): value for key, value in content.items()}
        return content if isinstance(content, cls) else {"polygon": content}

    @property
    def top(self) -> float:
        """Its height, or `USUAL_HEIGHT` if that is not given [m]."""
        return self.height or USUAL_HEIGHT

    def overhang(self, pusher: Pusher) -> float:
        """Return how far the wrist or the Hand's palm sticks out beyond the pusher, below this obstacle's top [m]."""
        return max(pusher.reach(self.top + HEIGHT_MARGIN) - pusher.radius, 0.0)

    def keep_out(self, pusher: Pusher) -> tuple[Point, ...]:
        """Return the polygon that the pusher must stay out of: the obstacle's own, grown by the `overhang`.

        If the obstacle is too tall to reach over, the polygon also covers everything behind it as seen from the base.
        """
        if not (overhang := self.overhang(pusher)):
            return self.polygon
        grown = shapely.Polygon(self.polygon).buffer(overhang, join_style="mitre", mitre_limit=1.1)
        if reaches_forearm(self, pusher):
            beyond_reach = 2.5  # metres
            corners = shapely.get_coordinates(grown)
            far = corners * np.maximum(beyond_reach / length(corners), 1.0)[:, None]
            grown = shapely.multipoints(np.vstack([corners, far])).convex_hull
        return tuple(shapely.orient_polygons(grown).exterior.coords[:-1])


def reaches_forearm(obstacle: Obstacle, pusher: Pusher) -> bool:
    """Return whether the obstacle is too tall for an arm with this pusher to reach over."""
    return obstacle.top + HEIGHT_MARGIN > pusher.length + FOREARM_CLEARANCE


def tallest(obstacles: Sequence[Obstacle]) -> float:
    """Return the height of the tallest obstacle [m], or zero if there is none."""
    return max((each.top for each in obstacles), default=0.0)


def _is_a_list(given: Any) -> Any:
    if given is None or isinstance(given, dict | Obstacle):
        raise ValueError("they must be a list; in a TOML file, head each one with [[obstacles]]")
    return given


type Obstacles = Annotated[tuple[Obstacle, ...], Field(max_length=MAX_OBSTACLES), BeforeValidator(_is_a_list)]
type Layout = Sequence[Obstacle]
"""The obstacles in one environment."""
_OBSTACLES: TypeAdapter[tuple[Obstacle, ...]] = TypeAdapter(Obstacles)


def read_obstacles(given: Any) -> tuple[Obstacle, ...]:
    """Check a program's list of obstacles. Each is an `Obstacle`, or the corners (x, y) of a simple polygon."""
    try:
        return _OBSTACLES.validate_python(given)
    except ValidationError as error:
        raise InputError(f"The obstacles are not usable ({first_problem(error)}). Give a list of polygons.") from None


class Surroundings(Record):
    """The table and the obstacles of a trial. By default the table is endless and empty."""

    obstacles: Obstacles = ()
    table: TablePolygon = ()
