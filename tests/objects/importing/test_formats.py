"""The same L-shaped block, as many programs would write it."""

import io
import json
import struct
import zipfile

import numpy as np
import pytest
import shapely
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from pxr import Usd, UsdGeom, UsdUtils

from phys2real.core.errors import InputError
from phys2real.objects.importing import pipeline
from phys2real.objects.importing.pipeline import choose_scale, read_mesh
from phys2real.objects.prism import extrude

# A fan from the first corner would fill the notch.
CORNERS = [(0.2, 0.05), (0.05, 0.05), (0.05, 0.12), (0, 0.12), (0, 0), (0.2, 0)]
BLOCK = extrude(shapely.Polygon(CORNERS), 0.03)
POINTS = [(x, y, z) for z in (0, 0.03) for x, y in CORNERS]
POLYGONS = [[0, 5, 4, 3, 2, 1], list(range(6, 12)), *([i, (i + 1) % 6, (i + 1) % 6 + 6, i + 6] for i in range(6))]


def obj_text(corner="{}", offset=1):
    lines = [f"v {x} {y} {z}" for x, y, z in POINTS]
    lines += ["f " + " ".join(corner.format(index + offset) for index in polygon) for polygon in POLYGONS]
    return "\n".join(["mtllib missing.mtl", "o block", *lines, ""])


def ply_with_polygons():
    header = "ply\nformat binary_little_endian 1.0\nelement vertex 12\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz")
    header += "element face 8\nproperty list uchar uint vertex_indices\nend_header\n"
    faces = b"".join(struct.pack(f"<B{len(polygon)}I", len(polygon), *polygon) for polygon in POLYGONS)
    return header.encode() + np.array(POINTS, "<f4").tobytes() + faces


def ply_with_face_property(declaration, values):
    header = ply_with_polygons().partition(b"end_header")[0] + f"property {declaration}\nend_header\n".encode()
    faces = b"".join(struct.pack(f"<B{len(polygon)}I", len(polygon), *polygon) + values for polygon in POLYGONS)
    return header + np.array(POINTS, "<f4").tobytes() + faces


def as_3mf(unit, per_metre):
    vertices = "".join('<vertex x="{}" y="{}" z="{}"/>'.format(*point) for point in per_metre * BLOCK.vertices)
    faces = "".join('<triangle v1="{}" v2="{}" v3="{}"/>'.format(*face) for face in BLOCK.faces)
    model = (
        f'<model {unit} xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02"><resources><object id="1">'
        f"<mesh><vertices>{vertices}</vertices><triangles>{faces}</triangles></mesh></object></resources>"
        '<build><item objectid="1"/></build></model>'
    )
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("3D/3dmodel.model", model)
    return content.getvalue()


def as_step(per_metre=1000, prefix=".MILLI.", inches=False):
    """A faceted solid, in metres with an SI prefix, or in inches that are defined by those."""
    entities = []

    def add(text):
        entities.append(text)
        return f"#{len(entities)}"

    def triple(values):
        return ",".join(f"{value:.6f}" for value in values)

    points = [add(f"CARTESIAN_POINT('',({triple(per_metre * point)}))") for point in BLOCK.vertices]
    faces = []
    for face, normal in zip(BLOCK.faces, BLOCK.face_normals, strict=True):
        loop = add(f"POLY_LOOP('',({','.join(points[corner] for corner in face)}))")
        direction = add(f"DIRECTION('',({triple(normal)}))")
        plane = add(f"PLANE('',{add(f"AXIS2_PLACEMENT_3D('',{points[face[0]]},{direction},$)")})")
        faces.append(add(f"FACE_SURFACE('',({add(f"FACE_OUTER_BOUND('',{loop},.T.)")}),{plane},.T.)"))
    solid = add(f"FACETED_BREP('',{add(f"CLOSED_SHELL('',({','.join(faces)}))")})")
    unit = add(f"( LENGTH_UNIT() NAMED_UNIT(*)\n SI_UNIT({prefix},.METRE.) )")
    if inches:
        inch = add(f"LENGTH_MEASURE_WITH_UNIT(LENGTH_MEASURE(2.54E1),{unit})")
        length = add("DIMENSIONAL_EXPONENTS(1.,0.,0.,0.,0.,0.,0.)")
        unit = add(f"(CONVERSION_BASED_UNIT('INCH',{inch})LENGTH_UNIT()NAMED_UNIT({length}))")
    space = add(
        f"(GEOMETRIC_REPRESENTATION_CONTEXT(3)GLOBAL_UNIT_ASSIGNED_CONTEXT(({unit}))REPRESENTATION_CONTEXT('',''))"
    )
    shape = add(f"FACETED_BREP_SHAPE_REPRESENTATION('',({solid}),{space})")
    context = add("APPLICATION_CONTEXT('')")
    product = add(f"PRODUCT('a','a','',({add(f"PRODUCT_CONTEXT('',{context},'mechanical')")}))")
    version = add(f"PRODUCT_DEFINITION_FORMATION('','',{product})")
    definition = add(f"PRODUCT_DEFINITION('','',{version},{add(f"PRODUCT_DEFINITION_CONTEXT('',{context},'design')")})")
    add(f"SHAPE_DEFINITION_REPRESENTATION({add(f"PRODUCT_DEFINITION_SHAPE('','',{definition})")},{shape})")
    header = "FILE_DESCRIPTION((''),'2;1');FILE_NAME('','',(''),(''),'','','');FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));"
    data = "".join(f"#{number}={text};\n" for number, text in enumerate(entities, start=1))
    return f"ISO-10303-21;\nHEADER;\n{header}\nENDSEC;\nDATA;\n{data}ENDSEC;\nEND-ISO-10303-21;\n".encode()


