"""From one trial to the next in the simulated cell: arming, recovering, and what ends a deployment."""

import io
import math
import resource
import sys
from dataclasses import replace

import pytest
from short_trial import GOAL, LOW_START, PRIOR, TOLERANCES

from phys2real import Belief, Controller, InputError, Phys2RealError
from phys2real.hardware.arm_client import next_target
from phys2real.hardware.messages import RunTrial
from phys2real.hardware.records import Deployment, DeploymentFolder
from phys2real.hardware.report import summarise
from phys2real.hardware.session import DeploySession
from phys2real.hardware.simulated_cell.setups import true_calibration

pytestmark = pytest.mark.slow


@pytest.fixture
def make_session(simulated, controller, cell, tmp_path):
    def make(controller=controller, seconds=0.6, **settings):
        obj = controller.run.obj
        names = {"run": "r", "policy": "p", "object": "<b>T</b>", "method": "fused", "prior_source": "", "seed": 0}
        trial = {"prior": PRIOR, "goal": GOAL, "seconds": seconds, "period": 0.4, "outline": obj.outline}
        calibration = true_calibration(cell, obj)
        deployment = Deployment(**names, **trial, **settings, simulated=True, cell=cell, calibration=calibration)
        return DeploySession(
            simulated[0], controller, deployment, DeploymentFolder(tmp_path / "out"), saves_beliefs=True
        )

    return make


@pytest.fixture
def session(make_session):
    return make_session()


def test_with_keep_learning_a_trial_starts_from_the_last_ones_belief(simulated, make_session, tmp_path, whole_log):
    session = make_session(Controller.load("tblock", PRIOR), seconds=1.7, keep_learning=True)
    session.rehearse(simulated[1], [LOW_START, replace(LOW_START, fault="silence")])
    learned = session.outcomes[1].com.mean[1]
    assert abs(learned - PRIOR.mean[1]) > 1e-5
    assert whole_log(tmp_path / "out/trial-002.csv")["prior_y"][-1] == pytest.approx(learned, abs=1e-6)


def test_a_record_that_cannot_be_written_still_gives_its_outcome(simulated, session, tmp_path, capsys, monkeypatch):
    arm, simulator = simulated
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(view, status):
        if status.phase == "pushing":
            resource.prlimit(arm.process.pid, resource.RLIMIT_FSIZE, (1, unlimited[1]))

    monkeypatch.setattr("phys2real.hardware.session.TerminalView.show", fill_disk)
    try:
        with pytest.raises(Phys2RealError, match="Free some disk space"):
            session.rehearse(simulator, [LOW_START, LOW_START])
    finally:
        resource.prlimit(arm.process.pid, resource.RLIMIT_FSIZE, unlimited)
    assert "Trial 1 stopped because the log could not be written (log_error)" in capsys.readouterr().err
    assert [trial.stop for trial in DeploymentFolder(tmp_path / "out").trials()] == ["log_error"]


def test_a_pressed_stop_button_is_to_be_released_before_leaving(simulated, session, monkeypatch, capsys):
    arm, simulator = simulated
    simulator.stage(replace(LOW_START, fault="button"))
    monkeypatch.setattr("sys.stdin", io.StringIO("move\n\n"))
    session.with_operator(trials=1)
    assert "Release the stop button" in capsys.readouterr().err
    arm.recover()


def test_a_pipe_arms_the_arm_only_once(simulated, make_session, tmp_path, monkeypatch):
    simulated[1].stage(LOW_START)
    monkeypatch.setattr("sys.stdin", io.StringIO(9 * "move\n"))
    make_session(seconds=0.01).with_operator(trials=2)
    assert [trial.interventions for trial in DeploymentFolder(tmp_path / "out").trials()] == [()]


def test_a_rehearsal_says_when_its_fault_never_came(simulated, make_session, capsys):
    make_session(seconds=0.01).rehearse(simulated[1], [replace(LOW_START, fault="force")])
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
def test_a_method_that_fails_ends_the_deployment(
    simulated, session, controller, tmp_path, monkeypatch, step, complaint
):
    monkeypatch.setattr(controller, "step", step)
    with pytest.raises(Phys2RealError, match=complaint) as raised:
        session.rehearse(simulated[1], [LOW_START, LOW_START])
    (trial,) = DeploymentFolder(tmp_path / "out").trials()
    assert (trial.stop, trial.detail) == ("policy_error", str(raised.value))
    assert not isinstance(raised.value, InputError)


def test_a_rehearsal_may_end_with_a_reflex_but_never_goes_on_from_one(simulated, session):
    arm, simulator = simulated
    session.rehearse(simulator, [replace(LOW_START, fault="reflex")])
    with pytest.raises(Phys2RealError, match="stopped itself"):
        session.rehearse(simulator, [LOW_START])
    arm.recover()


def test_after_a_reflex_only_the_operator_lets_the_arm_move_again(
    simulated, session, controller, tmp_path, monkeypatch
):
    arm, simulator = simulated
    folder = DeploymentFolder(tmp_path / "out")
    monkeypatch.setattr("phys2real.hardware.session.at_terminal", lambda: True)
    simulator.stage(replace(LOW_START, fault="reflex"))
    motions = simulator.truth().motions

    def answer(*lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        session.with_operator(trials=2)
        return simulator.truth().motions - motions

    assert answer("", "y", "move", "No", "move", "move", "move", "yes", "end") == 1
    assert (
        arm.push(RunTrial(DeploymentFolder(tmp_path), 1, (GOAL,), 1.0, 0.4, TOLERANCES), controller, print).stop
        == "reflex"
    )
    assert simulator.truth().motions - motions == 1
    assert answer("recover") == 1
    simulator.stage(LOW_START)
    assert answer("MOVE", "end", "y", "held a cable") == 2

    assert [trial.interventions for trial in folder.trials()] == [("cleared the reflex",), ("held a cable",)]
    summary = summarise(folder.trials())
    assert (summary["attempts"], summary["interventions"]) == (2, 2)
    assert summary["stops"] == {"reflex": 1, "time_limit": 1}
