"""The driver, against a simulated arm that has a real one's quirks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import franky
import numpy as np
import pytest
from short_trial import GOAL, PRIOR, STAGING, TOLERANCES

from phys2real.hardware.arm_client import start_arm
from phys2real.hardware.messages import Connect, RunTrial
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.simulated_cell.client import example_cell, start_simulator
from phys2real.hardware.simulated_cell.faults import Flaws
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.objects.model import find_object
from phys2real.objects.pusher import Pusher

pytestmark = pytest.mark.slow


def heading(direction):
    """A policy that moves the rod by this step (2,) [m] each time."""
    return SimpleNamespace(
        reset=lambda *arguments: None,
        obstacles=(),
        step=lambda pose, rod, between: tuple(np.add(rod, direction).tolist()),
        prior=PRIOR,
        belief=PRIOR,
        ensemble_belief=None,
        is_probing=False,
    )


def push(arm, folder, policy, seconds):
    assert arm.preflight(0.4).failure is None
    return arm.push(RunTrial(DeploymentFolder(folder), 1, (GOAL,), seconds, 0.4, TOLERANCES), policy, id)


def connect(arm, director, cell, tblock):
    host, tracker = director.build(cell, tblock, find_object("tblock"))
    cell = cell.model_copy(update={"tracker": tracker})
    arm.connect(Connect(host, cell, tblock, true_calibration(cell, tblock)))
    return host


def state_of(host):
    with ThreadPoolExecutor() as pool:  # libfranka makes the thread that connects real-time, for good
        return pool.submit(lambda: franky.Robot(host, realtime_config=franky.RealtimeConfig.Ignore).state).result()


def test_an_arm_that_is_near_a_singularity_or_gets_there_is_stopped(cell, tblock, tmp_path):
    too_wide = cell.model_copy(update={"workspace": cell.workspace.model_copy(update={"outer": 0.79})})
    with start_simulator() as director, start_arm(director.pace) as arm:
        connect(arm, director, too_wide, tblock)
        director.stage(replace(STAGING, tip=(0.79, 0.0, 0.08)))
        assert arm.preflight(0.4).failure.name == "singularity"

        director.stage(replace(STAGING, pose=(0.62, 0.0, -np.pi / 2), tip=(0.755, 0.0, 0.08)))
        assert push(arm, tmp_path, heading((0.04, 0.0)), seconds=3.0).stop == "singularity"
        assert cell.workspace.outer < np.hypot(*director.truth().tip[:2]) < 0.785


def test_control_starts_with_a_hand_whose_frame_desk_has_rounded(tblock, tmp_path):
    with start_simulator() as director:
        with start_arm(director.pace) as arm:
            host = connect(arm, director, example_cell(Pusher(kind="hand")), tblock)
            director.stage(STAGING)
            assert push(arm, tmp_path, heading((0.0, 0.0)), seconds=0.1).stop == "time_limit"
        assert abs(state_of(host).F_T_NE.matrix[0, 0]) == pytest.approx(0.7071, abs=1e-7)


def test_the_arm_gets_its_own_payload_and_end_effector_back_after_a_reflex(cell, tblock, tmp_path):
    with start_simulator() as director:
        with start_arm(director.pace) as arm:
            host = connect(arm, director, cell, tblock)
            director.stage(replace(STAGING, fault="reflex"))
            assert push(arm, tmp_path, heading((-0.04, 0.0)), seconds=3.0).stop == "reflex"
        state = state_of(host)
        assert (state.m_load, state.NE_T_EE.matrix) == (0.0, pytest.approx(np.eye(4)))
        assert director.truth().motions == 1


@pytest.mark.parametrize(("flaws", "has_scraped"), [({}, False), ({"table_rise": 0.004}, True)])
def test_a_bias_in_the_force_neither_passes_for_scraping_nor_hides_it(simulated, tmp_path, flaws, has_scraped):
    arm, director = simulated
    director.stage(replace(STAGING, seed=0, flaws=Flaws(force_bias=2.0, **flaws)))
    trial = push(arm, tmp_path, heading((-0.04, 0.0)), seconds=2.5)
    assert trial.has_scraped == has_scraped
