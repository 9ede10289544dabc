"""What the simulated cell can plant: faults, which each cause a stop, and flaws, which last and spoil the pushing.

Things that a rehearsal can stand on the simulated table, of which the controller is not told.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import shapely
from pydantic import Field, ValidationError

from phys2real.core.errors import InputError
from phys2real.core.files import Record, first_problem, remedy_for
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.offsets import Offset
from phys2real.perception.observations import TablePlane
from phys2real.task.surroundings import Obstacle, largest_piece

type PropName = Literal["box", "bowl", "bottle"]

LOWERING_HEIGHT = 0.1
LOWERING_SPEED = 0.3
"""A prop that is put down late appears this far above the table [m], and is lowered at this speed [m/s]."""
LOWERING_ROOM = 0.04
"""As a person would, the simulator waits until the arm and the object are this far from the prop's way down [m]."""


def _revolved(profile: list[tuple[float, float]]) -> Array:
    """The corners (n, 3) of a round body whose side has these points (radius, height) [m]."""
    angles = np.linspace(0.0, math.tau, 32, endpoint=False)
    return np.array(
        [(radius * math.cos(angle), radius * math.sin(angle), z) for radius, z in profile for angle in angles]
    )


CORNERS: dict[PropName, Array] = {
    "box": np.array(list(itertools.product((-0.03, 0.03), (-0.03, 0.03), (0.0, 0.05)))),
    "bowl": _revolved([(0.08 * math.cos(angle), 0.08 * math.sin(angle)) for angle in np.radians(range(0, 90, 11))]),
    "bottle": _revolved([(0.035, 0.0), (0.035, 0.15), (0.014, 0.22)]),
}
"""The corners (n, 3) of each convex prop [m], about the middle of its base. The bowl lies upside down."""


class Prop(NamedTuple):
    """A prop and its place in the base frame [m]."""

    name: PropName
    x: float
    y: float
    due: float | None = None
    """It is put down this long after the arm began to move [s]. With None, it is there from the start."""

    @property
    def obstacle(self) -> Obstacle:
        """The smallest prism that holds it."""
        corners = CORNERS[self.name]
        hull = shapely.multipoints(corners[:, :2] + (self.x, self.y)).convex_hull
        return Obstacle(polygon=hull.exterior.coords[:-1], height=float(corners[:, 2].max()))


Fault = Literal[
    "silence",
    "frozen",
    "stutter",
    "stuck",
    "untracked",
    "nan",
    "jump",
    "lifted",
    "force",
    "jam",
    "dropout",
    "reflex",
    "button",
]
"""An event that must stop the arm. docs/deploy.md says which stop each one causes."""
SPELL_EVERY = 3.0
"""A planted `blink` or `glitch` comes once in this many seconds of pushing."""
GLITCH_SECONDS = 0.5
"""A planted `glitch` lasts this long."""
USUAL_TABLE = ((-0.3, -1.1), (1.1, -1.1), (1.1, 1.1), (-0.3, 1.1))
"""The simulated table's corners [m], unless the cell or the task gives its own. No push can reach this edge."""
FLOOR_DEPTH = 0.75
"""The floor is this far below the table's top [m]."""
_OF_MARKERS = {"glitch", "position_noise", "yaw_noise", "offset_x", "offset_y", "marker_x", "marker_y", "marker_yaw"}
_OF_CAMERAS = {"camera_x", "camera_y", "camera_z", "camera_pitch", "depth_scale", "copies", "shiny", "plain", "frozen"}


