"""Logs from the planar engine, quickly and of any length. They flatter `diagnose`: take no accuracy from them."""

from pathlib import Path

import numpy as np

from benchmarks.planted.catalogue import Plan
from benchmarks.planted.table import SECONDS, TICK, Table, conditions_for
from phys2real.geometry.poses import moved, to_object_frame
from phys2real.quiet import start_warp_quietly
from phys2real.runs.run import Run
from phys2real.twin.replay import push


def write_log(plan: Plan, folder: Path, seconds: float = SECONDS, is_dense: bool = True) -> Path:
    """A long one pushes the object to the goal and back, over and over."""
    start_warp_quietly()
    drawn = conditions_for(run := Run.open(plan.object), [plan])
    table, pose, rod = Table(plan, run, drawn), np.array(plan.start), drawn.rod_start[0].double().numpy()
    contact = np.array([[*plan.com, drawn.support_radius.item(), drawn.rod_friction.item()]])
    for tick in range(round(seconds / TICK)):
        legs, into_leg = divmod(tick, round(SECONDS / TICK))
        if not into_leg:
            table.aim((plan.goal, plan.start)[legs % 2])
        path = table.tick(tick * TICK, pose, rod)
        motion = push(run.obj, run.settings.pusher.radius, to_object_frame(path, pose)[None], contact)[0]
        pose, rod = moved(pose, motion), path[-1]
    return table.write(folder, is_dense)
