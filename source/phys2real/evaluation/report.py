"""One self-contained HTML page, with no scripts, and the same figures as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phys2real.control.cases import Case
from phys2real.evaluation import figures
from phys2real.evaluation.evaluation import COLUMNS, LEGEND, Evaluation
from phys2real.files import write_json
from phys2real.pages import REPORT_FILE, pairs, write_page
from phys2real.pushing.settings import ROD_RADIUS

RESULTS_FILE = "results.json"
PLAYBACK_SPEED = 2
_SHOWN_FIRST = ("fused", "rma", "vlm", "privileged", "dr")


def write_report(folder: Path, evaluations: Sequence[Evaluation]) -> None:
    """`evaluations` are of one run; each gets a section."""
    run = evaluations[0].run
    write_json(folder / RESULTS_FILE, {"evaluations": [evaluation.to_json() for evaluation in evaluations]})
    write_page(
        folder / REPORT_FILE,
        "evaluation/report.html.jinja",
        run.obj.name,
        run=run,
        sections=[
            (evaluation, [_case_view(evaluation, case) for case in evaluation.cases]) for evaluation in evaluations
        ],
        learning_curves=figures.learning_curves(run),
        columns=COLUMNS,
        legend=LEGEND,
        playback_speed=PLAYBACK_SPEED,
    )


def _case_view(evaluation: Evaluation, case: Case) -> dict[str, Any]:
    method = next(method for method in _SHOWN_FIRST if (case.name, method) in evaluation.examples)
    trace, settings = evaluation.examples[case.name, method], evaluation.run.info.settings
    pose, rod, workspace = trace.pose[0].numpy(), trace.rod[0].numpy(), settings.workspace
    return {
        "name": case.name,
        "method": method,
        "cdfs": figures.error_cdfs(evaluation, case),
        "estimates": figures.com_estimates(evaluation, case, method),
        "push": {
            "seconds": evaluation.steps * settings.period / PLAYBACK_SPEED,
            "workspace": pairs(workspace.outline()),
            "outline": pairs(evaluation.run.obj.outline),
            "goal": trace.goal[0, :2].tolist(),
            "goal_degrees": np.degrees(trace.goal[0, 2].item()),
            "com": trace.com[0].tolist(),
            "positions": pairs(pose[:, :2], ";"),
            "degrees": ";".join(f"{yaw:.1f}" for yaw in np.degrees(np.unwrap(pose[:, 2]))),
            "beliefs": pairs(trace.belief[0, :, 0], ";") if method != "dr" else None,
            "rod": pairs(rod, ";"),
            "rod_trail": pairs(rod),
            "rod_radius": ROD_RADIUS,
        },
    }
