"""Reading and setting the simulator's bodies in each robot's base frame, and the tests for an object that is lost."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import warp as wp
from torch import Tensor

from phys2real.geometry.arrays import columns

if TYPE_CHECKING:
    from isaaclab.assets import Articulation, RigidObject
    from isaaclab.scene import InteractiveScene

    from phys2real.task.sampling import Solids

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
        self.read_motion(scene, "object")
        body = scene["object"].data
        self.mass.copy_(body.body_mass.torch[:, 0])
        self.com.copy_(body.body_com_pose_b.torch[:, 0, :2])

    def read_motion(self, scene: "InteractiveScene", name: str) -> None:
        """Copy all but the mass properties, for the scene's object of this name."""
        body = scene[name].data
        robot = scene["robot"]
        pose_w = body.root_link_pose_w.torch
        rod_pose_w = robot.data.body_link_pose_w.torch[:, robot.body_names.index("rod")]
        torch.sub(pose_w[:, :3], scene.env_origins, out=self.object_position)
        torch.sub(rod_pose_w[:, :3], scene.env_origins, out=self.rod_tip)
        self.object_rotation.copy_(pose_w[:, 3:])
        self.object_velocity.copy_(body.root_com_vel_w.torch[:, :3])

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

    def has_toppled(self, max_tilt: float = MAX_TILT) -> Tensor:
        """Whether the object (n,) is tilted by more than `max_tilt` [rad], and has neither fallen nor diverged."""
        return self.is_tilted(max_tilt) & ~self.has_dropped() & ~self.has_diverged()

    def has_fallen(self, max_drop: float = MAX_DROP) -> Tensor:
        """Whether the object (n,) is more than `max_drop` [m] below the table, and has not diverged."""
        return self.has_dropped(max_drop) & ~self.has_diverged()

    def is_lost(self) -> Tensor:
        """Whether the object (n,) has toppled, fallen or diverged, so that its planar pose is meaningless."""
        return self.has_diverged() | self.has_dropped() | self.is_tilted()


def mass_properties(solids: "Solids", mass: Tensor, com: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The masses (n, 1), the poses of the centres of mass (n, 1, 7) and the inertias (n, 1, 9), as Isaac Lab has them.

    Args:
        solids: The objects, as bodies of uniform density.
        mass: (n,): the masses that were drawn [kg].
        com: (n, 2): the centres of mass that were drawn, in the objects' frames [m].
    """
    zeros = torch.zeros_like(mass)
    height = zeros + solids.centroid[:, 2]
    com_poses = torch.stack([*com.T, height, zeros, zeros, zeros, zeros + 1.0], dim=1)  # xyzw
    return mass[:, None], com_poses[:, None], solids.inertia_about_com(mass, com).reshape(-1, 1, 9).contiguous()


def world_pose(scene: "InteractiveScene", pose: Tensor) -> Tensor:
    """The position and the xyzw quaternion (n, 7) in the world, of objects that lie at these planar poses (n, 3)."""
    x, y, yaw = pose.T
    zeros = torch.zeros_like(x)
    position_w = scene.env_origins + torch.stack([x, y, zeros], dim=1)
    rotation = torch.stack([zeros, zeros, (yaw / 2).sin(), (yaw / 2).cos()], dim=1)
    return torch.cat([position_w, rotation], dim=1)


def set_mass_properties(body: "RigidObject", properties: tuple[Tensor, Tensor, Tensor], chosen: Tensor) -> None:
    """Write an object's mass properties into the simulator.

    Args:
        body: The object.
        properties: What `mass_properties` returns.
        chosen: A mask (n,) of the environments to change.
    """
    masses, com_poses, inertias = properties
    mask = wp.from_torch(chosen)
    body.set_masses_mask(masses=masses, env_mask=mask)
    body.set_coms_mask(coms=com_poses, env_mask=mask)
    body.set_inertias_mask(inertias=inertias, env_mask=mask)


def place_object(body: "RigidObject", pose_w: Tensor, chosen: Tensor) -> None:
    """Put an object at rest.

    Args:
        body: The object.
        pose_w: (n, 7): its `world_pose`.
        chosen: A mask (n,) of the environments to change.
    """
    mask = wp.from_torch(chosen)
    body.write_root_pose_to_sim_mask(root_pose=pose_w, env_mask=mask)
    body.write_root_velocity_to_sim_mask(root_velocity=pose_w.new_zeros(len(pose_w), 6), env_mask=mask)


def place_arm(robot: "Articulation", angles: Tensor, chosen: Tensor) -> None:
    """Put the arm at rest, and make it hold its posture.

    Args:
        robot: The arm.
        angles: (n, 7): its joint angles [rad].
        chosen: A mask (n,) of the environments to change.
    """
    mask = wp.from_torch(chosen)
    robot.write_joint_position_to_sim_mask(position=angles, env_mask=mask)
    robot.write_joint_velocity_to_sim_mask(velocity=torch.zeros_like(angles), env_mask=mask)
    robot.actuators.target_command.set_position_mask(value=angles, env_mask=mask)
