"""The trials of one connection, in the policy's process: checks, arming, records, and what follows a stop.

After the operator has armed a real arm, the checks run again. Every attempt counts, and one that a stop condition cut
short is a failure.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from phys2real.control.arranging.move import Move
from phys2real.control.controller import Controller
from phys2real.core.errors import Phys2RealError
from phys2real.core.stops import STOP_CONDITIONS, Stop, outcome_in_words, stop_condition
from phys2real.core.terminal import note
from phys2real.hardware.arm_client import ArmClient
from phys2real.hardware.arming import Operator
from phys2real.hardware.guards import SCRAPING_REMEDY
from phys2real.hardware.messages import Readiness, RunTrial, TrialStatus, on_stop_signals
from phys2real.hardware.records import MAX_TRIALS, Arrangement, Deployment, DeploymentFolder, TrialRecord
from phys2real.hardware.report import write_report
from phys2real.hardware.simulated_cell.client import GroundTruthScorer
from phys2real.hardware.terminal_view import TerminalView
from phys2real.runs.run import ConfiguredRun

FAILURES = frozenset({"arm_error", "log_error"})
"""After these stops the connection is of no more use, so an arrangement raises them as errors."""


class NotReadyError(Phys2RealError):
    """A check has failed, or the arm has stopped outside a trial. `stop` is what an arrangement records of that."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop.detail)
        self.stop = stop


class Spectator(Protocol):
    """Shows a deployment as it runs. No method may block."""

    def begin_arrangement(self, arrangement: Arrangement, runs: Mapping[str, ConfiguredRun]) -> None:
        """Take the starts and goals of an arrangement, and the run of each object that can be pushed, by name."""

    def end_arrangement(self, arrangement: Arrangement) -> None:
        """Take the record of an arrangement that has ended."""

    def show(self, number: int, controller: Controller, status: TrialStatus, move: Move | None = None) -> None:
        """Show one status.

        Args:
            number: The trial's number, from 1.
            controller: Holds the current beliefs.
            status: The state of the trial.
            move: The move that the trial carries out, if it is part of an arrangement.
        """

    def conclude(self, trial: TrialRecord) -> None:
        """Take the record of a trial that has ended."""


