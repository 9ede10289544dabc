"""The Isaac Lab tasks, on Newton. They share one file so that one process compiles Isaac Lab's kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from benchmarks.planted.catalogue import Plan
from benchmarks.planted.isaac import write_logs
from scipy.spatial.transform import Rotation

from phys2real.cli.main import main
from phys2real.engines.opening import open_engine
from phys2real.files import write_json
from phys2real.learning import pipeline
from phys2real.learning.plan import Budget, plan_phases
from phys2real.objects.model import find_object, load_object
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.robot.calibration import outline_digest
from phys2real.runs.info import RunInfo
from phys2real.runs.run import Run
from phys2real.task.action import target_to_action
from phys2real.task.conditions import inertia_about_com
from phys2real.task.settings import Randomisation, TaskSettings
from phys2real.twin.attempts import read_attempts
from phys2real.twin.diagnosis import diagnose
from phys2real.twin.record import Twin
from phys2real.twin.training_setup import TrainingSetup

pytestmark = [pytest.mark.isaaclab, pytest.mark.filterwarnings("ignore")]

EXACT = TaskSettings(randomisation=Randomisation(position_noise=(0, 0), yaw_noise=(0, 0)))
MUJOCO_DEGREES = {-0.007: -33, 0.01: -20, 0.03: 20, 0.04: 31, 0.061: 28}
TASK = "Phys2Real-Push-TBlock-Franka"


@pytest.fixture
def short_episodes(monkeypatch):
    """Every control step costs the CPU about a second, so the training tests take few."""
    monkeypatch.setattr("phys2real.learning.agents.ROLLOUT_STEPS", 2)
    monkeypatch.setattr("phys2real.cli.train.SECONDS", 0.8)


def test_parameters_read_back_after_many_partial_resets_and_the_reference_push_still_turns_right(tblock):
    with open_engine("isaaclab", find_object("tblock"), EXACT, 5, 100, "cpu") as (env, task):
        torch.manual_seed(0)
        for _ in range(12):
            env.episode_length_buf[torch.randperm(5)[:2]] = 99
            before = task.conditions.com.clone()
            _, _, dones, extras = env.step(torch.randn(5, 2))
            assert torch.equal((before != task.conditions.com).all(dim=1), dones.bool())
            assert len(extras["log"]["Episode/success"]) == dones.sum() == 2
            assert torch.allclose(env.unwrapped.object_pose(), task.object_pose, atol=1e-5)
            assert torch.allclose(env.unwrapped.rod_pose()[:, :2], task.frame[:, 3:5], atol=1e-5)
        assert "log" not in env.step(torch.zeros(5, 2))[3]
        assert_the_solver_holds(task, env.unwrapped.sim.physics_manager)

        task.script = script = task.conditions.rows(torch.arange(5))
        script.start[:], script.rod_start[:] = torch.tensor([0.5, 0.0, 0.0]), torch.tensor([0.46, 0.02])
        script.com[:] = torch.tensor([(0.0, y) for y in MUJOCO_DEGREES])
        script.table_friction[:] = script.rod_friction[:] = 0.5
        env.reset()
        for step in range(1, 9):
            target = script.rod_start + torch.tensor([min(0.02 * step, 0.125), 0.0])
            env.step(target_to_action(target, task.frame[:, :3], task.frame[:, 3:5], EXACT))
        assert task.object_pose[:, 2].rad2deg().tolist() == pytest.approx(list(MUJOCO_DEGREES.values()), abs=16)


def assert_the_solver_holds(task, physics):
    """Read from MuJoCo Warp's own arrays, not from the buffers that the task wrote to."""
    solver, drawn, model = physics._solver, task.conditions, physics._solver.mjw_model
    body_labels = np.array(physics.get_model().body_label)[solver.mjc_body_to_newton.numpy()[0]]
    body = np.flatnonzero(np.char.endswith(body_labels, "/Object"))[-1]
    assert model.body_mass.numpy()[:, body] == pytest.approx(drawn.mass.numpy())
    assert model.body_ipos.numpy()[:, body, :2] == pytest.approx(drawn.com.numpy(), abs=1e-6)
    axes = Rotation.from_quat(model.body_iquat.numpy()[:, body], scalar_first=True).as_matrix()
    inertia = axes * model.body_inertia.numpy()[:, body, None] @ axes.transpose(0, 2, 1)
    assert inertia == pytest.approx(inertia_about_com(task.obj, drawn.mass, drawn.com).numpy(), abs=2e-6)

    labels = np.array(physics.get_model().shape_label)[solver.mjc_geom_to_newton_shape.numpy()[0]]
    friction = model.geom_friction.numpy()[..., 0]
    table, rod, block = (friction[:, np.char.find(labels, name) >= 0] for name in ("/Table/", "/rod/", "/Object/"))
    assert pytest.approx(np.tile(drawn.table_friction, (2, 1))) == np.maximum(table, block).T
    assert pytest.approx(np.tile(drawn.rod_friction, (2, 1))) == np.maximum(rod, block).T


