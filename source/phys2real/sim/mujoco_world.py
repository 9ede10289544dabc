"""The engine `mujoco`: pushing in plain MuJoCo, where an object can lean, roll, topple, fall and hit obstacles.

Nothing is fitted to the planar kernel or to real data. The contacts are MuJoCo's defaults, with an elliptic friction
cone. Each trial has its own model, with the object's convex colliders, its drawn mass, centre of mass and frictions,
the task's table and the trial's obstacles. There is no arm: the pusher has its true shape, with the flange above it,
and follows the servo model's path on stiff springs, as under Cartesian impedance control.

A world reports only the object's planar pose, so the tracker, replays and videos never show it tilted. A trial whose
object topples or falls ends there, with that cause.
"""

import logging
import math
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.core.episode import DIVERGED, FELL, TOPPLED, TOPPLING_TILT, TOUCHED
from phys2real.core.processes import map_on_cores
from phys2real.geometry.arrays import Array
from phys2real.objects.model import MESH_FILE, USD_FILE, PushObject, read_colliders, require_usd
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.sim.mjcf import add_convex, add_object, add_obstacles, add_table, attribute, find, prism_colliders
from phys2real.sim.world import Motion, WorldSetup

LONGEST_TIMESTEP = 0.002
"""MuJoCo's default timestep [s]. It is shortened if that is needed to divide the control period."""
LONGEST_INTERVAL = 0.02
"""The object's pose is sampled at least this often, as by a tracker at 50 Hz [s]."""
STIFFNESS = 4000.0
"""The stiffness with which the pusher is held on its path, and at its height [N/m]."""
DAMPING = 200.0
"""The damping that goes with it, which is just over critical for the pusher's 2 kg [N s/m]."""
FLANGE_RADIUS = 0.044
"""The radius of the FR3's last link [m]."""
SETTLING_SECONDS = 1.0
"""An object has this long to come to rest before its trial starts [s]."""
_STILL = 2e-6
"""Physics is skipped while no coordinate of the bodies or of the path changes by more than this in a step [m, rad]."""
_BELOW_TABLE = 0.005
"""An object that overturns with a corner this far below the table top has gone over the edge, and not toppled [m]."""

# The pusher's two horizontal joints come first in `qpos`, then its vertical joint, then the object's free joint. Each
# actuator integrates its control, which is a velocity, into its set point, so the set point moves without steps.
_PUSHER_XY, _OBJECT_XYZ, _OBJECT_QUATERNION = slice(0, 2), slice(3, 6), slice(6, 10)
_SCENE = f"""
<mujoco>
  <option cone="elliptic" impratio="3" integrator="implicitfast"><flag autoreset="disable"/></option>
  <default>
    <general dyntype="integrator" gainprm="{STIFFNESS}" biastype="affine" biasprm="0 -{STIFFNESS} -{DAMPING}"/>
  </default>
  <asset/>
  <worldbody>
    <body name="pusher" pos="0 0 {TIP_CLEARANCE}" gravcomp="1">
      <inertial pos="0 0 0" mass="2" diaginertia="0.01 0.01 0.01"/>
      <joint type="slide" axis="1 0 0" name="x"/>
      <joint type="slide" axis="0 1 0" name="y"/>
      <joint type="slide" axis="0 0 1" stiffness="{STIFFNESS}" damping="{DAMPING}"/>
    </body>
  </worldbody>
  <actuator><general joint="x"/><general joint="y"/></actuator>
</mujoco>
"""


class UnevenSupport(NamedTuple):
    """Small spherical feet under an object, on a table whose friction varies, as a hard test of an estimator."""

    feet: Array
    """(m, 2): where the feet are, in the object's frame [m]."""
    foot_friction: Array
    """(m,): each foot's coefficient of friction, as a multiple of the trial's table friction."""
    waves: Array
    """(w, 2): the wave vectors [rad/m] of sinusoids over the table, whose mean modulates that friction."""
    amplitude: float
    """The greatest relative change of friction that those waves make."""
    foot_radius: float = 0.003
    ground_clearance: float = 0.001
    """The object's colliders are this far above the table [m], and meet it if the object rocks."""

    def friction_at(self, places: Array) -> Array:
        """Each foot's friction (m,), as a multiple of the table's, with the feet at `places` (m, 2) on the table."""
        return self.foot_friction * (1 + self.amplitude * np.sin(places @ self.waves.T).mean(axis=1))


def colliders_of(obj: PushObject, folder: Path) -> Sequence[Array]:
    """The corners (n, 3) of each of an object's convex colliders. An object that has no mesh is its outline's prism."""
    if not any((folder / name).exists() for name in (USD_FILE, MESH_FILE)):
        return prism_colliders(obj.outline, 0.0, obj.height)
    require_usd(folder)
    return read_colliders(folder / USD_FILE)


