"""What a 1 kHz control loop needs from this machine."""

import os
import platform
import resource
from pathlib import Path

_CORES = sorted(os.sched_getaffinity(0))


def realtime_problem() -> str | None:
    flag = Path("/sys/kernel/realtime")
    if not ("PREEMPT_RT" in platform.version() or (flag.exists() and flag.read_text().strip() == "1")):
        return "This kernel is not real-time, so the arm may stop on late packets. Boot a PREEMPT_RT kernel."
    priority = resource.getrlimit(resource.RLIMIT_RTPRIO)[0]
    if os.geteuid() != 0 and 0 <= priority < os.sched_get_priority_max(os.SCHED_FIFO):
        return (
            "This user may not run real-time threads. Add `USER - rtprio 99` with your user name to "
            "/etc/security/limits.conf, and log in again."
        )
    return None


def use_control_core(wanted: bool) -> None:
    """Move this thread, and those that it starts from now on, to the core kept for control, or off it."""
    if len(_CORES) > 2:
        os.sched_setaffinity(0, _CORES[-1:] if wanted else _CORES[:-1])
