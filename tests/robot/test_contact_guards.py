import numpy as np
import pytest

from phys2real.objects.pusher import Pusher
from phys2real.robot.contact_guards import BlindPushGuard, Outline, ScrapeGuard
from phys2real.robot.safety import Stop
from phys2real.robot.sim.director import example_cell


def follow(cell, obj, rods, poses):
    guard, outline = BlindPushGuard(cell), Outline(obj.outline)
    for rod, pose in zip(rods, poses, strict=True):
        guard.check(pose, rod, outline.distance(pose, rod))


def test_a_rod_that_crosses_a_thin_part_again_and_again_is_stopped(cell, tblock):
    half_width = min(abs(x) for x, _ in tblock.outline)
    crossing = [np.array([0.5 + x, -0.05]) for x in np.linspace(-half_width - 0.02, half_width + 0.02, 50)]
    tight = cell.model_copy(update={"limits": cell.limits.model_copy(update={"blind_travel": 0.2})})
    follow(tight, tblock, crossing + crossing[::-1], [(0.5, 0.0, 0.0)] * 100)
    with pytest.raises(Stop, match="rod_in_object"):
        follow(tight, tblock, crossing + crossing[::-1] + crossing, [(0.5, 0.0, 0.0)] * 150)


def test_a_long_push_with_a_late_pose_is_not(cell, tblock):
    travel = np.linspace(0, 0.4, 800)
    rods = [np.array([0.5, 0.11 - way]) for way in travel]
    follow(cell, tblock, rods, [(0.5, -max(way - 0.03, 0.0), 0.0) for way in travel])
    with pytest.raises(Stop, match="rod_in_object"):
        follow(cell, tblock, rods[:200], [(0.5, 0.0, 0.0)] * 200)


@pytest.mark.parametrize(("kind", "seconds"), [("rod", 1.0), ("hand", 0.0)])
def test_a_vertical_force_beside_the_object_never_stops_the_arm_and_for_the_hand_is_no_scraping(tblock, kind, seconds):
    guard = ScrapeGuard(example_cell(Pusher(kind=kind)), tblock)
    guard.weigh(0.05, -7.0)
    for _ in range(10):
        guard.check(0.003, 2.0, distance=0.01, seconds=0.1)
    assert guard.seconds == pytest.approx(seconds)
    with pytest.raises(Stop, match="9 N"):
        guard.check(0.003, 2.0, distance=0.1, seconds=0.4)
