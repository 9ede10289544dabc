"""An object with no mesh: its outline from the camera, and the folder that is made of it."""

import numpy as np
import pytest
import shapely
import trimesh
from depth_scenes import REGION

from phys2real import InputError
from phys2real.geometry.poses import motion_between, moved, to_base_frame
from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.simulated_cell.rendering import Placed, RenderedBody
from phys2real.objects.model import load_object
from phys2real.objects.outline import is_round
from phys2real.perception.depth.client import WantedObject
from phys2real.perception.depth.pipeline import STILL_FRAMES, DepthPipeline
from phys2real.perception.depth.surface import SurfaceModel, require_mesh

START = (0.55, 0.15, 0.4)


@pytest.fixture
def look(studio):
    """A pipeline that has had a still look at these things. What it finds wrong is raised."""

    def pipeline_of(*things, surface=None, point=None, rod=(0.4, -0.3)):
        pipeline = DepthPipeline(studio.camera, REGION, {"it": WantedObject(surface, point)})
        for _ in range(STILL_FRAMES):
            pipeline.process(studio.capture(*things, rod=rod).frame, studio.posture(rod))
        if problem := pipeline.look()["it"].problem:
            raise InputError(problem)
        return pipeline

    return pipeline_of


def mean_gap(outline, true_outline):
    points = shapely.points(shapely.LinearRing(true_outline).segmentize(0.002).coords)
    return shapely.distance(shapely.LinearRing(outline), points).mean()


def test_the_outline_improves_as_the_object_turns_and_what_is_unseen_stays_solid(studio, thing, look, tblock, tmp_path):
    pipeline = look(thing("tblock", START))
    posture = studio.posture()
    own_frame = motion_between(
        np.array(START), pipeline.process(studio.capture(thing("tblock", START)).frame, posture)["it"].estimate.pose[:3]
    )
    true_outline = to_base_frame(tblock.outline, motion_between(own_frame, np.zeros(3)))
    first = pipeline.seen_object("it").surface
    assert first.envelope.contains(shapely.Polygon(true_outline))

    for step in range(1, 40):
        pose = np.array([*START[:2], START[2] + 0.08 * step])
        followed = pipeline.process(studio.capture(thing("tblock", pose)).frame, posture)
        assert np.abs(motion_between(moved(pose, own_frame), followed["it"].estimate.pose[:3])).max() < 0.03
        pipeline.seen_object("it")  # waits for the refining
    seen = pipeline.seen_object("it")
    obj = seen.description("seen", 0.5)
    assert mean_gap(obj.outline, true_outline) < min(0.0025, mean_gap(first.outline.exterior.coords, true_outline))
    assert obj.height == pytest.approx(tblock.height, abs=0.003)
    assert seen.surface.envelope.area < first.envelope.area
    assert seen.surface.envelope.contains(shapely.Polygon(true_outline))

    seen.write_folder(tmp_path, obj)
    mesh = require_mesh(tmp_path)
    assert load_object(tmp_path) == obj
    assert mesh.volume == pytest.approx(shapely.Polygon(tblock.outline).area * tblock.height, rel=0.15)
    later = look(thing("tblock", (0.6, 0.0, -1.0)), surface=SurfaceModel.of_mesh(mesh, obj.outline))
    found = later.process(studio.capture(thing("tblock", (0.6, 0.0, -1.0))).frame, posture)["it"].estimate.pose
    assert np.abs(motion_between(moved(np.array([0.6, 0.0, -1.0]), own_frame), found[:3]))[:2].max() < 0.004


def test_the_space_that_a_tall_object_hides_counts_as_solid(thing, look):
    surface = look(thing("can", START, scale=1.5)).seen_object("it").surface
    shadow = 0.09 * 0.69 / (0.39 - 0.09)  # by similar triangles, from the camera's height and distance
    assert shapely.minimum_bounding_radius(surface.envelope) > (0.135 + shadow) / 2
    assert surface.is_round
    assert shapely.minimum_bounding_radius(surface.footprint) < 0.135 / 2 + 0.03


@pytest.mark.parametrize("rim", [(0.075, 0.02), (0.075, 0.06)], ids=["plate", "bowl"])
def test_a_dish_has_a_round_outline_so_that_no_goal_asks_for_its_yaw(look, rim):
    dish = trimesh.creation.revolve(
        [(0, 0), (0.04, 0), rim, (rim[0] - 0.003, rim[1] + 0.002), (0.038, 0.004), (0, 0.004)]
    )
    sighting = look(Placed(RenderedBody(dish, (0.7, 0.4, 0.2)), planar_transform((0.45, -0.1, 0), 0.0))).look()["it"]
    assert is_round(sighting.shape.outline)
    radii = np.linalg.norm(to_base_frame(sighting.shape.outline, sighting.pose) - (0.45, -0.1), axis=1)
    assert radii == pytest.approx(rim[0], abs=0.006)


