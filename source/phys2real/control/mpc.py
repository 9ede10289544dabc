"""The method `mpc`: sampling model-predictive control on the planar kernel, under the filter's belief.

At every control step it samples pushes, each with the rod's way around the object to it, and plays them on draws from
the belief. It takes the first step of the one that lowers the expected error fastest. Nothing in it is trained.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from phys2real.control.circuit import Circuit, rod_room
from phys2real.control.estimators import Filters
from phys2real.control.holding import Hold
from phys2real.control.method import Method
from phys2real.control.protocols import Estimator, Policy
from phys2real.control.routing.chart import Chart, charts_of
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length, moved, rotate, to_base_frame, to_object_frame, wrap
from phys2real.runs.info import Graph
from phys2real.runs.run import Run
from phys2real.sim.feet import Mechanics
from phys2real.task.goals import is_position_alone, nearest_goal
from phys2real.task.scene import Frame, Scene

_ARRIVED = 0.012
"""The rod is at the start of a push once it is this near [m]."""


class Tuning(NamedTuple):
    """`scripts/benchmark.py mpc` chose these, on other seeds than it reports."""

    samples: int = 256
    """The pushes that are tried at each step. A third of them start where the rod is."""
    draws: int = 6
    """The draws from the belief that each is tried on."""
    lever: float = 2.5
    """An error of one radian counts as this many radii of gyration."""
    longest_stroke: float = 0.12
    """How far a push goes on after it meets the object, at most [m]."""
    overhead: float = 0.1
    """This much travel is added to each push's own. More of it favours a good push over a near one [m]."""
    caution: float = 4.0
    """A metre by which a push crowds an obstacle counts as this much error [m]."""
    loyalty: float = 1.2
    """The push that the rod is on its way to counts this many times its worth."""


class _Push(NamedTuple):
    stop: int
    """Where on the circuit it starts."""
    end: Array
    """(2,): where the rod ends, in the object's frame at the start."""


