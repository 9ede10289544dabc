"""The stable resting poses of a solid on a table, its support polygon, and the frame that `import` gives it.

A pose is stable if the centre of mass is over a face of the convex hull, and a tilt of `MIN_TIP_ANGLE` does not topple
it. `import` keeps the file's pose if the solid settles within `MAX_SETTLING` of it. Otherwise it takes the pose with
the lowest centre of mass. `other_sides` lists the alternatives, which the stability check offers as remedies.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely
import trimesh
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.objects.leaning import Body, hull_of
from phys2real.objects.model import Axis, PushObject
from phys2real.objects.outline import Moments, plausible_coms, volume_covariance

CONTACT_HEIGHT = 0.001
"""A point this close to the table counts as resting on it, since a scan is no more exact [m]."""
ROUGH_CONTACT_HEIGHT = 0.003
"""The underside of a scan may be warped by this much [m]."""
FIRM_TIP_ANGLE = math.radians(20)
"""Pushed at the height of its centre of mass, an object tips at this angle on a table of friction 0.36."""
MAX_SETTLING = math.radians(10)
"""A pose that tilts no more than this before it comes to rest counts as kept."""
MIN_TIP_ANGLE = math.radians(5)
"""A pose counts as steady if it takes at least this tilt to topple it."""
UP: dict[Axis, Array] = {"x": np.eye(3)[0], "y": np.eye(3)[1], "z": np.eye(3)[2]}


def levelling(up: Array) -> Array:
    """The least rotation (3, 3) that turns `up` to +z."""
    return Rotation.align_vectors(UP["z"], up)[0].as_matrix()


def contact_height(triangles: Array) -> float:
    """How close to the table a point must be to rest on it [m], for `triangles` (n, 3, 3) that stand on z = 0.

    For a scan, the height takes in nine tenths of the uneven underside. A CAD model's underside is exactly flat, and
    gets `CONTACT_HEIGHT`.
    """
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    areas = np.linalg.norm(normals, axis=1)
    heights = triangles[..., 2].max(axis=1)
    is_underside = (np.abs(normals[:, 2]) > math.cos(MAX_SETTLING) * areas) & (heights < ROUGH_CONTACT_HEIGHT)
    is_exact = np.ptp(triangles[..., 2], axis=1) < 1e-6
    if areas[is_underside & is_exact].sum() >= areas[is_underside].sum() / 2:
        return CONTACT_HEIGHT
    height = np.quantile(heights[is_underside], 0.9, weights=areas[is_underside], method="inverted_cdf")
    return max(float(height), CONTACT_HEIGHT)


def support_of(vertices: Array, tolerance: float = CONTACT_HEIGHT) -> shapely.Polygon:
    """The convex area on which level `vertices` (n, 3) rest, grown by a hair so that it is never a mere line."""
    touching = vertices[vertices[:, 2] <= vertices[:, 2].min() + tolerance, :2]
    return shapely.multipoints(touching).convex_hull.buffer(1e-5, quad_segs=1)


def support_under(area: shapely.Polygon, com: Array) -> shapely.Polygon:
    """The convex `area`, widened where it is a knife's edge, so that the `com` (2,) is 1 mm inside it."""
    return area.union(shapely.Point(com).buffer(0.001, quad_segs=1)).convex_hull


def tip_angle(vertices: Array, com: Array) -> float:
    """How far level `vertices` can be tilted before they fall over [rad]; negative if they fall by themselves."""
    support = support_of(vertices)
    below_com = shapely.Point(com[:2])
    margin = support.exterior.distance(below_com)
    if not support.contains(below_com):
        margin = -margin
    com_height = com[2] - vertices[:, 2].min()
    return math.atan2(margin, com_height)


