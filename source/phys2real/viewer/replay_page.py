"""The page of `phys2real view`: a list of trials, a time slider, and the scene."""

import time

import viser

from phys2real.core.episode import Episode
from phys2real.core.errors import InputError
from phys2real.core.text import printable
from phys2real.viewer.replays import Replays
from phys2real.viewer.scene import moment_at
from phys2real.viewer.scene_view import SceneView, aim_cameras
from phys2real.viewer.side_panel import Inputs, add_slider, as_html, describe_objects, describe_place, legend

MOST_LISTED = 1000
FRAME_SECONDS = 1 / 30


class ReplayPage:
    """Replays a folder's trials. `update` polls the controls, so that the page is changed from one thread."""

    def __init__(self, server: viser.ViserServer, replays: Replays) -> None:
        self._server = server
        listed = enumerate(replays.trials[:MOST_LISTED], start=1)
        self._trials = {printable(f"{number}. {trial.verdict}: {trial.title}"): trial for number, trial in listed}
        self.summary = replays.describe(list(self._trials.values()))
        """How many trials failed, and how many the list holds."""
        is_arrangement = replays.trials[0].scenery.is_arrangement
        aim_cameras(server, is_arrangement=is_arrangement)
        gui = server.gui
        where = "simulated trials" if replays.is_simulated else "trials on a real arm"
        what = "each object to the goal of its own colour" if is_arrangement else "an object to the green goal"
        introduction = f"A replay of {where}, in which the arm pushes {what}."
        gui.add_html(as_html(introduction, name="introduction") + as_html(self.summary, name="summary", is_bold=True))
        self._choice = gui.add_dropdown("Trial", list(self._trials))
        self._slider = add_slider(gui, "Time [s]", 0.0, 1.0, 0.02, decimals=2)
        self._time_input = Inputs(self._slider)
        self._is_playing = gui.add_checkbox("Play", True)
        self._shows_map = gui.add_checkbox("Push map", True)
        self._status = gui.add_html("")
        gui.add_html(legend(is_arrangement=is_arrangement))
        self._chosen: str | None = None
        self._view: SceneView | None = None
        self._episode: Episode | None = None
        self._time = 0.0

    def run(self) -> None:
        """Play until Ctrl-C."""
        last = time.monotonic()
        while True:
            now = time.monotonic()
            self.update(now - last)
            last = now
            time.sleep(max(0.0, now + FRAME_SECONDS - time.monotonic()))

    def update(self, seconds: float) -> None:
        """Apply the user's input, and play on for this many seconds."""
        if self._choice.value != self._chosen and self._choice.value in self._trials:
            self._open(self._choice.value)
        if self._episode is None or self._view is None or self._chosen is None:
            return
        is_watched = bool(self._server.get_clients())
        if entered := self._time_input.entered():
            self._is_playing.value = False
            self._time = min(max(0.0, entered[0]), self._slider.max)
        elif self._is_playing.value and is_watched:
            self._time = (self._time + seconds) % (self._slider.max + 1)
        self._time_input.show(round(min(self._time, self._slider.max), 2))
        scenery = self._view.scenery
        moment = moment_at(scenery, self._episode, self._time)
        self._view.shows_push_map = self._shows_map.value
        self._view.show(moment)
        place = "" if scenery.is_arrangement else describe_place(moment.objects[0])
        ending = self._trials[self._chosen].ending
        self._status.content = as_html(self._chosen, ending, place, *describe_objects(scenery, moment))

    def _open(self, name: str) -> None:
        self._chosen = name
        trial = self._trials[name]
        try:
            self._episode = trial.episode()
        except InputError as error:
            self._episode = None
            self._status.content = as_html(str(error))
            return
        if self._view is None or self._view.scenery is not trial.scenery:
            if self._view is not None:
                self._view.remove()
            self._view = SceneView(self._server, "/scene", trial.scenery)
        self._time = 0.0
        self._slider.max = max(round(float(self._episode.t[-1] - self._episode.t[0]), 2), 0.02)
