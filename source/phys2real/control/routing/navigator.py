"""What stands between a method and the hazards on each of many tables: the obstacles, and the table's edge."""

from collections.abc import Callable, Sequence

import numpy as np
import shapely

from phys2real.control.routing.chart import Chart, edges_of, rim_of
from phys2real.control.routing.course import GOAL_GAP, Course, edge_refusal, polygons_to_avoid
from phys2real.control.routing.detour import detour
from phys2real.control.routing.edge import ComArea, ComAreas, edge_gap
from phys2real.control.routing.guide import Guide
from phys2real.control.routing.search import NoRouteError
from phys2real.control.routing.tracking import RecentMotion
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import padded_obstacles, slid_off, stopped_short
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length, limit_length, to_base_frame
from phys2real.runs.run import Run
from phys2real.task.obstacles import Layout
from phys2real.task.scene import Frame

_AT_REST = 1e-4
_HOLDING = 0.005
"""A rod that is asked to move by less than this [m] is holding still, and is not sent on a detour."""
_LONGEST_LEAD = 0.5
"""The rod goes on towards its last target by at most this share of a step."""
_NEAR_EDGE = 0.03
"""The guard lets the centre of mass come little nearer than this to the table's edge [m]."""

type Limit = Callable[[Array, Array], Array]
"""A function that brings the targets (n, 2) of rods at (n, 2) within a step and the workspace."""


def require_route(
    run: Run,
    layout: Layout,
    start: Sequence[float] | Array,
    goal: Sequence[float] | Array,
    com_area: ComArea | None = None,
) -> Array:
    """The poses (k, 3) of the object on its route from `start` to `goal`, as in `Course`. Raises `NoRouteError`."""
    course = Course(run, layout, goal, com_area)
    return course.chart.of_origin(course.route_from(course.chart.of_centroid(np.array(start, float))))


