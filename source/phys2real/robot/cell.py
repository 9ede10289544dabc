"""The cell file, and whether a run can be deployed in that cell. `cell.example.toml` explains every field."""

import logging
import math
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from phys2real.errors import InputError
from phys2real.files import Record, first_problem, read_toml
from phys2real.objects.model import PushObject, Vector3
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.robot.fr3 import comfortable_reach
from phys2real.task.areas import Workspace
from phys2real.task.settings import ROD_LENGTH, ROD_RADIUS, TaskSettings

EXAMPLE_CELL = Path(__file__).with_name("cell.example.toml")
OVERHEAD_CLEARANCE = 0.04
"""Of the rod's tip above the object, when it moves over it [m]."""
_REMEDY = f"Give metres and radians, as in {EXAMPLE_CELL}."
_log = logging.getLogger(__name__)

type Port = Annotated[int, Field(ge=1, le=65535)]
TagFamily = Literal["tag36h11", "tag25h9", "tag16h5", "tagStandard41h12"]
_TRACKER_WORDS = {word.lower(): word for word in ("udp", "optitrack", "apriltag", "realsense", *get_args(TagFamily))}


class Rod(Record):
    radius: float = Field(gt=0, le=0.05)
    length: float = Field(ge=0.03, le=0.4)


class Payload(Record):
    mass: float = Field(gt=0, le=3.0)
    com: Vector3

    @model_validator(mode="after")
    def _is_near_the_flange(self) -> "Payload":
        if math.hypot(*self.com) > 0.3:
            raise ValueError("com must be within 0.3 m of the flange; give it in metres")
        return self


class CellWorkspace(Workspace):
    inner: PositiveFloat = 0.33
    outer: PositiveFloat = 0.76
    half_angle: float = Field(1.2217, gt=0, lt=math.pi / 2)


class Limits(Record):
    """Each has a ceiling, so that millimetres or a slipped digit cannot switch a guard off."""

    step: float = Field(0.1, gt=0, le=0.1)
    speed: float = Field(0.1, ge=0.005, le=0.25)
    acceleration: float = Field(2.0, ge=0.5, le=5.0)
    force: float = Field(20.0, gt=0, le=80.0)
    target_to_arm: float = Field(0.02, ge=0.005, le=0.05)
    pose_timeout: float = Field(0.15, ge=0.02, le=0.5)
    pose_jump: float = Field(0.02, gt=0, le=0.1)
    yaw_jump: float = Field(0.25, gt=0, le=1.0)
    policy_timeout: float = Field(0.15, ge=0.02, le=0.5)


class Collision(Record):
    force: float = Field(30.0, gt=0, le=100.0)
    torque: float = Field(20.0, gt=0, le=87.0)


class ArmSettings(Record):
    stiffness: float = Field(2000.0, ge=500.0, le=3000.0)
    vertical_stiffness: float = Field(3000.0, ge=500.0, le=4000.0)
    rotational_stiffness: float = Field(100.0, ge=20.0, le=300.0)
    require_realtime: bool = True


class UdpSettings(Record):
    kind: Literal["udp"] = "udp"
    address: str = Field("127.0.0.1", min_length=1)
    port: Port = 5005


class OptiTrackSettings(Record):
    kind: Literal["optitrack"] = "optitrack"
    server: str = Field(min_length=1)
    body: NonNegativeInt
    command_port: Port = 1510


class TagSettings(Record):
    kind: Literal["apriltag"] = "apriltag"
    family: TagFamily = "tag36h11"
    tag: NonNegativeInt
    size: float = Field(ge=0.01, le=0.3)
    camera: NonNegativeInt | str
    resolution: tuple[PositiveInt, PositiveInt] = (1280, 720)
    intrinsics: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    distortion: tuple[float, ...] = ()

    @model_validator(mode="after")
    def _describes_the_lens(self) -> "TagSettings":
        if (self.intrinsics is None) != (self.camera == "realsense"):
            raise ValueError("give intrinsics for an OpenCV camera, and none for a RealSense, which knows its own")
        if len(self.distortion) not in (0, 4, 5, 8, 12, 14):
            raise ValueError("distortion must hold 4, 5, 8, 12 or 14 numbers, as OpenCV gives them")
        return self


