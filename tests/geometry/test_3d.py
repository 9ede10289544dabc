"""Transforms, the pinhole model, plane fits and ray casting, against SciPy, OpenCV and closed forms."""

import cv2
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import RigidTransform, Rotation

from phys2real.geometry.raycasting import RayCaster
from phys2real.geometry.transforms import UPRIGHT, inverse_transform_points, transform, transform_points, yaw_of
from phys2real.geometry.vision import camera_matrix, fit_plane, plane_distances, project, ransac_plane, unproject

INTRINSICS = (200.0, 210.0, 79.5, 59.5)
POINTS = np.random.default_rng(0).uniform((-0.3, -0.3, 0.5), (0.3, 0.3, 1.5), (200, 3))


def test_transforms_agree_with_scipys():
    position, rotation = (0.1, -0.2, 0.3), Rotation.from_rotvec((0.5, -1.0, 2.0))
    expected = RigidTransform.from_components(position, rotation)
    matrix = transform(position, rotation)
    assert transform_points(matrix, POINTS) == pytest.approx(expected.apply(POINTS))
    assert inverse_transform_points(matrix, POINTS) == pytest.approx(expected.inv().apply(POINTS))
    assert yaw_of(Rotation.from_euler("ZX", (2.0, 0.1)).as_matrix()) == pytest.approx(2.0)


def test_projection_agrees_with_opencv_and_is_undone_by_the_depth():
    expected, _ = cv2.projectPoints(POINTS, np.zeros(3), np.zeros(3), camera_matrix(INTRINSICS), None)
    pixels = project(INTRINSICS, POINTS)
    assert pixels == pytest.approx(expected[:, 0])
    assert unproject(INTRINSICS, pixels) * POINTS[:, 2:] == pytest.approx(POINTS)


def test_ransac_finds_a_plane_among_as_many_outliers():
    on_plane = np.column_stack([POINTS[:, :2], 0.4 + 0.2 * POINTS[:, 0]])
    for plane in (fit_plane(on_plane), ransac_plane(np.vstack([on_plane, POINTS]), tolerance=0.001, iterations=200)):
        assert np.linalg.norm(plane[:3]) == pytest.approx(1.0)
        assert plane_distances(plane, on_plane) == pytest.approx(0.0, abs=1e-6)


def test_a_box_from_above_fills_the_pixels_that_similar_triangles_give():
    caster = RayCaster(trimesh.creation.box(bounds=[(-0.1, -0.1, 0.0), (0.1, 0.1, 0.2)]))
    seen = caster.render(INTRINSICS, (120, 160), transform((0.0, 0.0, 1.2), UPRIGHT))
    assert seen.hits.distance == pytest.approx(1.0, abs=1e-5)
    assert (seen.columns.min(), seen.columns.max(), seen.rows.min(), seen.rows.max()) == (60, 99, 39, 80)
    assert len(seen.rows) == 40 * 42
    assert not len(caster.render(INTRINSICS, (120, 160), transform((5.0, 0.0, 1.2), UPRIGHT)).rows)
