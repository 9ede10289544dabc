"""The sentences and the listing that `eval` and `train` lead with, mostly on outcomes that are made up to be known."""

import csv
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from phys2real.commands.main import main
from phys2real.control.scenarios import choose_scenarios
from phys2real.core.reports import as_svg
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.grid import Experiment, Factor
from phys2real.evaluation.outcomes import Outcome
from phys2real.evaluation.reports.figures import error_cdfs
from phys2real.evaluation.reports.listings import scenario_listings
from phys2real.evaluation.reports.summary import summary_of
from phys2real.evaluation.statistics import TrialKey, differences
from phys2real.runs.run import ConfiguredRun

SUCCESS = Outcome(None, False, False, 10.0, 0.01, 0.1, None, None, None)
FAILURE = replace(SUCCESS, cause="time")
QUICK = ["--scenarios", "top", "--episodes", "2", "--seconds", "1"]


@pytest.fixture(scope="module")
def made():
    """An evaluation in which each method has these outcomes, in every one of `scenarios`."""
    run = ConfiguredRun.open("tblock")
    (top,) = choose_scenarios(run.obj, ["top"])

    def evaluation(scenarios=("top",), engine="planar", label="tblock", study="standard", factor=None, **outcomes):
        named = [replace(top, name=name) for name in scenarios]
        episodes = len(next(iter(outcomes.values())))
        experiment = Experiment({label: run}, list(outcomes), episodes, named, engine, study=study, factor=factor)
        (made,) = experiment.evaluations()
        made.outcomes = {(scenario, method): own for scenario in scenarios for method, own in outcomes.items()}
        return made

    return evaluation


def failing(failures, trials, time=10.0):
    return [replace(each, time=time) for each in [FAILURE] * failures + [SUCCESS] * (trials - failures)]


def said(*evaluations):
    return summary_of(Findings(evaluations)).text


@pytest.mark.parametrize(
    ("lost", "trials", "verdict"),
    [
        # Six trials that all go one way have a two-sided chance of 2 / 2**6 = 3.1%, and five have 6.3%.
        (6, 20, "The method dr succeeded less often than filter."),
        (5, 20, "There are too few trials to tell whether the methods differ in success."),
        (0, 3, "There are too few trials to tell whether the methods differ."),
        # Wilson's upper bound on 0 of 200 is 1.9%.
        (0, 200, "dr differs from filter by at most 2 percentage points."),
    ],
)
def test_methods_differ_only_beyond_chance_and_are_alike_only_on_enough_trials(made, lost, trials, verdict):
    text = said(made(dr=failing(lost, trials), filter=failing(0, trials)))
    assert text.startswith(f"The method filter succeeded in {trials} of {trials} simulated trials with tblock, ")
    assert f"the method dr in {trials - lost}." in text and verdict in text


def test_equal_counts_on_different_trials_are_not_called_alike(made):
    assert "too few trials" in said(made(dr=failing(30, 100), filter=failing(30, 100)[::-1]))


def test_scenarios_that_share_their_starts_are_no_more_evidence(made):
    text = said(made(("a", "b", "c"), dr=failing(3, 20), filter=failing(0, 20)))
    assert "60 of 60" in text and "too few trials to tell" in text


def test_a_count_that_several_methods_share_is_said_to_be_of_each(made):
    text = said(made(filter=failing(0, 20), dr=failing(0, 20), vlm=failing(0, 20)))
    assert "each of the 2 other methods in 20." in text and "none differs from filter" in text


@pytest.mark.parametrize("trials", [8, 800])
def test_methods_that_mostly_run_out_of_time_are_not_called_alike_in_time(made, trials):
    text = said(made(filter=failing(trials - 1, trials, 40.0), dr=failing(trials - 1, trials, 40.0)))
    assert "time to the goal" not in text and ("Most trials failed" in text) == (trials == 800)


def test_the_legend_says_how_the_trials_divide_into_scenarios_and_what_the_worst_is(made):
    listing = summary_of(Findings([made(("top", "bottom"), filter=failing(2, 6))])).listing
    assert listing.rows[0][1] == "8/12" and "6 trials in each of the scenarios top and bottom" in listing.legend
    assert "Worst scenario" in listing.columns and "Worst scenario: " in listing.legend


def test_a_scenario_says_why_its_times_have_another_reference_and_names_no_ensemble_that_did_not_run(made):
    evaluation = made(filter=failing(0, 6), dr=failing(0, 6))
    measured = {"time_against": {"dr": (0.9, 0.8, 1.0)}, "final_com_error": (0.01, 0.01)}
    evaluation.results[0] = evaluation.results[0].model_copy(update=measured)
    _, time, estimate = scenario_listings(evaluation, evaluation.experiment.scenarios[0])
    assert "the baseline, dr," in time.legend and "compares with filter" in time.legend
    assert "Coverage" in estimate.legend and "ensemble" not in estimate.legend


def test_each_difference_is_named_in_its_direction(made):
    outcomes = {"dr": failing(20, 99, 12.0), "vlm": failing(10, 99, 10.2), "privileged": failing(0, 99, 9.0)}
    summary = summary_of(Findings([made(filter=failing(10, 99), **outcomes)]))
    assert "The method dr succeeded less often than filter, and the method privileged succeeded more" in summary.text
    assert "The method dr took 20% more time than filter, and the method privileged took 10% less" in summary.text
    verdicts = ["", "fails more, 20% more time", "no clear difference", "succeeds more, 10% less time"]
    assert [row[-1] for row in summary.listing.rows] == verdicts


