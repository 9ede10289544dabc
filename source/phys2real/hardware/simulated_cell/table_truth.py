"""The ground truth of the simulated table, under the names and in the frames that a `Robot` uses."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from phys2real.core.errors import Phys2RealError
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose, motion_between, moved, to_object_frame
from phys2real.hardware.simulated_cell.client import SimulatedCell


class TableTruth:
    """Follows the true object behind each name. If a tracker swaps two objects, their true poses show it."""

    def __init__(self, simulator: SimulatedCell) -> None:
        self._simulator = simulator
        self._truth = simulator.truth()
        self._matches: dict[str, tuple[str, Array]] = {}
        """For each name: the simulator's name, and the pose (3,) of the tracked frame in the true object's."""

    def begin(self, tracked: Mapping[str, Pose], learned: Collection[str]) -> None:
        """Begin an arrangement, with the objects tracked at these poses. The `learned` ones have their own frames."""
        self._simulator.forget_mishaps()
        self._update()
        poses = self._truth.poses
        for name, pose in tracked.items():
            if name in self._matches or not poses:
                continue
            if name in learned or name not in poses:
                true_name = min(poses, key=lambda each: math.dist(poses[each][:2], pose[:2]))
            else:
                true_name = name
            frame = motion_between(np.array(poses[true_name]), np.array(pose)) if name in learned else np.zeros(3)
            self._matches[name] = true_name, frame

    def poses(self) -> dict[str, Pose]:
        """Where each object that is on the table truly is."""
        self._update()
        true_poses = self._truth.poses
        poses = {}
        for name, (true_name, frame) in self._matches.items():
            if true_name in true_poses:
                x, y, yaw = moved(np.array(true_poses[true_name]), frame).tolist()
                poses[name] = x, y, math.remainder(yaw, math.tau)
        return poses

    def com(self, name: str) -> Point | None:
        """An object's true centre of mass in its tracked frame [m], or None if no true object goes by this name."""
        if name not in self._matches:
            return None
        true_name, frame = self._matches[name]
        x, y = to_object_frame(self._truth.objects[true_name].com, frame).tolist()
        return x, y

    def mishap(self) -> str:
        """A sentence on what has happened since `begin` that fails an arrangement. It is empty if nothing has."""
        self._update()
        for name, each in self._truth.objects.items():
            if each.is_present and (each.has_toppled or each.has_fallen):
                return f"The simulator saw {name} {'go over the edge of the table' if each.has_fallen else 'topple'}."
        return "The simulator saw a touch of an obstacle." * self._truth.has_touched

    def clock(self) -> float:
        """The simulated time [s]."""
        self._update()
        return self._truth.clock

    def _update(self) -> None:
        with suppress(Phys2RealError):  # the arm reports a simulator that has ended, and its record must be written
            self._truth = self._simulator.truth()
