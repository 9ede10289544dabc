"""Backing off, landing and withdrawing among several objects, checked against the pusher's solid shape."""

import math

import numpy as np
import pytest
import shapely
from scipy.spatial.transform import Rotation
from shapely.affinity import rotate, translate

from phys2real import InputError
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import among, landing, plan_approach, plan_back_off
from phys2real.hardware.arm_control import TipCommand
from phys2real.hardware.neighbours import Solid
from phys2real.hardware.simulated_cell.client import example_cell
from phys2real.hardware.withdrawal import plan_withdrawal
from phys2real.objects.model import flat_object
from phys2real.objects.pusher import Pusher
from phys2real.perception.observations import TablePlane

LEVEL = TablePlane(0.0)


def box(half_length, half_width, height):
    corners = tuple(shapely.box(-half_length, -half_width, half_length, half_width).exterior.coords[:-1])
    return Solid(corners, corners, height)


def area(corners, pose):
    return translate(rotate(shapely.Polygon(corners), pose[2], origin=(0, 0), use_radians=True), *pose[:2])


def path_of(legs):
    return np.array([leg.at(time)[0] for leg in legs for time in np.linspace(0, leg.seconds, 25)])


def least_gap(pusher, tips, solid, pose):
    """The least sideways gap [m] between the pusher and the object's prism, over these positions of the tip."""
    low = [tip for tip in tips if tip[2] < solid.height]
    footprint = area(solid.footprint, pose)
    gaps = [footprint.distance(shapely.Point(tip[:2])) - pusher.reach(solid.height - tip[2]) for tip in low]
    return min(gaps, default=math.inf)


def crowd(random, count, tallest):
    """Boxes from 1 cm to `tallest` [m] in height that do not overlap, each with its pose."""
    placed = []
    while len(placed) < count:
        solid = box(*random.uniform(0.02, 0.05, 2), random.uniform(0.01, tallest))
        pose = tuple(random.uniform((0.4, -0.25, -math.pi), (0.68, 0.25, math.pi)))
        if not any(area(solid.outline, pose).intersects(area(each.outline, at)) for each, at in placed):
            placed.append((solid, pose))
    return placed


@pytest.mark.parametrize("kind", ["rod", "foot", "hand"])
@pytest.mark.parametrize("seed", range(6))
def test_the_approach_passes_over_eight_objects_and_lands_clear_whatever_is_suggested(kind, seed):
    random = np.random.default_rng(seed)
    cell = example_cell(Pusher(kind=kind))
    (solid, pose), *others = placed = crowd(random, 8, 0.044 if kind == "hand" else 0.1)
    crowded = among(cell, [each.obstacle_at(at) for each, at in others])
    obj = flat_object("box", solid.outline, solid.height, 0.2)
    suggested = tuple(pose[:2] + random.uniform(-0.1, 0.1, 2))
    start = np.array([0.5, random.choice([-0.4, 0.4]), cell.clearance])
    tips = path_of(plan_approach(crowded, LEVEL, obj, pose, start, UPRIGHT, suggested))
    assert tips[-1, 2] == pytest.approx(cell.clearance)
    assert min(least_gap(cell.pusher, tips, *each) for each in placed) > 0.0095


@pytest.mark.parametrize(
    ("suggested", "is_taken"),
    [
        ((0.5, -0.061), True),
        ((0.5, -0.059), False),  # 9 mm from the object
        ((0.5, 0.061), True),
        ((0.5, 0.066), False),  # 9 mm from its neighbour
        ((0.5, 0.125), False),  # on top of the neighbour
        ((0.9, 0.0), False),
        ((math.nan, 0.0), False),
    ],
)
def test_a_suggested_landing_is_taken_only_if_it_is_a_centimetre_from_everything(cell, suggested, is_taken):
    solid = box(0.04, 0.04, 0.03)
    crowded = among(cell, [solid.obstacle_at((0.5, 0.125, 0.0))])
    obj = flat_object("box", solid.outline, solid.height, 0.2)
    spot, _ = landing(crowded, obj, (0.5, 0.0, 0.0), np.array([0.4, -0.3]), suggested)
    assert (tuple(spot) == suggested) == is_taken
    assert cell.workspace.contains(*spot)


MUG = Solid(box(0.04, 0.04, 0.1).outline, box(0.07, 0.04, 0.1).outline, 0.1)
"""Its two handles overhang by 3 cm."""


@pytest.mark.parametrize(("kind", "way"), [("rod", 0.008), ("foot", 0.036)])
def test_the_pusher_slides_off_an_object_and_a_foot_out_from_under_it_before_rising(kind, way):
    cell = example_cell(Pusher(kind=kind))
    tip = np.array([0.54 + cell.pusher.radius, 0.0, cell.clearance])
    tips = path_of(plan_back_off(cell, LEVEL, [(MUG, (0.5, 0.0, 0.0))], tip, UPRIGHT))
    assert tips[-1] == pytest.approx(tip + np.array([way, 0, 0]), abs=0.0041)
    assert tips[:, 2] == pytest.approx(cell.clearance)
    assert plan_back_off(cell, LEVEL, [(MUG, (0.5, 0.0, 0.0))], tips[-1], UPRIGHT) == []


