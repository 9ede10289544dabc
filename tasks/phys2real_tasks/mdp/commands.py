"""The goal, as a command term."""

import math
from functools import cached_property

import torch
from isaaclab.managers import CommandTerm
from isaaclab.markers import VisualizationMarkers
from isaaclab.utils.math import quat_from_euler_xyz
from torch import Tensor

from phys2real.geometry.outlines import padded
from phys2real.geometry.poses import to_base_frame
from phys2real.task.sampling import Draw, Sampler
from phys2real.task.settings import Area
from phys2real_tasks.env import FrankaPushEnv
from phys2real_tasks.mdp.term_cfgs import MARKER_HEIGHT, GoalCommandCfg

MOST_MARKERS = 32
"""The goal is shown as the object's outline, with at most this many edges."""


class GoalCommand(CommandTerm):
    """The pose (n, 3) that the object is to reach: x, y and yaw in the robot's base frame."""

    cfg: GoalCommandCfg
    _env: FrankaPushEnv

    def __init__(self, cfg: GoalCommandCfg, env: FrankaPushEnv) -> None:
        self._markers: VisualizationMarkers | None = None  # the base class may create them
        super().__init__(cfg, env)
        self._is_reserved = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self.metrics["position_error"] = torch.zeros(self.num_envs, device=self.device)
        self.metrics["yaw_error"] = torch.zeros(self.num_envs, device=self.device)

    @property
    def command(self) -> Tensor:
        return self._env.task.conditions.goal

    @property
    def area(self) -> Area:
        """Where goals are drawn."""
        return Area(**vars(self.cfg.ranges))

    def reserve(self, chosen: Tensor) -> None:
        """Keep the current goals of the environments in the mask (n,) through their coming reset.

        Isaac Lab resets commands after events, so an event that places the object relative to its goal must draw
        that goal itself.
        """
        self._is_reserved |= chosen

    def _resample_command(self, env_ids: Tensor) -> None:
        chosen = self._env.mask_of(env_ids)
        self._env.redraw(chosen & ~self._is_reserved, _goals, self.area)
        self._is_reserved &= ~chosen

    def _update_command(self) -> None:
        """Mark the state as stale: goals may have been redrawn, and interval events run before the observations."""
        self._env.forget_state()

    def _update_metrics(self) -> None:
        goal_metrics = self._env.read_goal_metrics()
        self.metrics["position_error"][:] = goal_metrics["Episode/position_error"]
        self.metrics["yaw_error"][:] = goal_metrics["Episode/yaw_error"]

    def marker_poses(self) -> tuple[Tensor, Tensor, Tensor]:
        """A bar along each edge of the outline at the goal: world positions (m, 3), xyzw quaternions and scales."""
        outlines = self._marked_outlines
        is_edge = (outlines.roll(-1, dims=1) != outlines).any(dim=2)  # padding repeats a corner
        corners = to_base_frame(outlines, self.command[:, None]) + self._env.scene.env_origins[:, None, :2]
        edges = (corners.roll(-1, dims=1) - corners)[is_edge]
        middles = corners[is_edge] + edges / 2
        zeros = torch.zeros_like(edges[:, 0])
        positions = torch.column_stack([middles, zeros + MARKER_HEIGHT])
        quaternions = quat_from_euler_xyz(zeros, zeros, torch.atan2(edges[:, 1], edges[:, 0]))
        scales = torch.column_stack([edges.norm(dim=1), zeros + 1.0, zeros + 1.0])
        return positions, quaternions, scales

    @cached_property
    def _marked_outlines(self) -> Tensor:
        """(n, corners, 2): each environment's outline in its object's frame, thinned to `MOST_MARKERS` corners."""
        outlines = [obj.outline[:: math.ceil(len(obj.outline) / MOST_MARKERS)] for obj in self._env.task.objects]
        return torch.as_tensor(padded(outlines), device=self.device).expand(self.num_envs, -1, -1)

    def _set_debug_vis_impl(self, debug_vis: bool) -> None:
        if debug_vis and self._markers is None:
            self._markers = VisualizationMarkers(self.cfg.markers)
        if self._markers is not None:
            self._markers.set_visibility(debug_vis)

    def _debug_vis_callback(self, event: object) -> None:
        if self._markers is not None:
            self._markers.visualize(*self.marker_poses())


def _goals(sampler: Sampler, count: int, area: Area) -> Draw:
    return {"goal": sampler.poses(count, area)}
