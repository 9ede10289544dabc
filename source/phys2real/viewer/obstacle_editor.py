"""The demo's controls for obstacles: add a block, drag, turn and resize it, and copy the result into a task file."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import viser

from phys2real.errors import InputError
from phys2real.geometry.poses import to_base_frame
from phys2real.task.obstacles import USUAL_HEIGHT, Obstacle

MOST_BLOCKS = 8
_FIRST_SIZE = (0.12, 0.04)
_PLACES = [(x, y) for y in (0.0, 0.1, -0.1, 0.3, -0.3, 0.45, -0.45) for x in (0.5, 0.66, 0.36)]
"""Where a new block is tried, in turn."""
_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])

type Block = tuple[float, ...]
"""Its x and y [m], its yaw [rad], and its length and width [m]."""
type Queued = Callable[[Callable[[], object]], Callable[[Any], None]]


class ObstacleEditor:
    """`place` puts obstacles on the table, or raises `InputError`. `queued` makes a control's callback of some work.

    The sliders change the block that was added or dragged last.
    """

    def __init__(self, server: viser.ViserServer, place: Callable[[list[Obstacle]], None], queued: Queued) -> None:
        self._server = server
        self._place = place
        self._queued = queued
        self._blocks: list[Block] = []
        self._handles: list[viser.TransformControlsHandle] = []
        self._chosen = 0
        gui = server.gui
        with gui.add_folder("Obstacles"):
            gui.add_button("Add an obstacle").on_click(queued(self._add))
            self._sliders = [
                gui.add_slider("Block x [m]", 0.2, 0.85, 0.01, 0.5),
                gui.add_slider("Block y [m]", -0.6, 0.6, 0.01, 0.0),
                gui.add_slider("Block yaw [°]", -180.0, 180.0, 1.0, 0.0),
                gui.add_slider("Length [m]", 0.02, 0.6, 0.01, _FIRST_SIZE[0]),
                gui.add_slider("Width [m]", 0.02, 0.3, 0.01, _FIRST_SIZE[1]),
            ]
            self._remove = gui.add_button("Remove it")
            self._text = gui.add_text("Task file", "", multiline=True)
        self._remove.on_click(queued(self._remove_chosen))
        for slider in self._sliders:
            slider.on_update(queued(self._follow_sliders))
        self._show()

    def clear(self) -> None:
        """Forget the blocks, as on a new table."""
        self._blocks = []
        self._show()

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

    def _follow_sliders(self) -> None:
        x, y, degrees, *size = (float(np.clip(each.value, each.min, each.max)) for each in self._sliders)
        self._move(self._chosen, (x, y, math.radians(degrees), *size))

    def _follow_handle(self, index: int) -> None:
        if index < len(self._blocks):
            w, _, _, z = self._handles[index].wxyz
            x, y, _ = np.clip(self._handles[index].position, -1.0, 1.0).tolist()
            self._move(index, (x, y, 2 * math.atan2(z, w), *self._blocks[index][3:]))

    def _move(self, index: int, block: Block) -> None:
        if index < len(self._blocks) and math.isfinite(sum(block)) and block != self._blocks[index]:
            self._change([*self._blocks[:index], block, *self._blocks[index + 1 :]], index)

    def _change(self, blocks: list[Block], chosen: int) -> None:
        """If they are refused, the controls go back to where they were."""
        before = self._slider_values()
        is_same_block = chosen == self._chosen and len(blocks) == len(self._blocks)
        try:
            self._place(list(map(_obstacle, blocks)))
            self._blocks = blocks
            self._chosen = chosen
        finally:
            # Planning takes a while. A slider that the user moved meanwhile has its own change queued.
            is_being_moved = is_same_block and self._slider_values() != before
            if self._blocks and not is_being_moved:
                self._show_on_sliders(self._blocks[self._chosen])
            self._show()

    def _slider_values(self) -> list[float]:
        return [slider.value for slider in self._sliders]

    def _show_on_sliders(self, block: Block) -> None:
        x, y, yaw, *size = block
        degrees = math.degrees(math.remainder(yaw, math.tau))
        for slider, value in zip(self._sliders, (x, y, degrees, *size), strict=True):
            slider.value = round(value, 2)

    def _show(self) -> None:
        while len(self._handles) > len(self._blocks):
            self._handles.pop().remove()
        while len(self._handles) < len(self._blocks):
            self._add_handle(len(self._handles))
        for handle, (x, y, yaw, *_) in zip(self._handles, self._blocks, strict=True):
            handle.position = (x, y, USUAL_HEIGHT)
            handle.wxyz = (math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2))
        for control in (*self._sliders, self._remove, self._text):
            control.visible = bool(self._blocks)
        self._text.value = "\n".join(
            f"[[obstacles]]\npolygon = {np.round(each.polygon, 3).tolist()}\nheight = {each.height}"
            for each in map(_obstacle, self._blocks)
        )

    def _add_handle(self, index: int) -> None:
        handle = self._server.scene.add_transform_controls(
            f"/block{index}", scale=0.09, active_axes=(True, True, False), depth_test=False
        )
        handle.on_drag_end(self._queued(lambda: self._follow_handle(index)))
        self._handles.append(handle)


def _obstacle(block: Block) -> Obstacle:
    return Obstacle(polygon=to_base_frame(_SQUARE * block[3:], np.array(block[:3])).tolist(), height=USUAL_HEIGHT)
