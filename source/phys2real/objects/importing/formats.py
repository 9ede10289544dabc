"""Readers for OBJ, PLY, STL, glTF, STEP and USD files. Each returns the triangles in the file's own coordinates.

A reader also reports the unit and the up axis, if the file states them: glTF is in metres with y up, USD and STEP have
fields for them, and the others may have a header comment such as `# Units: mm`. Materials and textures are ignored.

If exporting the file again would help, a reader raises `ValueError` with a clause that says what is wrong with it.
"""

import codecs
import io
import json
import re
import struct
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import shapely
import trimesh
from numpy.typing import NDArray
from pxr import Tf, Usd, UsdGeom

from phys2real.core.errors import InputError
from phys2real.core.processes import STDERR, STDOUT, dropped
from phys2real.objects.importing.ply import read_polygons
from phys2real.objects.model import Axis

METRES_PER: dict[str, float] = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}
type Triangles = tuple[NDArray[np.floating], NDArray[np.integer]]
"""Vertices (n, 3) and faces (m, 3)."""

STL_HEADER_BYTES = 80
_STL_FIRST_FACE = STL_HEADER_BYTES + 4
_STL_FACE_BYTES = 50
_GLB_JSON_LENGTH_AT = 12
_GLB_JSON_AT = 20
_GLB_CHUNK_HEADER_BYTES = 8
_GLB_BUFFER = "the buffer inside the file"
_GLTF_GREATEST = {5120: 127, 5121: 255, 5122: 32767, 5123: 65535}
"""The integer that stands for 1, by the code of its type."""
_UNIT_NAMES = (
    r"(?P<mm>mm|millimet(?:er|re)s?)|(?P<cm>cm|centimet(?:er|re)s?)|(?P<m>m|met(?:er|re)s?)"
    r"|(?P<inch>inch(?:es)?|in(?! *\w))"
)
_UNIT_COMMENTS = (rf"\bunits?(?: are| is)?(?: in)?[ =:]+(?:{_UNIT_NAMES})\b", rf"\buses (?:{_UNIT_NAMES}) as units")
_SI_PREFIXES = {b"$": 1.0, b".KILO.": 1e3, b".DECI.": 0.1, b".CENTI.": 0.01, b".MILLI.": 1e-3, b".MICRO.": 1e-6}
MAX_FACES = 10_000_000
CUT_OFF = "it is cut off or damaged"


class Contents(NamedTuple):
    """What a mesh file holds, in its own unit and coordinates. What the file does not state is None."""

    vertices: NDArray[np.floating]
    faces: NDArray[np.integer]
    metres_per_unit: float | None = None
    up: Axis | None = None
    parts: int = 1
    """How many solid parts the file lists, in a format that does so."""
    warnings: tuple[str, ...] = ()
    """Sentences about what the reader left out or changed."""


def require_triangles(vertices: np.ndarray, faces: np.ndarray) -> None:
    """Raise `ValueError` unless vertices (n, 3) and faces (m, 3) describe a surface."""
    if len(vertices) and not len(faces):
        raise ValueError("it holds points but no faces, so it is a point cloud, or cut off before its faces")
    if not len(faces):
        raise ValueError("it holds no geometry")
    if not 0 <= faces.min() <= faces.max() < len(vertices):
        raise ValueError("a face refers to a vertex that does not exist")
    if not np.isfinite(vertices).all():
        raise ValueError("some vertices are NaN or infinite")


def _no_faces() -> NDArray[np.int64]:
    return np.empty((0, 3), np.int64)


def _content(path: Path) -> bytes:
    """The file's bytes without a byte order mark, and in UTF-8 if they were in UTF-16."""
    raw = path.read_bytes()
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16").encode()
    return raw.removeprefix(codecs.BOM_UTF8)


def _unit_named_in(comments: bytes) -> float | None:
    """The metres per unit that a header's comments name, as CAD programs write them into OBJ, PLY and STL files."""
    for pattern in _UNIT_COMMENTS:
        if found := re.search(pattern, comments.decode("latin-1").lower()):
            return METRES_PER[str(found.lastgroup).replace("inch", "in")]
    return None


def _header_comments(content: bytes) -> bytes:
    return b"\n".join(re.findall(rb"(?i)(?:#|comment).*", content[:2048]))


