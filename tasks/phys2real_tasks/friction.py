"""Giving each environment its own table and rod friction. Isaac Lab has no setter that spans its back ends."""

import re
from typing import TYPE_CHECKING

import torch
import warp as wp
from isaaclab.managers import EventTermCfg, ManagerTermBase
from newton import ModelFlags
from torch import Tensor

if TYPE_CHECKING:
    from phys2real_tasks.env import PushEnv


class NewtonFriction(ManagerTermBase):
    """Newton takes the larger of a pair's coefficients, so the object gets none and the table and rod get theirs."""

    def __init__(self, cfg: EventTermCfg, env: "PushEnv") -> None:
        super().__init__(cfg, env)
        model = env.sim.physics_manager.get_model()

        def shapes(pattern: str) -> Tensor:
            """(n, shapes in each environment), as Newton stores shapes one environment after another."""
            found = [index for index, label in enumerate(model.shape_label) if re.search(pattern, label)]
            return torch.tensor(found, device=env.device).view(env.num_envs, -1)

        self._object, self._table, self._rod = shapes("/Object/"), shapes("/Table/"), shapes("/Robot/rod/")

    def __call__(self, env: "PushEnv", env_ids: Tensor) -> None:
        friction = wp.to_torch(env.sim.physics_manager.get_model().shape_material_mu)
        friction[self._object[env_ids]] = 0.0
        friction[self._table[env_ids]] = env.task.conditions.table_friction[env_ids, None]
        friction[self._rod[env_ids]] = env.task.conditions.rod_friction[env_ids, None]
        env.sim.physics_manager.add_model_change(ModelFlags.SHAPE_PROPERTIES)


def _physx_coefficients(env: "PushEnv", env_ids: Tensor) -> dict[str, Tensor]:
    """The assets ask PhysX to multiply a pair's coefficients, and the table's is one. Each value is (len, 1, 1)."""
    # PhysX allows 64,000 distinct materials, so values are rounded to a hundredth.
    table = env.task.conditions.table_friction[env_ids].round(decimals=2).clamp(min=0.01)
    rod = (env.task.conditions.rod_friction[env_ids] / table).round(decimals=2)
    return {"object": table.cpu()[:, None, None], "robot": rod.cpu()[:, None, None]}


def set_physx_friction(env: "PushEnv", env_ids: Tensor) -> None:
    for name, coefficient in _physx_coefficients(env, env_ids).items():
        view = env.scene[name].root_view
        materials = wp.to_torch(view.get_material_properties())  # (n, shapes, static | dynamic | restitution)
        materials[env_ids.cpu(), :, :2] = coefficient
        view.set_material_properties(wp.from_torch(materials), wp.from_torch(env_ids.cpu().int()))


def set_ovphysx_friction(env: "PushEnv", env_ids: Tensor) -> None:
    from isaaclab_ov import tensor_types  # needs the opt-in ovphysx package

    attributes = {
        "object": tensor_types.RIGID_BODY_SHAPE_FRICTION_AND_RESTITUTION,
        "robot": tensor_types.SHAPE_FRICTION_AND_RESTITUTION,
    }
    for name, coefficient in _physx_coefficients(env, env_ids).items():
        view = env.scene[name].root_view
        materials = wp.to_torch(view.get_attribute(attributes[name]))
        materials[env_ids.to(materials.device), :, :2] = coefficient.to(materials.device)
        indices = wp.from_torch(env_ids.to(materials.device, torch.int32))
        view.set_attribute(attributes[name], wp.from_torch(materials), indices=indices)
