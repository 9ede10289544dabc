"""The cell file. `cell.example.toml` explains every field."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import shapely
from pydantic import Field, NonNegativeInt, ValidationError, field_validator, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record, first_problem, read_toml, remedy_for, warn_of_doubts
from phys2real.core.plugins import is_import_path
from phys2real.objects import hand
from phys2real.objects.model import Point, PushObject, Vector3
from phys2real.objects.pusher import LEAST_RADIUS, TIP_CLEARANCE, Pusher, PusherKind
from phys2real.task.obstacles import Obstacle, Obstacles, read_obstacles, tallest
from phys2real.task.table_top import TablePolygon, largest_piece, read_table
from phys2real.task.workspace import FARTHEST_REACH, Workspace

EXAMPLE_CELL = Path(__file__).with_name("cell.example.toml")
OVERHEAD_CLEARANCE = 0.04
"""The rod's tip passes this far above the object, and above the obstacles on its way to the start [m]."""
MAX_ROD_RADIUS = 0.05
"""No cell has a thicker rod than this [m]."""
CAMERA_CLEARANCE = 0.006
"""The tip's clearance with a depth camera, unless the cell states one [m]. A table's plane from depth is less exact."""
PAYLOAD_TOLERANCE = 0.05
"""The end effector in Desk may differ from the cell's payload by this much [kg]."""
_UNITS = {
    r"table_height|clearance|radius|length|com|inner|outer|polygon|height|size": "metres",
    r"step|blind_travel|target_to_arm|pose_jump": "metres",
    r"half_angle|yaw_jump": "radians",
    r"\w+_timeout": "seconds",
    r"mass": "kilograms",
    r"speed": "metres per second",
    r"acceleration": "metres per second squared",
    r"force|scraping_force": "newtons",
    r"torque": "newton metres",
    r"stiffness|vertical_stiffness": "newtons per metre",
    r"rotational_stiffness": "newton metres per radian",
    r"rotational_damping": "newton metre seconds per radian",
    r"resolution|intrinsics": "pixels",
}

type Port = Annotated[int, Field(ge=1, le=65535)]
type Side = Annotated[int, Field(ge=1, le=16384)]
type Pixels = Annotated[float, Field(gt=0, le=1e5)]
TagFamily = Literal["tag36h11", "tag25h9", "tag16h5", "tagStandard41h12"]
_TRACKER_WORDS = {
    word.lower(): word for word in ("udp", "optitrack", "apriltag", "depth", "realsense", *get_args(TagFamily))
}


class Rod(Record):
    """The rod on the flange [m], or the Hand in its place. Unlike a task's `Pusher`, it has no default size."""

    kind: PusherKind = "rod"
    radius: float = Field(ge=LEAST_RADIUS, le=MAX_ROD_RADIUS)
    length: float = Field(ge=0.03, le=0.4)

    @model_validator(mode="after")
    def _has_the_length_of_its_kind(self) -> "Rod":
        if self.kind == "hand" and self.length != hand.LENGTH:
            raise ValueError('for the Hand, give [pusher] with kind = "hand" in place of [rod]')
        return self

    def moments_of_inertia(self, mass: float) -> Vector3:
        """Rough moments [kg m²] along the flange's axes, of a payload of this mass [kg] and the pusher's shape."""
        if self.kind == "hand":
            x, y, z = (moment * mass / hand.MASS for moment in hand.MOMENTS_OF_INERTIA)
            return x, y, z
        across = mass * self.length**2 / 12
        return across, across, across / 2


class Payload(Record):
    """All that is on the flange: its mass [kg], and its centre of mass in the flange's frame [m]."""

    mass: float = Field(gt=0, le=3.0)
    com: Vector3

    @model_validator(mode="after")
    def _is_near_the_flange(self) -> "Payload":
        if math.hypot(*self.com) > 0.3:
            raise ValueError("com must be within 0.3 m of the flange; give it in metres")
        return self


HAND = Rod(kind="hand", radius=hand.RADIUS, length=hand.LENGTH)
HAND_PAYLOAD = Payload(mass=hand.MASS, com=hand.COM)


class CellWorkspace(Workspace):
    """A workspace whose defaults keep a real arm's joints away from their limits."""

    inner: float = Field(0.33, gt=0, le=FARTHEST_REACH)
    outer: float = Field(0.76, gt=0, le=FARTHEST_REACH)
    half_angle: float = Field(1.2217, gt=0, lt=math.pi / 2)


class Limits(Record):
    """The guards' thresholds. Each has a ceiling, so that millimetres or a slipped digit cannot switch a guard off."""

    step: float = Field(0.1, gt=0, le=0.1)
    speed: float = Field(0.1, ge=0.005, le=0.25)
    acceleration: float = Field(2.0, ge=0.5, le=5.0)
    force: float = Field(20.0, gt=0, le=80.0)
    scraping_force: float = Field(6.0, ge=1.0, le=80.0)
    blind_travel: float = Field(0.06, ge=0.02, le=0.2)
    target_to_arm: float = Field(0.02, ge=0.005, le=0.05)
    pose_timeout: float = Field(0.15, ge=0.02, le=0.5)
    pose_jump: float = Field(0.02, gt=0, le=0.1)
    yaw_jump: float = Field(0.25, gt=0, le=1.0)
    policy_timeout: float = Field(0.15, ge=0.02, le=0.5)


