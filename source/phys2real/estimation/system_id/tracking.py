"""The tracker's faults and noise, as a log shows them.

`PoseTrack` holds an episode as two streams that can be shifted against each other in time: the detections of the
object, and the pusher's path. A fault is a pose that is lost or frozen, a jump or flip that no push explains, or a
spell of low confidence. Noise is measured while the object is at rest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from phys2real.core.episode import Episode, RodPath, monotonic_clock
from phys2real.estimation.pushes import PushSegments, cut_into_pushes
from phys2real.estimation.system_id.measurement import Estimate
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import dot, motion_between

SPACING = 0.14
"""Detections are thinned to this spacing, so that a slow push moves the object farther than the noise does [s]."""
_WAYPOINTS = 9


def _seen_only_in(episode: Episode, rows: np.ndarray | slice) -> Episode:
    pose = np.full_like(episode.pose, np.nan)
    pose[rows] = episode.pose[rows]
    return replace(episode, pose=pose)


@dataclass(frozen=True)
class PoseTrack:
    """An episode of n rows, with k detections and the tracker's faults. An interval runs between two detections."""

    episode: Episode
    """The episode, with a monotonic clock that starts at zero, and with NaN for each stale pose."""
    rod: RodPath
    rows: np.ndarray
    """(k,): the episode's rows that count as detections, at least `SPACING` apart."""
    faults: np.ndarray
    """(n - 1,): whether the tracker was at fault between each of the episode's rows and the next."""
    latency: Array
    """(n,): the pose latency that is allowed for in each row [s]."""

    @classmethod
    def of(cls, episode: Episode, fresh_rows: np.ndarray, fault_times: Array) -> "PoseTrack":
        """Make a track with no latency allowed for.

        Args:
            episode: The logged episode.
            fresh_rows: The indices of the rows whose pose is not stale.
            fault_times: The time of each of the tracker's faults, from the first row [s].
        """
        clock = monotonic_clock(episode)
        kept = list(fresh_rows[:1])
        for row in fresh_rows[1:]:
            if clock[row] - clock[kept[-1]] >= SPACING:
                kept.append(row)
        faults_so_far = np.searchsorted(np.sort(fault_times), clock, side="right")
        return cls(
            episode=_seen_only_in(Episode(clock, episode.pose, episode.rod, force=episode.force), fresh_rows),
            rod=RodPath.through(clock, episode.rod),
            rows=np.array(kept, int),
            faults=np.diff(faults_so_far) > 0,
            latency=np.zeros(len(clock)),
        )

    def corrected(self, latency: Array | float, offset: Array) -> "PoseTrack":
        """The track with `latency` [s] more allowed for, and a calibration `offset` (5,) removed from its poses."""
        episode = replace(self.episode, pose=without_offset(self.episode.pose, offset))
        return replace(self, episode=episode, latency=self.latency + latency)

    def with_faults_in(self, intervals: np.ndarray) -> "PoseTrack":
        """The track with further faults, in the intervals that a mask (k - 1,) selects."""
        faults = self.faults.copy()
        for index in np.flatnonzero(intervals):
            faults[self.rows[index] : self.rows[index + 1]] = True
        return replace(self, faults=faults)

    def excerpt(self, first: int, end: int) -> "PoseTrack":
        """The track of the detections `first` to `end - 1`."""
        rows = self.rows[first:end]
        return replace(self, episode=_seen_only_in(self.episode, slice(rows[0], rows[-1] + 1)), rows=rows)

    def segments(self, latency_left: float = 0.0) -> PushSegments:
        """Cut the episode into pushes, leaving `latency_left` [s] of the pose latency uncorrected."""
        return cut_into_pushes(self.episode, self.faults, self.latency - latency_left)

    def time_of(self, rows: np.ndarray) -> Array:
        """When the poses in these rows of the episode were captured, on the arm's clock [s]."""
        return self.episode.t[rows] - self.latency[rows]

    @cached_property
    def t(self) -> Array:
        """(k,): the time of each detection [s]."""
        return self.time_of(self.rows)

    @cached_property
    def pose(self) -> Array:
        """(k, 3): the object's pose at each detection."""
        return self.episode.pose[self.rows]

    @cached_property
    def is_followed(self) -> np.ndarray:
        """(k - 1,): whether the tracker followed the object through each interval without a fault."""
        faults_so_far = np.concatenate([[0], np.cumsum(self.faults)])
        return np.diff(faults_so_far[self.rows]) == 0

    @property
    def motions(self) -> Array:
        """(k - 1, 3): the object's motion in each interval."""
        return motion_between(self.pose[:-1], self.pose[1:])

    @property
    def paths(self) -> Array:
        """(k - 1, waypoints, 2): the pusher's path in each interval."""
        return self.rod.at(np.linspace(self.t[:-1], self.t[1:], _WAYPOINTS, axis=1))

    def clearances(self, setup: TrainingSetup) -> tuple[Array, Array]:
        """The pusher's least gap (k - 1,) in each interval to the object's pose before it, and after it [m]."""
        paths = self.paths
        before = setup.gap_at(self.pose[:-1, None], paths).min(axis=1)
        after = setup.gap_at(self.pose[1:, None], paths).min(axis=1)
        return before, after


