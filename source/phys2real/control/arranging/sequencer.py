"""`Sequencer`: which object is pushed next, and where to. `Arranger` and `Robot` both carry out its moves."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike

from phys2real.control.arranging import parting, places
from phys2real.control.arranging.landing import choose_landing
from phys2real.control.arranging.move import Berth, Finish, Move
from phys2real.control.arranging.search import Effort, PlanSearch
from phys2real.control.arranging.steps import Plan
from phys2real.control.arranging.tabletop import (
    Item,
    Poses,
    Step,
    StuckError,
    Tabletop,
    as_pose,
    gap_between,
    with_parking_margin,
)
from phys2real.control.controller import MAX_OBJECT_DISTANCE, Controller
from phys2real.control.registry import default_method, find_method
from phys2real.control.routing.navigator import RouteFollower
from phys2real.control.routing.plan import ComAreas, RoutePlan
from phys2real.control.routing.planner import NoRouteError
from phys2real.core.belief import Belief, Beliefs, finite_numbers
from phys2real.core.episode import MAX_OBJECTS
from phys2real.core.errors import InputError
from phys2real.estimation.prior import shape_prior
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import Pose, Tolerance
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import Goal, Region, is_goal_met, read_goal
from phys2real.task.objects import ALLOWED_OVERLAP
from phys2real.task.settings import QUASI_STATIC_SPEED
from phys2real.task.surroundings import MAX_OBSTACLES, Layout, read_obstacles, read_table
from phys2real.task.workspace import Workspace

ARRIVING_SHARE = 0.75
"""A move to a goal ends within this share of the tolerance, which leaves the rest for the tracker's noise."""
STAYING_SHARE = 0.92
"""An object is moved again if it is found beyond this share."""
_SEARCHES = ((2, Effort(improving=50, rescuing=180, most=300)), (1, Effort(improving=0, rescuing=0, most=40)))
"""The coarseness and the effort of each search. The fine one is for passages that the coarse grid misses."""
MOST_TRIES = 8
"""An object is stuck once this many of its moves have failed."""
_MOVES_FOR_EACH_OBJECT = 12
_OFF_PLAN = 0.02
"""The plan is made anew if an object is found this far from where it was left [m]."""
LIFTING_REACH = 0.305
"""A Franka cannot lift its pusher nearer to its base than this, less 5 mm for the servo's errors [m]."""
_WIDEST_BERTH = 0.055
_BERTH_SLACK = 0.008
"""A move may end this much nearer to the later routes than was planned [m]."""


