"""Several objects in rendered frames: each keeps its name, from frame to frame and from look to look."""

import math

import numpy as np
import pytest
import shapely
import trimesh
from depth_scenes import PARKED, REGION, Studio

from phys2real.geometry.poses import motion_between, moved, pose_error
from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.simulated_cell.rendering import Placed, RenderedBody
from phys2real.perception.cell_layout import CellLayout, DepthSettings
from phys2real.perception.depth.client import WantedObject
from phys2real.perception.depth.pipeline import STILL_FRAMES, DepthPipeline

ORANGE, BLUE = (0.75, 0.4, 0.2), (0.25, 0.45, 0.7)
with_and_without_meshes = pytest.mark.parametrize("has_meshes", [True, False], ids=["meshes", "no mesh"])


class Tabletop:
    """Bodies at true `poses`, and a pipeline that watches them. A body with no pose is off the table."""

    def __init__(self, bodies, poses, wanted=None):
        self.studio = Studio(seed=1)
        self.bodies = bodies
        self.poses = poses
        self.pipeline = DepthPipeline(self.studio.camera, REGION, wanted or {}, not wanted, in_lock_step=True)
        self.first_look = self.look()
        self.names = {}
        self._frames = {}
        for name, sighting in self.first_look.items():
            if sighting.status == "seen":
                key = min(poses, key=lambda key: math.dist(poses[key][:2], sighting.pose[:2]))
                self.names[key] = name
                self._frames[key] = motion_between(np.array(poses[key]), np.array(sighting.pose))

    def step(self, rod=PARKED, **poses):
        self.poses |= poses
        things = [Placed(self.bodies[key], planar_transform(pose, 0.0)) for key, pose in self.poses.items()]
        return self.pipeline.process(self.studio.capture(*things, rod=rod).frame, self.studio.posture(rod))

    def look(self, rod=PARKED, **poses):
        self.pipeline.pause()
        for _ in range(STILL_FRAMES):
            self.step(rod, **poses)
        return self.pipeline.look()

    def assert_at(self, key, pose, metres=0.005):
        distance, angle = pose_error(np.array(pose[:3]), moved(np.array(self.poses[key]), self._frames[key]))
        assert distance < metres and angle < 0.06, key

    def assert_followed(self, followed):
        for key, name in self.names.items():
            assert followed[name].is_usable, key
            self.assert_at(key, followed[name].estimate.pose, 0.011)  # a resting object lags as it begins to move

    def assert_seen(self, sightings, *keys):
        for key in keys:
            assert sightings[self.names[key]].status == "seen", sightings[self.names[key]].problem
            self.assert_at(key, sightings[self.names[key]].pose)


@pytest.fixture
def tabletop(shapes):
    """A table with these objects, each given as the name of its shape, its colour and its pose."""

    def make(has_meshes, **objects):
        bodies = {key: RenderedBody(shapes[shape][0], colour, 0.3) for key, (shape, colour, _) in objects.items()}
        poses = {key: pose for key, (_, _, pose) in objects.items() if pose}
        wanted = {key: WantedObject(shapes[shape][1], pose and pose[:2]) for key, (shape, _, pose) in objects.items()}
        table = Tabletop(bodies, poses, wanted if has_meshes else None)
        assert table.names.keys() == poses.keys() and len(set(table.names.values())) == len(poses)
        return table

    return make


@with_and_without_meshes
def test_look_alikes_that_pass_within_5_mm_keep_their_names(tabletop, has_meshes):
    table = tabletop(has_meshes, a=("box", ORANGE, (0.62, 0.04, 0.0)), b=("box", ORANGE, (0.535, 0.22, 0.0)))
    for shift in np.arange(1, 31) * 0.006:
        table.assert_followed(table.step(a=(0.62, 0.04 + shift, 0.0), b=(0.535, 0.22 - shift, 0.0)))
    table.assert_seen(table.look(), "a", "b")


