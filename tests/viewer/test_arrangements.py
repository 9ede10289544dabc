"""Several objects in replays, videos and live pages. What is shown is checked against the logs' own text."""

import csv
import json
import math
from dataclasses import replace
from functools import partial
from unittest.mock import create_autospec

import numpy as np
import pytest
from PIL import Image, ImageSequence

import phys2real
from phys2real.commands.deploy import DeployConfig
from phys2real.core.episode import Episode, ObjectTrack
from phys2real.evaluation.grid import run_grid
from phys2real.evaluation.options import EvaluationOptions
from phys2real.evaluation.planning import plan_evaluation
from phys2real.hardware.deployment import carry_out
from phys2real.hardware.deployment_plan import plan_deployment
from phys2real.objects.pusher import Pusher
from phys2real.task.goals import Region
from phys2real.viewer import appearance
from phys2real.viewer.live import LiveFeed
from phys2real.viewer.live_deployment import DeploymentFeed
from phys2real.viewer.live_simulation import show_evaluation
from phys2real.viewer.replays import read_replays
from phys2real.viewer.scene import SceneObject, Scenery, describe_move, moment_at
from phys2real.viewer.side_panel import describe_objects
from phys2real.viewer.video import Panel, write_video

REGION = [[0.35, 0.2], [0.65, 0.2], [0.65, 0.45], [0.35, 0.45]]


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def numbers(row, *columns):
    return [float(row[column]) for column in columns]


@pytest.fixture(scope="module")
def sorting(write_table):
    """A task with the foot, in which one bar goes to a pose and another into a region."""
    return write_table(
        '[pusher]\nkind = "foot"',
        left=("I", f"start = [0.5, 0.17, 1.57]\nregion = {REGION}"),
        right=("I", "start = [0.5, -0.1, 0.0]\ngoal = [0.45, -0.1, 0.0]"),
    )


def test_a_replay_shows_each_object_where_its_log_has_it_through_a_swap(write_table, tmp_path):
    task = write_table(
        bar=("I", "start = [0.5, 0.1, 0]\ngoal = [0.5, -0.1, 0]"),
        tee=("T", "start = [0.5, -0.1, 0]\ngoal = [0.5, 0.1, 0]"),
    )
    folder = phys2real.evaluate("any", task=task, episodes=1, out=tmp_path / "out").folder
    (trial,) = read_replays(folder).trials
    scenery, episode, rows = trial.scenery, trial.episode(), rows_of(trial.log)
    moments = [moment_at(scenery, episode, float(row["t"])) for row in rows]
    for row, moment in zip(rows, moments, strict=True):
        assert moment.tip == pytest.approx(numbers(row, "pusher_x", "pusher_y", "pusher_height"))
        assert {None: "", 0: "bar", 1: "tee"}[moment.pushed] == row["object_name"]
        for number, state in enumerate(moment.objects, start=1):
            assert state.pose[:2] == pytest.approx(numbers(row, f"object{number}_true_x", f"object{number}_true_y"))
    assert max(moment.tip[2] for moment in moments[5:-5]) > 0.03

    captions = [caption for caption in dict.fromkeys(describe_move(scenery, each) for each in moments) if caption]
    assert captions[0].endswith("out of the way")
    assert sorted(captions[1:]) == ["Pushing bar to its goal", "Pushing tee to its goal"]
    (conditions,) = rows_of(folder / "trials.csv")
    for number, (name, y) in enumerate((("bar", -0.1), ("tee", 0.1)), start=1):
        end = moments[-1].objects[number - 1]
        last_push = [row for row in rows if row["object_name"] == name][-1]
        assert end.goal.tolist() == [0.5, y, 0]
        assert end.belief.mean == pytest.approx(numbers(last_push, "com_x", "com_y"))
        true_com = numbers(conditions, f"object{number}_com_x", f"object{number}_com_y")
        assert end.true_com == pytest.approx(true_com, abs=1e-5)


@pytest.fixture
def two_blocks(tblock):
    """A made-up trial of 60 s. The second block crosses into its region, and the first is lost after 30 s."""
    objects = [
        SceneObject(tblock, None, "lost", (0.3, -0.6, 0.0)),
        SceneObject(tblock, None, "moved", Region([(0.3, 0.4), (0.7, 0.4), (0.7, 0.8), (0.3, 0.8)])),
    ]
    moved = np.array([(0.5, y, 0.0) for y in (0.0, 0.3, 0.6)])
    lost = np.array([(0.6, -0.4, 0.0)] * 2 + [(np.nan,) * 3])
    tracks = ObjectTrack("moved", moved), ObjectTrack("lost", lost)  # a log's order need not be the scenery's
    rod = np.array([(0.25, 0.0), (0.25, 0.1), (0.25, 0.0)])
    episode = Episode(np.array([0.0, 30, 60]), moved, rod, objects=tracks, pushed=np.zeros(3, int))
    return Scenery(objects, Pusher()), episode


