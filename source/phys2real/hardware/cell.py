"""The cell file, which describes one arm with its pusher, table and tracker. `cell.example.toml` explains every key.

Letter case does not matter, but in the driver's name and options.
An unknown key, or a number outside its plausible range, is refused.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import shapely
from pydantic import Field, JsonValue, ValidationError, field_validator, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record, first_problem, read_toml, remedy_for, warn_if_implausible
from phys2real.core.plugins import is_import_path
from phys2real.geometry.arrays import Point, Vector3
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.perception.cell_layout import NO_RING, CellLayout, CellWorkspace
from phys2real.task.surroundings import Obstacle, read_obstacles, read_table, tallest
from phys2real.task.workspace import FARTHEST_REACH

EXAMPLE_CELL = Path(__file__).with_name("cell.example.toml")
FRANKA = "phys2real.hardware.franka.arm:Franka"
SIMULATED_FRANKA = "phys2real.hardware.simulated_cell.fr3:SimulatedFr3"
OVERHEAD_CLEARANCE = 0.04
"""The pusher's tip passes this far above the object, and above the obstacles on its way to the start [m]."""
PAYLOAD_TOLERANCE = 0.05
"""The end effector that an arm knows of may differ from the cell's payload by this much [kg]."""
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


class Payload(Record):
    """All that is on the flange: its mass [kg], and its centre of mass in the flange's frame [m]."""

    mass: float = Field(gt=0, le=3.0)
    com: Vector3

    @model_validator(mode="after")
    def _is_near_the_flange(self) -> "Payload":
        if math.hypot(*self.com) > 0.3:
            raise ValueError("com must be within 0.3 m of the flange; give it in metres")
        return self

    @classmethod
    def of(cls, pusher: Pusher) -> "Payload":
        """The payload of this pusher alone, at its nominal mass."""
        return cls(mass=pusher.shape.mass, com=pusher.shape.com)


CAREFUL_SPEED = 0.1
"""The default speed limit, for which the margins and the time-outs of every check are sized [m/s]."""
FASTEST = 0.25
"""The greatest speed that a cell may allow [m/s]."""


class Limits(Record):
    """The safety limits. Each has a ceiling, so that a wrong unit or a mistyped digit cannot switch a check off."""

    step: float = Field(0.1, gt=0, le=0.1)
    speed: float = Field(CAREFUL_SPEED, ge=0.005, le=FASTEST)
    acceleration: float = Field(2.0, ge=0.5, le=5.0)
    force: float = Field(20.0, gt=0, le=80.0)
    scraping_force: float = Field(6.0, ge=1.0, le=80.0)
    blind_travel: float = Field(0.06, ge=0.02, le=0.2)
    target_to_arm: float = Field(0.02, ge=0.005, le=0.05)
    pose_timeout: float = Field(0.15, ge=0.02, le=0.5)
    pose_jump: float = Field(0.02, gt=0, le=0.1)
    yaw_jump: float = Field(0.25, gt=0, le=1.0)
    policy_timeout: float = Field(0.15, ge=0.02, le=0.5)

    @property
    def is_fast(self) -> bool:
        """Whether the pusher may go faster than `CAREFUL_SPEED`."""
        return self.speed > CAREFUL_SPEED


class Collision(Record):
    """The thresholds of the arm's own reflexes [N, N m]."""

    force: float = Field(30.0, gt=0, le=100.0)
    torque: float = Field(20.0, gt=0, le=87.0)


class ArmSettings(Record):
    """The arm's driver, and its settings.

    The gains [N/m, N m/rad, N m s/rad] are for a driver that has an impedance controller, as the Franka's does.
    """

    driver: str = FRANKA
    """The `module:factory` that makes the `Arm`."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """The factory's keyword arguments."""
    simulator: str | None = None
    """The `module:factory` that makes the `SimulatedArm` for a rehearsal."""
    stiffness: float = Field(2000.0, ge=500.0, le=3000.0)
    vertical_stiffness: float = Field(3000.0, ge=500.0, le=4000.0)
    rotational_stiffness: float = Field(100.0, ge=20.0, le=300.0)
    rotational_damping: float = Field(7.0, ge=2.0, le=35.0)
    require_realtime: bool = True

    @model_validator(mode="before")
    @classmethod
    def _with_the_frankas_simulator(cls, content: Any) -> Any:
        is_franka = isinstance(content, dict) and content.get("driver", FRANKA) == FRANKA
        return {"simulator": SIMULATED_FRANKA} | content if is_franka else content

    @field_validator("driver", "simulator")
    @classmethod
    def _names_a_factory(cls, name: str | None) -> str | None:
        if name is not None and not is_import_path(name):
            raise ValueError('give it as "module:factory", such as "gantry:Gantry"')
        return name


