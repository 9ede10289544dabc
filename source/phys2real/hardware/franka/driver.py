"""The connection to a Franka FR3 or Panda, through franky. It has not yet run on a physical arm.

franky's impedance controller runs at 1 kHz in a C++ thread, and never needs Python. The Hand's fingers are only read,
never moved, and they are not watched during a trial.
"""

import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import metadata

import franky
import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import limit_length
from phys2real.geometry.transforms import nearest_rigid, transform
from phys2real.hardware.arm import ArmState
from phys2real.hardware.arm_control import TICK
from phys2real.hardware.cell import PAYLOAD_TOLERANCE, Cell
from phys2real.hardware.realtime import on_control_core, without_realtime_priority
from phys2real.objects.fr3 import BLIND_SINGULAR_VALUE, pushing_posture, smallest_singular_value
from phys2real.objects.pusher import HAND_SHAPE

FCI_PORT = 1337
"""The TCP port of the Franka Control Interface (FCI)."""
HAND_PORT = 1338
"""The TCP port on which the arm's controller serves the Hand."""
MAX_FINGER_OPENING = 0.002
"""Fingers that are up to this far apart count as closed [m]."""
ELBOW_STIFFNESS = (0.0, 0.0, 20.0, 0.0, 0.0, 0.0, 0.0)
"""The posture task's gain on each joint [N m/rad]. It acts on joint 3 alone, which keeps the elbow up."""
MAX_ELBOW_TORQUE = 4.0
"""The posture task's torque limit [N m]."""
DOUBTFUL_SINGULAR_VALUE = 1.5 * BLIND_SINGULAR_VALUE
"""Under this smallest singular value of the Jacobian, a force of exactly zero always means that the estimate is off."""
_USER_STOP_REMEDY = (
    "When the cell is clear, release the stop button. If it is not pressed: unlock the joints, choose Execution, and "
    "see whether a rule in Watchman forbids FCI."
)
_CLEARING_A_REFLEX = "press the stop button and release it, or lock and unlock the joints in Desk"
_WHEELS = "https://timschneider42.github.io/franky/whl/by-robot-server-version"
_FAILURES = (
    franky.CommandException,
    franky.ControlException,
    franky.InvalidOperationException,
    franky.ModelException,
    franky.NetworkException,
    franky.ProtocolException,
    franky.RealtimeException,
)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].removeprefix("libfranka: ").rstrip(". ")


@contextmanager
def _stopping_on_failure() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise Stop("arm_error", f"The arm failed ({_first_line(error)}). Check its cable, and Desk.") from None


def _connect(host: str, cell: Cell) -> franky.Robot:
    try:
        socket.create_connection((host, FCI_PORT), timeout=3.0).close()  # libfranka would wait a minute
    except (OSError, UnicodeError) as error:
        raise Phys2RealError(
            f"No Franka answers at {host!r} ({error}). Check the address and the cable, and activate FCI in Desk."
        ) from None
    try:
        # The pre-flight checks say what is missing for real time. libfranka still takes what priority it can.
        return franky.Robot(
            host,
            default_torque_threshold=cell.collision.torque,
            default_force_threshold=cell.collision.force,
            realtime_config=franky.RealtimeConfig.Ignore,
        )
    except franky.IncompatibleVersionException as error:
        server, library = re.findall(r"version: (\d+)", str(error))[:2]
        release = metadata.version("franky-control").partition("+")[0]
        raise Phys2RealError(
            f"The arm speaks protocol {server}, and this build of franky speaks {library}. Install the matching one: "
            f"uv pip install --python {sys.executable} --reinstall --no-deps --index {_WHEELS}/{server}/ "
            f"franky-control=={release}"
        ) from None
    except _FAILURES as error:
        cause = _first_line(error)
        raise Phys2RealError(f"Cannot connect to the arm at {host} ({cause}). {_connection_remedy(cause)}") from None


def read_finger_opening(host: str) -> float:
    """The distance [m] between the fingers of the Hand on the arm at `host`. Raises `InputError` if it does not answer.

    The connection is closed at once, since the Hand takes one client and the operator may need it.
    """
    try:
        socket.create_connection((host, HAND_PORT), timeout=1.0).close()  # libfranka would wait a minute
        return float(franky.Gripper(host).width)
    except (OSError, franky.NetworkException, franky.ProtocolException, franky.IncompatibleVersionException):
        raise InputError(
            "The Hand does not answer, so its fingers may be open. Close any other program that uses it; in Desk, "
            "see that it is connected, choose Execution and activate FCI."
        ) from None


def _connection_remedy(cause: str) -> str:
    """franky sets the collision thresholds as it connects, which some modes reject."""
    if "User stopped" in cause:
        return _USER_STOP_REMEDY
    if "Guiding" in cause:
        return "Let go of the guiding buttons, and choose Execution in Desk."
    if "current mode" in cause:
        return f"It is still in a reflex. Find the cause; then {_CLEARING_A_REFLEX}."
    return "Activate FCI, and close other clients."


