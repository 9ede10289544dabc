"""One self-contained HTML page, with no scripts, and the same figures as JSON."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from phys2real.evaluation import figures
from phys2real.evaluation.evaluation import COLUMNS, LEGEND, Evaluation
from phys2real.evaluation.protocol import Case
from phys2real.files import FORMAT_VERSION, write_json, write_whole
from phys2real.pushing.settings import ROD_RADIUS

REPORT_FILE = "report.html"
RESULTS_FILE = "results.json"
PLAYBACK_SPEED = 2
_SHOWN_FIRST = ("fused", "rma", "vlm", "privileged", "dr")


def write_report(folder: Path, evaluations: Sequence[Evaluation]) -> None:
    """`evaluations` are of one run; each gets a section."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("phys2real", "evaluation"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["svg"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    run = evaluations[0].run
    page = templates.get_template("report.html.jinja").render(
        run=run,
        sections=[
            (evaluation, [_case_view(evaluation, case) for case in evaluation.cases]) for evaluation in evaluations
        ],
        learning_curves=figures.learning_curves(run),
        columns=COLUMNS,
        legend=LEGEND,
        playback_speed=PLAYBACK_SPEED,
        format_version=FORMAT_VERSION,
    )
    write_json(folder / RESULTS_FILE, {"evaluations": [evaluation.to_json() for evaluation in evaluations]})
    write_whole(folder / REPORT_FILE, page.encode())


def _pairs(points: Any, separator: str) -> str:
    return separator.join(f"{x:.4f},{y:.4f}" for x, y in np.asarray(points))


def _case_view(evaluation: Evaluation, case: Case) -> dict[str, Any]:
    method = next(method for method in _SHOWN_FIRST if (case.name, method) in evaluation.examples)
    trace, settings = evaluation.examples[case.name, method], evaluation.run.info.settings
    pose, rod, workspace = trace.pose[0].numpy(), trace.rod[0].numpy(), settings.workspace
    bearing = np.linspace(-workspace.half_angle, workspace.half_angle, 48)
    arc = np.stack([np.cos(bearing), np.sin(bearing)], axis=1)
    return {
        "name": case.name,
        "method": method,
        "cdfs": figures.error_cdfs(evaluation, case),
        "estimates": figures.com_estimates(evaluation, case, method),
        "push": {
            "seconds": evaluation.steps * settings.period / PLAYBACK_SPEED,
            "workspace": _pairs(np.concatenate([workspace.outer * arc, workspace.inner * arc[::-1]]), " "),
            "outline": _pairs(evaluation.run.obj.outline, " "),
            "goal": trace.goal[0, :2].tolist(),
            "goal_degrees": np.degrees(trace.goal[0, 2].item()),
            "com": trace.com[0].tolist(),
            "positions": _pairs(pose[:, :2], ";"),
            "degrees": ";".join(f"{yaw:.1f}" for yaw in np.degrees(np.unwrap(pose[:, 2]))),
            "beliefs": _pairs(trace.belief[0, :, 0], ";") if method != "dr" else None,
            "rod": _pairs(rod, ";"),
            "rod_trail": _pairs(rod, " "),
            "rod_radius": ROD_RADIUS,
        },
    }
