"""A symmetric object keeps the yaw nearest its last, and one that is only nearly symmetric keeps its true yaw."""

import json
import math

import numpy as np
import pytest
import shapely
import trimesh
from depth_scenes import REGION, Studio, imported
from PIL import Image

from phys2real import DepthFrame
from phys2real.geometry.poses import wrap
from phys2real.geometry.transforms import planar_transform, transform, yaw_of
from phys2real.hardware.simulated_cell.rendering import Placed, RenderedBody
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.model import load_object
from phys2real.perception.depth.client import WantedObject
from phys2real.perception.depth.pipeline import STILL_FRAMES, DepthPipeline
from phys2real.perception.depth.plane import find_table
from phys2real.perception.depth.recordings import RecordedFrame
from phys2real.perception.depth.replay import RecordingTracker
from phys2real.perception.depth.surface import SurfaceModel, require_mesh
from phys2real.perception.depth.tracking import PoseTracker
from phys2real.perception.depth.view import PosedFrame

HERE = (0.55, 0.12)
THERE = (0.62, -0.1)
HEIGHT = 0.045


def toy(lobes, error=0.0, seed=0):
    """A mesh with so many lobes, or a disc with 0, and its outline. `error` warps it by up to so much, as a scan is."""
    angles = np.linspace(0, math.tau, 120, endpoint=False)
    first, second = np.random.default_rng(seed).uniform(0, math.tau, 2)
    warp = error / 2 * (np.sin(2 * angles + first) + np.sin(4 * angles + second))
    radii = 0.055 + 0.016 * np.cos(lobes * angles) * (lobes > 0) + warp
    outline = radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    fan = [(index, (index + 1) % len(outline), len(outline)) for index in range(len(outline))]
    return trimesh.creation.extrude_triangulation(np.vstack([outline, (0, 0)]), fan, HEIGHT), outline


def with_knob(mesh):
    """The mesh with a knob on its top, 16 mm wide and 12 mm high."""
    return mesh + trimesh.creation.box(bounds=[(0.027, -0.008, HEIGHT), (0.043, 0.008, HEIGHT + 0.012)])


def lying(mesh, place, yaw):
    return Placed(RenderedBody(mesh, (0.7, 0.4, 0.2)), planar_transform((*place, yaw), 0.0))


def degrees_between(yaw, other):
    return math.degrees(abs(wrap(yaw - other)))


@pytest.mark.parametrize(("lobes", "order"), [(2, 2), (3, 3), (7, 7), (12, 12), (0, math.inf)])
def test_the_order_of_a_symmetry_is_found_in_a_warped_and_tilted_scan_and_a_knob_breaks_it(lobes, order):
    mesh, outline = toy(lobes, error=0.0012)
    tilted = mesh.copy().apply_transform(trimesh.transformations.rotation_matrix(math.radians(2), (1, 0, 0)))
    assert SurfaceModel.of_mesh(tilted, outline).symmetry_order == order
    assert SurfaceModel.of_mesh(with_knob(mesh), outline).symmetry_order == 1


@pytest.mark.parametrize("lobes", [3, 7, 0])
def test_an_object_that_is_found_again_keeps_the_equal_yaw_nearest_its_last(lobes):
    studio = Studio(1)
    scan, outline = toy(lobes, error=0.0014)
    real, _ = toy(lobes, error=0.0014, seed=1)
    tracker = PoseTracker(SurfaceModel.of_mesh(scan, outline), REGION, None, search_interval=0.0)
    first = tracker.update(studio.capture(lying(real, HERE, 0.3))).pose[2]
    for step, place in enumerate([THERE, HERE], start=1):
        turn = math.tau * step / (lobes or 3.7)
        estimate = tracker.update(studio.capture(lying(real, place, 0.3 + turn)))
        assert math.dist(estimate.pose[:2], place) < 0.003
        assert degrees_between(estimate.pose[2], first) < 5


