"""That the benchmark measures what it says. Its figures are never asserted."""

import io
import json

import benchmark
import pytest
from benchmarks import release
from rsl_rl.algorithms import PPO
from rsl_rl.runners import OnPolicyRunner

from phys2real.core.errors import Phys2RealError


def test_the_help_lists_every_benchmark_and_the_options_of_the_default_one(capsys):
    with pytest.raises(SystemExit) as stopped:
        benchmark.main(["--help"])
    printed = capsys.readouterr().out
    assert stopped.value.code == 0
    assert all(word in printed for word in (*benchmark.BENCHMARKS, "--parts", "--json"))


@pytest.mark.parametrize("name", benchmark.BENCHMARKS)
def test_each_benchmark_has_a_help_of_its_own(name, capsys):
    with pytest.raises(SystemExit) as stopped:
        benchmark.main([name, "--help"])
    assert stopped.value.code == 0
    assert f"scripts/benchmark.py {name}" in capsys.readouterr().out


def test_an_unknown_benchmark_is_refused_with_the_names_of_the_others(capsys):
    assert benchmark.main(["filtre"]) == 2
    assert "filter, tables, long-logs" in capsys.readouterr().err


def fake_checkout(folder, main):
    """A checkout whose `phys2real` command is the program `main`."""
    package = folder / "source/phys2real"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text(main)
    return folder


def test_two_checkouts_take_turns_each_with_its_own_code_and_the_same_options(tmp_path, monkeypatch):
    calls = tmp_path / "calls"
    recorder = "import sys; print({side!r}, *sys.argv[1:], file=open({calls!r}, 'a'))"
    this, other = (fake_checkout(tmp_path / side, recorder.format(side=side, calls=str(calls))) for side in "AB")
    monkeypatch.setattr(release, "THIS_CHECKOUT", this)
    printed = io.StringIO()
    release.BenchmarkRelease(other, ("--num-envs", "8"), rounds=2, json=True).run(printed)

    lines = calls.read_text().splitlines()
    assert [line[0] for line in lines] == list("AB" + "AB" + "BA")  # the first two warm up
    assert all(" train tblock --no-verify --num-envs 8 --out " in line for line in lines[2:])
    assert len({line.split()[-1] for line in lines}) == len(lines)
    report = json.loads(printed.getvalue())
    assert [len(report[side]["seconds"]) for side in ("this", "other")] == [2, 2]
    assert report["ratio"] == pytest.approx(sum(report["this"]["seconds"]) / sum(report["other"]["seconds"]))


def test_a_training_that_fails_is_reported_and_not_timed(tmp_path):
    broken = fake_checkout(tmp_path, "raise SystemExit('The disk is full.')")
    with pytest.raises(Phys2RealError, match=f"{broken}: The disk is full"):
        release.training_seconds(broken, ())


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["nowhere"], "Give a folder with source/phys2real"),
        ([str(release.THIS_CHECKOUT), "--rounds", "0"], "--rounds must be from 1"),
        ([str(release.THIS_CHECKOUT), "--", "--out", "run"], "Leave out --out"),
    ],
)
def test_a_comparison_that_would_mean_nothing_is_refused(arguments, remedy, capfd):
    assert benchmark.main(["release", *arguments]) == 2
    assert remedy in capfd.readouterr().err


@pytest.mark.slow
def test_the_stock_side_is_unmodified_rsl_rl_and_a_teacher_that_never_gets_there_has_no_time(monkeypatch):
    from benchmarks.speed import learner

    with learner._stock(0, "cpu") as (runner, _):
        assert (type(runner), type(runner.alg), runner.env.num_envs) == (OnPolicyRunner, PPO, 1024)
    monkeypatch.setattr(learner, "MAX_STOCK_ITERATIONS", 2)
    assert learner.time_to_95("stock", 0, "cpu")["seconds"] is None

    monkeypatch.setattr(learner, "SUCCESS_RATE", 0.0)
    assert learner.time_to_95("ours", 0, "cpu")["steps"] == learner.STEPS_BETWEEN_CHECKS


def test_the_trials_tell_a_trained_teacher_from_one_that_stands_still():
    from benchmarks.speed import trials

    from phys2real.sim.engines import open_engine

    with open_engine("planar", trials.RUN.object_folder, trials.SETTINGS, 64, trials.TRIAL_STEPS + 1, "cpu") as env:
        teacher = trials.shipped_teacher("cpu")
        assert trials.run_standard_trials(env, teacher, seed=0).successes >= 61
        assert trials.run_standard_trials(env, lambda obs: 0 * teacher(obs), seed=0).successes == 0


@pytest.mark.slow
def test_the_operations_that_are_counted_are_those_of_the_networks():
    from benchmarks.speed import learner

    measured = learner.share_of_peak("cpu")
    weights = (32 + 38) * 128 + 2 * 128 * 128 + 3 * 128
    forward_and_back = 2048 * 6 * 2 * (3 * weights - (32 + 38) * 128)  # no gradient goes to the inputs
    assert forward_and_back < measured["update_operations"] < 1.5 * forward_and_back  # the rest are Muon's
