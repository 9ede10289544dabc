"""The meshes and the colours that the browser and the videos share."""

import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
import trimesh
from PIL import ImageColor

from phys2real.core.belief import Belief
from phys2real.core.top_view import OBJECT_COLOURS
from phys2real.geometry.arrays import Array
from phys2real.objects.fr3 import FLANGE_OFFSET, link_poses, pushing_posture
from phys2real.objects.model import ASSETS, COLOURED_FILE, MESH_FILE, PushObject
from phys2real.objects.prism import extrude
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.task.goals import Region
from phys2real.task.surroundings import Layout
from phys2real.viewer.scene import Scenery

type Colour = tuple[int, int, int]

FRANKA_LOOKS = ASSETS / "fr3" / "looks.npz"
OBJECT: Colour = (217, 125, 54)
TABLE: Colour = (196, 201, 206)
FLOOR: Colour = (70, 78, 90)
OBSTACLE: Colour = (95, 105, 125)
GOAL: Colour = (0, 158, 115)
EDITED: Colour = (240, 228, 66)
ROUTE: Colour = (125, 50, 200)
PATH: Colour = (70, 70, 80)
BELIEF: Colour = (0, 114, 178)
BELIEF_ON_COLOURS: Colour = (255, 205, 40)
WEIGHT: Colour = (200, 30, 30)
GOAL_OPACITY = 0.35
TABLE_CENTRE = (0.4, 0.0, -0.02)
TABLE_SIZE = (1.25, 1.7, 0.04)
EYE = (1.42, 0.4, 0.76)
LOOK_AT = (0.42, 0.0, 0.17)
"""Where the camera stands at first, and what it faces [m]."""
ARRANGEMENT_EYE = (1.6, 0.0, 1.15)
"""Where it stands to see several objects, which cover more of the table and can hide each other [m]."""
LABEL_LIFT = 0.035
"""An object's name stands this far above it [m]."""
MARK_LIFT = 0.002
"""Marks are drawn this far above the table or the object [m]."""
_BASE_PLATE = (-0.17, -0.12, 0.1, 0.12)
_NINETY_PERCENT = 2.146
"""The radius of the region that holds 90% of a 2D Gaussian, in standard deviations."""
_RIM_WIDTH = 0.004
_MOST_PATH_POINTS = 250
_MOST_FACES = 20_000
_CREASE = np.radians(35)


class ArmPart(NamedTuple):
    """A piece of the arm, in the frame of one of its 8 links."""

    link: int
    mesh: trimesh.Trimesh
    colour: Colour


def with_creases(mesh: trimesh.Trimesh) -> trimesh.Trimesh:
    """A copy of the mesh with smooth shading, except at its sharp edges."""
    return trimesh.graph.smooth_shade(trimesh.Trimesh(mesh.vertices, mesh.faces), _CREASE, facet_minarea=None)


@functools.cache
def _links() -> list[ArmPart]:
    parts = []
    with np.load(FRANKA_LOOKS) as arrays:
        for name in (name.removesuffix("/faces") for name in arrays if name.endswith("/faces")):
            mesh = trimesh.Trimesh(arrays[f"{name}/vertices"], arrays[f"{name}/faces"])
            red, green, blue = (235 * arrays[f"{name}/colour"]).astype(int).tolist()
            parts.append(ArmPart(int(name.partition("/")[0]), with_creases(mesh), (red, green, blue)))
    return parts


def pusher_parts(pusher: Pusher) -> list[ArmPart]:
    """The rod or the Hand, on the last link."""
    tip = (0.0, 0.0, FLANGE_OFFSET + pusher.length)
    return [
        ArmPart(7, with_creases(trimesh.convex.convex_hull(part.corners() + tip)), part.colour)
        for part in pusher.shape.parts
    ]


def arm_parts(scenery: Scenery) -> list[ArmPart]:
    """The meshes of the pusher, and of the FR3 that holds it if the scene has one."""
    return (_links() if scenery.has_franka else []) + pusher_parts(scenery.pusher)


