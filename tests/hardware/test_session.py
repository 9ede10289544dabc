"""From one trial to the next in the simulated cell: arming, recovering, and what ends a deployment."""

import io
import math
import resource
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
from short_trial import GOAL, LOW_START, PRIOR, TOLERANCES

from phys2real import Belief, Controller, InputError, Phys2RealError
from phys2real.hardware.arm_client import next_target
from phys2real.hardware.deployment import carry_out
from phys2real.hardware.deployment_options import DeploymentOptions
from phys2real.hardware.deployment_plan import plan_deployment
from phys2real.hardware.messages import RunTrial
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.report import summarise

pytestmark = pytest.mark.slow


@pytest.fixture
def deploy(simulated, tmp_path, monkeypatch):
    """Deploys on the shared cell, with a trial for each setup. With `answers`, it is taken for a real arm."""
    arm, simulator = simulated

    def run(*setups, answers=None, out="out", **options):
        options = {"prior": PRIOR, "method": "fused", "seconds": 0.6, "trials": len(setups)} | options
        plan = replace(plan_deployment(DeploymentOptions("tblock", "sim", **options)), setups=list(setups))
        cell = arm, simulator if answers is None else None
        monkeypatch.setattr("phys2real.hardware.robot.connect_cell", lambda *arguments: nullcontext(cell))
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in answers or ())))
        return carry_out(plan, tmp_path / out).trials

    return run


def test_with_keep_learning_a_trial_starts_from_the_last_ones_belief(deploy, tmp_path, whole_log):
    first, _ = deploy(LOW_START, replace(LOW_START, fault="silence"), method="filter", seconds=1.7, keep_learning=True)
    learned = first.com.mean[1]
    assert abs(learned - PRIOR.mean[1]) > 1e-5
    assert whole_log(tmp_path / "out/trial-002.csv")["prior_y"][-1] == pytest.approx(learned, abs=1e-6)


def test_a_record_that_cannot_be_written_still_gives_its_outcome(simulated, deploy, tmp_path, capsys, monkeypatch):
    arm, _ = simulated
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(view, status):
        if status.phase == "pushing":
            resource.prlimit(arm.process.pid, resource.RLIMIT_FSIZE, (1, unlimited[1]))

    monkeypatch.setattr("phys2real.hardware.session.TerminalView.show", fill_disk)
    try:
        with pytest.raises(Phys2RealError, match="Free some disk space"):
            deploy(LOW_START, LOW_START)
    finally:
        resource.prlimit(arm.process.pid, resource.RLIMIT_FSIZE, unlimited)
    assert "Trial 1 stopped because the log could not be written (log_error)" in capsys.readouterr().err
    assert [trial.stop for trial in DeploymentFolder(tmp_path / "out").trials()] == ["log_error"]


def test_a_pressed_stop_button_is_to_be_released_before_leaving(simulated, deploy, capsys):
    arm, simulator = simulated
    simulator.stage(replace(LOW_START, fault="button"))
    deploy(LOW_START, answers=["move", ""])
    assert "Release the stop button" in capsys.readouterr().err
    arm.recover()


def test_a_pipe_arms_the_arm_only_once(simulated, deploy):
    simulated[1].stage(LOW_START)
    trials = deploy(LOW_START, LOW_START, answers=9 * ["move"], seconds=0.01)
    assert [trial.interventions for trial in trials] == [()]


def test_a_rehearsal_says_when_its_fault_never_came(deploy, capsys):
    deploy(replace(LOW_START, fault="force"), seconds=0.01, fault="force")
    assert "before its fault was due" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (lambda pose, rod, between: sys.exit(3), "test_session.py, line .*SystemExit: 3"),
        (lambda pose, rod, between: None, "TypeError"),
        (lambda pose, rod, between: Belief((0, 0), (0, 0)), "sigma must be above zero"),
    ],
)
def test_whatever_a_method_raises_is_a_failure_and_no_bad_input(controller, monkeypatch, step, complaint):
    monkeypatch.setattr(controller, "step", step)
    with pytest.raises(Phys2RealError, match=complaint) as raised:
        next_target(controller, GOAL, (0.5, 0.0))
    assert not isinstance(raised.value, InputError)


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (lambda pose, rod, between: sys.exit(3), "SystemExit: 3"),
        pytest.param(lambda pose, rod, between: (math.nan, 0.0), "nan", marks=pytest.mark.long),
    ],
)
def test_a_method_that_fails_ends_the_deployment(deploy, tmp_path, monkeypatch, step, complaint):
    monkeypatch.setattr(Controller, "step", staticmethod(step))
    with pytest.raises(Phys2RealError, match=complaint) as raised:
        deploy(LOW_START, LOW_START)
    (trial,) = DeploymentFolder(tmp_path / "out").trials()
    assert (trial.stop, trial.detail) == ("policy_error", str(raised.value))
    assert not isinstance(raised.value, InputError)


def test_a_rehearsal_may_end_with_a_reflex_but_never_goes_on_from_one(simulated, deploy):
    deploy(replace(LOW_START, fault="reflex"))
    with pytest.raises(Phys2RealError, match="stopped itself"):
        deploy(LOW_START, out="next")
    simulated[0].recover()


def test_after_a_reflex_only_the_operator_lets_the_arm_move_again(simulated, deploy, controller, tmp_path, monkeypatch):
    arm, simulator = simulated
    monkeypatch.setattr("phys2real.hardware.arming.at_terminal", lambda: True)
    simulator.stage(replace(LOW_START, fault="reflex"))
    before = simulator.truth().motions

    (stopped,) = deploy(LOW_START, LOW_START, answers=["", "y", "move", "No", "move", "move", "move", "yes", "end"])
    request = RunTrial(DeploymentFolder(tmp_path), 1, (GOAL,), 1.0, 0.4, TOLERANCES)
    assert stopped.stop == arm.push(request, controller, print).stop == "reflex"
    with pytest.raises(InputError, match="not armed"):
        deploy(LOW_START, answers=["recover"], out="recovered")
    assert simulator.truth().motions - before == 1

    simulator.stage(replace(LOW_START, fault="reflex"))
    answers = ["MOVE", "y", "held a cable", "move", "recover", "end"]
    (helped,) = deploy(LOW_START, LOW_START, answers=answers, out="helped")
    assert simulator.truth().motions - before == 2
    assert helped.interventions == ("held a cable", "cleared the reflex")
    summary = summarise(DeploymentFolder(tmp_path / "helped").trials())
    assert (summary["attempts"], summary["interventions"], summary["stops"]) == (1, 2, {"reflex": 1})