class Collision(Record):
    """The thresholds of the arm's own reflexes [N, N m]."""

    force: float = Field(30.0, gt=0, le=100.0)
    torque: float = Field(20.0, gt=0, le=87.0)


class ArmSettings(Record):
    """The impedance controller's gains [N/m, N m/rad, N m s/rad], and whether it insists on a real-time kernel."""

    stiffness: float = Field(2000.0, ge=500.0, le=3000.0)
    vertical_stiffness: float = Field(3000.0, ge=500.0, le=4000.0)
    rotational_stiffness: float = Field(100.0, ge=20.0, le=300.0)
    rotational_damping: float = Field(7.0, ge=2.0, le=35.0)
    require_realtime: bool = True


class UdpSettings(Record):
    """Where to listen for a tracker that sends JSON messages."""

    kind: Literal["udp"] = "udp"
    address: str = Field("127.0.0.1", min_length=1)
    port: Port = 5005


class OptiTrackSettings(Record):
    """Motive's address, and the streaming ID of the object's rigid body."""

    kind: Literal["optitrack"] = "optitrack"
    server: str = Field(min_length=1)
    body: NonNegativeInt
    command_port: Port = 1510


class TagSettings(Record):
    """An AprilTag on the object, and the camera that sees it."""

    kind: Literal["apriltag"] = "apriltag"
    family: TagFamily = "tag36h11"
    tag: NonNegativeInt
    size: float = Field(ge=0.01, le=0.3)
    camera: NonNegativeInt | str
    resolution: tuple[Side, Side] = (1280, 720)
    intrinsics: tuple[Pixels, Pixels, Pixels, Pixels] | None = None
    distortion: tuple[Annotated[float, Field(ge=-1e4, le=1e4)], ...] = ()

    @model_validator(mode="after")
    def _describes_the_lens(self) -> "TagSettings":
        has_intrinsics = self.intrinsics is not None
        needs_intrinsics = self.camera != "realsense"
        if has_intrinsics != needs_intrinsics:
            raise ValueError("give intrinsics for an OpenCV camera, and none for a RealSense, which knows its own")
        if len(self.distortion) not in (0, 4, 5, 8, 12, 14):
            raise ValueError("distortion must hold 4, 5, 8, 12 or 14 numbers, as OpenCV gives them")
        return self

    def doubts(self) -> Iterator[str]:
        if self.intrinsics is not None:
            fx, fy, cx, cy = self.intrinsics
            width, height = self.resolution
            is_centred = 0.3 < cx / width < 0.7 and 0.3 < cy / height < 0.7
            if not (is_centred and all(0.2 < focal / width < 20 for focal in (fx, fy))):
                yield "tracker.intrinsics do not suit its resolution. Give fx, fy, cx and cy, in pixels."


class DepthSettings(Record):
    """A depth camera that sees the table: a RealSense at this resolution, or a user's own as module:factory."""

    kind: Literal["depth"] = "depth"
    camera: str = "realsense"
    resolution: tuple[Side, Side] = (640, 480)
    sees_obstacles: bool = True
    """Whether it looks for other things on the table, and for the table's edge, before and during a trial."""

    @field_validator("camera")
    @classmethod
    def _names_a_source(cls, camera: str) -> str:
        if camera != "realsense" and not is_import_path(camera):
            raise ValueError('give "realsense", or your own source of frames as "module:factory"')
        return camera


type TrackerSettings = Annotated[
    UdpSettings | OptiTrackSettings | TagSettings | DepthSettings, Field(discriminator="kind")
]


