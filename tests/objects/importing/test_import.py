import json
import shlex

import numpy as np
import pytest
import shapely
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from pxr import Usd, UsdGeom
from scipy.spatial.transform import Rotation
from trimesh.creation import box, cylinder, icosphere, revolve

from phys2real.commands.main import main
from phys2real.core.errors import InputError
from phys2real.objects.importing.formats import read_usd
from phys2real.objects.importing.pipeline import for_a_scan, import_mesh
from phys2real.objects.model import MESH_FILE, USD_FILE, load_object
from phys2real.objects.prism import extrude

pytestmark = pytest.mark.usefixtures("without_pictures")


@pytest.fixture(scope="module")
def bring(tmp_path_factory):
    def imported(mesh, mass=0.3, **options):
        folder = tmp_path_factory.mktemp("object")
        mesh.export(folder / "in.obj", digits=12)
        return import_mesh(folder / "in.obj", folder, "thing", mass, **options), folder

    return imported


@pytest.fixture
def tee(tblock):
    return extrude(shapely.Polygon(tblock.outline), tblock.height)


def apart(ring, other):
    return shapely.hausdorff_distance(shapely.LinearRing(ring), shapely.LinearRing(other), densify=0.05)


def assert_is_the_tblock(imported, tblock, accuracy):
    assert apart(imported.obj.outline, tblock.outline) < 2e-4
    assert imported.size == pytest.approx((0.2, 0.2, 0.04), abs=3e-4)
    assert imported.obj.centroid == pytest.approx(tblock.centroid, abs=0.1 * accuracy)
    assert np.array(imported.obj.unit_inertia) == pytest.approx(np.array(tblock.unit_inertia), abs=0.005 * accuracy)
    assert imported.watertight


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([("m", 1), ("cm", 100), ("mm", 1000), ("in", 1 / 0.0254)]))
def test_any_angle_place_and_unit_gives_the_same_object(bring, tblock, seed, unit):
    mesh = extrude(shapely.Polygon(tblock.outline), tblock.height)
    mesh.vertices = unit[1] * (Rotation.random(rng=seed).apply(mesh.vertices) + np.array([3, -40, seed]))
    imported, _ = bring(mesh, units=unit[0], lay_flat=True)
    assert_is_the_tblock(imported, tblock, 1e-4)
    moved = trimesh.transform_points(mesh.vertices, np.array(imported.obj.source.transform))
    assert np.sort(np.abs(moved), axis=0) == pytest.approx(
        np.sort(np.abs(extrude(shapely.Polygon(tblock.outline), 0.04).vertices), axis=0), abs=1e-6
    )


def flipped(mesh):
    mesh.faces[::3] = mesh.faces[::3, ::-1]
    return mesh


def without_underside(mesh):
    return mesh.submesh([mesh.face_normals[:, 2] > -0.5], append=True, repair=False)


def torn_apart(mesh):
    mesh.unmerge_vertices()
    mesh.vertices += np.random.default_rng(0).uniform(-2e-5, 2e-5, mesh.vertices.shape)
    return mesh


def overlapping_parts(_):
    return box(bounds=[(-0.1, 0.05, 0), (0.1, 0.1, 0.04)]) + box(bounds=[(-0.025, -0.1, 0), (0.025, 0.09, 0.04)])


def doubled(mesh):
    return mesh + mesh.copy()


def with_a_speck(mesh):
    return mesh + icosphere(1, 0.003).apply_translation((2.0, 0, -0.5))


def very_fine(mesh):
    return mesh.subdivide(iterations=6)


@pytest.mark.parametrize(
    "damage", [flipped, without_underside, torn_apart, overlapping_parts, doubled, with_a_speck, very_fine]
)
@pytest.mark.slow
def test_a_damaged_mesh_gives_the_same_solid(bring, tblock, tee, damage):
    imported, folder = bring(damage(tee))
    assert_is_the_tblock(imported, tblock, 0.01)
    solid = trimesh.load_mesh(folder / MESH_FILE)
    assert solid.is_volume
    assert solid.volume == pytest.approx(0.0175 * 0.04, rel=0.03)


def test_the_thin_walls_of_a_tray_survive_closing(bring):
    walls = [box((0.2, 0.0005, 0.05)).apply_translation((0, y, 0.025)) for y in (-0.05, 0.05)]
    imported, folder = bring(trimesh.util.concatenate([box((0.2, 0.1, 0.0005)), *walls]))
    solid = trimesh.load_mesh(folder / MESH_FILE)
    assert solid.extents == pytest.approx((0.1, 0.2, 0.05), abs=0.003)
    assert imported.obj.centroid[2] == pytest.approx(0.0125, abs=0.003)


