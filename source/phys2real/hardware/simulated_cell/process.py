"""The simulated cell's process. It runs until both the policy's process and the arm's have closed their pipes."""

import math
import select
import socket
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

from phys2real.core.errors import InputError
from phys2real.core.processes import inherited_pipes
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Cell
from phys2real.hardware.messages import SimulatorProgress
from phys2real.hardware.simulated_cell.arm import ARMS_OWN_FAULTS, STEP, own_hosts
from phys2real.hardware.simulated_cell.faults import DROPOUT_SECONDS, NUDGE_ANGLE, NUDGE_DISTANCE, ActiveFault, Fault
from phys2real.hardware.simulated_cell.objects import SolidObject
from phys2real.hardware.simulated_cell.physics import CellPhysics
from phys2real.hardware.simulated_cell.sensors import FRAME_SECONDS, CameraFeed, SimulatedMocap
from phys2real.hardware.simulated_cell.setups import CellTruth, ForgetMishaps, Interference, TrialSetup
from phys2real.perception.observations import MIDDLE

FAULT_TRAVEL = 0.03
"""A fault begins once the pusher has travelled this far at its pushing height [m]."""
SHOVE_SECONDS = 0.15
"""The fault `force` lasts this long [s]."""
MOVING_SPEED = 0.01
"""The pusher counts as moving above this speed [m/s]."""
IDLE_SECONDS = 0.003
"""While no time passes, the arm serves its driver this often by the wall clock [s]."""
SLOW_IDLE_SECONDS = 0.05
IDLE_ROUNDS = 300
"""It does so at this longer interval while a driver is in control, and after this many rounds with no request."""


class CellSimulation:
    """The physics, the arm's controller and the tracker, which advance together.

    Args:
        cell: The cell as it really is.
        on_table: The folder of each object on the table, by name.
    """

    def __init__(self, cell: Cell, on_table: Mapping[str, Path]) -> None:
        objects = {name: SolidObject.load(folder) for name, folder in on_table.items()}
        self._cell = cell
        self._physics = CellPhysics(cell, objects)
        self.arm = self._physics.arm
        self.address = self._physics.address
        host, *_ = own_hosts()
        self.tracker: SimulatedMocap | CameraFeed
        if cell.has_depth_camera:
            self.tracker = CameraFeed(host)
        else:
            self.tracker = SimulatedMocap(host, {name: solid.obj for name, solid in objects.items()})
        self._steps = 0
        self._lost_states = 0
        self._motions = 0
        self._was_controlled = False

    @property
    def clock(self) -> float:
        """Simulated time [s]. Unlike the protocol's count of states, it stands still while the physics does."""
        return (self._steps + self._lost_states) / round(1 / STEP)

    def stage(self, setup: TrialSetup) -> None:
        """Set the cell up for a trial or a touch."""
        if setup.fault in ARMS_OWN_FAULTS and setup.fault not in self.arm.faults:
            raise InputError(f"{self._cell.arm.simulator} cannot have the fault {setup.fault}. Choose another.")
        self._physics.stage(setup)
        self.tracker.stage(setup, self._physics)
        if setup.is_paused:
            self.arm.plant("pause")
        self._tip = self._physics.tip
        self._table = setup.flaws.table(self._cell.table_height)
        self._travel = 0.0
        self._moved_at = 0.0
        self._moving_seconds = 0.0
        self._planned_fault = setup.fault
        self._fault = ActiveFault()
        self._fault_at: float | None = None
        self._interferences: list[Interference] = []
        *_, last = self._physics.objects
        if setup.flaws.take_at is not None:
            self._interferences.append(Interference(last, None, setup.flaws.take_at))
        self._nudge_at = setup.flaws.nudge_at

    def truth(self) -> CellTruth:
        """The present ground truth."""
        physics = self._physics
        objects = {name: body.truth() for name, body in physics.objects.items()}
        x, y, z = self._tip.tolist()
        motions = self._motions
        return CellTruth(objects, (x, y, z), motions, self._fault_at, self._moved_at, physics.has_touched, self.clock)

    def progress(self) -> SimulatorProgress:
        """What the arm's process is told after each tick."""
        x, y, z = self._physics.tip.tolist()
        return SimulatorProgress(self.clock, self.arm.is_controlled if self.arm.has_handshake else None, (x, y, z))

    def forget_mishaps(self) -> None:
        """Begin a new record of contacts, toppling and falling."""
        self._physics.forget_mishaps()

    def interfere(self, interference: Interference) -> None:
        """Move an object or take it away: at once, or when the arm has moved for as long as is asked."""
        name, pose, after = interference
        if after > 0:
            self._interferences.append(Interference(name, pose, self._moving_seconds + after))
        else:
            self._put(name, pose)

    def step(self) -> None:
        """Advance by `STEP`."""
        physics = self._physics
        self.arm.control()
        physics.step()
        self._steps += 1
        if self._steps % round(FRAME_SECONDS / STEP) == 0:
            physics.note_mishaps()
            if self.arm.is_controlled:
                self._moving_seconds += FRAME_SECONDS
                physics.lower_props(self._moving_seconds, FRAME_SECONDS)
                self._begin_interferences()
            physics.slide_objects(FRAME_SECONDS)
            self._follow_pusher()
            self._update_fault()
            self.tracker.send(self.clock, physics, self._fault, is_pushing=self._travel > FAULT_TRAVEL)
        self.arm.report(physics.force_on_pusher())
        self._count_motions()

    def stand_still(self) -> None:
        """Let the arm serve its driver once, while no simulated time passes."""
        self.arm.stand_still(self._physics.force_on_pusher())
        self._count_motions()

    def _count_motions(self) -> None:
        self._motions += self.arm.is_controlled and not self._was_controlled
        self._was_controlled = self.arm.is_controlled

    def _put(self, name: str, pose: Pose | None) -> None:
        self._physics.put(name, pose)
        if pose is not None:
            self.tracker.forget_past(self._physics)

    def _begin_interferences(self) -> None:
        objects = self._physics.objects
        if self._nudge_at is not None and self._nudge_at <= self._moving_seconds:
            self._nudge_at = None
            *_, body = objects.values()
            if body.is_present:
                body.begin_sliding(_nudged(body.pose))
        for due in [each for each in self._interferences if each.after <= self._moving_seconds]:
            self._interferences.remove(due)
            if due.pose is not None and objects[due.name].is_present:
                objects[due.name].begin_sliding(due.pose)
            else:
                self._put(due.name, due.pose)

    def _follow_pusher(self) -> None:
        before = self._tip
        self._tip = self._physics.tip
        if math.dist(before, self._tip) > MOVING_SPEED * FRAME_SECONDS:
            self._moved_at = self.clock
        is_down = self._tip[2] < self._table.height_at(self._tip) + self._cell.clearance + 0.005
        if is_down:
            self._travel += math.dist(before[:2], self._tip[:2])

    def _update_fault(self) -> None:
        if self._fault.kind is None and self._planned_fault is not None and self._travel > FAULT_TRAVEL:
            self._plant(self._planned_fault)
        if self._fault_at is not None and self.clock > self._fault_at + SHOVE_SECONDS:
            self._physics.shove_pusher((0.0, 0.0, 0.0))

    def _plant(self, fault: Fault) -> None:
        """Begin a fault. The arm and the tracker act out those that are not named here."""
        if fault == "force":
            below_a_reflex = (self._cell.limits.force + self._cell.collision.force) / 2
            self._physics.shove_pusher((0.0, 0.0, below_a_reflex))
        elif fault == "removed":
            self._put(self._physics.last_pushed, None)
        elif fault == "jam":
            self._physics.jam_joints()
        elif fault == "dropout":
            self._lost_states += round(DROPOUT_SECONDS / STEP)
        self.arm.plant(fault)
        self._fault = ActiveFault(fault, self._physics.last_pushed)
        self._fault_at = self.clock


