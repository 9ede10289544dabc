"""Pushing and training with the Franka in Isaac Lab, on Newton."""

import json

import numpy as np
import pytest
import torch
import trimesh
from isaac_lab_helpers import assert_the_solver_holds
from planted.catalogue import Plan
from planted.logs import write_isaac_logs
from scipy.spatial.transform import Rotation

from phys2real.commands.main import main
from phys2real.core.files import write_json
from phys2real.estimation.system_id.diagnosis import diagnose
from phys2real.estimation.system_id.twin import Twin
from phys2real.evaluation.logged_trials import open_setup, read_attempts
from phys2real.learning import pipeline
from phys2real.learning.phases import TrainingSession
from phys2real.learning.plan import plan_phases
from phys2real.objects.model import find_object, load_object, outline_digest
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.runs.info import RunInfo
from phys2real.runs.run import Run
from phys2real.sim.engines import open_engine
from phys2real.sim.profiling import LaunchCounter
from phys2real.task.action import target_to_action
from phys2real.task.file import TaskFile, changed
from phys2real.task.settings import Randomisation, TaskSettings
from phys2real.task.training import PAPER_HYPERPARAMETERS, TrainingBudget

pytestmark = [pytest.mark.isaaclab, pytest.mark.filterwarnings("ignore")]

EXACT = TaskSettings(randomisation=Randomisation(position_noise=(0, 0), yaw_noise=(0, 0)))
MUJOCO_DEGREES = {-0.007: -33, 0.01: -20, 0.03: 20, 0.04: 31, 0.061: 28}


def rod_tip(env):
    """Its position in the robot's base frame, and its xyzw quaternion."""
    scene = env.unwrapped.scene
    robot = scene["robot"]
    pose_w = robot.data.body_link_pose_w.torch[:, robot.body_names.index("rod")]
    return torch.cat([pose_w[:, :3] - scene.env_origins, pose_w[:, 3:]], dim=1)


@pytest.fixture
def short_episodes(monkeypatch):
    """Shorter rollouts, since a control step in Isaac Lab is slow on a CPU."""
    monkeypatch.setitem(vars(PAPER_HYPERPARAMETERS), "rollout_steps", 2)


def test_parameters_read_back_after_many_partial_resets_and_the_reference_push_still_turns_right(tblock):
    with LaunchCounter() as counter, open_engine("isaaclab", find_object("tblock"), EXACT, 5, 100, "cpu") as env:
        task = env.task
        torch.manual_seed(0)
        for _ in range(12):
            env.episode_length_buf[torch.randperm(5)[:2]] = 99
            before = task.conditions.com.clone()
            _, _, dones, extras = env.step(torch.randn(5, 2))
            assert torch.equal((before != task.conditions.com).all(dim=1), dones.bool())
            assert dones.sum() == 2
            assert extras["log"]["Episode/yaw_error"] == pytest.approx(
                extras["goal_metrics"]["Episode/yaw_error"][dones > 0].mean()
            )
            assert (
                env.state.goal_distance[dones > 0].min() > 0
                and not env.get_observations()["transition"][dones > 0].any()
            )
            assert torch.allclose(env.state.truth.pose[dones > 0, :2], task.conditions.start[dones > 0, :2], atol=1e-5)
            assert torch.allclose(env.state.rod[dones > 0], task.conditions.rod_start[dones > 0], atol=1e-5)
        env.episode_length_buf[0] = 99
        actions = torch.zeros(5, 2)
        with counter.count() as counts:
            assert env.step(actions)[2].sum() == 1
        assert counts.launches <= 600
        assert counts.waits, "Isaac Lab's own are seen"
        assert counts.our_waits == counter.fallen_back == []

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


def test_both_engines_move_the_rod_alike_and_give_the_same_observations_and_reward():
    """With another rod, a slower one, and other weights than the defaults."""
    changes = {"pusher": {"radius": 0.005, "length": 0.11}, "rate": 2.0, "rewards": {"rod_distance": -2.0}}
    settings = changed(TaskFile(settings=EXACT), changes).settings
    outcomes = []
    for engine in ("planar", "isaaclab"):
        with open_engine(engine, find_object("hammer"), settings, 4, 100, "cpu") as env:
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
    verified = json.loads(capfd.readouterr().out)["verification"]["results"]
    assert [(each["method"], each["episodes"]) for each in verified] == [("filter", 2), ("rma", 2), ("fused", 2)]
    assert [phase.engine for phase in Run.open(out).info.phases] == ["isaaclab"] * 5


