"""One self-contained HTML page, with no scripts, and the same figures as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phys2real.evaluation.comparison import Comparison
from phys2real.evaluation.envelope import Envelope
from phys2real.evaluation.evaluation import COLUMNS, COMPARISON_COLUMNS, LEGEND, Evaluation
from phys2real.evaluation.sweep import Point
from phys2real.files import write_json
from phys2real.methods.cases import Case
from phys2real.pages import REPORT_FILE, pairs, write_page
from phys2real.reports import figures
from phys2real.task.settings import ROD_RADIUS

RESULTS_FILE = "results.json"
PLAYBACK_SPEED = 2
_SHOWN_FIRST = ("filter", "fused", "rma", "vlm", "privileged", "dr")


def extras_to_json(sweep: Sequence[Point], envelope: Envelope | None, comparison: Comparison | None) -> dict[str, Any]:
    """Only those that were measured."""
    extras = {
        "sweep": [point.to_json() for point in sweep],
        "envelope": envelope and envelope.to_json(),
        "comparison": comparison and comparison.to_json(),
    }
    return {name: content for name, content in extras.items() if content}


def write_report(
    folder: Path,
    evaluations: Sequence[Evaluation],
    sweep: Sequence[Point] = (),
    envelope: Envelope | None = None,
    comparison: Comparison | None = None,
) -> None:
    """`evaluations` are of one run; each gets a section. A `sweep` and an `envelope` are around the first."""
    run = evaluations[0].run
    extras = extras_to_json(sweep, envelope, comparison)
    write_json(folder / RESULTS_FILE, {"evaluations": [evaluation.to_json() for evaluation in evaluations], **extras})
    write_page(
        folder / REPORT_FILE,
        "reports/evaluation.html.jinja",
        run.obj.name,
        run=run,
        sections=[
            (evaluation, [_case_view(evaluation, case) for case in evaluation.cases]) for evaluation in evaluations
        ],
        learning_curves=figures.learning_curves(run),
        sweeps=[(case.name, figures.sweep_curves(sweep, case)) for case in evaluations[0].cases if sweep],
        envelope=envelope,
        envelope_curves=envelope and figures.envelope_curves(envelope),
        comparison=comparison,
        columns=COLUMNS,
        comparison_columns=COMPARISON_COLUMNS,
        legend=LEGEND,
        playback_speed=PLAYBACK_SPEED,
    )


def _case_view(evaluation: Evaluation, case: Case) -> dict[str, Any]:
    method = next(method for method in _SHOWN_FIRST if (case.name, method) in evaluation.examples)
    trace, settings = evaluation.examples[case.name, method], evaluation.run.settings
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
