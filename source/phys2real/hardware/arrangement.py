"""One call of `Robot.arrange`: each move of a `Sequencer` becomes one trial of the safety loop.

Between two moves the pusher lifts, and the table is looked at again. A safety stop ends the arrangement, unless it only
says that the table is not as the plan took it to be. The plan is then made anew, once a real arm is armed again.
"""

import time
from collections.abc import Mapping
from datetime import UTC, datetime

import numpy as np
import shapely

from phys2real.control.arranging.move import Move
from phys2real.control.arranging.sequencer import Sequencer
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.stops import Stop, stop_condition
from phys2real.core.terminal import note
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import Pose, pose_error
from phys2real.hardware.arming import NotArmedError
from phys2real.hardware.connection_plan import in_cell
from phys2real.hardware.inventory import KnownObjects
from phys2real.hardware.lookout import Lookout
from phys2real.hardware.messages import Readiness
from phys2real.hardware.records import Arrangement, ObjectOutcome, TrialRecord
from phys2real.hardware.report import PURPOSES
from phys2real.hardware.session import FAILURES, NotReadyError, TrialSession, require_ready
from phys2real.hardware.simulated_cell.table_truth import TableTruth
from phys2real.objects.outline import corners_of
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import Goal, Region, footprint_at, is_goal_met, nearest_goal_poses
from phys2real.task.scene import equal_yaws, is_position_alone
from phys2real.task.surroundings import MAX_OBSTACLE_CORNERS, Obstacle

REPLANNED_STOPS = frozenset({"no_route", "untracked", "object_moved", "other_moved", "other_missing"})
"""After these stops the table is looked at again, and the arrangement goes on."""
MAX_REPLANNED_STOPS = 4
"""An arrangement goes on after at most this many of them."""
LAST_LOOKS = 3
"""The arm moves aside for a last look at most this often."""
LEARNED_YAW_SHARE = 0.7
"""A learned shape's yaw is tracked only to about 0.03 rad, so it is pushed to this share of the tight tolerance."""


