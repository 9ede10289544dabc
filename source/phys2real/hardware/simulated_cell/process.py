"""The simulated cell's process. It runs until both the policy's process and the arm's have closed their pipes."""

import math
import os
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path

import numpy as np

from phys2real.core.errors import InputError
from phys2real.core.processes import inherited_pipes
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Cell
from phys2real.hardware.messages import SimulatorProgress
from phys2real.hardware.simulated_cell.faults import NUDGE_ANGLE, NUDGE_DISTANCE, ActiveFault, Fault
from phys2real.hardware.simulated_cell.franka_protocol import CARTESIAN_REFLEX, KEEP_ALIVE_SECONDS, FrankaProtocolServer
from phys2real.hardware.simulated_cell.objects import SolidObject
from phys2real.hardware.simulated_cell.physics import CellPhysics
from phys2real.hardware.simulated_cell.sensors import FRAME_SECONDS, CameraFeed, SimulatedMocap
from phys2real.hardware.simulated_cell.setups import CellTruth, ForgetMishaps, Interference, TrialSetup
from phys2real.perception.observations import MIDDLE

STEP = 0.001
"""The physics and the protocol advance in steps this long [s]."""
FORCE_FILTER_SECONDS = 0.03
"""The time constant of the arm's force estimate [s]."""
FAULT_TRAVEL = 0.03
"""A fault begins once the pusher has travelled this far at its pushing height [m]."""
SHOVE_SECONDS = 0.15
"""The fault `force` lasts this long [s]."""
DROPOUT_STATES = 120
"""The fault `dropout` loses this many of the arm's states."""
MOVING_SPEED = 0.01
"""The pusher counts as moving above this speed [m/s]."""
IDLE_SECONDS = 0.003
"""While no client is in control, the arm repeats its state this often in wall time, for a client to read [s]."""


class CellSimulation:
    """The physics, the arm's protocol and the tracker, which advance together.

    Args:
        cell: The cell as it really is.
        on_table: The folder of each object on the table, by name.
    """

    def __init__(self, cell: Cell, on_table: Mapping[str, Path]) -> None:
        objects = {name: SolidObject.load(folder) for name, folder in on_table.items()}
        self._cell = cell
        self._physics = CellPhysics(cell, objects)
        # The protocol's port is fixed, so cells that run at once each take their own loopback address.
        high, low = divmod(os.getpid() % 65536, 256)
        addresses = [f"127.{net}.{high}.{low}" for net in range(100, 120)]
        self.server = FrankaProtocolServer(self._physics.simulator.robots[0], addresses, cell.has_hand)
        self.server.init()
        self.tracker: SimulatedMocap | CameraFeed
        if cell.has_depth_camera:
            self.tracker = CameraFeed(self.server.hostname)
        else:
            self.tracker = SimulatedMocap(self.server.hostname, {name: solid.obj for name, solid in objects.items()})
        self._steps = 0
        self._lost_states = 0

    @property
    def clock(self) -> float:
        """Simulated time [s]. Unlike the protocol's count of states, it stands still while the physics does."""
        return (self._steps + self._lost_states) / round(1 / STEP)

    @property
    def is_controlled(self) -> bool:
        """Whether a client's controller answers each state."""
        return self.server.is_moving and not self.server.is_handing_over

    def stage(self, setup: TrialSetup) -> None:
        """Set the cell up for a trial or a touch."""
        self._physics.stage(setup)
        self.tracker.stage(setup, self._physics)
        self.server.hold_here()
        self._tip = self._physics.tip
        self._table = setup.flaws.table(self._cell.table_height)
        self._is_paused = setup.is_paused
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
        motions = self.server.motions
        return CellTruth(objects, (x, y, z), motions, self._fault_at, self._moved_at, physics.has_touched, self.clock)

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
        """Advance by `STEP`, and wait for the client's command if one is in control."""
        server = self.server
        physics = self._physics
        server.process_commands()
        physics.step()
        server.force += (physics.force_on_pusher() - server.force) * STEP / FORCE_FILTER_SECONDS
        if server.is_moving and np.abs(server.force).max() > self._cell.collision.force:
            server.trip(CARTESIAN_REFLEX)
        self._steps += 1
        if self._steps % round(FRAME_SECONDS / STEP) == 0:
            physics.note_mishaps()
            if server.is_moving:
                self._moving_seconds += FRAME_SECONDS
                physics.lower_props(self._moving_seconds, FRAME_SECONDS)
                self._begin_interferences()
            physics.slide_objects(FRAME_SECONDS)
            self._follow_pusher()
            self._update_fault()
            self.tracker.send(self.clock, physics, self._fault, is_pushing=self._travel > FAULT_TRAVEL)
        self._exchange_state()

    def stand_still(self) -> None:
        """Serve the arm's protocol once, while no simulated time passes."""
        self.server.answer_requests()
        self._exchange_state()

    def _exchange_state(self) -> None:
        if not self._is_paused:
            self.server.send_state()
        self.server.await_command()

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
        """Begin a fault. The tracker acts out those that are not named here."""
        if fault == "force":
            below_a_reflex = (self._cell.limits.force + self._cell.collision.force) / 2
            self._physics.shove_pusher((0.0, 0.0, below_a_reflex))
        elif fault == "removed":
            self._put(self._physics.last_pushed, None)
        elif fault == "jam":
            self._physics.jam_joints()
        elif fault == "dropout":
            self.server.skip_states(DROPOUT_STATES)
            self._lost_states += DROPOUT_STATES
        elif fault == "reflex":
            self.server.trip(CARTESIAN_REFLEX)
        elif fault == "button":
            self.server.trip(None)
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
    except InputError as error:
        requests.send(error)
        return
    simulation.stage(setup)
    simulation.step()  # the arm has no state to report before that
    requests.send((simulation.server.hostname, simulation.tracker.destination))

    handlers = {requests: _serve_request, ticks: _advance}
    while handlers:
        is_lock_step = ticks in handlers
        if is_lock_step and simulation.is_controlled:
            timeout = KEEP_ALIVE_SECONDS
        elif is_lock_step:
            timeout = IDLE_SECONDS
        else:
            timeout = 0.0  # it runs as fast as it can, which is about real time
        ready = wait(list(handlers), timeout)
        if not ready:
            _idle(simulation, is_lock_step)
        for pipe, handle in list(handlers.items()):
            try:
                if pipe in ready:
                    handle(simulation, pipe)
            except (EOFError, OSError):
                del handlers[pipe]


def _idle(simulation: CellSimulation, is_lock_step: bool) -> None:
    """Carry on while no request has come. In lock-step, time then passes only while the Hand's fingers move."""
    server = simulation.server
    if is_lock_step and simulation.is_controlled:
        server.keep_alive()
    elif server.is_handing_over or (is_lock_step and not server.are_fingers_moving):
        simulation.stand_still()
    else:
        simulation.step()


def _serve_request(simulation: CellSimulation, pipe: Connection) -> None:
    """Every request is answered with the truth. None asks for nothing more."""
    match pipe.recv():
        case TrialSetup() as setup:
            simulation.stage(setup)
        case Interference() as interference:
            simulation.interfere(interference)
        case ForgetMishaps():
            simulation.forget_mishaps()
    pipe.send(simulation.truth())


def _advance(simulation: CellSimulation, pipe: Connection) -> None:
    seconds = pipe.recv()
    for _ in range(round(seconds / STEP)):
        simulation.step()
    pipe.send(SimulatorProgress(simulation.clock, simulation.is_controlled))


if __name__ == "__main__":
    serve(*inherited_pipes())
