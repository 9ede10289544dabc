"""Distances from points to a scene's polygons, for many environments at once.

The formulas are those of `signed_distance` and `corner_distances` in `geometry.outlines`. Training runs them as Warp
kernels, which are faster. While an ONNX graph is being traced, the plain torch formulas are used instead.
"""

from functools import cache

import torch
import warp as wp
from torch import Tensor

from phys2real.geometry.lanes import KERNEL_OPTIONS, choose, clamp, edge, in_rows, lanes_for, launch, replace
from phys2real.geometry.obstacles import obstacle_distance
from phys2real.geometry.outlines import Proximity, corner_distances, signed_distance


@cache
def proximity_kernel(lanes: int) -> wp.Kernel:
    """Return the kernel in which each thread handles this many environments. One outline may serve them all."""
    Row = wp.types.vector(lanes, float)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def _proximity(outline: wp.array4d[float], points: wp.array3d[float], found: wp.array3d[float]) -> None:
        row = wp.tid()
        first = row * lanes
        outline_row = wp.min(row, outline.shape[0] - 1)
        last = points.shape[0] - 1
        point_x, point_y, away_x, away_y, least, sign = Row(), Row(), Row(), Row(), Row(), Row()
        for point in range(points.shape[1]):
            for env in range(lanes):
                point_x[env] = points[wp.min(first + env, last), point, 0]
                point_y[env] = points[wp.min(first + env, last), point, 1]
                least[env] = 1.0e9
                sign[env] = 1.0

            for corner in range(outline.shape[1]):
                before = wp.where(corner == 0, outline.shape[1], corner) - 1
                lane = wp.int32(0)
                while lane < lanes:
                    start_x, start_y, edge_x, edge_y, per_square = edge(outline, outline_row, before, corner, lane)
                    x = point_x[lane] - start_x
                    y = point_y[lane] - start_y
                    # The sign changes at each edge that a ray from the point along +x crosses.
                    _, end_y, _, _, _ = edge(outline, outline_row, corner, corner, lane)
                    spans = choose(y < 0.0, 1.0, 0.0) - choose(point_y[lane] < end_y, 1.0, 0.0)
                    sign[lane] = replace(spans * (edge_x * y - edge_y * x) < 0.0, -sign[lane], sign[lane])

                    along = clamp((x * edge_x + y * edge_y) * per_square, 0.0, 1.0)
                    x -= along * edge_x
                    y -= along * edge_y
                    is_nearer = x * x + y * y < least[lane]
                    least[lane] = replace(is_nearer, x * x + y * y, least[lane])
                    away_x[lane] = replace(is_nearer, x, away_x[lane])
                    away_y[lane] = replace(is_nearer, y, away_y[lane])
                    lane += 1

            for env in range(wp.min(lanes, last + 1 - first)):
                distance = sign[env] * wp.sqrt(least[env] + 1.0e-18)
                found[0, point, first + env] = distance
                found[1, point, first + env] = away_x[env] / distance
                found[2, point, first + env] = away_y[env] / distance

    return _proximity


def signed_distance_by_kernel(outline: Tensor, points: Tensor) -> Proximity:
    """Return the signed distance from points (n, ..., 2) to outlines (n or 1, corners, 2). Both are float32."""
    num_envs = len(points)
    lanes = lanes_for(points)
    listed = points.reshape(num_envs, -1, 2)
    found = points.new_empty(3, listed.shape[1], num_envs)
    launch(proximity_kernel(lanes), num_envs, in_rows(outline, lanes), listed, found)
    return Proximity(found[0].T.reshape(points.shape[:-1]), found[1:].permute(2, 1, 0).reshape(points.shape))


@cache
def corners_kernel(lanes: int) -> wp.Kernel:
    """Return the kernel of `corner_distances_by_kernel`, in which each thread handles this many environments."""
    Row = wp.types.vector(lanes, float)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def _corners(outline: wp.array4d[float], points: wp.array2d[float], found: wp.array2d[float]) -> None:
        row = wp.tid()
        first = row * lanes
        outline_row = wp.min(row, outline.shape[0] - 1)
        last = points.shape[0] - 1
        point_x, point_y, least, most = Row(), Row(), Row(), Row()
        for env in range(lanes):
            point_x[env] = points[wp.min(first + env, last), 0]
            point_y[env] = points[wp.min(first + env, last), 1]
            least[env] = 1.0e9

        for corner in range(outline.shape[1]):
            lane = wp.int32(0)
            while lane < lanes:
                corner_x, corner_y, _, _, _ = edge(outline, outline_row, corner, corner, lane)
                x = point_x[lane] - corner_x
                y = point_y[lane] - corner_y
                least[lane] = replace(x * x + y * y < least[lane], x * x + y * y, least[lane])
                most[lane] = replace(x * x + y * y > most[lane], x * x + y * y, most[lane])
                lane += 1

        for env in range(wp.min(lanes, last + 1 - first)):
            found[0, first + env] = wp.sqrt(least[env])
            found[1, first + env] = wp.sqrt(most[env])

    return _corners


def corner_distances_by_kernel(outline: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distances (n,) from points (n, 2) to the nearest and farthest corners of outlines (n or 1, c, 2)."""
    lanes = lanes_for(points)
    found = points.new_empty(2, len(points))
    launch(corners_kernel(lanes), len(points), in_rows(outline, lanes), points, found)
    return found[0], found[1]


def proximity(polygon: Tensor, points: Tensor) -> Proximity:
    """Return the signed distance and the outward normal from polygons (n or 1, corners, 2) to points (n, ..., 2)."""
    if torch.jit.is_tracing():
        return signed_distance(polygon, points)
    return signed_distance_by_kernel(polygon, points)


def corner_reach(polygon: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distances (n,) from points (n, 2) to the nearest and the farthest corner of their polygon."""
    if torch.jit.is_tracing():
        return corner_distances(polygon, points)
    return corner_distances_by_kernel(polygon, points)


def obstacle_proximity(obstacles: Tensor, points: Tensor) -> Proximity:
    """Return `proximity` to the nearest of several obstacles (n or 1, k, corners, 2), for points (n, ..., 2)."""
    if torch.jit.is_tracing():
        return obstacle_distance(obstacles, points)
    (distance, normal), *others = (signed_distance_by_kernel(each, points) for each in obstacles.unbind(dim=1))
    for other in others:
        normal = torch.where((other.distance < distance)[..., None], other.normal, normal)
        distance = torch.minimum(other.distance, distance)
    return Proximity(distance, normal)
