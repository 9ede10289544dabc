import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from phys2real.commands.main import main
from phys2real.evaluation.findings import EnvelopeCurve
from phys2real.evaluation.grid import Experiment, Factor
from phys2real.evaluation.planning import MAX_ENVELOPE_VALUES
from phys2real.evaluation.reports.listings import envelope_listing
from phys2real.evaluation.robustness import envelope_grid, sweep_grid
from phys2real.evaluation.trials import standard_trials
from phys2real.runs.run import ConfiguredRun


def test_each_experiment_of_the_sweep_changes_one_factor():
    run = ConfiguredRun.open("tblock")
    base = Experiment({"": run}, ["vlm"], 4)
    found = {(each.factor.name, *each.factor.values): each for each in sweep_grid(base)}
    assert len(found) == 12

    wrong = found["prior error", 0.08]
    assert wrong.first_run is run
    assert [abs(scenario.prior.mean[1] - scenario.com[1]) for scenario in wrong.scenarios] == pytest.approx(
        [0.08, 0.08]
    )
    assert found["pose noise", 0.004].first_run.settings.randomisation.position_noise == (0.004, 0.004)
    assert found["latency", 0.2].first_run.settings.randomisation.pose_latency == (0.2, 0.2)
    faster = found["control rate", 5.0].first_run.settings
    assert (faster.rate, faster.rate * faster.max_step) == (5.0, run.settings.rate * run.settings.max_step)


@pytest.mark.parametrize("engine", ["planar", "isaaclab"])
@pytest.mark.parametrize("name", ["tblock", "hammer"])
def test_each_factor_changes_one_thing_inside_and_outside_its_range(name, engine):
    run = ConfiguredRun.open(name)
    for experiment in envelope_grid(Experiment({name: run}, ["vlm"], 8, engine=engine), "vlm", 8):
        factor = experiment.factor
        assert set(factor.trained) < set(factor.values)
        assert len(experiment.scenarios) == len(factor.values) <= MAX_ENVELOPE_VALUES
        usual, varied = (
            standard_trials(run, experiment.scenarios[:1], 8, 0),
            experiment.conditions.rows(slice(-8, None)),
        )
        changed = {column for column, values in vars(usual).items() if not torch.equal(values, getattr(varied, column))}
        assert len(changed - {"rod_start"}) == 1, factor.name


@pytest.mark.parametrize(
    ("successes", "holds", "falls"),
    [
        ((10, 10, 10, 10, 10), (0, 4), "not reached"),
        ((5, 10, 9, 8, 10), (1, 2), "0.00 (5/10), 3.00 (8/10)"),
        ((10, 8, 7, 10, 10), None, "1.00 (8/10)"),
    ],
)
def test_the_envelope_is_the_unbroken_stretch_around_the_trained_range(successes, holds, falls):
    common = {"method": "vlm", "scenario": "top", "episodes": 10}
    results = [SimpleNamespace(successes=count, success_rate=count / 10, **common) for count in successes]
    curve = EnvelopeCurve(Factor("friction", "", range(5), trained=(1, 2)), results)
    assert (curve.holds, envelope_listing([curve]).rows[0][-1]) == (holds, falls)


def test_eval_reports_the_sweep_and_the_envelope(capfd, tmp_path):
    options = ["--methods", "vlm", "--scenarios", "top", "--episodes", "2", "--seconds", "0.8", "--json"]
    assert main(["eval", "tblock", "--sweep", "--envelope", "--out", str(tmp_path), *options]) == 0
    found = json.loads(capfd.readouterr().out)
    assert [set(point) for point in found["sweep"]] == [{"factor", "value", "results"}] * 12
    assert [set(curve) for curve in found["envelope"]] == [{"factor", "trained", "holds", "values", "results"}] * 10
    assert {result["scenario"] for curve in found["envelope"] for result in curve["results"]} == {"top"}
    page = Path(found["report"]).read_text()
    assert "Operating envelope of vlm" in page and "One factor at a time: top" in page
    assert len((tmp_path / "trials.csv").read_text().splitlines()) == 1 + 2  # only the standard trials are listed


@pytest.mark.long
def test_eval_finds_where_success_falls_off(capfd, tmp_path):
    options = ["--methods", "vlm", "--scenarios", "top", "--episodes", "32", "--seconds", "25", "--json"]
    assert main(["eval", "tblock", "--envelope", "--out", str(tmp_path), *options]) == 0
    found = json.loads(capfd.readouterr().out)
    offset = next(curve for curve in found["envelope"] if curve["factor"] == "calibration offset")
    assert offset["holds"][0] == 0 < offset["holds"][1] < offset["values"][-1]


@pytest.mark.long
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
