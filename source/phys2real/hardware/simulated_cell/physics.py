"""The simulated cell's physics: an arm in MuJoCo, with the pusher, the table, the objects and obstacles."""

import math
import xml.etree.ElementTree as ET
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Vector3
from phys2real.geometry.poses import Pose, length, polar
from phys2real.hardware.cell import Cell
from phys2real.hardware.simulated_cell.arm import FLANGE, STEP, make_simulated_arm
from phys2real.hardware.simulated_cell.faults import (
    LOWERING_HEIGHT,
    LOWERING_ROOM,
    LOWERING_SPEED,
    PROP_CORNERS,
    Prop,
    PropName,
)
from phys2real.hardware.simulated_cell.objects import ObjectBody, SolidObject, body_name, tilt_of
from phys2real.hardware.simulated_cell.setups import Placement, TrialSetup
from phys2real.perception.observations import MIDDLE, TablePlane
from phys2real.sim.mjcf import FLOOR_DEPTH, add_convex, add_object, add_obstacles, add_table, attribute, find

SLEEP_SPEED = 0.001
"""Among several objects, one that stays slower than this sleeps, at no cost, until something touches it [m/s]."""
_YAW = 5  # among a free joint's
_SLIDING = 0  # among a geom's coefficients of friction
_ASIDE = (5.0, 5.0, 0.0)
CABLE_ANCHOR = (0.1, -0.9)
"""A planted cable pulls the object towards this point of the table [m]."""
_BIAS_WAVELENGTH = 0.8
"""A planted bias in the arm's estimate of force goes through one swing over this much of the pusher's travel [m]."""


def _fit_pusher(scene: ET.Element, cell: Cell) -> None:
    """Give the arm's flange the cell's payload and its pusher's shape."""
    flange = scene.find(f".//body[@name='{FLANGE}']")
    if flange is None:
        raise InputError(f"The mjcf of {cell.arm.simulator} has no body named {FLANGE!r}. Add one, for the pusher.")
    flange[:] = [part for part in flange if part.tag != "inertial"]
    shape = cell.pusher.shape
    mass = cell.payload.mass
    inertia = attribute(shape.payload_moments(mass))
    ET.SubElement(flange, "inertial", mass=attribute(mass), pos=attribute(cell.payload.com), diaginertia=inertia)
    tip = (0.0, 0.0, shape.length)
    ET.SubElement(flange, "site", name="tip", pos=attribute(tip))

    for part in shape.parts:
        geom = ET.SubElement(flange, "geom", name=part.name, priority="2")  # a pair's friction is then the pusher's
        if part.cylinder_radius is None:
            ET.SubElement(find(scene, "asset"), "mesh", name=part.name, vertex=attribute(part.corners()))
            geom.attrib.update(type="mesh", mesh=part.name, pos=attribute(tip))
        else:
            ends = (0, 0, shape.length - part.top, 0, 0, shape.length - part.bottom)
            geom.attrib.update(type="cylinder", size=attribute(part.cylinder_radius), fromto=attribute(ends))


def _add_props(scene: ET.Element) -> None:
    """Add every prop. Each waits aside until it is planted."""
    for name, corners in PROP_CORNERS.items():
        body = ET.SubElement(find(scene, "worldbody"), "body", name=name, mocap="true", pos=attribute(_ASIDE))
        add_convex(scene, body, name, corners)


def build(cell: Cell, arm_mjcf: str, objects: Mapping[str, SolidObject]) -> ET.Element:
    """The MJCF document of the whole cell. The world frame is the robot's base frame.

    Args:
        cell: The cell as it really is.
        arm_mjcf: The arm alone.
        objects: The objects on the table, by name.
    """
    scene = ET.fromstring(arm_mjcf)
    for section in ("asset", "option"):
        if scene.find(section) is None:
            ET.SubElement(scene, section)
    add_table(scene, cell.table, origin=(*MIDDLE, cell.table_height))
    option = find(scene, "option")
    option.attrib.update(timestep=attribute(STEP), integrator="implicitfast", cone="elliptic", impratio="3")
    # The midphase keeps bounding boxes relative to the CoM, so moving that would let the pusher through the object.
    flags = ET.SubElement(option, "flag", midphase="disable")
    if len(objects) > 1:
        option.set("sleep_tolerance", attribute(SLEEP_SPEED))
        flags.set("sleep", "enable")
    _fit_pusher(scene, cell)
    for index, (obj, colliders) in enumerate(objects.values()):
        add_object(scene, obj, colliders, body_name(index)).set("pos", attribute((-3 - index, 3, 1)))
    add_obstacles(scene, cell.obstacles, cell.table_height)
    _add_props(scene)
    return scene


