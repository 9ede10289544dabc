"""Isaac Lab's own `list_envs`, `train` and `play` on our tasks, and `export` of what they leave."""

import contextlib
import itertools
import math
import os
import re
import shutil

import av
import numpy as np
import pytest
import torch
import trimesh

import phys2real
from phys2real import Controller, InputError
from phys2real.commands.main import main
from phys2real.learning.checkpoint import read_actor
from phys2real.objects.model import find_object
from phys2real.runs.run import Run
from phys2real.task.settings import GENERAL_TASK

pytestmark = [pytest.mark.isaaclab, pytest.mark.filterwarnings("ignore")]

TASK = "Phys2Real-Push-TBlock-Franka"
ANY_TASK = "Phys2Real-Push-Any-Franka"
ON_THE_CPU = ["--num_envs", "4", "--device", "cpu", "agent.device=cpu"]
ONE_ITERATION = ["--max_iterations", "1", "agent.num_steps_per_env=4"]


@pytest.fixture
def isaaclab(capfd, monkeypatch, tmp_path):
    """Run one of Isaac Lab's commands in this process and in an empty folder, and return what it printed."""
    from isaaclab import cli

    monkeypatch.chdir(tmp_path)
    trainings = itertools.count()

    def run(command, *arguments):
        if command == "train" and "sb3" not in arguments:  # two trainings may start within the same second
            arguments = "--run_timestamp", f"2030-01-01_00-00-{next(trainings):02d}", *arguments
        capfd.readouterr()
        getattr(cli, command)(list(map(str, arguments)))
        return capfd.readouterr().out

    return run


def test_isaac_lab_lists_the_tasks(isaaclab):
    listed = isaaclab("list_envs", "--keyword", "Phys2Real")
    assert all(f"Phys2Real-Push-{name}-Franka" in listed for name in ("TBlock", "Hammer", "Object", "Any"))


def test_stock_ppo_trains_on_an_imported_object_and_is_exported(isaaclab, tmp_path):
    trimesh.creation.cylinder(0.06, 0.03).export(tmp_path / "puck.stl")
    assert main(["import", str(tmp_path / "puck.stl"), "--mass", "0.3", "--out", str(tmp_path / "my puck")]) == 0
    options = ["--task", "Phys2Real-Push-Object-Franka", "--agent", "rsl_rl_stock_cfg_entry_point", *ON_THE_CPU]
    overrides = ["env.object=my puck", "env.task.rate=2.0", "env.com_noise=0.015"]
    isaaclab("train", *options, *ONE_ITERATION, *overrides)
    (log,) = tmp_path.glob("logs/rsl_rl/phys2real_object_stock/*")
    assert "decimation: 25" in (log / "params/env.yaml").read_text()
    run = Run.open(phys2real.export(log, out=tmp_path / "run"))
    assert (run.obj.name, run.settings.rate, run.info.phases[0].com_noise) == ("my puck", 2.0, 0.015)


@pytest.mark.parametrize("agent", ["rsl_rl", pytest.param("rsl_rl_stock", marks=pytest.mark.long)])
def test_training_from_a_checkpoint_carries_on_with_the_curriculum(isaaclab, tmp_path, agent):
    ramp = {"final": 0.016, "first_step": 0, "last_step": 16}  # 1 mm a step
    options = ["--task", TASK, "--agent", f"{agent}_cfg_entry_point", *ON_THE_CPU, *ONE_ITERATION]
    options += ["env.episode_steps=1", *(f"env.curriculum.com_noise.params.{key}={each}" for key, each in ramp.items())]

    def mean_noise(*more):
        printed = isaaclab("train", *more, *options)
        return float(re.search(r"Curriculum/com_noise: ([\d.]+)", printed)[1])

    assert mean_noise() == pytest.approx(0.0025, abs=1e-4)  # over steps 1 to 4
    assert mean_noise("--checkpoint", "latest") == pytest.approx(0.0065, abs=1e-4)  # over steps 5 to 8
    exported = phys2real.export(max(tmp_path.glob("logs/rsl_rl/*/*")), out=tmp_path / "run")
    assert Run.open(exported).info.phases[0].com_noise == pytest.approx(0.008)


def test_stable_baselines_3_trains_and_its_policy_is_exported_as_the_baseline(isaaclab, tmp_path):
    from stable_baselines3 import PPO

    options = ["--rl_library", "sb3", "--task", TASK, "--num_envs", "4", "--device", "cpu", "--max_iterations", "1"]
    isaaclab("train", *options, "agent.n_steps=4")
    (log,) = tmp_path.glob("logs/sb3/*/*")
    exported = phys2real.export(log, out=tmp_path / "run")
    features = torch.randn(32, 29)
    expected, _ = PPO.load(log / "model.zip").predict(features.numpy(), deterministic=True)
    assert exported.methods == ["dr"]
    assert read_actor(Run.open(exported), "dr")(features).detach().numpy() == pytest.approx(expected, abs=1e-6)


