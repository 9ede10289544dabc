"""`Controller`: the interface through which a robot's program runs a policy, with one call for each control period.

It checks and converts the program's input, and passes it to a `BatchController` of one environment.
"""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Sequence, Sized
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import ArrayLike
from pydantic import ValidationError

from phys2real.control.batch import BatchController
from phys2real.control.method import Method
from phys2real.control.registry import DEFAULT_METHOD, default_method
from phys2real.control.routing.navigator import require_route
from phys2real.control.routing.plan import RoutePlan, polygons_to_avoid
from phys2real.core.belief import CONTRADICTION, Belief, Beliefs, finite_numbers
from phys2real.core.errors import InputError
from phys2real.estimation.prior import read_prior, require_on_object, shape_prior, write_prior
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.contact_outline import with_known_overhangs
from phys2real.objects.model import LARGEST_OBJECT, PushObject, read_polygon
from phys2real.objects.outline import enclosing, width_across
from phys2real.objects.pusher import GREATEST_RADIUS, SHAPES, Pusher
from phys2real.runs.compatibility import departures, require_pushable_in_task, require_room, unready_for_obstacles
from phys2real.runs.run import ConfiguredRun, GivenObject
from phys2real.sim.sensors import Trail
from phys2real.task.scene import GoalYaw
from phys2real.task.surroundings import Layout, Obstacle, TablePolygon, read_obstacles, read_table
from phys2real.task.workspace import PolygonWorkspace, Workspace, checked_polygon

_log = logging.getLogger(__name__)


MAX_OBJECT_DISTANCE = 2.0
"""An object farther than this from the base is assumed to be given in the wrong unit or frame [m]."""

MAX_ROWS_BETWEEN = 10_000