def test_a_mug_with_a_separate_handle_stays_hollow(bring):
    cup = trimesh.creation.revolve([(0, 0), (0.04, 0), (0.04, 0.095), (0.036, 0.095), (0.036, 0.005), (0, 0.005)])
    handle = box(bounds=[(0.038, -0.005, 0.04), (0.09, 0.005, 0.06)])
    imported, folder = bring(cup + handle)
    assert trimesh.load_mesh(folder / MESH_FILE).volume == pytest.approx((cup + handle).volume, rel=0.08)
    assert imported.obj.centroid[2] == pytest.approx((cup + handle).center_mass[2], abs=0.002)


def test_a_scan_that_includes_the_table_is_pointed_out(bring, tee):
    warnings = " ".join(bring(tee + box(bounds=[(-0.3, -0.3, -0.001), (0.3, 0.3, 0.0)]))[0].warnings)
    assert "crop it" in warnings
    assert "too large" in warnings


@pytest.mark.parametrize(("factor", "reach"), [(1, 0.2 / 12**0.5), (0.5, 0.1 / 12**0.5), (10, 0.08)])
def test_the_range_of_the_centre_of_mass_along_a_bar(bring, factor, reach):
    region = bring(box((0.1, 0.2, 0.04)), com_range=factor)[0].obj.com_region
    assert np.abs(region).max(axis=0)[1] == pytest.approx(reach, abs=1e-4)


def test_a_steady_pose_is_kept_even_if_another_is_lower(bring):
    carton = box((0.06, 0.1, 0.11))
    assert bring(carton)[0].size == pytest.approx((0.06, 0.1, 0.11), abs=1e-5)
    assert bring(carton, up="y")[0].size == pytest.approx((0.06, 0.11, 0.1), abs=1e-5)
    assert bring(carton, lay_flat=True)[0].size == pytest.approx((0.1, 0.11, 0.06), abs=1e-5)
    assert bring(carton.copy().apply_translation((0, 0.05, 0)))[0].size[2] == pytest.approx(0.1)  # drawn y up

    leaning = carton.copy().apply_transform(trimesh.transformations.rotation_matrix(0.1, (1, 1, 0)))
    assert bring(leaning)[0].size == pytest.approx((0.06, 0.1, 0.11), abs=1e-5)
    on_a_corner, _ = bring(carton.apply_transform(trimesh.transformations.euler_matrix(0.6, 0.6, 0.3)))
    assert on_a_corner.size == pytest.approx((0.1, 0.11, 0.06), abs=1e-5)
    assert "laid down" in on_a_corner.warnings[0]


def test_a_flared_cup_stands_on_its_rim_when_asked_and_a_cone_cannot_stand_on_its_tip(bring):
    imported, _ = bring(revolve([(0, 0), (0.036, 0), (0.045, 0.08), (0, 0.08)]), upside_down=True)
    assert np.linalg.norm(imported.obj.support, axis=1) == pytest.approx(0.045, abs=5e-4)
    assert not imported.warnings
    with pytest.raises(InputError, match="Leave --upside-down out"):
        bring(trimesh.creation.cone(0.05, 0.06), upside_down=True)


def test_the_outline_is_what_the_rod_meets_and_the_support_is_what_touches_the_table(bring):
    flange = box(bounds=[(-0.06, -0.09, 0), (0.06, 0.09, 0.002)])
    stalk = box(bounds=[(-0.01, -0.02, 0.001), (0.01, 0.02, 0.14)])
    shelf, roof = (box((0.04 * k, 0.06 * k, 0.01)).apply_translation((0, 0, z)) for k, z in ((1, 0.05), (2, 0.135)))
    imported, folder = bring(flange + stalk + shelf + roof)
    assert shapely.Polygon(imported.obj.outline).bounds == pytest.approx((-0.02, -0.03, 0.02, 0.03), abs=1e-4)
    assert shapely.Polygon(imported.obj.support).bounds == pytest.approx((-0.06, -0.09, 0.06, 0.09), abs=1e-4)
    points = read_usd(folder / USD_FILE)[0]
    assert points[points[:, 2] < 1e-6, :2].max(axis=0) == pytest.approx((0.06, 0.09), abs=1e-4)
    assert np.abs(points[points[:, 2] > 0.003, :2]).max() < 0.032


