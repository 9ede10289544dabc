"""Building MuJoCo scenes: the object, the table and the obstacles, as elements of an MJCF document.

The MuJoCo engine and the simulated cell both use these. They edit XML, and not an `MjSpec`, because the cell's
simulator takes its scene as XML. A scene needs a `worldbody` and an `asset` element. Lengths are in metres, and the
world frame is the robot's base frame.
"""

import xml.etree.ElementTree as ET
from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import ArrayLike

from phys2real.geometry.arrays import Array, Point, Vector3
from phys2real.objects.model import PushObject
from phys2real.objects.prism import convex_pieces
from phys2real.task.surroundings import Obstacle

FLOOR_DEPTH = 0.75
"""The floor is this far below a table that has edges [m]."""
_TABLE_THICKNESS = 0.04
_SOLE_HEIGHT = 1e-4
"""A collider's sole is made of its corners that are lower than this [m]."""
_BROAD_SOLE = 0.002
"""A sole of a greater area than this [m²] gets a small sphere at each corner."""
_SPHERE_RADIUS = 0.001


def attribute(numbers: ArrayLike) -> str:
    """One number or an array of them, as the text of an MJCF attribute."""
    return " ".join(f"{number:.9g}" for number in np.ravel(numbers))


def find(parent: ET.Element, path: str) -> ET.Element:
    """The first element at this XPath, which must exist."""
    found = parent.find(path)
    assert found is not None, path
    return found


def prism_colliders(polygon: ArrayLike, bottom: float, top: float) -> list[Array]:
    """The convex pieces of an upright prism, each as its corners (n, 3).

    Args:
        polygon: The corners (n, 2) of a simple polygon, which need not be convex.
        bottom: The height of the prism's lower face.
        top: The height of its upper face.
    """
    pieces = (piece.exterior.coords[:-1] for piece in convex_pieces(shapely.Polygon(polygon)))
    return [np.array([(x, y, z) for z in (bottom, top) for x, y in piece]) for piece in pieces]


def _is_box(corners: Array) -> bool:
    is_extreme = np.isclose(corners, corners.min(axis=0)) | np.isclose(corners, corners.max(axis=0))
    return len(corners) == 8 and bool(is_extreme.all())


def add_convex(scene: ET.Element, body: ET.Element, name: str, corners: Array) -> ET.Element:
    """Add a convex geom to a body, and return it. An axis-aligned box becomes a box, and any other shape a mesh.

    Args:
        scene: The MJCF document.
        body: The body that gets the geom.
        name: A name for the mesh, which no other mesh of the scene has.
        corners: (n, 3): the points whose convex hull is the shape, in the body's frame.
    """
    lower, upper = corners.min(axis=0), corners.max(axis=0)
    if _is_box(corners):
        centre, half_size = (lower + upper) / 2, (upper - lower) / 2
        return ET.SubElement(body, "geom", type="box", pos=attribute(centre), size=attribute(half_size))
    ET.SubElement(find(scene, "asset"), "mesh", name=name, vertex=attribute(corners))
    return ET.SubElement(body, "geom", type="mesh", mesh=name)


def add_object(scene: ET.Element, obj: PushObject, colliders: Sequence[Array], name: str = "object") -> ET.Element:
    """Add the object as a free body with its nominal mass and centre of mass, and return that body.

    Args:
        scene: The MJCF document.
        obj: The object's mass properties.
        colliders: The corners (n, 3) of each of its convex colliders, in the object's frame.
        name: The name of the body and of its free joint.
    """
    body = ET.SubElement(find(scene, "worldbody"), "body", name=name, pos="0.5 0.4 0.4")
    ET.SubElement(body, "freejoint", name=name)
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = obj.unit_inertia
    moments = obj.mass * np.array([xx, yy, zz, xy, xz, yz])
    # An offset that is not zero keeps MuJoCo from compiling the body as one whose centre of mass cannot be moved.
    com = np.add(obj.centroid, 1e-4)
    ET.SubElement(body, "inertial", pos=attribute(com), mass=attribute(obj.mass), fullinertia=attribute(moments))
    for index, corners in enumerate(colliders):
        add_convex(scene, body, f"{name}{index}", corners)
    # MuJoCo supports a mesh on three of its lowest corners. On a broad sole they keep changing, so the object creeps.
    for corners in colliders:
        sole = shapely.MultiPoint(corners[corners[:, 2] < _SOLE_HEIGHT, :2]).convex_hull
        if not _is_box(corners) and sole.area > _BROAD_SOLE:
            for x, y in sole.simplify(_SPHERE_RADIUS).exterior.coords[:-1]:
                position = attribute((x, y, _SPHERE_RADIUS - _SOLE_HEIGHT))
                ET.SubElement(body, "geom", type="sphere", size=attribute(_SPHERE_RADIUS), pos=position)
    return body


def add_table(scene: ET.Element, polygon: Sequence[Point], origin: Vector3 = (0.0, 0.0, 0.0)) -> ET.Element:
    """Add a fixed body named "table", and return it. Its geoms have priority 1, so their friction is the contact's.

    Args:
        scene: The MJCF document.
        polygon: The corners of the table top, which is then a slab above a floor. With none, it is an endless plane.
        origin: The body's origin, which is a point of the table top. A caller may tilt the table about it.
    """
    body = ET.SubElement(find(scene, "worldbody"), "body", name="table", pos=attribute(origin))
    ET.SubElement(body, "geom", type="plane", size="2 2 1", pos=attribute([0, 0, -FLOOR_DEPTH if polygon else 0.0]))
    if polygon:
        for index, corners in enumerate(prism_colliders(np.subtract(polygon, origin[:2]), -_TABLE_THICKNESS, 0.0)):
            add_convex(scene, body, f"table{index}", corners)
    for geom in body:
        geom.set("priority", "1")
    return body


def add_obstacles(scene: ET.Element, obstacles: Sequence[Obstacle], table_height: float = 0.0) -> ET.Element:
    """Add a fixed body named "obstacles", with a solid prism for each, and return it.

    Args:
        scene: The MJCF document.
        obstacles: Their polygons in the robot's base frame, and their heights.
        table_height: The height of the table top on which they stand.
    """
    body = ET.SubElement(find(scene, "worldbody"), "body", name="obstacles", pos=attribute([0, 0, table_height]))
    for number, obstacle in enumerate(obstacles):
        for index, corners in enumerate(prism_colliders(obstacle.polygon, 0.0, obstacle.top)):
            add_convex(scene, body, f"obstacle{number}-{index}", corners)
    return body
