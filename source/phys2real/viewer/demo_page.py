"""The page of `phys2real demo`."""

import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import viser

from phys2real.errors import InputError, Phys2RealError
from phys2real.methods.registry import BUILT_IN_METHODS, DEFAULT_METHOD
from phys2real.objects.importing.units import Unit
from phys2real.objects.model import PushObject, built_in_objects, load_object
from phys2real.objects.outline import flat_object
from phys2real.runs.run import Run
from phys2real.runs.suitability import require_pushable_in_task
from phys2real.task.obstacles import Layout
from phys2real.text import printable
from phys2real.viewer.demo_table import DemoTable
from phys2real.viewer.obstacle_editor import ObstacleEditor
from phys2real.viewer.serving import as_html
from phys2real.viewer.table_scene import LEGEND, TableScene, face_table

FRAME_SECONDS = 1 / 30
LONGEST_FRAME = 0.25
"""After a longer pause, simulated time falls behind, and does not leap [s]."""
REST_SECONDS = 2.0
"""The object rests at a goal this long before the demo draws another."""
MAX_UPLOAD_BYTES = 50 * 10**6
UPLOAD_MASS = 0.3
UNITS: dict[str, Unit | None] = {"as in the file": None, "m": "m", "cm": "cm", "mm": "mm", "in": "in"}
_OUTLINES = {
    "bracket": [(-0.07, -0.08), (0.07, -0.08), (0.07, -0.03), (-0.02, -0.03), (-0.02, 0.08), (-0.07, 0.08)],
    "box": [(-0.05, -0.08), (0.05, -0.08), (0.05, 0.08), (-0.05, 0.08)],
    "wedge": [(-0.07, -0.08), (0.07, -0.08), (0.0, 0.09)],
}


class Choice(NamedTuple):
    """An object that can be picked."""

    obj: PushObject
    folder: Path | None


def stock_objects() -> dict[str, Choice]:
    """The built-in objects and a few plain shapes, by name."""
    built_in = {name: Choice(load_object(folder), folder) for name, folder in reversed(built_in_objects().items())}
    return built_in | {name: Choice(flat_object(name, corners, 0.04, 0.3), None) for name, corners in _OUTLINES.items()}


def import_upload(name: str, content: bytes, units: str, folder: Path) -> Choice:
    """Import an uploaded mesh within `folder`, which is new. Of its name, only the suffix reaches the disk."""
    from phys2real.objects.importing.pipeline import import_mesh
    from phys2real.objects.importing.reading import READERS

    name = printable(PurePath(name).name)[-80:]
    suffix = PurePath(name).suffix.lower()
    if suffix not in READERS or suffix in (".gltf", ".usd", ".usda", ".usdc"):  # these may name other files
        raise InputError(f"{name} is not a mesh in one file. Give an STL, OBJ, PLY, GLB, 3MF, STEP or USDZ file.")
    if len(content) > MAX_UPLOAD_BYTES:
        raise InputError(
            f"{name} is larger than {MAX_UPLOAD_BYTES // 10**6} MB. Decimate it, or use `phys2real import`."
        )
    folder.mkdir()
    path = folder / f"upload{suffix}"
    path.write_bytes(content)
    try:
        imported = import_mesh(path, folder, PurePath(name).stem, UPLOAD_MASS, units=UNITS.get(units))
    except InputError as error:
        raise InputError(str(error).replace(str(path), name).replace("--units", "the unit")) from None
    finally:
        path.unlink()
    return Choice(imported.obj, folder)