class MujocoWorld:
    """A `World` with one MuJoCo model for each trial. The trials share the CPU's cores.

    Args:
        setup: The object, the pusher, the table, and each trial's conditions and obstacles.
        supports: Feet for the object in each trial. By default, it rests on its own colliders.
    """

    def __init__(self, setup: WorldSetup, supports: Sequence[UnevenSupport] | None = None) -> None:
        # A trial reports its own divergence. MuJoCo would also print it, and write a log into the working directory.
        mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)
        period = setup.settings.period
        self.interval = period / math.ceil(period / LONGEST_INTERVAL - 1e-9)
        substeps = math.ceil(self.interval / LONGEST_TIMESTEP - 1e-9)
        colliders = colliders_of(setup.obj, setup.object_folder)
        self._simulations = []
        for row in range(len(setup.layouts)):
            support = None if supports is None else supports[row]
            model = _build_model(setup, row, colliders, support)
            model.opt.timestep = self.interval / substeps
            self._simulations.append(_Simulation(model, substeps, np.concatenate(colliders), support))
        starts = zip(self._simulations, setup.conditions.start.numpy(), setup.conditions.rod_start.numpy(), strict=True)
        map_on_cores(lambda start: _Simulation.settle(*start), list(starts))
        self.reset()

    @property
    def greatest_tilt(self) -> Array:
        """(n,): the greatest angle by which each object has tilted from its resting pose since the reset [rad]."""
        return np.array([each.greatest_tilt for each in self._simulations])

    def reset(self) -> None:
        positions = np.array([each.reset() for each in self._simulations])
        self.pose: Array = _planar_pose(positions)
        self.pusher: Array = positions[:, _PUSHER_XY]

    def step(self, path: Array) -> Motion:
        jobs = list(zip(self._simulations, path, strict=True))
        samples, causes = zip(*map_on_cores(lambda job: _Simulation.follow(*job), jobs), strict=True)
        positions = np.array(samples)
        failures = {cause: np.array([each == cause for each in causes]) for cause in (TOUCHED, TOPPLED, FELL, DIVERGED)}
        motion = Motion(_planar_pose(positions), positions[..., _PUSHER_XY], failures)
        self.pose, self.pusher = motion.pose[:, -1], motion.pusher[:, -1]
        return motion


def _planar_pose(positions: Array) -> Array:
    """The object's x, y and yaw (..., 3) in MuJoCo's `qpos` (..., 10). The yaw is the twist about the vertical."""
    w, _, _, z = np.moveaxis(positions[..., _OBJECT_QUATERNION], -1, 0)
    return np.concatenate([positions[..., _OBJECT_XYZ][..., :2], 2 * np.arctan2(z, w)[..., None]], axis=-1)


def _build_model(
    setup: WorldSetup, row: int, colliders: Sequence[Array], support: UnevenSupport | None
) -> mujoco.MjModel:
    """The model of one trial. A contact has the friction of its geom with the higher priority: pusher, foot, table."""
    conditions = setup.conditions
    scene = ET.fromstring(_SCENE)
    _add_pusher(scene, setup.settings.pusher, conditions.rod_friction[row].item())

    obj = setup.obj.model_copy(update={"mass": conditions.mass[row].item()})
    lift = 0.0 if support is None else support.ground_clearance
    body = add_object(scene, obj, [np.add(corners, (0.0, 0.0, lift)) for corners in colliders])
    find(body, "inertial").set("pos", attribute([*conditions.com[row].tolist(), obj.centroid[2] + lift]))
    if support is not None:
        for index, (x, y) in enumerate(support.feet):
            foot = {"size": attribute(support.foot_radius), "pos": attribute([x, y, support.foot_radius])}
            ET.SubElement(body, "geom", foot, name=f"foot{index}", priority="2")

    for geom in add_table(scene, setup.table):
        geom.set("friction", attribute(conditions.table_friction[row].item()))
    add_obstacles(scene, setup.layouts[row])
    return mujoco.MjModel.from_xml_string(ET.tostring(scene, encoding="unicode"))


def _add_pusher(scene: ET.Element, pusher: Pusher, friction: float) -> None:
    """Give the pusher's body its parts, and the arm's flange above them. The body's origin is at the tip."""
    body = find(scene, "worldbody/body[@name='pusher']")

    def add_cylinder(radius: float, bottom: float, top: float) -> None:
        ET.SubElement(
            body, "geom", type="cylinder", size=attribute(radius), fromto=attribute([0, 0, bottom, 0, 0, top])
        )

    for part in pusher.shape.parts:
        if part.cylinder_radius is None:
            add_convex(scene, body, part.name, part.corners() * (1, -1, -1))  # the tip's frame has z pointing down
        else:
            add_cylinder(part.cylinder_radius, part.bottom, part.top)
    add_cylinder(FLANGE_RADIUS, pusher.length, pusher.length + 0.1)
    for geom in body.iter("geom"):
        geom.attrib.update(priority="3", friction=attribute(friction))


