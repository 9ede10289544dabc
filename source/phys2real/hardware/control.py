"""Having the arm under control: taking it, the checks of every tick, and letting go. All motion goes through here."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.hardware.arm import TICK, Hardware
from phys2real.hardware.safety import Stop, check_arm

HANDOVER_SECONDS = 10.0
"""The arm has this long, by the wall clock, to hand over control."""
HANDOVER_TICKS = 20
"""Control counts as begun once the arm's clock has advanced in this many ticks."""
BRAKE_SECONDS = 0.15
"""At a stop, the impedance controller holds the last command for this long before it lets go."""
HALT_SECONDS = 5.0
"""At a stop, the arm is watched and logged for at most this long."""
LONGEST_TICK = 0.1
"""A tick that takes longer than this stops the arm [s]."""


class TipCommand(NamedTuple):
    """Where the rod's tip is told to be, in the base frame."""

    tip: Array
    rotation: Rotation


class ArmControl:
    """One spell of control. `signals` is filled, by their handler, with those that this process receives."""

    def __init__(self, hardware: Hardware, signals: list[int]) -> None:
        self._hardware = hardware
        self._signals = signals
        self.command: TipCommand | None = None
        """The last one that was sent."""

    def check_signals_and_fault(self) -> None:
        """Raise `Stop` if a signal has come, or the arm would refuse to move."""
        if signal.SIGINT in self._signals:
            raise Stop("interrupted", "Stopped with Ctrl-C.")
        if self._signals:
            raise Stop("terminated", f"Stopped by {signal.Signals(self._signals[0]).name}.")
        if self._hardware.state.fault is not None:
            raise self._hardware.state.fault

    def take(self) -> None:
        """Take control, holding still."""
        hardware = self._hardware
        hardware.driver.start()
        # The arm's clock reads the same until control has begun, and then leaps. Wait that out, holding still.
        deadline = time.monotonic() + HANDOVER_SECONDS
        advancing_ticks = 0
        while advancing_ticks < HANDOVER_TICKS and hardware.driver.is_in_control:
            if hardware.tick() > 0:
                advancing_ticks += 1
            if time.monotonic() > deadline:
                raise Stop("arm_error", "The arm did not hand over control. Check Desk.")

    def tick(self) -> float:
        """Wait a tick and check the arm. Return the seconds to advance the command by."""
        hardware = self._hardware
        seconds = hardware.tick()
        self.check_signals_and_fault()
        if not hardware.driver.is_in_control:
            raise Stop("arm_error", "The arm ended control. Check Desk.")
        if not 0 <= seconds <= LONGEST_TICK:
            raise Stop(
                "loop_stalled", f"The safety loop missed {seconds:.2f} s. Close other programs, and check the cable."
            )
        # After a late tick the command falls behind its schedule, rather than leaping to it.
        return min(seconds, 2 * TICK)

    def send(self, tip: Array, rotation: Rotation, velocity: Array) -> None:
        """Command the tip's position (3,), orientation and velocity (3,), unless that or the force is past a limit."""
        hardware = self._hardware
        check_arm(tip, hardware.state.tip, hardware.state.force, hardware.cell.limits, hardware.cell.has_hand)
        hardware.driver.command(tip, rotation, velocity)
        self.command = TipCommand(tip, rotation)

    def halt(self, stop: Stop, log: Callable[[Array, bool], object] = lambda tip, is_first: None) -> Stop:
        """Freeze the command, brake, and give control back. If the arm stopped itself meanwhile, that is the reason.

        `log` is given the frozen tip (3,) at once, and then at every tick.
        """
        driver = self._hardware.driver
        command = self.command
        if command is not None:
            with suppress(Exception):  # here and below: nothing may keep the arm from being let go
                driver.command(command.tip, command.rotation, np.zeros(3))
                log(command.tip, True)
        is_relaxing = False
        for tick in range(round(HALT_SECONDS / TICK)):
            if not driver.is_in_control:
                break
            if tick >= round(BRAKE_SECONDS / TICK) and not is_relaxing:
                is_relaxing = driver.relax()
            with suppress(Exception):
                self._hardware.tick()
                if command is not None:
                    log(command.tip, False)
        return driver.finish() or stop
