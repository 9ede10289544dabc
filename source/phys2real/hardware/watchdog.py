"""The watchdog around an arm's driver, which may be a user's own code.

Whatever a call raises becomes a `Stop`, so the arm is halted as at any other stop, and the logs are kept. A call that
hangs is interrupted by a timer's signal, with the same result. Native code may ignore that signal. A second thread then
reports the hang and ends the arm's process, which closes its connection to the arm. Native code that also holds
Python's lock is left to the policy's process, which kills a silent arm's process.

While a call hangs no new command is sent, so an arm that follows a position comes to rest at the last one.
"""

import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from phys2real.core.errors import Phys2RealError
from phys2real.core.processes import DEBUG
from phys2real.core.stops import Stop

TICK_CALLS = frozenset({"read", "command", "is_in_control", "body"})
"""What the safety loop calls at every tick."""
TICK_CALL_SECONDS = 2.0
OTHER_CALL_SECONDS = 8.0
CONNECTING_SECONDS = 60.0
"""A call has hung once it takes longer than its one of these times [s]."""
GRACE_SECONDS = 2.0
"""A call that has hung is interrupted again and again for this long, before the process is ended [s]."""
_REPEAT_SECONDS = 0.25


class _Interrupted(BaseException):
    """Raised inside a call that has hung. It is no `Exception`, so that a driver's loop of retries lets it pass."""


class Watchdog:
    """Guards calls that the main thread makes. Until `close`, it takes over the process's SIGALRM.

    Args:
        report: Called from another thread with the reason, just before the process is ended.
    """

    def __init__(self, report: Callable[[Stop], object]) -> None:
        self._report = report
        self._hung: dict[str, Stop] = {}
        self._running: tuple[str, float, float] | None = None
        """The name of the call that is running, its time limit [s], and when that is up."""
        self._is_closed = threading.Event()
        self._other_handler = signal.signal(signal.SIGALRM, self._interrupt)
        threading.Thread(target=self._watch, daemon=True).start()

    def call[Result](self, name: str, function: Callable[[], Result], seconds: float) -> Result:
        """Return the function's result. It raises only `Stop`, or a `Phys2RealError` of the driver's own.

        Args:
            name: What messages call the function. One that has hung is not called again.
            function: A call of the driver.
            seconds: Its time limit.
        """
        if name in self._hung:
            raise self._hung[name].with_traceback(None)
        try:
            try:
                self._running = name, seconds, time.monotonic() + seconds
                signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
                result = function()
            finally:
                self._disarm()
        except BaseException as error:
            self._disarm()  # the interruption may have cut the first one short
            if name in self._hung:
                raise self._hung[name] from None
            if isinstance(error, Stop) or (isinstance(error, Phys2RealError) and name not in TICK_CALLS):
                raise
            if DEBUG:
                traceback.print_exc()
            raise _failure(name, error) from None
        if name in self._hung:  # the driver has swallowed the interruption
            raise self._hung[name]
        return result

    def close(self) -> None:
        """End the second thread, and give SIGALRM back."""
        self._is_closed.set()
        signal.signal(signal.SIGALRM, self._other_handler)

    def _disarm(self) -> None:
        self._running = None
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _interrupt(self, *_: object) -> None:
        if self._running is not None:
            name, seconds, _deadline = self._running
            self._hung[name] = _hang(name, seconds)
            raise _Interrupted

    def _watch(self) -> None:
        overdue_for = 0.0  # counted in steps, so that a process that was suspended is not ended as it wakes
        while overdue_for < GRACE_SECONDS:
            if self._is_closed.wait(_REPEAT_SECONDS):
                return
            name, seconds, deadline = self._running or ("", 0.0, math.inf)
            overdue_for = overdue_for + _REPEAT_SECONDS if time.monotonic() > deadline else 0.0
        try:
            self._report(_hang(name, seconds))
        finally:
            os._exit(1)


def _hang(name: str, seconds: float) -> Stop:
    return Stop(
        "arm_error",
        f"The arm's driver hung in {name} for {seconds:g} s, and gets no more commands. "
        "See that the arm is at rest, check its connection, and connect again.",
    )


def _failure(name: str, error: BaseException) -> Stop:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    return Stop(
        "arm_error",
        f"The arm's driver failed in {name}, at {Path(frame.f_code.co_filename).name}, line {line} ({cause:.300}). "
        "See that the arm is at rest, and check its connection or fix the driver.",
    )


class WatchedDriver:
    """Stands in for the driver that `make` returns, and puts every use of it under the `watchdog`."""

    def __init__(self, make: Callable[[], object], watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._driver = watchdog.call("its factory", make, CONNECTING_SECONDS)
        self._is_started = False

    @property
    def is_in_control(self) -> bool:
        """The driver's own answer. If it gives none: whether it has been started, and not stopped since."""
        answer = self._watched("is_in_control")
        return self._is_started if answer is None else answer

    def start(self) -> None:
        """Have the driver take control."""
        self._watched("start")()
        self._is_started = True

    def stop(self) -> None:
        """Have the driver give up control."""
        self._watched("stop")()
        self._is_started = False

    def __getattr__(self, name: str) -> Any:
        return self._watched(name)

    def _watched(self, name: str) -> Any:
        seconds = TICK_CALL_SECONDS if name in TICK_CALLS else OTHER_CALL_SECONDS
        if name == "connect":
            seconds = CONNECTING_SECONDS
        member = self._watchdog.call(name, partial(getattr, self._driver, name), seconds)  # it may be a property
        if not callable(member):
            return member
        return lambda *arguments, **named: self._watchdog.call(name, partial(member, *arguments, **named), seconds)
