"""The course of a deployment in the policy's process: checks, arming, trials, and what follows a stop.

On a real arm the operator types `move` before every trial, and the pre-flight checks then run again. Piped input can
arm only one trial. After a reflex, nothing moves until the operator types `recover` and then `move`. Every attempt
counts, and one that a stop condition cut short is a failure.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from rich.live import Live
from rich.table import Table

from phys2real.control.controller import Controller
from phys2real.control.routing.planner import BlockedByObstacleError, NoRouteError
from phys2real.core.episode import step_lengths
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.stops import outcome_in_words, stop_condition
from phys2real.core.terminal import ask, at_terminal, console, note
from phys2real.estimation.prior import over_equal_yaws
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import Pose, pose_error
from phys2real.hardware.arm_client import ArmClient, next_target, set_shape
from phys2real.hardware.guards import SCRAPING_REMEDY
from phys2real.hardware.messages import PreflightCheck, Readiness, RunTrial, TrialStatus
from phys2real.hardware.records import Deployment, DeploymentFolder, TrialRecord
from phys2real.hardware.simulated_cell.client import GroundTruthScorer, SimulatedCell
from phys2real.hardware.simulated_cell.setups import TrialSetup

PLAIN_LINE_SECONDS = 4.0
"""If the output is not a terminal, a line is printed this often [s]."""
_STEP_JITTER = 0.01  # a control step may come this much before its time [s]


class TerminalView:
    """Shows a running trial's pose error and beliefs. A thread redraws it, so a slow terminal delays nothing.

    If the output is not a terminal, it prints a line now and then.
    """

    def __init__(self, title: str, controller: Controller) -> None:
        self._title = title
        self._controller = controller
        self._rows: list[tuple[str, str]] = []
        self._printed_at = -math.inf
        self._live = Live(console=console(), get_renderable=self._table, transient=True, redirect_stdout=False)

    def __enter__(self) -> "TerminalView":
        if sys.stderr.isatty():
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def show(self, status: TrialStatus) -> None:
        """Show how the trial stands, and what the controller now believes."""
        distance, angle = pose_error(status.pose, status.goal)
        error = f"{100 * distance:.1f} cm, {math.degrees(angle):.0f}°"
        is_probing = status.phase == "pushing" and self._controller.is_probing
        phase = "probing" if is_probing else status.phase
        self._rows = [
            (self._title, f"{phase}, {status.time:.1f} s, {status.force:.0f} N"),
            ("pose error", error),
            *self._belief_rows(),
        ]
        is_line_due = status.wants_target and status.time >= self._printed_at + PLAIN_LINE_SECONDS - _STEP_JITTER
        if is_line_due and not self._live.is_started:
            self._printed_at = status.time
            note(
                f"  {status.time:4.1f} s  pose error {error}  CoM {self._controller.belief}"
                + "  (probing)" * is_probing
            )

    def _belief_rows(self) -> list[tuple[str, str]]:
        """The prior, the adaptation ensemble's estimate if there is one, and the method's belief if that differs."""
        controller = self._controller
        ensemble = controller.ensemble_belief
        belief = controller.belief
        rows = [("CoM: prior", str(controller.prior))]
        if ensemble is not None:
            rows.append(("CoM: ensemble", str(ensemble)))
        if belief not in (controller.prior, ensemble):
            verdict = ", against the prior" if controller.prior_is_contradicted else ""
            rows.append((f"CoM: {controller.method}", f"{belief}{verdict}"))
        return rows

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 3))
        table.caption = "Ctrl-C stops the arm."
        table.caption_justify = "left"
        for row in self._rows:
            table.add_row(*row)
        return table


ARMING_WORD = "move"
RECOVERY_WORD = "recover"
ENDING_WORD = "end"
SHADOW_REMEDY = "Space that the camera cannot see counts as an obstacle. Raise the camera, or list the obstacle."


class DryRun(NamedTuple):
    """What a deployment would begin with. Points are in the robot's base frame [m]."""

    checks: list[PreflightCheck]
    landing: Point
    """Where the pusher would come down."""
    target: Point
    """The policy's first target from there."""


class Spectator(Protocol):
    """Shows a deployment as it runs. Neither method may block."""

    def show(self, number: int, controller: Controller, status: TrialStatus) -> None:
        """Show one status.

        Args:
            number: The trial's number, from 1.
            controller: Holds the current beliefs.
            status: The state of the trial.
        """

    def conclude(self, trial: TrialRecord) -> None:
        """Take the record of a trial that has ended."""


