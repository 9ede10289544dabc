"""Pushes, which are the measurements of the filter and of system identification.

A push is the pusher's path between two detections of the object, with the object's motion during it. A detection is a
pose that the tracker reported. Pushes are cut as `PushSegments` in the robot's base frame, and `Pushes.of` moves them
into the object's frame and finds the contact.

`cut_into_pushes` cuts a whole log, by the pusher's travel. `identify`, `diagnose` and `fit` all use it, so they cut a
log at the same rows. `OnlineCutter` cuts running trials every few control steps instead, so that the pushes of all
environments end together and form one batch.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.core.episode import Episode, RodPath, monotonic_clock, rod_leaps
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.outlines import Proximity, signed_distance
from phys2real.geometry.poses import dot, length, motion_between, to_object_frame
from phys2real.objects.model import PushObject
from phys2real.sim.sensors import Trail

MIN_DEPTH = 0.004
"""A push counts only if its path reaches this far into the outline. Less motion is lost in tracker noise [m]."""
STRIDE = 0.03
"""In a log, a push ends at the first detection after the pusher has travelled this far [m]."""
LEAD_IN = np.linspace(0.4, 0.04, 10)
"""How long before a push's start the pusher's position is also kept, since a late pose shows an earlier moment [s]."""
_LONGEST_LEAD = 0.1
"""The furthest that the tracker's clock may run ahead of the arm's [s]."""
_VELOCITY_SECONDS = 0.2
"""The pusher's speed at the end of a push is averaged over this time [s]."""
_SAMPLES_PER_LEG = 3
"""The number of points between two waypoints at which contact is tested."""
_PAIRS_AT_ONCE = 2**16
"""The number of (corner, point) pairs in one chunk of a distance query. It takes a few megabytes."""


class PushSegments(NamedTuple):
    """A batch of n pushes in the robot's base frame, before the object's outline is taken into account."""

    rows: np.ndarray
    """(n, 3): the episode's row at the start of the previous push, at this push's start, and at its end."""
    poses: Array
    """(n, 3, 3): the object's pose in each of those rows."""
    path: Array
    ages: Array
    lead_in: Array
    slack: Array
    seen: Array
    counts: Array
    shares: Array
    """The fields from `path` to `shares` are as in `Pushes`, with `path` and `lead_in` in the base frame."""

    @classmethod
    def joined(cls, parts: Iterable["PushSegments"]) -> "PushSegments":
        """Concatenate the segments of several episodes."""
        return cls(*(np.concatenate(values) for values in zip(*parts, strict=True)))

    @property
    def start_rows(self) -> np.ndarray:
        return self.rows[:, 1]

    @property
    def end_rows(self) -> np.ndarray:
        return self.rows[:, 2]


def mean_detections(
    push: np.ndarray, place: Array, motion: Array, shape: tuple[int, int]
) -> tuple[Array, Array, Array]:
    """Average the m detections of some pushes over each half of each push.

    Args:
        push: (m,): the index of the push that each detection belongs to.
        place: (m,): where on that push's path the pusher was, as a fractional index into its waypoints.
        motion: (m, 3): the object's motion since the start of that push [m, m, rad].
        shape: The number of pushes, and of waypoints in each.

    Returns:
        The fields `seen`, `counts` and `shares` of `Pushes`.
    """
    pushes, waypoints = shape
    half = (place > (waypoints - 1) / 2 + 1e-3).astype(int)
    before = np.minimum(place.astype(int), waypoints - 2)
    seen = np.zeros((pushes, 2, 3))
    shares = np.zeros((pushes, 2, waypoints))
    np.add.at(seen, (push, half), motion)
    np.add.at(shares, (push, half, before), before + 1 - place)
    np.add.at(shares, (push, half, before + 1), place - before)
    counts = shares.sum(axis=2).round()
    divisor = counts.clip(min=1)[..., None]
    return seen / divisor, counts, (shares / divisor).astype(np.float32)


