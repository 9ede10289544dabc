"""The simulated FR3: franky-sim's model of the arm, behind the Franka's real protocol.

It reaches into private attributes, which is why franky-sim's version is pinned.
"""

import xml.etree.ElementTree as ET
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
import pinocchio
from franky_sim import FRANKA_TORQUE_LIMITS_HIGH, RobotParameters
from franky_sim.franka_robot_state import FrankaRobotState
from franky_sim.mujoco_simulator import FrankaMujocoRobot, MujocoSimulator

from phys2real.geometry.arrays import Array, Vector3
from phys2real.hardware.cell import Cell
from phys2real.hardware.simulated_cell.arm import ARMS_OWN_FAULTS, FLANGE, STEP, SimulatedArm, own_hosts
from phys2real.hardware.simulated_cell.faults import DROPOUT_SECONDS
from phys2real.hardware.simulated_cell.franka_protocol import CARTESIAN_REFLEX, FrankaProtocolServer
from phys2real.objects.fr3 import pushing_posture
from phys2real.objects.pusher import HAND_GRASP_DEPTH, HAND_MOUNTING_YAW
from phys2real.sim.mjcf import attribute, find

FORCE_FILTER_SECONDS = 0.03
"""The time constant of the arm's force estimate [s]."""
_PREFIX = "robot0_"
_WEIGHTLESS = 1e-3  # franky-sim needs its fingers to exist, and divides by the end effector's mass
_JOINTS = slice(7)  # among MuJoCo's degrees of freedom
_MAX_TORQUES = np.array(FRANKA_TORQUE_LIMITS_HIGH, float)


def fr3_mjcf() -> str:
    """franky-sim's FR3, with a bare flange in place of its Hand. The fingers remain, but have no shape."""
    simulator = MujocoSimulator()
    simulator.add_robot()
    scene = simulator.scene
    _strip_visuals(scene)
    find(scene, "worldbody").remove(find(scene, "worldbody/geom[@name='ground']"))
    flange = find(scene, f".//body[@name='{_PREFIX}hand']")
    flange.attrib.update(name=FLANGE, quat="1 0 0 0")
    for body in flange.iter("body"):
        body[:] = [part for part in body if part.tag != "geom"]
        find(body, "inertial").set("mass", attribute(_WEIGHTLESS))
    for finger in flange.iter("joint"):
        finger.attrib.update(armature="0.1", frictionloss="0")
    return ET.tostring(scene, encoding="unicode")


def _strip_visuals(scene: ET.Element) -> None:
    """Remove what is only for looks, which takes seconds to load."""
    for parent in scene.iter():
        parent[:] = [part for part in parent if part.get("class") != "visual" and part.tag not in ("texture", "light")]
    used = {geom.get("mesh") for geom in scene.iter("geom")}
    assets = find(scene, "asset")
    assets[:] = [mesh for mesh in assets.iter("mesh") if _mesh_name(mesh) in used]


def _mesh_name(mesh: ET.Element) -> str:
    """MuJoCo calls a mesh that has no name after its file."""
    file_stem, _, _ = mesh.get("file", "").partition(".")
    return mesh.get("name", file_stem)


def _end_effector_in_desk(cell: Cell) -> RobotParameters:
    """What the arm knows of its end effector before a client connects: the Hand, as labs set it up, or nothing."""
    finger_mass = 2 * _WEIGHTLESS
    if not cell.has_hand:
        return RobotParameters(
            ee_mass=finger_mass, ee_com=(0, 0, 0), ee_tcp_xyz=(0, 0, 0), ee_tcp_rpy=(0, 0, 0), ee_inertia=(0.0,) * 9
        )
    inertia = np.diag(cell.pusher.shape.payload_moments(cell.payload.mass))
    return RobotParameters(
        ee_mass=cell.payload.mass + finger_mass,
        ee_com=cell.payload.com,
        ee_tcp_xyz=(0.0, 0.0, HAND_GRASP_DEPTH),
        ee_tcp_rpy=(0.0, 0.0, HAND_MOUNTING_YAW),
        ee_inertia=tuple(inertia.ravel().tolist()),
    )


