"""Another object in each of Isaac Lab's environments, and the task of a policy for any outline."""

import math

import numpy as np
import pytest
import shapely
import torch
from isaac_lab_helpers import settings_of, task_cfg

from phys2real import InputError, evaluate
from phys2real.geometry.poses import rotate, to_base_frame
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.model import find_object, flat_object, load_object, read_colliders
from phys2real.objects.pusher import Pusher
from phys2real.objects.shapes import GeneratedShapes, generate_shapes
from phys2real.sim.engines import open_engine
from phys2real.task.file import TaskFile, changed
from phys2real.task.sampling import Solids
from phys2real.task.settings import GENERAL_TASK
from phys2real.task.terms import observation_terms

pytestmark = [pytest.mark.isaaclab, pytest.mark.filterwarnings("ignore")]

TASK = "Phys2Real-Push-Any-Franka"
NO_ERRORS = dict.fromkeys(("position_noise", "yaw_noise", "pose_latency", "command_latency"), (0, 0))
EXACT = changed(TaskFile(settings=GENERAL_TASK), {"rate": 10, "variety": None, "randomisation": NO_ERRORS}).settings


def outlines_at(objects, poses):
    return [shapely.Polygon(to_base_frame(obj.outline, pose)) for obj, pose in zip(objects, poses.numpy(), strict=True)]


def move_rod(env, target, steps):
    """Send the rod to `target` (n, 2), by actions in the contact frame."""
    for _ in range(steps):
        state = env.state
        move = rotate(target - state.rod, -state.pose[:, 2])
        env.step(state.contact.local(move) / env.task.settings.max_step)


def assert_the_rod_meets_each_outline(env, objects, yaw):
    """It comes along +x, stops 2 mm short of where each environment's outline is, and then goes on into it."""
    task = env.task
    task.script = script = task.conditions.rows(torch.arange(len(objects)))
    script.start[:] = torch.tensor([0.55, 0.0, yaw])
    script.goal[:] = torch.tensor([0.5, 0.3, 0.0])
    script.tracking_lag[:] = 0.01
    script.com[:] = task.scene.centroid  # with one at its very edge, an object would tip
    path = shapely.LineString([(0.0, 0.0), (1.0, 0.0)])
    radius = task.settings.pusher.radius
    outlines = outlines_at(objects, script.start)
    touching = torch.tensor([(path.intersection(each.buffer(radius)).bounds[0], 0.0) for each in outlines])
    forward = torch.tensor([1.0, 0.0])
    script.rod_start[:] = touching - 0.007 * forward
    env.reset()
    move_rod(env, touching - 0.002 * forward, steps=2)
    assert (env.state.truth.pose - script.start).abs().max() < 1e-3

    move_rod(env, touching + 0.006 * forward, steps=3)
    pushed = outlines_at(objects, env.state.truth.pose)
    assert shapely.hausdorff_distance(outlines, pushed).min() > 0.002
    gaps = shapely.distance(pushed, shapely.points(env.state.rod.numpy())) - radius
    assert np.abs(gaps).max() < 0.004  # Newton's contacts are soft
    task.script = None


def assert_each_body_is_its_own(env, objects):
    data = env.unwrapped.scene["object"].data
    drawn = env.task.conditions
    for index, obj in enumerate(objects):
        mass = data.body_mass.torch[index]
        com = data.body_com_pose_b.torch[index, :, :3]
        assert 0.8 <= mass.item() / obj.mass <= 1.2
        assert shapely.Polygon(obj.com_region).contains(shapely.Point(com[0, :2].tolist()))
        assert com[0, 2].item() == pytest.approx(obj.centroid[2])
        inertia = Solids.of([obj]).inertia_about_com(mass, com[:, :2]).flatten()
        assert data.body_inertia.torch[index, 0].tolist() == pytest.approx(inertia.tolist(), rel=1e-3, abs=1e-9)
    rods = shapely.points(drawn.rod_start.numpy())
    assert shapely.distance(outlines_at(objects, drawn.start), rods).min() > env.task.settings.pusher.radius


def test_each_environment_has_its_own_generated_shape():
    from phys2real_tasks.launch import franka_cfg, open_franka

    sizes = (0.06, 0.3)
    cfg = franka_cfg(GeneratedShapes(seed=3, sizes=sizes), EXACT, 8, 100, "cpu")
    cfg.shape_count = 6
    shapes = generate_shapes(6, 3, sizes)
    objects = shapes + shapes[:2]
    with open_franka(cfg) as env:
        assert env.task.objects == objects
        for ending in ([5, 6], [1], [2, 3, 7]):
            env.episode_length_buf[ending] = 99
            _, _, dones, _ = env.step(torch.zeros(8, 2))
            assert dones.nonzero()[:, 0].tolist() == ending
            assert_each_body_is_its_own(env, objects)

        lab = env.unwrapped
        positions, _, scales = lab.command_manager.get_term("goal").marker_poses()
        corners = [len(obj.outline) for obj in objects]
        goals = outlines_at(objects, env.task.conditions.goal)
        bars = zip(goals, lab.scene.env_origins, positions.split(corners), scales.split(corners), strict=True)
        for goal, origin, middles, lengths in bars:
            assert goal.exterior.distance(shapely.points((middles - origin)[:, :2].numpy())).max() < 1e-5
            assert lengths[:, 0].sum().item() == pytest.approx(goal.length, rel=1e-3)

        for yaw in (0.3, 0.3 - math.pi):
            assert_the_rod_meets_each_outline(env, objects, yaw)


