"""CUDA against the CPU. Each test also runs with the CPU on both sides, so that the tests themselves are tested."""

import json

import pytest
import torch

from phys2real.cli.main import main
from phys2real.engines.planar import PlanarEnv
from phys2real.learning.checkpoint import read_checkpoint
from phys2real.learning.ensemble import Ensemble
from phys2real.learning.graphs import read_actor
from phys2real.runs.run import Run
from phys2real.task.settings import Randomisation, TaskSettings
from phys2real.task.task import PushTask

EXACT = TaskSettings(randomisation=Randomisation(position_noise=(0, 0), yaw_noise=(0, 0)))


@torch.no_grad()
def test_steps_resets_actions_and_estimates_match_the_cpus(device, obj):
    run = Run.open(obj.name)
    script = PushTask(obj, EXACT, 256, "cpu", seed=0).conditions
    students = Ensemble(10, 26)
    students.load_state_dict(read_checkpoint(run.final_checkpoint("students"))["ensemble_state_dict"])
    outcomes = []
    for where in ("cpu", device):
        env = PlanarEnv(PushTask(obj, EXACT, 256, where, seed=0), episode_steps=9)
        env.task.script, actor = script.to(where), read_actor(run, "teacher").to(where)
        obs = env.reset()[0]
        env.episode_length_buf[::2] = 4
        for _ in range(8):
            obs, reward, _, _ = env.step(actor(torch.cat([obs["policy"], obs["com"]], dim=1)))
        means = students.to(where).predict(students.evidence(obs["transition"][None]))[0]
        outcomes.append([*obs.values(), reward[:, None], means[0]])
        assert (env.state.truth.pose != env.task.conditions.start).any(dim=1).float().mean() > 0.3
    for expected, actual in zip(*outcomes, strict=True):
        # In closed loop, rounding may tip a contact over a corner.
        assert (expected - actual.cpu()).abs().amax(dim=1).quantile(0.9) < 0.01


@pytest.mark.slow
def test_every_phase_trains_and_its_run_opens_on_the_cpu(capfd, device, tiny, tmp_path):
    command = ["train", "tblock", "--engine", "planar", "--device", device, "--out", str(tmp_path / "run"), *tiny]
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
    assert main(["train", "tblock", "--finetune-iterations", "1", "--out", str(tmp_path / "run"), *options]) == 0
    assert "teacher-finetune (isaaclab) 1/1" in capfd.readouterr().err
