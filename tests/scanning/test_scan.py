"""`scan` as users run it. The long tests scan a video of a plain block on the marker sheet, with a peg beside it."""

import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import shapely
import trimesh
from PIL import Image
from rendered_video import FilmSet, Walk, write_video

from phys2real.commands.main import main
from phys2real.scanning.stages import read_scan

WALK = Walk(frames=64, size=(640, 480), distance=0.42, turns=1.0, elevations=(32, 58))
PEG = np.array([0.085, -0.085, 0.02])
QUICK = ["--frames", "14", "--steps", "200"]


@pytest.fixture(scope="module")
def studio(tmp_path_factory, block):
    folder = tmp_path_factory.mktemp("scan")
    peg = trimesh.creation.cylinder(0.016, 0.04).apply_translation(PEG)
    write_video(folder / "<b>clip.mp4", FilmSet(block + peg).film(WALK))
    return folder


@pytest.fixture
def scan(studio, capfd):
    """The JSON and the stages that were kept; or, given a status, the message."""

    def run(*options, out="block", status=0):
        arguments = [studio / "<b>clip.mp4", "--mass", 0.2, "--out", studio / out, "--work", studio / "work", *QUICK]
        found = main(["scan", *map(str, [*arguments, *options]), "--json"])
        printed = capfd.readouterr()
        assert found == status, printed.err
        if status:
            assert not printed.out and "Traceback" not in printed.err
            return printed.err.splitlines()[-1]
        return json.loads(printed.out), re.findall(r"(\w+): kept from before", printed.err)

    return run


@pytest.fixture(scope="module")
def scanned(studio, program, sam_2):
    arguments = ["<b>clip.mp4", "--mass", 0.2, "--out", "first", "--work", "work", *QUICK, "--json"]
    return json.loads(program("phys2real", "scan", *arguments, cwd=studio).stdout)


@pytest.mark.long
def test_sigterm_and_a_missing_model_keep_the_finished_stages(studio, scan):
    arguments = ["<b>clip.mp4", "--mass", "0.2", "--out", "block", "--work", "work", *QUICK]
    command = [sys.executable, "-m", "phys2real", "scan", *arguments]
    with subprocess.Popen(command, cwd=studio, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("matching"))
        process.send_signal(signal.SIGTERM)
        assert process.stderr.read().splitlines()[-1] == "phys2real: Stopped." and process.wait() == 1
    assert [path.name.partition("-")[0] for path in studio.glob("work/*-*")] == ["frames"]

    assert "hf download" in scan("--model", studio, status=2)
    assert len(list(studio.glob("work/cameras-*"))) == 1
    assert sorted(path.name for path in studio.iterdir()) == ["<b>clip.mp4", "work"]


@pytest.mark.long
def test_the_object_has_its_true_size_and_handedness(studio, scanned, ell):
    assert scanned["watertight"] and scanned["registered"] == 14 and scanned["psnr"] > 20
    assert np.allclose(scanned["size"][:2], (0.08, 0.14), atol=0.004)
    dome = 0.035 / 2 * np.tan(np.radians(35))  # a plain top is known only from the lowest views' silhouettes
    assert 0.028 < scanned["size"][2] < 0.03 + dome + 0.003
    outline, true = shapely.Polygon(scanned["outline"]), shapely.affinity.translate(ell, -0.005)
    assert (outline & true).area / (outline | true).area > 0.9
    underside, too_high = scanned["warnings"]
    assert "underside" in underside and "No view is lower than" in too_high
    page = (studio / "first/report.html").read_text()
    assert "&lt;b&gt;clip.mp4" in page and "<b>clip" not in page


@pytest.mark.long
def test_a_mask_painted_over_repeats_only_what_follows_and_a_small_print_is_allowed_for(studio, scanned, scan):
    original = (path := studio / scanned["masks"] / "003.png").read_bytes()
    Image.new("RGBA", WALK.size, "white").save(path)
    printed, kept = scan("--ruler", 0.135, "--steps", 20, out="painted")
    assert kept == ["frames", "cameras", "masks"]
    assert [camera.frame for camera in read_scan(studio / "painted").cameras if camera.role == "left out"] == ["003"]
    assert printed["size"][1] == pytest.approx(0.9 * 0.14, abs=0.004)
    path.write_bytes(original)


@pytest.mark.long
def test_a_point_picks_another_object(studio, scanned, scan, views_of, block):
    seconds = float(re.search(r"at (\S+) s", read_scan(studio / "first").cameras[0].origin)[1])
    target = (block + trimesh.creation.cylinder(0.016, 0.04).apply_translation(PEG)).bounds.mean(axis=0)
    (pixel,), _ = views_of(WALK, target)[round(15 * seconds)].project(PEG[None])
    printed, kept = scan("--point", *pixel, "--steps", 20, out="peg")
    assert kept == ["frames", "cameras"] and np.allclose(printed["size"][:2], 0.032, atol=0.003)


def test_without_a_sheet_or_a_length_it_asks(tmp_path, block, capfd):
    write_video(tmp_path / "bare.mp4", FilmSet(block, sheet=False).film(Walk(frames=16, size=(320, 240))))
    arguments = [tmp_path / "bare.mp4", "--mass", 1, "--out", tmp_path / "out", "--work", tmp_path / "work"]
    assert main(["scan", *map(str, arguments)]) == 2
    assert "How long is the object?" in capfd.readouterr().err and not list(tmp_path.glob("work/cameras-*"))


@pytest.mark.parametrize(
    "options",
    [("--length", 331), ("--length", "nan"), ("--ruler", 150), ("--mass", 665), ("--frames", 3), ("--box", 9, 9, 1, 1)],
)
def test_an_implausible_option_is_named(tmp_path, capfd, options):
    arguments = [tmp_path / "clip.mp4", "--mass", 0.2, "--out", tmp_path / "out", *options]
    assert main(["scan", *map(str, arguments)]) == 2
    assert options[0] in capfd.readouterr().err.splitlines()[-1]


def test_the_sheet_is_written_once(tmp_path, capfd):
    assert [main(["sheet", "--out", str(tmp_path / "sheet.pdf")]) for _ in range(2)] == [0, 2]
    assert (tmp_path / "sheet.pdf").read_bytes().startswith(b"%PDF") and "150 mm" in capfd.readouterr().out
