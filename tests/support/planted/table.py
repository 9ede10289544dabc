"""A tracker, a controller and a servo, acted out for one table, so that each table can have a flaw of its own."""

import csv
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from phys2real.control.batch import BatchController
from phys2real.control.cases import RANDOM_CASE, choose_cases
from phys2real.control.registry import DEFAULT_METHOD
from phys2real.core.belief import Beliefs
from phys2real.evaluation.trials import ROD_FARTHEST
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import Pose, limit_length
from phys2real.runs.run import Run
from phys2real.sim.sensors import FAULT_PERIOD, GLITCH_SECONDS
from phys2real.sim.servo import PATH_SEGMENTS
from phys2real.task.sampling import Sampler
from phys2real.task.settings import MAX_ROD_SPEED
from phys2real.task.state import Conditions
from planted.catalogue import Plan
from planted.clocks import rows_logged

TICK = 0.05
"""The time between two tracked poses [s]."""
SECONDS = 20.0
"""The length of one trial."""
COLUMNS = (
    *("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y"),
    *("target_x", "target_y", "goal_x", "goal_y", "goal_yaw"),
)
_REMEMBERED_POSES = 40


@dataclass(frozen=True)
class Imperfections:
    """How one table's tracker and servo fall short, in metres, radians and seconds. Fields are named as the flaws."""

    position_noise: float
    yaw_noise: float
    pose_latency: float
    command_latency: float
    lag: float
    """The time constant with which the rod follows its set point."""
    speed_limit: float = MAX_ROD_SPEED
    latency_spread: float = 0.0
    """Each command is later still, by up to this much."""
    rate_jitter: float = 0.0
    """The width of the range in which the control period varies."""
    blink: float = 0.0
    """How long the tracker loses the object, every `FAULT_PERIOD` seconds."""
    freeze: float = 0.0
    """How long it repeats its last pose, as often."""
    glitch: float = 0.0
    """How far its position jumps, as often."""
    flip: float = 0.0
    """How far its yaw jumps, as often."""

    @classmethod
    def of(cls, plan: Plan, conditions: Conditions) -> "Imperfections":
        """Those of one row of training conditions, with the plan's flaw in place of its usual value."""
        usual = cls(
            position_noise=conditions.position_noise.item(),
            yaw_noise=conditions.yaw_noise.item(),
            pose_latency=conditions.pose_latency.item(),
            command_latency=conditions.command_latency.item(),
            lag=conditions.tracking_lag.item(),
        )
        is_planted_here = plan.kind in (field.name for field in fields(cls))
        return replace(usual, **{plan.kind: plan.size}) if is_planted_here else usual


class Tracker:
    """Reports the object's pose late, offset and noisy, and fails now and then."""

    def __init__(self, plan: Plan, imperfections: Imperfections, random: np.random.Generator) -> None:
        self._plan = plan
        self._imperfections = imperfections
        self._random = random
        self._true_poses: deque[Array] = deque(maxlen=_REMEMBERED_POSES)
        self.last_seen = np.array(plan.start)
        """The latest pose (3,) that it has reported."""

    def observe(self, t: float, true_pose: Array) -> Array:
        """The tracked pose (3,) at this tick, or NaN if the object is not seen."""
        flaws = self._imperfections
        self._true_poses.append(true_pose)
        noise = self._random.normal(0, [flaws.position_noise, flaws.position_noise, flaws.yaw_noise])
        pose = with_offset(self._delayed_pose(t), np.array(self._plan.offset())) + noise

        if t >= FAULT_PERIOD:
            into_spell = t % FAULT_PERIOD
            if into_spell < flaws.blink:
                return np.full(3, np.nan)
            if into_spell < flaws.freeze:
                return self.last_seen
            if into_spell < GLITCH_SECONDS:
                pose += (*np.multiply(self._plan.heading, flaws.glitch), flaws.flip)
        x, y, yaw = pose
        self.last_seen = np.array([x, y, math.remainder(yaw, math.tau)])
        return self.last_seen

    def _delayed_pose(self, t: float) -> Array:
        times = t - TICK * np.arange(len(self._true_poses))[::-1]
        x, y, yaw = np.array(self._true_poses).T
        moment = t - self._imperfections.pose_latency
        return np.array([np.interp(moment, times, series) for series in (x, y, np.unwrap(yaw))])


class Command(NamedTuple):
    arrival: float
    """When the servo gets it [s]."""
    target: Array


