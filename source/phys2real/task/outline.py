"""Signed distance as a torch module."""

import torch
from torch import Tensor, nn

from phys2real.geometry.arrays import columns, join
from phys2real.geometry.poses import dot, length
from phys2real.objects.model import Ring


def squash(value: Tensor, scale: float) -> Tensor:
    """tanh(value / scale), by way of the sigmoid, which torch computes several times faster on some processors."""
    return (value * (2 / scale)).sigmoid_().mul_(2.0).sub_(1.0)


class Outline(nn.Module):
    """Signed distance to a simple polygon, convex or not."""

    corners: Tensor
    _edges: Tensor

    def __init__(self, ring: Ring) -> None:
        super().__init__()
        corners = torch.tensor(ring, dtype=torch.float32)
        edges = corners.roll(-1, dims=0) - corners
        table = join(corners, edges, edges / dot(edges, edges)[:, None])
        self.register_buffer("corners", corners, persistent=False)
        self.register_buffer("_edges", table.T[..., None].contiguous(), persistent=False)

    def forward(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Distance (...), negative inside, and the outward unit normal (..., 2) at the nearest point."""
        (x, y), (away_x, away_y), squares = self._to_edges(point)
        # A mask, because `argmin` is a hundred times slower. Edges that tie give the mean of their normals.
        least = squares.amin(dim=0)
        nearest = (least - squares).sign_().add_(1.0)
        away = columns((away_x * nearest).sum(dim=0), (away_y * nearest).sum(dim=0))

        # Each edge that crosses the point's level winds half a turn around it.
        _, _, edge_x, edge_y, _, _ = self._edges
        side = y.sign()
        crossing = side.roll(-1, dims=0).sub_(side).abs_()
        sign = 1.0 - 0.5 * (edge_x * y).addcmul_(edge_y, x, value=-1).sign_().mul_(crossing).sum(dim=0)
        normal = away * (sign / length(away))[:, None]
        return (sign * least.sqrt()).reshape(point.shape[:-1]), normal.reshape(point.shape)

    def distance(self, point: Tensor) -> Tensor:
        """(n): the distance without its sign, at a third of the cost."""
        return self._to_edges(point)[2].amin(dim=0).sqrt()

    def corner_distances(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """From points (n, 2) to the nearest corner (n) and to the farthest."""
        (x, y), (corner_x, corner_y) = point.unbind(dim=-1), self._edges[:2]
        # |p - c|² less |p|², which is the same for every corner.
        excess = (x * (-2.0 * corner_x)).addcmul_(y, corner_y, value=-2.0).add_(corner_x**2 + corner_y**2)
        nearest, farthest = (torch.stack([excess.amin(dim=0), excess.amax(dim=0)]) + dot(point, point)).abs().sqrt()
        return nearest, farthest

    def _to_edges(self, point: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor], Tensor]:
        """Each (edges, points): the offsets from the edge's start and from its nearest point, and the squared gap."""
        corner_x, corner_y, edge_x, edge_y, along_x, along_y = self._edges
        x, y = point[..., 0].reshape(-1) - corner_x, point[..., 1].reshape(-1) - corner_y
        along = (x * along_x).addcmul_(y, along_y).clamp_(0.0, 1.0)
        away_x, away_y = torch.addcmul(x, along, edge_x, value=-1), torch.addcmul(y, along, edge_y, value=-1)
        return (x, y), (away_x, away_y), (away_x * away_x).addcmul_(away_y, away_y)
