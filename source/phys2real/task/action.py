"""What an action means: the rod's next move (n, 2) in the object's frame, in steps."""

from torch import Tensor

from phys2real.geometry.arrays import columns
from phys2real.geometry.poses import rotate
from phys2real.geometry.workspaces import limited_target
from phys2real.task.scene import Scene
from phys2real.task.state import State

ACTION_SIZE = 2
ACTION_MIRROR_SIGNS = (-1, 1)
"""The sign that each part of an action takes when the scene is reflected."""
_LARGEST_ACTION = 1e6  # its square must fit in a float32


def action_to_target(action: Tensor, scene: Scene, state: State) -> Tensor:
    """The target (n, 2) in the robot's base frame. The move is cut to one step, and kept in the workspace."""
    max_step = state.settings.max_step
    action = columns(*action.unbind(dim=-1)).clamp(-_LARGEST_ACTION, _LARGEST_ACTION)
    move = rotate(max_step * action, state.frame.object_pose[:, 2])
    return limited_target(state.rod, move, scene.workspace, max_step)


def target_to_action(target: Tensor, state: State) -> Tensor:
    """The action that `action_to_target` turns into `target`."""
    return rotate(target - state.rod, -state.frame.object_pose[:, 2]) / state.settings.max_step
