"""A kind of pusher that only `SHAPES` knows of, a low disc on a thin shank, works on the simulated arm."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from disc_pusher import DISC

from phys2real import InputError
from phys2real.commands.main import main
from phys2real.core.files import write_record
from phys2real.hardware.cell import read_cell
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.simulated_cell.client import example_cell
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.objects.pusher import SHAPES, Pusher
from phys2real.perception.calibration.file import read_calibration

CELL_FILE = """
table_height = 0.0
pusher = {kind = "disc", radius = 0.025, length = 0.12}
payload = {mass = 0.15, com = [0.0, 0.0, 0.1]}
tracker = {kind = "udp"}
"""
LISTING = """
from disc_pusher import DISC
from phys2real.objects.pusher import SHAPES
SHAPES["disc"] = DISC
"""


@pytest.fixture(autouse=True)
def with_disc(monkeypatch, tmp_path):
    """List the disc in this process, and in the child processes of a deployment."""
    monkeypatch.setitem(SHAPES, "disc", DISC)
    (tmp_path / "sitecustomize.py").write_text(LISTING)
    support = Path(__file__).parents[1] / "support"
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{support}", prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def test_a_calibration_is_refused_with_any_other_kind_length_or_radius(tblock):
    sizes = [{"radius": 0.023, "length": 0.1123}, {"radius": 0.023, "length": 0.113}, {"radius": 0.02, "length": 0.113}]
    pushers = [Pusher(kind="hand"), *(Pusher(kind=kind, **size) for kind in ("rod", "disc") for size in sizes)]
    path = Path("calibration.json")
    for made_with, used_with in itertools.product(pushers, repeat=2):
        write_record(path, true_calibration(example_cell(made_with), tblock))
        if used_with == made_with:
            assert read_calibration(path, example_cell(used_with), tblock, simulated=True).pusher == made_with
        else:
            with pytest.raises(InputError, match=f"was made with {made_with.shape.description}"):
                read_calibration(path, example_cell(used_with), tblock, simulated=True)


def test_the_simulated_cells_payload_is_the_shapes():
    disc = Pusher(kind="disc")
    payload = example_cell(disc).payload
    assert (payload.mass, payload.com) == (disc.shape.mass, disc.shape.com)


def test_the_disc_goes_from_a_cell_file_to_a_push(capfd, tblock):
    Path("cell.toml").write_text(CELL_FILE)
    write_record(Path("calibration.json"), true_calibration(read_cell(Path("cell.toml")), tblock))
    Path("task.toml").write_text('[pusher]\nkind = "disc"')
    files = ["--cell", "cell.toml", "--calibration", "calibration.json", "--task", "task.toml", "--out", "out"]
    trial = ["--goal", "0.5", "0.08", "0", "--seconds", "2", "--json"]
    assert main(["deploy", "tblock", "--robot", "sim", *files, *trial]) == 0

    (record,) = json.loads(capfd.readouterr().out)["trials"]
    assert record["stop"] == "time_limit"
    assert np.linalg.norm(np.subtract(record["end"], record["start"])[:2]) > 0.02
    assert DeploymentFolder(Path("out")).deployment().cell.pusher == Pusher(kind="disc")
