"""Batched planar geometry. Points are (..., 2); poses are (..., 3): x, y and yaw.

Everything here is traced into the ONNX graphs, so it keeps to operators that export exactly, and to few of them:
on one table, time goes by their count.
"""

import math

import torch
from torch import Tensor, nn

from phys2real.objects.model import Ring


def wrap(angle: Tensor) -> Tensor:
    """The same angle in [-π, π]."""
    return angle - math.tau * torch.round(angle / math.tau)


def rotate(vector: Tensor, angle: Tensor) -> Tensor:
    angle = angle[..., None]
    sin = angle.sin()
    return angle.cos() * vector + torch.cat([-sin, sin], dim=-1) * vector.flip(-1)


def to_object_frame(point: Tensor, pose: Tensor) -> Tensor:
    return rotate(point - pose[..., :2], -pose[..., 2])


def polar(radius: Tensor, angle: Tensor) -> Tensor:
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=-1)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=-1)


def cross(a: Tensor, b: Tensor) -> Tensor:
    products = a * b.flip(-1)
    return products[..., 0] - products[..., 1]


def length(vector: Tensor) -> Tensor:
    """Never exactly zero, so it is safe to divide by."""
    return (dot(vector, vector) + 1e-18).sqrt()


def limit_length(vector: Tensor, limit: float) -> Tensor:
    return vector * (limit / ((vector * vector).sum(dim=-1, keepdim=True) + 1e-18).sqrt()).clamp(max=1.0)


def pose_error(pose: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    """Distance [m] and absolute angle [rad] between two poses."""
    return length(goal[..., :2] - pose[..., :2]), wrap(goal[..., 2] - pose[..., 2]).abs()


def within(pose: Tensor, goal: Tensor, tolerance: tuple[float, float]) -> Tensor:
    distance, angle = pose_error(pose, goal)
    return (distance <= tolerance[0]) & (angle <= tolerance[1])


class Outline(nn.Module):
    """Signed distance to a simple polygon, convex or not."""

    corners: Tensor
    edges: Tensor

    def __init__(self, ring: Ring) -> None:
        super().__init__()
        corners = torch.tensor(ring, dtype=torch.float32)
        self.register_buffer("corners", corners, persistent=False)
        self.register_buffer("edges", corners.roll(-1, dims=0) - corners, persistent=False)

    def forward(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Distance (...), negative inside, and the outward unit normal (..., 2) at the nearest point."""
        x, y = point[..., :1] - self.corners[:, 0], point[..., 1:] - self.corners[:, 1]  # (..., edges)
        edge_x, edge_y = self.edges[:, 0], self.edges[:, 1]
        along = ((x * edge_x + y * edge_y) / dot(self.edges, self.edges)).clamp(0.0, 1.0)
        away_x, away_y = x - along * edge_x, y - along * edge_y
        nearest = (away_x * away_x + away_y * away_y).argmin(dim=-1, keepdim=True)
        away = torch.cat([away_x.gather(-1, nearest), away_y.gather(-1, nearest)], dim=-1)

        # A ray along +x leaves the polygon an odd number of times if it starts inside.
        next_y = point[..., 1:] - self.corners[:, 1].roll(-1, dims=0)
        crossings = ((y >= 0) != (next_y >= 0)) & ((edge_x * y - edge_y * x) * edge_y > 0)
        sign = 1.0 - 2.0 * (crossings.sum(dim=-1) % 2)
        distance = length(away)
        return sign * distance, away * (sign / distance)[..., None]
