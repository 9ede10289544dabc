"""What stays fixed in each training environment: its object, its pusher, its workspace and its obstacles.

With `TaskSettings.variety`, the pusher and the workspace differ between environments. With `TaskSettings.corridors`,
each environment gets one straight leg of a route, with obstacles close beside it. `task.sampling` draws what changes
from one episode to the next.
"""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import shapely
import torch
from shapely import affinity
from torch import Tensor

from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import padded_obstacles
from phys2real.geometry.outlines import padded
from phys2real.geometry.poses import polar, rotate, to_base_frame
from phys2real.objects.model import PushObject
from phys2real.objects.outline import coarse_hull, narrowest
from phys2real.task.scene import Scene
from phys2real.task.settings import Corridors, TaskSettings
from phys2real.task.workspace import PolygonWorkspace, Workspace

_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


class Corridor(NamedTuple):
    """One straight leg of a route and its obstacles, in the robot's base frame [m, rad]."""

    ends: Array
    """(2, 3): two poses of the object's centroid. The straight line between them, in x, y and yaw, is free."""
    obstacles: list[Array]
    """Rectangles (4, 2), anticlockwise."""


def draw_corridor(
    rng: np.random.Generator,
    ranges: Corridors,
    obj: PushObject,
    centroid: Array,
    pusher_radius: float,
    goal_area: Workspace,
) -> Corridor:
    """Draw either a gate that the object passes narrow side first, or a leg on which it turns; then add blocks.

    Args:
        rng: The random generator.
        ranges: The sizes and shares to draw from.
        obj: The object.
        centroid: The centroid (2,) of its outline, in its own frame [m].
        pusher_radius: The pusher's radius [m].
        goal_area: The region in which the leg's ends lie.
    """
    hull = coarse_hull(obj.outline) - centroid
    first, last = _two_places(rng, goal_area.region, ranges.longest_leg)
    heading = math.atan2(*(last - first)[::-1])
    for_rod = 2 * pusher_radius * rng.random()
    if rng.random() < ranges.gate_share:
        yaw = heading + math.pi * (int(rng.integers(2)) + 0.5) - narrowest(obj.outline).direction
        ends = np.array([(*first, yaw), (*last, yaw)])
        middle = to_base_frame(hull, ends[0] + rng.uniform(0.3, 0.7) * (ends[1] - ends[0]))
        extra = for_rod * (pusher_radius > 0.015)
        obstacles = [_gate_side(rng, middle, heading + side * math.pi / 2, ranges.gate_gap, extra) for side in (1, -1)]
        blocks = rng.integers(2)
    else:
        yaw = rng.uniform(-math.pi, math.pi)
        ends = np.array([(*first, yaw), (*last, yaw + rng.uniform(-math.pi, math.pi) * rng.random() ** 0.5)])
        obstacles = []
        blocks = rng.integers(1, ranges.max_blocks + 1)
    poses = np.linspace(ends[0], ends[1], 12)
    swept = shapely.multipolygons(shapely.polygons(to_base_frame(hull[None], poses[:, None])))
    for _ in range(blocks):
        direction = heading + rng.choice([-1, 1]) * rng.normal(math.pi / 2, 0.8)
        obstacles.append(_block(rng, swept, rng.choice(poses)[:2], direction, rng.uniform(*ranges.block_gap) + for_rod))
    return Corridor(ends, obstacles)


def _two_places(rng: np.random.Generator, region: shapely.Polygon, longest: float) -> Array:
    """Draw a few pairs of points in the region, and return the pair (2, 2) farthest apart within `longest` [m]."""
    points = rng.uniform(region.bounds[:2], region.bounds[2:], (40, 2))
    inside = np.vstack([points[shapely.contains_xy(region, *points.T)], region.representative_point().coords])
    pairs = rng.choice(inside, (4, 2))
    lengths = np.hypot(*(pairs[:, 1] - pairs[:, 0]).T)
    return pairs[np.argmax(np.where(lengths <= longest, lengths, -lengths))]


def _gate_side(
    rng: np.random.Generator, hull: Array, direction: float, gap: tuple[float, float], extra_gap: float
) -> Array:
    """Return a wall (4, 2) that leads away in this `direction` from the object's `hull` (corners, 2)."""
    turned = rotate(hull, -direction)
    size = rng.uniform(0.1, 0.5), rng.uniform(0.03, 0.12)
    near_end = turned[:, 0].max() + rng.uniform(*gap) + extra_gap
    return rotate(_SQUARE * size + (near_end + size[0] / 2, turned[:, 1].mean()), direction)


def _block(rng: np.random.Generator, swept: shapely.Geometry, beside: Array, direction: float, gap: float) -> Array:
    """A rectangle that is brought in from this `direction` towards a point, until it is `gap` [m] from `swept`."""
    size = np.exp(rng.uniform(np.log([0.03, 0.03]), np.log([0.35, 0.15])))
    outward = polar(1.0, np.array(direction))
    corners = rotate(_SQUARE * size, rng.uniform(0, math.pi)) + beside + outward
    for _ in range(4):
        corners = corners - outward * (shapely.distance(swept, shapely.polygons(corners)) - gap)
    return corners


MIN_ROD_GAP = 0.015
"""The pusher starts at least this far from the object [m]."""
_POLYGON_CENTRE = (0.8, 0.0)
_OWN_WORKSPACE_SHARE = 0.35
_RING_SHARE = 0.3


