"""One trial, as the arm's process runs it. It trusts nothing of the policy, not even that it answers."""

import math
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.episodes.push_log import BELIEFS, PushLog
from phys2real.estimation.belief import Belief
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, pose_error, within
from phys2real.robot.approach import plan_approach
from phys2real.robot.frames import UPRIGHT
from phys2real.robot.messages import Answer, Push, Status
from phys2real.robot.pace import TICK
from phys2real.robot.preflight import STILL
from phys2real.robot.records import Trial
from phys2real.robot.safety import SetPoint, Stop, check_arm
from phys2real.robot.station import Station
from phys2real.task.settings import SUCCESS_TOLERANCE, TIGHT_TOLERANCE

SETTLE_SECONDS = 2.0
"""A trial ends once the object has been within the tight tolerance for this long."""
REPORT_SECONDS = 0.02
"""Between rows of the log, and between questions to the policy's process."""
BRAKE_SECONDS = 0.15
"""The impedance controller holds the last command for this long, before it lets go."""
LONGEST_TICK = 0.1
OBJECT_MARGIN = 0.03
"""How far the object's origin may be pushed beyond the workspace [m]."""
_EPSILON = 1e-6  # the arm's clock counts milliseconds


class PolicyLink:
    """Asks one question at a time, so that a stopped policy process can never fill the pipe and block the arm."""

    def __init__(self, pipe: Connection, timeout: float, patience: float) -> None:
        self._pipe, self._timeout, self._patience = pipe, timeout, patience
        self.question: Status | None = None
        self.asked_at = -math.inf

    def ask(self, status: Status, now: float) -> None:
        self.question, self.asked_at = status, now
        with suppress(OSError):  # `answer` finds the pipe closed
            self._pipe.send(status)
            self._pipe.poll(self._patience)

    def answer(self, now: float) -> tuple[Status, Answer] | None:
        """The open question and its answer, if that has come."""
        try:
            answer = self._pipe.recv() if self._pipe.poll() else None
        except (EOFError, OSError):
            raise Stop("policy_dead", "The policy's process ended.") from None
        question = self.question
        if question is None:
            return None
        if answer is None:
            if now - self.asked_at > self._timeout:
                raise Stop("policy_stalled", "The policy's process stopped answering. Close other programs.")
            return None
        self.question = None
        if answer.stop is not None:
            raise answer.stop
        return question, answer


