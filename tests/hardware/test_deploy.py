"""`deploy` and `calibrate` as users run them."""

import json
import math
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from phys2real import Belief, Controller
from phys2real.commands.main import main
from phys2real.core.files import write_json
from phys2real.estimation.prior import read_prior
from phys2real.evaluation.logged_trials import open_setup, read_attempts
from phys2real.hardware.deploying import deploy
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


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_calibrate_finds_the_planted_frames_and_a_trial_with_them_succeeds(
    capfd, refusal, checkout, program, tblock, whole_log
):
    assert main(["calibrate", "tblock", "--robot", "sim", "--json", "--seed", "5"]) == 0
    found = json.loads(capfd.readouterr().out)
    for name, planted in (
        ("robot_from_tracker", ROBOT_FROM_TRACKER),
        ("object_from_marker", object_from_marker(tblock)),
    ):
        estimate = np.array(found[name])
        assert np.linalg.norm(estimate[:3, 3] - planted[:3, 3]) <= 0.002
        assert np.degrees(Rotation.from_matrix(estimate[:3, :3] @ planted[:3, :3].T).magnitude()) <= 0.5
    assert "already exists" in refusal("calibrate", "tblock", "--robot", "sim", status=2)

    options = ["--robot", "sim", "--calibration", found["calibration"], "--json"]
    options += ["--goal", 0.5, 0.05, 0, "--seconds", 8]
    result = json.loads(program("python", checkout / "scripts/deploy.py", "tblock", *options, cwd=".").stdout)
    (trial,) = result["trials"]
    assert trial["success"]
    assert trial["true_com"] == pytest.approx((0, 0.061), abs=0.001)
    assert result["success_interval"] == pytest.approx([0.2065, 1.0], abs=1e-4)
    assert "1 of 1 attempt succeeded" in Path(result["report"]).read_text()
    log = whole_log(Path(trial["log"]))
    assert (log["object_y"][0], log["object_y"][-1]) == pytest.approx((0.2, 0.05), abs=0.03)
    steps = np.flatnonzero(np.diff(np.nan_to_num(log["step"], nan=-1))) + 1
    assert np.diff(log["t"][steps]) == pytest.approx(0.4, abs=0.011)
    assert np.all(log["latency"][steps] <= 0.01)
    assert log["com_y"][steps[0]] == log["prior_y"][steps[0]] != log["com_y"][steps[-1]]
    assert list(read_prior(Path(trial["log"]).with_name("belief-001.json")).mean) == trial["com"]["mean"]

    assert main(["identify", "tblock", trial["log"], "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert found["pushes"] >= 3 and not found["warnings"]
    assert np.all(np.abs(np.subtract(found["com"]["mean"], (0, 0.061))) < 3 * np.array(found["com"]["sigma"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"run": "tblock", "trials": 2, "seconds": 1},
        pytest.param({"run": "any", "tracker": "depth", "on_table": "hammer", "seconds": 6}, marks=pytest.mark.long),
    ],
)
def test_a_rehearsal_repeats_with_its_seed_to_the_last_digit(options):
    def logs(out):
        deploy(robot="sim", seed=3, out=out, **options)
        return {path.name: path.read_text() for path in Path(out).glob("*.csv")}

    first = logs("first")
    assert len(first["trial-001.csv"].splitlines()) > 40 * options["seconds"]
    assert logs("second") == first


@pytest.mark.slow
def test_with_keep_learning_a_trial_starts_from_the_last_ones_belief(capfd, refusal, whole_log):
    options = ["--robot", "sim", "--trials", "2", "--seconds", "4", "--keep-learning", "--json"]
    assert "needs the method" in refusal("deploy", "tblock", *options, "--method", "fused", status=2)
    assert main(["deploy", "tblock", *options]) == 0
    first, second = json.loads(capfd.readouterr().out)["trials"]
    assert first["com"]["mean"][1] != 0.04
    assert whole_log(Path(second["log"]))["prior_y"][-1] == pytest.approx(first["com"]["mean"][1], abs=1e-6)


@pytest.mark.slow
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


@pytest.mark.slow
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
    assert "Planted: pose_latency=0.2, offset_x=0.012." in Path("cell/report.html").read_text()

    # Whatever records are lost, the trial counts once and its approach does not.
    for lost in (None, "trial-001.json", "deployment.json"):
        if lost:
            Path("cell", lost).unlink()
        for paths in ([Path("cell")], list(Path("cell").iterdir())):
            assert [attempt.name for attempt in read_attempts(paths, open_setup("tblock"))[0]] == ["trial-001"]


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("number", "reason"),
    [
        (signal.SIGINT, "interrupted"),
        (signal.SIGTERM, "terminated"),
        (signal.SIGKILL, "policy_dead"),
        (signal.SIGSTOP, "policy_stalled"),
    ],
)
@pytest.mark.slow
def test_a_signal_to_the_policys_process_ends_the_command_within_200_ms(whole_log, number, reason):
    command = [Path(sys.executable).with_name("phys2real"), "deploy", "tblock", "--robot", "sim", "--out", "out"]
    folder = DeploymentFolder(Path("out"))
    report = Path("out/report.html")
    with subprocess.Popen([*command, "--trials", "2"], stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: folder.log(1).exists() and folder.log(1).read_text().count("\n") > 30)
            # Simulated time stands still while the process does, which fixes when the signal comes.
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: ") T " in Path(f"/proc/{process.pid}/stat").read_text())
            sent_at = float(folder.log(1).read_text().splitlines()[-2].partition(",")[0])
            if number != signal.SIGSTOP:
                process.send_signal(number)
                process.send_signal(signal.SIGCONT)
            wait_until(lambda: folder.trials()[0].stop != "unfinished")
        finally:
            if number == signal.SIGSTOP:
                process.kill()
        complaint = process.communicate()[1]
    wait_until(report.exists)

    log = whole_log(folder.log(1))
    stopped = log["stop"] == reason
    assert [trial.stop for trial in folder.trials()] == [reason]
    assert 0 <= log["t"][stopped][0] - sent_at <= 0.2 + 0.04  # it was sent up to two rows after that one
    assert np.ptp(log["command_x"][stopped]) == np.ptp(log["command_y"][stopped]) == 0
    assert "0 of 1 attempt succeeded" in report.read_text()
    assert "Traceback" not in complaint
    assert process.returncode == (1 if number in (signal.SIGINT, signal.SIGTERM) else -signal.SIGKILL)


