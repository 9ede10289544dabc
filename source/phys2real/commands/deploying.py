"""Pushing with a trained run on a Franka, or rehearsing that in a simulated cell."""

import math
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from phys2real.commands.deploy_options import (
    check_planting,
    check_trials,
    check_watching,
    checked_goal,
    choose_case,
    find_calibration,
    require_room_around,
    with_heights,
    with_true_prior,
)
from phys2real.commands.depth_camera import STAND_IN, CameraOptions, UnknownObject, known_surface, with_goal_yaw
from phys2real.commands.options import require_seed
from phys2real.commands.viewing import film
from phys2real.control.cases import choose_cases
from phys2real.control.controller import Controller
from phys2real.control.method import Method
from phys2real.control.registry import default_method, require_method
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.files import output_folder, require_writable
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import note
from phys2real.estimation.prior import over_equal_yaws
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import Pose, describe_offset
from phys2real.hardware.cell import Cell
from phys2real.hardware.compatibility import check_pushable, fit_cell, require_compatible
from phys2real.hardware.connecting import TrackedObject, TrackerChoice, find_cell, is_simulated, open_cell
from phys2real.hardware.messages import on_stop_signals
from phys2real.hardware.records import Deployment, DeploymentFolder, TrialRecord
from phys2real.hardware.report import headline, summarise, write_report
from phys2real.hardware.session import DeploySession, DryRun
from phys2real.hardware.simulated_cell.client import GroundTruthScorer
from phys2real.hardware.simulated_cell.faults import Fault, Flaws, parse_flaws
from phys2real.hardware.simulated_cell.setups import TrialSetup, standard_setup
from phys2real.objects.model import PushObject, copy_object, find_object, load_object, same_outline
from phys2real.runs.compatibility import departures, require_room
from phys2real.runs.run import Run
from phys2real.task.scene import GoalYaw, is_position_alone
from phys2real.viewer.live import live_page
from phys2real.viewer.live_deployment import INTRODUCTION, DeploymentFeed
from phys2real.viewer.serving import DEFAULT_PORT, LOOPBACK, Address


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


