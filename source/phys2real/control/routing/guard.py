"""The push guard, which holds back a push that may drive the object into an obstacle or off the table.

Each push is first simulated with the planar kernel, under eight hypotheses about the mechanics and the pusher's path.
Take a point on the object's rim and an edge of an obstacle. They are d₀ apart if the pusher stops now, and d apart
after a push that moves the object by m. With s the standard deviation of the tracker's noise at that point, every
hypothesis must give

    d ≥ OBJECT_MARGIN + NOISE_SIGMAS s + ERROR_SHARE m,   or else   d ≥ d₀.

The first condition allows for errors in the pose and in the model. The second lets an object that is already too near
be pushed away. It compares two distances, so the pose's error hardly affects it, and a policy gains nothing from steps
at which noise makes the gap look wider. The same rule holds between the table's edge and the region in which the
centre of mass (CoM) may be.

`RecentMotion` measures s while the object rests. A tracker's constant offset cannot be measured that way, so it must
be calibrated to within `OBJECT_MARGIN`.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from phys2real.control.routing.clearance import ClearanceMap
from phys2real.control.routing.planner import separation
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length, rotate, to_base_frame, to_object_frame, wrap
from phys2real.objects.feet import ELLIPSOID, Mechanics
from phys2real.objects.model import PushObject
from phys2real.task.settings import TaskSettings

OBJECT_MARGIN = 0.003
"""The clearance that is kept even with an exact tracker and model [m]."""
NOISE_SIGMAS = 3.0
ERROR_SHARE = 0.2
"""The model's error, as a share of the motion. It doubles as the CoM's sigma grows to the radius of gyration."""
_GUESSES = np.array(
    [
        (1.0, 0.0, 0.7, 0.15, 0, 1),
        (-1.0, 0.0, 0.7, 0.8, 1, 0),
        (0.0, 1.0, 0.7, 0.8, 0, 0),
        (0.0, -1.0, 0.7, 0.15, 1, 1),
        (0.0, 0.0, 0.5, 0.45, 1, 1),
        (0.0, 0.0, 1.5, 0.45, 0, 1),
        (0.0, 0.0, 1.5, 0.8, 1, 0),
        (0.0, 0.0, 0.5, 0.15, 0, 0),
    ]
)
"""One hypothesis in each row. The columns are the CoM's x and y in sigmas, the support radius in radii of gyration,
the pusher's friction, whether the pusher first goes on to its last target, and whether the object is nearer to the
pusher than it was tracked.
"""
_CHECKS = 3
"""Gaps are checked at this many points along a move."""
_STILL = 1e-4
_DEEP = 0.003
"""If the pusher's centre has stayed this far inside the outline [m], the pose or the outline is wrong, and no push
can be simulated. The object is then assumed to move in any direction, up to `_GREATEST_GAIN` times as far as it.
"""
_GREATEST_GAIN = 3.0
_WIDEST_SIGMA = 0.5
"""The hypotheses place the CoM at most this many radii of gyration from the belief's mean."""
_OTHER_MOVES = np.array(
    [
        *[(1.0, 0.3), (1.0, -0.3), (0.6, 0.0), (0.7, 0.5), (0.7, -0.5), (0.3, 0.0)],
        *[(0.4, 0.9), (0.4, -0.9), (0.12, 0.0), (0.5, 1.5), (0.5, -1.5)],
    ]
)
"""The moves tried, in order, in place of an unsafe one: a share of its length, and a change of its heading [rad]."""


class PushContext(NamedTuple):
    """One environment just before a push. Poses and points are in the base frame [m, rad]."""

    clearance: ClearanceMap
    hazards: list[tuple[Array, Array]]
    """Pairs of points (p, 2) in the object's frame and the edges (e, 2, 2) that those points must not reach."""
    pose: Array
    """(3,): the object's tracked pose."""
    noise: Array
    """(2,): the standard deviations of the centroid's tracked position and yaw."""
    unseen_path: Array
    """(j, 2): the pusher's latest path, whose effect a delayed pose may not show yet."""
    lead: Array
    """(2,): the point that the pusher may still reach on the way to its last target, whatever it is told now."""
    com: Array
    """(2,): the belief's mean, in the object's frame."""
    com_sigma: Array
    """(2,): the belief's standard deviation."""


