"""The course of a deployment: checks, arming, trials, and what follows a stop."""

from collections.abc import Sequence

from phys2real.errors import InputError, Phys2RealError
from phys2real.methods.controller import Controller
from phys2real.objects.model import Point
from phys2real.robot.arm import Arm
from phys2real.robot.live import LiveView
from phys2real.robot.messages import Check, Push, Readiness
from phys2real.robot.operator import ask, at_terminal
from phys2real.robot.records import Deployment, Folder, Trial
from phys2real.robot.sim.director import Director
from phys2real.robot.sim.staging import Staging
from phys2real.terminal import note

ARMING_WORD, RECOVERY_WORD, ENDING_WORD = "move", "recover", "end"


class Session:
    def __init__(self, arm: Arm, controller: Controller, deployment: Deployment, folder: Folder) -> None:
        self._arm, self._controller, self._deployment, self._folder = arm, controller, deployment, folder
        self._last: Trial | None = None
        self._has_asked_to_arm = False
        self.attempts = 0

    def dry_run(self) -> tuple[list[Check], Point, Point]:
        """The checks, where the rod would land, and the policy's first target from there."""
        readiness = self._require(self._preflight())
        assert readiness.pose is not None and readiness.landing is not None
        return readiness.checks, readiness.landing, self._controller.step(readiness.pose, readiness.landing)

    def rehearse(self, director: Director, stagings: Sequence[Staging]) -> None:
        for staging in stagings:
            director.stage(staging)
            self._require(self._preflight(), quietly=self.attempts > 0)
            trial = self._attempt(len(stagings))
            if staging.fault is not None and director.truth().fault_at is None:
                note("The trial ended before its fault was due. Give it more --seconds.")
            if trial.stop in ("reflex", "user_stop", "arm_error") and self.attempts < len(stagings):
                raise Phys2RealError("The arm does not resume by itself after such a stop. Start again.")

    def with_operator(self, trials: int) -> None:
        self._require(self._recovered(self._preflight()))
        while self.attempts < trials and self._is_armed(trials):
            readiness = self._preflight()
            if readiness.failure is not None:
                # Whatever mends it, the operator arms again.
                if (failure := self._recovered(readiness).failure) is not None:
                    note(f"Not ready: {failure.detail}")
                continue
            self._attempt(trials)
            self._ask_about_intervention()
        if not self.attempts:
            raise InputError(f"The arm was not armed, so nothing moved. To start a trial, type {ARMING_WORD}.")

    def _preflight(self) -> Readiness:
        return self._arm.preflight(self._deployment.period)

    def _require(self, readiness: Readiness, quietly: bool = False) -> Readiness:
        for check in readiness.checks:
            if check.status != "failed" and not quietly:
                note(f"{check.status:>7}  {check.name}: {check.detail}")
        if readiness.failure is not None:
            raise Phys2RealError(readiness.failure.detail)
        return readiness

    def _recovered(self, readiness: Readiness) -> Readiness:
        failure = readiness.failure
        if failure is None or failure.name != "reflex":
            return readiness
        if (ask(f"{failure.detail} Then type {RECOVERY_WORD} to clear it:") or "").lower() != RECOVERY_WORD:
            return readiness
        self._arm.recover()
        self._intervened("cleared the reflex")
        return self._preflight()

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
            answer = (ask("Did anyone touch the arm or the object in that trial? [y/N]") or "no").lower()
            if answer in ("y", "yes"):
                self._intervened(ask("How?") or "touched the arm or the object")
            if answer in ("y", "yes", "n", "no"):
                return

    def _attempt(self, trials: int) -> Trial:
        deployment, number = self._deployment, self.attempts + 1
        if not self.attempts:
            self._folder.create(deployment)
        self.attempts = number
        order = Push(
            self._folder, number, deployment.tracked_goal, deployment.seconds, deployment.period, deployment.correction
        )
        with LiveView(f"Trial {number} of {trials}", self._controller, order.goal) as view:
            self._last = trial = self._arm.push(order, self._controller, view.show)
        note(f"Trial {number}: {'success' if trial.success else 'failure'}, {trial.stop}. {trial.detail}".rstrip())
        if self._controller.method == "filter" and trial.com is not None:
            self._keep_belief(trial)
        if trial.stop in ("interrupted", "terminated"):
            raise KeyboardInterrupt
        return trial

    def _keep_belief(self, trial: Trial) -> None:
        controller = self._controller
        self._last = trial.model_copy(update={"prior_is_contradicted": controller.prior_is_contradicted})
        self._folder.write_trial(self._last)
        controller.save_belief(self._folder.belief(trial.number))
        if self._deployment.keep_learning:
            controller.prior = controller.belief

    def _intervened(self, how: str) -> None:
        if self._last is not None:
            self._last = self._last.model_copy(update={"interventions": (*self._last.interventions, how)})
            self._folder.write_trial(self._last)
