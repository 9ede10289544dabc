"""Which threads run at real-time priority."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from phys2real.robot.messages import RunTrial
from phys2real.robot.records import Folder

from ..short_trial import GOAL, STAGING, TOLERANCES


def may_take_realtime_priority():
    with ThreadPoolExecutor() as pool:
        return pool.submit(os.sched_setscheduler, 0, os.SCHED_FIFO, os.sched_param(1)).exception() is None


@pytest.mark.slow
@pytest.mark.skipif(not may_take_realtime_priority(), reason="this user may not run real-time threads")
def test_no_thread_of_a_rehearsal_runs_at_real_time_priority(simulated, controller, tmp_path):
    arm, director = simulated
    policies = set()

    def note_policies(status):
        policies.update(
            os.sched_getscheduler(int(task.name)) for task in Path(f"/proc/{arm.process.pid}/task").iterdir()
        )

    director.stage(STAGING)
    assert arm.preflight(0.4).failure is None
    arm.push(RunTrial(Folder(tmp_path), 1, (GOAL,), 0.1, 0.4, TOLERANCES), controller, note_policies)
    assert policies == {os.sched_getscheduler(0)}
