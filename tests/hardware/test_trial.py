"""Every stop, caused in the simulated cell and met by the real client over the arm's protocol.

The long cases repeat here what test_guards.py, test_goals.py, test_arm.py, test_safety.py and
simulated_cell/test_sensors.py check without an arm, or test_session.py with one.
"""

import math
import os
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from short_trial import GOAL, LOW_START, STAGING, TOLERANCES, heading, scripted, thin

from phys2real import Phys2RealError
from phys2real.geometry.poses import pose_error
from phys2real.hardware.messages import RunTrial
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.report import outcome_row, summarise
from phys2real.hardware.simulated_cell.faults import Flaws
from phys2real.task.settings import Tolerances

pytestmark = pytest.mark.slow


@pytest.fixture
def push(simulated, controller, tblock, tmp_path, whole_log):
    arm, simulator = simulated

    def run(
        setup=LOW_START,
        policy=controller,
        show=lambda status: None,
        seconds=4.0,
        goal=GOAL,
        tolerances=TOLERANCES,
        **more,
    ):
        simulator.stage(setup)
        assert arm.preflight(0.4).failure is None
        folder = DeploymentFolder(tmp_path)
        trial = arm.push(RunTrial(folder, 1, (goal,), seconds, 0.4, tolerances, **more), policy, show)
        assert folder.trials() == [trial]
        return trial, whole_log(folder.log(1)), simulator.truth()

    yield run
    arm.use_object(thin(tblock))
    arm.recover()


def command_ended(trial, log):
    """When, on the arm's clock; after checking that the log says why and that the command then stays put."""
    stopped = log["stop"] != ""
    assert stopped[-1]
    assert np.ptp(log["command_x"][stopped]) == np.ptp(log["command_y"][stopped]) == 0
    assert np.ptp(log["command_x"]) + np.ptp(log["command_y"]) > 0.02
    return round(trial.arm_clock + log["t"][stopped][0], 3)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("silence", "stale_pose"),
        pytest.param("frozen", "stale_pose", marks=pytest.mark.long),
        pytest.param("stutter", "stale_pose", marks=pytest.mark.long),
        pytest.param("untracked", "untracked", marks=pytest.mark.long),
        pytest.param("nan", "untracked", marks=pytest.mark.long),
        pytest.param("lifted", "implausible_pose", marks=pytest.mark.long),
        pytest.param("jump", "pose_jump", marks=pytest.mark.long),
        ("force", "force"),
        pytest.param("dropout", "loop_stalled", marks=pytest.mark.long),
        pytest.param("reflex", "reflex", marks=pytest.mark.long),
        pytest.param("button", "user_stop", marks=pytest.mark.long),
    ],
)
def test_a_fault_ends_the_command_within_200_ms(push, fault, reason):
    trial, log, truth = push(replace(LOW_START, fault=fault), heading(-0.04, 0.0))
    assert (trial.stop, trial.success) == (reason, False)
    assert 0 <= command_ended(trial, log) - round(truth.fault_at, 3) <= 0.2
    # The simulator's own view of the rod, which braking keeps moving a little longer.
    assert truth.moved_at - truth.fault_at <= (0.7 if fault == "force" else 0.4)
    assert np.isnan(log["object_x"][-1]) == (reason in ("stale_pose", "untracked", "implausible_pose"))


def test_a_jammed_arm_is_never_commanded_beyond_the_limit(push, cell):
    trial, log, truth = push(replace(LOW_START, fault="jam"))
    gap = np.hypot(log["command_x"] - log["pusher_x"], log["command_y"] - log["pusher_y"])
    assert trial.stop == "target_to_arm"
    assert 0.015 < gap.max() <= cell.limits.target_to_arm
    assert command_ended(trial, log) - truth.fault_at <= cell.limits.target_to_arm / cell.limits.speed + 0.2


@pytest.mark.parametrize("bad", [math.nan, pytest.param(math.inf, marks=pytest.mark.long)])
def test_a_target_that_is_not_finite_stops_the_arm_at_once(push, bad):
    offsets = iter([0.04, 0.04, bad])
    trial, log, _ = push(policy=scripted(lambda rod: (rod[0] + next(offsets), rod[1])))
    assert trial.stop == "policy_error"
    assert command_ended(trial, log) - trial.arm_clock == pytest.approx(0.8, abs=0.02)


def test_a_wild_policy_is_held_to_the_limits_until_the_object_leaves_the_workspace(push, cell):
    setup = replace(LOW_START, pose=(0.74, 0.0, math.pi / 2), tip=(0.6, 0.0, 0.045))
    trial, log, _ = push(setup, scripted(lambda rod: (1e6, 0.0)))
    assert trial.stop == "object_outside"
    assert np.nanmax(log["object_x"][log["stop"] == ""]) <= cell.workspace.outer + 0.03
    assert np.all(np.abs(np.diff(log["command_x"])) <= cell.limits.speed * np.diff(log["t"]) + 2e-6)
    assert np.abs(log["pusher_z"] - cell.pushing_height).max() < 0.003


