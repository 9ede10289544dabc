import numpy as np
import pytest
import shapely

import phys2real
from phys2real import InputError, Obstacle
from phys2real.evaluation.layouts import GATE_SPARE
from phys2real.evaluation.trials import Touches
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.outline import narrowest
from phys2real.objects.pusher import Pusher
from phys2real.sim.world import Motion, at_pushing_height
from phys2real.viewer.replays import read_replays

BLOCK = "[[obstacles]]\npolygon = [[0.47, {0}], [0.53, {0}], [0.53, {1}], [0.47, {1}]]\n"


def evaluate(tmp_path, task, run="any", **options):
    (tmp_path / "task.toml").write_text(task)
    return phys2real.evaluate(run, task=tmp_path / "task.toml", out=tmp_path / "out", **options)


@pytest.mark.parametrize("layout", ["clutter", "gate"])
def test_the_shipped_run_takes_the_hammer_through_drawn_layouts(tmp_path, layout):
    task = f'[trial]\nlayout = "{layout}"\nseconds = 50'
    evaluated = evaluate(tmp_path, task, object="hammer", methods="privileged", episodes=5)
    (evaluation,) = evaluated.findings.evaluations
    assert evaluated.results[0].success_rate > 0.5

    (episode,) = (kept[evaluation.example] for kept in evaluation.episodes.values())
    solids = list(map(shapely.Polygon, episode.obstacles))
    outline = evaluation.run.obj.outline
    assert shapely.LineString([episode.true_pose[0, :2], episode.goal[:2]]).distance(solids).min() < 0.1
    assert not any(shapely.Polygon(to_base_frame(outline, pose)).intersects(solids).any() for pose in episode.true_pose)
    if layout == "gate":
        assert solids[0].distance(solids[1]) == pytest.approx(narrowest(outline).metres + GATE_SPARE, abs=1e-5)
    else:
        assert list(map(len, evaluation.trials.layouts)) == [1, 2, 3, 4, 5]
    assert read_replays(evaluated.folder).trials[0].scenery.obstacles
    assert '<g class="obstacle">' in evaluated.report.read_text()


def test_the_examples_gate_is_passed(checkout, tmp_path):
    task = (checkout / "examples/gate.toml").read_text()
    assert (
        evaluate(tmp_path, task, object="hammer", methods="dr", episodes=4, seconds=50).results[0].success_rate >= 0.5
    )


def test_a_controller_that_takes_obstacles_is_given_them(tmp_path, own_module):
    own_module(
        "wrapped", "from phys2real import Controller\nmake = lambda run, prior: Controller.load(run, prior, 'vlm')"
    )
    options = {"methods": "wrapped:make", "episodes": 2, "scenarios": "top", "object": "tblock"}
    (result,) = evaluate(tmp_path, BLOCK.format(-0.02, 0.02), **options).results
    assert result.successes and "touched" not in result.failures  # the block is on the straight line to the goal


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (BLOCK.format(-0.22, -0.18), "over the goal"),
        (BLOCK.format(0.18, 0.22), "over the object's start"),
        ("obstacles = [[[0.2, 0.0], [0.9, 0.0], [0.9, 0.01], [0.2, 0.01]]]", "There is no route"),
        ("obstacles = [[[0.4, 0.0], [0.5, 0.1], [0.5, 0.0], [0.4, 0.1]]]", "crosses itself"),
    ],
)
def test_a_trial_that_has_no_route_is_refused_and_leaves_no_folder(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        evaluate(tmp_path, task, "tblock", methods="vlm", episodes=1)
    assert not (tmp_path / "out").exists()


def test_a_touch_counts_at_any_moment_of_a_step_and_by_the_wrist_too(tblock):
    corners = shapely.box(0.5, 0.0, 0.52, 0.02).exterior.coords[:-1]
    low, tall = ((Obstacle(polygon=corners, height=height),) for height in (0.05, 0.13))
    trail = np.tile([0.5, 0.4, 0.0, 0.4, 0.01], (5, 8, 1))
    trail[1, 3, :2] = (0.51, 0.01)
    trail[2, 5, 3] = 0.4905
    trail[3, 5, 3] = 0.4895
    motion = Motion(trail[:, :, None, :3], at_pushing_height(trail[..., 3:]), {})
    has_touched = Touches(tblock, Pusher(), [low] * 4 + [tall]).find(motion)
    assert np.flatnonzero(has_touched).tolist() == [1, 2, 4]
