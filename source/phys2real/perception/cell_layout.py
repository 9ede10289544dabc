"""The part of the cell file that tracking and calibration need: the table, the pusher, the workspace and the tracker.

`phys2real.hardware.cell.Cell` adds the arm's own settings. `cell.example.toml` explains every field.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, field_validator, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record
from phys2real.core.migrations import rod_as_pusher
from phys2real.core.plugins import is_import_path
from phys2real.core.text import listed
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import polar
from phys2real.objects.pusher import LEAST_CLEARANCE, TIP_CLEARANCE, Pusher
from phys2real.task.surroundings import Obstacles, TablePolygon
from phys2real.task.workspace import FARTHEST_REACH, Workspace

MAX_PUSHER_RADIUS = 0.05
"""No cell has a wider pusher than this [m]."""
CAMERA_CLEARANCE = 0.006
"""The tip's clearance with a depth camera, unless the cell states one [m]. A table's plane from depth is less exact."""
NO_RING = {"inner": 0.001, "outer": FARTHEST_REACH, "half_angle": 1.57}
"""A ring that holds all that lies in front of the base, as far as any arm reaches."""

type Port = Annotated[int, Field(ge=1, le=65535)]
type Side = Annotated[int, Field(ge=1, le=16384)]
type Pixels = Annotated[float, Field(gt=0, le=1e5)]
TagFamily = Literal["tag36h11", "tag25h9", "tag16h5", "tagStandard41h12"]
_TRACKER_WORDS = {
    word.lower(): word for word in ("udp", "optitrack", "apriltag", "depth", "realsense", *get_args(TagFamily))
}


def _require_stated_size(content: Any) -> Any:
    if isinstance(content, dict) and not {"radius", "length"} <= content.keys():
        shape = Pusher.model_validate(content).shape
        if not (shape.is_fixed or (shape.has_standard_part and content.keys() == {"kind"})):
            raise ValueError("give both its radius and its length, in metres")
    return content


def _require_plausible_radius(pusher: Pusher) -> Pusher:
    if pusher.radius > MAX_PUSHER_RADIUS:
        raise ValueError(f"its radius may be at most {MAX_PUSHER_RADIUS:g}; give it in metres")
    return pusher


type MountedPusher = Annotated[Pusher, BeforeValidator(_require_stated_size), AfterValidator(_require_plausible_radius)]
"""The pusher on an arm. A default length could drive it into the table, so only a fixed shape may omit its size."""


class CellWorkspace(Workspace):
    """A workspace whose defaults keep a Franka's joints away from their limits. With `NO_RING`, it is its polygon."""

    inner: float = Field(0.33, gt=0, le=FARTHEST_REACH)
    outer: float = Field(0.76, gt=0, le=FARTHEST_REACH)
    half_angle: float = Field(1.2217, gt=0, lt=math.pi / 2)

    @property
    def has_ring(self) -> bool:
        """Whether a ring around the base bounds it."""
        return not (self.polygon and self.bounds == tuple(NO_RING.values()))

    def describe(self) -> str:
        return super().describe() if self.has_ring else self._describe_polygon()

    def spread(self, depth: ArrayLike, side: ArrayLike) -> Array:
        """Points (..., 2) by their place in the ring, or else in the polygon's bounding box.

        `depth` runs from 0 at the near edge to 1 at the far one, and `side` from -1 on the right to 1 on the left.
        """
        depth, side = np.broadcast_arrays(depth, side)
        if self.has_ring:
            return polar(self.inner + depth * (self.outer - self.inner), side * self.half_angle)
        near, right, far, left = self.region.bounds
        return np.stack([near + depth * (far - near), (left + right + side * (left - right)) / 2], axis=-1)