def test_an_object_that_is_moved_under_the_rod_stops_the_descent(push, simulated, tblock, tmp_path, whole_log):
    arm, simulator = simulated
    arm.use_object(tblock)
    moved = []

    def nudge(status):
        if status.phase == "descending" and not moved:
            moved.append(simulator.stage(replace(LOW_START, pose=(0.5, 0.215, 0.0), tip=simulator.truth().tip)))

    trial, log, truth = push(STAGING, show=nudge)
    assert (trial.stop, len(log["t"])) == ("object_moved", 0)
    assert truth.tip[2] > 0.07
    approach = whole_log(DeploymentFolder(tmp_path).approach_log(1))
    assert (approach["stop"][0], approach["stop"][-1]) == ("", "object_moved")
    assert approach["pusher_z"][-1] == pytest.approx(truth.tip[2], abs=0.003)


@pytest.mark.long
def test_the_approach_lifts_the_rod_out_and_lands_it_without_touching_the_object(push, simulated, tblock):
    arm, simulator = simulated
    arm.use_object(tblock)
    tips = []
    in_the_corner = replace(LOW_START, tip=(0.54, 0.235, 0.003))
    trial, _, truth = push(in_the_corner, show=lambda status: tips.append(simulator.truth().tip), seconds=0.01)
    tips = np.array(tips)
    off_both_ends = np.minimum(*(np.linalg.norm(tips[:, :2] - tips[end, :2], axis=1) for end in (0, -1))) > 0.01
    assert trial.stop == "time_limit"
    assert off_both_ends.any()
    assert tips[off_both_ends, 2].min() > 0.07
    assert pose_error(truth.pose, LOW_START.pose) == pytest.approx((0, 0), abs=2e-4)


@pytest.mark.long
def test_a_trial_ends_after_two_seconds_within_its_own_tight_tolerance(push):
    loose = Tolerances(success=(0.08, 0.6), tight=(0.06, 0.5))
    trial, _, _ = push(policy=heading(0.0, 0.0), goal=(0.55, 0.2, 0.4), tolerances=loose)
    assert (trial.stop, trial.success, trial.tight, trial.true_com) == ("settled", True, True, None)
    assert trial.duration == pytest.approx(2.0, abs=0.02)
    assert not trial.has_scraped


def test_success_is_judged_by_the_trials_own_tolerances_and_the_force_at_rest_is_taken_off(push):
    tolerances = Tolerances(success=(0.006, 0.1), tight=(0.003, 0.05))
    setup = replace(LOW_START, flaws=Flaws(extra_mass=-0.5))
    trial, log, _ = push(setup, heading(0.0, 0.0), seconds=0.05, goal=(0.5085, 0.2, 0.0), tolerances=tolerances)
    assert (trial.success, trial.time, trial.tight) == (False, None, False)
    assert log["force"].max() < 0.5


def test_the_pusher_lands_beside_the_true_object_if_the_run_corrects_the_tracker(push, tblock):
    flaws = Flaws(offset_y=-0.02)
    trial, log, _ = push(replace(LOW_START, flaws=flaws), heading(0.0, 0.0), seconds=0.01, correction=flaws.offset)
    bar = LOW_START.pose[1] + max(y for _, y in tblock.outline)
    assert trial.start == pytest.approx((0.5, 0.18, 0.0), abs=0.015)
    assert log["pusher_y"][0] - bar == pytest.approx(0.01 + 0.03, abs=0.004)  # the rod's radius, and the landing gap


@pytest.mark.long
def test_a_policy_that_hangs_stops_the_arm_within_200_ms(push, simulated, tmp_path):
    def hang(status):
        """Give no answer until the arm's process has recorded a stop, or for a minute at most."""
        for _ in range(300):
            if status.time < 0.4 or DeploymentFolder(tmp_path).trials()[0].stop != "unfinished":
                return
            with suppress(subprocess.TimeoutExpired):
                simulated[0].process.wait(0.2)

    trial, log, _ = push(policy=heading(-0.04, 0.0), show=hang)
    assert trial.stop == "policy_stalled"
    assert 0.4 < command_ended(trial, log) - trial.arm_clock <= 0.6