@pytest.mark.slow
def test_a_method_that_raises_stops_the_arm_and_not_even_ctrl_c_costs_the_report(capfd, monkeypatch, whole_log):
    steps = iter([0.04, 0.04])

    def step(self, pose, rod, between=None):
        return rod[0] + next(steps), rod[1]

    def interrupted(folder):
        signal.raise_signal(signal.SIGINT)
        write_report(folder)

    monkeypatch.setattr(Controller, "step", step)
    monkeypatch.setattr("phys2real.hardware.deploying.write_report", interrupted)
    assert main(["deploy", "tblock", "--robot", "sim", "--trials", "2", "--method", "vlm", "--json"]) == 1
    printed = capfd.readouterr()
    assert re.match(
        r"phys2real: The method failed in test_deploy.py, line \d+ \(StopIteration", printed.err.splitlines()[-1]
    )
    assert "Traceback" not in printed.err
    result = json.loads(printed.out)
    assert result["stops"] == {"policy_error": 1}
    assert "0 of 1 attempt succeeded" in Path(result["report"]).read_text()
    log = whole_log(Path(result["trials"][0]["log"]))
    stopped = log["stop"] == "policy_error"
    assert log["t"][stopped][0] == pytest.approx(0.8, abs=0.02)
    assert np.ptp(log["t"][stopped]) >= 0.15  # it braked under control
    assert np.ptp(log["command_x"][stopped]) == 0


@pytest.mark.slow
def test_the_rod_start_goal_time_limit_and_tolerances_are_the_runs():
    run = ConfiguredRun.open("tblock").with_settings(
        pusher=Pusher(radius=0.005),
        workspace=Workspace(inner=0.33, outer=0.68, half_angle=0.7),
        tolerances=Tolerances(success=(0.25, 1.0), tight=(0.004, math.radians(2))),
    )
    run = run.with_protocol(trial=StandardTrial(start=(0.48, 0.1, 1.0), goal=(0.5, -0.1, 0.5), seconds=0.5))
    prior = Belief((0.0, 0.03), (0.01, 0.01))
    result = deploy(run, "sim", prior=prior, method="vlm", out="out", plant=["com_x=0.01", "com_y=0.02"])

    (trial,) = result.trials
    assert trial.start == pytest.approx((0.48, 0.1, 1.0), abs=0.03)
    assert (trial.stop, trial.duration, trial.success, trial.tight) == ("time_limit", 0.5, True, False)
    assert (trial.com, trial.true_com) == (prior, (0.01, 0.02))
    deployment = DeploymentFolder(result.folder).deployment()
    assert deployment.cell.pusher == run.settings.pusher
    assert deployment.cell.workspace.bounds == (0.33, 0.68, 0.7)
    assert (deployment.goal, deployment.tolerances) == ((0.5, -0.1, 0.5), run.settings.tolerances)
    for name in ("deployment.json", "trial-001.json"):
        assert json.loads(Path("out", name).read_text())["format_version"] == 2
    report = result.report.read_text()
    assert "Success: within 25 cm and 57.3°" in report
    assert "Tight: 0.4 cm and 2°" in report
    assert "x +1.0 cm, y +2.0 cm" in report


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
        "cli.parsing",
        "api.deploying",
        "robot.calibration.guide",
        "robot.arm.process",
        "robot.sim.process",
        "robot.trackers.tags",
    )
    imports = "; ".join(f"import phys2real.{module}" for module in modules)
    check = "import sys; print([name for name in ('torch', 'isaaclab', 'warp', 'franky') if name in sys.modules])"
    assert program("python", "-c", f"{imports}; {check}", cwd=".").stdout.strip() == "['franky']"
