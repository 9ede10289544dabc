"""`deploy` and `calibrate` as users run them.

A simulated second costs a CPU-second, so each quick test checks much in one deployment. The rules of the long tests are
also checked on a shared cell or on none, in test_trial.py, test_session.py, test_goals.py and test_arm.py.
"""

import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from phys2real import Belief, Controller, deploy
from phys2real.commands.main import main
from phys2real.core.files import write_json
from phys2real.estimation.prior import read_prior
from phys2real.evaluation.logged_trials import open_setup, read_attempts
from phys2real.geometry.transforms import transform
from phys2real.hardware.cell import EXAMPLE_CELL
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.report import write_report
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_TRACKER, object_from_marker
from phys2real.objects.pusher import Pusher
from phys2real.runs.run import ConfiguredRun
from phys2real.task.protocol import StandardTrial
from phys2real.task.settings import Tolerances
from phys2real.task.workspace import Workspace


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_calibrate_finds_the_planted_frames_and_table_and_a_trial_with_them_succeeds(capfd, refusal, tblock, whole_log):
    Path("cell.toml").write_text(EXAMPLE_CELL.read_text().replace("# clearance = 0.003", "clearance = 0.005"))
    cell = ["--robot", "sim", "--cell", "cell.toml", "--json", "--plant", "table_slope_x=-0.01", "table_slope_y=0.025"]
    assert main(["calibrate", "tblock", "--seed", "5", *cell]) == 0
    found = json.loads(capfd.readouterr().out)
    # A calibration maps the table's plane onto a level one, in which the poses are planar.
    levelling, _ = Rotation.align_vectors((0.0, 0.0, 1.0), (0.01, -0.025, 1.0))
    level_from_robot = transform((0.5, 0.0, 0.0), levelling) @ transform((-0.5, 0.0, 0.0))
    for name, planted in (
        ("robot_from_tracker", level_from_robot @ ROBOT_FROM_TRACKER),
        ("object_from_marker", object_from_marker(tblock)),
    ):
        estimate = np.array(found[name])
        assert np.linalg.norm(estimate[:3, 3] - planted[:3, 3]) <= 0.002
        assert np.degrees(Rotation.from_matrix(estimate[:3, :3] @ planted[:3, :3].T).magnitude()) <= 0.5
    assert found["table_slope"] == pytest.approx((-0.01, 0.025), abs=0.002)
    assert "already exists" in refusal("calibrate", "tblock", *cell, status=2)

    options = ["--calibration", found["calibration"], "--goal", "0.5", "0.05", "0", "--seconds", "8"]
    assert main(["deploy", "tblock", *options, *cell]) == 0
    result = json.loads(capfd.readouterr().out)
    (trial,) = result["trials"]
    assert trial["success"] and trial["scraped"] < 0.25
    assert trial["true_com"] == pytest.approx((0, 0.061), abs=0.001)
    assert result["success_interval"] == pytest.approx([0.2065, 1.0], abs=1e-4)
    assert "1 of 1 attempt succeeded" in Path(result["report"]).read_text()
    log = whole_log(Path(trial["log"]))
    assert (log["object_y"][0], log["object_y"][-1]) == pytest.approx((0.2, 0.05), abs=0.03)
    table = -0.01 * (log["pusher_x"] - 0.5) + 0.025 * log["pusher_y"]
    assert table.max() > 0.005 and np.median(log["pusher_z"] - table) == pytest.approx(0.005, abs=0.001)
    steps = np.flatnonzero(np.diff(np.nan_to_num(log["step"], nan=-1))) + 1
    assert np.diff(log["t"][steps]) == pytest.approx(0.4, abs=0.011)
    assert np.all(log["latency"][steps] <= 0.01)
    assert log["com_y"][steps[0]] == log["prior_y"][steps[0]] != log["com_y"][steps[-1]]
    assert list(read_prior(Path(trial["log"]).with_name("belief-001.json")).mean) == trial["com"]["mean"]

    assert main(["identify", "tblock", trial["log"], "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert found["pushes"] >= 3 and not found["warnings"]
    assert np.all(np.abs(np.subtract(found["com"]["mean"], (0, 0.061))) < 3 * np.array(found["com"]["sigma"]))


def logs_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.csv")}


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"run": "tblock", "trials": 2, "seconds": 6},
        {"run": "any", "tracker": "depth", "on_table": "hammer", "seconds": 6, "vision": False},
    ],
)
def test_several_trials_and_a_depth_camera_repeat_with_their_seed(options):
    for out in ("first", "second"):
        deploy(robot="sim", seed=3, out=out, **options)
    assert len(logs_in("first")["trial-001.csv"].splitlines()) > 240
    assert logs_in("second") == logs_in("first")


