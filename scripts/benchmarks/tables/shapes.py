"""Objects made of boxes, with a centre of mass (CoM), and priors that are wrong about it."""

import math
from typing import NamedTuple

import numpy as np
import shapely

from phys2real import Belief
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import polar
from phys2real.objects.model import PushObject, flat_object, load_object, read_polygon

HEIGHT = 0.03
MASS = 0.4
SIZES = (0.12, 0.26)
"""The length of a generated shape's longest box [m]."""
WRONG_BY = 0.08
CLAIMED_SIGMA = 0.01

type Box = tuple[float, float, float, float]
"""The least x and y, and the greatest [m]."""

_BUILT_IN: dict[str, list[Box]] = {
    "tblock": [(-0.025, -0.1, 0.025, 0.05), (-0.1, 0.05, 0.1, 0.1)],
    "hammer": [(-0.015, -0.165, 0.015, 0.13), (-0.065, 0.13, 0.065, 0.165)],
}


class Shape(NamedTuple):
    boxes: list[Box]
    obj: PushObject


def _of_boxes(name: str, boxes: list[Box]) -> Shape:
    union = shapely.union_all([shapely.box(*box) for box in boxes]).simplify(1e-6)
    return Shape(boxes, flat_object(name, read_polygon(union.exterior.coords, "outline"), HEIGHT, MASS))


def built_in(name: str) -> Shape:
    """The T-block, or the hammer with a square claw. Its CoM is drawn as for the built-in object."""
    boxes, obj = _of_boxes(name, _BUILT_IN[name])
    return Shape(boxes, obj.model_copy(update={"com_region": load_object(name).com_region}))


def generated(seed: int) -> Shape:
    """A bar with up to two others across it: a slab, a T, an L, a U, a Z, a cross, or something between."""
    random = np.random.default_rng([seed, 0])
    long = random.uniform(*SIZES)
    crossbars = random.integers(3)
    wide = long * (random.uniform(0.2, 0.35) if crossbars else random.uniform(0.4, 0.9))
    boxes = [(-wide / 2, -long / 2, wide / 2, long / 2)]
    for end in (1, -1)[:crossbars]:
        thick = long * random.uniform(0.18, 0.3)
        reach = long * random.uniform(0.5, 0.9)
        left = -wide / 2 - (reach - wide) * random.choice([0.0, 1.0, random.random()])
        middle = end * (long - thick) / 2 * random.choice([1.0, random.uniform(0.4, 1.0)])
        boxes.append((left, middle - thick / 2, left + reach, middle + thick / 2))
    return _of_boxes(f"boxes-{seed}", [tuple(np.round(box, 4).tolist()) for box in boxes])


def points_in(region: shapely.Polygon, count: int, random: np.random.Generator) -> Array:
    """Points (count, 2) that are uniform over the region."""
    low, high = np.reshape(region.bounds, (2, 2))
    points = random.uniform(low, high, (200 * count, 2))
    return points[shapely.contains_xy(region, *points.T)][:count]


def wrong_prior(obj: PushObject, com: Array, random: np.random.Generator) -> Belief:
    """A prior that is `WRONG_BY` from the CoM: over the object's hull if it can be, and else as near to that as any."""
    means = com + polar(WRONG_BY, random.uniform(0, math.tau, 64))
    outside = shapely.distance(shapely.Polygon(obj.outline).convex_hull, shapely.points(means))
    return Belief(means[outside.argmin()], (CLAIMED_SIGMA, CLAIMED_SIGMA))
