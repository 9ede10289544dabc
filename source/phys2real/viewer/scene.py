"""What the pages and the videos draw: the `Scenery` that stays the same, and a `Moment` of a trial.

Logs hold planar poses, so an object is always drawn flat on the table, even if it toppled. This module also has the
pages' descriptions of the methods. It needs no drawing library, so `eval`, `train` and `deploy` can import it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phys2real.core.belief import Belief
from phys2real.core.episode import Episode
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import pose_error
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.task.surroundings import Layout, TablePolygon


@dataclass(frozen=True)
class Scenery:
    """The parts of a scene that stay the same throughout a trial."""

    obj: PushObject
    folder: Path | None
    """The folder with the object's mesh. Without one, the object is drawn as a prism."""
    pusher: Pusher
    obstacles: Layout = ()
    table: TablePolygon = ()
    """The corners of the table's top. If there are none, a table of the usual size is drawn."""


class Moment(NamedTuple):
    """The moving parts of a scene at one time, in the robot's base frame [m, rad]. What is not known is None."""

    pose: Array | None
    """(3,): the object's x, y and yaw."""
    tip: Array
    """(3,): the pusher's tip. The table's top is at z = 0."""
    goal: Array | None = None
    """(3,): the goal pose."""
    belief: Belief | None = None
    """The estimate of the centre of mass."""
    true_com: Array | None = None
    """(2,): the true centre of mass, in the object's frame."""
    path: Array = np.empty((0, 2))
    """(n, 2): where the pusher has been."""
    route: Array | None = None
    """(n, 3): the poses along which the object is to pass the obstacles."""
    start: Array | None = None
    """(3,): the pose from which the object set out."""

    @property
    def place(self) -> str:
        """Where the object is, in words."""
        return "" if self.pose is None else "Object at ({:z.3f}, {:z.3f}) m".format(*self.pose)

    @property
    def error(self) -> str:
        """How far the object is from its goal, in words."""
        if self.pose is None or self.goal is None:
            return "not seen" if self.pose is None else "no goal"
        distance, angle = pose_error(self.pose, self.goal)
        return f"{100 * distance:.1f} cm and {np.degrees(angle):.0f}° from the goal"


def pushing_tip(position: Array) -> Array:
    """The tip (3,) of a pusher that is down at this point (2,)."""
    return np.append(position, TIP_CLEARANCE)


def moment_at(episode: Episode, time: float) -> Moment:
    """The episode at a time [s] after its start. Motion is interpolated; the true pose is shown where it is known."""
    t = episode.t - episode.t[0]
    row = int(np.searchsorted(t, time, side="right").clip(1, len(t))) - 1
    after = min(row + 1, len(t) - 1)
    share = float(np.clip((time - t[row]) / max(t[after] - t[row], 1e-9), 0, 1))

    poses = episode.pose if episode.true_pose is None else episode.true_pose
    change = np.nan_to_num(poses[after] - poses[row])
    change[2] = (change[2] + np.pi) % (2 * np.pi) - np.pi
    pose = poses[row] + share * change
    rod = episode.rod[row] + share * (episode.rod[after] - episode.rod[row])
    goal = next((goal for last, goal in episode.earlier_goals if row <= last), episode.goal)
    belief = None
    if episode.belief is not None and np.isfinite(episode.belief[row]).all() and (episode.belief[row, 1] > 0).all():
        belief = Belief(*episode.belief[row].tolist())
    return Moment(
        pose=pose if np.isfinite(pose).all() else None,
        tip=pushing_tip(rod),
        goal=None if goal is None else np.array(goal),
        belief=belief,
        true_com=episode.true_com,
        path=np.vstack([episode.rod[: row + 1], rod]),
    )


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
