"""Plans a deployment: opens the run, the cell and the calibration, and makes every check that needs no arm.

So bad input is refused before anything is connected. `deployment.carry_out` then runs the plan.
"""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from phys2real.control.controller import Controller
from phys2real.control.method import Method
from phys2real.control.registry import default_method, require_method
from phys2real.control.scenarios import RANDOM_SCENARIO, Scenario, choose_scenarios
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.terminal import at_terminal
from phys2real.estimation.prior import over_equal_yaws, read_prior
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Cell
from phys2real.hardware.compatibility import check_pushable, fit_cell, require_compatible
from phys2real.hardware.connecting import (
    CALIBRATION_FILE,
    beside_cell_file,
    find_cell,
    is_simulated,
)
from phys2real.hardware.deployment_options import DeploymentOptions
from phys2real.hardware.records import Deployment
from phys2real.hardware.simulated_cell.faults import Flaws, parse_flaws
from phys2real.hardware.simulated_cell.setups import TrialSetup, standard_setup, true_calibration
from phys2real.hardware.unknown_object import STAND_IN, UnknownObject, known_surface, with_goal_yaw
from phys2real.objects.model import PushObject, find_object, load_object, same_outline
from phys2real.perception.calibration.file import Calibration, read_calibration
from phys2real.runs.compatibility import require_room
from phys2real.runs.run import ConfiguredRun
from phys2real.task.surroundings import Layout

if TYPE_CHECKING:  # other trackers do without the depth camera's libraries
    from phys2real.perception.depth.surface import SurfaceModel

MAX_SECONDS = 600.0
"""The longest time limit that a trial may have [s]."""


@dataclass(frozen=True)
class ObjectOnTable:
    """The object that really lies on the table. In a rehearsal it may be another than the controller was given."""

    obj: PushObject
    folder: Path
    is_known: bool
    """Whether the controller was given this object's outline."""
    com: Point | None
    """Its centre of mass in a rehearsal, in its own frame [m]. With None, that is drawn for each trial."""


@dataclass(frozen=True)
class DeploymentPlan:
    """A deployment that has passed every check that needs no connection to the arm."""

    options: DeploymentOptions
    run: ConfiguredRun
    cell: Cell
    """The cell as its file describes it. `deployment.cell` is that cell, narrowed to the run's workspace."""
    deployment: Deployment
    """The settings, as they are stored beside the logs."""
    controller: Controller
    is_unknown: bool
    """Whether the depth camera has yet to measure the object. Until then, `run` holds a stand-in."""
    surface: "SurfaceModel | None"
    """The surface of a known object, for a depth camera to find."""
    on_table: ObjectOnTable
    flaws: Flaws
    """What is planted in the simulated cell."""
    setups: list[TrialSetup]
    """How the simulated cell is set up for each trial. Empty for a real arm."""


