"""The authored arm against the MuJoCo model that franky-sim bundles."""

import importlib.util
import xml.etree.ElementTree as ET
from pathlib import Path

import mujoco
import numpy as np
import pytest
from pxr import Usd, UsdPhysics
from scipy.spatial.transform import Rotation

from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.arm_calibration import plan_calibration_poses, require_room_for_calibration
from phys2real.hardware.simulated_cell.client import example_cell
from phys2real.objects.fr3 import comfortable_reach, pushing_posture
from phys2real.objects.model import ASSETS
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.task.surroundings import Obstacle
from phys2real.task.workspace import Workspace


@pytest.fixture(scope="module")
def reference():
    root = ET.parse(Path(importlib.util.find_spec("franky_sim").origin).parent / "assets/fr3.xml").getroot()
    for parent in root.iter():
        parent[:] = [child for child in parent if child.tag not in ("geom", "asset")]
    return mujoco.MjModel.from_xml_string(ET.tostring(root, encoding="unicode"))


@pytest.fixture(scope="module")
def stage():
    return Usd.Stage.Open(str(ASSETS / "franka_fr3_rod.usda"))


def rotation(quaternion):
    return Rotation.from_quat([*quaternion.imaginary, quaternion.real])


def reference_state(model, angles):
    data = mujoco.MjData(model)
    data.qpos[:7] = angles
    mujoco.mj_kinematics(model, data)
    flange = data.body("hand")
    return data, flange.xpos + Pusher().length * flange.xmat.reshape(3, 3)[:, 2]


def test_the_usd_joints_give_the_reference_kinematics_within_a_millimetre(reference, stage):
    for angles in np.random.default_rng(0).uniform(*reference.jnt_range[:7].T, size=(200, 7)):
        data, tip = reference_state(reference, angles)
        position, turn = np.zeros(3), Rotation.identity()
        for number, angle in enumerate(angles, start=1):
            joint = UsdPhysics.RevoluteJoint.Get(stage, f"/Franka/fr3_joint{number}")
            position = position + turn.apply(joint.GetLocalPos0Attr().Get())
            turn = turn * rotation(joint.GetLocalRot0Attr().Get()) * Rotation.from_euler("z", angle)
            assert np.linalg.norm(position - data.body(f"fr3_link{number}").xpos) < 1e-3
        mount = UsdPhysics.FixedJoint.Get(stage, "/Franka/rod_mount").GetLocalPos0Attr().Get()
        assert np.linalg.norm(position + turn.apply(mount) - tip) < 1e-3


@pytest.mark.parametrize("number", range(1, 8))
def test_the_usd_has_the_reference_limits_and_inertias(reference, stage, number):
    joint = UsdPhysics.RevoluteJoint.Get(stage, f"/Franka/fr3_joint{number}")
    limits = np.radians([joint.GetLowerLimitAttr().Get(), joint.GetUpperLimitAttr().Get()])
    assert limits == pytest.approx(reference.jnt_range[number - 1], abs=1e-4)

    ours, theirs = UsdPhysics.MassAPI.Get(stage, f"/Franka/fr3_link{number}"), reference.body(f"fr3_link{number}")
    our_axes = rotation(ours.GetPrincipalAxesAttr().Get()).as_matrix()
    their_axes = Rotation.from_quat(theirs.iquat, scalar_first=True).as_matrix()
    assert ours.GetMassAttr().Get() == pytest.approx(theirs.mass[0], rel=1e-4)
    assert np.array(ours.GetCenterOfMassAttr().Get()) == pytest.approx(theirs.ipos, abs=1e-5)
    assert our_axes @ np.diag(ours.GetDiagonalInertiaAttr().Get()) @ our_axes.T == pytest.approx(
        their_axes @ np.diag(theirs.inertia) @ their_axes.T, abs=2e-6
    )


