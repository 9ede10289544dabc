"""The method `diffusion`: a policy that `imitate` learns from demonstrations, and that takes no belief."""

from collections import deque

import numpy as np

from phys2real.control.method import Method
from phys2real.control.policies import GoalHold, open_session
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import without_offset
from phys2real.runs.run import Run
from phys2real.task.scene import Frame, Scene, nearest_goal


class ActionChunks:
    """Runs a diffusion policy's graph. It plans anew once it has given out all the targets of the last chunk."""

    def __init__(self, graph: bytes, seed: int = 0) -> None:
        self._session = open_session(graph, is_single=False)
        self._planned = next(each.shape[1] for each in self._session.get_inputs() if each.name == "noise")
        self._random = np.random.default_rng(seed)
        self._targets: deque[Array] = deque()
        self._last: Array | None = None

    def next_target(self, pose: Array, rod: Array, goal: Array) -> Array:
        """The targets (n, 2) for objects at `pose` (n, 3) and rods at `rod` (n, 2). Call it at every control step."""
        now = np.hstack([pose, rod])
        steps = np.stack([now if self._last is None else self._last, now], axis=1)
        self._last = now
        if not self._targets:
            # All tables share one draw, so that a trial does not depend on which others run beside it.
            noise = self._random.normal(size=(1, self._planned, 2)).repeat(len(pose), axis=0)
            inputs = {"steps": steps, "goal": goal, "noise": noise}
            (chunk,) = self._session.run(None, {name: values.astype(np.float32) for name, values in inputs.items()})
            self._targets.extend(chunk.swapaxes(0, 1))
        target = self._targets.popleft()
        return np.where(np.isnan(target), rod, target)

    def forget_targets(self, tables: np.ndarray) -> None:
        """Have the rods in this mask (n,) stay where they are until the next chunk."""
        self._targets = deque(np.where(tables[:, None], np.nan, target) for target in self._targets)


class DiffusionPolicy:
    """It holds still at its goal wherever the run's own policies do."""

    graphs = ("diffusion",)

    def __init__(self, run: Run) -> None:
        self._graph = run.read_graph("diffusion")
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

    def forget_targets(self, tables: np.ndarray) -> None:
        self._chunks.forget_targets(tables)

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        pose = without_offset(frame.object_pose, self._settings.correction)
        goal = nearest_goal(self._goal, pose, self._scene.equal_yaws, self._scene.centroid)
        target = self._chunks.next_target(pose, frame.pusher, goal)
        return target if self._hold is None else self._hold.apply(target, frame.pusher, pose, goal)


DIFFUSION = Method(
    policy=DiffusionPolicy,
    learner="phys2real.learning.diffusion:learn",
    summary="it is told nothing, and imitates demonstrations",
    prior="ignored",
    is_scored=False,
    colour="#999999",
)