def test_both_engines_move_the_rod_alike_and_give_the_same_observations_and_reward():
    outcomes = []
    for engine in ("planar", "isaaclab"):
        with open_engine(engine, find_object("hammer"), EXACT, 4, 100, "cpu") as (env, task):
            task.script = script = task.conditions.rows(torch.arange(4))
            script.start[:] = torch.tensor([0.5, -0.3, 0.0])
            script.goal[:] = torch.tensor([0.5, 0.1, 1.0])
            script.rod_start[:] = torch.tensor([[0.3, 0.0], [0.76, 0.0], [0.2, 0.5], [0.5, 0.2]])
            script.command_latency[:], script.tracking_lag[:] = 0.03, torch.tensor([0.01, 0.03, 0.05, 0.07])
            env.reset()
            for _ in range(4):
                obs, reward, _, _ = env.step(torch.tensor([[-1.0, 0.5], [1.0, 0.5], [-1.0, 1.0], [0.0, 1.0]]))
            outcomes.append((task.frame.clone(), obs["policy"], reward))
            if engine == "isaaclab":
                tip = env.unwrapped.rod_pose()
                assert tip[:, 2].tolist() == pytest.approx([TIP_CLEARANCE] * 4, abs=1e-3)
                assert Rotation.from_quat(tip[:, 3:]).apply((0, 0, 1))[:, 2].max() < -np.cos(np.radians(1))
    for planar, franka, tolerance in zip(*outcomes, (0.003, 0.15, 0.02), strict=True):
        assert (planar - franka).abs().max() < tolerance


def test_a_shipped_policy_pushes_with_the_franka_and_the_filter_finds_the_com(capfd, tmp_path):
    options = ["--methods", "filter", "--episodes", "8", "--seconds", "22", "--out", str(tmp_path / "out"), "--json"]
    assert main(["eval", "tblock", "--engine", "isaaclab", *options]) == 0
    results = json.loads(capfd.readouterr().out)["results"]
    assert sum(result["successes"] for result in results) >= 13
    assert all(result["final_com_error"][1] < 0.012 for result in results)  # the priors are 15 and 21 mm off


def test_every_phase_trains_in_a_twin_in_isaac_lab_and_the_check_follows(capfd, short_episodes, tiny, tmp_path):
    options = [option for option in tiny if option != "--no-verify"]
    out, small = tmp_path / "run", {"mean": 0.01, "sigma": 0.001}
    twin = Twin(object="hammer", outline=outline_digest(load_object("hammer")), pose_latency=small, marker_x=small)
    write_json(tmp_path / "twin.json", twin.model_dump())
    command = ["train", "hammer", "--engine", "isaaclab", "--out", str(out), "--verify-episodes", "2", "--json"]
    assert main([*command, "--twin", str(tmp_path / "twin.json"), *options]) == 0
    assert json.loads(capfd.readouterr().out)["verification"]["results"][0]["episodes"] == 2
    assert [phase.engine for phase in Run.open(out).info.phases] == ["isaaclab"] * 5


def test_flaws_planted_on_the_franka_are_named(tmp_path):
    flaws = [
        (None, "clean", 0.0),
        ("visual", "flip", 2.0),
        ("sensor", "offset", 0.012),
        ("dynamics", "com", 0.045),
        ("control", "pose_latency", 0.2),
        ("task", "start_far", 0.05),
    ]
    subject = TrainingSetup.open("tblock")
    write_logs([Plan(kind, gap, kind, size, "tblock", 7) for gap, kind, size in flaws], tmp_path, seconds=12)
    logs = (read_attempts([tmp_path / f"{kind}.csv"], subject)[0] for _, kind, _ in flaws)
    assert [diagnose(log, subject, [], lambda *_: None).gap for log in logs] == [gap for gap, *_ in flaws]


