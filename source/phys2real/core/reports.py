"""Reports are self-contained HTML pages with no scripts, in which users' text stays text.

Matplotlib figures as SVG for the reports, all in one style.

The interval that goes with every rate.
"""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from numpy.typing import ArrayLike

from phys2real.core.files import write_whole
from phys2real.core.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
REPORT_FILE = "report.html"


def pairs(points: ArrayLike, separator: str = " ") -> str:
    """Format points (n, 2) as an SVG list of "x,y"."""
    return separator.join(f"{x:.4f},{y:.4f}" for x, y in np.asarray(points).reshape(-1, 2))


def view_box(points: ArrayLike, margin: float) -> str:
    """The SVG viewBox that holds points (n, 2) of the robot's base frame, with a `margin` around them [m].

    The pages show the robot's x upwards and its y to the left.
    """
    shown = np.asarray(points).reshape(-1, 2)
    shown = shown[np.isfinite(shown).all(axis=1)]
    near, right = shown.min(axis=0) - margin
    far, left = shown.max(axis=0) + margin
    return f"{-left:.3f} {-far:.3f} {left - right:.3f} {far - near:.3f}"


def embedded(image: bytes, kind: str) -> str:
    """A data URL that holds an image of this kind, such as "png"."""
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def write_page(path: Path, template: str, title: str, **values: Any) -> None:
    """Fill the Jinja `template`, which is a path inside the package, with `values`, and write it to `path`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("phys2real", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["image"] = embedded
    templates.filters["svg"] = lambda svg: embedded(svg, "svg+xml")
    templates.filters["pairs"] = pairs
    page = templates.get_template(template).render(title=title, format_version=FORMAT_VERSION, **values)
    write_whole(path, printable(page).encode())


def as_svg(figure: "Figure") -> bytes:
    """The figure as SVG, with a legend of the first axes' labels on top. The same figure gives the same bytes."""
    import matplotlib as mpl  # slow to import, and most reports have no plot

    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))  # a label that repeats is listed once
    figure.legend(entries.values(), entries.keys(), loc="outside upper center", ncols=len(entries), frameon=False)
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "phys2real"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval."""
    from scipy import stats  # slow to import

    low, high = stats.binomtest(successes, trials).proportion_ci(0.95, method="wilson")
    return float(low), float(high)
