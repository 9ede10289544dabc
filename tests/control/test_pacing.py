"""Any speed and rate: the settings, and a controller whose arm lags and whose poses are late."""

import logging
import math

import numpy as np
import pytest
import shapely
import trimesh

from phys2real import Controller, InputError
from phys2real.commands.main import main
from phys2real.control.scenarios import choose_scenarios
from phys2real.evaluation.arranging import run_scenes
from phys2real.evaluation.outcomes import judge
from phys2real.evaluation.scenes import TableScene
from phys2real.evaluation.trials import run_trials, standard_trials
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.runs.run import ConfiguredRun, Run
from phys2real.task.file import TaskFile, read_task
from phys2real.task.surroundings import Obstacle

ELL = [(-0.06, -0.04), (0.08, -0.04), (0.08, 0.0), (-0.02, 0.0), (-0.02, 0.06), (-0.06, 0.06)]


def episodes_of(run, seconds, count=8, engine="planar", method="privileged", **fixed):
    scenarios = choose_scenarios(run.obj)[:1]
    trials = standard_trials(run, scenarios, count, 5)
    for name, value in fixed.items():
        getattr(trials, name)[:] = value
    steps = round(seconds * run.settings.rate)
    (batch,) = run_trials(run, scenarios, [method], trials, engine=engine, steps=steps, seed=0, device="cpu")
    return batch.episodes


def paced(speed, rate):
    return ConfiguredRun.open("any").with_object(ELL).with_pace(speed, rate)


@pytest.mark.parametrize(
    ("given", "speed", "rate"),
    [
        ({}, 0.1, 2.5),
        ({"speed": 0.25}, 0.25, 10),
        ({"speed": 0.5}, 0.5, 20),
        ({"speed": 0.05}, 0.05, 2.5),
        ({"rate": 20}, 0.1, 20),
        ({"speed": 0.2, "rate": 5}, 0.2, 5),
    ],
)
def test_keywords_and_the_task_file_set_the_same_pace(tmp_path, given, speed, rate):
    task = tmp_path / "task.toml"
    task.write_text("holds_still = true\n" + "".join(f"{key} = {value}\n" for key, value in given.items()))
    for controller in (Controller.load("any", object=ELL, **given), Controller.load("any", object=ELL, task=task)):
        assert (controller.run.settings.speed, controller.period) == pytest.approx((speed, 1 / rate))
        assert controller.run.is_paced == bool(given)


