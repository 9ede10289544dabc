"""The arm's own guards against obstacles, and obstacles in the simulated cell.

The long tests run whole trials. Their rules are also checked in test_guards.py and simulated_cell/test_client.py.
"""

import math

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

import phys2real
from phys2real import InputError, Obstacle, Phys2RealError
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import plan_approach
from phys2real.hardware.cell import EXAMPLE_CELL, read_cell
from phys2real.hardware.compatibility import require_compatible
from phys2real.hardware.safety import KeepOutZone, SetPoint, require_room_for_links
from phys2real.objects.fr3 import pushing_posture
from phys2real.objects.pusher import WRIST_REACH
from phys2real.perception.observations import TablePlane
from phys2real.task.settings import TaskSettings

HOOK = [(0.45, 0.0), (0.6, 0.0), (0.6, 0.1), (0.599, 0.1), (0.599, 0.001), (0.45, 0.001)]
POST = shapely.box(0.4, 0.28, 0.44, 0.32).exterior.coords[:-1]
OBSTACLES = (Obstacle(polygon=HOOK, height=0.03), Obstacle(polygon=POST, height=0.14))
BLOCK = "[[obstacles]]\npolygon = [[0.47, -0.02], [0.53, -0.02], [0.53, 0.02], [0.47, 0.02]]\n"


@settings(max_examples=60)
@given(st.lists(st.tuples(st.floats(-1, 1), st.floats(-1, 1), st.integers(1, 200)), max_size=8))
def test_no_sequence_of_targets_takes_the_rod_or_the_wrist_into_an_obstacle(cell, outputs):
    set_point = SetPoint((0.55, 0.05), cell.workspace, cell.limits, KeepOutZone(OBSTACLES, cell.pusher))
    path = [set_point.position] * 2
    for x, y, ticks in outputs:
        for tick in range(ticks):
            if tick % 40 == 0:
                set_point.aim(set_point.position + np.array([x, y]), set_point.position, seconds=0.4)
            set_point.advance(0.01)
            path.append(set_point.position)
    assert shapely.LineString(path).distance(shapely.Polygon(HOOK)) > cell.pusher.radius
    assert shapely.LineString(path).distance(shapely.Polygon(POST)) > cell.pusher.radius + WRIST_REACH
    assert np.linalg.norm(np.diff(path, axis=0), axis=1).max() <= 0.01 * cell.limits.speed + 1e-9


def test_the_rod_slides_along_the_keep_out_zone(cell):
    set_point = SetPoint((0.48, 0.02), cell.workspace, cell.limits, KeepOutZone(OBSTACLES, cell.pusher))
    set_point.aim((0.51, -0.005), set_point.position, seconds=0.4)
    for _ in range(200):
        set_point.advance(0.005)
    assert set_point.position == pytest.approx((0.51, 0.014), abs=1e-3)


@pytest.mark.parametrize("height", [0.1, 0.15, 0.35])
def test_wherever_the_keep_out_zone_allows_the_rod_the_arms_meshes_clear_the_obstacle(cell, height):
    from phys2real.hardware.simulated_cell.rendering import ArmBodies

    obstacle = Obstacle(polygon=shapely.box(0.4, 0.0, 0.46, 0.06).exterior.coords[:-1], height=height)
    keep_out = KeepOutZone([obstacle], cell.pusher)
    arm = ArmBodies(cell.pusher)
    spots = [
        keep_out.nearest_allowed(spot)
        for spot in np.random.default_rng(0).uniform((0.33, -0.2), (0.76, 0.25), (150, 2))
    ]
    spots = [spot for spot in spots if cell.workspace.contains(*spot)]
    assert len(spots) > 20
    for spot in spots:
        assert not meets_the_arm(arm, np.append(spot, cell.pushing_height), cell, obstacle)


def post(x, y, height, side=0.04):
    return Obstacle(
        polygon=shapely.Point(x, y).buffer(side / 2, cap_style="square").exterior.coords[:-1], height=height
    )


