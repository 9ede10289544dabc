"""CUDA against the CPU. Each test also runs with the CPU on both sides, so that the tests themselves are tested."""

import json

import pytest
from benchmarks.gpu import agreement
from benchmarks.gpu.finding import Failed

from phys2real.commands.main import main


def test_steps_resets_actions_and_estimates_match_the_cpus(device):
    assert len(agreement.parity(device)["gap_at_90th_percentile"]) == 3


def test_the_check_of_parity_notices_a_device_that_pushes_otherwise(monkeypatch):
    from phys2real.sim import environment as planar

    def off_on_the_second_side(outline, rod_radius, *others):
        calls.append(None)
        return push(outline, rod_radius + 0.001 * (len(calls) > 6), *others)

    calls, push = [], planar.push
    monkeypatch.setattr(planar, "push", off_on_the_second_side)
    with pytest.raises(Failed, match="differs from the CPU"):
        agreement.parity("cpu")


@pytest.mark.parametrize(
    ("name", "learner"),
    [agreement.CASES[0], *(pytest.param(*case, marks=pytest.mark.slow) for case in agreement.CASES[1:])],
)
def test_training_from_recordings_never_waits_and_equals_eager_training_across_resets(device, name, learner):
    found = agreement.compare_with_eager(name, learner, 64, device)
    assert found["fallen_back"] == found["recorded"]["waits"] == found["eager"]["waits"] == []
    assert found["weight_gap"] < (1e-6 if device == "cpu" else agreement.MAX_WEIGHT_GAP)
    assert found["eager"]["graphs"] == 0
    assert found["recorded"]["launches"] < found["eager"]["launches"] / 3


@pytest.mark.slow
def test_every_phase_trains_and_its_run_opens_on_the_cpu(capfd, device, tiny, tmp_path):
    command = ["train", "tblock", "--engine", "planar", "--out", str(tmp_path / "run"), *tiny, "--device", device]
    assert main(command) == 0
    assert f"on {device}" in capfd.readouterr().err
    assert (
        main(["eval", str(tmp_path / "run"), "--device", "cpu", "--episodes", "2", "--out", str(tmp_path / "e")]) == 0
    )


def test_a_shipped_run_succeeds(capfd, device, tmp_path):
    options = ["--methods", "fused", "--episodes", "32", "--out", str(tmp_path / "out"), "--json"]
    assert main(["eval", "tblock", "--device", device, *options]) == 0
    assert all(result["successes"] >= 30 for result in json.loads(capfd.readouterr().out)["results"])


@pytest.mark.cuda
@pytest.mark.isaaclab
def test_the_default_plan_goes_on_to_isaac_lab(capfd, tiny, tmp_path):
    options = [option for option in tiny if option != "--no-verify"]
    assert (
        main(
            [
                "train",
                "tblock",
                "--finetune-iterations",
                "1",
                "--out",
                str(tmp_path / "run"),
                *options,
                "--device",
                "cuda",
            ]
        )
        == 0
    )
    assert "teacher-finetune (isaaclab) 1/1" in capfd.readouterr().err
