"""A picture of one table from above, with the robot below it."""

import numpy as np
import PIL.Image
import PIL.ImageDraw
from numpy.typing import ArrayLike, NDArray

from phys2real.geometry.poses import to_base_frame
from phys2real.sim.environment import PushTask
from phys2real.task.state import State

type Image = NDArray[np.uint8]

WIDTH = 640
HEIGHT = 384
_OVERSAMPLING = 2
_BORDER = 0.03
_COM_RADIUS = 0.006


def draw_table(task: PushTask, state: State, table: int) -> Image:
    """A picture (height, width, 3) of the object with its centre of mass, the goal in green and the rod in orange."""
    workspace = np.array(task.settings.workspace.outline())
    lower = workspace.min(axis=0) - _BORDER
    upper = workspace.max(axis=0) + _BORDER
    size = _OVERSAMPLING * np.array([WIDTH, HEIGHT])
    pixels_per_metre = min(size / (upper - lower)[::-1])

    def pixels(points: ArrayLike) -> list[float]:
        """The robot's x runs up the picture, and its y to the left."""
        from_middle = np.subtract(points, (lower + upper) / 2)
        return (size / 2 - pixels_per_metre * from_middle[..., ::-1]).ravel().tolist()

    truth = state.truth
    pose = truth.pose[table].numpy()
    com = to_base_frame(truth.conditions.com[table].numpy(), pose)
    picture = PIL.Image.new("RGB", size.tolist(), "white")
    canvas = PIL.ImageDraw.Draw(picture)
    canvas.polygon(pixels(workspace), fill="#f4f5f6", outline="#cccccc", width=2)
    canvas.polygon(pixels(to_base_frame(task.obj.outline, truth.goal[table].numpy())), "#d5ece6", "#009e73", width=3)
    canvas.polygon(pixels(to_base_frame(task.obj.outline, pose)), "#e9d8c0", "#555555", width=3)
    canvas.circle(pixels(com), _COM_RADIUS * pixels_per_metre, fill="black")
    rod_radius = max(task.settings.pusher.radius * pixels_per_metre, _OVERSAMPLING)
    canvas.circle(pixels(truth.rod[table].numpy()), rod_radius, fill="#d55e00")
    return np.array(picture.reduce(_OVERSAMPLING))
