"""A tracker, a controller and a servo, acted out for one table, so that each table can have a flaw of its own."""

import csv
import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.planted.catalogue import Plan
from benchmarks.planted.clocks import rows_logged
from phys2real.dynamics.servo import PATH_SEGMENTS
from phys2real.estimation.belief import Beliefs
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import with_offset
from phys2real.methods.batch import BatchController
from phys2real.methods.cases import RANDOM_CASE, choose_cases
from phys2real.methods.registry import DEFAULT_METHOD
from phys2real.robot.sim.faults import GLITCH_SECONDS, SPELL_EVERY
from phys2real.runs.run import Run
from phys2real.task.conditions import Conditions
from phys2real.task.sampling import Sampler

TICK, SECONDS = 0.05, 20.0
COLUMNS = ("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y", "target_x", "target_y")


class Table:
    """One environment's tracker, controller and servo."""

    def __init__(self, plan: Plan, run: Run, drawn: Conditions) -> None:
        self.plan, self._period, self._random = plan, run.settings.period, np.random.default_rng(plan.seed)
        names = ("position_noise", "yaw_noise", "pose_latency", "command_latency")
        self._values = {name: getattr(drawn, name).item() for name in names}
        self._values |= {"lag": drawn.tracking_lag.item(), "speed_limit": 0.1, plan.kind: plan.size}
        self._prior = choose_cases(run.obj, [RANDOM_CASE])[0].prior
        self._controller = BatchController(run, DEFAULT_METHOD)
        self.aim(plan.goal)
        self._rod = self._set_point = self._target = drawn.rod_start[0].double().numpy()
        self._velocity, self._moving_until, self._due = np.zeros(2), 0.0, 0.0
        self._queue: list[tuple[float, Array]] = []
        self._true: deque[Array] = deque(maxlen=40)
        self._last_seen = np.array(plan.start)
        self.rows: list[list[float]] = []
        self.steps: list[int] = []

    def aim(self, goal: tuple[float, float, float]) -> None:
        self._goal = goal
        self._controller.reset(np.array([goal]), Beliefs.of(self._prior))

    def _flaw(self, kind: str) -> float:
        return self._values.get(kind, 0.0)

    def _track(self, t: float) -> Array:
        times, history = t - TICK * np.arange(len(self._true))[::-1], np.array(self._true)
        history[:, 2] = np.unwrap(history[:, 2])
        late = np.array([np.interp(t - self._flaw("pose_latency"), times, axis) for axis in history.T])
        noise = self._random.normal(0, [self._flaw("position_noise")] * 2 + [self._flaw("yaw_noise")])
        pose = with_offset(late, np.array(self.plan.offset())) + noise
        spells, into_spell = divmod(t, SPELL_EVERY)
        if spells and into_spell < self._flaw("blink"):
            return np.full(3, np.nan)
        if spells and into_spell < self._flaw("freeze"):
            return self._last_seen
        if spells and into_spell < GLITCH_SECONDS:
            pose += (*np.multiply(self.plan.heading, self._flaw("glitch")), self._flaw("flip"))
        self._last_seen = np.array([*pose[:2], math.remainder(pose[2], math.tau)])
        return self._last_seen

    def tick(self, t: float, true_pose: Array, rod: Array) -> Array:
        """The rod's path over the next tick."""
        self._true.append(true_pose)
        pose = self._track(t)
        if t >= self._due - 1e-9:
            self._target = self._controller.step(self._last_seen[None], rod[None])[0].astype(float)
            late = self._flaw("command_latency") + self._random.uniform(0, self._flaw("latency_spread"))
            self._queue.append((t + late, self._target))
            self._due = t + self._period + self._random.uniform(-0.5, 0.5) * self._flaw("rate_jitter") - TICK / 2
            self.steps.append(len(self.rows))
        self.rows.append([t, *pose, *rod, *self._target, *self._goal])

        path, seconds = [self._rod], TICK / PATH_SEGMENTS
        for now in t + seconds * np.arange(PATH_SEGMENTS):
            if self._queue and self._queue[0][0] <= now + seconds / 2:
                wanted = (self._queue.pop(0)[1] - self._set_point) / self._period
                self._velocity = wanted * min(1.0, self._flaw("speed_limit") / (np.linalg.norm(wanted) + 1e-12))
                self._moving_until = now + self._period - seconds / 2
            self._set_point = self._set_point + self._velocity * seconds * (now < self._moving_until)
            self._rod = self._rod + (self._set_point - self._rod) * -math.expm1(-seconds / self._flaw("lag"))
            path.append(self._rod)
        return np.array(path)

    def write(self, folder: Path, is_dense: bool) -> Path:
        rows = np.array(self.rows)
        rows[:, 1:4] = rows[rows_logged(self.plan, rows[:, 0]), 1:4]
        with (path := folder / f"{self.plan.name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*COLUMNS, "goal_x", "goal_y", "goal_yaw"])
            for row in rows if is_dense else rows[self.steps]:
                writer.writerow(["" if math.isnan(cell) else f"{cell:.5f}" for cell in row])
        return path


def conditions_for(run: Run, plans: Sequence[Plan]) -> Conditions:
    sampler = Sampler(run.obj, run.settings, torch.Generator().manual_seed(plans[0].seed))
    drawn = sampler.draw(len(plans))
    for row, plan in enumerate(plans):
        drawn.start[row], drawn.com[row] = torch.tensor(plan.start), torch.tensor(plan.com)
        if plan.kind == "rod_friction":
            drawn.rod_friction[row] = plan.size
    drawn.rod_start = sampler.rod_beside(drawn.start, 0.08)
    return drawn