def deploy(
    run: str | os.PathLike[str] | Run,
    robot: str,
    *,
    object: str | Path | None = None,
    prior: Belief | str | Path | None = None,
    trials: int = 1,
    out: str | Path | None = None,
    cell: str | Path | None = None,
    calibration: str | Path | None = None,
    task: str | Path | None = None,
    method: str | None = None,
    goal: Sequence[float] | None = None,
    goal_yaw: GoalYaw | None = None,
    seconds: float | None = None,
    scenario: str | None = None,
    keep_learning: bool = False,
    dry_run: bool = False,
    fault: Fault | None = None,
    seed: int = 0,
    plant: Sequence[str] = (),
    tracker: TrackerChoice | None = None,
    on_table: str | Path | None = None,
    point: Sequence[float] | None = None,
    mass: float | None = None,
    save_object: str | Path | None = None,
    vision: bool = True,
    record_frames: bool = False,
    video: str | Path | None = None,
    view: bool = False,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    push_anyway: bool = False,
    on_result: Callable[[DeployResult], object] = lambda result: None,
) -> DeployResult:
    """Push with a trained run on a Franka, or rehearse in a simulated cell. Call it from the main thread.

    On an arm, the operator arms every trial through standard input. Once a trial has been attempted, the report is
    written whatever ends the deployment.

    Args:
        run: A run folder, the name of a shipped run, or an open `Run`.
        robot: The arm's address, or "sim".
        object: For a run that takes any object: an object's folder, or the name of a built-in one. Without it, a depth
            camera takes the shape of what lies on the table.
        prior: A belief about the centre of mass, or a prior file. By default the scenario's prior, or else the
            centroid at uniform density.
        trials: How many to attempt.
        out: A new folder for the logs and the report. By default deployments/NAME-NUMBER.
        cell: The cell file. By default cell.toml for an arm, and for sim the example cell with the run's rod.
        calibration: The file from `calibrate`. By default calibration.json beside the cell file; sim needs none.
        task: A task file that changes the run's trial, tolerances, workspace or rod.
        method: A method's name, or module:factory. By default `filter`.
        goal: x and y [m] and yaw [rad], in the robot's base frame. By default, the goal or goals of the run's
            standard trial.
        goal_yaw: Which yaws satisfy a goal, as in `Controller.load`.
        seconds: The time limit for each goal. By default that of the run's standard trial.
        scenario: One of the object's cases. It gives the prior, and sim's centre of mass.
        keep_learning: Start each trial from the belief that the last one ended with.
        dry_run: Run the checks and one step of the policy, and move nothing.
        fault: For sim, a fault to plant in each trial.
        seed: For sim, decides the physical parameters, the noise and the rod's start.
        plant: For sim, lasting flaws, each as "NAME=VALUE".
        tracker: "depth" for a depth camera, in place of the cell file's tracker.
        on_table: For sim with a depth camera, the object that really lies there, of which the controller is not told.
        point: For a depth camera, x and y [m] of the object in the base frame, if other things are on the table.
        mass: That of an object whose shape the camera takes [kg]. By default 0.5.
        save_object: A new folder for that object. By default objects/seen-NUMBER.
        vision: Whether to ask a vision-language model for that object's prior, if ANTHROPIC_API_KEY is set.
        record_frames: Write a depth camera's frames beside each trial's log, for `track`.
        video: A new MP4 or GIF to draw the first failure into, or else the first trial, once the arm is let go.
        view: Show the trials in a browser, at this `host` and `port`. The page cannot command or hold up the arm.
        push_anyway: Do not refuse an object that the pusher would miss, hit with the wrist, wedge on or tip over.
        on_result: Is given the result as soon as there is one, even if Ctrl-C or an error cut the trials short.

    Raises:
        InputError: An argument or a file cannot be used, or the arm was never armed.
        Phys2RealError: The cell was not ready, or the arm or the method failed.
    """
    run_name = os.fspath(run.folder if isinstance(run, Run) else run)
    if not isinstance(object, str | os.PathLike | None):
        raise InputError("An arm needs the object's height and mass too. Give a folder from `import` as the object.")
    run = (run if isinstance(run, Run) else Run.open(run)).with_task(task)
    simulated = is_simulated(robot)
    cell_file = None if cell is None else Path(cell)
    found_cell = find_cell(robot, cell_file, run.settings.pusher, tracker)
    found_cell = found_cell.with_obstacles(with_heights(run.settings.obstacles)).with_table(run.settings.table)
    camera = CameraOptions(on_table, point, mass, save_object, vision, record_frames)
    is_unknown = found_cell.has_depth_camera and object is None and run.info.takes_any_object
    camera.check(found_cell.has_depth_camera, simulated, is_unknown, has_prior=not (prior is None and scenario is None))
    # Until the camera has seen an unknown object, a stand-in lets all else be checked before anything starts.
    run = run.with_object(STAND_IN if is_unknown else object)
    surface = known_surface(run) if found_cell.has_depth_camera and not is_unknown else None
    run = with_goal_yaw(run, goal_yaw, surface)
    method = default_method(run) if method is None else method
    definition = require_method(method, run)
    settings = run.settings
    if settings.trial.layout:
        raise InputError("trial.layout draws obstacles for `eval` alone. List those on the table as [[obstacles]].")
    goals = settings.trial_goals if goal is None else (checked_goal(goal),)
    seconds = settings.trial.seconds if seconds is None else seconds
    plant = (plant,) if isinstance(plant, str) else tuple(plant)
    require_seed(seed)
    check_trials(trials, seconds, needs_operator=not (simulated or dry_run))
    check_planting(fault, plant, simulated)
    address = Address(host, port)
    check_watching(address if view else None, video, out, dry_run)
    flaws = parse_flaws(plant)
    flaws.require_suited(found_cell.has_depth_camera)

    case = choose_case(run.obj, scenario, prior, simulated)
    if definition.prior == "truth" and prior is None:
        case = with_true_prior(case, method)
    if surface is not None and definition.prior != "truth":  # the camera may take a symmetric object to lie turned
        case = replace(case, prior=over_equal_yaws(case.prior, run.obj))
    if keep_learning and not definition.accumulates:
        raise InputError(
            f"--keep-learning needs the method 'filter' or 'probe'. {method!r} would count a belief twice."
        )
    true_folder = run.object_folder if on_table is None else find_object(os.fspath(on_table))
    true_object = run.obj if on_table is None else load_object(true_folder)
    is_told = not is_unknown and same_outline(true_object, run.obj)
    true_com = case.com if is_told else choose_cases(true_object)[0].com
    if keep_learning and simulated and true_com is None:
        raise InputError("This simulated object has another centre of mass in each trial. Leave --keep-learning out.")

    if run.info.settings.variety is not None:  # it was trained with all manner of pushers
        run = run.with_settings(pusher=found_cell.pusher)
    if not is_unknown:
        check_pushable(found_cell, run.obj, run.object_folder, run.settings, push_anyway)
    fitted_cell = fit_cell(found_cell, run.obj, run.settings)
    controller = _controller(run, fitted_cell, case.prior, method, goals)
    deployment = Deployment(
        run=run_name,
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
        seed=seed,
        keep_learning=keep_learning,
        cell=fitted_cell,
        calibration=find_calibration(calibration, cell_file, fitted_cell, run.obj, simulated),
        correction=settings.correction,
        planted=plant if fault is None else (fault, *plant),
    )
    stagings = _stagings(run, fitted_cell, true_object, true_com, trials, seed, fault, flaws) if simulated else []
    page = live_page(address, "deploy", INTRODUCTION) if view else nullcontext()
    with output_folder(out, "deployments", run.name) as path, page as feed:
        require_writable(path, "Choose another --out.")
        folder = DeploymentFolder(path)
        if not is_unknown:
            _announce(deployment, robot, run)

        told = None if is_unknown else run.obj
        quarry = TrackedObject(surface, camera.checked_point)
        connection = open_cell(robot, fitted_cell, told, true_folder, deployment.calibration, quarry, flaws)
        with connection as (arm, director):
            if director is not None and (is_unknown or dry_run):
                director.stage(stagings[0])
            renewed = None
            object_folder = None
            if is_unknown:
                unknown = UnknownObject.from_camera(arm, camera, asks_operator=director is None)
                run = with_goal_yaw(unknown.pushed_by(run), goal_yaw, unknown.seen.surface)
                check_pushable(found_cell, run.obj, run.object_folder, run.settings, push_anyway)
                if require_compatible(found_cell, run.obj, run.settings) != fitted_cell.workspace:
                    raise InputError("The arm cannot pass over so tall an object at full reach. Lower workspace.outer.")
                deployment = _with_object(deployment, run, *unknown.prior())
                controller = _controller(run, fitted_cell, deployment.prior, method, goals)
                _announce(deployment, robot, run)
                renewed = partial(_refined_controller, unknown, run, deployment, folder)
                object_folder = unknown.folder

            session = DeploySession(
                arm,
                controller,
                deployment,
                folder,
                saves_beliefs=definition.accumulates,
                records_frames=record_frames,
                spectator=None if feed is None else DeploymentFeed(feed, deployment),
                renewed=renewed,
            )
            result = DeployResult([], simulated, folder.path, object_folder=object_folder, pushed=deployment.object)
            if dry_run:
                result = replace(result, dry_run=session.dry_run())
                on_result(result)
                return result
            try:
                if director is None:
                    session.with_operator(trials)
                else:
                    needs_truth = (
                        fitted_cell.has_depth_camera
                        or fitted_cell.obstacles
                        or flaws.props
                        or flaws.table_top(fitted_cell.table)
                    )
                    referee = GroundTruthScorer(director, true_object, is_told) if needs_truth else None
                    session.rehearse(director, stagings, referee)
            finally:
                if session.attempts:
                    result = _concluded(result, session, on_result)
    if video is not None:
        film(folder.path, Path(video))
    return result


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


