"""One trial, as the arm's process runs it. It trusts nothing of the policy, not even that it answers."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection

import numpy as np

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.geometry.poses import Pose, pose_error, within
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import Leg, plan_approach
from phys2real.hardware.contact_guards import BlindPushGuard, Outline, ScrapeGuard
from phys2real.hardware.control import Command, Control
from phys2real.hardware.goals import GoalProgress
from phys2real.hardware.hardware import CLOCK_TOLERANCE, TICK, Hardware
from phys2real.hardware.messages import RunTrial, Status
from phys2real.hardware.policy_link import PolicyLink
from phys2real.hardware.records import Trial
from phys2real.hardware.safety import STILL_TOLERANCE, SetPoint, Stop
from phys2real.hardware.scene_guard import SceneGuard
from phys2real.hardware.trial_log import TrialLog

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
        self._control = Control(hardware, signals)
        self._link = PolicyLink[Status](pipe, hardware.cell.limits.policy_timeout, hardware.policy_wait)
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

    def run(self) -> Trial:
        """Run the trial, and return its record, which is written before the arm moves and again after."""
        request = self._request
        started = datetime.now(UTC).isoformat(timespec="seconds")
        trial = Trial(number=request.number, started=started, true_com=request.true_com, **self._scene.record())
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
            here = self._control.command or Command(hardware.state.tip, hardware.state.rotation)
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
        status = Status(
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
        """`Control.halt`, which the log follows to its end."""
        try:
            return self._control.halt(
                stop, lambda tip, is_first: self._log.write(tip, at_once=is_first, stop=stop.reason)
            )
        finally:
            self._log.close()

    def _outcome(self, stop: Stop, duration: float) -> dict[str, object]:
        """The fields of the `Trial` that are known once the arm is at rest."""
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
