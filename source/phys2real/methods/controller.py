"""The controller that a robot program calls once per period."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from phys2real.errors import InputError, Phys2RealError
from phys2real.estimation.belief import CONTRADICTION, Belief, finite_numbers
from phys2real.estimation.prior import read_prior, require_on_object, shape_prior, write_prior
from phys2real.geometry.arrays import Array
from phys2real.methods.batch import DEFAULT_METHOD, BatchController
from phys2real.runs.run import Run

MAX_OBJECT_DISTANCE = 2.0
"""From the base [m]. A pose beyond it is in other units or in another frame."""

_log = logging.getLogger(__name__)


def _pose(values: Sequence[float] | Array, name: str) -> tuple[float, float, float]:
    x, y, yaw = finite_numbers(values, name, "x", "y", "yaw")
    return x, y, math.remainder(yaw, math.tau)


class Controller:
    """Chooses the rod's next target, and learns the centre of mass (CoM) from how the object has moved.

    Poses are (x, y, yaw) in the robot's base frame, in metres and radians. A call that raises `InputError` changes
    nothing, so the next one may carry on.
    """

    def __init__(self, run: Run, prior: Belief | None = None, method: str = DEFAULT_METHOD) -> None:
        self._batch = BatchController(run, method, is_single=True)
        if prior is None:
            if method == "privileged":
                raise InputError("The method 'privileged' needs the true centre of mass. Give it as the prior's mean.")
            prior = shape_prior(run.obj)
            if method in ("vlm", "fused", "filter"):
                _log.warning("No prior given: using the centroid at uniform density, with a wide sigma (%s).", prior)
        if not isinstance(prior, Belief):
            raise InputError(f"The prior must be a Belief(mean=(x, y), sigma=(x, y)), not {prior!r:.80}.")
        require_on_object(prior, run.obj)
        self.run, self.prior, self.method = run, prior, method
        self._has_goal = False

    @classmethod
    def load(cls, run: str | Path, prior: Belief | str | Path | None = None, method: str | None = None) -> "Controller":
        """Open a run folder, or a shipped run by name. `prior` may also be the path of a prior file."""
        opened = Run.open(run)
        belief = read_prior(Path(prior), opened.obj) if isinstance(prior, str | Path) else prior
        return cls(opened, belief, DEFAULT_METHOD if method is None else method)

    @property
    def period(self) -> float:
        """Seconds between calls of `step`."""
        return self.run.settings.period

    @property
    def belief(self) -> Belief:
        """The CoM as the method now has it. It stays the prior for `privileged`, `vlm` and `dr`."""
        return Belief(self._batch.mean[0].tolist(), self._batch.sigma[0].tolist()) if self._has_goal else self.prior

    @property
    def ensemble_belief(self) -> Belief | None:
        """The students' own estimate at the last step; None before it, and for methods that do not use them."""
        if not self._has_goal or self._batch.ensemble is None:
            return None
        mean, sigma = self._batch.ensemble
        return Belief(mean[0].tolist(), sigma[0].tolist())

    @property
    def prior_is_contradicted(self) -> bool:
        """Whether this trial's pushes say that the prior is very likely wrong. Only `filter` can tell."""
        return self._has_goal and self._batch.doubt is not None and bool(self._batch.doubt[0] > CONTRADICTION)

    def save_belief(self, path: str | Path) -> None:
        """Write `belief` into a new prior file, for a later trial to start from."""
        write_prior(Path(path), self.belief, self.run.obj, f"the belief of the method {self.method}")

    def reset(self, goal: Sequence[float] | Array) -> None:
        """Start a new trial: forget the pushes so far, and go back to the prior."""
        x, y, yaw = _pose(goal, "goal")
        area = self.run.settings.goal_area
        if not area.contains(x, y, tolerance=1e-6):
            raise InputError(
                f"The goal ({x:g}, {y:g}) is unreachable: the rod could not get around the object there. "
                f"Choose one {area.describe()}."
            )
        self._batch.reset(np.array([[x, y, yaw]]), np.array([self.prior.mean]), np.array([self.prior.sigma]))
        self._has_goal, self._has_warned = True, False

    def step(self, object_pose: Sequence[float] | Array, pusher_xy: Sequence[float] | Array) -> tuple[float, float]:
        """Where to move the rod, in a straight line, over the next period. It is always inside the workspace."""
        if not self._has_goal:
            raise InputError("There is no goal yet. Call reset(goal) before step.")
        pose, rod = _pose(object_pose, "object_pose"), finite_numbers(pusher_xy, "pusher_xy", "x", "y")
        settings = self.run.settings
        if math.hypot(*pose[:2]) > MAX_OBJECT_DISTANCE:
            raise InputError(
                f"The object at ({pose[0]:g}, {pose[1]:g}) is more than {MAX_OBJECT_DISTANCE:g} m from the robot. "
                "Give its pose in metres, in the base frame."
            )
        if not settings.workspace.contains(rod[0], rod[1], tolerance=settings.max_step):
            raise InputError(
                f"The rod at ({rod[0]:g}, {rod[1]:g}) is more than a step outside the workspace. "
                f"First move it to {settings.workspace.describe()}."
            )
        x, y = self._batch.step(np.array([pose]), np.array([rod]))[0].tolist()
        if not math.isfinite(x + y):
            raise Phys2RealError(f"The policy in {self.run.folder} gave a target that is not finite. Train it again.")
        if self.prior_is_contradicted and not self._has_warned:
            self._has_warned = True
            _log.warning("The pushes contradict the prior (%s). The estimate so far: %s.", self.prior, self.belief)
        return x, y