@pytest.mark.parametrize(
    "given", [{"speed": 0.51}, {"speed": 0.04}, {"speed": math.nan}, {"speed": "fast"}, {"rate": 21}, {"rate": 2}]
)
def test_a_speed_or_a_rate_out_of_range_is_refused_by_name(given, tmp_path, capfd):
    ((name, value),) = given.items()
    with pytest.raises(InputError, match=f"^{name} must be .*(metres a second|hertz)"):
        Controller.load("any", object=ELL, **given)
    assert main(["eval", "any", "--object", "tblock", f"--{name}={value}", "--out", str(tmp_path / "out")]) == 2
    assert name in capfd.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("speed = 25", "speed.*metres a second"), ("speed = 0.2\nmax_step = 0.02", "give one"), ("rate = 0", "rate")],
)
def test_a_task_file_with_an_unusable_pace_is_refused(tmp_path, text, message):
    (tmp_path / "task.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_task(tmp_path / "task.toml", TaskFile())


def test_a_rate_too_low_for_the_speed_gets_a_warning(caplog):
    with caplog.at_level(logging.WARNING):
        Controller.load("any", object=ELL, speed=0.25, rate=2.5)
    assert "reaches only 0.1 m/s" in caplog.text


@pytest.mark.parametrize(("speed", "rate", "seconds"), [(0.05, 20, 30), (0.1, 10, 16), (0.25, 10, 8), (0.5, 20, 6)])
def test_the_goal_is_reached_within_the_speed_limit_with_poses_150_ms_late(speed, rate, seconds):
    run = paced(speed, rate)
    episodes = episodes_of(run, seconds, pose_latency=0.15)
    assert sum(judge(each, run, seconds).success for each in episodes) >= 7
    for each in episodes:
        assert np.linalg.norm(np.diff(each.rod, axis=0), axis=1).max() <= speed / rate + 1e-5
        assert np.linalg.norm(each.target - each.rod, axis=1).max() <= speed * (1 / rate + 0.1) + 1e-5


def test_a_lagging_arm_is_still_over_twice_as_quick_at_two_and_a_half_times_the_speed():
    def mean_time(run):
        episodes = episodes_of(run, 20, count=16, tracking_lag=0.05, command_latency=0.03, pose_latency=0.1)
        return np.mean([judge(each, run, 20).time for each in episodes])

    assert mean_time(paced(0.25, 10)) < mean_time(paced(None, None)) / 2.2


def test_targets_do_not_run_away_from_a_pusher_that_is_blocked():
    controller = Controller.load("any", object=ELL, speed=0.25)
    controller.reset((0.5, -0.2, 0.0))
    leads = [math.dist(controller.step((0.5, 0.2, 0.0), (0.5, 0.45)), (0.5, 0.45)) for _ in range(20)]
    assert 0.02 < max(leads) <= 0.05 + 1e-9


def test_the_pusher_slows_down_beside_an_obstacle_and_touches_nothing():
    wall = Obstacle(polygon=[(0.47, -0.03), (0.53, -0.03), (0.53, 0.03), (0.47, 0.03)], height=0.04)
    run = paced(0.5, 20).with_surroundings(obstacles=(wall,))
    episodes = episodes_of(run, 20, count=4)
    assert [judge(each, run, 20).cause for each in episodes] == [None] * 4
    steps = np.concatenate([np.linalg.norm(np.diff(each.rod, axis=0), axis=1) for each in episodes])
    gaps = shapely.distance(
        shapely.Polygon(wall.polygon), shapely.points(np.concatenate([e.rod[1:] for e in episodes]))
    )
    assert steps.max() * 20 > 0.2 and steps[gaps < 0.06].max() * 20 < 0.15


def test_a_rounded_bar_that_a_fast_push_would_roll_is_pushed_slowly(tmp_path):
    turn = np.linspace(0, math.tau, 32, endpoint=False)
    y, z = (0.0105 * np.sign(each) * np.abs(each) ** 0.35 for each in (np.cos(turn), np.sin(turn)))
    trimesh.convex.convex_hull([(x, *yz) for x in (-0.06, 0.06) for yz in zip(y, z, strict=True)]).export(
        tmp_path / "bar.stl"
    )
    import_mesh(tmp_path / "bar.stl", tmp_path, "bar", 0.3, units="m", up="z")
    run = ConfiguredRun.open("any").with_object(tmp_path).with_pace(0.5, 20)
    assert 0.1 <= run.longest_step * 20 < 0.15
    assert ConfiguredRun.open("any").with_object("tblock").with_pace(0.25, 10).longest_step == 0.025
    assert not any(each.stop.reason == "toppled" for each in episodes_of(run, 3, count=4, engine="mujoco"))


def test_two_objects_change_places_at_speed_with_no_bump():
    run = paced(0.25, 10)
    starts = {"a": (0.5, 0.15, 0.0), "b": (0.5, -0.15, 1.0)}
    scene = TableScene(dict.fromkeys(starts, run), starts, {"a": starts["b"], "b": starts["a"]})
    ((outcome, episode),) = run_scenes([scene], "privileged", tolerance=(0.02, 0.1))
    assert (outcome.cause, outcome.bumped) == (None, ())
    is_flying = episode.pusher_height[1:] > 0.02
    assert np.linalg.norm(np.diff(episode.rod, axis=0), axis=1)[is_flying].max() > 0.02
    assert episode.pusher_height.min() > 0.002


@pytest.mark.slow
def test_a_run_that_is_trained_for_a_quick_task_learns_at_the_default_pace_and_then_runs_at_its_own(tmp_path):
    brief = [
        "--teacher-iterations=1",
        "--noise-iterations=1",
        "--student-iterations=1",
        "--num-envs=16",
        "--episodes=2",
    ]
    assert main(["train", "tblock", "--speed=0.25", *brief, "--no-verify", "--out", str(tmp_path / "run")]) == 0
    info = Run.open(tmp_path / "run").info
    assert {(phase.task(info.settings).rate, phase.task(info.settings).max_step) for phase in info.phases} == {
        (2.5, 0.04)
    }
    controller = Controller.load(tmp_path / "run")
    assert controller.period == 0.1 and controller.run.is_paced
