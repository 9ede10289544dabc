"""The engine `mujoco`: pushing in plain MuJoCo, where objects can lean, topple, fall, and hit obstacles or each other.

Nothing is fitted to the planar kernel or to real data. The contacts are MuJoCo's defaults, with an elliptic friction
cone. Each trial has its own model, with each object's convex colliders, drawn mass, centre of mass and frictions,
the task's table and the trial's obstacles. There is no arm: the pusher has its true shape, with the flange above it,
and follows the servo model's path on stiff springs, as under Cartesian impedance control.

A world reports only an object's planar pose, so the tracker, replays and videos never show it tilted. A trial in
which an object topples or falls ends there, with that cause.
"""

import logging
import math
import xml.etree.ElementTree as ET
from collections.abc import Mapping, Sequence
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
from phys2real.sim.world import Contacts, Motion, SimulatedObject, WorldSetup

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
SLEEP_SPEED = 0.001
"""Among several objects, one that stays slower than this for ten timesteps sleeps until something touches it [m/s].

A sleeping object costs no time. Scans tremble on their colliders at more than a tenth of this speed."""
_CREEP = np.array([0.004] * 3 + [0.03] * 4)
"""An untouched object is at rest if its position [m/s] and its quaternion [1/s] change by less than this."""
_STILL = 2e-6
"""Physics is skipped while no coordinate of the bodies or of the path changes by more than this in a step [m, rad]."""
_BELOW_TABLE = 0.005
"""A point that is this far below the table top is beyond its edge [m]. Contacts are soft, so a light object that is
pressed down sinks a few millimetres into the table."""

