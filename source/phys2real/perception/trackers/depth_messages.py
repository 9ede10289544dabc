"""What passes between the arm's process and the depth tracker's. Each request gets one reply, which may be an error."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from phys2real.geometry.arrays import Array
from phys2real.hardware.cell import Cell
from phys2real.perception.observations import Disturbance, SeenShape, Surroundings
from phys2real.perception.trackers.sighting import Sighting

if TYPE_CHECKING:  # the arm's process only passes these on, and does without their libraries
    from phys2real.perception.depth.frame import DepthCamera
    from phys2real.perception.depth.observer import Observer


@dataclass(frozen=True)
class Open:
    """Asks to start the camera. It is the first request."""

    camera: "Callable[[], DepthCamera]"
    observer: "Callable[[], Observer]"


@dataclass(frozen=True)
class Look:
    """Asks for the camera's next frame to be tracked. The reply is a `Report`."""

    postures: list[tuple[float, Array]]
    """The arm's joint angles (7,) since the last `Look`, each after its time on the frames' clock."""
    keeps_still: bool = False
    """Whether to keep a still picture of the last frames for `FetchStills`, and begin the next."""


@dataclass(frozen=True)
class Report:
    """What came of a `Look`."""

    sighting: Sighting | None
    """None if no new frame came, or no object is being followed."""
    captured_at: float
    has_still: bool
    """Whether enough frames for a still picture have come."""
    hint: str
    """What to check if no pose comes."""
    shape: SeenShape | None = None
    """That of an object that has no mesh, if it has changed enough to matter since it was last reported."""
    disturbance: Disturbance | None = None
    surroundings: Surroundings | None = None
    """All that is on the table, if it has just been surveyed again after a disturbance."""


@dataclass(frozen=True)
class Pause:
    """Asks to stop following, and to begin a still picture."""


@dataclass(frozen=True)
class Inspect:
    """Asks whether the still picture shows a table, and with a calibration the rod too, in place. The reply says so."""


@dataclass(frozen=True)
class Locate:
    """Asks to find or learn the object in the still picture. The reply is its `SeenShape`, if it has no mesh."""


@dataclass(frozen=True)
class Survey:
    """Asks what else is on the table in the still picture, and to watch for more. The reply is the `Surroundings`."""

    cell: Cell
    """As the user states it."""


@dataclass(frozen=True)
class Describe:
    """Asks for what has been learned of an object that has no mesh. The reply is a pickled `SeenObject`."""


@dataclass(frozen=True)
class FetchStills:
    """Asks for the still pictures that were kept, each with the joint angles (7,) that it was taken at, pickled."""


@dataclass(frozen=True)
class Record:
    """Asks to write frames into a new folder, or with None to stop.

    If the recording that this ends lacks frames, the reply is a line for the user that says so.
    """

    folder: Path | None
