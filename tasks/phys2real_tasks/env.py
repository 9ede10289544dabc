"""The manager-based environment, which connects Isaac Lab's bodies to the `PushTask` that the planar engine uses too.

`PushTask` holds each episode's conditions and the sensor and servo models. This environment gives it the bodies' true
poses, and the action term makes the arm follow the path that it returns.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from isaaclab.assets import ArticulationCfg
from isaaclab.envs import ManagerBasedRLEnv
from isaaclab.utils.array import index_fill_
from isaaclab_newton.physics import NewtonCfg
from torch import Tensor

from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.sim.cuda_graphs import Graphed
from phys2real.sim.environment import PushTask, goal_metrics
from phys2real.task.sampling import Draw, Solids
from phys2real.task.state import State
from phys2real.task.terms import FeatureLayout, Features
from phys2real_tasks.bodies import Bodies
from phys2real_tasks.scene import fit_robot, fit_solver, spawn_objects
from phys2real_tasks.settings import FRANKA_ASSET, OWN_VIDEO_SOURCE, resolve_settings
from phys2real_tasks.terms import bind_terms, term_cfgs
from phys2real_tasks.video import ClipRecorder


@runtime_checkable
class ChoosesInverseKinematics(Protocol):
    """The config of an action term that adapts to the arm."""

    def choose_inverse_kinematics(self, is_usual_arm: bool) -> None:
        """Called before the term is built. `is_usual_arm` is whether the arm is the FR3 at the origin."""


class FrankaPushEnv(ManagerBasedRLEnv):
    """The environment of every Phys2Real task. Its config is a `PushEnvCfg`.

    The task's own computations are `Graphed` functions, so each is a single graph launch on a GPU.
    """

    cfg: Any

    def __init__(self, cfg: Any, render_mode: str | None = None, **kwargs: Any) -> None:
        """Complete the config from its task, and build the simulation.

        Args:
            cfg: A `PushEnvCfg`. It is changed in place, so that a log folder records what was really used.
            render_mode: Gymnasium's render mode.
            **kwargs: Passed on to `ManagerBasedRLEnv`.
        """
        # All of this is derived here and not in the config, so that overrides on the command line take effect.
        settings = resolve_settings(cfg)
        objects, colliders = spawn_objects(cfg, settings)
        _choose_inverse_kinematics(cfg)
        fit_robot(cfg.scene.robot, settings)
        # Only ever shorten the physics step: at 25 ms the contacts chatter, and a resting object drifts away.
        cfg.decimation = math.ceil(settings.period / cfg.sim.dt - 1e-6)
        cfg.sim.dt = settings.period / cfg.decimation
        # Isaac Lab rounds the length up to whole steps; half a step less keeps rounding error from adding one.
        cfg.episode_length_s = ((cfg.episode_steps or settings.episode_steps) - 0.5) * settings.period
        if isinstance(cfg.sim.physics, NewtonCfg):
            fit_solver(cfg.sim.physics, cfg.sim.dt, objects, colliders)
        bind_terms(cfg)

        # Only the objects differ: every environment has the task's own pusher and workspace.
        settings = settings.model_copy(update={"variety": None})
        self.task = PushTask(objects, settings, cfg.scene.num_envs, cfg.sim.device, cfg.seed or 0, cfg.com_noise)
        self.solids = Solids.of(self.task.objects, cfg.sim.device)
        self.flange_height = TIP_CLEARANCE + settings.pusher.length
        """How far above the table the arm holds its flange [m]."""
        self.goal_metrics: dict[str, Tensor] = {}
        """Each episode's success and errors (n,) just before the latest reset."""
        self.trail: Tensor | None = None
        """If set, a buffer (n, decimation, 5) for the object's pose and the pusher after each physics step."""
        self._bodies = Bodies.zeros(cfg.scene.num_envs, cfg.sim.device)
        self._read_at_step: int | None = None
        self._readings = 0
        self._state: State | None = None
        self._graphs: dict[Callable[..., Any], Graphed[..., Any]] = {}
        self._clips: list[ClipRecorder] = []
        recorders = cfg.video_recorders
        cfg.video_recorders = [each for each in recorders if each.source != OWN_VIDEO_SOURCE]
        super().__init__(cfg, render_mode, **kwargs)
        cfg.video_recorders = recorders  # `isaaclab play` reads from them when to end
        self._clips = [
            ClipRecorder(each, self) for each in recorders if each.source == OWN_VIDEO_SOURCE and each.output_dir
        ]

    @property
    def bodies(self) -> Bodies:
        """The current state of the simulator's bodies."""
        self.refresh_bodies()
        return self._bodies

    @property
    def state(self) -> State:
        """The current state, as terms take it. Reading it has no side effects.

        Its true mass and CoM come from the simulator, so Isaac Lab's own randomisers can replace the event
        `mass_properties`. The friction coefficients that the critic observes are those that the event `friction` drew.
        """
        self.refresh_bodies()
        if self._state is None:
            self._state = self.read_state()
        return self._state

    def forget_state(self) -> None:
        """Mark the cached state as stale. Call this after changing the bodies or the goal within a control step."""
        self._read_at_step = None

    def refresh_bodies(self) -> int:
        """Read the simulator if the cached state is stale, and return the number of readings so far."""
        if self._read_at_step != self.common_step_counter:
            self._bodies.read(self.scene)
            self._read_at_step = self.common_step_counter
            self._readings += 1
            self._state = None
        return self._readings

    def mark_trail(self, physics_step: int) -> None:
        """Store the bodies' current poses in `trail`, as those after this physics step of the period (from 0)."""
        if self.trail is not None:
            self.forget_state()
            torch.cat([self.bodies.object_pose(), self.bodies.rod_tip[:, :2]], dim=1, out=self.trail[:, physics_step])

    def read_state(self) -> State:
        """The state at the last `refresh_bodies`, computed afresh. Use this one inside a `Graphed` function."""
        # A lost object keeps its last valid pose, so that no extreme value reaches the reward.
        bodies = self._bodies
        lost = bodies.is_lost()[:, None]
        previous_pose, previous_rod = self.task.previous_placement
        pose = torch.where(lost, previous_pose, bodies.object_pose())
        rod = torch.where(lost, previous_rod, bodies.rod_tip[:, :2])
        return self.task.state(pose, rod, replace(self.task.conditions, mass=bodies.mass, com=bodies.com))

    def read_goal_metrics(self) -> dict[str, Tensor]:
        """Each episode's current success and errors (n,), by their tags in the training log."""
        self.refresh_bodies()
        return self.replay(_goal_metrics, self)

    @property
    def layout(self) -> FeatureLayout:
        """Which term each observed feature comes from."""
        manager = self.observation_manager
        layout = {}
        for group, shapes in manager.group_obs_term_dim.items():
            terms = dict(term_cfgs(getattr(self.cfg.observations, group)))
            functions = [inspect.unwrap(terms[name].func) for name in manager.active_terms[group]]
            layout[group] = [Features(each, math.prod(shape)) for each, shape in zip(functions, shapes, strict=True)]
        return layout

    def replay[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        """Call a function through its graph, which is captured during the first calls. `Graphed` gives the rules."""
        return self._graph(function, function)(*args)

    def mask_of(self, env_ids: Tensor | slice | None) -> Tensor:
        """Convert Isaac Lab's `env_ids` to a mask (n,)."""
        mask = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        index_fill_(mask, slice(None) if env_ids is None else env_ids, True)
        return mask

    def redraw(self, chosen: Tensor, draw: Callable[..., Draw], *ranges: Any) -> None:
        """Draw new conditions for some environments. If the task has a `script`, its values are used instead.

        Args:
            chosen: A mask (n,) of the environments.
            draw: Called as `draw(sampler, n, *ranges)`.
            *ranges: The ranges to draw from.
        """
        script = None if self.task.script is None else vars(self.task.script)
        self._graph(draw, self._redraw)(chosen, script, draw, *ranges)

    def step(self, action: Tensor) -> Any:
        """Advance every environment by one control period."""
        # Isaac Lab keeps the log of the last reset, and rsl-rl would count those episodes again at every step.
        self.extras.pop("log", None)
        for clip in self._clips:
            clip.before_step()
        result = super().step(action)
        self.mark_trail(self.cfg.decimation - 1)
        for clip in self._clips:
            clip.after_step()
        if "log" in self.extras:
            self.extras["log"] |= self.replay(_mean_at_endings, self.goal_metrics, self.reset_buf)
        return result

    def close(self) -> None:
        """Write any unfinished video, and close the simulation."""
        for clip in self._clips:
            clip.close()
        super().close()

    def _reset_idx(self, env_ids: Tensor | slice) -> None:
        ids = torch.arange(self.num_envs, device=self.device)[env_ids]
        self.goal_metrics = self.read_goal_metrics()
        super()._reset_idx(ids)
        self.task.restart(self.mask_of(ids))
        self.forget_state()

    def _graph(self, key: Callable[..., Any], function: Callable[..., Any]) -> Graphed[..., Any]:
        if key not in self._graphs:
            self._graphs[key] = Graphed(function, f"`{key.__name__}` in Isaac Lab", self.device)
        return self._graphs[key]

    def _redraw(self, chosen: Tensor, script: Draw | None, draw: Callable[..., Draw], *ranges: Any) -> None:
        drawn = draw(self.task.sampler, self.num_envs, *ranges)
        self.task.conditions.take(chosen, drawn if script is None else {name: script[name] for name in drawn})


def _choose_inverse_kinematics(cfg: Any) -> None:
    """The closed-form inverse kinematics holds only for the FR3, standing at the origin."""
    robot = cfg.scene.robot
    usual = ArticulationCfg.InitialStateCfg()
    is_in_place = (*robot.init_state.pos, *robot.init_state.rot) == (*usual.pos, *usual.rot)
    for action in vars(cfg.actions).values():
        if isinstance(action, ChoosesInverseKinematics):
            action.choose_inverse_kinematics(is_in_place and Path(robot.spawn.usd_path) == FRANKA_ASSET)


def _goal_metrics(env: FrankaPushEnv) -> dict[str, Tensor]:
    return goal_metrics(env.read_state())


def _mean_at_endings(metrics: dict[str, Tensor], has_ended: Tensor) -> dict[str, Tensor]:
    return {
        tag: torch.where(has_ended, values, 0.0).sum() / has_ended.sum().clamp(min=1) for tag, values in metrics.items()
    }