class Controller:
    """Chooses the pusher's next target, and estimates the object's centre of mass (CoM) from how it moves.

    Poses are (x, y, yaw) in the robot's base frame, in metres and radians. A run that was trained in a twin takes poses
    as that cell's tracker reports them, and goals as they truly are.

    A call that raises `InputError` changes nothing, so the next one may carry on. If a method fails, it raises
    `Phys2RealError`; call `reset` before going on. The controller limits targets, but not forces, and it cannot tell
    that a pose is stale.
    """

    def __init__(self, run: ConfiguredRun, prior: Belief | None = None, method: str = DEFAULT_METHOD) -> None:
        """Make a controller for a run that is already open. Most programs call `load` instead.

        Args:
            run: The run, with its object.
            prior: A belief about the CoM. By default, the centroid at uniform density, with a wide sigma.
            method: A method's name, or `module:attribute`.
        """
        self._batch = BatchController(run, method)
        if prior is None:
            if self.definition.prior == "truth":
                raise InputError(f"The method {method!r} needs the true centre of mass. Give it as the prior's mean.")
            prior = shape_prior(run.obj)
            if self.definition.prior == "used":
                _log.warning("No prior given: using the centroid at uniform density, with a wide sigma (%s).", prior)
        if not isinstance(prior, Belief):
            raise InputError(f"The prior must be a Belief(mean=(x, y), sigma=(x, y)), not {prior!r:.80}.")
        require_on_object(prior, run.obj)
        self.run = run
        self.prior = prior
        self.method = method
        self.obstacles: Layout = ()
        """The obstacles of the present trial."""
        self._has_goal = False
        self._has_warned = False
        self._call_rate: CallRateMonitor | None = CallRateMonitor(self.period)

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str] | ConfiguredRun,
        prior: Belief | str | Path | None = None,
        method: str | None = None,
        *,
        task: str | Path | None = None,
        object: GivenObject | None = None,
        pusher: str | None = None,
        pusher_radius: float | None = None,
        workspace: ArrayLike | None = None,
        goal_yaw: GoalYaw | None = None,
        table: ArrayLike | None = None,
        push_anyway: bool = False,
        speed: float | None = None,
        rate: float | None = None,
    ) -> "Controller":
        """Open a run folder, or a shipped run by name.

        Args:
            run: A folder, a shipped run's name such as "any", or the run that a method's factory is given.
            prior: A belief about the centre of mass, or the path of a prior file.
            method: A method's name, or `module:attribute`. By default `filter`, if the run has its graph.
            task: A task file. The other keywords override it.
            object: An object's folder or built-in name, or an outline: the corners (x, y) of a simple polygon [m].
                Poses and beliefs are then of the frame that those corners are in.
            pusher: The kind of pusher, in its standard size: "rod", "foot" or "hand". By default, the task's.
            pusher_radius: The pusher's radius [m].
            workspace: The corners (x, y) of a polygon in the base frame [m], which the pusher's centre stays in.
            goal_yaw: Which yaws satisfy a goal: its own ("exact"); its own, or any for a round object
                ("unless_round"); each at which the object looks the same ("symmetric"); or any ("free").
            table: The corners (x, y) of the table's top in the base frame [m]. The centre of mass is kept on it.
            push_anyway: Whether to accept an object that the pusher is likely to topple, roll or miss, or that the
                wrist would meet. A bare outline has no height, and is never refused for these.
            speed: The pusher's top speed, from 0.05 to 0.5 m/s. By default, the task's.
            rate: How often `step` is called, from 2.5 to 20 Hz. By default the task's, or more if the speed needs it.
        """
        opened = configure_run(run, task, object, pusher, pusher_radius, workspace, goal_yaw, table, push_anyway)
        opened = opened.with_pace(speed, rate)
        if any(given is not None for given in (task, object, pusher, pusher_radius, workspace, speed, rate)):
            for departure in departures(opened):
                _log.warning("Warning: %s", departure)
        belief = read_prior(Path(prior), opened.obj) if isinstance(prior, str | Path) else prior
        return cls(opened, belief, default_method(opened) if method is None else method)

    @property
    def definition(self) -> Method:
        """The `Method` that the name `method` stands for."""
        return self._batch.method

    @property
    def period(self) -> float:
        """The time between calls of `step` [s]."""
        return self.run.settings.period

    @property
    def belief(self) -> Belief:
        """The present belief about the CoM, in the object's frame. `privileged`, `vlm` and `dr` keep the prior."""
        return self._batch.beliefs.row(0) if self._has_goal else self.prior

    @property
    def ensemble_belief(self) -> Belief | None:
        """The adaptation ensemble's own estimate. It is None before the first step, and for methods without one."""
        ensemble = self._batch.beliefs.ensemble if self._has_goal else None
        return None if ensemble is None else ensemble.row(0)

    @property
    def prior_is_contradicted(self) -> bool:
        """Whether this trial's pushes say that the prior is very likely wrong. Only the filter can tell."""
        doubt = self._batch.beliefs.doubt if self._has_goal else None
        return doubt is not None and bool(doubt[0] > CONTRADICTION)

    @property
    def is_probing(self) -> bool:
        """Whether the method `probe` is still pushing to learn, and has yet to head for the goal."""
        return self._has_goal and bool(self._batch.is_probing[0])

    def save_belief(self, path: str | Path) -> None:
        """Write `belief` into a new prior file, for a later trial to start from."""
        write_prior(Path(path), self.belief, self.run.obj, f"the belief of the method {self.method}")

    def reset(self, goal: Sequence[float] | Array, obstacles: Sequence[Obstacle | ArrayLike] | None = None) -> None:
        """Start a new trial: forget the pushes so far, and go back to the prior.

        Planning among obstacles takes a fraction of a second. A goal is refused if the pusher could not get around the
        object there, if it is at an obstacle, or if the CoM could be over the table's edge.

        Args:
            goal: A pose, or a position (x, y) at which any yaw will do.
            obstacles: Each is the corners (x, y) of a polygon, or an `Obstacle` with a height. By default, the task's.
        """
        layout = self.run.surroundings.obstacles if obstacles is None else read_obstacles(obstacles)
        checked = self._checked_goal(goal, layout, self.prior)
        if obstacles is not None and layout and not self.obstacles and (warning := unready_for_obstacles(self.run)):
            _log.warning("Warning: %s", warning)
        self._batch.reset(checked, Beliefs.of(self.prior), [layout])
        self.obstacles = layout
        self._goal = checked[0]
        self._has_goal = True
        self._has_warned = False

    def set_goal(self, goal: Sequence[float] | Array) -> None:
        """Go on to another goal, and keep what has been learned of the centre of mass."""
        if self._has_goal:
            checked = self._checked_goal(goal, self.obstacles, self.belief)
            self._batch.set_goal(checked)
            self._goal = checked[0]
        else:
            self.reset(goal)

    def set_obstacles(self, obstacles: Sequence[Obstacle | ArrayLike]) -> None:
        """Go on to the same goal among other obstacles, and keep what has been learned. It plans, as `reset` does.

        Obstacles that neither the object nor the arm could reach from the workspace are ignored, and cost no planning.
        """
        if not self._has_goal:
            raise InputError("There is no goal yet. Give the obstacles to reset(goal, obstacles).")
        layout = read_obstacles(obstacles)
        if polygons_to_avoid(self.run, layout) != polygons_to_avoid(self.run, self.obstacles):
            self._require_safe(self._goal, layout, self.belief)
        self._batch.set_obstacles([layout])
        self.obstacles = layout

    @property
    def table(self) -> TablePolygon:
        """The corners (x, y) of the table's top in the base frame [m], anticlockwise. Empty for an endless table."""
        return self.run.surroundings.table

    def set_table(self, polygon: ArrayLike) -> None:
        """Replace the table's top by these corners (x, y), also for later trials. An empty list is an endless table.

        During a trial, this plans again. If the goal is no longer safe, the next `step` raises `InputError`.
        """
        if (table := read_table(polygon)) != self.table:
            self._use(self.run.with_surroundings(table=table))

    def check_route(
        self, object_pose: Sequence[float] | Array, goals: Sequence[Sequence[float] | Array]
    ) -> list[Array]:
        """Check that the object can be taken to each goal in turn, without changing the controller.

        It raises the `InputError` that `set_goal` or `step` would, with the present obstacles and belief. Those calls
        then reuse its planning, unless the table has an edge and the belief has changed.

        Args:
            object_pose: The object's tracked pose.
            goals: The goal poses or positions, in order.

        Returns:
            The object's route to each goal, as poses (k, 3).
        """
        start = without_offset(np.array(_pose(object_pose, "object_pose")), self.run.settings.twin.correction)
        obstacles = self.obstacles if self._has_goal else self.run.surroundings.obstacles
        area = self._batch.com_areas.believed(Beliefs.of(self.belief), 0)
        if not all(isinstance(goal, Sized) for goal in goals):
            raise InputError("check_route takes a list of goals. For one goal, give [goal].")
        routes = []
        for goal in goals:
            routes.append(
                require_route(self.run, obstacles, start, self._checked_goal(goal, obstacles, self.belief)[0], area)
            )
            start = routes[-1][-1]
        return routes

    @property
    def route(self) -> Array | None:
        """The object's planned poses (k, 3). It is None before a goal's first step, or if nothing is in the way."""
        navigator = self._batch.navigator
        return None if navigator is None else navigator.route(0)

    def set_outline(self, outline: ArrayLike, footprint: ArrayLike | None = None) -> None:
        """Go on with a better outline of the same object, in the same frame, as when a camera has seen more of it.

        The policy, the checks of goals, the routes and the push guard all use it from now on, also after `reset`. The
        goal and the belief are kept, and the estimate of the CoM goes on using the first outline. In mid-trial it
        plans again. If the goal is no longer safe, `step` says so.

        Args:
            outline: The corners (x, y) of what the pusher meets [m]. An overhang that a pusher with a foot is already
                known to slide under is left out of it.
            footprint: The corners of all that may be solid, seen from above. It is kept clear of obstacles, and the
                CoM may be anywhere in it. By default it is the outline, and whatever lay beyond the last outline.
        """
        self._use(run_with_outline(self.run, outline, footprint))

    def _use(self, run: ConfiguredRun) -> None:
        self._batch.set_run(run)
        self.run = run

    def step(
        self,
        object_pose: Sequence[float] | Array,
        pusher_xy: Sequence[float] | Array,
        between: ArrayLike | None = None,
    ) -> tuple[float, float]:
        """Return the pusher's next target (x, y). Move the pusher there in a straight line over the next period.

        Args:
            object_pose: The object's tracked pose.
            pusher_xy: The pusher's position. It may be at most one step outside the workspace; the target is inside.
            between: Readings since the last call, which sharpen the estimate. Each row is the age [s], the object's x,
                y and yaw, and the pusher's x and y. Rows may come in any order, up to 10,000 of them, and the pose may
                be NaN. Rows older than a period are ignored.

        Raises:
            InputError: An argument is unusable, or no safe route leads to the goal. Hold the pusher still. A later
                call carries on if there is a route again.
        """
        if not self._has_goal:
            raise InputError("There is no goal yet. Call reset(goal) before step.")
        pose = _pose(object_pose, "object_pose")
        rod = finite_numbers(pusher_xy, "pusher_xy", "x", "y")
        workspace = self.run.workspace
        if math.hypot(*pose[:2]) > MAX_OBJECT_DISTANCE and not workspace.contains(*pose[:2], tolerance=0.5):
            raise InputError(
                f"The object at ({pose[0]:g}, {pose[1]:g}) is more than {MAX_OBJECT_DISTANCE:g} m from the robot. "
                "Give its pose in metres, in the base frame."
            )
        if not workspace.contains(rod[0], rod[1], tolerance=self.run.stroke):
            raise InputError(
                f"The pusher at ({rod[0]:g}, {rod[1]:g}) is more than a step outside the workspace. "
                f"First move it to {workspace.describe()}."
            )
        trail = None if between is None else _trail(between, self.period, (*pose[:2], *rod))
        x, y = self._batch.step(np.array([pose]), np.array([rod]), trail, needs_routes=True)[0].tolist()
        if self.prior_is_contradicted and not self._has_warned:
            self._has_warned = True
            _log.warning("The pushes contradict the prior (%s). The estimate so far: %s.", self.prior, self.belief)
        self._warn_once_of_call_rate((rod[0], rod[1]), (x, y))
        return x, y

    def _warn_once_of_call_rate(self, rod: tuple[float, float], target: tuple[float, float]) -> None:
        if self._call_rate is None:
            return
        self._call_rate.take(rod, target)
        if self._call_rate.is_too_fast:
            self._call_rate = None
            _log.warning(
                "Warning: step is called far more often than its period, so nothing is learned of the centre of mass. "
                "Call it every %g s, and move the pusher to its target in between.",
                self.period,
            )

    def _checked_goal(self, goal: Sequence[float] | Array, obstacles: Layout, belief: Belief) -> Array:
        """Return the goal as one row. A bare outline's origin may lie far outside it, so its centroid is checked."""
        is_position = isinstance(goal, Sized) and len(goal) == 2
        values = finite_numbers(goal, "goal", "x", "y") if is_position else _pose(goal, "goal")
        x, y = values[:2]
        is_outline = self.run.has_bare_outline
        middle = to_base_frame(self.run.scene.centroid[0], values) if is_outline and not is_position else (x, y)
        if not self.run.settings.accepts_goal(*middle):
            place = "there"
            if math.dist(middle, (x, y)) > 0.001:
                place = "with its centroid at ({:z.3f}, {:z.3f}), which is what counts".format(*middle)
            raise InputError(
                f"The goal ({x:g}, {y:g}) is unreachable: the pusher could not get around the object {place}. "
                f"Choose one {self.run.settings.goal_area.describe()}."
            )
        if not is_position and abs(goal[2]) > math.tau + 0.01:
            _log.warning("Warning: the goal's yaw, %g, is more than a turn. Give radians, not degrees.", goal[2])
        self._require_safe(values, obstacles, belief)
        return np.array([values])

    def _require_safe(self, goal: Sequence[float] | Array, obstacles: Layout, belief: Belief) -> None:
        if obstacles or self.table:
            RoutePlan(self.run, obstacles, goal, self._batch.com_areas.believed(Beliefs.of(belief), 0)).require_goal()


