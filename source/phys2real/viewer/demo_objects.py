"""The objects that the demo offers: the stock ones, the user's own, and uploaded meshes."""

import io
import itertools
import re
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import NamedTuple

from phys2real.core.errors import InputError
from phys2real.core.text import in_centimetres, printable
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import PushObject, Unit, built_in_objects, flat_object, load_object
from phys2real.objects.stability import Hazard

MAX_UPLOAD_BYTES = 50 * 10**6
UPLOAD_MASS = 0.3
"""The mass that every upload is given [kg]."""
UNITS: dict[str, Unit | None] = {"as in the file": None, "m": "m", "cm": "cm", "mm": "mm", "in": "in"}
_OTHER_OPTIONS = " For that, use `phys2real import`, and give its folder to the demo as --object."
_OUTLINES = {
    "bracket": [(-0.07, -0.08), (0.07, -0.08), (0.07, -0.03), (-0.02, -0.03), (-0.02, 0.08), (-0.07, 0.08)],
    "box": [(-0.05, -0.08), (0.05, -0.08), (0.05, 0.08), (-0.05, 0.08)],
    "wedge": [(-0.07, -0.08), (0.07, -0.08), (0.0, 0.09)],
}


class DemoObject(NamedTuple):
    """An object that the user can pick in the demo."""

    obj: PushObject
    folder: Path | None
    """The object's folder. A plain shape has none."""
    argument: str | None = None
    """The value of `--object` that names it. It is None for a plain shape or an upload, which must be saved first."""
    notes: tuple[str, ...] = ()
    """How the importer read an upload: its size, unit and resting pose."""
    warnings: tuple[str, ...] = ()
    """The importer's warnings about an upload."""

    @property
    def saved_name(self) -> str:
        """The object's name, in characters that are safe for a folder and on a command line."""
        return re.sub(r"[^A-Za-z0-9_]+", "-", self.obj.name).strip("-") or "object"


def stock_objects() -> dict[str, DemoObject]:
    """The built-in objects and a few plain shapes, by name."""
    built_in = {name: DemoObject(load_object(path), path, name) for name, path in reversed(built_in_objects().items())}
    return built_in | {
        name: DemoObject(flat_object(name, corners, 0.04, 0.3), None) for name, corners in _OUTLINES.items()
    }


def shown_name(file: str) -> str:
    """An upload's file name, as the page gives it."""
    return printable(PurePath(file).name)[-80:]


def refusal(file: str, hazard: Hazard) -> str:
    """Why an upload cannot be pushed, with only those remedies that work in the demo, whose pusher is fixed."""
    lines = [hazard.cause]
    if hazard.import_options:
        options = " or ".join(hazard.import_options)
        lines.append(f"`import` {shown_name(file)} with {options}, and give its folder to the demo as --object.")
    return " ".join([*lines, "To push it as it is, start the demo with --push-anyway."])


def import_upload(name: str, content: bytes, units: str, folder: Path, taken: Collection[str] = ()) -> DemoObject:
    """Import an uploaded mesh. Raises `InputError` if it cannot be used.

    Args:
        name: The file's name. The object is named after it, but only its suffix is used in a path.
        content: The file's bytes.
        units: A key of `UNITS`.
        folder: Where the object is written. It must not exist yet.
        taken: Names that are in use. If the file's is among them, a number is added.
    """
    from phys2real.objects.importing.pipeline import READERS, import_mesh

    name = shown_name(name)
    suffix = PurePath(name).suffix.lower()
    if suffix not in READERS or suffix in (".gltf", ".usd", ".usda", ".usdc"):  # these may name other files
        raise InputError(f"{name} is not a mesh in one file. Give an STL, OBJ, PLY, GLB, 3MF, STEP or USDZ file.")
    if len(content) > MAX_UPLOAD_BYTES:
        raise InputError(
            f"{name} is larger than {MAX_UPLOAD_BYTES // 10**6} MB. Decimate it, or use `phys2real import`."
        )
    folder.mkdir()
    path = folder / f"upload{suffix}"
    path.write_bytes(content)

    def in_own_words(text: str) -> str:
        """The importer's text, with the upload's name for the file, and the page's control for its option."""
        text = text.replace(str(path), name).replace("--units", "the unit")
        return text + _OTHER_OPTIONS * (" --" in text)

    stem = PurePath(name).stem.strip()
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    free_name = next(each for each in names if each not in taken)
    try:
        imported = import_mesh(path, folder, free_name, UPLOAD_MASS, units=UNITS.get(units))
    except InputError as error:
        raise InputError(in_own_words(str(error))) from None
    finally:
        path.unlink()
    size = f"Size: {in_centimetres(imported.size)}, read with {imported.unit_note}."
    lines = size, f"Pose: {imported.pose_note}.", *(f"Warning: {warning}" for warning in imported.warnings)
    lines = tuple(in_own_words(line) for line in lines)
    return DemoObject(imported.obj, folder, notes=lines[:2], warnings=lines[2:])


def as_archive(choice: DemoObject) -> bytes:
    """A ZIP file that holds the object's folder, under its `saved_name`."""
    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        folder = choice.folder or Path(scratch)
        if choice.folder is None:
            write_prism_folder(folder, choice.obj)
        for path in sorted(folder.iterdir()):
            archive.write(path, f"{choice.saved_name}/{path.name}")
    return content.getvalue()
