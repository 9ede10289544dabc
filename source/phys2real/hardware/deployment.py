"""Carries out a deployment: pushing one object with a trained run, on a Franka or in the simulated cell.

`deployment_plan` has made every check that needs no arm. `carry_out` connects, has a `DeploySession` run the trials,
and writes the report.
"""

import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from phys2real.control.controller import Controller
from phys2real.control.registry import find_method
from phys2real.core.files import require_writable
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import note
from phys2real.geometry.offsets import describe
from phys2real.hardware.connecting import (
    open_cell,
)
from phys2real.hardware.deployment_plan import DeploymentPlan, controller_in_cell, with_seen_object
from phys2real.hardware.messages import on_stop_signals
from phys2real.hardware.records import Deployment, DeploymentFolder, TrialRecord
from phys2real.hardware.report import headline, summarise, write_report
from phys2real.hardware.session import DeploySession, DryRun, Spectator
from phys2real.hardware.simulated_cell.client import GroundTruthScorer, SimulatedCell
from phys2real.hardware.unknown_object import UnknownObject
from phys2real.objects.model import copy_object
from phys2real.perception.depth.client import WantedObject
from phys2real.runs.compatibility import departures
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import is_position_alone


@dataclass(frozen=True)
class DeployResult:
    """The outcome of a deployment."""

    trials: list[TrialRecord]
    """The record of every attempt, in order; none after a dry run."""
    simulated: bool
    folder: Path
    """Where the records, the logs and the report are. A dry run does not make it."""
    dry_run: DryRun | None = None
    """After a dry run: its checks, where the pusher would land, and the policy's first target."""
    object_folder: Path | None = None
    """Where the object is saved, if a depth camera measured its shape."""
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
        on_result: Called with the result as soon as there is one, even if Ctrl-C or an error ends the trials.
    """
    options = plan.options
    on_result = on_result or (lambda result: None)
    require_writable(path, "Choose another --out.")
    folder = DeploymentFolder(path)
    if not plan.is_unknown:
        _announce(plan)

    cell = plan.deployment.cell
    known = None if plan.is_unknown else plan.run.obj
    tracked = WantedObject(plan.surface, options.point)
    connection = open_cell(
        options.robot, cell, known, plan.on_table.folder, plan.deployment.calibration, tracked, plan.flaws
    )
    with connection as (arm, simulator):
        if simulator is not None and (plan.is_unknown or options.dry_run):
            simulator.stage(plan.setups[0])
        unknown = None
        if plan.is_unknown:
            unknown = UnknownObject.from_camera(arm, options, asks_operator=simulator is None)
            plan = with_seen_object(plan, unknown)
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
            if simulator is None:
                session.with_operator(options.trials)
            else:
                session.rehearse(simulator, plan.setups, _scorer(plan, simulator))
        finally:
            if session.attempts:
                result = _concluded(result, session, on_result)
    return result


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
        offset = describe(deployment.correction)
        note(f"This run corrects the tracker by {offset}. After `calibrate`, fit a new twin.")
    for departure in departures(run.with_surroundings(obstacles=deployment.cell.obstacles)):
        note(f"Warning: {departure}")


def _scorer(plan: DeploymentPlan, simulator: SimulatedCell) -> GroundTruthScorer | None:
    """The ground truth scores a rehearsal with a depth camera, obstacles or a table's edge. Others need none."""
    cell = plan.deployment.cell
    if cell.has_depth_camera or cell.obstacles or plan.flaws.props or plan.flaws.table_top(cell.table):
        return GroundTruthScorer(simulator, plan.on_table.obj, plan.on_table.is_known)
    return None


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
    return controller_in_cell(unknown.pushed_by(run), deployment.cell, last.prior, deployment.method, goals)
