"""The rotational symmetry of a resting mesh about the vertical, as far as a depth camera can tell.

A scan of a symmetric object is never exactly symmetric, and rests a little tilted. So a turned copy is first aligned
with the mesh by point-to-plane ICP, and may then stray from it by about as much as a camera's depth does.
"""

import functools
import math

import numpy as np
import open3d
import trimesh

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import rotate
from phys2real.objects.meshes import raycasting_scene

CONTINUOUS = math.inf
"""The order of a solid of revolution, such as a can, which looks the same at every yaw."""
HIGHEST_ORDER = 36
"""Equal yaws that are closer than a turn divided by this need no list: any fit ends at the nearest of them."""
USUAL_DEVIATION = 0.003
USUAL_SHARE = 0.95
"""This share of the turned surface must lie within that distance of the mesh [m]."""
VISIBLE_DEVIATION = 0.005
VISIBLE_AREA = 0.3e-4
"""A part that is this far from the mesh [m] and has this area [m²], such as a knob or a hole, breaks the symmetry."""
_LOWEST = 0.004
"""What is lower than this cannot be told from the table [m]."""
_ALIGNED_POINTS = 500
_LARGEST_CORRECTION = 0.008
"""The alignment may move a point this far [m]."""
_UNRELATED_TURNS = np.radians([17, 41, 67, 97, 131, 173])


def symmetry_order(mesh: trimesh.Trimesh, points: Array, spacing: float, centre: Array) -> float:
    """At how many yaws the mesh looks the same: 1 for a mug, 2 for a box, and `CONTINUOUS` for a can.

    Args:
        mesh: It stands on z = 0 [m].
        points: (n, 3), spread at random over the part of its surface that a camera can see.
        spacing: Each point stands for a square with this side [m].
        centre: (2,), about where the axis would be.
    """
    scene = raycasting_scene(mesh)
    points = points[points[:, 2] > _LOWEST]
    if len(points) < 10:
        return 1

    def to_mesh(moved: Array) -> Array:
        nearest = scene.compute_closest_points(open3d.core.Tensor(moved.astype(np.float32)), nthreads=1)
        return nearest["points"].numpy() - moved

    def is_on_mesh(moved: Array) -> bool:
        distances = np.linalg.norm(to_mesh(moved), axis=1)
        visible_area = spacing**2 * np.count_nonzero(distances > VISIBLE_DEVIATION)
        return bool(np.quantile(distances, USUAL_SHARE) < USUAL_DEVIATION and visible_area < VISIBLE_AREA)

    @functools.cache
    def looks_same_after(turn: float) -> bool:
        turned = np.column_stack([centre + rotate(points[:, :2] - centre, turn), points[:, 2]])
        middle = turned.mean(axis=0)
        for _ in range(3):
            offsets = to_mesh(turned[:_ALIGNED_POINTS])
            distances = np.linalg.norm(offsets, axis=1).clip(min=1e-9)
            if np.count_nonzero(distances > VISIBLE_DEVIATION + _LARGEST_CORRECTION) > 2:
                return False
            # The unknowns are a shift, a roll and a pitch. The yaw stays, or any small turn would be undone.
            normals = offsets / distances[:, None]
            jacobian = np.column_stack([normals, np.cross(turned[:_ALIGNED_POINTS] - middle, normals)[:, :2]])
            step = np.linalg.lstsq(jacobian, distances, rcond=1e-3)[0]
            turned = turned + step[:3] + np.cross([*step[3:], 0.0], turned - middle)
        return is_on_mesh(turned[: 2 * _ALIGNED_POINTS]) and is_on_mesh(turned)  # the first is only quicker

    if all(map(looks_same_after, _UNRELATED_TURNS)):
        return CONTINUOUS
    for order in range(HIGHEST_ORDER, 1, -1):
        # The largest turn comes first, since a small one moves any shape only a little.
        if all(looks_same_after(math.tau * (step / order)) for step in range(order // 2, 0, -1)):
            return order
    return 1
