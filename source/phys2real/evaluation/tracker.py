"""The tracker of a simulated trial, which also reports between control steps, as a real one does."""

import numpy as np
from torch import Tensor

from phys2real.estimation.pushes import Trail
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import wrap
from phys2real.task.state import Conditions


class Tracker:
    """Reports each table's poses late, offset and noisy, as its `conditions` say.

    `true_trail` is the buffer of `PushVecEnv.watch`, and `period` the time between two steps [s].
    """

    def __init__(self, conditions: Conditions, period: float, true_trail: Tensor, seed: int) -> None:
        moments = true_trail.shape[1]
        position_noise = conditions.position_noise.numpy()
        self._true_trail = true_trail
        self._noise = np.column_stack([position_noise, position_noise, conditions.yaw_noise.numpy()])[:, None]
        self._offset = conditions.offset.numpy()[:, None]
        self._random = np.random.default_rng(seed)
        self._ages = period * np.arange(moments - 1, 0, -1) / moments
        self._earlier: Array = np.zeros((len(true_trail), moments, 3))
        # Each report shows a place among the true poses of the last two periods.
        places = np.arange(moments, 2 * moments) - conditions.pose_latency.numpy()[:, None] * moments / period
        self._before = places.astype(int).clip(0, 2 * moments - 2)[..., None]
        self._share = places[..., None] - self._before

    @property
    def true_trail(self) -> Array:
        """(n, k, 5): the true pose and the rod at even times in the last step."""
        return self._true_trail.cpu().numpy().astype(float)

    def read(self, pose: Array, rod: Array, is_new: np.ndarray) -> tuple[Array, Trail]:
        """The tracked poses (n, 3) at a control step, and all since the last, given the true `pose` and `rod` now.

        Tables on which an episode `is_new` (n,) have lain still until now.
        """
        trail = self.true_trail
        trail[is_new] = np.hstack([pose, rod])[is_new, None]
        self._earlier[is_new] = pose[is_new, None]
        poses = np.hstack([self._earlier, trail[..., :3]])
        self._earlier = trail[..., :3]

        before = np.take_along_axis(poses, self._before, axis=1)
        change = np.take_along_axis(poses, self._before + 1, axis=1) - before
        change[..., 2] = wrap(change[..., 2])
        late = before + self._share * change
        tracked = with_offset(late, self._offset) + self._noise * self._random.normal(size=late.shape)
        return tracked[:, -1], Trail(self._ages, tracked[:, :-1], trail[:, :-1, 3:])
