"""An object with its own colliders on a table in plain MuJoCo, where it can lean, roll and topple.

The pusher has its true shape, and the arm's flange is above a rod. It is held upright at its height by stiff springs.
The centre of mass (CoM), the frictions, the start and the goal are drawn from the task's ranges.
"""

import math
import xml.etree.ElementTree as ET
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
import shapely

from benchmarks.tables.shapes import points_in
from phys2real import Controller
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, to_base_frame, within
from phys2real.objects.model import USD_FILE, read_colliders
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.runs.run import Run
from phys2real.sim.mjcf import add_object
from phys2real.task.scene import nearest_goal

TOPPLED = math.radians(45)
"""A trial ends once the object has tilted this far, as in `eval` [rad]."""
TICK = 0.02
"""The time between two looks at the object [s]."""
FLANGE_RADIUS = 0.044
"""Of the FR3's last link [m]."""
_SETTLING_SECONDS = 1.0
_STEPS_AT_GOAL = 3

_XML = """
<mujoco>
  <option timestep="0.002" cone="elliptic" impratio="3" integrator="implicitfast"><flag midphase="disable"/></option>
  <asset/>
  <worldbody>
    <geom name="table" type="plane" size="2 2 1" priority="1"/>
    <body name="pusher" pos="0 0 {clearance}" gravcomp="1">
      <inertial pos="0 0 0" mass="2" diaginertia="0.01 0.01 0.01"/>
      <joint type="slide" axis="1 0 0" name="x"/>
      <joint type="slide" axis="0 1 0" name="y"/>
      <joint type="slide" axis="0 0 1" stiffness="4000" damping="200"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="x" kp="4000" kv="200"/>
    <position joint="y" kp="4000" kv="200"/>
  </actuator>
</mujoco>
"""


class Outcome(NamedTuple):
    tilt: float
    """The greatest angle from the way that the object rested before the first push [rad]."""
    force: float
    """The greatest force on the pusher [N]."""
    has_arrived: bool


def _add_pusher(scene: ET.Element, pusher: Pusher) -> None:
    (body,) = scene.iterfind("worldbody/body[@name='pusher']")
    (assets,) = scene.iterfind("asset")
    if pusher.kind == "hand":
        for part in pusher.shape.parts:
            corners = part.corners() * (1, -1, -1)  # the tip's frame has z down
            ET.SubElement(assets, "mesh", name=part.name, vertex=" ".join(map(str, corners.ravel())))
            ET.SubElement(body, "geom", type="mesh", mesh=part.name, priority="2")
        return
    for radius, bottom, top in ((pusher.radius, 0, pusher.length), (FLANGE_RADIUS, pusher.length, pusher.length + 0.1)):
        ET.SubElement(body, "geom", type="cylinder", size=str(radius), fromto=f"0 0 {bottom} 0 0 {top}", priority="2")


class SolidWorld:
    """The run's pusher, and the object in `folder`."""

    def __init__(self, run: Run, folder: Path) -> None:
        self._run = run
        scene = ET.fromstring(_XML.format(clearance=TIP_CLEARANCE))
        _add_pusher(scene, run.settings.pusher)
        add_object(scene, run.obj, read_colliders(folder / USD_FILE))
        self._model = mujoco.MjModel.from_xml_string(ET.tostring(scene, encoding="unicode"))
        self._data = mujoco.MjData(self._model)
        self._object = self._data.body("object")

    @property
    def _pose(self) -> Array:
        rotation = self._object.xmat.reshape(3, 3)
        yaw = math.atan2(rotation[1, 0] - rotation[0, 1], rotation[0, 0] + rotation[1, 1])
        return np.append(self._object.xpos[:2], yaw)

    def _is_at(self, goal: Pose, tolerance: tuple[float, float]) -> bool:
        scene = self._run.scene
        nearest = nearest_goal(np.array(goal), self._pose, scene.equal_yaws[0], scene.centroid[0])
        return bool(within(self._pose, nearest, tolerance))

    def _stage(self, random: np.random.Generator) -> Pose:
        """Draw a trial, and let the object settle at its start. Returns the goal."""
        obj, settings, model, data = self._run.obj, self._run.settings, self._model, self._data
        places = points_in(settings.goal_area.region.buffer(-0.001), 2, random)
        start, goal = ((x, y, random.uniform(-math.pi, math.pi)) for x, y in places.tolist())
        ranges = settings.randomisation
        model.body("object").ipos[:2] = points_in(shapely.Polygon(obj.com_region), 1, random)[0]
        model.geom("table").friction[0] = random.uniform(*ranges.table_friction)
        model.geom_friction[model.geom_bodyid == model.body("pusher").id, 0] = random.uniform(*ranges.rod_friction)
        mujoco.mj_setConst(model, data)

        gap = min(settings.pusher.reach(obj.height), FLANGE_RADIUS) + 0.03
        ring = shapely.Polygon(to_base_frame(obj.footprint, start)).convex_hull.buffer(gap).exterior.buffer(0.01)
        mujoco.mj_resetData(model, data)
        data.qpos[:2] = data.ctrl[:] = points_in(ring & settings.workspace.region, 1, random)[0]
        x, y, yaw = start
        data.joint("object").qpos[:] = (x, y, 0, math.cos(yaw / 2), 0, 0, math.sin(yaw / 2))
        mujoco.mj_step(model, data, round(_SETTLING_SECONDS / model.opt.timestep))
        return goal

    def trial(self, controller: Controller, seed: int, seconds: float) -> Outcome:
        """Push until the object topples, has stayed at its goal for a while, or the time is up."""
        model, data = self._model, self._data
        goal = self._stage(np.random.default_rng(seed))
        up_at_rest = self._object.xmat[6:].copy()
        tolerances = self._run.settings.tolerances
        ticks = round(controller.period / TICK)
        tilt = force = 0.0
        steps_at_goal = 0
        controller.reset(goal)
        for _ in range(round(seconds / controller.period)):
            start, target = data.ctrl.copy(), controller.step(self._pose, data.qpos[:2])
            for command in np.linspace(start, target, ticks + 1)[1:]:
                data.ctrl[:] = command
                mujoco.mj_step(model, data, round(TICK / model.opt.timestep))
                tilt = max(tilt, math.acos(min(self._object.xmat[6:] @ up_at_rest, 1.0)))
                force = max(force, math.hypot(*data.qfrc_constraint[:3]))
            steps_at_goal = steps_at_goal + 1 if self._is_at(goal, tolerances.tight) else 0
            if tilt > TOPPLED or steps_at_goal == _STEPS_AT_GOAL:
                break
        return Outcome(tilt, force, tilt <= TOPPLED and self._is_at(goal, tolerances.success))
