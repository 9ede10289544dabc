"""The simulated tracker, as the real UDP client and the pose monitor receive it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from short_trial import STAGING

from phys2real.core.stops import Stop
from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.monitors import PoseMonitor
from phys2real.hardware.simulated_cell.faults import ActiveFault, Flaws
from phys2real.hardware.simulated_cell.sensors import FRAME_SECONDS, SimulatedMocap
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.perception.calibration.locator import Locator
from phys2real.perception.cell_layout import UdpSettings
from phys2real.perception.trackers.udp import UdpTracker

SPEED = 0.1


def physics_at(time):
    return SimpleNamespace(object_poses={"tblock": planar_transform((0.5, SPEED * time, 1.0), 0.0)})


@pytest.fixture
def track(cell, tblock):
    """Yields the time and the checked pose of each frame, for an object that slides along y. Faults begin at 0.1 s."""
    mocap = SimulatedMocap("127.0.0.1", {"tblock": tblock})
    tracker = UdpTracker(UdpSettings(port=mocap.destination[1]), ["block"])
    monitor = PoseMonitor("block", tracker, Locator.from_calibration(true_calibration(cell, tblock)), cell.limits)

    def poses(setup, seconds):
        mocap.stage(setup, physics_at(0.0))
        for time in np.arange(0.0, seconds, FRAME_SECONDS):
            fault = ActiveFault(setup.fault if time >= 0.1 else None, "tblock")
            mocap.send(time, physics_at(time), fault, is_pushing=True)
            monitor.update(time, tracker.poll())
            yield time, monitor.check(time)

    yield poses
    tracker.close()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("silence", "stale_pose"),
        ("frozen", "stale_pose"),
        ("stutter", "stale_pose"),
        ("untracked", "untracked"),
        ("nan", "untracked"),
        ("lifted", "implausible_pose"),
        ("jump", "pose_jump"),
    ],
)
def test_a_fault_of_the_tracker_is_a_stop_within_200_ms(track, fault, reason):
    times = []
    with pytest.raises(Stop, match=reason):
        times.extend(time for time, _ in track(replace(STAGING, fault=fault), seconds=0.3))
    assert times[-1] >= 0.09


def test_poses_have_the_planted_latency_offset_and_noise(track):
    setup = replace(STAGING, pose_latency=0.045, position_noise=0.001, yaw_noise=0.01, flaws=Flaws(offset_x=0.012))
    errors = np.array([np.subtract(pose, (0.5, SPEED * time, 1.0)) for time, pose in track(setup, seconds=2.5)])[5:]
    assert errors.mean(axis=0)[:2] == pytest.approx((0.012, -SPEED * 0.045), abs=0.0003)
    assert errors.std(axis=0) == pytest.approx((0.001, 0.001, 0.01), rel=0.2)


def test_a_glitch_shifts_the_pose_after_three_seconds(track):
    exact = replace(STAGING, position_noise=0.0, yaw_noise=0.0, flaws=Flaws(glitch=0.01))
    shifted = [time for time, pose in track(exact, seconds=3.6) if pose[0] > 0.505]
    assert (shifted[0], shifted[-1]) == pytest.approx((3.0, 3.5), abs=0.021)


def test_a_long_blink_stops_the_arm(track):
    with pytest.raises(Stop, match="untracked"):
        list(track(replace(STAGING, flaws=Flaws(blink=0.3)), seconds=3.3))
