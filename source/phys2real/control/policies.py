"""The policies that run a run's ONNX graphs: the teacher, the domain randomisation baseline and the diffusion policy.

Two behaviours are added around the graphs. `GoalHold` keeps the pusher still at the goal despite the tracker's noise,
and `Dither` shakes a policy out of a stall.
"""

import logging
import math
from collections import deque
from functools import lru_cache

import numpy as np
import onnxruntime

from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import Tolerance, length, wrap
from phys2real.runs.info import Graph, among_obstacles
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Frame, Scene, nearest_goal

_log = logging.getLogger(__name__)


@lru_cache(maxsize=12)
def open_session(graph: bytes, is_single: bool) -> onnxruntime.InferenceSession:
    """Return an ONNX Runtime session. It is cached, since a user's method may load a thousand controllers."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # idle worker threads spin, and take the core that the arm's loop needs
    options.log_severity_level = 3
    if is_single:
        options.add_free_dimension_override_by_name("n", 1)  # known shapes save a third of the time
        options.add_free_dimension_override_by_name("scenes", 1)
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class GraphRunner:
    """Runs one of a run's graphs on a scene. Call `reset` before `run`."""

    def __init__(self, run: ConfiguredRun, name: Graph) -> None:
        self._graph = run.read_graph(name)

    def reset(self, scene: Scene, num_envs: int) -> None:
        """Bind those fields of the scene that the graph has inputs for. The others are constants in the graph."""
        self._session = open_session(self._graph, num_envs == 1)
        inputs = *self._session.get_inputs(), *self._session.get_overridable_initializers()
        names = [each.name for each in inputs if each.name in Scene._fields]
        self._scene = {name: np.ascontiguousarray(getattr(scene, name)) for name in names}

    def run(self, rows: slice = slice(None), **inputs: Array) -> list[Array]:
        """Return the graph's outputs for these rows of the inputs and of the scene."""
        scene = {name: values if len(values) == 1 else values[rows] for name, values in self._scene.items()}
        given = {name: values[rows].astype(np.float32) for name, values in inputs.items()}
        return self._session.run(None, scene | given)


ENTERING_SHARE = 0.7
"""The hold begins when one pose is within this share of the tolerance."""
LEAVING_SHARE = 0.85
"""It ends when the mean of the last `AVERAGED_POSES` is beyond this share, by `SURE_SIGMAS` standard errors."""
AVERAGED_POSES = 8
SURE_SIGMAS = 2.5
_FAR = 4.0
"""One pose that is this many tolerances away ends the hold by itself."""
_DISPLACED = 0.004
"""A pusher that has been moved this far stays where it now is, since the way back may cross the object [m]."""


class GoalHold:
    """Keeps the pusher still while the object is at its goal, with hysteresis against the tracker's noise."""

    def __init__(self, tolerance: Tolerance, num_envs: int) -> None:
        self._tolerance = np.array(tolerance)
        self._is_set = np.zeros(num_envs, bool)
        self._place = np.zeros((num_envs, 2))
        self._errors = np.full((AVERAGED_POSES, num_envs, 3), np.nan)
        """The latest pose errors, oldest first. Those from before the hold began are NaN."""

    def release(self, changed: np.ndarray) -> None:
        """End the hold in the environments of this mask (n,), as when their goals change."""
        self._is_set &= ~changed

    def apply(self, target: Array, rod: Array, pose: Array, goal: Array) -> Array:
        """Return the targets (n, 2), with the pusher held still wherever the object is at its goal.

        Args:
            target: The policy's targets (n, 2).
            rod: The pushers' positions (n, 2).
            pose: The objects' poses (n, 3).
            goal: The goal poses (n, 3).
        """
        error = pose - goal
        error[:, 2] = wrap(error[:, 2])
        self._errors = np.concatenate([self._errors[1:], error[None]])
        self._is_set &= _is_within(error, _FAR * self._tolerance) & ~self._has_strayed()
        self._errors[:, ~self._is_set] = np.nan

        sets_now = ~self._is_set & _is_within(error, ENTERING_SHARE * self._tolerance)
        is_placed_anew = sets_now | (length(rod - self._place) > _DISPLACED)
        self._place[is_placed_anew] = rod[is_placed_anew]
        self._is_set |= sets_now
        return np.where(self._is_set[:, None], self._place, target)

    def _has_strayed(self) -> np.ndarray:
        """Return whether (n,) the mean error is significantly beyond the tolerance. That takes at least two poses."""
        count = np.isfinite(self._errors[..., :1]).sum(axis=0)
        mean = np.nansum(self._errors, axis=0) / count
        squares = np.nansum((self._errors - mean) ** 2, axis=0)
        sigma = np.sqrt(squares / (count * np.maximum(count - 1, 1)))
        distance, angle = LEAVING_SHARE * self._tolerance
        allowed = distance + SURE_SIGMAS * sigma[:, :2].mean(axis=1), angle + SURE_SIGMAS * sigma[:, 2]
        return (count[:, 0] > 1) & ~_is_within(mean, allowed)


