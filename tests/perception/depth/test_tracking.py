"""Finding and following a known mesh in rendered frames, and doubting."""

import math

import numpy as np
import pytest
import shapely
import trimesh
from depth_scenes import REGION

from phys2real.geometry.poses import pose_error, wrap
from phys2real.geometry.transforms import planar_transform, transform
from phys2real.hardware.simulated_cell.rendering import Placed, RenderedBody
from phys2real.perception.depth.surface import SurfaceModel
from phys2real.perception.depth.tracking import PoseTracker

HERE = (0.55, 0.15, 0.7)
THERE = (0.65, -0.15, -2.0)


@pytest.fixture
def follow(shapes):
    return lambda name, point=None: PoseTracker(shapes[name][1], REGION, point, search_interval=0.0)


def assert_at(estimate, pose, millimetres=2.5, degrees=2.0):
    distance, angle = pose_error(estimate.pose[:3], pose)
    assert 1000 * distance < millimetres and math.degrees(angle) < degrees


@pytest.mark.parametrize("seed", range(3))
def test_a_mesh_is_found_among_other_objects_at_any_yaw(studio, thing, follow, seed):
    pose = np.random.default_rng(seed).uniform((0.5, 0.12, -math.pi), (0.6, 0.2, math.pi))
    posed = studio.capture(thing("tblock", pose), thing("box", THERE), thing("can", (0.45, -0.1, 0)))
    assert_at(follow("tblock").update(posed), pose)


@pytest.mark.parametrize("bearing", [0.0, 1.6, 3.1, 4.0])
def test_a_tin_that_touches_a_block_is_found(studio, thing, follow, bearing):
    tin = np.array([0.58, 0.1, 0.0])
    block = trimesh.creation.box(bounds=[(0.045, -0.04, 0.0), (0.13, 0.04, 0.03 if bearing == 0 else 0.12)])
    against = Placed(RenderedBody(block, (0.8, 0.7, 0.5)), planar_transform((*tin[:2], bearing), 0.0))
    estimate = follow("can").update(studio.capture(thing("can", tin), against))
    assert math.dist(estimate.pose[:2], tin[:2]) < 0.003


def test_a_box_is_not_found_in_the_end_of_a_longer_or_under_a_taller_one(studio, follow):
    for length, height in ((0.11, 0.04), (0.07, 0.07)):
        larger = RenderedBody(trimesh.creation.box(bounds=[(-0.04, -0.07, 0), (0.04, length, height)]), (0.7, 0.4, 0.2))
        assert follow("box").update(studio.capture(Placed(larger, planar_transform(HERE, 0.0)))).pose is None


def test_a_standing_pen_is_found_among_things_whose_sides_could_hold_it(studio, thing):
    mesh = trimesh.creation.cylinder(0.0095, segment=[(0, 0, 0), (0, 0, 0.12)])
    pen = SurfaceModel.of_mesh(mesh, shapely.Point(0, 0).buffer(0.0095).exterior.coords[:-1])
    boxes = [thing("box", (0.45, y, y), scale=3.2) for y in (0.0, 0.4)] + [thing("can", THERE, scale=2.1)]
    standing = Placed(RenderedBody(mesh, (0.9, 0.9, 0.9)), planar_transform((0.72, 0.2, 0.0), 0.0))
    estimate = PoseTracker(pen, REGION, None, 0.0).update(studio.capture(*boxes, standing))
    assert math.dist(estimate.pose[:2], (0.72, 0.2)) < 0.003
    assert PoseTracker(pen, REGION, None, 0.0).update(studio.capture(*boxes)).pose is None


def test_it_is_followed_while_the_rod_touches_it_and_found_again_after_it_was_gone(studio, thing, follow):
    tracker = follow("tblock")
    for step in range(12):
        pose = (0.55, 0.1 - 0.004 * step, 0.03 * step)
        estimate = tracker.update(studio.capture(thing("tblock", pose), rod=(0.585, pose[1] - 0.02)))
        assert_at(estimate, pose)
    assert tracker.update(studio.capture()).doubt == "absent"
    assert_at(tracker.update(studio.capture(thing("tblock", HERE))), HERE)


