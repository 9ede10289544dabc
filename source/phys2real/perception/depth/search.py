"""Global registration: finding a model in a frame with no initial pose.

The space above the table becomes an occupancy grid, whose voxels score +1 where a surface is measured and -1 where the
camera sees through them. Cross-correlating it with the voxelised model by FFT, once for each yaw, scores every planar
pose. A pose scores more if a ring around it is empty, or a thin object would fit as well into any larger thing's side.
The best poses are then refined by ICP.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
import shapely
from scipy import fft

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import rotate, to_base_frame, wrap
from phys2real.perception.depth.registration import (
    COARSE_SCALES,
    LEAST_CONFIDENCE,
    WELL_SEEN,
    WRONG_SHIFT,
    WRONG_TURN,
    PoseEvidence,
    PoseMatch,
    Registration,
    judge,
    weigh,
)
from phys2real.perception.depth.surface import SurfaceModel, level_pose
from phys2real.perception.depth.view import DepthView, PosedFrame

RIVAL_CONFIDENCE = 0.3
"""A candidate with this confidence is not accepted as the object, but makes another candidate ambiguous."""
OTHER_SIZES = (0.88, 1.13)
OTHER_SIZE_MISFIT = 0.8
"""A candidate is rejected if the model at one of `OTHER_SIZES` fits it with less than this fraction of the misfit."""
CLOSE_AREA = 4e-4
"""With a rough scan, noise can add this much to the misfit at the true yaw [m²]. A knob of 15 mm adds more."""
SMALL_RADIUS = 0.04
"""A model this small must be wholly in the picture, as it fits a corner of most things that the edge cuts off [m]."""
PLACES = 8
YAWS_PER_PLACE = 4
"""ICP is run at the best `PLACES` positions, from this many yaws at each."""
_CUBE_SIZES = (0.005, 0.009)
_MOST_CUBES_ACROSS = 220
_MOST_LAYERS = 10
_QUICK_POINTS = 250
_RING_CUBES = 3
"""The ring that should be empty lies this many cubes outside the model."""


@dataclass(frozen=True)
class PoseCandidate:
    """One place where the object may be."""

    match: PoseMatch
    ties: tuple[Array, ...]
    """The other poses at that place that fit the frame as well as the best."""
    close_seconds: tuple[tuple[Array, PoseEvidence], ...]
    """The poses at other yaws that would pass for the object, and whose misfit is larger by less than `CLOSE_AREA`."""


def search(
    surface: SurfaceModel, posed: PosedFrame, region: shapely.Polygon, last_yaw: float | None = None
) -> list[PoseCandidate]:
    """Find every place that may hold the object, the likeliest first.

    Args:
        surface: The object's model.
        posed: The frame to search.
        region: The part of the table to search.
        last_yaw: The object's last yaw [rad]. It is tried at each place too, so that it is kept unless the frame
            contradicts it.
    """
    candidates: list[PoseCandidate] = []
    for starts in _starts(surface, posed.whole(), region):
        if last_yaw is not None and all(abs(wrap(start[2] - last_yaw)) > WRONG_TURN for start in starts):
            starts.append(surface.turned(starts[0], last_yaw - starts[0][2]))
        candidate = _best_of(surface, posed, starts)
        if candidate is not None:
            candidates.append(candidate)
    candidates.sort(key=lambda candidate: -candidate.match.evidence.confidence)
    separate: list[PoseCandidate] = []
    for candidate in candidates:
        footprint = _footprint(surface, candidate.match.pose)
        overlaps = (footprint.intersection(_footprint(surface, other.match.pose)).area for other in separate)
        if max(overlaps, default=0.0) < 0.3 * footprint.area:
            separate.append(candidate)
    return separate


def _footprint(surface: SurfaceModel, pose: Array) -> shapely.Polygon:
    return shapely.Polygon(to_base_frame(surface.outline.exterior.coords, pose[:3]))


def _fits(surface: SurfaceModel, posed: PosedFrame, starts: list[Array]) -> list[tuple[Registration, Array]]:
    """The registration and refined pose from each initial pose, unless a quick ICP shows that it is hopeless."""
    fits = []
    for start in starts:
        view = posed.around(surface, start)
        quick = Registration(surface, view, start, _QUICK_POINTS)
        pose = quick.refined(start, COARSE_SCALES)
        if weigh(quick, pose).confidence > LEAST_CONFIDENCE / 5:
            registration = Registration(surface, posed.around(surface, pose), pose, count=3000)
            fits.append((registration, registration.refined(pose)))
    return fits


def _turned_starts(shared: Registration, pose: Array, fitted: list[Array]) -> list[Array]:
    """The likeliest pose, if any, that has the same outline as `pose` and is not among those already `fitted`.

    The cubes are too coarse to show a small part, such as a knob, that tells the yaws of a symmetric outline apart.
    """
    surface = shared.surface

    def misfit(turned: Array) -> float:
        registration = Registration(surface, shared.view, turned, _QUICK_POINTS)
        registration.share_points(shared)
        return weigh(registration, turned).misfit

    poses = (surface.turned(pose, turn) for turn in surface.turns_that_only_keep_outline)
    return sorted((each for each in poses if all(_differ(surface, each, other) for other in fitted)), key=misfit)[:1]


def _best_of(surface: SurfaceModel, posed: PosedFrame, starts: list[Array]) -> PoseCandidate | None:
    """Fit from each start at one place, and keep the pose with the least misfit."""
    fits = _fits(surface, posed, starts)
    if not fits:
        return None
    shared, likeliest = max(fits, key=lambda fit: weigh(*fit).confidence)
    fits += _fits(surface, posed, _turned_starts(shared, likeliest, [pose for _, pose in fits]))
    for registration, _ in fits:
        registration.share_points(shared)
    weighed = sorted(((weigh(*fit), fit) for fit in fits), key=lambda each: each[0].misfit)
    best, (registration, pose) = weighed[0]
    if best.confidence < RIVAL_CONFIDENCE or best.seen < WELL_SEEN or _is_other_size(registration, pose, best):
        return None
    is_cut_off = not registration.view.project(surface.placed(registration.expected, pose)).is_in_view.all()
    if is_cut_off and surface.radius < SMALL_RADIUS:
        return None
    ties = tuple(
        other
        for evidence, (_, other) in weighed[1:]
        if best.margin_over(evidence) < LEAST_CONFIDENCE and _differ(surface, pose, other)
    )
    match = judge(registration, pose)
    if any(math.dist(surface.centre_at(tie), surface.centre_at(pose)) > 2 * WRONG_SHIFT for tie in ties):
        match = replace(match, position_confidence=0.0)
    close_seconds = tuple(
        (other, evidence)
        for evidence, (_, other) in weighed[1:]
        if evidence.misfit - best.misfit < CLOSE_AREA
        and evidence.confidence >= LEAST_CONFIDENCE
        and math.dist(surface.centre_at(other), surface.centre_at(pose)) < WRONG_SHIFT
        and _differ(surface, pose, other)
    )
    return PoseCandidate(match, ties, close_seconds)


def _is_other_size(registration: Registration, pose: Array, evidence: PoseEvidence) -> bool:
    if registration.surface.unseen is not None:  # what has not been seen of it would pass for a larger size
        return False
    for factor in OTHER_SIZES:
        rival = Registration(registration.surface.scaled(factor), registration.view, pose)
        fitted = rival.refined(pose, COARSE_SCALES)
        rival.share_points(registration)
        if weigh(rival, fitted).misfit < OTHER_SIZE_MISFIT * evidence.misfit:
            return True
    return False


def _differ(surface: SurfaceModel, pose: Array, other: Array) -> bool:
    shift = math.dist(surface.centre_at(pose), surface.centre_at(other))
    return shift > WRONG_SHIFT or abs(wrap(pose[2] - other[2])) > WRONG_TURN


def _starts(surface: SurfaceModel, view: DepthView, region: shapely.Polygon) -> Iterator[list[Array]]:
    """For each of the best positions in the occupancy grid, the initial poses at its best yaws."""
    raised = view.raised[::5]
    is_low = raised[:, 2] < surface.height + view.tolerance
    raised = raised[is_low & shapely.contains_xy(region, raised[:, 0], raised[:, 1])]
    if not len(raised):
        return
    margin = surface.radius + _RING_CUBES * _CUBE_SIZES[0]
    lower = raised[:, :2].min(axis=0) - margin
    extent = np.ptp(raised[:, :2], axis=0) + 2 * margin
    size = max(float(np.clip(surface.radius / 12, *_CUBE_SIZES)), extent.max() / _MOST_CUBES_ACROSS)
    shape = tuple(fft.next_fast_len(math.ceil(side / size), real=True) for side in extent)
    yaws = np.linspace(0, math.tau, int(np.clip(math.pi * surface.radius / size, 24, 72)), endpoint=False)
    scores = _scores(surface, view, lower, size, shape, yaws)

    reach = max(math.ceil(0.4 * surface.radius / size), _RING_CUBES)
    remaining = scores.max(axis=0)
    highest = remaining.max()
    for _ in range(PLACES):
        i, j = np.unravel_index(remaining.argmax(), remaining.shape)
        if remaining[i, j] <= max(0.15 * highest, 0):
            return
        first_i = max(int(i) - reach, 0)
        first_j = max(int(j) - reach, 0)
        block = np.s_[first_i : i + reach + 1, first_j : j + reach + 1]
        nearby = scores[:, *block]
        by_yaw = nearby.max(axis=(1, 2))
        is_peak = (by_yaw >= np.roll(by_yaw, 1)) & (by_yaw >= np.roll(by_yaw, -1)) & (by_yaw > 0.6 * by_yaw.max())
        starts = []
        for turn in sorted(np.flatnonzero(is_peak), key=lambda turn: -by_yaw[turn])[:YAWS_PER_PLACE]:
            cube = np.add(np.unravel_index(nearby[turn].argmax(), nearby.shape[1:]), (first_i, first_j))
            x, y = lower + size * cube - rotate(surface.centre, yaws[turn])
            starts.append(level_pose(x, y, yaws[turn]))
        yield starts
        remaining[block] = 0.0


def _scores(
    surface: SurfaceModel, view: DepthView, lower: Array, size: float, shape: tuple[int, ...], yaws: Array
) -> Array:
    """The correlation (yaws, *shape) with the model's centre over each cell of a grid that begins at `lower` (2,)."""
    bottom = view.floor + 0.001
    layers = int(np.clip((surface.height - bottom) / size + 1, 1, _MOST_LAYERS))
    heights = np.linspace(max(surface.height - 0.001, bottom), bottom, layers)
    x, y = (first + size * np.arange(count) for first, count in zip(lower, shape, strict=True))
    cubes = np.stack(np.broadcast_arrays(x[:, None], y, heights[:, None, None]), axis=-1, dtype=np.float32)
    _, pixel, is_in_view, depth = view.project(cubes)
    is_surface = view.is_raised[pixel] & (np.abs(view.depth[pixel] - depth) < 1.2 * size)
    # A cube is empty only if the camera sees past all of it.
    width = 2 * round(0.5 * size * view.focal / max(float(np.median(depth)), 0.1)) + 1
    nearest = cv2.erode(np.where(view.is_known, view.depth, np.float32(0)), np.ones((width, width), np.uint8))
    is_empty = (nearest[pixel] > depth + 1.5 * size) | (view.overshoot[pixel] > width / 2)
    spectrum = fft.rfft2(is_in_view * (is_surface.astype(np.float32) - is_empty))

    gaps = np.abs(surface.points[:, 2:] - heights)
    is_in_layer = gaps.min(axis=1) <= size / 2
    layer = gaps.argmin(axis=1)[is_in_layer]
    offsets = (surface.points[is_in_layer, :2] - surface.centre) / size
    border = surface.envelope.buffer(_RING_CUBES * size).exterior.segmentize(size)
    ring = (shapely.get_coordinates(border) - surface.centre) / size
    scores = np.empty((len(yaws), *shape), np.float32)
    for index, yaw in enumerate(yaws):
        i, j = (np.rint(rotate(offsets, yaw)).astype(int) % shape).T
        kernel = np.zeros((layers, *shape), np.float32)
        kernel[layer, i, j] = 1.0
        agreement = fft.irfft2(np.sum(spectrum * fft.rfft2(kernel).conj(), axis=0), shape)
        ring_kernel = np.zeros(shape, np.float32)
        ring_kernel[*(np.rint(rotate(ring, yaw)).astype(int) % shape).T] = 1.0
        ring_occupancy = fft.irfft2(spectrum.mean(axis=0) * fft.rfft2(ring_kernel).conj(), shape) / ring_kernel.sum()
        scores[index] = agreement * np.exp(-2 * ring_occupancy)
    return scores