def proximity_in_chunks(outline: Sequence[Point] | Array, points: Array) -> Proximity:
    """`signed_distance` from an outline to any number of points (..., 2), in bounded memory."""
    corners = np.array(outline)
    flat = points.reshape(-1, 2)
    chunks = max(1, math.ceil(len(flat) * len(corners) / _PAIRS_AT_ONCE))
    parts = [signed_distance(corners, chunk) for chunk in np.array_split(flat, chunks)]
    distance = np.concatenate([part.distance for part in parts])
    normal = np.concatenate([part.normal for part in parts])
    return Proximity(distance.reshape(points.shape[:-1]), normal.reshape(points.shape))


def _subdivided(path: Array) -> Array:
    """Resample paths (n, waypoints, 2) with `_SAMPLES_PER_LEG` points from each waypoint to the next."""
    waypoints = path.shape[1]
    places = np.linspace(0, waypoints - 1, _SAMPLES_PER_LEG * (waypoints - 1) + 1)
    weights = np.maximum(1 - np.abs(places[:, None] - np.arange(waypoints)), 0)
    return weights @ path


@dataclass(frozen=True)
class Pushes:
    """A batch of n pushes of one object. Points and vectors are in the object's frame at each push's start."""

    path: Array
    """(n, waypoints, 2): the pusher's centre [m]."""
    ages: Array
    """(n, waypoints): how long before the end the pusher passed each waypoint [s]."""
    lead_in: Array
    """(n, len(LEAD_IN), 2): the pusher's centre before the start [m]."""
    slack: Array
    """(n,): how far the pusher may have deviated from the straight line between two logged positions [m]."""
    seen: Array
    """(n, 2, 3): the measurement. It is the object's mean motion from the start, in each half of the path [m, m, rad].
    """
    counts: Array
    """(n, 2): the number of detections in each of those means. The first half may have none."""
    shares: Array
    """(n, 2, waypoints): the weights that turn a predicted pose at each waypoint into a prediction of `seen`."""
    motion: Array
    """(n, 3): the object's motion from the start to the end [m, m, rad]."""
    earlier_pose: Array
    """(n, 3): the object's pose at the start of the previous push."""
    start: Array
    """(n, 3): the object's pose at the start, in the robot's base frame."""
    contact: Array
    """(n, 2): where the pusher first meets the outline, or else comes nearest to it."""
    normal: Array
    """(n, 2): the unit normal there, pointing into the object."""
    start_depth: Array
    """(n,): how far the pusher overlaps the object at the start [m]. A gap is negative."""
    depth: Array
    """(n,): how far the path would reach into the object if that stood still [m]."""

    @classmethod
    def of(cls, segments: PushSegments, obj: PushObject, pusher_radius: float) -> "Pushes":
        """Move segments into the object's frame, and find where the pusher first meets the outline.

        Args:
            segments: The pushes in the robot's base frame.
            obj: The object that was pushed.
            pusher_radius: The pusher's radius [m].
        """
        earlier, before, after = segments.poses.swapaxes(0, 1)
        path = to_object_frame(segments.path, before[:, None])
        samples = _subdivided(path)
        distance, outward = proximity_in_chunks(obj.outline, samples)
        depths = pusher_radius - distance

        is_inside = depths > 0
        first_sample = np.where(is_inside.any(axis=1), is_inside.argmax(axis=1), depths.argmax(axis=1))
        first = np.arange(len(path)), first_sample
        inward = 1e-12 - outward[first]  # a point exactly on the outline has no direction of its own
        return cls(
            path=path,
            ages=segments.ages,
            lead_in=to_object_frame(segments.lead_in, before[:, None]),
            slack=segments.slack,
            seen=segments.seen,
            counts=segments.counts,
            shares=segments.shares,
            motion=motion_between(before, after),
            earlier_pose=motion_between(before, earlier),
            start=before,
            contact=samples[first] - distance[first][:, None] * outward[first],
            normal=inward / np.linalg.norm(inward, axis=-1, keepdims=True),
            start_depth=depths[:, 0],
            depth=depths.max(axis=1),
        )

    @classmethod
    def joined(cls, parts: Iterable["Pushes"]) -> "Pushes":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.path)

    def rows(self, chosen: np.ndarray | slice) -> "Pushes":
        """Select pushes by indices, a mask or a slice."""
        return Pushes(*(values[chosen] for values in vars(self).values()))

    def rod_at(self, ages: Array) -> Array:
        """The pusher's position (n, ..., 2) at `ages` (n, ...) seconds before the end of each push.

        After the end, the pusher is extrapolated at its last velocity.
        """
        last_leg = (self.path[:, -1:] - self.path[:, -2:-1]) / self.ages[:, -2:-1, None].clip(min=0.01)
        points = np.hstack([self.lead_in, self.path, self.path[:, -1:] + _LONGEST_LEAD * last_leg])
        known = np.hstack([self.ages[:, :1] + LEAD_IN, self.ages, np.full((len(self), 1), -_LONGEST_LEAD)])
        wanted = ages.reshape(len(self), -1).clip(known[:, -1:], known[:, :1])
        apart = np.cumsum(known[:, :1] + 1.0, axis=0)  # so that all the pushes lie on one rising clock
        rod = RodPath((apart - known).ravel(), points.reshape(-1, 2))
        return rod.at(apart - wanted).reshape(*ages.shape, 2)

    @property
    def end_speed(self) -> Array:
        """(n,): the pusher's speed as each push ends [m/s]."""
        return length(self.path[:, -1] - self.rod_at(np.full(len(self), _VELOCITY_SECONDS))) / _VELOCITY_SECONDS

    @property
    def is_informative(self) -> np.ndarray:
        """(n,): whether the pusher moved the object, and neither end of the push is a repeated, stale pose."""
        goes_deeper = self.depth - np.maximum(self.start_depth, 0) > MIN_DEPTH
        starts_stale = ~self.earlier_pose.any(axis=1) & (self.start_depth > MIN_DEPTH)
        ends_stale = ~self.motion.any(axis=1)
        return goes_deeper & ~starts_stale & ~ends_stale


