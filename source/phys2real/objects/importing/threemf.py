"""Reading a 3MF file as the solid that a printer would make of it.

Modifiers, supports and objects that are switched off are left out, and negative parts are cut away. Beam lattices and
the boolean, displacement and volumetric extensions are refused. trimesh's reader is not used, because it takes every
mesh for solid, and loses the ids by which slicers say otherwise.

A slicer saves its modifiers, support blockers and negative parts as ordinary meshes, and marks them outside the 3MF
standard:

- Bambu Studio and OrcaSlicer give the `subtype` of each component in Metadata/model_settings.config.
- PrusaSlicer 2 and SuperSlicer put all parts in one mesh, and list ranges of its triangles in
  Metadata/Slic3r_PE_model.config. PrusaSlicer 3 gives each component's `type` in Metadata/PrusaSlicer3_project.json.
- Cura sets a flag in the metadata of the 3MF object. It has no negative parts: its "cutting mesh" is a modifier.
"""

import json
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote

import manifold3d
import numpy as np
import trimesh
from lxml import etree

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.objects.importing import repair
from phys2real.objects.importing.formats import CUT_OFF, MAX_FACES, Contents, require_triangles
from phys2real.objects.importing.repair import touching_groups
from phys2real.objects.meshes import outward_mesh

type Role = Literal[
    "solid", "negative part", "modifier", "support blocker", "support enforcer", "support", "unprintable object"
]

_PART_ROLES: dict[str, Role] = {
    "normal_part": "solid",
    "negative_part": "negative part",
    "modifier_part": "modifier",
    "support_blocker": "support blocker",
    "support_enforcer": "support enforcer",
    "ModelPart": "solid",
    "NegativeVolume": "negative part",
    "ParameterModifier": "modifier",
    "SupportBlocker": "support blocker",
    "SupportEnforcer": "support enforcer",
}
_CURA_ROLES: dict[str, Role] = {
    "infill_mesh": "modifier",
    "cutting_mesh": "modifier",
    "anti_overhang_mesh": "support blocker",
    "support_mesh": "support",
}
_STANDARD_ROLES: dict[str, Role] = {"support": "support", "solidsupport": "support", "other": "unprintable object"}
_CONFIGS = ("Metadata/model_settings.config", "Metadata/Slic3r_PE_model.config")
_PRUSA_PROJECT = "Metadata/PrusaSlicer3_project.json"


class UnsupportedError(Exception):
    """A sound 3MF file holds something that cannot be imported. The text is a clause that says what."""


def parse_xml(content: bytes) -> etree._Element:
    """The root of an XML document. Entities are not expanded, so the document cannot name other files."""
    return etree.fromstring(content, etree.XMLParser(resolve_entities=False, no_network=True))


def _role_named(name: str) -> Role:
    if name not in _PART_ROLES:
        raise UnsupportedError(f"it has a part of the unknown kind {name[:40]!r}, which may or may not be solid")
    return _PART_ROLES[name]


def own_role(obj: etree._Element) -> Role:
    """The role that a 3MF `<object>` gives itself, by Cura's settings or by its standard `type`."""
    for setting in (*obj.iterfind("{*}metadatagroup/{*}metadata"), *obj.iterfind("{*}settings/{*}setting")):
        key = setting.get("name", setting.get("key", "")).rpartition(":")[2]
        if key in _CURA_ROLES and (setting.text or "").strip().lower() in ("true", "1"):
            return _CURA_ROLES[key]
    return _STANDARD_ROLES.get(obj.get("type", "model"), "solid")