def _is_within(error: Array, tolerance: Array | tuple[Array, Array]) -> np.ndarray:
    distance, angle = tolerance
    return (length(error[:, :2]) <= distance) & (np.abs(error[:, 2]) <= angle)


STALL_STEPS = 8
STALL_MOTION = 0.0015
"""A policy has stalled if, in `STALL_STEPS`, the object moves less than this [m] and the pusher less than a step."""


class Dither:
    """Adds noise to the pose that a stalled policy sees.

    A policy can come to rest just short of its goal, or circle in a small loop. A noisy tracker would end that, but a
    very exact one gives the same input, and so the same action, for ever.
    """

    def __init__(self, sigma: float, gyration_radius: float, max_step: float) -> None:
        """Start with no history.

        Args:
            sigma: The standard deviation of the noise [m].
            gyration_radius: The object's radius of gyration, which converts between yaw and distance [m].
            max_step: The pusher's longest move [m].
        """
        self._sigma = sigma
        self._to_metres = np.array([1.0, 1.0, gyration_radius])
        self._max_step = max_step
        self._poses: deque[Array] = deque(maxlen=STALL_STEPS)
        self._rods: deque[Array] = deque(maxlen=STALL_STEPS)
        self._random = np.random.default_rng(0)

    def apply(self, pose: Array, rod: Array) -> Array:
        """Return the poses (n, 3) to show the policy, given the tracked poses and the pushers' positions (n, 2)."""
        self._poses.append(pose)
        self._rods.append(rod)
        if len(self._poses) < STALL_STEPS:
            return pose
        # All environments share one draw, so that a trial does not depend on which others run beside it.
        noise = self._random.normal(0.0, self._sigma, 3) / self._to_metres
        return pose + self._has_stalled()[:, None] * noise

    def _has_stalled(self) -> np.ndarray:
        poses = np.array(self._poses)
        poses[..., 2] = np.unwrap(poses[..., 2], axis=0)
        earlier, later = np.split(poses, 2)
        motion = np.abs(later.mean(axis=0) - earlier.mean(axis=0)) * self._to_metres
        rods = np.array(self._rods)
        is_rod_near = length(rods - rods.mean(axis=0)).max(axis=0) < self._max_step
        return is_rod_near & (length(motion[:, :2]) + motion[:, 2] < STALL_MOTION)


class _GraphPolicy:
    """A policy that runs one graph, or its variant for obstacles. It aims for the nearest yaw that meets the goal."""

    graphs: tuple[Graph]
    accepts_rescue = True
    accepts_prediction = True

    def __init__(self, run: ConfiguredRun) -> None:
        (name,) = self.graphs
        self._without_obstacles = GraphRunner(run, name)
        self._among_obstacles = self._without_obstacles
        if run.has_graph(among_obstacles(name)):
            self._among_obstacles = GraphRunner(run, among_obstacles(name))
        self._settings = run.settings
        self._trained_step = run.info.settings.as_trained.max_step

    def reset(self, scene: Scene, goal: Array) -> None:
        self._graph = self._among_obstacles if scene.has_obstacles else self._without_obstacles
        self._graph.reset(scene, len(goal))
        self._scene = scene
        self._goal = goal
        self._hold = GoalHold(self._settings.tolerances.fine, len(goal)) if self._settings.holds_still else None
        self._dither = None
        if sigma := self._settings.preset.stall_dither:
            self._dither = Dither(sigma, float(scene.gyration_radius[0]), self._trained_step)

    def set_goal(self, scene: Scene, goal: Array) -> None:
        """Go on to other goals (n, 3). The hold ends only where the goal has changed."""
        if scene is not self._scene:
            self.reset(scene, goal)
        if self._hold is not None:
            self._hold.release((goal != self._goal).any(axis=1))
        self._goal = goal

    def _target(self, frame: Frame, **inputs: Array) -> Array:
        pose = without_offset(frame.object_pose, self._settings.twin.correction)
        goal = nearest_goal(self._goal, pose, self._scene.equal_yaws, self._scene.centroid)
        if self._dither is not None:
            frame = frame._replace(object_pose=self._dither.apply(frame.object_pose, frame.pusher))
        (target,) = self._graph.run(slice(None), frame=frame.joined(), goal=goal, **inputs)
        return target if self._hold is None else self._hold.apply(target, frame.pusher, pose, goal)


