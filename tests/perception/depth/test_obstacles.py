"""What else the depth camera finds on the table, before a trial and during it."""

import json

import numpy as np
import pytest
import shapely
import trimesh
from depth_scenes import REGION, Studio

from phys2real import Obstacle
from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.simulated_cell.client import DEFAULT_CELL
from phys2real.hardware.simulated_cell.faults import PROP_CORNERS, Prop
from phys2real.hardware.simulated_cell.rendering import DepthRenderer, Placed, RenderedBody
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.perception.depth.client import WantedObject
from phys2real.perception.depth.obstacles import SETTLING_SECONDS, ObstacleMonitor
from phys2real.perception.depth.pipeline import STILL_FRAMES, DepthPipeline
from phys2real.perception.depth.plane import find_table
from phys2real.perception.depth.recordings import FrameFolder
from phys2real.perception.observations import TablePlane

START = (0.5, 0.25, 0.3)
ROD = (0.4, 0.02)
SHAPES = PROP_CORNERS | {
    "book": trimesh.creation.box(bounds=[(-0.07, -0.1, 0), (0.07, 0.1, 0.015)]).vertices,
    "pen": trimesh.creation.box(bounds=[(-0.005, -0.005, 0), (0.005, 0.005, 0.09)]).vertices,
}


def prop(name, x, y, z=0.0, **looks):
    body = RenderedBody(trimesh.convex.convex_hull(SHAPES[name]), (0.4, 0.4, 0.5), **looks)
    return Placed(body, planar_transform((x, y, 0.0), z))


def holds(obstacles, points):
    """Whether each of the points (n, 3) is in one of the prisms."""
    x, y, z = np.transpose(points)
    return np.any([shapely.contains_xy(shapely.Polygon(each.polygon), x, y) & (z <= each.top) for each in obstacles], 0)


def corners_of(placed):
    return trimesh.transform_points(placed.body.hull * (1, 1, 0.97), placed.robot_from_body)


class Surveyed:
    """A pipeline that has surveyed the T-block among these things."""

    def __init__(self, thing, surface, *things, table=None, cell=DEFAULT_CELL):
        self.studio = Studio(seed=len(things))
        if table is not None:
            self.studio.renderer = DepthRenderer(ROBOT_FROM_CAMERA, TablePlane(0.0), 0, table)
        self.things = [thing("tblock", START), *things]
        self.pipeline = DepthPipeline(self.studio.camera, REGION, {"t": WantedObject(surface)}, in_lock_step=True)
        for _ in range(STILL_FRAMES):
            self.show()
        self.pipeline.look()
        self.found = self.pipeline.survey(cell)

    def show(self, *more, rod=ROD):
        self.pipeline.process(self.studio.capture(*self.things, *more, rod=rod).frame, self.studio.posture(rod))
        return self.pipeline.disturbance

    def settle(self, *more, rod=ROD):
        """Show a still scene until it has been surveyed again."""
        for _ in range(100):
            self.show(*more, rod=rod)
            if (found := self.pipeline.surroundings_update()) is not None:
                return found
        raise AssertionError("the scene was not surveyed again")


@pytest.fixture
def survey(thing, shapes):
    return lambda *things, **options: Surveyed(thing, shapes["tblock"][1], *things, **options)


@pytest.mark.parametrize("is_shiny", [False, True])
@pytest.mark.parametrize("name", ["bowl", "bottle", "box"])
def test_an_obstacle_holds_the_whole_thing_though_one_side_is_seen(survey, name, is_shiny):
    placed = prop(name, 0.62, -0.25, is_shiny=is_shiny)
    assert holds(survey(placed).found.obstacles, corners_of(placed)).all()


@pytest.mark.parametrize("name", ["book", "pen"])
def test_low_and_thin_things_are_found(survey, name):
    placed = prop(name, 0.62, -0.2)
    assert holds(survey(placed).found.obstacles, corners_of(placed)).all()


def test_a_shadow_is_as_long_as_similar_triangles_make_it_and_gets_lower(survey):
    found = survey(prop("bottle", 0.85, -0.15)).found
    camera = ROBOT_FROM_CAMERA[:3, 3]
    top = np.array([0.85, -0.15, 0.215])
    ray = camera + np.linspace(1, 1.9, 10)[:, None] * (top - camera)
    assert holds(found.obstacles, ray).all()
    assert not holds(found.obstacles, np.add(ray[-3:], (0, 0, 0.08))).any()
    assert found.things == (pytest.approx((0.87, -0.14, 0.22), abs=0.02),)


def test_a_bare_table_and_a_listed_obstacle_add_nothing(survey):
    listed = Obstacle(polygon=shapely.box(0.57, -0.23, 0.63, -0.17).exterior.coords[:-1], height=0.05)
    found = survey(prop("box", 0.6, -0.2), cell=DEFAULT_CELL.with_obstacles([listed])).found
    assert found.obstacles == found.table == ()


@pytest.mark.parametrize("x", [0.68, 0.75, 0.82])
def test_the_holes_along_a_bowls_top_make_it_no_higher_and_add_nothing_to_a_listed_one(survey, x):
    bowl = prop("bowl", x, 0.0)
    assert max(each.top for each in survey(bowl).found.obstacles) < 0.1
    listed = DEFAULT_CELL.with_obstacles([Prop("bowl", x, 0.0).obstacle])
    assert survey(bowl, cell=listed).found.obstacles == ()