def _with_object(deployment: Deployment, run: Run, prior: Belief, prior_source: str) -> Deployment:
    """The deployment, now that the camera has seen the run's object."""
    seen = {"object": run.obj.name, "outline": run.obj.outline, "goal_yaw": run.settings.goal_yaw}
    return deployment.model_copy(update=seen | {"prior": prior, "prior_source": prior_source})


def _refined_controller(
    unknown: UnknownObject, run: Run, deployment: Deployment, folder: DeploymentFolder, last: Controller
) -> Controller:
    """Save what a trial has shown of an unknown object, and return the controller for the next."""
    unknown.refine()
    shutil.rmtree(folder.object, ignore_errors=True)
    copy_object(unknown.folder, folder.object)
    folder.write_deployment(deployment.model_copy(update={"outline": unknown.obj.outline}))
    goals = (deployment.goal, *deployment.then)
    return _controller(unknown.pushed_by(run), deployment.cell, last.prior, deployment.method, goals)


def _controller(run: Run, cell: Cell, prior: Belief, method: str, goals: Sequence[Pose]) -> Controller:
    """The run's controller in a cell that has been fitted to it; or an error if a goal cannot be reached there."""
    in_cell = replace(
        run.with_settings(pusher=cell.pusher, obstacles=cell.obstacles, table=cell.table), cell_workspace=cell.workspace
    )
    if run.settings.frame == "contact":
        require_room(in_cell)
    controller = Controller(in_cell, prior, method)
    for goal in reversed(goals):
        controller.reset(goal)
        require_room_around(goal, cell, run.settings.goal_margin / 2)
    return controller


