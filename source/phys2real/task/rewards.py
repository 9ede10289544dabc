"""The reward terms: each a function of the scene and the state that gives a rate (n,).

A step's reward is the weighted sum of the terms, times `TaskSettings.reward_interval`. Their default weights are in
`term_names.DEFAULT_REWARDS`.
"""

import torch
from torch import Tensor

from phys2real.geometry.poses import pose_error, within
from phys2real.task.scene import Scene
from phys2real.task.state import Placement, State

YAW_LEVER = 0.09
"""The position error [m] that one radian counts as: the ratio of the two usual success tolerances."""


def _error(pose: Tensor, goal: Tensor, yaw_lever: float) -> Tensor:
    distance, angle = pose_error(pose, goal)
    return distance + yaw_lever * angle


def progress(scene: Scene, state: State, yaw_lever: float = YAW_LEVER) -> Tensor:
    """How much the pose error fell in this control step, in steps of the rod."""
    before = _error(state.truth.previous_pose, state.goal, yaw_lever)
    after = _error(state.truth.pose, state.goal, yaw_lever)
    return (before - after) / state.settings.max_step


def success(scene: Scene, state: State) -> Tensor:
    """One while the object is within the success tolerance."""
    return within(state.truth.pose, state.goal, state.settings.tolerances.success).float()


def nearness(scene: Scene, state: State, scale: float = 0.03, yaw_lever: float = YAW_LEVER) -> Tensor:
    """One at the goal, falling off over `scale` [m] of pose error."""
    error = state.truth.goal_distance + yaw_lever * state.truth.turn.abs()
    return (-error / scale).exp()


def rod_distance(scene: Scene, state: State, slack: float = 0.02) -> Tensor:
    """How far the rod has strayed from the object, beyond `slack` [m]."""
    return (state.truth.gap - slack).clamp(min=0.0)


def object_crowding(scene: Scene, state: State, room: float = 0.04) -> Tensor:
    """How far the object is within `room` [m] of the workspace's circles, where the rod gets caught behind it.

    A goal that leaves less room than that is not held against it.
    """
    at_goal = Placement(scene, state.goal, state.rod, state.goal)
    shortfall = at_goal.room.clamp(max=room) - state.truth.room
    return shortfall.clamp(0.0, 0.1).sum(dim=-1)


def rod_crowding(scene: Scene, state: State, room: float = 0.01) -> Tensor:
    """How far the rod is within `room` [m] of the workspace's circles."""
    inner, outer, _ = scene.workspace.unbind(-1)
    clearance = torch.minimum(state.truth.rod_reach - inner, outer - state.truth.rod_reach)
    return (room - clearance).clamp(0.0, room)