class DeploySession:
    """Runs a deployment's trials on a connected arm.

    Args:
        arm: The connected arm.
        controller: Chooses the targets.
        deployment: The goals, limits and settings of every trial.
        folder: Where the records and logs go. It is created at the first attempt.
        saves_beliefs: After each trial, save the controller's last belief there as a prior file.
        records_frames: Save a depth camera's frames there.
        spectator: Shows the trials as they run.
        renewed: Called after each trial with its controller, and returns the controller for the next. This lets the
            next trial use an outline that a depth camera has refined.
    """

    def __init__(
        self,
        arm: ArmClient,
        controller: Controller,
        deployment: Deployment,
        folder: DeploymentFolder,
        *,
        saves_beliefs: bool,
        records_frames: bool = False,
        spectator: Spectator | None = None,
        renewed: Callable[[Controller], Controller] | None = None,
    ) -> None:
        self._arm = arm
        self._controller = controller
        self._deployment = deployment
        self._folder = folder
        self._saves_beliefs = saves_beliefs
        self._records_frames = records_frames
        self._spectator = spectator
        self._renewed = renewed
        self.outcomes: dict[int, TrialRecord] = {}
        """The record of each trial that has ended, by its number, even if it could not be written."""
        self._has_asked_to_arm = False
        self.attempts = 0

    def dry_run(self) -> DryRun:
        """Run the checks and one step of the policy, and move nothing."""
        readiness = self._preflight()
        show_checks(readiness)
        require_ready(readiness)
        assert readiness.pose is not None and readiness.landing is not None
        target = next_target(self._controller, readiness.pose, readiness.landing)
        return DryRun(readiness.checks, readiness.landing, target)

    def rehearse(
        self, simulator: SimulatedCell, setups: Sequence[TrialSetup], scorer: GroundTruthScorer | None = None
    ) -> None:
        """Run trials in the simulated cell.

        Args:
            simulator: The simulated cell.
            setups: One for each trial.
            scorer: Scores the trials by the simulator's ground truth. Without it, the tracked pose scores them.
        """
        for setup in setups:
            simulator.stage(setup)
            readiness = self._preflight()
            if not self.attempts:
                show_checks(readiness)
            require_ready(readiness)
            assert readiness.pose is not None
            true_com = setup.com if scorer is None else scorer.begin(readiness.pose, setup.com)
            trial = self._attempt(len(setups), true_com, scorer)
            if setup.fault is not None and simulator.truth().fault_at is None:
                note("The trial ended before its fault was due. Give it more --seconds.")
            if stop_condition(trial.stop).kind == "arm" and self.attempts < len(setups):
                raise Phys2RealError("The arm does not resume by itself after such a stop. Start again.")

    def with_operator(self, trials: int) -> None:
        """Run up to `trials` trials on a real arm, each only once the operator has armed it."""
        readiness = self._offer_recovery(self._preflight())
        show_checks(readiness)
        require_ready(readiness)
        while self.attempts < trials and self._is_armed(trials):
            earlier_warnings = readiness.warnings
            readiness = self._preflight()
            if readiness.failure is not None:
                # Whatever fixes it, the operator arms again.
                failure = self._offer_recovery(readiness).failure
                if failure is not None:
                    note(f"Not ready: {failure.detail}")
                continue
            if readiness.warnings - earlier_warnings:
                show_checks(readiness)
                continue
            self._attempt(trials)
            self._ask_about_intervention()
        self._ask_to_release_button()
        if not self.attempts:
            raise InputError(f"The arm was not armed, so nothing moved. To start a trial, type {ARMING_WORD}.")

    def _preflight(self) -> Readiness:
        readiness = self._arm.preflight(self._deployment.period)
        if readiness.failure is not None or readiness.pose is None:
            return readiness
        return replace(readiness, checks=[*readiness.checks, *self._check_route(readiness.pose, readiness)])

    def _check_route(self, tracked: Pose, readiness: Readiness) -> list[PreflightCheck]:
        """Tell the controller what is on the table, and have it plan for every goal before the arm moves."""
        deployment = self._deployment
        controller = self._controller
        cell = readiness.cell
        assert cell is not None
        goals = deployment.goal, *deployment.then
        for x, y, _ in goals:
            if not cell.workspace.contains(x, y):
                return [
                    PreflightCheck(
                        "view", "failed", f"The camera does not see the goal ({x:g}, {y:g}). Choose another."
                    )
                ]
        if readiness.shape is not None:
            set_shape(controller, readiness.shape)
        try:
            controller.set_table(cell.table)
            controller.reset(deployment.goal, cell.obstacles)
            if not (cell.obstacles or cell.table):
                return []
            routes = controller.check_route(tracked, goals)
        except NoRouteError as error:
            may_be_shadow = cell.obstacles != deployment.cell.obstacles and isinstance(error, BlockedByObstacleError)
            return [PreflightCheck("route", "failed", f"{error} {SHADOW_REMEDY}" if may_be_shadow else str(error))]
        metres = sum(step_lengths(route[:, :2]).sum() for route in routes)
        return [PreflightCheck("route", "ok", f"{metres:.2f} m long")]

    def _offer_recovery(self, readiness: Readiness) -> Readiness:
        """If the arm is in a reflex and the operator says to clear it, do so and check again."""
        failure = readiness.failure
        if failure is None or failure.name != "reflex":
            return readiness
        answer = ask(f"{failure.detail} Then type {RECOVERY_WORD} to clear it:") or ""
        if answer.lower() != RECOVERY_WORD:
            return readiness
        self._arm.recover()
        self._record_intervention("cleared the reflex")
        return self._preflight()

    def _ask_to_release_button(self) -> None:
        """An arm whose stop button is pressed would refuse to take its own payload and end effector back."""
        trial = self.outcomes.get(self.attempts)
        if trial is not None and trial.stop == "user_stop":
            ask("Release the stop button and press Enter, so that the arm gets its own payload back. It will not move:")

    def _is_armed(self, trials: int) -> bool:
        question = (
            f"Trial {self.attempts + 1} of {trials}. Place the object, clear the cell and keep a hand at the stop "
            f"button. Type {ARMING_WORD} to start the arm, or {ENDING_WORD}:"
        )
        # A pipe answers at once, wherever the operator's hands are, so it is asked only once.
        while at_terminal() or not self._has_asked_to_arm:
            self._has_asked_to_arm = True
            answer = ask(question)
            if answer is None or answer.lower() == ENDING_WORD:
                break
            if answer.lower() == ARMING_WORD:
                return True
        return False

    def _ask_about_intervention(self) -> None:
        while at_terminal():
            answer = ask("Did anyone touch the arm or the object in that trial? [y/N]") or "no"
            if answer.lower() in ("y", "yes"):
                self._record_intervention(ask("How?") or "touched the arm or the object")
                return
            if answer.lower() in ("n", "no"):
                return

    def _attempt(
        self, trials: int, true_com: Point | None = None, scorer: GroundTruthScorer | None = None
    ) -> TrialRecord:
        """Run the next of `trials` trials. A stop signal or a failure of the method ends the deployment."""
        deployment = self._deployment
        if not self.attempts:
            self._folder.create(deployment, self._controller.run.object_folder)
        self.attempts += 1
        scene = self._controller.run.scene
        request = RunTrial(
            folder=self._folder,
            number=self.attempts,
            goals=deployment.tracked_goals,
            seconds=deployment.seconds,
            period=deployment.period,
            tolerances=deployment.tolerances,
            correction=deployment.correction,
            true_com=true_com,
            equal_yaws=float(scene.equal_yaws[0]),
            centroid=tuple(scene.centroid[0].tolist()),
            probing_seconds=self._controller.definition.probing_seconds(self._controller.run),
            records_frames=self._records_frames,
        )
        with TerminalView(f"Trial {request.number} of {trials}", self._controller) as view:

            def show(status: TrialStatus) -> None:
                view.show(status)
                if self._spectator is not None:
                    self._spectator.show(request.number, self._controller, status)
                if scorer is not None:
                    scorer.note_status(status)

            trial = self._arm.push(request, self._controller, show)
        if scorer is not None:
            trial = scorer.score(trial, deployment, self._folder)
        self.outcomes[trial.number] = trial
        if self._spectator is not None:
            self._spectator.conclude(trial)
        if trial.stop == "policy_error":
            raise Phys2RealError(trial.detail)

        note(f"Trial {trial.number} {outcome_in_words(trial.success, trial.stop)}. {trial.detail}".rstrip())
        if trial.has_scraped and trial.stop != "scraping":
            note(f"Warning: the tip seems to have scraped the table for {trial.scraped:.1f} s. {SCRAPING_REMEDY}")
        self._amend(trial)  # the arm's process may have been unable to write it
        if self._saves_beliefs and trial.com is not None:
            self._keep_belief(trial)
        if stop_condition(trial.stop).kind == "signal":
            raise KeyboardInterrupt
        if trial.stop == "log_error" and self.attempts < trials:
            raise Phys2RealError(trial.detail)
        if self._renewed is not None:
            self._controller = self._renewed(self._controller)
            self._amend(self.outcomes[trial.number], outline=self._controller.run.obj.outline)
        return trial

    def _keep_belief(self, trial: TrialRecord) -> None:
        controller = self._controller
        self._amend(trial, prior_is_contradicted=controller.prior_is_contradicted)
        controller.save_belief(self._folder.belief(trial.number))
        if self._deployment.keep_learning:
            belief = controller.belief
            may_be_turned = self._deployment.cell.has_depth_camera  # by the operator, before the next trial
            controller.prior = over_equal_yaws(belief, controller.run.obj) if may_be_turned else belief

    def _record_intervention(self, how: str) -> None:
        trial = self.outcomes.get(self.attempts)
        if trial is not None:
            self._amend(trial, interventions=(*trial.interventions, how))

    def _amend(self, trial: TrialRecord, **changes: object) -> None:
        self.outcomes[trial.number] = trial.model_copy(update=changes)
        self._folder.write_trial(self.outcomes[trial.number])


def show_checks(readiness: Readiness) -> None:
    """Print the checks that did not fail."""
    for check in readiness.checks:
        if check.status != "failed":
            note(f"{check.status:>7}  {check.name}: {check.detail}")


def require_ready(readiness: Readiness) -> None:
    """Raise the failure of a check, if one failed."""
    if readiness.failure is not None:
        raise Phys2RealError(readiness.failure.detail)