class CellPhysics:
    """The running simulator, and what an operator or a fault does to it.

    Args:
        cell: The cell as it really is.
        objects: The objects on the table, by name.
    """

    def __init__(self, cell: Cell, objects: Mapping[str, SolidObject]) -> None:
        self._cell = cell
        self.arm = make_simulated_arm(cell)
        try:
            scene = build(cell, self.arm.mjcf, objects)
            self.model: Any = mujoco.MjModel.from_xml_string(ET.tostring(scene, encoding="unicode"))
        except (ET.ParseError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"MuJoCo cannot load the cell ({cause:.300}). Check {cell.arm.simulator}.") from None
        self.data: Any = mujoco.MjData(self.model)
        self.address = self.arm.open(self.model, self.data)
        """The address at which a driver finds the arm."""
        self.objects = {name: ObjectBody(self.model, self.data, index) for index, name in enumerate(objects)}
        self._first_name = next(iter(objects))
        self._first = self.objects[self._first_name]
        self._names = {body.state.id: name for name, body in self.objects.items()}
        self.last_pushed = self._first_name
        """The object that the arm touched last."""
        self.has_touched = False
        """Whether an object, or any part of the arm, has been in contact with an obstacle."""
        self._flange = self.data.body(FLANGE)
        self._tip = self.data.site("tip")
        self._is_pusher = self.model.geom_bodyid == self._flange.id
        self._arm_joints = slice(self.model.joint(body_name(0)).dofadr[0])
        self._is_arm = (self.model.geom_bodyid > 0) & (self.model.geom_bodyid < self.model.body("table").id)
        self._is_obstacle = self._geoms_of("obstacles", *PROP_CORNERS)
        self._is_object = self._geoms_of(*map(body_name, range(len(objects))))
        self._table_top = shapely.Polygon(cell.table)
        self._props: list[Prop] = []
        self.prop_places: dict[PropName, Vector3] = {}
        """The middle of the base of each prop that is on the table, or on its way down."""
        self._armature = self.model.dof_armature.copy()
        self._joint_friction = self.model.dof_frictionloss[self._arm_joints].copy()
        self._extra_weight = np.zeros(3)
        obj = objects[self._first_name].obj
        outline = np.array(obj.outline)
        farthest = outline[length(outline - obj.centroid[:2]).argmax()]
        self._cable_end = np.append((farthest + obj.centroid[:2]) / 2, obj.centroid[2])
        self._tension = 0.0
        self._force_bias = 0.0
        self._bias_waves = np.zeros((3, 3))

    @property
    def tip(self) -> Array:
        """The position (3,) of the pusher's tip in the base frame."""
        return self._tip.xpos.copy()

    @property
    def joints(self) -> Array:
        """The positions of the arm's joints, in MuJoCo's order."""
        return self.data.qpos[self._arm_joints].copy()

    @property
    def object_poses(self) -> dict[str, Array]:
        """The true pose (4, 4) of each object that is on the table."""
        return {name: body.robot_from_object for name, body in self.objects.items() if body.is_present}

    def note_mishaps(self) -> None:
        """Record the present contacts, and any object that has toppled or is over the table's edge."""
        geoms = self.data.contact.geom
        is_moving = self._is_object[geoms] | self._is_arm[geoms]
        self.has_touched |= bool(self._is_obstacle[geoms].any())
        for pair in self.model.geom_bodyid[geoms[is_moving.all(axis=1)]].tolist():
            names = {self._names[body] for body in pair if body in self._names}
            for name in names:
                self.objects[name].touched |= names - {name}
            if len(names) == 1:
                (self.last_pushed,) = names
                self.objects[self.last_pushed].was_pushed = True
        for body in self.objects.values():
            body.note_mishaps(self._table_top)

    def forget_mishaps(self) -> None:
        """Begin a new record of contacts, toppling and falling."""
        self.has_touched = False
        for body in self.objects.values():
            body.forget_mishaps()

    def stage(self, setup: TrialSetup) -> None:
        """Set the physical parameters, and put the objects and the arm in place, at rest."""
        model = self.model
        placements = {self._first_name: Placement(setup.pose, setup.com, setup.mass), **setup.others}
        for name, placement in placements.items():
            self.objects[name].set_mass(placement)
        model.geom_friction[self._geoms_of("table"), _SLIDING] = setup.table_friction
        model.geom_friction[self._is_pusher, _SLIDING] = setup.rod_friction
        model.dof_armature[:] = self._armature
        model.joint(body_name(0)).frictionloss[_YAW] = setup.flaws.turn_friction
        model.dof_frictionloss[self._arm_joints] = setup.flaws.joint_friction * self._joint_friction
        self._table = table = setup.flaws.table(self._cell.table_height)
        model.body("table").pos[:] = (*MIDDLE, table.height)
        model.body("table").quat[:] = tilt_of(table).as_quat(scalar_first=True)
        mujoco.mj_setConst(model, mujoco.MjData(model))

        data = self.data
        for name in self.objects:
            self._put(name, placements[name].pose if name in placements else None)
        self.forget_mishaps()
        self.last_pushed = self._first_name
        self.arm.place(setup.tip)
        data.qvel[:] = 0.0
        self._props = setup.flaws.props
        self.prop_places = {}
        data.mocap_pos[:] = _ASIDE
        for prop in self._props:
            if prop.due is None:
                self._place(prop, lift=0.0)
        self._extra_weight = setup.flaws.extra_mass * model.opt.gravity
        self.shove_pusher((0.0, 0.0, 0.0))
        self._tension = setup.flaws.cable * setup.table_friction * setup.mass * -model.opt.gravity[2]
        self._first.state.xfrc_applied[:] = 0.0
        self._force_bias = setup.flaws.force_bias
        headings, phases = np.random.default_rng(setup.seed).uniform(0, math.tau, (2, 3))
        self._bias_waves = np.column_stack([polar(math.tau / _BIAS_WAVELENGTH, headings), phases])
        mujoco.mj_forward(model, data)

    def put(self, name: str, pose: Pose | None) -> None:
        """Stand an object at this pose at once, or take it away if that is None."""
        self._put(name, pose)
        mujoco.mj_forward(self.model, self.data)

    def _put(self, name: str, pose: Pose | None) -> None:
        table = self._table
        if pose is not None:
            self.objects[name].put(pose, table)
        else:
            depth = 0.0 if self._table_top.is_empty else FLOOR_DEPTH
            self.objects[name].take_away(TablePlane(table.height - depth, table.slope))

    def slide_objects(self, seconds: float) -> None:
        """Go on for `seconds` sliding the objects that a person is moving."""
        for body in self.objects.values():
            body.slide(seconds, self._table)

    def step(self) -> None:
        """Advance by `STEP`."""
        if self._tension:
            end = self._first.state.xpos + self._first.state.xmat.reshape(3, 3) @ self._cable_end
            way = CABLE_ANCHOR - end[:2]
            pull = np.append(self._tension * way / length(way), 0.0)
            self._first.state.xfrc_applied[:] = (*pull, *np.cross(end - self._first.state.xipos, pull))
        mujoco.mj_step(self.model, self.data)

    def lower_props(self, elapsed: float, seconds: float) -> None:
        """Go on for `seconds` putting down the props that are due, `elapsed` seconds after the arm began to move."""
        for prop in self._props:
            if prop.name in self.prop_places:
                lift = self.prop_places[prop.name][2] - self._table.height_at(np.array([prop.x, prop.y]))
                self._place(prop, max(lift - LOWERING_SPEED * seconds, 0.0))
            elif prop.due is not None and prop.due <= elapsed and self._has_room_for(prop):
                self._place(prop, LOWERING_HEIGHT)

    def _place(self, prop: Prop, lift: float) -> None:
        place = prop.x, prop.y, self._table.height_at(np.array([prop.x, prop.y])) + lift
        self.data.mocap_pos[self.model.body(prop.name).mocapid] = self.prop_places[prop.name] = place

    def _has_room_for(self, prop: Prop) -> bool:
        """Whether the prop would be clear of the arm and the objects, at the top of its way down and at the bottom."""
        (geom,) = np.flatnonzero(self._geoms_of(prop.name))
        others = np.flatnonzero(self._is_arm | self._is_object)
        trial = mujoco.MjData(self.model)
        trial.qpos[:] = self.data.qpos
        for lift in (0.0, LOWERING_HEIGHT):
            trial.mocap_pos[self.model.body(prop.name).mocapid] = prop.x, prop.y, self._table.height + lift
            mujoco.mj_kinematics(self.model, trial)
            gaps = (mujoco.mj_geomDistance(self.model, trial, geom, other, 1.0, None) for other in others)
            if min(gaps) < LOWERING_ROOM:
                return False
        return True

    def _geoms_of(self, *bodies: str) -> NDArray[np.bool_]:
        return np.isin(self.model.geom_bodyid, [self.model.body(name).id for name in bodies])

    def shove_pusher(self, force: ArrayLike) -> None:
        """Apply this force (3,) [N] to the pusher from now on."""
        self._flange.xfrc_applied[:3] = self._extra_weight + np.asarray(force)

    def jam_joints(self) -> None:
        """Make the arm too heavy to move, until the next `stage`."""
        self.model.dof_armature[self._arm_joints] = 1e5
        self.data.qvel[self._arm_joints] = 0.0

    def force_on_pusher(self) -> Array:
        """The sum (3,) of the contact forces, the shove, and any planted weight or bias, in the base frame [N].

        An arm may infer it from its joints' torques, so a contact with the wrist or any other link counts too.
        """
        total = self._flange.xfrc_applied[:3].copy()
        if self._force_bias:
            total += self._force_bias * np.sin(self._bias_waves @ (*self._tip.xpos[:2], 1.0))
        is_arm = self._is_arm[self.data.contact.geom]
        if is_arm.any():
            wrench = np.zeros(6)
            for index, side in np.argwhere(is_arm).tolist():
                mujoco.mj_contactForce(self.model, self.data, index, wrench)
                on_second_geom = wrench[:3] @ self.data.contact.frame[index].reshape(3, 3)
                total += on_second_geom if side == 1 else -on_second_geom
        return total