def test_no_rate_lengthens_the_physics_step():
    """At 20 Hz it was once 25 ms, at which a resting object walks away."""
    settings = TaskSettings(rate=20, max_step=0.005)
    with open_engine("isaaclab", find_object("tblock"), settings, 1, 10, "cpu") as (env, _):
        assert env.unwrapped.physics_dt == pytest.approx(0.05 / 3)


def test_a_nan_in_isaac_lab_stops_training_in_one_line(capfd, monkeypatch, tiny, tmp_path):
    monkeypatch.setattr("phys2real_tasks.env.PushEnv.object_pose", lambda env: torch.full((env.num_envs, 3), torch.nan))
    assert main(["train", "tblock", "--engine", "isaaclab", "--out", str(tmp_path / "run"), *tiny]) == 1
    errors = capfd.readouterr().err
    assert "Training stopped at a NaN" in errors
    assert "Traceback" not in errors


def throw(env, index, speed):
    velocity = torch.tensor([[0.0, 0.0, speed, 0.0, 0.0, 0.0]])
    env.scene["object"].write_root_velocity_to_sim_index(root_velocity=velocity, env_ids=torch.tensor([index]))


def test_an_object_that_is_thrown_or_diverges_ends_only_its_own_episode():
    with open_engine("isaaclab", find_object("tblock"), EXACT, 3, 100, "cpu") as (env, task):
        env.reset()
        throw(env.unwrapped, 0, 5.0)
        throw(env.unwrapped, 1, float("nan"))
        for ended in ([1, 1, 0], [0, 0, 0], [0, 0, 0]):
            obs, reward, dones, _ = env.step(torch.zeros(3, 2))
            assert dones.tolist() == ended
            assert reward.abs().max() < 1
            assert all(values.isfinite().all() for values in obs.values())
        assert torch.allclose(task.object_pose[:, :2], task.conditions.start[:, :2], atol=1e-3)


def test_the_plan_for_cuda_hands_its_weights_from_one_engine_to_the_other(short_episodes, tmp_path):
    budget = Budget(teacher_iterations=1, noise_iterations=1, finetune_iterations=1, student_iterations=1, num_envs=8)
    settings = TaskSettings(window=4)
    phases = plan_phases("auto", True, budget, settings, inherits=False)
    info = RunInfo(object="tblock", seed=0, settings=settings, phases=phases, options={}, versions={})
    run = pipeline.train(pipeline.create_run(tmp_path / "run", find_object("tblock"), info), "cpu", lambda *_: None)
    before, after, taught = (
        torch.load(run.checkpoint(name))["actor_state_dict"]["mlp.0.weight"]
        for name in ("teacher-noise", "teacher-finetune", "students")
    )
    assert 0 < (after - before).abs().mean() < 0.02
    assert torch.equal(after, taught)


@pytest.mark.parametrize(
    ("preset", "physics", "colliders"),
    [(None, "NewtonCfg", "pieces"), ("ovphysx", "OvPhysxCfg", "cells"), ("isaacsim_physx", "PhysxCfg", "cells")],
)
def test_presets_resolve(preset, physics, colliders):
    from isaaclab_tasks.utils import resolve_task_config

    import phys2real_tasks  # noqa: F401

    cfg, _ = resolve_task_config(TASK, "rsl_rl_cfg_entry_point", overrides=[f"physics={preset}"] if preset else [])
    assert (type(cfg.sim.physics).__name__, cfg.scene.num_envs) == (physics, 4096)
    assert cfg.scene.object.spawn.variants == {"colliders": colliders}


def test_isaac_lab_lists_the_tasks(program, tmp_path):
    listed = program("isaaclab", "list_envs", "--keyword", "Phys2Real", cwd=tmp_path).stdout
    assert TASK in listed
    assert "Phys2Real-Push-Hammer-Franka" in listed
    assert "Phys2Real-Push-Object-Franka" in listed