class Sequencer:
    """Plans the moves that take several objects to their goals, and hands them out one by one.

    Each object keeps its own belief about its centre of mass from move to move. Poses are tracked ones, in the robot's
    base frame [m, rad].

    Args:
        runs: For each object's name, a run with that object. The runs agree on everything else.
        priors: Beliefs about the centres of mass, by name. The others start from their shapes.
        method: A method's name. By default `filter`, if the runs have its graph.
        tolerance: How near to its goal pose an object must be [m, rad]. By default, the task's `tight`.
    """

    def __init__(
        self,
        runs: Mapping[str, ConfiguredRun],
        priors: Mapping[str, Belief] | None = None,
        method: str | None = None,
        tolerance: Tolerance | None = None,
    ) -> None:
        if not 1 <= len(runs) <= MAX_OBJECTS:
            raise InputError(f"There are {len(runs):,} objects to arrange. Give 1 to {MAX_OBJECTS}.")
        first = next(iter(runs.values()))
        self.method = default_method(first) if method is None else method
        self.tolerance = first.settings.tolerances.tight if tolerance is None else _read_tolerance(tolerance)
        self.runs = {name: _with_room_to_lift(run) for name, run in runs.items()}
        self._require_known(priors or {}, "prior")
        self.controllers = {
            name: self._new_controller(name, run, (priors or {}).get(name)) for name, run in self.runs.items()
        }
        self._goals: dict[str, Goal] | None = None
        self._homes: dict[str, Pose | None] = {}
        """Where each object without a goal is put back. It is None if it lay on another's goal."""
        self._forget_plan()

    def _forget_plan(self) -> None:
        self._plan: Plan = []
        self._move: Move | None = None
        self._left_at: Poses = {}
        """Where the objects lay when the last move began."""
        self._failures: Counter[str] = Counter()
        self._stalled_from: dict[str, list[Array]] = {}
        self._moves = 0

    @property
    def beliefs(self) -> dict[str, Belief]:
        """Each object's present belief about its centre of mass, in its own frame."""
        return {name: controller.belief for name, controller in self.controllers.items()}

    def reset(self, goals: Mapping[str, Any]) -> None:
        """Take new goals, by the objects' names. The beliefs are kept.

        An object without a goal is put back where `next_move` first finds it, unless that is on another's goal.

        Raises:
            InputError: A name is unknown, or a goal is unreachable, or two goals overlap. Nothing has changed.
        """
        if not isinstance(goals, Mapping):
            raise InputError(f"The goals must be a dict from an object's name to its goal, not {goals!r:.80}.")
        self._require_known(goals, "goal")
        checked = {name: read_goal(goal, f"The goal of {name}") for name, goal in goals.items()}
        table = self._tabletop()
        for name, goal in checked.items():
            _require_reachable(table, name, goal)
        _require_apart(table.items, checked)
        self._goals = checked
        self._homes = {}
        self._forget_plan()

    def set_run(self, name: str, run: ConfiguredRun, prior: Belief | None = None) -> None:
        """Add an object, or give one a better outline in the same frame. A known object keeps its belief.

        Args:
            name: The object's name.
            run: A run with that object.
            prior: A belief to start from, in place of the present one or the shape's.
        """
        if name not in self.runs and len(self.runs) >= MAX_OBJECTS:
            raise InputError(f"There are more than {MAX_OBJECTS} objects to arrange. Take some away.")
        if prior is None and name in self.controllers:
            known = _next_prior(self.controllers[name])
            prior = known if shapely.Polygon(run.obj.footprint).envelope.contains(shapely.Point(known.mean)) else None
        run = _with_room_to_lift(run)
        self.controllers[name] = self._new_controller(name, run, prior)
        self.runs[name] = run

    def set_obstacles(self, obstacles: Layout) -> None:
        """Replace the fixed obstacles, from the next move on."""
        self._set_surroundings(obstacles=read_obstacles(obstacles))

    def set_table(self, corners: ArrayLike) -> None:
        """Replace the table's top, from the next move on."""
        self._set_surroundings(table=read_table(corners))

    def is_met(self, name: str, tracked: Sequence[float] | Array, share: float = 1.0) -> bool:
        """Whether an object is at its goal, or still at its place if it has none.

        Args:
            name: The object's name.
            tracked: Its tracked pose.
            share: The share of the tolerance to apply.
        """
        return self._is_met(name, self._true_pose(name, tracked), share)

    def read_poses(self, poses: Mapping[str, Any]) -> dict[str, Pose]:
        """Check a caller's poses, which must be of all the objects and of no others."""
        if not isinstance(poses, Mapping):
            raise InputError(f"The poses must be a dict from an object's name to its (x, y, yaw), not {poses!r:.80}.")
        self._require_known(poses, "pose")
        checked = {}
        for name, run in self.runs.items():
            if poses.get(name) is None:
                raise InputError(
                    f"There is no pose for {name}. Hold the pusher still until it is seen again, or start anew without "
                    "it if it has left the table."
                )
            x, y, yaw = finite_numbers(poses[name], f"The pose of {name}", "x", "y", "yaw")
            if math.hypot(x, y) > MAX_OBJECT_DISTANCE and not run.workspace.contains(x, y, tolerance=0.5):
                raise InputError(
                    f"{name} at ({x:g}, {y:g}) is more than {MAX_OBJECT_DISTANCE:g} m from the robot. "
                    "Give its pose in metres, in the base frame."
                )
            checked[name] = x, y, math.remainder(yaw, math.tau)
        return checked

    def next_move(
        self, poses: Mapping[str, Any], pusher_xy: ArrayLike | None = None, was_interrupted: bool = False
    ) -> Move | None:
        """Return the next move, or None if every object is where it should be.

        The last move is judged by these poses. If it did not do its work, it is tried again another way.

        Args:
            poses: Every object's tracked pose, at rest.
            pusher_xy: Where the pusher is. Of two equally good moves, the nearer comes first.
            was_interrupted: Whether the last move was ended early for no fault of its own.

        Raises:
            StuckError: No plan takes every object to its goal, or one object's moves keep failing.
        """
        if self._goals is None:
            raise InputError("There are no goals yet. Call reset(goals) first.")
        tracked = self.read_poses(poses)
        now = {name: self._true_pose(name, pose) for name, pose in tracked.items()}
        pusher = None if pusher_xy is None else np.array(pusher_xy, float)
        self._note_homes(now)
        if all(self._is_met(name, pose) for name, pose in now.items()):
            self._forget_plan()
            return None
        stalled = self._review(tracked, now, pusher, was_interrupted)
        self._move = move = (self._follow_plan(now) and self._start(now, pusher)) or self._start_anew(
            now, pusher, stalled
        )
        self._left_at = now
        self._moves += 1
        return move

    def _review(self, tracked: Poses, now: Poses, pusher: Array | None, was_interrupted: bool) -> str | None:
        """Take the last move off the plan if it did its work. Returns its object's name if it failed."""
        move, self._move = self._move, None
        if move is None:
            return None
        name = move.name
        if self._moves > _MOVES_FOR_EACH_OBJECT * (len(now) + 1):
            raise StuckError(
                f"{name} is stuck: the objects keep disturbing each other. Leave more room between their goals.", name
            )
        table = self._tabletop()
        others = (other for other in self._left_at if other != name and other not in self._plan[0].carried)
        is_disturbed = any(table.items[other].apart(now[other], self._left_at[other]) > _OFF_PLAN for other in others)
        if move.purpose == "goal":
            is_done = self._is_met(name, now[name])
        else:
            is_done = move.is_reached(tracked[name], _OFF_PLAN if move.purpose == "park" else _BERTH_SLACK)
        if is_done:
            self._plan = [] if is_disturbed else self._plan[1:]
        elif is_disturbed or move.purpose == "part":
            self._plan = []
        if is_done or was_interrupted:
            return None
        self._failures[name] += 1
        if self._failures[name] >= MOST_TRIES:
            x, y = table.items[name].centre(now[name])
            raise StuckError(
                f"{name} is stuck at ({x:z.3f}, {y:z.3f}): {MOST_TRIES} tries have not taken it where it should go. "
                "Check that it slides freely and that its outline is right, or give it more room.",
                name,
            )
        if not self._is_met(name, now[name], share=2.0) or move.purpose != "goal" or self._failures[name] > 1:
            self._stalled_from[name] = [np.array(move.landing), *([] if pusher is None else [pusher])]
        if self._failures[name] > 2:
            self._plan = []
        return name

    def _follow_plan(self, now: Poses) -> bool:
        """Drop the steps that are no longer needed, and return whether the rest of the plan still covers all."""
        table = self._tabletop()
        while self._plan:
            step = self._plan[0]
            is_touching = bool(parting.touched(table, step.name, now))
            if (step.purpose == "goal" and self._is_met(step.name, now[step.name])) or (
                step.purpose == "part" and not is_touching
            ):
                self._plan = self._plan[1:]
            elif is_touching and step.purpose != "part":
                return False
            else:
                break
        planned = {step.name for step in self._plan if step.purpose == "goal"}
        return all(name in planned or self._is_met(name, pose) for name, pose in now.items())

    def _start_anew(self, now: Poses, pusher: Array | None, stalled: str | None) -> Move:
        """Search for a plan, and return its first move."""
        goals = {name: goal for name in now if (goal := self._goal_of(name)) is not None}
        origin = np.mean([pose[:2] for pose in now.values()], axis=0) if pusher is None else pusher
        first_error = None
        for coarseness, effort in _SEARCHES:
            search = PlanSearch(self._tabletop(coarseness), goals, self._is_met, self.tolerance[0], effort)
            if stalled is not None and self._failures[stalled] > 2:
                self._plan = search.plan_after_stall(now, origin, stalled, self._failures[stalled] % 2 == 0) or []
                if self._plan and (move := self._start(now, pusher)):
                    return move
            try:
                self._plan = search.plan(now, origin)
            except StuckError as error:
                first_error = first_error or error
                continue
            if move := self._start(now, pusher):
                return move
            name = self._plan[0].name
            first_error = first_error or StuckError(
                f"{name} is stuck: the pusher has no room to push it from where it lies. Move it or its neighbours.",
                name,
            )
        self._plan = []
        assert first_error is not None
        raise first_error

    def _start(self, now: Poses, pusher: Array | None) -> Move | None:
        """Prepare the plan's first step as a move, or return None if the objects no longer allow it."""
        table = self._tabletop()
        step = self._plan[0]
        name, item, controller = step.name, table.items[step.name], self.controllers[step.name]
        solid = table.layout(now, [name])
        if len(solid) > MAX_OBSTACLES:
            raise InputError(f"There are {len(solid) + 1} objects and obstacles. Give at most {MAX_OBSTACLES + 1}.")
        goal = self._goal_of(name) if step.purpose == "goal" else None
        if goal is not None and not isinstance(goal, Region):
            later = [table.items[each.name].hull(each.end) for each in self._plan[1:] if each.name != name]
            aims = places.aims(table, name, now, goal, shapely.union_all(later), self.tolerance[0])
            if not aims:
                return None
            aim = min(
                aims,
                key=lambda aim: item.apart(aim, step.end) + 1e-3 * abs(math.remainder(aim[2] - step.end[2], math.tau)),
            )
            step = step._replace(route=np.vstack([step.route[:-1], aim]))
        layout = parting.parting_layout(table, step, now) if step.purpose == "part" else solid

        aim = (*step.end[:2], math.remainder(step.end[2], math.tau))
        routes = RoutePlan(controller.run, layout, aim, item.com_area)
        centre = item.shape.of_centroid(np.array(now[name]))
        try:
            route = routes.route_from(centre)
        except NoRouteError:
            return None
        ahead = route[-1] if routes.routes is None else RouteFollower(routes.routes, route).goal_ahead(centre, False)
        assert ahead is not None
        shunned = self._stalled_from.pop(name, [])
        landing = choose_landing(
            item, now[name], item.shape.of_origin(ahead), controller.belief.mean, solid, pusher, shunned
        )
        if landing is None:
            return None
        controller.prior = _next_prior(controller)
        controller.reset(aim, layout)

        finish, tolerance = self._finish(table, step, now, goal)
        speed = min(item.run.longest_step / controller.period, QUASI_STATIC_SPEED)  # as in a tight place
        lap = item.shape.hull.length + 0.3
        way = item.route_length(item.shape.of_origin(route))
        patience = lap / speed * (1 if self._failures[name] == 0 else 2)
        seconds = (4 * way + 4 * lap) / speed
        return Move(name, aim, step.purpose, controller, landing, step.may_touch, tolerance, seconds, patience, finish)

    def _finish(self, table: Tabletop, step: Step, now: Poses, goal: Goal | None) -> tuple[Finish, Tolerance]:
        """What a step must achieve, and how near to its end the object is sure to have achieved that."""
        item = table.items[step.name]
        end = item.hull(step.end)

        def berth(area: shapely.Geometry, widest: float) -> Berth:
            planned = gap_between(item.footprint(step.end) if goal is not None else end, area)
            return Berth(area, min(max(planned - _BERTH_SLACK, planned / 2), widest))

        later = itertools.takewhile(lambda each: each.name != step.name, self._plan[1:])
        ways = shapely.union_all([table.items[each.name].sweep(each.route) for each in later])
        neighbours = table.occupied(step.name, {name: now[name] for name in now if name not in step.carried})
        arriving = ARRIVING_SHARE * self.tolerance[0], ARRIVING_SHARE * self.tolerance[1]
        berths: tuple[Berth, ...] = (berth(ways, _WIDEST_BERTH),)
        if isinstance(goal, Region):
            berths += berth(goal.polygon.exterior, _BERTH_SLACK), berth(neighbours, parting.PARTED)
        elif step.purpose == "part":
            berths = (berth(neighbours, parting.FREED),)
        elif step.purpose == "park":
            berths += (berth(neighbours, parting.PARTED),)
            if all(gap_between(item.hull(now[step.name]), each.area) >= each.gap for each in berths[:1]):
                berths = ()
        finish = Finish(item, goal, arriving, berths)
        if goal is None:
            return finish, (0.012, 0.012 / item.shape.radius)
        spare = min(gap_between(item.footprint(step.end), each.area) - each.gap / 2 for each in berths)
        distance = float(np.clip(spare / 2, item.run.settings.tolerances.fine[0], arriving[0] / 2))
        angle = max(distance / item.shape.radius, item.run.settings.tolerances.fine[1])
        return finish, (distance, angle if isinstance(goal, Region) else min(angle, arriving[1]))

    def _tabletop(self, coarseness: int = 1) -> Tabletop:
        items = {}
        for name, run in self.runs.items():
            controller = self.controllers[name]
            areas = ComAreas(run.obj, controller.definition)
            items[name] = Item(run, areas.believed(Beliefs.of(_next_prior(controller)), 0))
        return Tabletop(items, coarseness)

    def _note_homes(self, now: Poses) -> None:
        assert self._goals is not None
        unplaced = [name for name in now if name not in self._goals and name not in self._homes]
        if not unplaced:
            return
        table = self._tabletop()
        fixed = {name: goal for name, goal in self._goals.items() if not isinstance(goal, Region)}
        wanted = shapely.union_all(list(places.goal_areas(table.items, fixed).values()))
        for name in unplaced:
            is_in_way = gap_between(table.items[name].footprint(now[name]), wanted) < ALLOWED_OVERLAP
            self._homes[name] = None if is_in_way else now[name]

    def _goal_of(self, name: str) -> Goal | None:
        return (self._goals or {}).get(name, self._homes.get(name))

    def _is_met(self, name: str, pose: Pose, share: float = STAYING_SHARE) -> bool:
        goal, run = self._goal_of(name), self.runs[name]
        tolerance = share * self.tolerance[0], share * self.tolerance[1]
        return goal is None or is_goal_met(run.obj, pose, goal, tolerance, run.settings.goal_yaw)

    def _true_pose(self, name: str, tracked: Sequence[float] | Array) -> Pose:
        return as_pose(without_offset(np.array(tracked, float), self.runs[name].settings.twin.correction))

    def _new_controller(self, name: str, run: ConfiguredRun, prior: Belief | None) -> Controller:
        """The plan chooses the yaw of each move, since the later routes depend on it."""
        if prior is None and find_method(self.method).prior != "truth":
            prior = shape_prior(run.obj)
        run = with_parking_margin(run)
        try:
            return Controller(
                run.with_goal_yaw("unless_round" if run.settings.goal_yaw == "free" else None), prior, self.method
            )
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def _set_surroundings(self, **changes: Any) -> None:
        for name, run in self.runs.items():
            if run.surroundings != (changed := run.with_surroundings(**changes)).surroundings:
                self.set_run(name, changed)

    def _require_known(self, given: Mapping[str, Any], what: str) -> None:
        for name in given:
            if name not in self.runs:
                raise InputError(
                    f"There is a {what} for {name!r:.80}, but no object of that name. "
                    f"The objects are: {', '.join(self.runs)}."
                )


