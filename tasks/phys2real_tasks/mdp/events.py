"""Domain randomisation and the placement of the bodies at each reset, and the curriculum of the CoM noise.

All ranges are uniform, as in the task's `Randomisation` and `Area`. Each event draws values for every environment and
keeps those of a mask, so that it does the same work whichever environments are reset, and can be captured as a graph.
Friction has one event for each physics back end, because Isaac Lab has no setter that works on all of them.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import warp as wp
from isaaclab.managers import EventTermCfg, ManagerTermBase
from torch import Tensor

from phys2real.geometry.arrays import Point
from phys2real.geometry.offsets import Offset
from phys2real.objects.fr3 import pushing_posture
from phys2real.task.sampling import Bounds, Draw, Sampler
from phys2real.task.settings import Area
from phys2real_tasks.bodies import mass_properties, place_arm, place_object, set_mass_properties, world_pose

if TYPE_CHECKING:
    from phys2real_tasks.env import FrankaPushEnv


def randomise_mass_properties(
    env: "FrankaPushEnv", env_ids: Tensor, mass_scale: Bounds, com_region: Sequence[Point] | None = None
) -> None:
    """Draw the object's mass and CoM, and write them with the matching inertia. Nothing carries over between resets.

    Args:
        env: The environment.
        env_ids: The environments that are being reset.
        mass_scale: The range of the factor on the object's nominal mass.
        com_region: A convex polygon in the object's frame, in which the CoM is drawn [m]. By default, the object's own.
    """
    chosen = env.mask_of(env_ids)
    env.redraw(chosen, Sampler.mass_properties, mass_scale, com_region)
    set_mass_properties(env.scene["object"], env.replay(_mass_properties, env), chosen)


def randomise_tracker(
    env: "FrankaPushEnv",
    env_ids: Tensor,
    position_noise: Bounds,
    yaw_noise: Bounds,
    pose_latency: Bounds,
    offset: tuple[Offset, Offset],
) -> None:
    """Draw the parameters of the sensor model.

    Args:
        env: The environment.
        env_ids: The environments that are being reset.
        position_noise: The range of the standard deviation of the tracked position [m].
        yaw_noise: The range of the standard deviation of the tracked yaw [rad].
        pose_latency: The range of the age of a tracked pose [s].
        offset: The lower and the upper bounds of the calibration offset.
    """
    env.redraw(env.mask_of(env_ids), Sampler.tracking, position_noise, yaw_noise, pose_latency, offset)


def randomise_servo(env: "FrankaPushEnv", env_ids: Tensor, command_latency: Bounds, tracking_lag: Bounds) -> None:
    """Draw the parameters of the servo model.

    Args:
        env: The environment.
        env_ids: The environments that are being reset.
        command_latency: The range of the delay before the arm acts on a target [s].
        tracking_lag: The range of the time constant with which the pusher follows its set point [s].
    """
    env.redraw(env.mask_of(env_ids), Sampler.servo, command_latency, tracking_lag)


def place_bodies(
    env: "FrankaPushEnv",
    env_ids: Tensor,
    reach: Bounds | None,
    bearing: Bounds | None,
    yaw: Bounds,
    near_start_share: float,
) -> None:
    """Draw a goal and a start, and put the object there and the pusher beside it, both at rest.

    Args:
        env: The environment.
        env_ids: The environments that are being reset.
        reach: The range of the start's distance from the robot's base [m]; None for the whole goal area.
        bearing: The range of its angle about the base [rad]; None for the whole goal area.
        yaw: The range of the object's yaw [rad].
        near_start_share: The share of episodes that start beside their goal instead.
    """
    chosen = env.mask_of(env_ids)
    command = env.command_manager.get_term("goal")
    env.redraw(chosen, _placement, command.area, Area(reach=reach, bearing=bearing, yaw=yaw), near_start_share)
    command.reserve(chosen)

    pose_w, angles = env.replay(_starting_poses, env)
    place_object(env.scene["object"], pose_w, chosen)
    place_arm(env.scene["robot"], angles, chosen)


def _placement(sampler: Sampler, count: int, goals: Area, starts: Area, near_start_share: float) -> Draw:
    return sampler.placement(sampler.poses(count, goals), starts, near_start_share)


def _mass_properties(env: "FrankaPushEnv") -> tuple[Tensor, Tensor, Tensor]:
    return mass_properties(env.solids, env.task.conditions.mass, env.task.conditions.com)


def _starting_poses(env: "FrankaPushEnv") -> tuple[Tensor, Tensor]:
    """The object's pose in the world (n, 7) and the arm's joint angles (n, 7), at the starts that were drawn."""
    drawn = env.task.conditions
    return world_pose(env.scene, drawn.start), pushing_posture(drawn.rod_start, env.flange_height)


def _draw(env: "FrankaPushEnv", env_ids: Tensor, table_friction: Bounds, rod_friction: Bounds) -> tuple[Tensor, Tensor]:
    """The table's and the pusher's coefficients (len(env_ids),), from these uniform ranges."""
    env.redraw(env.mask_of(env_ids), Sampler.friction, table_friction, rod_friction)
    return env.task.conditions.table_friction[env_ids], env.task.conditions.rod_friction[env_ids]


class RandomiseNewtonFriction(ManagerTermBase):
    """Friction on Newton. It uses the larger of a pair's coefficients, so the object's own is set to zero."""

    def __init__(self, cfg: EventTermCfg, env: "FrankaPushEnv") -> None:
        super().__init__(cfg, env)
        model = env.sim.physics_manager.get_model()

        def shapes(pattern: str) -> Tensor:
            """The indices (n, k) of the matching shapes. Newton stores them one environment after another."""
            found = [index for index, label in enumerate(model.shape_label) if re.search(pattern, label)]
            return torch.tensor(found, device=env.device).view(env.num_envs, -1)

        self._object = shapes("/Object/")
        self._table = shapes("/Table/")
        self._rod = shapes("/Robot/rod/")

    def __call__(self, env: "FrankaPushEnv", env_ids: Tensor, table_friction: Bounds, rod_friction: Bounds) -> None:
        """Draw the friction coefficients.

        Args:
            env: The environment.
            env_ids: The environments that are being reset.
            table_friction: The range of the friction coefficient between the object and the table.
            rod_friction: The range of the friction coefficient between the object and the pusher.
        """
        from newton import ModelFlags  # it loads USD

        chosen = env.mask_of(env_ids)
        env.redraw(chosen, Sampler.friction, table_friction, rod_friction)
        drawn = env.task.conditions
        friction = wp.to_torch(env.sim.physics_manager.get_model().shape_material_mu)
        coefficients = friction.new_zeros(()), drawn.table_friction[:, None], drawn.rod_friction[:, None]
        for shapes, coefficient in zip((self._object, self._table, self._rod), coefficients, strict=True):
            friction[shapes] = torch.where(chosen[:, None], coefficient, friction[shapes])
        env.sim.physics_manager.add_model_change(ModelFlags.SHAPE_PROPERTIES)


def _physx_coefficients(table: Tensor, rod: Tensor) -> dict[str, Tensor]:
    """Material coefficients (len, 1, 1) whose products are the drawn ones. The table's material has 1."""
    # PhysX allows 64,000 distinct materials, so values are rounded to a hundredth.
    table = table.round(decimals=2).clamp(min=0.01)
    rod = (rod / table).round(decimals=2)
    return {"object": table.cpu()[:, None, None], "robot": rod.cpu()[:, None, None]}


