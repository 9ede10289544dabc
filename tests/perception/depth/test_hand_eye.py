"""The camera itself: its frames, the table's plane, its calibration, and the check that it has not moved."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from depth_scenes import Studio
from disc_pusher import DISC
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.transform import Rotation

from phys2real import DepthFrame, InputError, Phys2RealError
from phys2real.geometry.boxes import tip_in
from phys2real.geometry.transforms import UPRIGHT, transform
from phys2real.hardware.arm_calibration import HEIGHTS, LEAN, plan_calibration_poses
from phys2real.hardware.simulated_cell.client import DEFAULT_CELL, example_cell
from phys2real.hardware.simulated_cell.rendering import NOISE, DepthRenderer, Placed, RenderedBody
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.fr3 import fr3_posture, pushing_posture
from phys2real.objects.pusher import SHAPES, Pusher
from phys2real.perception.depth.hand_eye import PusherPoints, fit_camera
from phys2real.perception.depth.plane import find_table
from phys2real.perception.frames import median_frame
from phys2real.perception.observations import TablePlane


def still(renderer, arm, joints, frames=4):
    return median_frame([renderer.render(arm.at(joints), 0.0) for _ in range(frames)])


@given(arrays(np.float32, (5, 2, 2), elements=st.sampled_from([0.0, 0.5, 0.625, 0.75, 2.0])))
def test_a_still_picture_is_the_median_of_the_depths_that_are_known(depths):
    found = median_frame([DepthFrame(depth, (1, 1, 1, 1), 0.0) for depth in depths]).depth
    for index in np.ndindex(2, 2):
        known = [depth[index] for depth in depths if depth[index]]
        assert found[index] == (np.median(known) if len(known) >= 3 else 0)


@pytest.mark.parametrize("height", [0.5, 1.0])
def test_rendered_depth_from_straight_above_has_the_height_and_noise_that_grows_with_its_square(height):
    depth = (
        DepthRenderer(transform((0.4, 0, height), UPRIGHT), TablePlane(0.0), 0).render([], 0.0).depth[140:340, 220:420]
    )
    assert depth.mean() == pytest.approx(height, abs=0.001)
    assert depth.std() == pytest.approx(NOISE * height**2, rel=0.15)


def test_the_table_is_found_though_the_floor_fills_more_of_the_frame_and_a_wall_is_none():
    camera = transform((1.9, 0, 0.8), Rotation.from_euler("ZX", (90, -140), degrees=True))
    frame = DepthRenderer(camera, TablePlane(0.0), 0).render([], 0.0)
    assert find_table(frame)[2] == pytest.approx(camera[2], abs=0.005)
    to_wall = 1 / (frame.rays @ (0.0, -0.5, 0.866))  # 1 m ahead of a camera that looks down by 30°
    with pytest.raises(InputError, match="No table is in view"):
        find_table(replace(frame, depth=to_wall.astype(np.float32)))


@pytest.mark.parametrize(
    "bump", [(0, 0, 0), *(0.01 * np.eye(3)), *(-0.01 * np.eye(3)), (0.0058, -0.0058, 0.0058), (0, 0.06, 0)]
)
def test_a_camera_that_was_bumped_by_a_centimetre_in_any_direction_is_caught(studio, bump):
    renderer = DepthRenderer(transform(bump) @ ROBOT_FROM_CAMERA, TablePlane(0.0), 1)
    joints = studio.joints((0.45, 0.0))
    frame = still(renderer, studio.arm, joints, frames=2)
    if any(bump):
        with pytest.raises(InputError, match="calibrate"):
            studio.camera.check(frame, studio.posture((0.45, 0.0)))
    else:
        assert "sees the pusher 0." in studio.camera.check(frame, studio.posture((0.45, 0.0)))


@pytest.mark.parametrize("bump", [(0, 0, 0), (0.01, 0, 0), (0, -0.01, 0)])
def test_the_hand_shows_a_bump_as_a_rod_does(bump):
    studio = Studio(robot_from_camera=transform(bump) @ ROBOT_FROM_CAMERA, pusher=Pusher(kind="hand"))
    joints = studio.joints((0.45, 0.0))
    with pytest.raises(InputError, match="calibrate") if any(bump) else nullcontext():
        assert studio.camera.check(still(studio.renderer, studio.arm, joints, frames=2), studio.posture((0.45, 0.0)))


@pytest.mark.parametrize("scale", [0.001, 0.5, 2.0, 1000.0])
def test_depth_in_another_unit_is_named(studio, scale):
    frame = studio.capture().frame
    with pytest.raises(InputError, match="wrong unit"):
        studio.camera.check(replace(frame, depth=frame.depth * scale), studio.posture())


def shown_postures():
    """Six postures, in which the forearm's roll leans the rod to either side."""
    for index, spot in enumerate([(0.44, 0), (0.4, 0.19), (0.59, 0.22), (0.65, 0), (0.59, -0.22), (0.4, -0.19)]):
        yield pushing_posture(np.array(spot), 0.12 + HEIGHTS[index % 2]) + np.eye(7)[4] * 0.35 * (-1) ** index