@pytest.mark.parametrize(
    ("mesh", "warning"),
    [
        (box((0.1, 0.2, 0.04)), None),
        (cylinder(0.04, 0.05), None),
        (icosphere(3, 0.04), "roll or topple"),
        (cylinder(0.03, segment=[(0, -0.08, 0), (0, 0.08, 0)]), "roll or topple"),
        (box((0.012, 0.1, 0.11)), "roll or topple"),
        (revolve([(0, 0), (0.036, 0), (0.045, 0.08), (0, 0.08)]), "and topple it"),
        (revolve([(0, 0), (0.045, 0), (0.036, 0.08), (0, 0.08)]), None),
        (revolve([(0, 0), (0.06, 0), (0.08, 0.04), (0, 0.04)]), None),
        (box((0.1, 0.2, 0.002)), "would miss it"),
        (box((0.2, 0.2, 0.2)), "wrist clears only"),
        (box((0.1, 0.7, 0.04)), "too large"),
        (box((0.02, 0.02, 0.02)), "density"),
        (box((0.1, 0.05, 0.04)) + box((0.1, 0.05, 0.04)).apply_translation((0, 0.1, 0)), "2 parts"),
    ],
)
def test_warnings(bring, mesh, warning):
    assert [warning in text for text in bring(mesh)[0].warnings] == ([True] if warning else [])


BASE = box(bounds=[(0, 0, 0), (0.12, 0.06, 0.03)])
TRAY = revolve([(0, 0), (0.06, 0), (0.06, 0.03), (0.055, 0.03), (0.055, 0.005), (0, 0.005)])


@pytest.mark.parametrize(
    ("mesh", "warning"),
    [
        (BASE + box(bounds=[(0.02, 0.01, 0.035), (0.1, 0.05, 0.045)]), "separate bodies"),
        (TRAY + box(bounds=[(-0.02, -0.02, 0.01), (0.02, 0.02, 0.025)]), "separate bodies"),
        (BASE + box(bounds=[(0.02, 0.01, 0.03), (0.1, 0.05, 0.045)]), "2 bodies that touch"),
        (BASE + trimesh.Trimesh(0.5 * BASE.vertices + 0.01, BASE.faces[:, ::-1]), None),
        (BASE + box(bounds=[(0.05, 0.02, 0.032), (0.052, 0.022, 0.034)]), None),
    ],
    ids=["hovering", "within a rim", "stacked", "sealed cavity", "crumb"],
)
def test_bodies_are_not_joined_without_a_word_though_their_outline_is_one(bring, mesh, warning):
    assert [warning in text for text in bring(mesh, up="z")[0].warnings] == ([True] if warning else [])


