"""Matplotlib figures as SVG for the reports, all in one style."""

import io

import matplotlib as mpl
from matplotlib.figure import Figure


def as_svg(figure: Figure) -> bytes:
    """With one legend on top, made of the first axes' labels. The same figure gives the same bytes."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    labelled = dict(zip(*figure.axes[0].get_legend_handles_labels()[::-1], strict=True))
    figure.legend(labelled.values(), labelled, loc="outside upper center", ncols=len(labelled), frameon=False)
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "phys2real"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
