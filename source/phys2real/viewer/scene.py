"""What the pages and the videos draw: the `Scenery` that stays the same, and a `Moment` of a trial.

Logs hold planar poses, so an object is always drawn flat on the table, even if it toppled. This module also has the
pages' descriptions of the methods. It needs no drawing library, so `eval`, `train` and `deploy` can import it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phys2real.core.belief import Belief
from phys2real.core.episode import Episode
from phys2real.core.text import printable
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import pose_error, wrap
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.task.goals import Goal, Region, footprint_at, is_goal_met
from phys2real.task.scene import GoalYaw, equal_yaws, nearest_goal
from phys2real.task.surroundings import Layout, TablePolygon

MOST_UNCROWDED = 4
"""More objects than this are a crowd, in which names of the usual size would cover each other."""
_TRAIL_SECONDS = 3.0
"""Among several objects, only this much of the pusher's path is replayed, or it would cross them all."""
_AIMED_AT_GOAL = (0.02, 0.1)
"""A move whose aim is this near to an object's goal is a move to that goal [m, rad]."""


class ObjectState(NamedTuple):
    """One object at one time, in the robot's base frame [m, rad]. What is not known is None."""

    pose: Array | None
    """(3,): its x, y and yaw."""
    goal: Array | Region | None = None
    """The goal pose (3,), or the region that it is to end in."""
    belief: Belief | None = None
    """The estimate of its centre of mass."""
    true_com: Array | None = None
    """(2,): its true centre of mass, in its own frame."""
    waypoint: Array | None = None
    """(3,): a pose that is outlined: where it is being parked, or where a single object set out."""
    is_seen: bool = True
    """If false, `pose` is where it was last seen."""


@dataclass(frozen=True)
class SceneObject:
    """An object in a scene. Only the objects of an arrangement have a `name` and the fields after it."""

    obj: PushObject
    folder: Path | None
    """The folder with the object's mesh. Without one, the object is drawn as a prism."""
    name: str = ""
    goal: Goal | None = None
    goal_yaw: GoalYaw = "exact"
    true_com: Point | None = None
    """In its own frame [m]."""

    def state(self, pose: Array | None, belief: Belief | None, aim: Sequence[float] | None = None) -> ObjectState:
        """The object in an arrangement. If several yaws satisfy its goal, that is shown at the nearest one.

        Args:
            pose: Its pose (3,).
            belief: The estimate of its centre of mass.
            aim: The pose that it is being pushed towards, if it is being pushed.
        """
        goal: Array | Region | None = self.goal if isinstance(self.goal, Region) else None
        if isinstance(self.goal, tuple):
            goal = np.array((*self.goal, 0.0)[:3])
            if pose is not None:
                goal = nearest_goal(goal, pose, self._equal_yaws, np.array(self.obj.centroid[:2]))
        is_parked = aim is not None and not (
            self.goal is not None and is_goal_met(self.obj, aim, self.goal, _AIMED_AT_GOAL, self.goal_yaw)
        )
        true_com = None if self.true_com is None else np.array(self.true_com)
        return ObjectState(pose, goal, belief, true_com, np.array(aim) if is_parked else None)

    @cached_property
    def _equal_yaws(self) -> Array:
        is_position = isinstance(self.goal, tuple) and len(self.goal) == 2
        return np.array(equal_yaws(self.obj, "free" if is_position else self.goal_yaw))

    def error(self, state: ObjectState) -> str:
        """How far the object is from its goal, in words."""
        if state.pose is None or not state.is_seen:
            return "not seen"
        if state.goal is None:
            return "no goal"
        if isinstance(state.goal, Region):
            is_inside = state.goal.polygon.covers(footprint_at(self.obj, state.pose))
            return "in its region" if is_inside else "not in its region"
        distance, angle = pose_error(state.pose, state.goal)
        return f"{100 * distance:.1f} cm and {np.degrees(angle):.0f}° from the goal"


@dataclass(frozen=True)
class Scenery:
    """The parts of a scene that stay the same throughout a trial."""

    objects: Sequence[SceneObject]
    pusher: Pusher
    obstacles: Layout = ()
    table: TablePolygon = ()
    """The corners of the table's top. If there are none, a table of the usual size is drawn."""
    has_franka: bool = True
    """If false, only the pusher is drawn, without an arm."""

    @property
    def obj(self) -> PushObject:
        """The only object, or the first of several."""
        return self.objects[0].obj

    @property
    def is_arrangement(self) -> bool:
        """Whether the objects have names. Each is then labelled, and shares a colour with its goal."""
        return bool(self.objects[0].name)


class Moment(NamedTuple):
    """The moving parts of a scene at one time, in the robot's base frame [m, rad]."""

    objects: Sequence[ObjectState]
    """The state of each of `Scenery.objects`."""
    tip: Array
    """(3,): the pusher's tip. The table's top is at z = 0."""
    pushed: int | None = 0
    """The index of the object that is being pushed or approached, if there is one."""
    path: Array = np.empty((0, 3))
    """(n, 3): where the tip has been."""
    route: Array | None = None
    """(n, 3): the poses along which the pushed object is to pass the obstacles."""


