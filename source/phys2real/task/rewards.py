"""The built-in reward and termination terms.

A reward term is a function of the scene and the state that gives a rate (n,). A step's reward is the weighted sum of
the terms, times `TaskSettings.reward_interval`. Terms read `state.truth`, which has no sensor noise or latency.

Task files and trained runs store these terms' names. In them, "rod" is any pusher, and "crowding" is a penalty for too
little clearance. `room` is the clearance below which the penalty begins.

To add a reward, write its function here, and give its name a weight in a preset in `task/presets.py`. The planar
engine and Isaac Lab then both use it. To try one without changing the package, name it as "module:function" under
`[rewards]` in a task file.
"""

import torch
from torch import Tensor

from phys2real.geometry.poses import is_tolerated, pose_error
from phys2real.geometry.workspaces import edge_clearance
from phys2real.task.contact import Edge, edge_of, room_behind
from phys2real.task.proximity import obstacle_proximity, proximity
from phys2real.task.scene import Scene
from phys2real.task.state import State, base_in_frame_of, room_around

YAW_LEVER = 0.09
"""The position error that one radian of yaw error counts as: the ratio of the two default success tolerances [m]."""


def progress(scene: Scene, state: State, yaw_lever: float = YAW_LEVER) -> Tensor:
    """The decrease in pose error during this control step, in units of the pusher's step.

    Args:
        scene: The environments' geometry.
        state: The state after the step.
        yaw_lever: The position error that one radian counts as [m].
    """
    previous_pose = state.truth.previous_pose
    distance, angle = pose_error(previous_pose, state.goal_from(previous_pose))
    fall = (distance - state.truth.goal_distance) + yaw_lever * (angle - state.truth.goal_angle)
    return fall / state.settings.max_step


def success(scene: Scene, state: State) -> Tensor:
    """One while the object is within the success tolerance, and zero otherwise."""
    return is_tolerated(state.truth.goal_distance, state.truth.goal_angle, state.settings.tolerances.success).float()


def nearness(scene: Scene, state: State, scale: float = 0.03, yaw_lever: float = YAW_LEVER) -> Tensor:
    """One at the goal, decaying exponentially with the pose error.

    Args:
        scene: The environments' geometry.
        state: The state after the step.
        scale: The pose error at which the reward is 1/e [m].
        yaw_lever: The position error that one radian counts as [m].
    """
    error = state.truth.goal_distance + yaw_lever * state.truth.goal_angle
    return (-error / scale).exp()


def precision(scene: Scene, state: State) -> Tensor:
    """`nearness` with a scale of 8 mm, which rewards the last millimetres."""
    return nearness(scene, state, scale=0.008)


def rod_distance(scene: Scene, state: State, slack: float = 0.02) -> Tensor:
    """How far the pusher has strayed from the object [m].

    Args:
        scene: The environments' geometry.
        state: The state after the step.
        slack: The gap that costs nothing [m].
    """
    return (state.truth.gap - slack).clamp(min=0.0)


def object_crowding(scene: Scene, state: State, room: float = 0.04) -> Tensor:
    """How far the object intrudes into a margin along the workspace's circles, where the pusher gets trapped [m].

    Args:
        scene: The environments' geometry.
        state: The state after the step.
        room: The margin's width [m]. It shrinks to the object's clearance at the goal, if that is less.
    """
    room_at_goal = room_around(scene, base_in_frame_of(state.goal))
    shortfall = room_at_goal.clamp(max=room) - state.truth.room
    return shortfall.clamp(0.0, 0.1).sum(dim=-1)


def rod_crowding(scene: Scene, state: State, room: float = 0.01) -> Tensor:
    """How far the pusher intrudes into a margin along the workspace's circles [m].

    Args:
        scene: The environments' geometry.
        state: The state after the step.
        room: The margin's width [m].
    """
    inner, outer, _ = scene.workspace.unbind(-1)
    clearance = torch.minimum(state.truth.rod_reach - inner, outer - state.truth.rod_reach)
    return (room - clearance).clamp(0.0, room)


def edge_crowding(scene: Scene, state: State, room: float = 0.03) -> Tensor:
    """`object_crowding` for a workspace of any shape: how much room the pusher lacks to pass behind the object [m].

    Args:
        scene: The environments' geometry.
        state: The state after the step.
        room: The spare room that costs nothing [m]. It shrinks to the room at the goal, if that is less.
    """

    def room_at(pose: Tensor) -> Tensor:
        clearance, inward = edge_of(scene, scene.centroid[:, None], pose)
        return room_behind(scene, Edge(clearance[:, 0], inward[:, 0]))

    return (room_at(state.truth.goal).clamp(max=room) - room_at(state.truth.pose)).clamp(0.0, 0.1)


def rod_edge_crowding(scene: Scene, state: State, room: float = 0.01) -> Tensor:
    """`rod_crowding` for a workspace of any shape [m].

    Args:
        scene: The environments' geometry.
        state: The state after the step.
        room: The margin's width [m].
    """
    rod = state.rod[:, None]
    clearance, _ = edge_clearance(rod, scene.workspace, proximity(scene.boundary, rod))
    return (room - clearance[:, 0]).clamp(0.0, room)


def _rod_obstacle_gap(scene: Scene, state: State) -> Tensor:
    """The distance (n,) from the pusher's surface to the nearest obstacle [m]."""
    return obstacle_proximity(scene.obstacles, state.truth.rod[:, None]).distance[:, 0] - scene.pusher_radius


def touched(scene: Scene, state: State) -> Tensor:
    """Termination term: whether (n,) the object's convex hull or the pusher touches an obstacle."""
    return torch.minimum(state.truth.gaps.least, _rod_obstacle_gap(scene, state)) <= 0


def touch(scene: Scene, state: State) -> Tensor:
    """One if the object or the pusher touches an obstacle, and zero otherwise."""
    return touched(scene, state).float()


def obstacle_crowding(scene: Scene, state: State, room: float = 0.02) -> Tensor:
    """The square of the share by which the object's clearance from obstacles falls short of a margin.

    Args:
        scene: The environments' geometry.
        state: The state after the step.
        room: The margin's width [m].
    """
    return (1.0 - state.truth.gaps.least / room).clamp(0.0, 1.0).square()


def rod_obstacle_crowding(scene: Scene, state: State, room: float = 0.008) -> Tensor:
    """How far the pusher intrudes into a margin around the obstacles [m].

    Args:
        scene: The environments' geometry.
        state: The state after the step.
        room: The margin's width [m].
    """
    return (room - _rod_obstacle_gap(scene, state)).clamp(0.0, room)
