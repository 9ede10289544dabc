"""The example gantry, which senses no force and cannot tilt, in the simulated cell."""

import json
import math
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from short_trial import GOAL, LOW_START, TOLERANCES, heading, thin

import phys2real
from phys2real import InputError
from phys2real.commands.main import main
from phys2real.hardware.cell import read_cell
from phys2real.hardware.connecting import open_cell
from phys2real.hardware.messages import RunTrial
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.simulated_cell.faults import Fault
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.objects.model import find_object

pytestmark = pytest.mark.slow

CELL = "examples/gantry.toml"
STOPS = {
    "silence": "stale_pose",
    "frozen": "stale_pose",
    "stutter": "stale_pose",
    "stuck": "rod_in_object",
    "untracked": "untracked",
    "nan": "untracked",
    "jump": "pose_jump",
    "lifted": "implausible_pose",
    "removed": "untracked",
    "jam": "target_to_arm",
    "dropout": "loop_stalled",
    "button": "user_stop",
}


@pytest.fixture(scope="module", autouse=True)
def beside_the_examples(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gantry")
    shutil.copytree(checkout / "examples", folder / "examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        yield
    for name in [name for name in sys.modules if name.startswith("examples")]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def gantry(beside_the_examples, tblock):
    cell = read_cell(Path(CELL))
    with open_cell("sim", cell, thin(tblock), find_object("tblock"), true_calibration(cell, tblock)) as connected:
        yield connected


@pytest.mark.parametrize("options", [["--cell", CELL], pytest.param([], marks=pytest.mark.long, id="franka")])
def test_it_passes_the_conformance_test_as_the_franka_does(capfd, options):
    assert main(["check-arm", "--robot", "sim", "--json", *options]) == 0
    statuses = {check["name"]: check["status"] for check in json.loads(capfd.readouterr().out)["checks"]}
    assert statuses.pop("force", None) == ("warning" if options else None)
    assert set(statuses.values()) == {"ok"} and {"follow", "stop", "close"} <= statuses.keys()


VARIANTS = """
from phys2real import Arm, ArmState
from examples.gantry import Gantry

class Flange(Gantry):
    def __init__(self, cell, timeout):
        super().__init__(cell, timeout)
        self.length = 0.0

class Mirrored(Gantry):
    def read(self):
        return ArmState(tip=super().read().tip * (1, -1, 1))

    def command(self, tip, rotation, velocity):
        super().command(tip * (1, -1, 1), rotation, velocity)

class AlwaysOn(Gantry):
    start, stop = Arm.start, Arm.stop

    def command(self, tip, rotation, velocity):
        self.ask(enable=True, target=(tip + (0, 0, self.length)).tolist())
"""


def cell_with(driver):
    Path("examples/variants.py").write_text(VARIANTS)
    path = Path(f"{driver}.toml")
    path.write_text(Path(CELL).read_text().replace("gantry:Gantry", f"variants:{driver}"))
    return path


def test_a_driver_without_start_and_stop_passes_the_conformance_test():
    assert main(["check-arm", "--robot", "sim", "--cell", str(cell_with("AlwaysOn"))]) == 0


def test_the_conformance_test_sees_an_axis_that_read_and_command_both_mirror(capfd):
    assert main(["check-arm", "--robot", "sim", "--cell", str(cell_with("Mirrored"))]) == 1
    assert "but the simulator has it at" in capfd.readouterr().err


def test_a_rehearsal_refuses_a_driver_that_takes_the_flange_for_the_tip(tblock):
    cell = read_cell(cell_with("Flange"))
    with open_cell("sim", cell, thin(tblock), find_object("tblock"), true_calibration(cell, tblock)) as (arm, _):
        assert "not the flange" in arm.preflight(0.4).failure.detail


@pytest.mark.parametrize(("fault", "stop"), STOPS.items())
def test_each_planted_fault_brings_it_to_rest(gantry, tmp_path, whole_log, fault, stop):
    arm, simulator = gantry
    simulator.stage(replace(LOW_START, fault=fault))
    assert arm.preflight(0.4).failure is None
    folder = DeploymentFolder(tmp_path)
    policy = heading(0.0, -0.04) if fault == "stuck" else heading(-0.04, 0.0)
    trial = arm.push(RunTrial(folder, 1, (GOAL,), 4.0, 0.4, TOLERANCES), policy, lambda status: None)
    truth = simulator.truth()
    assert (trial.stop, folder.trials(), whole_log(folder.log(1))["stop"][-1]) == (stop, [trial], stop)
    assert truth.moved_at - truth.fault_at <= (1.2 if fault == "stuck" else 0.25)
    assert truth.clock - truth.moved_at > 0.05


def test_it_says_what_it_cannot_check_and_refuses_the_faults_that_need_force(gantry):
    arm, simulator = gantry
    assert set(get_args(Fault)) - STOPS.keys() == {"force", "reflex"}
    for fault in ("force", "reflex"):
        with pytest.raises(InputError, match=f"cannot have the fault {fault}"):
            simulator.stage(replace(LOW_START, fault=fault))
    simulator.stage(LOW_START)
    (warning,) = (check.detail for check in arm.preflight(0.4).checks if check.status == "warning")
    assert "limits.force" in warning and "limits.scraping_force" in warning


def test_a_script_pushes_an_object_to_its_goal_with_it_and_it_then_rests(tmp_path):
    with phys2real.connect("sim", cell=CELL, on_table={"tblock": (0.5, 0.1, 0.0)}, out=tmp_path / "logs") as robot:
        (obj,) = robot.look()
        assert robot.push(obj, (0.5, 0.0, 0.0)).success
        before = robot.simulator.truth()
        robot.look()
        after = robot.simulator.truth()
    assert math.dist(after.pose[:2], (0.5, 0.0)) < 0.02 and abs(after.pose[2]) < 0.1
    move = DeploymentFolder(robot.folder).trials()[-1]
    assert move.true_end == pytest.approx(after.pose, abs=1e-3)
    assert move.true_com == pytest.approx(after.objects["tblock"].com) and any(move.true_com)
    assert after.motions == before.motions and after.tip == pytest.approx(before.tip, abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("tracker", [None, "depth"])
def test_deploy_pushes_with_it(tmp_path, tracker):
    result = phys2real.deploy("any", "sim", object="tblock", cell=CELL, tracker=tracker, out=tmp_path / "logs")
    assert [trial.success for trial in result.trials] == [True]


@pytest.mark.long
@pytest.mark.parametrize("options", [["tblock"], ["--tracker", "depth"]], ids=["marker", "depth"])
def test_calibrate_finds_the_trackers_pose_with_it(tmp_path, tblock, options):
    out = tmp_path / "calibration.json"
    assert main(["calibrate", *options, "--robot", "sim", "--cell", CELL, "--out", str(out)]) == 0
    true = true_calibration(read_cell(Path(CELL)), tblock if options == ["tblock"] else None)
    robot_from_true = np.array(json.loads(out.read_text())["robot_from_tracker"]) @ np.linalg.inv(
        true.robot_from_tracker
    )
    for place in ((0.35, 0.3, 0.0, 1.0), (0.7, -0.3, 0.0, 1.0)):
        assert math.dist(robot_from_true @ place, place) < 0.004


FAILING = """
import ctypes, threading
from examples.gantry import Gantry

def block_in_native_code():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

FAULTS = {"raises": lambda: 1 / 0, "hangs": threading.Event().wait, "blocks": block_in_native_code}

class Failing(Gantry):
    def __init__(self, cell, fault):
        super().__init__(cell)
        self.fault, self.low_commands = FAULTS[fault], 0

    def command(self, tip, rotation, velocity):
        self.low_commands += tip[2] < 0.004
        if self.low_commands > 100:
            self.fault()
        super().command(tip, rotation, velocity)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "words"), [("raises", "failed in command"), ("hangs", "hung in command"), ("blocks", "hung in command")]
)
def test_a_driver_that_fails_during_a_push_ends_in_one_line_at_rest_with_the_logs(tmp_path, whole_log, fault, words):
    Path("examples/failing.py").write_text(FAILING)
    text = Path(CELL).read_text().replace("gantry:Gantry", "failing:Failing")
    (tmp_path / "cell.toml").write_text(text.replace("timeout = 0.1", f'fault = "{fault}"'))
    on_table = {"tblock": (0.5, 0.1, 0.0)}
    with phys2real.connect("sim", cell=tmp_path / "cell.toml", on_table=on_table, out=tmp_path / "logs") as robot:
        with pytest.raises(phys2real.Phys2RealError, match=words) as raised:
            robot.push("tblock", (0.5, -0.1, 0.0))
        tip = robot.simulator.truth().tip
        with pytest.raises(phys2real.Phys2RealError):
            robot.push("tblock", (0.5, -0.1, 0.0))
        assert robot.simulator.truth().tip == pytest.approx(tip, abs=0.003)
    assert "\n" not in str(raised.value) and robot.report.is_file()
    assert len(whole_log(DeploymentFolder(robot.folder).log(1))["t"]) > 10