class Cell(Record):
    """One Franka with its rod or its Hand, its table and its tracker, in the robot's base frame."""

    table_height: float = Field(ge=-0.3, le=0.3)
    clearance: float = Field(TIP_CLEARANCE, ge=0.001, le=0.02)
    rod: Rod
    payload: Payload
    tracker: TrackerSettings
    workspace: CellWorkspace = CellWorkspace()
    table: TablePolygon = ()
    obstacles: Obstacles = ()
    limits: Limits = Limits()
    collision: Collision = Collision()
    arm: ArmSettings = ArmSettings()

    @model_validator(mode="before")
    @classmethod
    def _with_the_hand_spelt_out(cls, content: Any) -> Any:
        """A file's `[pusher] kind = "hand"` stands for the Hand's `rod`, and for its `payload` unless one is given."""
        if not isinstance(content, dict) or "pusher" not in content:
            return content
        rest = dict(content)
        pusher = rest.pop("pusher")
        if not isinstance(pusher, dict) or pusher.keys() != {"kind"} or str(pusher["kind"]).lower() != "hand":
            raise ValueError('[pusher] takes only kind = "hand"; describe a rod in [rod] and [payload]')
        if "rod" in rest:
            raise ValueError("[pusher] says that the Hand pushes, so leave out [rod] and the rod's [payload]")
        return {"rod": HAND, "payload": HAND_PAYLOAD} | rest

    @model_validator(mode="before")
    @classmethod
    def _with_the_clearance_of_its_tracker(cls, content: Any) -> Any:
        tracker = content.get("tracker") if isinstance(content, dict) else None
        kind = tracker.get("kind") if isinstance(tracker, dict) else getattr(tracker, "kind", None)
        return {"clearance": CAMERA_CLEARANCE} | content if str(kind).lower() == "depth" else content

    @field_validator("tracker", mode="before")
    @classmethod
    def _in_any_letter_case(cls, tracker: Any) -> Any:
        if not isinstance(tracker, dict):
            return tracker
        return {key: _TRACKER_WORDS.get(str(value).lower(), value) for key, value in tracker.items()}

    @model_validator(mode="after")
    def _is_consistent(self) -> "Cell":
        if self.workspace.inner >= self.workspace.outer:
            raise ValueError("workspace.inner must be less than workspace.outer")
        if any(each.height is None for each in self.obstacles):
            raise ValueError("give each obstacle its height, so that the rod can pass over it and the wrist keep clear")
        if self.limits.force > self.collision.force:
            raise ValueError("limits.force must not exceed collision.force, or a reflex would come first")
        if self.has_hand and self.payload.mass < hand.MASS - PAYLOAD_TOLERANCE:
            raise ValueError(f"the Hand alone has a mass of {hand.MASS:g} kg; leave [payload] out, or count it in")
        return self

    @property
    def has_hand(self) -> bool:
        """Whether the closed Franka Hand pushes, and not a rod."""
        return self.rod.kind == "hand"

    @property
    def has_depth_camera(self) -> bool:
        """Whether a depth camera tracks the object, with no marker."""
        return self.tracker.kind == "depth"

    @property
    def pusher(self) -> Pusher:
        """The rod or the Hand, as a task describes it."""
        return Pusher(kind=self.rod.kind, radius=self.rod.radius, length=self.rod.length)

    @property
    def pushing_height(self) -> float:
        """The z of the rod's tip while it pushes, if the table is level and as high as stated [m]."""
        return self.table_height + self.clearance

    def overhead_height(self, obj: PushObject, passed: Sequence[Obstacle] = ()) -> float:
        """The z of the rod's tip while it moves over the object and these obstacles [m]."""
        return self.table_height + max(obj.height, tallest(passed)) + OVERHEAD_CLEARANCE

    def with_table(self, table: Sequence[Point]) -> "Cell":
        """The cell, with no more of its table than is also within this polygon. An empty one changes nothing."""
        if not (table and self.table):
            return self.model_copy(update={"table": tuple(table) or self.table})
        shared = largest_piece(shapely.Polygon(self.table).intersection(shapely.Polygon(table)))
        if not shared.area:
            raise InputError("The cell's table does not overlap the task's, or the one in view. Correct its corners.")
        return self.model_copy(update={"table": read_table(shared.simplify(1e-6).exterior.coords[:-1])})

    def within(self, field_of_view: Sequence[Point]) -> "Cell":
        """The cell, with its workspace cut down to the convex polygon that a depth camera has in its picture."""
        in_view = shapely.Polygon(field_of_view)
        if in_view.covers(self.workspace.region):
            return self
        if self.workspace.polygon:
            in_view = in_view.intersection(shapely.Polygon(self.workspace.polygon))
        try:
            corners = shapely.get_coordinates(in_view)[:-1].tolist() or [(0.0, 0.0)]
            workspace = CellWorkspace(**dict(self.workspace) | {"polygon": corners})
        except ValidationError:
            raise InputError(
                "The camera sees too little of the workspace. Aim it there, and calibrate again."
            ) from None
        return self.model_copy(update={"workspace": workspace})

    def with_obstacles(self, more: Sequence[Obstacle]) -> "Cell":
        """The cell with these obstacles too."""
        return self.model_copy(update={"obstacles": read_obstacles([*dict.fromkeys([*self.obstacles, *more])])})


def read_cell(path: Path) -> Cell:
    """The cell in a TOML file."""
    if not path.exists():
        raise InputError(f"There is no cell file {path}. Copy {EXAMPLE_CELL} there and edit it, or give --cell.")
    try:
        cell = Cell.model_validate(read_toml(path, EXAMPLE_CELL))
    except ValidationError as error:
        remedy = remedy_for(error, _UNITS, EXAMPLE_CELL)
        raise InputError(f"{path} is not a usable cell file ({first_problem(error)}). {remedy}") from None
    warn_of_doubts(path, cell.tracker)
    return cell
