"""Estimation and control for many tables at once. `Controller` runs it for one, and `eval` for thousands."""

import math
from typing import Literal, get_args

import numpy as np
import onnxruntime

from phys2real.episodes.pushes import STRIDE, latest_push
from phys2real.errors import InputError
from phys2real.estimation.belief import fuse
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.runs.run import Graph, Run
from phys2real.task.settings import ROD_RADIUS

Method = Literal["privileged", "dr", "vlm", "rma", "fused", "filter"]
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_METHOD: Method = "filter"


def _session(run: Run, name: Graph, is_single: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # idle worker threads spin, and take the core that the arm's loop needs
    options.log_severity_level = 3
    if is_single:
        options.add_free_dimension_override_by_name("n", 1)  # known shapes save a third of the time
    return onnxruntime.InferenceSession(run.read_graph(name), options, providers=["CPUExecutionProvider"])


class BatchController:
    """Arrays have one row per table. `privileged` and `vlm` differ only in the prior that the caller gives them."""

    mean: Array
    sigma: Array
    """With `mean`, the belief (n, 2) that the last target was chosen under."""
    ensemble: tuple[Array, Array] | None
    """The students' own mean and sigma at the last step, if the method uses them."""
    doubt: Array | None
    """The probability (n,) that the prior is wrong, if the method can tell."""

    def __init__(self, run: Run, method: str, is_single: bool = False, longest_step: float | None = None) -> None:
        """Targets are cut to `longest_step` [m], to run a policy at a higher rate than it was trained for."""
        if method not in METHODS:
            raise InputError(f"Unknown method {method!r}. Choose one of: {', '.join(METHODS)}.")
        self.method: Method = method
        self._run, self._longest_step, settings = run, longest_step, run.settings
        self._steps_per_push = math.ceil(STRIDE / settings.max_step - 1e-6)
        self._window = 2 * self._steps_per_push if method == "filter" else settings.window
        self._policy = _session(run, "dr" if method == "dr" else "policy", is_single)
        self._estimator = _session(run, "estimator", is_single) if method in ("rma", "fused") else None
        if method == "filter":
            from phys2real.estimation.likelihood import Likelihood  # only this method needs Warp

            self._likelihood = Likelihood(run.obj, ROD_RADIUS)
            self._likelihood.prepare()

    def reset(self, goal: Array, prior_mean: Array, prior_sigma: Array) -> None:
        self._goal, self._prior = goal.astype(np.float32), (prior_mean, prior_sigma)
        self.mean, self.sigma, self.ensemble = prior_mean, prior_sigma, None
        self._frames: Array | None = None
        self._steps, self.doubt = 0, None
        if self.method == "filter":
            from phys2real.estimation.filter import Filter

            self._filter = Filter(self._likelihood, prior_mean, prior_sigma)
            self.doubt = self._filter.doubt

    def step(self, object_pose: Array, rod: Array) -> Array:
        """Targets (n, 2) for tracked object poses (n, 3) and rod positions (n, 2)."""
        last_target = rod if self._frames is None else self._target
        frame = np.concatenate([object_pose, rod, last_target], axis=1, dtype=np.float32)
        if self._frames is None:
            self._frames = np.repeat(frame[:, None], self._window + 1, axis=1)
        self._frames = np.concatenate([self._frames[:, 1:], frame[:, None]], axis=1)

        if self._estimator is not None:
            self.ensemble = self._estimate(self._estimator, self._frames)
            self.mean, self.sigma = fuse(*self._prior, *self.ensemble) if self.method == "fused" else self.ensemble
        if self.method == "filter" and self._steps and self._steps % self._steps_per_push == 0:
            settings, frames = self._run.settings, self._frames.copy()
            frames[..., :3] = without_offset(frames[..., :3], np.array(settings.correction))  # as the graphs do
            push = latest_push(self._run.obj, ROD_RADIUS, settings.period, frames)
            self._filter.update(np.arange(len(push)), push)
            self.mean, self.sigma = self._filter.mean, self._filter.sigma
        self._steps += 1

        inputs: dict[str, Array] = {"frame": frame, "goal": self._goal}
        if self.method != "dr":
            inputs["com"] = self.mean.astype(np.float32)
        self._target: Array = self._policy.run(None, inputs)[0]
        if self._longest_step is not None:
            lengths = np.linalg.norm(move := self._target - rod, axis=1, keepdims=True)
            self._target = rod + move * (self._longest_step / np.maximum(lengths, self._longest_step))
        return self._target

    @staticmethod
    def _estimate(estimator: onnxruntime.InferenceSession, frames: Array) -> tuple[Array, Array]:
        # A few tables at a time keep the students' activations in the processor's cache.
        parts = [estimator.run(None, {"frames": frames[start : start + 32]}) for start in range(0, len(frames), 32)]
        mean, sigma = (np.concatenate(outputs) for outputs in zip(*parts, strict=True))
        return mean, sigma