class ArrangementRunner:
    """Takes objects to their goals. It plans when it is made, and raises `InputError` if there is no plan.

    Args:
        session: Runs the trials.
        inventory: Gives each object's run and prior.
        lookout: Looks at the table between the moves.
        goals: The goal of each object that has one, by name.
        view: A look at the table, with all those objects in it.
        truth: In the simulated cell, it scores the outcome.
    """

    def __init__(
        self,
        session: TrialSession,
        inventory: KnownObjects,
        lookout: Lookout,
        goals: Mapping[str, Goal],
        view: Readiness,
        truth: TableTruth | None,
    ) -> None:
        self._session = session
        self._inventory = inventory
        self._lookout = lookout
        self._goals = goals
        self._view = view
        self._truth = truth
        self._poses: dict[str, Pose] = dict(view.poses)
        """Where each object was last seen."""
        self._moves: list[TrialRecord] = []
        self._stops = 0
        self._gone: list[str] = []
        """The objects that the last look has missed."""
        self._stuck: Stop | None = None
        """Why no plan is left. That is no safety stop, so the objects' poses still decide the outcome."""
        for name, goal in goals.items():
            _require_in_view(name, goal, view)
        movable = [name for name in view.poses if not inventory.models[name].refusal]
        self._shapes = {name: view.shapes.get(name) for name in movable}
        priors = {name: inventory.models[name].prior for name in movable}
        distance, angle = session.deployment.tolerances.tight
        tolerance = distance, (LEARNED_YAW_SHARE if view.shapes else 1.0) * angle
        runs = {name: self._run_of(name) for name in movable}
        self._sequencer = Sequencer(runs, priors, session.deployment.method, tolerance)
        self._sequencer.reset(goals)
        self.move = self._next_move()
        """The move that comes next, or None if every object is where it should be."""

    def run(self, number: int) -> Arrangement:
        """Carry out the moves on the armed arm. The record, which gets this number, is written whatever ends them.

        Raises:
            Phys2RealError: An object was taken away, or the arm's driver, the log or the method failed.
        """
        started = datetime.now(UTC).isoformat(timespec="seconds")
        starts = {name: _outcome_at_start(pose, self._goals.get(name)) for name, pose in self._poses.items()}
        self._record = Arrangement(number=number, started=started, objects=starts)
        self._inventory.open_folder()
        self._session.folder.write_arrangement(self._record)
        if self._truth is not None:
            self._truth.begin(self._poses, self._inventory.learned)
        if self._session.spectator is not None:
            self._session.spectator.begin_arrangement(self._record, self._sequencer.runs)
        self._began = self._clock()
        try:
            self._carry_out()
        except Stop as stop:
            arrangement = self._conclude(stop)
        except NotReadyError as error:
            arrangement = self._conclude(error.stop)
        except BaseException as error:
            for trial in self._recorded_moves()[len(self._moves) :]:  # the move that the exception has cut short
                self._note_move(trial)
            self._conclude(self._stop_for(error))
            raise
        if arrangement.stop in FAILURES:
            raise Phys2RealError(arrangement.detail)
        note(str(arrangement))
        for name, belief in self._sequencer.beliefs.items():
            self._inventory.remember(name, belief)
        self._inventory.refine({move.pushed for move in self._moves if move.pushed})
        return arrangement

    def _carry_out(self) -> None:
        """Make moves until a `Stop` is raised, which is "settled" if none is left.

        The last look is made with the arm aside. If that shows an object to be off its goal after all, the moves go on.
        """
        for _ in range(LAST_LOOKS):
            ending = self._make_moves()
            if self._lookout.is_aside or not self._session.is_armed:
                break
            self._see(self._lookout.look())
            if ending.reason == "settled":
                ending = self._plan_next() or ending
            if ending.reason != "settled":
                break
        raise ending

    def _make_moves(self) -> Stop:
        """Make moves while there is a plan and time for it, and return why that has ended. Safety stops are raised."""
        while self.move is not None:
            if self._seconds_left <= 0:
                return Stop("time_limit", "Give it more seconds, or the objects more room.")
            stop = self._make(self.move) or self._lookout.withdraw(aside=False)
            if stop is None:
                self._look_between_moves()
            else:
                self._stops += 1
                self._look_after(stop, goes_on=stop.reason in REPLANNED_STOPS and self._stops <= MAX_REPLANNED_STOPS)
            if stuck := self._plan_next(was_interrupted=stop is not None and stop.reason != "no_route"):
                return stuck
        return Stop("settled", "")

    def _plan_next(self, was_interrupted: bool = False) -> Stop | None:
        """Choose the next `move`, or return the stop that says why there is no plan."""
        try:
            self.move = self._next_move(was_interrupted)
        except InputError as error:
            self._stuck = Stop("no_route", str(error))
        return self._stuck

    def _make(self, move: Move) -> Stop | None:
        """Run one move as a trial. Return the stop that refused it or cut it short, if any."""
        session, period = self._session, self._session.deployment.period
        absent = tuple(self._view.missing)
        try:
            require_ready(
                session.arm.preflight(period, move.name, landing=move.landing, looks_again=False, absent=absent)
            )
        except NotReadyError as error:
            if error.stop.reason != "no_route":
                session.disarm()
            return error.stop
        goal = session.deployment.as_tracked(move.goal)
        known = {"arrangement": self._record.number, "pushed": move.name, "purpose": move.purpose, "goal": goal}
        shape = self._view.shapes.get(move.name)
        request = session.request(
            move.controller,
            goals=(goal,),
            seconds=min(move.seconds, self._seconds_left),
            pushed=move.name,
            landing=move.landing,
            may_touch=move.may_touch,
            settle_seconds=move.seconds,  # the move itself says when it has done its work
            true_com=None if self._truth is None else self._truth.com(move.name),
            record=TrialRecord(number=0, started="", outline=shape and shape.outline, **known),
        )
        self._lookout.is_aside = False
        title = f"Trial {request.number} ({move.name}, {PURPOSES[move.purpose]})"
        trial = session.attempt(request, move.controller, title, move)
        if self._truth is not None:
            session.amend(true_end=self._truth.poses().get(move.name))
        self._note_move(trial)
        return None if stop_condition(trial.stop).kind == "completed" else Stop(trial.stop, trial.detail)

    def _note_move(self, trial: TrialRecord) -> None:
        """Take the objects' poses from a move that has ended. One that is unfinished leaves its object's unknown."""
        assert trial.pushed is not None
        self._moves.append(trial)
        self._poses |= trial.others
        if trial.end is not None:
            self._poses[trial.pushed] = trial.end
        elif trial.stop == "unfinished":
            self._poses.pop(trial.pushed, None)

    def _look_between_moves(self) -> None:
        view = self._lookout.look(aside=False)
        if view.hidden or self._poses.keys() - view.poses.keys():
            view = self._lookout.look()
        self._see(view)
        if not self._session.is_armed:  # a check has a new warning
            self._rearm(Stop("no_route", "The arm was not armed again after a warning."))

    def _look_after(self, stop: Stop, goes_on: bool) -> None:
        """See what the stop has left on the table. Unless the arrangement `goes_on`, raise the stop."""
        if stop_condition(stop.reason).kind == "guard" and stop.reason not in FAILURES:
            view = self._session.arm.look()
            if view.failure is None and not goes_on:
                self._see(view)
            elif view.failure is not None:
                raise stop
        if not goes_on:
            raise stop
        if not self._session.is_armed:
            self._see(view)  # the operator is not asked to arm in vain
        self._rearm(stop)

    def _rearm(self, otherwise: Stop) -> None:
        try:
            self._see(self._lookout.look_armed())
        except NotArmedError:
            raise otherwise from None

    def _see(self, view: Readiness) -> None:
        """Take a new look as the state of the table. Raises `Phys2RealError` if an object has gone."""
        self._gone = [name for name in self._poses if name not in view.poses]
        self._view, self._poses = view, dict(view.poses)
        if self._gone:
            self._session.disarm()
            raise Phys2RealError(
                f"{self._gone[0]} was taken away or lost during the arrangement, so the arm has stopped. "
                f"{view.missing.get(self._gone[0], '')}".rstrip()
            )

    def _next_move(self, was_interrupted: bool = False) -> Move | None:
        view, sequencer = self._view, self._sequencer
        assert view.cell is not None and view.tip is not None
        for name, shape in self._shapes.items():
            if view.shapes.get(name) != shape:
                self._shapes[name] = view.shapes.get(name)
                sequencer.set_run(name, self._run_of(name))
        fixed = [self._as_obstacle(name) for name in view.poses if name not in sequencer.runs]
        sequencer.set_table(view.cell.table)
        sequencer.set_obstacles((*view.cell.obstacles, *fixed))
        return sequencer.next_move({name: view.poses[name] for name in sequencer.runs}, view.tip[:2], was_interrupted)

    def _run_of(self, name: str) -> ConfiguredRun:
        assert self._view.cell is not None
        return in_cell(self._inventory.run_of(name, self._view), self._view.cell)

    def _as_obstacle(self, name: str) -> Obstacle:
        """An object that cannot be pushed, or that has appeared since the arrangement began."""
        obj = self._inventory.run_of(name, self._view).obj
        footprint = footprint_at(obj, self._corrected(self._view.poses[name]))
        return Obstacle(polygon=corners_of(footprint, MAX_OBSTACLE_CORNERS), height=obj.height)

    @property
    def _seconds_left(self) -> float:
        """The time left for pushing. Each goal adds the limit, as does each object that is parked or put back."""
        busy = {(name, "goal") for name in self._goals} | {(move.pushed, move.purpose) for move in self._moves}
        return round(self._session.deployment.seconds * len(busy) - sum(move.duration for move in self._moves), 2)

    def _stop_for(self, error: BaseException) -> Stop:
        """What the record says of an exception that ended the arrangement."""
        if isinstance(error, Exception | SystemExit) and not isinstance(error, Phys2RealError):
            return Stop("policy_dead", f"The script raised {error!r:.300}.")
        moves = self._recorded_moves()
        if self._gone:
            return Stop("other_missing" if moves and moves[-1].pushed not in self._gone else "untracked", str(error))
        if moves and stop_condition(moves[-1].stop).kind != "completed":
            return Stop(moves[-1].stop, str(error) or moves[-1].detail)
        return Stop("interrupted", "") if isinstance(error, KeyboardInterrupt) else Stop("unfinished", str(error))

    def _recorded_moves(self) -> tuple[TrialRecord, ...]:
        return tuple(trial for trial in self._session.trials() if trial.arrangement == self._record.number)

    def _conclude(self, stop: Stop) -> Arrangement:
        """Score the table as it is, and write the record."""
        truth = self._truth if self._truth is not None and stop.reason != "unfinished" else None
        true_poses = {} if truth is None else truth.poses()
        mishap = "" if truth is None else truth.mishap()
        outcomes, are_tight = {}, []
        for name, outcome in self._record.objects.items():
            end, goal = self._poses.get(name), self._goals.get(name)
            update: dict[str, object] = {"end": end, "true_end": true_poses.get(name)}
            judged = true_poses.get(name) if truth is not None else end and self._corrected(end)
            if goal is not None and judged is None:
                update["at_goal"] = False
            elif goal is not None and judged is not None:
                run = self._sequencer.runs[name]
                tolerances, goal_yaw = run.settings.tolerances, run.settings.goal_yaw
                update["at_goal"] = is_goal_met(run.obj, judged, goal, tolerances.success, goal_yaw)
                are_tight.append(is_goal_met(run.obj, judged, goal, tolerances.tight, goal_yaw))
                update |= _errors(run, judged, goal)
            outcomes[name] = outcome.model_copy(update=update)
        is_completed = stop_condition(stop.reason).kind == "completed" or stop is self._stuck
        success = is_completed and not mishap and all(outcomes[name].at_goal for name in self._goals)
        arrangement = self._record.model_copy(
            update={
                "success": success,
                "tight": success and all(are_tight),
                "stop": stop.reason,
                "detail": "" if success else f"{stop.detail} {mishap}".strip(),
                "seconds": round(self._clock() - self._began, 3),
                "objects": outcomes,
                "moves": self._recorded_moves(),
            }
        )
        self._session.folder.write_arrangement(arrangement)
        if self._session.spectator is not None:
            self._session.spectator.end_arrangement(arrangement)
        return arrangement

    def _corrected(self, tracked: Pose) -> Pose:
        x, y, yaw = without_offset(np.array(tracked), self._session.deployment.correction).tolist()
        return x, y, yaw

    def _clock(self) -> float:
        return time.monotonic() if self._truth is None else self._truth.clock()