class Teacher(_GraphPolicy):
    """The policy that is conditioned on a centre of mass. It is given the belief's mean."""

    graphs = ("policy",)

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        return self._target(frame, com=beliefs.mean)


class Baseline(_GraphPolicy):
    """The policy that was trained with domain randomisation alone, and takes no belief."""

    graphs = ("dr",)

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        return self._target(frame)


class ActionChunks:
    """Runs a diffusion policy's graph. It predicts a chunk of targets, and predicts anew once all are used."""

    def __init__(self, graph: bytes, seed: int = 0) -> None:
        self._session = open_session(graph, is_single=False)
        self._planned = next(each.shape[1] for each in self._session.get_inputs() if each.name == "noise")
        self._random = np.random.default_rng(seed)
        self._targets: deque[Array] = deque()
        self._last: Array | None = None

    def next_target(self, pose: Array, rod: Array, goal: Array) -> Array:
        """Return the next targets (n, 2). Call it at every control step.

        Args:
            pose: The objects' poses (n, 3).
            rod: The pushers' positions (n, 2).
            goal: The goal poses (n, 3).
        """
        now = np.hstack([pose, rod])
        steps = np.stack([now if self._last is None else self._last, now], axis=1)
        self._last = now
        if not self._targets:
            # All environments share one draw, so that a trial does not depend on which others run beside it.
            noise = self._random.normal(size=(1, self._planned, 2)).repeat(len(pose), axis=0)
            inputs = {"steps": steps, "goal": goal, "noise": noise}
            (chunk,) = self._session.run(None, {name: values.astype(np.float32) for name, values in inputs.items()})
            self._targets.extend(chunk.swapaxes(0, 1))
        target = self._targets.popleft()
        return np.where(np.isnan(target), rod, target)

    def forget_targets(self, moved: np.ndarray) -> None:
        """Hold the pushers of this mask (n,) still until the next chunk."""
        self._targets = deque(np.where(moved[:, None], np.nan, target) for target in self._targets)


class DiffusionPolicy:
    """The policy that `imitate` learns from demonstrations. It takes no belief."""

    graphs = ("diffusion",)

    def __init__(self, run: ConfiguredRun) -> None:
        self._graph = run.read_graph("diffusion")
        if not math.isclose(run.settings.rate, learned := run.info.settings.rate):
            _log.warning("Warning: the diffusion policy was learned at %g Hz, and may fail at another rate.", learned)
        self._settings = run.settings

    def reset(self, scene: Scene, goal: Array) -> None:
        self._chunks = ActionChunks(self._graph)
        self._hold = GoalHold(self._settings.tolerances.fine, len(goal)) if self._settings.holds_still else None
        self._goal = goal
        self.set_goal(scene, goal)

    def set_goal(self, scene: Scene, goal: Array) -> None:
        if self._hold is not None:
            self._hold.release((goal != self._goal).any(axis=1))
        self._scene = scene
        self._goal = goal

    def forget_targets(self, moved: np.ndarray) -> None:
        self._chunks.forget_targets(moved)

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        pose = without_offset(frame.object_pose, self._settings.twin.correction)
        goal = nearest_goal(self._goal, pose, self._scene.equal_yaws, self._scene.centroid)
        target = self._chunks.next_target(pose, frame.pusher, goal)
        return target if self._hold is None else self._hold.apply(target, frame.pusher, pose, goal)