def test_a_full_disk_stops_the_arm_and_leaves_whole_rows(push, simulated):
    process = simulated[0].process
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(status):
        if status.phase == "pushing":
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8000, unlimited[1]))

    try:
        trial, log, truth = push(show=fill_disk)
    finally:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, unlimited)
    assert trial.stop == "log_error"
    assert truth.moved_at - (trial.arm_clock + log["t"][-1]) <= 0.3


@pytest.mark.long
def test_a_dead_pose_in_fresh_frames_stops_the_rod_inside_the_object(push):
    trial, log, _ = push(replace(LOW_START, fault="stuck"), seconds=8.0)
    assert trial.stop == "rod_in_object"
    assert np.hypot(np.diff(log["pusher_x"]), np.diff(log["pusher_y"])).sum() < 0.25


@pytest.mark.long
def test_a_late_pose_is_not_taken_for_a_dead_one(push):
    trial, _, _ = push(replace(LOW_START, pose_latency=0.3), seconds=3.0)
    assert trial.stop == "time_limit"


@pytest.mark.long
@pytest.mark.parametrize(
    ("flaws", "has_scraped"),
    [
        ({}, False),
        ({"table_rise": 0.003}, True),
        ({"extra_mass": 0.58, "joint_friction": 0.5}, True),
        ({"table_slope_y": 0.02}, True),
    ],
)
def test_a_tip_on_the_table_is_noticed(push, flaws, has_scraped):
    trial, _, _ = push(replace(LOW_START, flaws=Flaws(**flaws)))
    may_stop = "table_slope_y" in flaws  # the tip is 4 mm in, so the arm stops if the rod leaves the object for 0.3 s
    assert trial.has_scraped == has_scraped
    assert trial.stop == "time_limit" or (may_stop and trial.stop == "scraping")


@pytest.mark.parametrize(
    ("flaws", "has_scraped", "seconds"),
    [pytest.param({}, False, 1.2, marks=pytest.mark.long), ({"table_rise": 0.004}, True, 0.6)],
    ids=["level", "raised"],
)
def test_a_bias_in_the_force_neither_passes_for_scraping_nor_hides_it(push, flaws, has_scraped, seconds):
    setup = replace(LOW_START, flaws=Flaws(force_bias=2.0, **flaws))
    trial, _, _ = push(setup, heading(-0.04, 0.0), seconds=seconds)
    assert trial.has_scraped == has_scraped


@pytest.mark.long
def test_a_tip_that_runs_up_a_sloping_table_clear_of_the_object_stops_the_arm(push):
    uphill = scripted(lambda rod: (rod[0], rod[1] + 0.04))
    trial, _, _ = push(replace(LOW_START, flaws=Flaws(table_slope_y=0.015)), uphill)
    assert (trial.stop, trial.has_scraped) == ("scraping", True)


def may_take_realtime_priority():
    with ThreadPoolExecutor() as pool:
        return pool.submit(os.sched_setscheduler, 0, os.SCHED_FIFO, os.sched_param(1)).exception() is None


@pytest.mark.skipif(not may_take_realtime_priority(), reason="this user may not run real-time threads")
def test_no_thread_of_a_rehearsal_runs_at_real_time_priority(push, simulated):
    threads = Path(f"/proc/{simulated[0].process.pid}/task")
    policies = set()

    def note_policies(status):
        policies.update(os.sched_getscheduler(int(thread.name)) for thread in threads.iterdir())

    push(policy=heading(0.0, 0.0), show=note_policies, seconds=0.01)
    assert policies == {os.sched_getscheduler(0)}


@pytest.mark.parametrize(
    ("number", "complaint"),
    [(signal.SIGSTOP, "process hung"), pytest.param(signal.SIGKILL, "process ended", marks=pytest.mark.long)],
)
def test_an_attempt_is_counted_even_if_the_arms_process_dies_or_hangs(
    connect, controller, tmp_path, whole_log, monkeypatch, number, complaint
):
    def disable(status):
        if status.time > 0.1:
            monkeypatch.setattr(
                "phys2real.hardware.arm_client.SILENT_SECONDS", 0.2 if number == signal.SIGSTOP else None
            )
            arm.process.send_signal(number)

    with connect() as (arm, simulator):
        simulator.stage(LOW_START)
        arm.preflight(0.4)
        with pytest.raises(Phys2RealError, match=complaint):
            arm.push(RunTrial(DeploymentFolder(tmp_path), 1, (GOAL,), 4.0, 0.4, TOLERANCES), controller, disable)
    assert arm.process.returncode == -signal.SIGKILL
    assert outcome_row(DeploymentFolder(tmp_path).trials()[0])[-1] == "-"
    assert whole_log(DeploymentFolder(tmp_path).log(1))["t"][-1] >= 0.08
    assert summarise(DeploymentFolder(tmp_path).trials())["stops"] == {"unfinished": 1}
