"""The closed Franka Hand as the pusher, against the maker's meshes and figures that franky-sim bundles."""

import itertools
import json
import math
import re
from pathlib import Path

import franky_sim
import mujoco
import numpy as np
import pytest
import shapely
import trimesh
from pxr import Usd, UsdGeom, UsdPhysics
from scipy.spatial.transform import Rotation

from phys2real import InputError
from phys2real.commands.main import main
from phys2real.core.files import read_record, write_record
from phys2real.evaluation.logged_trials import OUT_OF_ROUND_WARNING
from phys2real.geometry.poses import pose_error, to_base_frame
from phys2real.geometry.transforms import UPRIGHT, planar_transform, transform
from phys2real.hardware.approach import LANDING_GAP, plan_approach
from phys2real.hardware.calibration import TouchGuide, places
from phys2real.hardware.cell import EXAMPLE_CELL, Cell, read_cell
from phys2real.hardware.compatibility import check_pushable, fit_cell
from phys2real.hardware.franka.driver import read_finger_opening
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.simulated_cell.client import DEFAULT_CELL, example_cell
from phys2real.hardware.simulated_cell.objects import SolidObject
from phys2real.hardware.simulated_cell.physics import CellPhysics
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_TRACKER, TrialSetup, true_calibration
from phys2real.objects.cell_usd import write_franka_usd
from phys2real.objects.model import find_object
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.perception.calibration.file import read_calibration
from phys2real.perception.calibration.locator import Locator
from phys2real.perception.calibration.touches import Touch, fit_touches, touch_spots
from phys2real.perception.observations import TablePlane
from phys2real.perception.trackers.interface import Detection
from phys2real.task.file import TaskFile, changed
from phys2real.task.settings import TaskSettings

HAND = Pusher(kind="hand")
HAND_CELL = example_cell(HAND)
HAND_TASK = TaskSettings(pusher=HAND)
HAND_FILE = 'table_height = 0.0\n[pusher]\nkind = "hand"\n[tracker]\nkind = "udp"\n'
IN_DESK = franky_sim.RobotParameters()

TALLEST_FOR_HAND = Pusher(kind="hand").tallest_object()


@pytest.fixture(scope="module")
def surface():
    """Points (n, 3) on the maker's closed Hand, in the tip's frame. The part above the flange is left out."""
    meshes = Path(franky_sim.__file__).with_name("assets") / "meshes"
    palm, *finger = (
        trimesh.load(meshes / name, force="mesh") for name in ("hand_coll.stl", "finger_0_vis.obj", "finger_1_vis.obj")
    )
    left = np.concatenate([[*part.vertices, *trimesh.sample.sample_surface(part, 4000, seed=0)[0]] for part in finger])
    left += (0.0, 0.0, 0.0584)
    points = np.concatenate([left, left * (-1, -1, 1), palm.vertices])
    in_flange = Rotation.from_euler("xyz", IN_DESK.ee_tcp_rpy).apply(points)
    return in_flange[in_flange[:, 2] >= 0] - (0.0, 0.0, HAND.length)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "cell.toml").write_text(text)
        return read_cell(tmp_path / "cell.toml")

    return read


def test_the_usd_has_the_makers_mass_and_shape_to_two_millimetres(surface, tmp_path):
    write_franka_usd(tmp_path / "franka.usda", HAND)
    stage = Usd.Stage.Open(str(tmp_path / "franka.usda"))
    body = stage.GetPrimAtPath("/Franka/rod")
    mass = UsdPhysics.MassAPI(body)
    turn = mass.GetPrincipalAxesAttr().Get()
    axes = Rotation.from_quat([*turn.imaginary, turn.real]).as_matrix()
    inertia = axes @ np.diag(mass.GetDiagonalInertiaAttr().Get()) @ axes.T
    assert mass.GetMassAttr().Get() == pytest.approx(IN_DESK.ee_mass)
    assert np.add(mass.GetCenterOfMassAttr().Get(), (0, 0, HAND.length)) == pytest.approx(IN_DESK.ee_com, abs=1e-6)
    assert inertia.ravel() == pytest.approx(IN_DESK.ee_inertia, abs=1e-8)

    hulls = [trimesh.convex.convex_hull(UsdGeom.Mesh(part).GetPointsAttr().Get()) for part in body.GetChildren()]
    beyond_faces = [
        surface @ hull.face_normals.T - np.sum(hull.face_normals * hull.triangles[:, 0], 1) for hull in hulls
    ]
    assert np.min([beyond.max(axis=1) for beyond in beyond_faces], axis=0).max() < 0.002
    assert surface[:, 2].max() == pytest.approx(0.0, abs=1e-4)


