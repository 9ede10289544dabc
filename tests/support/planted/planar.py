"""Logs from the planar engine, quickly and of any length. They flatter `diagnose`: take no accuracy from them."""

import itertools
from pathlib import Path

import numpy as np

from phys2real.core.processes import start_warp_quietly
from phys2real.estimation.system_id.replay import ReplayModel
from phys2real.geometry.poses import to_object_frame
from phys2real.objects.feet import Mechanics
from phys2real.runs.run import Run
from planted.catalogue import Plan
from planted.table import SECONDS, TICK, Table, conditions_for


def write_log(plan: Plan, folder: Path, seconds: float = SECONDS, is_dense: bool = True) -> Path:
    """Write the plan's log into `folder`. A long one pushes the object to the goal and back, over and over."""
    start_warp_quietly()
    run = Run.open(plan.object)
    conditions = conditions_for(run, [plan])
    table = Table(plan, run, conditions)
    mechanics = Mechanics(*(values.numpy() for values in conditions.mechanics))
    physics = ReplayModel(run.obj, run.settings.pusher.radius, mechanics)
    pose = np.array(plan.start)
    rod = conditions.rod_start[0].double().numpy()
    goals = itertools.cycle([plan.goal, plan.start])
    ticks_per_trial = round(SECONDS / TICK)
    for tick in range(round(seconds / TICK)):
        if tick % ticks_per_trial == 0:
            table.start_trial(next(goals))
        path = table.tick(tick * TICK, pose, rod)
        pose = physics.push(pose[None], to_object_frame(path, pose)[None])[0, 0]
        rod = path[-1]
    return table.write(folder, is_dense)