def test_the_unseen_back_of_a_dome_is_within_its_outline(look):
    corners = trimesh.creation.icosphere(3).vertices * (0.03, 0.055, 0.035)
    dome = RenderedBody(trimesh.convex.convex_hull(corners.clip(min=(-1, -1, 0))), (0.7, 0.4, 0.2))
    sighting = look(Placed(dome, planar_transform((0.55, 0.12, 0), 0.0))).look()["it"]
    back = to_base_frame(sighting.shape.outline, sighting.pose)[:, 0].min()
    assert back == pytest.approx(0.55 - 0.03, abs=0.008)


def test_a_book_whose_round_spine_faces_the_camera_is_not_given_a_round_back(look):
    turn = np.linspace(-np.pi / 2, np.pi / 2, 16)
    section = [
        (-0.07, 0.0),
        (-0.07, 0.05),
        *zip(0.03 + 0.045 * np.cos(turn), 0.025 + 0.025 * np.sin(turn), strict=True),
    ]
    book = RenderedBody(
        trimesh.convex.convex_hull([(x, y, z) for y in (-0.1, 0.1) for x, z in section]), (0.7, 0.4, 0.2)
    )
    sighting = look(Placed(book, planar_transform((0.55, 0.0, 0), 0.0))).look()["it"]
    assert to_base_frame(np.array(sighting.shape.outline), np.array(sighting.pose))[:, 0].min() > 0.55 - 0.07 - 0.006


def test_of_several_things_the_one_pointed_at_is_taken(thing, look):
    things = thing("box", START), thing("can", (0.6, -0.1, 0))
    with pytest.raises(
        InputError, match=r"2 things on the table, at \(0.6[01], -0.10\) and \(0.5[56], 0.15\).*--point"
    ):
        look(*things)
    with pytest.raises(InputError, match="Nothing lies at"):
        look(*things, point=(0.4, 0.4))
    assert look(*things, point=(0.6, -0.1)).seen_object("it").surface.outline.area == pytest.approx(
        np.pi * 0.045**2, rel=0.15
    )


@pytest.mark.parametrize("has_mesh", [False, True])
def test_an_empty_table_and_a_shiny_object_are_told_apart(thing, look, shapes, has_mesh):
    surface = shapes["box"][1] if has_mesh else None
    with pytest.raises(InputError, match="table is empty"):
        look(surface=surface)
    with pytest.raises(InputError, match="shiny or clear"):
        look(thing("box", START, is_shiny=True), surface=surface)


def test_an_object_that_is_partly_out_of_sight_is_not_modelled(thing, look):
    with pytest.raises(InputError, match="edge of the picture"):
        look(thing("tblock", (0.72, 0.42, 0)))
    with pytest.raises(InputError, match="arm hides"):
        look(thing("can", (0.5, 0.1, 0)), rod=(0.64, 0.1))


def upright_box(width, height, yaw=0.0):
    mesh = trimesh.creation.box(bounds=[(-width / 2, -width / 2, 0.0), (width / 2, width / 2, height)])
    return Placed(RenderedBody(mesh, (0.7, 0.4, 0.2)), planar_transform((0.5, 0.2, yaw), 0.0))


@pytest.mark.parametrize("yaw", [0.0, 0.6])
@pytest.mark.parametrize(("width", "height"), [(0.1, 0.12), (0.07, 0.16)])
def test_a_top_that_is_too_high_to_give_depth_still_counts(studio, look, width, height, yaw):
    box = upright_box(width, height, yaw)
    sighting = look(box).look()["it"]
    true = shapely.multipoints(to_base_frame(box.body.hull[:, :2], (0.5, 0.2, yaw))).convex_hull
    outline, envelope = (shapely.Polygon(to_base_frame(each, sighting.pose)) for each in sighting.shape[:3:2])
    assert outline.hausdorff_distance(true) < 0.02 and envelope.contains(true)


def test_a_carton_whose_depth_the_camera_cannot_tell_is_refused(look):
    with pytest.raises(InputError, match="20 cm high, and the camera does not see how far back"):
        look(upright_box(0.07, 0.2))


def test_the_envelope_of_a_mesh_takes_in_what_is_below_the_rods_tip():
    handle = trimesh.creation.box(bounds=[(-0.01, -0.1, 0.0), (0.01, 0.0, 0.02)])
    blade = trimesh.creation.box(bounds=[(-0.01, 0.0, 0.0), (0.01, 0.1, 0.002)])
    surface = SurfaceModel.of_mesh(handle + blade, shapely.box(-0.01, -0.1, 0.01, 0.0).exterior.coords)
    assert surface.envelope.contains(shapely.Point(0.0, 0.095))