class PushGuard:
    """Checks the pushes on one object by one pusher."""

    def __init__(self, obj: PushObject, pusher_radius: float) -> None:
        self._outline = np.array(obj.outline)
        self._gyration_radius = obj.gyration_radius
        self._pusher_radius = pusher_radius
        far = np.full((len(_GUESSES), 1 + _CHECKS, 2), 10.0)
        self._play(np.zeros(3), far, np.full(len(far), pusher_radius), np.zeros(2), np.zeros(2))  # loads the kernel

    def other_targets(self, rod: Array, target: Array) -> Array:
        """Return targets (k, 2) to try in place of an unsafe `target` (2,), the most similar first."""
        return rod + rotate(_OTHER_MOVES[:, :1] * (target - rod), _OTHER_MOVES[:, 1])

    def are_safe(self, context: PushContext, targets: Array) -> np.ndarray:
        """Return whether (k,) the pusher may move to each of the `targets` (k, 2)."""
        clearance = context.clearance
        depth = -signed_distance(self._outline, to_object_frame(context.unseen_path, context.pose)).distance
        if depth.min() > _DEEP:
            return self._are_short(context, targets)
        outcomes = self._outcomes(context, targets)
        stopped, pushed = outcomes[0, :, -1:], outcomes[1:]
        motion = separation(clearance.of_centroid(pushed), clearance.of_centroid(stopped), clearance.lever)
        is_safe = np.ones(motion.shape, bool)
        predicted = separation(clearance.of_centroid(pushed), clearance.of_centroid(context.pose), clearance.lever)
        model_error = ERROR_SHARE * (1 + min(float(context.com_sigma.max()) / self._gyration_radius, 1.0)) * predicted
        if motion.max() < _STILL:
            return is_safe.all(axis=(1, 2))
        for points, edges in context.hazards:
            position_noise, yaw_noise = context.noise
            margin = OBJECT_MARGIN + NOISE_SIGMAS * np.hypot(
                position_noise, yaw_noise * length(points - clearance.centroid)
            )
            # Only those pairs of a point and an edge are measured that some guess could bring within the margin.
            now = to_base_frame(points, context.pose)
            placed = to_base_frame(points, outcomes[..., None, :])
            reach = length(placed - now).max(axis=(0, 1, 2)) + margin + model_error.max()
            point, edge = np.nonzero(_distance_to_edges(now[:, None], edges) < reach[:, None])
            distances = _distance_to_edges(placed[..., point, :], edges[edge])
            needed = np.minimum(margin[point] + model_error[..., None], distances[0, :, -1:])
            is_safe &= (distances[1:] >= needed).all(axis=-1)
        return (is_safe | (motion < _STILL)).all(axis=(1, 2))

    def _are_short(self, context: PushContext, targets: Array) -> np.ndarray:
        """Whether (k,) each move is safe whichever way the object goes. This needs no model of the push."""
        gap = min(
            _distance_to_edges(to_base_frame(points, context.pose)[:, None], edges).min(initial=np.inf)
            for points, edges in context.hazards
        )
        travel = length(targets - context.lead) + length(np.diff([*context.unseen_path, context.lead], axis=0)).sum()
        return _GREATEST_GAIN * travel + OBJECT_MARGIN < gap

    def _outcomes(self, context: PushContext, targets: Array) -> Array:
        """Simulate the object's poses (1 + k, hypotheses, checks, 3): for a stop, and for each of the `targets`."""
        so_far = context.unseen_path
        distance, outward = signed_distance(self._outline, to_object_frame(so_far, context.pose))
        # The object may have swung into the place where the pusher was. The kernel needs a pusher that starts outside
        # it.
        start = so_far[0] + rotate(outward[0], context.pose[2]) * max(self._pusher_radius - distance[0], 0.0)
        # An object that is nearer than it was tracked is met as if by a thicker pusher.
        noise = np.hypot(context.noise[0], context.noise[1] * context.clearance.lever)
        thickening = np.clip(distance.min() - self._pusher_radius, 0.0, NOISE_SIGMAS * noise)

        corners = np.where(_GUESSES[:, 4:5], context.lead, so_far[-1])
        ends = np.concatenate([corners[None], np.broadcast_to(targets[:, None], (len(targets), *corners.shape))])
        ways = np.moveaxis(np.linspace(np.broadcast_to(corners, ends.shape), ends, 1 + _CHECKS), 0, 2)
        before = np.broadcast_to(np.vstack([start, so_far[1:]]), (*ends.shape[:2], *so_far.shape))
        paths = np.concatenate([before, ways], axis=2).reshape(len(ends) * len(_GUESSES), -1, 2)
        radii = np.tile(self._pusher_radius + thickening * _GUESSES[:, 5], len(ends))
        poses = self._play(context.pose, paths, radii, context.com, context.com_sigma)
        return poses.reshape(len(ends), len(_GUESSES), _CHECKS, 3).astype(float)

    def _play(self, pose: Array, paths: Array, radii: Array, com: Array, com_sigma: Array) -> Array:
        """Simulate `paths` (rows, points, 2), cycling through the hypotheses, to poses (rows, checks, 3)."""
        from phys2real.sim.kernel import push_arrays  # loads Warp, which is not needed without hazards

        guesses = np.resize(_GUESSES, (len(paths), _GUESSES.shape[1]))
        mechanics = Mechanics(
            com=com + guesses[:, :2] * np.minimum(com_sigma, _WIDEST_SIGMA * self._gyration_radius),
            support_radius=self._gyration_radius * guesses[:, 2],
            feet=np.tile(ELLIPSOID, (len(paths), 1, 1)),
            rod_friction=guesses[:, 3],
            rod_creep=np.zeros(len(paths)),
        )
        return push_arrays(self._outline, radii, paths, np.tile(pose, (len(paths), 1)), mechanics, _CHECKS)


