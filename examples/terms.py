"""A reward and an observation of one's own."""

from torch import Tensor

from phys2real import Scene, State, mirrored


def spinning(scene: Scene, state: State) -> Tensor:
    """How far the object turned in this control step [rad], for small turns."""
    return (state.truth.pose[:, 2] - state.truth.previous_pose[:, 2]).sin().abs()


@mirrored(-1, 1)
def goal_from_rod(scene: Scene, state: State, unit: float = 0.2) -> Tensor:
    """The way from the pusher to the goal, in the object's frame."""
    return (state.goal_in_object - state.rod_in_object) / unit
