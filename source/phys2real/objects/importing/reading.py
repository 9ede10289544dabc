"""Opening a mesh file: what it holds, what it says of its unit and its up axis, and whether it can be used."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh
from pxr import UsdGeom

from phys2real.errors import InputError
from phys2real.objects.importing import formats
from phys2real.objects.importing.units import METRES_PER
from phys2real.objects.model import Axis

MAX_BYTES = 500 * 10**6
MAX_FACES = 10_000_000
READERS = {
    ".obj": formats.read_obj,
    ".stl": formats.read_stl,
    ".ply": formats.read_ply,
    ".gltf": formats.read_gltf,
    ".glb": formats.read_gltf,
    ".3mf": formats.read_3mf,
    **dict.fromkeys((".step", ".stp"), formats.read_step),
    **dict.fromkeys((".usd", ".usda", ".usdc", ".usdz"), formats.read_usd),
}
_UNIT_NAMES = (
    r"(?P<mm>mm|millimet(?:er|re)s?)|(?P<cm>cm|centimet(?:er|re)s?)|(?P<m>m|met(?:er|re)s?)"
    r"|(?P<inch>inch(?:es)?|in(?! *\w))"
)
_UNIT_COMMENTS = (rf"\bunits?(?: are| is)?(?: in)?[ =:]+(?:{_UNIT_NAMES})\b", rf"\buses (?:{_UNIT_NAMES}) as units")


@dataclass(frozen=True)
class MeshFile:
    """A mesh in its file's own coordinates. The unit and the up axis are None if the file does not state them."""

    mesh: trimesh.Trimesh
    metres_per_unit: float | None
    up: Axis | None


def _require_triangles(vertices: np.ndarray, faces: np.ndarray) -> None:
    if len(vertices) and not len(faces):
        raise ValueError("it holds points but no faces, so it is a point cloud, or cut off before its faces")
    if not len(faces):
        raise ValueError("it holds no geometry")
    if not 0 <= faces.min() <= faces.max() < len(vertices):
        raise ValueError("a face refers to a vertex that does not exist")
    if not np.isfinite(vertices).all():
        raise ValueError("some vertices are NaN or infinite")


def read_mesh(path: Path) -> MeshFile:
    """Read a mesh in any format of `READERS`, or raise an `InputError` that says what is wrong with the file."""
    reader = READERS.get(path.suffix.lower())
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a mesh.")
    if reader is None:
        raise InputError(f"{path} is not a mesh that can be read. Export it as one of: {', '.join(READERS)}.")
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 10**6} MB. Decimate it, or export it without textures.")
    try:
        if size == 0:
            raise ValueError("it is empty")
        vertices, faces = reader(path)
        _require_triangles(vertices, faces)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"Cannot use {path}: {error}. Export it again as a triangle mesh.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from None
    if len(faces) > MAX_FACES:
        raise InputError(f"{path} has more than {MAX_FACES:,} faces. Decimate it.")

    mesh = trimesh.Trimesh(vertices, faces, process=False)
    if reader is formats.read_gltf:
        return MeshFile(mesh, 1.0, "y")  # by its specification
    if reader is formats.read_3mf:
        return MeshFile(mesh, 1.0, "z")
    if reader is formats.read_step:
        return MeshFile(mesh, 1.0, None)
    if reader is formats.read_usd:
        stage = formats.open_usd(path)
        scale = UsdGeom.GetStageMetersPerUnit(stage) if UsdGeom.StageHasAuthoredMetersPerUnit(stage) else None
        up = UsdGeom.GetStageUpAxis(stage).lower() if stage.HasAuthoredMetadata("upAxis") else None
        return MeshFile(mesh, scale, up)
    return MeshFile(mesh, _unit_in_comments(path), None)


def _unit_in_comments(path: Path) -> float | None:
    """The metres per unit that the header names in a comment, as CAD programs do in OBJ, PLY and STL files."""
    with path.open("rb") as file:
        head = file.read(2048).decode("latin-1").lower()
    if path.suffix.lower() == ".stl":
        comments = head[: formats.STL_HEADER_BYTES].partition("\n")[0]
    else:
        comments = "\n".join(re.findall(r"(?:#|comment).*", head))
    for pattern in _UNIT_COMMENTS:
        if found := re.search(pattern, comments):
            return METRES_PER[str(found.lastgroup).replace("inch", "in")]
    return None
