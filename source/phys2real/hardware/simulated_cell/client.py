"""Starting the simulated cell, setting it up as an operator would, and scoring its trials by the ground truth."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from phys2real.core.episode import MAX_OBJECTS
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import write_whole
from phys2real.core.processes import child
from phys2real.core.stops import stop_condition
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose, motion_between, moved, pose_error, to_object_frame, within
from phys2real.hardware.cell import Cell, Payload
from phys2real.hardware.messages import TrialStatus
from phys2real.hardware.records import Deployment, DeploymentFolder, TrialRecord
from phys2real.hardware.simulated_cell.setups import (
    CellTruth,
    ForgetMishaps,
    Interference,
    TrialSetup,
    standard_setup,
)
from phys2real.objects.model import PushObject, load_object
from phys2real.objects.pusher import Pusher
from phys2real.perception.cell_layout import MAX_PUSHER_RADIUS, UdpSettings
from phys2real.task.goals import read_table_pose
from phys2real.task.scene import equal_yaws, nearest_goal


def example_cell(pusher: Pusher) -> Cell:
    """The cell of cell.example.toml, with this pusher."""
    if pusher.radius > MAX_PUSHER_RADIUS:
        raise InputError(
            f"The run's pusher has a radius of {pusher.radius:g} m, and a cell's may have at most "
            f"{MAX_PUSHER_RADIUS:g} m. Train with a thinner one."
        )
    return Cell(table_height=0.0, pusher=pusher, payload=Payload.of(pusher), tracker=UdpSettings())


DEFAULT_CELL = example_cell(Pusher())
"""The cell of cell.example.toml, as it stands."""


@dataclass(frozen=True)
class SimulatedCell:
    """The connection to the simulated cell's process. It sets the cell up, and reads the ground truth."""

    pipe: Connection
    pace: Connection
    """The pipe on which the arm's process tells the simulation to advance."""

    def build(self, cell: Cell, on_table: Mapping[str, Path]) -> tuple[str, UdpSettings]:
        """Build the cell. Until `stage`, the first object lies in its middle, and the others are off the table.

        Args:
            cell: The cell as it really is.
            on_table: The folder of each object, by name.

        Returns:
            The simulated arm's address, and where the simulated tracker sends its messages.
        """
        if not 1 <= len(on_table) <= MAX_OBJECTS:
            raise InputError(f"The simulated table holds 1 to {MAX_OBJECTS} objects, not {len(on_table)}.")
        obj = load_object(next(iter(on_table.values())))
        x, y = cell.workspace.spread(0.5, 0.0).tolist()
        setup = standard_setup(cell, obj, start=(x, y, 0.0), com=None, number=1, seed=0)
        host, (address, port) = self._call((cell, dict(on_table), setup))
        ids = {name: index for index, name in enumerate(on_table)} if len(on_table) > 1 else {}
        return host, UdpSettings(address=address, port=port, ids=ids)

    def stage(self, setup: TrialSetup) -> None:
        """Put the objects and the pusher in place at once. Between two calls, nothing is put back."""
        self._call(setup)

    def move(self, name: str, pose: Pose | None, after: float = 0.0) -> None:
        """Move an object as a person would.

        Args:
            name: The object's name.
            pose: Where it is to be. With None, it is taken away.
            after: With 0, it is there at once. Otherwise, once the arm has been under control for this much longer
                [s], it is taken away, or slid there in a straight line.
        """
        names = self.truth().objects
        if name not in names:
            raise InputError(f"The simulated cell has no object {name!r}. Give one of: {', '.join(names)}.")
        self._call(Interference(name, None if pose is None else read_table_pose(pose, f"The pose of {name}"), after))

    def forget_mishaps(self) -> None:
        """Begin a new record of the contacts, the toppling and the falling that `truth` reports."""
        self._call(ForgetMishaps())

    def truth(self) -> CellTruth:
        """The present ground truth."""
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
    ours, requests = Pipe()
    pace, ticks = Pipe()
    with child("phys2real.hardware.simulated_cell.process", requests, ticks), ours, pace:
        yield SimulatedCell(ours, pace)


