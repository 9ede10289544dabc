"""Distances to a scene's polygons, by the quicker of two equal ways."""

import torch
from torch import Tensor

from phys2real.dynamics.proximity import signed_distance_on_tables
from phys2real.geometry.outlines import Proximity, signed_distance


def proximity(polygon: Tensor, points: Tensor) -> Proximity:
    """As `signed_distance`. A kernel takes over where each table has its own polygon, but not in a traced graph."""
    if torch.jit.is_tracing() or len(polygon) == 1:
        return signed_distance(polygon, points)
    return signed_distance_on_tables(polygon, points)
