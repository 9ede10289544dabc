"""Each stage of a scan at a tiny size, and the cache of their results. `test_scan.py` runs a whole scan."""

import json
import re
import shutil
import threading

import cv2
import numpy as np
import pytest
import shapely
import trimesh
from PIL import Image
from rendered_video import write_colmap_model

from phys2real.commands.main import main
from phys2real.core.errors import InputError
from phys2real.core.photos import read_photo
from phys2real.geometry.raycasting import RayCaster
from phys2real.objects.model import load_object, require_usd
from phys2real.scanning import reconstruction, sheet, visual_hull
from phys2real.scanning.frames import read_frames, write_frames
from phys2real.scanning.segmentation import MASK_SIDE, Hint, ImageEmbedding, MaskProposal, Sam, read_mask
from phys2real.scanning.sfm import cancellable, read_scene, register_frames, write_scene
from phys2real.scanning.splat import Budget
from phys2real.scanning.stages import Stages, read_scan
from phys2real.scanning.views import bounding_box, iou


class BlueSegmenter:
    """Stands in for SAM 2. Whatever the prompt, it proposes the blue pixels, which are the block's."""

    def __init__(self, model, device):
        pass

    def encode(self, picture):
        red, _, blue = cv2.resize(np.asarray(picture, np.float32), (MASK_SIDE, MASK_SIDE)).transpose(2, 0, 1)
        return ImageEmbedding(picture.size, [blue - red - 50])

    def propose(self, picture, points=None, box=None):
        return [MaskProposal(picture.features[0], confidence=0.9)]


@pytest.fixture(scope="module")
def scan(photographed, tmp_path_factory):
    """Run `scan` with the true cameras, a stand-in for SAM 2, coarse grids and a tiny splat. Gives the exit status."""
    model = tmp_path_factory.mktemp("colmap") / "model"
    write_colmap_model(photographed, model)

    def run(folder, *options):
        arguments = [photographed[0].path.parent, "--colmap", model, "--mass", 0.2, "--json", *options]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reconstruction, "Sam", BlueSegmenter)
            patch.setattr(reconstruction, "CPU_BUDGET", Budget(steps=100, edge=100, gaussians=6000))
            patch.setattr(visual_hull, "CELLS", 64)
            patch.setattr(visual_hull, "COARSE_CELLS", 48)
            return main(["scan", *map(str, [*arguments, "--out", folder / "block", "--work", folder / "work"])])

    return run


@pytest.fixture(scope="module")
def scanned(scan, tmp_path_factory):
    """A folder that holds the object, in block/, and the cached stages, in work/."""
    folder = tmp_path_factory.mktemp("scanned")
    assert scan(folder) == 0
    return folder


@pytest.fixture
def copied(scanned, tmp_path):
    return shutil.copytree(scanned, tmp_path / "copy")


@pytest.mark.slow
def test_structure_from_motion_finds_the_cameras(photographed, tmp_path, quietly):
    write_frames(photographed[0].path.parent, tmp_path, 100, quietly)
    frames = read_frames(tmp_path)
    (tmp_path / "cameras").mkdir()
    write_scene(register_frames(tmp_path, frames, True, 0, quietly), tmp_path, frames, tmp_path / "cameras")
    scene = read_scene(tmp_path / "cameras")
    found = [view.position for view in scene.moved(sheet.locate_sheet(scene.views)).views]
    assert np.allclose(found, [view.position for view in photographed], atol=0.01)


@pytest.mark.slow
def test_sam_2_segments_what_a_box_surrounds(sam_2, photographed, block):
    view = photographed[0]
    true = view.silhouette(RayCaster(block))
    sam = Sam(sam_2, "cpu")
    proposals = sam.propose(sam.encode(view.picture()), box=np.array(bounding_box(true), float))
    assert max(iou(proposal.mask(view.size), true) for proposal in proposals) > 0.9


def test_a_folder_that_holds_no_model_is_answered_with_how_to_download_one(tmp_path):
    with pytest.raises(InputError, match="hf download"):
        Sam(str(tmp_path), "cpu")


