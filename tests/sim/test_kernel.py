"""The kernel against the closed-form mechanics of quasi-static pushing."""

import math

import numpy as np
import pytest
import shapely
import torch
import warp as wp
from reference_mechanics import contact_twist, push_plainly

from phys2real.geometry import lanes
from phys2real.geometry.poses import polar, to_object_frame
from phys2real.objects.feet import ELLIPSOID, FEET, Mechanics, corners_around, standing_on
from phys2real.sim import kernel
from phys2real.task.proximity import corner_distances_by_kernel, corners_kernel, proximity_kernel

SQUARE = [(-0.1, -0.1), (0.1, -0.1), (0.1, 0.1), (-0.1, 0.1)]
ROD = 0.01
RODS = torch.tensor([ROD])


def on_ellipsoids(outline, pusher_radius, path, pose, com, radius, friction):
    feet = com.new_tensor(ELLIPSOID).expand(len(com), -1, -1)
    return kernel.push(outline, pusher_radius, path, pose, Mechanics(com, radius, feet, friction, 0 * friction))[:, 0]


@pytest.fixture
def push(device):
    def one_push(outline, start, move, com=(0.0, 0.0), radius=0.07, friction=0.5, pose=(0.0, 0.0, 0.0)):
        def tensor(value):
            return torch.tensor(np.array(value), dtype=torch.float32, device=device)

        rows = ([start, np.add(start, move)], pose, com, radius, friction)
        return on_ellipsoids(tensor([outline]), tensor([ROD]), *(tensor([row]) for row in rows))[0].cpu().numpy()

    return one_push


def test_a_push_through_the_com_only_translates(push):
    assert push(SQUARE, (-0.12, 0.03), (0.06, 0), com=(0.02, 0.03)) == pytest.approx((0.05, 0, 0), abs=1e-4)


def test_a_rod_that_misses_or_retreats_moves_nothing(push):
    assert not push(SQUARE, (-0.2, 0.111), (0.4, 0)).any()
    assert not push(SQUARE, (-0.11, 0.0), (-0.04, 0.01)).any()


@pytest.mark.parametrize(("y", "heading"), [(0.04, 0.0), (-0.06, 0.2), (0.0, -0.3)])
def test_a_sticking_contact_gives_lynchs_twist(push, y, heading):
    """Lynch, Maekawa and Tanie (1992): the twist of an ellipsoidal limit surface when the contact follows the rod."""
    c, x, (ux, uy) = 0.07, -0.1, (0.001 * math.cos(heading), 0.001 * math.sin(heading))
    scale = c**2 + x**2 + y**2
    vx, vy = ((c**2 + x**2) * ux + x * y * uy) / scale, (x * y * ux + (c**2 + y**2) * uy) / scale
    pose = push(SQUARE, (x - ROD, y), (ux, uy), radius=c, friction=5.0)
    assert pose == pytest.approx((vx, vy, (x * vy - y * vx) / c**2), rel=0.02, abs=5e-6)


@pytest.mark.parametrize("friction", [0.0, 0.2, 0.4])
@pytest.mark.parametrize("side", [-1, 1])
def test_a_sliding_contact_pushes_along_the_edge_of_the_friction_cone(push, friction, side):
    x, y, yaw = push(SQUARE, (-0.11, 0.0), (0.0002, side * 0.002), friction=friction)
    assert x > 1e-4
    assert y / x == pytest.approx(side * friction, abs=0.01)
    assert yaw == pytest.approx((-0.1 * y - side * 0.002 * x) / 0.07**2, abs=5e-5)


def test_a_long_frictionless_push_follows_the_integrated_mechanics(push):
    c, state, steps = 0.07, np.zeros(3), 6000
    for rod_x in -0.11 + 0.06 * np.arange(steps) / steps:
        normal = np.array([math.cos(state[2]), math.sin(state[2])])
        lever = (rod_x - state[0]) * normal[1] - (0.04 - state[1]) * normal[0]
        state += np.append(normal, lever / c**2) * normal[0] * (0.06 / steps) / (1 + (lever / c) ** 2)
    assert abs(state[2]) > 0.2
    assert push(SQUARE, (-0.11, 0.04), (0.06, 0), friction=0.0) == pytest.approx(state, rel=0.04)


def test_a_push_does_not_depend_on_where_the_object_is(push):
    plain = push(SQUARE, (-0.12, 0.04), (0.05, 0.01), com=(0.01, -0.02))
    turned = push(SQUARE, (0.5 - 0.04, 0.2 - 0.12), (-0.01, 0.05), com=(0.01, -0.02), pose=(0.5, 0.2, math.pi / 2))
    assert turned == pytest.approx((0.5 - plain[1], 0.2 + plain[0], math.pi / 2 + plain[2]), abs=2e-4)


