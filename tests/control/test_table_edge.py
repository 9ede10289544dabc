"""The table's edge: its polygon, the goals and starts that are refused, and the guard on each push."""

import math

import numpy as np
import pytest
import shapely

from phys2real import Belief, Controller, InputError, Method, evaluate
from phys2real.control.scenarios import Scenario
from phys2real.evaluation.trials import run_trials, standard_trials
from phys2real.geometry.poses import to_base_frame
from phys2real.runs.run import ConfiguredRun
from phys2real.task.file import TaskFile, read_task

BAR = [(-0.03, -0.1), (0.03, -0.1), (0.03, 0.1), (-0.03, 0.1)]
PRIOR = Belief((0.0, 0.0), (0.02, 0.02))
L_SHAPED = [(0.0, -0.6), (0.0, 0.6), (0.9, 0.6), (0.9, 0.0), (0.6, 0.0), (0.6, -0.6)]


def test_a_table_comes_from_a_keyword_or_a_task_file_in_either_order(tmp_path):
    task = tmp_path / "task.toml"
    task.write_text(f"table = {[list(corner) for corner in L_SHAPED[::-1]]}")
    controller = Controller.load("any", PRIOR, "vlm", object=BAR, table=L_SHAPED)
    assert controller.table == read_task(task, TaskFile()).surroundings.table
    assert shapely.Polygon(controller.table).equals(shapely.Polygon(L_SHAPED))
    controller.set_table([])
    assert controller.table == ()


@pytest.mark.parametrize(
    ("corners", "message"),
    [
        ([[0, -600], [900, -600], [900, 600]], "in metres"),
        ([[0, 0], [1, 1], [1, 0], [0, 1]], "crosses itself"),
        ([[0, 0], [1, 1]], "2 distinct corners"),
        ([0.9, 0.6], r"list of \(x, y\) corners"),
    ],
)
def test_a_bad_table_is_named(tmp_path, corners, message):
    with pytest.raises(InputError, match=message):
        Controller.load("any", PRIOR, "vlm", object=BAR, table=corners)
    (tmp_path / "task.toml").write_text(f"table = {corners}")
    with pytest.raises(InputError, match=message):
        read_task(tmp_path / "task.toml", TaskFile())


EDGE = -0.25
TABLE = [(0.0, EDGE), (1.0, EDGE), (1.0, 0.8), (0.0, 0.8)]
HEAVY_END = Belief((0.0, 0.06), (0.004, 0.004))
OVERHANG = (0.5, EDGE - 0.01, 0.0)
"""The bar's heavy end is 5 cm inside the edge, and more than half of the bar is beyond it."""


def load(prior, method="filter", table=TABLE):
    return Controller.load("any", prior, method, object=BAR, table=table)


def test_a_goal_may_overhang_only_with_the_centre_of_mass_on_the_table():
    controller = load(HEAVY_END)
    controller.reset(OVERHANG)
    with pytest.raises(InputError, match=r"could be 8.2 cm beyond the table's edge.*Move the goal 10 cm"):
        controller.set_goal((*OVERHANG[:2], math.pi))
    controller.set_goal(OVERHANG[:2])  # some yaws are safe


@pytest.mark.parametrize(("prior", "method"), [(None, "filter"), (HEAVY_END, "vlm"), (HEAVY_END, "dr")])
def test_a_wide_belief_or_one_that_no_push_can_correct_allows_no_such_overhang(prior, method):
    controller = load(prior, method)
    controller.reset((0.5, EDGE + 0.12, 0.0))
    with pytest.raises(InputError, match="table's edge"):
        controller.reset(OVERHANG)


def test_a_start_at_the_edge_is_refused_and_so_is_an_object_that_is_moved_there():
    controller = load(HEAVY_END)
    controller.reset((0.5, 0.2, 0.0))
    controller.step((0.5, 0.0, 0.0), (0.6, 0.0))
    with pytest.raises(InputError, match=r"Where the object lies.*beyond the table's edge") as refusal:
        controller.step((0.5, EDGE + 0.05, math.pi), (0.6, 0.0))
    with pytest.raises(InputError) as in_preflight:
        controller.check_route((0.5, EDGE + 0.05, math.pi), [(0.5, 0.2, 0.0)])
    assert str(in_preflight.value) == str(refusal.value)
    controller.step((0.5, 0.0, 0.0), (0.6, 0.0))


def test_an_edge_that_is_found_in_mid_trial_stops_a_push_to_a_goal_beyond_it():
    controller = load(HEAVY_END, table=[])
    controller.reset((0.5, -0.35, 0.0))
    controller.step((0.5, 0.1, 0.0), (0.5, 0.25))
    controller.set_table(TABLE)
    with pytest.raises(InputError, match=r"At the goal \(0.5, -0.35\)"):
        controller.step((0.5, 0.1, 0.0), (0.5, 0.25))


