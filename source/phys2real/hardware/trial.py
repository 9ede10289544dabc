"""One trial, as the arm's process runs it. It trusts nothing of the policy, not even that it answers.

How far a trial has come through its goals. Poses are as tracked, and times count from the start of pushing.

Writing a trial's two logs as it runs: one of the approach, and one of the pushing.
"""

import math
from contextlib import suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection

import numpy as np

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.logs.writing import PushLogWriter
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import Pose, Tolerance, pose_error, within
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import Leg, plan_approach
from phys2real.hardware.arm import CLOCK_TOLERANCE, TICK, Hardware
from phys2real.hardware.control import ArmControl, TipCommand
from phys2real.hardware.guards import BlindPushGuard, Outline, SceneGuard, ScrapeGuard
from phys2real.hardware.messages import PolicyLink, PolicyReply, RunTrial, TrialStatus
from phys2real.hardware.records import TrialRecord
from phys2real.hardware.safety import STILL_TOLERANCE, SetPoint, Stop
from phys2real.task.scene import nearest_goal

SETTLE_SECONDS = 2.0
"""A goal is done with once the object has been within the tight tolerance for this long."""


class GoalProgress:
    """Each goal is pushed for until the object has settled there, or its time is up. Then the next one begins."""

    def __init__(self, request: RunTrial) -> None:
        self._request = request
        self._endings: list[tuple[Pose, Pose]] = []
        """For each goal that is done with: where the object was left, and that goal."""
        self._times_to_arrive: dict[int, float] = {}
        self.is_probing = request.probing_seconds > 0
        """While this is set, for `probing_seconds` at most, no goal is reached and none runs out of time."""
        self._probed_until = 0.0
        self._began = 0.0
        self._tight_since = math.inf

    @property
    def index(self) -> int:
        """Which of the goals is being pushed for."""
        return len(self._endings)

    @property
    def time_to_arrive(self) -> float | None:
        """Until first within the success tolerance, summed over the goals [s]; None if one of them never was."""
        times = self._times_to_arrive
        return round(sum(times.values()), 3) if len(times) == len(self._request.goals) else None

    def goal_for(self, pose: Pose | None) -> Pose:
        """The present goal. Where several yaws satisfy it, this has the one nearest that of `pose`."""
        request = self._request
        goal = request.goals[self.index]
        if pose is None or request.equal_yaws == 1:
            return goal
        true_goal, true_pose = np.array([request.corrected(goal), request.corrected(pose)])
        nearest = nearest_goal(true_goal, true_pose, np.array(request.equal_yaws), np.array(request.centroid))
        x, y, yaw = with_offset(nearest, request.correction).tolist()
        return x, y, math.remainder(yaw, math.tau)

    def follow(self, pose: Pose, now: float) -> None:
        """Take in a pose. Raises `Stop` once the last goal is done with."""
        request = self._request
        if self.is_probing and now < request.probing_seconds:
            self._probed_until = now
            return
        goal = self.goal_for(pose)
        if within(pose, goal, request.tolerances.success):
            self._times_to_arrive.setdefault(self.index, now - self._began)
        is_tight = within(pose, goal, request.tolerances.tight)
        self._tight_since = min(self._tight_since, now) if is_tight else math.inf
        has_settled = now - self._tight_since >= SETTLE_SECONDS - CLOCK_TOLERANCE
        if not has_settled and now - max(self._began, self._probed_until) < request.seconds - CLOCK_TOLERANCE:
            return
        if self.index == len(request.goals) - 1:
            raise Stop("settled" if has_settled else "time_limit", "")
        self._endings.append((pose, goal))
        self._began = now
        self._tight_since = math.inf

    def goals_met(self, end: Pose, tolerance: Tolerance) -> int:
        """At how many goals the object was left within `tolerance`, if it is now at `end`."""
        return sum(bool(within(*ending, tolerance)) for ending in (*self._endings, (end, self.goal_for(end))))


ROW_SECONDS = 0.02
"""The time between two rows, unless a new target or a stop calls for one sooner."""


