"""Matplotlib figures as SVG for the reports, all in one style."""

import io

import matplotlib as mpl
from matplotlib.figure import Figure


def as_svg(figure: Figure) -> bytes:
    """The figure as SVG, with a legend of the first axes' labels on top. The same figure gives the same bytes."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))  # a label that repeats is listed once
    figure.legend(entries.values(), entries.keys(), loc="outside upper center", ncols=len(entries), frameon=False)
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "phys2real"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