def plan_deployment(options: DeploymentOptions) -> DeploymentPlan:
    """Open the run, the cell and the calibration, and refuse with `InputError` whatever cannot work together."""
    run = options.run if isinstance(options.run, ConfiguredRun) else ConfiguredRun.open(options.run)
    run = run.with_task(options.task)
    simulated = is_simulated(options.robot)
    cell = find_cell(options.robot, options.cell, run.settings.pusher, options.tracker)
    cell = cell.with_obstacles(_with_heights(run.surroundings.obstacles)).with_table(run.surroundings.table)

    # Until the camera has seen an unknown object, a stand-in lets all else be checked before anything starts.
    is_unknown = cell.has_depth_camera and options.object is None and run.info.takes_any_object
    options.check_against_cell(simulated, cell.has_depth_camera, is_unknown)
    run = run.with_object(STAND_IN if is_unknown else options.object)
    surface = known_surface(run) if cell.has_depth_camera and not is_unknown else None
    run = with_goal_yaw(run, options.goal_yaw, surface)

    method = default_method(run) if options.method is None else options.method
    definition = require_method(method, run)
    goals, seconds = _goals_and_time_limit(options, run)
    _require_supervision(options.trials, seconds, needs_operator=not (simulated or options.dry_run))
    flaws = parse_flaws(options.plant)
    flaws.require_suited(cell.has_depth_camera)
    scenario = _scenario_for_method(options, run.obj, method, definition, is_found_by_camera=surface is not None)
    on_table = _object_on_table(options, run, scenario, is_unknown)

    if run.info.settings.variety is not None:  # it was trained with pushers of many sizes
        run = run.with_settings(pusher=cell.pusher)
    if not is_unknown:
        check_pushable(cell, run.obj, run.object_folder, run.settings, options.push_anyway)
    fitted_cell = fit_cell(cell, run.obj, run.settings)
    controller = controller_in_cell(run, fitted_cell, scenario.prior, method, goals)
    deployment = Deployment(
        run=os.fspath(options.run.folder if isinstance(options.run, ConfiguredRun) else options.run),
        policy=_policy_digest(run, definition),
        object=run.obj.name,
        outline=run.obj.outline,
        method=method,
        prior=scenario.prior,
        prior_source=scenario.prior_source,
        goal=goals[0],
        then=goals[1:],
        goal_yaw=run.settings.goal_yaw,
        seconds=seconds,
        period=run.settings.period,
        tolerances=run.settings.tolerances,
        simulated=simulated,
        seed=options.seed,
        keep_learning=options.keep_learning,
        cell=fitted_cell,
        calibration=_find_calibration(options, fitted_cell, run.obj),
        correction=run.settings.twin.correction,
        planted=options.plant if options.fault is None else (options.fault, *options.plant),
    )
    setups = []
    for index in range(options.trials if simulated else 0):
        start = run.task.trial_start(index)
        setup = standard_setup(fitted_cell, on_table.obj, start, on_table.com, index + 1, options.seed, flaws)
        setups.append(replace(setup, fault=options.fault))
    return DeploymentPlan(options, run, cell, deployment, controller, is_unknown, surface, on_table, flaws, setups)


def with_seen_object(plan: DeploymentPlan, unknown: UnknownObject) -> DeploymentPlan:
    """The plan with the measured object in place of the stand-in, after the checks that needed its shape."""
    run = with_goal_yaw(unknown.pushed_by(plan.run), plan.options.goal_yaw, unknown.seen.surface)
    check_pushable(plan.cell, run.obj, run.object_folder, run.settings, plan.options.push_anyway)
    if require_compatible(plan.cell, run.obj, run.settings) != plan.deployment.cell.workspace:
        raise InputError("The arm cannot pass over so tall an object at full reach. Lower workspace.outer.")
    prior, prior_source = unknown.prior()
    seen = {"object": run.obj.name, "outline": run.obj.outline, "goal_yaw": run.settings.goal_yaw}
    deployment = plan.deployment.model_copy(update=seen | {"prior": prior, "prior_source": prior_source})
    controller = controller_in_cell(run, deployment.cell, prior, deployment.method, (deployment.goal, *deployment.then))
    return replace(plan, run=run, deployment=deployment, controller=controller)


def _goals_and_time_limit(options: DeploymentOptions, run: ConfiguredRun) -> tuple[Sequence[Pose], float]:
    """The goals of a trial in turn, and the time limit for each [s]. The options override the run's own."""
    if run.protocol.trial.layout:
        raise InputError("trial.layout draws obstacles for `eval` alone. List those on the table as [[obstacles]].")
    goals = run.task.trial_goals if options.goal is None else (options.goal,)
    return goals, run.protocol.trial.seconds if options.seconds is None else options.seconds


def _object_on_table(
    options: DeploymentOptions, run: ConfiguredRun, scenario: Scenario, is_unknown: bool
) -> ObjectOnTable:
    folder = run.object_folder if options.on_table is None else find_object(options.on_table)
    obj = run.obj if options.on_table is None else load_object(folder)
    is_known = not is_unknown and same_outline(obj, run.obj)
    com = scenario.com if is_known else choose_scenarios(obj)[0].com
    if options.keep_learning and is_simulated(options.robot) and com is None:
        raise InputError("This simulated object has another centre of mass in each trial. Leave --keep-learning out.")
    return ObjectOnTable(obj, folder, is_known, com)


def _require_supervision(trials: int, seconds: float, needs_operator: bool) -> None:
    """Refuse trials that are too long [s], or that nobody could arm or stop."""
    if not 0 < seconds <= MAX_SECONDS:
        raise InputError(f"--seconds must be above 0 and at most {MAX_SECONDS:g}, not {seconds:g}.")
    if trials > 1 and needs_operator and not at_terminal():
        raise InputError("Each trial on an arm is armed by hand. Run this at a terminal, or leave out --trials.")
    if threading.current_thread() is not threading.main_thread():
        raise InputError("Only the main thread can pass Ctrl-C on to the arm. Call deploy from there.")