class TrialLog:
    """Writes what `hardware` read at its last tick. Each log's `t` counts from the start of its phase."""

    def __init__(self, hardware: Hardware, request: RunTrial, progress: GoalProgress) -> None:
        self._progress = progress
        self._hardware = hardware
        self._request = request
        self._approach = PushLogWriter(request.folder.approach_log(request.number))
        self._pushing = PushLogWriter(request.folder.log(request.number))
        self._current = self._approach
        self._began = 0.0
        self._written_at = -math.inf
        self._step_columns: dict[str, float] = {}

    def begin_approach(self) -> None:
        """Count the approach's time from now."""
        self._began = self._hardware.state.time

    def begin_pushing(self) -> None:
        """Write into the push log from now on."""
        self._current = self._pushing
        self._began = self._hardware.state.time
        self._written_at = -math.inf

    def note_step(self, step: int, target: Point, latency: float, answer: PolicyReply) -> None:
        """Set the columns that change only when a target comes."""
        columns = {"step": step, "target_x": target[0], "target_y": target[1], "latency": latency}
        for name, belief in (("prior", answer.prior), ("ensemble", answer.ensemble), ("com", answer.com)):
            if belief is not None:
                columns[f"{name}_x"], columns[f"{name}_y"] = belief.mean
                columns[f"{name}_sigma_x"], columns[f"{name}_sigma_y"] = belief.sigma
        self._step_columns = columns

    def note_waiting(self, position: Array) -> None:
        """The rod has given up its target, and waits at this point (2,)."""
        if self._step_columns:
            self._step_columns["target_x"], self._step_columns["target_y"] = position.tolist()

    def write(self, command: Array, *, at_once: bool = False, stop: str = "") -> None:
        """Add a row if one is due, or `at_once`. `command` (3,) is where the rod's tip was last told to be."""
        state = self._hardware.state
        watch = self._hardware.watch
        is_due = state.time - self._written_at >= ROW_SECONDS - CLOCK_TOLERANCE
        if not (at_once or is_due):
            return
        row: dict[str, float | str] = {
            "t": round(state.time - self._began, 3),
            "episode": self._request.number,
            "force": math.hypot(*state.force),
            "pose_age": state.time - watch.seen_at,
            "stop": stop,
            **self._step_columns,
        }
        row["pusher_x"], row["pusher_y"], row["pusher_z"] = state.tip.tolist()
        row["force_x"], row["force_y"] = state.force[:2].tolist()
        row["command_x"], row["command_y"] = command[:2].tolist()
        row["goal_x"], row["goal_y"], row["goal_yaw"] = self._progress.goal_for(watch.pose)
        if watch.confidence is not None:
            row["confidence"] = watch.confidence
        is_fresh = state.time - watch.arrived_at <= self._hardware.cell.limits.pose_timeout
        if watch.pose is not None and watch.is_seen and is_fresh:
            row["object_x"], row["object_y"], row["object_yaw"] = watch.pose
        self._written_at = state.time
        try:
            self._current.write(row)
        except OSError as error:
            raise Stop("log_error", f"Cannot write the log ({error}). Free some disk space.") from None

    def close(self) -> None:
        """Close both files, even on a full disk."""
        for log in (self._approach, self._pushing):
            with suppress(OSError):
                log.close()


STATUS_SECONDS = 0.02
"""The policy's process is asked for a sign of life this often."""
FIRST_POSE_SECONDS = 0.5
"""Before control is taken, the tracker has this long to give a new pose."""
OBJECT_MARGIN = 0.03
"""How far the object's origin may be pushed beyond the workspace [m]."""
PLANNING_SECONDS = 5.0
"""After news of the scene or of the goal, the policy may plan for this long. The rod gets no new target meanwhile."""
_INTERVENTIONS = {"interrupted": ("pressed Ctrl-C",), "user_stop": ("pressed the stop button",)}