def test_an_object_that_is_lost_stays_where_it_was_last_seen(two_blocks):
    scenery, episode = two_blocks
    assert describe_objects(scenery, moment_at(scenery, episode, 15))[2] == "moved: not in its region"
    end = moment_at(scenery, episode, 60)
    assert end.objects[0].pose.tolist() == [0.6, -0.4, 0]
    assert describe_objects(scenery, end) == [
        "Pushing moved into its region.",
        "lost: not seen",
        "moved: in its region",
    ]


def test_a_gif_is_sped_up_and_keeps_every_object_in_sight_in_its_own_colour(two_blocks, tmp_path, monkeypatch):
    monkeypatch.setattr("phys2real.viewer.video.GIF_SECONDS", 0.3)
    monkeypatch.setattr("phys2real.viewer.video.LAST_SECONDS", 0.05)
    write_video(tmp_path / "a.gif", [Panel("", *two_blocks)], "")
    frames = [np.asarray(frame.convert("RGB"), int) for frame in ImageSequence.Iterator(Image.open(tmp_path / "a.gif"))]
    assert len(frames) == 4

    def columns(frame, channel):
        others = np.delete(frame, channel, axis=2).max(axis=2)
        return np.nonzero(frame[..., channel] > others + 45)[1]

    assert columns(frames[0], 2).min() > 5 and columns(frames[0], 2).max() < 270  # the blue one is on the left
    assert np.median(columns(frames[0], 1)) + 100 < np.median(columns(frames[-1], 1))
    assert columns(frames[-1], 1).max() < 635


def test_the_foot_is_drawn_wider_than_its_shank_and_another_arm_is_not_drawn_as_a_franka(two_blocks):
    scenery = replace(two_blocks[0], pusher=Pusher(kind="foot"), has_franka=False)
    parts = appearance.arm_parts(scenery)
    assert {part.link for part in parts} == {7}
    lowest, shank, *_ = sorted(parts, key=lambda part: -part.mesh.bounds[1, 2])  # the link's z points down
    assert lowest.mesh.extents[0] == pytest.approx(2 * scenery.pusher.radius, abs=0.001)
    assert lowest.mesh.extents[0] > shank.mesh.extents[0]


def test_an_evaluation_sends_its_tables_with_their_goals(sorting):
    feed = create_autospec(LiveFeed, instance=True)
    grid = plan_evaluation(EvaluationOptions(runs=("any",), task=sorting, episodes=2, seconds=0.8))
    run_grid(grid, spectate=partial(show_evaluation, feed))
    title, sceneries, _ = feed.begin.call_args.args
    assert "on left and right. Shown here: 2 of 2 trials" in title
    assert [each.goal for each in sceneries[1].objects] == [Region(REGION), (0.45, -0.1, 0.0)]
    _, moment = feed.show.call_args_list[0].args[1]
    assert [each.pose[1] for each in moment.objects] == pytest.approx([0.17, -0.1], abs=0.002)
    assert moment.tip[2] > 0.03 and moment.objects[moment.pushed].belief is not None
    feed.conclude.assert_called_once_with("filter on left and right: 0 of 2 trials succeeded.")


@pytest.mark.slow
def test_an_arrangement_on_an_arm_is_one_live_clip_and_one_replay(sorting, tmp_path):
    feed, folder = create_autospec(LiveFeed, instance=True), tmp_path / "out"
    plan = plan_deployment(DeployConfig(run="any", robot="sim", task=sorting))
    (arrangement,) = carry_out(plan, folder, partial(DeploymentFeed, feed)).trials
    order = [move.pushed for move in arrangement.moves]
    assert set(order) == {"left", "right"}
    ends = [each["end"] for each in json.loads((folder / "arrangement-001.json").read_text())["objects"].values()]

    replays = read_replays(folder)
    (trial,) = replays.trials
    assert trial.success == arrangement.success and trial.scenery.pusher.kind == "foot"
    episode = trial.episode()
    replayed = [moment_at(trial.scenery, episode, time) for time in np.arange(0, episode.t[-1] + 0.1, 0.1)]
    assert len(episode.t) == sum(len(rows_of(log)) for log in folder.glob("*-00?.csv"))
    assert max(map(math.dist, (each.tip for each in replayed), (each.tip for each in replayed[1:]))) < 0.03

    feed.begin.assert_called_once()
    feed.conclude.assert_called_once_with(str(arrangement))
    live = [call.args[1][0] for call in feed.show.call_args_list]
    for scenery, moments in ((trial.scenery, replayed), (feed.begin.call_args.args[1][0], live)):
        pushed = dict.fromkeys(scenery.objects[each.pushed].name for each in moments if each.pushed is not None)
        assert list(pushed) == list(dict.fromkeys(order))
        assert np.allclose([each.pose[:2] for each in moments[-1].objects], np.array(ends)[:, :2], atol=0.005)
        assert all(each.belief is not None for each in moments[-1].objects)
        assert moments[-1].objects[0].goal == Region(REGION)
