"""A tracker for rigid bodies of OptiTrack's Motive, over the NatNet protocol.

From NatNet 3 on, Motive says whether it streams by multicast or unicast; before that, multicast on the default group is
assumed. Damaged packets are skipped, and a Motive that restarts is found again.

The natnet package decodes the packets. Its client is not used, because one short packet ends that client's thread, and
the pose then freezes.
"""

import math
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress

from natnet import DataFrame, NatNetClient, ServerInfo, Version
from natnet.packet_buffer import PacketBuffer

from phys2real.core.errors import InputError
from phys2real.perception.cell_layout import OptiTrackSettings
from phys2real.perception.trackers.interface import UNSEEN, Detection, FrameOrder, rigid_detection, waiting_packets

GREETING_SECONDS = 0.5
"""The period of keep-alive packets [s]. Motive drops a silent unicast client, and forgets all clients on a restart."""
_HEADER = struct.Struct("<HH")
_FRAME_NUMBER = struct.Struct("<i")
_STREAM = struct.Struct("<8xH?4s")  # after the versions: data port, whether it is multicast, and the group
_DEFAULT_STREAM = (1511, True, socket.inet_aton("239.255.42.99"))  # before NatNet 3, Motive does not say
_DAMAGED = (struct.error, ValueError, IndexError)


class OptiTrack:
    """A `Tracker` of one rigid body in Motive's stream for each of the objects with these `names`."""

    def __init__(self, settings: OptiTrackSettings, names: Sequence[str]) -> None:
        self._names = settings.names_by_id(names)
        self._settings = settings
        try:
            self._server = (socket.gethostbyname(settings.server), settings.command_port)
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
                route.connect(self._server)
                self._local = route.getsockname()[0]
        except (OSError, UnicodeError, TypeError) as error:
            raise InputError(
                f"Cannot reach Motive at {settings.server!r} ({error}). Check tracker.server and the network."
            ) from None
        self._command_socket = _bound(self._local, 0)
        self._sockets = [self._command_socket]
        self._version: Version | None = None
        self._stream: tuple[int, bool, bytes] | None = None
        self._order = FrameOrder()
        self._bodies: list[int] | None = None
        self._greeted_at = -math.inf
        self._heard_at = -math.inf

    def poll(self) -> dict[str, Detection]:
        self._greet()
        packets = [received for source in self._sockets for received in waiting_packets(source)]
        server_address, _ = self._server
        frames = []
        for packet, sender in packets:
            with suppress(*_DAMAGED):
                kind, length = _HEADER.unpack_from(packet)
                payload = packet[_HEADER.size :]
                if sender != server_address or length != len(payload):
                    continue
                if kind == NatNetClient.NAT_SERVERINFO:
                    self._subscribe(PacketBuffer(payload))
                elif kind == NatNetClient.NAT_FRAMEOFDATA and self._version is not None:
                    self._heard_at = time.monotonic()
                    if self._order.is_new(*_FRAME_NUMBER.unpack_from(payload)):  # a paused take repeats its frame
                        frames.append(payload)
        for payload in reversed(frames):
            with suppress(*_DAMAGED):
                return self._detections(DataFrame.read_from_buffer(PacketBuffer(payload), self._version))
        return {}

    def hint(self, name: str) -> str:
        if self._version is None:
            return f"Motive does not answer at {self._settings.server}. Turn its streaming on, and check the firewall."
        if self._bodies is None:
            return f"Motive (NatNet {self._version}) sends no readable frames. Check that it is live, and the firewall."
        body = next(body for body, each in self._names.items() if each == name)
        if body not in self._bodies:
            key = "ids" if self._settings.ids else "body"
            return f"Motive streams the rigid bodies {self._bodies}, not {body}. Correct tracker.{key}."
        return "Check that Motive is live, and that its cameras see the markers."

    def close(self) -> None:
        for source in self._sockets:
            source.close()

    def _greet(self) -> None:
        now = time.monotonic()
        if now - self._greeted_at < GREETING_SECONDS:
            return
        self._greeted_at = now
        is_streaming = now - self._heard_at < GREETING_SECONDS
        kind = NatNetClient.NAT_KEEPALIVE if is_streaming else NatNetClient.NAT_CONNECT
        payload = b"\0" if is_streaming else b"Ping\0"
        with suppress(OSError):  # a pulled cable shows as silence
            self._command_socket.sendto(_HEADER.pack(kind, len(payload)) + payload, self._server)

    def _subscribe(self, buffer: PacketBuffer) -> None:
        version = ServerInfo.read_from_buffer(buffer, None).nat_net_protocol_version
        stream = buffer.read(_STREAM) if version >= Version(3) else _DEFAULT_STREAM
        port, is_multicast, group = stream
        self._version = version
        if is_multicast and stream != self._stream:
            data_socket = _bound(socket.inet_ntoa(group), port)
            self._sockets.append(data_socket)
            data_socket.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group + socket.inet_aton(self._local))
        self._stream = stream

    def _detections(self, frame: DataFrame) -> dict[str, Detection]:
        self._bodies = [body.id_num for body in frame.rigid_bodies]
        detections = dict.fromkeys(self._names.values(), UNSEEN)
        for body in frame.rigid_bodies:
            # A body that Motive has lost still carries its last pose.
            if body.id_num in self._names and body.tracking_valid is not False:
                detections[self._names[body.id_num]] = rigid_detection(body.pos, body.rot)
        return detections


def _bound(address: str, port: int) -> socket.socket:
    bound = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # other programs may listen to the same stream
    bound.bind((address, port))
    bound.setblocking(False)
    return bound
