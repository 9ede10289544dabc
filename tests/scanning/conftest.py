from pathlib import Path

import numpy as np
import pytest
import shapely
from rendered_video import Studio, Walk

from phys2real.objects.prism import extrude
from phys2real.scanning.views import CameraView


@pytest.fixture(scope="session")
def ell():
    """The outline of a block that differs from its mirror image."""
    return shapely.union(shapely.box(-0.035, -0.07, 0.0, 0.07), shapely.box(-0.035, 0.035, 0.045, 0.07))


@pytest.fixture(scope="session")
def block(ell):
    return extrude(ell, 0.03)


@pytest.fixture(scope="session")
def on_the_sheet(block):
    return Studio(block)


@pytest.fixture(scope="session")
def views_of():
    """The true views of a walk around a point."""

    def views(walk: Walk, target=(0, 0, 0.015), folder=Path()):
        intrinsics = walk.intrinsics + np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
        cameras = enumerate(walk.cameras(np.array(target)), start=1)
        return [CameraView(folder / f"{number:03d}.jpg", walk.size, intrinsics, *camera) for number, camera in cameras]

    return views


@pytest.fixture(scope="session")
def quietly():
    return lambda *progress: None
