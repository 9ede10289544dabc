import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from phys2real import Belief, Controller
from phys2real.cli.main import main
from phys2real.engines.planar import PlanarEnv
from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.protocol import standard_trials
from phys2real.evaluation.statistics import final_errors, paired_ratio, summarise
from phys2real.evaluation.trials import Trace, run_trials
from phys2real.intervals import wilson
from phys2real.methods.batch import METHODS, BatchController
from phys2real.methods.cases import GOAL, choose_cases
from phys2real.reports.evaluation import write_report
from phys2real.runs.run import Run


@pytest.mark.parametrize(
    ("successes", "trials", "interval"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0.0, 0.1611)), (29, 29, (0.8830, 1.0))]
)
def test_wilson_intervals_match_newcombes_examples(successes, trials, interval):
    assert wilson(successes, trials) == pytest.approx(interval, abs=1e-4)


def test_figures_of_trials_whose_outcome_is_known():
    """One arrives and stays; one passes through the goal; one stops 2 cm short; one never moves."""
    along = torch.linspace(0.24, 0.0, 13)
    pose = torch.zeros(4, 13, 3)
    pose[..., 0] = torch.stack([along, along - 0.1, along.clamp(min=0.02), torch.full((13,), 0.24)])
    belief = torch.tensor([[0.0, 0.09], [0.01, 0.01]]).repeat(4, 13, 1, 1)
    belief[:, 10, 0, 1] = torch.tensor([0.01, -0.01, 0.05, 0.5])  # only the tenth contact counts
    trace = Trace(
        pose,
        pose[..., :2],
        belief,
        belief,
        torch.tensor([[0.9], [0.1], [0.1], [0.85]]),
        com=torch.zeros(4, 2),
        goal=torch.zeros(4, 3),
    )

    result = summarise("case", "fused", trace, period=0.5)
    assert (result.successes, result.tight_successes, result.com_episodes) == (2, 1, 3)
    assert result.time == pytest.approx((5.5 + 3.0 + 5.5 + 6.0) / 4)
    assert result.position_error == pytest.approx((0.1 + 0.02 + 0.24) / 4)
    assert result.com_error == pytest.approx(0.03)
    assert result.com_coverage == pytest.approx((1.0, 2 / 3))
    assert (*result.final_com_error, *result.final_com_coverage) == pytest.approx((0, 0.09, 1, 0))
    assert result.contradictions == 2


def test_the_paired_interval_of_a_ratio_covers_it_95_times_in_100():
    random = np.random.default_rng(0)
    shared = random.gamma(4, 3, (2000, 200))
    found = [paired_ratio(0.9 * each + random.normal(size=200), each + random.normal(size=200)) for each in shared]
    assert np.mean([lower < 0.9 < upper for _, lower, upper in found]) == pytest.approx(0.95, abs=0.015)
    assert max(upper - lower for _, lower, upper in found) < 0.05  # unpaired, it would be 0.18 wide


def test_standard_trials_turn_by_45_degrees_and_cases_differ_only_in_the_com():
    run = Run.open("tblock")
    trials = standard_trials(run, choose_cases(run.obj), episodes=8, seed=0)
    assert trials.start[:8, 2].rad2deg().tolist() == pytest.approx(range(0, 360, 45), abs=1e-3)
    assert trials.com[[0, 8], 1].tolist() == pytest.approx([0.061, -0.007])
    assert torch.equal(trials.rod_start[:8], trials.rod_start[8:])
    assert torch.equal(trials.rod_friction[:8], trials.rod_friction[8:])


def traces(run, cases, methods, episodes, steps):
    options = {"engine": "planar", "episodes": episodes, "steps": steps, "seed": 11, "device": "cpu"}
    return {(case.name, method): trace for case, method, trace in run_trials(run, cases, methods, **options)}


def test_methods_meet_the_same_starts_and_noise():
    """Given the truth as its prior, `vlm` is `privileged`, so their trials must be the same to the last bit."""
    run = Run.open("tblock")
    cases = choose_cases(run.obj, ["top"], Belief((0.0, 0.061), (0.01, 0.01)))
    found = traces(run, cases, ["privileged", "dr", "vlm"], episodes=4, steps=20)
    assert torch.equal(found["top", "privileged"].pose, found["top", "vlm"].pose)
    assert torch.equal(found["top", "privileged"].rod[:, 0], found["top", "dr"].rod[:, 0])
    assert not torch.equal(found["top", "privileged"].pose, found["top", "dr"].pose)


