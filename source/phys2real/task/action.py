"""What an action means: the rod's next move (n, 2), in steps, in the object's frame or in the contact frame."""

from torch import Tensor

from phys2real.geometry.arrays import columns
from phys2real.geometry.poses import length, limit_length, rotate
from phys2real.geometry.workspaces import kept_in_polygon, limited_target, slid_off, stopped_short
from phys2real.task.proximity import obstacle_proximity
from phys2real.task.scene import Scene
from phys2real.task.settings import CorridorTask
from phys2real.task.state import State

ACTION_SIZE = 2
ACTION_MIRROR_SIGNS = (-1, 1)
"""The sign that each part of an action in the object's frame takes when the scene is reflected."""
FULL_PUSH_ERROR = 0.03
"""Nearer the goal than this [m], a push in the contact frame is made shallower in proportion."""
LEAST_PUSH_SHARE = 0.1
_LARGEST_ACTION = 1e6  # its square must fit in a float32


def action_to_target(action: Tensor, scene: Scene, state: State) -> Tensor:
    """The target (n, 2) in the robot's base frame. The move is cut to one step, and kept in the workspace."""
    settings = state.settings
    action = columns(*action.unbind(dim=-1)).clamp(-_LARGEST_ACTION, _LARGEST_ACTION)
    if settings.frame == "contact":
        move = rotate(_contact_move(action, scene, state), state.pose[:, 2])
    else:
        move = rotate(settings.max_step * action, state.frame.object_pose[:, 2])
    if not isinstance(settings, CorridorTask):
        return _within_workspace(move, scene, state)
    wanted = slid_off(state.rod + move, scene.obstacles, scene.pusher_radius, obstacle_proximity)
    target = _within_workspace(wanted - state.rod, scene, state)
    return stopped_short(state.rod, target, scene.obstacles, scene.pusher_radius, obstacle_proximity)


def _within_workspace(move: Tensor, scene: Scene, state: State) -> Tensor:
    settings = state.settings
    target = limited_target(state.rod, move, scene.workspace, settings.max_step)
    if settings.frame == "contact" or settings.workspace.polygon:
        return kept_in_polygon(state.rod, target, scene.boundary, settings.max_step)
    return target


def target_to_action(target: Tensor, state: State) -> Tensor:
    """The action that `action_to_target` turns into `target`, where actions are in the object's frame."""
    return rotate(target - state.rod, -state.frame.object_pose[:, 2]) / state.settings.max_step


def _contact_move(action: Tensor, scene: Scene, state: State) -> Tensor:
    """The move (n, 2) in the object's frame [m].

    The part of it that goes beyond the gap, into the object, shrinks with the error that is left. So the same action,
    and the same noise in training, serve for the last millimetres, while the rod still travels at full speed.
    """
    outward, sideways = (state.settings.max_step * limit_length(action, 1.0)).unbind(dim=-1)
    error = length(state.contact.centroid_way) + scene.gyration_radius * state.goal_angle
    share = (error / FULL_PUSH_ERROR).clamp(LEAST_PUSH_SHARE, 1.0)
    depth = (-outward - state.gap.clamp(min=0.0)).clamp(min=0.0)
    outward = outward + (1.0 - share) * depth
    return outward[:, None] * state.contact.normal + sideways[:, None] * state.contact.tangent
