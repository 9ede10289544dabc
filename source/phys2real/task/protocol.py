"""The evaluation protocol: the trials on which `eval` and `deploy` test a policy. Training does not depend on it.

Units are metres, radians and seconds, and poses are in the robot's base frame.
"""

import math
from typing import Literal

from pydantic import Field, field_validator, model_validator

from phys2real.core.files import Record
from phys2real.geometry.arrays import Point, Vector3
from phys2real.geometry.poses import Pose
from phys2real.task.goals import Goal
from phys2real.task.objects import ListedObjects
from phys2real.task.workspace import Workspace

STANDARD_START = (0.5, 0.2)
STANDARD_GOAL = (0.5, -0.2)
START_YAWS = 8
"""The standard trials cycle through this many evenly spaced start yaws."""
MAX_GOALS = 100
LONGEST_TIME_LIMIT = 600.0
"""The most time that a trial may have for one goal [s]."""


class StandardTrial(Record):
    """The start, the goals and the time limit of a trial."""

    start: Point | Vector3 | None = None
    """The object's start position or pose. With None, it is `STANDARD_START`, moved into the goal area."""
    goal: Vector3 | None = None
    """The first goal pose. With None, it is `STANDARD_GOAL`, moved into the goal area."""
    then: tuple[Vector3, ...] = Field((), max_length=MAX_GOALS - 1)
    """Further goals, to be reached in turn. The trial succeeds only if the object is left at every goal."""
    random: bool = False
    """Whether `eval` draws each trial's start and first goal from the training distribution."""
    layout: Literal["clutter", "gate"] | None = None
    """If set, `eval` draws each trial's start, goal and obstacles: one to five blocks, or a wall with a gate."""
    seconds: float = Field(40.0, gt=0, le=LONGEST_TIME_LIMIT)
    """The time limit for each goal [s]."""

    @model_validator(mode="after")
    def _layout_has_one_goal(self) -> "StandardTrial":
        if self.layout and self.then:
            raise ValueError("a layout is drawn for one goal; leave out `then` or `layout`")
        return self

    @field_validator("goal", mode="before")
    @classmethod
    def _has_a_yaw(cls, goal: object) -> object:
        if isinstance(goal, list | tuple) and len(goal) == 2:
            raise ValueError('give x, y and yaw; for a position alone, also set goal_yaw = "free"')
        return goal

    def goals_in(self, goal_area: Workspace) -> tuple[Pose, ...]:
        """Return all the goal poses in order, for a task with this goal area."""
        return self.goal or (*goal_area.nearest(*STANDARD_GOAL), 0.0), *self.then

    def start_in(self, goal_area: Workspace, index: int) -> Pose:
        """Return the start pose of trial number `index`, counted from 0. A yaw that is not given varies with it."""
        return _start_pose(self.start or goal_area.nearest(*STANDARD_START), index)


def _start_pose(start: tuple[float, ...], index: int) -> Pose:
    yaw = start[2] if len(start) == 3 else index % START_YAWS * math.tau / START_YAWS
    return start[0], start[1], yaw


class Probe(Record):
    """When the method `probe` stops its exploratory pushes and heads for the goal."""

    sigma: float = Field(0.0025, gt=0, le=0.1)
    """Probing stops once the centre of mass's standard deviation is below this on both axes [m]."""
    seconds: float = Field(60.0, gt=0, le=600.0)
    """Probing stops after this time at the latest [s]."""


class TrialProtocol(Record):
    """How a trained policy is tested."""

    trial: StandardTrial = StandardTrial()
    probe: Probe = Probe()
    objects: ListedObjects = Field((), exclude=True)
    """Several objects, whose starts and goals replace those of `trial`. A run does not store them: they name folders
    outside it."""

    @property
    def object_goals(self) -> dict[str, Goal]:
        """The goal of each of the `objects` that has one, by its name."""
        return {each.name: goal for each in self.objects if (goal := each.wanted) is not None}

    def object_starts(self, index: int) -> dict[str, Pose]:
        """Return the start pose of each of the `objects` in trial number `index`, counted from 0, by its name."""
        return {each.name: _start_pose(each.start, index) for each in self.objects}