type FaultKind = Literal["lost", "jump", "unsure"]

LOST_SECONDS = 0.25
"""The object counts as lost once it is unseen for this much longer than the log's usual interval [s]."""
LEAST_JUMP = 0.008
"""The least displacement, beyond the noise, that counts as a jump [m]."""
LOW_CONFIDENCE = 0.6
UNSURE_SECONDS = 0.1
"""A tracker counts as unsure once its stated confidence has been below `LOW_CONFIDENCE` for this long [s]."""
_LEAST_STILL_INTERVALS = 6
_LONGEST_GLITCH = 1.5
"""A pose that jumps away and is back within this long was the tracker's fault, and not a knock [s]."""
_LONGEST_UNSEEN = 1.0
"""Before alignment, an interval that is longer than this may hide a push [s]."""
_SPARSE_SLACK = 0.007
"""In a sparse log, the pusher may stray this far from its path between two rows [m]."""
_FAULT_OF_STOP: dict[str, FaultKind] = {
    "untracked": "lost",
    "stale_pose": "lost",
    "implausible_pose": "jump",
    "pose_jump": "jump",
}


@dataclass(frozen=True)
class TrackerFault:
    """One occasion on which the tracker lost the object, misplaced it or was unsure of it."""

    kind: FaultKind
    time: float
    """From the start of the episode [s]."""
    what: str
    """What happened, as a clause for the user."""


@dataclass(frozen=True)
class TrackerNoise:
    """The standard deviations of a tracked pose: on each axis [m], and in yaw [rad]."""

    position: Estimate
    yaw: Estimate

    def size(self, setup: TrainingSetup) -> float:
        """The apparent displacement between two detections of an object at rest [m]."""
        one_detection = np.array([self.position.mean, self.position.mean, self.yaw.mean])
        return math.sqrt(2) * float(setup.displacement(one_detection))


def _jump(time: float, motion: Array) -> TrackerFault:
    x, y, turn = motion
    degrees = abs(math.degrees(turn))
    how = "flips by" if degrees > 45 else f"jumps by {1000 * math.hypot(x, y):.0f} mm and"
    return TrackerFault("jump", time, f"the object {how} {degrees:.0f}°, with no push to explain it")


