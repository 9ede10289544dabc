"""Where a policy trains among obstacles: a straight leg of a route, with obstacles close beside it. NumPy."""

import math
from typing import NamedTuple

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import polar, rotate, to_base_frame
from phys2real.objects.model import PushObject
from phys2real.objects.outline import coarse_hull, narrowest
from phys2real.task.workspace import Workspace

LONGEST_LEG = 0.55
GATE_SHARE = 0.35
GATE_GAP = (0.02, 0.05)
"""Between the object and each side of a gate [m]."""
BLOCK_GAP = (0.015, 0.08)
"""Between any other obstacle and the area that the object sweeps [m]."""
BLOCKS = 4
_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


class Corridor(NamedTuple):
    """In the robot's base frame."""

    ends: Array
    """(2, 3): two poses of the object's centroid. The straight way between them, in x, y and yaw, is free."""
    obstacles: list[Array]
    """Rectangles (4, 2), anticlockwise."""


def draw_corridor(
    rng: np.random.Generator, obj: PushObject, centroid: Array, rod_radius: float, goal_area: Workspace
) -> Corridor:
    """A gate that the object passes by its narrow side, or a leg on which it may turn; and some blocks."""
    hull = coarse_hull(obj.outline) - centroid
    first, last = _two_places(rng, goal_area.region)
    heading = math.atan2(*(last - first)[::-1])
    for_rod = 2 * rod_radius * rng.random()
    if rng.random() < GATE_SHARE:
        yaw = heading + math.pi * (int(rng.integers(2)) + 0.5) - narrowest(obj.outline).direction
        ends = np.array([(*first, yaw), (*last, yaw)])
        middle = to_base_frame(hull, ends[0] + rng.uniform(0.3, 0.7) * (ends[1] - ends[0]))
        extra = for_rod * (rod_radius > 0.015)
        obstacles = [_gate_side(rng, middle, heading + side * math.pi / 2, extra) for side in (1, -1)]
        blocks = rng.integers(2)
    else:
        yaw = rng.uniform(-math.pi, math.pi)
        ends = np.array([(*first, yaw), (*last, yaw + rng.uniform(-math.pi, math.pi) * rng.random() ** 0.5)])
        obstacles = []
        blocks = rng.integers(1, BLOCKS + 1)
    poses = np.linspace(ends[0], ends[1], 12)
    swept = shapely.multipolygons(shapely.polygons(to_base_frame(hull[None], poses[:, None])))
    for _ in range(blocks):
        direction = heading + rng.choice([-1, 1]) * rng.normal(math.pi / 2, 0.8)
        obstacles.append(_block(rng, swept, rng.choice(poses)[:2], direction, rng.uniform(*BLOCK_GAP) + for_rod))
    return Corridor(ends, obstacles)


def _two_places(rng: np.random.Generator, region: shapely.Polygon) -> Array:
    """Of some pairs of points (2, 2) in the region, that which is farthest apart without exceeding `LONGEST_LEG`."""
    points = rng.uniform(region.bounds[:2], region.bounds[2:], (40, 2))
    inside = np.vstack([points[shapely.contains_xy(region, *points.T)], region.representative_point().coords])
    pairs = rng.choice(inside, (4, 2))
    lengths = np.hypot(*(pairs[:, 1] - pairs[:, 0]).T)
    return pairs[np.argmax(np.where(lengths <= LONGEST_LEG, lengths, -lengths))]


def _gate_side(rng: np.random.Generator, hull: Array, direction: float, extra_gap: float) -> Array:
    """A wall that leads away in this `direction` from an object's `hull` (corners, 2) on the table."""
    turned = rotate(hull, -direction)
    size = rng.uniform(0.1, 0.5), rng.uniform(0.03, 0.12)
    near_end = turned[:, 0].max() + rng.uniform(*GATE_GAP) + extra_gap
    return rotate(_SQUARE * size + (near_end + size[0] / 2, turned[:, 1].mean()), direction)


def _block(rng: np.random.Generator, swept: shapely.Geometry, beside: Array, direction: float, gap: float) -> Array:
    """A rectangle that is brought in from this `direction` towards a point, until it is `gap` [m] from `swept`."""
    size = np.exp(rng.uniform(np.log([0.03, 0.03]), np.log([0.35, 0.15])))
    outward = polar(1.0, np.array(direction))
    corners = rotate(_SQUARE * size, rng.uniform(0, math.pi)) + beside + outward
    for _ in range(4):
        corners = corners - outward * (shapely.distance(swept, shapely.polygons(corners)) - gap)
    return corners