def test_one_of_several_bodies_can_be_chosen_by_its_number(bring):
    plate = box(bounds=[(0, 0.063, 0), (0.05, 0.133, 0.02)]) + BASE
    (warning,) = bring(plate)[0].warnings
    assert "1: 12 × 6 × 3 cm; 2: 5 × 7 × 2 cm" in warning and "--body" in warning
    second, _ = bring(plate, body=2, keep_frame=True)
    assert second.size == pytest.approx((0.05, 0.07, 0.02)) and "joined" not in str(second.warnings)
    assert second.obj.centroid == pytest.approx((0.025, 0.098, 0.01))


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (revolve([(0, 0), (30, 0), (45, 90), (0, 90)]), ["--up", "z"]),
        (box((7, 150, 7)), ["--lay-flat", "--keep-frame"]),
    ],
    ids=["flared mug", "thin bar"],
)
def test_the_advice_for_an_object_that_would_topple_is_a_command_that_works(capfd, tmp_path, mesh, options):
    mesh.export(tmp_path / "my mug.stl")
    command = ["import", str(tmp_path / "my mug.stl"), "--mass", "0.1", "--units", "mm", *options]
    assert main([*command, "--out", str(tmp_path / "my mug")]) == 0
    printed = capfd.readouterr().out
    assert "topple" in printed and "as advised: phys2real " in printed
    advice = printed.partition("as advised: phys2real ")[2].splitlines()[0]
    assert main([*shlex.split(advice), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["warnings"] == []


def test_keep_frame_matches_the_logs_of_real_pushes(real_data, tmp_path):
    obj = import_mesh(real_data / "pushes/triangle.stl", tmp_path, "triangle", 1.518, keep_frame=True).obj
    assert obj.centroid[:2] == pytest.approx((0.05, 0.05), abs=1e-5)
    assert apart(obj.outline, [(0, 0), (0.15, 0), (0, 0.15)]) < 1e-4


@pytest.mark.parametrize(
    "name",
    ["hammer", "sugar_box", *(pytest.param(name, marks=pytest.mark.long) for name in ("drill", "wrench", "banana"))],
)
@pytest.mark.slow
def test_a_real_scan_is_closed_and_its_colliders_follow_its_outline(ycb, name):
    folder, imported = ycb(name)
    assert imported.watertight
    assert trimesh.load_mesh(folder / MESH_FILE).is_volume
    assert bool(imported.warnings) == (name in ("sugar_box", "banana"))  # one is too tall, and the other rolls
    stage = Usd.Stage.Open(str(folder / USD_FILE))
    for variant in ("pieces", "cells"):
        stage.GetDefaultPrim().GetVariantSet("colliders").SetVariantSelection(variant)
        hulls = [np.array(prim.GetAttribute("points").Get()) for prim in stage.Traverse() if prim.IsA(UsdGeom.Mesh)]
        covered = shapely.union_all([shapely.multipoints(points[:, :2]).convex_hull for points in hulls])
        assert apart(covered.exterior.coords, imported.obj.outline) < 0.003
        assert max(map(len, hulls)) <= 64


@pytest.mark.slow
def test_the_hammer_is_the_same_from_either_file_and_training_covers_where_it_balances(ycb):
    hammer, in_millimetres = ycb("hammer")[1], ycb("hammer_mm")[1]
    assert apart(hammer.obj.outline, in_millimetres.obj.outline) < 0.001
    assert hammer.size[1] == pytest.approx(0.331, abs=0.001)
    handle_end = -hammer.size[1] / 2
    assert hammer.obj.centroid[1] - handle_end == pytest.approx(0.183, abs=0.002)
    assert shapely.Polygon(hammer.obj.com_region).contains(shapely.Point(hammer.obj.centroid[0], handle_end + 0.262))


def test_import_asks_for_the_unit_and_overwrites_nothing(capfd, tee, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tee.apply_scale(1000).export("my part.STL", "stl")
    command = ["import", "my part.STL", "--mass", "0.3", "--out", "objects/my $part$"]
    assert main(command) == 2
    assert "mm: 20 × 20 × 4 cm; in: 508 × 508 × 102 cm" in capfd.readouterr().err

    assert main([*command, "--units", "mm", "--json"]) == 0
    printed = capfd.readouterr()
    result = json.loads(printed.out)
    assert "Size: 20 × 20 × 4 cm" in printed.err
    assert (len(result["outline"]), result["watertight"], result["warnings"]) == (8, True, [])
    assert load_object(result["object"]).name == "my $part$"
    assert main([*command, "--units", "mm"]) == 2
    assert "already exists" in capfd.readouterr().err


@pytest.mark.long
def test_import_then_train_then_evaluate(capfd, bring, tee, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, folder = bring(tee)
    assert main(["train", str(folder.rename("my $part$")), *tiny, "--json"]) == 0
    assert main(["eval", json.loads(capfd.readouterr().out)["run"], "--episodes", "2", "--json"]) == 0
    assert {row["scenario"] for row in json.loads(capfd.readouterr().out)["results"]} == {"random"}


BOX = box((0.1, 0.2, 0.04)).export(file_type="obj").encode()
TILTED_SHEET = b"v 0 0 0\nv .1 0 .1\nv .1 .1 .2\nv 0 .1 .1\nf 1 2 3 4\n"


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.stl", b"", [], "empty"),
        ("a.obj", b"<html>Sign in</html>\n", [], "no geometry"),
        ("a.ply", icosphere().export(file_type="ply")[:-200], [], "cut off"),
        ("a.usda", b'#usda 1.0\ndef Mesh "a" {', [], "cut off"),
        ("a.usda", b'#usda 1.0\ndef "a" (references = @gone.usd@) {}\n', [], "gone.usd"),
        ("a.usda", b'#usda 1.0\ndef PointInstancer "a" {\ndef Cube "b" {}\n}\n', [], "PointInstancer"),
        ("a.obj", TILTED_SHEET, [], "flat"),
        ("a.obj", b"v 0 0 0\nv 0 0 0\nv 0 0 0\nf 1 2 3\n", [], "flat"),
        ("a.ply", trimesh.PointCloud(icosphere().vertices).export(file_type="ply"), [], "point cloud"),
        ("a.glb", trimesh.PointCloud(icosphere().vertices).export(file_type="glb"), [], "point cloud"),
        ("a.obj", BOX.replace(b"v 0.05000000", b"v nan", 1), [], "NaN"),
        ("a.step", b"ISO-10303-21;", [], "cut off"),
        ("a.sldprt", b"a part", [], "Export it as one of"),
        ("a.obj", BOX, ["--units", "mm"], "unlikely size"),
        ("a.obj", BOX, ["--body", "2"], "one of these: 1: 10 × 20 × 4 cm"),
        ("a.obj", BOX, ["--up", "z", "--lay-flat"], "only one"),
        *(("a.obj", BOX, [f"--mass={mass}"], "in kilograms") for mass in ("0", "-1", "nan", "665")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_leaves_nothing(capfd, tmp_path, name, content, options, cause):
    (tmp_path / name).write_bytes(content)
    mass = [] if any(option.startswith("--mass") for option in options) else ["--mass", "1"]
    assert main(["import", str(tmp_path / name), *mass, "--out", str(tmp_path / "new/out"), *options]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_a_cropped_mesh_that_keeps_its_spare_vertices_is_closed_with_a_warning(tmp_path):
    block = box((0.05, 0.08, 0.03))
    lines = [f"v {x} {y} {z}" for x, y, z in (*block.vertices, *(2 * block.vertices[:4]))]
    lines += ["f {} {} {}".format(*(face + 1)) for face in block.faces[block.face_normals[:, 2] > -0.5]]
    (tmp_path / "in.obj").write_text("\n".join([*lines, ""]))
    imported = import_mesh(tmp_path / "in.obj", tmp_path, "thing", 0.1)
    assert imported.size == pytest.approx((0.05, 0.08, 0.03), abs=1e-5)
    assert "mesh is open" in imported.warnings[0] and "cut off" in imported.warnings[1]


def test_a_centred_plate_is_laid_flat_but_one_that_stands_on_z_is_left_standing(bring):
    plate = box((0.1, 0.014, 0.08))
    imported, _ = bring(plate)
    assert imported.size[2] == pytest.approx(0.014) and "y up" in imported.warnings[0]
    assert bring(plate, up="z")[0].size[2] == pytest.approx(0.08)
    assert bring(plate.apply_translation((0, 0, 0.04)))[0].size[2] == pytest.approx(0.08)


@pytest.mark.parametrize("heading", [0.0, 0.4])
def test_a_marker_pen_rolls_even_with_a_thicker_cap(bring, heading):
    pen = revolve([(0, 0), (0.0075, 0), (0.008, 0.08), (0.0095, 0.08), (0.009, 0.125), (0, 0.125)], sections=40)
    pen.vertices = Rotation.from_euler("yz", (np.pi / 2, heading)).apply(pen.vertices)
    imported, _ = bring(pen, 0.02, lay_flat=True, keep_frame=True)
    assert any("may roll" in warning for warning in imported.warnings)


def test_an_option_is_not_advised_to_someone_who_gave_it(bring):
    cube = box((0.14, 0.14, 0.14))
    (warning,) = bring(cube, lay_flat=True)[0].warnings
    assert "wrist clears only" in warning and "--lay-flat" not in warning
    assert "--lay-flat" in bring(box((0.06, 0.06, 0.14)))[0].warnings[0]


def test_the_support_takes_in_a_scans_warped_underside_but_not_what_a_model_holds_off_the_table(bring):
    def covered(mesh, **options):
        obj = bring(mesh, 0.2, up="z", **options)[0].obj
        return shapely.Polygon(obj.support).area / shapely.Polygon(obj.outline).area

    warped = box((0.04, 0.07, 0.02)).subdivide().subdivide().subdivide().subdivide()
    x, y, _ = warped.vertices.T
    warped.vertices[:, 2] += 0.0022 * (y / 0.035) ** 2 + 0.0002 * np.sin(300 * x)
    assert covered(warped) > 0.85 > 0.7 > covered(warped, support_tolerance=0.001)
    on_a_foot = box((0.04, 0.07, 0.02)) + box((0.03, 0.035, 0.004)).apply_translation((0, 0, -0.01))
    assert covered(on_a_foot) == pytest.approx(0.375, abs=0.02)


def test_a_doubt_about_the_unit_comes_before_advice_that_takes_the_size_for_right(bring):
    imported, _ = bring(box((6, 12, 3)), units="mm")
    first, hazard = imported.warnings
    assert "Check --units" in first and "6 × 12 × 3 cm with --units cm" in first
    assert hazard.startswith("If its size is right") and "thicker base" in hazard
    assert for_a_scan(first).endswith("Check the scale, and that --mass is in kilograms.")
