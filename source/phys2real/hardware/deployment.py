"""Carries out a deployment, as a program on `Robot`: the same trial several times, from a start that is set up anew.

A trial pushes one object through its goals, or arranges the task's [[objects]]. On a real arm the operator sets the
table up, and so arms every trial.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import output_folder
from phys2real.core.reports import REPORT_FILE
from phys2real.core.stops import stop_condition
from phys2real.core.terminal import note
from phys2real.core.text import listed, printable
from phys2real.geometry.offsets import describe
from phys2real.hardware.arming import NotArmedError
from phys2real.hardware.connecting import UNSEEN_NAME
from phys2real.hardware.connection_plan import ObjectModel
from phys2real.hardware.deployment_plan import DeploymentPlan, of_object
from phys2real.hardware.messages import on_stop_signals
from phys2real.hardware.records import Arrangement, Deployment, DeploymentFolder, TrialRecord
from phys2real.hardware.report import headline, summarise
from phys2real.hardware.robot import Robot
from phys2real.hardware.session import Spectator, require_ready
from phys2real.hardware.simulated_cell.client import GroundTruthScorer
from phys2real.hardware.standard_trial import DryRun, ObjectTrial
from phys2real.hardware.unknown_object import UnknownObject
from phys2real.objects.model import CAMERA_PICTURE, same_outline
from phys2real.runs.compatibility import departures
from phys2real.task.scene import is_position_alone


@dataclass(frozen=True)
class DeployResult:
    """The outcome of a deployment."""

    trials: Sequence[TrialRecord | Arrangement]
    """The record of every attempt, in order; none after a dry run. With [[objects]], each is an `Arrangement`."""
    simulated: bool
    folder: Path
    """Where the records, the logs and the report are. A dry run does not make it."""
    dry_run: DryRun | None = None
    """After a dry run: its checks, where the pusher would land, and the policy's first target."""
    object_folder: Path | None = None
    """Where the object is saved, if a depth camera measured its shape."""
    pushed: str = "the object"
    """The object's name, or a list of the objects' names."""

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
        return {
            "summary": self.summary,
            "trials": list(map(self._as_json, self.trials)),
            **summarise(self.trials),
            "simulated": self.simulated,
            "report": str(self.report),
            **saved,
        }

    def _as_json(self, trial: TrialRecord | Arrangement) -> dict[str, Any]:
        if isinstance(trial, Arrangement):
            return {**trial.model_dump(), "moves": list(map(self._as_json, trial.moves))}
        return {**trial.model_dump(), "log": str(DeploymentFolder(self.folder).log(trial.number))}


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
        spectator_of: Makes an observer of the trials, such as the live page, from the deployment's settings.
        on_result: Called with the result as soon as there is one, even if Ctrl-C or an error ends the trials.
    """
    on_result = on_result or (lambda result: None)
    deployment = plan.connection.deployment
    if not (plan.goals or plan.is_unknown):
        _announce(plan, deployment, *plan.connection.models.values())
    with Robot(plan.connection, path, spectator_of and spectator_of(deployment)) as robot:
        session = robot.session
        if robot.simulator is not None and (plan.is_unknown or plan.options.dry_run):
            robot.simulator.stage(plan.setups[0])
        saved = _measure_object(plan, robot) if plan.is_unknown else None
        pushed = session.deployment.object or listed(list(plan.goals))
        result = DeployResult([], deployment.simulated, path, object_folder=saved, pushed=pushed)
        if plan.options.dry_run:
            dry_run = robot.dry_run(plan.goals) if plan.goals else ObjectTrial(session, robot.inventory).dry_run()
            if dry_run is None:
                raise InputError("Every object is at its goal already. Move one, or give other goals.")
            result = replace(result, dry_run=dry_run)
            on_result(result)
            return result
        try:
            _run_trials(plan, robot)
        finally:
            if session.has_folder:
                with on_stop_signals(lambda _: None):  # a second Ctrl-C must not cost the result
                    result = replace(result, trials=session.folder.arrangements() if plan.goals else session.trials())
                    try:
                        session.write_report()
                    finally:
                        on_result(result)
    return result


def _run_trials(plan: DeploymentPlan, robot: Robot) -> None:
    """Run the trials in turn, until the operator declines one."""
    session, simulator, count = robot.session, robot.simulator, plan.options.trials
    scorer = _scorer(plan, robot)
    for index in range(count):
        title = f"Trial {index + 1} of {count}"
        if simulator is not None:
            simulator.stage(plan.setups[index])
        if session.operator is not None:
            place = f"Place the object{'s' * bool(plan.goals)}"
            session.operator.instructions = f"{title}. {place}, clear the cell and keep a hand at the stop button."
            session.disarm()
        try:
            if plan.goals:
                if index:  # the objects are yet to be put back
                    robot.lookout.look_armed()
                trial: TrialRecord | Arrangement = robot.arrange(plan.goals)
            else:
                true_com = None if simulator is None else plan.setups[index].com
                trial = ObjectTrial(session, robot.inventory).run(title, true_com, scorer)
        except NotArmedError:
            if index:
                return
            raise
        is_last = index + 1 == count
        if trial.stop == "log_error" and not is_last:
            raise Phys2RealError(trial.detail)
        if session.operator is not None:
            session.record_intervention(session.operator.intervention())
        if simulator is not None and plan.options.fault is not None and simulator.truth().fault_at is None:
            note("The trial ended before its fault was due. Give it more --seconds.")
        if simulator is not None and stop_condition(trial.stop).kind == "arm" and not is_last:
            raise Phys2RealError("The arm does not resume by itself after such a stop. Start again.")


def _measure_object(plan: DeploymentPlan, robot: Robot) -> Path:
    """Have the depth camera measure the object, and the operator approve of it. Return the object's new folder."""
    session = robot.session
    require_ready(session.arm.preflight(session.deployment.period))
    with output_folder(plan.options.save_object, "objects", "seen") as folder:
        unknown = UnknownObject(session.arm, UNSEEN_NAME, printable(folder.resolve().name), folder, plan.options)
        unknown.save(needs_approval=session.operator is not None)
    if session.operator is None:
        note(f"On an arm, you would now approve {folder / CAMERA_PICTURE}.")
    model = robot.inventory.adopt(UNSEEN_NAME, unknown)
    session.deployment = of_object(session.deployment, model)
    if not model.refusal:
        _announce(plan, session.deployment, model)
    return folder


