"""A deployment's folder, and the records in it.

deployment.json     the `Deployment`: what all trials have in common
trial-001.json      a `TrialRecord`, for every attempt
trial-001.csv       its push log, with a row about every 20 ms from the first push until the arm is at rest
approach-001.csv    the same columns, for the approach
belief-001.json     with `filter` or `probe`: the last belief, as a prior file
truth-001.csv       the object's true poses, if the simulator scored the trial
frames-001/         with --record-frames: the depth frames
object/             a copy of the object
report.html         every attempt, and the success rate

With several objects, or from a script, each trial is one move of an arrangement, and there is no object/:

arrangement-001.json    an `Arrangement`, for every call of `Robot.push` or `Robot.arrange` that began
objects/1/              a folder for each of `Deployment.objects`
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from phys2real.core.belief import Belief
from phys2real.core.files import Record, new_folder, read_record, reserved_space, write_record
from phys2real.core.stops import outcome_in_words, stop_condition
from phys2real.core.text import counted
from phys2real.geometry.arrays import Point
from phys2real.geometry.offsets import NO_OFFSET, Offset, with_offset
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Cell
from phys2real.objects.model import copy_object
from phys2real.perception.calibration.file import Calibration
from phys2real.task.scene import GoalYaw
from phys2real.task.settings import Tolerances
from phys2real.task.surroundings import Obstacles, TablePolygon

SETTINGS_FILE = "deployment.json"
MAX_TRIALS = 999
"""Trials and arrangements are numbered with three digits."""
_REMEDY = "Restore it from a copy."


class Deployment(Record):
    """What every trial of one connection has in common. Metres, radians and seconds.

    If the trials are the moves of arrangements, it has `objects` in place of `object`, `outline`, `prior` and `goal`.
    """

    FORMAT_VERSION: ClassVar[int] = 4

    run: str
    policy: str
    """The SHA-256 of the policy's ONNX graph."""
    object: str = ""
    outline: tuple[Point, ...] = ()
    objects: tuple[str, ...] = ()
    """The names of all the objects that have been given or seen."""
    method: str
    prior: Belief | None = None
    prior_source: str = ""
    goal: Pose | None = None
    then: tuple[Pose, ...] = ()
    """The goals that follow it in each trial."""
    goal_yaw: GoalYaw = "exact"
    seconds: float
    """The time limit for each goal."""
    period: float
    """The time between two targets of the policy."""
    speed: float | None = None
    """The pusher's top speed that was asked for. Formats 1 to 3 always had the run's."""
    tolerances: Tolerances = Tolerances()
    """The tolerances by which the trials were scored. Format 1 always had the default ones."""
    simulated: bool
    seed: int
    keep_learning: bool = False
    cell: Cell
    calibration: Calibration
    correction: Offset = NO_OFFSET
    """The calibration offset that the run subtracts from every pose. Logs and records hold the tracked poses."""
    planted: tuple[str, ...] = ()
    """In the simulated cell: the fault and the flaws that were asked for."""

    @property
    def goals(self) -> tuple[Pose, ...]:
        """The goals of each trial of one object, in turn."""
        return () if self.goal is None else (self.goal, *self.then)

    def as_tracked(self, pose: Pose) -> Pose:
        """What the tracker reports of an object that truly lies at this pose."""
        x, y, yaw = with_offset(pose, self.correction).tolist()
        return x, y, yaw


