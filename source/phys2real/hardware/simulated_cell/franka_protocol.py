"""franky-sim's protocol server, with what a rehearsal needs and it lacks: a force estimate, reflexes and lock-step.

It reaches into private attributes, which is why franky-sim's version is pinned.
"""

import math
import select
import socket
import time
from typing import Any

import numpy as np
from franky_sim import FrankaRobotServer
from franky_sim.franka_gripper_server import FrankaGripperServer
from franky_sim.franka_robot_protocol import (
    AutomaticErrorRecoveryCommand,
    BaseCommand,
    MoveStatus,
    RobotCommand,
    RobotMode,
    SetCollisionBehaviorCommand,
    SetLoadCommand,
    SetNEToEECommand,
    UDPCommand,
)
from franky_sim.franka_robot_state import FrankaRobotState
from franky_sim.franka_server import NonBlockingReceiver
from numpy.typing import NDArray

from phys2real.geometry.arrays import Array
from phys2real.hardware.simulated_cell.arm import STEP
from phys2real.objects.fr3 import BLIND_SINGULAR_VALUE, smallest_singular_value

# Places in the protocol's list of errors, and its length.
CARTESIAN_REFLEX = 7
COMMUNICATION_VIOLATION = 25
_ERRORS = 41
_LONGEST_DATAGRAM = 2048
_NOT_POSSIBLE = 1
"""The status with which a setter is rejected in the wrong mode."""
_COMMAND_TIMEOUT = 20.0
"""Wall-clock seconds to wait for the command of a client that is in control."""
_UNANSWERED_STATES = 1
"""libfranka reads this many states of a new motion before its controller answers one."""
_UNANSWERED_SECONDS = 0.02
"""The wall-clock pause after each of those, so that the client does not skip it."""
_FIRST_COMMAND_TIMEOUT = 3.0
"""If a later state gets no answer for this long, the client has skipped one after all, and is sent another.

It is long, since a client that was merely slow would run its controller twice, and the trial would not repeat.
"""
KEEP_ALIVE_SECONDS = 0.2
"""While no state is due, a client that is in control hears from the arm this often, by the wall clock."""
_RESIDUAL_TORQUE = (1e-4, 1e-4, 1e-4)
"""The torque that the state reports [N m]. As on a real arm, a working estimate is thus never exactly zero."""
_POSTURE_STEP = 0.005
"""Whether the arm is near a singularity is worked out again once a joint has turned this far [rad]."""
_DESK_DECIMALS = 4
"""Desk stores the end effector's frame to this many decimals, so the Hand's rotation holds 0.7071."""


_ACCELERATION_FILTER = 0.05
"""The share of each step's joint accelerations that enters those reported, as in franky-sim."""
_STEPS_PER_POLL = 5
"""While the client's controller answers, its other connection is read in one of this many steps, or when it stirs."""


