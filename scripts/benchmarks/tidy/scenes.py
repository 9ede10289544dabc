"""The scenes of the tidying benchmarks. They are drawn by plain rules that never ask whether a plan exists."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import shapely
from numpy.random import Generator

from phys2real.core.errors import InputError
from phys2real.geometry.poses import Pose, polar
from phys2real.objects.model import PushObject
from phys2real.task.goals import Goal, Region, footprint_at

TOLERANCE = (0.02, 0.1)
"""An object is at its goal within this distance and angle [m, rad]."""
ARC_RADIUS = 0.53
"""Objects change places on an arc at this distance from the base, which is the middle of the workspace [m]."""
SPACING = 0.26
LEAST_GAP = 0.02
"""Neighbours on the arc are at least this far apart, at their starts and at their goals [m]."""
HEAP = ((0.42, -0.16), (0.64, 0.16))
"""The corners of the rectangle in which the objects to sort lie [m]."""
BINS = tuple(Region(shapely.box(0.3, y - 0.12, 0.54, y + 0.12).exterior.coords) for y in (0.33, -0.33))
"""The two regions, which are squares of 24 cm."""
TOUCHING = 3
"""This many of the objects to sort are slid up against another."""
_TRIES = 2000


class _NoRoomError(ValueError):
    """The objects are too large for the scene."""


class Arrangement(NamedTuple):
    """Where each object starts and where it should go, by its name."""

    starts: dict[str, Pose]
    goals: dict[str, Goal]


def swap_scene(objects: Mapping[str, PushObject], rng: Generator) -> Arrangement:
    """Put the objects on the arc in their order, and send each to another's place. All yaws are random.

    It raises `ValueError` if the objects are too large to lie side by side at any yaws.
    """
    names = list(objects)
    order = np.arange(len(names))
    bearings = 2 * math.asin(SPACING / 2 / ARC_RADIUS) * (order - order.mean())
    places = polar(ARC_RADIUS, bearings)
    while ((new_order := rng.permutation(order)) == order).any():
        pass

    def at_random_yaws(positions: np.ndarray) -> dict[str, Pose]:
        for _ in range(_TRIES):
            yaws = rng.uniform(-math.pi, math.pi, len(names))
            poses = {name: (*xy, yaw) for name, xy, yaw in zip(names, positions.tolist(), yaws.tolist(), strict=True)}
            hulls = [footprint_at(objects[name], pose).convex_hull for name, pose in poses.items()]
            if all(one.distance(other) >= LEAST_GAP for one, other in itertools.combinations(hulls, 2)):
                return poses
        raise _NoRoomError(f"{', '.join(names)} cannot lie {SPACING:g} m apart.")

    return Arrangement(at_random_yaws(places), dict(at_random_yaws(places[new_order])))


def draw_swap(pool: Mapping[str, PushObject], count: int, rng: Generator) -> Arrangement:
    """Draw `count` of the objects and their `swap_scene`. A set that cannot lie on the arc at all is drawn again."""
    while True:
        try:
            return swap_scene(_some_of(pool, count, rng), rng)
        except _NoRoomError:
            continue


def sorting_scene(objects: Mapping[str, PushObject], rng: Generator) -> Arrangement:
    """Scatter the objects in `HEAP`, some of them touching, and send a random half of them to each of the `BINS`."""
    starts: dict[str, Pose] = {}
    lying: list[shapely.Polygon] = []
    for index, (name, obj) in enumerate(objects.items()):
        for _ in range(_TRIES):
            pose = np.array([*rng.uniform(*HEAP), rng.uniform(-math.pi, math.pi)])
            if not any(footprint_at(obj, pose).dwithin(other, 0.001) for other in lying):
                break
        else:
            raise _NoRoomError("The objects to sort do not fit in the heap.")
        if index >= len(objects) - TOUCHING:
            start, end = shapely.shortest_line(footprint_at(obj, pose), shapely.union_all(lying)).coords
            pose[:2] += np.subtract(end, start) * (1 - 0.0002 / math.dist(start, end))
        x, y, yaw = pose.tolist()
        starts[name] = x, y, yaw
        lying.append(footprint_at(obj, pose))
    bins = rng.permutation(np.arange(len(objects)) % len(BINS))
    return Arrangement(starts, {name: BINS[index] for name, index in zip(objects, bins, strict=True)})


def draw_sorting(pool: Mapping[str, PushObject], count: int, rng: Generator) -> Arrangement:
    """Draw `count` of the objects and their `sorting_scene`. A set that does not fit in the heap is drawn again."""
    while True:
        try:
            return sorting_scene(_some_of(pool, count, rng), rng)
        except _NoRoomError:
            continue


def _some_of(pool: Mapping[str, PushObject], count: int, rng: Generator) -> dict[str, PushObject]:
    if count > len(pool):
        raise InputError(f"There are only {len(pool)} objects to draw {count} from. Give more.")
    return {name: pool[name] for name in rng.choice(list(pool), count, replace=False).tolist()}
