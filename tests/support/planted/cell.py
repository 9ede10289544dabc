"""Logs from `deploy --robot sim`, with all of its columns."""

import csv
import tempfile
from pathlib import Path

import numpy as np

from phys2real.commands.main import main
from phys2real.geometry.offsets import OFFSET_PARTS
from phys2real.hardware.simulated_cell.faults import Flaws
from planted.catalogue import Plan
from planted.clocks import rows_logged

SECONDS = 16
FORCE_BIAS = 2.0
"""By how much the arm's estimate of force is off, depending on its posture [N]."""
POSE_COLUMNS = ("object_x", "object_y", "object_yaw")


def _plant_arguments(plan: Plan) -> list[str]:
    """The values of `--plant` that stage this plan."""
    flaws = dict(zip(("start_x", "start_y", "start_yaw"), plan.start, strict=True))
    flaws |= dict(zip(("com_x", "com_y"), plan.com, strict=True))
    flaws |= dict(zip(OFFSET_PARTS, plan.offset(), strict=True))
    flaws["force_bias"] = FORCE_BIAS
    flaws["table_friction"] = plan.table_friction
    flaws["object_mass"] = plan.mass
    if plan.kind in Flaws.model_fields:
        flaws[plan.kind] = plan.size
    return [f"{name}={value}" for name, value in flaws.items()]


def write_log(plan: Plan, folder: Path) -> None:
    """Deploy one trial, and write its log into `folder` under the plan's name."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--robot", "sim", "--scenario", "random", "--seed", str(plan.seed), "--seconds", str(SECONDS)]
        status = main(["deploy", plan.object, *options, "--out", scratch, "--plant", *_plant_arguments(plan)])
        if status != 0:
            raise SystemExit(f"{plan.name} could not be deployed.")
        rows = list(csv.DictReader(Path(scratch, "trial-001.csv").read_text().splitlines()))

    times = np.array([float(row["t"]) for row in rows])
    with (folder / f"{plan.name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row, pose_row in zip(rows, rows_logged(plan, times), strict=True):
            writer.writerow(row | {name: rows[pose_row][name] for name in POSE_COLUMNS})
