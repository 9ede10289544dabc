"""The outcome of one simulated trial, judged by the true poses: its success, its time and its estimation error."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from phys2real.core.belief import CONTRADICTION
from phys2real.core.episode import DIVERGED, FELL, TOPPLED, TOUCHED, Episode
from phys2real.evaluation.scenes import TableScene
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import Tolerance, is_tolerated, pose_error, to_base_frame, within
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import Goal, Region, footprint_at, nearest_goal_poses
from phys2real.task.scene import nearest_goal

TIME_LIMIT = "time_limit"
"""Why an episode stopped, if no failure ended it early."""
DONE = "settled"
"""Why a trial of several objects stopped, if the arranger found nothing more to do."""
STUCK = "stuck"
STRUCK = "struck"
MISSED = "missed"
"""The causes of failure that only trials of several objects have."""
IN_THE_WAY = 0.01
"""An object that has no goal may be moved aside for good if it starts this near to another's goal pose [m]."""
CONTACTS = 10
"""Estimates are scored at the step of this contact, and at the end."""
CONTACT_MOTION = (0.001, math.radians(1))
"""A contact is a control step in which the object moved or turned by more than this [m, rad]."""
CAUSES = {
    "time": "the object was not at the goal when the time was up",
    TOUCHED: "the object or the pusher touched an obstacle",
    TOPPLED: "the object tilted past 45°",
    FELL: "the object left the table, or its centre of mass passed the edge",
    DIVERGED: "the simulation diverged or threw the object",
    STUCK: "the arranger found no way to move the object",
    STRUCK: "the pusher came down on the object, or the arm above the pusher hit it",
    MISSED: "the arranger was done, but the object was not truly at its goal",
}
"""Why a trial failed, by the name of its cause."""


class ComError(NamedTuple):
    """The error of an estimate of the centre of mass, and its standard deviation, each along x and y (2,) [m]."""

    error: Array
    sigma: Array


@dataclass(frozen=True)
class Outcome:
    """The outcome of one trial. The tolerances are the task's.

    With several objects, all of them must be within a tolerance, the errors are the largest of any, and the time runs
    until they all are within the success tolerance for good. A trial that fails counts with its whole time limit.
    """

    cause: str | None
    """Why the trial failed, as one of `CAUSES`; None for a success."""
    tight: bool
    """Whether the object ended within the tight tolerance."""
    fine: bool
    """Whether it ended within the fine tolerance."""
    time: float
    """Time until the object was first within the success tolerance, summed over the goals [s]. A goal that it never
    reached counts with its whole time limit."""
    position_error: float
    """The distance to the goal at the end, or at the last step before the trial was cut short [m]."""
    yaw_error: float
    """The yaw error at the same step [rad]."""
    com_at_contacts: ComError | None
    """The estimate at contact number `CONTACTS`, if there were that many."""
    final_com: ComError | None
    """The estimate at the end. None if the method estimates nothing."""
    prior_is_contradicted: bool | None
    """Whether the pushes contradicted the prior. None if the method does not test its prior."""
    culprit: str | None = None
    """With several objects: the one that the `cause` concerns, if it concerns one."""
    detail: str = ""
    """With several objects: what the arranger said, if it was stuck."""
    moves: int | None = None
    """With several objects: how many times the pusher began to push one of them."""
    bumped: tuple[str, ...] = ()
    """With several objects: those that moved while another was being pushed, although that was not planned."""

    @property
    def success(self) -> bool:
        return self.cause is None


def goals_in_force(episode: Episode, run: ConfiguredRun) -> list[tuple[slice, Array]]:
    """For each goal of a simulated episode: its rows, and the nearest true pose (rows, 3) that satisfies it."""
    assert episode.true_pose is not None and episode.goal is not None
    scene = run.scene
    legs = []
    first = 0
    for last, tracked_goal in (*episode.earlier_goals, (len(episode.t) - 1, episode.goal)):
        rows = slice(first, last + 1)
        goal = without_offset(tracked_goal, run.settings.twin.correction)
        legs.append((rows, nearest_goal(goal, episode.true_pose[rows], scene.equal_yaws, scene.centroid)))
        first = last
    return legs


