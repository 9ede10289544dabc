"""Where objects start and end. Metres and radians, in the robot's base frame."""

import math
from typing import Annotated

from pydantic import AfterValidator, NonNegativeFloat, PositiveFloat

from phys2real.core.files import Record
from phys2real.task.workspace import Workspace


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


type Range = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_ordered)]
type PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ordered)]
type SignedRange = Annotated[tuple[float, float], AfterValidator(_ordered)]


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
        return beyond <= tolerance and (not default.polygon or default.contains(x, y, tolerance))