def _policy_digest(run: Run, method: Method) -> str:
    """The digest of the first of the run's graphs that the method runs. It is empty if it names none."""
    return run.info.graphs[method.graphs[0]] if method.graphs else ""


def _stagings(
    run: Run, cell: Cell, obj: PushObject, com: Point | None, trials: int, seed: int, fault: Fault | None, flaws: Flaws
) -> list[TrialSetup]:
    """How the simulated cell is set up for each of the run's standard trials."""
    stagings = []
    for index in range(trials):
        staging = standard_setup(cell, obj, run.settings.trial_start(index), com, index + 1, seed, flaws)
        stagings.append(replace(staging, fault=fault))
    return stagings


def _announce(deployment: Deployment, robot: str, run: Run) -> None:
    equal_yaws = float(run.scene.equal_yaws[0])
    where = "Simulated cell" if deployment.simulated else robot
    rod = deployment.cell.rod
    pusher = "the closed Hand" if deployment.cell.has_hand else f"a rod of radius {1000 * rod.radius:g} mm"
    note(f"{where}, with {pusher}. Prior: {deployment.prior}. Source: {deployment.prior_source}.")
    for x, y, yaw in (deployment.goal, *deployment.then):
        others = f", or any of {equal_yaws - 1:g} more yaws that look the same" if equal_yaws > 1 else ""
        turn = "at any yaw" if is_position_alone(equal_yaws) else f"turned by {math.degrees(yaw):z.0f}°{others}"
        note(f"Goal: ({x:g}, {y:g}) m, {turn}.")
    if any(deployment.correction):
        note(
            f"This run corrects the tracker by {describe_offset(deployment.correction)}. "
            "After `calibrate`, fit a new twin."
        )
    for departure in departures(run.with_settings(obstacles=deployment.cell.obstacles)):
        note(f"Warning: {departure}")
