"""The inertia that goes with a drawn centre of mass (CoM), for engines that need one."""

import shapely
import torch
from torch import Tensor

from phys2real.geometry.poses import cross
from phys2real.objects.model import PushObject

MIN_BALLAST_SHARE = 0.4
"""The ballast is at least this share of the mass. The paper's weight is 42% of its T-block."""


def inertia_about_com(obj: PushObject, mass: Tensor, com: Tensor) -> Tensor:
    """Inertia (n, 3, 3) [kg m²] of a uniform body plus one point of ballast that together have this mass and CoM.

    The ballast takes as large a share of the mass as it needs to stay over the support, so the body could exist.
    """
    hull = shapely.orient_polygons(shapely.Polygon(obj.support).convex_hull)
    centroid = com.new_tensor(obj.centroid[:2])
    corners = com.new_tensor(hull.exterior.coords[:]) - centroid
    edges = corners[1:] - corners[:-1]
    shift = com - centroid
    way_to_edge = (cross(shift[:, None], edges) / cross(corners[:-1], edges)).amax(dim=1)
    share = way_to_edge.clamp(min=MIN_BALLAST_SHARE)[:, None, None]

    arm = torch.nn.functional.pad(shift, (0, 1))[:, :, None] / share  # centroid to ballast
    point_inertia = (arm * arm).sum(dim=1, keepdim=True) * torch.eye(3, device=com.device) - arm * arm.mT
    return mass[:, None, None] * (1 - share) * (com.new_tensor(obj.unit_inertia) + share * point_inertia)
