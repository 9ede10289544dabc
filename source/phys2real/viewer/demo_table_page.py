"""The demo's page with a table to tidy, on which a user moves the goals of several objects.

A goal that is out of reach or overlaps another is refused, and goes back to where it was. Goals that leave no plan are
kept, so that the user can mend them one at a time, and the arm waits.
"""

import math
import shlex
from collections.abc import Sequence
from functools import partial
from typing import Any

import viser

from phys2real.core.errors import InputError
from phys2real.runs.compatibility import departures
from phys2real.runs.run import TASK_FILE
from phys2real.task.goals import Goal, Region
from phys2real.viewer.demo_base import InteractivePage, as_comments
from phys2real.viewer.demo_table import TableSimulation
from phys2real.viewer.scene_view import SceneView, aim_cameras, pose_of, put_at
from phys2real.viewer.side_panel import Inputs, add_slider, as_html, describe_objects, legend

INTRODUCTION = (
    "A simulated robot arm pushes each object to the goal of its own colour. It chooses the order, parks what is in "
    "the way, and learns each centre of mass as it goes. Drag a goal, or knock an object."
)


class TablePage(InteractivePage):
    """The scene and the controls of a table to tidy.

    Args:
        server: The server that shows the page.
        simulation: The table.
        push_anyway: Whether the command in the saved task file needs that option.
    """

    def __init__(self, server: viser.ViserServer, simulation: TableSimulation, push_anyway: bool = False) -> None:
        super().__init__(server, INTRODUCTION)
        self.simulation = simulation
        self._command = ["phys2real", "eval", simulation.run.name, "--task", TASK_FILE]
        self._command += ["--push-anyway"] * push_anyway
        self._chosen = next(iter(simulation.runs))
        self._dragged: dict[str, Goal] = {}
        """The goals under the pointer. They are only drawn until they are let go of, since each needs a new plan."""
        self._shown_goals: dict[str, Goal] | None = None
        self._shown_problem = ""
        aim_cameras(server, is_arrangement=True)
        self._scene = SceneView(server, "/scene", simulation.scenery)
        self._add_controls()
        self._add_handles()
        warnings = dict.fromkeys(each for run in simulation.runs.values() for each in departures(run))
        self._say(*(f"Warning: {warning}" for warning in warnings))
        self._show()

    def update(self, seconds: float) -> None:
        self._take_input(self._follow_sliders, self._follow_choice)
        self.simulation.advance(seconds)
        self._show()

    def _add_controls(self) -> None:
        gui, simulation = self._server.gui, self.simulation
        left, bottom, right, top = (round(value, 1) for value in simulation.run.workspace.region.bounds)
        with gui.add_folder("Goals: drag them, or set them here"):
            self._choice = Inputs(gui.add_dropdown("Object", list(simulation.runs)))
            self._sliders = [
                add_slider(gui, "Goal x [m]", left, right, 0.01, decimals=3),
                add_slider(gui, "Goal y [m]", bottom, top, 0.01, decimals=3),
                add_slider(gui, "Goal yaw [°]", -180.0, 180.0, 1.0, decimals=2),
            ]
            self._goal = Inputs(*self._sliders)
            gui.add_button("Knock it").on_click(self._queued(self._knock))
        gui.add_button("Start again").on_click(self._queued(self._restart))
        with gui.add_folder("This table, for phys2real eval"):
            self._task = gui.add_text("Task file", "", multiline=True)
            save = gui.add_button(f"Save {TASK_FILE}")
            save.on_click(self._download(lambda: (TASK_FILE, self._task_text().encode())))
        self._shows_map = gui.add_checkbox("Push map", True)
        self._add_overlay(legend(has_route=True, is_arrangement=True))

    def _add_handles(self) -> None:
        """One handle for each goal. Objects that share a region share its handle."""
        simulation = self.simulation
        self._handles: dict[str, viser.TransformControlsHandle] = {}
        for name in simulation.runs:
            goal = simulation.goals.get(name)
            if isinstance(goal, Region) and any(simulation.goals.get(other) == goal for other in self._handles):
                continue
            self._handles[name] = handle = self._server.scene.add_transform_controls(
                f"/goal{len(self._handles)}",
                scale=0.09,
                active_axes=(True, True, False),
                disable_rotations=not simulation.has_goal_yaw(name),
                depth_test=False,
            )
            handle.on_update(partial(self._on_drag, name))

    def _on_drag(self, name: str, event: Any) -> None:
        self._queued(partial(self._drag, name, pose_of(event.target), event.phase == "end"))(event)

    def _drag(self, name: str, place: Sequence[float], is_dropped: bool) -> None:
        self._chosen = name
        self._dragged = {}
        if is_dropped:
            self._move_goal(name, place)
        else:
            self._dragged = self.simulation.moved_goals(name, place)

    def _follow_sliders(self) -> None:
        if (entered := self._goal.entered()) and math.isfinite(sum(entered)):
            x, y, degrees = entered
            self._move_goal(self._chosen, (x, y, math.radians(degrees)))

    def _follow_choice(self) -> None:
        if (entered := self._choice.entered()) and entered[0] in self.simulation.runs:
            self._chosen = entered[0]

    def _move_goal(self, name: str, place: Sequence[float]) -> None:
        self._shown_goals = None  # so that the handles go back to the goals in use
        try:
            self.simulation.set_goals(self.simulation.moved_goals(name, place))
        except InputError as error:
            raise InputError(f"{error} The goal stays where it was.") from None
        self._clear_message()

    def _knock(self) -> None:
        self.simulation.knock(self._chosen)
        self._clear_message()

    def _restart(self) -> None:
        self.simulation.restart()
        self._clear_message()

    def _clear_message(self) -> None:
        """Remove the message. A problem that remains is then told again."""
        self._shown_problem = ""
        self._say()

    def _task_text(self) -> str:
        return as_comments([shlex.join(self._command)]) + self.simulation.as_task()

    def _show(self) -> None:
        """Bring the scene, the text and every control up to date with the simulation."""
        simulation = self.simulation
        moment = simulation.moment(self._dragged)
        self._scene.shows_push_map = self._shows_map.value
        self._scene.show(moment)
        move, *objects = describe_objects(simulation.scenery, moment)
        activity = simulation.problem or ("The table is tidy." if simulation.is_done else "Planning.")
        self._status.content = as_html(move or activity, *objects)
        if simulation.problem != self._shown_problem:
            self._shown_problem = simulation.problem
            self._say(simulation.problem)

        x, y, yaw = simulation.place_of_goal(self._chosen)
        self._choice.show(self._chosen)
        self._goal.show(round(x, 3), round(y, 3), round(math.degrees(math.remainder(yaw, math.tau)), 2))
        self._sliders[-1].visible = simulation.has_goal_yaw(self._chosen)
        if simulation.goals != self._shown_goals:
            self._shown_goals = simulation.goals
            self._task.value = self._task_text()
            for name, handle in self._handles.items():
                put_at(handle, simulation.place_of_goal(name))
