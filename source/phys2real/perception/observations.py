"""What a depth camera tells the arm besides the object's pose: the object's shape, and what else is on the table."""

from dataclasses import dataclass
from typing import NamedTuple

from phys2real.geometry.arrays import Point, Vector3
from phys2real.task.obstacles import Obstacle


class SeenShape(NamedTuple):
    """What a depth camera knows of an object that has no mesh. Both are polygons in the object's frame [m]."""

    outline: tuple[Point, ...]
    """Of what it has seen."""
    envelope: tuple[Point, ...]
    """Around that, and around all the hidden space in which there may be more of the object."""


@dataclass(frozen=True)
class Surroundings:
    """What a depth camera has found on the table beside the object, in the base frame [m]."""

    obstacles: tuple[Obstacle, ...]
    """Prisms that hold the things that it sees, and all the space that they hide from it."""
    things: tuple[Vector3, ...]
    """For the operator: the x and y of each thing's visible side, and its height."""
    table: tuple[Point, ...]
    """The table's top; empty if no edge is near the workspace."""
    field_of_view: tuple[Point, ...]
    """The part of the table's plane that is in the picture."""


class Disturbance(NamedTuple):
    """Something that a depth camera sees, and that is not in its `Surroundings` yet."""

    place: Point
    is_near: bool
    """Whether it has come near the arm or the object."""
