"""The trials that an evaluation's report animates, seen from above."""

import itertools
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from phys2real.core.episode import Episode
from phys2real.core.logs.selection import LIFTED
from phys2real.core.top_view import DrawnObject, TopView, TopViewMotion
from phys2real.evaluation.grid import Evaluation, ScenarioAndMethod
from phys2real.evaluation.outcomes import goals_in_force
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import Goal, Region, nearest_goal_poses

PLAYBACK_SPEED = 2
"""Animations play this many times as fast as real time."""
_MOST_FRAMES = 300
_HELD_SECONDS = 2.0
"""The last frame is held for this much of the trial's time, before the animation starts again [s]."""


def animation(evaluation: Evaluation, key: ScenarioAndMethod, index: int) -> str:
    """A kept trial as an animated SVG element.

    Args:
        evaluation: The evaluation.
        key: The trial's scenario and method.
        index: The trial's index.
    """
    run = evaluation.run
    episode = evaluation.episodes[key][index]
    last = len(episode.t) - 1
    stride = 1 + last // _MOST_FRAMES
    rows = np.arange(0, last + round(_HELD_SECONDS / run.settings.period) + stride, stride).clip(max=last)
    seconds = len(rows) * stride * run.settings.period / PLAYBACK_SPEED
    view = TopView(
        pusher=episode.rod[0],
        pusher_radius=run.settings.pusher.radius,
        workspace=run.workspace.outline(),
        table=run.surroundings.table,
        obstacles=episode.obstacles,
    )
    if evaluation.objects:
        return _of_several_objects(evaluation, episode, view, rows, seconds)

    assert episode.true_pose is not None and episode.belief is not None
    has_estimate = evaluation.outcomes[key][index].final_com is not None
    beliefs = episode.belief[rows, 0] if has_estimate else None
    view = replace(
        view,
        footprint=run.obj.footprint,
        pose=episode.true_pose[0],
        goals=[goal[-1] for _, goal in goals_in_force(episode, run)],
        com=episode.true_com,
        belief=None if beliefs is None else beliefs[0],
        pusher_paths=[episode.rod[rows]],
    )
    motion = TopViewMotion(seconds, episode.true_pose[rows], episode.rod[rows], beliefs)
    return view.to_svg("An animated push, seen from above", motion)


def _of_several_objects(
    evaluation: Evaluation, episode: Episode, view: TopView, rows: np.ndarray, seconds: float
) -> str:
    assert episode.pusher_height is not None
    poses = np.stack([track.true_pose for track in episode.objects if track.true_pose is not None], axis=1)
    goals = evaluation.run.protocol.object_goals
    objects = [
        DrawnObject(run.obj.footprint, start, _goal_polygon(run, goals.get(name), end))
        for (name, run), start, end in zip(evaluation.objects.items(), poses[0], poses[-1], strict=True)
    ]
    is_lifted = episode.pusher_height > TIP_CLEARANCE + LIFTED
    changes = list(itertools.pairwise([0, *(1 + np.flatnonzero(np.diff(is_lifted))), len(is_lifted)]))
    view = replace(
        view,
        objects=objects,
        pusher_paths=[episode.rod[first : end + 1] for first, end in changes if not is_lifted[first]],
        lifted_paths=[episode.rod[first : end + 1] for first, end in changes if is_lifted[first]],
    )
    motion = TopViewMotion(seconds, poses[rows], episode.rod[rows], is_lifted=is_lifted[rows])
    return view.to_svg("Objects that are pushed to their goals one at a time, seen from above", motion)


def _goal_polygon(run: ConfiguredRun, goal: Goal | None, last_pose: Array) -> ArrayLike:
    """The region, or the object's footprint at the pose that satisfies the goal and is nearest to its last one."""
    if goal is None:
        return ()
    if isinstance(goal, Region):
        return goal.corners
    return to_base_frame(
        np.array(run.obj.footprint), nearest_goal_poses(run.obj, last_pose, goal, run.settings.goal_yaw)
    )
