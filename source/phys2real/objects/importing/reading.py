"""Opening a mesh file: what it holds, what it says of its unit and its up axis, and whether it can be used."""

from dataclasses import dataclass
from pathlib import Path

import trimesh

from phys2real.core.errors import InputError
from phys2real.objects.importing import formats
from phys2real.objects.importing.formats import MAX_FACES, require_triangles
from phys2real.objects.importing.threemf import read_3mf
from phys2real.objects.model import Axis

MAX_BYTES = 500 * 10**6
READERS = {
    ".obj": formats.read_obj,
    ".stl": formats.read_stl,
    ".ply": formats.read_ply,
    ".gltf": formats.read_gltf,
    ".glb": formats.read_gltf,
    ".3mf": read_3mf,
    **dict.fromkeys((".step", ".stp"), formats.read_step),
    **dict.fromkeys((".usd", ".usda", ".usdc", ".usdz"), formats.read_usd),
}


@dataclass(frozen=True)
class MeshFile:
    """A mesh in its file's own coordinates. The unit and the up axis are None if the file does not state them."""

    mesh: trimesh.Trimesh
    metres_per_unit: float | None
    up: Axis | None
    parts: int
    """How many solid parts the file lists, in a format that does so."""
    warnings: tuple[str, ...]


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
        vertices, faces, metres_per_unit, up, parts, warnings = reader(path)
        require_triangles(vertices, faces)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"Cannot use {path}: {error}. Export it again as a triangle mesh.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from None
    if len(faces) > MAX_FACES:
        raise InputError(f"{path} has more than {MAX_FACES:,} faces. Decimate it.")
    return MeshFile(trimesh.Trimesh(vertices, faces, process=False), metres_per_unit, up, parts, warnings)
