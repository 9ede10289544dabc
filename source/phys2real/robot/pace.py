"""What the arm's loop waits on: the wall clock, or the simulated cell."""

import time
from contextlib import suppress
from multiprocessing.connection import Connection

TICK = 0.005
"""The period of the loop that checks the limits and moves the set point [s]."""


class RealTime:
    patience = 0.0
    """Wall-clock seconds for which time stands still while the policy answers."""

    def __init__(self) -> None:
        self._due = time.monotonic()

    def wait(self) -> None:
        now = time.monotonic()
        self._due = max(self._due + TICK, now)
        time.sleep(self._due - now)


class LockStep:
    """While the arm moves, simulated time passes only inside `wait`. So a busy machine changes no outcome."""

    patience = 4.0

    def __init__(self, simulator: Connection) -> None:
        self._simulator = simulator

    def wait(self) -> None:
        with suppress(EOFError, OSError):  # the arm's own connection reports a simulator that has gone
            self._simulator.send(TICK)
            self._simulator.recv()
