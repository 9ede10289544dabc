"""Cameras, scale, table and hull, on true views and true masks."""

import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from rendered_video import ORBIT, Walk, write_colmap_model

from phys2real.core.errors import InputError
from phys2real.geometry.raycasting import RayCaster
from phys2real.scanning import sheet
from phys2real.scanning.frames import read_frames, write_frames
from phys2real.scanning.segmentation import MaskProposal, is_foreground
from phys2real.scanning.sfm import SparseScene, pycolmap, read_model, read_scene, write_scene
from phys2real.scanning.table import find_table_frame, upright
from phys2real.scanning.views import CameraView, sample, triangulate, unseen_sides
from phys2real.scanning.visual_hull import NoObjectError, VoxelGrid, carve, consensus_hull, read_hull, write_hull

ANYWHERE = trimesh.transformations.compose_matrix(scale=[7.0] * 3, angles=(2, -1, 0.5), translate=(1, -2, 3))


def no_points(views):
    return SparseScene(views, np.empty((0, 3)), np.empty((len(views), 0), bool))


@given(st.integers(0, 10**6))
def test_moving_or_cropping_a_view_keeps_what_it_sees(views_of, seed):
    random = np.random.default_rng(seed)
    view, points = views_of(Walk(frames=1, seed=seed))[0], random.uniform(-0.1, 0.1, (5, 3))
    pixels, depths = view.project(points)
    assert np.allclose(view.position + depths[:, None] * view.rays(pixels), points)
    assert np.allclose(view.moved(ANYWHERE).project(trimesh.transform_points(points, ANYWHERE))[0], pixels)
    assert np.allclose(view.cropped((100, 50, 500, 250), (200, 100)).project(points)[0], (pixels - (100, 50)) / 2)


def test_a_stray_line_does_not_move_the_meeting_point():
    origins = np.random.default_rng(0).normal(size=(12, 3))
    directions = (1, 2, 3) - origins
    directions[0] = (1, 0, 0)
    assert np.allclose(triangulate(origins, directions), (1, 2, 3), atol=1e-3)


def test_the_sheet_gives_scale_and_table(photographed):
    found = sheet.locate_sheet([view.moved(ANYWHERE) for view in photographed]) @ ANYWHERE
    assert np.abs(found - np.eye(4))[:, :3].max() < 0.003 and np.abs(found[:, 3] - (0, 0, 0, 1)).max() < 0.0003
    assert sheet.locate_sheet(photographed[:2]) is None


def test_the_sheet_prints_at_its_true_size_on_a4_and_letter():
    page = np.array(re.search(rb"MediaBox \[ 0 0 (\S+) (\S+) \]", sheet.sheet_pdf()).groups(), float)
    assert np.allclose(page * 25.4 / 72, (210, 297), atol=0.05)
    picture = sheet.draw_sheet()
    millimetres = 297 / picture.height
    rows, columns = np.nonzero(np.asarray(picture) < 250)
    assert np.ptp(rows) * millimetres < 279.4 - 14 and np.ptp(columns) * millimetres < 210 - 14
    assert np.ptp(columns[rows > rows.max() - 10]) * millimetres == pytest.approx(150, abs=0.5)
    markers = sheet.find_markers(picture)
    assert len(markers) == 30 and np.allclose((markers[29] - markers[0]) * millimetres, (160, 220), atol=0.1)


@pytest.fixture
def scene_from(photographed, tmp_path, quietly):
    def scene(model):
        for name in ("frames", "cameras"):
            (tmp_path / name).mkdir(exist_ok=True)
        write_frames(photographed[0].path.parent, tmp_path / "frames", 100, quietly)
        frames = read_frames(tmp_path / "frames")
        write_scene(read_model(model, frames), tmp_path / "frames", frames, tmp_path / "cameras")
        return read_scene(tmp_path / "cameras")

    return scene


@pytest.mark.parametrize("binary", [False, True])
def test_a_colmap_model_is_accepted_at_any_picture_size(photographed, scene_from, tmp_path, binary):
    write_colmap_model(photographed, model := tmp_path / "project/sparse/0", shrink=2)
    if binary:
        pycolmap.Reconstruction(model).write_binary(model)
    scene, corner = scene_from(tmp_path / "project"), np.array([[0.05, 0.03, 0.02]])
    for found, true in zip(scene.views, photographed, strict=True):
        assert np.allclose(found.project(corner)[0], true.project(corner)[0], atol=1e-3)
    assert np.allclose(sheet.locate_sheet(scene.views), np.eye(4), atol=0.003)


def test_a_useless_colmap_model_is_named(photographed, scene_from, views_of, tmp_path):
    write_colmap_model(photographed[:4], tmp_path / "few")
    write_colmap_model(views_of(Walk(frames=14, size=ORBIT.size, turns=0.05, elevations=(40, 40))), tmp_path / "narrow")
    write_colmap_model(photographed, tmp_path / "damaged")
    (tmp_path / "damaged/cameras.txt").write_text("1 FISH 640\n")
    for name, message in {
        "few": "only 4",
        "narrow": "all the way around",
        "damaged": "damaged",
        "": "no COLMAP",
    }.items():
        with pytest.raises(InputError, match=message):
            scene_from(tmp_path / name)


def test_pycolmap_leaves_compression_and_sigterm_to_python():
    code = (
        "import os, signal; signal.signal(signal.SIGTERM, lambda *_: os._exit(7));"
        "import phys2real.scanning.sfm, zlib; zlib.compress(os.urandom(10**6));"
        "os.kill(os.getpid(), signal.SIGTERM); signal.pause()"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False, timeout=120).returncode == 7 != signal.SIGTERM


