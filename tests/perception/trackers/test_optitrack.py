"""Packets recorded from a real Motive (mje-nz/python_natnet, BSD-3-Clause), replayed on loopback."""

import re
import socket
import struct
import time
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from phys2real.core.stops import Stop
from phys2real.geometry.transforms import transform
from phys2real.hardware.cell import Limits
from phys2real.hardware.monitors import PoseMonitor
from phys2real.perception.calibration.locator import Locator
from phys2real.perception.cell_layout import OptiTrackSettings
from phys2real.perception.trackers.optitrack import OptiTrack

LOOPBACK = "127.0.0.1"


class Motive:
    """Answers a greeting with the recorded server's description, changed only in where it streams."""

    def __init__(self, folder, port, is_multicast):
        info = (folder / "serverinfo_packet_v3.bin").read_bytes()
        self.info, self.group = info[:-7] + struct.pack("<H?", port, is_multicast) + info[-4:], (info[-4:], port)
        self.is_multicast = is_multicast
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.bind((LOOPBACK, 0))
        self.socket.settimeout(10)
        self.socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(LOOPBACK))
        self.socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0)

    def connect(self, body=2):
        tracker = OptiTrack(
            OptiTrackSettings(server=LOOPBACK, body=body, command_port=self.socket.getsockname()[1]), ["block"]
        )
        assert "does not answer" in tracker.hint("block")
        self.greet(tracker)
        return tracker

    def greet(self, tracker):
        tracker.poll()
        greeting, self.client = self.socket.recvfrom(1000)
        assert greeting[:2] == b"\0\0"
        self.socket.sendto(self.info, self.client)
        assert not tracker.poll()

    def send(self, packet):
        self.socket.sendto(
            packet, (socket.inet_ntoa(self.group[0]), self.group[1]) if self.is_multicast else self.client
        )


@pytest.fixture(params=[False, True], ids=["unicast", "multicast"])
def motive(request, real_data, free_port):
    server = Motive(real_data / "natnet", free_port, request.param)
    with server.socket:
        yield server


@pytest.fixture(scope="module")
def frames(real_data):
    capture, offset, payloads = (real_data / "natnet/traffic.pcapng").read_bytes(), 0, []
    while offset < len(capture):
        kind, length = struct.unpack_from("<II", capture, offset)
        if kind == 6:  # a packet: 28 bytes of block, then 42 of Ethernet, IP and UDP
            payloads.append(capture[offset + 70 : offset + 28 + struct.unpack_from("<I", capture, offset + 20)[0]])
        offset += length
    return [payload for payload in payloads if payload[:2] == b"\7\0"]


def test_the_capture_gives_the_vendors_poses(motive, frames, real_data):
    decoded = (real_data / "natnet/SampleClient_output.txt").read_text()
    expected = re.findall(r"FrameID : (\d+).*?qw\s+([-\d.\t]+)", decoded, re.DOTALL)
    by_number, tracker = {struct.unpack_from("<I", frame, 4)[0]: frame for frame in frames}, motive.connect()
    assert len(expected) > 240
    for number, numbers in expected:
        motive.send(by_number[int(number)])
        marker, vendor = tracker.poll()["block"].tracker_from_marker, np.array(numbers.split(), dtype=float)
        quaternion = Rotation.from_matrix(marker[:3, :3]).as_quat()
        assert [*marker[:3, 3], *quaternion * np.sign(quaternion @ vendor[3:])] == pytest.approx(vendor, abs=0.00501)
    tracker.close()


def test_a_backlog_gives_its_newest_frame_and_damaged_packets_are_passed_over(motive, frames):
    tracker = motive.connect()
    motive.send(frames[80])
    newest = tracker.poll()["block"].tracker_from_marker
    motive.send(frames[0])
    assert not tracker.poll()
    for frame in frames[1:70]:  # as after a restart
        motive.send(frame)
    assert not np.array_equal(tracker.poll()["block"].tracker_from_marker, newest)

    for frame in frames[70:81]:
        motive.send(frame)
    assert np.array_equal(tracker.poll()["block"].tracker_from_marker, newest)
    for length in range(len(frames[81])):
        cut = frames[81][:length]
        for packet in (cut, cut[:2] + struct.pack("<H", max(length - 4, 0)) + cut[4:]):
            motive.send(packet)
            assert not tracker.poll() or length >= len(frames[81]) - 4  # the last four bytes are padding
    motive.send(frames[82])
    motive.send(b"\7\0\x10\0" + b"\xff" * 16)
    assert tracker.poll()["block"].tracker_from_marker is not None
    tracker.close()


def test_silence_a_paused_take_and_a_lost_body_each_end_in_a_stop_and_then_recover(motive, frames, monkeypatch):
    tracker = motive.connect()
    motive.send(frames[0])
    on_table = transform((0.5, 0, 0)) @ np.linalg.inv(tracker.poll()["block"].tracker_from_marker)
    watch = PoseMonitor("block", tracker, Locator(on_table, np.eye(4), 0.0), Limits())

    def check(now, packet=None):
        if packet:
            motive.send(packet)
        watch.update(now, tracker.poll())
        return watch.check(now)

    assert check(0.0, frames[1]) == pytest.approx((0.5, 0, 0), abs=0.01)
    with pytest.raises(Stop, match="stale_pose"):
        check(0.2, frames[1])
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 0.6)
    monkeypatch.setattr("phys2real.perception.trackers.optitrack.time", later)
    with pytest.raises(Stop, match="stale_pose"):
        check(0.8)
    while motive.socket.recv(1000)[:2] != b"\0\0":  # it greets a silent server anew, as one that restarted needs
        pass
    assert check(1.0, frames[2]) == pytest.approx((0.5, 0, 0), abs=0.01)

    # Its flags follow the body's id, position, quaternion and error.
    flags = frames[3].index(struct.pack("<II", 1, 2)) + 8 + 32
    assert frames[3][flags] == 1
    with pytest.raises(Stop, match="untracked"):
        check(1.2, frames[3][:flags] + b"\0" + frames[3][flags + 1 :])
    tracker.close()


def test_a_wrong_body_is_named_and_an_occluded_marker_does_not_lose_its_body(motive, real_data):
    packet = (real_data / "natnet/mocapframe_packet_occluded_v3.bin").read_bytes()
    for body in (2, 7):
        tracker = motive.connect(body)
        motive.send(packet)
        assert (tracker.poll()["block"].tracker_from_marker is not None) == (body == 7)
        assert ("bodies [7], not 2" in tracker.hint("block")) == (body == 2)
        tracker.close()


def test_each_object_gets_the_body_with_its_number(motive, frames):
    port = motive.socket.getsockname()[1]
    settings = OptiTrackSettings(server=LOOPBACK, ids={"mug": 5, "box": 2}, command_port=port)
    tracker = OptiTrack(settings, ["mug", "box"])
    motive.greet(tracker)
    motive.send(frames[0])
    assert {name: each.tracker_from_marker is not None for name, each in tracker.poll().items()} == {
        "mug": False,
        "box": True,
    }
    assert "not 5. Correct tracker.ids" in tracker.hint("mug")
    tracker.close()
