"""What `deploy --view` sends to its page."""

import math
import time

import numpy as np

from phys2real.control.controller import Controller
from phys2real.core.stops import outcome_in_words
from phys2real.hardware.messages import TrialStatus
from phys2real.hardware.records import Deployment, TrialRecord
from phys2real.viewer.live import LiveFeed
from phys2real.viewer.scene import Moment, Scenery, method_title

INTRODUCTION = (
    "The arm pushes the object to the green goal. This page shows the object as the tracker reports it, and cannot "
    "command the arm."
)


class DeploymentFeed:
    """Passes a deployment's statuses and outcomes on to a `LiveFeed`, without ever waiting for the page."""

    def __init__(self, feed: LiveFeed, deployment: Deployment) -> None:
        self._feed = feed
        self._deployment = deployment
        self._number = 0
        self._began = 0.0
        self._last_moment: Moment | None = None

    def show(self, number: int, controller: Controller, status: TrialStatus) -> None:
        """Send one frame, and start a clip if the trial is new.

        Args:
            number: The trial's number, from 1.
            controller: The trial's controller, which gives the object, the estimate and the route.
            status: The latest poses of the object and the pusher.
        """
        deployment = self._deployment
        if number != self._number:
            self._number = number
            self._began = time.monotonic()
            run = controller.run
            where = "in the simulated cell" if deployment.simulated else "on a real arm"
            title = f"Trial {number}, {where}: {run.obj.name}, pushed by the method {method_title(deployment.method)}."
            scenery = Scenery(
                run.obj, run.object_folder, deployment.cell.pusher, controller.obstacles, controller.table
            )
            self._feed.begin(title, [scenery])
        belief = controller.belief if controller.definition.is_scored else None
        moment = Moment(
            np.array(status.pose), np.array([*status.pusher_xy, status.height]), np.array(status.goal), belief
        )
        caption = _caption(status, controller.is_probing)
        # The wall clock only paces the playing. A rehearsal's own clock, which the caption gives, may be far slower.
        self._feed.show(time.monotonic() - self._began, [moment._replace(route=controller.route)], caption)
        self._last_moment = moment

    def conclude(self, trial: TrialRecord) -> None:
        """Show the outcome of a trial that has ended."""
        if trial.number != self._number:  # it was stopped before its first status
            self._feed.begin(f"Trial {trial.number}.", [])
        elif self._last_moment is not None:
            moment = self._last_moment if trial.end is None else self._last_moment._replace(pose=np.array(trial.end))
            self._feed.show(time.monotonic() - self._began, [moment], f"Ended after {trial.duration:.1f} s of pushing.")
        text = f"Trial {trial.number} {outcome_in_words(trial.success, trial.stop)}"
        if trial.position_error is not None and trial.yaw_error is not None:
            text += f", {100 * trial.position_error:.1f} cm and {math.degrees(trial.yaw_error):.0f}° from the goal"
        self._feed.conclude(f"{text}. {trial.detail}".strip())


def _caption(status: TrialStatus, is_probing: bool) -> str:
    """What the arm is doing. The time is the trial's own, which counts from the first push, as its log does."""
    if status.phase == "waiting":
        return "Waiting, because something has changed on the table."
    if status.phase != "pushing":
        return "Bringing the pusher to its start."
    return f"{'Probing' if is_probing else 'Pushing'}, for {status.time:.1f} s so far."