def _split_polygon(points: NDArray[np.float64]) -> list[list[int]]:
    """Corner numbers of triangles that tile a polygon (n, 3), which may be concave."""
    normal = np.cross(points, np.roll(points, -1, axis=0)).sum(axis=0)
    flat = np.delete(points, np.abs(normal).argmax(), axis=1)
    number = {tuple(point): index for index, point in enumerate(flat)}
    tiles = shapely.constrained_delaunay_triangles(shapely.make_valid(shapely.Polygon(flat), method="structure"))
    corners = [[number.get(point, -1) for point in tile.exterior.coords[:3]] for tile in tiles.geoms]
    return [triangle for triangle in corners if -1 not in triangle]


def _triangulate(vertices: NDArray[np.float64], counts: NDArray[np.int64], indices: NDArray[np.int64]) -> Triangles:
    """Cut polygons into triangles. `indices` lists their corners one after another, and `counts` how many each has."""
    if counts.sum() != len(indices) or (len(indices) and not 0 <= indices.min() <= indices.max() < len(vertices)):
        raise ValueError(CUT_OFF)
    starts = np.cumsum(counts) - counts
    faces = [_no_faces()]
    for count in np.unique(counts[counts >= 3]):
        polygons = indices[starts[counts == count, None] + np.arange(count)]
        fans = polygons[:, [(0, corner, corner + 1) for corner in range(1, count - 1)]]
        if count > 3:  # a fan over a concave polygon spills outside it, and shows that by a flipped triangle
            a, b, c = np.moveaxis(vertices[fans], 2, 0)
            normals = np.cross(b - a, c - a)
            is_flipped = (normals * normals.sum(axis=1, keepdims=True)).sum(axis=2) < 0
            spills = is_flipped.any(axis=1)
            faces += [polygon[np.array(_split_polygon(vertices[polygon]), int)] for polygon in polygons[spills]]
            fans = fans[~spills]
        faces.append(fans)
    return vertices, np.concatenate([part.reshape(-1, 3) for part in faces])


def read_obj(path: Path) -> Contents:
    """Read an OBJ file.

    It is parsed here, because Open3D drops polygons, trimesh fills in the notches of concave ones, and meshio misreads
    negative indices.
    """
    content = re.sub(rb"\\\r?\n", b" ", _content(path))
    coordinates: list[float] = []
    counts = []
    indices = []
    for number, line in enumerate(content.splitlines(), start=1):
        keyword, *values = line.partition(b"#")[0].lower().split() or [b""]
        try:
            if keyword == b"v":
                x, y, z = (float(value.replace(b",", b".")) for value in values[:3])
                coordinates += (x, y, z)
            elif keyword == b"f":
                corners = [int(value.partition(b"/")[0]) for value in values]
                vertex_count = len(coordinates) // 3  # a negative index counts back from here
                indices += [corner - 1 if corner >= 0 else vertex_count + corner for corner in corners]
                counts.append(len(corners))
        except ValueError:
            raise ValueError(f"{CUT_OFF} at line {number}") from None

    vertices, faces = _triangulate(np.reshape(coordinates, (-1, 3)), np.array(counts, int), np.array(indices, int))
    # The format has no end mark. A cut leaves an open surface and, mostly, an unfinished line.
    unused = 1 - len(np.unique(faces)) / max(len(vertices), 1)
    unfinished = not content.endswith((b"\n", b"\r")) and (unused > 0 or min(counts, default=3) < 3)
    if len(faces) and unfinished and not trimesh.Trimesh(vertices, faces).is_watertight:
        raise ValueError(f"it seems cut off: the surface is open, and {unused:.1%} of the vertices have no face")
    return Contents(vertices, faces, _unit_named_in(_header_comments(content)))


def read_ply(path: Path) -> Contents:
    try:
        content = _content(path)
        return Contents(*_triangulate(*read_polygons(content)), _unit_named_in(_header_comments(content)))
    except (ValueError, LookupError):
        raise ValueError(CUT_OFF) from None


def _read_with_trimesh(content: bytes, file_type: str, buffers: dict[str, bytes] | None = None) -> Triangles:
    """All meshes of the file as one; or, if it has none, its points."""
    try:
        scene = trimesh.load_scene(io.BytesIO(content), file_type, resolver=buffers, skip_materials=True, process=False)
        parts = scene.dump()
    except Exception:  # trimesh lets through whatever its parsers trip over
        raise ValueError(CUT_OFF) from None
    if meshes := [part for part in parts if isinstance(part, trimesh.Trimesh)]:
        return trimesh.util.append_faces([mesh.vertices for mesh in meshes], [mesh.faces for mesh in meshes])
    points = [part.vertices for part in parts if isinstance(part, trimesh.PointCloud)]
    return np.concatenate([np.empty((0, 3)), *points]), _no_faces()