def meets_the_arm(arm, tip, cell, obstacle):
    """By the links' meshes, with the rod upright at this tip."""
    for body, place in arm.at(pushing_posture(tip[:2], tip[2] + cell.pusher.length))[1:]:
        points = body.hull @ place[:3, :3].T + place[:3, 3]
        low = points[points[:, 2] < cell.table_height + obstacle.top, :2]
        if shapely.multipoints(low).convex_hull.intersects(shapely.Polygon(obstacle.polygon)):
            return True
    return False


def test_the_approach_passes_over_what_is_in_its_way_and_lands_beside_it(cell, tblock):
    crowded = cell.with_obstacles([*OBSTACLES, post(0.6, -0.6, 0.25)])
    tip = np.array([0.45, 0.5, 0.02])
    _, over, down = plan_approach(crowded, TablePlane(0.0), tblock, (0.52, -0.13, 0.0), tip, UPRIGHT)
    assert 0.14 + 0.03 < min(over.start.height, over.end.height) < 0.25
    assert shapely.Point(down.at(math.inf)[0][:2]).distance(shapely.Polygon(HOOK)) > cell.pusher.radius + 0.01


def test_the_approach_never_takes_any_link_into_an_obstacle_of_any_height_anywhere(cell, tblock):
    from phys2real.hardware.simulated_cell.rendering import ArmBodies

    arm = ArmBodies(cell.pusher)
    random = np.random.default_rng(0)
    planned = 0
    for _ in range(80):
        obstacle = post(*random.uniform((-0.35, -0.7), (0.9, 0.7)), height=random.uniform(0.1, 0.7))
        tip = np.array([*random.uniform((0.35, -0.45), (0.55, -0.2)), random.uniform(0.02, 0.55)])
        crowded = cell.with_obstacles([obstacle])
        try:
            require_room_for_links([obstacle], cell)
            legs = plan_approach(crowded, TablePlane(0.0), tblock, (0.5, 0.25, 0.0), tip, UPRIGHT)
        except InputError:
            continue
        if not meets_the_arm(arm, tip, cell, obstacle):
            planned += 1
            tips = [leg.at(share * leg.seconds)[0] for leg in legs for share in np.linspace(0.2, 1, 5)]
            assert not any(meets_the_arm(arm, each, cell, obstacle) for each in tips)
    assert planned > 25


def test_a_camera_stand_can_be_listed_unless_the_arm_could_hit_it(cell, tblock):
    stand = cell.with_obstacles([post(1.2, 0.0, height=1.0)])
    require_compatible(stand, tblock, TaskSettings())
    legs = plan_approach(stand, TablePlane(0.0), tblock, (0.5, 0.2, 0.0), np.array([0.5, -0.2, 0.03]), UPRIGHT)
    assert max(leg.end.height for leg in legs) < 0.1
    with pytest.raises(InputError, match=r"elbow could hit the obstacle at \(-0.25, 0.00\)"):
        require_compatible(cell.with_obstacles([post(-0.25, 0.0, height=1.0)]), tblock, TaskSettings())
    between = cell.with_obstacles([post(0.5, -0.1, height=1.0)])
    with pytest.raises(InputError, match="cannot pass over"):
        plan_approach(between, TablePlane(0.0), tblock, (0.45, 0.35, 0.0), np.array([0.4, -0.45, 0.03]), UPRIGHT)


def test_an_arm_needs_every_height(tmp_path, dead_host):
    (tmp_path / "cell.toml").write_text(EXAMPLE_CELL.read_text() + BLOCK)
    with pytest.raises(InputError, match="give each obstacle its height"):
        read_cell(tmp_path / "cell.toml")
    (tmp_path / "task.toml").write_text(BLOCK)
    with pytest.raises(InputError, match="has no height"):
        phys2real.deploy("tblock", dead_host, cell=EXAMPLE_CELL, task=tmp_path / "task.toml")


@pytest.mark.long
def test_the_real_client_takes_the_object_around_a_block(tmp_path):
    (tmp_path / "cell.toml").write_text(f"{EXAMPLE_CELL.read_text()}{BLOCK}height = 0.05\n")
    options = {"object": "tblock", "cell": tmp_path / "cell.toml", "seconds": 60, "out": tmp_path / "out"}
    (trial,) = phys2real.deploy("any", "sim", **options).trials
    assert trial.success and len(trial.obstacles) == 1 and trial.true_end is not None