def _with_room_to_lift(run: ConfiguredRun) -> ConfiguredRun:
    """The pusher lifts wherever a push ends, so it keeps out of the part of a Franka's ring where it could not."""
    if not Workspace().inner <= run.workspace.inner < LIFTING_REACH:
        return run
    return replace(run, cell_workspace=run.workspace.model_copy(update={"inner": LIFTING_REACH}))


def _next_prior(controller: Controller) -> Belief:
    """The belief that an object's next move starts from. Only an estimator that accumulates has one to hand on."""
    return controller.belief if controller.definition.accumulates else controller.prior


def _read_tolerance(given: Any) -> Tolerance:
    distance, angle = finite_numbers(given, "tolerance", "metres", "radians")
    if not (0 < distance <= 0.5 and 0 < angle <= 3.15):
        raise InputError(f"The tolerance {given!r:.80} is out of range. Give metres and radians, such as (0.02, 0.1).")
    return distance, angle


def _require_reachable(table: Tabletop, name: str, goal: Goal) -> None:
    """Refuse a goal that the object could not be pushed to, even if it were alone on the table."""
    item = table.items[name]
    area = item.run.settings.goal_area
    if isinstance(goal, Region):
        if not goal.polygon.intersects(item.run.workspace.region):
            raise InputError(f"The region of {name} is unreachable. Choose one {area.describe()}.")
        return
    if not any(map(item.accepts, places.goal_poses(item, goal))):
        raise InputError(
            f"The goal of {name}, ({goal[0]:g}, {goal[1]:g}), is unreachable: the pusher could not get around the "
            f"object there. Choose one {area.describe()}."
        )


def _require_apart(items: Mapping[str, Item], goals: Mapping[str, Goal]) -> None:
    """Refuse goals that cannot all be met at once."""
    areas = places.goal_areas(items, goals)
    fixed = [name for name, goal in goals.items() if not isinstance(goal, Region)]
    for one, other in itertools.combinations(fixed, 2):
        if areas[one].intersects(areas[other]) or goals[one][:2] == goals[other][:2]:  # type: ignore[index]
            raise InputError(f"The goals of {one} and {other} overlap. Leave 2 cm between the objects.")
    for region in {goal for goal in goals.values() if isinstance(goal, Region)}:
        sharing = [name for name, goal in goals.items() if goal == region]
        if sum(shapely.Polygon(items[name].run.obj.footprint).area for name in sharing) > region.polygon.area:
            raise InputError(f"The region is too small to hold {', '.join(sharing)}. Enlarge it.")