class PushPlanner:
    """The controller of one table. `draws(count)` gives so many rows of the mechanics that pushes are tried on."""

    def __init__(
        self, run: Run, circuit: Circuit, draws: Callable[[int], Mechanics], tuning: Tuning, seed: int = 0
    ) -> None:
        self._obj = run.obj
        self._settings = run.settings
        self._circuit = circuit
        self._draws = draws
        self._tuning = tuning
        self._outline = np.array(run.obj.outline)
        self._workspace = run.workspace.region
        self._random = np.random.default_rng(seed)
        self._heading_for: _Push | None = None
        self.room: shapely.Geometry = self._workspace
        """Where the rod may go."""
        self.chart: Chart | None = None

    def target(self, pose: Array, rod: Array, goal: Array, lever: float, com: Array) -> Array:
        """The rod's next target (2,). A turn counts by the `lever` [m]."""

        def has_room(points: Array) -> np.ndarray:
            return shapely.contains_xy(self.room, *np.moveaxis(to_base_frame(points, pose), -1, 0))

        circuit = self._circuit
        rod_in_object = to_object_frame(rod, pose)
        here = circuit.nearest(rod_in_object)
        routes = circuit.routes(here, has_room(circuit.stops))
        error = float(self._cost(pose, goal, lever))
        stops, paths = self._sample(rod_in_object, np.flatnonzero(np.isfinite(routes)), error)

        is_direct = stops < 0
        around = circuit.spacing * np.abs(routes[stops]) + length(circuit.stops[here] - rod_in_object)
        travel = np.where(is_direct, 0.0, around) + length(paths[:, 1] - paths[:, 0]) + self._tuning.overhead
        outcomes = moved(pose, self._motions(paths, com))
        gain = error - self._cost(outcomes, goal, lever).mean(axis=1)
        if self.chart is not None and self.chart.gap(self.chart.of_centroid(pose)) < 2 * self._tuning.longest_stroke:
            crowding = self.chart.crowding(outcomes[:, :2]).max(axis=1)
            gain -= self._tuning.caution * (crowding - self.chart.crowding(np.array([pose, goal])).max()).clip(min=0.0)
        worth = np.where(has_room(paths[:, 1]) & np.isfinite(travel), gain / travel, -np.inf)
        worth[-1] *= self._tuning.loyalty if self._heading_for else 1.0

        best = int(worth.argmax())
        self._heading_for = None if is_direct[best] else _Push(stops[best], paths[best, 1])
        if is_direct[best]:
            return to_base_frame(paths[best, 1], pose) if worth[best] > 0 else to_base_frame(circuit.stops[here], pose)
        return to_base_frame(circuit.step_towards(rod_in_object, routes[stops[best]]), pose)

    def _sample(self, rod: Array, reachable: np.ndarray, error: float) -> tuple[np.ndarray, Array]:
        """Each push's stop (k,), or -1 if it starts at the rod; and its two ends (k, 2, 2), in the object's frame.

        The last is the one that the rod is heading for, if any.
        """
        circuit = self._circuit
        count = self._tuning.samples
        stops = self._random.choice(reachable, count)
        stops[: count // 3] = -1
        starts = np.where(stops[:, None] < 0, rod, circuit.stops[stops])
        distance, outward = signed_distance(self._outline, starts)
        slants = self._random.uniform(-1, 1, count) * np.where(stops < 0, 1.2, 0.6)
        strokes = min(self._tuning.longest_stroke, 1.5 * error) * self._random.uniform(0.3, 1.0, count) ** 2
        gaps = (distance - self._settings.pusher.radius).clip(min=0.0) / np.cos(slants)
        ends = starts - rotate(outward, slants) * (gaps + strokes)[:, None]
        if self._heading_for is not None:
            stop, ends[-1] = self._heading_for
            has_arrived = length(circuit.stops[stop] - rod) < _ARRIVED
            stops[-1], starts[-1] = (-1, rod) if has_arrived else (stop, circuit.stops[stop])
        # A late pose shows the rod inside the object, so such a push is played from where it would just touch.
        overlap = (self._settings.pusher.radius - distance).clip(min=0.0)
        return stops, np.stack([starts + outward * overlap[:, None], ends], axis=1)

    def _motions(self, paths: Array, com: Array) -> Array:
        """(k, draws, 3). The filter's draws follow the pushes alone, so they are centred on the belief's mean."""
        from phys2real.sim.kernel import try_paths  # it needs Warp

        draws = self._draws(self._tuning.draws)
        draws = draws._replace(com=draws.com - draws.com.mean(axis=0) + com)
        return try_paths(self._outline, self._settings.pusher.radius, paths, draws)

    def _cost(self, poses: Array, goal: Array, lever: float) -> Array:
        """The error (...) of these poses [m], and more where the rod could no longer get around the object."""
        centroid = np.array(self._obj.centroid[:2])
        centres = to_base_frame(centroid, poses)
        error = np.hypot(length(centres - to_base_frame(centroid, goal)), lever * wrap(poses[..., 2] - goal[2]))
        points = shapely.points(np.vstack([centres.reshape(-1, 2), to_base_frame(centroid, goal)]))
        inside = shapely.distance(self._workspace.exterior, points) * shapely.contains(self._workspace, points)
        wanted = min(self._obj.radius + self._circuit.clearance, inside[-1])
        return error + 2 * (wanted - inside[:-1]).clip(min=0.0).reshape(error.shape)


class SamplingMpc:
    """The policy. It holds still at its goal."""

    def __init__(self, run: Run, filters: Filters, tuning: Tuning) -> None:
        self._filters = filters
        self._tuning = tuning
        self.set_run(run)

    def set_run(self, run: Run) -> None:
        """Plan with this run's outline and table from the next scene on."""
        self._run = run
        self._circuit = Circuit(run.obj, run.settings.pusher.radius, run.settings.max_step)
        self._tables: list[PushPlanner] = []

    def reset(self, scene: Scene, goal: Array) -> None:
        self._tables = []
        self._take(scene)
        self._hold = Hold(self._run.settings.tolerances.fine, len(goal))
        self._goal = goal

    def set_goal(self, scene: Scene, goal: Array) -> None:
        self._hold.release((goal != self._goal).any(axis=1))
        if scene is not self._scene or not self._tables:
            self._take(scene)
        self._goal = goal

    def _take(self, scene: Scene) -> None:
        self._scene = scene
        if not self._tables:
            self._tables = [
                PushPlanner(self._run, self._circuit, each.draws, self._tuning) for each in self._filters.filters
            ]
        rooms = rod_room(self._run.workspace, scene, len(self._tables))
        for table, room, chart in zip(self._tables, rooms, charts_of(self._run, scene, len(rooms)), strict=True):
            table.room = room
            table.chart = chart

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        scene = self._scene
        poses = without_offset(frame.object_pose, self._run.settings.correction)
        goals = nearest_goal(self._goal, poses, scene.equal_yaws, scene.centroid)
        lever = 0.0 if is_position_alone(scene.equal_yaws[0]) else self._tuning.lever * self._run.obj.gyration_radius
        targets = self._hold.apply(np.full_like(frame.pusher, np.nan), frame.pusher, poses, goals)
        for row in np.flatnonzero(np.isnan(targets[:, 0])):
            table = poses[row], frame.pusher[row], goals[row], lever, beliefs.mean[row]
            targets[row] = self._tables[row].target(*table)
        return targets


@dataclass(frozen=True, kw_only=True)
class MpcMethod(Method):
    """Its estimator is always the filter, whose draws the policy plans on. It needs none of a run's graphs."""

    tuning: Tuning = Tuning()  # noqa: RUF009
    summary: str = "the filter's whole belief; it plans, and is not trained"
    accumulates: bool = True
    colour: str | None = "#882255"

    def build(self, run: Run) -> tuple[Estimator, Policy]:
        filters = Filters(run)
        return filters, SamplingMpc(run, filters, self.tuning)

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return ()