def test_own_terms_go_through_isaac_labs_train_and_export_to_an_evaluation_and_a_rehearsal(
    checkout, isaaclab, monkeypatch, tmp_path
):
    monkeypatch.setenv("PYTHONPATH", str(checkout), prepend=os.pathsep)
    monkeypatch.syspath_prepend(checkout)
    options = ["--rl_library", "rsl_rl", "--task", "Gentle-Push", *ON_THE_CPU]
    options += ["--external_callback", "examples.isaac_task.register"]
    printed = isaaclab("train", *options, *ONE_ITERATION)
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


def test_a_released_teacher_trains_on_and_is_filmed(isaaclab, released, tmp_path):
    teacher = Run.open(released / "finished-run").final_checkpoint("teacher")
    isaaclab("train", "--checkpoint", teacher, "--task", TASK, *ON_THE_CPU, *ONE_ITERATION)
    (log,) = tmp_path.glob("logs/rsl_rl/phys2real_tblock_teacher/*")
    assert "fused" not in phys2real.export(log, out=tmp_path / "run").methods

    isaaclab("play", "--task", TASK, *ON_THE_CPU, "--video", "--video_length", 1)
    (clip,) = log.glob("videos/play/*.mp4")
    with av.open(clip) as video:
        stream = video.streams.video[0]
        assert (stream.height, stream.average_rate) == (720, 30)
        frames = [frame.to_ndarray(format="gray")[100:600].astype(int) for frame in video.decode(stream)]
    assert sum(np.abs(one - other).max() > 30 for one, other in itertools.pairwise(frames)) > 5


def test_students_train_under_a_released_teacher_and_are_played(isaaclab, monkeypatch, released, tmp_path):
    from phys2real_tasks.env import FrankaPushEnv

    options = ["--agent", "rsl_rl_students_cfg_entry_point", "--task", TASK, *ON_THE_CPU]
    teacher = Run.open(released / "finished-run").final_checkpoint("teacher")
    isaaclab("train", "--checkpoint", teacher, *options, *ONE_ITERATION, "agent.algorithm.num_mini_batches=2")
    (log,) = tmp_path.glob("logs/rsl_rl/phys2real_tblock_students/*")
    assert "fused" in phys2real.export(log, out=tmp_path / "run").methods

    actions = []
    step = FrankaPushEnv.step

    def step_until_ctrl_c(env, action):
        actions.append(action)
        if len(actions) == 3:
            raise KeyboardInterrupt
        return step(env, action)

    monkeypatch.setattr(FrankaPushEnv, "step", step_until_ctrl_c)
    with contextlib.suppress(KeyboardInterrupt):
        isaaclab("play", *options)
    assert len(actions) == 3
    assert (log / "exported/policy.onnx").is_file()


@pytest.mark.long
def test_the_program_trains_in_a_process_of_its_own(program, tmp_path):
    """There, only the package's entry point registers the tasks, and nothing has been imported beforehand."""
    program("isaaclab", "train", "--task", TASK, *ON_THE_CPU, *ONE_ITERATION, cwd=tmp_path)
    (log,) = tmp_path.glob("logs/rsl_rl/phys2real_tblock_teacher/*")
    assert "filter" in phys2real.export(log, out=tmp_path / "run").methods


def test_isaac_labs_own_train_makes_a_run_that_takes_any_object(isaaclab, tmp_path):
    isaaclab("train", "--task", ANY_TASK, *ON_THE_CPU, *ONE_ITERATION)
    (teacher,) = tmp_path.glob("logs/rsl_rl/phys2real_any_teacher/*/model_*.pt")
    run = Run.open(phys2real.export(teacher, out=tmp_path / "any"))
    assert (run.info.object, run.info.objects, run.info.phases[0].network.hidden_layers) == ("any", (), (128,) * 3)
    assert (run.settings.observations, run.settings.rewards) == (GENERAL_TASK.observations, GENERAL_TASK.rewards)
    assert run.settings.variety.pusher_radius == (0.01, 0.01)
    with pytest.raises(InputError, match="Leave --object out"):
        phys2real.export(teacher, out=tmp_path / "refused", object="tblock")

    shutil.copytree(find_object("hammer"), tmp_path / "mine")
    options = ["--agent", "rsl_rl_students_cfg_entry_point", "--checkpoint", teacher, *ONE_ITERATION]
    options += ["agent.algorithm.num_mini_batches=2", 'env.object=["tblock","mine"]']
    isaaclab("train", "--task", ANY_TASK, *ON_THE_CPU, *options)
    (students,) = tmp_path.glob("logs/rsl_rl/phys2real_any_students/*")
    exported = phys2real.export(students, out=tmp_path / "two")
    assert Run.open(exported).info.objects == ("tblock", "hammer")
    controller = Controller.load(exported, method="rma", object=[(0, 0), (0.1, 0), (0, 0.1)])
    controller.reset((0.5, -0.2, 0))
    assert 0 < math.dist(controller.step((0.5, 0.2, 1), (0.4, 0.3)), (0.4, 0.3)) <= 0.0401

    shutil.rmtree(tmp_path / "mine")
    with pytest.raises(InputError, match="no longer at"):
        phys2real.export(students, out=tmp_path / "refused")