def randomise_physx_friction(
    env: "FrankaPushEnv", env_ids: Tensor, table_friction: Bounds, rod_friction: Bounds
) -> None:
    """Draw the friction coefficients, on Isaac Sim's PhysX.

    Args:
        env: The environment.
        env_ids: The environments that are being reset.
        table_friction: The range of the friction coefficient between the object and the table.
        rod_friction: The range of the friction coefficient between the object and the pusher.
    """
    for name, coefficient in _physx_coefficients(*_draw(env, env_ids, table_friction, rod_friction)).items():
        view = env.scene[name].root_view
        materials = wp.to_torch(view.get_material_properties())  # (n, shapes, static | dynamic | restitution)
        materials[env_ids.cpu(), :, :2] = coefficient
        view.set_material_properties(wp.from_torch(materials), wp.from_torch(env_ids.cpu().int()))


def randomise_ovphysx_friction(
    env: "FrankaPushEnv", env_ids: Tensor, table_friction: Bounds, rod_friction: Bounds
) -> None:
    """Draw the friction coefficients, on standalone PhysX.

    Args:
        env: The environment.
        env_ids: The environments that are being reset.
        table_friction: The range of the friction coefficient between the object and the table.
        rod_friction: The range of the friction coefficient between the object and the pusher.
    """
    from isaaclab_ov import tensor_types  # needs the opt-in ovphysx package

    attributes = {
        "object": tensor_types.RIGID_BODY_SHAPE_FRICTION_AND_RESTITUTION,
        "robot": tensor_types.SHAPE_FRICTION_AND_RESTITUTION,
    }
    for name, coefficient in _physx_coefficients(*_draw(env, env_ids, table_friction, rod_friction)).items():
        view = env.scene[name].root_view
        materials = wp.to_torch(view.get_attribute(attributes[name]))
        materials[env_ids.to(materials.device), :, :2] = coefficient.to(materials.device)
        indices = wp.from_torch(env_ids.to(materials.device, torch.int32))
        view.set_attribute(attributes[name], wp.from_torch(materials), indices=indices)


def ramp_com_noise(env: "FrankaPushEnv", env_ids: Tensor, final: float, first_step: int, last_step: int) -> float:
    """Raise the noise on the teacher's CoM input linearly, so that one training covers phases 1 and 1.5.

    Args:
        env: The environment.
        env_ids: The environments that are being reset.
        final: The final standard deviation [m]. The ramp starts at `env.cfg.com_noise`, and never goes below that.
        first_step: The count of control steps at which the ramp starts.
        last_step: The count at which it reaches `final`.

    Returns:
        The current standard deviation, for the log.
    """
    progress = (env.common_step_counter - first_step) / max(last_step - first_step, 1)
    rise = max(final - env.cfg.com_noise, 0.0)
    env.task.com_noise = env.cfg.com_noise + rise * min(max(progress, 0.0), 1.0)
    return env.task.com_noise
