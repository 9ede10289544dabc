"""What a rehearsal can plant in the simulated cell.

A fault (`--fault`) is an event that must stop the arm. A flaw (`--plant`) lasts, and only makes the pushing worse. A
prop is one kind of flaw: something on the table that the controller is not told of.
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

DROPOUT_SECONDS = 0.12
"""The fault `dropout` loses the arm's states for this long [s]."""
NUDGE_DISTANCE = 0.05
NUDGE_ANGLE = 0.3
"""The flaw `nudge_at` slides and turns an object by this much [m, rad]."""
LOWERING_HEIGHT = 0.1
LOWERING_SPEED = 0.3
"""A prop that is put down during a trial appears this far above the table [m], and is lowered at this speed [m/s]."""
LOWERING_ROOM = 0.04
"""The simulator waits until the arm and the object are this far from where the prop comes down [m]."""


def _revolved(profile: list[tuple[float, float]]) -> Array:
    """The corners (n, 3) of a round body whose side has these points (radius, height) [m]."""
    angles = np.linspace(0.0, math.tau, 32, endpoint=False)
    return np.array(
        [(radius * math.cos(angle), radius * math.sin(angle), z) for radius, z in profile for angle in angles]
    )


PROP_CORNERS: dict[PropName, Array] = {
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
    """It is put down this long after the arm begins to move [s]. With None, it is there from the start."""

    @property
    def obstacle(self) -> Obstacle:
        """The smallest prism that contains the prop."""
        corners = PROP_CORNERS[self.name]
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
    "removed",
    "force",
    "jam",
    "dropout",
    "reflex",
    "button",
]
"""An event that begins once the pusher has pushed for 3 cm, and must stop the arm.

    silence, frozen, stutter    the tracker sends nothing, one frame, or two in turn   stale_pose
    stuck                       it sends one pose in fresh frames                      rod_in_object
    untracked, nan              it reports no pose, or NaN                             untracked
    jump                        the pose shifts by 6 cm                                pose_jump
    lifted                      the pose rises by 5 cm                                 implausible_pose
    removed                     someone takes the object away                          untracked
    force                       something shoves the pusher                            force
    jam                         the joints seize                                       target_to_arm
    dropout                     120 ms of the arm's states are lost                    loop_stalled
    reflex, button              the arm trips, or its stop button is pressed           reflex, user_stop

A fault of one object concerns the one that the arm touched last, or else the cell's first.
With a depth camera, `untracked` holds a hand over the object, which the camera may first report as an `intrusion`.
"""


class ActiveFault(NamedTuple):
    """The fault that is in force, if any, and the name of the object that it concerns."""

    kind: Fault | None = None
    name: str = ""

    def of(self, name: str) -> Fault | None:
        """The fault, if it concerns the object of this name."""
        return self.kind if name == self.name else None


USUAL_TABLE = ((-0.3, -1.1), (1.1, -1.1), (1.1, 1.1), (-0.3, 1.1))
"""The simulated table's corners [m], unless the cell or the task gives its own. No push can reach this edge."""
_OF_MARKERS = {"glitch", "position_noise", "yaw_noise", "offset_x", "offset_y", "marker_x", "marker_y", "marker_yaw"}
_OF_CAMERAS = {"camera_x", "camera_y", "camera_z", "camera_pitch", "depth_scale", "copies", "shiny", "plain", "frozen"}


class Flaws(Record):
    """Lasting flaws of the simulated cell, in metres, radians and seconds. None keeps what the trial draws.

    Attributes:
        blink: Every 3 s of pushing, the tracker loses the object for this long.
        glitch: Every 3 s of pushing, the tracker misplaces the object by this much along x, for 0.5 s.
        position_noise, yaw_noise: The tracker's standard deviations. Above about 1.5 mm, trials stop before they push.
        offset_x, offset_y: A calibration error in the base frame.
        marker_x, marker_y, marker_yaw: A calibration error in the object's frame.
        pose_latency: The tracker's delay.
        tracker_rate: The tracker's frame rate [Hz].
        com_x, com_y: The true centre of mass, in the object's frame.
        rod_friction, table_friction: The object's coefficients of friction against the pusher and the table.
        turn_friction: An extra torque against the object's turning [N m].
        cable: A cable pulls the object with this share of its sliding friction.
        force_bias: The arm's force estimate is off by up to this much on each axis, depending on the posture [N].
        object_mass: The object's true mass [kg].
        table_rise, table_slope_x, table_slope_y: The table is higher than the cell states, or tilted.
        joint_friction: A factor on the friction of the arm's joints.
        extra_mass: Mass on the flange that the payload omits [kg].
        start_x, start_y, start_yaw: The object's pose at the start.
        box_x, box_y: A box of 6 x 6 x 5 cm stands there. Likewise an upturned `bowl`, 16 cm wide and 8 cm high, and
            a `bottle`, 7 cm wide and 22 cm high.
        box_at: The box is put down this long after the arm starts, or as soon afterwards as there is room. Likewise
            `bowl_at` and `bottle_at`.
        take_at: The cell's last object is taken away this long after the arm starts.
        nudge_at: It is slid by 5 cm towards the middle of the table, and turned by 0.3 rad, this long after the arm
            starts.
        edge_x, edge_y: The table ends there, and the controller is not told.
        camera_x, camera_y, camera_z, camera_pitch: The depth camera has moved by this much since its calibration.
        depth_scale: A factor on every depth.
        copies: How many objects of this shape the camera sees.
        shiny, plain: The object is reflective, or has no texture.
        frozen: The camera repeats its first frame.
    """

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
    take_at: float | None = Field(None, ge=0, le=600)
    nudge_at: float | None = Field(None, ge=0, le=600)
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
        incompatible = sorted(self.model_fields_set & (_OF_MARKERS if has_depth_camera else _OF_CAMERAS))
        if incompatible:
            remedy = "is for a tracker of markers" if has_depth_camera else "needs --tracker depth"
            raise InputError(f"--plant {incompatible[0]} {remedy}. Leave it out.")

    @property
    def props(self) -> list[Prop]:
        """The planted props. A coordinate that is left out defaults to the middle of the table."""
        planted = {name: [getattr(self, f"{name}_{part}") for part in ("x", "y", "at")] for name in PROP_CORNERS}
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
        """The table's true plane, in a cell that states this height [m]."""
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
        remedy = remedy_for(error, _UNITS, "docs/robot.md")
        raise InputError(f"Cannot plant {first_problem(error)}. {remedy}") from None