class TrialRecord(Record):
    """One attempt. It is written before the arm moves and again when it has stopped, so that none goes uncounted.

    Poses are as they were tracked. Metres, radians and seconds.
    """

    FORMAT_VERSION: ClassVar[int] = 3

    number: int
    started: str
    """The date and time, as ISO 8601 in UTC."""
    arrangement: int | None = None
    """The number of the arrangement of which this trial is a move. The next three fields are set only for a move."""
    pushed: str | None = None
    """The name of the object that was pushed."""
    purpose: Literal["goal", "park", "part"] | None = None
    """Whether it was pushed to its goal, parked out of another's way, or parted from one that it touched."""
    goal: Pose | None = None
    """The pose that it was pushed towards."""
    stop: Annotated[str, AfterValidator(lambda name: stop_condition(name).name)] = "unfinished"
    """The name of the stop condition that ended it."""
    detail: str = "The arm's process ended before the trial did."
    success: bool = False
    tight: bool = False
    """Both `success` and `tight` are false after any stop but `settled` and `time_limit`, wherever the object is."""
    goals_met: int | None = None
    """At how many of its goals the object was left within the success tolerance. A success needs them all."""
    time: float | None = None
    """How long the object took to first come within the success tolerance, summed over the goals; None if never."""
    duration: float = 0.0
    """How long the pushing lasted. The log's `t` counts from its start."""
    arm_clock: float | None = None
    """What the arm's own clock read at t = 0."""
    start: Pose | None = None
    end: Pose | None = None
    others: dict[str, Pose] = Field(default_factory=dict)
    """Where each other object was last seen, by name."""
    stopped_by: str | None = None
    """The name of the other object that caused the stop, if one did."""
    true_end: Pose | None = None
    """Where the object really ended, if the simulator scored the trial, or the arrangement that it is a move of.

    The errors and `success` are then true ones, except those of a move.
    """
    outline: tuple[Point, ...] | None = None
    """For an object that has no mesh: its outline as the depth camera knew it after the trial."""
    obstacles: Obstacles = ()
    """The obstacles of the cell and of the task, and those that a depth camera saw before or during the trial."""
    table: TablePolygon = ()
    """The table's top, as the cell and the task state it and a depth camera saw it. Empty if no edge is known."""
    touched: bool | None = None
    fell: bool | None = None
    """Whether anything really touched an obstacle, and whether the object fell, if the simulator scored the trial."""
    waited: float = 0.0
    """How long the arm held still because a depth camera saw something change on the table."""
    position_error: float | None = None
    yaw_error: float | None = None
    com: Belief | None = None
    """The last belief about the centre of mass that the policy was given."""
    true_com: Point | None = None
    """Where the centre of mass really was, in the object's frame. Only rehearsals of format 2 or later have it."""
    prior_is_contradicted: bool = False
    latency: float | None = None
    """The longest time from an observation to its target."""
    scraped: float | None = None
    """For how long the pusher's tip seemed to be on the table. Format 1 does not record it."""
    interventions: tuple[str, ...] = ()
    """What the operator did during or after the trial."""

    @property
    def has_scraped(self) -> bool:
        """Whether the tip was on the table for more than a moment, and more than 3% of the time."""
        return (self.scraped or 0.0) > max(0.25, 0.03 * self.duration)


class ObjectOutcome(Record):
    """What became of one object in an arrangement. Poses are as they were tracked [m, rad]."""

    start: Pose
    end: Pose | None = None
    """None if the object was lost, or the arrangement is unfinished."""
    goal: Pose | Point | None = None
    region: tuple[Point, ...] | None = None
    """The corners of its goal, if that is a region. An object with neither was to be left where it lay."""
    true_end: Pose | None = None
    """In the simulated cell, where it really ended. The other fields below are then true ones too."""
    at_goal: bool | None = None
    """Whether it ended within the success tolerance of its goal, or within its region. None if it had no goal."""
    position_error: float | None = None
    yaw_error: float | None = None
    """None if any yaw would do, as for a round object."""


