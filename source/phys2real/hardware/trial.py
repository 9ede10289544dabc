"""One trial, as the arm's process runs it: the 200 Hz safety loop, its progress through the goals, and its logs.

The loop trusts nothing that the policy's process sends, and does not even rely on an answer.
"""

import math
from contextlib import suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection

import numpy as np

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.logs.writing import PushLogWriter
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import Pose, Tolerance, pose_error, within
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import Leg, plan_approach
from phys2real.hardware.arm import CLOCK_TOLERANCE, TICK, ArmControl, TipCommand
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.guards import Guard, OutlineDistance, SceneMonitor, Tick, trial_guards
from phys2real.hardware.messages import PolicyLink, PolicyReply, RunTrial, TrialStatus
from phys2real.hardware.records import TrialRecord
from phys2real.hardware.safety import SetPoint
from phys2real.task.scene import nearest_goal

STATUS_SECONDS = 0.02
"""The policy's process must answer a status this often, to show that it is alive [s]."""
FIRST_POSE_SECONDS = 0.5
"""Before control is taken, the tracker has this long to give a new pose [s]."""
PLANNING_SECONDS = 5.0
"""After the scene or the goal changes, the policy may plan for this long. The pusher gets no target meanwhile [s]."""
SETTLE_SECONDS = 2.0
"""A goal is finished once the object has been within the tight tolerance for this long [s]."""
ROW_SECONDS = 0.02
"""The time between two rows of a log, unless a new target or a stop calls for one sooner [s]."""


