"""Plans a connection: opens the run, the cell and the calibrations, and makes every check that needs no arm.

So bad input is refused before anything is connected.
"""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from phys2real.control.method import Method
from phys2real.control.registry import default_method, require_method
from phys2real.control.scenarios import RANDOM_SCENARIO, choose_scenarios
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.estimation.prior import over_equal_yaws, read_prior
from phys2real.geometry.arrays import Point
from phys2real.hardware.cell import Cell
from phys2real.hardware.compatibility import check_pushable, fit_cell, require_compatible
from phys2real.hardware.connecting import CALIBRATION_FILE, CellContents, beside_cell_file, find_cell, is_simulated
from phys2real.hardware.deployment_options import ConnectionOptions, ConnectOptions
from phys2real.hardware.records import Deployment
from phys2real.hardware.simulated_cell.faults import Flaws, parse_flaws
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.objects.model import PushObject, object_of_outline
from phys2real.objects.outline import is_round
from phys2real.objects.pusher import Pusher
from phys2real.perception.calibration.file import Calibration, read_calibration, read_calibrations
from phys2real.perception.depth.client import WantedObject
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import GoalYaw

if TYPE_CHECKING:  # other trackers do without the depth camera's libraries
    from phys2real.perception.depth.surface import SurfaceModel

MAX_SECONDS = 600.0
"""The longest time limit that a goal may have [s]."""
STAND_IN = ((-0.05, -0.06), (0.05, -0.06), (0.0, 0.06))
"""The outline of an object that has not been seen yet."""


@dataclass(frozen=True)
class ObjectModel:
    """What the robot knows of one object."""

    run: ConfiguredRun
    """The run, with this object and the rule that says which yaws satisfy its goals."""
    prior: Belief
    prior_source: str
    surface: "SurfaceModel | None" = None
    """Its surface, if a depth camera tracks it."""
    refusal: str = ""
    """Why it cannot be pushed, with the remedy. It is then only an obstacle."""


@dataclass(frozen=True)
class Workcell:
    """A run and a method in a cell, before any object is known."""

    options: ConnectionOptions
    run: ConfiguredRun
    """The run with its task, and with the cell's pusher if it was trained with pushers of many sizes."""
    cell: Cell
    """The cell as its file describes it, with the task's obstacles and table."""

    @classmethod
    def open(cls, options: ConnectionOptions, pusher: str | None = None) -> "Workcell":
        """Open the run, the task file and the cell file that the options name. `pusher` replaces the task's kind."""
        run = options.run if isinstance(options.run, ConfiguredRun) else ConfiguredRun.open(options.run)
        run = run.with_task(options.task).with_pace(options.speed, options.rate)
        example_pusher = run.settings.pusher if pusher is None else Pusher(kind=pusher)
        cell = find_cell(options.robot, options.cell, example_pusher, options.tracker)
        if pusher not in (None, cell.pusher.kind):
            raise InputError(f"The cell file's pusher is not the {pusher}. Change its [pusher], or leave pusher out.")
        if any(each.height is None for each in run.surroundings.obstacles):
            raise InputError(
                "An obstacle in the task has no height. Give it one, so that the arm can keep clear of it."
            )
        if run.protocol.trial.layout:
            raise InputError("trial.layout draws obstacles for `eval` alone. List those on the table as [[obstacles]].")
        cell = cell.with_obstacles(run.surroundings.obstacles).with_table(run.surroundings.table)
        if run.info.settings.variety is not None:
            run = run.with_settings(pusher=cell.pusher)
        return cls(options, replace(run, tip_clearance=cell.clearance), cell)

    @property
    def is_simulated(self) -> bool:
        return is_simulated(self.options.robot)

    @property
    def method(self) -> str:
        """The method's name."""
        return default_method(self.run) if self.options.method is None else self.options.method

    def known_object(self, run: ConfiguredRun, prior: Belief | Path | None = None) -> ObjectModel:
        """The model of an object that has a folder. `run` holds the object, and `prior` is the user's, if any."""
        method = require_method(self.method, run)
        if method.prior == "truth" and prior is None:
            raise InputError(
                f"The method {self.method!r} needs the true centre of mass of {run.obj.name}. Give it as a prior."
            )
        source = prior.name if isinstance(prior, Path) else "the calling program"
        belief = read_prior(prior, run.obj) if isinstance(prior, Path) else prior
        (scenario,) = choose_scenarios(run.obj, [RANDOM_SCENARIO], belief, source)
        return self.with_mesh(run, scenario.prior, scenario.prior_source)

    def with_mesh(self, run: ConfiguredRun, prior: Belief, prior_source: str) -> ObjectModel:
        """The model of an object that has a folder, whose mesh a depth camera then looks for.

        Args:
            run: The run, with the object.
            prior: The first belief about its centre of mass.
            prior_source: Where that comes from, in words.
        """
        if not self.cell.has_depth_camera:
            return self.model(run, prior, prior_source, None)
        from phys2real.perception.depth.surface import SurfaceModel, require_mesh

        surface = SurfaceModel.of_mesh(require_mesh(run.object_folder), (run.pushed or run.trained.obj).outline)
        if require_method(self.method, run).prior != "truth":  # the camera may take a symmetric object to lie turned
            prior = over_equal_yaws(prior, run.obj)
        return self.model(run, prior, prior_source, surface)

    def model(self, run: ConfiguredRun, prior: Belief, source: str, surface: "SurfaceModel | None") -> ObjectModel:
        """Check whether an object can be pushed in this cell. The arguments are fields of the `ObjectModel`."""
        is_learned = surface is not None and surface.unseen is not None
        # A script states a learned shape's goal in the frame that it was seen in, and the camera follows that frame.
        keeps_frame = is_learned and isinstance(self.options, ConnectOptions)
        run = with_goal_yaw(run, self.options.goal_yaw, surface, keeps_frame)
        try:
            check_pushable(self.cell, run.obj, run.object_folder, run.settings, self.options.push_anyway)
            require_compatible(self.cell, run.obj, run.settings)
        except InputError as error:
            return ObjectModel(run, prior, source, surface, refusal=str(error))
        return ObjectModel(run, prior, source, surface)


