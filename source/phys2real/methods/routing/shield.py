"""Holding back a push that may drive the object into an obstacle. Each is first tried on the planar kernel."""

import numpy as np

from phys2real.dynamics.feet import ELLIPSOID, Mechanics
from phys2real.dynamics.kernel import push_arrays
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import rotate
from phys2real.methods.routing.chart import Chart
from phys2real.methods.routing.search import separation

OBJECT_MARGIN = 0.007
ERROR_SHARE = 0.25
"""A push may narrow the gap to an obstacle only to that margin [m], and this share of how far it moves the object."""
_TRIED = np.array(
    [
        (1.0, 0.0, 0.7, 0.2),
        (-1.0, 0.0, 0.7, 0.7),
        (0.0, 1.0, 0.7, 0.7),
        (0.0, -1.0, 0.7, 0.2),
        (0.0, 0.0, 0.55, 0.45),
        (0.0, 0.0, 1.5, 0.45),
    ]
)
"""The mechanics tried: the CoM's x and y in sigmas, the support in radii of gyration, and the rod's friction."""
_STILL = 1e-4
_WIDEST_SIGMA = 0.5
"""In radii of gyration."""
_OTHER_MOVES = np.array(
    [(0.6, 0), (0.7, 0.5), (0.7, -0.5), (0.3, 0), (0.4, 0.9), (0.4, -0.9), (0.12, 0), (0.5, 1.5), (0.5, -1.5)]
)
"""What is tried in turn in place of a move that is held back: a share of its length, and a turn of its heading."""


class Shield:
    """For one object and rod."""

    def __init__(self, outline: Array, gyration_radius: float, rod_radius: float) -> None:
        self._outline = outline
        self._gyration_radius = gyration_radius
        self._rod_radius = np.array([rod_radius])
        self._outcomes(np.zeros(3), np.ones((1, 3, 2)), np.zeros(2), np.zeros(2))  # compiles the kernel

    def other_targets(self, rod: Array, target: Array) -> Array:
        """Targets (k, 2) to fall back on, the most like `target` first."""
        return rod + rotate(_OTHER_MOVES[:, :1] * (target - rod), _OTHER_MOVES[:, 1])

    def are_safe(
        self, chart: Chart, pose: Array, so_far: Array, targets: Array, mean: Array, sigma: Array
    ) -> np.ndarray:
        """Whether (k,) the rod may go on to each of the `targets` (k, 2), with this belief about the CoM.

        `pose` (3,) is the object's as it was tracked, which may be late. So the rod's last points `so_far` (j, 2) are
        played again first, and staying at the last of them is what a target is compared with.
        """
        ends = np.vstack([so_far[-1], targets])
        ways = np.stack([(so_far[-1] + ends) / 2, ends], axis=1)
        paths = np.concatenate([np.broadcast_to(so_far, (len(ends), *so_far.shape)), ways], axis=1)
        poses = chart.of_centroid(self._outcomes(pose, paths, mean, sigma))
        gaps = chart.gap(poses)
        motion = separation(poses[1:], poses[0], chart.lever)
        needed = np.minimum(gaps[0], OBJECT_MARGIN + ERROR_SHARE * motion)
        # Nearer than the margin, gaps are too coarse to compare, and must be seen to widen.
        needed += chart.pixel * (gaps[0] < OBJECT_MARGIN / 2)
        return ((gaps[1:] >= needed) | (motion < _STILL)).all(axis=(1, 2))

    def _outcomes(self, pose: Array, paths: Array, mean: Array, sigma: Array) -> Array:
        """The poses (k, tried, 2, 3) at the last two points of each path (k, points, 2)."""
        tried = np.tile(_TRIED, (len(paths), 1))
        mechanics = Mechanics(
            com=mean + tried[:, :2] * np.minimum(sigma, _WIDEST_SIGMA * self._gyration_radius),
            support_radius=self._gyration_radius * tried[:, 2],
            feet=np.tile(ELLIPSOID, (len(tried), 1, 1)),
            rod_friction=tried[:, 3],
            rod_creep=np.zeros(len(tried)),
        )
        starts = np.tile(pose, (len(tried), 1))
        poses = push_arrays(self._outline, self._rod_radius, paths.repeat(len(_TRIED), axis=0), starts, mechanics, 2)
        return poses.reshape(len(paths), len(_TRIED), 2, 3).astype(float)