class DemoPage:
    """A control's callback only queues its work, which `update` does, so the table is changed from one thread.

    The first of `choices` is shown first. Uploads are imported into `scratch`, and one that the rod would miss or
    tip over is refused, unless `push_anyway` is set.
    """

    def __init__(
        self, server: viser.ViserServer, run: Run, choices: dict[str, Choice], scratch: Path, push_anyway: bool = False
    ) -> None:
        self._push_anyway = push_anyway
        self._server = server
        self._run = run
        self._choices = choices
        self._scratch = scratch
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._importer = ThreadPoolExecutor(1)
        self._importing: Future[Choice] | None = None
        self._uploads = 0
        self._rested = 0.0
        self._scene: TableScene | None = None
        face_table(server)
        self._add_controls()
        self._pick(next(iter(choices)))

    def run(self) -> None:
        """Push in real time while any tab is open, until Ctrl-C."""
        last = time.monotonic()
        try:
            while True:
                now = time.monotonic()
                self.update(min(now - last, LONGEST_FRAME) if self._server.get_clients() else 0.0)
                last = now
                time.sleep(max(0.0, now + FRAME_SECONDS - time.monotonic()))
        finally:
            self._importer.shutdown(wait=False, cancel_futures=True)

    def update(self, seconds: float) -> None:
        """Do what the user has asked for, let this much time pass, and show it."""
        while not self._work.empty():
            try:
                self._work.get()()
            except Phys2RealError as error:
                self._say(str(error))
        table = self.table
        table.advance(seconds)
        self._rested = self._rested + seconds if table.has_arrived else 0.0
        if self._rested > REST_SECONDS and self._wanders.value:
            self._wander()
        moment = table.moment
        assert self._scene is not None
        self._scene.shows_push_map = self._shows_map.value
        self._scene.show(moment)
        belief = "This method has no belief." if moment.belief is None else f"Believed: {moment.belief}"
        state = "At the goal." if table.has_arrived else table.problem or "Pushing."
        self._status.content = as_html(
            f"{table.setting.obj.name}: {state}", moment.place, moment.error, belief, "Simulated, on the planar engine."
        )

    def _add_controls(self) -> None:
        gui = self._server.gui
        self._status = gui.add_html("")
        self._message = gui.add_html("")
        with gui.add_folder("Object"):
            self._object = gui.add_dropdown("Object", list(self._choices))
            self._units = gui.add_dropdown("Mesh's unit", list(UNITS))
            self._upload = gui.add_upload_button("Upload a mesh")
            self._weight = [gui.add_slider(f"Weight {axis} [cm]", -1.0, 1.0, 0.1, 0.0) for axis in "xy"]
            knock = gui.add_button("Knock it")
        with gui.add_folder("Goal: drag it, or set it here"):
            self._goal = [
                gui.add_slider("Goal x [m]", 0.3, 0.75, 0.01, 0.5),
                gui.add_slider("Goal y [m]", -0.5, 0.5, 0.01, 0.0),
                gui.add_slider("Goal yaw [°]", -180.0, 180.0, 1.0, 0.0),
            ]
            self._wanders = gui.add_checkbox("New goals", True)
        self._editor = ObstacleEditor(self._server, self._place_obstacles, self._queued)
        self._method = gui.add_dropdown("Method", [*BUILT_IN_METHODS, "probe", "mpc"], initial_value=DEFAULT_METHOD)
        self._shows_map = gui.add_checkbox("Push map", True)
        gui.add_html(LEGEND)
        self._handle = self._server.scene.add_transform_controls(
            "/goal", scale=0.16, active_axes=(True, True, False), depth_test=False
        )

        self._object.on_update(self._queued(lambda: self._pick(self._object.value)))
        self._method.on_update(self._queued(lambda: self.table.use_method(self._method.value)))
        self._upload.on_upload(self._queued(self._begin_import))
        knock.on_click(self._queued(lambda: self.table.knock()))
        # Among obstacles each goal takes some planning, so only the one that is let go of counts.
        self._handle.on_update(self._queued(lambda: None if self.table.obstacles else self._follow_handle()))
        self._handle.on_drag_end(self._queued(self._follow_handle))
        self._handle.on_drag_end(self._queued(self._show_goal))
        for slider in self._goal:
            slider.on_update(self._queued(self._follow_sliders))
        for slider in self._weight:
            slider.on_update(self._queued(self._move_weight))

    def _queued(self, work: Callable[[], object]) -> Callable[[Any], None]:
        """A callback that queues `work`, unless it was this page that changed the control."""
        return lambda event: None if event.client is None else self._work.put(work)

    def _say(self, text: str) -> None:
        self._message.content = as_html(text, name="message") if text else ""

    def _pick(self, name: str) -> None:
        if name not in self._choices:
            return
        self.table = DemoTable(self._run, *self._choices[name], self._method.value)
        if self._scene is not None:
            self._scene.remove()
        self._scene = TableScene(self._server, "/table", self.table.setting)
        self._editor.clear()
        region = 100 * np.array(self.table.setting.obj.com_region)
        for slider, values, value in zip(self._weight, region.T, 100 * self.table.com, strict=True):
            slider.min = math.floor(10 * values.min()) / 10
            slider.max = math.ceil(10 * values.max()) / 10
            slider.value = round(value, 1)
        self._show_goal()
        self._say("")

    def _place_obstacles(self, obstacles: Layout) -> None:
        assert self._scene is not None
        self.table.set_obstacles(obstacles)
        self._scene.show_obstacles(obstacles)
        self._say("")

    def _move_weight(self) -> None:
        x, y = (slider.value / 100 for slider in self._weight)
        if math.isfinite(x + y) and math.dist((x, y), self.table.com) > 1e-4:
            self.table.move_weight(x, y)

    def _aim(self, x: float, y: float, yaw: float) -> None:
        if math.isfinite(x + y + yaw):
            self._wanders.value = False
            self.table.set_goal(x, y, yaw)
            self._say("")

    def _wander(self) -> None:
        """Draw a new goal. One that the user enters while its route is planned is queued, and keeps the sliders."""
        before = [slider.value for slider in self._goal]
        self.table.draw_goal()
        if [slider.value for slider in self._goal] == before:
            self._show_goal()

    def _follow_handle(self) -> None:
        w, _, _, z = self._handle.wxyz
        x, y, _ = self._handle.position
        self._aim(x, y, 2 * math.atan2(z, w))

    def _follow_sliders(self) -> None:
        x, y, degrees = (slider.value for slider in self._goal)
        self._aim(x, y, math.radians(degrees))
        self._place_handle()

    def _place_handle(self) -> None:
        x, y, yaw = self.table.goal.tolist()
        self._handle.position = (x, y, 0.0)
        self._handle.wxyz = (math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2))

    def _show_goal(self) -> None:
        x, y, yaw = self.table.goal.tolist()
        for slider, value in zip(self._goal, (round(x, 2), round(y, 2), round(math.degrees(yaw))), strict=True):
            slider.value = value
        self._place_handle()

    def _begin_import(self) -> None:
        if self._importing is not None:
            raise InputError("One mesh is being imported already. Wait for it.")
        name = self._upload.value.name
        self._say(f"Importing {name[-80:]}...")
        self._uploads += 1
        folder = self._scratch / str(self._uploads)
        self._importing = self._importer.submit(
            self._import, name, self._upload.value.content, self._units.value, folder
        )
        self._importing.add_done_callback(lambda _: self._work.put(self._finish_import))

    def _import(self, name: str, content: bytes, units: str, folder: Path) -> Choice:
        choice = import_upload(name, content, units, folder)
        if not self._push_anyway:
            try:
                require_pushable_in_task(self._run.with_object(folder))
            except InputError as error:
                file = printable(PurePath(name).name)[-80:]
                raise InputError(str(error).replace(choice.obj.mesh_to_import.file, file)) from None
        return choice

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
        name = f"{choice.obj.name} ({self._uploads})"
        self._choices[name] = choice
        try:
            self._pick(name)
        except InputError:
            del self._choices[name]
            raise
        self._object.options = list(self._choices)
        self._object.value = name
