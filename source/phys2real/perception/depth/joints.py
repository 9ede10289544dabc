"""Evidence that two things on the table are parts of one object, although they lie apart when seen from above.

A wire is too thin to give points, but it leaves a line of holes or a faint ridge across the table. A handle or a bar
that goes behind a nearer part is cut off by that part's silhouette, and points at it.
"""

import itertools

import cv2
import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.perception.depth.segmentation import dilated
from phys2real.perception.depth.view import Cluster, DepthView, Mask, distance_to

WIDEST_BAR = 0.04
"""A handle or a bar is at most this thick [m]."""
BAR_LENGTHS = (0.1, 0.06, 0.04, 0.025)
"""A bar's direction is measured over the longest of these lengths along which it is slender [m]."""
LONGEST_HIDDEN = 0.12
"""At most this much of a bar is taken to be hidden [m]."""
HOLE_PIXELS = 14
"""Two parts adjoin in the image across this many pixels without depth."""
_WIRE_PIXELS = 7
"""A wire, with the holes along its edges, is narrower than this in the image."""
_CLEAR_PIXELS = 4
"""The holes along a thing's own edge are nearer to it than this."""
_FEWEST_CLEAR = 3
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_STEP = 0.004
_TOUCHING = 0.01


def wired_pairs(view: DepthView, things: list[Cluster]) -> list[tuple[int, int]]:
    """The indices of each two things between which a thin line runs, with the bare table on both of its sides."""
    cores = [_opened(thing.mask, 3) for thing in things]
    is_core = np.any(cores, axis=0)
    heights = np.where(view.is_known, view.points[..., 2], np.float32(0))
    # The table's own edge leaves a line of holes too, so what lies beyond it is not level.
    is_level = view.is_table & (heights > -2 * view.floor)
    is_thick = _opened(~is_level, _WIRE_PIXELS) | dilated(is_core, 5, 5)
    is_ridge = heights - cv2.medianBlur(heights, 5) > 1.5 * view.noise
    is_trace = (~is_level | is_ridge) & ~is_thick
    count, lines = cv2.connectedComponents(is_trace.view(np.uint8))
    # Where the holes around two things merely meet, no part of the line is clear of both.
    is_clear = is_trace & ~dilated(is_thick, 3, 3) & (distance_to(is_core) >= _CLEAR_PIXELS)
    long_lines = np.flatnonzero(np.bincount(lines[is_clear].astype(int), minlength=count) >= _FEWEST_CLEAR)
    owners = _owners([*cores, view.is_arm | view.is_other], is_thick)[is_trace]
    is_end = (owners >= 0) & (owners < len(things))
    joined = [np.unique(owners[is_end & (lines[is_trace] == line)]).tolist() for line in long_lines]
    return [pair for ends in joined for pair in itertools.combinations(ends, 2)]


def runs_behind(view: DepthView, thing: Cluster, nearer: Cluster) -> bool:
    """Whether a thing ends in a bar that `nearer` hides from there on, and that would meet `nearer` if it went on."""
    to_nearer = distance_to(nearer.mask)[thing.mask]
    if to_nearer.min() > HOLE_PIXELS:
        return False
    end = np.median(thing.points[to_nearer < to_nearer.min() + 2], axis=0)
    bar = _bar_at(thing.points, end)
    if bar is None:
        return False
    tip, direction = bar
    path = tip + np.outer(np.arange(_STEP, LONGEST_HIDDEN, _STEP), direction)
    has_met = np.linalg.norm(path[:, None, :2] - nearer.points[:, :2], axis=2).min(axis=1) < _TOUCHING
    _, pixel, _, depth = view.project(path[: has_met.argmax()])
    is_hidden = nearer.mask[pixel] & (view.depth[pixel] < depth - _TOUCHING)
    is_head_on = has_met.sum() * _STEP > 3 * _TOUCHING
    return bool(is_head_on and is_hidden.sum() * _STEP > _TOUCHING and not view.is_table[pixel].any())


def _bar_at(points: Array, end: Array) -> tuple[Array, Array] | None:
    """The tip (3,) and the outward direction (3,) of the bar that points (n, 3) form near `end` (3,), if they do."""
    for length in BAR_LENGTHS:
        near = points[np.linalg.norm(points - end, axis=1) < length]
        if len(near) < 12:
            break
        middle = near.mean(axis=0)
        axes = np.linalg.svd(near - middle, full_matrices=False).Vh
        long, wide, _ = np.ptp((near - middle) @ axes.T, axis=0)
        reach = (end - middle) @ axes[0]
        if wide < min(WIDEST_BAR, long / 1.8) and abs(reach) > long / 4:
            return middle + reach * axes[0], np.sign(reach) * axes[0]
    return None


def _owners(cores: list[Mask], is_thick: Mask) -> np.ndarray:
    """For each pixel, the index of the core that reaches it first by spreading through `is_thick`, or else -1."""
    owners = np.full(is_thick.shape, -1, np.int16)
    for index, core in enumerate(cores):
        owners[core] = index
    for _ in range(HOLE_PIXELS):
        np.copyto(owners, cv2.dilate(owners, _NEIGHBOURS), where=is_thick & (owners < 0))
    return np.asarray(cv2.dilate(owners, _NEIGHBOURS))


def _opened(mask: Mask, width: int) -> Mask:
    """The parts of a mask that are at least this odd number of pixels wide."""
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((width, width), np.uint8)) > 0
