"""`ArmControl`, through which every motion of an arm passes.

It makes the checks that apply whenever the arm moves, in a trial or in a calibration: stop signals, the
arm's own faults, a late tick, the force limit and the following error. The checks of a trial are in `guards`.
"""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array
from phys2real.hardware.arm import Arm, ArmState
from phys2real.hardware.cell import Cell

TICK = 0.005
"""The period of the safety loop, which checks the limits and moves the set point [s]."""
CLOCK_TOLERANCE = 1e-6
"""Absorbs rounding when two readings of the arm's clock, which counts milliseconds, are compared [s]."""
LONGEST_TICK = 0.1
"""A tick that takes longer than this stops the arm [s]."""
HANDOVER_SECONDS = 10.0
"""The arm has this long, by the wall clock, to hand over control [s]."""
HANDOVER_TICKS = 20
"""Control counts as begun once the arm's clock has advanced in this many ticks."""
BRAKE_SECONDS = 0.15
"""At a stop, the arm holds the last command for this long before control is released [s]."""
BLOCKED_MARGIN = 0.005
"""A blocked pusher is read within this of `limits.target_to_arm` from its command. Any farther is a misreading [m]."""
HALT_SECONDS = 5.0
"""At a stop, the arm is watched and logged for at most this long [s]."""


class TickedArm(Protocol):
    """An arm that is read once in each tick of the safety loop. `ArmServer` is one."""

    cell: Cell
    driver: Arm
    state: ArmState
    """The reading of the last tick."""

    def tick(self) -> float:
        """Wait for the next tick, read the arm, and return the seconds that have passed."""


class TipCommand(NamedTuple):
    """The commanded position (3,) [m] and orientation of the pusher's tip, in the base frame."""

    tip: Array
    rotation: Rotation


def check_arm(command: Array, tip: Array, force: Array, cell: Cell) -> None:
    """Raise `Stop` if the force on the pusher, or the following error, is over the cell's limit or is NaN.

    Args:
        command: (3,): the position that is about to be commanded, in the base frame [m].
        tip: (3,): the measured position of the pusher's tip [m].
        force: (3,): the estimated force on the pusher [N].
        cell: Gives the limits.
    """
    newtons = math.hypot(*force)
    gap = math.dist(command, tip)
    # The comparisons are written so that a NaN fails them.
    if not newtons <= cell.limits.force:
        shape = cell.pusher.shape
        wedging = " Unlike a rod, it can also wedge on the top edge of an object." if shape.can_wedge else ""
        raise Stop(
            "force",
            f"The force on {shape.description} reached {newtons:.0f} N. Clear what is in its way, and check the "
            f"table's height.{wedging}",
        )
    if not gap <= cell.limits.target_to_arm:
        raise Stop(
            "target_to_arm",
            f"The pusher was {1000 * gap:.0f} mm from its command. Clear what is in its way, and check the payload.",
        )


