import errno
import json
import os
import resource
import shutil
import subprocess
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phys2real import InputError, Phys2RealError
from phys2real.core.files import (
    MAX_TEXT_BYTES,
    new_folder,
    output_folder,
    read_json,
    require_new_file,
    write_json,
    write_whole,
)


@contextmanager
def fillable_disk():
    """Yield a function after whose call no file can grow past 1,000 bytes, until the block ends."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_behind(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    write_whole(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_whole(tmp_path / "file", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


@pytest.mark.parametrize(
    "write",
    [
        lambda source, folder: write_whole(folder / "file", (source / "file").read_bytes()),
        lambda source, folder: (folder / "file").write_bytes((source / "file").read_bytes()),
        lambda source, folder: shutil.copytree(source, folder / "copy"),
        lambda source, folder: torch.save(torch.zeros(10_000), folder / "file"),
    ],
    ids=["write_whole", "write_bytes", "copytree", "torch.save"],
)
def test_any_writer_that_runs_out_of_space_gives_one_line_about_the_users_path(tmp_path, write):
    (source := tmp_path / "source").mkdir()
    (source / "file").write_bytes(bytes(10_000))
    with pytest.raises(Phys2RealError) as caught, fillable_disk() as fill_disk, new_folder(tmp_path / "out") as folder:
        fill_disk()
        write(source, folder)
    assert str(caught.value).startswith(f"Cannot write {tmp_path / 'out'} (File too large). Free some disk space")
    assert caught.value.errno == errno.EFBIG and list(tmp_path.iterdir()) == [source]


def test_a_disk_that_is_full_already_is_refused_before_the_work(tmp_path):
    with fillable_disk() as fill_disk:
        fill_disk()
        with pytest.raises(Phys2RealError, match="Free some disk space"):
            require_new_file(tmp_path / "twins/twin.json")
        with pytest.raises(Phys2RealError, match="Free some disk space"), new_folder(tmp_path / "out"):
            pytest.fail("The work began.")
    assert not list(tmp_path.iterdir())


def test_another_failure_is_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(FileNotFoundError), new_folder(tmp_path / "out") as folder:
        shutil.copytree(tmp_path / "absent", folder / "copy")


def test_a_folder_appears_only_when_it_is_complete(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "out") as folder:
        (folder / "half").touch()
        assert not (tmp_path / "out").exists()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_written_json_carries_a_version_and_reads_back(tmp_path):
    write_json(tmp_path / "a.json", {"x": 1})
    assert json.loads((tmp_path / "a.json").read_text()) == {"format_version": 1, "x": 1}
    assert read_json(tmp_path / "a.json", "") == {"x": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"format_version": 2}', "newer release"),
        (b'{"format_version": "one"}', "unknown format version"),
        (b'{"a": 1, "a": 2}', "given twice"),
        (b"[1]", "no JSON object"),
        (b"[" * 100_000, "as JSON"),
        (b" " * (MAX_TEXT_BYTES + 1), "larger than 16 MB"),
    ],
    ids=range(6),
)
def test_unusable_json_names_its_cause(tmp_path, content, cause):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_json(tmp_path / "a.json", "")


@given(st.binary(max_size=40))
def test_any_bytes_give_an_object_or_an_input_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_bytes(content)
    try:
        assert isinstance(read_json(path, "Fix it."), dict)
    except InputError as error:
        assert str(error).endswith("Fix it.")


def test_two_commands_at_once_get_a_folder_each_and_leave_no_empty_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with output_folder(None, "evals", "a") as first, output_folder(None, "evals", "a") as second:
        (second / "results").touch()
    assert (first.name, second.name) == ("a-1", "a-2")
    assert [path.name for path in (tmp_path / "evals").iterdir()] == ["a-2"]


def test_results_are_kept_if_their_folder_is_taken_meanwhile(tmp_path):
    with pytest.raises(InputError, match=r"are in .*out-1"), new_folder(tmp_path / "out") as mine:
        (mine / "mine").touch()
        with new_folder(tmp_path / "out") as theirs:
            (theirs / "theirs").touch()
    assert (tmp_path / "out/theirs").exists() and (tmp_path / "out-1/mine").exists()


@pytest.mark.parametrize("path", ["evals/a-1/x", "held-out/x", "wandb/x", "prior.json", "calibration-sim.json"])
def test_what_the_commands_write_is_ignored_by_git(checkout, tmp_path, path):
    (tmp_path / ".gitignore").write_text((checkout / ".gitignore").read_text())
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    assert subprocess.run(["git", "check-ignore", "--quiet", path], cwd=tmp_path, check=False).returncode == 0