def test_a_patterned_table_is_found_and_a_flat_top_is_not_taken_for_one(views_of):
    views, random = views_of(ORBIT), np.random.default_rng(0)
    table = random.uniform(-0.25, 0.25, (600, 3)) * (1, 1, 0.002)
    top = random.uniform(-0.05, 0.05, (200, 3)) * (1, 1, 0.002) + (0, 0, 0.03)
    found = find_table_frame(SparseScene(views, np.vstack([table, top]), None).moved(ANYWHERE)) @ ANYWHERE
    assert np.allclose(found[2] / 7, (0, 0, 1, 0), atol=0.003)
    assert find_table_frame(SparseScene(views, top, None)) is None


@pytest.mark.parametrize("quarter_turns", [0, 1, -1])
@pytest.mark.parametrize("elevations", [(0, 0), (25, 55)])
def test_up_is_found_from_the_cameras_even_if_the_pictures_lie_on_their_side(views_of, quarter_turns, elevations):
    roll = trimesh.transformations.rotation_matrix(quarter_turns * np.pi / 2, (0, 0, 1))[:3, :3]
    views = [
        CameraView(view.path, view.size, view.intrinsics, roll @ view.rotation, view.position).moved(ANYWHERE)
        for view in views_of(Walk(frames=30, elevations=elevations))
    ]
    cone = trimesh.creation.cone(0.04, 0.06).apply_transform(ANYWHERE)
    assert (upright(views, cone) @ ANYWHERE)[2, 2] / 7 > np.cos(np.radians(3))


def test_the_hull_of_a_ball_is_the_ball_despite_one_bad_mask(views_of):
    ball, views = trimesh.creation.icosphere(4, 0.05), views_of(Walk(frames=40, elevations=(-50, 50)), (0, 0, 0))
    masks = [view.silhouette(RayCaster(ball)) for view in views]
    masks[3][:, :640] = False
    grid = VoxelGrid.over(ball.bounds, 40)
    hulls = [grid.surface(carve(grid, zip(views, masks, strict=True), outliers, False)) for outliers in (0, 1)]
    assert hulls[0].volume < 0.8 * ball.volume
    assert hulls[1].is_watertight and np.linalg.norm(hulls[1].vertices, axis=1).mean() == pytest.approx(0.05, abs=6e-4)


@pytest.fixture
def shape_of(block, views_of, tmp_path, quietly, monkeypatch):
    monkeypatch.setattr("phys2real.scanning.visual_hull.CELLS", 96)

    def shape(walk=ORBIT, on_table=True, spoil=lambda masks: None):
        views = views_of(walk)
        masks = [view.silhouette(RayCaster(block)) for view in views]
        spoil(masks)
        transform = np.eye(4) if on_table else ANYWHERE
        write_hull(no_points(views).moved(transform), masks, on_table, tmp_path, quietly)
        found = read_hull(tmp_path)
        return found, found.grid.surface(found.hull).apply_transform(np.linalg.inv(found.from_scene @ transform))

    return shape


def test_wrong_masks_are_left_out(block, shape_of):
    def spoil(masks):
        masks[2], masks[9] = np.roll(masks[2], 90, axis=1), np.zeros_like(masks[9])

    found, hull = shape_of(spoil=spoil)
    assert set(range(14)) - set(found.trusted) == {2, 9}
    assert np.allclose(hull.bounds[:, :2], block.bounds[:, :2], atol=0.003) and abs(hull.bounds[0, 2]) < 1e-4


@pytest.mark.slow
def test_an_unseen_table_is_put_under_the_lowest_part_seen(shape_of):
    _, hull = shape_of(Walk(frames=24, size=ORBIT.size, distance=0.4, elevations=(25, 50)), on_table=False)
    assert abs(hull.bounds[0, 2]) < 0.004


def test_an_object_that_leaves_the_frame_or_masks_that_disagree_are_refused(shape_of):
    with pytest.raises(InputError, match="leaves the frame"):
        shape_of(Walk(frames=14, size=(480, 400), distance=0.115, elevations=(50, 70)))

    def scatter(masks):
        masks[:] = [np.roll(mask, 130 * (number % 3 - 1), axis=0) for number, mask in enumerate(masks)]

    with pytest.raises(NoObjectError):
        shape_of(spoil=scatter)


def test_a_plain_object_is_a_thing_despite_stray_table_points_and_a_patch_of_the_table_is_not():
    logits = np.full((256, 256), -9, np.float32)
    logits[100:140, 80:180] = 9
    table, nothing = np.random.default_rng(0).uniform(0, 256, (900, 2)), np.empty((0, 2))
    beside = np.vstack([table[~sample(logits > 0, table)], [(81, 101), (120, 139), (179, 120)]])
    assert is_foreground(MaskProposal(logits, 0.9), beside, nothing)
    assert not is_foreground(MaskProposal(logits, 0.9), table, nothing)


def test_views_that_found_nothing_do_not_outvote_the_rest(block, views_of):
    views = views_of(ORBIT)
    silhouettes = [(view, view.silhouette(RayCaster(block)) & (number % 2 == 0)) for number, view in enumerate(views)]
    assert np.allclose(consensus_hull(views, silhouettes, True).bounds[:, :2], block.bounds[:, :2], atol=0.006)
    assert consensus_hull(views, silhouettes[:4], True) is None


def test_sides_that_were_never_seen_are_named(views_of):
    box, views = trimesh.creation.box((0.06, 0.1, 0.03)).apply_translation((0, 0, 0.015)), views_of(Walk(frames=40))
    (underside,) = unseen_sides(box, views)
    assert underside.startswith("100% of the underside")
    warnings = list(unseen_sides(box, [view for view in views if view.position[0] > 0]))
    assert len(warnings) == 2 and "-x side" in warnings[0]
