"""Telling apart the things on the table that have no model yet, and checking that each is in full view.

One view cannot always tell two things that touch from one thing with two parts. Where it is unsure, this module keeps
them as one, since that mistake shows at the first push and the other never does. It parts them only at a gap, at a
short and narrow neck, or between two bulky parts that differ in colour and do not make one block.
Parts of one colour are joined again if `joints` finds a wire or a hidden bar between them.
"""

import itertools

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage
from scipy.sparse.csgraph import connected_components

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.perception.depth.joints import HOLE_PIXELS, runs_behind, wired_pairs
from phys2real.perception.depth.segmentation import dilated
from phys2real.perception.depth.shape_learning import hollows_of
from phys2real.perception.depth.view import LEAST_AREA, SHINY_REMEDY, Cluster, DepthView, Mask, clusters

LEAST_BULK = 0.011
"""A part is a thing of its own only if a circle of this radius fits in its outline [m]."""
NECK_SHARE = 0.55
"""Two things may touch along this fraction of the narrower one's width."""
LONGEST_NECK = 0.01
"""A longer neck is a part of one thing, such as a dumbbell's bar [m]."""
OTHER_HUE = 0.09
"""Two hues differ if the shares of red, green and blue are this far apart."""
LEAST_CONVEXITY = 0.85
"""A part that only its colour sets apart must fill this fraction of its convex hull."""
LEVEL = 0.015
"""Two parts are level if their tops differ by less, and a part floats if its bottom is higher [m]."""
MOST_HOLES = 0.65
"""An object may lack depth in this fraction of its pixels, including the holes along its edges."""
MOST_BESIDE_ARM = 0.05
"""The arm may cover this fraction of the pixels around an object."""
BEHIND_ARM = "The arm hides part of the object. Guide the arm aside, with the pusher still in view."
_CELL = 0.002
_CLOSING = np.ones((3, 3), np.uint8)
_FEWEST_HUES = 30


def separate_things(view: DepthView, region: shapely.Polygon) -> list[Cluster]:
    """The things whose centre is in `region` of the table, in the order of their y."""
    groups = _with_hidden_joints(view, clusters(view, region))
    groups = [group for group in groups if np.sum((view.depth[group.mask] / view.focal) ** 2) >= LEAST_AREA]
    things = _with_thin_joints(view, [thing for group in groups for thing in _parted(view, group)])
    return sorted((each for each in things if region.contains(shapely.Point(each.centre))), key=lambda c: c.centre[1])


def hue_of(view: DepthView, mask: Mask) -> Array | None:
    """The median shares (3,) of red, green and blue in some pixels, or None if too few have a colour."""
    hues = view.hues(mask)
    hues = hues[np.isfinite(hues[:, 0])]
    return np.median(hues, axis=0) if len(hues) >= _FEWEST_HUES else None


def hues_differ(hue: Array | None, other: Array | None) -> bool:
    """Whether two results of `hue_of` are known, and clearly not the same."""
    return hue is not None and other is not None and bool(np.linalg.norm(hue - other) > OTHER_HUE)


def is_bulky(view: DepthView, thing: Cluster) -> bool:
    """Whether a thing has a top that is too wide for a handle, a spout or the rim of a bowl."""
    ranges = np.linalg.norm(view.points[..., :2] - view.camera[:2].astype(np.float32), axis=-1)
    faces_up = np.roll(ranges, 1, axis=0) > np.roll(ranges, -1, axis=0)
    return bool(_TopView(thing.points).widths(view.points[thing.mask & faces_up]).max() >= LEAST_BULK)


def is_behind_arm(view: DepthView, thing: Cluster) -> bool:
    """Whether the arm may hide a part of a thing, or the joint between two parts of it."""
    border = _with_border(thing.mask) & ~thing.mask
    is_in_front = view.is_arm & (view.depth < np.median(view.depth[thing.mask]))
    return bool(np.sum(border & is_in_front) > MOST_BESIDE_ARM * border.sum())


def require_in_full_view(view: DepthView, thing: Cluster) -> None:
    """Raise `InputError` unless the camera sees a thing well enough to take its shape."""
    grown = _with_border(thing.mask)
    if is_behind_arm(view, thing):
        raise InputError(BEHIND_ARM)
    if grown[[0, -1]].any() or grown[:, [0, -1]].any():
        raise InputError("The object is at the edge of the picture. Move it towards the middle.")
    holes = np.sum(grown & ~view.is_known)
    if holes > MOST_HOLES * (holes + thing.mask.sum()):
        raise InputError(f"The object gives little depth. It may be shiny, clear or very thin. {SHINY_REMEDY}")


def _with_border(mask: Mask) -> Mask:
    return dilated(mask, 9, 9)