def _require_end_effector(cell: Cell, mass_in_desk: float) -> None:
    """Refuse an arm whose end effector in Desk, of this mass [kg], is not the cell's. Only the Hand must be set."""
    is_missing = mass_in_desk <= PAYLOAD_TOLERANCE
    if abs(mass_in_desk - cell.payload.mass) <= PAYLOAD_TOLERANCE or (is_missing and not cell.has_hand):
        return
    if cell.has_hand:
        remedy = "In Desk, choose the Franka Hand. If it carries more, give the total there and in [payload]."
    elif abs(mass_in_desk - HAND_SHAPE.mass) <= PAYLOAD_TOLERANCE:
        remedy = 'If the Hand is on, give [pusher] kind = "hand" in the cell file. If not, choose none in Desk.'
    else:
        remedy = "In Desk, choose no end effector, or enter the payload."
    raise InputError(
        f"Desk has an end effector of {mass_in_desk:.2f} kg, and the cell's payload is {cell.payload.mass:g} kg. "
        f"With a wrong mass the arm jerks as it starts. {remedy}"
    )


class FrankaDriver:
    """A connection to a Franka. Only `start` lets the arm move.

    Args:
        host: The arm's address.
        cell: Gives the pusher, the payload, the gains and the collision thresholds.
        use_control_core: Run the controller's thread at real-time priority, on the core that is reserved for it. The
            simulated cell waits for its client, and needs neither.
    """

    def __init__(self, host: str, cell: Cell, use_control_core: bool) -> None:
        self._host = host
        self._cell = cell
        self._use_control_core = use_control_core
        self._robot = self._open()
        self.is_connected = True
        self._flange_from_tip = transform((0.0, 0.0, cell.pusher.length))
        self._controller: franky.CartesianImpedanceTrackingMotion | None = None
        self._is_relaxing = False
        self._has_estimated_force = False
        self._velocity: Array = np.zeros(3)
        """The last command's velocity (3,) [m/s]."""
        with _stopping_on_failure():
            state = self._robot.state
        self._own_end_effector = state.NE_T_EE.matrix
        self._own_load = state.m_load, state.F_x_Cload.tolist(), state.I_load.ravel().tolist()
        _require_end_effector(cell, state.m_ee)
        self._is_configured = False
        smallest_singular_value(state.q, cell.pusher.length)  # loads MuJoCo now, and not in the middle of a trial

    def reconnect(self) -> None:
        """Replace a connection that has failed. If that raises, only `reconnect` and `close` may follow."""
        if self.is_connected:
            self.is_connected = False
            del self._robot  # the arm takes one client at a time
        self._robot = self._open()
        self.is_connected = True

    def _open(self) -> franky.Robot:
        with nullcontext() if self._use_control_core else without_realtime_priority():
            return _connect(self._host, self._cell)

    def require_closed_fingers(self) -> None:
        """If the Hand is the pusher, refuse fingers that are open, or that cannot be read."""
        if not self._cell.has_hand:
            return
        opening = read_finger_opening(self._host)
        if not opening <= MAX_FINGER_OPENING:
            raise InputError(f"The Hand's fingers are {1000 * opening:.0f} mm apart. Close them on nothing, in Desk.")

    def configure_pusher(self) -> None:
        """Until `close`, set the payload and make the pusher's tip the end effector. An arm with a fault refuses both.

        Only the mass that Desk does not already count is set. The tip has the flange's axes, whatever Desk's frame has.
        """
        if self._is_configured:
            return
        payload = self._cell.payload
        with _stopping_on_failure():
            state = self._robot.state
            mass = max(payload.mass - state.m_ee, 0.0)
            inertia = np.diag(self._cell.pusher.shape.payload_moments(mass))
            self._robot.set_load(mass, payload.com, inertia.ravel().tolist())
            self._set_end_effector(nearest_rigid(state.F_T_NE.inverse.matrix) @ self._flange_from_tip)
        self._is_configured = True

    def read(self) -> ArmState:
        """The arm's newest state."""
        with _stopping_on_failure():
            state = self._robot.state
        # Via the flange, so that it holds before `configure_pusher`, which an arm refuses while it is being guided.
        robot_from_tip = (state.O_T_EE * state.F_T_EE.inverse).matrix @ self._flange_from_tip
        fault = self._fault(state) or self._singularity_fault(state)
        return ArmState(
            tip=robot_from_tip[:3, 3],
            time=state.time.to_sec(),
            orientation=robot_from_tip[:3, :3],
            force=state.O_F_ext_hat_K[:3],
            joints=state.q,
            fault=fault,
        )

    @property
    def is_in_control(self) -> bool:
        """Whether the arm is following our commands."""
        return self.is_connected and bool(self._robot.is_in_control)

    def start(self) -> None:
        """Take control, holding the present pose."""
        cell = self._cell
        translational = np.array([cell.arm.stiffness, cell.arm.stiffness, cell.arm.vertical_stiffness])
        stiffness = np.append(translational, 3 * [cell.arm.rotational_stiffness])
        # franky's own damping is critical for a unit mass, which is far too much for the wrist's small inertia.
        damping = np.append(2 * np.sqrt(translational), 3 * [cell.arm.rotational_damping])
        posture = pushing_posture((0.5, 0.0), cell.pushing_height + cell.pusher.length)
        # franky's CartesianImpedanceTracker is not used. It starts from the pose exactly as the arm reports it, and
        # refuses that unless it is orthonormal to 1e-6, whereas Desk stores the Hand's rotation to four decimals.
        self._controller = franky.CartesianImpedanceTrackingMotion(
            # This bounds the force even if Python hangs.
            translational_error_clip=np.full(3, cell.limits.target_to_arm),
            posture_task=franky.PostureTask(posture, np.array(ELBOW_STIFFNESS), max_torque=MAX_ELBOW_TORQUE),
        )
        self._controller.set_gains(franky.CartesianImpedanceGains.diagonal(stiffness, damping))
        cores = on_control_core() if self._use_control_core else nullcontext()
        with cores, _stopping_on_failure():
            present = self._robot.state.O_T_EE.matrix
            self._velocity = np.zeros(3)
            self.command(present[:3, 3], Rotation.from_matrix(present[:3, :3]), np.zeros(3))
            self._robot.move(self._controller, asynchronous=True)

    def command(self, tip: Array, rotation: Rotation, velocity: Array) -> None:
        """Set the impedance controller's reference, in the base frame.

        Args:
            tip: (3,): the position of the pusher's tip [m].
            rotation: The pusher's orientation.
            velocity: (3,): the tip's feed-forward velocity [m/s].
        """
        assert self._controller is not None
        pose = franky.Affine(tip, rotation.as_quat())
        reference = {"target": pose, "target_twist": franky.Twist(velocity)}
        limits = self._cell.limits
        if limits.is_fast:  # the arm's inertia would take the tip a centimetre off its path, and down onto the table
            acceleration = limit_length((velocity - self._velocity) / TICK, limits.acceleration)
            reference["target_acceleration"] = franky.TwistAcceleration(acceleration)
        self._velocity = velocity
        self._controller.set_reference(franky.CartesianReference(**reference))

    def relax(self) -> None:
        """Begin to fade the controller into damping, unless that has begun. Control ends once the arm is at rest."""
        with suppress(*_FAILURES):  # `finish` reports it
            if self._robot.is_in_control and not self._is_relaxing:
                self._robot.move(franky.TorqueStopMotion(ramp_duration=0.1), asynchronous=True)
                self._is_relaxing = True

    def finish(self) -> Stop | None:
        """Wait for control to end, and return the arm's own reason if it ended it."""
        self._controller = None
        self._is_relaxing = False
        try:
            with _stopping_on_failure():
                self._robot.join_motion()
        except Stop as stop:
            with suppress(Stop):
                return self.read().fault or stop
            return stop
        return None

    def recover(self) -> None:
        """Clear a reflex."""
        with _stopping_on_failure():
            self._robot.recover_from_errors()

    def close(self) -> None:
        """Put back the payload and the end effector that the arm had before `configure_pusher`.

        An arm in a reflex refuses that, so a reflex is cleared first. That moves nothing, as no controller is running.
        """
        if self._is_configured:
            with suppress(*_FAILURES):
                if self._robot.state.robot_mode == franky.RobotMode.Reflex:
                    self._robot.recover_from_errors()
                self._set_end_effector(self._own_end_effector)
                self._robot.set_load(*self._own_load)
                self._is_configured = False

    def _set_end_effector(self, matrix: Array) -> None:
        self._robot.set_ee(matrix.ravel(order="F").tolist())

    def _singularity_fault(self, state: franky.RobotState) -> Stop | None:
        """The stop that is due if the arm has switched off its estimate of force, as it does near a singularity.

        It then reports six exact zeros, which a working estimate never gives. Some simulators of the protocol give
        nothing else, so zeros that have always been there count only near a singularity.
        """
        if state.O_F_ext_hat_K.any():
            self._has_estimated_force = True
            return None
        is_near = smallest_singular_value(state.q, self._cell.pusher.length) < DOUBTFUL_SINGULAR_VALUE
        if not (is_near or self._has_estimated_force):
            return None
        return Stop(
            "singularity",
            "The arm is near a singularity, where it cannot estimate the force on the pusher. Guide it by hand to "
            "nearer its base, with the elbow bent. If it got there by itself, lower workspace.outer.",
        )

    @staticmethod
    def _fault(state: franky.RobotState) -> Stop | None:
        if state.robot_mode in (franky.RobotMode.Idle, franky.RobotMode.Move):
            return None
        if state.robot_mode == franky.RobotMode.Reflex:
            errors = state.last_motion_errors  # `current_errors` clears once the arm is at rest
            names = [name for name in dir(errors) if not name.startswith("_") and getattr(errors, name) is True]
            return Stop("reflex", f"The arm stopped itself ({', '.join(names) or 'a reflex'}). Find the cause first.")
        if state.robot_mode == franky.RobotMode.UserStopped:
            return Stop("user_stop", f"The arm is stopped by its user. {_USER_STOP_REMEDY}")
        return Stop("arm_error", f"The arm is in the mode {state.robot_mode.name}. Unlock it, and choose Execution.")
