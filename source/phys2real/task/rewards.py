"""The reward terms: each a function of the scene and the state that gives a rate (n,).

A step's reward is the weighted sum of the terms, times `TaskSettings.reward_interval`. Their default weights are in
`term_names`.
"""

import torch
from torch import Tensor

from phys2real.geometry.poses import is_tolerated, pose_error
from phys2real.geometry.workspaces import edge_clearance
from phys2real.task.contact import Edge, edge_of, room_behind
from phys2real.task.proximity import proximity
from phys2real.task.scene import Scene
from phys2real.task.state import State, base_in_frame_of, room_around

YAW_LEVER = 0.09
"""The position error [m] that one radian counts as: the ratio of the two usual success tolerances."""


def progress(scene: Scene, state: State, yaw_lever: float = YAW_LEVER) -> Tensor:
    """How much the pose error fell in this control step, in steps of the rod."""
    previous_pose = state.truth.previous_pose
    distance, angle = pose_error(previous_pose, state.goal_from(previous_pose))
    fall = (distance - state.truth.goal_distance) + yaw_lever * (angle - state.truth.goal_angle)
    return fall / state.settings.max_step


def success(scene: Scene, state: State) -> Tensor:
    """One while the object is within the success tolerance."""
    return is_tolerated(state.truth.goal_distance, state.truth.goal_angle, state.settings.tolerances.success).float()


def nearness(scene: Scene, state: State, scale: float = 0.03, yaw_lever: float = YAW_LEVER) -> Tensor:
    """One at the goal, falling off over `scale` [m] of pose error."""
    error = state.truth.goal_distance + yaw_lever * state.truth.goal_angle
    return (-error / scale).exp()


def precision(scene: Scene, state: State) -> Tensor:
    """`nearness`, over the last millimetres."""
    return nearness(scene, state, scale=0.008)


def rod_distance(scene: Scene, state: State, slack: float = 0.02) -> Tensor:
    """How far the rod has strayed from the object, beyond `slack` [m]."""
    return (state.truth.gap - slack).clamp(min=0.0)


def object_crowding(scene: Scene, state: State, room: float = 0.04) -> Tensor:
    """How far the object is within `room` [m] of the workspace's circles, where the rod gets caught behind it.

    A goal that leaves less room than that is not held against it.
    """
    room_at_goal = room_around(scene, base_in_frame_of(state.goal))
    shortfall = room_at_goal.clamp(max=room) - state.truth.room
    return shortfall.clamp(0.0, 0.1).sum(dim=-1)


def rod_crowding(scene: Scene, state: State, room: float = 0.01) -> Tensor:
    """How far the rod is within `room` [m] of the workspace's circles."""
    inner, outer, _ = scene.workspace.unbind(-1)
    clearance = torch.minimum(state.truth.rod_reach - inner, outer - state.truth.rod_reach)
    return (room - clearance).clamp(0.0, room)


def edge_crowding(scene: Scene, state: State, room: float = 0.03) -> Tensor:
    """As `object_crowding`, in a workspace of any shape: how far the rod is short of `room` [m] behind the object."""

    def room_at(pose: Tensor) -> Tensor:
        clearance, inward = edge_of(scene, scene.centroid[:, None], pose)
        return room_behind(scene, Edge(clearance[:, 0], inward[:, 0]))

    return (room_at(state.truth.goal).clamp(max=room) - room_at(state.truth.pose)).clamp(0.0, 0.1)


def rod_edge_crowding(scene: Scene, state: State, room: float = 0.01) -> Tensor:
    """As `rod_crowding`, in a workspace of any shape."""
    rod = state.rod[:, None]
    clearance, _ = edge_clearance(rod, scene.workspace, proximity(scene.boundary, rod))
    return (room - clearance[:, 0]).clamp(0.0, room)