class Flaws(Record):
    """Lasting flaws of the cell, as docs/deploy.md lists them. None leaves a value as the standard trial draws it."""

    blink: float = Field(0.0, ge=0, le=2.0)
    glitch: float = Field(0.0, ge=0, le=0.1)
    position_noise: float | None = Field(None, ge=0, le=0.01)
    yaw_noise: float | None = Field(None, ge=0, le=0.1)
    offset_x: float = Field(0.0, ge=-0.03, le=0.03)
    offset_y: float = Field(0.0, ge=-0.03, le=0.03)
    marker_x: float = Field(0.0, ge=-0.03, le=0.03)
    marker_y: float = Field(0.0, ge=-0.03, le=0.03)
    marker_yaw: float = Field(0.0, ge=-0.3, le=0.3)
    pose_latency: float | None = Field(None, ge=0, le=1.0)
    tracker_rate: float = Field(100.0, ge=1.0, le=100.0)
    com_x: float | None = Field(None, ge=-1, le=1)
    com_y: float | None = Field(None, ge=-1, le=1)
    rod_friction: float | None = Field(None, ge=0.01, le=3.0)
    table_friction: float | None = Field(None, ge=0.01, le=3.0)
    turn_friction: float = Field(0.0, ge=0, le=10.0)
    cable: float = Field(0.0, ge=0, le=0.5)
    force_bias: float = Field(0.0, ge=0, le=4.0)
    object_mass: float | None = Field(None, ge=0.01, le=20.0)
    table_rise: float = Field(0.0, ge=-0.02, le=0.02)
    table_slope_x: float = Field(0.0, ge=-0.03, le=0.03)
    table_slope_y: float = Field(0.0, ge=-0.03, le=0.03)
    joint_friction: float = Field(1.0, ge=0, le=10.0)
    extra_mass: float = Field(0.0, ge=-3.0, le=3.0)
    start_x: float | None = Field(None, ge=0, le=1)
    start_y: float | None = Field(None, ge=-1, le=1)
    start_yaw: float | None = Field(None, ge=-6.3, le=6.3)
    box_x: float | None = Field(None, ge=0, le=1)
    box_y: float | None = Field(None, ge=-1, le=1)
    box_at: float | None = Field(None, ge=0, le=600)
    bowl_x: float | None = Field(None, ge=0, le=1)
    bowl_y: float | None = Field(None, ge=-1, le=1)
    bowl_at: float | None = Field(None, ge=0, le=600)
    bottle_x: float | None = Field(None, ge=0, le=1)
    bottle_y: float | None = Field(None, ge=-1, le=1)
    bottle_at: float | None = Field(None, ge=0, le=600)
    edge_x: float | None = Field(None, ge=0.3, le=1)
    edge_y: float | None = Field(None, ge=-1, le=1)
    camera_x: float = Field(0.0, ge=-0.3, le=0.3)
    camera_y: float = Field(0.0, ge=-0.3, le=0.3)
    camera_z: float = Field(0.0, ge=-0.3, le=0.3)
    camera_pitch: float = Field(0.0, ge=-1.6, le=1.6)
    depth_scale: float = Field(1.0, ge=0.001, le=1000.0)
    copies: int = Field(1, ge=0, le=2)
    shiny: bool = False
    plain: bool = False
    frozen: bool = False

    def require_suited(self, has_depth_camera: bool) -> None:
        """Refuse flaws that this kind of tracker cannot have."""
        unsuited = sorted(self.model_fields_set & (_OF_MARKERS if has_depth_camera else _OF_CAMERAS))
        if unsuited:
            remedy = "is for a tracker of markers" if has_depth_camera else "needs --tracker depth"
            raise InputError(f"--plant {unsuited[0]} {remedy}. Leave it out.")

    @property
    def props(self) -> list[Prop]:
        """The things of which the controller is not told. A coordinate that is left out is the table's middle's."""
        planted = {name: [getattr(self, f"{name}_{part}") for part in ("x", "y", "at")] for name in CORNERS}
        return [
            Prop(name, 0.5 if x is None else x, y or 0.0, due)
            for name, (x, y, due) in planted.items()
            if (x, y, due) != (None, None, None)
        ]

    def table_top(self, stated: tuple[Point, ...]) -> tuple[Point, ...]:
        """The table's true corners [m]: the `stated` ones, cut off at the planted edges. Empty if there are neither."""
        if self.edge_x is None and self.edge_y is None:
            return stated
        far = 10.0
        edge_y = far if self.edge_y is None else self.edge_y
        kept = shapely.box(-far, -math.copysign(far, edge_y), self.edge_x or far, edge_y)
        largest = largest_piece(shapely.Polygon(stated or USUAL_TABLE).intersection(kept))
        if not largest.area:
            raise InputError("The planted edge leaves nothing of the table. Plant it within the table's polygon.")
        return tuple(shapely.orient_polygons(largest).exterior.coords[:-1])

    @property
    def offset(self) -> Offset:
        """The tracker's calibration offset."""
        return self.offset_x, self.offset_y, self.marker_x, self.marker_y, self.marker_yaw

    def table(self, stated_height: float) -> TablePlane:
        """The table as it really is, in a cell that states this height [m]."""
        return TablePlane(stated_height + self.table_rise, (self.table_slope_x, self.table_slope_y))


_UNITS = {
    r"table_slope_[xy]": "metres per metre",
    r"\w+_[xyz]|glitch|position_noise|table_rise": "metres",
    r"\w+_yaw|yaw_noise|camera_pitch": "radians",
    r"\w+_at|blink|pose_latency": "seconds",
    r"\w+_mass": "kilograms",
    r"force_bias": "newtons",
    r"turn_friction": "newton metres",
    r"tracker_rate": "hertz",
}


def parse_flaws(words: Sequence[str]) -> Flaws:
    """The flaws in words of the form NAME=VALUE, as --plant takes them."""
    given: dict[str, str] = {}
    for word in words:
        name, sign, value = word.lower().partition("=")
        name = name.strip().replace("-", "_")
        if not sign or name not in Flaws.model_fields:
            raise InputError(f"Cannot plant {word!r}. Give NAME=VALUE, with one of: {', '.join(Flaws.model_fields)}.")
        if name in given:
            raise InputError(f"--plant has {name} twice. Give it once.")
        given[name] = value.replace(",", ".")
    try:
        return Flaws.model_validate(given)
    except ValidationError as error:
        remedy = remedy_for(error, _UNITS, "docs/deploy.md")
        raise InputError(f"Cannot plant {first_problem(error)}. {remedy}") from None