class RestingPoses:
    """The faces of the convex hull that have the centre of mass over them. A pose is the direction that points up."""

    def __init__(self, hull: trimesh.Trimesh, com: Array) -> None:
        self._hull = hull
        self._com = com
        faces = hull.nondegenerate_faces(height=1e-7)
        triangles = hull.triangles[faces]
        normals = hull.face_normals[faces]
        com_heights = ((triangles[:, 0] - com) * normals).sum(axis=1)
        projected_com = com + com_heights[:, None] * normals
        is_under_com = trimesh.triangles.points_to_barycentric(triangles, projected_com).min(axis=1) > -1e-6
        is_under_com[com_heights.argmin()] = True  # true of the nearest face, whatever the rounding
        self._ups = -normals[is_under_com]
        self._heights = com_heights[is_under_com]

    def tip_angle(self, up: Array) -> float:
        """How far the solid can be tilted from this pose before it falls over [rad]."""
        rotation = levelling(up)
        return tip_angle(self._hull.vertices @ rotation.T, rotation @ self._com)

    def near(self, up: Array) -> Array | None:
        """The steady pose that the solid settles into from `up`, or None if it falls over."""
        cosines = self._ups @ up
        for index in np.argsort(-cosines)[:32]:
            if cosines[index] > np.cos(MAX_SETTLING) and self.tip_angle(self._ups[index]) >= MIN_TIP_ANGLE:
                return self._ups[index]
        return None

    def com_height(self, up: Array) -> float:
        """How high the centre of mass is in this pose [m]."""
        return float(((self._com - self._hull.vertices) @ up).max())

    def is_firm(self, up: Array) -> bool:
        """Whether the solid settles from `up` into a pose that a push will not topple."""
        pose = self.near(up)
        return pose is not None and self.tip_angle(pose) >= FIRM_TIP_ANGLE

    def lowest(self) -> Array:
        """The pose with the lowest centre of mass; of equal ones, such as a plate's two, the nearest to z up."""
        return self._ups[np.argmin(self._heights - 1e-6 * self._ups[:, 2])]

    def first_steady(self, axes: Sequence[Axis]) -> tuple[Axis | None, Array]:
        """The first of `axes` that can stay up, and its pose; failing that None, and the lowest pose."""
        for axis in axes:
            pose = self.near(UP[axis])
            if pose is not None:
                return axis, pose
        return None, self.lowest()


def likely_up_axes(bounds: Array, stated: Axis | None, poses: RestingPoses) -> list[Axis]:
    """The axes to try as up, likeliest first.

    If the file states no axis, z comes first, with two exceptions for a model that does not stand on z = 0. It is taken
    to be drawn y up if it stands on y = 0, or if it is lower that way and would tip easily only with z up.

    Args:
        bounds: (2, 3): the mesh's bounding box, in its file's coordinates.
        stated: The up axis that the file states, if any.
        poses: The mesh's resting poses.
    """
    _, on_y, on_z = np.abs(bounds[0]) < 0.02 * np.ptp(bounds, axis=0)
    is_lower = poses.com_height(UP["y"]) < poses.com_height(UP["z"])
    is_y_up = not on_z and (on_y or (is_lower and poses.is_firm(UP["y"]) and not poses.is_firm(UP["z"])))
    first = stated or ("y" if is_y_up else "z")
    return [first, "z" if first == "y" else "y"]


def _edge_direction(outline: shapely.Polygon) -> float:
    """The angle [rad], up to quarter turns, along which most of the outline runs, or else its tightest box does."""
    edges = _complex_edges(outline.simplify(outline.length / 300))
    # Fourth powers make edges at right angles agree. Most things that people make have such edges.
    squared_lengths = np.abs(edges) ** 2
    agreement = (edges**4 / squared_lengths).sum() / squared_lengths.sum()
    if abs(agreement) < 0.3:
        agreement = _complex_edges(outline.oriented_envelope)[0] ** 4
    return np.angle(agreement) / 4


def _complex_edges(polygon: shapely.Polygon) -> np.ndarray:
    """The polygon's edges as complex numbers x + iy."""
    x, y = np.diff(polygon.exterior.coords, axis=0).T
    return x + 1j * y


