"""How a solid rests on a table, and the frame that this gives it."""

import math
from collections.abc import Sequence

import numpy as np
import shapely
import trimesh
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from phys2real.objects.importing.units import Axis

type Array = NDArray[np.float64]

CONTACT_HEIGHT = 0.001
"""What is this near the table counts as resting on it; a scan is no more exact [m]."""
MAX_SETTLING = math.radians(10)
"""A pose that tilts no more than this before it comes to rest counts as kept."""
MIN_TIP_ANGLE = math.radians(5)
UP: dict[Axis, Array] = {"x": np.eye(3)[0], "y": np.eye(3)[1], "z": np.eye(3)[2]}


def levelling(up: Array) -> Array:
    """The least rotation (3, 3) that turns `up` to +z."""
    return Rotation.align_vectors(UP["z"], up)[0].as_matrix()


def support_of(vertices: Array) -> shapely.Polygon:
    """The convex area on which level `vertices` (n, 3) rest, grown by a hair so that it is never a mere line."""
    touching = vertices[vertices[:, 2] <= vertices[:, 2].min() + CONTACT_HEIGHT, :2]
    return shapely.multipoints(touching).convex_hull.buffer(1e-5, quad_segs=1)


def tip_angle(vertices: Array, com: Array) -> float:
    """How far level `vertices` can be tilted before they fall over [rad]; negative if they fall by themselves."""
    support, below = support_of(vertices), shapely.Point(com[:2])
    margin = support.exterior.distance(below) * (1 if support.contains(below) else -1)
    return math.atan2(margin, com[2] - vertices[:, 2].min())


class RestingPoses:
    """The faces of the convex hull that have the centre of mass over them. A pose is the direction that points up."""

    def __init__(self, hull: trimesh.Trimesh, com: Array) -> None:
        self._hull, self._com = hull, com
        faces = hull.nondegenerate_faces(height=1e-7)
        triangles, normals = hull.triangles[faces], hull.face_normals[faces]
        heights = ((triangles[:, 0] - com) * normals).sum(axis=1)
        over = trimesh.triangles.points_to_barycentric(triangles, com + heights[:, None] * normals).min(axis=1) > -1e-6
        over[heights.argmin()] = True  # true of the nearest face, whatever the rounding
        self._ups, self._heights = -normals[over], heights[over]

    def tip_angle(self, up: Array) -> float:
        rotation = levelling(up)
        return tip_angle(self._hull.vertices @ rotation.T, rotation @ self._com)

    def near(self, up: Array) -> Array | None:
        """The steady pose that the solid settles into from `up`, or None if it falls over."""
        closeness = self._ups @ up
        nearest = (self._ups[index] for index in np.argsort(-closeness)[:32] if closeness[index] > np.cos(MAX_SETTLING))
        return next((pose for pose in nearest if self.tip_angle(pose) >= MIN_TIP_ANGLE), None)

    def lowest(self) -> Array:
        """The pose with the lowest centre of mass; of equal ones, such as a plate's two, the nearest to z up."""
        return self._ups[np.argmin(self._heights - 1e-6 * self._ups[:, 2])]

    def first_steady(self, axes: Sequence[Axis]) -> tuple[Axis | None, Array]:
        """The first of `axes` that can stay up, and its pose; failing that None, and the lowest pose."""
        for axis in axes:
            if (pose := self.near(UP[axis])) is not None:
                return axis, pose
        return None, self.lowest()


def likely_up_axes(bounds: Array, stated: Axis | None) -> list[Axis]:
    """`bounds` (2, 3) are in the file's coordinates. A model that stands on y = 0, and not on z = 0, was drawn y up."""
    _, on_y, on_z = np.abs(bounds[0]) < 0.02 * np.ptp(bounds, axis=0)
    first = stated or ("y" if on_y and not on_z else "z")
    return [first, "z" if first == "y" else "y"]


def standard_frame(outline: shapely.Polygon, com: Array) -> Array:
    """The turn and shift (3, 3) in the plane that centre the outline's box, with +y along it towards the heavy end."""
    edges = np.diff(outline.simplify(outline.length / 300).exterior.coords, axis=0) @ (1, 1j)
    # Fourth powers make edges at right angles agree. Most things that people make have such edges.
    agreement = (edges**4 / np.abs(edges) ** 2).sum() / (np.abs(edges) ** 2).sum()
    if abs(agreement) < 0.3:
        agreement = (np.diff(outline.oriented_envelope.exterior.coords[:2], axis=0) @ (1, 1j))[0] ** 4
    skew = np.angle(agreement) / 4

    candidates = []
    for quarter in (0, 1, -1, 2):  # the least turn wins a tie
        frame = trimesh.transformations.rotation_matrix(quarter * math.pi / 2 - skew, UP["z"])[:3, :3]
        corners = np.array(outline.exterior.coords) @ frame[:2, :2].T
        frame[:2, 2] = -(corners.min(axis=0) + corners.max(axis=0)) / 2
        width, length = np.ptp(corners, axis=0)
        offset = (frame @ (*com[:2], 1.0))[:2]
        # With sides alike, as the T's are, the long axis is the one along which the mass is off centre.
        candidates.append((length > 0.95 * width, round(offset[1] / (0.01 * length)), frame))
    return max(candidates, key=lambda candidate: candidate[:2])[2]
