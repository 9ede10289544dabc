"""Reading the triangles of a mesh file, in its own coordinates. Materials and textures play no part.

A reader raises `ValueError` with a clause that says what is wrong with the file, if exporting it again would mend that.
"""

import codecs
import io
import json
import re
import struct
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import shapely
import trimesh
from numpy.typing import NDArray
from pxr import Tf, Usd, UsdGeom

from phys2real.errors import InputError
from phys2real.objects.importing.ply import read_polygons
from phys2real.quiet import STDERR, STDOUT, dropped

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
_MAX_UNPACKED_BYTES = 500 * 10**6
_CUT_OFF = "it is cut off or damaged"


def _no_faces() -> NDArray[np.int64]:
    return np.empty((0, 3), np.int64)


def _content(path: Path) -> bytes:
    """The file's bytes without a byte order mark, and in UTF-8 if they were in UTF-16."""
    raw = path.read_bytes()
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16").encode()
    return raw.removeprefix(codecs.BOM_UTF8)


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
        raise ValueError(_CUT_OFF)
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


def read_obj(path: Path) -> Triangles:
    """Read an OBJ file without a library: Open3D drops polygons, and trimesh fills in the notches of concave ones."""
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
            raise ValueError(f"{_CUT_OFF} at line {number}") from None

    vertices, faces = _triangulate(np.reshape(coordinates, (-1, 3)), np.array(counts, int), np.array(indices, int))
    # The format has no end mark. A cut leaves an open surface and, mostly, an unfinished line.
    unused = 1 - len(np.unique(faces)) / max(len(vertices), 1)
    unfinished = not content.endswith((b"\n", b"\r")) and (unused > 0 or min(counts, default=3) < 3)
    if len(faces) and unfinished and not trimesh.Trimesh(vertices, faces).is_watertight:
        raise ValueError(f"it seems cut off: the surface is open, and {unused:.1%} of the vertices have no face")
    return vertices, faces


def read_ply(path: Path) -> Triangles:
    try:
        return _triangulate(*read_polygons(_content(path)))
    except (ValueError, LookupError):
        raise ValueError(_CUT_OFF) from None


def _read_with_trimesh(
    content: bytes, file_type: str, buffers: dict[str, bytes] | None = None, in_metres: bool = False
) -> Triangles:
    """All meshes of the file as one; or, if it has none, its points."""
    try:
        scene = trimesh.load_scene(io.BytesIO(content), file_type, resolver=buffers, skip_materials=True, process=False)
        parts = (scene.convert_units("meters") if in_metres else scene).dump()
    except Exception:  # trimesh lets through whatever its parsers trip over
        raise ValueError(_CUT_OFF) from None
    if meshes := [part for part in parts if isinstance(part, trimesh.Trimesh)]:
        return trimesh.util.append_faces([mesh.vertices for mesh in meshes], [mesh.faces for mesh in meshes])
    points = [part.vertices for part in parts if isinstance(part, trimesh.PointCloud)]
    return np.concatenate([np.empty((0, 3)), *points]), _no_faces()


def read_stl(path: Path) -> Triangles:
    content = _content(path)
    face_count = int.from_bytes(content[STL_HEADER_BYTES:_STL_FIRST_FACE], "little")
    binary_length = _STL_FIRST_FACE + _STL_FACE_BYTES * face_count
    if binary_length <= len(content) < binary_length + 1024:  # some writers pad the end
        return _read_with_trimesh(content[:binary_length], "stl")
    if b"endsolid" not in content[-1024:].lower():
        raise ValueError(_CUT_OFF)
    return _read_with_trimesh(content.lower().replace(b",", b"."), "stl")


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


def read_gltf(path: Path) -> Triangles:
    content = path.read_bytes()
    try:
        text, own_buffer = _glb_chunks(content) if content.startswith(b"glTF") else (content, b"")
        header = json.loads(text)
        required = " ".join(header.get("extensionsRequired", []))
        uris = [buffer.setdefault("uri", _GLB_BUFFER) for buffer in header.get("buffers", [])]
        if "KHR_mesh_quantization" in header.get("extensionsUsed", []) or "quantization" in required:
            _scale_normalised_positions(header)
    except (ValueError, TypeError, AttributeError, LookupError, struct.error):
        raise ValueError(_CUT_OFF) from None
    if "draco" in required or "meshopt" in required:
        raise ValueError("its geometry is compressed with Draco or meshopt, which must be turned off")
    buffers = {}
    for uri, buffer in zip(uris, header.get("buffers", []), strict=True):
        if uri == _GLB_BUFFER:
            if len(own_buffer) < buffer.get("byteLength", 0):
                raise ValueError(_CUT_OFF)
            buffers[uri] = own_buffer
        elif not uri.startswith("data:"):
            beside = path.parent / unquote(uri)
            if not beside.is_file():
                raise InputError(f"The geometry of {path} is in {unquote(uri)}, which is not beside it. Copy it there.")
            buffers[uri] = buffers[unquote(uri)] = beside.read_bytes()
    return _read_with_trimesh(json.dumps(header).encode(), "gltf", buffers)


def read_3mf(path: Path) -> Triangles:
    """In metres, since the file states its unit."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to more than {_MAX_UNPACKED_BYTES // 10**6} MB. Decimate it.")
    except zipfile.BadZipFile:
        raise ValueError(_CUT_OFF) from None
    return _read_with_trimesh(path.read_bytes(), "3mf", in_metres=True)


def read_step(path: Path) -> Triangles:
    """Tessellated by Open CASCADE, and in metres, since the file states its unit."""
    content = path.read_bytes()
    if b"END-ISO-10303-21" not in content[-1024:]:
        raise ValueError(_CUT_OFF)
    with dropped(STDOUT), dropped(STDERR):
        return _read_with_trimesh(content, "step")


def open_usd(path: Path) -> Usd.Stage:
    try:
        with dropped(STDERR):  # it warns of every missing texture and reference
            return Usd.Stage.Open(str(path))
    except Tf.ErrorException:
        raise ValueError(_CUT_OFF) from None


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


def read_usd(path: Path) -> Triangles:
    """Read every visible shape of a stage, at its earliest time."""
    stage = open_usd(path)
    time = Usd.TimeCode.EarliestTime()
    if errors := stage.GetCompositionErrors():
        raise InputError(f"{path} refers to something that is missing ({errors[0]}). Restore it, or flatten the stage.")
    transforms = UsdGeom.XformCache(time)
    vertices = [np.empty((0, 3))]
    faces: list[NDArray[np.integer]] = [_no_faces()]
    for prim in stage.Traverse(Usd.TraverseInstanceProxies()):
        shape = UsdGeom.Gprim(prim)
        if shape and shape.ComputeVisibility(time) != "invisible" and shape.ComputePurpose() != "guide":
            points, triangles = _usd_shape(prim, time)
            first_vertex = sum(len(part) for part in vertices)
            to_world = np.array(transforms.GetLocalToWorldTransform(prim)).T
            faces.append(first_vertex + triangles)
            vertices.append(trimesh.transform_points(points, to_world))
    return np.concatenate(vertices), np.concatenate(faces)