class _Simulation:
    """One trial's MuJoCo model and data. `corners` (n, 3) are those of the object's colliders, in its frame."""

    def __init__(self, model: mujoco.MjModel, substeps: int, corners: Array, support: UnevenSupport | None) -> None:
        self._model = model
        self._data = mujoco.MjData(model)
        self._substeps = substeps
        self._corners = corners
        self._is_obstacle = model.geom_bodyid == model.body("obstacles").id
        self._support = support
        self._feet = [] if support is None else [model.geom(f"foot{index}").id for index in range(len(support.feet))]
        self._table_friction = model.geom_friction[model.body("table").geomadr[0], 0]

    def settle(self, pose: Array, pusher: Array) -> None:
        """Let the object come to rest at its first pose (3,), with the pusher at (2,). `reset` returns to that."""
        model, data = self._model, self._data
        x, y, yaw = pose
        data.qpos[_PUSHER_XY] = data.act[:] = pusher
        data.joint("object").qpos[:] = (x, y, 0.0, math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2))
        mujoco.mj_step(model, data, round(SETTLING_SECONDS / model.opt.timestep))
        self._at_rest = data.qpos.copy()
        self._up_at_rest = _orientation(self._at_rest).inv().apply((0.0, 0.0, 1.0))

    def reset(self) -> Array:
        """Return to the settled start, and give its `qpos`."""
        mujoco.mj_resetData(self._model, self._data)
        self._data.qpos[:] = self._at_rest
        mujoco.mj_kinematics(self._model, self._data)
        self.greatest_tilt = 0.0
        self._is_still = self._is_lost = False
        return self._at_rest

    def follow(self, path: Array) -> tuple[Array, str | None]:
        """Follow a path (k + 1, 2). Returns `qpos` (k, 10) at the end of each segment, and any cause of failure."""
        model, data = self._model, self._data
        positions = np.tile(data.qpos, (len(path), 1))
        is_path_still = np.ptp(path, axis=0).max() < _STILL
        if self._is_lost or (self._is_still and is_path_still):
            return positions[1:], None

        velocities = np.diff(path, axis=0) / (self._substeps * model.opt.timestep)
        # The servo model's lag is already in the path. Aiming ahead along it cancels the lag of the damper.
        set_points = path[:-1] + velocities * DAMPING / STIFFNESS
        has_obstacles = self._is_obstacle.any()
        cause = None
        for sample, (set_point, velocity) in enumerate(zip(set_points, velocities, strict=True), start=1):
            if self._support is not None:
                scale = self._support.friction_at(data.geom_xpos[self._feet, :2])
                model.geom_friction[self._feet, 0] = self._table_friction * scale
            data.act[:], data.ctrl[:] = set_point, velocity
            mujoco.mj_step(model, data, self._substeps)
            positions[sample] = data.qpos
            if has_obstacles and self._is_obstacle[data.contact.geom].any():
                cause = TOUCHED

        self._is_still = np.ptp(positions, axis=0).max() < _STILL
        if loss := self._find_loss(positions):
            sample, lost_by = loss
            positions[sample:] = data.qpos[:] = positions[sample]
            self._is_lost = True
            cause = cause or lost_by
        return positions[1:], cause

    def _find_loss(self, positions: Array) -> tuple[int, str] | None:
        """The index among `qpos` (k, 10) at which the object's planar pose lost its meaning, if it did, and why."""
        if self._data.warning.number.any() or not np.isfinite(positions).all():
            return 0, DIVERGED
        orientations = _orientation(positions)
        tilts = np.arccos(orientations.apply(self._up_at_rest)[:, 2].clip(-1.0, 1.0))
        heights = positions[:, _OBJECT_XYZ][:, 2]
        com_heights = heights + orientations.apply(self._model.body("object").ipos)[:, 2]
        is_lost = (tilts > TOPPLING_TILT) | (com_heights < 0.0)
        last = int(is_lost.argmax()) if is_lost.any() else len(tilts) - 1
        self.greatest_tilt = max(self.greatest_tilt, tilts[: last + 1].max())
        if not is_lost.any():
            return None
        lowest = heights[last] + orientations[last].apply(self._corners)[:, 2].min()
        return last, FELL if lowest < -_BELOW_TABLE else TOPPLED


def _orientation(positions: Array) -> Rotation:
    """The object's orientation in MuJoCo's `qpos` (..., 10)."""
    return Rotation.from_quat(positions[..., _OBJECT_QUATERNION], scalar_first=True)
