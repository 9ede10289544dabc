"""CUDA against the CPU. Most tests also run with the CPU on both sides, so that the tests themselves are tested."""

import json

import device_agreement as agreement
import pytest

from phys2real.commands.main import main
from phys2real.sim import environment


@pytest.mark.parametrize("name", ["tblock", "any"])
def test_steps_resets_actions_and_estimates_match_the_cpus(device, name):
    found = agreement.parity(name, device, num_envs=64)
    assert found.moved_share > agreement.MIN_MOVED_SHARE
    assert found.gap < agreement.MAX_PARITY_GAP


def test_the_check_of_parity_notices_a_device_that_pushes_otherwise(monkeypatch):
    calls = []
    push = environment.push

    def wrong_on_the_second_side(outline, pusher_radius, *others):
        calls.append(None)
        return push(outline, pusher_radius + 0.001 * (len(calls) > 6), *others)

    monkeypatch.setattr(environment, "push", wrong_on_the_second_side)
    assert agreement.parity("tblock", "cpu", num_envs=64).gap > agreement.MAX_PARITY_GAP


@pytest.mark.parametrize(("name", "learner"), agreement.TRAINING_CASES)
def test_training_with_graphs_never_synchronises_and_equals_eager_training_across_resets(device, name, learner):
    found = agreement.compare_with_eager(name, learner, 32, device)
    assert found.fallbacks == found.graphed.counts.waits == found.eager.counts.waits == []
    assert found.weight_gap < (1e-6 if device == "cpu" else agreement.MAX_WEIGHT_GAP)
    assert found.eager.counts.graphs == 0
    assert found.graphed.counts.launches < found.eager.counts.launches / 3


@pytest.mark.cuda
def test_every_phase_trains_and_its_run_opens_on_the_cpu(capfd, tiny, tmp_path):
    run = str(tmp_path / "run")
    assert main(["train", "tblock", "--engine", "planar", "--out", run, *tiny, "--device", "cuda"]) == 0
    assert "on cuda" in capfd.readouterr().err
    assert main(["eval", run, "--device", "cpu", "--episodes", "2", "--out", str(tmp_path / "eval")]) == 0


@pytest.mark.cuda
def test_a_shipped_run_succeeds(capfd, tmp_path):
    options = ["--methods", "fused", "--episodes", "64", "--out", str(tmp_path / "out"), "--json"]
    assert main(["eval", "tblock", "--device", "cuda", *options]) == 0
    assert all(result["success_rate"] > 0.9 for result in json.loads(capfd.readouterr().out)["results"])


@pytest.mark.cuda
@pytest.mark.isaaclab
def test_the_default_plan_goes_on_to_isaac_lab(capfd, tiny, tmp_path):
    options = [option for option in tiny if option != "--no-verify"]
    options += ["--finetune-iterations", "1", "--device", "cuda", "--out", str(tmp_path / "run")]
    assert main(["train", "tblock", *options]) == 0
    assert "teacher-finetune (isaaclab) 1/1" in capfd.readouterr().err
