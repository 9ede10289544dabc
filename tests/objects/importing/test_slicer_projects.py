"""A block of 120 x 60 x 30 mm with a further part over its corner, in 3MF files laid out as slicers save them."""

import json
import zipfile

import numpy as np
import pytest
import shapely
import trimesh
from trimesh.creation import box
from trimesh.transformations import rotation_matrix, translation_matrix

from phys2real.core.errors import InputError
from phys2real.objects.importing.pipeline import import_mesh, read_mesh

pytestmark = pytest.mark.usefixtures("without_pictures")

BLOCK = box(bounds=[(0, 0, 0), (120, 60, 30)])
CORNER = box(bounds=[(90, 30, 0), (150, 90, 30)])
WHOLE = 120 * 60 * 30
NOTCHED = WHOLE - 30**3
NAMESPACES = (
    'xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02" '
    'xmlns:p="http://schemas.microsoft.com/3dmanufacturing/production/2015/06"'
)
PRUSA_TYPES = {
    "normal_part": "ModelPart",
    "negative_part": "NegativeVolume",
    "modifier_part": "ParameterModifier",
    "support_blocker": "SupportBlocker",
    "support_enforcer": "SupportEnforcer",
}


def mesh_object(number, mesh, attributes="", metadata=""):
    vertices = "".join('<vertex x="{}" y="{}" z="{}"/>'.format(*point) for point in mesh.vertices)
    faces = "".join('<triangle v1="{}" v2="{}" v3="{}"/>'.format(*face) for face in mesh.faces)
    geometry = f"<mesh><vertices>{vertices}</vertices><triangles>{faces}</triangles></mesh>"
    return f'<object id="{number}" {attributes}>{metadata}{geometry}</object>'


def placed(tag, number, transform=None, attributes=""):
    numbers = " ".join(map(str, (np.eye(4) if transform is None else transform)[:3].T.ravel()))
    return f'<{tag} objectid="{number}" transform="{numbers}" {attributes}/>'


def group(number, *components):
    return f'<object id="{number}"><components>{"".join(components)}</components></object>'


def model(objects, *items, unit="millimeter"):
    return f'<model unit="{unit}" {NAMESPACES}><resources>{objects}</resources><build>{"".join(items)}</build></model>'


def plain(objects, *items, unit="millimeter"):
    return {"3D/3dmodel.model": model(objects, *items, unit=unit)}


def bambu(parts, places=(None,)):
    """Each mesh is centred, in a model file of its own, and its component puts it in place."""
    objects, components, settings = "", [], ""
    for number, (mesh, kind) in enumerate(parts, start=1):
        middle = mesh.bounds.mean(axis=0)
        attributes = 'type="model"' if kind == "normal_part" else 'type="other"'
        objects += mesh_object(number, mesh.copy().apply_translation(-middle), attributes)
        components += [placed("component", number, translation_matrix(middle), 'p:path="/3D/Objects/object_1.model"')]
        settings += f'<part id="{number}" subtype="{kind}"/>'
    return plain(group(9, *components), *(placed("item", 9, place) for place in places)) | {
        "3D/Objects/object_1.model": model(objects),
        "Metadata/model_settings.config": f'<config><object id="9">{settings}</object></config>',
    }


def prusa(parts, places=(None,)):
    """All parts are in one mesh. Each further instance is an object that refers to the first."""
    ends = np.cumsum([len(mesh.faces) for mesh, _ in parts])
    volumes = "".join(
        f'<volume firstid="{end - len(mesh.faces)}" lastid="{end - 1}">'
        f'<metadata type="volume" key="volume_type" value="{PRUSA_TYPES[kind]}"/></volume>'
        for (mesh, kind), end in zip(parts, ends, strict=True)
    )
    objects = mesh_object(1, trimesh.util.concatenate([mesh for mesh, _ in parts]))
    objects += "".join(group(number, placed("component", 1)) for number in range(2, len(places) + 1))
    items = [placed("item", number, place) for number, place in enumerate(places, start=1)]
    return plain(objects, *items) | {
        "Metadata/Slic3r_PE_model.config": f'<config><object id="1">{volumes}</object></config>'
    }


def prusa_3(parts, places=(None,)):
    objects = "".join(mesh_object(number, mesh) for number, (mesh, _) in enumerate(parts, start=1))
    objects += group(9, *(placed("component", number + 1) for number in range(len(parts))))
    volumes = [{"id": number, "type": PRUSA_TYPES[kind]} for number, (_, kind) in enumerate(parts, start=1)]
    return plain(objects, *(placed("item", 9, place) for place in places)) | {
        "Metadata/PrusaSlicer3_project.json": json.dumps({"objects": [{"id": 9, "volumes": volumes}]})
    }