ASCII_STL = BLOCK.export(file_type="stl_ascii")
FILES = {
    "polygons.obj": obj_text().encode(),
    "with textures.OBJ": obj_text("{0}/{0}/{0}").encode(),
    "relative.obj": obj_text(offset=-12).encode(),
    "windows.obj": obj_text().replace("\n", "\r\n\r\n").replace(" ", "\t").encode("utf-8-sig"),
    "utf-16.obj": obj_text().encode("utf-16"),
    "decimal commas.obj": obj_text().replace(".", ",").encode(),
    "no last newline.obj": obj_text().strip().encode(),
    "wrapped.obj": obj_text().replace("f 7 8 ", "f 7 8 \\\n").encode(),
    "binary.STL": BLOCK.export(file_type="stl"),
    "binary that starts with solid.stl": b"solid" + BLOCK.export(file_type="stl")[5:] + b"\0\0",
    "text.stl": ASCII_STL.upper().replace("\n", "\r\n").encode("utf-8-sig"),
    "polygons.ply": ply_with_polygons(),
    "tëxt.Ply": b"\xef\xbb\xbf" + BLOCK.export(file_type="ply", encoding="ascii"),
    "last line from windows.ply": ply_with_polygons().replace(b"end_header\n", b"end_header\r\n"),
    "windows.ply": BLOCK.export(file_type="ply", encoding="ascii").replace(b"\n", b"\r\n"),
    "face colours.ply": ply_with_face_property("uchar red", b"\xff"),
    "textured.ply": ply_with_face_property("list uchar float texcoord", struct.pack("<B6f", 6, *[0.5] * 6)),
    "vertex_index.ply": ply_with_polygons().replace(b"vertex_indices", b"vertex_index"),
    "edges.ply": ply_with_polygons().replace(b"end_header", b"element edge 0\nproperty int vertex1\nend_header"),
    "inches.3mf": as_3mf('unit="inch"', 1 / 0.0254),
    "default unit.3MF": as_3mf("", 1000),
    "part.STEP": as_step(),
    "scene.GLB": BLOCK.export(file_type="glb"),
}


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return read_mesh(folder / name)


def assert_is_the_block(mesh):
    assert mesh.bounds == pytest.approx(BLOCK.bounds, abs=1e-6)
    assert mesh.area == pytest.approx(BLOCK.area, rel=1e-5)


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_surface(tmp_path, name):
    file = read(tmp_path, name, FILES[name])
    assert_is_the_block(file.mesh.apply_scale(file.metres_per_unit or 1))


def scaled(per_metre):
    return BLOCK.copy().apply_scale(per_metre)


def as_usda(metres_per_unit, per_metre):
    mesh = f"point3f[] points = {[tuple(per_metre * each for each in point) for point in POINTS]}\n"
    mesh += f"int[] faceVertexCounts = {[len(polygon) for polygon in POLYGONS]}\n"
    mesh += f"int[] faceVertexIndices = {[index for polygon in POLYGONS for index in polygon]}\n"
    return f'#usda 1.0\n(metersPerUnit = {metres_per_unit})\ndef Mesh "a" {{\n{mesh}}}\n'.encode()


