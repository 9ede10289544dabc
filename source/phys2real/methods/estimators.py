"""The built-in estimators of the centre of mass."""

import math
from functools import partial

import numpy as np

from phys2real.cores import map_on_cores
from phys2real.episodes.pushes import STRIDE, latest_push
from phys2real.estimation.belief import Beliefs, fuse
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.methods.graphs import GraphRunner
from phys2real.runs.run import Run
from phys2real.task.scene import Frame, Scene

_TABLES_AT_ONCE = 32
"""So few that the students' activations stay in the processor's cache."""


class _Window:
    """The latest frames, oldest first. Until there are enough, the first one stands in for those before it."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._frames: Array | None = None

    def add(self, frame: Frame) -> Array:
        """The window (n, length, 7), with this frame at its end."""
        latest = frame.joined()[:, None].astype(np.float32)
        earlier = latest.repeat(self._length - 1, axis=1) if self._frames is None else self._frames[:, 1:]
        self._frames = np.concatenate([earlier, latest], axis=1)
        return self._frames


class FixedPrior:
    """Keeps the prior, whatever happens."""

    def __init__(self, run: Run) -> None:
        pass

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        self._prior = prior

    def update(self, frame: Frame) -> Beliefs:
        return self._prior


class Students:
    """The run's ensemble of students, on a sliding window of frames. It ignores the prior."""

    graphs = ("estimator",)

    def __init__(self, run: Run) -> None:
        self._graph = GraphRunner(run, "estimator")
        self._steps_seen = run.settings.window

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        self._graph.reset(scene, len(prior.mean))
        self._window = _Window(self._steps_seen + 1)

    def update(self, frame: Frame) -> Beliefs:
        frames = self._window.add(frame)
        rows = [slice(start, start + _TABLES_AT_ONCE) for start in range(0, len(frames), _TABLES_AT_ONCE)]
        parts = map_on_cores(partial(self._graph.run, frames=frames), rows)
        mean, sigma = (np.concatenate(outputs) for outputs in zip(*parts, strict=True))
        return Beliefs(mean, sigma, ensemble=Beliefs(mean, sigma))


class FusedStudents(Students):
    """The prior and the students' estimate, weighted by their inverse variances."""

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        super().reset(scene, prior)
        self._prior = prior

    def update(self, frame: Frame) -> Beliefs:
        students = super().update(frame)
        mean, sigma = fuse(self._prior.mean, self._prior.sigma, students.mean, students.sigma)
        return students._replace(mean=mean, sigma=sigma)


class ParticleFilter:
    """The Bayesian filter, which takes in a push whenever the rod may have gone one stride."""

    def __init__(self, run: Run) -> None:
        from phys2real.estimation.likelihood import Likelihood  # only this estimator needs Warp

        self._obj = run.obj
        self._settings = run.settings
        self._steps_per_push = math.ceil(STRIDE / run.settings.max_step - 1e-6)
        self._likelihood = Likelihood(run.obj, run.settings.pusher.radius)
        self._likelihood.prepare()

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        from phys2real.estimation.filter import Filter

        self._filter = Filter(self._likelihood, prior.mean, prior.sigma)
        self._window = _Window(2 * self._steps_per_push + 1)
        self._steps = 0

    def update(self, frame: Frame) -> Beliefs:
        settings = self._settings
        corrected = frame._replace(object_pose=without_offset(frame.object_pose, settings.correction))
        frames = self._window.add(corrected)
        if self._steps and self._steps % self._steps_per_push == 0:
            push = latest_push(self._obj, settings.pusher.radius, settings.period, frames)
            self._filter.update(np.arange(len(push)), push)
        self._steps += 1
        return Beliefs(self._filter.mean.copy(), self._filter.sigma.copy(), doubt=self._filter.doubt.copy())