class TrialSession:
    """Runs trials on a connected arm, and keeps their records.

    Args:
        arm: The connected arm.
        deployment: The settings that all trials share.
        folder: Where the records and logs go. Until `open_folder`, it does not exist.
        operator: The person beside a real arm. None for the simulated cell, which needs no arming.
        records_frames: Save a depth camera's frames beside the logs.
        spectator: Shows the trials as they run.
    """

    def __init__(
        self,
        arm: ArmClient,
        deployment: Deployment,
        folder: DeploymentFolder,
        operator: Operator | None = None,
        records_frames: bool = False,
        spectator: Spectator | None = None,
    ) -> None:
        self.arm = arm
        self.deployment = deployment
        self.folder = folder
        self.operator = operator
        self._records_frames = records_frames
        self.spectator = spectator
        self.has_folder = False
        self.attempts = 0
        self._outcomes: dict[int, TrialRecord] = {}
        """The record of each trial that has ended, by its number, even if it could not be written."""
        self._shown_warnings: set[str] | None = None
        """The checks of which the operator has been warned. None until the checks have been shown."""

    @property
    def is_armed(self) -> bool:
        """Whether the arm may move without a question."""
        return self.operator is None or self.operator.is_armed

    def disarm(self) -> None:
        """Have the operator arm a real arm again before it next moves."""
        if self.operator is not None:
            self.operator.is_armed = False

    def open_folder(self, object_folder: Path | None = None) -> None:
        """Make the folder, with a copy of the only object if one is given, unless it has been made."""
        if not self.has_folder:
            self.folder.create(self.deployment, object_folder)
            self.has_folder = True

    def update_deployment(self, **changes: object) -> None:
        """Change fields of `deployment`, also in the folder."""
        self.deployment = self.deployment.model_copy(update=changes)
        if self.has_folder:
            self.folder.write_deployment(self.deployment)

    def checked(self, check: Callable[[], Readiness]) -> Readiness:
        """Run checks, and raise `NotReadyError` if one fails. They are shown the first time, and if a warning is new.

        A failure or a new warning disarms the arm.
        """
        readiness = self._offer_recovery(check(), check)
        self._show_if_new(readiness)
        if readiness.failure is not None:
            self.disarm()
        require_ready(readiness)
        return readiness

    def armed(self, check: Callable[[], Readiness]) -> Readiness:
        """Return once the arm is armed and has passed these checks since. Raises `NotArmedError` if it never is."""
        if self.is_armed or self._shown_warnings is None:
            readiness = self.checked(check)
        while self.operator is not None and not self.operator.is_armed:
            self.operator.arm()
            readiness = check()
            if readiness.failure is None:
                self._show_if_new(readiness)
                continue
            self.disarm()  # whatever fixes it, the operator arms again
            if (failure := self._offer_recovery(readiness, check).failure) is not None:
                note(f"Not ready: {failure.detail}")
        return readiness

    def request(self, controller: Controller, **details: Any) -> RunTrial:
        """The request for the next trial with this controller. `details` are further fields of `RunTrial`."""
        if self.attempts >= MAX_TRIALS:
            raise Phys2RealError(
                f"One folder holds at most {MAX_TRIALS} pushes. Close the connection, and open another."
            )
        scene = controller.run.scene
        shared: dict[str, Any] = {
            "folder": self.folder,
            "number": self.attempts + 1,
            "seconds": self.deployment.seconds,
            "period": self.deployment.period,
            "tolerances": self.deployment.tolerances,
            "correction": self.deployment.correction,
            "equal_yaws": float(scene.equal_yaws[0]),
            "centroid": tuple(scene.centroid[0].tolist()),
            "probing_seconds": controller.definition.probing_seconds(controller.run),
            "records_frames": self._records_frames,
        }
        return RunTrial(**shared | details)

    def attempt(
        self,
        request: RunTrial,
        controller: Controller,
        title: str,
        move: Move | None = None,
        scorer: GroundTruthScorer | None = None,
    ) -> TrialRecord:
        """Run a trial on the armed arm, and return its record once the arm is at rest. A stop disarms the arm.

        Args:
            request: The trial.
            controller: Chooses the targets.
            title: What the terminal calls the trial.
            move: The move of an arrangement that the trial carries out, if it is one.
            scorer: Scores the trial by the simulator's ground truth. Without it, the tracked pose scores it.

        Raises:
            KeyboardInterrupt: A stop signal ended the trial.
            Phys2RealError: The method failed.
        """
        assert self.is_armed and self.has_folder
        self.attempts = request.number
        with TerminalView(title, controller) as view:

            def show(status: TrialStatus) -> None:
                view.show(status)
                if self.spectator is not None:
                    self.spectator.show(request.number, controller, status, move)
                if scorer is not None:
                    scorer.note_status(status)

            try:
                trial = self.arm.push(request, controller, show, move)
            except BaseException:
                self.disarm()
                raise
        is_completed = stop_condition(trial.stop).kind == "completed"
        if not is_completed:
            self.disarm()
        if scorer is not None:
            trial = scorer.score(trial, self.deployment, self.folder)
        if move is not None and trial.end is not None:
            has_arrived = trial.stop == "settled" and not trial.detail
            success = is_completed and (has_arrived or move.is_reached(trial.end))
            trial = trial.model_copy(update={"success": success, "goals_met": int(success)})
        self._outcomes[trial.number] = trial
        if self.spectator is not None:
            self.spectator.conclude(trial)
        if trial.stop == "policy_error":
            raise Phys2RealError(trial.detail)

        name = f"Trial {trial.number}" if move is None else title
        is_raised = move is not None and trial.stop in FAILURES  # the error then gives the detail
        note(f"{name} {outcome_in_words(trial.success, trial.stop)}. {'' if is_raised else trial.detail}".rstrip())
        if trial.has_scraped and trial.stop != "scraping":
            note(f"Warning: the tip seems to have scraped the table for {trial.scraped:.1f} s. {SCRAPING_REMEDY}")
        self.amend()  # the arm's process may have been unable to write it
        if controller.definition.accumulates and trial.com is not None:
            self.amend(prior_is_contradicted=controller.prior_is_contradicted)
            controller.save_belief(self.folder.belief(trial.number))
        if stop_condition(trial.stop).kind == "signal":
            raise KeyboardInterrupt
        return self._outcomes[trial.number]

    def amend(self, **changes: object) -> None:
        """Change fields of the last trial's record, and write it."""
        trial = self._outcomes[self.attempts] = self._outcomes[self.attempts].model_copy(update=changes)
        self.folder.write_trial(trial)

    def record_intervention(self, how: str | None) -> None:
        """Add what the operator did, if anything, to the last trial's record."""
        if how is not None and self.attempts in self._outcomes:
            self.amend(interventions=(*self._outcomes[self.attempts].interventions, how))

    def trials(self) -> list[TrialRecord]:
        """The record of every attempt, in order."""
        recorded = {trial.number: trial for trial in self.folder.trials()} if self.has_folder else {}
        return list((recorded | self._outcomes).values())

    def write_report(self) -> None:
        """Write the report, if the folder has been made. Not even Ctrl-C interrupts that."""
        if self.has_folder:
            with on_stop_signals(lambda _: None):
                write_report(self.folder)

    def ask_to_release_button(self) -> None:
        """Before the connection closes: have the operator release the stop button, if it ended the last trial."""
        trial = self._outcomes.get(self.attempts)
        if self.operator is not None and trial is not None and trial.stop == "user_stop":
            self.operator.release_button()

    def _show_if_new(self, readiness: Readiness) -> None:
        if self._shown_warnings is None or readiness.warnings - self._shown_warnings:
            show_checks(readiness)
            self._shown_warnings = readiness.warnings | (self._shown_warnings or set())
            self.disarm()

    def _offer_recovery(self, readiness: Readiness, check: Callable[[], Readiness]) -> Readiness:
        """If the arm is in a reflex and the operator says to clear it, do so and check again."""
        failure = readiness.failure
        if failure is None or failure.name != "reflex" or self.operator is None:
            return readiness
        self.disarm()
        if not self.operator.wants_recovery(failure.detail):
            return readiness
        self.arm.recover()
        self.record_intervention("cleared the reflex")
        return check()


def show_checks(readiness: Readiness) -> None:
    """Print the checks that did not fail."""
    for check in readiness.checks:
        if check.status != "failed":
            note(f"{check.status:>7}  {check.name}: {check.detail}")


def require_ready(readiness: Readiness) -> None:
    """Raise `NotReadyError` if a check failed. One that is named after no stop condition counts as `no_route`."""
    if (failure := readiness.failure) is not None:
        is_stop = any(condition.name == failure.name for condition in STOP_CONDITIONS)
        raise NotReadyError(Stop(failure.name if is_stop else "no_route", failure.detail))
