import json
import math
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rsl_rl.runners import OnPolicyRunner

from phys2real import Belief, Controller, InputError
from phys2real.learning.checkpoint import read_actor, read_checkpoint
from phys2real.learning.plan import learner_settings
from phys2real.runs.run import SHIPPED_RUNS, ConfiguredRun
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.task.action import action_to_target, target_to_action
from phys2real.task.observations import COM_SCALE
from phys2real.task.state import RobotState
from phys2real.task.terms import observation_terms, observe

PRIOR = Belief(mean=(0.0, 0.040), sigma=(0.005, 0.014))
GOAL, POSE, ROD = (0.5, -0.2, 0.0), (0.5, 0.2, 1.0), (0.45, 0.35)


@pytest.fixture(scope="module")
def controller():
    return Controller.load("tblock", prior=PRIOR)


@pytest.mark.parametrize(("learner", "method"), [("teacher", "privileged"), ("students", "rma"), ("dr", "dr")])
def test_controller_and_training_policy_give_the_same_targets_through_an_episode(obj, learner, method):
    run = ConfiguredRun.open(obj.name)
    task = PushTask(obj, run.settings, 1, "cpu", seed=3)
    env = PlanarEnv(task, episode_steps=999)
    runner = OnPolicyRunner(env, learner_settings(learner, run.settings, 1, refining=False))
    runner.alg.load(read_checkpoint(run.trained.final_checkpoint(learner)), None, strict=True)
    policy, obs, start = runner.get_inference_policy(), env.get_observations(), env.state.pose[0].clone()
    controller = Controller.load(obj.name, Belief(COM_SCALE * obs["true_com"][0], (0.01, 0.01)), method)
    controller.reset(task.conditions.goal[0])

    # The last target is an input, so the episode follows the controller's: in a replay, rounding would compound.
    for _ in range(60):
        pose, rod, _ = env.state.frame
        with torch.no_grad():
            trained = action_to_target(policy(obs), task.scene, env.state)
        target = controller.step(pose[0], rod[0])
        assert target == pytest.approx(trained[0].tolist(), abs=5e-5)
        obs = env.step(target_to_action(torch.tensor([target]), env.state))[0]
    assert (env.state.pose[0] - start).norm() > 0.05


@pytest.mark.parametrize("method", ["fused", "filter"])
def test_pushing_corrects_the_belief_and_a_reset_forgets_it(tblock, method):
    prior = Belief((0.0, -0.01), (0.02, 0.04))
    controller = Controller.load("tblock", prior, method)
    env = PlanarEnv(PushTask(tblock, controller.run.settings, 1, "cpu", seed=0), episode_steps=999)
    env.task.script = env.task.conditions.rows(torch.tensor([0]))
    for name, value in {"start": (0.5, 0.2, 2.5), "goal": GOAL, "rod_start": (0.4, 0.38), "com": (0, 0.061)}.items():
        getattr(env.task.script, name)[0] = torch.tensor(value)
    env.reset()

    controller.reset(GOAL)
    first_target = None
    for _ in range(24):
        pose, rod, _ = env.state.frame
        target = controller.step(pose[0], rod[0])
        first_target = first_target or (pose[0].clone(), rod[0].clone(), target)
        env.step(target_to_action(torch.tensor([target]), env.state))
    assert abs(controller.belief.mean[1] - 0.061) < 0.5 * abs(prior.mean[1] - 0.061)
    assert controller.belief.sigma[1] < 0.6 * prior.sigma[1]

    controller.reset(GOAL)
    assert controller.belief == prior
    assert controller.step(*first_target[:2]) == first_target[2]


@given(
    st.lists(
        st.tuples(st.floats(-1.4, 1.4), st.floats(-1.4, 1.4), st.floats(-1e9, 1e9), st.floats(0, 1), st.floats(-1, 1)),
        min_size=1,
        max_size=8,
    )
)
def test_no_sequence_of_poses_takes_a_target_out_of_the_workspace(controller, steps):
    settings = controller.run.settings
    workspace = settings.workspace
    controller.reset(GOAL)
    for x, y, yaw, depth, side in steps:
        reach, bearing = workspace.inner + depth * (workspace.outer - workspace.inner), side * workspace.half_angle
        rod = reach * math.cos(bearing), reach * math.sin(bearing)
        target = controller.step((x, y, yaw), rod)
        assert workspace.contains(*target)
        assert math.dist(target, rod) <= settings.max_step
        assert min(controller.belief.sigma) > 0


@pytest.mark.parametrize(
    ("pose", "rod", "cause"),
    [
        ((math.nan, 0.2, 0.0), ROD, "object_pose must be 3 finite"),
        ((0.5, 0.2), ROD, "object_pose must be 3 finite"),
        (None, ROD, "object_pose must be 3 finite"),
        (POSE, (math.inf, 0.0), "pusher_xy must be 2 finite"),
        ((500, 200, 0), ROD, "in metres"),
        (POSE, (0.1, 0.0), "outside the workspace"),
    ],
)
def test_a_bad_pose_is_refused_and_changes_nothing(controller, pose, rod, cause):
    controller.reset(GOAL)
    expected = [controller.step(POSE, ROD), controller.step((0.51, 0.2, 1.1), ROD)]
    controller.reset(GOAL)
    controller.step(POSE, ROD)
    with pytest.raises(InputError, match=cause):
        controller.step(pose, rod)
    assert controller.step((0.51, 0.2, 1.1), ROD) == expected[1]


