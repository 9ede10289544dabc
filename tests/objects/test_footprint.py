import json

import numpy as np
import pytest
import shapely
import trimesh

from phys2real.estimation.prior import require_on_object
from phys2real.estimation.vision.queries import Reply, judge, write_questions
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.model import MESH_FILE, OBJECT_FILE, PushObject, load_object, object_of_outline, outline_digest
from phys2real.objects.prism import extrude


@pytest.fixture(scope="module")
def scraper(tmp_path_factory):
    """A handle 2 cm high from y = 0 to 8 cm, and a blade 1.5 mm thick, which the rod passes over, on to 14 cm."""
    side = shapely.Polygon([(0, 0), (0.14, 0), (0.14, 0.0015), (0.08, 0.0015), (0.08, 0.02), (0, 0.02)])
    mesh = extrude(side, 0.03)
    folder = tmp_path_factory.mktemp("scraper")
    trimesh.Trimesh(mesh.vertices[:, [2, 0, 1]], mesh.faces).export(folder / "scraper.stl")
    import_mesh(folder / "scraper.stl", folder, "scraper", 0.1, units="m", up="z", keep_frame=True)
    return folder


def test_import_stores_the_parts_below_the_tip(scraper):
    stored = json.loads((scraper / OBJECT_FILE).read_text())
    outline, footprint = shapely.Polygon(stored["outline"]), shapely.Polygon(stored["footprint"])
    assert outline.bounds == pytest.approx((0, 0, 0.03, 0.08), abs=5e-4)
    assert footprint.covers(shapely.box(0, 0, 0.03, 0.14))
    assert footprint.hausdorff_distance(shapely.box(0, 0, 0.03, 0.14)) < 0.001


def test_a_folder_that_stores_no_footprint_gets_it_from_its_mesh_and_stays_as_it_is(scraper, tmp_path):
    stored = json.loads((scraper / OBJECT_FILE).read_text())
    del stored["footprint"]
    (tmp_path / OBJECT_FILE).write_text(json.dumps(stored))
    without_mesh = load_object(tmp_path)
    assert without_mesh.footprint == without_mesh.outline

    (tmp_path / MESH_FILE).write_bytes((scraper / MESH_FILE).read_bytes())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert load_object(tmp_path) == load_object(scraper)
    assert outline_digest(load_object(tmp_path)) == outline_digest(without_mesh)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    (tmp_path / MESH_FILE).write_bytes(before[tmp_path / MESH_FILE][:-7])
    assert load_object(tmp_path) == without_mesh


def test_the_footprint_of_a_prism_is_its_outline(obj, tmp_path):
    bare = object_of_outline(obj.outline)
    extrude(shapely.Polygon(obj.outline), 0.03).export(tmp_path / "prism.stl")
    imported = import_mesh(tmp_path / "prism.stl", tmp_path, "prism", 0.3, units="m", up="z").obj
    assert all(each.footprint == each.outline for each in (obj, bare, imported))


def test_the_footprint_grows_with_an_outline_that_is_edited(tblock):
    edited = PushObject.model_validate(tblock.model_dump() | {"outline": (1.2 * np.array(tblock.outline)).tolist()})
    assert shapely.Polygon(edited.footprint).covers(shapely.Polygon(edited.outline))


def test_the_vision_model_is_told_of_the_whole_object_and_may_answer_on_its_blade(scraper):
    obj = load_object(scraper)
    (question,) = write_questions(obj, None, [None], "", queries=1, seed=0)
    assert "to 14.0 cm" in question.prompt
    text = json.dumps({"explanation": "", "x_cm": 1.5, "y_cm": 10.0, "sigma_x_cm": 1.0, "sigma_y_cm": 1.0})
    belief, _ = judge(Reply(text=text, fault=None, input_tokens=0, output_tokens=0), obj)
    assert belief.mean == pytest.approx((0.015, 0.1))
    require_on_object(belief, obj)
