"""Reports are self-contained HTML pages with no scripts, in which users' text stays text."""

import base64
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import ArrayLike

from phys2real.files import write_whole

FORMAT_VERSION = 1
REPORT_FILE = "report.html"


def pairs(points: ArrayLike, separator: str = " ") -> str:
    """Format points (n, 2) as an SVG list of "x,y"."""
    return separator.join(f"{x:.4f},{y:.4f}" for x, y in np.asarray(points).reshape(-1, 2))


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
    write_whole(path, page.encode(errors="replace"))
