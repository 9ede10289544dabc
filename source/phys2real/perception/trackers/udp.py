"""A tracker for any program that sends the marker's pose as JSON, one message in each UDP datagram.

    {"frame": 1, "position": [0.5, 0.2, 0.0], "quaternion": [0.0, 0.0, 0.0, 1.0]}

Anyone who can reach the port can send poses, so listen on loopback or on a private network.
"""

import socket

from pydantic import BaseModel, ValidationError

from phys2real.core.errors import InputError
from phys2real.core.files import first_problem
from phys2real.geometry.arrays import Vector3, Vector4
from phys2real.perception.cell_layout import UdpSettings
from phys2real.perception.trackers.interface import UNSEEN, Detection, FrameOrder, rigid_detection, waiting_packets


class PoseMessage(BaseModel):
    """The JSON object in one datagram. Other fields are ignored."""

    frame: int
    """A number that rises with every new measurement. Repeated and late messages are dropped by it."""
    position: Vector3 | None
    """The marker's position [m], or null while it is not seen."""
    quaternion: Vector4 | None
    """The marker's orientation as x, y, z, w, or null while it is not seen."""


class UdpTracker:
    """A `Tracker` that listens for `PoseMessage`s on a UDP port."""

    def __init__(self, settings: UdpSettings) -> None:
        self._where = f"{settings.address}:{settings.port}"
        self._complaint = ""
        self._order = FrameOrder()
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        try:
            self._socket.bind((settings.address, settings.port))
        except (OSError, UnicodeError, TypeError) as error:
            self.close()
            raise InputError(
                f"Cannot listen for poses on {self._where} ({error}). "
                "Give an address of this machine and a free port under [tracker]."
            ) from None

    def poll(self) -> Detection | None:
        newest = None
        for packet, _ in waiting_packets(self._socket):
            try:
                message = PoseMessage.model_validate_json(packet)
            except ValidationError as error:
                self._complaint = f" The last bad message: {first_problem(error)}."
                continue
            if self._order.is_new(message.frame):
                newest = message
        if newest is None:
            return None
        if newest.position is None or newest.quaternion is None:
            return UNSEEN
        return rigid_detection(newest.position, newest.quaternion)

    def hint(self) -> str:
        advice = f"Check that one program sends to {self._where}, with rising frame numbers and a unit quaternion."
        return advice + self._complaint

    def close(self) -> None:
        self._socket.close()
