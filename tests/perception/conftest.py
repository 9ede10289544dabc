import pytest
import shapely
import trimesh
from depth_scenes import Studio

from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.simulated_cell.rendering import Placed, RenderedBody
from phys2real.objects.model import find_object
from phys2real.perception.depth.surface import SurfaceModel, require_mesh


@pytest.fixture(scope="session")
def studio():
    return Studio()


@pytest.fixture(scope="session")
def shapes(tblock):
    """A mesh and its surface, by name."""
    box = trimesh.creation.box(bounds=[(-0.04, -0.07, 0.0), (0.04, 0.07, 0.04)])
    can = trimesh.creation.cylinder(0.045, segment=[(0, 0, 0), (0, 0, 0.06)], sections=64)
    found = {"tblock": (require_mesh(find_object("tblock")), tblock.outline)}
    for name, mesh in (("box", box), ("can", can)):
        found[name] = mesh, shapely.MultiPoint(mesh.vertices[:, :2]).convex_hull.exterior.coords[:-1]
    return {name: (mesh, SurfaceModel.of_mesh(mesh, outline)) for name, (mesh, outline) in found.items()}


@pytest.fixture(scope="session")
def thing(shapes):
    """One of `shapes`, at a pose and ready to be drawn."""

    def placed(name, pose, scale=1.0, **looks):
        body = RenderedBody(shapes[name][0].copy().apply_scale(scale), (0.7, 0.4, 0.2), **looks)
        return Placed(body, planar_transform(pose, 0.0))

    return placed
