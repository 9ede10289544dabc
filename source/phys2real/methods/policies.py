"""The policies that a run holds."""

from phys2real.estimation.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.methods.graphs import GraphRunner
from phys2real.runs.run import Run
from phys2real.task.scene import Frame, Scene


class Teacher:
    """The policy that is told a centre of mass: the mean of the belief."""

    graphs = ("policy",)

    def __init__(self, run: Run) -> None:
        self._graph = GraphRunner(run, "policy")

    def reset(self, scene: Scene, goal: Array) -> None:
        self._graph.reset(scene, len(goal))
        self._goal = goal

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        return self._graph.run(frame=frame.joined(), goal=self._goal, com=beliefs.mean)[0]


class Baseline:
    """The policy that was trained with domain randomisation alone, and takes no belief."""

    graphs = ("dr",)

    def __init__(self, run: Run) -> None:
        self._graph = GraphRunner(run, "dr")

    def reset(self, scene: Scene, goal: Array) -> None:
        self._graph.reset(scene, len(goal))
        self._goal = goal

    def act(self, frame: Frame, beliefs: Beliefs) -> Array:
        return self._graph.run(frame=frame.joined(), goal=self._goal)[0]