@pytest.mark.long
def test_flaws_planted_on_the_franka_are_named(tmp_path):
    flaws = [
        (None, "clean", 0.0),
        ("visual", "flip", 2.0),
        ("sensor", "offset", 0.012),
        ("dynamics", "com", 0.045),
        ("control", "pose_latency", 0.2),
        ("task", "start_far", 0.05),
    ]
    subject = open_setup("tblock")
    write_isaac_logs([Plan(kind, gap, kind, size, "tblock", 7) for gap, kind, size in flaws], tmp_path, seconds=12)
    logs = (read_attempts([tmp_path / f"{kind}.csv"], subject)[0] for _, kind, _ in flaws)
    clean, *flawed = (diagnose(log, subject, [], lambda *_: None) for log in logs)
    assert clean.gap is None
    planted = [(gap, found) for (gap, *_), found in zip(flaws[1:], flawed, strict=True)]
    assert all(any(each.is_out and each.gap == gap for each in found.measurements) for gap, found in planted)
    assert sum(found.gap == gap for gap, found in planted) >= 4  # one short trial may show a second gap by chance


def test_no_rate_lengthens_the_physics_step():
    """Two steps of 25 ms would fill a period of 50 ms, but with steps that long a resting object drifts away."""
    settings = TaskSettings(rate=20, max_step=0.005)
    with open_engine("isaaclab", find_object("tblock"), settings, 1, 10, "cpu") as env:
        assert env.unwrapped.physics_dt == pytest.approx(0.05 / 3)


def test_a_nan_in_isaac_lab_stops_training_in_one_line(capfd, monkeypatch, tiny, tmp_path):
    monkeypatch.setattr("phys2real_tasks.bodies.Bodies.object_pose", lambda bodies: bodies.rod_tip * torch.nan)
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
    budget = TrainingBudget(
        teacher_iterations=1, noise_iterations=1, finetune_iterations=1, student_iterations=1, num_envs=8
    )
    settings = TaskSettings(window=4)
    phases = plan_phases("auto", True, budget, settings)
    info = RunInfo(object="tblock", seed=0, task=TaskFile(settings=settings), phases=phases, options={}, versions={})
    run = pipeline.train(pipeline.create_run(tmp_path / "run", [find_object("tblock")], info), TrainingSession())
    before, after, taught = (
        torch.load(run.checkpoint(name))["actor_state_dict"]["mlp.0.weight"]
        for name in ("teacher-noise", "teacher-finetune", "students")
    )
    assert 0 < (after - before).abs().mean() < 0.02
    assert torch.equal(after, taught)


@pytest.mark.parametrize(
    "name",
    ["sugar_box", *(pytest.param(name, marks=pytest.mark.long) for name in ("hammer", "drill", "wrench", "banana"))],
)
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


def test_the_fingers_push_by_their_corner_and_the_hand_keeps_its_height():
    settings = TaskSettings(pusher=Pusher(kind="hand"))
    with open_engine("isaaclab", find_object("tblock"), settings, 1, 100, "cpu") as env:
        task = env.task
        bar = max(y for _, y in task.obj.outline)
        task.script = script = task.conditions.rows(torch.arange(1))
        script.start[:] = torch.tensor([0.5, 0.0, 0.0])
        script.rod_start[:] = torch.tensor([0.5, bar + 0.04])
        script.com[:] = 0.0
        env.reset()
        for step in range(1, 9):
            target = script.rod_start - torch.tensor([0.0, min(0.01 * step, 0.04)])
            env.step(target_to_action(target, env.state))

        scene = env.unwrapped.scene
        robot = scene["robot"]
        assert robot.data.body_mass.torch[0, robot.body_names.index("rod")].item() == pytest.approx(0.73)
        assert env.unwrapped.bodies.rod_tip[0, 2].item() == pytest.approx(TIP_CLEARANCE, abs=0.001)
        # At the block's top the fingers are 21 by 51 mm, and turned by 45°. Their disc would leave 23 mm.
        assert env.state.rod_in_object[0, 1].item() - bar == pytest.approx(0.0253, abs=0.002)


@pytest.mark.long
def test_a_shipped_policy_pushes_with_the_hand(capfd, tmp_path):
    (tmp_path / "hand.toml").write_text('[pusher]\nkind = "hand"')
    options = ["--task", str(tmp_path / "hand.toml"), "--out", str(tmp_path / "out"), "--json"]
    options += ["--methods", "filter", "--episodes", "16", "--seconds", "20"]
    assert main(["eval", "tblock", "--engine", "isaaclab", *options]) == 0
    results = json.loads(capfd.readouterr().out)["results"]
    assert all(result["success_rate"] > 0.7 for result in results)
