"""The standard trial of one object, as `deploy` scores it: one approach, the deployment's goals in turn, no retry."""

from dataclasses import replace
from typing import NamedTuple

from phys2real.control.controller import Controller
from phys2real.control.routing.planner import BlockedByObstacleError, NoRouteError
from phys2real.core.episode import step_lengths
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Point
from phys2real.hardware.arm_client import next_target, pushed_outline
from phys2real.hardware.connection_plan import ObjectModel, in_cell
from phys2real.hardware.inventory import KnownObjects
from phys2real.hardware.messages import PreflightCheck, Readiness
from phys2real.hardware.records import Deployment, TrialRecord
from phys2real.hardware.session import TrialSession
from phys2real.hardware.simulated_cell.client import GroundTruthScorer
from phys2real.runs.compatibility import require_room

SHADOW_REMEDY = "Space that the camera cannot see counts as an obstacle. Raise the camera, or list the obstacle."


class DryRun(NamedTuple):
    """What a deployment would begin with. Points are in the robot's base frame [m]."""

    checks: list[PreflightCheck]
    landing: Point
    """Where the pusher would come down."""
    target: Point
    """The policy's first target from there."""


def trial_controller(model: ObjectModel, deployment: Deployment) -> Controller:
    """The object's controller in the deployment's cell. Raises `InputError` if it cannot be pushed to the goals."""
    if model.refusal:
        raise InputError(model.refusal)
    run, workspace = in_cell(model.run, deployment.cell), deployment.cell.workspace
    if run.settings.preset.takes_many_objects:
        require_room(run)
    controller = Controller(run, model.prior, deployment.method)
    margin = run.settings.goal_margin / 2
    for goal in reversed(deployment.goals):
        controller.reset(goal)
        if not workspace.contains(*goal[:2], tolerance=-margin):
            is_small = workspace.widest_room <= 2 * margin
            remedy = "Widen it" if is_small else f"Choose one {workspace.shrunk(margin).describe()}"
            raise InputError(f"The cell's workspace leaves no room around the goal. {remedy}.")
    return controller


class ObjectTrial:
    """One standard trial of the only object in the inventory.

    Args:
        session: Runs the trial, with its deployment's goals and limits.
        inventory: Holds the object.
    """

    def __init__(self, session: TrialSession, inventory: KnownObjects) -> None:
        self._session = session
        self._inventory = inventory
        ((self._name, model),) = inventory.models.items()
        self._controller = trial_controller(model, session.deployment)

    def dry_run(self) -> DryRun:
        """Run the checks and one step of the policy, and move nothing."""
        readiness = self._session.checked(self._preflight)
        assert readiness.pose is not None and readiness.landing is not None
        target = next_target(self._controller, readiness.pose, readiness.landing)
        return DryRun(readiness.checks, readiness.landing, target)

    def run(self, title: str, true_com: Point | None = None, scorer: GroundTruthScorer | None = None) -> TrialRecord:
        """Run the trial once the arm is armed and ready, and return its record.

        Args:
            title: What the terminal calls the trial.
            true_com: In the simulated cell, the object's centre of mass in its own frame [m].
            scorer: Scores the trial by the simulator's ground truth.
        """
        session, inventory, controller = self._session, self._inventory, self._controller
        readiness = session.armed(self._preflight)
        assert readiness.pose is not None
        if scorer is not None and true_com is not None:
            true_com = scorer.begin(readiness.pose, true_com)
        inventory.open_folder()
        goals = tuple(map(session.deployment.as_tracked, session.deployment.goals))
        request = session.request(controller, goals=goals, true_com=true_com)
        trial = session.attempt(request, controller, title, scorer=scorer)
        if trial.com is not None:
            inventory.remember(self._name, controller.belief)
        if self._name in inventory.learned and trial.stop != "log_error":
            inventory.refine([self._name])
            session.amend(outline=session.deployment.outline)
        return trial

    def _preflight(self) -> Readiness:
        readiness = self._session.arm.preflight(self._session.deployment.period)
        if readiness.failure is not None or readiness.pose is None:
            return readiness
        return replace(readiness, checks=[*readiness.checks, *self._check_route(readiness)])

    def _check_route(self, readiness: Readiness) -> list[PreflightCheck]:
        """Tell the controller what is on the table, and have it plan for every goal before the arm moves."""
        deployment, controller, cell = self._session.deployment, self._controller, readiness.cell
        assert cell is not None and readiness.pose is not None
        for x, y, _ in deployment.goals:
            if not cell.workspace.contains(x, y):
                unseen = f"The camera does not see the goal ({x:g}, {y:g}). Choose another."
                return [PreflightCheck("view", "failed", unseen)]
        if readiness.shape is not None:
            controller.set_outline(pushed_outline(readiness.shape), readiness.shape.footprint)
        try:
            controller.set_table(cell.table)
            controller.reset(deployment.goals[0], cell.obstacles)
            if not (cell.obstacles or cell.table):
                return []
            routes = controller.check_route(readiness.pose, deployment.goals)
        except NoRouteError as error:
            may_be_shadow = cell.obstacles != deployment.cell.obstacles and isinstance(error, BlockedByObstacleError)
            return [PreflightCheck("route", "failed", f"{error} {SHADOW_REMEDY}" if may_be_shadow else str(error))]
        metres = sum(step_lengths(route[:, :2]).sum() for route in routes)
        return [PreflightCheck("route", "ok", f"{metres:.2f} m long")]
