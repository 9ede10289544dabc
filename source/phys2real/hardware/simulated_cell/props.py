"""Things that a rehearsal can stand on the simulated table, of which the controller is not told."""

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.task.obstacles import Obstacle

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