class Cell(CellLayout):
    """One arm with its pusher, its table and its tracker, in the robot's base frame."""

    payload: Payload
    limits: Limits = Limits()
    collision: Collision = Collision()
    arm: ArmSettings = ArmSettings()

    @model_validator(mode="before")
    @classmethod
    def _with_default_payload(cls, content: Any) -> Any:
        """The Hand and the printed foot need no `payload`."""
        if not isinstance(content, dict) or "payload" in content:
            return content
        try:
            pusher = Pusher.model_validate(content.get("pusher"))
        except ValidationError:  # the field's own validation reports it
            return content
        return content | {"payload": Payload.of(pusher)} if pusher.shape.has_standard_part else content

    @model_validator(mode="before")
    @classmethod
    def _with_the_defaults_of_another_arm(cls, content: Any) -> Any:
        """The default workspace is a Franka's, and only a Franka must be told its payload."""
        arm = content.get("arm") if isinstance(content, dict) else None
        if not isinstance(arm, dict) or arm.get("driver", FRANKA) == FRANKA:
            return content
        workspace = content.get("workspace", {})
        if isinstance(workspace, dict):
            if not (workspace.get("polygon") or {"inner", "outer"} <= workspace.keys()):
                raise ValueError("under [workspace], give this arm's polygon, or its inner and outer reach")
            content = content | {"workspace": NO_RING | workspace}
        with suppress(ValidationError):  # the field's own validation reports it
            content = {"payload": Payload.of(Pusher.model_validate(content.get("pusher")))} | content
        return content

    @model_validator(mode="after")
    def _is_consistent(self) -> "Cell":
        if self.workspace.inner >= self.workspace.outer:
            raise ValueError("workspace.inner must be less than workspace.outer")
        if not self.workspace.has_ring:
            kept = self.workspace.region.area / shapely.Polygon(self.workspace.polygon).area
            if kept < 0.99:
                raise ValueError(
                    f"workspace.polygon must lie at positive x, within {FARTHEST_REACH:g} m of the origin; "
                    "have the driver shift its frame"
                )
        if any(each.height is None for each in self.obstacles):
            raise ValueError("give each obstacle its height, so that the pusher and the wrist can keep clear of it")
        if self.limits.force > self.collision.force:
            raise ValueError("limits.force must not exceed collision.force, or a reflex would come first")
        shape = self.pusher.shape
        if shape.is_fixed and self.payload.mass < shape.mass - PAYLOAD_TOLERANCE:
            raise ValueError(
                f"{shape.description} alone has a mass of {shape.mass:g} kg; leave [payload] out, or include it"
            )
        return self

    @property
    def pushing_height(self) -> float:
        """The z of the pusher's tip while it pushes, if the table is level and as high as stated [m]."""
        return self.table_height + self.clearance

    def overhead_height(self, obj: PushObject, passed: Sequence[Obstacle] = ()) -> float:
        """The z of the pusher's tip while it moves over the object and these obstacles [m]."""
        return self.table_height + max(obj.height, tallest(passed)) + OVERHEAD_CLEARANCE

    def with_table(self, table: Sequence[Point]) -> "Cell":
        """The cell, with its table cut down to this polygon of the base frame. An empty polygon changes nothing."""
        if not (table and self.table):
            return self.model_copy(update={"table": tuple(table) or self.table})
        pieces = overlap_of(self.table, table)
        if not pieces:
            raise InputError("The cell's table does not overlap the task's, or the one in view. Correct its corners.")
        return self.model_copy(update={"table": read_table(pieces[0].simplify(1e-6).exterior.coords[:-1])})

    def within_view(self, field_of_view: Sequence[Point]) -> "Cell":
        """The cell, with its workspace cut down to the polygon of the table's plane that a depth camera sees."""
        if shapely.Polygon(field_of_view).covers(self.workspace.region):
            return self
        try:
            (in_view,) = overlap_of(field_of_view, self.workspace.polygon)
            workspace = CellWorkspace(**dict(self.workspace) | {"polygon": in_view.exterior.coords[:-1]})
        except ValueError:  # the overlap is not one piece, or does not meet the ring in one piece
            raise InputError(
                "The camera sees too little of the workspace. Aim it there, and calibrate again."
            ) from None
        return self.model_copy(update={"workspace": workspace})

    def with_obstacles(self, more: Sequence[Obstacle]) -> "Cell":
        """The cell with these obstacles added."""
        return self.model_copy(update={"obstacles": read_obstacles([*dict.fromkeys([*self.obstacles, *more])])})


def overlap_of(first: Sequence[Point], second: Sequence[Point]) -> list[shapely.Polygon]:
    """The separate pieces in which two polygons overlap, largest first. An empty `second` bounds nothing."""
    overlap = shapely.Polygon(first)
    if second:
        overlap = overlap.intersection(shapely.Polygon(second))
    return sorted((piece for piece in shapely.get_parts(overlap) if piece.area), key=lambda piece: -piece.area)


def read_cell(path: Path) -> Cell:
    """The cell in a TOML file."""
    if not path.exists():
        raise InputError(f"There is no cell file {path}. Copy {EXAMPLE_CELL} there and edit it, or give --cell.")
    content = read_toml(path, EXAMPLE_CELL)
    try:
        cell = Cell.model_validate(content)
    except ValidationError as error:
        remedy = remedy_for(error, _UNITS, EXAMPLE_CELL)
        raise InputError(f"{path} is not a usable cell file ({first_problem(error)}). {remedy}") from None
    shape = cell.pusher.shape
    if shape.is_fixed and "radius" in content.get("pusher", ()):  # most likely it is left over from a rod
        raise InputError(f"{path} gives a radius for {shape.description}, whose size is fixed. Leave it out.")
    warn_if_implausible(path, cell.tracker)
    return cell