@pytest.mark.slow
class TestFromTheTrueCameras:
    def test_every_view_gets_the_objects_mask(self, scanned, photographed, block):
        (masks,) = scanned.glob("work/masks-*")
        assert min(iou(read_mask(masks, view), view.silhouette(RayCaster(block))) for view in photographed) > 0.9

    def test_the_splat_predicts_the_held_out_views_and_lies_on_the_mesh(self, scanned):
        record = read_scan(scanned / "block")
        mesh, splat = trimesh.load_mesh(scanned / "block/mesh.stl"), trimesh.load(scanned / "block/splat.ply")
        assert record.psnr > 20 and len(splat.vertices) == record.gaussians
        assert np.allclose(np.percentile(splat.vertices, (1, 99), axis=0), mesh.bounds, atol=0.008)

    def test_the_fused_surface_has_the_true_size_and_handedness(self, scanned, ell):
        outline = shapely.Polygon(load_object(scanned / "block").outline)
        true = shapely.affinity.translate(ell, -0.005)
        assert trimesh.load_mesh(scanned / "block/mesh.stl").is_watertight
        assert (outline & true).area / (outline | true).area > 0.85

    def test_the_folder_is_an_object_with_photos_warnings_and_a_report(self, scanned):
        folder = scanned / "block"
        assert load_object(folder).mass == 0.2
        require_usd(folder)
        assert len({read_photo(path).jpeg for path in folder.glob("photos/*")}) == 5
        assert re.search("underside.*No view is lower than", " ".join(read_scan(folder).warnings))
        assert (folder / "report.html").read_text().count("<img") == 14 + 2 + 4

    def test_a_length_overrules_the_sheet_and_repeats_no_stage(self, scan, copied, capfd):
        assert scan(copied, "--length", 0.2) == 0
        out, err = capfd.readouterr()
        assert re.findall(r"(\w+): kept from before", err) == ["frames", "cameras", "masks", "hull", "splat", "mesh"]
        assert max(json.loads(out)["size"]) == pytest.approx(0.2, rel=0.003)
        assert re.search(r"sheet it is 1[34]\.\d cm", out)

    def test_a_file_that_the_user_added_is_never_replaced(self, scan, copied, capfd):
        (copied / "block/prior.json").write_text("{}")
        assert scan(copied) == 2
        assert "prior.json was added or changed" in capfd.readouterr().err and (copied / "block/prior.json").exists()

    def test_masks_that_show_nothing_lead_to_a_picture_to_point_in(self, scan, copied, photographed, capfd):
        for mask in copied.glob("work/masks-*/*.png"):
            Image.new("L", photographed[0].size).save(mask)
        assert scan(copied) == 2
        assert re.search(r"No object was found.*first-frame\.png.*--point", capfd.readouterr().err)
        assert Image.open(copied / "work/first-frame.png").width > 500

    def test_a_damaged_mask_or_a_point_outside_the_frame_is_named(self, scan, copied, capfd):
        assert scan(copied, "--point", 700, 10) == 2 and "640 x 480" in capfd.readouterr().err
        next(copied.glob("work/masks-*/003.png")).write_bytes(b"no picture")
        assert scan(copied) == 2 and "003.png is not a PNG" in capfd.readouterr().err


def test_stages_have_the_keys_that_the_release_gave_them(tmp_path):
    """If a key changes, every user's scans are computed again."""
    stages = Stages(tmp_path, on_kept=print)
    hint = Hint(point=(10.0, 20.0), box=None)
    budget = Budget(steps=2000, edge=480, gaussians=30_000)
    assert stages.result("masks", ("cameras-0", hint, "sam"), lambda out: None).name == "masks-c3e56aa248"
    assert stages.result("splat", ("hull-0", budget, 0), lambda out: None).name == "splat-57bdc08fb1"


def test_an_interrupted_stage_leaves_nothing_and_the_finished_ones_are_kept(tmp_path):
    def interrupted(out):
        (out / "half").touch()
        raise KeyboardInterrupt

    stages = Stages(tmp_path, on_kept=print)
    finished = stages.result("frames", (), lambda out: (out / "whole").touch())
    with pytest.raises(KeyboardInterrupt):
        stages.result("cameras", (), interrupted)
    assert list(tmp_path.iterdir()) == [finished]


def test_ctrl_c_while_colmaps_thread_starts_leaves_no_work_running_on_files_that_are_then_deleted(monkeypatch):
    start = threading.Thread.start
    threads = []
    calls = []

    def interrupted_start(thread):
        start(thread)
        threads.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        cancellable(lambda cancellation_token: calls.append(cancellation_token))
    (thread,) = threads
    thread.join(timeout=10)
    assert not thread.is_alive() and not calls
