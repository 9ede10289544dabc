"""Starting the simulated cell, and standing in for its operator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from phys2real.children import child
from phys2real.errors import Phys2RealError
from phys2real.objects.model import PushObject
from phys2real.robot.cell import Cell, Payload, Rod, UdpSettings
from phys2real.robot.sim.staging import Staging, Truth, standard_staging
from phys2real.task.settings import ROD_LENGTH, ROD_RADIUS, Randomisation

DEFAULT_CELL = Cell(
    table_height=0.0,
    rod=Rod(radius=ROD_RADIUS, length=ROD_LENGTH),
    payload=Payload(mass=0.1, com=(0.0, 0.0, ROD_LENGTH / 2)),
    tracker=UdpSettings(),
)


@dataclass(frozen=True)
class Director:
    pipe: Connection
    pace: Connection
    """For the arm's process, which lets simulated time pass through it."""

    def build(self, cell: Cell, obj: PushObject, object_folder: Path) -> tuple[str, UdpSettings]:
        """Return the arm's address, and where poses are sent."""
        staging = standard_staging(cell, obj, Randomisation(), None, number=1, seed=0)
        host, (address, port) = self._call((cell, obj, object_folder, staging))
        return host, UdpSettings(address=address, port=port)

    def stage(self, staging: Staging) -> None:
        self._call(staging)

    def truth(self) -> Truth:
        return self._call(None)

    def _call(self, request: object) -> Any:
        try:
            self.pipe.send(request)
            reply = self.pipe.recv()
        except (EOFError, OSError):
            raise Phys2RealError("The simulated cell has stopped. Set PHYS2REAL_DEBUG=1 to see why.") from None
        if isinstance(reply, Phys2RealError):
            raise reply
        return reply


@contextmanager
def start_simulator() -> Iterator[Director]:
    (ours, directed), (pace, paced) = Pipe(), Pipe()
    with child("phys2real.robot.sim.process", directed, paced), ours, pace:
        yield Director(ours, pace)
