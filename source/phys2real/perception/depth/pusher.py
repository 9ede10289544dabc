"""Holding the pusher that the camera sees against where the arm says it is."""

import numpy as np
from scipy.optimize import least_squares

from phys2real.geometry.arrays import Array
from phys2real.objects.pusher import Pusher
from phys2real.perception.depth.arm import convex_solid, pusher_parts
from phys2real.perception.depth.frame import DepthFrame

SEARCH_REACH = 0.025
"""The pusher is looked for this far from where it should be [m]."""
LEAST_SEEN = 0.2
"""Of the pixels that its length and width would fill, this share must lie on it."""
ON_SURFACE = 0.003
_ENDS = (0.008, 0.02)
"""So much of its length is left out at the tip, which may be at the table, and at the flange [m]."""


def _transformed(new_from_old: Array, points: Array) -> Array:
    return points @ new_from_old[:3, :3].T + new_from_old[:3, 3]


class PusherSighting:
    """The points of a frame that are near a pusher whose tip is at `robot_from_tip` (4, 4).

    `robot_from_camera` (4, 4) need only be right to `SEARCH_REACH`.
    """

    def __init__(self, frame: DepthFrame, pusher: Pusher, robot_from_tip: Array, robot_from_camera: Array) -> None:
        self._tip_from_robot = np.linalg.inv(robot_from_tip)
        tip_from_camera = self._tip_from_robot @ robot_from_camera
        parts = [convex_solid(part, margin=0.0).planes for part in pusher_parts(pusher, sides=48)]
        points = (frame.rays * frame.depth[..., None])[frame.depth > 0].astype(float)
        in_tip_frame = _transformed(tip_from_camera, points)
        along = -in_tip_frame[:, 2]
        is_beside = (along > _ENDS[0]) & (along < pusher.length - _ENDS[1])
        is_beside &= np.linalg.norm(in_tip_frame[:, :2], axis=1) < pusher.reach(pusher.length) + SEARCH_REACH
        self.points = points[is_beside][_distances(parts, in_tip_frame[is_beside]) < SEARCH_REACH]
        """(n, 3), in the camera's frame."""

        # Without its far faces, a part cannot be fitted to points from behind.
        camera = np.append(tip_from_camera[:3, 3], 1.0)
        self._parts = [planes[(planes @ camera > -0.05) | (np.abs(planes[:, 2]) > 0.99)] for planes in parts]
        pixel_size = np.linalg.norm(camera[:3]) / frame.intrinsics[0]
        self._expected = 2 * pusher.radius * (pusher.length - sum(_ENDS)) / pixel_size**2

    def residuals(self, robot_from_camera: Array) -> Array:
        """How far each of `points` is outside the pusher (n,) [m], with the camera at this pose (4, 4)."""
        return _distances(self._parts, _transformed(self._tip_from_robot @ robot_from_camera, self.points))

    def offset(self, robot_from_camera: Array) -> Array | None:
        """How far (2,) along the base's x and y the camera sees it from its place [m]; None if it is not seen."""

        holding = len(self.points) // 50  # so many rows keep a flat face, such as the Hand's, from sliding

        def residuals(shift: Array) -> Array:
            shifted = robot_from_camera.copy()
            shifted[:2, 3] -= shift
            return np.append(self.residuals(shifted), np.tile(shift, holding))

        if len(self.points) < LEAST_SEEN * self._expected:
            return None
        shift = least_squares(residuals, np.zeros(2), loss="soft_l1", f_scale=0.001, x_scale=0.01).x
        fit = least_squares(residuals, shift, loss="cauchy", f_scale=0.0015, x_scale=0.01)
        return (
            fit.x if np.sum(np.abs(fit.fun[: len(self.points)]) < ON_SURFACE) >= LEAST_SEEN * self._expected else None
        )


def _distances(parts: list[Array], points: Array) -> Array:
    """For each point (n, 3), about its signed distance from the nearest surface of these convex parts."""
    each = np.array([(points @ planes[:, :3].T + planes[:, 3]).max(axis=1) for planes in parts])
    return np.take_along_axis(each, np.abs(each).argmin(axis=0)[None], axis=0)[0]