@pytest.mark.parametrize("name", ["hammer", "drill", "wrench", "banana", "sugar_box"])
def test_an_imported_scan_rests_still(ycb, name):
    with open_engine("isaaclab", ycb(name)[0], EXACT, 4, 100, "cpu") as (env, _):
        env.reset()
        poses = []
        for _ in range(7):
            poses.append(env.unwrapped.scene["object"].data.root_link_pose_w.torch.clone().numpy())
            env.step(torch.zeros(4, 2))
    for earlier, metres, degrees in ((poses[0], 1e-3, 1.0), (poses[4], 2e-4, 0.2)):
        turn = Rotation.from_quat(poses[-1][:, 3:]) * Rotation.from_quat(earlier[:, 3:]).inv()
        assert np.abs(poses[-1] - earlier)[:, :3].max() < metres
        assert np.degrees(turn.magnitude()).max() < degrees


@pytest.mark.parametrize(("size", "mass"), [((0.02, 0.2, 0.007), "0.2"), ((0.04, 0.04, 0.04), "0.04")])
def test_the_rod_neither_climbs_a_thin_object_nor_rocks_a_small_one(tmp_path, size, mass):
    trimesh.creation.box(size).export(tmp_path / "box.stl")
    assert main(["import", str(tmp_path / "box.stl"), "--mass", mass, "--out", str(tmp_path / "box")]) == 0
    with open_engine("isaaclab", tmp_path / "box", EXACT, 8, 100, "cpu") as (env, task):
        task.script = script = task.conditions.rows(torch.arange(8))
        script.start[:], script.rod_start[:] = torch.tensor([0.5, 0.0, 0.0]), torch.tensor([0.45, 0.0])
        script.rod_start[:, 1] = script.com[:, 1] + torch.linspace(-0.1, 0.1, 8) * size[1]
        env.reset()
        for _ in range(3):
            env.step(
                target_to_action(task.frame[:, 3:5] + torch.tensor([0.04, 0]), *task.frame[:, :5].split(3, 1), EXACT)
            )
            tilt = env.unwrapped.scene["object"].data.root_link_pose_w.torch[:, 3:5].norm(dim=1).asin().rad2deg() * 2
            assert tilt.max() < 2
            assert env.unwrapped.rod_pose()[:, 2].max() < TIP_CLEARANCE + 0.001
        assert task.object_pose[:, 0].tolist() == pytest.approx([0.58] * 8, abs=0.04)


def test_the_generic_task_trains_on_an_imported_object(program, tmp_path):
    trimesh.creation.cylinder(0.06, 0.03).export(tmp_path / "puck.stl")
    assert main(["import", str(tmp_path / "puck.stl"), "--mass", "0.3", "--out", str(tmp_path / "my puck")]) == 0
    options = ["--task", "Phys2Real-Push-Object-Franka", "--num_envs", "4", "--device", "cpu", "--max_iterations", "1"]
    overrides = ["agent.device=cpu", "agent.num_steps_per_env=4", "env.object=my puck", "env.task.rate=2.0"]
    program("isaaclab", "train", *options, *overrides, "env.com_noise=0.015", cwd=tmp_path)
    (run,) = tmp_path.glob("logs/rsl_rl/phys2real_object_teacher/*")
    assert (run / "model_0.pt").is_file()
    recorded = " ".join((run / "params/env.yaml").read_text().split())  # YAML folds a long path at its spaces
    assert "my puck/object.usda" in recorded
    assert "decimation: 25" in recorded


@pytest.mark.parametrize("learner", ["teacher", "students"])
def test_isaac_labs_own_train_and_play(program, tmp_path, learner):
    options = ["--task", TASK, "--num_envs", "4", "--device", "cpu", "agent.device=cpu"]
    training = ["--max_iterations", "1", *options, "agent.num_steps_per_env=4"]
    if learner == "students":
        options = ["--agent", "rsl_rl_students_cfg_entry_point", *options]
        training = [*options[:2], "--checkpoint", Run.open("tblock").final_checkpoint("teacher"), *training]
    program("isaaclab", "train", *training, cwd=tmp_path)
    (checkpoint,) = tmp_path.glob(f"logs/rsl_rl/phys2real_tblock_{learner}/*/model_0.pt")
    assert ("ensemble_state_dict" in torch.load(checkpoint)) == (learner == "students")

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
                play.wait(timeout=8)  # it plays until it is stopped, so an exit is a failure
        finally:
            play.kill()  # it can swallow a Ctrl-C
            play.communicate()
    assert (checkpoint.parent / "exported/policy.onnx").is_file()