@pytest.mark.long
def test_with_no_route_the_arm_does_not_move(tmp_path):
    (tmp_path / "task.toml").write_text("[[obstacles]]\npolygon = [[0.3, 0], [0.9, 0], [0.9, 0.01]]\nheight = 0.05")
    with pytest.raises(Phys2RealError, match="There is no route"):
        phys2real.deploy("any", "sim", object="tblock", task=tmp_path / "task.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_the_camera_supplies_a_box_that_the_controller_was_not_told_of(tmp_path):
    options = {"object": "tblock", "tracker": "depth", "plant": ["box_x=0.5", "box_y=0"], "seconds": 1}
    (trial,) = phys2real.deploy("any", "sim", out=tmp_path / "out", **options).trials
    (seen,) = trial.obstacles
    box = shapely.box(0.47, -0.03, 0.53, 0.03)
    shadow = shapely.box(0.37, -0.04, 0.53, 0.03)  # by similar triangles, from the camera's height and distance
    assert shapely.Polygon(seen.polygon).contains(box) and shadow.buffer(0.1).contains(shapely.Polygon(seen.polygon))
    assert seen.height == pytest.approx(0.05, abs=0.008)


def pushed_with_a_camera(tmp_path, *plant, **options):
    options = {"object": "tblock", "tracker": "depth", "seconds": 40, "out": tmp_path / "out"} | options
    (trial,) = phys2real.deploy("any", "sim", plant=plant, **options).trials
    assert trial.touched is False and trial.fell is False
    return trial


@pytest.mark.long
def test_the_arm_waits_for_a_box_that_is_put_down_in_the_way_and_goes_around_it(tmp_path):
    start = ["start_x=0.5", "start_y=0.36"]
    trial = pushed_with_a_camera(tmp_path, *start, "box_x=0.6", "box_y=-0.08", "box_at=5", goal=(0.5, -0.3, 0.0))
    assert trial.success and len(trial.obstacles) == 1 and 1 < trial.waited < 4


@pytest.mark.long
def test_the_arm_stops_for_a_box_that_is_put_down_beside_the_object(tmp_path):
    trial = pushed_with_a_camera(tmp_path, "box_x=0.6", "box_y=0.15", "box_at=0.5")
    assert trial.stop == "intrusion" and trial.waited < 0.5


@pytest.mark.long
def test_the_rod_keeps_off_the_far_side_of_an_upturned_bowl(tmp_path):
    assert pushed_with_a_camera(tmp_path, "bowl_x=0.66", "bowl_y=0", "start_y=0.28", goal=(0.5, -0.28, 0.0)).obstacles


@pytest.mark.slow
@pytest.mark.parametrize("is_seen", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_goal_beyond_the_tables_edge_is_refused_before_the_arm_moves(tmp_path, is_seen):
    (tmp_path / "task.toml").write_text("table = [[0, -0.19], [1, -0.19], [1, 0.6], [0, 0.6]]")
    edge = {"tracker": "depth", "plant": "edge_y=-0.19"} if is_seen else {"task": tmp_path / "task.toml"}
    with pytest.raises(Phys2RealError, match="edge"):
        phys2real.deploy("any", "sim", object="hammer", goal=(0.5, -0.2, math.pi), out=tmp_path / "out", **edge)
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_the_ground_truth_fails_a_trial_whose_object_goes_over_an_edge_that_nothing_saw(tmp_path):
    (trial,) = phys2real.deploy("any", "sim", object="tblock", plant="edge_y=-0.05", out=tmp_path / "out").trials
    assert trial.fell and not trial.success


@pytest.mark.long
def test_the_ground_truth_fails_a_trial_that_hits_a_box_which_nothing_saw(tmp_path):
    (trial,) = phys2real.deploy(
        "any", "sim", object="tblock", plant="box_x=0.5", seconds=8, out=tmp_path / "out"
    ).trials
    assert not trial.success and "saw a touch" in trial.detail
