"""An estimator and a controller of one's own."""

import numpy as np

from phys2real import Belief, Beliefs, Controller, Frame, Method, Scene
from phys2real.geometry.poses import dot, length, motion_between, rotate, to_object_frame
from phys2real.runs.run import ConfiguredRun


class PushLines:
    """A push that hardly turns the object goes through its centre of mass. Each pulls the estimate onto its line."""

    def __init__(self, run: ConfiguredRun) -> None:
        self.gain = 0.3

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        self.beliefs = prior
        self.last_frame: Frame | None = None

    def update(self, frame: Frame) -> Beliefs:
        motion = motion_between((self.last_frame or frame).object_pose, frame.object_pose)
        self.last_frame = frame
        distance = length(motion[:, :2])
        is_straight = (distance > 0.02) & (np.abs(motion[:, 2]) < 0.05)
        across = rotate(motion[:, :2] / distance[:, None], np.pi / 2)
        miss = dot(to_object_frame(frame.pusher, frame.object_pose) - self.beliefs.mean, across)
        mean = self.beliefs.mean + self.gain * (is_straight * miss)[:, None] * across
        self.beliefs = Beliefs(mean, self.beliefs.sigma)
        return self.beliefs


push_lines = Method(estimator=PushLines, summary="the lines of straight pushes")


class Cautious:
    """The paper's method, going only three quarters of the way to each target."""

    def __init__(self, run: ConfiguredRun, prior: Belief) -> None:
        self.controller = Controller.load(run, prior, method="fused")

    def reset(self, goal: tuple[float, float, float]) -> None:
        self.controller.reset(goal)

    def step(self, object_pose: tuple[float, float, float], pusher_xy: tuple[float, float]) -> np.ndarray:
        target = self.controller.step(object_pose, pusher_xy)
        return np.add(pusher_xy, 0.75 * np.subtract(target, pusher_xy))
