"""The manager-based environment: Isaac Lab's bodies, tied to the shared `PushTask`."""

import inspect
import math
from dataclasses import replace
from typing import Any

import torch
from isaaclab.envs import ManagerBasedRLEnv
from torch import Tensor

from phys2real.task.sampling import Draw
from phys2real.task.state import State
from phys2real.task.task import PushTask, standing
from phys2real.task.terms import Features, Layout
from phys2real_tasks.assets import fit_robot
from phys2real_tasks.bodies import is_lost, object_mass_properties, object_pose, rod_pose
from phys2real_tasks.objects import spawn_objects
from phys2real_tasks.settings import resolve_settings
from phys2real_tasks.solver import fit_solver
from phys2real_tasks.terms import bind_terms, term_cfgs


class PushEnv(ManagerBasedRLEnv):
    """Its config is a `PushEnvCfg`."""

    cfg: Any

    def __init__(self, cfg: Any, render_mode: str | None = None, **kwargs: Any) -> None:
        # All of this is derived here and not in the config, so that overrides on the command line take effect.
        settings = resolve_settings(cfg)
        objects, colliders = spawn_objects(cfg, settings)
        fit_robot(cfg.scene.robot, settings)
        # Never a longer step: at 25 ms the contacts chatter, and an object that was touched once walks away.
        cfg.decimation = math.ceil(settings.period / cfg.sim.dt - 1e-6)
        cfg.sim.dt = settings.period / cfg.decimation
        # Isaac Lab rounds the length up to whole steps; half a step less keeps rounding error from adding one.
        cfg.episode_length_s = ((cfg.episode_steps or settings.episode_steps) - 0.5) * settings.period
        if hasattr(cfg.sim.physics, "num_substeps"):
            fit_solver(cfg.sim.physics, cfg.sim.dt, objects, colliders)
        bind_terms(cfg)

        # Only the objects differ: every environment has the task's own pusher and workspace.
        settings = settings.model_copy(update={"variety": None})
        self.task = PushTask(objects, settings, cfg.scene.num_envs, cfg.sim.device, cfg.seed or 0, cfg.com_noise)
        self.standing: dict[str, Tensor] = {}
        """How the episodes stood at the latest reset, before any of them began anew."""
        self._states: dict[int, State] = {}
        super().__init__(cfg, render_mode, **kwargs)

    @property
    def state(self) -> State:
        """The state that the simulator's bodies are in. Reading it changes nothing."""
        step = self.common_step_counter
        if step not in self._states:
            self._states = {step: self._read_state()}
        return self._states[step]

    def forget_state(self) -> None:
        """Have `state` read the simulator again, after something has changed within a control step."""
        self._states.clear()

    @property
    def layout(self) -> Layout:
        """Which term each observed feature comes from."""
        manager = self.observation_manager
        layout = {}
        for group, shapes in manager.group_obs_term_dim.items():
            terms = dict(term_cfgs(getattr(self.cfg.observations, group)))
            functions = [inspect.unwrap(terms[name].func) for name in manager.active_terms[group]]
            layout[group] = [Features(each, math.prod(shape)) for each, shape in zip(functions, shapes, strict=True)]
        return layout

    def assign(self, env_ids: Tensor, drawn: Draw) -> Draw:
        """Record what an event drew for these environments, and return it. The task's script takes its place if set."""
        if self.task.script is not None:
            drawn = {name: getattr(self.task.script, name)[env_ids] for name in drawn}
        for name, values in drawn.items():
            getattr(self.task.conditions, name)[env_ids] = values
        return drawn

    def step(self, action: Tensor) -> Any:
        # Isaac Lab keeps the log of the last reset, and rsl-rl would count those episodes again at every step.
        self.extras.pop("log", None)
        return super().step(action)

    def _read_state(self) -> State:
        # A lost episode ends where it was last sane, so that no wild value reaches the reward.
        lost = is_lost(self.scene)[:, None]
        previous_pose, previous_rod = self.task.previous_placement
        pose = torch.where(lost, previous_pose, object_pose(self.scene))
        rod = torch.where(lost, previous_rod, rod_pose(self.scene)[:, :2])
        return self.task.state(pose, rod, replace(self.task.conditions, **object_mass_properties(self.scene)))

    def _reset_idx(self, env_ids: Tensor | slice) -> None:
        everyone = torch.arange(self.num_envs, device=self.device)
        ids = everyone[env_ids]
        have_run = ids[self.episode_length_buf[ids] > 0]
        self.standing = standing(self.state)
        super()._reset_idx(ids)
        self.task.restart(torch.isin(everyone, ids))
        self.forget_state()
        if len(have_run):
            self.extras["log"] |= {tag: values[have_run].mean() for tag, values in self.standing.items()}
