"""Logs from the Franka in Isaac Lab, as another lab might write them: half at 20 Hz, and half at the control rate."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from phys2real.runs.run import Run
from phys2real.sim.engines import open_engine
from phys2real.sim.environment import PushTask
from phys2real.sim.servo import PATH_SEGMENTS
from phys2real.task.settings import MAX_ROD_SPEED, TaskSettings
from phys2real.task.state import State
from planted.catalogue import Plan
from planted.table import SECONDS, TICK, Table, conditions_for


def _override_paths(task: PushTask) -> torch.Tensor:
    """Make the rods follow the returned buffer of waypoints (n, PATH_SEGMENTS + 1, 2), whatever the action."""
    paths = torch.zeros(task.num_envs, PATH_SEGMENTS + 1, 2)
    own_command = task.command

    def command(state: State, action: torch.Tensor) -> torch.Tensor:
        own_command(state, action)  # it also stores the previous pose, at which a lost episode ends
        return paths

    task.command = command  # type: ignore[method-assign]
    return paths


def write_logs(plans: Sequence[Plan], folder: Path, seconds: float = SECONDS) -> None:
    """Simulate `plans`, which are all of one object, side by side. A log ends early if its object is lost."""
    run = Run.open(plans[0].object)
    conditions = conditions_for(run, plans)
    tables = [Table(plan, run, conditions.rows(slice(row, row + 1))) for row, plan in enumerate(plans)]
    settings = TaskSettings(rate=1 / TICK, max_step=MAX_ROD_SPEED * TICK)
    ticks = round(seconds / TICK)

    with open_engine("isaaclab", run.object_folder, settings, len(plans), ticks + 1, "cpu", groups=()) as env:
        env.task.script = conditions
        paths = _override_paths(env.task)
        env.reset()
        is_lost = torch.zeros(len(plans), dtype=torch.bool)
        for tick in range(ticks):
            poses = env.state.truth.pose.double().numpy()
            rods = env.state.rod.double().numpy()
            for row, table in enumerate(tables):
                if not is_lost[row]:
                    paths[row] = torch.tensor(table.tick(tick * TICK, poses[row], rods[row]))
            _, _, dones, _ = env.step(torch.zeros(len(plans), env.num_actions))
            is_lost |= dones.bool()

    for table in tables:
        is_dense = np.random.default_rng([table.plan.seed, 3]).random() < 0.5
        table.write(folder, is_dense)
