"""The options of a connection to a robot and of a deployment, and the checks that need no file and no arm.

`phys2real.connect` and `phys2real deploy` add their own to these. This module is quick to import, as `--help` needs it.
"""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

from phys2real.core.belief import Belief, finite_numbers
from phys2real.core.errors import InputError
from phys2real.core.files import require_free, require_writable
from phys2real.core.options import (
    Options,
    cell_option,
    option,
    plant_option,
    push_anyway_option,
    rate_option,
    robot_option,
    seed_option,
    speed_option,
    task_option,
    tracker_option,
)
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.simulated_cell.faults import Fault
from phys2real.objects.model import MAX_MASS, MIN_MASS
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import GoalYaw

MAX_TRIALS = 999
"""Trials are numbered with three digits."""
NOMINAL_MASS = 0.5
"""The default mass of an object that is known only from the depth camera [kg]."""


@dataclass(frozen=True)
class ConnectionOptions(Options):
    """The arm and its cell, and the run and the method that push."""

    run: str | ConfiguredRun = option(
        "A run folder, or a shipped run: any, tblock or hammer.", metavar="RUN", positional=True
    )
    robot: str = robot_option()
    _: KW_ONLY
    tracker: Literal["depth"] | None = tracker_option()
    method: str | None = option(
        "One of privileged, dr, vlm, rma, fused, filter and probe; or your own, as module:factory. Default: filter.",
        None,
        metavar="METHOD",
    )
    cell: Path | None = cell_option()
    calibration: Path | None = option(
        "The file that `calibrate` wrote. Default: calibration.json beside the cell file; sim needs none.",
        None,
        metavar="FILE",
    )
    task: Path | None = task_option("the trial, several objects, the tolerances, the workspace or the pusher")
    speed: float | None = speed_option()
    rate: float | None = rate_option()
    goal_yaw: GoalYaw | None = option(
        "Which yaws satisfy the goal. exact: only the goal's. unless_round: any, if the object is round. symmetric: "
        "each at which the object looks the same. free: any. Default: the run's rule.",
        None,
    )
    seconds: float | None = option("Time limit for each goal [s]. Default: the run's, usually 40.", None)
    push_anyway: bool = push_anyway_option()
    mass: float | None = option(
        f"Mass of an object whose shape the depth camera measures [kg]. Default: {NOMINAL_MASS}.",
        None,
        metavar="KG",
        within=(MIN_MASS, MAX_MASS),
        unit="kilograms",
    )
    vision: bool = option(
        "Do not send the camera's picture of such an object to Anthropic's API for a prior, even if "
        "ANTHROPIC_API_KEY is set.",
        True,
    )
    record_frames: bool = option("Save the depth camera's frames beside each trial's log, for `track`.", False)
    seed: int = seed_option("For sim: random seed for the physical parameters, the noise and the pusher's start.")
    fault: Fault | None = option("For sim: a fault to inject in each trial, to rehearse a safety stop.", None)
    plant: tuple[str, ...] = plant_option()