class TrialRunner:
    """Takes control of the arm, approaches the object, pushes it, and halts. Every trial ends with a `Stop`.

    Args:
        server: The arm and the tracker.
        request: The trial's goals, limits and folder.
        pipe: The connection to the policy's process.
        signals: A list to which this process's signal handler appends each stop signal that it receives.
    """

    def __init__(self, server: ArmServer, request: RunTrial, pipe: Connection, signals: list[int]) -> None:
        self._server = server
        self._request = request
        self._control = ArmControl(server, signals)
        self._link = PolicyLink[TrialStatus](pipe, server.cell.limits.policy_timeout, server.policy_wait)
        self._progress = GoalProgress(request)
        self._scene = SceneMonitor(server.cell)
        self._guards: list[Guard] = []
        self._outline = OutlineDistance(server.obj.outline)
        self._start: Pose | None = None
        self._pushing_began: float | None = None
        self._belief: Belief | None = None
        self._latencies: list[float] = []
        # What the policy's process was last told:
        self._sent_obstacles = server.cell.obstacles
        self._sent_shape = server.seen_shape
        self._sent_goal = 0

    def run(self) -> TrialRecord:
        """Run the trial and return its record, which is written before the arm moves and again afterwards."""
        request = self._request
        started = datetime.now(UTC).isoformat(timespec="seconds")
        trial = TrialRecord(number=request.number, started=started, true_com=request.true_com, **self._scene.record())
        request.folder.write_trial(trial)
        with request.folder.reserving_space():
            self._log = TrialLog(self._server, request, self._progress)
            trial = trial.model_copy(update=self._run_until_stopped())
        with suppress(OSError):  # the operator must hear of the outcome even so
            request.folder.write_trial(trial)
        return trial

    def _run_until_stopped(self) -> dict[str, object]:
        try:
            self._start = self._check_ready()
            self._guards = trial_guards(self._server.cell, self._server.obj, self._start)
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

    def _check_ready(self) -> Pose:
        """Make the last checks before the arm moves, and return the object's tracked pose."""
        server = self._server
        server.tick()
        began = server.state.time
        for _ in range(round(FIRST_POSE_SECONDS / TICK)):
            if server.poses.arrived_at >= began - STATUS_SECONDS:
                break
            server.tick()
        self._control.check_signals_and_fault()
        return server.poses.check(server.state.time)

    def _approach(self, tracked_start: Pose) -> None:
        """Move the pusher to beside the object. If something changes on the table, wait and plan again."""
        server = self._server
        self._log.begin_approach()
        start = self._request.corrected(tracked_start)  # or a large offset would land the pusher on the object
        while True:
            here = self._last_command
            while server.disturbance is not None:
                tick = self._approach_tick()
                self._control.send(*here, velocity=np.zeros(3))
                self._log.write(here.tip)
                self._send_status("waiting", tick.tracked_pose, wants_target=False)
            try:
                legs = plan_approach(server.cell, server.table_plane, server.obj, start, *here)
            except InputError as error:
                raise Stop("no_route", str(error)) from None
            if all(self._follow_leg(leg) for leg in legs):
                return

    def _follow_leg(self, leg: Leg) -> bool:
        """Move along one leg of the approach. Return False if a change on the table interrupted it."""
        elapsed = 0.0
        while elapsed < leg.seconds:
            tick = self._approach_tick()
            if self._scene.must_wait:
                return False
            elapsed += tick.seconds
            tip, rotation, velocity = leg.command_at(elapsed)
            self._control.send(tip, rotation, velocity)
            self._log.write(tip)
            self._send_status(leg.name, tick.tracked_pose, wants_target=False)
        return True

    def _approach_tick(self) -> Tick:
        seconds, pose = self._read_sensors()
        tick = self._describe_tick(seconds, pose, self._last_command.tip[:2])
        for guard in self._guards:
            guard.check_approach(tick)
        self._link.receive(self._server.state.time)
        return tick

    def _push(self) -> None:
        request = self._request
        cell = self._server.cell
        table = self._server.table_plane
        set_point = SetPoint(self._last_command.tip[:2], cell.workspace, cell.limits)
        self._pushing_began = self._server.state.time
        self._log.begin_pushing()
        next_step_at = 0.0
        while True:
            seconds, pose = self._read_sensors()
            now = self._pushing_time
            has_new_target = self._follow_policy(set_point)
            must_wait = self._scene.must_wait
            if must_wait:
                set_point.brake()
                self._log.note_waiting(set_point.position)
            set_point.keep_out = self._scene.keep_out

            self._progress.update(pose, now)
            tick = self._describe_tick(seconds, pose, set_point.position)
            for guard in self._guards:
                guard.check_push(tick)

            set_point.advance(seconds)
            tip = np.append(set_point.position, table.height_at(set_point.position) + cell.clearance)
            self._control.send(tip, UPRIGHT, velocity=np.append(set_point.velocity, set_point.velocity @ table.slope))
            self._log.write(tip, at_once=has_new_target)

            is_step_due = now >= next_step_at - CLOCK_TOLERANCE and not must_wait
            if self._send_status("waiting" if must_wait else "pushing", pose, wants_target=is_step_due):
                next_step_at = max(next_step_at + request.period, now + request.period / 2)

    def _read_sensors(self) -> tuple[float, Pose]:
        """Wait one tick, and check the arm, the scene and the tracker. Return the tick's length [s] and the pose."""
        server = self._server
        seconds = self._control.tick()
        try:
            server.update_cell()
            self._scene.update(server.cell, server.disturbance, seconds)
        except InputError as error:
            raise Stop("no_route", str(error)) from None
        return seconds, server.poses.check(server.state.time)

    def _describe_tick(self, seconds: float, tracked_pose: Pose, command: Array) -> Tick:
        state = self._server.state
        return Tick(
            seconds=seconds,
            tip=state.tip,
            tip_height=self._server.tip_height,
            force=state.force,
            command=command,
            tracked_pose=tracked_pose,
            pose=self._request.corrected(tracked_pose),
            obj=self._server.obj,
            outline=self._outline,
            belief=self._belief,
            scene=self._scene,
        )

    @property
    def _last_command(self) -> TipCommand:
        """Before the first command, this is the measured pose."""
        state = self._server.state
        return self._control.command or TipCommand(state.tip, state.rotation)

    @property
    def _pushing_time(self) -> float:
        if self._pushing_began is None:
            return 0.0
        return round(self._server.state.time - self._pushing_began, 3)

    def _send_status(self, phase: str, pose: Pose, wants_target: bool) -> bool:
        """Send the policy a status, if one is due and the last was answered. Return whether it asks for a target.

        A status that makes the policy plan asks for no target, since its pose would be old by the time of the answer.
        """
        server = self._server
        state = server.state
        is_due = wants_target or state.time - self._link.asked_at >= STATUS_SECONDS - CLOCK_TOLERANCE
        if self._link.question is not None or not is_due:
            return False
        cell = server.cell
        goal_index = self._progress.index
        shape = None if server.seen_shape is self._sent_shape else server.seen_shape
        obstacles = None if cell.obstacles == self._sent_obstacles else cell.obstacles
        has_changed = shape is not None or obstacles is not None or goal_index != self._sent_goal
        must_plan = has_changed and bool(cell.obstacles or cell.table)
        self._sent_shape, self._sent_obstacles, self._sent_goal = server.seen_shape, cell.obstacles, goal_index
        if shape is not None:
            self._outline = OutlineDistance(shape.outline)
        x, y, _ = state.tip.tolist()
        status = TrialStatus(
            phase=phase,
            time=self._pushing_time,
            pose=pose,
            pusher_xy=(x, y),
            force=math.hypot(*state.force),
            wants_target=wants_target and not must_plan,
            goal_index=goal_index,
            goal=self._progress.goal_for(pose),
            shape=shape,
            height=server.tip_height,
            obstacles=obstacles,
        )
        self._link.ask(status, state.time, extra_seconds=PLANNING_SECONDS * must_plan)
        return status.wants_target

    def _follow_policy(self, set_point: SetPoint) -> bool:
        """Aim at the policy's next target if it has come. Return whether it has."""
        now = self._server.state.time
        exchange = self._link.receive(now)
        if exchange is None:
            return False
        status, reply = exchange
        if not status.wants_target:
            return False
        target = reply.target or (math.nan, math.nan)
        set_point.aim(target, np.array(status.pusher_xy), self._request.period)
        latency = round(now - self._link.asked_at, 3)
        self._log.note_step(len(self._latencies), target, latency, reply)
        self._latencies.append(latency)
        self._belief = reply.com
        self._progress.is_probing &= reply.is_probing
        return True

    def _halt(self, stop: Stop) -> Stop:
        """Halt the arm, and keep logging until it is at rest."""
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
        end = self._server.poses.pose
        intervention = stop.condition.intervention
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
            "scraped": 0.0,
            "interventions": (intervention,) if intervention else (),
            **self._scene.record(),
        }
        for guard in self._guards:
            outcome |= guard.record()
        if end is not None:
            distance, angle = pose_error(end, self._progress.goal_for(end))
            is_completed = stop.condition.kind == "completed"
            outcome["position_error"] = float(distance)
            outcome["yaw_error"] = float(angle)
            outcome["goals_met"] = self._progress.goals_met(end, tolerances.success)
            outcome["success"] = is_completed and outcome["goals_met"] == goals
            outcome["tight"] = is_completed and self._progress.goals_met(end, tolerances.tight) == goals
        return outcome


