"""What is drawn at each reset. The parameters are uniform ranges, as in the task's `Randomisation` and `Area`."""

from collections.abc import Sequence

import torch
from isaaclab.utils.math import quat_from_euler_xyz
from torch import Tensor

from phys2real.geometry.offsets import Offset
from phys2real.objects.model import Point
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.robot.fr3 import pushing_posture
from phys2real.task.areas import Area
from phys2real.task.inertia import inertia_about_com
from phys2real.task.sampling import Bounds
from phys2real_tasks.env import PushEnv

_NO_ROTATION = (0.0, 0.0, 0.0, 1.0)  # xyzw


def randomise_mass_properties(
    env: PushEnv, env_ids: Tensor, mass_scale: Bounds, com_region: Sequence[Point] | None = None
) -> None:
    """Draw the mass, and a centre of mass in a convex `com_region` [m], which is by default the object's own.

    They are written with the inertia that goes with them, as absolute values, so nothing carries over.
    """
    dealt = env.task.objects
    objects = dealt if len(dealt) == 1 else [dealt[index] for index in env_ids.tolist()]
    drawn = env.task.sampler.at(env_ids).mass_properties(len(env_ids), mass_scale, com_region)
    drawn = env.assign(env_ids, drawn)
    mass = drawn["mass"]
    com = drawn["com"]
    height_and_rotation = com.new_tensor([(obj.centroid[2], *_NO_ROTATION) for obj in objects]).expand(len(com), -1)

    body = env.scene["object"]
    body.set_masses_index(masses=mass[:, None], env_ids=env_ids)
    body.set_coms_index(coms=torch.cat([com, height_and_rotation], dim=-1)[:, None].contiguous(), env_ids=env_ids)
    body.set_inertias_index(inertias=inertia_about_com(objects, mass, com).reshape(-1, 1, 9), env_ids=env_ids)


def randomise_tracker(
    env: PushEnv,
    env_ids: Tensor,
    position_noise: Bounds,
    yaw_noise: Bounds,
    pose_latency: Bounds,
    offset: tuple[Offset, Offset],
) -> None:
    """Draw how noisy [m, rad], late [s] and miscalibrated the tracked pose is."""
    env.assign(env_ids, env.task.sampler.tracking(len(env_ids), position_noise, yaw_noise, pose_latency, offset))


def randomise_servo(env: PushEnv, env_ids: Tensor, command_latency: Bounds, tracking_lag: Bounds) -> None:
    """Draw how late and how slowly the rod answers a target [s]."""
    env.assign(env_ids, env.task.sampler.servo(len(env_ids), command_latency, tracking_lag))


def place_bodies(
    env: PushEnv, env_ids: Tensor, reach: Bounds | None, bearing: Bounds | None, yaw: Bounds, near_start_share: float
) -> None:
    """Put the object at rest at a start from these ranges, or for a share of the episodes near the goal.

    The arm is put at rest with the rod beside it.
    """
    command = env.command_manager.get_term("goal")
    starts = Area(reach=reach, bearing=bearing, yaw=yaw)
    drawn = env.task.sampler.at(env_ids).placement(command.draw(env_ids), starts, near_start_share)
    drawn = env.assign(env_ids, drawn)
    command.reserve(env_ids)

    x, y, start_yaw = drawn["start"].T
    zeros = torch.zeros_like(x)
    position_w = env.scene.env_origins[env_ids] + torch.stack([x, y, zeros], dim=1)
    pose_w = torch.cat([position_w, quat_from_euler_xyz(zeros, zeros, start_yaw)], dim=1)
    body = env.scene["object"]
    body.write_root_pose_to_sim_index(root_pose=pose_w, env_ids=env_ids)
    body.write_root_velocity_to_sim_index(root_velocity=x.new_zeros(len(x), 6), env_ids=env_ids)

    flange_height = TIP_CLEARANCE + env.task.settings.pusher.length
    angles = x.new_tensor(pushing_posture(drawn["rod_start"].cpu().numpy(), flange_height))
    robot = env.scene["robot"]
    robot.write_joint_position_to_sim_index(position=angles, env_ids=env_ids)
    robot.write_joint_velocity_to_sim_index(velocity=torch.zeros_like(angles), env_ids=env_ids)
    robot.actuators.target_command.set_position_index(value=angles, env_ids=env_ids)