def _fresh_rows(episode: Episode, setup: TrainingSetup) -> np.ndarray:
    """The indices of the rows whose pose is not stale.

    A repeated pose is stale, unless the tracker's resolution is so coarse that a resting object's pose always repeats.
    """
    rows = episode.seen
    pose = episode.pose[rows]
    is_new = np.diff(pose, axis=0, prepend=np.nan).any(axis=1)
    gaps = setup.gap_at(pose, episode.rod[rows])
    changes_at_rest = (is_new & (gaps > 0.015))[1:]
    moments_of_change = np.unique(monotonic_clock(episode)[rows[1:]][changes_at_rest] // 0.2)
    if len(moments_of_change) >= 3:
        return rows[is_new]
    # With a coarse tracker, it is stale only once the pusher has gone deeper than any latency explains.
    spells = np.cumsum(is_new)
    stale_spells = spells[~is_new & (gaps < -setup.pusher_radius - 0.008)]
    return rows[is_new | ~np.isin(spells, stale_spells)]


def _losses(episode: Episode, rows: np.ndarray, clock: Array) -> Iterator[TrackerFault]:
    """A fault for each spell in which the object is not seen, or its pose is frozen."""
    if len(rows) == 0:
        yield TrackerFault("lost", 0.0, "the object is never seen")
        return
    until_next = np.diff(clock[rows], append=clock[-1])
    usual = np.percentile(until_next[:-1], 40) if len(rows) > 1 else 0.0
    is_long = until_next > max(usual + LOST_SECONDS, 1.6 * usual)
    skips_rows = np.append(np.diff(rows) > 1, True)  # otherwise the log lacks rows, and the tracker is not at fault
    for index in np.flatnonzero(is_long & skips_rows):
        after = min(rows[index] + 1, len(clock) - 1)
        how = "its pose freezes" if np.isfinite(episode.pose[after]).all() else "the object is not seen"
        yield TrackerFault("lost", clock[after], f"{how} for {until_next[index]:.1f} s")


def _jumps(episode: Episode, rows: np.ndarray, clock: Array, setup: TrainingSetup) -> Iterator[TrackerFault]:
    """A fault for each motion that is much faster than the pusher, which no push explains at any latency."""
    if len(rows) < 2:
        return
    motions = motion_between(episode.pose[rows[:-1]], episode.pose[rows[1:]])
    sizes = setup.displacement(motions)
    rod_speeds = np.linalg.norm(np.diff(episode.rod, axis=0), axis=1) / np.diff(clock).clip(min=0.005)
    top_speed = max(np.percentile(rod_speeds, 90), 0.1)
    possible = 2 * top_speed * np.diff(clock[rows]) + LEAST_JUMP + 8 * np.percentile(sizes, 25)
    for index in np.flatnonzero(sizes > possible):
        yield _jump(clock[rows[index + 1]], motions[index])


def _low_confidences(episode: Episode, clock: Array) -> Iterator[TrackerFault]:
    """A fault for each spell in which the tracker stated a low confidence."""
    if episode.confidence is None:
        return
    is_low = np.pad(episode.confidence < LOW_CONFIDENCE, 1)
    for first, after in np.flatnonzero(np.diff(is_low)).reshape(-1, 2):
        seconds = clock[after - 1] - clock[first]
        if seconds >= UNSURE_SECONDS:
            lowest = episode.confidence[first:after].min()
            yield TrackerFault(
                "unsure", clock[first], f"the tracker's confidence falls to {lowest:.2f} for {seconds:.1f} s"
            )


def track_episode(episode: Episode, setup: TrainingSetup) -> tuple[PoseTrack, list[TrackerFault]]:
    """The episode's track, and those of the tracker's faults that show before any alignment."""
    rows = _fresh_rows(episode, setup)
    clock = monotonic_clock(episode)
    faults = [*_low_confidences(episode, clock), *_losses(episode, rows, clock), *_jumps(episode, rows, clock, setup)]
    stop = episode.stop
    if stop is not None and stop.reason in _FAULT_OF_STOP:
        time = stop.time - float(episode.t.min())
        faults.append(TrackerFault(_FAULT_OF_STOP[stop.reason], time, f"the trial is stopped for {stop.reason}"))
    return PoseTrack.of(episode, rows, np.array([fault.time for fault in faults])), faults


def untouched_moves(track: PoseTrack, setup: TrainingSetup, noise: float) -> tuple[np.ndarray, list[TrackerFault]]:
    """Find the intervals in which the object moved although the pusher was not near it.

    An object that moves away from the pusher may have been knocked, so that counts only if it soon comes back.

    Args:
        track: An aligned track with k detections.
        setup: The object and the pusher.
        noise: The tracker's noise, as `TrackerNoise.size` gives it [m].

    Returns:
        A mask (k - 1,) of those intervals, and a fault for each.
    """
    motions = track.motions
    moves = track.is_followed & (setup.displacement(motions) > LEAST_JUMP + 2.5 * noise)
    margin = LEAST_JUMP + noise + (_SPARSE_SLACK if track.rod.is_sparse else 0.0)
    clearance_before, clearance_after = track.clearances(setup)
    starts_clear = moves & (clearance_before > margin)
    ends_clear = moves & (clearance_after > margin)

    end_times = track.t[1:]
    next_clear_start = np.minimum.accumulate(np.where(starts_clear, end_times, np.inf)[::-1])[::-1]
    is_untouched = starts_clear | (ends_clear & (next_clear_start - end_times < _LONGEST_GLITCH))
    return is_untouched, [_jump(end_times[index], motions[index]) for index in np.flatnonzero(is_untouched)]


def _deviation(differences: Array) -> Estimate:
    """The standard deviation of one detection, from differences between pairs of them, with outliers removed."""
    sizes = np.abs(differences.ravel())
    kept = sizes[sizes <= 5.5 * np.median(sizes)]
    deviation = math.sqrt(np.mean(kept**2) / 2)
    return Estimate(mean=deviation, sigma=deviation * math.sqrt(0.75 / len(kept)))


def _rod_rests(track: PoseTrack) -> np.ndarray:
    """For each interval, whether the pusher rests in it and in the one before."""
    extent = np.linalg.norm(np.ptp(track.paths, axis=1), axis=1)
    rests = extent < 0.003 * np.diff(track.t).clip(max=0.5)
    return track.is_followed & rests & np.append(True, rests)[:-1]


def _rod_stays_clear(track: PoseTrack, setup: TrainingSetup, margin: float, is_aligned: bool) -> np.ndarray:
    is_trusted = is_aligned | (np.diff(track.t) < _LONGEST_UNSEEN)
    return track.is_followed & is_trusted & (np.minimum(*track.clearances(setup)) > margin)


def _moves_with_rod(track: PoseTrack) -> np.ndarray:
    """For each interval, whether the object moves within 60° of the pusher's direction."""
    shift = np.diff(track.pose[:, :2], axis=0)
    rod_shift = np.diff(track.rod.at(track.t), axis=0)
    return dot(shift, rod_shift) > 0.5 * np.linalg.norm(shift, axis=1) * np.linalg.norm(rod_shift, axis=1)


def measure_noise(
    tracks: Sequence[PoseTrack], setup: TrainingSetup, margin: float, is_aligned: bool
) -> TrackerNoise | None:
    """Measure the tracker's noise in the intervals in which the object must be at rest.

    Args:
        tracks: The tracks.
        setup: The object and the pusher.
        margin: The object is at rest if the pusher rests, or stays this far from it [m].
        is_aligned: Whether the tracks' latency and calibration have been corrected.

    Returns:
        The noise, or None if there are too few such intervals.
    """
    is_resting = np.concatenate([_rod_rests(track) for track in tracks])
    is_clear = np.concatenate([_rod_stays_clear(track, setup, margin, is_aligned) for track in tracks])
    if not is_aligned:
        # Motion along the pusher's may be a push. A third of noise looks so; if most motion does, the outline is wrong.
        may_be_pushed = np.concatenate([_moves_with_rod(track) for track in tracks])
        is_outline_right = np.sum(is_clear & may_be_pushed) < 0.6 * np.sum(is_clear)
        is_clear &= ~may_be_pushed & is_outline_right
    motions = np.concatenate([track.motions for track in tracks])[is_resting | is_clear]
    if len(motions) < _LEAST_STILL_INTERVALS:
        return None
    return TrackerNoise(position=_deviation(motions[:, :2]), yaw=_deviation(motions[:, 2]))
