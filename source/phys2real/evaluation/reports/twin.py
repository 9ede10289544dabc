"""What `fit` found, as sentences and one table."""

from scipy import stats

from phys2real.core.text import counted, listed
from phys2real.estimation.system_id.measurement import shown
from phys2real.estimation.system_id.twin import QUANTITIES, Errors, Twin

PARAMETER_COLUMNS = ("Parameter", "Fitted ± sigma")
_ROWS = {
    "position_noise": "pose noise (position, yaw)",
    "yaw_noise": "pose noise (position, yaw)",
    "offset_x": "tracker offset (x, y)",
    "offset_y": "tracker offset (x, y)",
    "marker_x": "marker offset (x, y, yaw)",
    "marker_y": "marker offset (x, y, yaw)",
    "marker_yaw": "marker offset (x, y, yaw)",
    "com_x": "centre of mass (x, y)",
    "com_y": "centre of mass (x, y)",
}
"""The row of each quantity that shares one. Any other has a row of its own name."""


def twin_summary(twin: Twin, attempts: int) -> str:
    """Sentences on whether the twin, which was fitted to this many attempts, predicts better than the default one."""
    fitted = f"The twin of {twin.object}, fitted to {counted(attempts, 'attempt')},"
    tested = twin.prediction
    if tested is None:
        return f"{fitted} is untested: there are too few pushes to hold some out."
    if stats.binomtest(tested.better, tested.pushes).pvalue >= 0.05:
        verdict = "does not predict held-out pushes clearly better or worse"
    else:
        verdict = f"predicts held-out pushes {'better' if 2 * tested.better > tested.pushes else 'worse'}"
    text = (
        f"{fitted} {verdict} than the default simulation. It is closer on {tested.better:,} of {tested.pushes:,}, "
        f"and its median error is {_median(tested.after)}, against {_median(tested.before)}."
    )
    if tested.correction and tested.correction.is_kept:
        text += f" That includes a learned correction, which leaves {tested.correction.error_share:.0%} of the error."
    return text


def _median(errors: Errors) -> str:
    return f"{shown('mm', errors.position_median)} and {shown('°', errors.yaw_median)}"


def _cells(twin: Twin) -> dict[str, list[str | None]]:
    """Each row's figures, with None for those that the logs could not tell."""
    rows: dict[str, list[str | None]] = {}
    for name, quantity in QUANTITIES.items():
        estimate = getattr(twin, name)
        cell = shown(quantity.unit, estimate.mean, estimate.sigma) if estimate else None
        rows.setdefault(_ROWS.get(name, name.replace("_", " ")), []).append(cell)
    return rows


def parameter_rows(twin: Twin) -> list[tuple[str, str]]:
    """The cells under `PARAMETER_COLUMNS`, of what was measured."""
    return [(label, ", ".join(cell or "-" for cell in cells)) for label, cells in _cells(twin).items() if any(cells)]


def unmeasured(twin: Twin) -> str:
    """A sentence that lists what the logs could not tell. It is empty if they told all."""
    labels = [label.partition(" (")[0] for label, cells in _cells(twin).items() if not any(cells)]
    return f"Not measured, so training keeps its own range: {listed(labels)}." if labels else ""
