"""The config of the goal's command term."""

from typing import Any

import isaaclab.sim as sim_utils
from isaaclab.managers import CommandTermCfg
from isaaclab.markers import VisualizationMarkersCfg
from isaaclab.utils import configclass

from phys2real.task.settings import Area

MARKER_HEIGHT = 0.002
"""How far above the table the middle of the goal's marker is [m]."""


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
    class_type: Any = "{DIR}.commands:GoalCommand"
    resampling_time_range: tuple[float, float] = (1e9, 1e9)
    """By default a goal lasts for its whole episode."""
    debug_vis: bool = True
    ranges: GoalRangesCfg = GoalRangesCfg()
    markers: VisualizationMarkersCfg = VisualizationMarkersCfg(
        prim_path="/Visuals/Command/goal",
        markers={
            "edge": sim_utils.CuboidCfg(
                size=(1.0, 0.004, 2 * MARKER_HEIGHT),
                visual_material=sim_utils.PreviewSurfaceCfg(diffuse_color=(0.0, 0.62, 0.45)),
            )
        },
    )
    """Isaac Lab's own frame markers would be downloaded."""
