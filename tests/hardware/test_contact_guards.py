import numpy as np
import pytest

from phys2real.core.stops import Stop
from phys2real.hardware.guards import BlindPushGuard, Outline, ScrapeGuard
from phys2real.hardware.simulated_cell.client import example_cell
from phys2real.objects.pusher import Pusher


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


TRAVEL = np.arange(2000) * 0.0005
"""A metre at 0.1 m/s, in ticks of 5 ms."""


def scraping_seconds(cell, obj, forces, distances=0.1):
    """How long the guard finds the tip on the table, from a noisy force at each tick of `TRAVEL`."""
    guard = ScrapeGuard(cell, obj)
    guard.weigh(0.05, forces[0])
    noisy = forces + np.random.default_rng(0).normal(0, 0.2, len(forces))
    for force, distance in np.broadcast(noisy, distances):
        guard.check(cell.clearance, force, distance, seconds=0.005)
    return guard.seconds


@pytest.fixture(params=np.linspace(0, 2 * np.pi, 6, endpoint=False))
def bias(request):
    return 2.0 * np.sin(request.param + 2 * np.pi * TRAVEL / 0.8)


@pytest.mark.parametrize(("kind", "from_object"), [("rod", 0.0), ("rod", 1.5), ("rod", -1.5), ("hand", 9.0)])
def test_a_bias_of_2_newtons_that_changes_with_the_posture_is_no_scraping(tblock, bias, kind, from_object):
    is_pushing = TRAVEL % 0.4 > 0.1
    forces = bias + from_object * is_pushing
    assert scraping_seconds(example_cell(Pusher(kind=kind)), tblock, forces, np.where(is_pushing, 0.01, 0.1)) == 0


@pytest.mark.parametrize("contact", [-3.0, 3.0])
def test_a_light_contact_with_the_table_is_timed_under_that_bias(cell, tblock, bias, contact):
    forces = bias + contact * (np.abs(TRAVEL - 0.5) < 0.0125)
    assert scraping_seconds(cell, tblock, forces) == pytest.approx(0.25, abs=0.02)


def test_a_hard_contact_stops_the_arm_under_that_bias(cell, tblock, bias):
    with pytest.raises(Stop, match="scraping"):
        scraping_seconds(cell, tblock, bias + 7.5 * (np.abs(TRAVEL - 0.5) < 0.02))


def test_a_force_that_grows_as_slowly_as_a_bias_is_found_once_it_is_larger_than_one(cell, tblock):
    assert scraping_seconds(cell, tblock, np.minimum(10 * TRAVEL, 5.8)) > 3
