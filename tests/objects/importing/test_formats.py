"""The same L-shaped block, as many programs would write it."""

import json
import struct

import numpy as np
import pytest
import shapely
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from pxr import Usd, UsdGeom, UsdUtils

from phys2real.errors import InputError
from phys2real.objects.importing import reading
from phys2real.objects.importing.reading import read_mesh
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
    assert_is_the_block(read(tmp_path, name, FILES[name]).mesh)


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
    "text.ply": SPHERE.export(file_type="ply", encoding="ascii"),
}


@given(st.sampled_from(list(WHOLE)), st.floats(0, 0.95))
def test_a_file_that_is_cut_off_is_refused(tmp_path_factory, name, share):
    with pytest.raises(InputError, match="Cannot use"):
        read(tmp_path_factory.mktemp("cut"), name, WHOLE[name][: int(share * len(WHOLE[name]))])


def test_limits_are_enforced(tmp_path, monkeypatch):
    with (tmp_path / "huge.stl").open("wb") as file:
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than 500 MB"):
        read_mesh(tmp_path / "huge.stl")
    monkeypatch.setattr(reading, "MAX_FACES", 10)
    with pytest.raises(InputError, match="more than 10 faces"):
        read(tmp_path, "a.stl", FILES["binary.STL"])