def pusher_pose(tip: Array, pusher: Pusher) -> Array:
    """The pose (4, 4) of the last link, which holds the pusher upright with its tip at this point (3,)."""
    pose = np.diag([1.0, -1.0, -1.0, 1.0])
    pose[:3, 3] = np.add(tip, (0.0, 0.0, FLANGE_OFFSET + pusher.length))
    return pose


def arm_poses(tip: Array, pusher: Pusher) -> list[Array]:
    """The pose (4, 4) of each link in the posture that pushes, with the tip at this point (3,).

    Beyond the arm's reach, the links are NaN but for the last, which still carries the pusher.
    """
    with np.errstate(invalid="ignore"):
        poses: list[Array] = [*link_poses(pushing_posture(tip[:2], tip[2] + pusher.length))]
    poses[-1] = pusher_pose(tip, pusher)
    return poses


def _read(path: Path) -> trimesh.Trimesh | None:
    try:
        mesh = trimesh.load_mesh(io.BytesIO(path.read_bytes()), path.suffix[1:], process=False)
    except Exception:  # the outline can stand in for a missing or damaged mesh
        return None
    return mesh if len(mesh.faces) else None


def object_colour(scenery: Scenery, index: int) -> Colour:
    """The colour of one of the scene's objects. In an arrangement it is the same as in the reports."""
    if not scenery.is_arrangement:
        return OBJECT
    red, green, blue, *_ = ImageColor.getrgb(OBJECT_COLOURS[index % len(OBJECT_COLOURS)])
    return red, green, blue


def belief_colour(scenery: Scenery) -> Colour:
    """The colour of the ring around an estimated centre of mass, which must stand out on each of the objects."""
    return BELIEF_ON_COLOURS if scenery.is_arrangement else BELIEF


def object_mesh(scenery: Scenery, index: int) -> trimesh.Trimesh:
    """One of the scene's objects, with a colour at each vertex: its own, if its folder has them."""
    obj, folder = scenery.objects[index].obj, scenery.objects[index].folder
    coloured = folder and _read(folder / COLOURED_FILE)
    if coloured:
        return coloured
    plain = folder and _read(folder / MESH_FILE)
    if plain and len(plain.faces) > _MOST_FACES:
        plain = trimesh.Trimesh(plain.vertices, plain.faces).simplify_quadric_decimation(face_count=_MOST_FACES)
    mesh = with_creases(plain or extrude(shapely.Polygon(obj.outline), obj.height))
    return trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_colors=object_colour(scenery, index), process=False)


def table_mesh(scenery: Scenery) -> trimesh.Trimesh:
    """A slab under z = 0, with the table's edge where that is known. The arm's base stands on it, or on a plate."""
    (x, y, _), (depth, width, thickness) = TABLE_CENTRE, TABLE_SIZE
    top = shapely.box(x - depth / 2, y - width / 2, x + depth / 2, y + width / 2)
    if scenery.table:
        top = shapely.Polygon(scenery.table).union(shapely.box(*_BASE_PLATE))
    return _slab(top, thickness).apply_translation((0, 0, -thickness))


def obstacle_meshes(obstacles: Layout) -> list[trimesh.Trimesh]:
    """A prism for each obstacle, standing on the table."""
    return [with_creases(extrude(shapely.Polygon(each.polygon), each.top)) for each in obstacles]


def line_segments(points: Array, z: float) -> Array:
    """The pieces (n - 1, 2, 3) of a line through points (n, 2) at this height."""
    lifted = np.pad(points, ((0, 0), (0, 1)), constant_values=z)
    return np.stack([lifted[:-1], lifted[1:]], axis=1)


def belief_ring(belief: Belief, height: float) -> Array:
    """Line segments (n, 2, 3) around 90% of a belief, over an object of this height and in its frame."""
    angles = np.linspace(0, 2 * np.pi, 33)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return line_segments(belief.mean + _NINETY_PERCENT * circle * belief.sigma, height + MARK_LIFT)