def test_a_route_goes_around_a_notch_in_the_table():
    notched = shapely.box(0.0, -0.8, 1.0, 0.8).difference(shapely.box(0.55, -0.05, 1.0, 0.05))
    controller = load(Belief((0.0, 0.0), (0.005, 0.005)), table=notched.exterior.coords)
    (route,) = controller.check_route((0.6, 0.25, 0.0), [(0.6, -0.25, 0.0)])
    assert notched.buffer(-0.025).contains(shapely.LineString(route[:, :2]))


def test_an_edge_that_is_far_from_the_workspace_changes_no_push(drive):
    paths = []
    for table in ([], shapely.box(-0.5, -1.5, 1.5, 1.5).exterior.coords):
        controller = load(PRIOR, "vlm", table)
        controller.reset((0.5, -0.2, 0.0))
        paths.append(drive(controller, (0.5, 0.2, 2.0), (0.45, 0.35), 20)[0])
    assert paths[1] == pytest.approx(paths[0], abs=1e-5) and paths[0][-1, 1] < 0.1


def test_the_object_is_pushed_to_a_goal_at_which_it_overhangs(drive):
    controller = load(HEAVY_END)
    controller.reset(OVERHANG)
    poses, error = drive(controller, (0.5, 0.1, 1.0), (0.5, 0.3), 90, com=HEAVY_END.mean, noise=0.0005)
    assert error is None and math.dist(poses[-1, :2], OVERHANG[:2]) < 0.03
    assert to_base_frame(np.array(HEAVY_END.mean), poses)[:, 1].min() > EDGE


@pytest.mark.parametrize(
    "start", [(0.5, 0.1, 1.0), (0.5, EDGE + 0.07, 0.0)], ids=["from afar", "with no time to learn"]
)
def test_a_confident_prior_at_the_wrong_end_drops_nothing(drive, start):
    true_com = np.array([0.0, -0.05])
    controller = load(HEAVY_END)
    controller.reset(OVERHANG)
    poses, _ = drive(controller, start, (0.5, start[1] + 0.14), 60, com=true_com, noise=0.001)
    assert to_base_frame(true_com, poses)[:, 1].min() > EDGE


def test_what_the_pushes_have_taught_counts_for_where_the_object_may_lie(drive):
    controller = load(None)
    controller.reset((0.5, -0.1, 0.0))
    drive(controller, (0.5, 0.3, 2.0), (0.5, 0.42), 50, com=HEAVY_END.mean)
    overhanging = (0.5, EDGE + 0.05, 0.0)
    controller.step(overhanging, (0.6, -0.2))
    controller.reset((0.5, -0.1, 0.0))
    with pytest.raises(InputError, match="Where the object lies"):
        controller.step(overhanging, (0.6, -0.2))


class Bulldozer:
    """A policy that pushes towards the edge, whatever its goal."""

    finds_routes = True

    def __init__(self, run):
        pass

    def reset(self, scene, goal):
        pass

    def act(self, frame, beliefs):
        return frame.object_pose[:, :2] + (0.0, -0.03)


bulldozer = Method(policy=Bulldozer)


@pytest.mark.parametrize(("com_y", "ending"), [(0.0, "time_limit"), (-0.2, "fell")])
def test_in_trials_the_guard_stops_a_reckless_policy_and_a_fall_is_judged_by_the_true_com(com_y, ending):
    """No controller can foresee a centre of mass that lies outside its object, so that one does pass the edge."""
    run = ConfiguredRun.open("any").with_object("tblock").with_surroundings(table=tuple(TABLE))
    run = run.with_protocol(
        trial=run.protocol.trial.model_copy(update={"start": (0.5, 0.0, 0.0), "goal": (0.5, 0.2, 0.0)})
    )
    scenarios = [Scenario("scenario", (0.0, com_y), PRIOR, "the test")]
    trials = standard_trials(run, scenarios, 4, seed=0)
    trials.rod_start[:] = trials.rod_start.new_tensor((0.5, 0.15))
    (batch,) = run_trials(
        run, scenarios, [f"{__name__}:bulldozer"], trials, engine="planar", steps=30, seed=0, device="cpu"
    )
    assert ending in {episode.stop.reason for episode in batch.episodes}
    for episode in batch.episodes:
        is_over = to_base_frame(episode.true_com, episode.true_pose)[:, 1] < EDGE
        assert not is_over[:-1].any() and is_over[-1] == (episode.stop.reason == "fell")
        assert com_y or (not is_over.any() and episode.true_pose[-1, 1] < -0.05)


def test_eval_refuses_a_goal_in_the_controllers_words(tmp_path):
    task = tmp_path / "task.toml"
    task.write_text(f"table = {[list(corner) for corner in TABLE]}\n[trial]\ngoal = [0.5, -0.24, 3.14]")
    with pytest.raises(InputError, match="table's edge") as in_eval:
        evaluate(
            "any", object="hammer", task=task, methods=["filter"], prior=HEAVY_END, episodes=2, out=tmp_path / "out"
        )
    with pytest.raises(InputError) as in_controller:
        Controller.load("any", HEAVY_END, object="hammer", task=task).reset((0.5, -0.24, 3.14))
    assert str(in_eval.value) == str(in_controller.value)
