"""The simulated cell's physics, without its protocol."""

import mujoco
import numpy as np
import pytest

from phys2real.hardware.simulated_cell.faults import Flaws
from phys2real.hardware.simulated_cell.objects import SolidObject, body_name
from phys2real.hardware.simulated_cell.physics import CellPhysics
from phys2real.hardware.simulated_cell.setups import Placement, TrialSetup
from phys2real.objects.model import find_object, flat_object
from phys2real.objects.prism import prism_pieces
from phys2real.perception.calibration.touches import touch_spots


def built_in(name):
    return {name: SolidObject.load(find_object(name))}


def prisms(*objects):
    return {obj.name: SolidObject(obj, [piece.vertices for piece in prism_pieces(obj)]) for obj in objects}


def block(name, side=0.06, height=0.03):
    return flat_object(name, side / 2 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]), height, 0.2)


def run(scene, seconds):
    scene.jam_joints()
    for _ in range(round(seconds / 0.01)):
        scene.slide_objects(0.01)
        mujoco.mj_step(scene.model, scene.data, 10)
        scene.note_mishaps()
    return {name: body.truth() for name, body in scene.objects.items()}


def test_wherever_the_com_is_the_rod_meets_the_whole_outline(cell, obj):
    scene = CellPhysics(cell, built_in(obj.name))
    for com in obj.com_region:
        for x, y in touch_spots(obj, cell.pusher.radius - 0.002):
            scene.stage(TrialSetup((0.5, 0.0, 0.0), (0.5 + x, y, 0.003), com, obj.mass))
            assert np.linalg.norm(scene.force_on_pusher()) > 0


def test_the_object_slides_to_rest_as_coulomb_friction_has_it(cell, obj):
    scene = CellPhysics(cell, built_in(obj.name))
    for friction in (0.3, 0.6):
        scene.stage(TrialSetup((0.5, 0.0, 0.0), (0.5, 0.4, 0.3), obj.centroid[:2], obj.mass, table_friction=friction))
        mujoco.mj_step(scene.model, scene.data, 20)
        scene.data.joint(body_name(0)).qvel[1] = -0.3
        mujoco.mj_step(scene.model, scene.data, 150)
        assert -scene.object_poses[obj.name][1, 3] == pytest.approx(0.3**2 / (2 * friction * 9.81), rel=0.1)


def test_a_mesh_with_a_broad_sole_lies_still_wherever_its_com_is(cell):
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    obj = flat_object("oval", np.column_stack([0.045 * np.cos(angles), 0.09 * np.sin(angles)]).tolist(), 0.045, 0.5)
    scene = CellPhysics(cell, prisms(obj))
    for com in obj.com_region[::4]:
        scene.stage(TrialSetup((0.5, 0.0, 0.0), (0.5, 0.4, 0.3), com, obj.mass))
        mujoco.mj_step(scene.model, scene.data, 500)
        assert scene.object_poses[obj.name][:2, 3] == pytest.approx((0.5, 0.0), abs=1e-4)


@pytest.mark.parametrize(
    "corners", [[(0, -0.5), (0.6, -0.5), (0.6, 0.5), (0, 0.5)], [(0, -1), (0.6, -0.5), (0.6, 0.5)]]
)
@pytest.mark.parametrize("overhang", [-0.008, 0.008])
def test_an_object_falls_just_when_its_com_is_beyond_the_tables_edge(cell, tblock, corners, overhang):
    scene = CellPhysics(cell.with_table(corners), built_in("tblock"))
    scene.stage(TrialSetup((0.56 + overhang, 0.0, -np.pi / 2), (0.4, 0.4, 0.3), (0.0, 0.04), tblock.mass))
    scene.note_mishaps()
    assert scene.objects["tblock"].truth().has_fallen == (overhang > 0)
    mujoco.mj_step(scene.model, scene.data, 1000)
    assert (scene.object_poses["tblock"][2, 3] < -0.05) == (overhang > 0)


def test_a_contact_of_the_wrist_shows_in_the_force(cell):
    tall = flat_object("carton", [(-0.04, -0.04), (0.04, -0.04), (0.04, 0.04), (-0.04, 0.04)], 0.25, 1.0)
    scene = CellPhysics(cell, prisms(tall))
    scene.stage(TrialSetup((0.5, 0.08, 0.0), (0.5, 0.0, 0.003), (0.0, 0.0), tall.mass))  # the rod is 3 cm from it
    assert np.linalg.norm(scene.force_on_pusher()) > 1


def test_a_late_prop_is_lowered_when_it_is_due_and_the_arm_is_out_of_its_way(cell, tblock):
    scene = CellPhysics(cell, built_in("tblock"))
    for tip_y, elapsed, is_put_down in [(0.4, 1.0, False), (-0.2, 3.0, False), (0.4, 3.0, True)]:
        flaws = Flaws(box_x=0.5, box_y=-0.25, box_at=2.0)
        scene.stage(TrialSetup((0.5, 0.1, 0.0), (0.5, tip_y, 0.003), (0.0, 0.0), tblock.mass, flaws=flaws))
        for _ in range(50):
            scene.lower_props(elapsed, 0.01)
        assert scene.prop_places == ({"box": (0.5, -0.25, 0.0)} if is_put_down else {})


@pytest.fixture
def row(cell):
    """Two blocks and a thin post in a row along y. The names would break MJCF, were they to enter it."""
    scene = CellPhysics(cell, prisms(block("<a>"), block("table"), block("post", side=0.02, height=0.2)))
    others = {"table": Placement((0.5, 0.1, 0.0), (0.0, 0.0), 0.2), "post": Placement((0.5, 0.3, 0.0), (0.0, 0.0), 0.2)}
    scene.stage(TrialSetup((0.5, 0.0, 0.0), (0.4, -0.3, 0.1), (0.0, 0.0), 0.2, others=others))
    return scene


def test_an_object_that_is_slid_into_another_shoves_it_and_both_record_the_touch(row):
    row.objects["<a>"].begin_sliding((0.5, 0.07, 0.0))
    truth = run(row, 0.9)
    assert truth["<a>"].pose == pytest.approx((0.5, 0.07, 0.0), abs=0.003)
    assert truth["table"].pose[1] == pytest.approx(0.13, abs=0.005)
    assert [each.touched for each in truth.values()] == [{"table"}, {"<a>"}, set()]
    assert not any(each.was_pushed or each.has_toppled for each in truth.values())
    row.put("<a>", (0.5, -0.1, 0.0))
    row.forget_mishaps()
    assert not run(row, 0.02)["table"].touched


def test_an_object_that_is_knocked_over_has_toppled(row):
    run(row, 0.1)
    row.data.joint(body_name(2)).qvel[3] = 8.0
    assert [name for name, each in run(row, 0.5).items() if each.has_toppled] == ["post"]


def test_an_object_that_was_taken_away_has_no_pose_and_can_be_put_back(row):
    row.put("table", None)
    assert not run(row, 0.05)["table"].is_present
    assert list(row.object_poses) == ["<a>", "post"]
    row.put("table", (0.6, -0.1, 1.0))
    assert run(row, 0.05)["table"].pose == pytest.approx((0.6, -0.1, 1.0), abs=1e-3)
