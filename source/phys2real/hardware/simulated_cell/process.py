"""The simulated cell's process. It runs until both the policy's process and the arm's have closed their pipes."""

import math
import os
from multiprocessing.connection import Connection, wait
from pathlib import Path

import numpy as np

from phys2real.core.errors import InputError
from phys2real.core.processes import inherited_pipes
from phys2real.geometry.transforms import yaw_of
from phys2real.hardware.cell import Cell
from phys2real.hardware.messages import SimulatorProgress
from phys2real.hardware.simulated_cell.faults import Fault
from phys2real.hardware.simulated_cell.franka_protocol import CARTESIAN_REFLEX, KEEP_ALIVE_SECONDS, FrankaProtocolServer
from phys2real.hardware.simulated_cell.physics import CellPhysics
from phys2real.hardware.simulated_cell.sensors import FRAME_SECONDS, CameraFeed, SimulatedMocap
from phys2real.hardware.simulated_cell.setups import CellTruth, TrialSetup
from phys2real.objects.model import USD_FILE, PushObject, read_colliders, require_usd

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
        obj: The object on the table.
        object_folder: The object's folder, which holds its colliders.
    """

    def __init__(self, cell: Cell, obj: PushObject, object_folder: Path) -> None:
        require_usd(object_folder)
        self._cell = cell
        self._physics = CellPhysics(cell, obj, read_colliders(object_folder / USD_FILE))
        # The protocol's port is fixed, so cells that run at once each take their own loopback address.
        high, low = divmod(os.getpid() % 65536, 256)
        addresses = [f"127.{net}.{high}.{low}" for net in range(100, 120)]
        self.server = FrankaProtocolServer(self._physics.simulator.robots[0], addresses, cell.has_hand)
        self.server.init()
        self.tracker: SimulatedMocap | CameraFeed
        if cell.has_depth_camera:
            self.tracker = CameraFeed(self.server.hostname)
        else:
            self.tracker = SimulatedMocap(self.server.hostname, obj)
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
        self._has_touched = False
        self._has_fallen = False
        self._moving_seconds = 0.0
        self._planned_fault = setup.fault
        self._fault: Fault | None = None
        self._fault_at: float | None = None

    def truth(self) -> CellTruth:
        """The present ground truth."""
        robot_from_object = self._physics.robot_from_object
        x, y = robot_from_object[:2, 3].tolist()
        tip_x, tip_y, tip_z = self._tip.tolist()
        pose = (x, y, yaw_of(robot_from_object))
        tip = (tip_x, tip_y, tip_z)
        return CellTruth(
            pose, tip, self.server.motions, self._fault_at, self._moved_at, self._has_touched, self._has_fallen
        )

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
            self._has_touched |= physics.is_touching
            self._has_fallen |= physics.is_off_table
            if server.is_moving:
                self._moving_seconds += FRAME_SECONDS
                physics.lower_props(self._moving_seconds, FRAME_SECONDS)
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

    def _follow_pusher(self) -> None:
        before = self._tip
        self._tip = self._physics.tip
        if math.dist(before, self._tip) > MOVING_SPEED * FRAME_SECONDS:
            self._moved_at = self.clock
        is_down = self._tip[2] < self._table.height_at(self._tip) + self._cell.clearance + 0.005
        if is_down:
            self._travel += math.dist(before[:2], self._tip[:2])

    def _update_fault(self) -> None:
        if self._fault is None and self._planned_fault is not None and self._travel > FAULT_TRAVEL:
            self._plant(self._planned_fault)
        if self._fault_at is not None and self.clock > self._fault_at + SHOVE_SECONDS:
            self._physics.shove_pusher((0.0, 0.0, 0.0))

    def _plant(self, fault: Fault) -> None:
        """Begin a fault. The tracker acts out those that are not named here."""
        if fault == "force":
            below_a_reflex = (self._cell.limits.force + self._cell.collision.force) / 2
            self._physics.shove_pusher((0.0, 0.0, below_a_reflex))
        elif fault == "jam":
            self._physics.jam_joints()
        elif fault == "dropout":
            self.server.skip_states(DROPOUT_STATES)
            self._lost_states += DROPOUT_STATES
        elif fault == "reflex":
            self.server.trip(CARTESIAN_REFLEX)
        elif fault == "button":
            self.server.trip(None)
        self._fault = fault
        self._fault_at = self.clock


def serve(requests: Connection, ticks: Connection) -> None:
    """Build the cell that the first request describes, and run it.

    Args:
        requests: The connection to a `SimulatedCell`.
        ticks: The arm's process sends the seconds to advance by on this. If it is closed, the cell runs freely.
    """
    cell, obj, object_folder, setup = requests.recv()
    try:
        simulation = CellSimulation(cell, obj, object_folder)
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
    """A request is a `TrialSetup`, or None to only ask for the truth."""
    setup = pipe.recv()
    if setup is not None:
        simulation.stage(setup)
    pipe.send(simulation.truth())


def _advance(simulation: CellSimulation, pipe: Connection) -> None:
    seconds = pipe.recv()
    for _ in range(round(seconds / STEP)):
        simulation.step()
    pipe.send(SimulatorProgress(simulation.clock, simulation.is_controlled))


if __name__ == "__main__":
    serve(*inherited_pipes())