@pytest.mark.parametrize("half_width", [0.1, 0.03, 0.012])
def test_a_rod_wedged_in_a_notch_carries_the_object_along(push, half_width):
    notched = [(-0.1, -0.12), (0.1, -0.12), (0.1, 0.12), (-0.1, 0.12), (-0.1, half_width), (0, 0), (-0.1, -half_width)]
    seat = -ROD * math.hypot(0.1, half_width) / half_width
    pose = push(notched, (seat, 0.0), (0.1, 0.0), com=(0.02, 0.0))
    assert pose[0] == pytest.approx(0.1, abs=2e-3)
    assert abs(pose[2]) < 0.1


def test_no_tunnelling_through_a_sheet_of_one_millimetre(push):
    sheet = [(0, -0.1), (0.001, -0.1), (0.001, 0.1), (0, 0.1)]
    assert push(sheet, (-0.02, 0), (0.3, 0))[0] == pytest.approx(0.29, abs=1e-4)


def test_a_rod_at_full_speed_never_ends_inside_the_object(obj):
    torch.manual_seed(0)
    count, outline, polygon = 1000, torch.tensor([obj.outline]), shapely.Polygon(obj.outline)
    pose, rod = torch.zeros(count, 3), polar(torch.tensor(0.2), math.tau * torch.rand(count))
    com, radius, friction = 0.02 * torch.rand(count, 2), 0.04 + 0.08 * torch.rand(count), torch.rand(count)
    for _ in range(30):
        heading = pose[:, :2] - rod + 0.05 * torch.randn(count, 2)
        target = rod + 0.1 * heading / heading.norm(dim=1, keepdim=True)
        pose, rod = on_ellipsoids(outline, RODS, torch.stack([rod, target], dim=1), pose, com, radius, friction), target
        assert polygon.distance(shapely.points(to_object_frame(rod, pose).numpy())).min() > ROD - 1e-4
    assert pose[:, :2].norm(dim=1).min() > 0.01


@pytest.mark.parametrize(("com_y", "mujoco_degrees"), [(-0.007, -33), (0.01, -20), (0.03, 20), (0.04, 31), (0.061, 28)])
def test_the_reference_push_turns_the_way_it_does_in_mujoco(push, tblock, com_y, mujoco_degrees):
    yaw = push(tblock.outline, (-0.04, 0.02), (0.125, 0), com=(0, com_y), radius=tblock.gyration_radius)[2]
    assert 10 < math.degrees(yaw) * np.sign(mujoco_degrees) < 60


def test_an_object_is_pushed_the_same_alone_in_a_row_of_lanes_or_as_on_cuda(obj, device, monkeypatch):
    torch.manual_seed(0)
    count = 3 * lanes.CPU_LANES + 5
    start = polar(torch.tensor(0.2), math.tau * torch.rand(count))
    path = torch.stack([start, start * torch.rand(count, 1), 0.03 * torch.randn(count, 2)], dim=1)
    rows = path, torch.zeros(count, 3), 0.02 * torch.rand(count, 2), 0.04 + 0.08 * torch.rand(count), torch.rand(count)
    outline = torch.tensor([obj.outline])
    together = on_ellipsoids(outline, RODS, *rows)
    assert together.any(dim=1).float().mean() > 0.7
    assert torch.equal(together[40:41], on_ellipsoids(outline, RODS, *(row[40:41] for row in rows)))

    monkeypatch.setattr(lanes, "CPU_LANES", 1)
    one_by_one = on_ellipsoids(outline.to(device), RODS.to(device), *(row.to(device) for row in rows)).cpu()
    assert (together - one_by_one).abs().amax(dim=1).quantile(0.95) < 1e-3  # rounding may tip a contact over a corner


@pytest.mark.slow
def test_environments_with_their_own_outlines_and_rods_are_each_pushed_as_if_alone(tblock):
    torch.manual_seed(0)
    padded_square = SQUARE + SQUARE[-1:] * (len(tblock.outline) - len(SQUARE))
    outlines, rods = torch.tensor([tblock.outline, padded_square] * 20), torch.tensor([0.005, 0.02] * 20)
    start = polar(torch.tensor(0.2), math.tau * torch.rand(40))
    rows = torch.stack([start, 0.2 * start], dim=1), torch.zeros(40, 3), torch.zeros(40, 2), *torch.full((2, 40), 0.07)
    together = on_ellipsoids(outlines, rods, *rows)
    for first, outline in enumerate((tblock.outline, SQUARE)):
        alone = on_ellipsoids(torch.tensor([outline]), rods[first : first + 1], *(row[first::2] for row in rows))
        assert alone.abs().max() > 0.01
        assert (together[first::2] - alone).abs().amax(dim=1).quantile(0.9) < 1e-4


