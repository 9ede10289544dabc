"""Where the rod may go, and where objects start and end. Metres and radians, in the robot's base frame."""

import math
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat

from phys2real.files import Record
from phys2real.geometry.workspaces import clamp_to_workspace
from phys2real.objects.model import Point


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


type Range = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_ordered)]
type PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ordered)]
type SignedRange = Annotated[tuple[float, float], AfterValidator(_ordered)]


class Workspace(Record):
    """Where the rod may go: a sector of a ring around the robot's base, centred on +x."""

    inner: PositiveFloat = 0.28
    outer: PositiveFloat = 0.78
    half_angle: float = Field(math.radians(70), gt=0, lt=math.pi / 2)

    def contains(self, x: float, y: float, tolerance: float = 0.0) -> bool:
        """Whether the point is inside, or at most `tolerance` [m] outside."""
        reach = math.hypot(x, y)
        beside = reach * (abs(math.atan2(y, x)) - self.half_angle)
        return self.inner - tolerance <= reach <= self.outer + tolerance and beside <= tolerance

    def shrunk(self, margin: float) -> "Workspace":
        """What is left inside a border of this width [m]."""
        middle = (self.inner + self.outer) / 2
        return Workspace(
            inner=self.inner + margin, outer=self.outer - margin, half_angle=self.half_angle - margin / middle
        )

    def nearest(self, x: float, y: float) -> Point:
        """The point itself if it is inside, and else a point on the edge beside it."""
        if self.contains(x, y):
            return x, y
        x, y = clamp_to_workspace(np.array([x, y]), np.array(self.bounds)).tolist()
        return x, y

    @property
    def bounds(self) -> tuple[float, float, float]:
        """The workspace as `geometry.workspaces` takes it."""
        return self.inner, self.outer, self.half_angle

    def outline(self) -> list[Point]:
        """The edge as a polygon, for drawing."""
        bearings = [self.half_angle * step / 24 for step in range(-24, 25)]
        arcs = ((self.outer, bearings), (self.inner, bearings[::-1]))
        return [(reach * math.cos(bearing), reach * math.sin(bearing)) for reach, arc in arcs for bearing in arc]

    def describe(self) -> str:
        degrees = math.floor(math.degrees(self.half_angle) + 1e-9)
        return f"{self.inner:.2f} to {self.outer:.2f} m from the base and within {degrees}° of +x"


class Area(Record):
    """Uniform ranges from which poses are drawn. A range that is None spans all of the task's `goal_area`."""

    reach: PositiveRange | None = None
    """Distance from the robot's base."""
    bearing: SignedRange | None = None
    """Angle about the base, from +x towards +y."""
    yaw: SignedRange = (-math.pi, math.pi)

    def ranges(self, default: Workspace) -> tuple[SignedRange, SignedRange, SignedRange]:
        """The ranges of reach, bearing and yaw, with those of `default` for any that is None."""
        reach = self.reach or (default.inner, default.outer)
        bearing = self.bearing or (-default.half_angle, default.half_angle)
        return reach, bearing, self.yaw

    def contains(self, x: float, y: float, default: Workspace, tolerance: float = 1e-6) -> bool:
        """Whether a pose at this position could be drawn, give or take `tolerance` [m]."""
        (nearest, farthest), (rightmost, leftmost), _ = self.ranges(default)
        reach = math.hypot(x, y)
        bearing = math.atan2(y, x)
        beyond = max(nearest - reach, reach - farthest, reach * (rightmost - bearing), reach * (bearing - leftmost))
        return beyond <= tolerance