class TorqueControlledRobot(FrankaMujocoRobot):
    """franky-sim's robot, which works out its full state only on request, and not in every step."""

    commanded: Array = np.zeros(7)
    """The torques (7,) that the client asked for, without those that hold up the arm's weight [N m]."""

    def torque_control(self, torques: Sequence[float] | Array, has_new_command: bool = True) -> None:
        self.commanded = np.minimum(np.maximum(torques, -_MAX_TORQUES), _MAX_TORQUES)
        weight = pinocchio.computeGeneralizedGravity(self._BaseRobot__model, self._BaseRobot__data, self.angles)
        self._applied_torques = np.minimum(np.maximum(self.commanded + weight, -_MAX_TORQUES), _MAX_TORQUES)
        self.data.qfrc_applied[_JOINTS] = self._applied_torques

    def joint_position_control(self, target_q: Sequence[float], has_new_command: bool = True) -> None:
        self.torque_control(self.kp * (target_q - self.angles) - self.kv * self.speeds)

    @property
    def angles(self) -> Array:
        """The joints' angles (7,) [rad]."""
        return self.data.qpos[_JOINTS]

    @property
    def speeds(self) -> Array:
        """The joints' speeds (7,) [rad/s]."""
        return self.data.qvel[_JOINTS]

    @property
    def state(self) -> FrankaRobotState:
        self._tracked_state_components["tau_J_d"].set(self._BaseRobot__t, self.commanded)
        self._post_step()
        return super().state


class SimulatedFr3(SimulatedArm):
    """An FR3 with the cell's payload, its force estimate and its reflexes."""

    faults = ARMS_OWN_FAULTS
    has_handshake = True

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.mjcf = fr3_mjcf()
        self.robot = TorqueControlledRobot(initial_hand_width=0.0, robot_parameters=_end_effector_in_desk(cell))
        self._is_paused = False

    def open(self, model: Any, data: Any) -> str:
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION  # the torques are applied directly
        self.robot._attach_to_scene(model, data, _PREFIX)
        self._server = FrankaProtocolServer(self.robot, own_hosts(), self._cell.has_hand)  # its port is fixed
        self._server.init()
        return str(self._server.hostname)

    def place(self, tip: Vector3) -> None:
        x, y, z = tip
        self.robot.angles[:] = pushing_posture((x, y), z + self._cell.pusher.length)
        self._server.hold_here()
        self._is_paused = False

    def control(self) -> None:
        self._server.take_commands()
        if self._cell.has_hand:
            self.robot._pre_step()

    def report(self, force: Array) -> None:
        server = self._server
        server.force += (force - server.force) * (STEP / FORCE_FILTER_SECONDS)
        if server.is_moving and max(map(abs, server.force.tolist())) > self._cell.collision.force:
            server.trip(CARTESIAN_REFLEX)
        self._exchange_state()

    def stand_still(self, force: Array) -> None:
        if self.is_controlled:
            self._server.keep_alive()
        else:
            self._server.answer_requests()
            self._exchange_state()

    def wants_step(self, is_lock_step: bool) -> bool:
        """No time passes while a client takes control. In lock-step, it passes unasked only for the Hand's fingers."""
        if self._server.is_handing_over or (is_lock_step and self.is_controlled):
            return False
        return not is_lock_step or self._server.are_fingers_moving

    def plant(self, fault: str) -> None:
        if fault == "dropout":
            self._server.skip_states(round(DROPOUT_SECONDS / STEP))
        elif fault in ("reflex", "button"):
            self._server.trip(CARTESIAN_REFLEX if fault == "reflex" else None)
        self._is_paused = fault == "pause"
        self._note_control()

    def _exchange_state(self) -> None:
        if not self._is_paused:
            self._server.send_state()
        self._server.await_command()
        self._note_control()

    def _note_control(self) -> None:
        self.is_controlled = self._server.is_moving and not self._server.is_handing_over
