"""What slicers say, outside the 3MF standard, about the meshes of a project: which are solid, and which are not.

A slicer saves its modifiers, support blockers and negative parts as ordinary meshes, and marks them in its own way:

- Bambu Studio and OrcaSlicer give the `subtype` of each component in Metadata/model_settings.config.
- PrusaSlicer 2 and SuperSlicer put all parts in one mesh, and list ranges of its triangles in
  Metadata/Slic3r_PE_model.config. PrusaSlicer 3 gives each component's `type` in Metadata/PrusaSlicer3_project.json.
- Cura sets a flag in the metadata of the 3MF object. It has no negative parts: its "cutting mesh" is a modifier.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Literal

from lxml import etree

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
        """The role of an object's component, which is the `index`th and refers to `component_id`; None if not given.

        Components that share a mesh share an id and may differ in role, so the place in the list is tried first.
        """
        parts = self._components.get(object_id, [])
        return next((role for part_id, role in parts[index : index + 1] + parts if part_id == component_id), None)
