"""From a policy's action to the pusher's next target.

An action (n, 2) is the pusher's next move, in units of `TaskSettings.max_step`. The preset names the function that
interprets it: `object_frame_move` or `contact_frame_move`.
"""

from collections.abc import Callable

from torch import Tensor

from phys2real.geometry.arrays import columns
from phys2real.geometry.obstacles import slid_off, stopped_short
from phys2real.geometry.poses import length, limit_length, rotate
from phys2real.geometry.workspaces import kept_in_polygon, limited_target
from phys2real.task.proximity import obstacle_proximity
from phys2real.task.scene import Scene
from phys2real.task.state import State

ACTION_SIZE = 2
ACTION_MIRROR_SIGNS = (-1, 1)
"""The sign that each component of an action in the object's frame takes when the scene is reflected."""
_LARGEST_ACTION = 1e6  # its square must fit in a float32


def object_frame_move(action: Tensor, scene: Scene, state: State) -> Tensor:
    """Interpret an action as a move in the object's frame.

    Args:
        action: The action (n, 2).
        scene: The environments' geometry.
        state: The present control step.

    Returns:
        The move (n, 2) in the base frame [m].
    """
    return rotate(state.settings.max_step * action, state.frame.object_pose[:, 2])


def contact_frame_move(
    action: Tensor, scene: Scene, state: State, full_push_error: float = 0.03, least_push_share: float = 0.1
) -> Tensor:
    """Interpret an action as a move along the contact's outward normal and its tangent.

    The part of the move that goes into the object shrinks with the remaining pose error. The same actions and the same
    exploration noise therefore work for the last millimetres, while the pusher still travels at full speed in the open.

    Args:
        action: The action (n, 2).
        scene: The environments' geometry.
        state: The present control step.
        full_push_error: Below this pose error, the push shrinks in proportion [m].
        least_push_share: The push never shrinks below this share of its depth.

    Returns:
        The move (n, 2) in the base frame [m].
    """
    outward, sideways = (state.settings.max_step * limit_length(action, 1.0)).unbind(dim=-1)
    error = length(state.contact.centroid_way) + scene.gyration_radius * state.goal_angle
    share = (error / full_push_error).clamp(least_push_share, 1.0)
    depth = (-outward - state.gap.clamp(min=0.0)).clamp(min=0.0)
    outward = outward + (1.0 - share) * depth
    in_object = outward[:, None] * state.contact.normal + sideways[:, None] * state.contact.tangent
    return rotate(in_object, state.pose[:, 2])


_MOVES: dict[str, Callable[[Tensor, Scene, State], Tensor]] = {
    "object_frame_move": object_frame_move,
    "contact_frame_move": contact_frame_move,
}


def action_to_target(action: Tensor, scene: Scene, state: State) -> Tensor:
    """Turn an action into a target that is at most one step away, in the workspace, and off the task's obstacles.

    Args:
        action: The action (n, 2).
        scene: The environments' geometry.
        state: The present control step.

    Returns:
        The pusher's target (n, 2) in the base frame [m].
    """
    action = columns(*action.unbind(dim=-1)).clamp(-_LARGEST_ACTION, _LARGEST_ACTION)
    move = _MOVES[state.settings.preset.action](action, scene, state)
    if state.settings.corridors is None:
        return _within_workspace(move, scene, state)
    wanted = slid_off(state.rod + move, scene.obstacles, scene.pusher_radius, obstacle_proximity)
    target = _within_workspace(wanted - state.rod, scene, state)
    return stopped_short(state.rod, target, scene.obstacles, scene.pusher_radius, obstacle_proximity)


def _within_workspace(move: Tensor, scene: Scene, state: State) -> Tensor:
    settings = state.settings
    target = limited_target(state.rod, move, scene.workspace, settings.max_step)
    if settings.preset.sees_polygon_workspace or settings.workspace.polygon:
        return kept_in_polygon(state.rod, target, scene.boundary, settings.max_step)
    return target


def target_to_action(target: Tensor, state: State) -> Tensor:
    """Return the action (n, 2) that `object_frame_move` turns into a move to `target` (n, 2), in the base frame [m]."""
    return rotate(target - state.rod, -state.frame.object_pose[:, 2]) / state.settings.max_step