def _find_calibration(options: DeploymentOptions, cell: Cell, obj: PushObject) -> Calibration:
    """The given calibration; or else the simulated cell's true one, or the one beside the cell file."""
    simulated = is_simulated(options.robot)
    if simulated and options.calibration is None:
        return true_calibration(cell, obj)
    return read_calibration(
        options.calibration or beside_cell_file(options.cell, CALIBRATION_FILE), cell, obj, simulated
    )


def controller_in_cell(run: ConfiguredRun, cell: Cell, prior: Belief, method: str, goals: Sequence[Pose]) -> Controller:
    """The run's controller in a cell that has been fitted to it. Raises `InputError` if a goal is out of reach.

    Args:
        run: The run, with the object to push.
        cell: The result of `fit_cell`.
        prior: The first belief about the centre of mass.
        method: The method's name.
        goals: The goals of a trial in turn, in the base frame.
    """
    in_cell = replace(run, cell_workspace=cell.workspace).with_settings(pusher=cell.pusher)
    in_cell = in_cell.with_surroundings(obstacles=cell.obstacles, table=cell.table)
    if run.settings.preset.takes_many_objects:
        require_room(in_cell)
    controller = Controller(in_cell, prior, method)
    for goal in reversed(goals):
        controller.reset(goal)
        _require_room_around(goal, cell, run.settings.goal_margin / 2)
    return controller


def _policy_digest(run: ConfiguredRun, method: Method) -> str:
    """The digest of the first of the run's graphs that the method runs. It is empty if it names none."""
    return run.info.graphs[method.graphs[0]] if method.graphs else ""


def _require_room_around(goal: Pose, cell: Cell, margin: float) -> None:
    """Refuse a goal that is nearer than `margin` [m] to the edge of the cell's workspace."""
    x, y, _ = goal
    if not cell.workspace.contains(x, y, tolerance=-margin):
        is_small = cell.workspace.widest_room <= 2 * margin
        remedy = "Widen it" if is_small else f"Choose one {cell.workspace.shrunk(margin).describe()}"
        raise InputError(f"The cell's workspace leaves no room around the goal. {remedy}.")


def _with_heights(obstacles: Layout) -> Layout:
    """A task's obstacles, as a cell takes them."""
    if any(each.height is None for each in obstacles):
        raise InputError("An obstacle in the task has no height. Give it one, so that the arm can keep clear of it.")
    return obstacles


def _scenario_for_method(
    options: DeploymentOptions, obj: PushObject, method: str, definition: Method, is_found_by_camera: bool
) -> Scenario:
    """The object's true centre of mass, if that is known, and the prior that the method starts from."""
    scenario = _choose_scenario(obj, options.scenario, options.prior, is_simulated(options.robot))
    if definition.prior == "truth" and options.prior is None:
        scenario = _with_true_prior(scenario, method)
    if is_found_by_camera and definition.prior != "truth":  # the camera may take a symmetric object to lie turned
        scenario = replace(scenario, prior=over_equal_yaws(scenario.prior, obj))
    if options.keep_learning and not definition.accumulates:
        raise InputError(
            f"--keep-learning needs the method 'filter' or 'probe'. {method!r} would count a belief twice."
        )
    return scenario


def _choose_scenario(obj: PushObject, name: str | None, prior: Belief | Path | None, simulated: bool) -> Scenario:
    """A real object's loading is unknown, so it gets a scenario's prior only if that is asked for."""
    if name is not None:
        names = [name]
    elif simulated:
        names = []  # the object's first scenario
    else:
        names = [RANDOM_SCENARIO]
    if isinstance(prior, Path):
        return choose_scenarios(obj, names, read_prior(prior, obj), prior.name)[0]
    return choose_scenarios(obj, names, prior, "the calling program")[0]


def _with_true_prior(scenario: Scenario, method: str) -> Scenario:
    """The scenario with its true centre of mass as the prior's mean, for a method that is told the truth."""
    if scenario.com is None:
        raise InputError(f"The method {method!r} needs the true centre of mass. Give it as --prior's mean.")
    return replace(
        scenario, prior=Belief(scenario.com, scenario.prior.sigma), prior_source=f"the truth of {scenario.name}"
    )