def path_segments(path: Array) -> Array:
    """Line segments (n, 2, 3) along the tip's path (m, 3), thinned to be drawn quickly. Pushing is on the table."""
    stride = 1 + len(path) // _MOST_PATH_POINTS
    points = np.concatenate([path[:-1:stride], path[-1:]])
    points[:, 2] = (points[:, 2] - TIP_CLEARANCE).clip(min=0.0) + MARK_LIFT
    return np.stack([points[:-1], points[1:]], axis=1)


class Marking(NamedTuple):
    """A flat mesh that lies on the table."""

    mesh: trimesh.Trimesh
    colour: Colour
    opacity: float = 1.0


def _slab(area: shapely.Geometry, height: float) -> trimesh.Trimesh:
    """A prism on the area, with flat shading."""
    corners = np.concatenate([extrude(part, height).triangles for part in shapely.get_parts(area)]).reshape(-1, 3)
    return trimesh.Trimesh(corners, np.arange(len(corners)).reshape(-1, 3), process=False)


def _tint(colour: Colour, share: float) -> Colour:
    """The table's colour with this share of another. Markings that overlap are opaque, or they would flicker."""
    red, green, blue = np.rint(np.add(TABLE, share * np.subtract(colour, TABLE))).astype(int).tolist()
    return red, green, blue


def rim(polygon: shapely.Polygon, colour: Colour, width: float = _RIM_WIDTH) -> Marking:
    """A line of this width [m] around the outside of a polygon."""
    return Marking(_slab(polygon.buffer(width, join_style="mitre").difference(polygon), MARK_LIFT), colour)


def goal_markings(scenery: Scenery, index: int) -> list[Marking]:
    """What marks an object's goal pose, in the object's frame. It is low, so that it hides nothing of the object."""
    area = shapely.Polygon(scenery.objects[index].obj.footprint).buffer(0.002, join_style="mitre")
    if not scenery.is_arrangement:
        # It is translucent, so its underside would flicker against the table if they touched.
        return [Marking(_slab(area, 0.003).apply_translation((0, 0, 0.001)), GOAL, GOAL_OPACITY)]
    colour = object_colour(scenery, index)
    return [Marking(_slab(area, 0.75 * MARK_LIFT), _tint(colour, GOAL_OPACITY)), rim(area, colour)]


def waypoint_markings(scenery: Scenery, index: int) -> list[Marking]:
    """What marks a pose that is not an object's goal, in the object's frame."""
    return [rim(shapely.Polygon(scenery.objects[index].obj.footprint), PATH, 0.002)]


def region_markings(scenery: Scenery, goals: Sequence[object]) -> list[Marking]:
    """What marks the regions among the objects' `goals`, in the base frame: a rim for each object that goes there."""
    markings = []
    for region in dict.fromkeys(goal for goal in goals if isinstance(goal, Region)):
        colours = [
            object_colour(scenery, index)
            for index, goal in enumerate(goals)
            if isinstance(goal, Region) and goal == region
        ]
        markings.append(Marking(_slab(region.polygon, 0.4 * MARK_LIFT), _tint(colours[0], GOAL_OPACITY / 2)))
        for rank, colour in enumerate(colours):
            markings.append(rim(region.polygon.buffer(rank * _RIM_WIDTH, join_style="mitre"), colour))
    return markings


def label_point(obj: PushObject) -> Array:
    """The point (3,) over an object at which its name stands, in its frame."""
    return np.array([*obj.centroid[:2], obj.height + LABEL_LIFT])


def as_glb(mesh: trimesh.Trimesh) -> bytes:
    """A mesh from `object_mesh` as a GLB file, whose colours are linear and whose surface is matt."""
    assert isinstance(mesh.visual, trimesh.visual.ColorVisuals)
    linear = np.rint(255 * (mesh.visual.vertex_colors / 255) ** 2.2).astype(np.uint8)
    copy = trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_colors=linear, process=False)

    def make_matt(tree: dict) -> None:
        tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0.0, "roughnessFactor": 0.8}}]
        tree["meshes"][0]["primitives"][0]["material"] = 0

    return trimesh.exchange.gltf.export_glb(trimesh.Scene(copy), include_normals=True, tree_postprocessor=make_matt)
