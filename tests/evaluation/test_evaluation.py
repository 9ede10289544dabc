import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import phys2real
from phys2real import Belief, Controller
from phys2real.commands.main import main
from phys2real.control.registry import BUILT_IN_METHODS
from phys2real.control.scenarios import choose_scenarios
from phys2real.core.episode import Ending, Episode
from phys2real.core.logs.reading import read_log
from phys2real.core.reports import wilson
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.grid import evaluate_run
from phys2real.evaluation.options import EvaluationOptions
from phys2real.evaluation.outcomes import judge
from phys2real.evaluation.planning import plan_evaluation
from phys2real.evaluation.reports.folder import write_report
from phys2real.evaluation.statistics import paired_ratio, summarise
from phys2real.evaluation.trials import standard_trials
from phys2real.runs.run import ConfiguredRun


def trials_in(folder):
    return list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))


@pytest.mark.parametrize(
    ("successes", "trials", "interval"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0.0, 0.1611)), (29, 29, (0.8830, 1.0))]
)
def test_wilson_intervals_match_newcombes_examples(successes, trials, interval):
    assert wilson(successes, trials) == pytest.approx(interval, abs=1e-4)


def test_statistics_of_trials_whose_outcome_is_known():
    """One arrives and stays; one passes through the goal; one stops 2 cm short; one never moves."""
    along = np.linspace(0.24, 0.0, 13)
    pose = np.zeros((4, 13, 3))
    pose[..., 0] = [along, along - 0.1, along.clip(min=0.02), np.full(13, 0.24)]
    belief = np.tile([[0.0, 0.09], [0.01, 0.01]], (4, 13, 1, 1))
    belief[:, 10, 0, 1] = [0.01, -0.01, 0.05, 0.5]  # only the tenth contact counts
    known = {"t": 0.5 * np.arange(13), "goal": (0, 0, 0), "stop": Ending(6.0, "time_limit"), "true_com": np.zeros(2)}
    episodes = [
        Episode(pose=true + 1, rod=true[:, :2], true_pose=true, belief=told, doubt=np.full(13, doubt), **known)
        for true, told, doubt in zip(pose, belief, (0.9, 0.1, 0.1, 0.85), strict=True)
    ]

    result = summarise("scenario", "fused", [judge(episode, ConfiguredRun.open("tblock"), 6.0) for episode in episodes])
    assert result.failures == {"time": 2}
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


def test_standard_trials_turn_by_45_degrees_and_scenarios_differ_only_in_the_com():
    run = ConfiguredRun.open("tblock")
    trials = standard_trials(run, choose_scenarios(run.obj), episodes=8, seed=0)
    assert trials.start[:8, 2].rad2deg().tolist() == pytest.approx(range(0, 360, 45), abs=1e-3)
    assert trials.com[[0, 8], 1].tolist() == pytest.approx([0.061, -0.007])
    assert torch.equal(trials.rod_start[:8], trials.rod_start[8:])
    assert torch.equal(trials.rod_friction[:8], trials.rod_friction[8:])


def test_methods_meet_the_same_starts_and_noise(simulate):
    """Given the truth as its prior, `vlm` is `privileged`, so their trials must be the same."""
    truth = Belief((0.0, float(np.float32(0.061))), (0.01, 0.01))
    privileged, dr, vlm = (simulate(method, 4, 20, prior=truth)[3] for method in ("privileged", "dr", "vlm"))
    assert np.array_equal(privileged.pose, vlm.pose)
    assert np.array_equal(privileged.pose[0], dr.pose[0]) and np.array_equal(privileged.rod[0], dr.rod[0])
    assert not np.array_equal(privileged.pose, dr.pose)


@pytest.mark.parametrize(("method", "tolerance"), [("fused", 1e-4), ("filter", 4e-3)])  # rounding may change a redraw
def test_a_trials_beliefs_are_those_that_controller_gives(simulate, method, tolerance):
    episode, run = simulate(method, episodes=6, steps=20)[5], ConfiguredRun.open("tblock")
    controller = Controller(run, choose_scenarios(run.obj, ["top"])[0].prior, method)
    controller.reset(episode.goal)
    for pose, rod, belief in zip(episode.pose, episode.rod, episode.belief, strict=True):
        controller.step(pose, rod)
        assert np.array([controller.belief.mean, controller.belief.sigma]) == pytest.approx(belief, abs=tolerance)


@pytest.mark.slow
def test_the_shipped_runs_reach_the_goal(obj):
    evaluation = evaluate_run(ConfiguredRun.open(obj.name), ["fused", "filter"], 32, seconds=25, seed=11)
    assert min(result.success_rate for result in evaluation.results) >= 0.85


