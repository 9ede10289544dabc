"""A tracker for any program that sends a marker's pose as JSON, one message in each UDP datagram.

    {"frame": 1, "position": [0.5, 0.2, 0.0], "quaternion": [0.0, 0.0, 0.0, 1.0]}

If the cell file lists `ids`, each message also holds the number of its marker, such as `"id": 3`.

Anyone who can reach the port can send poses, so listen on loopback or on a private network.
"""

import socket
from collections.abc import Sequence

from pydantic import BaseModel, ValidationError

from phys2real.core.errors import InputError
from phys2real.core.files import first_problem
from phys2real.geometry.arrays import Vector3, Vector4
from phys2real.perception.cell_layout import UdpSettings
from phys2real.perception.trackers.interface import UNSEEN, Detection, FrameOrder, rigid_detection, waiting_packets


class PoseMessage(BaseModel):
    """The JSON object in one datagram. Other fields are ignored."""

    frame: int
    """A number that rises with every new measurement of this marker. Repeated and late ones are dropped by it."""
    position: Vector3 | None
    """The marker's position [m], or null while it is not seen."""
    quaternion: Vector4 | None
    """The marker's orientation as x, y, z, w, or null while it is not seen."""

    def detection(self) -> Detection:
        """The measurement that this message holds."""
        if self.position is None or self.quaternion is None:
            return UNSEEN
        return rigid_detection(self.position, self.quaternion)


class NumberedPoseMessage(PoseMessage):
    """The message in a cell that has several markers."""

    id: int
    """The marker's number in the cell file's `ids`."""


class UdpTracker:
    """A `Tracker` that listens on a UDP port for the `PoseMessage`s of the objects with these `names`."""

    def __init__(self, settings: UdpSettings, names: Sequence[str]) -> None:
        self._names = settings.names_by_id(names)
        self._message = NumberedPoseMessage if settings.ids else PoseMessage
        self._where = f"{settings.address}:{settings.port}"
        self._complaint = ""
        self._orders = {name: FrameOrder() for name in names}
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

    def poll(self) -> dict[str, Detection]:
        newest = {}
        for packet, _ in waiting_packets(self._socket):
            try:
                message = self._message.model_validate_json(packet)
            except ValidationError as error:
                self._complaint = f" The last bad message: {first_problem(error)}."
                continue
            name = self._names.get(message.id if isinstance(message, NumberedPoseMessage) else None)
            if name is not None and self._orders[name].is_new(message.frame):
                newest[name] = message
        return {name: message.detection() for name, message in newest.items()}

    def hint(self, name: str) -> str:
        number = next(number for number, each in self._names.items() if each == name)
        sends = "sends" if number is None else f'sends "id": {number}'
        advice = f"Check that one program {sends} to {self._where}, with rising frame numbers and a unit quaternion."
        return advice + self._complaint

    def close(self) -> None:
        self._socket.close()
