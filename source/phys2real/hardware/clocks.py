"""What the arm's loop waits on: the wall clock, or the simulated cell."""

import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from phys2real.hardware.arm import TICK

AGREEMENT_SECONDS = 10.0
"""By the wall clock, the longest wait for the client and the simulated cell to agree on who has control."""
_AGREEMENT_POLL_SECONDS = 0.01


class SimulatorProgress(NamedTuple):
    """The simulated cell's reply, once it has let some time pass."""

    clock: float
    """Simulated time [s]."""
    is_controlled: bool
    """Whether a client's controller answers each of the arm's states."""


class WallClock:
    """Ticks by the wall clock. A late tick is not made up for."""

    policy_wait = 0.0

    def __init__(self) -> None:
        self._due = time.monotonic()

    def clock(self, arm_clock: float) -> float:
        """The time to go by, given what the arm's own clock reads [s]: that very reading."""
        return arm_clock

    def wait(self) -> None:
        """Sleep until the next tick is due."""
        now = time.monotonic()
        self._due = max(self._due + TICK, now)
        time.sleep(self._due - now)


class LockStepClock:
    """Simulated time passes only inside `wait`. So a busy machine changes no outcome, and a seed repeats its trial.

    `is_in_control` tells whether the client holds that it controls the arm.
    """

    policy_wait = 4.0

    def __init__(self, simulator: Connection, is_in_control: Callable[[], bool]) -> None:
        self._simulator = simulator
        self._is_in_control = is_in_control
        self._progress = SimulatorProgress(0.0, False)

    def clock(self, arm_clock: float) -> float:
        """Simulated time [s]. The arm's own clock also counts the states that it repeats while time stands still."""
        return self._progress.clock

    def wait(self) -> None:
        """Have the simulated cell advance by one tick."""
        with suppress(EOFError, OSError):  # the arm's own connection reports a simulator that has gone
            self._await_agreement()
            self._advance(TICK)
            self._await_agreement()

    def _advance(self, seconds: float) -> None:
        self._simulator.send(seconds)
        self._progress = self._simulator.recv()

    def _await_agreement(self) -> None:
        """Control begins and ends in a thread of the client's, which takes its own time. No tick may pass meanwhile."""
        deadline = time.monotonic() + AGREEMENT_SECONDS
        while self._progress.is_controlled != self._is_in_control() and time.monotonic() < deadline:
            time.sleep(_AGREEMENT_POLL_SECONDS)
            self._advance(0.0)
