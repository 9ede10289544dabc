"""What every tracker reports.

Telling a tracker's new frames from repeated and late ones, by their numbers.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from socket import socket
from typing import Protocol

from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import transform

MAX_PACKETS_PER_POLL = 1000
"""A poll reads at most this many packets: more than a socket holds, so that only a flood is cut short."""
QUATERNION_TOLERANCE = 0.05
"""A quaternion's length may differ from 1 by this much."""


@dataclass(frozen=True)
class Sighting:
    """One report of a tracker."""

    tracker_from_marker: Array | None
    """The marker's pose (4, 4), or None if the tracker runs but does not see it."""
    age: float = 0.0
    """Seconds since this machine received it."""
    delay: float = 0.0
    """Seconds from its capture until this machine received it, if the tracker can tell."""
    rays: Array | None = None
    """For a tag: directions (4, 3) from the camera to its corners, which are far more certain than its pose."""
    corners: Array | None = None
    """For a tag: those corners (4, 2) in its own plane."""
    confidence: float | None = None
    """For a depth camera: how sure it is of the pose, from 0 to 1. Under one half, it gives none."""
    tilt: float = 0.0
    """For a depth camera, whose pose is always level: by how much the object leans [rad]."""


UNSEEN = Sighting(None)
"""The report of a tracker that has lost the marker."""


class Tracker(Protocol):
    """A source of sightings."""

    def poll(self) -> Sighting | None:
        """The newest sighting since the last call, if there is one. It never waits."""

    def hint(self) -> str:
        """What to check when no pose comes."""

    def close(self) -> None:
        """Release its sockets or its camera."""


def rigid_sighting(position: Sequence[float], quaternion: Sequence[float]) -> Sighting:
    """The sighting of a rigid body, whose `quaternion` is x, y, z, w. Numbers that are no pose give `UNSEEN`."""
    is_finite = math.isfinite(math.hypot(*position))
    is_unit = abs(math.hypot(*quaternion) - 1) < QUATERNION_TOLERANCE
    if not (is_finite and is_unit):
        return UNSEEN
    return Sighting(transform(position, Rotation.from_quat(quaternion)))


def waiting_packets(source: socket) -> Iterator[tuple[bytes, str]]:
    """Each datagram that a non-blocking socket holds, oldest first, with its sender's address."""
    for _ in range(MAX_PACKETS_PER_POLL):
        try:
            packet, (sender, _) = source.recvfrom(65535)
        except (BlockingIOError, ConnectionError):
            return
        yield packet, sender


RESTART_FRAMES = 3
"""This many rising numbers, all below the newest, mean that the tracker has started again."""
_REMEMBERED = 64
_COUNTER_SIZES = (2**8, 2**16, 2**32)
_WRAP_MARGIN = 16
"""A counter is taken to have wrapped if that explains its step with fewer lost frames than this."""


def _frames_between(earlier: int, later: int) -> int:
    """How far a counter has advanced, allowing for its wrap. It is negative if `later` is the older one."""
    step = later - earlier
    for size in _COUNTER_SIZES:
        if max(abs(earlier), abs(later)) < size and 0 < size - abs(step) <= _WRAP_MARGIN:
            return step - size if step > 0 else step + size
    return step


class FrameOrder:
    """Is shown the number of every frame that arrives, whoever sent it."""

    def __init__(self) -> None:
        self._newest: int | None = None
        self._recent: deque[int] = deque(maxlen=_REMEMBERED)
        self._rising_below: list[int] = []

    def is_new(self, frame: int) -> bool:
        """Whether this frame was measured after all those that were taken so far."""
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
