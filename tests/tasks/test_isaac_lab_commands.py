"""Isaac Lab's own `list_envs`, `train` and `play` on our tasks, and `export` of what they leave."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import trimesh

import phys2real
from phys2real.commands.main import main
from phys2real.learning.checkpoint import read_actor
from phys2real.runs.run import Run

pytestmark = [pytest.mark.isaaclab, pytest.mark.filterwarnings("ignore")]

TASK = "Phys2Real-Push-TBlock-Franka"
ON_THE_CPU = ["--num_envs", "4", "--device", "cpu", "agent.device=cpu"]
ONE_ITERATION = ["--max_iterations", "1", "agent.num_steps_per_env=4"]


def test_isaac_lab_lists_the_tasks(program, tmp_path):
    listed = program("isaaclab", "list_envs", "--keyword", "Phys2Real", cwd=tmp_path).stdout
    assert all(f"Phys2Real-Push-{name}-Franka" in listed for name in ("TBlock", "Hammer", "Object"))


def test_stock_ppo_trains_on_an_imported_object_and_is_exported(program, tmp_path):
    trimesh.creation.cylinder(0.06, 0.03).export(tmp_path / "puck.stl")
    assert main(["import", str(tmp_path / "puck.stl"), "--mass", "0.3", "--out", str(tmp_path / "my puck")]) == 0
    options = ["--task", "Phys2Real-Push-Object-Franka", "--agent", "rsl_rl_stock_cfg_entry_point", *ON_THE_CPU]
    overrides = ["env.object=my puck", "env.task.rate=2.0", "env.com_noise=0.015"]
    program("isaaclab", "train", *options, *ONE_ITERATION, *overrides, cwd=tmp_path)
    (log,) = tmp_path.glob("logs/rsl_rl/phys2real_object_stock/*")
    assert "decimation: 25" in (log / "params/env.yaml").read_text()
    run = Run.open(phys2real.export(log, out=tmp_path / "run"))
    assert (run.obj.name, run.settings.rate, run.info.phases[0].com_noise) == ("my puck", 2.0, 0.015)


@pytest.mark.parametrize("agent", ["rsl_rl", pytest.param("rsl_rl_stock", marks=pytest.mark.long)])
def test_training_from_a_checkpoint_carries_on_with_the_curriculum(program, tmp_path, agent):
    ramp = {"final": 0.016, "first_step": 0, "last_step": 16}  # 1 mm a step
    options = ["--task", TASK, "--agent", f"{agent}_cfg_entry_point", *ON_THE_CPU, *ONE_ITERATION]
    options += ["env.episode_steps=1", *(f"env.curriculum.com_noise.params.{key}={each}" for key, each in ramp.items())]

    def mean_noise(*more):
        printed = program("isaaclab", "train", *more, *options, cwd=tmp_path).stdout
        return float(re.search(r"Curriculum/com_noise: ([\d.]+)", printed)[1])

    assert mean_noise() == pytest.approx(0.0025, abs=1e-4)  # over steps 1 to 4
    assert mean_noise("--checkpoint", "latest") == pytest.approx(0.0065, abs=1e-4)  # over steps 5 to 8
    exported = phys2real.export(max(tmp_path.glob("logs/rsl_rl/*/*")), out=tmp_path / "run")
    assert Run.open(exported).info.phases[0].com_noise == pytest.approx(0.008)


def test_stable_baselines_3_trains_and_its_policy_is_exported_as_the_baseline(program, tmp_path):
    from stable_baselines3 import PPO

    options = ["--rl_library", "sb3", "--task", TASK, "--num_envs", "4", "--device", "cpu", "--max_iterations", "1"]
    program("isaaclab", "train", *options, "agent.n_steps=4", cwd=tmp_path)
    (log,) = tmp_path.glob("logs/sb3/*/*")
    exported = phys2real.export(log, out=tmp_path / "run")
    features = torch.randn(32, 29)
    expected, _ = PPO.load(log / "model.zip").predict(features.numpy(), deterministic=True)
    assert exported.methods == ["dr"]
    assert read_actor(Run.open(exported), "dr")(features).detach().numpy() == pytest.approx(expected, abs=1e-6)


def test_own_terms_go_through_isaac_labs_train_and_export_to_an_evaluation_and_a_rehearsal(
    checkout, monkeypatch, program, tmp_path
):
    monkeypatch.setenv("PYTHONPATH", str(checkout), prepend=os.pathsep)
    monkeypatch.syspath_prepend(checkout)
    options = ["--rl_library", "rsl_rl", "--task", "Gentle-Push", *ON_THE_CPU]
    options += ["--external_callback", "examples.isaac_task.register"]
    printed = program("isaaclab", "train", *options, *ONE_ITERATION, cwd=tmp_path).stdout
    assert "Episode_Reward/spinning" in printed or "| spinning" in printed
    (log,) = tmp_path.glob("logs/rsl_rl/phys2real_gentle_teacher/*")

    exported = phys2real.export(log, out=tmp_path / "run")
    run = Run.open(exported)
    assert run.settings.observations[-1].model_dump(exclude_none=True) == {
        "name": "examples.terms:goal_from_rod",
        "params": {"unit": 0.25},
    }
    assert run.settings.rewards["examples.terms:spinning"] == -0.1
    assert exported.warnings[0].endswith("action_rate.")
    assert read_actor(run, "teacher").input_flips[-5:].tolist() == [1, 0, 1, 0, 1]  # the term, the CoM, the side
    assert phys2real.evaluate(exported, episodes=2, seconds=2, out=tmp_path / "eval").results[0].episodes == 2
    (trial,) = phys2real.deploy(exported, "sim", seconds=1, out=tmp_path / "deployment").trials
    assert trial.stop == "time_limit"


@pytest.mark.parametrize("learner", ["teacher", pytest.param("students", marks=pytest.mark.long)])
def test_isaac_labs_own_train_and_play_take_a_released_checkpoint(program, released, tmp_path, learner):
    options = ["--task", TASK, *ON_THE_CPU]
    if learner == "students":
        options = ["--agent", "rsl_rl_students_cfg_entry_point", *options]
    teacher = Run.open(released / "finished-run").final_checkpoint("teacher")
    program("isaaclab", "train", "--checkpoint", teacher, *options, *ONE_ITERATION, cwd=tmp_path)
    (checkpoint,) = tmp_path.glob(f"logs/rsl_rl/phys2real_tblock_{learner}/*/model_*.pt")
    assert ("fused" in phys2real.export(checkpoint.parent, out=tmp_path / "run").methods) == (learner == "students")

    if learner == "teacher":
        program("isaaclab", "play", *options, "--video", "--video_length", 3, cwd=tmp_path)
        (clip,) = checkpoint.parent.glob("videos/play/*.mp4")
        with av.open(clip) as video:
            stream = video.streams.video[0]
            assert (stream.height, stream.average_rate) == (720, 30)
            frames = [frame.to_ndarray(format="gray")[100:600].astype(int) for frame in video.decode(stream)]
        assert sum(np.abs(one - other).max() > 30 for one, other in itertools.pairwise(frames)) > 15
        return

    with subprocess.Popen(
        [Path(sys.executable).with_name("isaaclab"), "play", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as play:
        try:
            printed = []
            assert any(printed.append(line) or "playback is running" in line for line in play.stdout), printed[-20:]
            with pytest.raises(subprocess.TimeoutExpired):
                play.wait(timeout=4)  # it plays until it is stopped, so an exit is a failure
        finally:
            play.kill()  # it can swallow a Ctrl-C
            play.communicate()
    assert (checkpoint.parent / "exported/policy.onnx").is_file()
