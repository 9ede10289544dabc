"""What `deploy --view` sends to its page."""

import math
import time
from collections.abc import Mapping

import numpy as np

from phys2real.control.arranging.move import Move
from phys2real.control.controller import Controller
from phys2real.core.belief import Belief
from phys2real.core.stops import outcome_in_words
from phys2real.core.text import listed
from phys2real.geometry.poses import Pose
from phys2real.hardware.messages import TrialStatus
from phys2real.hardware.records import Arrangement, Deployment, TrialRecord
from phys2real.runs.run import ConfiguredRun
from phys2real.viewer.live import LiveFeed
from phys2real.viewer.replays import arranged_object, deployed_scenery
from phys2real.viewer.scene import Moment, ObjectState, SceneObject, Scenery, method_title

INTRODUCTION = (
    "The arm pushes each object to its goal. This page shows the objects as the tracker reports them, and cannot "
    "command the arm."
)


class DeploymentFeed:
    """Passes a deployment's statuses and outcomes on to a `LiveFeed`, without ever waiting for the page.

    A clip is one trial of a single object, or one arrangement with all its moves.
    """

    def __init__(self, feed: LiveFeed, deployment: Deployment) -> None:
        self._feed = feed
        self._deployment = deployment
        self._number = 0
        self._began = 0.0
        self._last_moment: Moment | None = None
        self._arranged: dict[str, SceneObject] = {}
        self._poses: dict[str, Pose] = {}
        self._beliefs: dict[str, Belief | None] = {}

    def begin_arrangement(self, arrangement: Arrangement, runs: Mapping[str, ConfiguredRun]) -> None:
        """Start a clip with the objects of these runs. Any other object is among the runs' obstacles."""
        self._arranged = {
            name: arranged_object(self._deployment, arrangement, name, run.obj, run.object_folder)
            for name, run in runs.items()
        }
        self._poses = {name: outcome.start for name, outcome in arrangement.objects.items()}
        self._beliefs = {}
        surroundings = next(iter(runs.values())).surroundings
        objects = list(self._arranged.values())
        scenery = deployed_scenery(self._deployment, objects, surroundings.obstacles, surroundings.table)
        self._begin(f"Arrangement {arrangement.number}", listed(list(runs)), scenery)

    def end_arrangement(self, arrangement: Arrangement) -> None:
        """Show where an arrangement has left the objects, and its outcome."""
        if self._last_moment is not None:
            self._poses |= {name: each.end for name, each in arrangement.objects.items() if each.end is not None}
            self._send(Moment(self._arranged_states(None), self._last_moment.tip, None), "Ended.")
        self._feed.conclude(str(arrangement))

    def show(self, number: int, controller: Controller, status: TrialStatus, move: Move | None = None) -> None:
        """Send one frame, and start a clip if it is the first of a single object's trial.

        Args:
            number: The trial's number, from 1.
            controller: The trial's controller, which gives the object, the estimate and the route.
            status: The latest poses of the objects and the pusher.
            move: The move that the trial carries out, if it is part of an arrangement.
        """
        belief = controller.belief if controller.definition.is_scored else None
        tip = np.array([*status.pusher_xy, status.height])
        if move is not None:
            self._poses |= {**status.others, move.name: status.pose}
            self._beliefs[move.name] = belief
            moment = Moment(self._arranged_states(move), tip, list(self._arranged).index(move.name))
        else:
            if number != self._number:
                objects = [SceneObject(controller.run.obj, controller.run.object_folder)]
                scenery = deployed_scenery(self._deployment, objects, controller.obstacles, controller.table)
                self._begin(f"Trial {number}", scenery.obj.name, scenery)
            moment = Moment([ObjectState(np.array(status.pose), np.array(status.goal), belief)], tip)
        self._number = number
        self._send(moment._replace(route=controller.route), _caption(status, controller.is_probing))

    def conclude(self, trial: TrialRecord) -> None:
        """Show the outcome of a single object's trial that has ended."""
        if trial.arrangement is not None:
            return
        if trial.number != self._number:  # it was stopped before its first status
            self._feed.begin(f"Trial {trial.number}.", [])
        elif (moment := self._last_moment) is not None:
            objects = moment.objects if trial.end is None else [moment.objects[0]._replace(pose=np.array(trial.end))]
            self._send(moment._replace(objects=objects, route=None), f"Ended after {trial.duration:.1f} s of pushing.")
        text = f"Trial {trial.number} {outcome_in_words(trial.success, trial.stop)}"
        if trial.position_error is not None and trial.yaw_error is not None:
            text += f", {100 * trial.position_error:.1f} cm and {math.degrees(trial.yaw_error):.0f}° from the goal"
        self._feed.conclude(f"{text}. {trial.detail}".strip())

    def _begin(self, name: str, subject: str, scenery: Scenery) -> None:
        where = "in the simulated cell" if self._deployment.simulated else "on a real arm"
        method = method_title(self._deployment.method)
        self._began = time.monotonic()
        self._last_moment = None
        self._feed.begin(f"{name}, {where}: {subject}, pushed by the method {method}.", [scenery])

    def _send(self, moment: Moment, caption: str) -> None:
        # The wall clock only paces the playing. A rehearsal's own clock, which the caption gives, may be far slower.
        self._feed.show(time.monotonic() - self._began, [moment], caption)
        self._last_moment = moment

    def _arranged_states(self, move: Move | None) -> list[ObjectState]:
        aims = {} if move is None else {move.name: move.goal}
        return [
            each.state(np.array(self._poses[name]), self._beliefs.get(name), aims.get(name))
            for name, each in self._arranged.items()
        ]


def _caption(status: TrialStatus, is_probing: bool) -> str:
    """What the arm is doing. The time is the trial's own, which counts from the first push, as its log does."""
    if status.phase == "waiting":
        return "Waiting, because something has changed on the table."
    if status.phase != "pushing":
        return "Bringing the pusher to its start."
    return f"{'Probing' if is_probing else 'Pushing'}, for {status.time:.1f} s so far."
