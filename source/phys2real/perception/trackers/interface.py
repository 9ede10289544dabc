"""What every tracker reports, and the handling of packets that the network trackers share."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from socket import socket
from typing import Protocol

from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import transform

MAX_PACKETS_PER_POLL = 1000
"""One poll reads at most this many packets. A socket holds fewer, so only a flood is cut short."""
QUATERNION_TOLERANCE = 0.05
"""A reported quaternion's norm may differ from 1 by this much."""


@dataclass(frozen=True)
class Detection:
    """One measurement of one object by a tracker."""

    tracker_from_marker: Array | None
    """The marker's pose (4, 4) in the tracker's frame, or None if the tracker runs but does not see the marker."""
    age: float = 0.0
    """The time since this machine received the measurement [s]."""
    delay: float = 0.0
    """The time from its capture until this machine received it [s]; 0 if the tracker does not stamp it."""
    rays: Array | None = None
    """For an AprilTag: the rays (4, 3) through its corners in the camera frame. They are far more precise than the
    pose."""
    corners: Array | None = None
    """For an AprilTag: its corners (4, 2) in its own plane [m]."""
    confidence: float | None = None
    """For the depth tracker: the pose's confidence, from 0 to 1. Below 0.5, no pose is reported."""
    tilt: float = 0.0
    """For the depth tracker, which always reports a level pose: the object's measured tilt [rad]."""
    is_hidden: bool | None = None
    """Without a pose: True if something covers the place where the object was, and False if that place is seen to be
    empty. A tracker of markers cannot tell, and gives None."""


UNSEEN = Detection(None)
"""The measurement of a tracker that has lost the marker."""


class Tracker(Protocol):
    """A source of the poses of one or more objects, which the arm's loop polls at every tick."""

    def poll(self) -> Mapping[str, Detection]:
        """The newest measurement of each object that has one since the last call, by name. This must not block."""

    def hint(self, name: str) -> str:
        """A sentence that tells the user what to check when no pose of this object arrives."""

    def close(self) -> None:
        """Release the tracker's sockets or camera."""


def rigid_detection(position: Sequence[float], quaternion: Sequence[float]) -> Detection:
    """The measurement of a rigid body's `position` [m] and `quaternion` (x, y, z, w); `UNSEEN` if they are invalid."""
    is_finite = math.isfinite(math.hypot(*position))
    is_unit = abs(math.hypot(*quaternion) - 1) < QUATERNION_TOLERANCE
    if not (is_finite and is_unit):
        return UNSEEN
    return Detection(transform(position, Rotation.from_quat(quaternion)))


def waiting_packets(source: socket) -> Iterator[tuple[bytes, str]]:
    """Each datagram that a non-blocking socket holds, oldest first, with its sender's address."""
    for _ in range(MAX_PACKETS_PER_POLL):
        try:
            packet, (sender, _) = source.recvfrom(65535)
        except (BlockingIOError, ConnectionError):
            return
        yield packet, sender


RESTART_FRAMES = 3
"""This many rising frame numbers in a row, all below the newest, mean that the sender has restarted."""
_REMEMBERED = 64
_COUNTER_SIZES = (2**8, 2**16, 2**32)
_WRAP_MARGIN = 16
"""A counter is taken to have wrapped if that explains its jump with at most this many lost frames."""


def _frames_between(earlier: int, later: int) -> int:
    """How far a counter has advanced, allowing for its wrap. It is negative if `later` is the older one."""
    step = later - earlier
    for size in _COUNTER_SIZES:
        if max(abs(earlier), abs(later)) < size and 0 < size - abs(step) <= _WRAP_MARGIN:
            return step - size if step > 0 else step + size
    return step


class FrameOrder:
    """Tells new frames from repeated and late ones, by their frame numbers.

    An 8, 16 or 32-bit counter may wrap, and the sender may restart. A number that is among the last 64 never counts as
    new, so a frozen sender cannot pass for a live one.
    """

    def __init__(self) -> None:
        self._newest: int | None = None
        self._recent: deque[int] = deque(maxlen=_REMEMBERED)
        self._rising_below: list[int] = []

    def is_new(self, frame: int) -> bool:
        """Whether this frame is newer than all that were accepted so far. Call it for every frame that arrives."""
        is_repeat = frame in self._recent
        self._recent.append(frame)
        if is_repeat or frame == self._newest:
            return False
        if self._newest is not None and _frames_between(self._newest, frame) < 0:
            if self._rising_below and frame <= self._rising_below[-1]:
                self._rising_below.clear()
            self._rising_below.append(frame)
            if len(self._rising_below) < RESTART_FRAMES:
                return False
        self._newest = frame
        self._rising_below.clear()
        return True