@pytest.mark.long
def test_probing_has_its_own_time_and_leaves_a_prior_and_a_log_that_weighs_the_object(capfd):
    Path("task.toml").write_text("[probe]\nseconds = 10.0\nsigma = 0.0001")
    options = [
        "--robot",
        "sim",
        "--method",
        "probe",
        "--task",
        "task.toml",
        "--seconds",
        "1",
        "--out",
        "cell",
        "--json",
    ]
    flaws = ["--plant", "force_bias=2", "object_mass=1.0", "table_friction=0.5"]
    assert main(["deploy", "tblock", *options, *flaws]) == 0
    (trial,) = json.loads(capfd.readouterr().out)["trials"]
    assert (trial["stop"], trial["duration"]) == ("time_limit", pytest.approx(11.0, abs=0.1))
    belief = read_prior(Path("cell/belief-001.json"))
    assert belief.mean == pytest.approx(trial["true_com"], abs=0.012) and belief.sigma[1] < 0.01
    assert main(["identify", "tblock", trial["log"], "--mass", "1.0", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["table_friction"]["mean"] == pytest.approx(0.5, rel=0.25)


@pytest.mark.long
def test_flaws_planted_in_the_cell_are_found_in_its_folder(capfd, refusal):
    flaws = ["--plant", "pose_latency=0.2", "offset_x=0.012"]
    assert main(["deploy", "tblock", "--robot", "sim", "--seconds", "13", "--out", "cell", *flaws]) == 0
    capfd.readouterr()
    assert "another object, 'tblock'" in refusal("diagnose", "hammer", "cell", status=2)
    assert main(["fit", "tblock", "cell", "--out", "twin.json", "--json"]) == 0
    twin = json.loads(capfd.readouterr().out)
    assert twin["pose_latency"]["mean"] == pytest.approx(0.2, abs=0.04)
    assert (twin["offset_x"]["mean"], twin["offset_y"]["mean"]) == pytest.approx((0.012, 0.0), abs=0.003)
    assert len(twin["failures"]) == (not DeploymentFolder(Path("cell")).trials()[0].success)


@pytest.mark.long
def test_a_run_that_corrects_the_tracker_lands_beside_the_true_object_and_is_judged_by_the_tracker(run_copy, whole_log):
    info = json.loads((run_copy / "run.json").read_text())
    info["settings"]["correction"] = [0.025, 0, 0, 0.02, 0]
    write_json(run_copy / "run.json", info)
    flaws = ["--plant", "offset_x=0.025", "marker_y=0.02"]
    assert main(["deploy", str(run_copy), "--robot", "sim", "--seconds", "0.8", "--out", "cell", *flaws]) == 0
    log = whole_log(Path("cell/trial-001.csv"))
    assert (log["goal_x"][-1], log["goal_y"][-1]) == pytest.approx((0.525, -0.18))
    true_pose = np.array([log[f"object_{part}"][0] for part in ("x", "y", "yaw")]) - (0.025, 0.02, 0)  # its yaw is 0
    rod = np.array([log["pusher_x"][0], log["pusher_y"][0]])
    assert open_setup("tblock").gap_at(true_pose[None], rod[None]) == pytest.approx([0.03], abs=0.004)


def assert_stopped_within_200_ms(folder, log, reason, after):
    """The deployment's one trial stopped for this reason at most 0.2 s after this time [s], and has a report."""
    stopped = log["stop"] == reason
    assert [trial.stop for trial in folder.trials()] == [reason]
    assert 0 <= log["t"][stopped][0] - after <= 0.2
    assert np.ptp(log["t"][stopped]) >= 0.15  # it braked under control
    assert np.ptp(log["command_x"][stopped]) == np.ptp(log["command_y"][stopped]) == 0
    assert "0 of 1 attempt succeeded" in (folder.path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "reason", "complaint"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), "interrupted", ""),
        pytest.param(lambda: signal.raise_signal(signal.SIGTERM), "terminated", "", marks=pytest.mark.long),
        pytest.param(lambda: next(iter([])), "policy_error", "failed in test_deploy.py", marks=pytest.mark.long),
    ],
)
def test_a_signal_or_an_error_in_the_policys_process_stops_the_arm_and_not_even_ctrl_c_costs_the_report(
    capfd, monkeypatch, whole_log, event, reason, complaint
):
    events = iter([lambda: None, event])

    def step(self, pose, pusher_xy, between=None):
        next(events)()
        return pusher_xy[0] + 0.04, pusher_xy[1]

    def interrupted(folder):
        signal.raise_signal(signal.SIGINT)
        write_report(folder)

    monkeypatch.setattr(Controller, "step", step)
    monkeypatch.setattr("phys2real.hardware.session.write_report", interrupted)
    assert (
        main(["deploy", "tblock", "--robot", "sim", "--trials", "2", "--method", "vlm", "--out", "out", "--json"]) == 1
    )
    printed = capfd.readouterr()
    assert complaint in printed.err.splitlines()[-1] and "Traceback" not in printed.err
    assert json.loads(printed.out)["stops"] == {reason: 1}
    folder = DeploymentFolder(Path("out"))
    assert_stopped_within_200_ms(folder, whole_log(folder.log(1)), reason, after=0.4)


