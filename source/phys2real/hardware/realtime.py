"""What a 1 kHz control loop needs from this computer: a real-time kernel, priority, and a core of its own."""

import os
import platform
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NVIDIA_DRIVER = Path("/proc/driver/nvidia")
"""This path exists while NVIDIA's kernel module is loaded."""
_CORES = sorted(os.sched_getaffinity(0))


def realtime_problem() -> str | None:
    """What keeps this user from running real-time threads here, with its remedy; or None if nothing does."""
    if not has_realtime_kernel():
        problem = "This kernel is not real-time, so the arm may stop on late packets. Boot a PREEMPT_RT kernel."
        if NVIDIA_DRIVER.exists():
            problem += (
                " NVIDIA's driver does not support one, and deploying needs no GPU: keep this kernel too, for training,"
                " or train on another computer."
            )
        return problem
    allowed_priority, _ = resource.getrlimit(resource.RLIMIT_RTPRIO)
    is_limited = 0 <= allowed_priority < os.sched_get_priority_max(os.SCHED_FIFO)
    if is_limited and os.geteuid() != 0:
        return (
            "This user may not run real-time threads. Add `USER - rtprio 99` with your user name to "
            "/etc/security/limits.conf, and log in again."
        )
    return None


def has_realtime_kernel() -> bool:
    """Whether the running kernel has PREEMPT_RT."""
    flag = Path("/sys/kernel/realtime")
    return "PREEMPT_RT" in platform.version() or (flag.exists() and flag.read_text().strip() == "1")


@contextmanager
def without_realtime_priority() -> Iterator[None]:
    """Undo any change that the block makes to this thread's scheduling, in the threads that it starts too.

    libfranka gives the thread that connects the highest real-time priority, whenever the user is allowed one. Against
    the simulated cell that gains nothing, and starves the machine's other programs.
    """
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    others = _threads() - {threading.get_native_id()}
    try:
        yield
    finally:
        for thread in _threads() - others:
            with suppress(ProcessLookupError):  # it has ended meanwhile
                os.sched_setscheduler(thread, policy, parameters)


def _threads() -> set[int]:
    """The kernel's ids of this process's threads."""
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}


def leave_control_core() -> None:
    """Move this thread, and those that it starts from now on, off the last core, which is reserved for control."""
    _run_on(_CORES[:-1])


@contextmanager
def on_control_core() -> Iterator[None]:
    """Threads that are started within the block stay on the core that is reserved for control."""
    _run_on(_CORES[-1:])
    try:
        yield
    finally:
        leave_control_core()


@contextmanager
def off_control_core() -> Iterator[None]:
    """Keep this thread off the core that is reserved for control, until the block ends."""
    leave_control_core()
    try:
        yield
    finally:
        _run_on(_CORES)


def _run_on(cores: list[int]) -> None:
    """A machine with one or two cores cannot spare one, so there every thread keeps them all."""
    if len(_CORES) > 2:
        os.sched_setaffinity(0, cores)