MAX_STRIDE = 0.3
"""A push in which the pusher travels farther than this is dropped, as its outcome cannot be predicted [m]."""
WAYPOINTS = 17
_LEAST_STEP = 0.002
"""The pusher's travel is summed in steps of at least this length, so that its jitter at rest does not add up [m]."""
_SLACK_PER_BEND = 0.1
"""`Pushes.slack`, as a share of the largest second difference of the pusher's logged positions."""
_TIE_BREAKER = 1e-9
"""Added at each row so that time and travel both rise strictly, and each can be interpolated from the other."""


def _travel(rod: Array) -> Array:
    """How far the pusher has gone by each row (n,) [m]."""
    anchor, *later = rod.tolist()
    travel = [0.0]
    for point in later:
        step = math.dist(point, anchor)
        if step >= _LEAST_STEP:
            anchor = point
            travel.append(travel[-1] + step)
        else:
            travel.append(travel[-1] + _TIE_BREAKER)
    return np.array(travel)


def _boundaries(seen: list[int], travel: Array, faults: np.ndarray) -> np.ndarray:
    """`PushSegments.rows` (pushes, 3), from the rows with a detection, the pusher's travel and the tracker's faults."""
    faults_so_far = np.concatenate([[0], np.cumsum(faults)])
    found = []
    earlier = start = seen[0] if seen else 0
    for previous, row in itertools.pairwise(seen):
        distance = travel[row] - travel[start]
        if faults_so_far[row] > faults_so_far[previous]:
            earlier = start = row
        elif distance >= STRIDE or row == seen[-1]:
            if distance <= MAX_STRIDE:
                found.append((earlier, start, row))
            earlier = start
            start = row
    return np.array(found, int).reshape(-1, 3)


def cut_into_pushes(episode: Episode, faults: np.ndarray | None = None, latency: Array | float = 0.0) -> PushSegments:
    """Cut an episode of n rows at detections, about every `STRIDE` of the pusher's travel, with or without contact.

    No push spans a fault of the tracker or a leap of the pusher.

    Args:
        episode: The logged poses and pusher positions.
        faults: (n - 1,): whether the tracker lost or misplaced the object between each row and the next.
        latency: The pose latency, as one value or (n,) [s]. It shifts the stretch of the pusher's path that goes with
            each push. It does not move the cuts.
    """
    count = len(episode.t)
    faults = np.zeros(count - 1, bool) if faults is None else faults
    latency = np.broadcast_to(latency, count)
    parts = []
    for start, end in itertools.pairwise([0, *(np.flatnonzero(rod_leaps(episode)) + 1), count]):
        stretch = Episode(episode.t[start:end], episode.pose[start:end], episode.rod[start:end])
        segments = _cut_stretch(stretch, faults[start : end - 1], latency[start:end])
        parts.append(segments._replace(rows=segments.rows + start))
    return PushSegments.joined(parts)


