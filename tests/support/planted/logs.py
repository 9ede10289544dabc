"""Push logs with a planted flaw, from the product's `rollout` on the planar engine or on the Franka in Isaac Lab.

A flaw of the tracker or the arm is a parameter of the sensor model or of the servo model. Logs from the planar engine
are quick to make, but `diagnose` uses the same physics, so take no figure of accuracy from them.
"""

import csv
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.interpolate import make_interp_spline

from phys2real.control.batch import BatchController
from phys2real.control.registry import DEFAULT_METHOD
from phys2real.control.scenarios import RANDOM_SCENARIO, choose_scenarios
from phys2real.core.belief import Beliefs
from phys2real.core.processes import start_warp_quietly
from phys2real.evaluation.trials import ROD_FARTHEST
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import wrap
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.engines import open_world
from phys2real.sim.rollout import pushing_one, rollout
from phys2real.sim.sensors import SensorModel
from phys2real.sim.servo import ServoModel
from phys2real.sim.world import Motion, World, WorldSetup
from phys2real.task.sampling import Sampler
from phys2real.task.settings import QUASI_STATIC_SPEED, TaskSettings
from phys2real.task.state import Conditions
from planted.catalogue import Plan
from planted.clocks import rows_logged

TICK = 0.05
"""The time between two tracked poses [s]."""
SECONDS = 20.0
"""The length of one trial [s]. A longer log pushes the object to the goal and back, over and over."""
COLUMNS = (
    *("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y"),
    *("target_x", "target_y", "goal_x", "goal_y", "goal_yaw"),
)


def write_planar_log(plan: Plan, folder: Path, seconds: float = SECONDS, is_dense: bool = True) -> Path:
    """Simulate a plan on the planar engine, and return its log.

    Args:
        plan: The flaw, the object and the seed.
        folder: Where the log goes, under the plan's name.
        seconds: The log's length.
        is_dense: Whether it has a row for each tracked pose, or only for each control step.
    """
    start_warp_quietly()
    run = ConfiguredRun.open(plan.object)
    conditions = _conditions(run, [plan])
    setup = WorldSetup.drawn([(run.obj, run.object_folder)], run.settings, conditions, (), [()])
    with open_world("planar", setup) as world:
        (rows,) = _simulate(world, run, [plan], conditions, seconds)
    return _write(plan, rows, folder, is_dense)


def write_isaac_logs(plans: Sequence[Plan], folder: Path, seconds: float = SECONDS) -> None:
    """Simulate plans side by side in Isaac Lab. Half of the logs are at 20 Hz, and half at the control rate.

    Args:
        plans: Plans that are all of one object. Those with different jitters of the control period run in turn.
        folder: Where the logs go, each under its plan's name.
        seconds: The length of a log. It ends earlier if its object topples or falls.
    """
    run = ConfiguredRun.open(plans[0].object)
    settings = TaskSettings(rate=1 / TICK, max_step=QUASI_STATIC_SPEED * TICK)
    for _, group in itertools.groupby(sorted(plans, key=_period_jitter), _period_jitter):
        batch = list(group)
        conditions = _conditions(run, batch)
        setup = WorldSetup.drawn([(run.obj, run.object_folder)], settings, conditions, (), [()] * len(batch))
        with open_world("isaaclab", setup) as world:
            logs = _simulate(_SampledEachTick(world), run, batch, conditions, seconds)
        for plan, rows in zip(batch, logs, strict=True):
            _write(plan, rows, folder, is_dense=np.random.default_rng([plan.seed, 3]).random() < 0.5)


class _SampledEachTick:
    """A world whose intervals divide a `TICK`, seen only at the end of each tick."""

    interval = TICK

    def __init__(self, world: World) -> None:
        self._world = world
        self._stride = round(TICK / world.interval)
        self.pose, self.pusher = world.pose, world.pusher

    def reset(self) -> None:
        self._world.reset()
        self.pose, self.pusher = self._world.pose, self._world.pusher

    def step(self, path: Array) -> Motion:
        ticks = np.arange(path.shape[1])
        path_at = make_interp_spline(ticks, path, k=1, axis=1)
        motion = self._world.step(path_at(np.linspace(0, ticks[-1], self._stride * ticks[-1] + 1)))
        self.pose, self.pusher = self._world.pose, self._world.pusher
        kept = slice(self._stride - 1, None, self._stride)
        return motion._replace(pose=motion.pose[:, kept], pusher=motion.pusher[:, kept])