def judge(
    episode: Episode, run: ConfiguredRun, seconds: float, is_scored: bool = True, probing: float = 0.0
) -> Outcome:
    """The outcome of a simulated trial. It is a success if every goal was met when that goal's time ran out.

    Args:
        episode: The trial, with its true poses.
        run: The run, whose task gives the tolerances and the goals.
        seconds: The time limit for each goal [s].
        is_scored: Whether the episode's beliefs are estimates, which can be compared with the truth.
        probing: The further time that the first goal has, for a method that probes first [s].
    """
    pose = episode.true_pose
    assert pose is not None and episode.stop is not None
    tolerances = run.settings.tolerances
    legs = goals_in_force(episode, run)
    limits = [probing + seconds] + [seconds] * len(run.protocol.trial.then)
    ran_out = episode.stop.reason == TIME_LIMIT
    cause = "time" if ran_out else episode.stop.reason
    distances, angles = np.transpose([pose_error(pose[rows][-1], goal[-1]) for rows, goal in legs])

    def ends_within(tolerance: Tolerance) -> bool:
        return ran_out and bool(is_tolerated(distances, angles, tolerance).all())

    def time_to_reach(rows: slice, goal: Array, limit: float) -> float:
        at_goal = within(pose[rows], goal, tolerances.success)
        return float(episode.t[rows][at_goal.argmax()] - episode.t[rows][0]) if at_goal.any() else limit

    def com_error(row: int) -> ComError | None:
        if episode.belief is None or not is_scored:
            return None
        mean, sigma = episode.belief[row]
        return ComError(mean - episode.true_com, sigma.copy())

    contact_rows = 1 + np.flatnonzero(~within(pose[:-1], pose[1:], CONTACT_MOTION))
    return Outcome(
        cause=None if ends_within(tolerances.success) else cause,
        tight=ends_within(tolerances.tight),
        fine=ends_within(tolerances.fine),
        time=sum(time_to_reach(*leg, limit) for leg, limit in zip(legs, limits, strict=False))
        if ran_out
        else sum(limits),
        position_error=float(distances[-1]),
        yaw_error=float(angles[-1]),
        com_at_contacts=com_error(contact_rows[CONTACTS - 1]) if len(contact_rows) >= CONTACTS else None,
        final_com=com_error(-1),
        prior_is_contradicted=None if episode.doubt is None else bool(episode.doubt[-1] > CONTRADICTION),
    )


def judge_arrangement(episode: Episode, scene: TableScene, seconds: float, culprit: str | None = None) -> Outcome:
    """The outcome of a simulated trial of several objects. It is a success if every one was at its goal at the end.

    Args:
        episode: The trial, with the true poses of its `objects`.
        scene: The objects and their goals. One without a goal must be back at its start, unless that is in the way.
        seconds: The trial's time limit [s].
        culprit: The object that caused the episode's stop, or that was being pushed when the time ran out.
    """
    assert episode.stop is not None
    tolerances = scene.first_run.settings.tolerances
    goals = {name: scene.starts[name] for name in scene.runs if not _is_in_the_way(scene, name)} | dict(scene.goals)
    true_poses = {track.name: track.true_pose for track in episode.objects if track.true_pose is not None}
    errors = [_goal_errors(scene.runs[name], true_poses[name], goal) for name, goal in goals.items()]
    distances, angles = np.swapaxes(errors, 0, 1)  # (objects, rows) each
    is_region = np.array([[isinstance(goal, Region)] for goal in goals.values()])
    has_run_its_course = episode.stop.reason in (DONE, TIME_LIMIT)

    def is_met(tolerance: Tolerance) -> np.ndarray:
        return np.where(is_region, distances == 0, is_tolerated(distances, angles, tolerance))

    def ends_within(tolerance: Tolerance) -> bool:
        return has_run_its_course and bool(is_met(tolerance)[:, -1].all())

    cause: str | None = None
    if ends_within(tolerances.success):
        culprit = None
        unfinished_rows = np.flatnonzero(~is_met(tolerances.success).all(axis=0))
        seconds = float(episode.t[unfinished_rows.max(initial=-1) + 1])
    else:
        cause = {DONE: MISSED, TIME_LIMIT: "time"}.get(episode.stop.reason, episode.stop.reason)
        unmet = [name for name, is_there in zip(goals, is_met(tolerances.success)[:, -1], strict=True) if not is_there]
        if has_run_its_course and culprit not in unmet:
            culprit = unmet[0]
    return Outcome(
        cause=cause,
        tight=ends_within(tolerances.tight),
        fine=ends_within(tolerances.fine),
        time=seconds,
        position_error=float(distances[:, -1].max()),
        yaw_error=float(angles[:, -1].max()),
        com_at_contacts=None,
        final_com=None,
        prior_is_contradicted=None,
        culprit=culprit,
    )


def _goal_errors(run: ConfiguredRun, poses: Array, goal: Goal) -> tuple[Array, Array]:
    """The distance and the angle (n,) from poses (n, 3) to a goal. For a region: how far the object sticks out."""
    if not isinstance(goal, Region):
        return pose_error(poses, nearest_goal_poses(run.obj, poses, goal, run.settings.goal_yaw))
    corners = to_base_frame(np.array(run.obj.footprint), poses[:, None])
    distances = shapely.distance(goal.polygon, shapely.points(corners)).max(axis=1)
    # Where the region is concave, the object may stick out between two corners that are inside.
    is_covered = shapely.covers(goal.polygon, shapely.polygons(corners))
    return np.where(is_covered, 0.0, distances.clip(min=1e-6)), np.zeros(len(poses))


def _is_in_the_way(scene: TableScene, name: str) -> bool:
    """Whether the object starts on or beside the place that another takes up at its goal. A region has room."""
    at_start = footprint_at(scene.runs[name].obj, scene.starts[name])
    taken = [
        footprint_at(scene.runs[other].obj, goal)
        if len(goal) == 3
        else shapely.Point(goal).buffer(scene.runs[other].obj.radius)
        for other, goal in scene.goals.items()
        if not isinstance(goal, Region)
    ]
    return any(at_start.distance(place) <= IN_THE_WAY for place in taken)