class SlicerSettings:
    """The roles that a project's settings give to the parts of the objects in its root model, by the objects' ids.

    Args:
        read: Gives the content of a file in the package by its name, or None if there is no such file.
    """

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._components: dict[str, list[tuple[str, Role]]] = defaultdict(list)
        self.triangle_ranges: dict[str, list[tuple[range, Role]]] = defaultdict(list)
        """For an object whose one mesh holds several parts, the triangles and the role of each, in order."""
        for content in (each for each in map(read, _CONFIGS) if each is not None):
            for obj in parse_xml(content).iterfind("object"):
                for part in obj.iterchildren("part", "volume"):
                    self._add_part(obj.attrib["id"], part)
        project = read(_PRUSA_PROJECT)
        for obj in [] if project is None else json.loads(project).get("objects", []):
            volumes = [(str(each["id"]), _role_named(each.get("type", "ModelPart"))) for each in obj.get("volumes", [])]
            self._components.setdefault(str(obj["id"]), volumes)

    @property
    def lists_parts(self) -> bool:
        """Whether a slicer has described any object, so that z = 0 is its build plate."""
        return bool(self._components or self.triangle_ranges)

    def _add_part(self, object_id: str, part: etree._Element) -> None:
        settings = {each.get("key"): each.get("value") for each in part.iterfind("metadata")}
        oldest_form = "ParameterModifier" if settings.get("modifier") == "1" else "ModelPart"
        role = _role_named(
            part.get("subtype") or settings.get("volume_type") or settings.get("part_type") or oldest_form
        )
        if "firstid" in part.attrib:
            triangles = range(int(part.attrib["firstid"]), int(part.attrib["lastid"]) + 1)
            self.triangle_ranges[object_id].append((triangles, role))
        else:
            self._components[object_id].append((part.attrib["id"], role))

    def component_role(self, object_id: str, index: int, component_id: str) -> Role | None:
        """The role of one component of an object, or None if the settings give none.

        Args:
            object_id: The object's id.
            index: The component's place in the object. It is tried first, since components that share a mesh share an
                id.
            component_id: The id of the object that the component refers to.
        """
        parts = self._components.get(object_id, [])
        return next((role for part_id, role in parts[index : index + 1] + parts if part_id == component_id), None)


_METRES_PER = {"micron": 1e-6, "millimeter": 0.001, "centimeter": 0.01, "inch": 0.0254, "foot": 0.3048, "meter": 1.0}
_MAX_UNPACKED_BYTES = 500 * 10**6
_MAX_PLACEMENTS = 20_000
_DAMAGE: tuple[type[Exception], ...] = (zipfile.BadZipFile, zlib.error, etree.LxmlError, EOFError, RuntimeError)
_DAMAGE += (AttributeError, LookupError, TypeError, ValueError)
"""What a broken archive raises, and what a missing, malformed or circular reference in it does."""
_NEGATIVE_GROWTH = 1e-4
"""Negative parts grow by this share of the solid's size. Else rounding leaves a skin over one that ends flush."""
_PATH = "{http://schemas.microsoft.com/3dmanufacturing/production/2015/06}path"
"""The attribute by which the production extension refers to an object in another model file of the package."""


class _Part(NamedTuple):
    """A mesh where the build puts it, in the root model's unit."""

    mesh: trimesh.Trimesh
    role: Role


class _Model(NamedTuple):
    """One model file of a package."""

    root: etree._Element
    objects: dict[str, etree._Element]
    metres_per_unit: float


