"""The state of the simulator's bodies in each robot's base frame, and the tests for an object that is lost."""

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
"""Neither pushing nor toppling makes an object this fast [m/s]."""
MAX_RISE = 0.1
"""No push lifts the origin of an upright object this high [m]."""
MAX_DISTANCE = 2.0
"""The whole table lies within this distance of the robot's base [m]."""
GRAVITY = 9.81


@dataclass(frozen=True, eq=False)
class Bodies:
    """Copies of the simulator's values. The buffers are updated in place, so that captured graphs can read them."""

    object_position: Tensor
    """The position (n, 3) of the object's origin [m]."""
    object_rotation: Tensor
    """The object's orientation (n, 4), as an xyzw quaternion."""
    object_velocity: Tensor
    """The velocity (n, 3) of the object's centre of mass [m/s]."""
    rod_tip: Tensor
    """The position (n, 3) of the pusher's tip [m]."""
    mass: Tensor
    """The object's mass (n,), also if one of Isaac Lab's own events has set it [kg]."""
    com: Tensor
    """The object's centre of mass (n, 2), in its own frame [m]."""

    @classmethod
    def zeros(cls, count: int, device: str) -> "Bodies":
        """Allocate the buffers for this many environments."""
        shapes = (3,), (4,), (3,), (3,), (), (2,)
        return cls(*(torch.zeros(count, *shape, device=device) for shape in shapes))

    def read(self, scene: "InteractiveScene") -> None:
        """Copy the simulator's current values into the buffers."""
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
        """The object's x, y and yaw (n, 3) [m, rad]."""
        x, y, z, w = self.object_rotation.unbind(dim=1)
        yaw = torch.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
        return columns(self.object_position[:, 0], self.object_position[:, 1], yaw)

    def is_tilted(self, max_tilt: float = MAX_TILT) -> Tensor:
        """Whether the object (n,) is tilted by more than `max_tilt` [rad]."""
        return self.object_rotation[:, :2].norm(dim=1) > math.sin(max_tilt / 2)

    def has_dropped(self, max_drop: float = MAX_DROP) -> Tensor:
        """Whether the object (n,) is more than `max_drop` [m] below the table."""
        return self.object_position[:, 2] < -max_drop

    def has_diverged(self, max_speed: float = MAX_SPEED) -> Tensor:
        """Whether the solver (n,) has diverged: there is a NaN, or the object is too fast, airborne or far away."""
        height = self.object_position[:, 2]
        # This is checked once in a control step, so allow for the speed that a fall from the table gives.
        drop = -height.clamp(max=0)
        is_slow = self.object_velocity.square().sum(dim=1) < max_speed**2 + 2 * GRAVITY * drop
        is_near = self.object_position[:, :2].norm(dim=1) < MAX_DISTANCE
        is_airborne = (height > MAX_RISE) & ~self.is_tilted()
        # Written so that a NaN fails each comparison.
        is_sane = is_slow & is_near & self.rod_tip.isfinite().all(dim=1)
        return ~is_sane | is_airborne

    def is_lost(self) -> Tensor:
        """Whether the object (n,) has toppled, fallen or diverged, so that its planar pose is meaningless."""
        return self.has_diverged() | self.has_dropped() | self.is_tilted()