def test_folders_of_boxes_and_of_meshes_are_dealt_in_turn_and_observed_as_in_the_planar_engine(tmp_path):
    write_prism_folder(tmp_path, flat_object("wedge", [(-0.06, -0.05), (0.07, -0.04), (0.0, 0.09)], 0.03, 0.2))
    folders = [find_object("tblock"), tmp_path, find_object("hammer")]
    with open_engine("isaaclab", folders, EXACT, 4, 100, "cpu") as env:
        objects = [load_object(folder) for folder in (*folders, folders[0])]
        assert_each_body_is_its_own(env, objects)
        conditions = env.task.conditions.rows(torch.arange(4))
        observed = env.get_observations()
        assert_the_rod_meets_each_outline(env, objects, yaw=0.3)
    with open_engine("planar", folders, EXACT, 4, 100, "cpu") as env:
        env.task.script = conditions
        env.reset()
        for group, expected in env.get_observations().items():
            # Beside a flat edge two corners tie, and rounding decides which of them a few features describe.
            assert ((observed[group] - expected).abs() > 0.02).sum() <= 4, group


@pytest.mark.parametrize(
    ("task", "frame"), [("Phys2Real-Push-TBlock-Franka", "contact"), (TASK, "object"), (TASK, "contact")]
)
def test_the_groups_follow_the_frame(task, frame):
    from phys2real_tasks.terms import term_cfgs

    cfg = task_cfg(f"env.task.frame={frame}", "env.observations.privileged.true_error.scale=2.0", task=task)
    terms = observation_terms(settings_of(cfg))
    for group in ("com", "true_com", "privileged"):
        assert [name for name, _ in term_cfgs(getattr(cfg.observations, group))] == [term.name for term in terms[group]]
    assert cfg.observations.privileged.true_error.scale == 2.0


@pytest.mark.parametrize("with_file", [False, True])
def test_overrides_change_the_general_task_and_nothing_else_of_it(tmp_path, with_file):
    changes = {
        "goal_yaw": "symmetric",
        "holds_still": False,
        "variety": {"size": (0.1, 0.2)},
        "trial": {"then": [(0.5, 0.1, 1.0)], "random": True},
        "tolerances": {"fine": (0.002, 0.02)},
        "workspace": {"polygon": [(0.3, -0.5), (0.8, -0.5), (0.8, 0.5), (0.3, 0.5)]},
        "pusher": {"kind": "hand"},
    }
    overrides = ["env.events.tracker.params.pose_latency=[0,0.1]"]
    for key, value in changes.items():
        named = {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}
        overrides += [f"env.task.{name}={each}" for name, each in named.items()]
    changes["randomisation"] = {"pose_latency": (0, 0.1)}
    if with_file:
        (tmp_path / "task.toml").write_text("window = 7")
        overrides.append(f"env.task_file={tmp_path}/task.toml")
        changes["window"] = 7

    cfg = task_cfg(*overrides, task=TASK)
    settings = settings_of(cfg)
    expected = changed(TaskFile(settings=GENERAL_TASK), changes).model_dump()
    assert cfg.task == {key: value for key, value in expected.items() if key not in ("rewards", "observations")}
    assert settings.pusher == Pusher(kind="hand")


@pytest.mark.parametrize(
    ("override", "cause"),
    [("env.task.frame=object", "need the contact frame"), ("env.shape_count=0", "shape_count is 0")],
)
def test_shapes_that_cannot_be_trained_on_are_refused(override, cause):
    from phys2real_tasks.env import FrankaPushEnv

    with pytest.raises(InputError, match=cause):
        FrankaPushEnv(task_cfg(override, task=TASK))


@pytest.mark.long
def test_a_scanned_box_of_one_collider_is_not_thrown(real_data, tmp_path):
    (folder := tmp_path / "box").mkdir()
    import_mesh(real_data / "depth/0000/meshes/gelatin_box.stl", folder, "box", 0.3, lay_flat=True)
    options = {"engine": "isaaclab", "methods": "dr", "episodes": 16, "seconds": 20, "out": tmp_path / "out"}
    assert len(read_colliders(folder / "object.usda")) == 1
    assert evaluate("any", object=folder, **options).results[0].success_rate > 0.8
