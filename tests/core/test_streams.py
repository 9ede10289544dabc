"""A log with a row for each message, as ROS exports it, reads as one with everything on each row."""

import csv

import numpy as np
import pytest

from phys2real.core.episode import rod_leaps
from phys2real.core.logs.reading import read_log

TIMES = 0.04 * np.arange(50)
TOPICS = {
    "arm": lambda t: {"pusher_x": 0.4 + 0.05 * t, "pusher_y": 0.0},
    "position": lambda t: {"object_x": 0.5 + 0.04 * t, "object_y": 0.0},
    "yaw": lambda t: {"object_yaw": 0.1 * t},
    "force": lambda t: {"force_x": 3.0 + t, "force_y": -t},
    "target": lambda t: {"target_x": 0.41 + 0.05 * t, "target_y": 0.0},
    "latency": lambda t: {"latency": 0.01 + 0.001 * t},
    "pose_age": lambda t: {"pose_age": 0.03 + 0.001 * t},
    "confidence": lambda t: {"confidence": 0.9 - 0.01 * t},
    "goal": lambda t: {"goal_x": 0.6, "goal_y": 0.1, "goal_yaw": 1.0},
}


def messages(topics, times=TIMES, delay=0.0):
    """A row at each of the times that holds all these topics, stamped `delay` later."""
    return [
        {"t": t + delay, **{name: cell for topic in topics for name, cell in TOPICS[topic](t).items()}} for t in times
    ]


@pytest.fixture
def read(tmp_path):
    def log_of(rows):
        with (tmp_path / "log.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
            writer.writeheader()
            writer.writerows(sorted(rows, key=lambda row: row["t"]))
        return read_log(tmp_path / "log.csv", 0.05, in_full=True)

    return log_of


@pytest.mark.parametrize("topic", sorted(TOPICS.keys() - {"arm", "position"}))
def test_a_topic_on_rows_of_its_own_gives_the_same_episode(read, topic):
    (expected,) = read(messages(TOPICS)).episodes
    delay = 0.0 if topic == "target" else 0.01
    log = read(messages(TOPICS.keys() - {topic}) + messages([topic], delay=delay))
    assert not log.warnings
    np.testing.assert_equal(vars(log.episodes[0]), vars(expected))


def test_a_fast_force_is_averaged_and_leaves_the_rows_as_they_were(read):
    forces = messages(["force"], np.arange(0.0005, TIMES[-1], 0.001))
    for index, row in enumerate(forces):
        row["force_x"] += (-1) ** index  # a vibration, which one sample in each row would keep
    (episode,) = read(messages(["arm", "position", "yaw"]) + forces).episodes
    assert episode.t == pytest.approx(TIMES)
    assert episode.force[1:-1, 0] == pytest.approx(3.0 + TIMES[1:-1])


def test_a_target_holds_from_its_own_time_until_the_next(read):
    sent = np.array([0.01, 0.41, 0.81, 1.21, 1.61])
    rows = messages(["arm"]) + messages(["position", "yaw"], delay=0.02) + messages(["target"], sent)
    (episode,) = read(rows).episodes
    last_sent = sent[np.searchsorted(sent, episode.t[1:], side="right") - 1]
    assert np.isnan(episode.target[0]).all() and np.isin(sent, episode.t).all()
    assert episode.target[1:, 0] == pytest.approx(0.41 + 0.05 * last_sent)


def test_between_two_episodes_a_stop_ends_the_first_and_a_goal_is_for_the_second(read):
    pushing = ["arm", "position", "yaw"]
    second = [row | {"pusher_y": 0.3} for row in messages(pushing, delay=20.0)]
    log = read([*messages(pushing), *messages(["goal"], [3.0]), {"t": 19.0, "stop": "force"}, *second])
    assert [(episode.goal, episode.stop and episode.stop.reason) for episode in log.episodes] == [
        (None, "force"),
        ((0.6, 0.1, 1.0), None),
    ]
    assert not log.warnings


def test_a_force_from_while_the_arm_was_silent_is_counted_in_a_warning(read):
    (warning,) = read(messages(["arm", "position", "yaw"]) + messages(["force"], [1.0, 9.0])).warnings
    assert "1 row(s)" in warning and "line 53" in warning


def test_a_message_during_a_leap_of_the_pusher_does_not_hide_the_leap(read):
    arm = [row | {"pusher_y": 0.1 * (row["t"] > 1.01)} for row in messages(["arm"])]
    (episode,) = read(arm + messages(["position", "yaw"], delay=0.02)).episodes
    assert np.count_nonzero(rod_leaps(episode)) == 1


@pytest.mark.parametrize("lacking", ["force_y", "target_x", "goal_yaw"])
def test_a_vector_that_lacks_a_part_is_not_dropped_in_silence(read, lacking):
    (warning,) = read([row | {lacking: ""} for row in messages(TOPICS)]).warnings
    assert f"has no {lacking}" in warning
