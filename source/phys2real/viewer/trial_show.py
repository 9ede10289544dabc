"""What `deploy --view` sends to its page."""

import time

import numpy as np

from phys2real.methods.controller import Controller
from phys2real.robot.messages import Status
from phys2real.robot.records import Deployment
from phys2real.viewer.live import LiveFeed
from phys2real.viewer.moments import Moment, Setting


class TrialShow:
    """Passes a deployment's statuses on to a feed, which never waits."""

    def __init__(self, feed: LiveFeed, deployment: Deployment) -> None:
        self._feed = feed
        self._deployment = deployment
        self._number = 0
        self._began = 0.0

    def show(self, number: int, controller: Controller, status: Status) -> None:
        """Show how the trial with this number stands."""
        deployment = self._deployment
        if number != self._number:
            self._number = number
            self._began = time.monotonic()
            run = controller.run
            title = f"{run.obj.name}, {deployment.method}, trial {number}." + " Simulated." * deployment.simulated
            setting = Setting(
                run.obj, run.object_folder, deployment.cell.pusher, controller.obstacles, controller.table
            )
            self._feed.begin(title, [setting])
        belief = controller.belief if controller.definition.is_scored else None
        moment = Moment(np.array(status.pose), np.array([*status.rod, status.height]), np.array(status.goal), belief)
        self._feed.show(time.monotonic() - self._began, [moment._replace(route=controller.route)])
