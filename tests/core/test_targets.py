"""Targets that are not positions of the pusher are named, and those of any arm that follows them are not."""

import numpy as np
import pytest
from planted.catalogue import Plan
from planted.logs import write_planar_log

from phys2real import InputError, imitate
from phys2real.core.logs.reading import read_log
from phys2real.evaluation.logged_trials import open_setup, read_attempts
from phys2real.geometry.poses import rotate, to_object_frame

HEADER = "episode,t,object_x,object_y,object_yaw,pusher_x,pusher_y,target_x,target_y"
POSE, ROD, TARGET = slice(2, 5), slice(5, 7), slice(7, 9)
MISTAKES = {
    "steps": (lambda rows: rows[:, TARGET] - rows[:, ROD], "steps or velocities"),
    "steps in mm": (lambda rows: 1000 * (rows[:, TARGET] - rows[:, ROD]), "steps or velocities"),
    "velocities": (lambda rows: 10 * (rows[:, TARGET] - rows[:, ROD]), "steps or velocities"),
    "mm": (lambda rows: 1000 * rows[:, TARGET], "millimetres"),
    "cm": (lambda rows: 100 * rows[:, TARGET], "centimetres"),
    "pixels": (lambda rows: rows[:, TARGET] * (650, -650) + (20, 500), r"pixels .* about 1\.5"),
    "swapped": (lambda rows: rows[:, TARGET][:, ::-1], "swapped"),
    "y reversed": (lambda rows: rows[:, TARGET] * (1, -1), "another frame"),
    "shifted": (lambda rows: rows[:, TARGET] + (0.03, 0.0), r"another frame, which puts them [23]\.\d cm"),
    "turned": (lambda rows: rotate(rows[:, TARGET], np.array(0.2)), "another frame"),
    "on the object": (lambda rows: to_object_frame(rows[:, TARGET], rows[:, POSE]), "object's frame"),
    "never set": (lambda rows: 0 * rows[:, TARGET], "not where the pusher goes"),
}


@pytest.fixture(scope="module")
def simulated(simulate):
    episodes = simulate("vlm", 10, 15)
    rows = [np.column_stack([0 * e.t + n, e.t, e.pose, e.rod, e.target]) for n, e in enumerate(episodes)]
    return np.vstack(rows)


@pytest.fixture(scope="module")
def human(real_data):
    """The first 30 demonstrations of Push-T, whose targets lead the pusher by 3 cm at the median, at 1.5 mm a pixel."""
    table = np.loadtxt(real_data / "demonstrations/pusht.csv", delimiter=",", skiprows=1)
    table = table[table[:, 0] < 30]
    pusher, position, target = (0.0015 * table[:, first : first + 2] for first in (1, 3, 6))
    return np.column_stack([table[:, 0], 0.1 * np.arange(len(table)), position, table[:, 5], pusher, target])


def write(path, rows, target=None, header=HEADER):
    rows = rows if target is None else np.column_stack([rows[:, : TARGET.start], target])
    np.savetxt(path, rows, "%.6f", ",", header=header, comments="")
    return path


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("source", ["simulated", "human"])
def test_imitate_refuses_targets_that_are_not_positions_with_the_cause(request, tmp_path, source, mistake):
    rows = request.getfixturevalue(source)
    spoil, cause = MISTAKES[mistake]
    with pytest.raises(InputError, match=f"target_x and target_y .*{cause}"):
        imitate(write(tmp_path / "log.csv", rows, spoil(rows)), run="tblock", out=tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()


def test_diagnose_and_fit_are_told_the_cause_and_given_all_but_the_targets(simulated, tmp_path):
    rows = simulated[simulated[:, 0] == 0]
    path = write(tmp_path / "log.csv", rows, 1000 * rows[:, TARGET])
    (attempt,), (warning,) = read_attempts([path], open_setup("tblock"))
    assert attempt.episode.target is None and len(attempt.episode.t) == len(rows) and "target_x [mm]" in warning


def test_the_remedy_of_naming_the_unit_works(simulated, tmp_path):
    header = HEADER.replace("target_x,target_y", "target_x [mm],target_y [mm]")
    log = read_log(write(tmp_path / "log.csv", simulated, 1000 * simulated[:, TARGET], header), 0.07, in_full=True)
    assert not log.warnings and log.episodes[0].target[0] == pytest.approx(simulated[0, TARGET])


def test_human_demonstrations_are_accepted_together_and_one_by_one(human, tmp_path):
    for rows in (human, *(human[human[:, 0] == number] for number in range(30))):
        log = read_log(write(tmp_path / "log.csv", rows), 0.07, in_full=True)
        assert not any("target" in warning for warning in log.warnings)
        assert np.vstack([episode.target for episode in log.episodes]) == pytest.approx(rows[:, TARGET], abs=1e-6)


def test_stored_deployments_and_evaluations_keep_their_targets(checkout):
    paths = list((checkout / "tests/released").rglob("trial-*.csv"))
    logs = [read_log(path, 0.07, in_full=True) for path in paths]
    assert logs and all(not log.warnings and log.episodes[0].target is not None for log in logs)


@pytest.mark.parametrize(("flaw", "size"), [("speed_limit", 0.01), ("lag", 0.5)])
def test_an_arm_that_is_far_too_slow_keeps_its_targets_for_diagnosis(tmp_path, flaw, size):
    path = write_planar_log(Plan("slow", None, flaw, size, "tblock", 12), tmp_path, seconds=8)
    log = read_log(path, 0.07, in_full=True)
    assert not log.warnings and log.episodes[0].target is not None


def test_waypoints_far_ahead_of_the_pusher_are_accepted(tmp_path):
    t = np.arange(0, 12, 0.1)
    corners = np.array([(0.3, 0.0), (0.6, 0.0), (0.6, 0.3), (0.3, 0.3)])
    rod = np.column_stack([np.interp(t, [0, 4, 8, 12], axis) for axis in corners.T])
    rows = np.column_stack([0 * t, t, np.tile((0.45, 0.15, 0.0), (len(t), 1)), rod, corners[1 + (t // 4).astype(int)]])
    assert not read_log(write(tmp_path / "log.csv", rows), 0.07, in_full=True).warnings


def test_zeros_before_the_first_command_are_left_out_and_the_rest_kept(simulated, tmp_path):
    target = np.where(simulated[:, 1:2] == 0, 0.0, simulated[:, TARGET])
    log = read_log(write(tmp_path / "log.csv", simulated, target), 0.07, in_full=True)
    assert "10 target(s)" in log.warnings[0]
    assert all(np.isnan(each.target[0]).all() and np.isfinite(each.target[1:]).all() for each in log.episodes)


def test_a_goal_in_millimetres_is_named_and_judges_no_trial(simulated, tmp_path):
    goals = np.tile((500.0, -200.0, 0.0), (len(simulated), 1))
    path = write(tmp_path / "log.csv", np.hstack([simulated, goals]), header=f"{HEADER},goal_x,goal_y,goal_yaw")
    log = read_log(path, 0.07, in_full=True)
    assert "goal_x [mm]" in log.warnings[0] and all(episode.goal is None for episode in log.episodes)