def configure_run(
    run: str | os.PathLike[str] | ConfiguredRun,
    task: str | Path | None,
    obj: GivenObject | None,
    pusher: str | None,
    pusher_radius: float | None,
    polygon: ArrayLike | None,
    goal_yaw: GoalYaw | None,
    table: ArrayLike | None,
    push_anyway: bool,
) -> ConfiguredRun:
    """Apply the arguments that `Controller.load` describes. What is None stays as the run or the task file has it."""
    opened = (run if isinstance(run, ConfiguredRun) else ConfiguredRun.open(run)).with_task(task).with_object(obj)
    if pusher is not None:
        opened = opened.with_settings(pusher=_of_kind(pusher))
    if pusher_radius is not None:
        opened = opened.with_settings(pusher=_with_radius(opened.settings.pusher, pusher_radius))
    opened = opened.with_goal_yaw(goal_yaw)
    if polygon is not None:
        opened = _within(opened, polygon)
    if polygon is not None or opened.info.takes_any_object:
        require_room(opened)
    if table is not None:
        opened = opened.with_surroundings(table=read_table(table))
    # A run that `eval` or `deploy` hands to a user's own method has passed their check, or been excused from it.
    was_checked = isinstance(run, ConfiguredRun) and obj is None and pusher is None
    if not (push_anyway or opened.has_bare_outline or was_checked):
        require_pushable_in_task(opened)
    return opened