@with_and_without_meshes
def test_an_object_that_pushes_its_twin_and_leaves_it_is_not_merged_with_it(tabletop, has_meshes):
    table = tabletop(has_meshes, a=("box", ORANGE, (0.58, 0.0, 0.0)), b=("box", ORANGE, (0.6, 0.18, 0.0)))
    for y in np.arange(1, 13) * 0.005:
        table.assert_followed(table.step(a=(0.58, y, 0.0), b=(0.6, max(0.18, y + 0.14), 0.0)))
    touching = table.look()
    table.assert_seen(touching, "a", "b")
    for y in 0.06 - np.arange(1, 9) * 0.005:
        table.assert_followed(table.step(a=(0.58, y, 0.0)))
    assert touching.keys() == table.look().keys() == set(table.names.values())


@with_and_without_meshes
def test_objects_that_touch_at_the_first_look_are_told_apart(tabletop, has_meshes):
    table = tabletop(has_meshes, a=("box", ORANGE, (0.58, 0.05, 0.0)), b=("can", BLUE, (0.58, 0.165, 0.0)))
    for y in 0.05 - np.arange(1, 9) * 0.005:
        table.assert_followed(table.step(a=(0.58, y, 0.0)))
    assert table.look().keys() == table.first_look.keys()


@with_and_without_meshes
def test_an_object_behind_the_arm_stays_in_its_place_and_its_twin_does_not_take_its_name(tabletop, has_meshes):
    table = tabletop(has_meshes, a=("can", ORANGE, (0.34, 0.13, 0.0)), b=("can", ORANGE, (0.6, -0.1, 0.0)))
    in_front = (0.75, 0.125)
    for _ in range(12):
        hidden = table.step(rod=in_front)[table.names["a"]]
        assert hidden.is_on_table
        table.assert_at("a", hidden.placed.pose)
    sightings = table.look(rod=in_front)
    assert {name: each.status for name, each in sightings.items()} == {
        table.names["a"]: "hidden",
        table.names["b"]: "seen",
    }
    table.assert_seen(table.look(), "a", "b")


@with_and_without_meshes
def test_an_object_that_is_taken_away_is_gone_although_its_twin_comes_to_its_place(tabletop, has_meshes):
    table = tabletop(has_meshes, a=("box", ORANGE, (0.55, 0.2, 0.0)), b=("box", ORANGE, (0.68, 0.2, 0.0)))
    del table.poses["a"]
    for x in 0.68 - np.arange(1, 14) * 0.01:
        followed = table.step(b=(x, 0.2, 0.0))
        assert followed[table.names["a"]].estimate.pose is None
    sightings = table.look()
    assert sightings[table.names["a"]].status == "gone"
    table.assert_seen(sightings, "b")


@with_and_without_meshes
def test_objects_keep_their_names_when_they_change_places_and_one_is_added(tabletop, has_meshes):
    here, there = (0.55, 0.22, 0.3), (0.6, -0.02, 0.5)
    table = tabletop(has_meshes, a=("tblock", ORANGE, here), b=("box", BLUE, there), c=("can", ORANGE, None))
    sightings = table.look(a=there, b=here, c=(0.72, 0.2, 0.0))
    table.assert_seen(sightings, "a", "b")
    (new,) = sightings.keys() - table.names.values()
    assert math.dist(sightings[new].pose[:2], (0.72, 0.2)) < 0.005


@with_and_without_meshes
@pytest.mark.parametrize(("colour", "status"), [(ORANGE, "ambiguous"), (BLUE, "seen")])
def test_twins_that_are_both_moved_by_hand_are_told_apart_by_colour_or_not_at_all(tabletop, has_meshes, colour, status):
    table = tabletop(has_meshes, a=("box", ORANGE, (0.5, 0.0, 0.2)), b=("box", colour, (0.5, 0.25, 0.2)))
    sightings = table.look(a=(0.65, 0.22, 0.3), b=(0.65, 0.0, 0.1))
    assert [sightings[name].status for name in table.names.values()] == [status] * 2
    if status == "seen":
        table.assert_seen(sightings, "a", "b")


