"""A deployment: pushing one object with a trained run, on a Franka or in the simulated cell.

`plan_deployment` checks everything that can be checked before the arm is connected. `carry_out` then connects, runs
the trials and writes the report.
"""

import math
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phys2real.control.cases import RANDOM_CASE, Case, choose_cases
from phys2real.control.controller import Controller
from phys2real.control.method import Method
from phys2real.control.registry import default_method, find_method, require_method
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.files import require_writable
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import at_terminal, note
from phys2real.estimation.prior import over_equal_yaws, read_prior
from phys2real.geometry.poses import Pose, describe_offset
from phys2real.hardware.cell import Cell
from phys2real.hardware.compatibility import check_pushable, fit_cell, require_compatible
from phys2real.hardware.connecting import (
    CALIBRATION_FILE,
    TrackedObject,
    beside_cell_file,
    find_cell,
    is_simulated,
    open_cell,
)
from phys2real.hardware.deploy_options import DeploymentOptions
from phys2real.hardware.messages import on_stop_signals
from phys2real.hardware.records import Deployment, DeploymentFolder, TrialRecord
from phys2real.hardware.report import headline, summarise, write_report
from phys2real.hardware.session import DeploySession, DryRun, Spectator
from phys2real.hardware.simulated_cell.client import GroundTruthScorer
from phys2real.hardware.simulated_cell.faults import Flaws, parse_flaws
from phys2real.hardware.simulated_cell.setups import TrialSetup, standard_setup, true_calibration
from phys2real.hardware.unknown_object import STAND_IN, UnknownObject, known_surface, with_goal_yaw
from phys2real.objects.model import PushObject, copy_object, find_object, load_object, same_outline
from phys2real.perception.calibration.file import Calibration, read_calibration
from phys2real.runs.compatibility import departures, require_room
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import is_position_alone
from phys2real.task.surroundings import Layout

if TYPE_CHECKING:  # other trackers do without the depth camera's libraries
    from phys2real.perception.depth.surface import SurfaceModel

MAX_SECONDS = 600.0
"""The longest time limit that a trial may have [s]."""


@dataclass(frozen=True)
class DeployResult:
    """What came of a deployment."""

    trials: list[TrialRecord]
    """The record of every attempt, in order; none after a dry run."""
    simulated: bool
    folder: Path
    """Where the records, the logs and the report are. A dry run does not make it."""
    dry_run: DryRun | None = None
    """After a dry run: its checks, where the rod would land, and the policy's first target."""
    object_folder: Path | None = None
    """Where the object is saved, if a depth camera took its shape."""
    pushed: str = "the object"
    """The object's name."""

    @property
    def summary(self) -> str:
        """Sentences on how many attempts succeeded, and on how the others ended."""
        return headline(self.trials, self.pushed, self.simulated)

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / REPORT_FILE

    def to_json(self) -> dict[str, Any]:
        """The object that `phys2real deploy --json` prints."""
        saved = {} if self.object_folder is None else {"object": str(self.object_folder)}
        if self.dry_run is not None:
            checks = [asdict(check) for check in self.dry_run.checks]
            return {
                "trials": [],
                "checks": checks,
                "landing": self.dry_run.landing,
                "target": self.dry_run.target,
                **saved,
            }
        folder = DeploymentFolder(self.folder)
        trials = [{**trial.model_dump(), "log": str(folder.log(trial.number))} for trial in self.trials]
        return {
            "summary": self.summary,
            "trials": trials,
            **summarise(self.trials),
            "simulated": self.simulated,
            "report": str(self.report),
            **saved,
        }


@dataclass(frozen=True)
class _SimulatedTruth:
    """What really lies on the simulated table, and how each trial is set up there."""

    obj: PushObject
    is_told: bool
    """Whether the controller was given this object's outline."""
    setups: list[TrialSetup]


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
    true_folder: Path
    """The folder of the object that really lies on the table."""
    flaws: Flaws
    truth: _SimulatedTruth | None
    """None for a real arm."""