def run_with_outline(run: ConfiguredRun, outline: ArrayLike, footprint: ArrayLike | None) -> ConfiguredRun:
    """Apply the arguments of `Controller.set_outline` to a run."""
    old = run.obj
    new = run.with_object(outline).obj
    content = dict(new) | {"name": old.name, "mass": old.mass, "height": max(old.height, new.centroid[2])}
    if footprint is not None:
        corners = read_polygon(footprint, "footprint")
        if (across := width_across(corners)) > 2 * LARGEST_OBJECT:
            raise InputError(f"The footprint is {across:.4g} m across. Give its corners in metres.")
        content["footprint"] = content["support"] = enclosing(
            [shapely.Polygon(corners), shapely.Polygon(new.footprint)]
        )
    elif old.footprint != old.outline:
        content["footprint"] = enclosing([shapely.Polygon(old.footprint), shapely.Polygon(new.outline)])
    return replace(run, pushed=with_known_overhangs(PushObject(**content), old))


def _of_kind(kind: str) -> Pusher:
    try:
        return Pusher(kind=kind)
    except ValidationError:
        raise InputError(f"Unknown pusher {kind!r:.80}. Choose from: {', '.join(SHAPES)}.") from None


def _with_radius(pusher: Pusher, radius: float) -> Pusher:
    try:
        return Pusher.model_validate(pusher.model_dump() | {"radius": radius})
    except ValidationError:
        least = SHAPES[pusher.kind].least_radius
        raise InputError(
            f"pusher_radius must be from {least:g} to {GREATEST_RADIUS:g}, not {radius!r:.80}. Give metres."
        ) from None