@pytest.mark.parametrize(
    ("name", "content", "stated", "drawn_in"),
    [
        ("a.3mf", as_3mf('unit="millimeter"', 1000), "mm", "mm"),
        ("a.3mf", as_3mf('unit="millimeter"', 100), "mm", "cm"),
        ("a.3mf", as_3mf('unit="inch"', 1 / 0.0254), "in", "in"),
        ("a.step", as_step(), "mm", "mm"),
        ("a.step", as_step(100), "mm", "cm"),
        ("a.step", as_step(100, ".CENTI."), "cm", "cm"),
        ("a.step", as_step(1000, "$"), "m", "mm"),
        ("a.step", as_step(1 / 0.0254, inches=True), "in", "in"),
        ("a.glb", scaled(1000).export(file_type="glb"), "m", "mm"),
        ("a.usda", as_usda(0.01, 1000), "cm", "mm"),
        ("a.obj", b"# Units: mm\n" + scaled(100).export(file_type="obj").encode(), "mm", "cm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_units_option_replaces_the_unit_that_a_file_states(tmp_path, name, content, stated, drawn_in):
    file = read(tmp_path, name, content)
    scale, note = choose_scale(file.mesh.extents, file.metres_per_unit, drawn_in)
    assert_is_the_block(file.mesh.copy().apply_scale(scale))
    if stated == drawn_in:
        unasked = choose_scale(file.mesh.extents, file.metres_per_unit, None)
        assert unasked == (pytest.approx(scale), f"the file's own unit, {stated}")
    else:
        assert note == f"--units {drawn_in}, in place of the file's own unit, {stated}"


def test_gltf_follows_its_nodes_and_finds_a_buffer_with_a_space_in_its_name(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(BLOCK.copy().apply_scale(100), transform=np.diag([0.01, 0.01, 0.01, 1]))
    files = trimesh.exchange.gltf.export_gltf(scene, merge_buffers=True)
    header = json.loads(files["model.gltf"])
    buffer, header["buffers"][0]["uri"] = files[header["buffers"][0]["uri"]], "my%20block.bin"
    with pytest.raises(InputError, match=r"my block\.bin, which is not beside it"):
        read(tmp_path, "block.gltf", json.dumps(header).encode())
    (tmp_path / "my block.bin").write_bytes(buffer)
    file = read_mesh(tmp_path / "block.gltf")
    assert_is_the_block(file.mesh)
    assert (file.metres_per_unit, file.up) == (1.0, "y")
    with pytest.raises(InputError, match="Draco"):
        read(tmp_path, "a.gltf", json.dumps(header | {"extensionsRequired": ["KHR_draco_mesh_compression"]}).encode())


@pytest.mark.parametrize("name", ["block.usda", "block.usdc", "block.usdz", "my block.USD"])
def test_usd_gives_its_unit_and_up_axis_and_only_what_is_visible(tmp_path, name):
    stage = Usd.Stage.CreateNew(str(tmp_path / "made.usd"))
    UsdGeom.SetStageMetersPerUnit(stage, 0.0254)
    UsdGeom.SetStageUpAxis(stage, "Y")
    mesh = UsdGeom.Mesh.Define(stage, stage.CreateClassPrim("/Part").GetPath().AppendChild("mesh"))
    mesh.CreatePointsAttr([(2 * x, 2 * y, 2 * z) for x, y, z in POINTS])
    mesh.CreateFaceVertexCountsAttr([len(polygon) for polygon in POLYGONS])
    mesh.CreateFaceVertexIndicesAttr([index for polygon in POLYGONS for index in polygon])
    instance = UsdGeom.Xform.Define(stage, "/Block")
    instance.AddScaleOp().Set((0.5, 0.5, 0.5))
    instance.GetPrim().GetReferences().AddInternalReference("/Part")
    instance.GetPrim().SetInstanceable(True)
    UsdGeom.Cube.Define(stage, "/Hidden").MakeInvisible()
    stage.Save()
    if name.endswith("z"):
        UsdUtils.CreateNewUsdzPackage(str(tmp_path / "made.usd"), str(tmp_path / name))
    else:
        stage.GetRootLayer().Export(str(tmp_path / name.lower()))
        (tmp_path / name.lower()).rename(tmp_path / name)
    file = read_mesh(tmp_path / name)
    assert_is_the_block(file.mesh)
    assert (file.metres_per_unit, file.up) == (0.0254, "y")


def test_usd_primitives_have_their_size_along_their_axis(tmp_path):
    text = b'#usda 1.0\ndef Cylinder "c" {\ndouble radius = 1\ndouble height = 6\nuniform token axis = "X"\n}\n'
    file = read(tmp_path, "c.usda", text)
    assert file.mesh.bounds == pytest.approx(np.array([[-3, -1, -1], [3, 1, 1]]))
    assert (file.metres_per_unit, file.up) == (None, None)


@pytest.mark.parametrize(
    ("comment", "metres"),
    [
        ("This file uses centimeters as units for non-parametric coordinates.", 0.01),
        ("Units: Millimetres", 0.001),
        ("UNITS=in", 0.0254),
        ("units in meters", 1.0),
        ("unit inch", 0.0254),
        ("units in microns", None),
        ("a 10 mm spanner, unit model 3", None),
    ],
)
def test_a_unit_named_in_the_header_is_used(tmp_path, comment, metres):
    assert read(tmp_path, "a.obj", f"# {comment}\n{obj_text()}".encode()).metres_per_unit == metres
    stl = comment.encode().ljust(80) + FILES["binary.STL"][80:]
    assert read(tmp_path, "a.stl", stl).metres_per_unit == metres


SPHERE = trimesh.creation.icosphere(2, 0.05)
WHOLE = {f"a.{kind}": SPHERE.export(file_type=kind) for kind in ("stl", "ply", "glb")} | {
    "a.obj": SPHERE.export(file_type="obj").encode(),
    "text.stl": SPHERE.export(file_type="stl_ascii").encode(),
    "a.3mf": FILES["inches.3mf"],
    "a.stp": FILES["part.STEP"],
    "text.ply": SPHERE.export(file_type="ply", encoding="ascii"),
}


@given(st.sampled_from(list(WHOLE)), st.floats(0, 0.95))
def test_a_file_that_is_cut_off_is_refused(tmp_path_factory, name, share):
    content = WHOLE[name][: int(share * len(WHOLE[name]))]
    if name == "a.obj":
        content = content.rstrip()  # cut between two lines, it is like a cropped mesh, and gets a warning
    with pytest.raises(InputError, match="Cannot use"):
        read(tmp_path_factory.mktemp("cut"), name, content)


@given(st.sampled_from(["polygons.ply", "tëxt.Ply"]), st.lists(st.tuples(st.integers(0, 700), st.binary(max_size=3))))
def test_a_damaged_ply_gives_a_mesh_or_a_message(tmp_path_factory, name, edits):
    content = FILES[name]
    for place, inserted in edits:
        content = content[:place] + inserted + content[place + 1 :]
    try:
        mesh = read(tmp_path_factory.mktemp("damaged"), name, content).mesh
    except InputError as error:
        assert "Cannot use" in str(error)
    else:
        assert mesh.faces.max() < len(mesh.vertices)


@pytest.mark.parametrize(("code", "kind"), [(5122, "<i2"), (5121, "u1")])
def test_gltf_positions_may_be_normalised_integers(tmp_path, code, kind):
    greatest = np.iinfo(kind).max
    positions = np.pad((BLOCK.vertices / 0.2 * greatest).round().astype(kind), ((0, 0), (0, 1))).tobytes()
    buffer = positions + BLOCK.faces.astype("<u2").tobytes()
    header = {
        "asset": {"version": "2.0"},
        "extensionsUsed": ["KHR_mesh_quantization"],
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "scale": [0.2] * 3}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "indices": 1}]}],
        "accessors": [
            {"bufferView": 0, "componentType": code, "normalized": True, "count": 12, "type": "VEC3"},
            {"bufferView": 1, "componentType": 5123, "count": BLOCK.faces.size, "type": "SCALAR"},
        ],
        "bufferViews": [
            {"buffer": 0, "byteLength": len(positions), "byteStride": len(positions) // 12},
            {"buffer": 0, "byteOffset": len(positions), "byteLength": 2 * BLOCK.faces.size},
        ],
        "buffers": [{"byteLength": len(buffer), "uri": "a.bin"}],
    }
    (tmp_path / "a.bin").write_bytes(buffer)
    mesh = read(tmp_path, "a.gltf", json.dumps(header).encode()).mesh
    assert mesh.bounds == pytest.approx(BLOCK.bounds, abs=0.2 / greatest)


def test_limits_are_enforced(tmp_path, monkeypatch):
    with (tmp_path / "huge.stl").open("wb") as file:
        file.truncate(pipeline.MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than 500 MB"):
        read_mesh(tmp_path / "huge.stl")
    monkeypatch.setattr(pipeline, "MAX_FACES", 10)
    with pytest.raises(InputError, match="more than 10 faces"):
        read(tmp_path, "a.stl", FILES["binary.STL"])