@dataclass(frozen=True, kw_only=True)
class DeploymentOptions(ConnectionOptions):
    """What to push, to which goal, and how often."""

    object: str | None = option(
        "For a run that can push any object: an object folder, or a built-in object. Without it, a depth camera "
        "measures the shape of what lies on the table.",
        None,
        metavar="OBJECT",
    )
    goal: Pose | None = option(
        "The goal pose in the robot's base frame: x and y [m], and yaw [rad]. To set only a position, give any yaw "
        "and add --goal-yaw free. Default: the run's goal, usually 0.5 -0.2 0.",
        None,
        metavar="X Y YAW",
    )
    trials: int = option("Number of trials.", 1, within=(1, MAX_TRIALS))
    dry_run: bool = option("Run the preflight checks and show the policy's first target, but move nothing.", False)
    prior: Belief | Path | None = option(
        "A prior file for the centre of mass (in Python, also a Belief). Default: the scenario's prior, or else the "
        "centroid at uniform density.",
        None,
        metavar="FILE",
    )
    scenario: str | None = option(
        "One of the object's scenarios, such as top or bottom. It sets the prior, and in sim the true centre of mass.",
        None,
        metavar="NAME",
    )
    keep_learning: bool = option("Start each trial from the last trial's final belief, and not from the prior.", False)
    point: Point | None = option(
        "For a depth camera: roughly where the object is in the base frame [m], if other things are on the table.",
        None,
        metavar="X Y",
    )
    save_object: Path | None = option(
        "A new folder for an object whose shape the depth camera measures. Default: objects/seen-NUMBER.",
        None,
        metavar="DIR",
    )
    on_table: str | None = option(
        "For sim with a depth camera: the object that really lies on the table. The controller is not told.",
        None,
        metavar="OBJECT",
    )

    def check(self) -> None:
        super().check()
        if self.goal is not None:
            _, _, yaw = finite_numbers(self.goal, "goal", "x", "y", "yaw")
            if abs(yaw) > math.tau + 0.01:
                raise InputError(f"The goal's yaw, {yaw:g}, is more than a turn. Give it in radians.")
        if self.point is not None:
            x, y = finite_numbers(self.point, "point", "x", "y")
            if max(abs(x), abs(y)) > 2:
                raise InputError(f"--point {x:g} {y:g} is far beyond the arm's reach. Give metres, in its base frame.")

    def check_against_listed_objects(self) -> None:
        """Refuse the options that describe one object, if the task file lists several."""
        options = {"--goal": self.goal, "--prior": self.prior, "--scenario": self.scenario, "--point": self.point}
        for flag, value in (options | {"--on-table": self.on_table}).items():
            if value is not None:
                raise InputError(f"{flag} is for one object, and the task file lists [[objects]]. Leave it out.")

    def check_against_cell(self, simulated: bool, has_camera: bool, is_unknown: bool) -> None:
        """Refuse the options that have no meaning in this cell.

        Args:
            simulated: Whether the cell is simulated.
            has_camera: Whether its tracker is a depth camera.
            is_unknown: Whether that camera is to measure the object's shape.
        """
        for_unknown = {"--mass": self.mass, "--save-object": self.save_object}
        for_camera = {"--on-table": self.on_table, "--point": self.point, "--record-frames": self.record_frames}
        for flag in (flag for flag, value in (for_camera | for_unknown).items() if value):
            if not has_camera:
                raise InputError(f"{flag} is for a depth camera. Give --tracker depth, or leave it out.")
            if flag in for_unknown and not is_unknown:
                raise InputError(f"{flag} is for an object whose shape the camera takes. Leave it, or --object, out.")
        for flag, value in {"--on-table": self.on_table, "--fault": self.fault, "--plant": self.plant}.items():
            if value and not simulated:
                raise InputError(f"{flag} is for --robot sim only. Leave it out.")
        if not is_unknown:
            return
        if simulated and self.on_table is None:
            raise InputError(
                "The simulated table is empty. Say what lies there with --on-table OBJECT, such as hammer."
            )
        if self.prior is not None or self.scenario is not None:
            raise InputError("A prior or a scenario is stated in an object's own frame. Give that object as --object.")
        if self.save_object is not None:
            require_free(self.save_object, "--save-object")
        require_writable(self.save_object or Path("objects"), "Choose another --save-object.")


@dataclass(frozen=True, kw_only=True)
class ConnectOptions(ConnectionOptions):
    """The objects of a connection that a user's own script drives."""

    run: str | ConfiguredRun = option("A run folder, or a shipped run: any, tblock or hammer. Default: any.", "any")
    objects: tuple[str, ...] | Mapping = option(
        "The objects that have meshes: a list of folders or built-in names, or a dict from a name of your choice to "
        "each. A marker tracker needs them all. A depth camera learns the shapes of any others.",
        (),
    )
    pusher: Literal["rod", "foot", "hand"] | None = option(
        "For sim without a cell file: the kind of pusher. Default: the task's.", None
    )
    priors: Mapping | None = option(
        "For any of `objects`, by name: a Belief about its centre of mass, or a prior file. Default: the centroid.",
        None,
    )
    on_table: Mapping | None = option(
        "For sim: a dict from each object that lies on the table to its pose (x, y, yaw). An object is a folder, a "
        "built-in name, a mesh file, or a name from `objects`. A depth camera is not told of them.",
        None,
    )
    seconds: float | None = option(
        "The time limit of a call, in seconds of pushing for each goal, and for each object that is parked or put "
        "back. Default: the run's, usually 40.",
        None,
    )
    vision: bool = option(
        "Send the depth camera's picture of each object whose shape it learns to Anthropic's API, for a prior. This "
        "needs ANTHROPIC_API_KEY.",
        False,
    )