def _nudged(pose: Pose) -> Pose:
    x, y, yaw = pose
    heading = math.atan2(MIDDLE[1] - y, MIDDLE[0] - x)
    return x + NUDGE_DISTANCE * math.cos(heading), y + NUDGE_DISTANCE * math.sin(heading), yaw + NUDGE_ANGLE


def serve(requests: Connection, ticks: Connection) -> None:
    """Build the cell that the first request describes, and run it.

    Args:
        requests: The connection to a `SimulatedCell`.
        ticks: The arm's process sends the seconds to advance by on this. If it is closed, the cell runs freely.
    """
    cell, on_table, setup = requests.recv()
    try:
        simulation = CellSimulation(cell, on_table)
        simulation.stage(setup)
        simulation.step()  # the arm has no state to report before that
    except InputError as error:
        requests.send(error)
        return
    requests.send((simulation.address, simulation.tracker.destination))

    handlers = {requests: _serve_request, ticks: _advance}
    idle_rounds = 0
    while handlers:
        is_lock_step = ticks in handlers
        if simulation.arm.wants_step(is_lock_step):
            timeout = 0.0  # it runs as fast as it can
        elif simulation.arm.is_controlled or idle_rounds > IDLE_ROUNDS:
            timeout = SLOW_IDLE_SECONDS
        else:
            timeout = IDLE_SECONDS
        watched: list[Connection | socket.socket] = [*handlers, *simulation.arm.sockets]
        ready, _, _ = select.select(watched, [], [], timeout)
        idle_rounds = 0 if ready else idle_rounds + 1
        asking = [pipe for pipe in handlers if pipe in ready]
        if not asking and timeout:
            simulation.stand_still()
        elif not asking:
            simulation.step()
        for pipe in asking:
            try:
                handlers[pipe](simulation, pipe)
            except (EOFError, OSError):
                del handlers[pipe]


def _serve_request(simulation: CellSimulation, pipe: Connection) -> None:
    """Every request is answered with the truth, or with why it is refused. None asks for nothing more."""
    try:
        match pipe.recv():
            case TrialSetup() as setup:
                simulation.stage(setup)
            case Interference() as interference:
                simulation.interfere(interference)
            case ForgetMishaps():
                simulation.forget_mishaps()
    except InputError as error:
        pipe.send(error)
    else:
        pipe.send(simulation.truth())


def _advance(simulation: CellSimulation, pipe: Connection) -> None:
    seconds = pipe.recv()
    for _ in range(round(seconds / STEP)):
        simulation.step()
    if not seconds:
        simulation.stand_still()
    pipe.send(simulation.progress())


if __name__ == "__main__":
    serve(*inherited_pipes())