@pytest.mark.parametrize(
    "corners",
    [
        [(-0.3, -0.3), (0.7, -0.3), (0.7, 0.31), (-0.3, 0.31)],  # the object hangs over it
        [(-0.3, -0.4), (0.5, -0.4), (0.5, -0.1), (0.8, -0.1), (0.8, 0.5), (-0.3, 0.5)],
    ],
)
def test_the_table_is_found_to_end_a_little_inside_its_edge(survey, corners):
    found = survey(table=corners).found
    true, seen = shapely.Polygon(corners), shapely.Polygon(found.table)
    assert true.covers(seen) and seen.covers(true.buffer(-0.05, join_style="mitre").intersection(REGION))
    assert found.obstacles == ()


def test_the_rod_is_kept_to_what_the_camera_sees(survey):
    cell = DEFAULT_CELL.within_view(survey().found.field_of_view)
    assert cell.workspace.contains(0.5, 0.3) and cell.workspace.contains(0.3, -0.5)
    half = DEFAULT_CELL.within_view([(0, -1), (1, -1), (1, 0.2), (0, 0.2)])
    assert half.workspace.contains(0.5, 0.1) and not half.workspace.contains(0.5, 0.3)


def test_the_arms_own_motion_disturbs_nothing(survey):
    scene = survey(prop("bowl", 0.62, -0.25), table=[(-0.3, -0.45), (0.8, -0.45), (0.8, 0.4), (-0.3, 0.4)])
    for rod in np.linspace(ROD, (0.72, 0.05), 30):
        assert scene.show(rod=tuple(rod)) is None


@pytest.mark.parametrize(("name", "is_shiny"), [("box", False), ("book", False), ("bowl", True)])
def test_a_thing_that_is_put_down_far_away_becomes_an_obstacle_once_it_rests(survey, name, is_shiny):
    scene = survey()
    placed = prop(name, 0.62, -0.3, is_shiny=is_shiny)
    assert scene.show(placed) is None
    disturbance = scene.show(placed)
    assert not disturbance.is_near and disturbance.place == pytest.approx((0.62, -0.3), abs=0.09)
    since = scene.studio.time
    assert holds(scene.settle(placed).obstacles, corners_of(placed)).all()
    assert scene.studio.time - since >= SETTLING_SECONDS - 1e-9
    assert [scene.show(placed) for _ in range(5)] == [None] * 5


def test_a_thing_that_keeps_moving_never_becomes_an_obstacle(survey):
    scene = survey()
    for step in range(45):
        scene.show(prop("box", 0.65, -0.4 + 0.002 * step))
        assert scene.pipeline.surroundings_update() is None
    assert scene.pipeline.disturbance is not None


@pytest.mark.parametrize("place", [(0.66, 0.3, 0.0), (0.5, -0.06, 0.0), (0.6, 0.25, 0.08)])
def test_a_thing_that_appears_near_the_object_or_the_arm_is_told_in_two_frames(survey, place):
    scene = survey()
    scene.show(prop("box", *place))
    assert scene.show(prop("box", *place)).is_near


@pytest.mark.parametrize(("name", "x", "y"), [("bowl", 0.28, -0.22), ("box", 0.75, -0.1)])
def test_stray_pixels_and_holes_behind_a_far_thing_do_not_bring_it_near_the_arm(survey, name, x, y):
    scene = survey()
    for height in np.linspace(0.1, 0.0, 25):
        disturbance = scene.show(prop(name, x, y, height), rod=(0.48, 0.05))
    assert not disturbance.is_near


def test_a_known_obstacle_that_is_moved_is_noticed(survey):
    scene = survey(prop("box", 0.62, -0.25))
    scene.things[-1] = prop("box", 0.62, -0.225)
    scene.show()
    assert scene.show() is not None


def test_a_thing_that_the_arm_hid_is_added_when_it_comes_into_view(survey):
    hidden = prop("box", 0.2, 0.27)
    scene = survey()
    scene.things.append(hidden)
    for _ in range(STILL_FRAMES):
        scene.show(rod=(0.62, 0.2))  # in front of it, over the object
    assert not holds([*scene.pipeline.survey(DEFAULT_CELL).obstacles, FAR_AWAY], corners_of(hidden)).all()
    assert holds(scene.settle().obstacles, corners_of(hidden)).all()


FAR_AWAY = Obstacle(polygon=[(2, 2), (2.1, 2), (2, 2.1)])


@pytest.mark.parametrize("name", ["0000", "0050"])
def test_in_real_frames_the_obstacles_hold_every_object(real_data, name):
    folder = real_data / "depth" / name
    frame = next(iter(FrameFolder(folder))).frame
    table_from_camera = find_table(frame)
    region = shapely.Point((table_from_camera @ (0, 0, frame.median_depth, 1))[:2]).buffer(0.15)
    found = ObstacleMonitor(frame, [], table_from_camera, region, DEFAULT_CELL).surroundings
    for mesh, (camera_from_mesh, *_) in json.loads((folder / "truth.json").read_text()).items():
        vertices = trimesh.load_mesh(folder / "meshes" / f"{mesh}.stl").vertices
        points = trimesh.transform_points(vertices, table_from_camera @ camera_from_mesh) - (0, 0, 0.005)
        assert holds(found.obstacles, points).mean() > 0.995, mesh
