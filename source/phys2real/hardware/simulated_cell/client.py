"""Starting the simulated cell, and standing in for its operator.

Judging a rehearsal by where the simulator has the object, and not by where the tracker says it is.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import write_whole
from phys2real.core.processes import child
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose, motion_between, moved, pose_error, to_object_frame, within
from phys2real.hardware.cell import HAND_PAYLOAD, Cell, Payload
from phys2real.hardware.messages import TrialStatus
from phys2real.hardware.records import Deployment, DeploymentFolder, TrialRecord
from phys2real.hardware.simulated_cell.setups import CellTruth, TrialSetup, standard_setup
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.perception.cell_layout import MAX_ROD_RADIUS, Rod, UdpSettings
from phys2real.task.scene import equal_yaws, nearest_goal


def example_cell(pusher: Pusher) -> Cell:
    """The cell of cell.example.toml, with this rod or with the Hand."""
    if pusher.radius > MAX_ROD_RADIUS:
        raise InputError(
            f"The run's rod has a radius of {pusher.radius:g} m, and a cell's may have at most {MAX_ROD_RADIUS:g} m. "
            "Train with a thinner one."
        )
    rod_payload = Payload(mass=0.1, com=(0.0, 0.0, pusher.length / 2))
    return Cell(
        table_height=0.0,
        rod=Rod(kind=pusher.kind, radius=pusher.radius, length=pusher.length),
        payload=HAND_PAYLOAD if pusher.kind == "hand" else rod_payload,
        tracker=UdpSettings(),
    )


DEFAULT_CELL = example_cell(Pusher())
"""The cell of cell.example.toml, as it stands."""


@dataclass(frozen=True)
class SimulatedCell:
    """Sets the simulated cell up, as an operator would by hand, and reads what only a simulator knows."""

    pipe: Connection
    pace: Connection
    """The pipe through which the arm's process lets simulated time pass."""

    def build(self, cell: Cell, obj: PushObject, object_folder: Path) -> tuple[str, UdpSettings]:
        """Build the cell, with the object in its middle. Return the arm's address, and where poses are sent."""
        middle = (cell.workspace.inner + cell.workspace.outer) / 2
        staging = standard_setup(cell, obj, start=(middle, 0.0, 0.0), com=None, number=1, seed=0)
        host, (address, port) = self._call((cell, obj, object_folder, staging))
        return host, UdpSettings(address=address, port=port)

    def stage(self, staging: TrialSetup) -> None:
        """Put the object and the rod in place at once."""
        self._call(staging)

    def truth(self) -> CellTruth:
        """How the cell really stands now."""
        return self._call(None)

    def _call(self, request: object) -> Any:
        try:
            self.pipe.send(request)
            reply = self.pipe.recv()
        except (EOFError, OSError):
            raise Phys2RealError("The simulated cell has stopped. Set PHYS2REAL_DEBUG=1 to see why.") from None
        if isinstance(reply, Phys2RealError):
            raise reply
        return reply


@contextmanager
def start_simulator() -> Iterator[SimulatedCell]:
    """Start the simulated cell's process. It is empty until `SimulatedCell.build`."""
    ours, directed = Pipe()
    pace, paced = Pipe()
    with child("phys2real.hardware.simulated_cell.process", directed, paced), ours, pace:
        yield SimulatedCell(ours, pace)


class GroundTruthScorer:
    """Watches the trials of the cell that `director` runs, with `on_table` in it.

    If the controller was told of another object, its frame is tied to the true one by the first tracked pose.
    """

    def __init__(self, director: SimulatedCell, on_table: PushObject, is_told: bool) -> None:
        self._director = director
        self._on_table = on_table
        self._told_frame: Array | None = np.zeros(3) if is_told else None
        """The pose (3,) of the controller's frame for the object, in the true one."""
        self._path: list[tuple[float, int, Pose]] = []

    def begin(self, tracked: Pose, true_com: Point) -> Point:
        """Begin a trial whose object is tracked at this pose. Return its centre of mass in the controller's frame."""
        if self._told_frame is None:
            self._told_frame = motion_between(np.array(self._director.truth().pose), np.array(tracked))
        self._path = []
        x, y = to_object_frame(true_com, self._told_frame).tolist()
        return x, y

    def watch(self, status: TrialStatus) -> None:
        """Note where the object is. Simulated time stands still until the status is answered."""
        if status.phase == "pushing" or self._path:
            self._path.append((status.time, status.goal_index, self._director.truth().pose))

    def judge(self, trial: TrialRecord, deployment: Deployment, folder: DeploymentFolder) -> TrialRecord:
        """The trial with its outcome as it truly was. The object's true path is written beside the trial's log."""
        assert self._told_frame is not None
        lines = ["t,true_x,true_y,true_yaw"]
        for time, _, pose in self._path:
            lines.append(",".join(f"{value:.6f}" for value in (time, *moved(np.array(pose), self._told_frame))))
        write_whole(folder.truth(trial.number), "\n".join([*lines, ""]).encode())

        goals = (deployment.goal, *deployment.then)
        endings = {index: pose for _, index, pose in self._path}
        endings[max(endings, default=0)] = self._director.truth().pose
        pairs = [self._against_goal(pose, goals[index], deployment) for index, pose in endings.items()]
        tolerances = deployment.tolerances
        met = sum(bool(within(*pair, tolerances.success)) for pair in pairs)
        tightly_met = sum(bool(within(*pair, tolerances.tight)) for pair in pairs)
        truth = self._director.truth()
        ran_its_course = trial.stop in ("settled", "time_limit") and not (truth.has_touched or truth.has_fallen)
        distance, angle = pose_error(*pairs[-1])
        x, y, yaw = moved(np.array(endings[max(endings)]), self._told_frame).tolist()
        outcome: dict[str, object] = {
            "true_end": (x, y, math.remainder(yaw, math.tau)),
            "position_error": float(distance),
            "yaw_error": float(angle),
            "goals_met": met,
            "success": ran_its_course and met == len(goals),
            "tight": ran_its_course and tightly_met == len(goals),
        }
        remarks = [trial.detail]
        if truth.has_touched:
            remarks.append("The simulator saw a touch of an obstacle.")
        if truth.has_fallen:
            remarks.append("The simulator saw the object go over the table's edge.")
        outcome |= {"detail": " ".join(remarks).strip(), "touched": truth.has_touched, "fell": truth.has_fallen}
        return trial.model_copy(update=outcome)

    def _against_goal(self, pose: Pose, goal: Pose, deployment: Deployment) -> tuple[Array, Array]:
        """Where the controller's frame truly is, and the nearest pose that the true outline makes as good as `goal`."""
        assert self._told_frame is not None
        told = moved(np.array(pose), self._told_frame)
        centroid = to_object_frame(self._on_table.centroid[:2], self._told_frame)
        equal = np.array(equal_yaws(self._on_table, deployment.goal_yaw))
        return told, nearest_goal(np.array(goal), told, equal, centroid)
