"""What passes between the policy's process and the arm's. Each request gets one reply, which may be an error."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from phys2real.estimation.belief import Belief
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import NO_OFFSET, Offset, without_offset
from phys2real.geometry.poses import Pose
from phys2real.objects.model import Point, PushObject
from phys2real.robot.calibration import Calibration
from phys2real.robot.cell import Cell
from phys2real.robot.records import Folder
from phys2real.robot.safety import Stop
from phys2real.robot.trackers.sighting import Sighting


@dataclass(frozen=True)
class Connect:
    """The first request."""

    host: str
    cell: Cell
    obj: PushObject
    calibration: Calibration | None


@dataclass(frozen=True)
class Preflight:
    """Replied to with a `Readiness`."""

    period: float


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


@dataclass(frozen=True)
class Readiness:
    checks: list[Check]
    pose: Pose | None = None
    landing: Point | None = None
    """Where the rod will come down."""

    @property
    def failure(self) -> Check | None:
        return next((check for check in self.checks if check.status == "failed"), None)


@dataclass(frozen=True)
class Recover:
    """Clear a reflex. Only an operator's word leads to this."""


@dataclass(frozen=True)
class Measure:
    """Replied to with a `Touch`."""


@dataclass(frozen=True)
class Touch:
    """The rod and the marker, averaged while both stood still."""

    robot_from_tip: Array
    sighting: Sighting


@dataclass(frozen=True)
class Push:
    """Run a trial. Until its `Trial` comes back, each `Status` must get an `Answer`."""

    folder: Folder
    number: int
    goal: Pose
    """As the tracker would report it."""
    seconds: float
    period: float
    correction: Offset = NO_OFFSET
    """The run's."""

    def corrected(self, tracked: Pose) -> Pose:
        x, y, yaw = without_offset(np.array(tracked), np.array(self.correction)).tolist()
        return x, y, yaw


@dataclass(frozen=True)
class Status:
    phase: str
    time: float
    pose: Pose
    rod: Point
    force: float
    wants_target: bool


@dataclass(frozen=True)
class Answer:
    """Without a target, it only shows that the policy's process is alive."""

    target: Point | None = None
    beliefs: tuple[Belief, Belief | None, Belief] | None = None
    """The prior, the ensemble's and the one that the policy was given."""
    stop: Stop | None = None