class Navigator:
    """Gives the policy a goal ahead on each table's route, and guards every move of the rod.

    On a table that has no route, the rod stays where it is, and `refusals` says why.
    """

    def __init__(
        self, run: Run, layouts: Sequence[Layout], areas: ComAreas, limit: Limit, recent: RecentMotion
    ) -> None:
        """There is a layout for each table. `recent` may have served an earlier navigator of the same trials."""
        from phys2real.control.routing.shield import Shield  # it needs Warp

        distinct = layouts[:1] if len(set(layouts)) == 1 else layouts
        self.obstacles = padded_obstacles([list(polygons_to_avoid(run, layout).values()) for layout in distinct])
        """As in `Scene`."""
        self.refusals: list[NoRouteError | None] = [None] * len(layouts)
        """For each table, why it had no route at the last call of `goals_ahead`."""
        self._run = run
        self._layouts = layouts
        self._areas = areas
        self._limit = limit
        self._recent = recent
        self._table = np.array(run.settings.table)
        self._rod_radius = np.array([run.settings.pusher.radius])
        self._shield = Shield(run.obj, run.settings.pusher.radius)
        self.guides: list[Guide | None] = [None] * len(layouts)
        """For each table, its present route, if it has one and needs one."""

    def set_goal(self, goals: Array, beliefs: Beliefs) -> None:
        """Plan for each table's goal pose (n, 3) or position (n, 2). One whose goal stays the same keeps its route."""
        self._courses = [
            Course(self._run, layout, goal, self._areas.believed(beliefs, table))
            for table, (layout, goal) in enumerate(zip(self._layouts, goals, strict=True))
        ]
        self.guides = [
            guide if guide is not None and guide.routes is course.routes else None
            for guide, course in zip(self.guides, self._courses, strict=True)
        ]
        self._has_started = np.array([guide is not None for guide in self.guides])

    @property
    def has_routes(self) -> bool:
        """Whether anything is in the way. If not, the navigator only guards, and the policy keeps its own goal."""
        return any(course.routes is not None for course in self._courses)

    def route(self, table: int) -> Array | None:
        """The object's poses (k, 3) along its present route."""
        guide = self.guides[table]
        return None if guide is None else self._courses[table].chart.of_origin(guide.route)

    def goals_ahead(self, tracked: Array, beliefs: Beliefs) -> Array:
        """The goals (n, 3) to hand the policy, for objects that are tracked at these poses (n, 3)."""
        goals = without_offset(tracked, self._run.settings.correction).astype(float)
        for table in range(len(goals)):
            try:
                goals[table] = self._goal_ahead(table, goals[table], beliefs)
                self.refusals[table] = None
            except NoRouteError as error:
                self.refusals[table] = error.with_traceback(None)
                self.guides[table] = None
                self._has_started[table] = False
        return goals

    def _goal_ahead(self, table: int, pose: Array, beliefs: Beliefs) -> Array:
        course = self._courses[table]
        centre = course.chart.of_centroid(pose)
        guide = self.guides[table]
        ahead = None if guide is None else guide.goal_ahead(centre)
        if ahead is None and (course.routes is not None or not self._has_started[table]):
            route = course.route_from(centre, self._areas.believed(beliefs, table))
            if course.routes is not None:
                guide = self.guides[table] = Guide(course.routes, route)
                ahead = guide.goal_ahead(centre, may_be_lost=False)
            self._has_started[table] = True
        if len(self._table):
            goal = np.array(course.goal) if guide is None else course.chart.of_origin(guide.route[-1])
            self._require_on_table(table, pose, goal, beliefs)
        return np.array(course.goal) if ahead is None else course.chart.of_origin(ahead)

    def _require_on_table(self, table: int, pose: Array, goal: Array, beliefs: Beliefs) -> None:
        """Refuse to go on if what has been learned since the goal was accepted puts the CoM over the edge.

        A belief may widen for a few pushes and narrow again, so a doubtful goal is given up only at the edge itself.
        """
        polygon = self._run.settings.table
        course = self._courses[table]
        centres = course.chart.of_centroid(np.array([pose, goal]))[:, :2]
        if signed_distance(self._table, centres).distance.max() < -course.chart.radius:
            return
        area = self._areas.believed(beliefs, table)
        here = edge_gap(polygon, area, pose)
        if here < -GOAL_GAP:
            raise edge_refusal("Where the object lies, at ({:z.3f}, {:z.3f}),".format(*pose[:2]), here, "the object")
        if (there := edge_gap(polygon, area, goal)) < 0:
            is_likely_over = signed_distance(self._table, to_base_frame(beliefs.mean[table], goal)).distance > 0
            if is_likely_over or (here < _NEAR_EDGE and there < -GOAL_GAP):
                raise course.goal_at_edge(there)

    def guarded(self, frame: Frame, wanted: Array, beliefs: Beliefs, was_moved: np.ndarray) -> Array:
        """The targets (n, 2) that the rods are given in place of the `wanted` ones, within every limit.

        `was_moved` (n,) says which rods are not on their way to their last target.
        """
        from phys2real.control.routing.shield import Situation

        rods = frame.pusher
        poses = without_offset(frame.object_pose, self._run.settings.correction)
        max_step = self._run.settings.max_step
        any_chart = self._courses[0].chart
        centres = any_chart.of_centroid(poses)
        self._recent.add(centres, rods, was_moved, any_chart.outline - any_chart.centroid, any_chart.rod_radius)
        is_held = np.array([refusal is not None for refusal in self.refusals])
        wanted = wanted.copy()
        for table in np.flatnonzero(~is_held & (length(wanted - rods) > _HOLDING)).tolist():
            if (way := detour(self._courses[table].chart, centres[table], rods[table], max_step)) is not None:
                wanted[table] = way

        # The rod trails its target, so it goes on some way towards the last one, whatever it is told now.
        leads = rods + limit_length(frame.last_target - rods, _LONGEST_LEAD * max_step)
        targets = np.where(is_held[:, None], rods, self._off_obstacles(rods, leads, wanted, self.obstacles))
        may_push = (length(targets - rods) > _AT_REST) & (
            length(centres[:, :2] - rods) < any_chart.radius + 3 * max_step
        )
        noise, unseen_paths = self._recent.noise, self._recent.unseen_path
        for table in np.flatnonzero(may_push).tolist():
            chart = self._courses[table].chart
            if not (hazards := self._hazards_near(table, chart, poses[table], beliefs)):
                continue
            recent = noise[table], unseen_paths[table], leads[table]
            belief = beliefs.mean[table], self._areas.sigma(beliefs, table)
            situation = Situation(chart, hazards, poses[table], *recent, *belief)
            if self._shield.are_safe(situation, targets[table, None])[0]:
                continue
            others = self._shield.other_targets(rods[table], targets[table])
            rod, lead = (np.broadcast_to(each[table], others.shape) for each in (rods, leads))
            others = self._off_obstacles(rod, lead, others, self.obstacles[min(table, len(self.obstacles) - 1), None])
            targets[table] = next(iter(others[self._shield.are_safe(situation, others)]), rods[table])
        return targets

    def _hazards_near(self, table: int, chart: Chart, pose: Array, beliefs: Beliefs) -> list[tuple[Array, Array]]:
        """The `Situation.hazards` that one push could bring the object at `pose` (3,) near to."""
        centre = chart.of_centroid(pose)
        reach = 4 * max(self._run.settings.max_step, 0.02)
        hazards: list[tuple[Array, Array]] = []
        if chart.obstacles and chart.obstacle_gap(centre) < min(reach, 0.25):
            hazards.append((chart.rim + chart.centroid, chart.obstacle_edges))
        if len(self._table) and signed_distance(self._table, centre[:2]).distance > -chart.radius - reach:
            rim = rim_of(shapely.Polygon(self._areas.guarded(beliefs, table)))
            # The object has not fallen, so its centre of mass is not at a point that is clearly beyond the edge.
            is_possible = signed_distance(self._table, to_base_frame(rim, pose)).distance < GOAL_GAP
            hazards.append((rim[is_possible], edges_of([self._table])))
        return hazards

    def _off_obstacles(self, rods: Array, leads: Array, wanted: Array, obstacles: Array) -> Array:
        """Targets (n, 2) with a clear way from the `rods` and from their `leads`. The true way lies between those."""
        targets = self._limit(rods, slid_off(self._limit(rods, wanted), obstacles, self._rod_radius))
        targets = stopped_short(rods, targets, obstacles, self._rod_radius)
        from_leads = stopped_short(leads, targets, obstacles, self._rod_radius)
        is_cut = length(from_leads - targets) > _AT_REST
        if not is_cut.any():
            return targets
        shorter = stopped_short(rods, self._limit(rods, from_leads), obstacles, self._rod_radius)
        return np.where(is_cut[:, None], shorter, targets)