SLICERS = pytest.mark.parametrize("slicer", [bambu, prusa, prusa_3])
WITH_NOTCH = [(BLOCK, "normal_part"), (CORNER, "negative_part")]


@pytest.fixture
def save(tmp_path):
    def saved(files):
        with zipfile.ZipFile(tmp_path / "project.3mf", "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
        return tmp_path / "project.3mf"

    return saved


def assert_solid(file, cubic_millimetres, size=(120, 60, 30)):
    in_millimetres = file.mesh.copy().apply_scale(1000 * file.metres_per_unit)
    assert in_millimetres.extents == pytest.approx(size, abs=0.02)
    assert abs(in_millimetres.volume) == pytest.approx(cubic_millimetres, rel=1e-3)


@SLICERS
@pytest.mark.parametrize("kind", ["modifier_part", "support_blocker", "support_enforcer"])
def test_modifiers_and_support_volumes_are_not_solid(save, slicer, kind):
    file = read_mesh(save(slicer([(BLOCK, "normal_part"), (CORNER, kind)])))
    assert_solid(file, WHOLE)
    assert f"left out: 1 {kind.removesuffix('_part').replace('_', ' ')}" in file.warnings[0]


@pytest.mark.parametrize("key", ["infill_mesh", "cutting_mesh", "anti_overhang_mesh", "support_mesh"])
def test_curas_special_meshes_are_not_solid(save, key):
    def flag(value):
        return f'<metadatagroup><metadata name="cura:{key}">{value}</metadata></metadatagroup>'

    objects = mesh_object(1, BLOCK, metadata=flag("False")) + mesh_object(2, CORNER, metadata=flag("True"))
    objects += group(3, placed("component", 1), placed("component", 2))
    assert_solid(read_mesh(save(plain(objects, placed("item", 3)))), WHOLE)


@pytest.mark.parametrize(
    ("of_object", "of_item"),
    [('type="support"', ""), ('type="solidsupport"', ""), ('type="other"', ""), ("", 'printable="0"')],
)
def test_supports_and_unprintable_objects_are_left_out(save, of_object, of_item):
    objects = mesh_object(1, BLOCK) + mesh_object(2, CORNER, of_object)
    assert_solid(read_mesh(save(plain(objects, placed("item", 1), placed("item", 2, None, of_item)))), WHOLE)


def test_the_only_object_is_imported_even_if_it_is_switched_off(save):
    assert_solid(read_mesh(save(plain(mesh_object(1, BLOCK), placed("item", 1, None, 'printable="0"')))), WHOLE)


@SLICERS
def test_a_negative_part_is_cut_out_of_the_outline(save, tmp_path, slicer):
    imported = import_mesh(save(slicer(WITH_NOTCH)), tmp_path, "block", 0.2, keep_frame=True)
    notched = shapely.box(0, 0, 0.12, 0.06) - shapely.box(0.09, 0.03, 0.15, 0.09)
    assert imported.size == pytest.approx((0.12, 0.06, 0.03))
    assert shapely.Polygon(imported.obj.outline).hausdorff_distance(notched) < 1e-4
    assert imported.obj.centroid == pytest.approx((*notched.centroid.coords[0], 0.015), abs=1e-5)
    assert imported.warnings == ["1 negative part was cut away, as in the print."]


@SLICERS
def test_a_negative_part_cuts_only_the_parts_before_it(save, slicer):
    plug = box(bounds=[(100, 40, 0), (110, 50, 30)])
    assert_solid(read_mesh(save(slicer([*WITH_NOTCH, (plug, "normal_part")]))), NOTCHED + plug.volume)


def test_a_negative_part_that_is_flush_but_for_rounding_leaves_no_skin(save):
    short = box(bounds=[(90, 30, 1e-4), (150, 90, 30 - 1e-4)])
    mesh = read_mesh(save(prusa([(BLOCK, "normal_part"), (short, "negative_part")]))).mesh
    assert mesh.area == pytest.approx(BLOCK.area - 2 * 30**2, rel=1e-3)


def test_a_solid_with_open_seams_a_hole_and_flipped_faces_is_still_cut(save):
    damaged = trimesh.Trimesh(BLOCK.vertices, np.vstack([BLOCK.faces[1:4, ::-1], BLOCK.faces[4:]]))
    damaged.unmerge_vertices()
    assert_solid(read_mesh(save(bambu([(damaged, "normal_part"), (CORNER, "negative_part")]))), NOTCHED)


@SLICERS
def test_the_plates_transform_turns_scales_and_mirrors_all_parts(save, slicer):
    place = translation_matrix((128, 128, 0)) @ rotation_matrix(np.pi / 2, (0, 0, 1)) @ np.diag([-0.5, 1, 2, 1])
    file = read_mesh(save(slicer(WITH_NOTCH, [place])))
    assert_solid(file, NOTCHED, (60, 60, 60))
    centroid = (WHOLE * np.array([60, 30, 15]) - 30**3 * np.array([105, 45, 15])) / NOTCHED
    assert file.mesh.center_mass == pytest.approx(trimesh.transform_points([centroid], place)[0], abs=0.01)


def test_parts_that_share_one_mesh_keep_their_own_roles(save):
    objects = mesh_object(1, BLOCK)
    objects += group(2, placed("component", 1), placed("component", 1, translation_matrix((90, 30, 0))))
    parts = '<part id="1" subtype="normal_part"/><part id="1" subtype="negative_part"/>'
    settings = {"Metadata/model_settings.config": f'<config><object id="2">{parts}</object></config>'}
    assert_solid(read_mesh(save(plain(objects, placed("item", 2)) | settings)), NOTCHED)


def test_each_model_file_has_its_own_ids_and_unit(save):
    files = plain(mesh_object(1, CORNER), placed("item", 1, None, 'p:path="/3D/My%20Block.model"'))
    files["3D/my block.model"] = model(mesh_object(1, BLOCK.copy().apply_scale(0.1)), unit="centimeter")
    assert_solid(read_mesh(save(files)), WHOLE)


@SLICERS
def test_of_several_copies_on_a_plate_one_is_imported(save, slicer):
    places = [None, translation_matrix((0, 62, 0)), translation_matrix((190, 0, 0)) @ rotation_matrix(1.6, (0, 0, 1))]
    file = read_mesh(save(slicer(WITH_NOTCH, places)))
    assert_solid(file, NOTCHED)
    assert "3 separate copies" in file.warnings[0]


def test_copies_that_touch_are_one_object_and_it_says_so(save, tmp_path):
    files = plain(mesh_object(1, BLOCK), placed("item", 1), placed("item", 1, translation_matrix((0, 60, 0))))
    imported = import_mesh(save(files), tmp_path, "pair", 0.4)
    assert imported.size == pytest.approx((0.12, 0.12, 0.03), abs=1e-5)
    assert ["2 bodies that touch" in warning for warning in imported.warnings] == [True]


def test_an_object_that_is_sunk_into_the_plate_is_pointed_out(save):
    file = read_mesh(save(prusa([(BLOCK, "normal_part")], [translation_matrix((0, 0, -5))])))
    assert "sunk into the build plate" in file.warnings[0]


ONE_SIDED_FACES = [(0, a, a % 5 + 1) for a in range(1, 6)] + [
    (a + 1, (a + 1) % 5 + 1, (a + 3) % 5 + 1) for a in range(5)
]
ONE_SIDED = trimesh.Trimesh(BLOCK.vertices[2:], ONE_SIDED_FACES, process=False)
ITEM = placed("item", 1)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (prusa([(CORNER, "modifier_part")]), "no solid part, only 1 modifier"),
        (prusa([(BLOCK, "normal_part"), (BLOCK, "negative_part")]), "leave nothing"),
        (prusa([(ONE_SIDED, "normal_part"), (CORNER, "negative_part")]), "cannot be cut away.*Repair"),
        (bambu([(BLOCK, "normal_part"), (CORNER, "mould")]), "unknown kind 'mould'"),
        (bambu(WITH_NOTCH) | {"Metadata/model_settings.config": "<config><object"}, "damaged"),
        (prusa(WITH_NOTCH) | {"Metadata/Slic3r_PE_model.config": ""}, "damaged"),
        (plain("", placed("item", 1, None, 'p:path="/3D/gone.model"')), "gone.model' is missing"),
        (plain(group(1, placed("component", 1)), ITEM), "damaged"),
        (plain(mesh_object(1, BLOCK).replace('v1="1"', 'v1="-1"'), ITEM), "damaged"),
        (plain(mesh_object(1, BLOCK).replace('x="0.0"', 'x="nan"'), ITEM), "NaN"),
        (plain(mesh_object(1, BLOCK), ITEM, unit="furlong"), "unit 'furlong'"),
        (plain('<object id="1"><booleanshape objectid="2"/></object>', ITEM), "booleanshape"),
        (plain(""), "no geometry"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_rightly_is_refused_with_its_cause(save, files, cause):
    with pytest.raises(InputError, match=cause):
        read_mesh(save(files))