@pytest.mark.parametrize("height", [0.008, 0.017, 0.025, 0.03, 0.04, TALLEST_FOR_HAND])
def test_the_fingers_widen_as_the_makers_do(surface, height):
    below = surface[surface[:, 2] >= -height]
    assert HAND.reach(height) == pytest.approx(np.hypot(below[:, 0], below[:, 1]).max(), abs=0.001)
    theirs = shapely.MultiPoint(UPRIGHT.apply(below)[:, :2]).convex_hull
    assert HAND.shape.shadow(transform((0, 0, 0), UPRIGHT), height).hausdorff_distance(theirs) < 0.001


def test_above_the_fingers_the_reach_is_the_palms(surface):
    assert 0 <= HAND.reach(0.05) - np.hypot(surface[:, 0], surface[:, 1]).max() < 0.006


@pytest.mark.parametrize(("height", "touches"), [(TALLEST_FOR_HAND + 0.005, False), (TALLEST_FOR_HAND + 0.006, True)])
def test_in_mujoco_the_palm_passes_five_millimetres_over_the_tallest_object(tblock, height, touches):
    box = np.array(list(itertools.product((-0.02, 0.02), (-0.02, 0.02), (0.0, height))))
    scene = CellPhysics(HAND_CELL, {"box": SolidObject(tblock, [box])})
    for side in (-0.055, 0.055):
        scene.stage(TrialSetup((0.5, 0.0, 0.0), (0.5 + side, -side, TIP_CLEARANCE), (0.0, 0.0), tblock.mass))
        assert (scene.model.geom("palm").id in scene.data.contact.geom) == touches
        assert scene.force_on_pusher().any() == touches


def test_a_task_takes_the_sizes_of_the_kind_that_it_names():
    with_hand = changed(TaskFile().with_settings(pusher=Pusher(length=0.2)), {"pusher": {"kind": "Hand"}})
    assert with_hand.settings.pusher == HAND != Pusher()
    assert changed(with_hand, {"pusher": {"radius": 0.02}}).settings.pusher == Pusher(kind="hand", radius=0.02)
    assert changed(with_hand, {"pusher": {"kind": "rod"}}).settings.pusher == Pusher()
    with pytest.raises(ValueError, match=r"Hand is 0\.1123 m"):
        changed(with_hand, {"pusher": {"length": 0.15}})


def test_the_examples_hand_works_in_place_of_its_rod_and_is_stored_whole(read, tmp_path):
    blocks = [
        block for block in EXAMPLE_CELL.read_text().split("\n\n") if not block.startswith(("[pusher]", "[payload]"))
    ]
    cell = read("\n\n".join(re.sub("(?m)^# ", "", block) if '"hand"' in block else block for block in blocks))
    assert cell == read(HAND_FILE.replace("hand", "Hand")) == HAND_CELL
    assert (cell.payload.mass, cell.payload.com) == (IN_DESK.ee_mass, IN_DESK.ee_com)
    write_record(tmp_path / "cell.json", cell)
    assert read_record(tmp_path / "cell.json", Cell, "") == cell
    assert read(f"{HAND_FILE}[payload]\nmass = 0.85\ncom = [0, 0, 0.03]").payload.mass == 0.85


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"{HAND_FILE}[rod]\nradius = 0.01\nlength = 0.12", r"leave out \[rod\]"),
        (f"{HAND_FILE}[payload]\nmass = 0.1\ncom = [0, 0, 0.06]", "Hand alone has a mass of 0.73 kg"),
        (HAND_FILE.replace("hand", "robotiq"), "pusher.kind: give 'rod' or"),
        (HAND_FILE.replace("[tracker]", "length = 0.15\n[tracker]"), r"Hand is 0\.1123 m"),
        (HAND_FILE.replace("[tracker]", "radius = 0.01\n[tracker]"), "size is fixed"),
        (HAND_FILE.replace("[pusher]", "[rod]\nradius = 0.01\nlength = 0.12"), r"Hand is 0\.1123 m"),
    ],
)
def test_a_cell_that_is_unclear_about_its_hand_is_refused(read, text, complaint):
    with pytest.raises(InputError, match=complaint):
        read(text)


