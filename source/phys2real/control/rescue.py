"""Getting an object on again where a policy has stalled on its route.

A trained policy may keep asking for a push that the guard holds back. The sampling planner of `mpc` then takes the
rod for a while, with a goal that is only a short way along the route.
"""

import numpy as np
import shapely

from phys2real.control.circuit import Circuit, rod_room
from phys2real.control.mpc import PushPlanner, Tuning
from phys2real.control.routing.guide import Guide
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.runs.run import Run
from phys2real.sim.feet import ELLIPSOID, Mechanics
from phys2real.task.scene import Scene

STALL_TRAVEL = 0.3
"""A table has stalled if the rod could have gone once around the object, and this much farther [m], since the object
last gained `GAIN` along its route."""
GAIN = 0.015
RESCUE_TRAVEL = 0.7
"""The same for how long the planner keeps the rod [m], unless the object gains `RESCUE_GAIN` before that."""
RESCUE_GAIN = 0.05
_LEAD = 0.05
"""The planner's goal is this far along the route [m]."""
_TUNING = Tuning(samples=192, draws=4, longest_stroke=0.05)


class Rescue:
    """Watches the progress on each of many tables."""

    def __init__(self, run: Run, scene: Scene, tables: int) -> None:
        """`scene` is the one that the policy has, with the obstacles."""
        self._run = run
        self._scene = scene
        around = shapely.Polygon(run.obj.outline).convex_hull.length
        self._stall_steps = round((around + STALL_TRAVEL) / run.settings.max_step)
        self._rescue_steps = round((around + RESCUE_TRAVEL) / run.settings.max_step)
        self._least_left = np.full(tables, np.inf)
        self._steps = np.zeros(tables, int)
        """Since the last gain, or since the planner took over."""
        self._guides: list[Guide | None] = [None] * tables
        self._planners: dict[int, PushPlanner] = {}
        self._rescues = np.zeros(tables, int)

    def target(self, table: int, guide: Guide, pose: Array, rod: Array, beliefs: Beliefs) -> Array | None:
        """The rod's target (2,) for an object at `pose` (3,), or None while the policy is to go on by itself."""
        chart = guide.routes.chart
        left = guide.way_left
        is_rescuing = table in self._planners
        has_gained = left < self._least_left[table] - (RESCUE_GAIN if is_rescuing else GAIN)
        is_there = left < self._run.settings.tolerances.success[0] / 2
        self._steps[table] += 1
        if (
            has_gained
            or is_there
            or guide is not self._guides[table]
            or (is_rescuing and self._steps[table] > self._rescue_steps)
        ):
            self._guides[table] = guide
            self._least_left[table] = left
            self._steps[table] = 0
            self._planners.pop(table, None)
            return None
        if not is_rescuing:
            if self._steps[table] <= self._stall_steps:
                return None
            self._least_left[table] = left
            self._steps[table] = 0
            self._planners[table] = self._planner(table, guide)
        goal = chart.of_origin(guide.pose_ahead(_LEAD))
        lever = 0.0 if chart.is_round else chart.lever
        return self._planners[table].target(pose, rod, goal, lever, beliefs.mean[table])

    def _planner(self, table: int, guide: Guide) -> PushPlanner:
        run = self._run
        circuit = Circuit(run.obj, run.settings.pusher.radius, run.settings.max_step)
        planner = PushPlanner(run, circuit, self._usual_mechanics, _TUNING, seed=int(self._rescues[table]))
        self._rescues[table] += 1
        obstacles = self._scene.obstacles[min(table, len(self._scene.obstacles) - 1), None]
        (planner.room,) = rod_room(run.workspace, self._scene._replace(obstacles=obstacles), 1)
        planner.chart = guide.routes.chart
        return planner

    def _usual_mechanics(self, count: int) -> Mechanics:
        """Rows that span the usual supports and frictions. The planner puts their CoM at the belief's mean."""
        return Mechanics(
            com=np.zeros((count, 2)),
            support_radius=self._run.obj.gyration_radius * np.resize([0.7, 1.3], count),
            feet=np.tile(ELLIPSOID, (count, 1, 1)),
            rod_friction=np.resize([0.25, 0.6, 0.6, 0.25], count),
            rod_creep=np.zeros(count),
        )