def plan_deployment(options: DeploymentOptions) -> DeploymentPlan:
    """Open the run, the cell and the calibration, and refuse with `InputError` whatever cannot work together."""
    run = (options.run if isinstance(options.run, ConfiguredRun) else ConfiguredRun.open(options.run)).with_task(
        options.task
    )
    simulated = is_simulated(options.robot)
    cell = find_cell(options.robot, options.cell, run.settings.pusher, options.tracker)
    cell = cell.with_obstacles(_with_heights(run.surroundings.obstacles)).with_table(run.surroundings.table)
    is_unknown = cell.has_depth_camera and options.object is None and run.info.takes_any_object
    options.check_against_cell(simulated, cell.has_depth_camera, is_unknown)
    # Until the camera has seen an unknown object, a stand-in lets all else be checked before anything starts.
    run = run.with_object(STAND_IN if is_unknown else options.object)
    surface = known_surface(run) if cell.has_depth_camera and not is_unknown else None
    run = with_goal_yaw(run, options.goal_yaw, surface)
    method = default_method(run) if options.method is None else options.method
    definition = require_method(method, run)
    settings = run.settings
    if run.protocol.trial.layout:
        raise InputError("trial.layout draws obstacles for `eval` alone. List those on the table as [[obstacles]].")
    goals = run.task.trial_goals if options.goal is None else (options.goal,)
    seconds = run.protocol.trial.seconds if options.seconds is None else options.seconds
    _require_supervision(options.trials, seconds, needs_operator=not (simulated or options.dry_run))
    flaws = parse_flaws(options.plant)
    flaws.require_suited(cell.has_depth_camera)

    case = _choose_case(run.obj, options.scenario, options.prior, simulated)
    if definition.prior == "truth" and options.prior is None:
        case = _with_true_prior(case, method)
    if surface is not None and definition.prior != "truth":  # the camera may take a symmetric object to lie turned
        case = replace(case, prior=over_equal_yaws(case.prior, run.obj))
    if options.keep_learning and not definition.accumulates:
        raise InputError(
            f"--keep-learning needs the method 'filter' or 'probe'. {method!r} would count a belief twice."
        )
    true_folder = run.object_folder if options.on_table is None else find_object(options.on_table)
    true_object = run.obj if options.on_table is None else load_object(true_folder)
    is_told = not is_unknown and same_outline(true_object, run.obj)
    true_com = case.com if is_told else choose_cases(true_object)[0].com
    if options.keep_learning and simulated and true_com is None:
        raise InputError("This simulated object has another centre of mass in each trial. Leave --keep-learning out.")

    if run.info.settings.variety is not None:  # it was trained with pushers of many sizes
        run = run.with_settings(pusher=cell.pusher)
    if not is_unknown:
        check_pushable(cell, run.obj, run.object_folder, run.settings, options.push_anyway)
    fitted_cell = fit_cell(cell, run.obj, run.settings)
    controller = _controller(run, fitted_cell, case.prior, method, goals)
    deployment = Deployment(
        run=os.fspath(options.run.folder if isinstance(options.run, ConfiguredRun) else options.run),
        policy=_policy_digest(run, definition),
        object=run.obj.name,
        outline=run.obj.outline,
        method=method,
        prior=case.prior,
        prior_source=case.prior_source,
        goal=goals[0],
        then=goals[1:],
        goal_yaw=settings.goal_yaw,
        seconds=seconds,
        period=settings.period,
        tolerances=settings.tolerances,
        simulated=simulated,
        seed=options.seed,
        keep_learning=options.keep_learning,
        cell=fitted_cell,
        calibration=_find_calibration(options, fitted_cell, run.obj),
        correction=settings.twin.correction,
        planted=options.plant if options.fault is None else (options.fault, *options.plant),
    )
    truth = None
    if simulated:
        setups = [
            standard_setup(
                fitted_cell, true_object, run.task.trial_start(index), true_com, index + 1, options.seed, flaws
            )
            for index in range(options.trials)
        ]
        truth = _SimulatedTruth(true_object, is_told, [replace(setup, fault=options.fault) for setup in setups])
    return DeploymentPlan(options, run, cell, deployment, controller, is_unknown, surface, true_folder, flaws, truth)


def carry_out(
    plan: DeploymentPlan,
    path: Path,
    spectator_of: Callable[[Deployment], Spectator] | None = None,
    on_result: Callable[[DeployResult], object] | None = None,
) -> DeployResult:
    """Connect to the arm, and run the trials or the dry run. Once a trial has begun, the report is always written.

    Args:
        plan: The checked deployment.
        path: A free path for the folder of logs.
        spectator_of: Makes an observer of the trials, such as the live page, from the deployment's final settings.
        on_result: Is called with the result as soon as there is one, even if Ctrl-C or an error ends the trials.
    """
    options, truth = plan.options, plan.truth
    on_result = on_result or (lambda result: None)
    require_writable(path, "Choose another --out.")
    folder = DeploymentFolder(path)
    if not plan.is_unknown:
        _announce(plan)

    cell = plan.deployment.cell
    known = None if plan.is_unknown else plan.run.obj
    tracked = TrackedObject(plan.surface, options.point)
    connection = open_cell(
        options.robot, cell, known, plan.true_folder, plan.deployment.calibration, tracked, plan.flaws
    )
    with connection as (arm, simulator):
        if simulator is not None and truth is not None and (plan.is_unknown or options.dry_run):
            simulator.stage(truth.setups[0])
        unknown = None
        if plan.is_unknown:
            unknown = UnknownObject.from_camera(arm, options, asks_operator=simulator is None)
            plan = _with_seen_object(plan, unknown)
            _announce(plan)

        deployment = plan.deployment
        session = DeploySession(
            arm,
            plan.controller,
            deployment,
            folder,
            saves_beliefs=find_method(deployment.method).accumulates,
            records_frames=options.record_frames,
            spectator=None if spectator_of is None else spectator_of(deployment),
            renewed=None if unknown is None else partial(_refined_controller, unknown, plan.run, deployment, folder),
        )
        object_folder = None if unknown is None else unknown.folder
        result = DeployResult([], deployment.simulated, path, object_folder=object_folder, pushed=deployment.object)
        if options.dry_run:
            result = replace(result, dry_run=session.dry_run())
            on_result(result)
            return result
        try:
            if simulator is None or truth is None:
                session.with_operator(options.trials)
            else:
                flaws = plan.flaws
                needs_truth = cell.has_depth_camera or cell.obstacles or flaws.props or flaws.table_top(cell.table)
                scorer = GroundTruthScorer(simulator, truth.obj, truth.is_told) if needs_truth else None
                session.rehearse(simulator, truth.setups, scorer)
        finally:
            if session.attempts:
                result = _concluded(result, session, on_result)
    return result