def _period_jitter(plan: Plan) -> float:
    return plan.size if plan.kind == "rate_jitter" else 0.0


def _conditions(run: ConfiguredRun, plans: Sequence[Plan]) -> Conditions:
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


def _flawed_models(plans: Sequence[Plan], conditions: Conditions, period: float) -> tuple[SensorModel, ServoModel]:
    """The trackers and the servos of these conditions, with each plan's flaw in place of its usual value."""

    def planted(kind: str, usual: torch.Tensor | float = 0.0) -> Array:
        return np.where([plan.kind == kind for plan in plans], [plan.size for plan in plans], np.asarray(usual))

    jump = planted("glitch")[:, None] * [plan.heading for plan in plans]
    sensor = SensorModel(
        position_noise=planted("position_noise", conditions.position_noise),
        yaw_noise=planted("yaw_noise", conditions.yaw_noise),
        latency=planted("pose_latency", conditions.pose_latency),
        offset=np.array([plan.offset() for plan in plans]),
        dropout=planted("blink"),
        freeze=planted("freeze"),
        glitch=np.column_stack([jump, planted("flip")]),
    )
    servo = ServoModel(
        latency=planted("command_latency", conditions.command_latency),
        lag=planted("lag", conditions.tracking_lag),
        max_step=period * planted("speed_limit", QUASI_STATIC_SPEED),
        latency_jitter=planted("latency_spread"),
    )
    return sensor, servo


def _simulate(
    world: World, run: ConfiguredRun, plans: Sequence[Plan], conditions: Conditions, seconds: float
) -> list[Array]:
    """Each plan's rows, one for each tick: the `COLUMNS`, and then 1 at a control step and 0 between them."""
    period = run.settings.period
    controller = BatchController(run, DEFAULT_METHOD)
    prior = Beliefs.of(*[choose_scenarios(run.obj, [RANDOM_SCENARIO])[0].prior] * len(plans))
    goals = itertools.cycle(np.array([(plan.goal, plan.start) for plan in plans]).swapaxes(0, 1))
    steps = rollout(
        world,
        pushing_one(lambda pose, pusher, _: controller.step(pose, pusher)),
        *_flawed_models(plans, conditions, period),
        period,
        plans[0].seed,
        period_jitter=_period_jitter(plans[0]),
    )

    blocks = []
    ticks = trials = 0
    lengths = np.full(len(plans), round(seconds / TICK))
    command = np.zeros((len(plans), 5))
    while ticks < lengths.max():
        if ticks + round(period / TICK) > trials * round(SECONDS / TICK):
            goal = next(goals)
            controller.reset(goal, prior)
            trials += 1
        truth, tracked_pose, target = next(steps)
        samples = tracked_pose.shape[1]
        block = np.zeros((len(plans), samples, len(COLUMNS) + 1))
        block[..., 0] = TICK * (ticks + np.arange(samples))
        block[..., 1:6] = np.dstack([tracked_pose[..., 0, :2], wrap(tracked_pose[..., 2]), truth.pusher[..., :2]])
        block[:, :-1, 6:-1] = command[:, None]
        block[:, -1, 6:-1] = command = np.hstack([target[:, :2], goal])
        block[:, -1, -1] = 1
        blocks.append(block)
        for has_failed in (mask[:, 0] for mask in truth.failures.values()):
            lengths[has_failed] = lengths[has_failed].clip(max=ticks)
        ticks += samples
    return [rows[:length] for rows, length in zip(np.hstack(blocks), lengths, strict=True)]


def _write(plan: Plan, rows: Array, folder: Path, is_dense: bool) -> Path:
    rows = rows.copy()
    rows[:, 1:4] = rows[rows_logged(plan, rows[:, 0]), 1:4]
    path = folder / f"{plan.name}.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for *cells, is_control_step in rows:
            if is_dense or is_control_step:
                writer.writerow(["" if math.isnan(cell) else f"{cell:.5f}" for cell in cells])
    return path
