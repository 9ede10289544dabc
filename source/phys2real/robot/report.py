"""The summary and the report of a deployment. Both are made from its folder, and count every attempt in it."""

import csv
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from phys2real.geometry.poses import to_base_frame
from phys2real.intervals import wilson
from phys2real.pages import REPORT_FILE, write_page
from phys2real.robot.records import Folder, Trial

COLUMNS = ("Trial", "Ended by", "Success", "Tight", "Pose error", "Time", "Pushed for", "CoM at the end")


def summarise(trials: Sequence[Trial]) -> dict[str, Any]:
    successes = sum(trial.success for trial in trials)
    return {
        "attempts": len(trials),
        "successes": successes,
        "success_rate": successes / len(trials) if trials else None,
        "success_interval": wilson(successes, len(trials)) if trials else None,
        "unaided_successes": sum(trial.success and not trial.interventions for trial in trials),
        "tight_successes": sum(trial.tight for trial in trials),
        "stops": dict(Counter(trial.stop for trial in trials).most_common()),
        "interventions": sum(len(trial.interventions) for trial in trials),
    }


def headline(trials: Sequence[Trial]) -> str:
    if not trials:
        return "No trial was attempted."
    summary = summarise(trials)
    low, high = summary["success_interval"]
    return (
        f"{summary['successes']} of {summary['attempts']} attempts succeeded (95% interval {low:.0%} to {high:.0%}), "
        f"{summary['unaided_successes']} of them with no intervention. "
        f"Ended by: {', '.join(f'{reason} {count}' for reason, count in summary['stops'].items())}. "
        f"Operator interventions: {summary['interventions']}."
    )


def row(trial: Trial) -> tuple[str, ...]:
    distance, angle = trial.position_error, trial.yaw_error
    return (
        str(trial.number),
        trial.stop,
        "yes" if trial.success else "no",
        "yes" if trial.tight else "no",
        "-" if distance is None or angle is None else f"{100 * distance:.1f} cm {math.degrees(angle):.1f}°",
        "-" if trial.time is None else f"{trial.time:.1f} s",
        "-" if trial.stop == "unfinished" else f"{trial.duration:.1f} s",
        str(trial.com or "-"),
    )


def _paths(folder: Folder, number: int) -> dict[str, list[tuple[float, float]]]:
    rows: list[dict[str, str]] = []
    if folder.log(number).is_file():
        with folder.log(number).open(newline="") as file:
            rows = list(csv.DictReader(file))[::5]
    return {
        name: [(float(row[f"{name}_x"]), float(row[f"{name}_y"])) for row in rows if row[f"{name}_y"]]
        for name in ("object", "pusher")
    }


def write_report(folder: Folder) -> None:
    deployment, trials = folder.deployment(), folder.trials()
    workspace = np.array(deployment.cell.workspace.outline())
    (near, right), (far, left) = workspace.min(axis=0) - 0.03, workspace.max(axis=0) + 0.03
    write_page(
        folder.path / REPORT_FILE,
        "robot/report.html.jinja",
        deployment.object,
        deployment=deployment,
        headline=headline(trials),
        columns=COLUMNS,
        trials=[(trial, row(trial), _paths(folder, trial.number)) for trial in trials],
        workspace=workspace,
        view=f"{-left:.3f} {-far:.3f} {left - right:.3f} {far - near:.3f}",
        placed=lambda pose: to_base_frame(deployment.outline, pose),
        degrees=math.degrees,
    )
