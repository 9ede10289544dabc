"""The simulated cell's physics, without its protocol."""

import mujoco
import numpy as np
import pytest

from phys2real.objects.model import USD_FILE, find_object
from phys2real.objects.outline import flat_object
from phys2real.objects.prism import prism_pieces
from phys2real.objects.usd_reading import read_colliders
from phys2real.robot.calibration.plan import touch_spots
from phys2real.robot.sim.scene import CellPhysics
from phys2real.robot.sim.staging import Staging


def test_wherever_the_com_is_the_rod_meets_the_whole_outline(cell, obj):
    scene = CellPhysics(cell, obj, read_colliders(find_object(obj.name) / USD_FILE))
    for com in obj.com_region:
        for x, y in touch_spots(obj, cell.rod.radius - 0.002):
            scene.stage(Staging((0.5, 0.0, 0.0), (0.5 + x, y, 0.003), com, obj.mass))
            assert np.linalg.norm(scene.force_on_rod()) > 0


def test_the_object_slides_to_rest_as_coulomb_friction_has_it(cell, obj):
    scene = CellPhysics(cell, obj, read_colliders(find_object(obj.name) / USD_FILE))
    for friction in (0.3, 0.6):
        scene.stage(Staging((0.5, 0.0, 0.0), (0.5, 0.4, 0.3), obj.centroid[:2], obj.mass, table_friction=friction))
        mujoco.mj_step(scene.model, scene.data, 20)
        scene.data.joint("object").qvel[1] = -0.3
        mujoco.mj_step(scene.model, scene.data, 150)
        assert -scene.robot_from_object[1, 3] == pytest.approx(0.3**2 / (2 * friction * 9.81), rel=0.1)


def test_a_mesh_with_a_broad_sole_lies_still_wherever_its_com_is(cell):
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    obj = flat_object("oval", np.column_stack([0.045 * np.cos(angles), 0.09 * np.sin(angles)]).tolist(), 0.045, 0.5)
    scene = CellPhysics(cell, obj, [piece.vertices for piece in prism_pieces(obj)])
    for com in obj.com_region[::4]:
        scene.stage(Staging((0.5, 0.0, 0.0), (0.5, 0.4, 0.3), com, obj.mass))
        mujoco.mj_step(scene.model, scene.data, 500)
        assert scene.robot_from_object[:2, 3] == pytest.approx((0.5, 0.0), abs=1e-4)
