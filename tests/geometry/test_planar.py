"""Each formula, in NumPy and in torch, against SciPy and shapely."""

import math

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from phys2real.geometry.outlines import corner_distances, signed_distance
from phys2real.geometry.poses import motion_between, moved, polar, to_base_frame, to_object_frame, within, wrap
from phys2real.geometry.workspaces import limited_target
from phys2real.task.workspace import Workspace

poses = st.tuples(st.floats(-1, 1), st.floats(-1, 1), st.floats(-10, 10))
in_both = pytest.mark.parametrize(
    "array", [np.array, lambda values: torch.tensor(np.array(values))], ids=["np", "torch"]
)


@in_both
@given(st.floats(-100, 100))
def test_wrapping_keeps_the_direction(array, angle):
    wrapped = wrap(array(angle)).item()
    assert abs(wrapped) <= math.pi + 1e-12
    assert (math.cos(wrapped), math.sin(wrapped)) == pytest.approx((math.cos(angle), math.sin(angle)), abs=1e-9)


@in_both
@given(pose=poses, other=poses)
def test_frames_agree_with_scipy_and_undo_each_other(array, pose, other):
    expected = Rotation.from_euler("z", pose[2]).apply((*other[:2], 0))[:2] + pose[:2]
    point = to_base_frame(array(other[:2]), array(pose))
    assert point.tolist() == pytest.approx(expected, abs=1e-9)
    assert to_object_frame(point, array(pose)).tolist() == pytest.approx(other[:2], abs=1e-9)
    assert within(moved(array(pose), motion_between(array(pose), array(other))), array(other), (1e-8, 1e-8))


def test_success_needs_both_errors_and_takes_the_shorter_turn():
    ends = np.array([(0.02, 0.02, 3.1), (0.025, 0.02, 3.1), (0, 0, 2.8), (0, 0, np.nan)])
    assert within(ends, (0, 0, -3.1), (0.03, 0.35)).tolist() == [True, False, False, False]


@in_both
def test_signed_distance_and_normal_agree_with_shapely(array, obj):
    rng, polygon = np.random.default_rng(0), shapely.Polygon(obj.outline)
    points = rng.uniform(-0.2, 0.2, (4000, 2))
    points[:1000, 1] = rng.choice(np.array(obj.outline)[:, 1], 1000)  # level with a corner, where ray tests slip
    distance, normal = map(np.asarray, signed_distance(array(obj.outline), array(points)))
    sign = np.where(shapely.contains_xy(polygon, points), -1, 1)
    assert distance == pytest.approx(sign * polygon.exterior.distance(shapely.points(points)), abs=1e-9)
    assert polygon.exterior.distance(shapely.points(points - distance[:, None] * normal)).max() < 1e-6


@in_both
def test_each_row_may_have_its_own_padded_outline(array, tblock):
    square = [(-0.1, -0.1), (0.1, -0.1), (0.1, 0.1), (-0.1, 0.1)]
    outlines = [tblock.outline, square + square[-1:] * (len(tblock.outline) - 4)]
    points = np.random.default_rng(0).uniform(-0.2, 0.2, (2, 50, 2))
    distances = signed_distance(array(outlines), array(points)).distance
    _, farthest = corner_distances(array(outlines), array(points))
    for row, outline in enumerate(outlines):
        polygon = shapely.Polygon(outline)
        expected = np.where(shapely.contains_xy(polygon, points[row]), -1, 1) * polygon.exterior.distance(
            shapely.points(points[row])
        )
        assert distances[row].tolist() == pytest.approx(expected, abs=1e-9)
        assert farthest[row, 0].item() == pytest.approx(max(math.dist(points[row, 0], each) for each in outline))


@pytest.mark.parametrize("workspace", [Workspace(), Workspace(inner=0.35, outer=0.6, half_angle=0.5)])
@given(depth=st.floats(0, 1), side=st.floats(-1, 1), scale=st.sampled_from([0.0, 0.01, 0.04, 1e4]))
def test_no_move_leaves_the_workspace_or_exceeds_a_step(workspace, depth, side, scale):
    reach = workspace.inner + depth * (workspace.outer - workspace.inner)
    rod = polar(torch.tensor(reach), torch.tensor(side * workspace.half_angle)).expand(64, 2)
    moves = polar(torch.tensor(scale), torch.linspace(0, math.tau, 64))
    targets = limited_target(rod, moves, torch.tensor([workspace.bounds]), 0.04)
    assert all(workspace.contains(x, y) for x, y in targets.tolist())
    assert (targets - rod).norm(dim=1).max() <= 0.04
