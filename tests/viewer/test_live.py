"""The demo's simulation, and the feed behind --view."""

import math
import os
import pickle
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import psutil
import pytest
import shapely
import torch

from phys2real import Controller, InputError
from phys2real.control.scenarios import choose_scenarios
from phys2real.evaluation.grid import Experiment, run_grid
from phys2real.evaluation.layouts import among_obstacles
from phys2real.evaluation.trials import standard_trials
from phys2real.geometry.poses import to_base_frame
from phys2real.hardware.records import DeploymentFolder
from phys2real.objects.pusher import Pusher
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.engines import open_engine
from phys2real.task.surroundings import Obstacle
from phys2real.viewer.demo_objects import MAX_UPLOAD_BYTES, import_upload, stock_objects
from phys2real.viewer.demo_simulation import DemoSimulation
from phys2real.viewer.live import ClipFrame, Conclusion, Finished, LiveFeed, live_page
from phys2real.viewer.live_deployment import DeploymentFeed
from phys2real.viewer.live_simulation import CLIP_STEPS, show_evaluation, show_training
from phys2real.viewer.scene import Moment, SceneObject, Scenery
from phys2real.viewer.serving import LOOPBACK, Address


def push_until_there(demo):
    for _ in range(400):
        demo.advance(0.1)
        if demo.has_arrived:
            return
    raise AssertionError(f"it is still at {demo.pose}")


@pytest.mark.parametrize("name", ["tblock", "bracket"])
def test_the_belief_finds_a_moved_weight_and_a_knocked_object_comes_back(name):
    demo = DemoSimulation(ConfiguredRun.open("any"), *stock_objects()[name][:2], "filter")
    demo.move_weight(-9, 0.0)
    prior = demo.moment.objects[0].belief
    push_until_there(demo)
    belief = demo.moment.objects[0].belief
    assert math.dist(belief.mean, demo.com) < 0.5 * math.dist(prior.mean, demo.com)
    assert max(belief.sigma) < max(prior.sigma)
    demo.knock()
    assert not demo.has_arrived
    push_until_there(demo)


def block(x, y, length=0.12, width=0.04):
    corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (length, width) / 2 + (x, y)
    return Obstacle(polygon=corners.round(4).tolist(), height=0.05)


@pytest.mark.slow
def test_whatever_is_done_to_the_demo_eval_accepts_its_task(tmp_path):
    random = np.random.default_rng(0)
    run = ConfiguredRun.open("any")
    choices = stock_objects()
    demo = DemoSimulation(run, choices["tblock"].obj, choices["tblock"].folder, "dr")
    for step in range(18):
        x, y, yaw = random.uniform((0.2, -0.6, -4), (0.8, 0.6, 4))
        with suppress(InputError):
            if step % 6 == 5:
                choice = choices["tblock" if demo.scenery.obj.name == "hammer" else "hammer"]
                demo = DemoSimulation(run, choice.obj, choice.folder, "dr", earlier=demo)
            elif step % 2:
                demo.set_goal(x, y, yaw)
            else:  # every other one is put where the object set out from
                demo.set_obstacles([*demo.obstacles[-2:], block(*(demo.start[:2] if step % 4 else (x, y)))])
        demo.advance(4.0)
        (tmp_path / "task.toml").write_text(demo.as_task())
        tried = run.with_task(tmp_path / "task.toml").with_object(demo.scenery.objects[0].folder)
        trials = standard_trials(tried, choose_scenarios(tried.obj)[:1], 1, seed=0)
        trials, (layout,) = among_obstacles(tried, trials, 1, seed=0)
        assert [*trials.start[0], *trials.goal[0]] == pytest.approx([*demo.start, *demo.goal])
        assert list(layout) == list(demo.obstacles)
    assert demo.obstacles


def test_a_goal_is_reached_by_entering_x_and_then_y_though_the_point_between_is_out_of_reach():
    demo = DemoSimulation(ConfiguredRun.open("any"), *stock_objects()["box"][:2], "dr")
    demo.set_goal(0.35, 0.5, 0.0)
    demo.set_goal(0.62, demo.goal[1], 0.0)
    assert math.hypot(*demo.goal[:2]) <= 0.66
    demo.set_goal(demo.goal[0], -0.1, 0.0)
    assert demo.goal.tolist() == [0.62, -0.1, 0.0]


def test_a_wall_that_leaves_no_route_is_refused_and_changes_nothing():
    demo = DemoSimulation(ConfiguredRun.open("any"), *stock_objects()["box"][:2], "dr")
    task = demo.as_task()
    with pytest.raises(InputError, match="no route"):
        demo.set_obstacles([block(0.5, 0.0, length=0.9)])
    assert demo.as_task() == task


def test_a_larger_object_is_put_clear_of_obstacles_that_stand_near_the_last_ones_places():
    choices = stock_objects()
    small = DemoSimulation(ConfiguredRun.open("any"), *choices["box"][:2], "dr")
    small.set_obstacles([block(0.5, -0.33), block(0.65, 0.15, length=0.04)])
    large = DemoSimulation(ConfiguredRun.open("any"), *choices["hammer"][:2], "dr", earlier=small)
    assert large.obstacles == small.obstacles
    for pose in (large.start, large.goal):
        footprint = shapely.Polygon(to_base_frame(large.scenery.obj.footprint, pose))
        assert not any(footprint.intersects(shapely.Polygon(each.polygon)) for each in large.obstacles)