def read_3mf(path: Path) -> Contents:
    """The solid parts of a 3MF's printable objects, less their negative parts, in the file's own unit.

    Of a build plate that holds only copies of one object, standing apart, the first is taken.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise UnsupportedError(f"it unpacks to more than {_MAX_UNPACKED_BYTES // 10**6} MB")
            package = _Package(archive)
            items = package.build_items()
    except UnsupportedError as error:
        raise ValueError(error) from None
    except _DAMAGE:
        raise ValueError(CUT_OFF) from None

    roles = Counter(part.role for parts in items for part in parts if part.role not in ("solid", "negative part"))
    left_out = ", ".join(f"{count} {role}{'s' * (count > 1)}" for role, count in roles.items())
    warnings = [f"What is not printed as part of the object was left out: {left_out}."] if roles else []
    items = [parts for parts in items if any(part.role == "solid" for part in parts)]
    if not items:
        raise ValueError(f"it holds no solid part, only {left_out}" if roles else "it holds no geometry")
    for part in (part for parts in items for part in parts):
        require_triangles(part.mesh.vertices, part.mesh.faces)

    if _are_separate_copies(items):
        warnings.append(f"The build plate holds {len(items)} separate copies of one object. The first was imported.")
        items = items[:1]
    if negatives := sum(part.role == "negative part" for parts in items for part in parts):
        warnings.append(f"{negatives} negative part{'s were' if negatives > 1 else ' was'} cut away, as in the print.")
    solids = [solid for parts in items for solid in _printed(parts, path)]
    whole = _as_one(solids)
    if package.settings.lists_parts and whole.bounds[0, 2] < -0.01 * whole.extents[2]:
        warnings.append("It is sunk into the build plate. What is below the plate was kept, though it is not printed.")
    return Contents(whole.vertices, whole.faces, package.metres_per_unit, "z", len(solids), tuple(warnings))


class _Package:
    """The models in a 3MF's archive, and the slicer's settings for them. Its file names ignore letter case."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members = {_normalised(name): name for name in archive.namelist()}
        self._models: dict[str, _Model] = {}
        self._placements = 0
        self._faces = 0
        self.settings = SlicerSettings(self._read)
        relationships = parse_xml(self._read("_rels/.rels") or b"<none/>").iterfind("{*}Relationship")
        targets = (each.attrib["Target"] for each in relationships if each.get("Type", "").endswith("/3dmodel"))
        self._root_name = _normalised(next(targets, "3D/3dmodel.model"))
        self.metres_per_unit = self._model(self._root_name).metres_per_unit

    def build_items(self) -> list[list[_Part]]:
        """The parts of each item on the build plate. Items that are switched off count only if all of them are."""
        items = self._model(self._root_name).root.findall("{*}build/{*}item")
        are_off = [item.get("printable", "1").lower() in ("0", "false") for item in items]
        return [
            list(self._parts(item, self._root_name, np.eye(4), "unprintable object" if off > all(are_off) else None))
            for item, off in zip(items, are_off, strict=True)
        ]

    def _read(self, name: str) -> bytes | None:
        member = self._members.get(_normalised(name))
        return None if member is None else self._archive.read(member)

    def _model(self, name: str) -> _Model:
        if name not in self._models:
            if (content := self._read(name)) is None:
                raise UnsupportedError(f"its model {name[:80]!r} is missing from it")
            root = parse_xml(content)
            unit = root.get("unit", "millimeter").strip().lower().removesuffix("s")
            if unit not in _METRES_PER:
                raise UnsupportedError(f"its unit {unit[:40]!r} is none of {', '.join(_METRES_PER)}")
            is_inherited = self._models and "unit" not in root.attrib
            objects = {each.attrib["id"]: each for each in root.iterfind("{*}resources/{*}object")}
            self._models[name] = _Model(root, objects, self.metres_per_unit if is_inherited else _METRES_PER[unit])
        return self._models[name]

    def _parts(self, reference: etree._Element, within: str, parent: Array, role: Role | None) -> Iterator[_Part]:
        """The meshes of the object that an `<item>` or a `<component>` refers to.

        Args:
            reference: The item or the component.
            within: The name of the model file that holds it.
            parent: The transform (4, 4) from the coordinates in which it is placed to the build plate's.
            role: The role that its parents or the slicer's settings give it, if any.
        """
        name = _normalised(reference.get(_PATH, within))
        model = self._model(name)
        object_id = reference.attrib["objectid"]
        obj = model.objects[object_id]
        rescaling = model.metres_per_unit / self._model(within).metres_per_unit
        to_plate = parent @ _transform(reference) @ np.diag([rescaling, rescaling, rescaling, 1.0])
        if role is None and own_role(obj) != "solid":
            role = own_role(obj)
        self._placements += 1
        if self._placements > _MAX_PLACEMENTS or self._faces > MAX_FACES:
            raise UnsupportedError(f"it has more than {_MAX_PLACEMENTS:,} parts or {MAX_FACES:,} faces")
        for extension in obj.iter("{*}beamlattice", "{*}booleanshape", "{*}displacementmesh", "{*}levelset"):
            raise UnsupportedError(f"it describes a shape as a <{etree.QName(extension).localname}>")

        settings_id = object_id if name == self._root_name else ""  # each model file counts its own ids
        if (mesh := obj.find("{*}mesh")) is not None:
            vertices, faces = _triangles(mesh, to_plate)
            self._faces += len(faces)
            for triangles, part_role in self.settings.triangle_ranges.get(settings_id) or [
                (range(len(faces)), "solid")
            ]:
                if triangles:
                    used, corners = np.unique(faces[triangles], return_inverse=True)
                    yield _Part(
                        trimesh.Trimesh(vertices[used], corners.reshape(-1, 3), process=False), role or part_role
                    )
        for index, component in enumerate(obj.iterfind("{*}components/{*}component")):
            given = self.settings.component_role(settings_id, index, component.attrib["objectid"])
            yield from self._parts(component, name, to_plate, role or given)