def _cluster(view: DepthView, mask: Mask) -> Cluster:
    return Cluster(mask, view.points[mask].astype(float))


def _with_hidden_joints(view: DepthView, parts: list[Cluster]) -> list[Cluster]:
    """Join the parts that lie apart only because the camera does not see what connects them."""
    is_unclear = (~view.is_table & ~view.is_raised & ~view.is_arm & ~view.is_other).view(np.uint8)
    links = np.eye(len(parts), dtype=bool)
    for index, part in enumerate(parts):
        reach = part.mask.view(np.uint8)
        for _ in range(HOLE_PIXELS):
            reach = np.asarray(cv2.dilate(reach, _CLOSING), np.uint8) & is_unclear | reach
        border = cv2.dilate(reach, _CLOSING, iterations=2) > 0
        for other_index, other in enumerate(parts):
            if other is not part and (border & other.mask).any():
                links[index, other_index] = _is_part_of(view, part, other)
    return _merged(view, parts, links)


def _with_thin_joints(view: DepthView, things: list[Cluster]) -> list[Cluster]:
    """Join the things of one colour that a wire connects, or a bar that goes behind one of them."""
    hues = [hue_of(view, thing.mask) for thing in things]
    alike = [(a, b) for a, b in itertools.permutations(range(len(things)), 2) if not hues_differ(hues[a], hues[b])]
    if not alike:
        return things
    wired = wired_pairs(view, things)
    links = np.eye(len(things), dtype=bool)
    for a, b in alike:
        links[a, b] = (a, b) in wired or runs_behind(view, things[a], things[b])
    return _merged(view, things, links)


def _merged(view: DepthView, parts: list[Cluster], links: Mask) -> list[Cluster]:
    """One cluster for each set of the n parts that the `links` (n, n) connect."""
    count, labels = connected_components(links, directed=False)
    masks = np.array([part.mask for part in parts])
    return [_cluster(view, masks[labels == label].any(axis=0)) for label in range(count)]


def _is_part_of(view: DepthView, part: Cluster, other: Cluster) -> bool:
    """Whether a part that adjoins another in the image is its handle or its near wall, and not a thing of its own."""
    if len(part.points) > len(other.points) * 3:
        return False
    bottom, top = np.percentile(part.points[:, 2], (2, 98))
    is_floating = bool(bottom > LEVEL and len(part.points) < len(other.points) / 4)
    has_one_hue = not hues_differ(hue_of(view, part.mask), hue_of(view, other.mask))
    if is_bulky(view, part):
        # A thing behind another seems to float too, since its base is hidden.
        return is_floating and has_one_hue and bool(np.median(view.depth[part.mask]) < view.depth[other.mask].min())
    if is_floating:
        return True
    columns, other_columns = part.mask.any(axis=0), other.mask.any(axis=0)
    is_alike = has_one_hue or abs(top - np.percentile(other.points[:, 2], 98)) < LEVEL
    # A pan's handle takes its near wall far beyond the columns of the rest.
    return bool(is_alike and max(np.mean(other_columns[columns]), np.mean(columns[other_columns])) > 0.6)


