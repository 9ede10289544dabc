"""The kernel against the closed-form mechanics of quasi-static pushing."""

import math

import numpy as np
import pytest
import shapely
import torch
import warp as wp

from phys2real.dynamics import kernel, lanes
from phys2real.dynamics.proximity import corner_distances_on_tables, corners_kernel, proximity_kernel
from phys2real.geometry.poses import polar, to_object_frame

SQUARE = [(-0.1, -0.1), (0.1, -0.1), (0.1, 0.1), (-0.1, 0.1)]
ROD = 0.01
RODS = torch.tensor([ROD])


@pytest.fixture
def push(device):
    def one_push(outline, start, move, com=(0.0, 0.0), radius=0.07, friction=0.5, pose=(0.0, 0.0, 0.0)):
        def tensor(value):
            return torch.tensor(np.array(value), dtype=torch.float32, device=device)

        rows = ([start, np.add(start, move)], pose, com, radius, friction)
        return kernel.push(tensor([outline]), tensor([ROD]), *(tensor([row]) for row in rows))[0].cpu().numpy()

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


def test_a_push_does_not_depend_on_where_the_table_is(push):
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
        pose, rod = kernel.push(outline, RODS, torch.stack([rod, target], dim=1), pose, com, radius, friction), target
        assert polygon.distance(shapely.points(to_object_frame(rod, pose).numpy())).min() > ROD - 1e-4
    assert pose[:, :2].norm(dim=1).min() > 0.01


@pytest.mark.parametrize(("com_y", "mujoco_degrees"), [(-0.007, -33), (0.01, -20), (0.03, 20), (0.04, 31), (0.061, 28)])
def test_the_reference_push_turns_the_way_it_does_in_mujoco(push, tblock, com_y, mujoco_degrees):
    yaw = push(tblock.outline, (-0.04, 0.02), (0.125, 0), com=(0, com_y), radius=tblock.gyration_radius)[2]
    assert 10 < math.degrees(yaw) * np.sign(mujoco_degrees) < 60


def test_a_table_is_pushed_the_same_alone_in_a_row_of_lanes_or_as_on_cuda(obj, device, monkeypatch):
    torch.manual_seed(0)
    count = 3 * lanes.CPU_LANES + 5
    start = polar(torch.tensor(0.2), math.tau * torch.rand(count))
    path = torch.stack([start, start * torch.rand(count, 1), 0.03 * torch.randn(count, 2)], dim=1)
    rows = path, torch.zeros(count, 3), 0.02 * torch.rand(count, 2), 0.04 + 0.08 * torch.rand(count), torch.rand(count)
    outline = torch.tensor([obj.outline])
    together = kernel.push(outline, RODS, *rows)
    assert together.any(dim=1).float().mean() > 0.7
    assert torch.equal(together[40:41], kernel.push(outline, RODS, *(row[40:41] for row in rows)))

    monkeypatch.setattr(lanes, "CPU_LANES", 1)
    one_by_one = kernel.push(outline.to(device), RODS.to(device), *(row.to(device) for row in rows)).cpu()
    assert (together - one_by_one).abs().amax(dim=1).quantile(0.95) < 1e-3  # rounding may tip a contact over a corner


@pytest.mark.slow
def test_tables_with_their_own_outlines_and_rods_are_each_pushed_as_if_alone(tblock):
    torch.manual_seed(0)
    padded_square = SQUARE + SQUARE[-1:] * (len(tblock.outline) - len(SQUARE))
    outlines, rods = torch.tensor([tblock.outline, padded_square] * 20), torch.tensor([0.005, 0.02] * 20)
    start = polar(torch.tensor(0.2), math.tau * torch.rand(40))
    rows = torch.stack([start, 0.2 * start], dim=1), torch.zeros(40, 3), torch.zeros(40, 2), *torch.full((2, 40), 0.07)
    together = kernel.push(outlines, rods, *rows)
    for first, outline in enumerate((tblock.outline, SQUARE)):
        alone = kernel.push(torch.tensor([outline]), rods[first : first + 1], *(row[first::2] for row in rows))
        assert alone.abs().max() > 0.01
        assert (together[first::2] - alone).abs().amax(dim=1).quantile(0.9) < 1e-4


def test_a_path_that_is_not_finite_ends_and_spoils_only_its_own_table():
    path = torch.tensor([[[-0.12, 0.0], [value, 0.0]] for value in (-0.06, math.nan, math.inf)])
    pose = kernel.push(torch.tensor([SQUARE]), RODS, path, torch.zeros(3, 3), torch.zeros(3, 2), *torch.ones(2, 3))
    assert pose[0].tolist() == pytest.approx((0.05, 0, 0), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("outlines", [1, 45])
def test_the_nearest_and_farthest_corner_are_those_of_all_distances(device, outlines):
    torch.manual_seed(0)
    outline, points = torch.randn(outlines, 7, 2, device=device), torch.randn(45, 2, device=device)
    expected = (outline - points[:, None]).norm(dim=2).aminmax(dim=1)
    torch.testing.assert_close(corner_distances_on_tables(outline, points), tuple(expected))


@pytest.mark.parametrize(
    "compiled", [kernel.push_kernel(lanes=1, shares_outline=False), proximity_kernel(lanes=1), corners_kernel(lanes=1)]
)
def test_the_kernels_compile_for_sm_90(tmp_path, compiled):
    wp.compile_aot_module(compiled.module, arch=90, module_dir=tmp_path, use_ptx=False)
    (cubin,) = tmp_path.rglob("*.cubin")
    assert cubin.read_bytes().startswith(b"\x7fELF")
    assert compiled.func.__name__.encode() in cubin.read_bytes()
