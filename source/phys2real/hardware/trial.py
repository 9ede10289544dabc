"""One trial, as the arm's process runs it: the 200 Hz safety loop that approaches one object and pushes it.

The loop trusts nothing that the policy's process sends, and does not even rely on an answer.
"""

import math
from contextlib import suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection

import numpy as np

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, pose_error
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import Leg, among, plan_approach, plan_back_off
from phys2real.hardware.arm_control import CLOCK_TOLERANCE, TICK, ArmControl, TipCommand
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.cell import CAREFUL_SPEED
from phys2real.hardware.guards import Guard, OutlineDistance, Tick, room_to_stop, trial_guards
from phys2real.hardware.messages import PolicyLink, RunTrial, TrialStatus
from phys2real.hardware.monitors import SceneMonitor
from phys2real.hardware.neighbours import Neighbour
from phys2real.hardware.progress import GoalProgress
from phys2real.hardware.records import TrialRecord
from phys2real.hardware.safety import SetPoint
from phys2real.hardware.trial_log import TrialLog

STATUS_SECONDS = 0.02
"""The policy's process must answer a status this often, to show that it is alive [s]."""
FIRST_POSE_SECONDS = 0.5
"""Before control is taken, the tracker has this long to give a new pose [s]."""
PLANNING_SECONDS = 5.0
"""After the scene or the goal changes, the policy may plan for this long. The pusher gets no target meanwhile [s]."""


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
        self._name = server.name_of(request.pushed)
        self._obj = server.obj(self._name)
        self._solid = server.solid(self._name)
        self._monitor = server.monitors[self._name]
        self._neighbours: list[Neighbour] = []
        self._absent: list[str] = []
        self._scene = SceneMonitor(server.cell)
        self._guards: list[Guard] = []
        self._outline = OutlineDistance(self._obj.outline)
        self._start: Pose | None = None
        self._pushing_began: float | None = None
        self._belief: Belief | None = None
        self._latencies: list[float] = []
        # What the policy's process was last told:
        self._sent_obstacles = server.cell.obstacles
        self._sent_shape = self._shape = server.shapes.get(self._name)
        self._sent_goal = 0

    def run(self) -> TrialRecord:
        """Run the trial and return its record, which is written before the arm moves and again afterwards."""
        request = self._request
        started = datetime.now(UTC).isoformat(timespec="seconds")
        known = {"number": request.number, "started": started, "true_com": request.true_com, **self._scene.record()}
        trial = TrialRecord(**dict(request.record or {}) | known)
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
            self._meet_neighbours()
            self._guards = trial_guards(self._server.cell, self._obj, self._start)
            self._server.is_aside = False
            self._server.corrected = self._request.corrected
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
            heard_at = min(server.monitors[name].heard_at for name in server.poses or [self._name])
            if min(self._monitor.arrived_at, heard_at) >= began - STATUS_SECONDS:
                break
            server.tick()
        self._control.check_signals_and_fault()
        return self._monitor.check(server.state.time)

    def _meet_neighbours(self) -> None:
        """Make each other object an obstacle where it lies now. One that the wrist could hit may never be nudged."""
        server = self._server
        request = self._request
        for name, monitor in server.monitors.items():
            if monitor.pose is None:
                self._absent.append(name)
            elif name != self._name:
                solid = server.solid(name)
                is_low = solid.height <= server.cell.pusher.tallest_object(server.cell.clearance)
                may_be_nudged = name in request.may_touch and is_low
                self._neighbours.append(Neighbour(name, solid, monitor, request.corrected, may_be_nudged))
        resting = [each.solid.obstacle_at(each.pose) for each in self._neighbours if not each.may_be_nudged]
        self._scene = SceneMonitor(server.cell, resting)

    def _approach(self, tracked_start: Pose) -> None:
        """Move the pusher to beside the object. If something changes on the table, wait and plan again."""
        server = self._server
        self._log.begin_approach()
        start = self._request.corrected(tracked_start)  # or a large offset would land the pusher on the object
        while True:
            here = self._control.last_command
            while server.disturbance is not None:
                tick = self._approach_tick()
                self._control.send(*here, velocity=np.zeros(3))
                self._log.write(here.tip)
                self._send_status("waiting", tick.tracked_pose, wants_target=False)
            try:
                legs = self._plan_approach(start, here)
            except InputError as error:
                raise Stop("no_route", str(error)) from None
            self._control.note_planning()
            if all(self._follow_leg(leg) for leg in legs):
                return

    def _plan_approach(self, start: Pose, here: TipCommand) -> list[Leg]:
        server = self._server
        table = server.table_plane
        placed = [(self._solid, start), *((each.solid, each.pose) for each in self._neighbours)]
        legs = plan_back_off(server.cell, table, placed, *here)
        tip, rotation = legs[-1].at(legs[-1].seconds) if legs else here
        crowded = among(server.cell, [each.solid.envelope_at(each.pose) for each in self._neighbours])
        return [*legs, *plan_approach(crowded, table, self._obj, start, tip, rotation, self._request.landing)]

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
        tick = self._describe_tick(seconds, pose, self._control.last_command.tip[:2])
        for guard in self._guards:
            guard.check_approach(tick)
        self._link.receive(self._server.state.time)
        return tick

    def _push(self) -> None:
        request = self._request
        cell = self._server.cell
        table = self._server.table_plane
        set_point = SetPoint(self._control.last_command.tip[:2], cell.workspace, cell.limits)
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

            if cell.limits.is_fast:
                set_point.room = 0.0 if self._is_overdue else room_to_stop(tick)
            set_point.advance(seconds)
            tip = np.append(set_point.position, table.height_at(set_point.position) + cell.clearance)
            self._control.send(tip, UPRIGHT, velocity=np.append(set_point.velocity, set_point.velocity @ table.slope))
            self._log.write(tip, at_once=has_new_target)

            is_step_due = now >= next_step_at - CLOCK_TOLERANCE and not must_wait
            if self._send_status("waiting" if must_wait else "pushing", pose, wants_target=is_step_due):
                next_step_at = max(next_step_at + request.period, now + request.period / 2)

    @property
    def _is_overdue(self) -> bool:
        """Whether the tracker or the policy has been silent for as far at top speed as its time-out allows slowly."""
        now, limits = self._server.state.time, self._server.cell.limits
        share = CAREFUL_SPEED / limits.speed
        is_unanswered = self._link.question is not None and now - self._link.asked_at > share * limits.policy_timeout
        return is_unanswered or now - self._monitor.arrived_at > share * limits.pose_timeout

    def _read_sensors(self) -> tuple[float, Pose]:
        """Wait one tick, and check the arm, the scene and the tracker. Return the tick's length [s] and the pose."""
        server = self._server
        seconds = self._control.tick()
        try:
            server.update_cell()
            self._scene.update(server.cell, server.disturbance, seconds)
        except InputError as error:
            raise Stop("no_route", str(error)) from None
        if server.shapes.get(self._name) is not self._shape:
            self._shape = server.shapes.get(self._name)
            self._obj, self._solid = server.obj(self._name), server.solid(self._name)
        pose = self._monitor.check(server.state.time)
        self._check_neighbours(seconds)
        return seconds, pose

    def _check_neighbours(self, seconds: float) -> None:
        server = self._server
        for each in self._neighbours:
            is_reported = server.state.time - server.monitors[each.name].heard_at <= server.cell.limits.pose_timeout
            each.update(seconds, is_reported, server.may_hide)
        for name in self._absent:
            if server.monitors[name].pose is not None:
                raise Stop("other_moved", f"{name!r} has come onto the table. Keep hands out of the cell.", name)

    @property
    def _other_poses(self) -> dict[str, Pose]:
        return {name: pose for name, pose in self._server.poses.items() if name != self._name}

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
            obj=self._obj,
            solid=self._solid,
            outline=self._outline,
            belief=self._belief,
            scene=self._scene,
            neighbours=self._neighbours,
        )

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
        shape = None if self._shape is self._sent_shape else self._shape
        obstacles = None if cell.obstacles == self._sent_obstacles else cell.obstacles
        has_changed = shape is not None or obstacles is not None or goal_index != self._sent_goal
        must_plan = has_changed and bool(cell.obstacles or cell.table or self._neighbours)
        self._sent_shape, self._sent_obstacles, self._sent_goal = self._shape, cell.obstacles, goal_index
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
            others=self._other_poses,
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
        end = self._monitor.pose
        intervention = stop.condition.intervention
        outcome: dict[str, object] = {
            "stop": stop.reason,
            "detail": stop.detail,
            "stopped_by": stop.subject,
            "others": self._other_poses,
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
