"""What `imitate` checks before it trains, and what it keeps when the disk fills. A quick learner stands in."""

import errno
import os
import resource
import shutil
import tempfile
from pathlib import Path

import pytest

from phys2real import Phys2RealError, imitate
from phys2real.cli.main import main
from phys2real.episodes.push_log import write_episode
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
    monkeypatch.setattr("phys2real.api.imitating.load", lambda name: lambda *given: calls.append(given) or b"graph")
    return calls


def test_demonstrations_of_another_object_are_doubted_as_diagnose_doubts_them(logs, trainings, tmp_path, capfd):
    assert main(["imitate", str(logs), "--object", "hammer", "--out", str(tmp_path / "hammer"), "--json"]) == 0
    printed = capfd.readouterr()
    assert "may be a log of another object" in printed.err and "may be a log of another object" in printed.out
    assert imitate(logs, object="tblock", out=tmp_path / "tblock").warnings == ()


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
