"""Distances to a scene's polygons, by the quicker of two equal ways."""

import torch
from torch import Tensor

from phys2real.geometry.obstacles import obstacle_distance
from phys2real.geometry.outlines import Proximity, corner_distances, signed_distance
from phys2real.sim.proximity import corner_distances_on_tables, signed_distance_on_tables


def proximity(polygon: Tensor, points: Tensor) -> Proximity:
    """As `signed_distance`, by a kernel. A graph that is being exported gets the plain formula."""
    if torch.jit.is_tracing():
        return signed_distance(polygon, points)
    return signed_distance_on_tables(polygon, points)


def corner_reach(polygon: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """As `corner_distances` for points (n, 2), in the same two ways."""
    if torch.jit.is_tracing():
        return corner_distances(polygon, points)
    return corner_distances_on_tables(polygon, points)


def obstacle_proximity(obstacles: Tensor, points: Tensor) -> Proximity:
    """As `obstacle_distance`, in the same two ways."""
    if torch.jit.is_tracing():
        return obstacle_distance(obstacles, points)
    (distance, normal), *others = (signed_distance_on_tables(each, points) for each in obstacles.unbind(dim=1))
    for other in others:
        normal = torch.where((other.distance < distance)[..., None], other.normal, normal)
        distance = torch.minimum(other.distance, distance)
    return Proximity(distance, normal)