def _are_fresh(poses: Array) -> np.ndarray:
    """Whether (n, k - 1) each of the poses (n, k, 3) after the first is a new detection, and not NaN or a repeat."""
    is_seen = np.isfinite(poses).all(axis=2)
    latest_seen = np.maximum.accumulate(is_seen * np.arange(poses.shape[1]), axis=1)
    earlier = np.take_along_axis(poses, latest_seen[:, :-1, None], axis=1)
    return is_seen[:, 1:] & (poses[:, 1:] != earlier).any(axis=2)


def _cut_stretch(episode: Episode, faults: np.ndarray, latency: Array) -> PushSegments:
    """Cut a stretch of an episode in which the pusher does not leap."""
    count = len(episode.t)
    clock = monotonic_clock(episode) + _TIE_BREAKER * np.arange(count)
    travel = _travel(episode.rod)
    rod = RodPath.through(clock, episode.rod)
    rows = _boundaries(episode.seen.tolist(), travel, faults)
    _, starts, ends = rows.T

    # Waypoints are evenly spaced in distance and not in time, so that none is spent on a pause.
    end_times = (clock - latency)[np.column_stack([starts, ends])]
    travel_at_start, travel_at_end = np.interp(end_times, clock, travel).T
    times = np.interp(np.linspace(travel_at_start, travel_at_end, WAYPOINTS, axis=1), travel, clock)
    times[:, [0, -1]] = end_times
    path = rod.at(times)

    # A detection's time selects a leg of the path. The pusher's position places it along that leg, as the pusher may
    # pause.
    sighted = 1 + np.flatnonzero(_are_fresh(episode.pose[None]))
    push = np.searchsorted(ends, sighted)
    is_used = sighted > np.append(starts, count)[push]
    sighted = sighted[is_used]
    push = push[is_used]
    moments = (clock - latency)[sighted]
    leg = (times[push, 1:-1] < moments[:, None]).sum(axis=1)
    way = path[push, leg + 1] - path[push, leg]
    left = dot(path[push, leg + 1] - rod.at(moments), way) / (dot(way, way) + 1e-12)
    motions = motion_between(episode.pose[starts[push]], episode.pose[sighted])
    seen, counts, shares = mean_detections(push, leg + 1 - left.clip(0, 1), motions, times.shape)

    moves = np.diff(episode.rod, axis=0, prepend=episode.rod[:1])
    bends = np.linalg.norm(np.diff(moves, axis=0), axis=1)
    sharpest_bends = np.array([bends[start:end].max() for start, end in zip(starts, ends, strict=True)])
    return PushSegments(
        rows=rows,
        poses=episode.pose[rows],
        path=path,
        ages=times[:, -1:] - times,
        lead_in=rod.at(times[:, :1] - LEAD_IN),
        slack=_SLACK_PER_BEND * sharpest_bends,
        seen=seen,
        counts=counts,
        shares=shares,
    )


ONLINE_STRIDE = 0.07
"""In a running trial, a push spans as many control steps as the pusher needs to travel this far at top speed [m]."""
_SPACING = 0.0025
"""Waypoints are about this far apart at the pusher's top speed [m]."""
_TYPICAL_LAG = 0.065
"""The servo's usual delay plus its time constant [s]."""
_OVERSHOOT = 0.6
"""The share of `_TYPICAL_LAG` for which the pusher keeps its old direction after a new target."""
_FOLLOWED_WITHIN = 0.008
"""A target counts as followed if it is within this distance of where `_TYPICAL_LAG` predicts it [m]."""