def test_a_foot_slides_out_sideways_past_a_neighbour_and_is_never_lifted_from_under_an_object():
    cell = example_cell(Pusher(kind="foot"))
    tip = np.array([0.57, 0.0, cell.clearance])
    behind = box(0.02, 0.02, 0.03), (0.625, 0.0, 0.0)
    placed = [(MUG, (0.5, 0.0, 0.0)), behind]
    tips = path_of(plan_back_off(cell, LEVEL, placed, tip, UPRIGHT))
    assert least_gap(cell.pusher, tips, *behind) > -0.0005
    assert least_gap(cell.pusher, tips[-1:], *placed[0]) > 0.005
    sides = [(box(0.02, 0.02, 0.03), (0.59, y, 0.0)) for y in (-0.065, 0.065)]
    with pytest.raises(InputError, match="foot may be under"):
        plan_back_off(cell, LEVEL, [*placed, *sides], tip, UPRIGHT)


@pytest.mark.parametrize(("kind", "height"), [("rod", 0.14), ("hand", 0.06), ("foot", 0.3)])
def test_backing_off_takes_the_wrist_no_nearer_to_a_taller_neighbour(kind, height):
    cell = example_cell(Pusher(kind=kind))
    tip = np.array([0.54 + cell.pusher.reach(0.02), 0.0, cell.clearance])
    tall = box(0.02, 0.02, height), (tip[0] + cell.pusher.reach(height) + 0.024, 0.0, 0.0)
    placed = [(box(0.04, 0.015, 0.02), (0.5, 0.0, 0.0)), tall]
    tips = path_of(plan_back_off(cell, LEVEL, placed, tip, UPRIGHT))
    assert least_gap(cell.pusher, tips, *tall) > 0.0025
    assert least_gap(cell.pusher, tips[-1:], *placed[0]) > 0.005


def test_a_pusher_that_starts_leaning_rises_over_what_its_shank_would_sweep():
    cell = example_cell(Pusher(kind="foot"))
    leaning = Rotation.from_euler("y", 25, degrees=True) * UPRIGHT
    bottle = box(0.02, 0.02, 0.25), (0.57, -0.24, 0.0)
    obj = flat_object("box", box(0.03, 0.03, 0.02).outline, 0.02, 0.2)
    crowded = among(cell, [bottle[0].obstacle_at(bottle[1])])
    for leg in plan_approach(crowded, LEVEL, obj, (0.5, 0.2, 0.0), np.array([0.48, -0.3, 0.06]), leaning):
        for tip, rotation in map(leg.at, np.linspace(0, leg.seconds, 60)):
            axis = tip - np.linspace(0.0, cell.pusher.length, 30)[:, None] * rotation.as_matrix()[:, 2]
            beside = shapely.points(axis[axis[:, 2] < 0.25, :2])
            assert not shapely.dwithin(area(bottle[0].footprint, bottle[1]), beside, 0.016).any()


def test_a_withdrawal_stays_within_reach_and_goes_around_an_object_too_tall_to_pass_over(cell):
    vase = box(0.03, 0.03, 0.6), (0.5, 0.3, 0.0)
    crowded = among(cell, [vase[0].obstacle_at(vase[1])])
    start = TipCommand(np.array([0.72, -0.03, cell.clearance]), UPRIGHT)
    tips = path_of(plan_withdrawal(crowded, start, [0.03, 0.6], np.array([(0.68, -0.05, 0.0)]), None))
    assert tips[:, 2].max() == pytest.approx(0.07) and math.dist(tips[-1, :2], start.tip[:2]) > 0.1
    assert least_gap(cell.pusher, tips, *vase) > 0.003


@pytest.mark.parametrize(
    ("viewpoint", "xy"), [(None, (0.53, 0.0)), ((1.2, 0.0, 0.7), (0.65, 0.0)), ((0.5, 0.9, 0.8), (0.5, 0.2))]
)
def test_a_withdrawal_rises_first_and_ends_with_the_wrist_off_every_line_of_sight(cell, viewpoint, xy):
    targets = np.array([(0.5, 0.0, 0.0), (0.45, 0.15, 0.0), (0.6, -0.1, 0.0)])
    start = TipCommand(np.array([*xy, cell.clearance]), UPRIGHT)
    camera = None if viewpoint is None else np.array(viewpoint)
    tips = path_of(plan_withdrawal(cell, start, [0.08], targets, camera))
    has_left = np.linalg.norm(tips[:, :2] - start.tip[:2], axis=1) > 1e-6
    assert has_left.any() and tips[has_left, 2].min() >= 0.12 - 1e-9
    assert cell.workspace.contains(*tips[-1, :2])
    wrist = tips[-1] + (0, 0, cell.pusher.length + 0.1)
    for target in targets:
        sight = np.linspace(target, target + np.array([0, 0, 2]) if camera is None else camera, 200)
        assert np.linalg.norm(sight - wrist, axis=1).min() > 0.1
    assert plan_withdrawal(cell, TipCommand(tips[-1], UPRIGHT), [0.08], targets, camera) == []