def _places_in_state(*fields: str) -> NDArray[np.intp]:
    """Where these fields lie, one after the other, among the floats with which a packed state begins."""
    blank = FrankaRobotState()
    marked = (blank.replace(**{name: [math.nan] * len(getattr(blank, name))}).pack_state() for name in fields)
    return np.concatenate([np.flatnonzero(np.isnan(np.frombuffer(each, "<f4", len(each) // 4))) for each in marked])


_CHANGING = _places_in_state(
    *("O_T_EE", "O_T_EE_d", "O_T_EE_c", "q", "q_d", "dq", "dq_d", "ddq_d", "tau_J", "tau_J_d", "O_F_ext_hat_K")
)
"""The parts of the state that the client's controller and the driver read, and that change in every step."""


class _Recovery(AutomaticErrorRecoveryCommand):
    def handle(self, server: "FrankaProtocolServer") -> None:
        server.clear_fault()
        super().handle(server)


def _rejected_in_a_reflex(setter: Any) -> type:
    class Guarded(setter):
        def handle(self, server: "FrankaProtocolServer") -> None:
            if server.robot_state.robot_mode == RobotMode.kReflex:
                self.reply(_NOT_POSSIBLE)
            else:
                super().handle(server)

    return Guarded


def _open_datagrams(server: Any, client_port: int) -> None:
    """Give a server its UDP socket, on its own address. franky-sim would listen on every interface."""
    datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    datagrams.bind((server.hostname, 0))
    datagrams.setblocking(False)
    server._FrankaServer__client_udp_port = client_port
    server._FrankaServer__udp_socket = datagrams
    server._FrankaServer__udp_receiver = NonBlockingReceiver(datagrams)
    server._FrankaServer__message_id = 0


def _with_desks_rounding(state: FrankaRobotState) -> FrankaRobotState:
    """The state with the poses that follow from Desk's rounded end effector, which are not quite orthonormal.

    A client's own rotation is rounded too. An arm does not promise to keep it exactly, so it cannot undo that error.
    """
    poses = np.reshape([state.O_T_EE, state.F_T_NE, state.NE_T_EE], (3, 4, 4)).transpose(0, 2, 1)  # sent by columns
    robot_from_effector, flange_from_nominal, nominal_from_effector = poses
    robot_from_flange = robot_from_effector @ np.linalg.inv(flange_from_nominal @ nominal_from_effector)
    for stored in (flange_from_nominal, nominal_from_effector):
        stored[:3, :3] = stored[:3, :3].round(_DESK_DECIMALS)
    flange_from_effector = flange_from_nominal @ nominal_from_effector
    rounded = {
        "F_T_NE": flange_from_nominal,
        "NE_T_EE": nominal_from_effector,
        "F_T_EE": flange_from_effector,
        "O_T_EE": robot_from_flange @ flange_from_effector,
    }
    return state.replace(**{name: tuple(pose.ravel(order="F").tolist()) for name, pose in rounded.items()})


class _HandServer(FrankaGripperServer):
    def _setup_udp_connection(self, network_udp_port: int) -> None:
        _open_datagrams(self, network_udp_port)


class FrankaProtocolServer(FrankaRobotServer):
    """Serves a simulated robot over the Franka Control Interface.

    As on a real arm, the force estimate is zero near a singularity, and settings are refused during a reflex.

    Args:
        robot: A `TorqueControlledRobot`.
        addresses: Loopback addresses. It listens on the first that is free.
        has_hand: Whether to serve the Hand's protocol too.
    """

    def __init__(self, robot: Any, addresses: list[str], has_hand: bool) -> None:
        super().__init__(robot, addresses)
        self._has_hand = has_hand
        self._FrankaServer__command_class_map[RobotCommand.kAutomaticErrorRecovery] = _Recovery
        for setter in (SetCollisionBehaviorCommand, SetLoadCommand, SetNEToEECommand):
            self._FrankaServer__command_class_map[setter.command_type] = _rejected_in_a_reflex(setter)
        self.force: Array = np.zeros(3)
        """The force (3,) on the pusher that the state reports, except near a singularity [N]."""
        self._fault: dict[str, Any] = {}
        self._answered: int | None = None
        self._first_state = 0
        self._checked_posture: Array = np.full(7, np.inf)
        self._was_near_singular = False
        self._setting: tuple[object, ...] = ()
        self._speeds: Array = np.zeros(7)
        self._accelerations: Array = np.zeros(7)
        self._steps_to_poll = 0

    @property
    def is_moving(self) -> bool:
        """Whether a client is in control, or is taking it."""
        return self.current_motion_id > 0

    @property
    def is_handing_over(self) -> bool:
        """Whether a client is taking control, and has sent no command yet."""
        return self.is_moving and self._answered is None

    @property
    def are_fingers_moving(self) -> bool:
        """Whether the Hand is carrying out a command, which only an operator's own program gives."""
        return self.gripper_server is not None and self.gripper_server._pending_command_id is not None

    @property
    def robot_state(self) -> FrankaRobotState:
        state = super().robot_state
        state = state.replace(**self._fault)
        return _with_desks_rounding(state) if self._has_hand else state

    def _get_state_bytes(self) -> bytes:
        """The state as it is sent. franky-sim takes long over it, so it is asked only when a setting has changed."""
        robot = self.robot
        mode = self._FrankaRobotServer__control_mode
        setting = self.current_motion_id, mode, self._fault, robot.m_load, robot.F_x_Cload, robot._BaseRobot__NE_T_EE
        if setting != self._setting:
            self._setting = setting
            state = self.robot_state
            self._packed = bytearray(state.pack_state())
            self._floats = np.frombuffer(self._packed, "<f4", len(self._packed) // 4)
            *_, self._beyond_flange, _ = state.F_T_EE
            reported = np.reshape(state.O_T_EE, (4, 4), order="F")
            self._rounding = np.linalg.inv(robot.kinematics(robot.angles).homogeneous) @ reported

        angles, speeds = robot.angles, robot.speeds
        pose = (robot.kinematics(angles).homogeneous @ self._rounding).ravel(order="F")
        wrench = (np.zeros(6),) if self._is_near_singular(angles) else (self.force, _RESIDUAL_TORQUE)
        motion = angles, angles, speeds, speeds, self._accelerations
        torques = robot._applied_torques, robot.commanded
        self._floats[_CHANGING] = np.concatenate((pose, pose, pose, *motion, *torques, *wrench))
        return bytes(self._packed)

    def _is_near_singular(self, angles: Array) -> bool:
        """Whether a real arm would switch off its estimate of force at these joint angles (7,)."""
        if math.dist(self._checked_posture.tolist(), angles.tolist()) > _POSTURE_STEP:
            self._checked_posture = angles.copy()
            self._was_near_singular = smallest_singular_value(angles, self._beyond_flange) < BLIND_SINGULAR_VALUE
        return self._was_near_singular

    def take_commands(self) -> None:
        """Serve the client's requests, and set the joints' torques for the next step."""
        speeds = self.robot.speeds.copy()
        self._accelerations += _ACCELERATION_FILTER * ((speeds - self._speeds) / STEP - self._accelerations)
        self._speeds = speeds
        self._steps_to_poll -= 1
        if self._steps_to_poll > 0 and self.is_moving:
            self._post_process_commands()  # `await_command` has already taken the controller's answer
        else:
            self._steps_to_poll = _STEPS_PER_POLL
            self.process_commands()

    def start_motion(self, *arguments: Any) -> None:
        self._answered = None
        self._first_state = self._FrankaServer__message_id
        super().start_motion(*arguments)

    def hold_here(self) -> None:
        """Make the present joint angles those that the arm holds while no client is in control."""
        self._FrankaRobotServer__holding_q = self.robot.inner_state.q

    def trip(self, error: int | None) -> None:
        """End the motion as a reflex with this error does; or, with None, as the stop button does.

        An arm at rest keeps the error only as that of its last motion.
        """
        errors = tuple(place == error for place in range(_ERRORS))
        mode = RobotMode.kUserStopped if error is None else RobotMode.kReflex
        self._fault = {"robot_mode": mode, "reflex_reason": errors}
        if self.is_moving:
            status = MoveStatus.kEmergencyAborted if error is None else MoveStatus.kReflexAborted
            BaseCommand.send_response(self._tcp_socket, RobotCommand.kMove, self.current_motion_id, status)
            self.stop_motion(send_preemption_signal=False)
            self.reset_current_motion_id()

    def skip_states(self, count: int) -> None:
        """Number the next state as if this many had been lost on the way."""
        self._FrankaServer__message_id += count

    def clear_fault(self) -> None:
        """Undo `trip`."""
        self._fault = {}

    def answer_requests(self) -> None:
        """Take the client's connection, its settings and its request for control, and leave the joints' torques be."""
        self._process_udp_commands()  # any that a motion left behind
        self._FrankaServer__process_tcp_commands()
        if self.gripper_server is not None:
            self.gripper_server.process_commands()

    def await_command(self) -> None:
        """Wait until the client's controller has answered the last state, unless it is not expected to."""
        datagrams = self._FrankaServer__udp_socket
        began = time.monotonic()
        patience = _COMMAND_TIMEOUT
        if self.is_handing_over:
            is_answer_due = self._FrankaServer__message_id - self._first_state > _UNANSWERED_STATES
            patience = _FIRST_COMMAND_TIMEOUT if is_answer_due else _UNANSWERED_SECONDS
        while self.is_moving and self._answered != self._FrankaServer__message_id - 1:
            ready, _, _ = select.select([datagrams, self._tcp_socket], [], [], min(patience, KEEP_ALIVE_SECONDS))
            if datagrams in ready:
                self._handle_udp_command(datagrams.recv(_LONGEST_DATAGRAM))
            elif ready:
                self._steps_to_poll = 0
                return
            elif time.monotonic() - began < patience:
                self.keep_alive()
            elif self.is_handing_over:
                return
            else:
                self.trip(COMMUNICATION_VIOLATION)

    def keep_alive(self) -> None:
        """Send a state that is older than any, which the client drops. Without any, it would time out in a second."""
        client = self._FrankaServer__client_address, self._FrankaServer__client_udp_port
        self._FrankaServer__udp_socket.sendto(bytes(8) + self._get_state_bytes(), client)

    def _handle_udp_command(self, command_data: bytes) -> None:
        self._answered = UDPCommand.STRUCT.unpack_from(command_data)[0]
        super()._handle_udp_command(command_data)

    def _bind_children(self, hostname: str) -> None:
        if self._has_hand:
            self._FrankaRobotServer__gripper_server = _HandServer(self.robot, hostname)
            self.gripper_server.init()

    def _setup_udp_connection(self, network_udp_port: int) -> None:
        _open_datagrams(self, network_udp_port)
