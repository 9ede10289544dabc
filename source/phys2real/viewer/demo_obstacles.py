"""The demo's controls for obstacles: add a block, and drag, turn or resize it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import viser

from phys2real.core.errors import InputError
from phys2real.geometry.poses import to_base_frame
from phys2real.task.surroundings import USUAL_HEIGHT, Obstacle
from phys2real.viewer import appearance
from phys2real.viewer.scene_view import pose_of, put_at
from phys2real.viewer.side_panel import Inputs, add_slider

MOST_BLOCKS = 8
_TITLES = [f"Obstacle {number}" for number in range(1, MOST_BLOCKS + 1)]
_FIRST_SIZE = (0.12, 0.04)
_PLACES = [(x, y) for y in (0.0, 0.1, -0.1, 0.3, -0.3, 0.45, -0.45) for x in (0.5, 0.66, 0.36)]
"""The positions that are tried for a new block, in order [m]."""
_LABEL_LIFT = 0.03
"""A block's number is this far above it, clear of its handle [m]."""
_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])

type Block = tuple[float, ...]
"""A rectangular obstacle: its x and y [m], its yaw [°], and its length and width [m]."""
type Queued = Callable[[Callable[[], object]], Callable[[Any], None]]


class ObstacleEditor:
    """The sliders, drag handles and labels of the demo's obstacles.

    The sliders change the block that was added, dragged or picked last, which is outlined in the scene. Each block is
    labelled with the number that error messages use for it.

    Args:
        server: The server that shows the page.
        place: Puts these obstacles on the table, or raises `InputError` if it cannot.
        say: Shows lines of text to the user.
        queued: Turns a function into a control's callback, which queues it for the page's own thread.
    """

    def __init__(
        self,
        server: viser.ViserServer,
        place: Callable[[list[Obstacle]], None],
        say: Callable[..., None],
        queued: Queued,
    ) -> None:
        self._server = server
        self._place = place
        self._say = say
        self._queued = queued
        self._blocks: list[Block] = []
        self._handles: list[viser.TransformControlsHandle] = []
        self._labels: list[viser.LabelHandle] = []
        self._outline = server.scene.add_line_segments(
            "/edited", np.zeros((4, 2, 3)), appearance.EDITED, thickness=0.005
        )
        self._chosen = 0
        gui = server.gui
        with gui.add_folder("Obstacles"):
            gui.add_button("Add an obstacle").on_click(queued(self._add))
            self._list = gui.add_dropdown("Editing", _TITLES[:1])
            self._sliders = [
                add_slider(gui, "Block x [m]", 0.2, 0.85, 0.01, decimals=3),
                add_slider(gui, "Block y [m]", -0.6, 0.6, 0.01, decimals=3),
                add_slider(gui, "Block yaw [°]", -180.0, 180.0, 1.0, decimals=2),
                add_slider(gui, "Length [m]", 0.02, 0.6, 0.01, decimals=3),
                add_slider(gui, "Width [m]", 0.02, 0.3, 0.01, decimals=3),
            ]
            self._remove = gui.add_button("Remove it")
        self._remove.on_click(queued(self._remove_chosen))
        self._inputs = Inputs(*self._sliders)
        self._choice = Inputs(self._list)
        self._show()

    def follow_controls(self) -> None:
        """Apply the sliders to the chosen block, or choose the block that the user has picked from the list."""
        if (block := self._inputs.entered()) is not None:
            self._move(self._chosen, block)
        if (picked := self._choice.entered()) and picked[0] in _TITLES[: len(self._blocks)]:
            self._chosen = _TITLES.index(picked[0])
            self._show()
        self._show_on_controls()

    def _add(self) -> None:
        if len(self._blocks) == MOST_BLOCKS:
            raise InputError(f"The demo takes {MOST_BLOCKS} obstacles. Remove one first.")
        for place in _PLACES:
            if all(math.dist(place, block[:2]) > 0.05 for block in self._blocks):
                try:
                    return self._change([*self._blocks, (*place, 0.0, *_FIRST_SIZE)], len(self._blocks))
                except InputError:
                    continue
        raise InputError("There is no room for another obstacle. Move the goal, or remove one.")

    def _remove_chosen(self) -> None:
        self._change([block for index, block in enumerate(self._blocks) if index != self._chosen], 0)

    def _follow_handle(self, index: int) -> None:
        if index < len(self._blocks):
            x, y, yaw = pose_of(self._handles[index])
            block = round(x, 3), round(y, 3), round(math.degrees(yaw), 1), *self._blocks[index][3:]
            self._move(index, block)

    def _move(self, index: int, wanted: Sequence[float]) -> None:
        if index < len(self._blocks) and math.isfinite(sum(wanted)):
            limits = zip(wanted, self._sliders, strict=True)
            block = tuple(float(np.clip(value, slider.min, slider.max)) for value, slider in limits)
            self._change([*self._blocks[:index], block, *self._blocks[index + 1 :]], index)
            self._say(
                *(
                    f"{slider.label} must be from {slider.min:g} to {slider.max:g}, so it was set to {used:g}."
                    for slider, asked, used in zip(self._sliders, wanted, block, strict=True)
                    if used != asked
                )
            )

    def _change(self, blocks: list[Block], chosen: int) -> None:
        """Replace the blocks. If `place` refuses them, the controls go back to their old values."""
        try:
            self._place(list(map(_obstacle, blocks)))
            if chosen != self._chosen or len(blocks) != len(self._blocks):
                self._inputs.entered()  # what was entered while the route was planned was meant for another block
            self._blocks = blocks
            self._chosen = chosen
        finally:
            self._show()

    def _show(self) -> None:
        while len(self._handles) > len(self._blocks):
            self._handles.pop().remove()
            self._labels.pop().remove()
        while len(self._handles) < len(self._blocks):
            self._add_handle(len(self._handles))
        for handle, label, (x, y, degrees, *_) in zip(self._handles, self._labels, self._blocks, strict=True):
            put_at(handle, (x, y, math.radians(degrees)), USUAL_HEIGHT)
            label.position = (x, y, USUAL_HEIGHT + _LABEL_LIFT)
        for part in (self._list, *self._sliders, self._remove, self._outline):
            part.visible = bool(self._blocks)
        if self._blocks:
            corners = _obstacle(self._blocks[self._chosen]).polygon
            self._outline.points = appearance.line_segments(np.array([*corners, corners[0]]), USUAL_HEIGHT).astype(
                np.float32
            )
            if len(self._list.options) != len(self._blocks):
                self._list.options = _TITLES[: len(self._blocks)]
                self._choice.entered()  # viser changes the value if it is no longer listed
        self._show_on_controls()

    def _show_on_controls(self) -> None:
        if self._blocks:
            self._choice.show(_TITLES[self._chosen])
            self._inputs.show(*self._blocks[self._chosen])

    def _add_handle(self, index: int) -> None:
        handle = self._server.scene.add_transform_controls(
            f"/block{index}", scale=0.09, active_axes=(True, True, False), depth_test=False
        )
        handle.on_drag_end(self._queued(lambda: self._follow_handle(index)))
        self._handles.append(handle)
        label = self._server.scene.add_label(
            f"/number{index}", str(index + 1), font_screen_scale=1.5, anchor="bottom-center"
        )
        self._labels.append(label)


def _obstacle(block: Block) -> Obstacle:
    """The block as an obstacle. Its corners are rounded to 0.1 mm, so that a task file gives them exactly."""
    x, y, degrees, *size = block
    corners = to_base_frame(_SQUARE * size, np.array([x, y, math.radians(degrees)]))
    return Obstacle(polygon=corners.round(4).tolist(), height=USUAL_HEIGHT)