type TrackerSettings = Annotated[UdpSettings | OptiTrackSettings | TagSettings, Field(discriminator="kind")]


class Cell(Record):
    table_height: float = Field(ge=-0.3, le=0.3)
    rod: Rod
    payload: Payload
    tracker: TrackerSettings
    workspace: CellWorkspace = CellWorkspace()
    limits: Limits = Limits()
    collision: Collision = Collision()
    arm: ArmSettings = ArmSettings()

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
        if self.limits.force > self.collision.force:
            raise ValueError("limits.force must not exceed collision.force, or a reflex would come first")
        return self

    @property
    def pushing_height(self) -> float:
        """Of the rod's tip, in the base frame."""
        return self.table_height + TIP_CLEARANCE

    def overhead_height(self, obj: PushObject) -> float:
        return self.table_height + obj.height + OVERHEAD_CLEARANCE


def read_cell(path: Path) -> Cell:
    if not path.exists():
        raise InputError(f"There is no cell file {path}. Copy {EXAMPLE_CELL} there and edit it, or give --cell.")
    try:
        return Cell.model_validate(read_toml(path, _REMEDY))
    except ValidationError as error:
        raise InputError(f"{path} is not a usable cell file ({first_problem(error)}). {_REMEDY}") from None


def fit_cell(cell: Cell, obj: PushObject, trained: TaskSettings) -> Cell:
    """The cell, narrowed to the run's workspace and step; or an error that says why the run cannot work in it."""
    limits, rod, ours, theirs = cell.limits, cell.rod, cell.workspace, trained.workspace
    workspace = CellWorkspace(
        inner=max(ours.inner, theirs.inner),
        outer=min(ours.outer, theirs.outer),
        half_angle=min(ours.half_angle, theirs.half_angle),
    )
    inner, outer = comfortable_reach(cell.pushing_height + rod.length, cell.overhead_height(obj) + rod.length)
    shortest_rod = min(ROD_LENGTH - 0.005, obj.height + 0.02)
    sliding_force = 9.81 * obj.mass * trained.randomisation.table_friction[1]
    speed = trained.max_step * trained.rate

    def require(condition: bool, problem: str) -> None:
        if not condition:
            raise InputError(f"The cell does not suit this run: {problem}.")

    require(
        abs(rod.radius - ROD_RADIUS) <= 0.001,
        f"rod.radius is {rod.radius:g} m, and it was trained with {ROD_RADIUS:g} m. Fit such a rod",
    )
    require(rod.length >= shortest_rod, f"the flange would meet the object. Fit a rod of {shortest_rod:.3f} m or more")
    require(
        limits.step >= trained.max_step,
        f"its steps are {trained.max_step:g} m. Raise limits.step, or train with --max-step {limits.step:g}",
    )
    require(
        limits.speed >= speed - 1e-9,
        f"at {trained.rate:g} Hz it moves at {speed:g} m/s. Raise limits.speed, or train with a lower --rate",
    )
    require(
        limits.force >= sliding_force,
        f"{obj.name} may take {sliding_force:.0f} N to slide. Raise limits.force and collision.force",
    )
    require(
        workspace.outer - workspace.inner >= 2 * trained.goal_margin,
        f"it needs most of {theirs.describe()}, and the cell allows {ours.describe()}. Widen [workspace]",
    )
    require(
        inner <= workspace.inner and workspace.outer <= outer,
        f"with this table, rod and object the arm reaches from {math.ceil(100 * inner) / 100:g} to "
        f"{math.floor(100 * outer) / 100:g} m. Set workspace.inner and workspace.outer within that",
    )
    cuts = workspace.inner - theirs.inner, theirs.outer - workspace.outer, (theirs.half_angle - ours.half_angle) / 2
    if max(cuts) > trained.goal_margin / 2:
        _log.warning("Warning: the run expects to go %s. The cell's workspace may hinder it.", theirs.describe())
    return cell.model_copy(
        update={"workspace": workspace, "limits": limits.model_copy(update={"step": trained.max_step})}
    )