class Arrangement(Record):
    """The result of `Robot.push` or `Robot.arrange`. It is written before the arm moves, and again afterwards."""

    number: int
    started: str
    """The date and time, as ISO 8601 in UTC."""
    success: bool = False
    """Whether every object ended at its goal, and no safety stop ended the call."""
    tight: bool = False
    """Whether they even ended within the tight tolerance."""
    stop: Annotated[str, AfterValidator(lambda name: stop_condition(name).name)] = "unfinished"
    """The name of the stop condition that ended it: "settled" if nothing was left to do."""
    detail: str = "The program ended before the arrangement did."
    """If it did not succeed: the cause and the remedy."""
    seconds: float = 0.0
    """How long it took, with the looks and the pusher's travel."""
    objects: dict[str, ObjectOutcome]
    """Every object on the table, by name."""
    moves: tuple[TrialRecord, ...] = ()
    """Each push, in order. They have files of their own, so the arrangement's file leaves them out."""

    @property
    def interventions(self) -> tuple[str, ...]:
        """What the operator did during or after the moves."""
        return tuple(each for move in self.moves for each in move.interventions)

    def __str__(self) -> str:
        effort = f"after {counted(len(self.moves), 'move')} and {self.seconds:.0f} s"
        outcome = outcome_in_words(self.success, self.stop)
        return f"Arrangement {self.number} {outcome}, {effort}. {self.detail}".rstrip()


@dataclass(frozen=True)
class DeploymentFolder:
    """The files of one deployment. Trials are numbered from 1."""

    path: Path

    def create(self, deployment: Deployment, object_folder: Path | None = None) -> None:
        """Make the folder, with the deployment's settings in it, and a copy of the object for the viewer."""
        with new_folder(self.path) as scratch:
            write_record(scratch / SETTINGS_FILE, deployment)
            if object_folder is not None:
                copy_object(object_folder, DeploymentFolder(scratch).object)

    @property
    def object(self) -> Path:
        """The path of the copy of the object."""
        return self.path / "object"

    def object_copy(self, deployment: Deployment, name: str | None) -> Path:
        """The path of the folder of one of `deployment.objects`; or with None, that of the only object."""
        return self.object if name is None else self.path / "objects" / str(deployment.objects.index(name) + 1)

    def log(self, number: int) -> Path:
        """The path of a trial's push log."""
        return self.path / f"trial-{number:03d}.csv"

    def approach_log(self, number: int) -> Path:
        """The path of the log of a trial's approach."""
        return self.path / f"approach-{number:03d}.csv"

    def belief(self, number: int) -> Path:
        """The path of the prior file that holds a trial's last belief."""
        return self.path / f"belief-{number:03d}.json"

    def truth(self, number: int) -> Path:
        """The path of the object's true poses in a trial that the simulator scored."""
        return self.path / f"truth-{number:03d}.csv"

    def frames(self, number: int) -> Path:
        """The path of the folder with a trial's depth frames."""
        return self.path / f"frames-{number:03d}"

    def write_deployment(self, deployment: Deployment) -> None:
        """Replace the deployment's settings."""
        write_record(self.path / SETTINGS_FILE, deployment)

    def reserving_space(self) -> AbstractContextManager[None]:
        """Hold 1 MB of disk space within the block, so that the record and the report still fit if the disk fills."""
        return reserved_space(self.path, 2**20)

    def write_trial(self, trial: TrialRecord) -> None:
        """Write or replace a trial's record."""
        write_record(self.log(trial.number).with_suffix(".json"), trial)

    def write_arrangement(self, arrangement: Arrangement) -> None:
        """Write or replace an arrangement's record."""
        path = self.path / f"arrangement-{arrangement.number:03d}.json"
        write_record(path, arrangement.model_copy(update={"moves": ()}))

    def arrangements(self) -> list[Arrangement]:
        """Read every arrangement's record, in order, each with its moves."""
        paths = sorted(self.path.glob("arrangement-[0-9][0-9][0-9].json"))
        trials = self.trials()
        return [
            each.model_copy(update={"moves": tuple(trial for trial in trials if trial.arrangement == each.number)})
            for each in (read_record(path, Arrangement, _REMEDY) for path in paths)
        ]

    def deployment(self) -> Deployment:
        """Read the deployment's settings."""
        return read_record(self.path / SETTINGS_FILE, Deployment, _REMEDY)

    def trials(self) -> list[TrialRecord]:
        """Read every trial's record, in order."""
        return [
            read_record(path, TrialRecord, _REMEDY) for path in sorted(self.path.glob("trial-[0-9][0-9][0-9].json"))
        ]