def read_stl(path: Path) -> Contents:
    content = _content(path)
    unit = _unit_named_in(content[:STL_HEADER_BYTES].partition(b"\n")[0])
    face_count = int.from_bytes(content[STL_HEADER_BYTES:_STL_FIRST_FACE], "little")
    binary_length = _STL_FIRST_FACE + _STL_FACE_BYTES * face_count
    if binary_length <= len(content) < binary_length + 1024:  # some writers pad the end
        return Contents(*_read_with_trimesh(content[:binary_length], "stl"), unit)
    if b"endsolid" not in content[-1024:].lower():
        raise ValueError(CUT_OFF)
    return Contents(*_read_with_trimesh(content.lower().replace(b",", b"."), "stl"), unit)


def _glb_chunks(content: bytes) -> tuple[bytes, bytes]:
    """The JSON, and the buffer that may follow it."""
    (length,) = struct.unpack_from("<I", content, _GLB_JSON_LENGTH_AT)
    end = _GLB_JSON_AT + length
    return content[_GLB_JSON_AT:end], content[end + _GLB_CHUNK_HEADER_BYTES :]


def _scale_normalised_positions(header: dict[str, Any]) -> None:
    """trimesh ignores that integer positions may stand for fractions. So each primitive gets a node that scales it."""
    nodes = header.get("nodes", [])
    meshes = header.get("meshes", [])
    for node in [node for node in nodes if "mesh" in node]:
        for primitive in meshes[node.pop("mesh")]["primitives"]:
            positions = header["accessors"][primitive["attributes"]["POSITION"]]
            scale = 1 / _GLTF_GREATEST[positions["componentType"]] if positions.get("normalized") else 1.0
            node.setdefault("children", []).append(len(nodes))
            nodes.append({"mesh": len(meshes), "scale": [scale] * 3})
            meshes.append({"primitives": [primitive]})


def read_gltf(path: Path) -> Contents:
    """Read a glTF or GLB file, which by its specification is in metres with y up."""
    content = path.read_bytes()
    try:
        text, own_buffer = _glb_chunks(content) if content.startswith(b"glTF") else (content, b"")
        header = json.loads(text)
        required = " ".join(header.get("extensionsRequired", []))
        uris = [buffer.setdefault("uri", _GLB_BUFFER) for buffer in header.get("buffers", [])]
        if "KHR_mesh_quantization" in header.get("extensionsUsed", []) or "quantization" in required:
            _scale_normalised_positions(header)
    except (ValueError, TypeError, AttributeError, LookupError, struct.error):
        raise ValueError(CUT_OFF) from None
    if "draco" in required or "meshopt" in required:
        raise ValueError("its geometry is compressed with Draco or meshopt, which must be turned off")
    buffers = {}
    for uri, buffer in zip(uris, header.get("buffers", []), strict=True):
        if uri == _GLB_BUFFER:
            if len(own_buffer) < buffer.get("byteLength", 0):
                raise ValueError(CUT_OFF)
            buffers[uri] = own_buffer
        elif not uri.startswith("data:"):
            beside = path.parent / unquote(uri)
            if not beside.is_file():
                raise InputError(f"The geometry of {path} is in {unquote(uri)}, which is not beside it. Copy it there.")
            buffers[uri] = buffers[unquote(uri)] = beside.read_bytes()
    return Contents(*_read_with_trimesh(json.dumps(header).encode(), "gltf", buffers), 1.0, "y")


def _step_unit(content: bytes) -> float | None:
    """The metres per unit of a STEP file's geometry; of most of it, in an assembly that mixes units.

    A file in inches also names the millimetre, by which it defines the inch. So this follows the references from the
    geometry's contexts.
    """
    statements = re.sub(rb"(?s)'[^']*'|/\*.*?\*/|\s+", b"", content).upper().split(b";")
    entities = dict(each.partition(b"=")[::2] for each in statements if b"UNIT" in each)

    def metres(reference: bytes) -> float | None:
        entity = entities.get(reference, b"")
        if si := re.search(rb"SI_UNIT\((?:\*,)?([^,]+),\.METRE\.", entity):
            return _SI_PREFIXES.get(si[1])
        conversion = re.search(rb"CONVERSION_BASED_UNIT\(,(#\d+)", entity)
        measure = conversion and re.search(rb"LENGTH_MEASURE\(([-+.\dE]+)\),(#\d+)", entities.get(conversion[1], b""))
        return float(measure[1]) * base if measure and (base := metres(measure[2])) else None

    assigned = re.findall(rb"GLOBAL_UNIT_ASSIGNED_CONTEXT\(\(([#\d,]+)", b";".join(entities.values()))
    counts = Counter(filter(None, map(metres, b",".join(assigned).split(b","))))
    return max(counts, key=counts.__getitem__, default=None)


