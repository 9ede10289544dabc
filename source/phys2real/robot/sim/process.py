"""The simulated cell's process. It runs until both its director and the arm's process have gone."""

import math
import os
from multiprocessing.connection import Connection, wait
from pathlib import Path

import numpy as np

from phys2real.children import inherited_pipes
from phys2real.errors import InputError
from phys2real.objects.model import USD_FILE, PushObject
from phys2real.objects.usd_reading import read_colliders, require_usd
from phys2real.robot.cell import Cell
from phys2real.robot.frames import yaw_of
from phys2real.robot.sim.faults import Fault
from phys2real.robot.sim.scene import Scene
from phys2real.robot.sim.server import CARTESIAN_REFLEX, Server
from phys2real.robot.sim.staging import Staging, Truth
from phys2real.robot.sim.tracker import FRAME_SECONDS, Tracker

STEP = 0.001
FORCE_FILTER_SECONDS = 0.03
FAULT_TRAVEL, SHOVE_SECONDS = 0.03, 0.15
IDLE_SECONDS = 0.003
"""Of wall-clock time for a step that nobody has asked for. The client needs some to connect and to read."""


class World:
    def __init__(self, cell: Cell, obj: PushObject, object_folder: Path) -> None:
        require_usd(object_folder)
        self._cell, self._scene = cell, Scene(cell, obj, read_colliders(object_folder / USD_FILE))
        # The protocol's port is fixed, so cells that run at once each take their own loopback address.
        high, low = divmod(os.getpid() % 65536, 256)
        self.server = Server(self._scene.simulator.robots[0], [f"127.{net}.{high}.{low}" for net in range(100, 120)])
        self.server.init()
        self.tracker = Tracker(self.server.hostname, obj)
        self._steps = 0

    def stage(self, staging: Staging) -> None:
        self._scene.stage(staging)
        self.tracker.stage(staging)
        self.server.hold_here()
        self._planned, self._travel, self._tip, self._moved_at = staging.fault, 0.0, self._scene.tip, 0.0
        self._fault: Fault | None = None
        self._fault_at: float | None = None

    def truth(self) -> Truth:
        body, (x, y, z) = self._scene.robot_from_object, self._tip.tolist()
        pose = (float(body[0, 3]), float(body[1, 3]), yaw_of(body))
        return Truth(pose, (x, y, z), self.server.motions, self._fault_at, self._moved_at)

    def step(self) -> None:
        server, scene = self.server, self._scene
        server.process_commands()
        scene.simulator.step()
        server.force += (scene.force_on_rod() - server.force) * STEP / FORCE_FILTER_SECONDS
        if server.is_moving and np.abs(server.force).max() > self._cell.collision.force:
            server.trip(CARTESIAN_REFLEX)
        self._steps += 1
        if self._steps % round(FRAME_SECONDS / STEP) == 0:
            self._follow_rod()
            self.tracker.send(scene.robot_from_object, self._fault, is_pushing=self._travel > FAULT_TRAVEL)
        server.send_state()
        server.await_command()

    def _follow_rod(self) -> None:
        before, self._tip = self._tip, self._scene.tip
        if math.dist(before, self._tip) > 0.01 * FRAME_SECONDS:
            self._moved_at = self.server.clock
        if self._tip[2] < self._cell.pushing_height + 0.005:
            self._travel += math.dist(before[:2], self._tip[:2])
        if self._fault is None and self._planned is not None and self._travel > FAULT_TRAVEL:
            self._plant(self._planned)
        if self._fault_at is not None and self.server.clock > self._fault_at + SHOVE_SECONDS:
            self._scene.shove_rod((0.0, 0.0, 0.0))

    def _plant(self, fault: Fault) -> None:
        """The tracker acts out the faults that are not named here."""
        if fault == "force":
            self._scene.shove_rod((0.0, 0.0, (self._cell.limits.force + self._cell.collision.force) / 2))
        elif fault == "jam":
            self._scene.jam_joints()
        elif fault == "dropout":
            self.server.skip_states(120)
        elif fault in ("reflex", "button"):
            self.server.trip(CARTESIAN_REFLEX if fault == "reflex" else None)
        self._fault, self._fault_at = fault, self.server.clock


def serve(director: Connection, pace: Connection) -> None:
    cell, obj, object_folder, staging = director.recv()
    try:
        world = World(cell, obj, object_folder)
    except InputError as error:
        director.send(error)
        return
    world.stage(staging)
    director.send((world.server.hostname, world.tracker.destination))
    pipes = [director, pace]
    while pipes:
        is_held = world.server.is_moving and pace in pipes
        # With nobody to set the pace, it runs as fast as it can, which is about real time.
        ready = wait(pipes, 0.2 if is_held else IDLE_SECONDS if pace in pipes else 0.0)
        if not ready and is_held:
            world.server.keep_alive()
        elif not ready:
            world.step()
        for pipe in (pipe for pipe in (director, pace) if pipe in ready):
            try:
                request = pipe.recv()
                if pipe is pace:
                    for _ in range(round(request / STEP)):
                        world.step()
                elif request is not None:
                    world.stage(request)
                pipe.send(None if pipe is pace else world.truth())
            except (EOFError, OSError):
                pipes.remove(pipe)


if __name__ == "__main__":
    serve(*inherited_pipes())
