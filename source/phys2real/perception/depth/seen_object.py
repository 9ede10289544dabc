"""An object that is known only from the camera, and the folder that is made of it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
import trimesh
from scipy import ndimage
from scipy.spatial import KDTree

from phys2real.core.files import write_whole
from phys2real.geometry.arrays import Array
from phys2real.objects.folder import write_object_folder
from phys2real.objects.meshes import marching_cubes, outward_mesh
from phys2real.objects.model import CAMERA_PICTURE, PushObject, flat_object
from phys2real.objects.prism import prism_cells, prism_pieces
from phys2real.perception.depth import drawing
from phys2real.perception.depth.frame import DepthFrame
from phys2real.perception.depth.surface import Surface

_MOST_CUBES = 150_000


@dataclass(frozen=True)
class SeenObject:
    """All of its surface that has been seen so far, and the frame in which it was first seen."""

    surface: Surface
    frame: DepthFrame
    camera_from_object: Array
    """(4, 4), in that frame."""

    def description(self, name: str, mass: float) -> PushObject:
        """The object as a prism of its outline and height, with this mass [kg]."""
        height = round(float(np.percentile(self.surface.points[:, 2], 99)), 4)
        return flat_object(name, self.surface.outline.exterior.coords[:-1], height, mass)

    def write_folder(self, folder: Path, obj: PushObject) -> None:
        """Fill `folder`, which exists, for the object that `description` gave."""
        write_object_folder(folder, obj, solid_of(self.surface), prism_pieces(obj), prism_cells(obj))
        picture = drawing.picture_of(self.frame)
        drawing.draw_envelope(picture, self.frame, self.surface, self.camera_from_object)
        drawing.draw_object(picture, self.frame, self.surface, self.camera_from_object, has_yaw=True)
        drawing.draw_caption(picture, "Green: the object. Orange: where more of it may hide. Arrow: +y.")
        write_whole(folder / CAMERA_PICTURE, drawing.encoded(picture, ".png"))


def solid_of(surface: Surface) -> trimesh.Trimesh:
    """A closed mesh that fills the outline from the table up to the surface, less what is in front of the surface."""
    left, bottom, right, top = surface.outline.bounds
    size = max(surface.spacing, ((right - left) * (top - bottom) * surface.height / _MOST_CUBES) ** (1 / 3))
    lower = np.array([left, bottom, 0.0]) - 1.5 * size
    shape = np.ceil((np.array([right, top, surface.height]) - lower) / size).astype(int) + 2
    cubes = lower + size * np.moveaxis(np.indices(shape), 0, -1)
    x, y, _ = np.moveaxis(cubes[:, :, 0], -1, 0)
    to_outline = shapely.distance(surface.outline.exterior, shapely.points(x, y))
    beside = np.where(shapely.contains_xy(surface.outline, x, y), -to_outline, to_outline)

    tops = np.zeros(shape[:2])
    columns = np.rint((surface.points[:, :2] - lower[:2]) / size).astype(int).clip(0, shape[:2] - 1)
    np.maximum.at(tops, tuple(columns.T), surface.points[:, 2])
    nearest_known = ndimage.distance_transform_edt(tops == 0, return_distances=False, return_indices=True)
    tops = ndimage.median_filter(tops[tuple(nearest_known)], 3)

    gaps, nearest = KDTree(surface.points).query(cubes, distance_upper_bound=6 * size, eps=0.5)
    nearest *= np.isfinite(gaps)
    in_front = np.sum((cubes - surface.points[nearest]) * surface.normals[nearest], axis=-1)
    in_front[~(in_front > 0.7 * gaps)] = -1.0  # only a cube that is squarely in front of a point was seen to be empty
    z = cubes[..., 2]
    distance = np.maximum.reduce(np.broadcast_arrays(beside[..., None], z - tops[..., None], -z, in_front))
    vertices, faces = marching_cubes(distance / size)
    return outward_mesh(lower + size * vertices, faces)