def test_the_report_is_self_contained_shows_failures_and_keeps_names_as_text(tmp_path):
    run = ConfiguredRun.open("tblock")
    run = replace(run, pushed=run.obj.model_copy(update={"name": "<script>alert(1)</script>"}))
    scenarios = [replace(scenario, name=f"=1+{index}") for index, scenario in enumerate(choose_scenarios(run.obj))]
    evaluation = evaluate_run(run, BUILT_IN_METHODS, 2, scenarios=scenarios, seconds=0.8)
    write_report(tmp_path, Findings([evaluation]))

    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert [source[:5] for source in re.findall(r'(?:src|href)="([^"]*)"', page)] == ["data:"] * 5
    assert page.count("12 of 12 trials failed. Six are shown.") == 2 and page.count("<svg") == 2 * (1 + 6)
    assert set(re.findall(r"Trial 1 of (\w+) failed \(time\)", page)) == set(BUILT_IN_METHODS)
    assert {trial["scenario"] for trial in trials_in(tmp_path)} == {"'=1+0", "'=1+1"}


def test_a_task_file_decides_the_trial_and_what_counts_and_every_trial_is_saved(tmp_path):
    (task := tmp_path / "task.toml").write_text(
        "[trial]\nstart = [0.55, 0.0, 0.5]\ngoal = [0.55, 0.04, 0.5]\nseconds = 0.4\n"
        "[tolerances]\nsuccess = [0.1, 1.0]\n[randomisation]\nrod_friction = [0.11, 0.11]"
    )
    found = phys2real.evaluate("tblock", task=task, methods="vlm", scenarios="top", episodes=3, out=tmp_path / "out")
    assert (found.results[0].successes, found.results[0].tight_successes, found.results[0].time) == (3, 0, 0)
    assert "within 10 cm and 57.3°" in found.report.read_text()
    saved = [
        [trial[name] for name in ("trial", "cause", "start_yaw", "goal_y", "rod_friction", "com_y")]
        for trial in trials_in(found.folder)
    ]
    assert saved == [[number, "", "0.5", "0.04", "0.11", "0.061"] for number in "123"]


@pytest.mark.slow
def test_recorded_logs_are_those_of_the_trials_and_diagnose_finds_their_latency(capfd, tblock, tmp_path):
    (task := tmp_path / "late.toml").write_text("[randomisation]\npose_latency = [0.25, 0.25]")
    options = {"methods": "vlm", "scenarios": "top", "episodes": 4, "seconds": 12}
    found = phys2real.evaluate("tblock", task=task, record=True, out=tmp_path / "out", **options)
    logs = found.folder / "logs/top-vlm"
    (episode,) = read_log(logs / "trial-0004.csv", tblock.gyration_radius, in_full=True).episodes
    example = found.findings.evaluations[0].episodes["top", "vlm"][3]
    assert episode.pose == pytest.approx(example.pose, abs=1e-6)
    assert (episode.stop, episode.goal) == ((12.0, "time_limit"), (0.5, -0.2, 0.0))

    assert main(["diagnose", "tblock", str(logs), "--out", str(tmp_path / "diagnosis"), "--json"]) == 0
    diagnosis = json.loads(capfd.readouterr().out)
    assert (diagnosis["attempts"], diagnosis["gap"]) == (4, "control")
    assert "pose latency" in diagnosis["cause"]


def test_runs_of_different_presets_meet_the_same_trials():
    (experiment,) = plan_evaluation(EvaluationOptions(("any", "tblock"), episodes=3))
    first, second = (vars(each.trials.conditions) for each in experiment.evaluations())
    assert all(torch.equal(first[field], second[field]) for field in first)


def test_runs_are_paired_on_the_same_trials_and_only_training_seeds_are_pooled(capfd, run_copy, tmp_path):
    info = json.loads((run_copy / "run.json").read_text())
    (run_copy / "run.json").write_text(json.dumps(info | {"seed": 1}))
    slow = shutil.copytree(run_copy, tmp_path / "slow")
    (slow / "run.json").write_text(json.dumps(info | {"seed": 2, "settings": info["settings"] | {"rate": 0.5}}))
    options = ["--methods", "vlm", "--scenarios", "top", "--episodes", "12", "--seconds", "20", "--json"]
    assert main(["eval", "tblock", str(run_copy), str(slow), *options, "--out", str(tmp_path / "out")]) == 0
    found = json.loads(capfd.readouterr().out)

    successes = found["results"][0]["successes"]
    same, slower = found["pairings"]
    assert (same["gained"], same["lost"], same["time"], same["verdict"]) == (0, 0, [1, 1, 1], "no clear change")
    assert (slower["run"], slower["lost"], slower["verdict"]) == (str(slow), successes, "REGRESSION")
    (pooled,) = found["pooled"]
    assert (pooled["seeds"], pooled["episodes"], pooled["successes"]) == ([0, 1], 24, 2 * successes)
    assert pooled["success_interval"] == pytest.approx(wilson(successes, 12))  # the same trials are no more evidence
    frictions = [trial["rod_friction"] for trial in trials_in(tmp_path / "out")]
    assert frictions == frictions[:12] * 3
    assert "Pooled over training seeds" in Path(found["report"]).read_text()