class _TopView:
    """A raster of the part of the table under some points (n, 3)."""

    def __init__(self, points: Array) -> None:
        self._lower = points[:, :2].min(axis=0) - 4 * _CELL
        self._shape = np.max(self.cells(points), axis=1) + 5

    def cells(self, points: Array) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The index of the cell under each point (n, 3)."""
        first, second = np.rint((points[:, :2] - self._lower) / _CELL).astype(np.intp).T
        return first, second

    def widths(self, points: Array) -> Array:
        """For each cell, the radius of the largest circle around it that the points (n, 3) cover [m]."""
        covered = np.zeros(self._shape, np.uint8)
        covered[self.cells(points)] = 1
        covered = np.asarray(cv2.dilate(covered, _CLOSING, iterations=2), np.uint8)
        return (_CELL * (cv2.distanceTransform(covered, cv2.DIST_L2, 5) - 2)).clip(min=0)


def _parted(view: DepthView, group: Cluster) -> list[Cluster]:
    """The things that make up a group of points."""
    parts = _split(view, group, _by_colour(view, group))
    if len(parts) == 1:
        parts = _split(view, group, _by_neck(group, hollows_of(view, group.mask)))
        hues = [hue_of(view, part.mask) for part in parts]
        if len(parts) > 1 and not any(itertools.starmap(hues_differ, itertools.combinations(hues, 2))):
            # What a high part hides of a lower one looks like a neck too.
            parts = _split(view, group, _by_neck(group, _hidden_within(view, group)))
    return parts if len(parts) == 1 else [thing for part in parts for thing in _parted(view, part)]


def _split(view: DepthView, group: Cluster, labels: NDArray[np.intp] | None) -> list[Cluster]:
    if labels is None:
        return [group]
    image = np.full(group.mask.shape, -1)
    image[group.mask] = labels
    return [_cluster(view, image == label) for label in np.unique(labels)]


def _hidden_within(view: DepthView, group: Cluster) -> Array:
    """Points (n, 3) of the table within the convex hull of a group that are not seen to be bare."""
    hull = shapely.multipoints(group.points[:, :2]).convex_hull
    left, bottom, right, top = hull.bounds
    places = np.mgrid[left:right:_CELL, bottom:top:_CELL, :1].reshape(3, -1).T
    places = places[shapely.contains_xy(hull, places[:, 0], places[:, 1])]
    return places[view.overshoot[view.project(places).pixel] == 0]


def _by_neck(group: Cluster, filling: Array) -> NDArray[np.intp] | None:
    """A label (n,) for each point, if the outline falls into bulky parts when it is eroded a little.

    The points (m, 3) of `filling` count as covered too.
    """
    top = _TopView(group.points)
    widths = top.widths(np.concatenate([group.points, filling]))
    for erosion in np.arange(0, NECK_SHARE * widths.max(), _CELL):
        parts, count = ndimage.label(widths > erosion)
        peaks = np.array(ndimage.maximum(widths, parts, range(1, count + 1)))
        bulky = np.flatnonzero(peaks >= max(LEAST_BULK, erosion / NECK_SHARE))
        if len(bulky) < 2:
            continue
        smallest = bulky[peaks[bulky].argmin()]
        deeper = (erosion + peaks[smallest]) / 2
        cores = np.where(np.isin(parts, bulky + 1) & (widths > deeper), parts, 0)
        gap = _CELL * ndimage.distance_transform_edt(cores != smallest + 1)[(cores > 0) & (cores != smallest + 1)].min()
        # Erosion takes a square corner back by 1.4 times as much as a side.
        if erosion == 0 or gap < 2.4 * deeper + LONGEST_NECK:
            seeds = parts * np.isin(parts, bulky + 1)
            nearest = ndimage.distance_transform_edt(seeds == 0, return_distances=False, return_indices=True)
            return seeds[tuple(nearest)][top.cells(group.points)]
    return None


def _by_colour(view: DepthView, group: Cluster) -> NDArray[np.intp] | None:
    """A label (n,) for each point, if a bulky, convex part of one hue stands beside the rest, and is not flush."""
    hues = view.hues(group.mask)
    has_hue = np.isfinite(hues[:, 0])
    if has_hue.mean() < 0.8:
        return None
    hues = hues[has_hue]
    points = group.points[has_hue]
    top = _TopView(group.points)
    for hue in _main_hues(hues):
        is_alike = np.linalg.norm(hues - hue, axis=1) < OTHER_HUE
        part, rest = top.widths(points[is_alike]), top.widths(points[~is_alike])
        is_part, is_rest = part > 0, rest > _CELL
        if min(part.max(), rest.max()) < 1.4 * LEAST_BULK or _convexity(part > _CELL) < LEAST_CONVEXITY:
            continue
        is_on_top = np.sum(is_part & _hull_of(is_rest)) > 0.6 * is_part.sum()  # a label, a lid or a button
        heights = [np.percentile(points[side, 2], 95) for side in (is_alike, ~is_alike)]
        is_flush = np.ptp(heights) < view.tolerance and _convexity(is_part | is_rest) > 0.93
        if not (is_on_top or is_flush or np.sum(is_part & is_rest) > 0.2 * min(is_part.sum(), is_rest.sum())):
            to_part, to_rest = (ndimage.distance_transform_edt(each <= _CELL) for each in (part, rest))
            return (to_part < to_rest)[top.cells(group.points)].astype(np.intp)
    return None


def _main_hues(hues: Array) -> list[Array]:
    """The commonest hues (3,) among some (n, 3), which all differ."""
    found = []
    sample = hues[:: len(hues) // 200 + 1]
    while len(sample) >= 15:
        distances = np.linalg.norm(sample[:, None] - sample, axis=2)
        commonest = (distances < OTHER_HUE / 2).sum(axis=1).argmax()
        found.append(sample[commonest])
        sample = sample[distances[commonest] > OTHER_HUE]
    return found if len(found) > 1 else []


def _hull_of(mask: Mask) -> Mask:
    hull = cv2.convexHull(cv2.findNonZero(mask.view(np.uint8)))
    return cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), hull, 1) > 0


def _convexity(mask: Mask) -> float:
    return float(mask.sum() / _hull_of(mask).sum())