def _outcome_at_start(pose: Pose, goal: Goal | None) -> ObjectOutcome:
    if isinstance(goal, Region):
        return ObjectOutcome(start=pose, region=goal.corners)
    return ObjectOutcome(start=pose, goal=goal)


def _errors(run: ConfiguredRun, pose: Pose, goal: Goal) -> dict[str, float]:
    """An object's errors from its goal, as fields of an `ObjectOutcome`. Only what the goal fixes has one."""
    if isinstance(goal, Region):
        return {}
    yaws = equal_yaws(run.obj, run.settings.goal_yaw if len(goal) == 3 else "free")
    distance, angle = pose_error(pose, nearest_goal_poses(run.obj, np.array(pose), goal, run.settings.goal_yaw))
    return {"position_error": float(distance)} | ({"yaw_error": float(angle)} if not is_position_alone(yaws) else {})


def _require_in_view(name: str, goal: Goal, view: Readiness) -> None:
    """Refuse a goal outside the cell's workspace, which a depth camera narrows to what it sees."""
    assert view.cell is not None
    workspace = view.cell.workspace
    place = goal.polygon if isinstance(goal, Region) else shapely.Point(goal[:2])
    if not workspace.region.intersects(place):
        raise InputError(f"The goal of {name} is unreachable in this cell. Choose one {workspace.describe()}.")