@pytest.mark.slow
def test_if_the_policys_process_is_killed_the_arms_stops_the_arm_and_writes_the_report(
    checkout, own_module, monkeypatch, whole_log
):
    source = """
        import signal
        from phys2real import Method

        class DiesAtItsSecondStep:
            def __init__(self, run): self.steps = 0
            def reset(self, scene, goal): pass
            def act(self, frame, beliefs):
                self.steps += 1
                if self.steps == 2:
                    signal.raise_signal(signal.SIGKILL)
                return frame.pusher + (0.04, 0.0)

        dying = Method(policy=DiesAtItsSecondStep)
    """
    own_module("mine", source)
    monkeypatch.setenv("PHYS2REAL_DEBUG", "1")  # the arm's process then shares the output, so `run` awaits it too
    command = [sys.executable, checkout / "scripts/deploy.py", "tblock", "--robot", "sim", "--method", "mine:dying"]
    done = subprocess.run([*command, "--out", "out"], capture_output=True, timeout=300, check=False)
    assert done.returncode == -signal.SIGKILL
    folder = DeploymentFolder(Path("out"))
    assert_stopped_within_200_ms(folder, whole_log(folder.log(1)), "policy_dead", after=0.4)


@pytest.mark.slow
def test_a_rehearsal_takes_the_runs_rod_trial_and_tolerances_and_repeats_with_its_seed():
    run = ConfiguredRun.open("tblock").with_settings(
        pusher=Pusher(radius=0.005),
        workspace=Workspace(inner=0.33, outer=0.68, half_angle=0.7),
        tolerances=Tolerances(success=(0.25, 1.0), tight=(0.004, math.radians(2))),
    )
    run = run.with_protocol(trial=StandardTrial(start=(0.48, 0.1, 1.0), goal=(0.5, -0.1, 0.5), seconds=0.5))
    prior = Belief((0.0, 0.03), (0.01, 0.01))
    options = {"prior": prior, "method": "vlm", "plant": ["com_x=0.01", "com_y=0.02"], "seed": 3}
    result = deploy(run, "sim", out="out", **options)
    deploy(run, "sim", out="again", **options)
    assert len(logs_in("out")["trial-001.csv"].splitlines()) > 25
    assert logs_in("again") == logs_in("out")

    (trial,) = result.trials
    assert trial.start == pytest.approx((0.48, 0.1, 1.0), abs=0.03)
    assert (trial.stop, trial.duration, trial.success, trial.tight) == ("time_limit", 0.5, True, False)
    assert (trial.com, trial.true_com) == (prior, (0.01, 0.02))
    deployment = DeploymentFolder(result.folder).deployment()
    assert deployment.cell.pusher == run.settings.pusher
    assert deployment.cell.workspace.bounds == (0.33, 0.68, 0.7)
    assert (deployment.goal, deployment.tolerances) == ((0.5, -0.1, 0.5), run.settings.tolerances)
    for name, version in (("deployment.json", 4), ("trial-001.json", 3)):
        assert json.loads(Path("out", name).read_text())["format_version"] == version
    report = result.report.read_text()
    assert "Success: within 25 cm and 57.3°" in report
    assert "Tight: 0.4 cm and 2°" in report
    assert "x +1.0 cm, y +2.0 cm" in report
    assert "Planted: com_x=0.01, com_y=0.02." in report

    # Whatever records are lost, the trial counts once and its approach does not.
    for lost in (None, "trial-001.json", "deployment.json"):
        if lost:
            Path("out", lost).unlink()
        for paths in ([Path("out")], list(Path("out").iterdir())):
            assert [attempt.name for attempt in read_attempts(paths, open_setup("tblock"))[0]] == ["trial-001"]


@pytest.mark.slow
def test_the_policy_is_told_where_the_cell_stops_the_rod_and_goals_of_the_wider_task_stay_accepted(own_module):
    source = """
        from phys2real import Method

        scenes = []

        class Still:
            def __init__(self, run): pass
            def reset(self, scene, goal): scenes.append(scene)
            def act(self, frame, beliefs): return frame.pusher

        still = Method(policy=Still)
    """
    own_module("mine", source)
    deploy("tblock", "sim", method="mine:still", goal=(0.4, 0.0, 0.0), dry_run=True)
    inner, outer, _ = sys.modules["mine"].scenes[-1].workspace[0]
    assert ConfiguredRun.open("tblock").settings.workspace.inner == 0.28
    assert (inner, outer) == pytest.approx((0.33, 0.76))


@pytest.mark.slow
def test_the_robot_side_imports_no_training_library(program):
    modules = (
        "commands.main",
        "hardware.deployment",
        "hardware.calibration",
        "hardware.arm_process",
        "hardware.franka.driver",
        "hardware.simulated_cell.process",
        "hardware.simulated_cell.fr3",
    )
    imports = "; ".join(f"import phys2real.{module}" for module in modules)
    check = "import sys; print([name for name in ('torch', 'isaaclab', 'warp', 'franky') if name in sys.modules])"
    assert program("python", "-c", f"{imports}; {check}", cwd=".").stdout.strip() == "['franky']"