def test_a_path_that_is_not_finite_ends_and_spoils_only_its_own_environment():
    path = torch.tensor([[[-0.12, 0.0], [value, 0.0]] for value in (-0.06, math.nan, math.inf)])
    pose = on_ellipsoids(torch.tensor([SQUARE]), RODS, path, torch.zeros(3, 3), torch.zeros(3, 2), *torch.ones(2, 3))
    assert pose[0].tolist() == pytest.approx((0.05, 0, 0), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("outlines", [1, 45])
def test_the_nearest_and_farthest_corner_are_those_of_all_distances(device, outlines):
    torch.manual_seed(0)
    outline, points = torch.randn(outlines, 7, 2, device=device), torch.randn(45, 2, device=device)
    expected = (outline - points[:, None]).norm(dim=2).aminmax(dim=1)
    torch.testing.assert_close(corner_distances_by_kernel(outline, points), tuple(expected))


@pytest.mark.parametrize(
    "compiled", [kernel.push_kernel(lanes=1, shares_outline=False), proximity_kernel(lanes=1), corners_kernel(lanes=1)]
)
def test_the_kernels_compile_for_sm_90(tmp_path, compiled):
    wp.compile_aot_module(compiled.module, arch=90, module_dir=tmp_path, use_ptx=False)
    (cubin,) = tmp_path.rglob("*.cubin")
    assert cubin.read_bytes().startswith(b"\x7fELF")
    assert compiled.func.__name__.encode() in cubin.read_bytes()


def random_feet(obj, count, random):
    com = random.uniform(-0.015, 0.015, (count, 2)) + obj.centroid[:2]
    corners = corners_around(np.array([obj.support]), random.random((count, FEET)))
    places = com[:, None] + (corners - com[:, None]) * random.uniform(0.4, 1.0, (count, FEET, 1))
    return com, *standing_on(places, np.full(count, 0.008), com)


def test_the_loads_on_feet_are_positive_and_balance_the_centre_of_mass(obj):
    _, feet, _ = random_feet(obj, 200, np.random.default_rng(0))
    x, y, patch, load = np.moveaxis(feet, -1, 0)
    assert load.min() > 0 and np.allclose(load.sum(axis=1), 1)
    assert np.allclose([(load * x).sum(axis=1), (load * y).sum(axis=1)], 0)
    assert np.allclose((load * np.sqrt(x**2 + y**2 + patch**2)).sum(axis=1), 1)  # so the unit is the support radius


def test_the_plain_mechanics_turn_a_dumbbell_about_its_far_foot():
    """Mason (1986): pushed across, near one of two point feet, an object pivots on the other."""
    feet = np.array([(0.0, side, 1e-4, 0.25) for side in (-1, -1, 1, 1)])
    vx, vy, spin = contact_twist(feet, np.array([0.0, 0.8]), np.array([1.0, 0.0]), np.array([0.01, 0.0]), 1.0)
    assert (vx + spin, vy) == pytest.approx((0, 0), abs=1e-5)
    assert vx - 0.8 * spin == pytest.approx(0.01)


def test_on_feet_the_kernel_follows_the_plain_mechanics_where_an_ellipsoid_does_not(tblock):
    random = np.random.default_rng(1)
    count, outline = 10, np.array(tblock.outline)
    com, feet, radius = random_feet(tblock, count, random)
    friction, height = random.uniform(0.1, 0.8, count), random.uniform(-0.09, 0.03, count)
    paths = np.stack([np.column_stack([np.full(count, x), height]) for x in (-0.036, -0.016, 0.004)], axis=1)
    plain = [push_plainly(outline, ROD, *row) for row in zip(paths, com, radius, feet, friction, strict=True)]

    def miss(feet):
        mechanics = Mechanics(com, radius, feet, friction, 0 * friction)
        poses = kernel.push_arrays(outline, np.array([ROD]), paths, np.zeros((count, 3)), mechanics)[:, 0]
        return np.linalg.norm((poses - plain) * (1, 1, tblock.gyration_radius), axis=1)

    assert np.median(miss(feet)) < 0.0005 and miss(feet).max() < 0.002
    assert np.median(miss(np.tile(ELLIPSOID, (count, 1, 1)))) > 3 * np.median(miss(feet))


def test_poses_along_the_path_are_those_of_shorter_paths_and_creep_lets_a_stuck_rod_slip():
    def push_along(path, creep, kept=1):
        mechanics = Mechanics(
            np.zeros((1, 2)), np.array([0.07]), np.array([ELLIPSOID]), np.array([5.0]), np.array([creep])
        )
        return kernel.push_arrays(np.array(SQUARE), np.array([ROD]), path[None], np.zeros((1, 3)), mechanics, kept)[0]

    path = np.linspace((-0.11, 0.0), (-0.106, 0.002), 4)
    assert np.array_equal(push_along(path, 0.0, kept=3)[1], push_along(path[:3], 0.0)[0])
    mobility = 1 + (0.1 / 0.07) ** 2  # of the contact, along the edge; as much creep again halves the force there
    assert push_along(path, mobility)[0, 2] == pytest.approx(push_along(path, 0.0)[0, 2] / 2, rel=0.1)