def _as_one(meshes: list[trimesh.Trimesh]) -> trimesh.Trimesh:
    vertices, faces = trimesh.util.append_faces([mesh.vertices for mesh in meshes], [mesh.faces for mesh in meshes])
    return trimesh.Trimesh(vertices, faces, process=False)


def _normalised(name: str) -> str:
    return unquote(name).replace("\\", "/").lstrip("/").lower()


def _transform(reference: etree._Element) -> Array:
    """An item's or a component's transform (4, 4). The file lists the images of the axes, and then the translation."""
    transform = np.eye(4)
    if numbers := reference.get("transform", "").split():
        transform[:3] = np.array(numbers, float).reshape(4, 3).T
    return transform


def _triangles(mesh: etree._Element, transform: Array) -> tuple[Array, np.ndarray]:
    """The vertices (n, 3) of a `<mesh>` after a transform (4, 4), and its faces (m, 3)."""
    points = [float(each.attrib[axis]) for each in mesh.iterfind("{*}vertices/{*}vertex") for axis in "xyz"]
    corners = [int(each.attrib[v]) for each in mesh.iterfind("{*}triangles/{*}triangle") for v in ("v1", "v2", "v3")]
    if min(corners, default=0) < 0:
        raise IndexError
    return np.reshape(points, (-1, 3)) @ transform[:3, :3].T + transform[:3, 3], np.array(corners, int).reshape(-1, 3)


def _printed(parts: list[_Part], path: Path) -> list[trimesh.Trimesh]:
    """The solids of one object. As in the slicers, a negative part cuts only the parts that are listed before it."""
    solids = []
    for index, (solid, role) in enumerate(parts):
        if role == "solid":
            lower, upper = solid.bounds
            negatives = [mesh for mesh, role in parts[index:] if role == "negative part"]
            near = [mesh for mesh in negatives if (mesh.bounds[0] < upper).all() and (mesh.bounds[1] > lower).all()]
            solids.append(_difference(solid, near, path) if near else solid)
    if not any(len(solid.faces) for solid in solids):
        raise InputError(f"The negative parts in {path} leave nothing of an object. Remove them in the slicer.")
    return [solid for solid in solids if len(solid.faces)]


def _difference(solid: trimesh.Trimesh, negatives: list[trimesh.Trimesh], path: Path) -> trimesh.Trimesh:
    """The solid less the negative parts. Each is first closed and turned outwards, which also undoes a mirroring."""
    operands = []
    for mesh in (solid, *negatives):
        closed = mesh if mesh.is_watertight else repair.cap_holes(repair.welded(mesh))
        if not closed.is_winding_consistent:
            closed.fix_normals()
        closed = outward_mesh(closed.vertices, closed.faces)
        vertices = closed.vertices + (0 if mesh is solid else _NEGATIVE_GROWTH * solid.scale * closed.vertex_normals)
        surface = manifold3d.Mesh64(np.array(vertices, order="C"), np.array(closed.faces, np.uint64, order="C"))
        try:
            operands.append(manifold3d.Manifold(surface))
        except manifold3d.ManifoldError:
            raise InputError(
                f"The negative parts in {path} cannot be cut away, because a mesh in it does not enclose a volume. "
                "Repair the object in the slicer, and save it again."
            ) from None
    cut = manifold3d.Manifold.batch_boolean(operands, manifold3d.OpType.Subtract).to_mesh64()
    return trimesh.Trimesh(cut.vert_properties[:, :3], cut.tri_verts.astype(int), process=False)


def _are_separate_copies(items: list[list[_Part]]) -> bool:
    """Whether there are several items, each of which is the first one moved and turned, and no two of them touch."""
    layouts = {tuple((part.role, len(part.mesh.vertices), len(part.mesh.faces)) for part in parts) for parts in items}
    if len(items) == 1 or len(layouts) > 1:
        return False
    first, *others = (np.vstack([part.mesh.vertices for part in parts]) for parts in items)
    for other in others:
        moved = trimesh.registration.procrustes(other, first, reflection=False, scale=False)[1]
        if np.abs(moved - first).max() > 1e-4 * np.ptp(first, axis=0).max():
            return False
    solids = _as_one([part.mesh for parts in items for part in parts if part.role == "solid"])
    face_item = np.repeat(np.arange(len(items)), len(solids.faces) // len(items))
    return len(set(touching_groups(solids, face_item))) == len(items)
