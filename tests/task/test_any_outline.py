"""The task in varied environments: polygons, equal yaws, and a view that no frame or mirror changes."""

import math

import numpy as np
import pytest
import shapely
import torch

from phys2real.geometry.outlines import padded
from phys2real.geometry.poses import moved, to_base_frame, to_object_frame
from phys2real.geometry.workspaces import kept_in_polygon
from phys2real.objects.model import object_of_outline
from phys2real.objects.pusher import Pusher
from phys2real.objects.shapes import generate_shapes
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.task.action import action_to_target
from phys2real.task.proximity import signed_distance_by_kernel
from phys2real.task.rewards import progress
from phys2real.task.scene import FREE, ROUND, Scene, nearest_goal
from phys2real.task.settings import GENERAL_TASK, TaskSettings
from phys2real.task.state import RobotState
from phys2real.task.terms import observation_terms, observe
from phys2real.task.transitions import to_object_belief, transitions
from phys2real.task.workspace import PolygonWorkspace, Workspace

SLOTTED = [(0.2, -0.4), (0.8, -0.4), (0.8, -0.005), (0.5, -0.005), (0.5, 0.005), (0.8, 0.005), (0.8, 0.4), (0.3, 0.4)]


@pytest.fixture(scope="module")
def shapes():
    return generate_shapes(70, seed=2)


def test_the_kernel_gives_shapelys_distances(shapes, device):
    points = 0.1 * torch.randn(len(shapes), 30, 2, generator=torch.Generator().manual_seed(0))
    outlines = torch.as_tensor(padded([shape.outline for shape in shapes]))
    distance, normal = (part.cpu() for part in signed_distance_by_kernel(outlines.to(device), points.to(device)))
    for shape, given, found, outward in zip(shapes, points.numpy(), distance.numpy(), normal.numpy(), strict=True):
        polygon = shapely.Polygon(shape.outline)
        sign = np.where(shapely.contains_xy(polygon, given), -1, 1)
        assert found == pytest.approx(sign * shapely.distance(polygon.exterior, shapely.points(given)), abs=1e-6)
        nearest = shapely.points(given - outward * found[:, None])
        assert shapely.distance(polygon.exterior, nearest) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("as_array", [np.asarray, lambda values: torch.tensor(values, dtype=torch.float32)])
def test_no_move_leaves_a_polygon_or_jumps_its_slot(as_array):
    rng = np.random.default_rng(0)
    polygon = shapely.Polygon(SLOTTED)
    rods = rng.uniform((0.2, -0.4), (0.8, 0.4), (3000, 2))
    rods = rods[shapely.contains_xy(polygon, rods)]
    for _ in range(6):  # by the second step, many are on an edge
        wanted = rods + rng.normal(0, 0.05, rods.shape)
        targets = np.asarray(kept_in_polygon(as_array(rods), as_array(wanted), as_array([SLOTTED]), 0.04), float)
        ways = shapely.linestrings(np.stack([rods, targets], axis=1))
        assert shapely.covers(polygon.buffer(3e-5), ways).all() and shapely.length(ways).max() <= 0.04 + 3e-5
        assert shapely.contains_xy(polygon, targets).all()
        is_plain = shapely.contains(polygon.buffer(-0.001), shapely.linestrings(np.stack([rods, wanted], axis=1)))
        is_plain &= np.hypot(*(wanted - rods).T) < 0.039
        assert targets[is_plain] == pytest.approx(wanted[is_plain], abs=1e-6)
        rods = targets


def test_a_rod_that_presses_on_an_edge_slides_along_it():
    target = kept_in_polygon(np.array([(0.6, -0.3999)]), np.array([(0.62, -0.42)]), np.array([SLOTTED]), 0.04)
    assert target[0] == pytest.approx((0.62, -0.4), abs=1e-4)


def test_a_polygon_cuts_the_ring():
    workspace = Workspace(polygon=[(0.0, -0.3), (0.7, -0.3), (0.7, 1.0), (0.0, 1.0)])
    assert workspace.contains(0.5, 0.5) and not workspace.contains(0.5, -0.35) and not workspace.contains(0.1, 0.1)
    assert all(workspace.contains(x, y, tolerance=1e-9) for x, y in workspace.outline())
    assert workspace.contains(*workspace.nearest(0.75, -0.4))
    settings = TaskSettings(workspace=workspace)
    goals = PushTask(object_of_outline([(0, 0), (0.05, 0), (0, 0.05)]), settings, 500, "cpu").conditions.goal
    assert goals[:, 1].min() == pytest.approx(-0.3 + settings.goal_margin, abs=0.01)
    assert all(settings.accepts_goal(x, y) for x, y, _ in goals.tolist())


def test_varied_tables_start_clear_inside_and_with_a_carried_com(shapes):
    task = PushTask(shapes, GENERAL_TASK, 3 * len(shapes), "cpu")
    scene, drawn = task.scene, task.conditions
    assert scene.pusher_radius[[0, -1]].tolist() == pytest.approx((0.003, 0.03))
    assert 0.2 < (scene.workspace[:, 0] < 0).float().mean() < 0.5  # the polygons
    for row, shape in enumerate(task.objects):
        body = shapely.Polygon(to_base_frame(shape.outline, drawn.start[row].numpy()))
        boundary = shapely.Polygon(scene.boundary[row].numpy())
        rod = shapely.Point(drawn.rod_start[row].tolist())
        assert body.distance(rod) > scene.pusher_radius[row] and boundary.buffer(1e-5).contains(rod)
        assert boundary.buffer(-0.05).contains(shapely.Point(drawn.goal[row, :2].tolist()))
        assert shapely.Polygon(shape.com_region).buffer(1e-6).contains(shapely.Point(drawn.com[row].tolist()))