class GroundTruthScorer:
    """Scores a rehearsal by where the simulator has the object, instead of by where the tracker reports it.

    A contact of the object or the arm with an obstacle fails the trial, and so does a fall from the table.

    Args:
        simulator: The simulated cell.
        on_table: The object that is really on the table.
        is_known: Whether the controller was given that object. If not, the first tracked pose relates the frame that
            the controller uses to the true one.
    """

    def __init__(self, simulator: SimulatedCell, on_table: PushObject, is_known: bool) -> None:
        self._simulator = simulator
        self._on_table = on_table
        self._controller_frame: Array | None = np.zeros(3) if is_known else None
        """The pose (3,) of the frame that the controller uses for the object, in the true object's frame."""
        self._path: list[tuple[float, int, Pose]] = []

    def begin(self, tracked: Pose, true_com: Point) -> Point:
        """Begin a trial whose object is tracked at this pose. Return its centre of mass in the controller's frame."""
        if self._controller_frame is None:
            self._controller_frame = motion_between(np.array(self._simulator.truth().pose), np.array(tracked))
        self._path = []
        x, y = to_object_frame(true_com, self._controller_frame).tolist()
        return x, y

    def note_status(self, status: TrialStatus) -> None:
        """Note where the object is. Simulated time stands still until the status is answered."""
        if status.phase == "pushing" or self._path:
            self._path.append((status.time, status.goal_index, self._simulator.truth().pose))

    def score(self, trial: TrialRecord, deployment: Deployment, folder: DeploymentFolder) -> TrialRecord:
        """Return the trial's record with its true outcome, and write the object's true path beside its log.

        Args:
            trial: The record as the arm's process made it.
            deployment: Gives the goals and the tolerances.
            folder: The deployment's folder.
        """
        assert self._controller_frame is not None
        lines = ["t,true_x,true_y,true_yaw"]
        for time, _, pose in self._path:
            lines.append(",".join(f"{value:.6f}" for value in (time, *moved(np.array(pose), self._controller_frame))))
        write_whole(folder.truth(trial.number), "\n".join([*lines, ""]).encode())

        goals = deployment.goals
        endings = {index: pose for _, index, pose in self._path}
        endings[max(endings, default=0)] = self._simulator.truth().pose
        pairs = [self._against_goal(pose, goals[index], deployment) for index, pose in endings.items()]
        tolerances = deployment.tolerances
        met = sum(bool(within(*pair, tolerances.success)) for pair in pairs)
        tightly_met = sum(bool(within(*pair, tolerances.tight)) for pair in pairs)
        truth = self._simulator.truth()
        is_valid = stop_condition(trial.stop).kind == "completed" and not (truth.has_touched or truth.has_fallen)
        distance, angle = pose_error(*pairs[-1])
        x, y, yaw = moved(np.array(endings[max(endings)]), self._controller_frame).tolist()
        outcome: dict[str, object] = {
            "true_end": (x, y, math.remainder(yaw, math.tau)),
            "position_error": float(distance),
            "yaw_error": float(angle),
            "goals_met": met,
            "success": is_valid and met == len(goals),
            "tight": is_valid and tightly_met == len(goals),
        }
        remarks = [trial.detail]
        if truth.has_touched:
            remarks.append("The simulator saw a touch of an obstacle.")
        if truth.has_fallen:
            remarks.append("The simulator saw the object go over the table's edge.")
        outcome |= {"detail": " ".join(remarks).strip(), "touched": truth.has_touched, "fell": truth.has_fallen}
        return trial.model_copy(update=outcome)

    def _against_goal(self, pose: Pose, goal: Pose, deployment: Deployment) -> tuple[Array, Array]:
        """The true pose of the controller's frame, and the nearest pose that symmetry makes equal to `goal`."""
        assert self._controller_frame is not None
        in_controller_frame = moved(np.array(pose), self._controller_frame)
        centroid = to_object_frame(self._on_table.centroid[:2], self._controller_frame)
        equal = np.array(equal_yaws(self._on_table, deployment.goal_yaw))
        return in_controller_frame, nearest_goal(np.array(goal), in_controller_frame, equal, centroid)
