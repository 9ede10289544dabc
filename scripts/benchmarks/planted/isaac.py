"""Logs from the Franka in Isaac Lab, as another lab might write them: half at 20 Hz, and half at the control rate."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.planted.catalogue import Plan
from benchmarks.planted.table import SECONDS, TICK, Table, conditions_for
from phys2real.dynamics.servo import PATH_SEGMENTS
from phys2real.engines.opening import open_engine
from phys2real.runs.run import Run
from phys2real.task.settings import TaskSettings
from phys2real.task.state import State


def write_logs(plans: Sequence[Plan], folder: Path, seconds: float = SECONDS) -> None:
    """All `plans` are of one object."""
    run, ticks = Run.open(plans[0].object), round(seconds / TICK)
    drawn, settings = conditions_for(run, plans), TaskSettings(rate=1 / TICK, max_step=0.005)
    tables = [Table(plan, run, drawn.rows(slice(row, row + 1))) for row, plan in enumerate(plans)]
    with open_engine("isaaclab", run.object_folder, settings, len(plans), ticks + 1, "cpu", ()) as env:
        env.task.script = drawn
        paths = torch.zeros(len(plans), PATH_SEGMENTS + 1, 2)
        own_command = env.task.command

        def command(state: State, action: torch.Tensor) -> torch.Tensor:
            own_command(state, action)  # the task remembers the step
            return paths

        env.task.command = command  # type: ignore[method-assign]
        env.reset()
        is_upright = torch.ones(len(plans), dtype=torch.bool)
        for tick in range(ticks):
            poses, rods = env.state.truth.pose.double().numpy(), env.state.rod.double().numpy()
            for row in is_upright.nonzero()[:, 0].tolist():
                paths[row] = torch.tensor(tables[row].tick(tick * TICK, poses[row], rods[row]))
            is_upright &= ~env.step(torch.zeros(len(plans), 2))[2].bool()
    for table in tables:
        table.write(folder, is_dense=np.random.default_rng([table.plan.seed, 3]).random() < 0.5)
