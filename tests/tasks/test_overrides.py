"""The Isaac Lab task's config, as overrides, task files and presets change it."""

from contextlib import contextmanager

import pytest
import shapely
import torch
from isaac_lab_helpers import assert_the_solver_holds, settings_of, task_cfg

from phys2real import InputError
from phys2real.geometry.poses import to_base_frame
from phys2real.task.observations import COM_SCALE
from phys2real.task.settings import TaskSettings

pytestmark = [pytest.mark.isaaclab, pytest.mark.filterwarnings("ignore")]


@contextmanager
def overridden(*overrides, edit=lambda cfg: None):
    from phys2real_tasks.launch import open_franka

    cfg = task_cfg("env.scene.num_envs=16", "env.sim.device=cpu", *overrides)
    edit(cfg)
    with open_franka(cfg) as env:
        yield env


def test_overrides_of_terms_take_effect():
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
        "env.rewards.nearness.weight=0.75",
        "env.rewards.object_crowding=None",
        "env.rewards.rod_crowding=None",
        *(f"env.terminations.{name}=None" for name in ("toppled", "fell", "solver")),
        "env.observations.com.com.scale=2.0",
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


def test_a_changed_controller_brings_differential_ik_which_moves_the_rod_as_the_closed_form_does():
    rods = {}
    for overrides in ([], ["env.actions.rod.controller.ik_params.lambda_val=0.02"]):
        with overridden("env.scene.num_envs=4", *overrides) as env:
            for _ in range(2):
                env.step(torch.ones(4, 2))
            term = env.unwrapped.action_manager.get_term("rod")
            rods[type(term).__name__] = env.unwrapped.bodies.rod_tip.clone()
    assert (rods["RodAction"] - rods["DifferentialRodAction"]).abs().max() < 0.001


def test_a_terms_parameter_that_changes_after_graph_capture_takes_effect():
    with overridden("env.scene.num_envs=2") as env:
        rewards = env.unwrapped.reward_manager
        for scale in [1e-6] * 8 + [1e6]:
            rewards.get_term_cfg("nearness").params["scale"] = scale
            env.step(torch.zeros(2, 2))
            assert dict(rewards.get_active_iterable_terms(0))["nearness"] == pytest.approx(
                [0.375 * (scale > 1)], abs=1e-4
            )


def test_no_config_loads_what_must_wait_for_kit(program, tmp_path):
    """Isaac Lab holds its own tasks to this list. torch is not on it, as its own configs import that."""
    script = """
import sys, gymnasium
from isaaclab.cli import load_external_tasks
from isaaclab_tasks.utils import resolve_task_config
load_external_tasks()
for task, spec in gymnasium.registry.items():
    for agent in spec.kwargs if task.startswith("Phys2Real-") else ():
        if agent.startswith("rsl_rl"):
            resolve_task_config(task, agent, overrides=[])
            last = task
print(last, sorted({"pxr", "omni", "carb", "isaacsim", "scipy"} & sys.modules.keys()))
"""
    assert program("python", "-c", script, cwd=tmp_path).stdout.splitlines()[-1] == "Phys2Real-Push-Any-Franka []"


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
