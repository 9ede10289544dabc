"""The driver, against a simulated arm that has a real one's quirks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import franky
import numpy as np
import pytest
from short_trial import GOAL, LOW_START, STAGING, TOLERANCES, heading, thin

from phys2real import InputError
from phys2real.hardware.arm_client import start_arm
from phys2real.hardware.franka.driver import FrankaDriver
from phys2real.hardware.messages import Connect, RunTrial
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.simulated_cell.client import DEFAULT_CELL, example_cell, start_simulator
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.objects.model import find_object
from phys2real.objects.pusher import Pusher

pytestmark = pytest.mark.slow

HAND_CELL = example_cell(Pusher(kind="hand"))


def push(arm, folder, policy, seconds):
    assert arm.preflight(0.4).failure is None
    return arm.push(RunTrial(DeploymentFolder(folder), 1, (GOAL,), seconds, 0.4, TOLERANCES), policy, id)


def connect(arm, simulator, cell, tblock):
    host, tracker = simulator.build(cell, {"tblock": find_object("tblock")})
    cell = cell.model_copy(update={"tracker": tracker})
    arm.connect(Connect(host, cell, {"tblock": thin(tblock)}, true_calibration(cell, tblock)))
    return host


def state_of(host):
    with ThreadPoolExecutor() as pool:  # libfranka makes the thread that connects real-time, for good
        return pool.submit(lambda: franky.Robot(host, realtime_config=franky.RealtimeConfig.Ignore).state).result()


def test_an_arm_that_is_near_a_singularity_or_gets_there_is_stopped(cell, tblock, tmp_path):
    too_wide = cell.model_copy(update={"workspace": cell.workspace.model_copy(update={"outer": 0.79})})
    with start_simulator() as simulator, start_arm(simulator.pace) as arm:
        connect(arm, simulator, too_wide, tblock)
        simulator.stage(replace(STAGING, tip=(0.79, 0.0, 0.08)))
        assert arm.preflight(0.4).failure.name == "singularity"

        simulator.stage(replace(STAGING, pose=(0.62, 0.0, -np.pi / 2), tip=(0.755, 0.0, 0.045)))
        assert push(arm, tmp_path, heading(0.04, 0.0), seconds=3.0).stop == "singularity"
        assert cell.workspace.outer < np.hypot(*simulator.truth().tip[:2]) < 0.785


def test_the_hand_must_be_closed_and_control_starts_though_desk_has_rounded_its_frame(tblock, tmp_path):
    with start_simulator() as simulator:
        with start_arm(simulator.pace) as arm:
            host = connect(arm, simulator, HAND_CELL, tblock)
            franky.Gripper(host).move(0.02, 0.1)
            assert "fingers are 20 mm apart" in arm.preflight(0.4).failure.detail
            with pytest.raises(InputError, match="Close them"):
                arm.measure()
            franky.Gripper(host).move(0.0, 0.1)
            simulator.stage(replace(STAGING, tip=(0.5, 0.345, 0.045)))
            checks = arm.preflight(0.4).checks
            assert {check.status for check in checks} == {"ok"}
            assert "fingers" in [check.name for check in checks]
            assert push(arm, tmp_path, heading(0.0, 0.0), seconds=0.1).stop == "time_limit"
        assert abs(state_of(host).F_T_NE.matrix[0, 0]) == pytest.approx(0.7071, abs=1e-7)


@pytest.mark.parametrize(
    ("on_the_arm", "in_the_file", "remedy"),
    [(HAND_CELL, DEFAULT_CELL, 'kind = "hand" in the cell file'), (DEFAULT_CELL, HAND_CELL, "choose the Franka Hand")],
)
def test_desk_and_the_cell_file_must_agree_about_the_hand(tblock, on_the_arm, in_the_file, remedy):
    with start_simulator() as simulator:
        host, _ = simulator.build(on_the_arm, {"tblock": find_object("tblock")})
        with pytest.raises(InputError, match=remedy):
            FrankaDriver(host, in_the_file, use_control_core=False)


def test_the_arm_gets_its_own_payload_and_end_effector_back_after_a_reflex(cell, tblock, tmp_path):
    with start_simulator() as simulator:
        with start_arm(simulator.pace) as arm:
            host = connect(arm, simulator, cell, tblock)
            simulator.stage(replace(LOW_START, fault="reflex"))
            assert push(arm, tmp_path, heading(-0.04, 0.0), seconds=3.0).stop == "reflex"
        state = state_of(host)
        assert (state.m_load, state.NE_T_EE.matrix) == (0.0, pytest.approx(np.eye(4)))
        assert simulator.truth().motions == 1