# `qpos` has the pusher's three joints, then a position and a quaternion for each object. Each actuator integrates its
# control, which is a velocity, into its set point, so the set point moves without steps. The vertical joint has its
# own spring and damper, so its actuator only shifts the spring's rest position.
_PUSHER_ORIGIN = np.array([0.0, 0.0, TIP_CLEARANCE])
_SCENE = f"""
<mujoco>
  <option cone="elliptic" impratio="3" integrator="implicitfast" sleep_tolerance="{SLEEP_SPEED}">
    <flag autoreset="disable"/>
  </option>
  <default>
    <general dyntype="integrator" gainprm="{STIFFNESS}" biastype="affine" biasprm="0 -{STIFFNESS} -{DAMPING}"/>
  </default>
  <asset/>
  <worldbody>
    <body name="pusher" pos="0 0 {TIP_CLEARANCE}" gravcomp="1">
      <inertial pos="0 0 0" mass="2" diaginertia="0.01 0.01 0.01"/>
      <joint type="slide" axis="1 0 0" name="x"/>
      <joint type="slide" axis="0 1 0" name="y"/>
      <joint type="slide" axis="0 0 1" name="z" stiffness="{STIFFNESS}" damping="{DAMPING}"/>
    </body>
  </worldbody>
  <actuator><general joint="x"/><general joint="y"/><general joint="z" biastype="none"/></actuator>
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


def colliders_of(obj: PushObject, folder: Path | None) -> Sequence[Array]:
    """The corners (n, 3) of each of an object's convex colliders. An object that has no mesh is its outline's prism."""
    if folder is None or not any((folder / name).exists() for name in (USD_FILE, MESH_FILE)):
        return prism_colliders(obj.outline, 0.0, obj.height)
    require_usd(folder)
    return read_colliders(folder / USD_FILE)


class MujocoWorld:
    """A `World` with one MuJoCo model for each trial. The trials share the CPU's cores.

    Args:
        setup: The pusher, the table, and each trial's objects and obstacles.
        supports: Feet for the first object of each trial. By default, it rests on its own colliders.
    """

    def __init__(self, setup: WorldSetup, supports: Sequence[UnevenSupport] | None = None) -> None:
        # A trial reports its own divergence. MuJoCo would also print it, and write a log into the working directory.
        mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)
        period = setup.settings.period
        self.interval = period / math.ceil(period / LONGEST_INTERVAL - 1e-9)
        substeps = math.ceil(self.interval / LONGEST_TIMESTEP - 1e-9)
        distinct = {each.shape_key: each for row in setup.objects for each in row}
        known = {key: colliders_of(each.obj, each.folder) for key, each in distinct.items()}
        self._simulations = []
        for row, objects in enumerate(setup.objects):
            support = None if supports is None else supports[row]
            colliders = [known[each.shape_key] for each in objects]
            model = _build_model(setup, row, colliders, support)
            model.opt.timestep = self.interval / substeps
            self._simulations.append(_Simulation(model, substeps, list(map(np.concatenate, colliders)), support))
        starts = zip(self._simulations, setup.objects, setup.pusher_start, strict=True)
        map_on_cores(lambda start: _Simulation.settle(*start), list(starts))
        self.reset()

    @property
    def greatest_tilt(self) -> Array:
        """(n,): the greatest angle by which any object of a trial has tilted from rest since the reset [rad]."""
        return np.array([each.greatest_tilt for each in self._simulations])

    def reset(self) -> None:
        positions = np.array([each.reset() for each in self._simulations])
        self.pose: Array = _planar_poses(positions)
        self.pusher: Array = positions[:, :3] + _PUSHER_ORIGIN

    def step(self, path: Array) -> Motion:
        jobs = list(zip(self._simulations, path - _PUSHER_ORIGIN, strict=True))
        samples, touches, losses = zip(*map_on_cores(lambda job: _Simulation.follow(*job), jobs), strict=True)
        positions, touched = np.array(samples), np.array(touches)
        objects = slice(self.pose.shape[1])
        arm_on_obstacle = touched[:, [_PUSHER, _FLANGE], _OBSTACLES].any(axis=1, keepdims=True)
        failures = {TOUCHED: touched[:, objects, _OBSTACLES] | arm_on_obstacle}
        unharmed = np.zeros(self.pose.shape[1], bool)
        for cause in (TOPPLED, FELL, DIVERGED):
            failures[cause] = np.array([each.get(cause, unharmed) for each in losses])
        contacts = Contacts(touched[:, objects, objects], touched[:, objects, _PUSHER], touched[:, objects, _FLANGE])
        motion = Motion(_planar_poses(positions), positions[..., :3] + _PUSHER_ORIGIN, failures, contacts)
        self.pose, self.pusher = motion.pose[:, -1], motion.pusher[:, -1]
        return motion


def _free_joints(positions: Array) -> Array:
    """Each object's position and quaternion (..., m, 7) in MuJoCo's `qpos` (..., 3 + 7 m)."""
    return positions[..., 3:].reshape(*positions.shape[:-1], -1, 7)


def _planar_poses(positions: Array) -> Array:
    """Each object's x, y and yaw (..., m, 3) in MuJoCo's `qpos`. The yaw is the twist about the vertical."""
    joints = _free_joints(positions)
    return np.concatenate([joints[..., :2], 2 * np.arctan2(joints[..., 6:], joints[..., 3:4])], axis=-1)


def _orientations(positions: Array) -> Rotation:
    """Each object's orientation (..., m) in MuJoCo's `qpos`."""
    return Rotation.from_quat(_free_joints(positions)[..., 3:], scalar_first=True)


# In a table of contacts, the objects come first, and then these.
_PUSHER, _FLANGE, _OBSTACLES, _TABLE = range(-4, 0)


def _build_model(
    setup: WorldSetup, row: int, colliders: Sequence[Sequence[Array]], support: UnevenSupport | None
) -> mujoco.MjModel:
    """The model of one trial, given the colliders of each of its objects.

    A contact has the friction of its geom with the higher priority: pusher, obstacle, object, table. An object's geoms
    hold its friction on the table, and two objects meet with the greater of theirs. Each object has a collision bit
    of its own, by which it meets the copy of the pusher that holds their friction.
    """
    scene = ET.fromstring(_SCENE)
    find(scene, "option/flag").set("sleep", "enable" if len(colliders) > 1 else "disable")
    for index, (each, pieces) in enumerate(zip(setup.objects[row], colliders, strict=True)):
        _add_pusher(scene, setup.settings.pusher, each.pusher_friction, index)
        _add_object(scene, each, pieces, support if index == 0 else None, index)
    add_table(scene, setup.table)
    for geom in add_obstacles(scene, setup.layouts[row]):
        geom.set("priority", "3")
    return mujoco.MjModel.from_xml_string(ET.tostring(scene, encoding="unicode"))


def _add_object(
    scene: ET.Element, simulated: SimulatedObject, colliders: Sequence[Array], support: UnevenSupport | None, index: int
) -> None:
    obj = simulated.obj.model_copy(update={"mass": simulated.mass})
    lift = 0.0 if support is None else support.ground_clearance
    body = add_object(scene, obj, [np.add(corners, (0.0, 0.0, lift)) for corners in colliders], f"object{index}-")
    find(body, "inertial").set("pos", attribute([*simulated.com, obj.centroid[2] + lift]))
    if support is not None:
        for number, (x, y) in enumerate(support.feet):
            foot = {"size": attribute(support.foot_radius), "pos": attribute([x, y, support.foot_radius])}
            ET.SubElement(body, "geom", foot, name=f"foot{number}")
    collisions = {"contype": str(1 << index), "conaffinity": str(2**31 - 1)}
    for geom in body.iter("geom"):
        geom.attrib.update(collisions, priority="2", friction=attribute(simulated.table_friction))


def _add_pusher(scene: ET.Element, pusher: Pusher, friction: float, index: int) -> None:
    """Give the pusher's body the parts that meet one object, with the arm's flange. Its origin is at the tip.

    The parts for the first object also meet the table and the obstacles. Those that must touch nothing are in group 1.
    """
    body = find(scene, "worldbody/body[@name='pusher']")

    def add_cylinder(radius: float, bottom: float, top: float) -> ET.Element:
        ends = attribute([0, 0, bottom, 0, 0, top])
        return ET.SubElement(body, "geom", type="cylinder", size=attribute(radius), fromto=ends)

    shared = {"priority": "4", "friction": attribute(friction), "contype": "0", "conaffinity": str(1 << index)}
    for part in pusher.shape.parts:
        if part.cylinder_radius is None:  # the tip's frame has z pointing down
            geom = add_convex(scene, body, f"{part.name}{index}", part.corners() * (1, -1, -1))
        else:
            geom = add_cylinder(part.cylinder_radius, part.bottom, part.top)
        geom.attrib.update(shared, group="0" if part in pusher.shape.working_parts else "1")
    add_cylinder(FLANGE_RADIUS, pusher.length, pusher.length + 0.1).attrib.update(shared, group="1")


class _Simulation:
    """One trial's MuJoCo model and data. `corners` has the corners (n, 3) of each object's colliders, in its frame."""

    def __init__(
        self, model: mujoco.MjModel, substeps: int, corners: Sequence[Array], support: UnevenSupport | None
    ) -> None:
        self._model = model
        self._data = mujoco.MjData(model)
        self._substeps = substeps
        self._corners = corners
        # The bodies are the world, the pusher, the objects, the table and the obstacles.
        self._owners = np.array([_TABLE, _PUSHER, *range(len(corners)), _TABLE, _OBSTACLES])[model.geom_bodyid]
        self._owners[model.geom_group == 1] = _FLANGE
        self._coms = model.body_ipos[2 : 2 + len(corners)]
        self._support = support
        self._feet = [] if support is None else [model.geom(f"foot{index}").id for index in range(len(support.feet))]
        self._foot_friction = model.geom_friction[self._feet, 0]

    def settle(self, objects: Sequence[SimulatedObject], pusher: Array) -> None:
        """Let the objects come to rest at their starts, with the pusher at (3,). `reset` returns to that."""
        model, data = self._model, self._data
        data.qpos[:3] = data.act[:] = pusher - _PUSHER_ORIGIN
        for joint, (x, y, yaw) in zip(_free_joints(data.qpos), (each.start for each in objects), strict=True):
            joint[:] = (x, y, 0.0, math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2))
        mujoco.mj_step(model, data, round(SETTLING_SECONDS / model.opt.timestep))
        self._at_rest = data.qpos.copy()
        self._up_at_rest = _orientations(self._at_rest).inv().apply((0.0, 0.0, 1.0))

    def reset(self) -> Array:
        """Return to the settled start, and give its `qpos`."""
        mujoco.mj_resetData(self._model, self._data)
        self._data.qpos[:] = self._at_rest
        mujoco.mj_kinematics(self._model, self._data)
        self.greatest_tilt = 0.0
        self._is_still = self._is_lost = False
        return self._at_rest

    def follow(self, path: Array) -> tuple[Array, np.ndarray, Mapping[str, np.ndarray]]:
        """Move the pusher's joints along a path (k + 1, 3).

        Returns:
            `qpos` (k, 3 + 7 m) at the end of each segment, the table (m + 4, m + 4) of the bodies that touched, and
            a mask (m,) of the objects for each cause by which one was lost.
        """
        model, data = self._model, self._data
        positions = np.tile(data.qpos, (len(path), 1))
        touched = np.zeros((len(self._corners) + 4,) * 2, bool)
        is_path_still = np.ptp(path, axis=0).max() < _STILL
        if self._is_lost or (self._is_still and is_path_still):
            return positions[1:], touched, {}

        velocities = np.diff(path, axis=0) / (self._substeps * model.opt.timestep)
        # The servo model's lag is already in the path. Aiming ahead along it cancels the lag of the damper.
        set_points = path[:-1] + velocities * DAMPING / STIFFNESS
        contacts = []
        for sample, (set_point, velocity) in enumerate(zip(set_points, velocities, strict=True), start=1):
            if self._support is not None:
                scale = self._support.friction_at(data.geom_xpos[self._feet, :2])
                model.geom_friction[self._feet, 0] = self._foot_friction * scale
            data.act[:], data.ctrl[:] = set_point, velocity
            mujoco.mj_step(model, data, self._substeps)
            positions[sample] = data.qpos
            contacts.append(data.contact.geom.copy())
        first, second = self._owners[np.concatenate(contacts)].T
        touched[first, second] = touched[second, first] = True

        self._is_still = np.ptp(positions, axis=0).max() < _STILL
        if len(self._corners) > 1:
            self._stop_creeping(positions, touched)
        sample, losses = self._find_losses(positions)
        if losses:
            positions[sample:] = data.qpos[:] = positions[sample]
            self._is_lost = True
        return positions[1:], touched, losses

    def _stop_creeping(self, positions: Array, touched: np.ndarray) -> None:
        """Put to sleep each object that only trembles, given the `qpos` and the contacts of a step.

        MuJoCo finds at most three contacts between a hull and the table. If the centre of mass is not between them, the
        object rocks from one set to another for ever, and walks a millimetre a second.
        """
        seconds = (len(positions) - 1) * self._substeps * self._model.opt.timestep
        is_slow = (np.ptp(_free_joints(positions), axis=0) < _CREEP * seconds).all(axis=1)
        is_awake = self._data.tree_asleep[1:] < 0  # the first tree is the pusher
        is_creeping = is_awake & is_slow & ~touched[: len(self._corners), :_TABLE].any(axis=1)
        self._data.qvel[3:].reshape(-1, 6)[is_creeping] = 0.0
        self._data.tree_asleep[1:][is_creeping] = -1  # it has been slow for long enough, and sleeps at the next step

    def _find_losses(self, positions: Array) -> tuple[int, Mapping[str, np.ndarray]]:
        """The first index among `qpos` (k, 3 + 7 m) at which planar poses lost their meaning, and which, by cause."""
        if self._data.warning.number.any() or not np.isfinite(positions).all():
            return 0, {DIVERGED: np.ones(len(self._corners), bool)}
        # The vertical in each object's frame (k, m, 3), which is the last row of its rotation matrix.
        ups = _orientations(positions).as_matrix()[..., 2, :]
        tilts = np.arccos((ups * self._up_at_rest).sum(axis=-1).clip(-1.0, 1.0))
        heights = _free_joints(positions)[..., 2]
        is_lost = (tilts > TOPPLING_TILT) | (heights + (ups * self._coms).sum(axis=-1) < -_BELOW_TABLE)
        last = int(is_lost.any(axis=1).argmax()) if is_lost.any() else len(tilts) - 1
        self.greatest_tilt = max(self.greatest_tilt, tilts[: last + 1].max())
        if not is_lost.any():
            return last, {}
        lowest = heights[last] + [(corners @ up).min() for corners, up in zip(self._corners, ups[last], strict=True)]
        has_fallen = lowest < -_BELOW_TABLE
        return last, {FELL: is_lost[last] & has_fallen, TOPPLED: is_lost[last] & ~has_fallen}