def describe_move(scenery: Scenery, moment: Moment) -> str:
    """Which object of an arrangement is being pushed, and where to; or an empty string if none is."""
    if moment.pushed is None:
        return ""
    pushed, state = scenery.objects[moment.pushed], moment.objects[moment.pushed]
    if pushed.goal is None:
        return f"Pushing {pushed.name}"
    where = "into its region" if isinstance(pushed.goal, Region) else "to its goal"
    return f"Pushing {pushed.name} {where if state.waypoint is None else 'out of the way'}"


def pushing_tip(position: Array) -> Array:
    """The tip (3,) of a pusher that is down at this point (2,)."""
    return np.append(position, TIP_CLEARANCE)


def pose_between(before: Array, after: Array, share: float) -> Array:
    """The pose (3,) at this share of the way between two others, turning the short way. `after` may be NaN."""
    change = np.nan_to_num(after - before)
    change[2] = wrap(change[2])
    return before + share * change


def moment_at(scenery: Scenery, episode: Episode, time: float) -> Moment:
    """An episode at one time. Motion is interpolated, and true poses are shown where they are known.

    Args:
        scenery: The episode's objects. In an arrangement they are found by name, and each keeps its last belief.
        episode: The trial.
        time: The time since its start [s].
    """
    t = episode.t - episode.t[0]
    row = int(np.searchsorted(t, time, side="right").clip(1, len(t))) - 1
    after = min(row + 1, len(t) - 1)
    share = float(np.clip((time - t[row]) / max(t[after] - t[row], 1e-9), 0, 1))
    heights = np.full(len(t), TIP_CLEARANCE) if episode.pusher_height is None else episode.pusher_height
    tips = np.column_stack([episode.rod, np.nan_to_num(heights, nan=TIP_CLEARANCE)])
    tip = tips[row] + share * (tips[after] - tips[row])
    goal = next((goal for last, goal in episode.earlier_goals if row <= last), episode.goal)

    if not scenery.is_arrangement:
        poses = episode.pose if episode.true_pose is None else episode.true_pose
        pose = pose_between(poses[row], poses[after], share)
        state = ObjectState(
            pose=pose if np.isfinite(pose).all() else None,
            goal=None if goal is None else np.array(goal),
            belief=_last_belief(episode, np.array([row])),
            true_com=episode.true_com,
        )
        return Moment([state], tip, path=np.vstack([tips[: row + 1], tip]))

    assert episode.pushed is not None
    logged = {track.name: index for index, track in enumerate(episode.objects)}
    states, pushed = [], None
    for number, each in enumerate(scenery.objects):
        if (index := logged.get(printable(each.name))) is None:
            states.append(each.state(None, None))
            continue
        if index == episode.pushed[row]:
            pushed = number
        track = episode.objects[index]
        poses = track.pose if track.true_pose is None else track.true_pose
        seen = np.flatnonzero(np.isfinite(poses[: row + 1]).all(axis=1))
        is_seen = row in seen[-1:]
        last = pose_between(poses[seen[-1]], poses[after], share * is_seen) if len(seen) else None
        belief = _last_belief(episode, np.flatnonzero(episode.pushed[: row + 1] == index))
        states.append(each.state(last, belief, goal if pushed == number else None)._replace(is_seen=is_seen))
    move_began = np.flatnonzero(episode.pushed[:row] != episode.pushed[row]).max(initial=0)
    first = max(move_began, np.searchsorted(t, time - _TRAIL_SECONDS))
    return Moment(states, tip, pushed, np.vstack([tips[first : row + 1], tip]))


def _last_belief(episode: Episode, rows: np.ndarray) -> Belief | None:
    """The belief in the last of these rows that has one."""
    if episode.belief is None:
        return None
    beliefs = episode.belief[rows]
    known = beliefs[np.isfinite(beliefs).all(axis=(1, 2)) & (beliefs[:, 1] > 0).all(axis=1)]
    return Belief(*known[-1].tolist()) if len(known) else None


METHODS = {
    "filter": ("Bayesian filter", "The policy is told the centre of mass that a filter infers from every push so far."),
    "probe": ("explores first", "It first pushes only to find the centre of mass, and then heads for the goal."),
    "fused": ("prior + adaptation", "The policy is told a weighted mean of the prior and a learned estimate."),
    "rma": ("learned adaptation", "The policy is told the centre of mass that networks infer from the recent motion."),
    "vlm": ("prior only", "The policy is told the first guess (the prior) of the centre of mass, and learns nothing."),
    "dr": ("domain randomisation", "A baseline policy that is told nothing of the centre of mass."),
    "privileged": ("told the truth", "The policy is told the true centre of mass, which only a simulator knows."),
    "mpc": ("model-predictive", "No trained policy: it plans pushes with a physics model and the filter's belief."),
}
"""For each built-in method that can push any object: a short title, and a sentence that explains it."""


def method_title(method: str) -> str:
    """A method's name, with a few words on what it is if it is a built-in one."""
    return f"{method} ({METHODS[method][0]})" if method in METHODS else method