@dataclass(frozen=True)
class ConnectionPlan:
    """A connection that has passed every check that needs no arm."""

    workcell: Workcell
    deployment: Deployment
    """The settings, as they are stored beside the logs. Its cell is narrowed to the run's workspace."""
    models: Mapping[str, ObjectModel]
    """The objects that have folders, by name."""
    contents: CellContents
    flaws: Flaws
    """What is planted in the simulated cell."""


def plan_connection(
    workcell: Workcell,
    models: Mapping[str, ObjectModel],
    on_table: Mapping[str, Path],
    points: Mapping[str, Point | None],
    takes_all: bool = False,
) -> ConnectionPlan:
    """Fit the cell to the run and the objects, and read the calibrations. Raises `InputError` if they do not suit.

    Args:
        workcell: The run and the cell.
        models: The objects that have folders, by name.
        on_table: For the simulated cell, the folder of each object that is really there.
        points: For a depth camera, roughly where objects lie [m]. It learns the shape of each that has no model.
        takes_all: Whether a depth camera also learns the shapes of all other things in the workspace.
    """
    options = workcell.options
    if threading.current_thread() is not threading.main_thread():
        raise InputError("Only the main thread can pass Ctrl-C on to the arm. Connect from there.")
    run = next((model.run for model in models.values()), workcell.run)
    method = require_method(workcell.method, run)
    seconds = run.protocol.trial.seconds if options.seconds is None else options.seconds
    if not 0 < seconds <= MAX_SECONDS:
        raise InputError(f"--seconds must be above 0 and at most {MAX_SECONDS:g}, not {seconds:g}.")
    flaws = parse_flaws(options.plant)
    flaws.require_suited(workcell.cell.has_depth_camera)

    pushable = [model.run.obj for model in models.values() if not model.refusal]
    tallest = max(pushable, key=lambda obj: obj.height, default=object_of_outline(STAND_IN))
    cell = fit_cell(workcell.cell, tallest, run.settings, run.greatest_lead(run.settings.max_step))
    objects = {name: model.run.obj for name, model in models.items()}
    calibration, of_markers = _find_calibrations(options, cell, objects)
    deployment = Deployment(
        run=os.fspath(options.run.folder if isinstance(options.run, ConfiguredRun) else options.run),
        policy=_policy_digest(run, method),
        method=workcell.method,
        goal_yaw=options.goal_yaw or workcell.run.settings.goal_yaw,
        seconds=seconds,
        period=run.settings.period,
        speed=run.settings.speed,
        tolerances=run.settings.tolerances,
        simulated=workcell.is_simulated,
        seed=options.seed,
        cell=cell,
        calibration=calibration,
        correction=run.settings.twin.correction,
        planted=options.plant if options.fault is None else (options.fault, *options.plant),
    )
    surfaces = {name: model.surface for name, model in models.items()}
    wanted = {name: WantedObject(surfaces.get(name), points.get(name)) for name in surfaces | dict(points)}
    contents = CellContents(objects, calibration, on_table, wanted, takes_all, of_markers)
    return ConnectionPlan(workcell, deployment, models, contents, flaws)


def in_cell(run: ConfiguredRun, cell: Cell) -> ConfiguredRun:
    """The run with the workspace, the pusher, the obstacles and the table of a cell that has been fitted to it."""
    placed = replace(run, cell_workspace=cell.workspace).with_settings(pusher=cell.pusher)
    return placed.with_surroundings(obstacles=cell.obstacles, table=cell.table)


def with_goal_yaw(
    run: ConfiguredRun, given: GoalYaw | None, surface: "SurfaceModel | None", keeps_frame: bool = False
) -> ConfiguredRun:
    """The run with the rule that says which yaws satisfy a goal.

    Args:
        run: The run, with the object to push.
        given: The user's rule. Without one, yaws that a depth camera cannot tell apart all satisfy the goal.
        surface: The object's surface if a depth camera tracks it, and otherwise None.
        keeps_frame: Whether the camera tells the yaws of a symmetric object apart, by following it from its first pose.
    """
    if given is not None or surface is None:
        return run.with_goal_yaw(given)
    if surface.is_round and not is_round(run.obj.outline):
        return run.with_goal_yaw("free")
    return run.with_goal_yaw("symmetric") if run.settings.goal_yaw == "unless_round" and not keeps_frame else run


def _find_calibrations(
    options: ConnectionOptions, cell: Cell, objects: Mapping[str, PushObject]
) -> tuple[Calibration, dict[str, Calibration]]:
    """The cell's calibration, and each marker's. By default: in sim the true ones, or else those by the cell file."""
    simulated = is_simulated(options.robot)
    is_true = simulated and options.calibration is None
    path = options.calibration or beside_cell_file(options.cell, CALIBRATION_FILE)
    if cell.has_depth_camera:
        return true_calibration(cell, None) if is_true else read_calibration(path, cell, None, simulated), {}
    if is_true:
        calibrations = {name: true_calibration(cell, obj) for name, obj in objects.items()}
    else:
        calibrations = read_calibrations(path, cell, objects, simulated)
    return next(iter(calibrations.values())), calibrations


def _policy_digest(run: ConfiguredRun, method: Method) -> str:
    """The digest of the first of the run's graphs that the method runs. It is empty if it names none."""
    return run.info.graphs[method.graphs[0]] if method.graphs else ""