class GoalProgress:
    """Steps through a trial's goals. Each lasts until the object has settled there, or until its time is up.

    Poses are as the tracker reports them, and times count from the start of pushing [s].
    """

    def __init__(self, request: RunTrial) -> None:
        self._request = request
        self._endings: list[tuple[Pose, Pose]] = []
        """For each finished goal: where the object was left, and that goal."""
        self._times_to_arrive: dict[int, float] = {}
        self.is_probing = request.probing_seconds > 0
        """While this is set, for `probing_seconds` at most, no goal is reached and none runs out of time."""
        self._probed_until = 0.0
        self._began = 0.0
        self._tight_since = math.inf

    @property
    def index(self) -> int:
        """The index of the current goal."""
        return len(self._endings)

    @property
    def time_to_arrive(self) -> float | None:
        """The time to first get within the success tolerance, summed over the goals [s]. None if one was missed."""
        times = self._times_to_arrive
        return round(sum(times.values()), 3) if len(times) == len(self._request.goals) else None

    def goal_for(self, pose: Pose | None) -> Pose:
        """The current goal. If several yaws satisfy it, it has the one nearest to the yaw of `pose`."""
        request = self._request
        goal = request.goals[self.index]
        if pose is None or request.equal_yaws == 1:
            return goal
        true_goal, true_pose = np.array([request.corrected(goal), request.corrected(pose)])
        nearest = nearest_goal(true_goal, true_pose, np.array(request.equal_yaws), np.array(request.centroid))
        x, y, yaw = with_offset(nearest, request.correction).tolist()
        return x, y, math.remainder(yaw, math.tau)

    def update(self, pose: Pose, now: float) -> None:
        """Take in the object's pose at this time. Raises `Stop` once the last goal is finished."""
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
            raise Stop("settled", "") if has_settled else Stop("time_limit", "")
        self._endings.append((pose, goal))
        self._began = now
        self._tight_since = math.inf

    def goals_met(self, end: Pose, tolerance: Tolerance) -> int:
        """The number of goals at which the object was left within `tolerance`, given that it is now at `end`."""
        return sum(bool(within(*ending, tolerance)) for ending in (*self._endings, (end, self.goal_for(end))))


