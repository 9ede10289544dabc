"""The watchdog, around drivers that raise and hang in every way."""

import subprocess
import sys
import threading
from contextlib import closing, suppress

import pytest

from phys2real import InputError
from phys2real.core.stops import Stop
from phys2real.hardware.watchdog import Watchdog, WatchedDriver


@pytest.fixture
def watched(monkeypatch):
    """Returns a driver under a watchdog, whose `read`, `recover` and `is_in_control` all call one function."""
    for limit in ("TICK_CALL_SECONDS", "OTHER_CALL_SECONDS"):
        monkeypatch.setattr(f"phys2real.hardware.watchdog.{limit}", 0.05)

    class Driver:
        def __init__(self, act):
            self.read = self.recover = act

        @property
        def is_in_control(self):
            return self.read()

        def close(self):
            return "closed"

    with closing(Watchdog(report=print)) as watchdog:
        yield lambda act: WatchedDriver(lambda: Driver(act), watchdog)


def raising(error):
    def act():
        raise error

    return act


@pytest.mark.parametrize("error", [ValueError("bad\nbus"), SystemExit(3), KeyboardInterrupt(), InputError("no")])
def test_whatever_the_driver_raises_in_a_tick_is_a_stop_that_says_where(watched, error):
    driver = watched(raising(error))
    for name, use in (("read", lambda: driver.read()), ("is_in_control", lambda: driver.is_in_control)):
        with pytest.raises(Stop) as raised:
            use()
        assert raised.value.reason == "arm_error" and "\n" not in raised.value.detail
        assert f"failed in {name}, at test_watchdog.py" in raised.value.detail
        assert type(error).__name__ in raised.value.detail


@pytest.mark.parametrize("error", [Stop("reflex", "It hit something."), InputError("Close the fingers.")])
def test_the_drivers_own_words_are_kept(watched, error):
    with pytest.raises(type(error)) as raised:
        watched(raising(error)).recover()
    assert raised.value is error


def waits():
    threading.Event().wait()


def spins():
    while True:
        pass


def retries():
    while True:
        with suppress(Exception):
            waits()


def swallows():
    with suppress(BaseException):
        waits()


@pytest.mark.parametrize("hang", [waits, spins, retries, swallows])
def test_a_call_that_hangs_is_a_stop_and_is_not_made_again_but_the_others_are(watched, hang):
    calls = []
    driver = watched(lambda: (calls.append(1), hang()))
    for _ in range(2):
        with pytest.raises(Stop, match="hung in read"):
            driver.read()
    assert (calls, driver.close()) == ([1], "closed")


NATIVE_HANG = """
import ctypes
from phys2real.hardware import watchdog

watchdog.GRACE_SECONDS = 0.2
lock = ctypes.create_string_buffer(64)  # a mutex, which no signal frees
take = lambda: ctypes.CDLL(None).pthread_mutex_lock(lock)
take()
watchdog.Watchdog(lambda stop: print(stop.detail, flush=True)).call("command", take, 0.05)
"""


def test_native_code_that_ignores_the_signal_is_reported_and_ends_the_process():
    ended = subprocess.run([sys.executable, "-c", NATIVE_HANG], capture_output=True, text=True, timeout=60, check=False)
    assert (ended.returncode, ended.stderr) == (1, "")
    assert "hung in command" in ended.stdout
