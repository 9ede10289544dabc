import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phys2real import InputError
from phys2real.files import MAX_TEXT_BYTES, new_folder, read_json, write_json, write_whole


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_behind(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    write_whole(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_whole(tmp_path / "file", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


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
        assert isinstance(read_json(path, "Mend it."), dict)
    except InputError as error:
        assert str(error).endswith("Mend it.")