def standard_frame(outline: shapely.Polygon, com: Array) -> Array:
    """The planar transform (3, 3) into the object's default frame.

    That frame is centred on the outline's bounding box. Its +y runs along the long side, towards the `com`.
    """
    direction = _edge_direction(outline)

    def centred(quarter_turns: int) -> Array:
        frame = trimesh.transformations.rotation_matrix(quarter_turns * math.pi / 2 - direction, UP["z"])[:3, :3]
        corners = np.array(outline.exterior.coords) @ frame[:2, :2].T
        frame[:2, 2] = -(corners.min(axis=0) + corners.max(axis=0)) / 2
        return frame

    def preference(frame: Array) -> tuple[bool, int]:
        width, length = np.ptp(np.array(outline.exterior.coords) @ frame[:2, :2].T, axis=0)
        _, com_y, _ = frame @ (*com[:2], 1.0)
        # With sides alike, as the T's are, the long axis is the one along which the mass is off centre.
        return length > 0.95 * width, round(com_y / (0.01 * length))

    candidates = [centred(quarter_turns) for quarter_turns in (0, 1, -1, 2)]  # the least turn wins a tie
    return max(candidates, key=preference)


_SAME_SIDE = np.cos(np.radians(5))


class RestingSide(NamedTuple):
    """An object as it would rest on another side."""

    obj: PushObject
    """Its outline is only the convex hull."""
    body: Body
    words: str
    """What to do with the real object."""
    options: str
    """The options of `import` that give this side, from the object's `mesh_to_import`."""


def other_sides(obj: PushObject, body: Body) -> Iterator[RestingSide]:
    """Each steady pose that options of `import` can ask for, apart from the present one. The lowest comes first."""
    # The pipeline chooses a pose along the file's axes.
    object_from_file = np.array(obj.mesh_to_import.transform)[:3, :3]
    object_from_file /= np.linalg.norm(object_from_file[:, 0])
    hull = trimesh.convex.convex_hull(hull_of(body.triangles.reshape(-1, 3)) @ object_from_file)
    poses = RestingPoses(hull, obj.centroid @ object_from_file)

    asked = {"--lay-flat": poses.lowest()} | {f"--up {axis}": poses.near(UP[axis]) for axis in ("z", "y", "x")}
    upright = {options: up for options, up in asked.items() if up is not None}
    by_axis_first = sorted(upright, key=lambda options: options == "--lay-flat")
    inverted = {f"{options} --upside-down": poses.near(-upright[options]) for options in by_axis_first}
    tried = [UP["z"]]
    for options, up_in_file in (upright | inverted).items():
        if up_in_file is None or (np.array(tried) @ (up := object_from_file @ up_in_file)).max() > _SAME_SIDE:
            continue
        tried.append(up)
        turned, turned_body = _resting_with(up, obj, body)
        words = (
            "turn it upside down"
            if up[2] < -0.9
            else f"lay it on the side that leaves it {turned.height * 100:.1f} cm high"
        )
        yield RestingSide(turned, turned_body, words, options)


def _resting_with(up: Array, obj: PushObject, body: Body) -> tuple[PushObject, Body]:
    """The object as `import` would describe it, with this direction (3,) of its present frame pointing up."""
    rotation = levelling(up)
    triangles = body.triangles @ rotation.T
    bottom = triangles[..., 2].min()
    triangles[..., 2] -= bottom
    x, y, z = rotation @ obj.centroid
    area = support_of(triangles.reshape(-1, 3), contact_height(triangles))
    support = support_under(area, np.array([x, y]))
    covariance = rotation @ volume_covariance(obj.unit_inertia) @ rotation.T
    region = plausible_coms(Moments(np.array([x, y]), covariance[:2, :2]), support)
    turned = Body(
        triangles, tuple(support.exterior.coords[:-1]), tuple(region.exterior.coords[:-1]), z - bottom, obj.mass
    )
    hull = tuple(shapely.multipoints(hull_of(triangles.reshape(-1, 3))[:, :2]).convex_hull.exterior.coords[:-1])
    description = {
        "height": turned.height,
        "outline": hull,
        "footprint": hull,
        "support": turned.support,
        "centroid": (x, y, turned.com_height),
        "unit_inertia": (rotation @ obj.unit_inertia @ rotation.T).tolist(),
        "com_region": turned.com_region,
    }
    return obj.model_copy(update=description), turned
