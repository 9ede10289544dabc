"""What every tracker reports."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from socket import socket
from typing import Protocol

from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.robot.frames import transform

MAX_PACKETS_PER_POLL = 1000
"""More than a socket holds, so that only a flood is cut short."""


@dataclass(frozen=True)
class Sighting:
    tracker_from_marker: Array | None
    """None if the tracker runs but does not see the marker."""
    age: float = 0.0
    """Seconds since this machine received it."""
    rays: Array | None = None
    """For a tag: directions (4, 3) from the camera to its corners, which are far more certain than its pose."""
    corners: Array | None = None
    """For a tag: those corners (4, 2) in its own plane."""


UNSEEN = Sighting(None)


class Tracker(Protocol):
    def poll(self) -> Sighting | None:
        """The newest sighting since the last call, if there is one. It never waits."""

    def hint(self) -> str:
        """What to check when no pose comes."""

    def close(self) -> None: ...


def rigid_sighting(position: Sequence[float], quaternion: Sequence[float]) -> Sighting:
    """`quaternion` is x, y, z, w. Numbers that are no pose count as an unseen marker."""
    if not (math.isfinite(math.hypot(*position)) and abs(math.hypot(*quaternion) - 1) < 0.05):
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