def _announce(plan: DeploymentPlan, deployment: Deployment, model: ObjectModel) -> None:
    """Tell the operator the pusher, the prior and the goals of one object, before anything moves."""
    equal_yaws = float(model.run.scene.equal_yaws[0])
    where = "Simulated cell" if deployment.simulated else plan.options.robot
    pusher = deployment.cell.pusher.shape.description
    note(f"{where}, with {pusher}. Prior: {deployment.prior}. Source: {deployment.prior_source}.")
    for x, y, yaw in deployment.goals:
        others = f", or any of {equal_yaws - 1:g} more yaws that look the same" if equal_yaws > 1 else ""
        turn = "at any yaw" if is_position_alone(equal_yaws) else f"turned by {math.degrees(yaw):z.0f}°{others}"
        note(f"Goal: ({x:g}, {y:g}) m, {turn}.")
    if any(deployment.correction):
        offset = describe(deployment.correction)
        note(f"This run corrects the tracker by {offset}. After `calibrate`, fit a new twin.")
    for departure in departures(model.run.with_surroundings(obstacles=deployment.cell.obstacles)):
        note(f"Warning: {departure}")


def _scorer(plan: DeploymentPlan, robot: Robot) -> GroundTruthScorer | None:
    """The ground truth scores one object's rehearsal with a depth camera, obstacles or a table's edge."""
    cell, flaws = plan.connection.deployment.cell, plan.connection.flaws
    if robot.simulator is None or plan.on_table is None:
        return None
    if not (cell.has_depth_camera or cell.obstacles or flaws.props or flaws.table_top(cell.table)):
        return None
    is_known = any(same_outline(plan.on_table, model.run.obj) for model in plan.connection.models.values())
    return GroundTruthScorer(robot.simulator, plan.on_table, is_known)