def _distance_to_edges(points: Array, edges: Array) -> Array:
    """From points (..., 2) to the line segments (..., 2, 2) that they broadcast against."""
    edge_x, edge_y = np.moveaxis(edges[..., 1, :] - edges[..., 0, :], -1, 0)
    x = points[..., 0] - edges[..., 0, 0]
    y = points[..., 1] - edges[..., 0, 1]
    along = ((x * edge_x + y * edge_y) / (edge_x * edge_x + edge_y * edge_y + 1e-30)).clip(0.0, 1.0)
    return np.hypot(x - along * edge_x, y - along * edge_y)


LATEST_POSE = 0.2
"""A tracked pose may be this old [s], or as old as the task's `pose_latency` if that is more."""
_CLEAR = 0.004
"""A pusher that stays this far from the tracked outline does not move the object [m]."""
_ROD_AT_REST = 0.0005
"""A pusher that moves by less than this does not move the object [m]."""
_ASSUMED_STEPS = 3.0
"""The task's greatest noise is assumed at first, with the weight of this many measured steps."""
_KNOCK = 6.0
"""A jump of more sigmas than this counts as only so many, since somebody may have moved the object."""
_LEAST_NOISE = (0.0005, math.radians(0.3))


class RecentMotion:
    """Keeps the pushers' latest positions, and estimates the tracker's noise from the poses of objects at rest."""

    def __init__(self, settings: TaskSettings, num_envs: int) -> None:
        ranges = settings.randomisation
        self._period = settings.period
        self._latency = max(LATEST_POSE, ranges.pose_latency[1])
        self._rods: deque[Array] = deque(maxlen=math.ceil(self._latency / self._period) + 2)
        self._last_pose: Array | None = None
        self._assumed = np.maximum([ranges.position_noise[1], ranges.yaw_noise[1]], _LEAST_NOISE)
        self._squares = np.tile(_ASSUMED_STEPS * self._assumed**2, (num_envs, 1))
        self._steps = np.full((num_envs, 1), _ASSUMED_STEPS)

    @property
    def noise(self) -> Array:
        """(n, 2): the standard deviation of a tracked position along any axis [m], and of a tracked yaw [rad]."""
        return np.sqrt(self._squares / self._steps)

    @property
    def unseen_path(self) -> Array:
        """(n, 3, 2): the pusher's path since the earliest moment at which the latest pose may have been measured."""
        return self._path(self._latency, 3)

    def add(self, poses: Array, rods: Array, was_moved: np.ndarray, outline: Array, pusher_radius: float) -> None:
        """Take in a control step.

        Args:
            poses: The objects' tracked poses (n, 3).
            rods: The pushers' positions (n, 2).
            was_moved: Whether (n,) each pusher left the way to its last target, so that its path is unknown.
            outline: The object's outline (corners, 2), in the frame of `poses` [m].
            pusher_radius: The pusher's radius [m].
        """
        for earlier in self._rods:
            earlier[was_moved] = rods[was_moved]
        self._rods.append(rods.copy())
        if self._last_pose is not None:
            path = self._path(self._period + self._latency, 7)
            gaps = signed_distance(outline, to_object_frame(path, poses[:, None])).distance - pusher_radius
            is_at_rest = (gaps.min(axis=1) > _CLEAR) | (length(path - rods[:, None]).max(axis=1) < _ROD_AT_REST)
            change = poses - self._last_pose
            # The difference of two readings has twice the variance of one, and a position has two axes.
            deviation = np.column_stack([length(change[:, :2]) / 2, np.abs(wrap(change[:, 2])) / math.sqrt(2)])
            deviation = np.minimum(deviation, _KNOCK * np.maximum(self.noise, self._assumed))
            self._squares += is_at_rest[:, None] * deviation**2
            self._steps += is_at_rest[:, None]
        self._last_pose = poses.copy()

    def _path(self, seconds: float, count: int) -> Array:
        """Points (n, count, 2) at even times over the last `seconds`. The pusher goes straight between two steps."""
        steps = np.arange(len(self._rods))
        places = (steps[-1] - np.linspace(seconds, 0.0, count) / self._period).clip(min=0.0)
        return np.maximum(1 - np.abs(places[:, None] - steps), 0.0) @ np.stack(self._rods, axis=1)