@pytest.mark.parametrize("kind", ["rod", "hand"])
def test_a_camera_at_another_place_over_a_sloping_table_is_calibrated(kind):
    pusher = Pusher(kind=kind)
    camera = transform((0.95, -0.5, 0.55), Rotation.from_euler("ZXZ", (42, -126, 4), degrees=True))
    table = TablePlane(0.006, (0.012, -0.01))
    renderer = DepthRenderer(camera, table, 2)
    arm = Studio(pusher=pusher).arm
    stills = [(still(renderer, arm, joints), fr3_posture(joints, pusher.length)) for joints in shown_postures()]
    fit = fit_camera(stills, example_cell(pusher))
    error = np.linalg.inv(camera) @ fit.robot_from_camera
    assert np.linalg.norm(error[:3, 3]) < 0.002 and Rotation.from_matrix(error[:3, :3]).magnitude() < math.radians(0.3)
    assert fit.table_plane.height == pytest.approx(table.height, abs=0.0015)
    assert fit.table_plane.slope == pytest.approx(table.slope, abs=0.005)


def test_a_level_camera_sees_a_disc_by_its_thin_shank(monkeypatch):
    """From the side, the shank fills a tenth of what a rod of the disc's radius would."""
    monkeypatch.setitem(SHAPES, "disc", DISC)
    pusher = Pusher(kind="disc", radius=0.05)
    camera = transform((1.25, 0.0, 0.06), Rotation.from_euler("ZX", (90, -90), degrees=True))
    joints = pushing_posture(np.array([0.6, 0.0]), 0.17)
    frame = still(DepthRenderer(camera, TablePlane(0.0), 2), Studio(pusher=pusher).arm, joints)
    offset = PusherPoints(frame, pusher, tip_in(fr3_posture(joints, pusher.length)), camera).offset(camera)
    assert offset == pytest.approx((0.0, 0.0), abs=0.003)


def test_a_level_camera_before_a_wall_is_calibrated_on_the_table(studio):
    camera = transform((1.25, 0.0, 0.2), Rotation.from_euler("ZX", (90, -96), degrees=True))
    renderer = DepthRenderer(camera, TablePlane(0.0), 2)
    wall = Placed(
        RenderedBody(trimesh.creation.box(bounds=[(-0.32, -2, -1), (-0.3, 2, 2)]), (0.8, 0.8, 0.8)), np.eye(4)
    )
    stills = [
        (
            median_frame([renderer.render([*studio.arm.at(joints), wall], 0.0) for _ in range(2)]),
            fr3_posture(joints, 0.12),
        )
        for joints in shown_postures()
    ]
    fit = fit_camera(stills, DEFAULT_CELL)
    assert fit.robot_from_camera == pytest.approx(camera, abs=0.006)
    assert fit.table_plane.height == pytest.approx(0.0, abs=0.002)


def test_a_camera_that_does_not_see_the_rod_is_not_calibrated(studio):
    frame = studio.renderer.render([], 0.0)
    with pytest.raises(Phys2RealError, match=r"saw the pusher at 0 of its 6 poses.*Nothing was saved"):
        fit_camera([(frame, fr3_posture(joints, 0.12)) for joints in shown_postures()], DEFAULT_CELL)


@pytest.mark.parametrize("tip", [(0.36, 0.1, 0.001), (0.7, -0.2, 0.4)])
def test_the_rod_is_shown_within_the_cells_limits(tip):
    cell = DEFAULT_CELL
    legs = plan_calibration_poses(cell, np.array(tip), UPRIGHT)
    for leg in legs:
        times = np.linspace(0, leg.seconds, 40)
        tips, rotations = zip(*map(leg.at, times), strict=True)
        assert np.linalg.norm(np.diff(tips, axis=0), axis=1).max() / times[1] <= cell.limits.speed * 1.001
        assert all(cell.workspace.contains(x, y) for x, y, _ in tips)
        assert leg.name == "lifting" or min(z for *_, z in tips) >= min(HEIGHTS) - 1e-9
        assert max((rotation * UPRIGHT.inv()).magnitude() for rotation in rotations) <= LEAN + 1e-6
    assert legs[-1].at(math.inf)[1].approx_equal(UPRIGHT, 1e-6)
