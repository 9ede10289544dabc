"""A deployment's folder: its settings, and a record and a push log for every attempt."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phys2real.estimation.belief import Belief
from phys2real.files import Record, new_folder, read_record, write_record
from phys2real.geometry.offsets import NO_OFFSET, Offset, with_offset
from phys2real.geometry.poses import Pose
from phys2real.objects.model import Point
from phys2real.robot.calibration import Calibration
from phys2real.robot.cell import Cell
from phys2real.robot.safety import Reason

SETTINGS_FILE = "deployment.json"
_REMEDY = "Restore it from a copy."


class Deployment(Record):
    run: str
    policy: str
    """SHA-256 of its ONNX graph."""
    object: str
    outline: tuple[Point, ...]
    method: str
    prior: Belief
    prior_source: str
    goal: Pose
    seconds: float
    period: float
    simulated: bool
    seed: int
    keep_learning: bool = False
    cell: Cell
    calibration: Calibration
    correction: Offset = NO_OFFSET
    """The offset that the run takes off every pose. Logs and records keep the poses as they were tracked."""
    planted: tuple[str, ...] = ()
    """In the simulated cell: the fault and the flaws that were asked for."""

    @property
    def tracked_goal(self) -> Pose:
        """What the tracker reports of an object that lies on the goal."""
        x, y, yaw = with_offset(np.array(self.goal), np.array(self.correction)).tolist()
        return x, y, yaw


class Trial(Record):
    """Written before the arm moves and again when it has stopped, so that no attempt goes uncounted."""

    number: int
    started: str
    """ISO 8601, in UTC."""
    stop: Reason = "unfinished"
    detail: str = "The arm's process ended before the trial did."
    success: bool = False
    tight: bool = False
    """Both are false after any stop but `settled` and `time_limit`, wherever the object is."""
    time: float | None = None
    """Until first within the success tolerance; None if it never was."""
    duration: float = 0.0
    """Of the pushing; so is the log's `t`."""
    arm_clock: float | None = None
    """What the arm's own clock read at t = 0."""
    start: Pose | None = None
    end: Pose | None = None
    position_error: float | None = None
    yaw_error: float | None = None
    com: Belief | None = None
    prior_is_contradicted: bool = False
    latency: float | None = None
    """The longest from an observation to its target."""
    interventions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Folder:
    path: Path

    def create(self, deployment: Deployment) -> None:
        with new_folder(self.path) as scratch:
            write_record(scratch / SETTINGS_FILE, deployment)

    def log(self, number: int) -> Path:
        return self.path / f"trial-{number:03d}.csv"

    def approach_log(self, number: int) -> Path:
        return self.path / f"approach-{number:03d}.csv"

    def belief(self, number: int) -> Path:
        return self.path / f"belief-{number:03d}.json"

    def write_trial(self, trial: Trial) -> None:
        write_record(self.log(trial.number).with_suffix(".json"), trial)

    def deployment(self) -> Deployment:
        return read_record(self.path / SETTINGS_FILE, Deployment, _REMEDY)

    def trials(self) -> list[Trial]:
        return [read_record(path, Trial, _REMEDY) for path in sorted(self.path.glob("trial-[0-9][0-9][0-9].json"))]
