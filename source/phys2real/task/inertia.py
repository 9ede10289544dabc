"""The inertia that goes with a drawn centre of mass (CoM), for engines that need one."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
import torch
from numpy.typing import NDArray
from torch import Tensor

from phys2real.geometry.arrays import Point
from phys2real.geometry.outlines import padded
from phys2real.geometry.poses import cross
from phys2real.objects.model import PushObject
from phys2real.objects.shapes import MOST_SHAPES

MIN_BALLAST_SHARE = 0.4
"""The ballast is at least this share of the mass. The paper's weight is 42% of its T-block."""


class Solids(NamedTuple):
    """Objects as uniform bodies. Each field has a row for each table, or a single row that serves them all."""

    centroid: Tensor
    """(n, 3): in the object's frame [m]."""
    unit_inertia: Tensor
    """(n, 3, 3): about the centroid, for each kilogram [m²]."""
    hull_edges: Tensor
    """(n, k, 2): as `_scaled_hull_edges` gives them."""

    @classmethod
    def of(cls, objects: Sequence[PushObject], device: torch.device | str = "cpu") -> "Solids":
        centroids = [obj.centroid for obj in objects]
        unit_inertias = [obj.unit_inertia for obj in objects]
        edges = padded([_scaled_hull_edges(obj.support, obj.centroid[:2]) for obj in objects])
        return cls(
            *(torch.tensor(each, dtype=torch.float32, device=device) for each in (centroids, unit_inertias, edges))
        )

    def inertia_about_com(self, mass: Tensor, com: Tensor) -> Tensor:
        """Inertia (n, 3, 3) [kg m²] of the body plus one point of ballast that together have this mass and CoM (n, 2).

        The ballast takes as large a share of the mass as it needs to stay over the support, so the body could exist.
        """
        shift = com - self.centroid[:, :2]
        way_to_edge = cross(shift[:, None], self.hull_edges).amax(dim=1)
        share = way_to_edge.clamp(min=MIN_BALLAST_SHARE)[:, None, None]

        arm = torch.nn.functional.pad(shift, (0, 1))[:, :, None] / share  # centroid to ballast
        point_inertia = (arm * arm).sum(dim=1, keepdim=True) * torch.eye(3, device=com.device) - arm * arm.mT
        return mass[:, None, None] * (1 - share) * (self.unit_inertia + share * point_inertia)


@functools.lru_cache(maxsize=MOST_SHAPES)
def _scaled_hull_edges(support: tuple[Point, ...], centroid: Point) -> NDArray[np.float64]:
    """The edges (k, 2) of the support's hull [1/m]. A shift from the centroid to an edge, crossed with it, is one."""
    hull = shapely.orient_polygons(shapely.Polygon(support).convex_hull)
    corners = np.array(hull.exterior.coords) - centroid
    edges = np.diff(corners, axis=0)
    return edges / cross(corners[:-1], edges)[:, None]
