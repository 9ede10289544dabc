"""The simulation behind the demo: one object on the planar engine, which the user can disturb while it is pushed.

It runs the same `rollout` as evaluation, but one sample at a time, so that the page can follow it in real time. Poses
are (x, y, yaw) in the robot's base frame, in metres and radians.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import shapely

from phys2real.control.controller import Controller
from phys2real.control.registry import find_method
from phys2real.control.routing.navigator import require_route
from phys2real.control.routing.planner import NoRouteError
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.estimation.prior import shape_prior
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import ROD_MARGIN
from phys2real.geometry.poses import rotate, to_base_frame, within
from phys2real.objects.feet import ELLIPSOID, Mechanics
from phys2real.objects.model import PushObject
from phys2real.runs.compatibility import require_room
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.rollout import pushing_one, rollout
from phys2real.sim.sensors import SensorModel, Trail
from phys2real.sim.servo import ServoModel
from phys2real.sim.world import PlanarWorld
from phys2real.task.scene import nearest_goal
from phys2real.task.surroundings import Layout
from phys2real.task.workspace import Workspace
from phys2real.viewer.scene import Moment, ObjectState, SceneObject, Scenery, pushing_tip

START = (0.5, 0.2, 1.2)
FIRST_GOAL = (0.5, -0.2, 0.0)
SAMPLE_RATE = 60
"""The least rate at which the physics advances and the tracker reports [Hz]."""
TRACKER = SensorModel(position_noise=0.0005, yaw_noise=0.005, latency=0.02)
COMMAND_LATENCY = 0.025
TRACKING_LAG = 0.04
"""The tracker's errors and the servo's delays [s] are near the middle of the default domain randomisation."""
ROD_FRICTION = 0.5
SUPPORT_SHARE = 0.9
"""The support radius, as a share of the radius of gyration."""
KNOCK = (0.07, 1.0)
"""A knock moves the object this far [m], and turns it by up to this [rad]."""
SECONDS_AMONG_OBSTACLES = 90.0
"""The time limit of a saved task that has obstacles."""
_PATH_POINTS = 240
_SPARE_PLACES = [(x, y, 0.0) for y in (0.2, -0.2, 0.35, -0.35, 0.0) for x in (0.5, 0.42, 0.6)]
"""The poses that are tried as a start or a goal, if obstacles rule out the present one."""
_MOST_GOALS_TRIED = 4


def _written_pose(area: Workspace, pose: Sequence[float] | Array) -> Array:
    """The nearest pose (3,) in the area that a task file gives exactly, with x and y in whole millimetres."""
    x, y = area.nearest(*pose[:2])
    shifts = itertools.product((0.0, -0.001, 0.001), repeat=2)
    points = [(round(x + dx, 3), round(y + dy, 3)) for dx, dy in shifts]
    nearest = min((point for point in points if area.contains(*point)), key=lambda point: math.dist(point, (x, y)))
    return np.array([*nearest, round(math.remainder(pose[2], math.tau), 5)])


class DemoSimulation:
    """The demo's object, pusher, goal and obstacles, and the controller that pushes.

    There is always a route from `start` to `goal`: a change that would leave none raises `InputError`, and is not made.

    Args:
        run: The policy, which must take any object.
        obj: The object. Its true centre of mass is off centre, and only the method `privileged` is told it.
        folder: The folder of the object's mesh, or None to draw it as a prism.
        method: The name of the method that pushes.
        seed: Decides the tracker's noise, the random goals and the knocks.
        earlier: The simulation that this one replaces. Its obstacles are kept, and its start and goal if they fit.
    """

    def __init__(
        self,
        run: ConfiguredRun,
        obj: PushObject,
        folder: Path | None,
        method: str,
        seed: int = 0,
        earlier: "DemoSimulation | None" = None,
    ) -> None:
        self.run = ConfiguredRun(run.trained, run.info.task, obj, folder).with_settings(variety=None)
        require_room(self.run)
        self.scenery = Scenery([SceneObject(obj, folder)], self.run.settings.pusher)
        self._random = np.random.default_rng(seed)
        self.obstacles: Layout = () if earlier is None else earlier.obstacles
        wanted = (START, FIRST_GOAL) if earlier is None else (earlier.start, earlier.goal)
        start, goal, rod = self._set_out(*wanted)
        self.start: Array = start
        self.goal: Array = goal
        self._path: deque[Array] = deque([pushing_tip(rod)], maxlen=_PATH_POINTS)
        region = shapely.Polygon(obj.com_region)
        farthest = max(obj.com_region, key=lambda corner: corner[1])
        self.com: Array = 0.3 * np.array(region.centroid.coords[0]) + 0.7 * np.array(farthest)
        period = self.run.settings.period
        interval = period / math.ceil(period * SAMPLE_RATE)
        self._world = PlanarWorld(
            obj, self.scenery.pusher.radius, self._mechanics(), (start[None], rod[None]), interval
        )
        self._time_owed = 0.0
        self.use_method(method)

    @property
    def pose(self) -> Array:
        """The object's true pose (3,)."""
        return self._world.pose[0, 0]

    @property
    def moment(self) -> Moment:
        """What the page draws now."""
        method = self._controller.definition
        has_belief = method.is_scored or method.prior != "ignored"
        belief = self._controller.belief if has_belief else None
        state = ObjectState(self.pose, self._nearest_goal, belief, self.com, self.start)
        return Moment([state], pushing_tip(self._rod), path=np.array(self._path), route=self._controller.route)

    @property
    def has_arrived(self) -> bool:
        """Whether the object is within the tight tolerance of its goal."""
        return bool(within(self.pose, self._nearest_goal, self.run.settings.tolerances.tight))

    @property
    def probed_seconds(self) -> float | None:
        """For how long the method `probe` has pushed only to learn; None once it heads for the goal, and for others."""
        return self._steps * self._controller.period if self._controller.is_probing else None

    def as_task(self) -> str:
        """A task file's text, with the present start, goal, pusher and obstacles."""
        settings = self.run.settings
        seconds = SECONDS_AMONG_OBSTACLES if self.obstacles else self.run.protocol.trial.seconds
        sections = [
            f"[trial]\nstart = {self.start.tolist()}\ngoal = {self.goal.tolist()}\nseconds = {seconds}",
            '[pusher]\nkind = "{kind}"\nradius = {radius}\nlength = {length}'.format(**dict(settings.pusher)),
            *(
                f"[[obstacles]]\npolygon = {np.array(each.polygon).tolist()}\nheight = {each.top}"
                for each in self.obstacles
            ),
        ]
        return "\n\n".join(sections) + "\n"

    def use_method(self, method: str) -> None:
        """Switch to this method, which starts again from the prior."""
        prior = shape_prior(self.scenery.obj)
        if find_method(method).prior == "truth":
            prior = Belief(self.com.tolist(), (0.002, 0.002))
        self._controller = Controller(self.run, prior, method)
        self._controller.reset(self.goal, self.obstacles)
        self.method = method
        self.problem = ""
        """Why the pusher stands still, if the obstacles leave no route."""
        self._steps = 0
        settings = self.run.settings
        servo = ServoModel(COMMAND_LATENCY, TRACKING_LAG, settings.max_step)
        seed = int(self._random.integers(2**32))
        control = pushing_one(self._control)
        self._rollout = rollout(self._world, control, TRACKER, servo, settings.period, seed, stride=1)

    def set_goal(self, x: float, y: float, yaw: float) -> None:
        """Head for this goal, moved to the nearest place where the pusher can get around the object.

        If only one of x and y has changed, the other one is moved, so a user can type any goal one field at a time.

        Args:
            x: The goal's x in the robot's base frame [m].
            y: Its y [m].
            yaw: Its yaw [rad].
        """
        area = self.run.settings.goal_area
        is_unchanged = np.equal((x, y), self.goal[:2])
        if is_unchanged.sum() == 1 and not area.contains(x, y):
            line = shapely.LineString(np.add((x, y), np.outer((-2, 2), area.outer * is_unchanged)))
            options = area.region.buffer(-0.001).intersection(line)
            if not options.is_empty:
                x, y = shapely.shortest_line(options, shapely.Point(x, y)).coords[0]
        goal = _written_pose(area, (x, y, yaw))
        start = self._start_for(self.obstacles, goal, [self.pose, self.start])
        self._controller.set_goal(goal)
        self.start, self.goal = start, goal

    def draw_goal(self) -> None:
        """Head for a new goal across the table from the object, if the one that is drawn has a route."""
        side = -math.copysign(1, self.pose[1])
        goal = self._random.uniform(0.45, 0.6), side * self._random.uniform(0.08, 0.22), self._random.uniform(-3, 3)
        with suppress(NoRouteError):
            self.set_goal(*goal)

    def set_obstacles(self, obstacles: Layout) -> None:
        """Replace the obstacles. Raises `InputError` if one is on the object or the pusher, or no route is left."""
        if not self._is_clear(self.pose, obstacles) or self._meets(shapely.Point(self._rod), obstacles):
            raise InputError("The object or the pusher is there. Put the obstacle elsewhere.")
        spare = sorted(_SPARE_PLACES, key=lambda place: math.dist(place[:2], self.start[:2]))
        start = self._start_for(obstacles, self.goal, [self.start, self.pose, *spare])
        self._controller.set_obstacles(obstacles)
        self.start, self.obstacles = start, obstacles

    def move_weight(self, x: float, y: float) -> None:
        """Move the centre of mass as near to this point of the object's frame as it can be, and reset the estimate."""
        region = shapely.Polygon(self.scenery.obj.com_region)
        self.com = np.array(shapely.shortest_line(region, shapely.Point(x, y)).coords[0])
        self._world.mechanics = self._mechanics()
        self.use_method(self.method)

    def knock(self) -> None:
        """Move the object at once, to somewhere nearby that is clear of the pusher."""
        distance, angle = KNOCK
        for _ in range(100):
            x, y = self.pose[:2] + rotate(np.array([distance, 0.0]), self._random.uniform(0, math.tau))
            pose = np.array(
                [*self.run.settings.goal_area.nearest(x, y), self.pose[2] + self._random.uniform(-angle, angle)]
            )
            is_off_rod = self._footprint(pose).distance(shapely.Point(self._rod)) > self.scenery.pusher.radius
            if is_off_rod and self._is_clear(pose, self.obstacles):
                self._world.pose = pose[None, None]
                return

    def advance(self, seconds: float) -> None:
        """Simulate this much time, with a control step whenever one is due."""
        samples, self._time_owed = divmod(self._time_owed + seconds, self._world.interval)
        for _ in itertools.islice(self._rollout, int(samples)):
            if math.dist(self._rod, self._path[-1][:2]) > 0.004:
                self._path.append(pushing_tip(self._rod))

    @property
    def _rod(self) -> Array:
        return self._world.pusher[0, :2]

    @property
    def _nearest_goal(self) -> Array:
        scene = self.run.scene
        return nearest_goal(self.goal, self.pose, scene.equal_yaws[0], scene.centroid[0])

    def _footprint(self, pose: Array) -> shapely.Polygon:
        return shapely.Polygon(to_base_frame(self.scenery.obj.footprint, pose))

    def _is_clear(self, pose: Array, obstacles: Layout) -> bool:
        return not self._meets(self._footprint(pose).convex_hull, obstacles)

    def _meets(self, shape: shapely.Geometry, obstacles: Layout) -> bool:
        room = self.scenery.pusher.radius + ROD_MARGIN
        return any(shape.dwithin(shapely.Polygon(each.polygon), room) for each in obstacles)

    def _start_for(self, obstacles: Layout, goal: Array, candidates: Sequence[Sequence[float] | Array]) -> Array:
        """The first of the `candidates` (3,) that has a route and is not at the goal; or else the object's pose.

        Raises `NoRouteError`, in the words of `eval`, if the object has no route from where it is.
        """
        here = _written_pose(self.run.workspace, self.pose)
        if obstacles:
            require_route(self.run, obstacles, here, goal)
        for candidate in candidates:
            start = _written_pose(self.run.workspace, candidate)
            if self._is_clear(start, obstacles) and not within(start, goal, self.run.settings.tolerances.success):
                with suppress(NoRouteError):
                    require_route(self.run, obstacles, start, goal)
                    return start
        return here

    def _set_out(self, start: Sequence[float] | Array, goal: Sequence[float] | Array) -> tuple[Array, Array, Array]:
        """A start (3,), a goal (3,) and a place for the pusher (2,) with a route: those given, or else spare ones."""
        spare = [_written_pose(self.run.settings.goal_area, place) for place in _SPARE_PLACES]
        starts = [pose for pose in (np.array(start), *spare) if self._is_clear(pose, self.obstacles)]
        spare.sort(key=lambda pose: math.dist(pose[:2], goal[:2]))
        goals = [np.array(goal), *(pose for pose in spare if self._is_clear(pose, self.obstacles))]
        for end, begin in itertools.product(goals[:_MOST_GOALS_TRIED], starts):
            with suppress(NoRouteError):
                require_route(self.run, self.obstacles, begin, end)
                if (rod := self._rod_beside(begin)) is not None:
                    return begin, end, rod
        raise InputError(f"There is no room for {self.scenery.obj.name} among the obstacles. Remove one first.")

    def _rod_beside(self, pose: Array) -> Array | None:
        """A free place (2,) for the pusher beside the object at this pose, on the side nearest the robot's left."""
        ring = self._footprint(pose).convex_hull.buffer(0.03).exterior.segmentize(0.01)
        spots = [
            np.array(spot)
            for spot in ring.coords
            if self.run.workspace.contains(*spot) and not self._meets(shapely.Point(spot), self.obstacles)
        ]
        return min(spots, key=lambda spot: math.dist(spot, (0.42, 0.36)), default=None)

    def _mechanics(self) -> Mechanics:
        return Mechanics(
            com=self.com[None],
            support_radius=np.array([SUPPORT_SHARE * self.scenery.obj.gyration_radius]),
            feet=np.array([ELLIPSOID]),
            rod_friction=np.array([ROD_FRICTION]),
            rod_creep=np.zeros(1),
        )

    def _control(self, object_pose: Array, pusher: Array, trail: Trail) -> Array:
        """One step of the controller, as `rollout` calls it. Without a route, the pusher holds still."""
        self._steps += 1
        between = np.column_stack([trail.age, trail.object_pose[0], trail.pusher[0]])
        try:
            target = self._controller.step(object_pose[0], pusher[0], between)
        except NoRouteError as error:
            self.problem = str(error)
            return pusher
        self.problem = ""
        return np.array([target])
