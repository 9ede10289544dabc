"""Manager terms. They only carry values between Isaac Lab and the shared task, which has the formulas."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from phys2real.robot.fr3 import pushing_posture
from phys2real.task.conditions import inertia_about_com

if TYPE_CHECKING:
    from phys2real_tasks.env import PushEnv


def observation(env: "PushEnv", group: str) -> Tensor:
    return env.observation_groups()[group]


def reward(env: "PushEnv", name: str) -> Tensor:
    return env.task.rewards[name] / env.step_dt  # the reward manager multiplies by it


def object_lost(env: "PushEnv") -> Tensor:
    return env.object_lost()


def set_mass_properties(env: "PushEnv", env_ids: Tensor) -> None:
    """Write mass, CoM and inertia together, as absolute values, so that nothing carries over between episodes."""
    obj, body = env.task.obj, env.scene["object"]
    mass, com = env.task.conditions.mass[env_ids], env.task.conditions.com[env_ids]
    com_pose = torch.cat([com, com.new_tensor([obj.centroid[2], 0, 0, 0, 1]).expand(len(com), 5)], dim=-1)
    body.set_masses_index(masses=mass[:, None], env_ids=env_ids)
    body.set_coms_index(coms=com_pose[:, None], env_ids=env_ids)
    body.set_inertias_index(inertias=inertia_about_com(obj, mass, com).reshape(-1, 1, 9), env_ids=env_ids)


def place_bodies(env: "PushEnv", env_ids: Tensor) -> None:
    """Put the object and the arm at rest where the episode starts."""
    body, robot = env.scene["object"], env.scene["robot"]
    start, rod = env.task.conditions.start[env_ids], env.task.conditions.rod_start[env_ids]

    pose_w = start.new_zeros(len(start), 7)
    pose_w[:, :3] = env.scene.env_origins[env_ids]
    pose_w[:, :2] += start[:, :2]
    pose_w[:, 5], pose_w[:, 6] = (start[:, 2] / 2).sin(), (start[:, 2] / 2).cos()
    body.write_root_pose_to_sim_index(root_pose=pose_w, env_ids=env_ids)
    body.write_root_velocity_to_sim_index(root_velocity=start.new_zeros(len(start), 6), env_ids=env_ids)

    angles = rod.new_tensor(pushing_posture(rod.cpu().numpy()))
    robot.write_joint_position_to_sim_index(position=angles, env_ids=env_ids)
    robot.write_joint_velocity_to_sim_index(velocity=torch.zeros_like(angles), env_ids=env_ids)
    robot.actuators.target_command.set_position_index(value=angles, env_ids=env_ids)
