"""Before the arm moves in the simulated cell: connecting, and the preflight."""

from dataclasses import replace

import pytest
from short_trial import GOAL, LOW_START, STAGING, TOLERANCES, thin

from phys2real import InputError, Phys2RealError
from phys2real.hardware.arm_client import start_arm
from phys2real.hardware.connecting import open_cell
from phys2real.hardware.messages import Connect, RunTrial
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.simulated_cell.client import start_simulator
from phys2real.hardware.simulated_cell.faults import Flaws
from phys2real.hardware.simulated_cell.setups import true_calibration

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("flaws", "check", "status", "detail"),
    [
        ({"extra_mass": 0.7}, "cell", "failed", "feels 7 N at rest"),
        ({"extra_mass": 0.2}, "arm", "ok", "feeling 2.0 N"),
        ({"tracker_rate": 15}, "tracker", "ok", "15 Hz"),
        ({"tracker_rate": 10}, "cell", "failed", "10 Hz"),
    ],
)
def test_the_preflight_weighs_the_rod_and_counts_the_poses(simulated, flaws, check, status, detail):
    arm, simulator = simulated
    simulator.stage(replace(STAGING, flaws=Flaws(**flaws)))
    (found,) = (each for each in arm.preflight(0.4).checks if each.name == check)
    assert found.status == status and detail in found.detail


def test_an_arm_in_a_reflex_refuses_a_new_connection_and_the_remedy_is_given(cell, controller, tmp_path):
    run = controller.run
    with start_simulator() as simulator:
        with start_arm(simulator.pace) as arm:
            host, tracker = simulator.build(cell, {run.obj.name: run.object_folder})
            cell = cell.model_copy(update={"tracker": tracker})
            request = Connect(host, cell, {"tblock": thin(run.obj)}, true_calibration(cell, run.obj))
            arm.connect(request)
            simulator.stage(replace(LOW_START, fault="reflex"))
            arm.preflight(0.4)
            trial = arm.push(RunTrial(DeploymentFolder(tmp_path), 1, (GOAL,), 4.0, 0.4, TOLERANCES), controller, id)
            arm.process.kill()
        assert "cartesian_reflex" in trial.detail
        with start_arm() as arm, pytest.raises(Phys2RealError, match=r"still in a reflex.*stop button"):
            arm.connect(request)


def test_a_touch_can_be_repeated_after_the_connection_has_paused(cell, controller):
    run = controller.run
    with open_cell("sim", cell, run.obj, run.object_folder, None) as (arm, simulator):
        simulator.stage(replace(STAGING, is_paused=True))
        with pytest.raises(InputError, match=r"choose Execution.* touches so far are kept"):
            arm.measure()
        simulator.stage(STAGING)
        assert arm.measure().robot_from_tip[:3, 3] == pytest.approx(STAGING.tip, abs=0.001)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"pose": (0.85, 0.2, 0.0)}, "outside the workspace"),
        ({"tip": (0.1, 0.45, 0.08)}, "away from the workspace"),
        ({"position_noise": 0.005}, "very noisy|jumped"),
    ],
)
def test_the_preflight_refuses_without_moving(simulated, change, complaint):
    arm, simulator = simulated
    simulator.stage(replace(STAGING, **change))
    motions = simulator.truth().motions
    assert any(part in arm.preflight(0.4).failure.detail for part in complaint.split("|"))
    assert simulator.truth().motions == motions