def test_a_carton_too_tall_to_measure_is_an_obstacle_with_a_warning():
    carton = RenderedBody(trimesh.creation.box(bounds=[(-0.035, -0.035, 0), (0.035, 0.035, 0.23)]), BLUE)
    table = Tabletop({"it": carton}, {"it": (0.5, 0.2, 0.0)})
    (warning,) = table.pipeline.inventory.passed_over
    assert not table.first_look and "counts as an obstacle" in warning
    seen = table.pipeline.survey(CellLayout(table_height=0.0, pusher=table.studio.pusher, tracker=DepthSettings()))
    blocked = shapely.union_all([shapely.Polygon(each.polygon) for each in seen.obstacles if each.top > 0.2])
    assert blocked.contains(shapely.box(0.47, 0.17, 0.53, 0.23))


PAN_PROFILE = [(0, 0), (0.075, 0), (0.095, 0.04), (0.092, 0.04), (0.073, 0.004), (0, 0.004)]


def pan():
    handle = trimesh.creation.cylinder(0.009, segment=[(0, 0.088, 0.034), (0, 0.2, 0.055)])
    return trimesh.creation.revolve(PAN_PROFILE) + handle


def pan_with_a_wide_handle():
    neck = trimesh.creation.cylinder(0.006, segment=[(0, 0.085, 0.034), (0, 0.15, 0.05)])
    grip = trimesh.creation.box(bounds=[(-0.018, 0.14, 0.045), (0.018, 0.22, 0.059)])
    return trimesh.creation.revolve(PAN_PROFILE) + neck + grip


def truck():
    body = trimesh.creation.box(bounds=[(-0.028, -0.06, 0.0), (0.028, 0.06, 0.033)])
    return body + trimesh.creation.box(bounds=[(-0.024, -0.037, 0.03), (0.024, 0.017, 0.052)])


@pytest.mark.parametrize(
    ("make", "yaw"), [(pan, 0.0), (pan, 2.9), (pan_with_a_wide_handle, -1.5), (truck, 0.9), (truck, 2.2)]
)
def test_a_thing_that_hides_a_part_of_itself_is_one_object(make, yaw):
    table = Tabletop({"it": RenderedBody(make(), BLUE, 0.3)}, {"it": (0.5, 0.0, yaw)})
    assert [each.status for each in table.first_look.values()] == ["seen"]


def bar(radius, start, end):
    return trimesh.creation.cylinder(radius, segment=[start, end])


def mallet():
    return bar(0.028, (-0.05, 0, 0.028), (0.05, 0, 0.028)) + bar(0.011, (0, 0, 0.028), (0, 0.22, 0.012))


def dumbbell():
    near, far = (bar(0.03, (0, 0.05 * side, 0.03), (0, 0.09 * side, 0.03)) for side in (-1, 1))
    return near + far + bar(0.008, (0, -0.06, 0.03), (0, 0.06, 0.03))


def charger_and_plug():
    charger = trimesh.creation.box(bounds=[(-0.025, -0.1, 0.0), (0.025, 0.0, 0.03)])
    return charger + trimesh.creation.box(bounds=[(-0.018, 0.06, 0.0), (0.018, 0.1, 0.02)])


def corded_charger():
    return charger_and_plug() + bar(0.002, (0, 0, 0.002), (0.01, 0.06, 0.002))


@pytest.mark.parametrize(("make", "yaw"), [(mallet, 1.0), (dumbbell, 1.6), (corded_charger, 0.3)])
def test_parts_with_a_hidden_or_thin_joint_are_followed_as_one_object(make, yaw):
    table = Tabletop({"it": RenderedBody(make(), BLUE, 0.3)}, {"it": (0.6, 0.05, yaw)})
    (sighting,) = table.first_look.values()
    table.assert_seen(table.first_look, "it")
    for shift in np.arange(1, 5) * 0.005:
        table.assert_followed(table.step(it=(0.6, 0.05 + shift, yaw)))
    assert list(table.look()) == [sighting.name]


@pytest.mark.parametrize("yaw", [0.3, 1.6])
def test_the_same_parts_without_their_cord_are_two_objects(yaw):
    table = Tabletop({"it": RenderedBody(charger_and_plug(), BLUE, 0.3)}, {"it": (0.6, 0.05, yaw)})
    assert [each.status for each in table.first_look.values()] == ["seen", "seen"]