def test_a_tall_object_is_refused_for_pushing_and_for_calibrating(tblock):
    tallest, taller = (tblock.model_copy(update={"height": height}) for height in (0.044, 0.045))
    check_pushable(HAND_CELL, tallest, None, HAND_TASK, push_anyway=False)
    with pytest.raises(InputError, match=r"4\.5 cm tall, and the Hand's palm clears only 4\.4 cm.*rod"):
        check_pushable(HAND_CELL, taller, None, HAND_TASK, push_anyway=False)
    with pytest.raises(InputError, match="palm clears only"):
        TouchGuide(HAND_CELL, taller, measure=None)


def test_a_task_with_the_hand_keeps_its_radius_and_one_with_a_rod_is_warned(caplog, tblock):
    wider = Pusher(kind="hand", radius=0.025)
    assert fit_cell(HAND_CELL, tblock, TaskSettings(pusher=wider)).pusher == wider
    assert not caplog.text
    assert fit_cell(HAND_CELL, tblock, TaskSettings()).pusher == HAND
    assert "expects a pusher of radius 0.01 m" in caplog.text


def test_a_calibration_holds_only_for_its_kind_of_pusher(tblock, tmp_path):
    path = tmp_path / "calibration.json"
    for made, used, complaint in (
        (HAND_CELL, DEFAULT_CELL, "with the closed Hand"),
        (DEFAULT_CELL, HAND_CELL, "with a rod"),
    ):
        write_record(path, true_calibration(made, tblock))
        with pytest.raises(InputError, match=complaint):
            read_calibration(path, used, tblock, simulated=True)
    write_record(path, true_calibration(HAND_CELL, tblock))
    assert read_calibration(path, example_cell(Pusher(kind="hand", radius=0.025)), tblock, simulated=True)


@pytest.mark.parametrize("seed", range(2))
def test_touches_with_the_hand_turned_and_leaning_any_way_locate_the_object(surface, obj, seed):
    def sight(pose):
        return Detection(np.linalg.inv(ROBOT_FROM_TRACKER) @ planar_transform(pose, obj.height))

    random = np.random.default_rng(seed)
    spots = touch_spots(obj, HAND.radius)
    fingers = surface[surface[:, 2] > -0.046]
    touches = []
    for pose, spot in itertools.product(places(HAND_CELL, obj).values(), spots):
        outline = shapely.Polygon(to_base_frame(obj.outline, pose))
        rotation = Rotation.from_euler("xyz", random.uniform(-1, 1, 3) * (0.05, 0.05, math.pi)) * UPRIGHT
        points = rotation.apply(fingers)
        nominal = shapely.Point(to_base_frame(spot, pose))
        inner, outer = np.array(shapely.shortest_line(outline, nominal).coords)
        tip = np.append(inner + 1.6 * (outer - inner), -points[:, 2].min())
        shadow = shapely.MultiPoint((points + tip)[points[:, 2] + tip[2] <= obj.height, :2]).convex_hull
        on_fingers, on_object = np.array(shapely.shortest_line(shadow, outline).coords)
        tip[:2] += on_object - on_fingers
        touches.append(Touch(transform(tip, rotation), sight(pose)))

    fit = fit_touches(touches, np.tile(spots, (4, 1)), obj, HAND)
    assert fit.is_good
    locator = Locator(fit.robot_from_tracker, fit.object_from_marker, fit.table_plane.height)
    for pose in random.uniform((0.42, -0.3, -math.pi), (0.65, 0.3, math.pi), size=(12, 3)):
        distance, angle = pose_error(locator.place(sight(pose)).pose, pose)
        assert distance <= 0.002
        assert math.degrees(angle) <= 0.5
    assert fit.table_plane.height == pytest.approx(0.0, abs=0.0005)
    assert not fit_touches(touches, np.tile(spots, (4, 1)), obj, Pusher(radius=HAND.radius)).is_good


