"""What is worked out from an outline, against trimesh, shapely and shapes whose answers are known."""

import math

import numpy as np
import pytest
import shapely

from phys2real import InputError
from phys2real.geometry.poses import polar, to_base_frame
from phys2real.objects.model import object_of_outline
from phys2real.objects.outline import hollow_mouths, is_round, moments, principal_frame, symmetry_order, width_across
from phys2real.objects.prism import extrude
from phys2real.objects.shapes import MAX_SHAPE_CORNERS, generate_shape, generate_shapes

BAR = np.array([(-0.02, -0.1), (0.02, -0.1), (0.02, 0.1), (-0.02, 0.1)])
CUP = [(0, 0), (0.1, 0), (0.1, 0.1), (0.07, 0.1), (0.07, 0.02), (0.03, 0.02), (0.03, 0.1), (0, 0.1)]


def regular(corners):
    return polar(0.05, math.tau * np.arange(corners) / corners) + np.array((0.2, -0.1))


@pytest.fixture(scope="module")
def shapes():
    return generate_shapes(150, seed=1)


def test_a_flat_objects_mass_properties_are_those_of_its_mesh(shapes):
    for shape in shapes[:10]:
        obj = object_of_outline(to_base_frame(shape.outline, (0.3, -0.2, 1.0)))
        mesh = extrude(shapely.Polygon(obj.outline), obj.height)
        assert obj.centroid == pytest.approx(mesh.center_mass, abs=1e-9)
        assert np.array(obj.unit_inertia) == pytest.approx(mesh.moment_inertia / mesh.mass, abs=1e-9)


@pytest.mark.parametrize("yaw", [-1.5, -0.4, 0.0, 1.2])
def test_the_principal_frame_is_the_pose_of_a_bar(yaw):
    assert principal_frame(to_base_frame(BAR, (0.1, 0.2, yaw))) == pytest.approx((0.1, 0.2, yaw))


def test_symmetry_and_roundness(tblock):
    assert [symmetry_order(each) for each in (tblock.outline, CUP, BAR, regular(3), regular(4), regular(6))] == [
        1,
        1,
        2,
        3,
        4,
        6,
    ]
    assert is_round(regular(16)) and not is_round(regular(8)) and not is_round(regular(32) * (1.0, 1.15))


def test_a_hollows_mouth():
    assert hollow_mouths(CUP) == pytest.approx(np.array([(0.05, 0.1)]))


def test_generated_shapes_span_the_stated_sizes_and_kinds(shapes):
    polygons = [shapely.Polygon(shape.outline) for shape in shapes]
    sizes = np.array([width_across(shape.outline) for shape in shapes])
    solidity = np.array([polygon.area / polygon.convex_hull.area for polygon in polygons])
    slimness = np.array([np.divide(*np.diag(moments(shape.outline).covariance)) ** 0.5 for shape in shapes])
    assert 0.038 < sizes.min() < 0.05 and 0.35 < sizes.max() <= 0.3601
    assert (solidity > 0.99).mean() > 0.15 and (solidity < 0.5).mean() > 0.05 and (slimness < 0.15).any()
    assert any(is_round(shape.outline) for shape in shapes)
    assert max(len(shape.outline) for shape in shapes) <= MAX_SHAPE_CORNERS
    assert generate_shape(1, 7) == shapes[7] != generate_shape(2, 7)


def test_an_outline_may_be_clockwise_closed_or_an_array():
    clean = object_of_outline(CUP)
    for given in (CUP[::-1], [*CUP, CUP[0]], np.array(CUP), [list(corner) for corner in CUP]):
        assert shapely.Polygon(object_of_outline(given).outline).equals(shapely.Polygon(clean.outline))
        assert shapely.LinearRing(object_of_outline(given).outline).is_ccw


@pytest.mark.parametrize(
    ("corners", "message"),
    [
        ([(0, 0), (0.1, 0.1), (0.1, 0), (0, 0.1)], "crosses itself"),
        ([(0, 0), (0.1, 0), (0.2, 0)], "no area"),
        (1000 * BAR, "millimetres"),
        (BAR[:2], "2 distinct corners"),
        (regular(600), "Give 3 to 512"),
        ([(0, 0), (0.1, math.nan), (0, 0.1)], "finite"),
        ([(0, 0, 0), (0.1, 0, 0), (0, 0.1, 0)], r"\(x, y\) corners"),
        ([(0, 0), (0.1,), "ab"], r"\(x, y\) corners"),
        (7, r"\(x, y\) corners"),
    ],
)
def test_a_bad_outline_is_named(corners, message):
    with pytest.raises(InputError, match=message):
        object_of_outline(corners)