class Environments(NamedTuple):
    """The scene, and what else episodes are drawn from. Each field has a row for each environment, or one for all."""

    scene: Scene
    radius: Tensor
    """(n,): the distance from the object's origin to its farthest corner [m]."""
    mass: Tensor
    """(n,): the object's nominal mass [kg]."""
    com_region: Tensor
    """(n, corners, 2): the convex region in which the centre of mass is drawn [m]."""
    rod_clearance: Tensor
    """(n,): the least distance from the outline at which the pusher's centre starts [m]."""
    goal_margin: Tensor
    """(n,): how far inside the workspace starts and goals keep [m]."""
    goal_span: Tensor
    """(n, 2, 2): the ranges of reach [m] and of bearing [rad] that cover the workspace less that margin."""
    corridor: Tensor | None
    """(n, 2, 3): each environment's `Corridor.ends`, or None in a task without obstacles."""

    @classmethod
    def of(cls, objects: Sequence[PushObject], settings: TaskSettings, device: torch.device | str) -> "Environments":
        """Build one environment for each object. The result is the same for every seed.

        Args:
            objects: The objects.
            settings: The task.
            device: Where the tensors are kept.
        """
        radii = [settings.pusher.radius]
        workspaces = [settings.workspace]
        margins = [settings.goal_margin]
        if settings.variety is not None:
            # Sorted, because the kernel steps neighbouring environments together, as finely as the thinnest pusher.
            radii = np.geomspace(*settings.variety.pusher_radius, len(objects)).tolist()
            rng = np.random.default_rng(0)
            workspaces = [_varied_workspace(rng, obj, settings) for obj in objects]
            margins = [_varied_margin(rng, obj, settings.goal_margin) for obj in objects]
        pusher = settings.pusher
        gaps = [max(MIN_ROD_GAP, pusher.reach(obj.height) - pusher.radius) for obj in objects]

        def tensor(values: object) -> Tensor:
            return torch.as_tensor(values, dtype=torch.float32, device=device)

        scene = Scene.of_environments(objects, radii, workspaces, settings.goal_yaw)
        corridors = []
        if settings.corridors is not None:
            rng = np.random.default_rng(1)
            goal_areas = [workspace.shrunk(margin) for workspace, margin in zip(workspaces, margins, strict=True)]
            corridors = [
                draw_corridor(rng, settings.corridors, *each)
                for each in zip(objects, scene.centroid, cycle(radii), cycle(goal_areas))
            ]
            scene = scene._replace(obstacles=padded_obstacles([each.obstacles for each in corridors]))
        return cls(
            scene=scene.map(tensor),
            corridor=tensor(np.array([each.ends for each in corridors])) if corridors else None,
            radius=tensor([obj.radius for obj in objects]),
            mass=tensor([obj.mass for obj in objects]),
            com_region=tensor(padded([obj.com_region for obj in objects])),
            rod_clearance=tensor(radii) + tensor(gaps),
            goal_margin=tensor(margins),
            goal_span=tensor(np.array([_span(*pair) for pair in zip(workspaces, margins, strict=True)])),
        )


def _span(workspace: Workspace, margin: float) -> Array:
    inside = workspace.shrunk(margin).region
    x, y = shapely.get_coordinates(inside).T
    bearings = np.arctan2(y, x)
    return np.array([(inside.distance(shapely.Point(0, 0)), np.hypot(x, y).max()), (bearings.min(), bearings.max())])


def _varied_margin(rng: np.random.Generator, obj: PushObject, usual: float) -> float:
    """Draw a goal margin [m]. It is often below the usual one, as in a narrow cell, but not for a long object."""
    return max(usual * rng.uniform(0.55, 1.1), min(usual, 0.7 * obj.radius))


def _varied_workspace(rng: np.random.Generator, obj: PushObject, settings: TaskSettings) -> Workspace:
    """The task's own workspace, another ring, or a polygon, with room for the object."""
    depth = max(2 * obj.radius + 0.1, 2.4 * settings.goal_margin)
    kind = rng.random()
    if kind < _OWN_WORKSPACE_SHARE:
        return settings.workspace
    if kind < _OWN_WORKSPACE_SHARE + _RING_SHARE:
        inner = rng.uniform(0.2, 0.4)
        return Workspace(inner=inner, outer=inner + depth + rng.uniform(0.0, 0.2), half_angle=rng.uniform(0.7, 1.4))
    while True:
        polygon = affinity.translate(_polygon(rng, depth), *_POLYGON_CENTRE)
        workspace = PolygonWorkspace(polygon=tuple(polygon.exterior.coords[:-1]))
        if workspace.widest_room >= 0.95 * depth:
            return workspace


def _polygon(rng: np.random.Generator, depth: float) -> shapely.Polygon:
    """Around the origin, and at least `depth` [m] across: a rectangle, one with a corner cut away, or a hexagon."""
    half_x, half_y = (depth + rng.uniform(0.0, (0.25, 0.5))) / 2
    rectangle = shapely.box(-half_x, -half_y, half_x, half_y)
    kind = rng.random()
    if kind < 0.45:
        return rectangle
    if kind < 0.7:
        cut_x, cut_y = rng.uniform(0.05, 0.25, 2)
        return rectangle.difference(shapely.box(half_x - cut_x, half_y - cut_y, 1.0, 1.0))
    angles = (np.arange(6) + rng.uniform(-0.3, 0.3, 6)) * math.tau / 6
    return shapely.Polygon(1.2 * np.column_stack([half_x * np.cos(angles), half_y * np.sin(angles)]))