def test_at_rest_a_toy_whose_scan_is_rough_keeps_its_yaw_through_new_searches():
    studio = Studio(204)
    scan, outline = toy(3, error=0.004, seed=204)  # so rough that the first search leaves the yaw open
    tracker = PoseTracker(SurfaceModel.of_mesh(scan, outline), REGION, None, search_interval=0.0)
    resting = lying(toy(3)[0], HERE, np.random.default_rng(204).uniform(-3, 3))
    first, *rest = (tracker.update(studio.capture(resting)) for _ in range(3))
    assert first.yaw_source is None
    assert max(degrees_between(estimate.pose[2], first.pose[2]) for estimate in rest) < 5


def test_the_yaw_of_a_toy_at_rest_does_not_leap_when_the_camera_of_a_recording_does():
    scan, outline = toy(3, error=0.0014)
    replay = RecordingTracker(SurfaceModel.of_mesh(scan, outline), None)
    yaws = []
    for number in range(4):
        camera = transform((0, 0, 0.05 * (number % 2))) @ ROBOT_FROM_CAMERA
        frame = Studio(number, camera).capture(lying(toy(3)[0], HERE, 0.5)).frame
        yaws.append(yaw_of(camera @ replay.follow(RecordedFrame(number, frame)).camera_from_object))
    assert max(degrees_between(yaw, yaws[0]) for yaw in yaws) < 5


def test_the_live_tracker_keeps_the_yaw_from_one_trial_to_the_next():
    studio = Studio(2)
    scan, outline = toy(3, error=0.002)
    pipeline = DepthPipeline(studio.camera, REGION, {"toy": WantedObject(SurfaceModel.of_mesh(scan, outline))})
    yaws = []
    for trial in range(3):
        frame = studio.renderer.render([lying(scan, HERE, 0.3 + trial * math.tau / 3)], float(trial))
        pipeline.pause()
        for _ in range(STILL_FRAMES):
            pipeline.process(frame, studio.posture())
        pipeline.look()
        yaws.append(pipeline.process(frame, studio.posture())["toy"].estimate.pose[2])
    assert max(degrees_between(yaw, yaws[0]) for yaw in yaws) < 5


@pytest.mark.parametrize("lobes", [3, 7, 0])
def test_an_object_with_a_knob_is_found_at_its_true_yaw_whatever_its_last(lobes):
    studio = Studio(3)
    mesh, outline = toy(lobes)
    mesh = with_knob(mesh)
    tracker = PoseTracker(SurfaceModel.of_mesh(mesh, outline), REGION, None, search_interval=0.0)
    for step, place in enumerate([HERE, THERE, HERE]):
        yaw = 0.3 + math.tau * 2 * step / (lobes or 5)
        assert degrees_between(tracker.update(studio.capture(lying(mesh, place, yaw))).pose[2], yaw) < (
            3 if lobes else 10
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scene", "name", "is_symmetric"),
    [
        ("0000", "gelatin_box", True),
        pytest.param("0050", "tomato_soup_can", True, marks=pytest.mark.long),
        pytest.param("0000", "foam_brick", False, marks=pytest.mark.long),
    ],
)
def test_in_real_frames_a_scan_keeps_its_last_yaw_unless_it_is_seen_to_differ(
    real_data, tmp_path, scene, name, is_symmetric
):
    folder = imported(real_data / "depth" / scene / "meshes" / f"{name}.stl", tmp_path)
    surface = SurfaceModel.of_mesh(require_mesh(folder), load_object(folder).outline)
    camera = json.loads((real_data / "depth" / scene / "scene_camera.json").read_text())["4"]
    depth = np.array(Image.open(real_data / "depth" / scene / "depth/000004.png")) * camera["depth_scale"] / 1000
    frame = DepthFrame(depth.astype(np.float32), tuple(camera["cam_K"][index] for index in (0, 4, 2, 5)), 0.0).thinned()
    posed = PosedFrame(frame, find_table(frame))

    def found_after(last_yaw):
        return PoseTracker(surface, shapely.box(-0.5, 0.2, 0.5, 1.3), None, 0.0, last_yaw).update(posed).pose[2]

    best = found_after(None)
    assert degrees_between(found_after(best + math.pi), best + math.pi * is_symmetric) < 5
