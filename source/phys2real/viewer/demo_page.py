"""The demo's page with one object, on which a user disturbs a simulation that runs in real time.

A typed number takes effect on Enter, on leaving its box, or after a second's pause. A change that would leave no route
is refused, and the controls go back to the values in use.
"""

import math
import shlex
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import viser

from phys2real.control.registry import DEFAULT_METHOD
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.geometry.arrays import Array
from phys2real.runs.compatibility import departures, hazard_in_task
from phys2real.runs.run import TASK_FILE, ConfiguredRun
from phys2real.task.surroundings import Layout
from phys2real.viewer.demo_base import InteractivePage, as_comments
from phys2real.viewer.demo_objects import UNITS, DemoObject, as_archive, import_upload, refusal, shown_name
from phys2real.viewer.demo_obstacles import ObstacleEditor
from phys2real.viewer.demo_simulation import DemoSimulation
from phys2real.viewer.scene import METHODS, method_title
from phys2real.viewer.scene_view import SceneView, aim_cameras, pose_of, put_at
from phys2real.viewer.side_panel import Inputs, add_slider, as_html, describe_objects, describe_place, legend

REST_SECONDS = 2.0
"""The object rests at a goal this long before the demo draws another."""
INTRODUCTION = (
    "A simulated robot arm pushes an object to the green goal. It is not told the object's centre of mass, and infers "
    "it from how the object moves. Drag the goal, move the weight that sets the centre of mass, or add obstacles."
)
_METHODS_BY_TITLE = {method_title(method): method for method in METHODS}
_NOTICEABLE = 0.002
"""The user is told if a goal or the weight ends up farther than this from where it was asked for [m]."""