def _with_seen_object(plan: DeploymentPlan, unknown: UnknownObject) -> DeploymentPlan:
    """The plan with the measured object in place of the stand-in, after the checks that needed its shape."""
    run = with_goal_yaw(unknown.pushed_by(plan.run), plan.options.goal_yaw, unknown.seen.surface)
    check_pushable(plan.cell, run.obj, run.object_folder, run.settings, plan.options.push_anyway)
    if require_compatible(plan.cell, run.obj, run.settings) != plan.deployment.cell.workspace:
        raise InputError("The arm cannot pass over so tall an object at full reach. Lower workspace.outer.")
    prior, prior_source = unknown.prior()
    seen = {"object": run.obj.name, "outline": run.obj.outline, "goal_yaw": run.settings.goal_yaw}
    deployment = plan.deployment.model_copy(update=seen | {"prior": prior, "prior_source": prior_source})
    controller = _controller(run, deployment.cell, prior, deployment.method, (deployment.goal, *deployment.then))
    return replace(plan, run=run, deployment=deployment, controller=controller)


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


def _concluded(
    result: DeployResult, session: DeploySession, on_result: Callable[[DeployResult], object]
) -> DeployResult:
    """The result with every attempt in it, once the report is written and `on_result` has been told."""
    folder = DeploymentFolder(result.folder)
    with on_stop_signals(lambda _: None):  # a second Ctrl-C must not cost the report
        recorded = {trial.number: trial for trial in folder.trials()} | session.outcomes
        result = replace(result, trials=list(recorded.values()))
        try:
            write_report(folder)
        finally:
            on_result(result)
    return result


def _refined_controller(
    unknown: UnknownObject, run: ConfiguredRun, deployment: Deployment, folder: DeploymentFolder, last: Controller
) -> Controller:
    """Save what a trial has shown of an unknown object, and return the controller for the next."""
    unknown.refine()
    shutil.rmtree(folder.object, ignore_errors=True)
    copy_object(unknown.folder, folder.object)
    folder.write_deployment(deployment.model_copy(update={"outline": unknown.obj.outline}))
    goals = (deployment.goal, *deployment.then)
    return _controller(unknown.pushed_by(run), deployment.cell, last.prior, deployment.method, goals)


def _controller(run: ConfiguredRun, cell: Cell, prior: Belief, method: str, goals: Sequence[Pose]) -> Controller:
    """The run's controller in a cell that has been fitted to it; or an error if a goal cannot be reached there."""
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


def _announce(plan: DeploymentPlan) -> None:
    """Tell the operator the pusher, the prior and the goals, before anything moves."""
    deployment, run = plan.deployment, plan.run
    equal_yaws = float(run.scene.equal_yaws[0])
    where = "Simulated cell" if deployment.simulated else plan.options.robot
    pusher = deployment.cell.pusher.shape.description
    note(f"{where}, with {pusher}. Prior: {deployment.prior}. Source: {deployment.prior_source}.")
    for x, y, yaw in (deployment.goal, *deployment.then):
        others = f", or any of {equal_yaws - 1:g} more yaws that look the same" if equal_yaws > 1 else ""
        turn = "at any yaw" if is_position_alone(equal_yaws) else f"turned by {math.degrees(yaw):z.0f}°{others}"
        note(f"Goal: ({x:g}, {y:g}) m, {turn}.")
    if any(deployment.correction):
        offset = describe_offset(deployment.correction)
        note(f"This run corrects the tracker by {offset}. After `calibrate`, fit a new twin.")
    for departure in departures(run.with_surroundings(obstacles=deployment.cell.obstacles)):
        note(f"Warning: {departure}")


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


def _choose_case(obj: PushObject, scenario: str | None, prior: Belief | Path | None, simulated: bool) -> Case:
    """A real object's loading is unknown, so it gets a scenario's prior only if that is asked for."""
    if scenario is not None:
        names = [scenario]
    elif simulated:
        names = []  # the object's first scenario
    else:
        names = [RANDOM_CASE]
    if isinstance(prior, Path):
        return choose_cases(obj, names, read_prior(prior, obj), prior.name)[0]
    return choose_cases(obj, names, prior, "the calling program")[0]


def _with_true_prior(case: Case, method: str) -> Case:
    """The case with its true centre of mass as the prior's mean, for a method that is told the truth."""
    if case.com is None:
        raise InputError(f"The method {method!r} needs the true centre of mass. Give it as --prior's mean.")
    return replace(case, prior=Belief(case.com, case.prior.sigma), prior_source=f"the truth of {case.name}")
