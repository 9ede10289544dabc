"""Giving each environment its own table and rod friction. Isaac Lab has no setter that spans its back ends."""

import re
from typing import TYPE_CHECKING

import torch
import warp as wp
from isaaclab.managers import EventTermCfg, ManagerTermBase
from torch import Tensor

from phys2real.task.sampling import Bounds, Sampler

if TYPE_CHECKING:
    from phys2real_tasks.env import PushEnv


def _draw(env: "PushEnv", env_ids: Tensor, table_friction: Bounds, rod_friction: Bounds) -> tuple[Tensor, Tensor]:
    """The table's and the rod's coefficients (len(env_ids),), from these uniform ranges."""
    env.redraw(env.mask_of(env_ids), Sampler.friction, table_friction, rod_friction)
    return env.task.conditions.table_friction[env_ids], env.task.conditions.rod_friction[env_ids]


class RandomiseNewtonFriction(ManagerTermBase):
    """Newton takes the larger of a pair's coefficients, so the object gets none and the table and rod get theirs."""

    def __init__(self, cfg: EventTermCfg, env: "PushEnv") -> None:
        super().__init__(cfg, env)
        model = env.sim.physics_manager.get_model()

        def shapes(pattern: str) -> Tensor:
            """The indices (n, k) of the matching shapes. Newton stores them one environment after another."""
            found = [index for index, label in enumerate(model.shape_label) if re.search(pattern, label)]
            return torch.tensor(found, device=env.device).view(env.num_envs, -1)

        self._object = shapes("/Object/")
        self._table = shapes("/Table/")
        self._rod = shapes("/Robot/rod/")

    def __call__(self, env: "PushEnv", env_ids: Tensor, table_friction: Bounds, rod_friction: Bounds) -> None:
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
    """The assets ask PhysX to multiply a pair's coefficients, and the table's is one. Each value is (len, 1, 1)."""
    # PhysX allows 64,000 distinct materials, so values are rounded to a hundredth.
    table = table.round(decimals=2).clamp(min=0.01)
    rod = (rod / table).round(decimals=2)
    return {"object": table.cpu()[:, None, None], "robot": rod.cpu()[:, None, None]}


def randomise_physx_friction(env: "PushEnv", env_ids: Tensor, table_friction: Bounds, rod_friction: Bounds) -> None:
    for name, coefficient in _physx_coefficients(*_draw(env, env_ids, table_friction, rod_friction)).items():
        view = env.scene[name].root_view
        materials = wp.to_torch(view.get_material_properties())  # (n, shapes, static | dynamic | restitution)
        materials[env_ids.cpu(), :, :2] = coefficient
        view.set_material_properties(wp.from_torch(materials), wp.from_torch(env_ids.cpu().int()))


def randomise_ovphysx_friction(env: "PushEnv", env_ids: Tensor, table_friction: Bounds, rod_friction: Bounds) -> None:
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
