"""What the arm's loop waits on: the wall clock, or the simulated cell."""

import time
from contextlib import suppress
from multiprocessing.connection import Connection

from phys2real.robot.hardware import TICK


class RealTime:
    """Ticks by the wall clock. A late tick is not made up for."""

    policy_wait = 0.0

    def __init__(self) -> None:
        self._due = time.monotonic()

    def wait(self) -> None:
        """Sleep until the next tick is due."""
        now = time.monotonic()
        self._due = max(self._due + TICK, now)
        time.sleep(self._due - now)


class LockStep:
    """While the arm moves, simulated time passes only inside `wait`. So a busy machine changes no outcome."""

    policy_wait = 4.0

    def __init__(self, simulator: Connection) -> None:
        self._simulator = simulator

    def wait(self) -> None:
        """Have the simulated cell advance by one tick."""
        with suppress(EOFError, OSError):  # the arm's own connection reports a simulator that has gone
            self._simulator.send(TICK)
            self._simulator.recv()
