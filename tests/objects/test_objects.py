import numpy as np
import pytest
import shapely
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from phys2real.objects.model import ASSETS, MESH_FILE, PushObject, find_object
from phys2real.objects.prism import convex_pieces, extrude, split_into_cells


def test_the_tblock_has_the_mass_properties_of_two_boxes(tblock):
    areas, centres = np.array([0.2 * 0.05, 0.05 * 0.15]), np.array([0.075, -0.025])
    own = np.array([0.2**2 + 0.05**2, 0.05**2 + 0.15**2]) / 12
    centroid = np.average(centres, weights=areas)
    assert tblock.centroid == pytest.approx((0, centroid, 0.02), abs=1e-8)
    assert tblock.gyration_radius**2 == pytest.approx(np.average(own + (centres - centroid) ** 2, weights=areas))


def test_built_in_objects_are_closed_and_centred_on_their_bounding_box(obj):
    mesh = trimesh.load_mesh(find_object(obj.name) / MESH_FILE)
    assert mesh.is_volume
    assert mesh.volume == pytest.approx(shapely.Polygon(obj.outline).area * obj.height, rel=1e-5)
    assert mesh.bounds.mean(axis=0) == pytest.approx((0, 0, obj.height / 2), abs=1e-7)
    assert all("paper" in scenario.prior_source for scenario in obj.scenarios)


@given(st.lists(st.integers(20, 200), min_size=4, max_size=12))
def test_convex_pieces_and_cells_tile_any_outline(radii):
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    polygon = shapely.Polygon(np.array(radii)[:, None] / 1000 * np.stack([np.cos(angles), np.sin(angles)], axis=1))
    pieces = convex_pieces(polygon)
    cells = [cell for piece in pieces for cell in split_into_cells(piece, 0.05)]
    assert all(piece.area == pytest.approx(piece.convex_hull.area) for piece in pieces)
    assert sum(piece.area for piece in pieces) == pytest.approx(polygon.area)
    assert shapely.union_all(pieces).symmetric_difference(polygon).area < 1e-9
    assert sum(cell.area for cell in cells) == pytest.approx(polygon.area, abs=1e-6)
    assert all(np.ptp(cell.exterior.coords, axis=0).max() < 0.0501 for cell in cells)
    assert extrude(polygon, 0.03).is_volume


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"outline": [(0, 0), (1, 1), (1, 0), (0, 1)]}, "crosses itself"),
        ({"outline": [(0, 0), (1, 0), (1, 0), (0, 1)]}, "listed twice"),
        ({"com_region": [(0, 0), (0.2, 0), (0, 0.05)]}, "inside the support"),
        ({"com_region": [(0, 0), (0.02, 0), (0.005, 0.005), (0, 0.02)]}, "convex"),
        ({"mass": 0}, "greater than 0"),
        ({"height": float("nan")}, "finite"),
    ],
)
def test_an_impossible_object_is_refused(tblock, change, cause):
    with pytest.raises(ValidationError, match=cause):
        PushObject.model_validate(tblock.model_dump() | change)


def test_the_script_rebuilds_the_shipped_assets(checkout, program, tmp_path):
    program("python", checkout / "scripts/build_assets.py", "--out", tmp_path, cwd=tmp_path)
    built = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.suffix in (".json", ".usda")]
    assert len(built) == 14
    for path in built:
        # Principal axes are defined only up to sign, which linear algebra libraries choose differently.
        fresh, shipped = (
            [line for line in (folder / path).read_text().splitlines() if "principalAxes" not in line]
            for folder in (tmp_path, ASSETS)
        )
        assert fresh == shipped, path
        assert not any("@" in line for line in fresh), "an asset refers to another file"
