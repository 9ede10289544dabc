"""The checks of the safety loop, each fed with made-up ticks."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from phys2real import Belief, InputError, Obstacle
from phys2real.core.stops import Stop
from phys2real.hardware.arm_control import check_arm
from phys2real.hardware.guards import (
    BlindPushGuard,
    OutlineDistance,
    ScrapeGuard,
    Tick,
    trial_guards,
)
from phys2real.hardware.monitors import PoseMonitor, SceneMonitor
from phys2real.hardware.neighbours import Solid
from phys2real.hardware.simulated_cell.client import example_cell
from phys2real.objects.pusher import Pusher
from phys2real.perception.calibration.locator import Locator
from phys2real.perception.observations import Disturbance

MIDDLE = (0.5, 0.0, 0.0)
TABLE = [(0.0, -0.3), (0.9, -0.3), (0.9, 0.5), (0.0, 0.5)]
WALL = Obstacle(polygon=[(0.3, 0.12), (0.7, 0.12), (0.7, 0.14), (0.3, 0.14)], height=0.05)


def quiet_tick(cell, obj, pose=MIDDLE, **changes):
    """A tick at which the pusher is far from the object, at its pushing height, and feels nothing."""
    tick = Tick(
        seconds=0.005,
        tip=np.array([0.4, 0.4, cell.clearance]),
        tip_height=cell.clearance,
        force=np.zeros(3),
        command=np.array([0.4, 0.4]),
        tracked_pose=pose,
        pose=pose,
        obj=obj,
        solid=Solid(obj.outline, obj.footprint, obj.height, obj.mass),
        outline=OutlineDistance(obj.outline),
        belief=None,
        scene=SceneMonitor(cell),
    )
    return replace(tick, **changes)


def check_push(tick):
    for guard in trial_guards(tick.scene.cell, tick.obj, tick.tracked_pose):
        guard.check_push(tick)


def follow(cell, obj, rods, poses):
    guard, tick = BlindPushGuard(cell), quiet_tick(cell, obj)
    for rod, pose in zip(rods, poses, strict=True):
        guard.check_push(replace(tick, pose=pose, tip=np.append(rod, cell.clearance)))


def beside(tick, distance, vertical_force, **changes):
    """The tick with the pusher's axis this far beyond the T-block's bar [m], and this force on it [N]."""
    tip = np.array([0.5, max(y for _, y in tick.obj.outline) + distance, tick.tip_height])
    return replace(tick, tip=tip, force=np.array([0.0, 0.0, vertical_force]), **changes)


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
    cell = example_cell(Pusher(kind=kind))
    guard, tick = ScrapeGuard(cell, tblock), quiet_tick(cell, tblock)
    guard.check_approach(beside(tick, 0.1, -7.0, tip_height=0.05))
    for _ in range(10):
        guard.check_push(beside(tick, 0.01, 2.0, seconds=0.1))
    assert guard.record()["scraped"] == pytest.approx(seconds)
    with pytest.raises(Stop, match="9 N"):
        guard.check_push(beside(tick, 0.1, 2.0, seconds=0.4))


def test_a_vertical_force_on_what_may_be_an_unseen_side_of_a_learned_shape_is_no_scraping(cell, tblock):
    wider = tuple((x, y + 0.02 * np.sign(y)) for x, y in tblock.outline)
    guard, tick = ScrapeGuard(cell, tblock), quiet_tick(cell, tblock)
    learned = Solid(tblock.outline, wider, tblock.height, envelope=wider)
    guard.check_push(beside(tick, 0.03, 8.0, seconds=0.4, solid=learned))
    with pytest.raises(Stop, match="scraping"):
        guard.check_push(beside(tick, 0.05, 8.0, seconds=0.4, solid=learned))


TRAVEL = np.arange(2000) * 0.0005
"""A metre at 0.1 m/s, in ticks of 5 ms."""


def scraping_seconds(cell, obj, forces, distances=0.1):
    """How long the guard finds the tip on the table, from a noisy force at each tick of `TRAVEL`."""
    guard, tick = ScrapeGuard(cell, obj), quiet_tick(cell, obj)
    guard.check_approach(beside(tick, 0.1, forces[0], tip_height=0.05))
    noisy = forces + np.random.default_rng(0).normal(0, 0.2, len(forces))
    for force, distance in np.broadcast(noisy, distances):
        guard.check_push(beside(tick, distance, force))
    return guard.record()["scraped"]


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


@pytest.mark.parametrize("moved", [(0.511, 0.0, 0.0), (0.5, 0.0, math.radians(7))])
def test_the_approach_forgives_noise_but_not_an_object_that_moves(cell, tblock, moved):
    guards = trial_guards(cell, tblock, MIDDLE)
    for guard in guards:
        guard.check_approach(quiet_tick(cell, tblock, (0.509, 0.0, math.radians(-5))))
    with pytest.raises(Stop, match="object_moved"):
        for guard in guards:
            guard.check_approach(quiet_tick(cell, tblock, moved))


def test_the_object_may_leave_the_workspace_by_three_centimetres(cell, tblock):
    check_push(quiet_tick(cell, tblock, (cell.workspace.outer + 0.029, 0.0, 0.0)))
    with pytest.raises(Stop, match="object_outside"):
        check_push(quiet_tick(cell, tblock, (cell.workspace.outer + 0.031, 0.0, 0.0)))


def test_the_arm_stops_when_the_estimated_com_reaches_the_edge_however_the_object_overhangs(cell, tblock):
    belief = Belief((0.0, 0.06), (0.01, 0.01))
    check_push(quiet_tick(cell.with_table(TABLE), tblock, (0.5, -0.33, 0.0), belief=belief))
    with pytest.raises(Stop, match="edge"):
        check_push(quiet_tick(cell.with_table(TABLE), tblock, (0.5, -0.238, math.pi), belief=belief))


def test_an_object_that_reaches_an_obstacle_stops_the_arm(cell, tblock):
    hook = [(0.45, 0.0), (0.6, 0.0), (0.6, 0.1), (0.599, 0.1), (0.599, 0.001), (0.45, 0.001)]
    cell = cell.with_obstacles([Obstacle(polygon=hook, height=0.03)])
    bar = tblock.model_copy(update={"footprint": ((0.0, -0.01), (0.1, -0.01), (0.1, 0.01), (0.0, 0.01))})
    check_push(quiet_tick(cell, bar, (0.5, -0.05, -math.pi / 2)))
    with pytest.raises(Stop, match=r"obstacle, at \(0.50, 0.00\)"):
        check_push(quiet_tick(cell, bar, (0.5, -0.05, math.pi / 2)))


def test_a_touch_is_judged_by_the_whole_footprint_as_it_is_known_now(cell, tblock):
    tick = quiet_tick(cell.with_obstacles([WALL]), tblock)
    check_push(tick)
    grown = tblock.model_copy(update={"footprint": ((-0.1, -0.1), (0.1, -0.1), (0.1, 0.13), (-0.1, 0.13))})
    with pytest.raises(Stop, match="touched"):
        check_push(replace(tick, obj=grown))


def test_a_new_obstacle_is_kept_out_of_at_once_and_stops_an_arm_that_is_already_too_near(cell, tblock):
    tick = quiet_tick(cell, tblock, (0.5, -0.1, 0.0), command=np.array([0.5, 0.25]))
    tick.scene.update(cell.with_obstacles([WALL.model_copy(update={"height": 0.14})]), None, 0.005)
    assert tick.scene.keep_out.forbids(tick.command)
    with pytest.raises(Stop, match="no_route"):
        check_push(tick)


def test_a_new_obstacle_that_the_elbow_could_hit_is_refused(cell):
    post = Obstacle(polygon=[(-0.25, 0.0), (-0.2, 0.0), (-0.2, 0.05)], height=0.5)
    with pytest.raises(InputError, match="elbow could hit"):
        SceneMonitor(cell).update(cell.with_obstacles([post]), None, 0.005)


def test_the_arm_waits_for_a_disturbance_but_not_for_ever_and_not_for_one_that_is_near(cell):
    scene = SceneMonitor(cell)
    far = Disturbance((0.7, 0.3), is_near=False)
    for disturbance in (far, None, far):
        scene.update(cell, disturbance, 9.0)
        assert scene.must_wait == (disturbance is not None)
    with pytest.raises(Stop, match="kept moving"):
        scene.update(cell, far, 2.0)
    with pytest.raises(Stop, match=r"intrusion.*came near"):
        SceneMonitor(cell).update(cell, far._replace(is_near=True), 0.005)


def test_the_monitor_forgives_a_glimpse_lost_and_a_wrapped_yaw_but_not_a_flip(cell, udp):
    tracker, send = udp
    monitor = PoseMonitor("block", tracker, Locator(np.eye(4), np.eye(4), 0.0), cell.limits)

    def see(now, yaw):
        quaternion = None if yaw is None else Rotation.from_euler("z", yaw).as_quat().tolist()
        send(frame=round(1000 * now), position=[0.5, 0.0, 0.0], quaternion=quaternion)
        monitor.update(now, tracker.poll())
        return monitor.check(now)[2]

    assert [see(0.0, 3.1), see(0.1, None), see(0.14, -3.1)] == pytest.approx([3.1, 3.1, -3.1])
    with pytest.raises(Stop, match="pose_jump"):
        see(0.15, 0.04)


@pytest.mark.parametrize(
    ("last_tilts", "reason"), [([20], "tipped"), ([9, None], "tipped"), ([180], "implausible_pose")]
)
def test_an_object_that_is_lost_while_it_leans_has_tipped(cell, udp, last_tilts, reason):
    tracker, send = udp
    monitor = PoseMonitor("block", tracker, Locator(np.eye(4), np.eye(4), 0.0), cell.limits)
    for frame, tilt in enumerate([0, *last_tilts]):
        quaternion = None if tilt is None else Rotation.from_euler("x", tilt, degrees=True).as_quat().tolist()
        send(frame=frame, position=[0.5, 0.0, 0.0], quaternion=quaternion)
        monitor.update(0.2 * frame, tracker.poll())
    with pytest.raises(Stop, match=reason):
        monitor.check(0.2 * frame)


@pytest.mark.parametrize(
    ("tip", "force", "reason"),
    [
        ((0, 0, 0), (12, 12, 12), "force"),
        ((0, 0, 0), (math.nan, 0, 0), "force"),
        ((0, 0, math.nan), (0, 0, 0), "target"),
    ],
)
def test_a_nan_from_the_arm_stops_it_too(cell, tip, force, reason):
    with pytest.raises(Stop, match=reason):
        check_arm(np.zeros(3), np.array(tip), np.array(force), cell)


def test_too_much_force_on_the_hand_names_wedging():
    with pytest.raises(Stop, match=r"the closed Hand reached 21 N.*wedge"):
        check_arm(np.zeros(3), np.zeros(3), np.array([0, 0, 21]), example_cell(Pusher(kind="hand")))
