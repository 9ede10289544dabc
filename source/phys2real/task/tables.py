"""What stands on each of many tables: an object, a rod and a workspace, which training may vary from table to table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
import torch
from shapely import affinity
from torch import Tensor

from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import padded_obstacles
from phys2real.geometry.outlines import padded
from phys2real.objects.model import PushObject
from phys2real.task.corridors import draw_corridor
from phys2real.task.scene import Scene
from phys2real.task.settings import CorridorTask, TaskSettings
from phys2real.task.workspace import PolygonWorkspace, Workspace

MIN_ROD_GAP = 0.015
"""The rod starts at least this far from the object [m]."""
_POLYGON_CENTRE = (0.8, 0.0)
_OWN_WORKSPACE_SHARE = 0.35
_RING_SHARE = 0.3


class Tables(NamedTuple):
    """The scene, and what else episodes are drawn from. A field has a row for each table, or one that serves all."""

    scene: Scene
    radius: Tensor
    """(n,): from the object's origin to its farthest corner [m]."""
    mass: Tensor
    """(n,): its nominal mass [kg]."""
    com_region: Tensor
    """(n, corners, 2): the convex region of its centre of mass [m]."""
    rod_clearance: Tensor
    """(n,): how far from the outline the rod's centre starts, at least [m]."""
    goal_margin: Tensor
    """(n,): how far inside the workspace starts and goals keep [m]."""
    goal_span: Tensor
    """(n, 2, 2): the range of reach [m], and that of bearing [rad], that hold all which is that far inside."""
    corridor: Tensor | None
    """(n, 2, 3): the `Corridor.ends` of each table, in a task that has them."""

    @classmethod
    def of(cls, objects: Sequence[PushObject], settings: TaskSettings, device: torch.device | str) -> "Tables":
        """One table for each object. With `settings.variety`, each also has a rod and a workspace of its own."""
        radii = [settings.pusher.radius]
        workspaces = [settings.workspace]
        margins = [settings.goal_margin]
        if settings.variety is not None:
            # In order, as the planar kernel takes as long over a row of tables as over its thinnest rod.
            radii = np.geomspace(*settings.variety.pusher_radius, len(objects)).tolist()
            rng = np.random.default_rng(0)
            workspaces = [_varied_workspace(rng, obj, settings) for obj in objects]
            margins = [_varied_margin(rng, obj, settings.goal_margin) for obj in objects]
        pusher = settings.pusher
        gaps = [max(MIN_ROD_GAP, pusher.reach(obj.height) - pusher.radius) for obj in objects]

        def tensor(values: object) -> Tensor:
            return torch.as_tensor(values, dtype=torch.float32, device=device)

        scene = Scene.of_tables(objects, radii, workspaces, settings.goal_yaw)
        corridors = []
        if isinstance(settings, CorridorTask):
            rng = np.random.default_rng(1)
            goal_areas = [workspace.shrunk(margin) for workspace, margin in zip(workspaces, margins, strict=True)]
            corridors = [
                draw_corridor(rng, *table) for table in zip(objects, scene.centroid, radii, goal_areas, strict=True)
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
    """Often less than usual, as where a cell narrows the workspace; but no less than a long object can bear."""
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
