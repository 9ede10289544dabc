"""The Isaac Lab tasks, on Newton. They share one file so that one process compiles Isaac Lab's kernels."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
import trimesh
from benchmarks.planted.catalogue import Plan
from benchmarks.planted.isaac import write_logs
from scipy.spatial.transform import Rotation

import phys2real
from phys2real import InputError
from phys2real.cli.main import main
from phys2real.engines.opening import open_engine
from phys2real.files import write_json
from phys2real.geometry.poses import to_base_frame
from phys2real.learning import pipeline
from phys2real.learning.graphs import read_actor
from phys2real.learning.phases import Session
from phys2real.learning.plan import Budget, plan_phases
from phys2real.objects.digest import outline_digest
from phys2real.objects.model import find_object, load_object
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.runs.info import RunInfo
from phys2real.runs.run import Run
from phys2real.task.action import target_to_action
from phys2real.task.file import changed
from phys2real.task.inertia import inertia_about_com
from phys2real.task.observations import COM_SCALE
from phys2real.task.settings import Randomisation, TaskSettings
from phys2real.twin.attempts import read_attempts
from phys2real.twin.diagnosis import diagnose
from phys2real.twin.record import Twin
from phys2real.twin.training_setup import TrainingSetup

pytestmark = [pytest.mark.isaaclab, pytest.mark.filterwarnings("ignore")]

EXACT = TaskSettings(randomisation=Randomisation(position_noise=(0, 0), yaw_noise=(0, 0)))
TASK = "Phys2Real-Push-TBlock-Franka"
ON_THE_CPU = ["--num_envs", "4", "--device", "cpu", "agent.device=cpu"]
ONE_ITERATION = ["--max_iterations", "1", "agent.num_steps_per_env=4"]
MUJOCO_DEGREES = {-0.007: -33, 0.01: -20, 0.03: 20, 0.04: 31, 0.061: 28}


# Isaac Lab takes seconds to import, so it is imported only by the tests that run.


def rod_tip(env):
    from phys2real_tasks.bodies import rod_pose

    return rod_pose(env.unwrapped.scene)


def task_cfg(*overrides):
    """The T-block's task, as Isaac Lab's command line makes it of these overrides."""
    from isaaclab_tasks.utils import resolve_task_config

    import phys2real_tasks  # noqa: F401

    return resolve_task_config(TASK, "rsl_rl_cfg_entry_point", overrides=overrides)[0]


def settings_of(cfg):
    from phys2real_tasks.settings import resolve_settings

    return resolve_settings(cfg)


@pytest.fixture
def short_episodes(monkeypatch):
    """Every control step costs the CPU about a second, so the training tests take few."""
    monkeypatch.setattr("phys2real.learning.agents.ROLLOUT_STEPS", 2)


def test_parameters_read_back_after_many_partial_resets_and_the_reference_push_still_turns_right(tblock):
    with open_engine("isaaclab", find_object("tblock"), EXACT, 5, 100, "cpu") as env:
        task = env.task
        torch.manual_seed(0)
        for _ in range(12):
            env.episode_length_buf[torch.randperm(5)[:2]] = 99
            before = task.conditions.com.clone()
            _, _, dones, extras = env.step(torch.randn(5, 2))
            assert torch.equal((before != task.conditions.com).all(dim=1), dones.bool())
            assert dones.sum() == 2
            assert extras["log"]["Episode/yaw_error"] == extras["standing"]["Episode/yaw_error"][dones > 0].mean()
            assert (
                env.state.goal_distance[dones > 0].min() > 0
                and not env.get_observations()["transition"][dones > 0].any()
            )
            assert torch.allclose(env.state.truth.pose[dones > 0, :2], task.conditions.start[dones > 0, :2], atol=1e-5)
            assert torch.allclose(env.state.rod[dones > 0], task.conditions.rod_start[dones > 0], atol=1e-5)
        assert "log" not in env.step(torch.zeros(5, 2))[3]
        assert_the_solver_holds(task, env.unwrapped.sim.physics_manager)

        task.script = script = task.conditions.rows(torch.arange(5))
        script.start[:], script.rod_start[:] = torch.tensor([0.5, 0.0, 0.0]), torch.tensor([0.46, 0.02])
        script.com[:] = torch.tensor([(0.0, y) for y in MUJOCO_DEGREES])
        script.table_friction[:] = script.rod_friction[:] = 0.5
        env.reset()
        for step in range(1, 9):
            target = script.rod_start + torch.tensor([min(0.02 * step, 0.125), 0.0])
            env.step(target_to_action(target, env.state))
        assert env.state.truth.pose[:, 2].rad2deg().tolist() == pytest.approx(list(MUJOCO_DEGREES.values()), abs=16)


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
    """With another rod, a slower one, and other weights than the defaults."""
    changes = {"pusher": {"radius": 0.005, "length": 0.11}, "rate": 2.0, "rewards": {"rod_distance": -2.0}}
    outcomes = []
    for engine in ("planar", "isaaclab"):
        with open_engine(engine, find_object("hammer"), changed(EXACT, changes), 4, 100, "cpu") as env:
            task = env.task
            task.script = script = task.conditions.rows(torch.arange(4))
            script.start[:] = torch.tensor([0.5, -0.3, 0.0])
            script.goal[:] = torch.tensor([0.5, 0.1, 1.0])
            script.rod_start[:] = torch.tensor([[0.3, 0.0], [0.76, 0.0], [0.2, 0.5], [0.5, 0.2]])
            script.command_latency[:], script.tracking_lag[:] = 0.03, torch.tensor([0.01, 0.03, 0.05, 0.07])
            env.reset()
            for _ in range(4):
                obs, reward, _, _ = env.step(torch.tensor([[-1.0, 0.5], [1.0, 0.5], [-1.0, 1.0], [0.0, 1.0]]))
            outcomes.append((env.state.frame.joined(), obs["policy"], reward))
            if engine == "isaaclab":
                tip = rod_tip(env)
                assert tip[:, 2].tolist() == pytest.approx([TIP_CLEARANCE] * 4, abs=1e-3)
                assert Rotation.from_quat(tip[:, 3:]).apply((0, 0, 1))[:, 2].max() < -np.cos(np.radians(1))
                model = env.unwrapped.sim.physics_manager.get_model()
                rod = next(index for index, label in enumerate(model.shape_label) if "/rod/" in label)
                assert model.shape_scale.numpy()[rod, :2] == pytest.approx((0.005, 0.11 / 2))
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
    (tmp_path / "task.toml").write_text("[trial]\nseconds = 0.8")
    command = ["train", "hammer", "--engine", "isaaclab", "--out", str(out), "--verify-episodes", "2", "--json"]
    command += ["--task", str(tmp_path / "task.toml")]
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
    clean, *flawed = (diagnose(log, subject, [], lambda *_: None) for log in logs)
    assert clean.gap is None
    planted = [(gap, found) for (gap, *_), found in zip(flaws[1:], flawed, strict=True)]
    assert all(any(each.is_out and each.gap == gap for each in found.measurements) for gap, found in planted)
    assert sum(found.gap == gap for gap, found in planted) >= 4  # one short trial may show a second gap by chance


def test_no_rate_lengthens_the_physics_step():
    """At 20 Hz it was once 25 ms, at which a resting object walks away."""
    settings = TaskSettings(rate=20, max_step=0.005)
    with open_engine("isaaclab", find_object("tblock"), settings, 1, 10, "cpu") as env:
        assert env.unwrapped.physics_dt == pytest.approx(0.05 / 3)


def test_a_nan_in_isaac_lab_stops_training_in_one_line(capfd, monkeypatch, tiny, tmp_path):
    monkeypatch.setattr("phys2real_tasks.env.object_pose", lambda scene: torch.full((scene.num_envs, 3), torch.nan))
    assert main(["train", "tblock", "--engine", "isaaclab", "--out", str(tmp_path / "run"), *tiny]) == 1
    errors = capfd.readouterr().err
    assert "Training stopped at a NaN" in errors
    assert "Traceback" not in errors


def test_each_mishap_ends_only_its_own_episode_under_its_own_cause():
    with open_engine("isaaclab", find_object("tblock"), EXACT, 5, 100, "cpu") as env:
        body, origins = env.unwrapped.scene["object"], env.unwrapped.scene.env_origins
        velocities = torch.zeros(2, 6)
        velocities[:, 2] = torch.tensor([5.0, torch.nan])
        body.write_root_velocity_to_sim_index(root_velocity=velocities, env_ids=torch.tensor([0, 1]))
        # One lies on its back. The other is over the table's edge, and falls.
        poses = torch.tensor([[0.9, 0.7, 0.041, 1, 0, 0, 0], [1.6, 0.0, 0.0, 0, 0, 0, 1]])
        poses[:, :3] += origins[2:4]
        body.write_root_pose_to_sim_index(root_pose=poses, env_ids=torch.tensor([2, 3]))

        causes = []
        for _ in range(3):
            obs, reward, _, extras = env.step(torch.zeros(5, 2))
            causes.append(
                {cause: mask.nonzero()[:, 0].tolist() for cause, mask in extras["failures"].items() if mask.any()}
            )
            assert reward.abs().max() < 1
            assert all(values.isfinite().all() for values in obs.values())
        assert causes == [{"solver": [0, 1], "toppled": [2], "fell": [3]}, {}, {}]
        assert torch.allclose(env.state.truth.pose[:, :2], env.task.conditions.start[:, :2], atol=1e-3)


def test_the_plan_for_cuda_hands_its_weights_from_one_engine_to_the_other(short_episodes, tmp_path):
    budget = Budget(teacher_iterations=1, noise_iterations=1, finetune_iterations=1, student_iterations=1, num_envs=8)
    settings = TaskSettings(window=4)
    phases = plan_phases("auto", True, budget, settings)
    info = RunInfo(object="tblock", seed=0, settings=settings, phases=phases, options={}, versions={})
    run = pipeline.train(pipeline.create_run(tmp_path / "run", [find_object("tblock")], info), Session())
    before, after, taught = (
        torch.load(run.checkpoint(name))["actor_state_dict"]["mlp.0.weight"]
        for name in ("teacher-noise", "teacher-finetune", "students")
    )
    assert 0 < (after - before).abs().mean() < 0.02
    assert torch.equal(after, taught)


@pytest.mark.parametrize("name", ["hammer", "drill", "wrench", "banana", "sugar_box"])
def test_an_imported_scan_rests_still(ycb, name):
    with open_engine("isaaclab", ycb(name)[0], EXACT, 4, 100, "cpu") as env:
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
    with open_engine("isaaclab", tmp_path / "box", EXACT, 8, 100, "cpu") as env:
        task = env.task
        task.script = script = task.conditions.rows(torch.arange(8))
        script.start[:], script.rod_start[:] = torch.tensor([0.5, 0.0, 0.0]), torch.tensor([0.45, 0.0])
        script.rod_start[:, 1] = script.com[:, 1] + torch.linspace(-0.1, 0.1, 8) * size[1]
        env.reset()
        for _ in range(3):
            env.step(target_to_action(env.state.rod + torch.tensor([0.04, 0]), env.state))
            tilt = env.unwrapped.scene["object"].data.root_link_pose_w.torch[:, 3:5].norm(dim=1).asin().rad2deg() * 2
            assert tilt.max() < 2
            assert rod_tip(env)[:, 2].max() < TIP_CLEARANCE + 0.001
        assert env.state.truth.pose[:, 0].tolist() == pytest.approx([0.58] * 8, abs=0.04)


@contextmanager
def overridden(*overrides, edit=lambda cfg: None):
    from phys2real_tasks.launch import open_franka

    cfg = task_cfg("env.scene.num_envs=16", "env.sim.device=cpu", *overrides)
    edit(cfg)
    with open_franka(cfg) as env:
        yield env


def test_overrides_of_terms_and_of_the_first_release_take_effect():
    overrides = [
        "env.events.friction.params.rod_friction=[0.33,0.33]",
        "env.task.randomisation.table_friction=[0.44,0.44]",
        "env.commands.goal.ranges.reach=[0.6,0.6]",
        "env.commands.goal.resampling_time_range=[0.7,0.7]",
        "env.events.bodies.params.near_start_share=0.0",
        "env.events.bodies.params.yaw=[1.0,1.0]",
        "env.curriculum.com_noise.params.final=0.02",
        "env.curriculum.com_noise.params.first_step=0",
        "env.curriculum.com_noise.params.last_step=4",
        "env.rewards.nearness.params.scale=1000000.0",
        "env.rewards.at_goal.weight=2.0",
        "env.rewards.keep_room=None",
        "env.terminations.object_lost=None",
        "env.observations.com.values.scale=2.0",
    ]
    with overridden(*overrides) as env:
        lab, conditions = env.unwrapped, env.task.conditions
        assert (*conditions.rod_friction.unique(), *conditions.table_friction.unique()) == pytest.approx((0.33, 0.44))
        assert lab.cfg.task["randomisation"]["rod_friction"] == (0.33, 0.33)  # which `export` reads
        assert env.state.truth.pose[:, 2].tolist() == pytest.approx([1.0] * 16)
        assert lab.termination_manager.active_terms == ["time_out"]
        assert torch.allclose(env.get_observations()["com"], 2 * conditions.com / COM_SCALE)

        first_goals = lab.command_manager.get_command("goal").clone()
        for _ in range(2):
            obs, *_ = env.step(torch.zeros(16, 2))
        assert_the_solver_holds(env.task, lab.sim.physics_manager)
        rates = dict(lab.reward_manager.get_active_iterable_terms(0))
        assert list(rates) == ["progress", "success", "nearness", "rod_distance"]
        assert rates["nearness"] == pytest.approx([2 * 0.375], rel=1e-4)

        # The goals were redrawn within the episode, and the policy saw the new ones at once.
        goals = lab.command_manager.get_command("goal")
        assert (goals != first_goals).all() and torch.allclose(goals[:, :2].norm(dim=1), torch.tensor(0.6))
        assert torch.allclose(obs["policy"][:, 0], (goals[:, 2] - env.state.pose[:, 2]).sin(), atol=1e-5)
        positions, _, _ = lab.command_manager.get_term("goal").marker_poses()
        outline = shapely.LinearRing(to_base_frame(env.task.obj.outline, goals[-1].numpy()))
        assert outline.distance(shapely.points((positions - lab.scene.env_origins[-1])[-8:, :2].numpy())).max() < 1e-5
        env.reset()
        assert env.task.com_noise == pytest.approx(0.01)


def test_isaac_labs_own_randomiser_moves_the_true_com_and_reading_changes_nothing():
    from isaaclab.envs.mdp import randomize_rigid_body_com
    from isaaclab.managers import EventTermCfg, SceneEntityCfg

    def edit(cfg):
        params = {"com_range": {"y": (0.005, 0.02)}, "asset_cfg": SceneEntityCfg("object")}
        cfg.events.mass_properties = None
        cfg.events.shift = EventTermCfg(
            func=randomize_rigid_body_com, mode="interval", interval_range_s=(0.1, 0.1), params=params
        )

    with overridden(edit=edit) as env:
        lab = env.unwrapped
        for _ in range(2):
            obs, *_ = env.step(torch.ones(16, 2))
            in_simulator = lab.scene["object"].data.body_com_pose_b.torch[:, 0, :2]
            assert torch.allclose(obs["true_com"] * COM_SCALE, in_simulator)
            assert (in_simulator[:, 1] - env.task.obj.centroid[1]).min() > 0.004
        lab.forget_state()
        again = lab.observation_manager.compute()
        assert all(torch.equal(obs[group], again[group]) for group in again)
        assert obs["transition"].any()


def test_a_setting_that_is_changed_in_both_of_its_places_is_refused():
    overrides = ["env.events.servo.params.tracking_lag=[0.1,0.1]", "env.task.randomisation.tracking_lag=[0.2,0.2]"]
    with pytest.raises(InputError, match="both changed"):
        settings_of(task_cfg(*overrides))


def test_a_task_file_is_taken_with_overrides_on_top(checkout):
    overrides = [f"env.task_file={checkout}/examples/small_table.toml", "env.task.workspace.outer=0.7"]
    settings = settings_of(task_cfg(*overrides))
    assert (settings.pusher.radius, *settings.workspace.bounds) == (0.005, 0.33, 0.7, 0.9)


@pytest.mark.parametrize(
    ("preset", "physics", "colliders"),
    [(None, "NewtonCfg", "pieces"), ("ovphysx", "OvPhysxCfg", "cells"), ("isaacsim_physx", "PhysxCfg", "cells")],
)
def test_presets_resolve(preset, physics, colliders):
    cfg = task_cfg(f"physics={preset}") if preset else task_cfg()
    assert (type(cfg.sim.physics).__name__, cfg.scene.num_envs) == (physics, 4096)
    assert cfg.scene.object.spawn.variants == {"colliders": colliders}
    assert settings_of(cfg) == TaskSettings()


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


@pytest.mark.parametrize("learner", ["teacher", "students"])
def test_isaac_labs_own_train_and_play_take_a_released_checkpoint(program, released, tmp_path, learner):
    options = ["--task", TASK, *ON_THE_CPU]
    if learner == "students":
        options = ["--agent", "rsl_rl_students_cfg_entry_point", *options]
    teacher = Run.open(released / "finished-run").final_checkpoint("teacher")
    program("isaaclab", "train", "--checkpoint", teacher, *options, *ONE_ITERATION, cwd=tmp_path)
    (checkpoint,) = tmp_path.glob(f"logs/rsl_rl/phys2real_tblock_{learner}/*/model_*.pt")
    assert ("fused" in phys2real.export(checkpoint.parent, out=tmp_path / "run").methods) == (learner == "students")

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