def test_six_equal_methods_seldom_seem_to_differ():
    """Without the correction for five comparisons, this is about 1 in 5."""
    random = np.random.default_rng(0)

    def trials():
        times = random.normal(10, 3, 30)
        return {TrialKey("", "top", 0, n): replace(SUCCESS, time=time) for n, time in enumerate(times)}

    found = [differences(trials(), {name: trials() for name in "abcde"}).values() for _ in range(60)]
    assert np.mean([any(each.time_change for each in five) for five in found]) < 0.1


def test_runs_the_franka_the_sweep_and_the_suite_each_get_their_sentence_and_listing(made):
    runs = Findings([made(label="old", vlm=failing(9, 20)), made(label="new", vlm=failing(0, 20))])
    assert "The run new succeeded more often than old." in summary_of(runs).text
    assert [row[:2] for row in summary_of(runs).listing.rows] == [("old", "11/20"), ("new", "20/20")]

    planar = made(filter=failing(0, 20))
    assert "in Isaac Lab, filter succeeded in 3 of 4" in said(planar, made(engine="isaaclab", filter=failing(1, 4)))

    sweep = [
        made(study="sweep", factor=Factor("latency", "ms", [lost / 20]), filter=failing(lost, 20)) for lost in (2, 6, 4)
    ]
    assert "did worst at latency 300 ms, with 14 of 20." in said(planar, *sweep)

    hammer = made(("hammer",), study="suite", dr=failing(2, 8), vlm=failing(1, 8))
    suite = summary_of(Findings([hammer, made(("gates",), study="suite", dr=failing(0, 8))]))
    assert "dr succeeded in 14 of 16 simulated trials of the suite, and the method vlm in 7 of 8." in suite.text
    assert suite.listing.rows == [("hammer", "6", "7"), ("gates", "8", "n/a")]


def test_a_fine_tuned_run_is_held_against_its_parent_and_a_regression_is_named(made):
    measured = [made(filter=failing(1, 20))]
    for world, old_failures, new_failures in (("twin", 12, 1), ("twin, logged failures", 3, 1), ("default", 0, 8)):
        old = made((world,), study="comparison", filter=failing(old_failures, 20))
        measured += [old, replace(old, label="new run", outcomes={(world, "filter"): failing(new_failures, 20)})]
    summary = summary_of(Findings(measured))
    assert "In the twin, the new run succeeded in 19 of 20 and the old run in 8: an improvement." in summary.text
    assert "old run in 17: no clear change in success." in summary.text
    assert summary.text.endswith("12 of 20 and the old run in 20: a regression.")
    assert (summary.listing.rows[-1][-1], summary.listing.legend) == ("REGRESSION", "")


@pytest.mark.parametrize("worst", [0.02, 0.05, 0.45, 30.0])
def test_the_plot_of_final_errors_reaches_every_failure(made, worst):
    evaluation = made(dr=[SUCCESS, replace(FAILURE, position_error=worst, yaw_error=3.0)])
    figure = error_cdfs(evaluation, evaluation.experiment.scenarios[0])
    as_svg(figure)
    for axes, error in zip(figure.axes, (100 * worst, np.degrees(3.0)), strict=True):
        x, share = axes.lines[0].get_data()
        assert error < axes.get_xlim()[1] < 2 * error
        assert np.interp([0.95 * error, axes.get_xlim()[1]], x, share).tolist() == [50, 100]


def test_eval_prints_its_answer_and_one_listing_and_keeps_the_rest_in_its_files(capfd, tmp_path):
    assert main(["eval", "tblock", "--methods", "vlm", "dr", *QUICK, "--out", str(tmp_path / "out")]) == 0
    printed = capfd.readouterr().out
    stored = json.loads((tmp_path / "out/results.json").read_text())
    assert printed.startswith("The method vlm succeeded in 0 of 2 simulated trials with tblock")
    assert printed.splitlines()[0] == stored["summary"] and len(printed.splitlines()) < 12
    assert len(re.findall(r"^Method ", printed, re.M)) == 1
    assert not re.search(r"\b(Cover|Against|Prior rejected)\b", printed + (tmp_path / "out/report.html").read_text())
    assert stored["evaluations"][0]["results"][0]["final_com_coverage"] is not None


def test_control_characters_in_names_reach_no_file_and_no_terminal(capfd, run_copy, tmp_path):
    name = "\n=a\x1b[2J\x07\x00\r\x9b\u2028b"
    described = run_copy / "object/object.json"
    described.write_text(json.dumps(json.loads(described.read_text()) | {"name": name}))
    run = shutil.move(run_copy, tmp_path / "run\x1b]0;x\x07")
    out = tmp_path / "out\x1b[2J"
    assert main(["eval", str(run), "--methods", "dr", *QUICK, "--out", str(out)]) == 0

    trials = (out / "trials.csv").read_bytes().decode()
    for text in (*capfd.readouterr(), trials, (out / "report.html").read_bytes().decode()):
        assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", text)
    rows = list(csv.DictReader(trials.splitlines()))
    assert len(rows) == 2 and all(re.fullmatch(r"' =a.\[2J.{4} b", row["object"]) for row in rows)


def test_accidents_are_counted_in_the_summary(made):
    outcomes = [replace(SUCCESS, cause=cause) for cause in ("toppled", "toppled", "fell", None)]
    text = said(made(engine="mujoco", filter=outcomes))
    assert text.endswith("in MuJoCo. The object toppled in 2 trials and fell off the table in 1 trial.")
