"""The manager-based environment: Isaac Lab's bodies, tied to the shared `PushTask`."""

import math
from typing import TYPE_CHECKING, Any

import torch
from isaaclab.envs import ManagerBasedRLEnv
from isaaclab.utils.math import euler_xyz_from_quat
from torch import Tensor

from phys2real.errors import InputError
from phys2real.objects.model import USD_FILE, find_object, load_object
from phys2real.objects.usd_reading import read_colliders
from phys2real.task.settings import TaskSettings
from phys2real.task.task import PushTask
from phys2real_tasks.solver import fit_solver

if TYPE_CHECKING:
    from phys2real_tasks.env_cfg import PushEnvCfg

LOST_TILT = math.radians(45)
LOST_BEYOND = (1.5, 1.5, 0.1)
"""From the robot's base, along x, y and z [m]."""


class PushEnv(ManagerBasedRLEnv):
    cfg: "PushEnvCfg"

    def __init__(self, cfg: "PushEnvCfg", render_mode: str | None = None, **kwargs: Any) -> None:
        # Derived here and not in the config, so that command-line overrides of `object` and `task` take effect.
        settings = TaskSettings.model_validate(cfg.task)
        if not cfg.object:
            raise InputError("This task needs an object. Add env.object=FOLDER, with a folder from `phys2real import`.")
        obj, asset = load_object(cfg.object), (find_object(cfg.object) / USD_FILE).resolve()
        cfg.scene.object.spawn.usd_path = str(asset)
        # Never a longer step: at 25 ms the contacts chatter, and an object that was touched once walks away.
        cfg.decimation = math.ceil(settings.period / cfg.sim.dt - 1e-6)
        cfg.sim.dt = settings.period / cfg.decimation
        # Isaac Lab rounds the length up to whole steps; half a step less keeps rounding error from adding one.
        cfg.episode_length_s = ((cfg.episode_steps or settings.episode_steps) - 0.5) * settings.period
        if hasattr(cfg.sim.physics, "num_substeps"):
            fit_solver(cfg.sim.physics, cfg.sim.dt, obj, len(read_colliders(asset)))

        self._task = PushTask(obj, settings, cfg.scene.num_envs, cfg.sim.device, cfg.seed or 0, cfg.com_noise)
        self._task_step = 0
        self._groups: dict[str, Tensor] | None = None
        super().__init__(cfg, render_mode, **kwargs)

    @property
    def task(self) -> PushTask:
        """The task, brought up to date with the physics by whichever term asks first after a step."""
        if self._task_step != self.common_step_counter:
            self._task_step, self._groups = self.common_step_counter, None
            # A lost episode ends where it was last sane, so that no wild value reaches the reward.
            lost = self.object_lost()[:, None]
            self._task.advance(
                torch.where(lost, self._task.object_pose, self.object_pose()),
                torch.where(lost, self._task.frame[:, 3:5], self.rod_pose()[:, :2]),
            )
        return self._task

    def observation_groups(self) -> dict[str, Tensor]:
        """The task's groups, computed once for all the observation terms of a step."""
        task = self.task
        if self._groups is None:
            self._groups = task.observe()
        return self._groups

    def object_pose(self) -> Tensor:
        """(n, 3): x, y and yaw in the robot's base frame."""
        pose_w = self.scene["object"].data.root_link_pose_w.torch
        yaw = euler_xyz_from_quat(pose_w[:, 3:])[2]
        return torch.cat([pose_w[:, :2] - self.scene.env_origins[:, :2], yaw[:, None]], dim=-1)

    def object_lost(self) -> Tensor:
        """(n): whether the object has toppled, or left the table, or the solver has diverged."""
        pose_w = self.scene["object"].data.root_link_pose_w.torch
        upright = pose_w[:, 3:5].norm(dim=1) < math.sin(LOST_TILT / 2)
        return ~(upright & ((pose_w[:, :3] - self.scene.env_origins).abs() < pose_w.new_tensor(LOST_BEYOND)).all(dim=1))

    def rod_pose(self) -> Tensor:
        """(n, 7): position and xyzw quaternion of the rod's tip in the robot's base frame."""
        robot = self.scene["robot"]
        pose_w = robot.data.body_link_pose_w.torch[:, robot.body_names.index("rod")]
        return torch.cat([pose_w[:, :3] - self.scene.env_origins, pose_w[:, 3:]], dim=-1)

    def _reset_idx(self, env_ids: Tensor | slice) -> None:
        ids = torch.arange(self.num_envs, device=self.device)[env_ids]
        outcome = self.task.outcome(ids[self.episode_length_buf[ids] > 0])
        self.task.reset(ids)
        self._groups = None
        super()._reset_idx(ids)
        self.extras["log"].update({tag: values for tag, values in outcome.items() if len(values)})

    def step(self, action: Tensor) -> Any:
        # Isaac Lab keeps the log of the last reset, and rsl-rl would count those episodes again at every step.
        self.extras.pop("log", None)
        return super().step(action)