@pytest.mark.parametrize(("method", "tolerance"), [("fused", 1e-4), ("filter", 4e-3)])  # rounding may change a redraw
def test_a_trials_beliefs_are_those_that_controller_gives(monkeypatch, method, tolerance):
    run, seen, step = Run.open("tblock"), [], BatchController.step
    (case,) = choose_cases(run.obj, ["top"])
    with monkeypatch.context() as patch:
        patch.setattr(BatchController, "step", lambda self, *pose: seen.append(pose) or step(self, *pose))
        trace = traces(run, [case], [method], episodes=40, steps=30)["top", method]

    controller = Controller(run, case.prior, method)
    controller.reset(GOAL)
    for (pose, rod), belief in zip(seen, trace.belief[35], strict=True):
        controller.step(pose[35], rod[35])
        assert torch.allclose(torch.tensor([controller.belief.mean, controller.belief.sigma]), belief, atol=tolerance)


def test_the_shipped_runs_reach_the_goal(obj):
    run = Run.open(obj.name)
    for (name, method), trace in traces(run, choose_cases(obj), ["fused", "filter"], episodes=128, steps=100).items():
        assert summarise(name, method, trace, run.settings.period).success_rate >= 0.95


def test_the_report_is_self_contained_and_keeps_names_as_text(tmp_path):
    run = Run.open("tblock")
    run = replace(run, obj=run.obj.model_copy(update={"name": "<script>alert(1)</script>"}))
    evaluation = Evaluation(run, "planar", choose_cases(run.obj), seconds=4.0, seed=0)
    evaluation.measure(METHODS, episodes=1, device="cpu", on_step=lambda method: None)
    write_report(tmp_path, [evaluation])

    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert [source[:5] for source in re.findall(r'(?:src|href)="([^"]*)"', page)] == ["data:"] * 5
    assert page.count("<animateTransform") == 8
    assert page.count("<tr") == 2 * (1 + 2 * len(METHODS))


def test_a_sweep_changes_each_factor_and_the_filter_survives_a_wrong_prior(tmp_path, capfd):
    options = ["--methods", "dr", "vlm", "filter", "--scenarios", "top", "--episodes", "16", "--seconds", "16"]
    assert main(["eval", "tblock", "--sweep", *options, "--out", str(tmp_path / "out"), "--json"]) == 0
    printed = json.loads(capfd.readouterr().out)
    found = {(at["factor"], at["value"], each["method"]): each for at in printed["sweep"] for each in at["results"]}
    assert len(found) == 12 * 3 and "One factor at a time: top" in (tmp_path / "out/report.html").read_text()

    assert found["prior error", 0.08, "vlm"]["final_com_error"] == pytest.approx((0, 0.08), abs=1e-6)
    assert found["prior error", 0.08, "filter"]["final_com_error"][1] < 0.025
    assert found["prior error", 0.08, "filter"]["contradictions"] > 10
    assert found["prior error", 0.08, "dr"]["time"] == printed["results"][0]["time"]  # the same starts
    for factor, easy, hard in (("pose noise", 0.002, 0.008), ("latency", 0.1, 0.3), ("control rate", 2.5, 1.25)):
        assert found[factor, easy, "dr"]["position_error"] < found[factor, hard, "dr"]["position_error"]
    assert found["control rate", 5.0, "filter"]["final_com_error"][1] < 0.015


def test_a_trial_that_the_engine_ends_early_is_a_failure(monkeypatch):
    step, calls = PlanarEnv.step, itertools.count()

    def losing_the_first_object(env, action):
        obs, reward, dones, extras = step(env, action)
        dones[0] = next(calls) == 1
        return obs, reward, dones, extras

    monkeypatch.setattr(PlanarEnv, "step", losing_the_first_object)
    run = Run.open("tblock")
    options = {"engine": "planar", "episodes": 4, "steps": 100, "seed": 0, "device": "cpu"}
    ((*_, trace),) = run_trials(run, choose_cases(run.obj, ["top"]), ["fused"], **options)
    assert (final_errors(trace)[0] < 0.03).tolist() == [False, True, True, True]
