"""What the tracker did wrong: its noise, and each time that it lost the object or misplaced it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from phys2real.episodes.episode import Episode
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import motion_between
from phys2real.twin.estimate import Estimate
from phys2real.twin.subject import Subject
from phys2real.twin.track import Track, steady_clock

LOST_SECONDS = 0.25
"""Beyond the log's usual time between two sightings."""
LEAST_JUMP = 0.008
_LEAST_STILL_INTERVALS = 6
_LONGEST_GLITCH, _LONGEST_UNSEEN = 1.5, 1.0
_STOPS: dict[str, Literal["lost", "jump"]] = {
    "untracked": "lost",
    "stale_pose": "lost",
    "implausible_pose": "jump",
    "pose_jump": "jump",
}


@dataclass(frozen=True)
class Slip:
    kind: Literal["lost", "jump"]
    time: float
    what: str


@dataclass(frozen=True)
class Noise:
    position: Estimate
    """Standard deviation on each axis."""
    yaw: Estimate

    def size(self, subject: Subject) -> float:
        """Of the motion that noise alone seems to make between two sightings [m]."""
        return math.sqrt(2) * float(subject.size_of(np.array([self.position.mean] * 2 + [self.yaw.mean])))


def _jump(time: float, motion: Array) -> Slip:
    degrees = abs(math.degrees(motion[2]))
    how = "flips by" if degrees > 45 else f"jumps by {1000 * math.hypot(*motion[:2]):.0f} mm and"
    return Slip("jump", time, f"the object {how} {degrees:.0f}°, with no push to explain it")


def _fresh_rows(episode: Episode, subject: Subject) -> np.ndarray:
    """A pose that repeats is an old one, unless this tracker is so coarse that every resting object's does."""
    rows = episode.seen
    pose, clock = episode.pose[rows], steady_clock(episode)[rows]
    is_new = np.diff(pose, axis=0, prepend=np.nan).any(axis=1)
    gaps = subject.gap_at(pose, episode.rod[rows])
    if len(np.unique(clock[1:][is_new[1:] & (gaps[1:] > 0.015)] // 0.2)) >= 3:
        return rows[is_new]
    # Then it is old only once the rod has gone deeper than any latency explains.
    spells = np.cumsum(is_new)
    return rows[is_new | ~np.isin(spells, spells[~is_new & (gaps < -subject.rod_radius - 0.008)])]


def follow(episode: Episode, subject: Subject) -> tuple[Track, list[Slip]]:
    """The episode's track, and the slips that show without knowing where the outline is."""
    rows, clock = _fresh_rows(episode, subject), steady_clock(episode)
    slips, times = [], clock[rows]
    seconds = np.diff(times, append=clock[-1])
    usual = np.percentile(seconds[:-1], 40) if len(rows) > 1 else 0.0
    for index in np.flatnonzero((seconds > max(usual + LOST_SECONDS, 1.6 * usual)) & (np.diff(rows, append=1e18) > 1)):
        after = min(rows[index] + 1, len(clock) - 1)
        how = "its pose freezes" if np.isfinite(episode.pose[after]).all() else "the object is not seen"
        slips.append(Slip("lost", clock[after], f"{how} for {seconds[index]:.1f} s"))
    if len(rows) == 0:
        slips.append(Slip("lost", 0.0, "the object is never seen"))

    # No point of a pushed object is much faster than the rod, however late its pose comes.
    motions = motion_between(episode.pose[rows[:-1]], episode.pose[rows[1:]])
    speeds = np.linalg.norm(np.diff(episode.rod, axis=0), axis=1) / np.diff(clock).clip(min=0.005)
    if len(motions):
        sizes, top_speed = subject.size_of(motions), max(np.percentile(speeds, 90), 0.1)
        reach = 2 * top_speed * seconds[:-1] + LEAST_JUMP + 8 * np.percentile(sizes, 25)
        slips += [_jump(times[index + 1], motions[index]) for index in np.flatnonzero(sizes > reach)]
    if episode.stop is not None and (kind := _STOPS.get(episode.stop[1])):
        slips.append(
            Slip(kind, episode.stop[0] - float(episode.t.min()), f"the trial is stopped for {episode.stop[1]}")
        )
    return Track.of(episode, rows, np.array([slip.time for slip in slips])), slips


def moves_untouched(track: Track, subject: Subject, noise: float) -> tuple[np.ndarray, Iterator[Slip]]:
    """Of an aligned track. An object that leaves the rod may have been knocked; not so if it soon comes back."""
    motions = track.motions
    moves = track.is_whole & (subject.size_of(motions) > LEAST_JUMP + 2.5 * noise)
    was_clear, ends_clear = moves & (LEAST_JUMP + noise + track.slack < track.clearances(subject).T)
    until_next = np.minimum.accumulate(np.where(was_clear, track.t[1:], np.inf)[::-1])[::-1] - track.t[1:]
    chosen = was_clear | (ends_clear & (until_next < _LONGEST_GLITCH))
    return chosen, (_jump(track.t[index + 1], motions[index]) for index in np.flatnonzero(chosen))


def _deviation(steps: Array) -> Estimate:
    """Of one sighting, from the differences between two. Those that a push or a slip made are left out."""
    sizes = np.abs(steps.ravel())
    kept = sizes[sizes <= 5.5 * np.median(sizes)]
    deviation = math.sqrt(np.mean(kept**2) / 2)
    return Estimate(mean=deviation, sigma=deviation * math.sqrt(0.75 / len(kept)))


def measure_noise(tracks: Sequence[Track], subject: Subject, margin: float, is_aligned: bool) -> Noise | None:
    """From the intervals in which the rod stays `margin` clear of the object, or has come to rest."""
    motions, rests, clears, follow_rod = [], [], [], []
    for track in tracks:
        is_resting = np.linalg.norm(np.ptp(track.paths, axis=1), axis=1) < 0.003 * np.diff(track.t).clip(max=0.5)
        is_resting &= np.r_[True, is_resting[:-1]][: len(is_resting)]
        shift, way = np.diff(track.pose[:, :2], axis=0), np.diff(track.rod_at(track.t), axis=0)
        follow_rod.append((shift * way).sum(axis=1) > 0.5 * np.linalg.norm(shift, axis=1) * np.linalg.norm(way, axis=1))
        motions.append(track.motions)
        rests.append(track.is_whole & is_resting)
        is_brief = is_aligned | (np.diff(track.t) < _LONGEST_UNSEEN)
        clears.append(track.is_whole & is_brief & (track.clearances(subject).min(axis=1) > margin))
    steps, is_resting, is_clear, follows = map(np.concatenate, (motions, rests, clears, follow_rod))
    if not is_aligned:
        # What goes the rod's way may be a push. Noise does so a third of the time; if most do, the outline is wrong.
        is_clear &= ~follows & (np.sum(is_clear & follows) < 0.6 * np.sum(is_clear))
    if len(steps := steps[is_resting | is_clear]) < _LEAST_STILL_INTERVALS:
        return None
    return Noise(_deviation(steps[:, :2]), _deviation(steps[:, 2]))
