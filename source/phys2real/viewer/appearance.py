"""The meshes and the colours that the browser and the videos share."""

import functools
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
import trimesh

from phys2real.core.belief import Belief
from phys2real.geometry.arrays import Array
from phys2real.objects.fr3 import FLANGE_OFFSET, link_poses, pushing_posture
from phys2real.objects.model import ASSETS, COLOURED_FILE, MESH_FILE
from phys2real.objects.prism import extrude
from phys2real.objects.pusher import Pusher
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
WEIGHT: Colour = (200, 30, 30)
GOAL_OPACITY = 0.35
TABLE_CENTRE = (0.4, 0.0, -0.02)
TABLE_SIZE = (1.25, 1.7, 0.04)
EYE = (1.42, 0.4, 0.76)
LOOK_AT = (0.42, 0.0, 0.17)
"""Where the camera stands at first, and what it faces [m]."""
MARK_LIFT = 0.002
"""Marks are drawn this far above the table or the object [m]."""
_BASE_PLATE = (-0.17, -0.12, 0.1, 0.12)
_NINETY_PERCENT = 2.146
"""The radius of the region that holds 90% of a 2D Gaussian, in standard deviations."""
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


def arm_parts(pusher: Pusher) -> list[ArmPart]:
    """The meshes of an FR3 that holds this pusher."""
    return _links() + pusher_parts(pusher)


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


def object_mesh(scenery: Scenery) -> trimesh.Trimesh:
    """The object, with a colour at each vertex: its own, if its folder has them."""
    folder = scenery.folder
    coloured = folder and _read(folder / COLOURED_FILE)
    if coloured:
        return coloured
    plain = folder and _read(folder / MESH_FILE)
    if plain and len(plain.faces) > _MOST_FACES:
        plain = trimesh.Trimesh(plain.vertices, plain.faces).simplify_quadric_decimation(face_count=_MOST_FACES)
    mesh = with_creases(plain or extrude(shapely.Polygon(scenery.obj.outline), scenery.obj.height))
    return trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_colors=OBJECT, process=False)


def table_mesh(scenery: Scenery) -> trimesh.Trimesh:
    """A slab under z = 0, with the table's edge where that is known. The arm's base stands on it, or on a plate."""
    (x, y, _), (depth, width, thickness) = TABLE_CENTRE, TABLE_SIZE
    top = shapely.box(x - depth / 2, y - width / 2, x + depth / 2, y + width / 2)
    if scenery.table:
        top = shapely.Polygon(scenery.table).union(shapely.box(*_BASE_PLATE))
    slabs = trimesh.util.concatenate([extrude(part, thickness) for part in shapely.get_parts(top)])
    return with_creases(slabs.apply_translation((0, 0, -thickness)))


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
    """Line segments (n, 2, 3) on the table along a path (m, 2), thinned so that they are drawn quickly."""
    stride = 1 + len(path) // _MOST_PATH_POINTS
    return line_segments(np.concatenate([path[:-1:stride], path[-1:]]), MARK_LIFT / 2)


def ghost_mesh(scenery: Scenery) -> trimesh.Trimesh:
    """The mesh that marks a goal: a low prism on the footprint, which hides nothing of the object."""
    return with_creases(extrude(shapely.Polygon(scenery.obj.footprint).buffer(0.002, join_style="mitre"), 0.004))


def as_glb(mesh: trimesh.Trimesh) -> bytes:
    """A mesh from `object_mesh` as a GLB file, whose colours are linear and whose surface is matt."""
    assert isinstance(mesh.visual, trimesh.visual.ColorVisuals)
    linear = np.rint(255 * (mesh.visual.vertex_colors / 255) ** 2.2).astype(np.uint8)
    copy = trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_colors=linear, process=False)

    def make_matt(tree: dict) -> None:
        tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0.0, "roughnessFactor": 0.8}}]
        tree["meshes"][0]["primitives"][0]["material"] = 0

    return trimesh.exchange.gltf.export_glb(trimesh.Scene(copy), include_normals=True, tree_postprocessor=make_matt)