@pytest.mark.parametrize(("name", "scale"), [("can", 1.0), ("tblock", 1.0), ("box", 1.15), ("box", 0.85)])
def test_another_shape_or_size_is_not_taken_for_it(studio, thing, follow, name, scale):
    estimate = follow("box").update(studio.capture(thing(name, HERE, scale)))
    assert (estimate.pose, estimate.doubt) == (None, "absent")


def test_of_two_alike_only_the_one_pointed_at_is_ever_taken(studio, thing, follow):
    both = thing("box", HERE), thing("box", THERE)
    unsure = follow("box").update(studio.capture(*both))
    assert (unsure.pose, unsure.doubt, len(unsure.places)) == (None, "several", 2)

    tracker = follow("box", np.array([0.56, 0.12]))
    assert math.dist(tracker.update(studio.capture(*both)).pose[:2], HERE[:2]) < 0.003
    assert tracker.update(studio.capture(both[1])).pose is None


def test_a_copy_that_arrives_while_the_object_is_covered_is_not_taken_for_it(studio, thing, follow):
    tracker = follow("box")
    tracker.update(studio.capture(thing("box", HERE)))
    cover = thing("can", (0.57, 0.15, 0), scale=2.2)
    assert tracker.update(studio.capture(cover, thing("box", THERE))).pose is None


def test_under_a_hand_the_pose_is_right_or_missing(studio, thing, follow):
    palm = trimesh.creation.icosphere(2).apply_scale((0.09, 0.045, 0.014))
    forearm = trimesh.creation.cylinder(0.03, segment=[(0.07, 0, 0.015), (0.3, 0, 0.1)])
    hand = RenderedBody(palm + forearm, (0.9, 0.7, 0.6))
    random = np.random.default_rng(0)
    tracker = follow("box")
    tracker.update(studio.capture(thing("box", HERE)))
    has_pose = []
    for step in range(8):
        pose = (HERE[0] + 0.004 * step, HERE[1], HERE[2] + 0.05 * step)
        over = Placed(hand, transform((*random.normal(pose[:2], 0.03), 0.052 + 0.03 * (step % 2))))
        estimate = tracker.update(studio.capture(thing("box", pose), over))
        has_pose.append(estimate.pose is not None and estimate.yaw_source is not None)
        if has_pose[-1]:
            assert math.dist(estimate.pose[:2], pose[:2]) <= 0.01
            assert abs(wrap(2 * (estimate.pose[2] - pose[2]))) / 2 <= math.radians(10)  # a half turn is the same box
    assert set(has_pose) == {True, False}


def test_a_symmetric_objects_yaw_does_not_flip_when_it_is_found_again(studio, thing, follow):
    tracker = follow("box")
    first = tracker.update(studio.capture(thing("box", HERE))).pose[2]
    for step in range(1, 6):
        assert tracker.update(studio.capture()).pose is None
        yaw = tracker.update(studio.capture(thing("box", (0.55, 0.1, HERE[2] + 0.9 * step)))).pose[2]
        assert abs(wrap(yaw - first - 0.9 * step)) < 0.05


@pytest.mark.parametrize(("contrast", "source", "turn"), [(0.3, "colour", 0.75), (0.0, None, 0.0)])
def test_a_round_objects_turn_comes_from_its_pattern_or_is_said_not_to_be_fixed(
    studio, thing, follow, contrast, source, turn
):
    tracker = follow("can")
    frames = (
        studio.capture(thing("can", (0.55, 0.1 + 0.002 * step, 0.05 * step), contrast=contrast)) for step in range(16)
    )
    first, *rest = map(tracker.update, frames)
    assert {estimate.yaw_source for estimate in rest} == {source}
    assert wrap(rest[-1].pose[2] - first.pose[2]) == pytest.approx(turn, abs=0.05)
    assert math.dist(rest[-1].pose[:2], (0.55, 0.13)) < 0.002