def read_step(path: Path) -> Contents:
    """Tessellate a STEP file with Open CASCADE, and undo its conversion to metres."""
    content = path.read_bytes()
    if b"END-ISO-10303-21" not in content[-1024:]:
        raise ValueError(CUT_OFF)
    try:
        unit = _step_unit(content)
    except (ValueError, RecursionError):
        raise ValueError(CUT_OFF) from None
    with dropped(STDOUT), dropped(STDERR):
        vertices, faces = _read_with_trimesh(content, "step")
    solids = len(re.findall(rb"=\s*(?:MANIFOLD_SOLID_BREP|BREP_WITH_VOIDS|FACETED_BREP)\s*\(", content))
    # Open CASCADE takes a file that states no unit to be in millimetres.
    return Contents(vertices / (unit or 0.001), faces, unit, parts=solids)


def _usd_shape(prim: Usd.Prim, time: Usd.TimeCode) -> Triangles:
    def value(name: str) -> NDArray:
        found = prim.GetAttribute(name).Get(time)
        return np.array([] if found is None else found)

    match prim.GetTypeName():
        case "Mesh":
            counts = value("faceVertexCounts").astype(int)
            indices = value("faceVertexIndices").astype(int)
            return _triangulate(value("points").astype(float).reshape(-1, 3), counts, indices)
        case "Cube":
            shape = trimesh.creation.box([value("size")] * 3)
        case "Sphere":
            shape = trimesh.creation.icosphere(radius=value("radius").item())
        case "Cylinder" | "Capsule" | "Cone" as kind:
            shape = getattr(trimesh.creation, kind.lower())(radius=value("radius"), height=value("height"))
            centred = shape.vertices - shape.bounds.mean(axis=0)
            shape.vertices = np.roll(centred, "ZXY".index(str(value("axis"))), axis=1)  # trimesh builds along z
        case "Points":
            return value("points").reshape(-1, 3), _no_faces()
        case _:
            return np.empty((0, 3)), _no_faces()
    return shape.vertices, shape.faces


def read_usd(path: Path) -> Contents:
    """Read every visible shape of a stage, at its earliest time."""
    try:
        with dropped(STDERR):  # it warns of every missing texture and reference
            stage = Usd.Stage.Open(str(path))
    except Tf.ErrorException:
        raise ValueError(CUT_OFF) from None
    time = Usd.TimeCode.EarliestTime()
    if errors := stage.GetCompositionErrors():
        raise InputError(f"{path} refers to something that is missing ({errors[0]}). Restore it, or flatten the stage.")
    transforms = UsdGeom.XformCache(time)
    vertices = [np.empty((0, 3))]
    faces: list[NDArray[np.integer]] = [_no_faces()]
    for prim in stage.Traverse(Usd.TraverseInstanceProxies()):
        if prim.IsA(UsdGeom.PointInstancer):
            raise ValueError("it places shapes with a PointInstancer, which is not read")
        shape = UsdGeom.Gprim(prim)
        if shape and shape.ComputeVisibility(time) != "invisible" and shape.ComputePurpose() != "guide":
            points, triangles = _usd_shape(prim, time)
            first_vertex = sum(len(part) for part in vertices)
            to_world = np.array(transforms.GetLocalToWorldTransform(prim)).T
            faces.append(first_vertex + triangles)
            vertices.append(trimesh.transform_points(points, to_world))
    unit = UsdGeom.GetStageMetersPerUnit(stage) if UsdGeom.StageHasAuthoredMetersPerUnit(stage) else None
    up = UsdGeom.GetStageUpAxis(stage).lower() if stage.HasAuthoredMetadata("upAxis") else None
    return Contents(np.concatenate(vertices), np.concatenate(faces), unit, up)
