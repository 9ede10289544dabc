"""The checks that apply whenever the arm moves, against a made-up arm and a policy's end of the pipe."""

import signal
from multiprocessing import Pipe
from types import SimpleNamespace

import numpy as np
import pytest

from phys2real.core.stops import Stop
from phys2real.hardware.arm import ArmState
from phys2real.hardware.arm_control import ArmControl
from phys2real.hardware.messages import PolicyLink, PolicyReply


def made_up_arm(cell, seconds=0.005, is_in_control=True):
    state = ArmState(tip=np.zeros(3))
    return SimpleNamespace(
        cell=cell, state=state, driver=SimpleNamespace(is_in_control=is_in_control, remedy=""), tick=lambda: seconds
    )


@pytest.mark.parametrize(
    ("signals", "arm", "reason"),
    [
        ([signal.SIGTERM, signal.SIGINT], {}, "interrupted"),
        ([signal.SIGTERM], {}, "terminated"),
        ([signal.SIGHUP], {}, "terminated"),
        ([], {"is_in_control": False}, "arm_error"),
        ([], {"seconds": 0.101}, "loop_stalled"),
        ([], {"seconds": -0.005}, "loop_stalled"),
    ],
)
def test_the_next_tick_stops_the_arm(cell, signals, arm, reason):
    with pytest.raises(Stop, match=reason):
        ArmControl(made_up_arm(cell, **arm), signals).tick()


def test_after_a_late_tick_the_command_does_not_leap(cell):
    assert ArmControl(made_up_arm(cell, seconds=0.09), []).tick() == 0.01


@pytest.mark.parametrize("planning", [0.0, 5.0])
def test_a_policy_that_is_late_or_gone_stops_the_arm(planning):
    ours, policy = Pipe()
    link = PolicyLink(ours, timeout=0.15, wait=0.0)
    link.ask("first", now=0.0)
    policy.send(PolicyReply())
    assert (policy.recv(), link.receive(now=0.1)) == ("first", ("first", PolicyReply()))

    link.ask("second", now=1.0, extra_seconds=planning)
    assert link.receive(now=1.149 + planning) is None
    with pytest.raises(Stop, match="policy_stalled"):
        link.receive(now=1.151 + planning)
    policy.close()
    with pytest.raises(Stop, match="policy_dead"):
        link.receive(now=1.0)
