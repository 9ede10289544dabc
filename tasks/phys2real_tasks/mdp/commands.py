"""The goal, as a command term."""

import math
from functools import cached_property
from typing import Any

import isaaclab.sim as sim_utils
import torch
from isaaclab.managers import CommandTerm, CommandTermCfg
from isaaclab.markers import VisualizationMarkers, VisualizationMarkersCfg
from isaaclab.utils import configclass
from isaaclab.utils.math import quat_from_euler_xyz
from torch import Tensor

from phys2real.geometry.outlines import padded
from phys2real.geometry.poses import to_base_frame
from phys2real.task.areas import Area
from phys2real_tasks.env import PushEnv

MOST_MARKERS = 32
"""The goal is shown as the object's outline, in at most this many strokes."""
_MARKER_HEIGHT = 0.002


class GoalCommand(CommandTerm):
    """The pose (n, 3) that the object is to reach: x, y and yaw in the robot's base frame."""

    cfg: "GoalCommandCfg"
    _env: PushEnv

    def __init__(self, cfg: "GoalCommandCfg", env: PushEnv) -> None:
        super().__init__(cfg, env)
        self._is_reserved = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self.metrics["position_error"] = torch.zeros(self.num_envs, device=self.device)
        self.metrics["yaw_error"] = torch.zeros(self.num_envs, device=self.device)

    @property
    def command(self) -> Tensor:
        return self._env.task.conditions.goal

    def draw(self, env_ids: Tensor) -> Tensor:
        """Goals (len(env_ids), 3) for these environments, from the configured ranges."""
        return self._env.task.sampler.at(env_ids).poses(len(env_ids), Area(**vars(self.cfg.ranges)))

    def reserve(self, env_ids: Tensor) -> None:
        """Keep these environments' goals through their coming reset.

        Isaac Lab resets commands after events. An event that places the object by its goal draws that goal itself.
        """
        self._is_reserved[env_ids] = True

    def _resample_command(self, env_ids: Tensor) -> None:
        drawn = self.draw(env_ids)
        goal = torch.where(self._is_reserved[env_ids, None], self.command[env_ids], drawn)
        self._env.assign(env_ids, {"goal": goal})
        self._is_reserved[env_ids] = False

    def _update_command(self) -> None:
        """Goals may have been redrawn, and interval events come next, so the observations need a fresh state."""
        self._env.forget_state()

    def _update_metrics(self) -> None:
        truth = self._env.state.truth
        self.metrics["position_error"][:] = truth.goal_distance
        self.metrics["yaw_error"][:] = truth.goal_angle

    def marker_poses(self) -> tuple[Tensor, Tensor, Tensor]:
        """A bar along each edge of the outline at the goal: world positions (m, 3), xyzw quaternions and scales."""
        outlines = self._marked_outlines
        is_edge = (outlines.roll(-1, dims=1) != outlines).any(dim=2)  # padding repeats a corner
        corners = to_base_frame(outlines, self.command[:, None]) + self._env.scene.env_origins[:, None, :2]
        edges = (corners.roll(-1, dims=1) - corners)[is_edge]
        middles = corners[is_edge] + edges / 2
        zeros = torch.zeros_like(edges[:, 0])
        positions = torch.column_stack([middles, zeros + _MARKER_HEIGHT])
        quaternions = quat_from_euler_xyz(zeros, zeros, torch.atan2(edges[:, 1], edges[:, 0]))
        scales = torch.column_stack([edges.norm(dim=1), zeros + 1.0, zeros + 1.0])
        return positions, quaternions, scales

    @cached_property
    def _marked_outlines(self) -> Tensor:
        """(n, corners, 2): each environment's outline in its object's frame, thinned to `MOST_MARKERS` corners."""
        outlines = [obj.outline[:: math.ceil(len(obj.outline) / MOST_MARKERS)] for obj in self._env.task.objects]
        return torch.as_tensor(padded(outlines), device=self.device).expand(self.num_envs, -1, -1)

    def _set_debug_vis_impl(self, debug_vis: bool) -> None:
        if debug_vis and not hasattr(self, "_markers"):
            self._markers = VisualizationMarkers(self.cfg.markers)
        if hasattr(self, "_markers"):
            self._markers.set_visibility(debug_vis)

    def _debug_vis_callback(self, event: object) -> None:
        self._markers.visualize(*self.marker_poses())


@configclass
class GoalRangesCfg:
    """Uniform ranges [m, rad]. One that is None spans the workspace, less `env.task.goal_margin`."""

    reach: tuple[float, float] | None = None
    """The distance from the robot's base."""
    bearing: tuple[float, float] | None = None
    """The angle about the base, from +x towards +y."""
    yaw: tuple[float, float] = Area().yaw


@configclass
class GoalCommandCfg(CommandTermCfg):
    class_type: Any = GoalCommand
    resampling_time_range: tuple[float, float] = (1e9, 1e9)
    """By default a goal lasts for its whole episode."""
    debug_vis: bool = True
    ranges: GoalRangesCfg = GoalRangesCfg()
    markers: VisualizationMarkersCfg = VisualizationMarkersCfg(
        prim_path="/Visuals/Command/goal",
        markers={
            "edge": sim_utils.CuboidCfg(
                size=(1.0, 0.004, 2 * _MARKER_HEIGHT),
                visual_material=sim_utils.PreviewSurfaceCfg(diffuse_color=(0.0, 0.62, 0.45)),
            )
        },
    )
    """Isaac Lab's own frame markers would be downloaded."""
