"""The real pushes of a triangle, from Zhou, Paolini, Bagnell and Mason."""

import os
from pathlib import Path

import numpy as np

from phys2real.core.errors import InputError
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.model import PushObject

DEFAULT_DATA = Path(os.environ.get("PHYS2REAL_DATA", Path(__file__).parents[3] / "shared/data"))
TRUE_COM = np.array([0.05, 0.05])
"""The triangle's centre of mass in its own frame [m]."""
MASS = 1.518
"""The triangle's mass [kg]."""
PUSHER_RADIUS = 0.001
"""The radius of the tip that pushed it [m]."""


def import_triangle(data: Path, folder: Path) -> PushObject:
    """Make an object folder of the triangle, in the frame that its logs use."""
    mesh = data / "pushes/triangle.stl"
    if not mesh.is_file():
        raise InputError(f"{data} does not hold the real data sets. See docs/development.md.")
    return import_mesh(mesh, folder, "triangle", MASS, keep_frame=True).obj


def log_paths(data: Path) -> list[Path]:
    """The logs, of which there is one for each support."""
    return sorted((data / "pushes").glob("*.csv"))