class MarkerSettings(Record):
    """What the trackers of markers have in common."""

    ids: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """For several objects: the number of each one's marker, by the object's name in any letter case."""

    @field_validator("ids")
    @classmethod
    def _differ(cls, ids: dict[str, int]) -> dict[str, int]:
        if len(set(ids.values())) < len(ids):
            raise ValueError("each object needs a number of its own")
        return ids

    @property
    def only_id(self) -> int | None:
        """The marker's number in a cell that has no `ids`, or None if its tracker needs none."""
        return None

    def names_by_id(self, names: Sequence[str]) -> dict[int | None, str]:
        """These objects' names by the numbers of their markers. Raises `InputError` unless each has its own."""
        if not self.ids:
            if len(names) > 1:
                example = ", ".join(f'"{name}" = {number}' for number, name in enumerate(names, start=1))
                raise InputError(f"Each object needs its own marker. Under [tracker], give ids = {{ {example} }}.")
            return {self.only_id: names[0]} if names else {}
        found: dict[int | None, str] = {}
        for name in names:
            number = self.ids.get(name, self.ids.get(name.lower()))
            if number is None or number in found:
                known = listed([repr(each) for each in self.ids])
                raise InputError(f"tracker.ids has markers for {known}, and none for {name!r}. Add it there.")
            found[number] = name
        return found


class UdpSettings(MarkerSettings):
    """Where to listen for a tracker that sends JSON messages."""

    kind: Literal["udp"] = "udp"
    address: str = Field("127.0.0.1", min_length=1)
    port: Port = 5005


class OptiTrackSettings(MarkerSettings):
    """Motive's address, and the streaming ID of each object's rigid body."""

    kind: Literal["optitrack"] = "optitrack"
    server: str = Field(min_length=1)
    body: NonNegativeInt | None = None
    command_port: Port = 1510

    @model_validator(mode="after")
    def _names_a_body(self) -> "OptiTrackSettings":
        if (self.body is None) != bool(self.ids):
            raise ValueError("give either body, for one object, or ids, for several")
        return self

    @property
    def only_id(self) -> int | None:
        return self.body


class TagSettings(MarkerSettings):
    """An AprilTag on each object, and the camera that sees them. All tags have the same family and size."""

    kind: Literal["apriltag"] = "apriltag"
    family: TagFamily = "tag36h11"
    tag: NonNegativeInt | None = None
    size: float = Field(ge=0.01, le=0.3)
    camera: NonNegativeInt | str
    resolution: tuple[Side, Side] = (1280, 720)
    intrinsics: tuple[Pixels, Pixels, Pixels, Pixels] | None = None
    distortion: tuple[Annotated[float, Field(ge=-1e4, le=1e4)], ...] = ()

    @model_validator(mode="after")
    def _names_a_tag(self) -> "TagSettings":
        if (self.tag is None) != bool(self.ids):
            raise ValueError("give either tag, for one object, or ids, for several")
        return self

    @property
    def only_id(self) -> int | None:
        return self.tag

    @model_validator(mode="after")
    def _describes_the_lens(self) -> "TagSettings":
        has_intrinsics = self.intrinsics is not None
        needs_intrinsics = self.camera != "realsense"
        if has_intrinsics != needs_intrinsics:
            raise ValueError("give intrinsics for an OpenCV camera, and none for a RealSense, which knows its own")
        if len(self.distortion) not in (0, 4, 5, 8, 12, 14):
            raise ValueError("distortion must hold 4, 5, 8, 12 or 14 numbers, as OpenCV gives them")
        return self

    def plausibility_warnings(self) -> Iterator[str]:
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


class CellLayout(Record):
    """The geometry of a cell, in the robot's base frame [m], and its tracker."""

    table_height: float = Field(ge=-0.3, le=0.3)
    clearance: float = Field(TIP_CLEARANCE, ge=LEAST_CLEARANCE, le=0.02)
    pusher: MountedPusher
    tracker: TrackerSettings
    workspace: CellWorkspace = CellWorkspace()
    table: TablePolygon = ()
    obstacles: Obstacles = ()

    @model_validator(mode="before")
    @classmethod
    def _from_any_format(cls, content: Any) -> Any:
        return rod_as_pusher(content)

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

    @property
    def has_hand(self) -> bool:
        """Whether the Franka Hand is on the arm, which then knows its mass and reports its fingers."""
        return self.pusher.kind == "hand"

    @property
    def has_depth_camera(self) -> bool:
        """Whether a depth camera tracks the object, with no marker."""
        return self.tracker.kind == "depth"

    @property
    def has_several_markers(self) -> bool:
        """Whether the tracker lists `ids`, so that each object has its own marker and calibration."""
        return isinstance(self.tracker, MarkerSettings) and bool(self.tracker.ids)
