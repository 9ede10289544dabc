"""The policies that a run holds."""

from phys2real.control.graphs import GraphRunner
from phys2real.control.holding import Hold
from phys2real.control.stalls import Dither
from phys2real.core.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.runs.info import Graph, among_obstacles
from phys2real.runs.run import Run
from phys2real.task.goals import nearest_goal
from phys2real.task.scene import Frame, Scene


class _GraphPolicy:
    """One of the run's graphs. It aims for the nearest yaw that satisfies the goal, and may hold still there."""

    graphs: tuple[Graph]
    accepts_rescue = True

    def __init__(self, run: Run) -> None:
        (name,) = self.graphs
        self._on_free_table = GraphRunner(run, name)
        self._among_obstacles = self._on_free_table
        if run.has_graph(among_obstacles(name)):
            self._among_obstacles = GraphRunner(run, among_obstacles(name))
        self._settings = run.settings

    def reset(self, scene: Scene, goal: Array) -> None:
        self._graph = self._among_obstacles if scene.has_obstacles else self._on_free_table
        self._graph.reset(scene, len(goal))
        self._scene = scene
        self._goal = goal
        self._hold = Hold(self._settings.tolerances.fine, len(goal)) if self._settings.holds_still else None
        self._dither = None
        if self._settings.frame == "contact":
            self._dither = Dither(float(scene.gyration_radius[0]), self._settings.max_step)

    def set_goal(self, scene: Scene, goal: Array) -> None:
        """Along a route, some table's goal changes at almost every step, so the others keep their hold."""
        if scene is not self._scene:
            self.reset(scene, goal)
        if self._hold is not None:
            self._hold.release((goal != self._goal).any(axis=1))
        self._goal = goal

    def _target(self, frame: Frame, **inputs: Array) -> Array:
        pose = without_offset(frame.object_pose, self._settings.correction)
        goal = nearest_goal(self._goal, pose, self._scene.equal_yaws, self._scene.centroid)
        if self._dither is not None:
            frame = frame._replace(object_pose=self._dither.apply(frame.object_pose, frame.pusher))
        (target,) = self._graph.run(slice(None), frame=frame.joined(), goal=goal, **inputs)
        return target if self._hold is None else self._hold.apply(target, frame.pusher, pose, goal)


class Teacher(_GraphPolicy):
    """The policy that is told a centre of mass: the mean of the belief."""

    graphs = ("policy",)

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        return self._target(frame, com=beliefs.mean)


class Baseline(_GraphPolicy):
    """The policy that was trained with domain randomisation alone, and takes no belief."""

    graphs = ("dr",)

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        return self._target(frame)