class ArmControl:
    """One period of control over the arm: `take`, then `tick` and `send` in turn, and finally `halt`.

    Args:
        arm: The arm.
        signals: A list to which this process's signal handler appends each stop signal that it receives.
    """

    def __init__(self, arm: TickedArm, signals: list[int]) -> None:
        self._arm = arm
        self._signals = signals
        self.command: TipCommand | None = None
        """The last command that was sent."""
        self.is_held = False
        """Whether control has been asked for, and not yet released."""
        self._frozen_ticks = 0
        self._has_planned = False

    @property
    def last_command(self) -> TipCommand:
        """The last command that was sent; or before the first, the measured pose."""
        return self.command or TipCommand(self._arm.state.tip, self._arm.state.rotation)

    def run(self, motion: Callable[[], object]) -> Stop | None:
        """Check the arm, call `motion`, and halt whatever that raises. Return the stop that cut it short, if any."""
        stop = finished = Stop("settled", "")
        try:
            self._arm.tick()
            self.check_signals_and_fault()
            motion()
        except Stop as raised:
            stop = raised
        except BaseException:
            self.halt(Stop("unfinished", ""))
            raise
        stop = self.halt(stop)
        return None if stop is finished else stop

    def check_signals_and_fault(self) -> None:
        """Raise `Stop` if a stop signal has come, or if the arm would refuse to move."""
        if signal.SIGINT in self._signals:
            raise Stop("interrupted", "Stopped with Ctrl-C.")
        if self._signals:
            raise Stop("terminated", f"Stopped by {signal.Signals(self._signals[0]).name}.")
        if self._arm.state.fault is not None:
            raise self._arm.state.fault

    def take(self) -> None:
        """Take control, holding the present pose."""
        arm = self._arm
        held = arm.state.tip
        self.is_held = True
        arm.driver.start()
        # An arm's clock may stand still until control has begun, and then jump. Wait for that to pass.
        deadline = time.monotonic() + HANDOVER_SECONDS
        advancing_ticks = 0
        while advancing_ticks < HANDOVER_TICKS and arm.driver.is_in_control:
            if arm.tick() > 0:
                advancing_ticks += 1
            if not (jump := math.dist(arm.state.tip, held)) <= arm.cell.limits.target_to_arm:
                raise Stop(
                    "arm_error",
                    f"The pusher moved by {1000 * jump:.0f} mm as control began. Let go of the arm, and check that "
                    "its driver starts from the present position.",
                )
            if time.monotonic() > deadline:
                raise Stop("arm_error", f"The arm did not hand over control. {arm.driver.remedy}")

    def note_planning(self) -> None:
        """Let the next tick be late, since a path has just been planned. The arm must have been holding still."""
        self._has_planned = True

    def tick(self) -> float:
        """Wait one tick and check the arm. Return the time by which to advance the command [s]."""
        seconds = self._arm.tick()
        self.check_signals_and_fault()
        if not self._arm.driver.is_in_control:
            raise Stop("arm_error", f"The arm ended control. {self._arm.driver.remedy}")
        self._frozen_ticks = 0 if seconds else self._frozen_ticks + 1
        if self._frozen_ticks > LONGEST_TICK / TICK:
            raise Stop("arm_error", f"The arm's readings have stopped coming. {self._arm.driver.remedy}")
        longest, self._has_planned = math.inf if self._has_planned else LONGEST_TICK, False
        if not 0 <= seconds <= longest:
            raise Stop(
                "loop_stalled", f"The safety loop missed {seconds:.2f} s. Close other programs, and check the cable."
            )
        # After a late tick, the command falls behind its schedule instead of jumping to catch up.
        return min(seconds, 2 * TICK)

    def send(self, tip: Array, rotation: Rotation, velocity: Array) -> None:
        """Command the arm, in the base frame, unless `check_arm` raises `Stop`.

        Args:
            tip: (3,): the position of the pusher's tip [m].
            rotation: The pusher's orientation.
            velocity: (3,): the tip's feed-forward velocity [m/s].
        """
        arm = self._arm
        check_arm(tip, arm.state.tip, arm.state.force, arm.cell)
        arm.driver.command(tip, rotation, velocity)
        self.command = TipCommand(tip, rotation)

    def halt(self, stop: Stop, log: Callable[[Array, bool], object] = lambda tip, is_first: None) -> Stop:
        """Freeze the command, brake, and release control.

        Args:
            stop: Why the arm is halted.
            log: Called with the frozen command (3,) and True at once, and then with False at every tick.

        Returns:
            The arm's own reason if it stopped itself meanwhile, or if its driver failed after a motion that was
            complete. Otherwise `stop`.
        """
        driver = self._arm.driver
        command = self.command
        failures: list[Stop] = []  # no error may prevent the release of the arm
        if command is not None:
            with _noting(failures):
                driver.command(command.tip, command.rotation, np.zeros(3))
            with suppress(Exception):
                log(command.tip, True)
        for tick in range(round(HALT_SECONDS / TICK)):
            with _noting(failures):
                if failures or not driver.is_in_control:
                    break
                if command is not None and tick == round(BRAKE_SECONDS / TICK):
                    self._stop_pressing(command)
                if command is None or tick >= round(BRAKE_SECONDS / TICK):
                    driver.stop()
                self._arm.tick()
                if command is not None:
                    log(command.tip, False)
        else:
            failures.append(Stop("arm_error", "The arm did not give up control. Press its stop button."))
        if self.is_held and (failures or command is None):
            with _noting(failures):
                driver.stop()
        self.is_held = False
        with _noting(failures):
            stop = driver.finish() or stop
        if not failures or stop.reason == "arm_error":
            return stop
        if stop.condition.kind == "completed":
            return failures[0]
        return Stop(stop.reason, f"{stop.detail} {failures[0].detail}", stop.subject)

    def _stop_pressing(self, command: TipCommand) -> None:
        """Take the set point of an arm that senses no force back to its tip, or a blocked one would keep pressing."""
        arm = self._arm
        is_plausible = math.dist(arm.state.tip, command.tip) <= arm.cell.limits.target_to_arm + BLOCKED_MARGIN
        if is_plausible and not arm.driver.senses_force:
            arm.driver.command(arm.state.tip, command.rotation, np.zeros(3))


@contextmanager
def _noting(failures: list[Stop]) -> Iterator[None]:
    """Swallow any error, and append it to `failures` if it is the driver's."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Stop) and error.reason == "arm_error":
            failures.append(error)
