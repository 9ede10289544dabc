"""What `imitate` checks before it trains, and what it keeps when the disk fills. A quick learner stands in."""

import errno
import os
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from phys2real import Phys2RealError, imitate
from phys2real.commands.main import main
from phys2real.core.logs.writing import write_episode
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import object_of_outline
from phys2real.runs.run import Run


@pytest.fixture(scope="module")
def logs(simulate, tmp_path_factory):
    """One file of ten demonstrations with the T-block."""
    folder = tmp_path_factory.mktemp("demonstrations")
    for number, episode in enumerate(simulate("vlm", 10, 20)):
        write_episode(folder / f"{number}.part", episode, number)
    (folder / "all.csv").write_text("".join(path.read_text() for path in sorted(folder.iterdir())))
    return folder / "all.csv"


@pytest.fixture
def trainings(monkeypatch):
    """The arguments of each call of the learner."""
    calls = []
    monkeypatch.setattr(
        "phys2real.learning.imitation.load", lambda name: lambda *given: calls.append(given) or b"graph"
    )
    return calls


def test_demonstrations_of_another_object_are_doubted_as_diagnose_doubts_them(logs, trainings, tmp_path, capfd):
    assert main(["imitate", str(logs), "--object", "hammer", "--out", str(tmp_path / "hammer"), "--json"]) == 0
    printed = capfd.readouterr()
    assert "may be a log of another object" in printed.err and "may be a log of another object" in printed.out
    assert imitate(logs, object="tblock", out=tmp_path / "tblock").warnings == ()


@pytest.mark.parametrize("noise", [0.0, 0.0003])
def test_straight_pushes_of_a_square_are_doubted_for_the_hammer_and_not_for_the_square(trainings, tmp_path, noise):
    t = np.arange(0, 3.4, 0.1)
    rows = []
    for episode, way in enumerate(np.tile([(1, 0), (0, 1), (-1, 0), (0, -1)], (3, 1))):
        rod = np.add((0.5, 0.0), np.outer(0.05 * t - 0.08, way))
        position = np.add((0.5, 0.0), np.outer((0.05 * t - 0.02).clip(min=0), way))
        pose = np.column_stack([position, 0 * t]) + np.random.default_rng(episode).normal(0, noise, (len(t), 3))
        rows.append(np.column_stack([0 * t + episode, t, pose, rod]))
    header = "episode,t,object_x,object_y,object_yaw,pusher_x,pusher_y"
    np.savetxt(tmp_path / "log.csv", np.vstack(rows), "%.5f", ",", header=header)
    (square := tmp_path / "square").mkdir()
    write_prism_folder(square, object_of_outline(0.05 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])))
    assert not imitate(tmp_path / "log.csv", object=square, out=tmp_path / "right").warnings
    assert "another object" in imitate(tmp_path / "log.csv", object="hammer", out=tmp_path / "wrong").warnings[0]


def test_a_disk_without_space_for_the_run_is_refused_before_training(logs, trainings, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard))
    try:
        with pytest.raises(Phys2RealError, match=r"Cannot write .*run \(.* it needs \d\.\d MB\)\. Free some disk"):
            imitate(logs, run="tblock", out=tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert not trainings and not list(tmp_path.iterdir())


@pytest.mark.parametrize("full", ["volume", "."], ids=["its own disk", "every disk"])
def test_a_disk_that_fills_after_all_gives_one_line_and_the_training_is_kept_if_it_can_be(
    logs, trainings, tmp_path, monkeypatch, full
):
    def copy(source, destination, real_copy=shutil.copyfile):
        if Path(destination).is_relative_to(tmp_path / full):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_copy(source, destination)

    for name in ("volume", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(shutil, "copyfile", copy)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with pytest.raises(Phys2RealError, match=r"^Cannot write \S*volume/run \(No space left on device\)\. ") as caught:
        imitate(logs, run="tblock", out=tmp_path / "volume/run")
    kept = list(tmp_path.glob("*/*"))
    if full == "volume":
        assert str(kept[0]) in str(caught.value) and Run.open(kept[0]).read_graph("diffusion") == b"graph"
    else:
        assert not kept