@pytest.mark.parametrize(
    ("name", "size", "complaint"),
    [("../../a.exe", 9, "not a mesh"), ("a.stl", MAX_UPLOAD_BYTES + 1, "larger than 50 MB")],
)
def test_an_upload_that_cannot_be_a_mesh_never_reaches_the_disk(tmp_path, name, size, complaint):
    with pytest.raises(InputError, match=complaint):
        import_upload(name, bytes(size), "m", tmp_path / "1")
    assert not list(Path(tmp_path).iterdir())


def test_a_page_that_has_hung_or_gone_holds_up_nothing_and_loses_no_outcome():
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    feed = LiveFeed(sender)
    feed.begin("title", [])
    for step in range(5000):  # a send that waited would never return
        feed.show(step, [Moment([], np.zeros(3))])
    feed.conclude("It succeeded.")
    feed.finish()
    receiver.settimeout(30)
    messages = [pickle.loads(receiver.recv(2**16))]
    while not isinstance(messages[-1], Finished):
        messages.append(pickle.loads(receiver.recv(2**16)))
    assert 0 < sum(isinstance(message, ClipFrame) for message in messages) < 5000
    assert messages[-2] == Conclusion("It succeeded.")
    receiver.close()
    feed.show(0.0, [])
    sender.close()


def test_the_page_gives_way_to_the_work_though_it_has_a_session_of_its_own():
    with live_page(Address(LOOPBACK, 0), "train", ""):
        (page,) = (each for each in psutil.Process().children() if "phys2real.viewer.live_process" in each.cmdline())
        assert all(os.getpriority(os.PRIO_PROCESS, thread.id) >= 10 for thread in page.threads())
        for autogroup in Path(f"/proc/{page.pid}").glob("autogroup"):
            assert int(autogroup.read_text().split()[-1]) >= 10


def test_a_page_that_is_still_building_its_scene_when_the_work_ends_is_waited_for(monkeypatch, capfd, tblock):
    monkeypatch.setattr("phys2real.viewer.live.SILENCE_SECONDS", 0.0)
    with live_page(Address(LOOPBACK, 0), "eval", "", plays_every_clip=True) as feed:
        feed.begin("title", [Scenery([SceneObject(tblock, None)], Pusher())])
    assert "for the page to be opened" in capfd.readouterr().err


@pytest.fixture
def feed():
    return create_autospec(LiveFeed, instance=True)


def test_an_evaluation_sends_nine_trials_of_each_method_and_then_its_count(feed):
    experiment = Experiment({"tblock": ConfiguredRun.open("tblock")}, ["dr", "vlm"], 6, seconds=0.8)
    run_grid([experiment], spectate=partial(show_evaluation, feed))
    assert [call[0] for call in feed.method_calls] == ["begin", "show", "show", "show", "conclude"] * 2
    title, sceneries, seconds = feed.begin.call_args.args
    assert (title, len(sceneries), seconds) == ("vlm (prior only) on tblock. Shown here: 9 of 12 trials.", 9, 0.8)
    feed.conclude.assert_called_with("vlm on tblock: 0 of 12 trials succeeded.")


def test_training_sends_one_short_clip_however_fast_it_runs(feed, monkeypatch):
    monkeypatch.setattr("phys2real.viewer.live_simulation.time", SimpleNamespace(monotonic=lambda: 0.0))
    run = ConfiguredRun.open("tblock")
    with open_engine("planar", run.object_folder, run.settings, 16, 100, "cpu") as env:
        show_training(feed, run.trained, run.info.phases[0], env)
        for _ in range(CLIP_STEPS + 2):
            env.step(torch.zeros(16, env.num_actions))
    assert (feed.begin.call_count, feed.show.call_count) == (1, CLIP_STEPS)
    assert "9 of 16 environments" in feed.begin.call_args.args[0] and len(feed.show.call_args.args[1]) == 9


def test_a_deployment_is_captioned_by_its_own_clock_and_with_its_outcome(feed, released):
    folder = DeploymentFolder(released / "deployment")
    (trial,) = folder.trials()
    controller = Controller.load("tblock")
    controller.reset((0.5, -0.2, 0.0))
    poses = {"pose": (0.5, 0.2, 0.0), "goal": (0.5, -0.2, 0.0), "pusher_xy": (0.4, 0.3), "height": 0.01}
    deployment_feed = DeploymentFeed(feed, folder.deployment())
    deployment_feed.show(trial.number, controller, SimpleNamespace(phase="pushing", time=1.5, **poses))
    deployment_feed.conclude(trial)
    captions = [call.args[2] for call in feed.show.call_args_list]
    assert captions == ["Pushing, for 1.5 s so far.", f"Ended after {trial.duration:.1f} s of pushing."]
    assert feed.conclude.call_args.args[0].startswith(f"Trial 1 succeeded, {100 * trial.position_error:.1f} cm")
