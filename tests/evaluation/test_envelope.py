import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from phys2real.commands.main import main
from phys2real.control.cases import choose_cases
from phys2real.evaluation.grid import Factor
from phys2real.evaluation.reports.listings import envelope_listing
from phys2real.evaluation.robustness import MOST_VALUES, Curve, Envelope, factors
from phys2real.evaluation.trials import standard_trials
from phys2real.runs.run import Run


@pytest.mark.parametrize("engine", ["planar", "isaaclab"])
@pytest.mark.parametrize("name", ["tblock", "hammer"])
def test_each_factor_changes_one_thing_inside_and_outside_its_range(name, engine):
    run = Run.open(name)
    for factor in factors(run, engine, 0):
        assert set(factor.trained) < set(factor.values)
        assert len(factor.values) <= MOST_VALUES
        usual, varied = (standard_trials(run, choose_cases(run.obj)[:1], 8, 0) for _ in range(2))
        factor.apply(varied, factor.values[-1])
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
    results = [SimpleNamespace(successes=count, episodes=10, success_rate=count / 10) for count in successes]
    curve = Curve(Factor("friction", "", (1, 2), range(5), print), results)
    assert (curve.holds, envelope_listing(Envelope("vlm", "top", [curve])).rows[0][-1]) == (holds, falls)


@pytest.mark.slow
def test_eval_finds_where_success_falls_off(capfd, tmp_path):
    options = ["--methods", "vlm", "--scenarios", "top", "--episodes", "6", "--seconds", "25", "--json"]
    assert main(["eval", "tblock", "--envelope", "--out", str(tmp_path), *options]) == 0
    found = json.loads(capfd.readouterr().out)
    offset = next(curve for curve in found["envelope"] if curve["factor"] == "calibration offset")
    assert (offset["results"][0]["successes"], offset["results"][-1]["successes"] < 6) == (6, True)
    assert offset["holds"][0] == 0 < offset["holds"][1] < offset["values"][-1]
    assert "Operating envelope of vlm" in Path(found["report"]).read_text()