@pytest.mark.parametrize("lean", [(0.0, 0.0), (0.37, 0.37), (0.37, -0.37), (-0.37, -0.37)])
def test_the_approach_keeps_the_whole_hand_off_the_object(surface, tblock, lean):
    obj = tblock.model_copy(update={"height": TALLEST_FOR_HAND})
    outline = shapely.Polygon(to_base_frame(obj.outline, (0.5, 0.0, 0.8)))
    start = np.array([0.5, 0.0, 0.07])
    _, *legs = plan_approach(
        HAND_CELL, TablePlane(0.0), obj, (0.5, 0.0, 0.8), start, Rotation.from_rotvec((*lean, 0.0)) * UPRIGHT
    )
    for leg, share in itertools.product(legs, np.linspace(0, 1, 8)):
        tip, rotation = leg.at(share * leg.seconds)
        points = rotation.apply(surface) + tip
        low = points[points[:, 2] < obj.height + 0.005, :2]
        assert not len(low) or outline.distance(shapely.MultiPoint(low)) >= LANDING_GAP - 0.001
    assert tip[2] == pytest.approx(TIP_CLEARANCE)


def test_the_simulated_arm_holds_up_the_weight_that_mujoco_gives_the_hand(tblock):
    scene = CellPhysics(HAND_CELL, {"tblock": SolidObject.load(find_object("tblock"))})
    scene.stage(TrialSetup((0.5, 0.3, 0.0), (0.7, -0.2, 0.1), tblock.centroid[:2], tblock.mass))
    robot = scene.arm.robot
    robot.torque_control(np.zeros(7))
    jacobian = np.zeros((3, scene.model.nv))
    mujoco.mj_jacSite(scene.model, scene.data, jacobian, None, scene.model.site("tip").id)
    unbalanced = (scene.data.qfrc_applied - scene.data.qfrc_bias)[:7]
    force, *_ = np.linalg.lstsq(jacobian[:, :7].T, unbalanced)
    assert np.linalg.norm(force) < 0.3  # the Hand weighs 7.2 N


def test_a_hand_that_does_not_answer_is_refused(dead_host):
    with pytest.raises(InputError, match="Hand does not answer"):
        read_finger_opening(dead_host)


@pytest.mark.long
def test_the_hand_is_calibrated_and_pushes_in_the_simulated_cell(capfd, monkeypatch, tmp_path, whole_log):
    monkeypatch.chdir(tmp_path)
    Path("cell.toml").write_text(HAND_FILE)
    Path("hand.toml").write_text('[pusher]\nkind = "hand"')
    assert main(["calibrate", "tblock", "--robot", "sim", "--cell", "cell.toml", "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert np.array(found["robot_from_tracker"]) == pytest.approx(ROBOT_FROM_TRACKER, abs=0.003)

    options = ["--task", "hand.toml", "--calibration", found["calibration"], "--out", "out", "--json"]
    assert main(["deploy", "tblock", "--robot", "sim", *options, "--goal", "0.5", "0.08", "0", "--seconds", "6"]) == 0
    (trial,) = json.loads(capfd.readouterr().out)["trials"]
    assert trial["success"]
    assert DeploymentFolder(Path("out")).deployment().cell.pusher == HAND
    # With the Hand's weight counted twice or not at all, the tip would ride 2.4 mm off its height.
    assert np.median(whole_log(Path(trial["log"]))["pusher_z"]) == pytest.approx(TIP_CLEARANCE, abs=0.001)

    # The fingers are not round, and that is no fault of the calibration.
    for command in ("diagnose", "identify"):
        assert main([command, "tblock", trial["log"], "--json"]) == 0
        found = json.loads(capfd.readouterr().out)
        assert found.get("gap") != "sensor"
        assert found["warnings"] == [OUT_OF_ROUND_WARNING]