class TrialRunner:
    """Takes control of the arm, approaches, pushes, and halts. Every way out of a trial is a `Stop`.

    `pipe` leads to the policy's process. `signals` is filled, by their handler, with those that this process receives.
    """

    def __init__(self, hardware: Hardware, request: RunTrial, pipe: Connection, signals: list[int]) -> None:
        self._hardware = hardware
        self._request = request
        self._control = ArmControl(hardware, signals)
        self._link = PolicyLink[TrialStatus](pipe, hardware.cell.limits.policy_timeout, hardware.policy_wait)
        self._start: Pose | None = None
        self._pushing_began: float | None = None
        self._progress = GoalProgress(request)
        self._scene = SceneGuard(hardware)
        self._told_obstacles = hardware.cell.obstacles
        self._told_shape = hardware.seen_shape
        self._told_goal = 0
        self._outline = Outline(hardware.solid.outline)
        self._blind_push = BlindPushGuard(hardware.cell)
        self._scrape = ScrapeGuard(hardware.cell, hardware.obj)
        self._belief: Belief | None = None
        self._latencies: list[float] = []

    def run(self) -> TrialRecord:
        """Run the trial, and return its record, which is written before the arm moves and again after."""
        request = self._request
        started = datetime.now(UTC).isoformat(timespec="seconds")
        trial = TrialRecord(number=request.number, started=started, true_com=request.true_com, **self._scene.record())
        request.folder.write_trial(trial)
        with request.folder.reserving_space():
            self._log = TrialLog(self._hardware, request, self._progress)
            trial = trial.model_copy(update=self._run_until_stopped())
        with suppress(OSError):  # the operator must hear of the outcome even so
            request.folder.write_trial(trial)
        return trial

    def _run_until_stopped(self) -> dict[str, object]:
        try:
            self._start = self._check_ready()
            self._control.take()
            self._approach(self._start)
            self._push()
        except Stop as raised:
            stop = raised
        except BaseException:
            self._halt(Stop("unfinished", ""))
            raise
        duration = self._pushing_time
        return self._outcome(self._halt(stop), duration)

    @property
    def _pushing_time(self) -> float:
        if self._pushing_began is None:
            return 0.0
        return round(self._hardware.state.time - self._pushing_began, 3)

    @property
    def _tip_height(self) -> float:
        """Above the table [m]."""
        tip = self._hardware.state.tip
        return float(tip[2]) - self._hardware.table.height_at(tip)

    def _check_ready(self) -> Pose:
        """Make the last checks before the arm moves, and return the object's pose."""
        hardware = self._hardware
        hardware.tick()
        began = hardware.state.time
        for _ in range(round(FIRST_POSE_SECONDS / TICK)):
            if hardware.watch.arrived_at >= began - STATUS_SECONDS:
                break
            hardware.tick()
        self._control.check_signals_and_fault()
        return hardware.watch.check(hardware.state.time)

    def _approach(self, tracked_start: Pose) -> None:
        """Take the rod to beside the object. If something changes on the table, wait, and plan the way again."""
        hardware = self._hardware
        self._log.begin_approach()
        start = self._request.corrected(tracked_start)  # or a large offset would land the rod on the object
        while True:
            here = self._control.command or TipCommand(hardware.state.tip, hardware.state.rotation)
            while self._scene.must_wait:
                _, pose = self._approach_tick(tracked_start)
                self._control.send(*here, velocity=np.zeros(3))
                self._log.write(here.tip)
                self._ask("waiting", pose, wants_target=False)
            try:
                legs = plan_approach(hardware.cell, hardware.table, hardware.solid, start, *here)
            except InputError as error:
                raise Stop("no_route", str(error)) from None
            if all(self._follow_leg(leg, tracked_start) for leg in legs):
                return

    def _follow_leg(self, leg: Leg, tracked_start: Pose) -> bool:
        """Move along a leg of the approach. Return whether its end was reached, with no change on the table."""
        elapsed = 0.0
        while elapsed < leg.seconds:
            seconds, pose = self._approach_tick(tracked_start)
            if self._scene.must_wait:
                return False
            elapsed += seconds
            tip, rotation = leg.at(elapsed)
            next_tip, _ = leg.at(elapsed + TICK)
            self._control.send(tip, rotation, velocity=(next_tip - tip) / TICK)
            self._log.write(tip)
            self._ask(leg.name, pose, wants_target=False)
        return True

    def _approach_tick(self, tracked_start: Pose) -> tuple[float, Pose]:
        seconds, pose = self._tick()
        if not within(pose, tracked_start, STILL_TOLERANCE):
            raise Stop("object_moved", "The object moved before the rod was down. Keep hands out of the cell.")
        self._scrape.weigh(self._tip_height, self._hardware.state.force[2])
        self._link.receive(self._hardware.state.time)
        return seconds, pose

    def _push(self) -> None:
        request = self._request
        cell = self._hardware.cell
        table = self._hardware.table
        assert self._control.command is not None
        set_point = SetPoint(self._control.command.tip[:2], cell.workspace, cell.limits, self._scene.fence)
        self._pushing_began = self._hardware.state.time
        self._log.begin_pushing()
        next_step_at = 0.0
        while True:
            seconds, pose = self._tick()
            now = self._pushing_time
            has_new_target = self._follow_policy(set_point)
            must_wait = self._scene.must_wait
            if must_wait:
                set_point.brake()
                self._log.note_waiting(set_point.position)
            set_point.fence = self._scene.fence

            self._progress.follow(pose, now)
            x, y, _ = pose
            if not cell.workspace.contains(x, y, OBJECT_MARGIN):
                raise Stop("object_outside", "The object was pushed out of the workspace. Start it nearer the middle.")
            self._check_contacts(request.corrected(pose), seconds)
            self._scene.check_push(request.corrected(pose), self._belief, set_point.position)

            set_point.advance(seconds)
            tip = np.append(set_point.position, table.height_at(set_point.position) + cell.clearance)
            self._control.send(tip, UPRIGHT, velocity=np.append(set_point.velocity, set_point.velocity @ table.slope))
            self._log.write(tip, at_once=has_new_target)

            is_step_due = now >= next_step_at - CLOCK_TOLERANCE and not must_wait
            if self._ask("waiting" if must_wait else "pushing", pose, wants_target=is_step_due):
                next_step_at = max(next_step_at + request.period, now + request.period / 2)

    def _tick(self) -> tuple[float, Pose]:
        """Wait a tick and check all that can be checked. Return the seconds to advance the command by, and the pose."""
        seconds = self._control.tick()
        self._scene.update(seconds)
        return seconds, self._hardware.watch.check(self._hardware.state.time)

    def _check_contacts(self, pose: Pose, seconds: float) -> None:
        state = self._hardware.state
        rod = state.tip[:2]
        distance = self._outline.distance(pose, rod)
        self._blind_push.check(pose, rod, distance)
        self._scrape.check(self._tip_height, state.force[2], distance, seconds)

    def _ask(self, phase: str, pose: Pose, wants_target: bool) -> bool:
        """Send the policy a status if one is due and the last has been answered. Return whether it asks for a target.

        One that brings news asks for none, since the pose would be old by the time that the policy has planned.
        """
        hardware = self._hardware
        state = hardware.state
        is_due = wants_target or state.time - self._link.asked_at >= STATUS_SECONDS - CLOCK_TOLERANCE
        if self._link.question is not None or not is_due:
            return False
        cell = hardware.cell
        goal_index = self._progress.index
        shape = None if hardware.seen_shape is self._told_shape else hardware.seen_shape
        obstacles = None if cell.obstacles == self._told_obstacles else cell.obstacles
        has_news = shape is not None or obstacles is not None or goal_index != self._told_goal
        must_plan = has_news and bool(cell.obstacles or cell.table)
        self._told_shape, self._told_obstacles, self._told_goal = hardware.seen_shape, cell.obstacles, goal_index
        if shape is not None:
            self._outline = Outline(shape.outline)
        x, y, _ = state.tip.tolist()
        status = TrialStatus(
            phase=phase,
            time=self._pushing_time,
            pose=pose,
            rod=(x, y),
            force=math.hypot(*state.force),
            wants_target=wants_target and not must_plan,
            goal_index=goal_index,
            goal=self._progress.goal_for(pose),
            shape=shape,
            height=self._tip_height,
            obstacles=obstacles,
        )
        self._link.ask(status, state.time, extra_seconds=PLANNING_SECONDS * must_plan)
        return status.wants_target

    def _follow_policy(self, set_point: SetPoint) -> bool:
        """Aim at the policy's next target if it has come. Return whether it has."""
        now = self._hardware.state.time
        exchange = self._link.receive(now)
        if exchange is None:
            return False
        question, answer = exchange
        if not question.wants_target:
            return False
        target = answer.target or (math.nan, math.nan)
        set_point.aim(target, np.array(question.rod), self._request.period)
        latency = round(now - self._link.asked_at, 3)
        self._log.note_step(len(self._latencies), target, latency, answer)
        self._latencies.append(latency)
        self._belief = answer.com
        self._progress.is_probing &= answer.is_probing
        return True

    def _halt(self, stop: Stop) -> Stop:
        """`ArmControl.halt`, which the log follows to its end."""
        try:
            return self._control.halt(
                stop, lambda tip, is_first: self._log.write(tip, at_once=is_first, stop=stop.reason)
            )
        finally:
            self._log.close()

    def _outcome(self, stop: Stop, duration: float) -> dict[str, object]:
        """The fields of the `TrialRecord` that are known once the arm is at rest."""
        goals = len(self._request.goals)
        tolerances = self._request.tolerances
        end = self._hardware.watch.pose
        outcome: dict[str, object] = {
            "stop": stop.reason,
            "detail": stop.detail,
            "time": self._progress.time_to_arrive,
            "duration": duration,
            "arm_clock": self._pushing_began,
            "start": self._start,
            "end": end,
            "com": self._belief,
            "latency": max(self._latencies, default=None),
            "scraped": round(self._scrape.seconds, 3),
            "interventions": _INTERVENTIONS.get(stop.reason, ()),
            **self._scene.record(),
        }
        if end is not None:
            distance, angle = pose_error(end, self._progress.goal_for(end))
            ran_its_course = stop.reason in ("settled", "time_limit")
            outcome["position_error"] = float(distance)
            outcome["yaw_error"] = float(angle)
            outcome["goals_met"] = self._progress.goals_met(end, tolerances.success)
            outcome["success"] = ran_its_course and outcome["goals_met"] == goals
            outcome["tight"] = ran_its_course and self._progress.goals_met(end, tolerances.tight) == goals
        return outcome
