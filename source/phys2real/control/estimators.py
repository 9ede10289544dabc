"""The built-in estimators of the centre of mass: the prior, the adaptation ensemble, their fusion, and the filter."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from phys2real.control.policies import GraphRunner
from phys2real.core.belief import Beliefs, fuse
from phys2real.core.processes import map_on_cores
from phys2real.estimation.pushes import OnlineCutter, Pushes
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.sensors import Trail
from phys2real.task.scene import Frame, Scene

if TYPE_CHECKING:
    from phys2real.estimation.filter import ComFilter

_ROWS_AT_ONCE = 32
"""The ensemble runs on this many environments at a time, so that its activations stay in the CPU's cache."""


class _Window:
    """A sliding window of frames, oldest first. Until it is full, it is padded with the first frame."""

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

    def __init__(self, run: ConfiguredRun) -> None:
        pass

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        self._prior = prior

    def update(self, frame: Frame) -> Beliefs:
        return self._prior


class EnsembleEstimator:
    """The run's adaptation ensemble (the students), on a sliding window of frames. It ignores the prior."""

    graphs = ("estimator",)

    def __init__(self, run: ConfiguredRun) -> None:
        self._graph = GraphRunner(run, "estimator")
        self._steps_seen = run.settings.window

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        self._graph.reset(scene, len(prior.mean))
        self._window = _Window(self._steps_seen + 1)

    def update(self, frame: Frame) -> Beliefs:
        frames = self._window.add(frame)
        rows = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(frames), _ROWS_AT_ONCE)]
        parts = map_on_cores(partial(self._graph.run, frames=frames), rows)
        mean, sigma = (np.concatenate(outputs) for outputs in zip(*parts, strict=True))
        return Beliefs(mean, sigma, ensemble=Beliefs(mean, sigma))


class FusedEstimator(EnsembleEstimator):
    """The paper's estimator: the prior and the ensemble's estimate, weighted by their inverse variances."""

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        super().reset(scene, prior)
        self._prior = prior

    def update(self, frame: Frame) -> Beliefs:
        students = super().update(frame)
        mean, sigma = fuse(self._prior.mean, self._prior.sigma, students.mean, students.sigma)
        return students._replace(mean=mean, sigma=sigma)


class FilterEstimator:
    """One Bayesian filter for each environment. Each is updated whenever its pusher has made an informative push."""

    filters: "list[ComFilter]"

    def __init__(self, run: ConfiguredRun) -> None:
        from phys2real.estimation.push_model import PushModel  # only this estimator needs Warp

        self._settings = run.settings
        self.model = PushModel(run.obj, run.settings.pusher.radius)
        self.model.prepare()

    def reset(self, scene: Scene, prior: Beliefs) -> None:
        from phys2real.estimation.filter import ComFilter

        self.filters = [ComFilter(self.model, prior.row(row)) for row in range(len(prior.mean))]
        unaided = Beliefs(prior.mean.copy(), np.full(prior.sigma.shape, np.inf))
        self._beliefs = prior._replace(doubt=np.array([each.doubt for each in self.filters]), unaided=unaided)
        self._cutter = OnlineCutter(self._settings.period, self._settings.max_step)
        self._trail: Trail | None = None

    def observe_trail(self, trail: Trail) -> None:
        self._trail = trail._replace(object_pose=without_offset(trail.object_pose, self._settings.twin.correction))

    def update(self, frame: Frame) -> Beliefs:
        pose = without_offset(frame.object_pose, self._settings.twin.correction)
        segments = self._cutter.add(pose, frame.pusher, frame.last_target, self._trail)
        self._trail = None
        if segments is not None:
            pushes = Pushes.of(segments, self.model.obj, self.model.pusher_radius)

            assert self._beliefs.unaided is not None
            unaided = Beliefs(self._beliefs.unaided.mean.copy(), self._beliefs.unaided.sigma.copy())

            def take_in(row: int) -> None:
                self.filters[row].update(pushes.rows(slice(row, row + 1)))
                unaided.mean[row], unaided.sigma[row] = self.filters[row].from_pushes_alone()

            map_on_cores(take_in, np.flatnonzero(pushes.is_informative).tolist())
            beliefs = Beliefs.of(*(each.belief for each in self.filters))
            self._beliefs = beliefs._replace(doubt=np.array([each.doubt for each in self.filters]), unaided=unaided)
        return self._beliefs