class TrialLog:
    """Writes a trial's two logs as it runs: the approach, and the pushing. Each counts `t` from its own start.

    Args:
        server: Each row holds what this read at its last tick.
        request: Gives the logs' paths.
        progress: Gives the current goal.
    """

    def __init__(self, server: ArmServer, request: RunTrial, progress: GoalProgress) -> None:
        self._server = server
        self._request = request
        self._progress = progress
        self._approach = PushLogWriter(request.folder.approach_log(request.number))
        self._pushing = PushLogWriter(request.folder.log(request.number))
        self._current = self._approach
        self._began = 0.0
        self._written_at = -math.inf
        self._step_columns: dict[str, float] = {}

    def begin_approach(self) -> None:
        """Count the approach's time from now."""
        self._began = self._server.state.time

    def begin_pushing(self) -> None:
        """Write into the push log from now on."""
        self._current = self._pushing
        self._began = self._server.state.time
        self._written_at = -math.inf

    def note_step(self, step: int, target: Point, latency: float, reply: PolicyReply) -> None:
        """Set the columns that change only when the policy gives a target.

        Args:
            step: The number of targets before this one.
            target: The target, in the base frame [m].
            latency: The time from the observation to the target [s].
            reply: Holds the beliefs about the centre of mass.
        """
        columns = {"step": step, "target_x": target[0], "target_y": target[1], "latency": latency}
        for name, belief in (("prior", reply.prior), ("ensemble", reply.ensemble), ("com", reply.com)):
            if belief is not None:
                columns[f"{name}_x"], columns[f"{name}_y"] = belief.mean
                columns[f"{name}_sigma_x"], columns[f"{name}_sigma_y"] = belief.sigma
        self._step_columns = columns

    def note_waiting(self, position: Array) -> None:
        """Log the point (2,) at which the pusher waits, in place of the target that it gave up."""
        if self._step_columns:
            self._step_columns["target_x"], self._step_columns["target_y"] = position.tolist()

    def write(self, command: Array, *, at_once: bool = False, stop: str = "") -> None:
        """Add a row if one is due. Raises `Stop` if it cannot be written.

        Args:
            command: (3,): the last commanded position of the pusher's tip [m].
            at_once: Add the row even if none is due.
            stop: The name of the stop condition, once the arm is halting.
        """
        state = self._server.state
        poses = self._server.poses
        is_due = state.time - self._written_at >= ROW_SECONDS - CLOCK_TOLERANCE
        if not (at_once or is_due):
            return
        row: dict[str, float | str] = {
            "t": round(state.time - self._began, 3),
            "episode": self._request.number,
            "force": math.hypot(*state.force),
            "pose_age": state.time - poses.seen_at,
            "stop": stop,
            **self._step_columns,
        }
        row["pusher_x"], row["pusher_y"], row["pusher_z"] = state.tip.tolist()
        row["force_x"], row["force_y"] = state.force[:2].tolist()
        row["command_x"], row["command_y"] = command[:2].tolist()
        row["goal_x"], row["goal_y"], row["goal_yaw"] = self._progress.goal_for(poses.pose)
        if poses.confidence is not None:
            row["confidence"] = poses.confidence
        is_fresh = state.time - poses.arrived_at <= self._server.cell.limits.pose_timeout
        if poses.pose is not None and poses.is_seen and is_fresh:
            row["object_x"], row["object_y"], row["object_yaw"] = poses.pose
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