def test_the_rod_reaches_the_whole_workspace_upright_and_within_the_joint_limits(reference):
    workspace = Workspace()
    for reach in np.linspace(workspace.inner, workspace.outer, 11):
        for bearing in np.linspace(-workspace.half_angle, workspace.half_angle, 7):
            xy = reach * np.cos(bearing), reach * np.sin(bearing)
            angles = pushing_posture(xy, TIP_CLEARANCE + Pusher().length)
            data, tip = reference_state(reference, angles)
            assert tip == pytest.approx((*xy, TIP_CLEARANCE), abs=1e-5)
            assert data.body("fr3_link7").xmat == pytest.approx(np.diag([1, -1, -1]).ravel(), abs=1e-5)
            assert np.all((reference.jnt_range[:7, 0] < angles) & (angles < reference.jnt_range[:7, 1]))


BLIND = 0.08
"""The smallest singular value under which a real arm reports no force."""


def reference_jacobian(model, angles, length):
    """MuJoCo's Jacobian (6, 7) at the tip of a pusher of this length, the tip's position, and link 7's rotation."""
    data, _ = reference_state(model, angles)
    mujoco.mj_comPos(model, data)
    flange = data.body("hand")
    tip = flange.xpos + length * flange.xmat.reshape(3, 3)[:, 2]
    jacobian = np.zeros((6, model.nv))
    mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], tip, flange.id)
    return jacobian[:, :7], tip, Rotation.from_matrix(data.body("fr3_link7").xmat.reshape(3, 3))


def least_singular_value(model, angles, length):
    return np.linalg.svd(reference_jacobian(model, angles, length)[0], compute_uv=False)[-1]


def test_the_comfortable_reach_keeps_clear_of_singularities_and_wastes_little(reference):
    random = np.random.default_rng(0)
    for lowest, rise, length in random.uniform((-0.1, 0.0, 0.05), (0.3, 0.3, 0.3), size=(30, 3)):
        inner, outer = comfortable_reach(lowest, lowest + rise, length)
        values = [
            least_singular_value(reference, pushing_posture((reach, 0.0), height), length)
            for reach in np.linspace(inner, outer, 6)
            for height in np.linspace(lowest, lowest + rise, 4)
        ]
        assert BLIND < min(values) < BLIND + 0.01


@pytest.mark.parametrize("kind", ["rod", "hand"])
def test_the_default_workspace_is_within_the_comfortable_reach(tblock, kind):
    cell = example_cell(Pusher(kind=kind))
    heights = np.array([cell.pushing_height, cell.overhead_height(tblock)]) + cell.pusher.length
    inner, outer = comfortable_reach(*heights, cell.pusher.length)
    assert inner <= cell.workspace.inner and cell.workspace.outer <= outer


@pytest.mark.parametrize("kind", ["rod", "hand"])
def test_the_way_of_a_cameras_calibration_keeps_clear_of_singularities(reference, kind):
    cell = example_cell(Pusher(kind=kind))
    length = cell.pusher.length
    angles = pushing_posture((0.45, 0.0), 0.1 + length)
    for leg in plan_calibration_poses(cell, np.array([0.45, 0.0, 0.1]), UPRIGHT):
        for time in np.linspace(0, leg.seconds, 10):
            target, orientation = leg.at(time)
            for _ in range(5):  # Newton's method, with joint 3 held at zero as the posture task holds it
                jacobian, tip, turned = reference_jacobian(reference, angles, length)
                error = np.append(target - tip, (orientation * turned.inv()).as_rotvec())
                angles = angles + np.linalg.lstsq(jacobian * (np.arange(7) != 2), error)[0]
            assert np.linalg.norm(error) < 1e-4
            assert least_singular_value(reference, angles, length) > 1.5 * BLIND


def test_a_camera_stand_beside_the_table_does_not_raise_the_way_of_its_calibration():
    cell = example_cell(Pusher())
    stand = Obstacle(polygon=((1.2, -0.05), (1.3, -0.05), (1.3, 0.05), (1.2, 0.05)), height=0.8)
    beside = cell.with_obstacles([stand])
    require_room_for_calibration(beside)
    with_stand, without = (plan_calibration_poses(each, np.array([0.45, 0.0, 0.1]), UPRIGHT) for each in (beside, cell))
    assert [leg.end for leg in with_stand] == [leg.end for leg in without]