class _Step(NamedTuple):
    """The k moments since the previous control step. The last is the control step itself."""

    t: Array
    """(k,) [s]"""
    pose: Array
    """(n, k, 3)"""
    rod: Array
    """(n, k, 2)"""


class OnlineCutter:
    """Cuts the running trials of n environments into pushes, every few control steps.

    Args:
        period: The time between two control steps [s].
        max_step: The farthest that the pusher moves in one control step [m].
    """

    def __init__(self, period: float, max_step: float) -> None:
        self._period = period
        self._steps_per_push = math.ceil(ONLINE_STRIDE / max_step - 1e-6)
        self._waypoints = round(self._steps_per_push * max_step / _SPACING) + 1
        earlier_steps = max(self._steps_per_push, math.ceil(LEAD_IN[0] / period))
        self._steps: deque[_Step] = deque(maxlen=earlier_steps + self._steps_per_push + 1)
        self._count = 0
        self._corner = np.zeros(0)

    def add(self, pose: Array, rod: Array, last_target: Array, trail: Trail | None) -> PushSegments | None:
        """Record one control step. All positions are in the robot's base frame.

        Args:
            pose: (n, 3): the tracked poses.
            rod: (n, 2): the pushers' centres.
            last_target: (n, 2): the targets of the previous control step.
            trail: What was measured since that step, or None if nothing was.

        Returns:
            One push for each environment if a push ends at this step, and otherwise None.
        """
        latest = _Step(np.zeros(1), pose[:, None], rod[:, None])
        if not self._steps:
            self._steps.extend([latest] * (self._steps.maxlen or 0))
        previous = self._steps[-1]
        if self._count:
            trail = self._guessed_trail() if trail is None else trail
            now = previous.t[-1] + self._period
            poses = np.hstack([trail.object_pose, latest.pose])
            self._steps.append(_Step(now - np.append(trail.age, 0.0), poses, np.hstack([trail.pusher, latest.rod])))

        # The pusher trails its target, so it will hold its course for a moment before it turns. A target that is not
        # just ahead on that course was not followed, and tells nothing.
        typical = (rod - previous.rod[:, -1]) * (_TYPICAL_LAG / self._period)
        was_followed = length(last_target - rod - typical) < _FOLLOWED_WITHIN
        self._corner = rod + _OVERSHOOT * np.where(was_followed[:, None], last_target - rod, typical)
        is_due = self._count > 0 and self._count % self._steps_per_push == 0
        self._count += 1
        return self._latest_push() if is_due else None

    def _guessed_trail(self) -> Trail:
        """Without measurements between two steps, assume that the pusher overshot a little and then went straight."""
        age = max(self._period - _OVERSHOOT * _TYPICAL_LAG, self._period / 2)
        return Trail(np.array([age]), np.full((len(self._corner), 1, 3), np.nan), self._corner[:, None])

    def _latest_push(self) -> PushSegments:
        times, poses, rods = zip(*self._steps, strict=True)
        t = np.concatenate(times)
        pose = np.hstack(poses)
        rod = np.hstack(rods)
        step_rows = np.cumsum([len(each) for each in times]) - 1
        rows = step_rows[[-1 - 2 * self._steps_per_push, -1 - self._steps_per_push, -1]]
        _, start, end = rows

        def rod_at(moments: Array) -> Array:
            places = np.interp(moments, t, np.arange(len(t)))
            return np.maximum(1 - np.abs(places[:, None] - np.arange(len(t))), 0) @ rod

        moments = np.linspace(t[start], t[end], self._waypoints)
        environment, row = np.nonzero(_are_fresh(pose[:, start:]))
        row += start + 1
        place = np.interp(t[row], moments, np.arange(self._waypoints))
        motion = motion_between(pose[environment, start], pose[environment, row])
        seen, counts, shares = mean_detections(environment, place, motion, (len(pose), self._waypoints))
        return PushSegments(
            rows=np.tile(rows, (len(pose), 1)),
            poses=pose[:, rows],
            path=rod_at(moments),
            ages=np.tile(t[end] - moments, (len(pose), 1)),
            lead_in=rod_at(t[start] - LEAD_IN),
            slack=np.zeros(len(pose)),
            seen=seen,
            counts=counts,
            shares=shares,
        )
