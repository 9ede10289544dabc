"""Starting the simulated cell, and standing in for its operator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from phys2real.core.children import child
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.hardware.cell import HAND_PAYLOAD, MAX_ROD_RADIUS, Cell, Payload, Rod, UdpSettings
from phys2real.hardware.simulated_cell.staging import Staging, Truth, standard_staging
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher


def example_cell(pusher: Pusher) -> Cell:
    """The cell of cell.example.toml, with this rod or with the Hand."""
    if pusher.radius > MAX_ROD_RADIUS:
        raise InputError(
            f"The run's rod has a radius of {pusher.radius:g} m, and a cell's may have at most {MAX_ROD_RADIUS:g} m. "
            "Train with a thinner one."
        )
    rod_payload = Payload(mass=0.1, com=(0.0, 0.0, pusher.length / 2))
    return Cell(
        table_height=0.0,
        rod=Rod(kind=pusher.kind, radius=pusher.radius, length=pusher.length),
        payload=HAND_PAYLOAD if pusher.kind == "hand" else rod_payload,
        tracker=UdpSettings(),
    )


DEFAULT_CELL = example_cell(Pusher())
"""The cell of cell.example.toml, as it stands."""


@dataclass(frozen=True)
class Director:
    """Sets the simulated cell up, as an operator would by hand, and reads what only a simulator knows."""

    pipe: Connection
    pace: Connection
    """The pipe through which the arm's process lets simulated time pass."""

    def build(self, cell: Cell, obj: PushObject, object_folder: Path) -> tuple[str, UdpSettings]:
        """Build the cell, with the object in its middle. Return the arm's address, and where poses are sent."""
        middle = (cell.workspace.inner + cell.workspace.outer) / 2
        staging = standard_staging(cell, obj, start=(middle, 0.0, 0.0), com=None, number=1, seed=0)
        host, (address, port) = self._call((cell, obj, object_folder, staging))
        return host, UdpSettings(address=address, port=port)

    def stage(self, staging: Staging) -> None:
        """Put the object and the rod in place at once."""
        self._call(staging)

    def truth(self) -> Truth:
        """How the cell really stands now."""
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
    """Start the simulated cell's process. It is empty until `Director.build`."""
    ours, directed = Pipe()
    pace, paced = Pipe()
    with child("phys2real.hardware.simulated_cell.process", directed, paced), ours, pace:
        yield Director(ours, pace)