class TrialRun:
    def __init__(self, station: Station, order: Push, pipe: Connection, signals: list[int]) -> None:
        """`signals` is filled, by their handler, with those that this process receives."""
        self._station, self._order, self._signals = station, order, signals
        self._link = PolicyLink(pipe, station.cell.limits.policy_timeout, station.pace.patience)
        self._command: tuple[Array, Rotation] | None = None
        self._start: Pose | None = None
        self._began: float | None = None
        self._arrival: float | None = None
        self._belief: Belief | None = None
        self._latencies: list[float] = []
        self._step: dict[str, float] = {}
        """The log's columns that change only when a target comes."""
        self._logged_at = -math.inf
        self._log_began: float | None = None

    def run(self) -> Trial:
        order = self._order
        trial = Trial(number=order.number, started=datetime.now(UTC).isoformat(timespec="seconds"))
        order.folder.write_trial(trial)
        self._approach_log = PushLog(order.folder.approach_log(order.number))
        self._push_log = PushLog(order.folder.log(order.number))
        try:
            self._take_control()
            self._approach()
            self._push()
        except Stop as raised:
            stop, duration = raised, self._time
        except BaseException:
            self._halt(Stop("unfinished", ""))
            raise
        stop = self._halt(stop)
        trial = trial.model_copy(update=self._outcome(stop) | {"duration": duration})
        order.folder.write_trial(trial)
        return trial

    @property
    def _time(self) -> float:
        return 0.0 if self._began is None else round(self._station.state.time - self._began, 3)

    def _take_control(self) -> None:
        station = self._station
        station.tick()
        self._check_signals()
        if station.state.fault is not None:
            raise station.state.fault
        self._start = station.watch.check(station.state.time)
        station.pin(to_control_core=True)
        try:
            station.franka.start()
        finally:
            station.pin(to_control_core=False)
        # The arm's clock reads the same until control has begun, and then leaps. Wait that out, holding still.
        deadline, moving_ticks = time.monotonic() + 10.0, 0
        while moving_ticks < 20 and station.franka.is_in_control:
            moving_ticks += station.tick() > 0
            if time.monotonic() > deadline:
                raise Stop("arm_error", "The arm did not hand over control. Check Desk.")

    def _approach(self) -> None:
        station = self._station
        assert self._start is not None
        state = station.state
        self._log_began = state.time
        start = self._order.corrected(self._start)  # or a large offset would land the rod on the object
        for leg in plan_approach(station.cell, station.obj, start, state.tip, state.rotation):
            elapsed = 0.0
            while elapsed < leg.seconds:
                seconds, pose = self._tick()
                if not within(pose, self._start, STILL):
                    raise Stop("object_moved", "The object moved before the rod was down. Keep hands out of the cell.")
                self._link.answer(station.state.time)
                elapsed += seconds
                tip, rotation = leg.at(elapsed)
                self._send(tip, rotation, (leg.at(elapsed + TICK)[0] - tip) / TICK)
                self._record(at_once=False)
                self._ask(leg.name, pose, wants_target=False)

    def _push(self) -> None:
        station, order, cell = self._station, self._order, self._station.cell
        assert self._command is not None
        set_point = SetPoint(self._command[0][:2], cell.workspace, cell.limits)
        self._began, next_step, tight_since = station.state.time, 0.0, math.inf
        self._log_began, self._logged_at = self._began, -math.inf
        while True:
            seconds, pose = self._tick()
            now, is_new_step = self._time, self._follow_policy(set_point)
            if self._arrival is None and within(pose, order.goal, SUCCESS_TOLERANCE):
                self._arrival = now
            tight_since = min(tight_since, now) if within(pose, order.goal, TIGHT_TOLERANCE) else math.inf
            if now - tight_since >= SETTLE_SECONDS - _EPSILON:
                raise Stop("settled", "")
            if now >= order.seconds - _EPSILON:
                raise Stop("time_limit", "")
            if not cell.workspace.contains(pose[0], pose[1], OBJECT_MARGIN):
                raise Stop("object_outside", "The object was pushed out of the workspace. Start it nearer the middle.")

            set_point.advance(seconds)
            self._send(np.append(set_point.position, cell.pushing_height), UPRIGHT, np.append(set_point.velocity, 0.0))
            self._record(at_once=is_new_step)
            is_due = now >= next_step - _EPSILON
            if self._ask("pushing", pose, wants_target=is_due) and is_due:
                next_step = max(next_step + order.period, now + order.period / 2)

    def _tick(self) -> tuple[float, Pose]:
        """Wait a tick and check all that can be checked. Return how far to advance the command, and the pose."""
        station = self._station
        seconds = station.tick()
        self._check_signals()
        if station.state.fault is not None:
            raise station.state.fault
        if not station.franka.is_in_control:
            raise Stop("arm_error", "The arm ended control. Check Desk.")
        if not 0 <= seconds <= LONGEST_TICK:
            raise Stop(
                "loop_stalled", f"The safety loop missed {seconds:.2f} s. Close other programs, and check the cable."
            )
        # After a late tick the command falls behind its schedule, rather than leaping to it.
        return min(seconds, 2 * TICK), station.watch.check(station.state.time)

    def _check_signals(self) -> None:
        if signal.SIGINT in self._signals:
            raise Stop("interrupted", "Stopped with Ctrl-C.")
        if self._signals:
            raise Stop("terminated", f"Stopped by {signal.Signals(self._signals[0]).name}.")

    def _send(self, tip: Array, rotation: Rotation, velocity: Array) -> None:
        state = self._station.state
        check_arm(tip, state.tip, state.force, self._station.cell.limits)
        self._station.franka.command(tip, rotation, velocity)
        self._command = tip, rotation

    def _ask(self, phase: str, pose: Pose, wants_target: bool) -> bool:
        state, link = self._station.state, self._link
        if link.question is not None or not (wants_target or state.time - link.asked_at >= REPORT_SECONDS - _EPSILON):
            return False
        x, y, _ = state.tip.tolist()
        link.ask(Status(phase, self._time, pose, (x, y), math.hypot(*state.force), wants_target), state.time)
        return True

    def _follow_policy(self, set_point: SetPoint) -> bool:
        state = self._station.state
        exchange = self._link.answer(state.time)
        if exchange is None or not exchange[0].wants_target:
            return False
        question, answer = exchange
        x, y = answer.target or (math.nan, math.nan)
        set_point.aim((x, y), np.array(question.rod), self._order.period)
        self._latencies.append(round(state.time - self._link.asked_at, 3))
        self._step = {"step": len(self._latencies) - 1, "target_x": x, "target_y": y, "latency": self._latencies[-1]}
        for name, belief in zip(BELIEFS, answer.beliefs or (), strict=False):
            if belief is not None:
                columns = (f"{name}_{part}" for part in ("x", "y", "sigma_x", "sigma_y"))
                self._step.update(zip(columns, (*belief.mean, *belief.sigma), strict=True))
                self._belief = belief
        return True

    def _record(self, at_once: bool, stop: str = "") -> None:
        state, watch = self._station.state, self._station.watch
        if self._log_began is None or self._command is None:
            return
        if not (at_once or state.time - self._logged_at >= REPORT_SECONDS - _EPSILON):
            return
        assert watch.pose is not None
        seconds = round(state.time - self._log_began, 3)
        row: dict[str, float | str] = {"t": seconds, "episode": self._order.number, "stop": stop, **self._step}
        row.update(zip(("pusher_x", "pusher_y", "pusher_z"), state.tip.tolist(), strict=True))
        row.update(zip(("command_x", "command_y"), self._command[0].tolist(), strict=False))
        row.update(zip(("goal_x", "goal_y", "goal_yaw"), self._order.goal, strict=True))
        row.update(force=math.hypot(*state.force), pose_age=state.time - watch.seen_at)
        if watch.is_seen and state.time - watch.seen_at <= self._station.cell.limits.pose_timeout:
            row.update(zip(("object_x", "object_y", "object_yaw"), watch.pose, strict=True))
        self._logged_at = state.time
        try:
            (self._approach_log if self._began is None else self._push_log).write(row)
        except OSError as error:
            raise Stop("log_error", f"Cannot write the log ({error}). Free some disk space.") from None

    def _halt(self, stop: Stop) -> Stop:
        """Freeze the command, brake, and give control back. If the arm stopped itself meanwhile, that is the reason."""
        station, franka = self._station, self._station.franka
        if self._command is not None:
            with suppress(Exception):  # here and below: nothing may keep the arm from being let go
                franka.command(*self._command, np.zeros(3))
                self._record(at_once=True, stop=stop.reason)
        is_relaxing = False
        for tick in range(round(5.0 / TICK)):
            if not franka.is_in_control:
                break
            if tick >= round(BRAKE_SECONDS / TICK) and not is_relaxing:
                is_relaxing = franka.relax()
            with suppress(Exception):
                station.tick()
                self._record(at_once=False, stop=stop.reason)
        for log in (self._approach_log, self._push_log):
            with suppress(OSError):
                log.close()
        return franka.finish() or stop

    def _outcome(self, stop: Stop) -> dict[str, object]:
        end, goal = self._station.watch.pose, self._order.goal
        ran_out = end is not None and stop.reason in ("settled", "time_limit")
        distance, angle = (None, None) if end is None else pose_error(end, goal)
        by_operator = {"interrupted": "pressed Ctrl-C", "user_stop": "pressed the stop button"}.get(stop.reason)
        return {
            "stop": stop.reason,
            "detail": stop.detail,
            "success": ran_out and end is not None and bool(within(end, goal, SUCCESS_TOLERANCE)),
            "tight": ran_out and end is not None and bool(within(end, goal, TIGHT_TOLERANCE)),
            "time": self._arrival,
            "arm_clock": self._began,
            "start": self._start,
            "end": end,
            "position_error": distance,
            "yaw_error": angle,
            "com": self._belief,
            "latency": max(self._latencies, default=None),
            "interventions": (by_operator,) if by_operator else (),
        }