class DemoPage(InteractivePage):
    """The scene and the controls of one object.

    Args:
        server: The server that shows the page.
        run: The policy, which must take any object.
        choices: The objects that the user can pick, by name. The first one is shown first.
        scratch: An existing folder, into which uploads are imported.
        push_anyway: Accept an upload that the pusher would miss, hit with the wrist or tip over.
    """

    def __init__(
        self,
        server: viser.ViserServer,
        run: ConfiguredRun,
        choices: dict[str, DemoObject],
        scratch: Path,
        push_anyway: bool = False,
    ) -> None:
        super().__init__(server, INTRODUCTION)
        self._push_anyway = push_anyway
        self._run = run
        self._choices = choices
        self._scratch = scratch
        self._importer = ThreadPoolExecutor(1)
        self._importing: Future[DemoObject] | None = None
        self._is_import_due = False
        self._rested = 0.0
        aim_cameras(server)
        self._add_controls()
        self._chosen = next(iter(choices))
        self.simulation = DemoSimulation(run, choices[self._chosen].obj, choices[self._chosen].folder, DEFAULT_METHOD)
        self._show_object()
        self._show()

    def close(self) -> None:
        self._importer.shutdown(wait=False, cancel_futures=True)

    def update(self, seconds: float) -> None:
        entries = self._follow_object, self._follow_method, self._follow_weight, self._follow_goal
        self._take_input(*entries, self._editor.follow_controls)
        self._follow_upload()
        simulation = self.simulation
        simulation.advance(seconds)
        self._rested = self._rested + seconds if simulation.has_arrived and simulation.probed_seconds is None else 0.0
        if self._rested > REST_SECONDS and self._wanders.value:
            simulation.draw_goal()
        self._show()

    def _add_controls(self) -> None:
        gui = self._server.gui
        self._method = Inputs(gui.add_dropdown("Method", list(_METHODS_BY_TITLE)))
        self._method_text = gui.add_html("")
        with gui.add_folder("Goal: drag it, or set it here"):
            self._goal = Inputs(
                add_slider(gui, "Goal x [m]", 0.2, 0.7, 0.01, decimals=3),
                add_slider(gui, "Goal y [m]", -0.6, 0.6, 0.01, decimals=3),
                add_slider(gui, "Goal yaw [°]", -180.0, 180.0, 1.0, decimals=2),
            )
            self._wanders = gui.add_checkbox("New goals", True, hint="Draw another goal whenever one is reached.")
        with gui.add_folder("Object"):
            self._object_list = gui.add_dropdown("Object", list(self._choices))
            self._object = Inputs(self._object_list)
            self._object_text = gui.add_html("")
            self._weight_sliders = [add_slider(gui, f"Weight {axis} [cm]", -1.0, 1.0, 0.1, decimals=2) for axis in "xy"]
            self._weight = Inputs(*self._weight_sliders)
            knock = gui.add_button("Knock it")
            self._unit_list = gui.add_dropdown("Mesh's unit", list(UNITS), hint="It applies to the last upload too.")
            self._unit = Inputs(self._unit_list)
            self._upload = gui.add_upload_button("Upload a mesh")
        self._editor = ObstacleEditor(self._server, self._place_obstacles, self._say, self._queued)
        with gui.add_folder("This scene, for phys2real eval"):
            self._task = gui.add_text("Task file", "", multiline=True)
            save_task = gui.add_button(f"Save {TASK_FILE}")
            self._save_object = gui.add_button("Save the object")
        self._shows_map = gui.add_checkbox("Push map", True)
        self._add_overlay(legend(has_route=True, has_start=True))
        self._handle = self._server.scene.add_transform_controls(
            "/goal", scale=0.16, active_axes=(True, True, False), depth_test=False
        )
        self._handle_goal: Array | None = None

        self._upload.on_upload(self._queued(self._request_import))
        knock.on_click(self._queued(lambda: self.simulation.knock()))
        save_task.on_click(self._download(lambda: (TASK_FILE, self._task_text().encode())))
        self._save_object.on_click(self._download(lambda: (f"{self._choice.saved_name}.zip", as_archive(self._choice))))
        # Among obstacles, each goal needs a route to be planned, so the goal changes only when the drag ends.
        self._handle.on_update(self._queued(self._drag_goal))
        self._handle.on_drag_end(self._queued(self._drop_goal))

    @property
    def _choice(self) -> DemoObject:
        return self._choices[self._chosen]

    def _show(self) -> None:
        """Bring the scene, the text and every control up to date with the simulation."""
        simulation = self.simulation
        moment = simulation.moment
        self._scene.shows_push_map = self._shows_map.value
        self._scene.show(moment)
        error, belief = describe_objects(simulation.scenery, moment)
        self._status.content = as_html(
            f"{simulation.scenery.obj.name}: {self._activity()}",
            f"{describe_place(moment.objects[0])}, {error}.",
            belief or "This method does not estimate the centre of mass.",
        )
        x, y, yaw = simulation.goal.tolist()
        self._goal.show(x, y, round(math.degrees(yaw), 2))
        if self._handle_goal is not simulation.goal:
            self._put_handle_on_goal()
        self._weight.show(*(100 * simulation.com).round(2).tolist())
        self._object.show(self._chosen)
        self._method.show(method_title(simulation.method))
        self._method_text.content = as_html(METHODS[simulation.method][1], name="method")
        self._task.value = self._task_text()

    def _activity(self) -> str:
        simulation = self.simulation
        if simulation.problem:
            return simulation.problem
        if (seconds := simulation.probed_seconds) is None:
            return "At the goal." if simulation.has_arrived else "Pushing."
        probe = simulation.run.protocol.probe
        return (
            f"Probing, for {seconds:.0f} s of at most {probe.seconds:g} s. It heads for the goal once it knows the "
            f"centre of mass to ± {100 * probe.sigma:g} cm."
        )

    def _task_text(self) -> str:
        """The task file, which begins with the command that runs it on the present object and method."""
        choice = self._choice
        command = ["phys2real", "eval", self._run.name, "--object", choice.argument or choice.saved_name]
        command += ["--methods", self.simulation.method, "--task", TASK_FILE] + ["--push-anyway"] * self._push_anyway
        comments = [shlex.join(command)]
        if choice.argument is None:
            comments.append(f"For that folder, click 'Save the object', and unzip {choice.saved_name}.zip.")
        return as_comments(comments) + self.simulation.as_task()

    def _follow_object(self) -> None:
        if (entered := self._object.entered()) and entered[0] in self._choices:
            self._pick(entered[0])

    def _pick(self, name: str) -> None:
        """Put another object on the table, among the same obstacles."""
        earlier = self.simulation
        choice = self._choices[name]
        self.simulation = DemoSimulation(self._run, choice.obj, choice.folder, earlier.method, earlier=earlier)
        self._chosen = name
        self._scene.remove()
        self._show_object()
        if not np.array_equal(self.simulation.goal, earlier.goal):
            self._say("The goal was moved, since this object has no route to the last one.", *self._warnings())

    def _show_object(self) -> None:
        simulation = self.simulation
        self._scene: SceneView = SceneView(self._server, "/scene", simulation.scenery)
        self._scene.show_obstacles(simulation.obstacles)
        region = 100 * np.array(simulation.scenery.obj.com_region)
        for slider, values in zip(self._weight_sliders, region.T, strict=True):
            slider.min = math.floor(10 * values.min()) / 10
            slider.max = math.ceil(10 * values.max()) / 10
        self._save_object.visible = self._choice.argument is None
        warnings = self._warnings()
        self._object_text.content = as_html(*self._choice.notes, *warnings, name="object")
        self._say(*self._choice.notes, *warnings)

    def _warnings(self) -> list[str]:
        """The warnings that `import` and `eval` would give for the present object."""
        run = self.simulation.run
        doubts = departures(run)
        if self._push_anyway and self._choice.folder is not None and (hazard := hazard_in_task(run)):
            doubts.append(f"{hazard.cause} The planar engine cannot show that.")
        return [*self._choice.warnings, *(f"Warning: {doubt}" for doubt in doubts)]

    def _follow_method(self) -> None:
        if (entered := self._method.entered()) and entered[0] in _METHODS_BY_TITLE:
            self.simulation.use_method(_METHODS_BY_TITLE[entered[0]])
            self._say()

    def _follow_weight(self) -> None:
        if (entered := self._weight.entered()) and math.isfinite(sum(entered)):
            wanted = np.divide(entered, 100)
            self.simulation.move_weight(*wanted)
            is_moved = math.dist(wanted, self.simulation.com) > _NOTICEABLE
            self._say("The centre of mass cannot be there in this object. It is at the nearest place." * is_moved)

    def _follow_goal(self) -> None:
        if entered := self._goal.entered():
            x, y, degrees = entered
            self._aim(x, y, math.radians(degrees))

    def _drag_goal(self) -> None:
        self._wanders.value = False
        if not self.simulation.obstacles:
            self._aim(*pose_of(self._handle))
            self._handle_goal = self.simulation.goal  # the handle stays under the pointer until it is let go of

    def _drop_goal(self) -> None:
        try:
            self._aim(*pose_of(self._handle))
        finally:
            self._put_handle_on_goal()

    def _put_handle_on_goal(self) -> None:
        self._handle_goal = self.simulation.goal
        put_at(self._handle, self.simulation.goal.tolist())

    def _aim(self, x: float, y: float, yaw: float) -> None:
        if not math.isfinite(x + y + yaw):
            return
        self._wanders.value = False
        self.simulation.set_goal(x, y, yaw)
        self._say()
        if math.dist((x, y), self.simulation.goal[:2]) > _NOTICEABLE:
            place = "({:z.3f}, {:z.3f})".format(*self.simulation.goal)
            self._say(
                f"That goal was out of reach, so it was moved to {place}. For the pusher to get around the object, "
                f"a goal must be {self.simulation.run.settings.goal_area.describe()}."
            )

    def _place_obstacles(self, obstacles: Layout) -> None:
        self.simulation.set_obstacles(obstacles)
        self._scene.show_obstacles(obstacles)
        self._say()

    def _request_import(self) -> None:
        self._is_import_due = True

    def _follow_upload(self) -> None:
        """Import the last upload if it is new or its unit has changed, once any earlier import is over."""
        upload = self._upload.value
        if self._unit.entered() and upload.name:
            self._is_import_due = True
        if not self._is_import_due or self._importing is not None:
            return
        self._is_import_due = False
        self._say(f"Importing {shown_name(upload.name)}...")
        folder = Path(tempfile.mkdtemp(dir=self._scratch), "object")
        self._importing = self._importer.submit(self._import, upload, self._unit_list.value, folder)
        self._importing.add_done_callback(lambda _: self._work.put(self._finish_import))

    def _import(self, upload: viser.UploadedFile, units: str, folder: Path) -> DemoObject:
        choice = import_upload(upload.name, upload.content, units, folder, taken=self._choices)
        if (hazard := hazard_in_task(self._run.with_object(folder))) is None:
            return choice
        if not self._push_anyway:
            raise InputError(refusal(upload.name, hazard))
        # `_warnings` tells of the hazard, without the importer's remedies.
        return choice._replace(warnings=tuple(line for line in choice.warnings if hazard.cause not in line))

    def _finish_import(self) -> None:
        assert self._importing is not None
        finished = self._importing
        self._importing = None
        error = finished.exception()
        if error is not None:
            raise (
                error
                if isinstance(error, Phys2RealError)
                else InputError(f"That mesh cannot be used ({error}). Try another.")
            )
        choice = finished.result()
        name = choice.obj.name
        self._choices[name] = choice
        self._object_list.options = list(self._choices)
        self._pick(name)
