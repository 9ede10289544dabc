"""Everything that defines the task besides the object. Metres, radians and seconds; no torch."""

import math
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from phys2real.files import Record
from phys2real.objects.model import Point, Vector3
from phys2real.pushing.offset import NO_OFFSET, Offset

ROD_RADIUS = 0.01
ROD_LENGTH = 0.12
"""From the flange to the tip. With a rod much longer, the elbow cannot fold enough to reach 0.28 m."""
ROD_CLEARANCE = 0.003
"""Height of the tip above the table: low enough to push a spanner by its handle."""
WRIST_REACH = 0.14
"""Sideways from the rod. The rod starts this far from an object that is tall enough to meet the wrist."""
MAX_ROD_SPEED = 0.10
SUCCESS_TOLERANCE = (0.03, math.radians(20))
TIGHT_TOLERANCE = (0.01, math.radians(5))


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


type Range = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_ordered)]
type PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ordered)]


class Workspace(Record):
    """Where the rod may go: a sector of a ring around the robot's base, centred on +x."""

    inner: PositiveFloat = 0.28
    outer: PositiveFloat = 0.78
    half_angle: float = Field(math.radians(70), gt=0, lt=math.pi / 2)

    def contains(self, x: float, y: float, tolerance: float = 0.0) -> bool:
        reach = math.hypot(x, y)
        beside = reach * (abs(math.atan2(y, x)) - self.half_angle)
        return self.inner - tolerance <= reach <= self.outer + tolerance and beside <= tolerance

    def shrunk(self, margin: float) -> "Workspace":
        middle = (self.inner + self.outer) / 2
        return Workspace(
            inner=self.inner + margin, outer=self.outer - margin, half_angle=self.half_angle - margin / middle
        )

    def outline(self) -> list[tuple[float, float]]:
        bearings = [self.half_angle * step / 24 for step in range(-24, 25)]
        arcs = ((self.outer, bearings), (self.inner, bearings[::-1]))
        return [(reach * math.cos(bearing), reach * math.sin(bearing)) for reach, arc in arcs for bearing in arc]

    def describe(self) -> str:
        degrees = math.floor(math.degrees(self.half_angle) + 1e-9)
        return f"{self.inner:.2f} to {self.outer:.2f} m from the base and within {degrees}° of +x"


class Randomisation(Record):
    """Uniform ranges, drawn for each environment at every reset."""

    mass_scale: PositiveRange = (0.8, 1.2)
    table_friction: PositiveRange = (0.3, 0.7)
    rod_friction: Range = (0.2, 0.8)
    support_scale: PositiveRange = (0.7, 1.4)
    """Radius of the planar engine's limit surface, in radii of gyration of the object."""
    position_noise: Range = (0.0, 0.001)
    """Standard deviation of the tracked position."""
    yaw_noise: Range = (0.0, math.radians(0.6))
    pose_latency: Range = (0.0, 0.04)
    """Age of the tracked pose."""
    command_latency: Range = (0.0, 0.05)
    """Time before the arm acts on a target."""
    tracking_lag: PositiveRange = (0.01, 0.07)
    """Time constant with which the rod follows its set point."""
    offset: tuple[Offset, Offset] = (NO_OFFSET, NO_OFFSET)
    """The tracker's calibration offset: the lower bounds of its parts, then the upper ones."""

    @property
    def has_offset(self) -> bool:
        return any(map(any, self.offset))


class Situation(Record):
    """How an episode begins, in the robot's base frame."""

    start: Vector3
    goal: Vector3
    rod: Point


class Focus(Record):
    """What a share of the training episodes is drawn near, as a twin measured it."""

    com: tuple[Point, ...] = ()
    """A convex polygon, in the object's frame."""
    situations: tuple[Situation, ...] = ()


class TaskSettings(Record):
    rate: float = Field(2.5, ge=0.5, le=20.0)
    """Control rate [Hz]."""
    max_step: float = Field(0.04, ge=0.002, le=0.1)
    """Farthest that a target may be from the rod."""
    window: int = Field(24, ge=1, le=256)
    """Control steps of history that the students see."""
    workspace: Workspace = Workspace()
    goal_margin: PositiveFloat = 0.12
    """Starts and goals keep this far inside the workspace, so that the rod can get around the object."""
    randomisation: Randomisation = Randomisation()
    correction: Offset = NO_OFFSET
    """The calibration offset that the run takes off every tracked pose."""
    focus: Focus = Focus()

    @model_validator(mode="after")
    def _is_feasible(self) -> "TaskSettings":
        if self.max_step * self.rate > MAX_ROD_SPEED * (1 + 1e-9):
            raise ValueError(
                f"steps of {self.max_step:g} m at {self.rate:g} Hz exceed the rod's {MAX_ROD_SPEED:g} m/s; "
                f"lower the rate, or the step to {MAX_ROD_SPEED / self.rate:.3g} m"
            )
        if max(self.randomisation.pose_latency + self.randomisation.command_latency) > self.period:
            raise ValueError("a latency may be at most one control period")
        if 2 * self.goal_margin >= self.workspace.outer - self.workspace.inner:
            raise ValueError("goal_margin leaves no room in the workspace")
        return self

    @property
    def period(self) -> float:
        return 1 / self.rate

    @property
    def goal_area(self) -> Workspace:
        return self.workspace.shrunk(self.goal_margin)

    @property
    def stride(self) -> float:
        """The step size relative to the 4 cm at which rewards and the discount were tuned."""
        return self.max_step / 0.04

    @property
    def episode_steps(self) -> int:
        """Length of a training episode: enough for 2.4 m of rod travel."""
        return round(2.4 / self.max_step)
