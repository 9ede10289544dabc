"""What the task reads of the simulator's bodies, in each robot's base frame."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from phys2real.geometry.arrays import columns

if TYPE_CHECKING:
    from isaaclab.scene import InteractiveScene

MAX_TILT = math.radians(45)
MAX_DROP = 0.1
"""An object whose origin is this far below the table has fallen off it [m]."""
MAX_SPEED = 3.0
"""No push moves an object this fast, nor does it get so fast by toppling [m/s]."""
MAX_RISE = 0.1
"""Nor does its origin rise by this much while it is upright [m]."""
MAX_DISTANCE = 2.0
"""The table ends well within this of the robot's base [m]."""
GRAVITY = 9.81


@dataclass(frozen=True, eq=False)
class Bodies:
    """Copies of the simulator's values, in buffers that stay in place, so that recorded functions can read them."""

    object_position: Tensor
    """(n, 3): the object's origin."""
    object_rotation: Tensor
    """(n, 4): its xyzw quaternion."""
    object_velocity: Tensor
    """(n, 3): that of its centre of mass."""
    rod_tip: Tensor
    """(n, 3): the tip's position."""
    mass: Tensor
    """(n,): the object's, whoever has set it."""
    com: Tensor
    """(n, 2): its centre of mass, in its own frame."""

    @classmethod
    def zeros(cls, count: int, device: str) -> "Bodies":
        shapes = (3,), (4,), (3,), (3,), (), (2,)
        return cls(*(torch.zeros(count, *shape, device=device) for shape in shapes))

    def read(self, scene: "InteractiveScene") -> None:
        """Bring the buffers up to date."""
        body = scene["object"].data
        robot = scene["robot"]
        pose_w = body.root_link_pose_w.torch
        rod_pose_w = robot.data.body_link_pose_w.torch[:, robot.body_names.index("rod")]
        torch.sub(pose_w[:, :3], scene.env_origins, out=self.object_position)
        torch.sub(rod_pose_w[:, :3], scene.env_origins, out=self.rod_tip)
        self.object_rotation.copy_(pose_w[:, 3:])
        self.object_velocity.copy_(body.root_com_vel_w.torch[:, :3])
        self.mass.copy_(body.body_mass.torch[:, 0])
        self.com.copy_(body.body_com_pose_b.torch[:, 0, :2])

    def object_pose(self) -> Tensor:
        """(n, 3): the object's x, y and yaw."""
        x, y, z, w = self.object_rotation.unbind(dim=1)
        yaw = torch.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
        return columns(self.object_position[:, 0], self.object_position[:, 1], yaw)

    def is_tilted(self, max_tilt: float = MAX_TILT) -> Tensor:
        """(n,): whether the object leans by more than `max_tilt` [rad]."""
        return self.object_rotation[:, :2].norm(dim=1) > math.sin(max_tilt / 2)

    def has_dropped(self, max_drop: float = MAX_DROP) -> Tensor:
        """(n,): whether the object is more than `max_drop` [m] below the table."""
        return self.object_position[:, 2] < -max_drop

    def has_diverged(self, max_speed: float = MAX_SPEED) -> Tensor:
        """(n,): whether the simulation has given what no push can: a NaN, or an object that is thrown or far away."""
        height = self.object_position[:, 2]
        # It is looked at once in a control step, and may have been falling for all of that.
        drop = -height.clamp(max=0)
        is_slow = self.object_velocity.square().sum(dim=1) < max_speed**2 + 2 * GRAVITY * drop
        is_near = self.object_position[:, :2].norm(dim=1) < MAX_DISTANCE
        is_airborne = (height > MAX_RISE) & ~self.is_tilted()
        # Written so that a NaN fails each comparison.
        is_sane = is_slow & is_near & self.rod_tip.isfinite().all(dim=1)
        return ~is_sane | is_airborne

    def is_lost(self) -> Tensor:
        """(n,): whether the object's pose no longer means anything in the table's plane."""
        return self.has_diverged() | self.has_dropped() | self.is_tilted()
