"""The inertia that goes with a drawn centre of mass (CoM), for engines that need one."""

import functools
from collections.abc import Sequence

import numpy as np
import shapely
import torch
from numpy.typing import NDArray
from torch import Tensor

from phys2real.geometry.outlines import padded
from phys2real.geometry.poses import cross
from phys2real.objects.model import Point, PushObject
from phys2real.objects.sources import MOST_SHAPES

MIN_BALLAST_SHARE = 0.4
"""The ballast is at least this share of the mass. The paper's weight is 42% of its T-block."""


def inertia_about_com(objects: PushObject | Sequence[PushObject], mass: Tensor, com: Tensor) -> Tensor:
    """Inertia (n, 3, 3) [kg m²] of a uniform body plus one point of ballast that together have this mass and CoM.

    There is one object for all rows of `mass` (n,) and `com` (n, 2), or one for each. The ballast takes as large a
    share of the mass as it needs to stay over the support, so the body could exist.
    """
    listed = [objects] if isinstance(objects, PushObject) else objects
    shift = com - com.new_tensor([obj.centroid[:2] for obj in listed])
    edges = com.new_tensor(padded([_scaled_hull_edges(obj.support, obj.centroid[:2]) for obj in listed]))
    way_to_edge = cross(shift[:, None], edges).amax(dim=1)
    share = way_to_edge.clamp(min=MIN_BALLAST_SHARE)[:, None, None]

    arm = torch.nn.functional.pad(shift, (0, 1))[:, :, None] / share  # centroid to ballast
    point_inertia = (arm * arm).sum(dim=1, keepdim=True) * torch.eye(3, device=com.device) - arm * arm.mT
    unit_inertia = com.new_tensor([obj.unit_inertia for obj in listed])
    return mass[:, None, None] * (1 - share) * (unit_inertia + share * point_inertia)


@functools.lru_cache(maxsize=MOST_SHAPES)
def _scaled_hull_edges(support: tuple[Point, ...], centroid: Point) -> NDArray[np.float64]:
    """The edges (k, 2) of the support's hull [1/m]. A shift from the centroid to an edge, crossed with it, is one."""
    hull = shapely.orient_polygons(shapely.Polygon(support).convex_hull)
    corners = np.array(hull.exterior.coords) - centroid
    edges = np.diff(corners, axis=0)
    return edges / cross(corners[:-1], edges)[:, None]
