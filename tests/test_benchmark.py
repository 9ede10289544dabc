"""That the benchmark measures what it says. Its figures are never asserted."""

import benchmark
import pytest
from rsl_rl.algorithms import PPO
from rsl_rl.runners import OnPolicyRunner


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
    assert "filter, diagnose" in capsys.readouterr().err


def test_the_stock_side_is_unmodified_rsl_rl_and_a_teacher_that_never_gets_there_has_no_time(monkeypatch):
    from benchmarks.speed import learner

    with learner._stock(0, "cpu") as (runner, _):
        assert (type(runner), type(runner.alg), runner.env.num_envs) == (OnPolicyRunner, PPO, 1024)
    monkeypatch.setattr(learner, "MAX_STOCK_ITERATIONS", 2)
    assert learner.time_to_95(False, 0, "cpu")["seconds"] is None

    monkeypatch.setattr(learner, "GOAL", 0.0)
    assert learner.time_to_95(True, 0, "cpu")["steps"] == learner.STEPS_BETWEEN_CHECKS


def test_the_trials_tell_a_trained_teacher_from_one_that_stands_still():
    from benchmarks.speed import trials

    from phys2real.engines.opening import open_engine

    with open_engine("planar", trials.RUN.object_folder, trials.SETTINGS, 64, trials.TRIAL_STEPS + 1, "cpu") as opened:
        teacher = trials.shipped_teacher("cpu")
        assert trials.run_standard_trials(opened, teacher, seed=0)[0] >= 61
        assert trials.run_standard_trials(opened, lambda obs: 0 * teacher(obs), seed=0)[0] == 0


def test_the_operations_that_are_counted_are_those_of_the_networks():
    from benchmarks.speed import learner

    measured = learner.share_of_peak("cpu")
    weights = (32 + 38) * 128 + 2 * 128 * 128 + 3 * 128
    forward_and_back = 2048 * 12 * 2 * (3 * weights - (32 + 38) * 128)  # no gradient goes to the inputs
    assert forward_and_back < measured["update_operations"] < 1.5 * forward_and_back  # the rest are Muon's
