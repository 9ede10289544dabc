"""Reading the object and the rod from the simulator, in each robot's base frame."""

import math

import torch
from isaaclab.scene import InteractiveScene
from isaaclab.utils.math import euler_xyz_from_quat
from torch import Tensor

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


def object_pose(scene: InteractiveScene) -> Tensor:
    """(n, 3): the object's x, y and yaw."""
    pose_w = scene["object"].data.root_link_pose_w.torch
    _, _, yaw = euler_xyz_from_quat(pose_w[:, 3:])
    return torch.cat([pose_w[:, :2] - scene.env_origins[:, :2], yaw[:, None]], dim=-1)


def object_mass_properties(scene: InteractiveScene) -> dict[str, Tensor]:
    """The object's `mass` (n,), and its `com` (n, 2) in its own frame, whoever has set them."""
    data = scene["object"].data
    return {"mass": data.body_mass.torch[:, 0], "com": data.body_com_pose_b.torch[:, 0, :2]}


def rod_pose(scene: InteractiveScene) -> Tensor:
    """(n, 7): the position and the xyzw quaternion of the rod's tip."""
    robot = scene["robot"]
    pose_w = robot.data.body_link_pose_w.torch[:, robot.body_names.index("rod")]
    return torch.cat([pose_w[:, :3] - scene.env_origins, pose_w[:, 3:]], dim=-1)


def is_tilted(scene: InteractiveScene, max_tilt: float = MAX_TILT) -> Tensor:
    """(n,): whether the object leans by more than `max_tilt` [rad]."""
    quaternion = scene["object"].data.root_link_pose_w.torch[:, 3:]
    return quaternion[:, :2].norm(dim=1) > math.sin(max_tilt / 2)


def has_dropped(scene: InteractiveScene, max_drop: float = MAX_DROP) -> Tensor:
    """(n,): whether the object is more than `max_drop` [m] below the table."""
    return _object_position(scene)[:, 2] < -max_drop


def has_diverged(scene: InteractiveScene, max_speed: float = MAX_SPEED) -> Tensor:
    """(n,): whether the simulation has given what no push can: a NaN, or an object that is thrown or far away."""
    position = _object_position(scene)
    velocity = scene["object"].data.root_com_vel_w.torch[:, :3]
    # It is looked at once in a control step, and may have been falling for all of that.
    drop = -position[:, 2].clamp(max=0)
    is_slow = velocity.square().sum(dim=1) < max_speed**2 + 2 * GRAVITY * drop
    is_near = position[:, :2].norm(dim=1) < MAX_DISTANCE
    is_airborne = (position[:, 2] > MAX_RISE) & ~is_tilted(scene)
    # Written so that a NaN fails each comparison.
    is_sane = is_slow & is_near & rod_pose(scene).isfinite().all(dim=1)
    return ~is_sane | is_airborne


def is_lost(scene: InteractiveScene) -> Tensor:
    """(n,): whether the object's pose no longer means anything in the table's plane."""
    return has_diverged(scene) | has_dropped(scene) | is_tilted(scene)


def _object_position(scene: InteractiveScene) -> Tensor:
    return scene["object"].data.root_link_pose_w.torch[:, :3] - scene.env_origins
