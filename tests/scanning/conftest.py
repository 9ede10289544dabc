from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import shapely
from PIL import Image
from rendered_video import ORBIT, FilmSet, Walk

from phys2real.objects.prism import extrude
from phys2real.scanning.options import DEFAULT_MODEL
from phys2real.scanning.views import CameraView


@pytest.fixture(scope="session")
def ell():
    """The outline of a block that differs from its mirror image."""
    return shapely.union(shapely.box(-0.035, -0.07, 0.0, 0.07), shapely.box(-0.035, 0.035, 0.045, 0.07))


@pytest.fixture(scope="session")
def block(ell):
    return extrude(ell, 0.03)


@pytest.fixture(scope="session")
def views_of():
    """The true views of a walk around a point."""

    def views(walk: Walk, target=(0, 0, 0.015), folder=Path()):
        intrinsics = walk.intrinsics + np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
        cameras = enumerate(walk.cameras(np.array(target)), start=1)
        return [CameraView(folder / f"{number:03d}.jpg", walk.size, intrinsics, *camera) for number, camera in cameras]

    return views


@pytest.fixture(scope="session")
def photographed(tmp_path_factory, block, views_of):
    """The true views of flawless photos of the block on the marker sheet."""
    film_set = FilmSet(block)
    views = views_of(ORBIT, folder=tmp_path_factory.mktemp("photos"))
    for view in views:
        picture = film_set.photograph(ORBIT.intrinsics, ORBIT.size, view.rotation, view.position)
        Image.fromarray(picture).save(view.path, quality=95)
    return views


@pytest.fixture(scope="session")
def sam_2():
    """The name of the default segmentation model, once it is downloaded."""
    try:
        for name in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(DEFAULT_MODEL, name)
    except OSError:
        pytest.skip("SAM 2 cannot be downloaded")
    return DEFAULT_MODEL


@pytest.fixture(scope="session")
def quietly():
    return lambda *progress: None
