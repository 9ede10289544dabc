import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phys2real import InputError
from phys2real.perception.cell_layout import UdpSettings
from phys2real.perception.trackers.udp import UdpTracker


def test_the_newest_good_message_counts_once(udp):
    tracker, send = udp
    for frame in range(50):
        send(frame=frame, position=[frame, 0, 0], quaternion=[0, 0, math.sin(0.25), math.cos(0.25)], label="mine")
    send(frame=50, position=[1, 2])
    marker = tracker.poll()["block"].tracker_from_marker
    assert (marker[0, 3], marker[1, 0]) == pytest.approx((49, math.sin(0.5)))
    assert "position" in tracker.hint("block")
    send(frame=49, position=[0, 0, 0], quaternion=[0, 0, 0, 1])
    assert not tracker.poll()


@pytest.mark.parametrize("change", [{"position": None}, {"position": [math.inf, 0, 0]}, {"quaternion": [0, 0, 0, 0]}])
def test_numbers_that_are_no_pose_mean_unseen(udp, change):
    tracker, send = udp
    send(**{"frame": 1, "position": [0, 0, 0], "quaternion": [0, 0, 0, 1], **change})
    assert tracker.poll()["block"].tracker_from_marker is None


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary(max_size=200) | st.just(b"[" * 60000))
def test_other_bytes_are_passed_over(udp, packet):
    tracker, send = udp
    send(packet)
    assert not tracker.poll()


def test_a_taken_port_is_named(udp, free_port):
    with pytest.raises(InputError, match=f"Cannot listen .*{free_port}"):
        UdpTracker(UdpSettings(port=free_port), ["block"])


def test_two_frames_in_turn_are_not_fresh(udp):
    tracker, send = udp
    detections = []
    for frame in (7, 6, 7, 6, 100, 40):
        send(frame=frame, position=[0, 0, 0], quaternion=[0, 0, 0, 1])
        detections.append("block" in tracker.poll())
    assert detections == [True, False, False, False, True, False]