class Servo:
    """Ramps a set point to each target over one control period. The rod lags behind the set point."""

    def __init__(self, rod: Array, period: float, imperfections: Imperfections, random: np.random.Generator) -> None:
        self._period = period
        self._imperfections = imperfections
        self._random = random
        self._rod = rod
        self._set_point = rod
        self._velocity = np.zeros(2)
        self._moving_until = 0.0
        self._commands: deque[Command] = deque()

    def send(self, t: float, target: Array) -> None:
        """Send a target (2,) at the time `t`. It arrives after the command's latency."""
        latency = self._imperfections.command_latency + self._random.uniform(0, self._imperfections.latency_spread)
        self._commands.append(Command(t + latency, target))

    def advance(self, t: float) -> Array:
        """The rod's waypoints (PATH_SEGMENTS + 1, 2) over the tick that begins at `t`."""
        dt = TICK / PATH_SEGMENTS
        share_caught_up = -math.expm1(-dt / self._imperfections.lag)
        path = [self._rod]
        for now in t + dt * np.arange(PATH_SEGMENTS):
            if self._commands and self._commands[0].arrival <= now + dt / 2:
                wanted_velocity = (self._commands.popleft().target - self._set_point) / self._period
                self._velocity = limit_length(wanted_velocity, self._imperfections.speed_limit)
                self._moving_until = now + self._period - dt / 2
            if now < self._moving_until:
                self._set_point = self._set_point + self._velocity * dt
            self._rod = self._rod + (self._set_point - self._rod) * share_caught_up
            path.append(self._rod)
        return np.array(path)


class Row(NamedTuple):
    """What is logged at one tick."""

    t: float
    pose: Array
    rod: Array
    target: Array
    goal: Pose
    is_control_step: bool


class Table:
    """One table's tracker, controller and servo, and their log. An engine supplies the physics."""

    def __init__(self, plan: Plan, run: Run, conditions: Conditions) -> None:
        """`conditions` has one row."""
        rod = conditions.rod_start[0].double().numpy()
        self.plan = plan
        self._period = run.settings.period
        self._random = np.random.default_rng(plan.seed)
        self._imperfections = Imperfections.of(plan, conditions)
        self._tracker = Tracker(plan, self._imperfections, self._random)
        self._servo = Servo(rod, self._period, self._imperfections, self._random)
        self._prior = choose_cases(run.obj, [RANDOM_CASE])[0].prior
        self._controller = BatchController(run, DEFAULT_METHOD)
        self._target = rod
        self._next_control_step = 0.0
        self._rows: list[Row] = []
        self.start_trial(plan.goal)

    def start_trial(self, goal: Pose) -> None:
        """Reset the controller, towards this goal."""
        self._goal = goal
        self._controller.reset(np.array([goal]), Beliefs.of(self._prior))

    def tick(self, t: float, true_pose: Array, rod: Array) -> Array:
        """Track, control if that is due, and log. Return the rod's waypoints (PATH_SEGMENTS + 1, 2) for this tick."""
        pose = self._tracker.observe(t, true_pose)
        is_control_step = t >= self._next_control_step - 1e-9
        if is_control_step:
            self._target = self._controller.step(self._tracker.last_seen[None], rod[None])[0].astype(float)
            self._servo.send(t, self._target)
            jitter = self._random.uniform(-0.5, 0.5) * self._imperfections.rate_jitter
            self._next_control_step = t + self._period + jitter - TICK / 2
        self._rows.append(Row(t, pose, rod, self._target, self._goal, is_control_step))
        return self._servo.advance(t)

    def write(self, folder: Path, is_dense: bool) -> Path:
        """Write the log, with a row for each tick if `is_dense`, and otherwise for each control step."""
        pose_rows = rows_logged(self.plan, np.array([row.t for row in self._rows]))
        path = folder / f"{self.plan.name}.csv"
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(COLUMNS)
            for row, pose_row in zip(self._rows, pose_rows, strict=True):
                if is_dense or row.is_control_step:
                    cells = [row.t, *self._rows[pose_row].pose, *row.rod, *row.target, *row.goal]
                    writer.writerow(["" if math.isnan(cell) else f"{cell:.5f}" for cell in cells])
        return path


def conditions_for(run: Run, plans: Sequence[Plan]) -> Conditions:
    """A row for each plan. What the plan does not decide is drawn as in training."""
    sampler = Sampler(run.obj, run.settings, torch.Generator().manual_seed(plans[0].seed))
    conditions = sampler.draw(len(plans))
    for row, plan in enumerate(plans):
        conditions.start[row] = torch.tensor(plan.start)
        conditions.com[row] = torch.tensor(plan.com)
        if plan.kind == "rod_friction":
            conditions.rod_friction[row] = plan.size
    conditions.feet = sampler.feet(conditions.com)
    conditions.rod_start = sampler.rod_beside(conditions.start, ROD_FARTHEST)
    return conditions