@pytest.mark.parametrize("goal", [(2.0, 0, 0), (0.3, 0, 0), (-0.5, 0, 0), (0.1, 0.5, 0)])
def test_an_unreachable_goal_is_refused(controller, goal):
    with pytest.raises(InputError, match=r"unreachable.*0.40 to 0.66 m"):
        controller.reset(goal)


def test_misuse_names_the_remedy():
    with pytest.raises(InputError, match="reset"):
        Controller.load("tblock", PRIOR).step(POSE, ROD)
    with pytest.raises(InputError, match="one of: privileged"):
        Controller.load("tblock", PRIOR, method="fuzed")
    with pytest.raises(InputError, match="true centre of mass"):
        Controller.load("tblock", method="privileged")
    with pytest.raises(InputError, match="in metres"):
        Controller.load("tblock", Belief((0, 4.0), (0.5, 1.4)))
    with pytest.raises(InputError, match="one of: any, hammer, tblock"):
        Controller.load("teapot")


def test_without_a_prior_it_uses_the_centroid_and_says_so(tblock, caplog):
    belief = Controller.load("tblock").belief
    assert belief.mean == tblock.centroid[:2]
    assert belief.sigma[1] > 0.05
    assert "No prior given" in caplog.text


@pytest.mark.parametrize("name", ["run.json", "policy.onnx", "estimator.onnx", "object/object.json"])
@pytest.mark.parametrize("damage", ["cut", "delete"])
def test_a_moved_run_works_and_a_damaged_one_names_the_file(run_copy, name, damage):
    Controller.load(run_copy, PRIOR, "fused")
    path = run_copy / name
    path.write_bytes(path.read_bytes()[:-40]) if damage == "cut" else path.unlink()
    with pytest.raises(InputError, match=path.name):
        Controller.load(run_copy, PRIOR, "fused")


def test_a_run_from_a_newer_release_asks_for_an_upgrade(run_copy):
    (run_copy / "run.json").write_text(json.dumps({"format_version": 3, "something": "new"}))
    with pytest.raises(InputError, match="Upgrade"):
        Controller.load(run_copy, PRIOR)


def test_the_robot_side_imports_no_training_library(program, tmp_path):
    script = (
        f"import sys, phys2real; c = phys2real.Controller.load('hammer'); c.reset({GOAL}); c.step({POSE}, {ROD});"
        "print(sorted({'torch', 'warp', 'isaaclab', 'onnxruntime'} & set(sys.modules)))"
    )
    assert program("python", "-c", script, cwd=tmp_path).stdout.strip() == "['onnxruntime', 'warp']"


def test_a_task_file_gives_the_graphs_another_rod_and_workspace(tblock, tmp_path, caplog):
    (tmp_path / "task.toml").write_text("[pusher]\nradius = 0.02\n[workspace]\ninner = 0.35\nouter = 0.7")
    controller, usual = (Controller.load("tblock", PRIOR, "vlm", task=task) for task in (tmp_path / "task.toml", None))
    assert "trained with a pusher of radius 0.01" in caplog.text
    settings = controller.run.settings
    state = RobotState(
        scene := controller.run.scene.map(torch.tensor),
        settings,
        *map(torch.tensor, ([[*POSE, 0.4, 0.25, 0.4, 0.25]], [GOAL], [PRIOR.mean])),
    )
    terms = observation_terms(settings)
    action = read_actor(controller.run.trained, "teacher")(observe(terms["policy"] + terms["com"], scene, state))
    for each in (controller, usual):
        each.reset(GOAL)
    target = controller.step(POSE, (0.4, 0.25))
    assert target == pytest.approx(action_to_target(action, scene, state)[0].tolist(), abs=1e-5)
    assert math.dist(target, usual.step(POSE, (0.4, 0.25))) > 1e-4


@pytest.mark.parametrize("stored", ["shipped", "released"])
def test_a_run_whose_object_was_swapped_is_refused(released, tmp_path, stored):
    run = shutil.copytree(
        SHIPPED_RUNS / "tblock" if stored == "shipped" else released / "finished-run", tmp_path / "run"
    )
    content = json.loads((run / "object/object.json").read_text())
    (run / "object/object.json").write_text(json.dumps(content | {"name": "renamed", "mass": 0.5}))
    Controller.load(run, PRIOR, "vlm")
    swapped = json.loads((released / "wedge/object.json").read_text()) | {"name": "tblock"}
    (run / "object/object.json").write_text(json.dumps(swapped))
    with pytest.raises(InputError, match="does not hold the object that this run was trained on"):
        Controller.load(run, PRIOR, "vlm")


def test_a_shipped_run_is_under_three_megabytes(obj):
    assert sum(path.stat().st_size for path in (SHIPPED_RUNS / obj.name).rglob("*")) < 3_000_000
    assert ConfiguredRun.open(obj.name).obj == obj