def test_the_nearest_equal_goal_covers_the_same_ground():
    square = np.array([(0.1, 0.0), (0.2, 0.0), (0.2, 0.1), (0.1, 0.1)])  # its origin is outside it
    centroid, goal = square.mean(axis=0), np.array([0.5, 0.1, 0.3])
    poses = np.column_stack([np.zeros((50, 2)), np.linspace(-7, 7, 50)])
    found = nearest_goal(goal, poses, np.array(4.0), centroid)
    assert np.abs((found[:, 2] - poses[:, 2] + math.pi) % math.tau - math.pi).max() <= math.pi / 4
    for pose in found:
        assert (
            shapely.Polygon(to_base_frame(square, pose)).hausdorff_distance(
                shapely.Polygon(to_base_frame(square, goal))
            )
            < 1e-9
        )
    assert (nearest_goal(goal, poses, np.array(1.0), centroid) == goal).all()
    assert nearest_goal(goal, poses, np.array(float(FREE)), centroid)[:, :2] == pytest.approx(
        np.tile(goal[:2], (50, 1))
    )
    centres = to_base_frame(centroid, nearest_goal(goal, poses, np.array(float(ROUND)), centroid))
    assert centres == pytest.approx(np.tile(to_base_frame(centroid, goal), (50, 1)))


def test_spinning_earns_nothing_when_any_yaw_will_do(tblock):
    task = PushTask(tblock, TaskSettings(goal_yaw="free"), 8, "cpu")
    start, rod = task.conditions.start, task.conditions.rod_start
    task.command(task.state(start, rod), torch.zeros(8, 2))
    assert progress(task.scene, task.state(start + torch.tensor([0, 0, 0.5]), rod)).abs().max() < 1e-3


def _view(outline, polygon, frames, goal, com):
    """The policy's features, its target for one action, and the students' features."""
    scene = Scene.of(object_of_outline(outline), Pusher(), PolygonWorkspace(polygon=polygon)).map(torch.as_tensor)
    frames, goal, com = (torch.tensor(values, dtype=torch.float32) for values in (frames, goal, com))
    state = RobotState(scene, GENERAL_TASK, frames[:, -1], goal, com)
    terms = [term for group in ("policy", "com") for term in observation_terms(GENERAL_TASK)[group]]
    features = observe(terms, scene, state)
    target = action_to_target(torch.tensor([[-0.4, 0.7]]).expand(len(goal), -1), scene, state)
    return features.numpy(), target.numpy(), transitions(scene, GENERAL_TASK, frames).numpy()


def test_the_policy_sees_the_same_in_another_frame_and_in_a_mirror():
    rng = np.random.default_rng(0)
    outline = np.array([(-0.05, -0.1), (0.04, -0.08), (0.05, -0.03), (0.0, -0.02), (0.01, 0.11), (-0.04, 0.09)])
    poses, goal = rng.uniform((0.4, -0.3, -3), (0.6, -0.1, 3), (2, 200, 3))
    poses = poses[:, None] + rng.normal(0, 0.01, (200, 2, 3))
    rods = poses[..., :2] + rng.normal(0, 0.08, (200, 1, 2)) + rng.normal(0, 0.01, (200, 2, 2))
    frames, com = np.concatenate([poses, rods, rods + 0.01], axis=-1), rng.normal(0, 0.02, (200, 2))
    features, target, steps = _view(outline, SLOTTED, frames, goal, com)

    def agrees(found, expected):
        return np.mean(np.abs(found - expected).reshape(200, -1).max(axis=1) < 2e-3) > 0.97  # but for near ties

    frame = np.array([0.3, -0.1, 0.7])
    reframed = np.concatenate([moved(poses, frame), frames[..., 3:]], axis=-1)
    found = _view(to_object_frame(outline, frame), SLOTTED, reframed, moved(goal, frame), to_object_frame(com, frame))
    assert all(map(agrees, found, (features, target, steps)))

    flip = np.array([1, -1, -1, 1, -1, 1, -1])
    found = _view(outline * flip[:2], (SLOTTED * flip[:2]).tolist(), frames * flip, goal * flip[:3], com * flip[:2])
    assert agrees(found[0], features) and agrees(found[1] * flip[:2], target)


def test_the_students_estimate_comes_back_in_the_objects_frame():
    bar = to_base_frame([(-0.01, -0.1), (0.01, -0.1), (0.01, 0.1), (-0.01, 0.1)], (0.2, 0.0, -1.0))
    scene = Scene.of(object_of_outline(bar), Pusher(), Workspace()).map(torch.as_tensor)
    mean, sigma = to_object_belief(scene, GENERAL_TASK, torch.tensor([[0.0, 1.0]]), torch.tensor([[0.0, 1.0]]))
    along = math.hypot(0.02, 0.2) / 12**0.5 * np.array([math.sin(1.0), math.cos(1.0)])
    assert mean[0].numpy() == pytest.approx(along + np.array((0.2, 0.0)), abs=1e-5)
    assert sigma[0].numpy() == pytest.approx(along, abs=1e-5)


@pytest.mark.slow
def test_random_actions_keep_every_varied_environment_finite_and_its_rod_inside(shapes, device):
    env = PlanarEnv(PushTask(shapes, GENERAL_TASK, len(shapes), device), episode_steps=20)
    torch.manual_seed(0)
    for _ in range(45):
        observations, reward, *_ = env.step(torch.randn(len(shapes), 2, device=device) * 2)
        assert reward.isfinite().all() and all(values.isfinite().all() for values in observations.values())
        assert env.state.contact.edges.rod.clearance.min() > -0.015  # the servo rounds corners off
