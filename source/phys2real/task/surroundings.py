"""How an object lies to the obstacles around it."""

from typing import NamedTuple

import torch
from torch import Tensor

from phys2real.geometry.poses import rotate, to_base_frame, to_object_frame
from phys2real.task.proximity import obstacle_proximity, proximity
from phys2real.task.scene import Scene


class Gaps(NamedTuple):
    """The k places at which an object's hull may come to touch an obstacle: each corner of either.

    Points and vectors are in the object's frame.
    """

    width: Tensor
    """(n, k): the gap there, negative where they overlap [m]."""
    point: Tensor
    """(n, k, 2): the object's side of it."""
    towards: Tensor
    """(n, k, 2): the unit vector from there to the obstacle."""

    @classmethod
    def of(cls, scene: Scene, pose: Tensor) -> "Gaps":
        """For objects at `pose` (n, 3)."""
        corners_on_table = to_base_frame(scene.hull, pose[:, None])
        to_obstacle, outward = obstacle_proximity(scene.obstacles, corners_on_table)
        their_corners = to_object_frame(scene.obstacles.flatten(1, 2), pose[:, None])
        to_hull, normal = proximity(scene.hull, their_corners)
        own_corners = scene.hull + torch.zeros_like(corners_on_table)
        return cls(
            width=_end_to_end(to_obstacle, to_hull),
            point=_end_to_end(own_corners, their_corners - normal * to_hull[..., None]),
            towards=_end_to_end(rotate(-outward, -pose[:, 2:]), normal),
        )

    @property
    def least(self) -> Tensor:
        """(n,): the narrowest of them [m]."""
        return self.width.amin(dim=1)


def _end_to_end(*parts: Tensor) -> Tensor:
    """Arrays (n, k, ...) joined along k, with the tables varying fastest in memory."""
    backwards = list(range(parts[0].ndim))[::-1]
    return torch.cat([part.permute(backwards) for part in parts], dim=-2).permute(backwards)
