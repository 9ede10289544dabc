"""Whether the arm stands between a camera and an object, judged by a rough model that suits any arm."""

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.objects.pusher import Pusher

LINK_RADIUS = 0.1
"""The wrist and the forearm are taken as spheres of this radius, in a row from the flange to the `ELBOW` [m]."""
WRIST_HEIGHT = 0.25
"""The forearm begins this far above the flange [m]."""
ELBOW = (0.0, 0.0, 0.6)
_OVERHEAD = (0.0, 0.0, 2.0)
_PUSHER_SHARES = np.linspace(0.0, 1.0, 4)
_FOREARM_SHARES = np.linspace(0.0, 1.0, 7)


def sight_clearance(tips: Array, pusher: Pusher, targets: Array, viewpoint: Array | None) -> Array:
    """How far the arm is from the camera's line of sight to each target. All points are in the base frame [m].

    Args:
        tips: (n, 3): positions of the upright pusher's tip.
        pusher: The pusher.
        targets: (m, 3): the points that are to be seen.
        viewpoint: (3,): the camera's position. If that is not known, each target is seen from straight above.

    Returns:
        (n, m): the distance [m], which is negative where the arm hides the target.
    """
    up = np.array([0.0, 0.0, 1.0])
    heights = np.append(pusher.length * _PUSHER_SHARES, pusher.length + LINK_RADIUS)
    column = tips[:, None] + heights[:, None] * up
    wrist = tips[:, None] + (pusher.length + WRIST_HEIGHT) * up
    centres = np.concatenate([column, wrist + _FOREARM_SHARES[:, None] * (ELBOW - wrist)], axis=1)
    radii = np.where(np.arange(centres.shape[1]) < len(_PUSHER_SHARES), pusher.radius, LINK_RADIUS)

    rays = np.broadcast_to(_OVERHEAD, targets.shape) if viewpoint is None else viewpoint - targets
    offsets = centres[:, :, None] - targets
    along = np.clip((offsets * rays).sum(axis=-1) / (rays**2).sum(axis=-1), 0.0, 1.0)
    distances = np.linalg.norm(offsets - along[..., None] * rays, axis=-1)
    return (distances - radii[:, None]).min(axis=1)
