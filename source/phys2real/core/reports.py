"""What the reports share: the HTML page, figures as SVG, and the confidence interval of a rate.

A report is one self-contained page with no scripts. Users' text in it is always escaped.
"""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from phys2real.core.files import write_whole
from phys2real.core.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
REPORT_FILE = "report.html"


def embedded(image: bytes, kind: str) -> str:
    """A data URL that holds an image of this kind, such as "png"."""
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def write_page(path: Path, template: str, title: str, **values: Any) -> None:
    """Fill a Jinja template, and write the page.

    Args:
        path: The file to write.
        template: The template's path inside the package.
        title: The page's title.
        **values: The template's other variables.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("phys2real", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["image"] = embedded
    templates.filters["svg"] = lambda svg: embedded(svg, "svg+xml")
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


def to_png(figure: "Figure") -> bytes:
    """The figure as a PNG file, cropped to its content."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100, bbox_inches="tight", metadata={"Software": None})
    return png.getvalue()


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a success rate."""
    from scipy import stats  # slow to import

    low, high = stats.binomtest(successes, trials).proportion_ci(0.95, method="wilson")
    return float(low), float(high)