def _within(run: ConfiguredRun, corners: ArrayLike) -> ConfiguredRun:
    """Set a polygon as the workspace. A policy that cannot observe polygons also keeps to the ring that it knows.

    A goal then keeps half of `goal_margin` from the edge, or half of the object's width if that is less.
    """
    polygon = checked_polygon(corners)
    settings = run.settings
    workspace: Workspace = PolygonWorkspace(polygon=polygon)
    if not settings.preset.sees_polygon_workspace:
        try:
            workspace = Workspace.model_validate(settings.workspace.model_dump() | {"polygon": polygon})
        except ValidationError:
            raise InputError(
                f"{run.name} works {settings.workspace.describe()}, and the workspace does not overlap that in one "
                "piece. Use the run `any`, which takes any polygon."
            ) from None
    margin = min(settings.goal_margin / 2, width_across(run.obj.outline) / 2)
    return run.with_settings(workspace=workspace, goal_margin=margin)


def _pose(values: Sequence[float] | Array, name: str) -> tuple[float, float, float]:
    x, y, yaw = finite_numbers(values, name, "x", "y", "yaw")
    return x, y, math.remainder(yaw, math.tau)


def _trail(between: ArrayLike, period: float, now: Sequence[float]) -> Trail | None:
    """Check the argument `between`, and return its rows from the last `period` [s] in order of time, or None.

    `now` is the object's x and y and the pusher's x and y at this step.
    """
    usage = "Give rows of (age in seconds, object x, y, yaw, pusher x, y), with NaN only for an unseen object."
    try:
        rows = np.array(between, dtype=float, ndmin=2)
    except (TypeError, ValueError):
        raise InputError(f"between is not an array of numbers. {usage}") from None
    if rows.size == 0:
        return None
    if rows.shape[1:] != (6,) or len(rows) > MAX_ROWS_BETWEEN:
        raise InputError(f"between has the shape {rows.shape}, not (at most {MAX_ROWS_BETWEEN}, 6). {usage}")
    ages = rows[:, 0]
    if not np.isfinite(ages).all() or np.isnan(rows[:, 4:]).any() or (np.abs(rows[:, 1:]) > 1e4).any():
        raise InputError(f"between holds a value that is no number, or is far too large. {usage}")
    if (np.abs(rows[:, [1, 2, 4, 5]] - now) > MAX_OBJECT_DISTANCE).any():
        raise InputError(f"between has a position over {MAX_OBJECT_DISTANCE:g} m from the present one. Give metres.")
    if ages.min() < 0 or ages.min() > period:
        raise InputError(f"The newest row of between is {ages.min():g} s old, not from 0 to {period:g} s. {usage}")
    _, newest_first = np.unique(ages, return_index=True)
    rows = rows[newest_first[::-1]]
    rows = rows[(rows[:, 0] > 0) & (rows[:, 0] < period)]
    return Trail(rows[:, 0], rows[None, :, 1:4], rows[None, :, 4:]) if len(rows) else None


EARLY_SHARE = 0.3
"""A call is early if less than this share has passed, both of the period and of the pusher's move."""
_CALLS = 10
_LEAST_MOVE = 0.005
"""A move shorter than this may be lost in the arm's friction [m]."""


class CallRateMonitor:
    """Detects a program that calls `Controller.step` far more often than once a period.

    The clock alone cannot tell, since a simulator may run faster than real time. So the pusher must lag behind too.
    """

    def __init__(self, period: float) -> None:
        self._period = period
        self._last: tuple[float, Point, Point] | None = None
        self._were_early: deque[bool] = deque(maxlen=_CALLS)

    def take(self, rod: Point, target: Point) -> None:
        """Record a call that is made now, with the pusher at `rod`, and the target that it returns."""
        now = time.monotonic()
        if self._last is not None:
            then, last_rod, last_target = self._last
            move = math.dist(last_rod, last_target)
            if move > _LEAST_MOVE:
                is_soon = now - then < EARLY_SHARE * self._period
                self._were_early.append(is_soon and math.dist(last_rod, rod) < EARLY_SHARE * move)
        self._last = now, rod, target

    @property
    def is_too_fast(self) -> bool:
        """Whether each of the last ten calls was early."""
        return sum(self._were_early) == _CALLS
