"""Running a method in many environments at once. `Controller` does so for one, and `eval` for thousands.

Every method, built in or not, passes through the same checks: its output must be finite and of the right shape, and
its targets are limited to one step and to the workspace. Where there are obstacles or a table's edge, a `Navigator`
also gives the policy waypoints and guards its pushes. At another speed or rate than the run was trained at, a `Pacer`
allows for the delays, and each step is measured from the last target and not from the pusher, which trails it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import shapely

from phys2real.control.method import (
    AcceptsPrediction,
    AcceptsRescue,
    FindsRoutes,
    ForgetsTargets,
    MayBeUnscored,
    ObservesTrail,
    Probes,
    TakesNewRun,
    give_goal,
)
from phys2real.control.mpc import StallRecovery
from phys2real.control.pacing import Pacer
from phys2real.control.registry import require_method
from phys2real.control.routing.guard import RecentMotion
from phys2real.control.routing.navigator import Navigator
from phys2real.control.routing.plan import ComAreas, polygons_to_avoid
from phys2real.core.belief import Beliefs
from phys2real.core.errors import Phys2RealError
from phys2real.core.plugins import describe
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import dot, length
from phys2real.geometry.workspaces import kept_in_polygon, limited_target
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.sensors import Trail
from phys2real.task.scene import FREE, ROUND, Frame, Scene, nearest_goal
from phys2real.task.surroundings import Layout

_FARTHEST = 1e3
"""A target or a centre of mass that is farther away than this cannot be meant in metres."""
_OFF_COURSE = 0.02
"""A pusher that is this far from the line to its last target was moved by someone else [m]."""


class MethodError(Phys2RealError):
    """A method raised an exception, or returned an unusable target or belief."""


class BatchController:
    """Runs the method of a given name on a run. Arrays have one row for each environment."""

    beliefs: Beliefs
    """The beliefs under which the last targets were chosen, or the prior before the first step."""
    _policy_goal: Array

    def __init__(self, run: ConfiguredRun, name: str) -> None:
        self.name = name
        self.method = require_method(name, run)
        self._run = run
        self._first_outline = shapely.Polygon(run.obj.outline)
        self.com_areas = ComAreas(run.obj, self.method)
        self._scene = self._first_scene = run.scene
        self.navigator: Navigator | None = None
        """It is None unless an obstacle is within reach, or the table has an edge."""
        self._goal: Array | None = None
        self._max_step = run.longest_step
        self._reach = run.greatest_lead(run.longest_step)
        self._pacer: Pacer | None = None
        self._has_polygon = bool(run.workspace.polygon)
        with self._guarded("start"):
            self._estimator, self._policy = self.method.build(run)

    @property
    def is_scored(self) -> bool:
        """Whether `beliefs` is an estimate. For a method from a factory, this is known only after `reset`."""
        return self.method.is_scored and (not isinstance(self._estimator, MayBeUnscored) or self._estimator.is_scored)

    @property
    def is_probing(self) -> np.ndarray:
        """(n,): whether the last target was chosen to learn from, and not to reach the goal."""
        return self._policy.is_probing if isinstance(self._policy, Probes) else np.zeros(len(self.beliefs.mean), bool)

    def reset(self, goal: Array, prior: Beliefs, layouts: Sequence[Layout] | None = None) -> None:
        """Start a trial in each environment. Where the goal has no safe route, the pusher will hold still.

        Args:
            goal: The goal poses (n, 3), or positions (n, 2) at which any yaw will do.
            prior: The prior of each environment.
            layouts: The obstacles of each environment. By default, the run's.
        """
        self._goal = None
        self.beliefs = prior
        self._layouts = [self._run.surroundings.obstacles] * len(goal) if layouts is None else layouts
        self._pacer = Pacer(self._run, len(goal)) if self._run.is_paced else None
        self._recent = RecentMotion(self._run.settings, len(goal))
        self._last_move: tuple[Array, Array] | None = None
        self._renew_navigator()
        with self._guarded("reset"):
            self._estimator.reset(self._first_scene, Beliefs(prior.mean.copy(), prior.sigma.copy()))
            self._policy.reset(*self._aim_at(goal))

    def set_goal(self, goal: Array) -> None:
        """Go on to other goals. The estimator keeps what it has learned."""
        with self._guarded("take a new goal"):
            give_goal(self._policy, *self._aim_at(goal))

    def set_obstacles(self, layouts: Sequence[Layout]) -> None:
        """Replace each environment's obstacles, and keep the goals. It replans only if one within reach has changed."""
        before, self._layouts = self._layouts, layouts
        pairs = zip(before, layouts, strict=True)
        if any(polygons_to_avoid(self._run, old) != polygons_to_avoid(self._run, new) for old, new in pairs):
            self._renew_navigator()

    def set_run(self, run: ConfiguredRun) -> None:
        """Take in the same run with a changed outline or table. The estimator keeps the first outline."""
        self._run = run
        self._scene = run.scene
        if self._pacer is not None:
            self._pacer.run = run
        outline_error = self._first_outline.hausdorff_distance(shapely.Polygon(run.obj.outline))
        self.com_areas = ComAreas(run.obj, self.method, outline_error)
        with self._guarded("take a new outline or table"):
            if isinstance(self._policy, TakesNewRun):
                self._policy.set_run(run)
        if self._goal is not None:
            self._renew_navigator()

    def step(self, object_pose: Array, rod: Array, trail: Trail | None = None, needs_routes: bool = False) -> Array:
        """Update the beliefs, and return the pushers' next targets (n, 2), within every limit.

        Args:
            object_pose: The tracked poses (n, 3).
            rod: The pushers' positions (n, 2).
            trail: What was measured since the last step, for estimators that use it.
            needs_routes: Whether to raise `NoRouteError` if an environment has no route. Otherwise it holds still.
        """
        last_target = rod if self._last_move is None else self._last_move[1]
        was_moved = self._is_off_course(rod)
        pending = np.where(was_moved[:, None], rod, last_target)
        if self._pacer is not None:
            pending = self._pacer.set_points(rod, pending, was_moved)
        with self._guarded("step"):
            if self.navigator is not None:
                goals_ahead = self.navigator.goals_ahead(object_pose, self.beliefs)
                for refusal in filter(None, self.navigator.refusals if needs_routes else ()):
                    raise refusal
                self._lead(goals_ahead)
            if was_moved.any() and isinstance(self._policy, ForgetsTargets):
                self._policy.forget_targets(was_moved.copy())
            if trail is not None and isinstance(self._estimator, ObservesTrail):
                self._estimator.observe_trail(trail)
            frame = Frame(object_pose.copy(), rod.copy(), last_target.copy())
            self.beliefs = self._checked(self._estimator.update(frame), len(rod))
            wanted = self._wanted(frame._replace(last_target=pending.copy()))
        target = self._safe(Frame(object_pose, rod, pending), wanted, was_moved)
        self._last_move = rod.copy(), target
        return target

    def _wanted(self, frame: Frame) -> Array:
        """The policy's targets (n, 2)."""

        def act(shown: Frame, beliefs: Beliefs) -> Array:
            return self._numbers(self._policy.act(shown, beliefs), "a target", len(frame.pusher))

        if self._pacer is not None and isinstance(self._policy, AcceptsPrediction) and self._policy.accepts_prediction:
            scene = self._policy_scene
            goal = nearest_goal(self._policy_goal, frame.object_pose, scene.equal_yaws, scene.centroid)
            return self._pacer.aim(act, frame, self.beliefs, goal)
        return act(frame, self.beliefs)

    def _safe(self, frame: Frame, wanted: Array, was_moved: np.ndarray) -> Array:
        """The `wanted` targets (n, 2), within one step and the workspace, and as far as the navigator allows."""
        navigator, pacer = self.navigator, self._pacer
        start = frame.pusher if pacer is None else frame.last_target
        may_rescue = self._is_led and isinstance(self._policy, AcceptsRescue) and self._policy.accepts_rescue
        if navigator is not None and may_rescue:
            self._rescue_stalled(navigator, wanted, frame.object_pose, start)
        if navigator is not None:
            wanted = navigator.guarded(frame, wanted, self.beliefs, was_moved)
            if pacer is None:
                return wanted
        target = self._limited(start, wanted, self._max_step)
        return target if pacer is None else pacer.send(start, target)

    def _rescue_stalled(self, navigator: Navigator, wanted: Array, tracked: Array, rod: Array) -> None:
        """Overwrite the `wanted` targets (n, 2) in the environments where the policy has stalled on its route."""
        poses = without_offset(tracked, self._run.settings.twin.correction)
        for row in np.flatnonzero(~self.is_probing).tolist():
            follower = navigator.followers[row]
            if (
                follower is not None
                and (target := self._rescue.target(row, follower, poses[row], rod[row], self.beliefs)) is not None
            ):
                wanted[row] = target

    def _is_off_course(self, rod: Array) -> np.ndarray:
        """Whether (n,) each pusher has left the line from where it was to its last target."""
        if self._last_move is None:
            return np.zeros(len(rod), bool)
        start, target = self._last_move
        move = target - start
        share = (dot(rod - start, move) / length(move) ** 2).clip(0.0, 1.0)
        return length(rod - start - share[:, None] * move) > max(
            _OFF_COURSE, self._reach / (2 if self._pacer is None else 1)
        )

    def _renew_navigator(self) -> None:
        run = self._run
        has_hazards = run.surroundings.table or any(polygons_to_avoid(run, layout) for layout in set(self._layouts))
        self.navigator = None
        if has_hazards:
            limit = partial(self._limited, longest=self._reach)
            self.navigator = Navigator(run, self._layouts, self.com_areas, limit, self._recent)
        if self._goal is not None:
            self.set_goal(self._goal)

    def _limited(self, rod: Array, wanted: Array, longest: float) -> Array:
        target = limited_target(rod, wanted - rod, self._scene.workspace, longest)
        return kept_in_polygon(rod, target, self._scene.boundary, longest) if self._has_polygon else target

    @property
    def _is_led(self) -> bool:
        """Whether the policy is given waypoints, and not the final goal."""
        has_routes = self.navigator is not None and self.navigator.has_routes
        return has_routes and not (isinstance(self._policy, FindsRoutes) and self._policy.finds_routes)

    def _lead(self, goals_ahead: Array) -> None:
        if self._is_led and not np.array_equal(goals_ahead, self._policy_goal):
            self._policy_goal = goals_ahead
            give_goal(self._policy, self._policy_scene, goals_ahead.copy())

    def _aim_at(self, goal: Array) -> tuple[Scene, Array]:
        """Plan for new goals, and return the scene and the goal poses (n, 3) to give the policy.

        A position becomes a pose, in a scene where any yaw will do. At a waypoint the yaw always counts, unless the
        object is round.
        """
        self._goal = goal
        if self._pacer is not None:
            self._pacer.decide_anew()
        scene = self._scene
        if goal.shape[1] == 2:
            scene = scene._replace(equal_yaws=np.array([FREE], np.float32))
        if self.navigator is not None:
            self.navigator.set_goal(goal, self.beliefs)
            scene = scene._replace(obstacles=self.navigator.obstacles)
        if self._is_led:
            self._rescue = StallRecovery(self._run, scene, len(goal))
            scene = scene._replace(equal_yaws=np.where(self._scene.equal_yaws == ROUND, ROUND, 1).astype(np.float32))
        self._policy_scene = scene
        self._policy_goal = np.pad(goal, ((0, 0), (0, 3 - goal.shape[1])))
        return scene, self._policy_goal.copy()

    @contextmanager
    def _guarded(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (Phys2RealError, MemoryError):
            raise
        except Exception as error:
            raise MethodError(f"The method {self.name!r} failed to {doing}: {describe(error)}. Fix it.") from error

    def _checked(self, beliefs: Any, num_envs: int) -> Beliefs:
        if not isinstance(beliefs, Beliefs):
            raise MethodError(f"The method {self.name!r} gave {type(beliefs).__name__} as its belief. Return Beliefs.")
        mean = self._numbers(beliefs.mean, "a belief's mean", num_envs)
        sigma = self._numbers(beliefs.sigma, "a belief's sigma", num_envs, limit=np.inf)
        if (sigma <= 0).any():
            raise MethodError(f"The method {self.name!r} gave a sigma that is not above zero. Fix it.")
        return beliefs._replace(mean=mean, sigma=sigma)

    def _numbers(self, values: Any, what: str, num_envs: int, limit: float = _FARTHEST) -> Array:
        """Return `values` as a new array (num_envs, 2), or raise `MethodError`."""
        array = np.array(values, dtype=float)
        if array.shape != (num_envs, 2):
            raise MethodError(
                f"The method {self.name!r} gave {what} of shape {array.shape} for {num_envs} environment(s). "
                "Return x and y for each."
            )
        is_usable = (np.abs(array) < limit).all(axis=1)
        if not is_usable.all():
            x, y = array[~is_usable][0]
            raise MethodError(
                f"The method {self.name!r} gave {what} that is not finite or not in metres: ({x:g}, {y:g}). "
                "Fix it, or train its run again if it is a built-in one."
            )
        return array
