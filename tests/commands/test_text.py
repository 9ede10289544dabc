"""What people type, and what their files and folders are called."""

import io
import os
import shutil
from pathlib import Path

import pytest
import trimesh

from phys2real import Controller
from phys2real.commands.main import main
from phys2real.commands.output import print_table
from phys2real.commands.parsing import parse
from phys2real.core.terminal import console
from phys2real.runs.run import Run

LATIN_1 = os.fsdecode(b"pi\xe8ce")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_repeated_option_is_warned_of(capsys):
    command = parse(["deploy", "tblock", "--robot", "sim", "--goal", "0.5", "0", "0", "--goal", "0.6", "0", "-1"])
    assert command.goal == (0.6, 0, -1) and "--goal is given 2 times" in capsys.readouterr().err


def test_control_characters_never_reach_the_terminal(capfd):
    name = "\x1b]0;mine\x07\x9b2J"
    print_table(console(table := io.StringIO()), ["Trial"], [[name]])
    assert main(["identify", "tblock", f"{name}.csv"]) == 2
    for printed in (table.getvalue(), capfd.readouterr().err):
        assert "mine" in printed and printed.replace("\n", "").isprintable()


def test_an_object_may_be_in_a_folder_whose_name_is_not_utf_8(capfd):
    trimesh.creation.box((0.05, 0.08, 0.03)).export("box.stl")
    assert main(["import", "box.stl", "--mass", "0.1", "--out", LATIN_1]) == 0, capfd.readouterr().err
    options = ["--methods", "dr", "--episodes", "1", "--seconds", "1", "--out", f"{LATIN_1}-results"]
    assert main(["eval", "any", "--object", LATIN_1, *options]) == 0, capfd.readouterr().err


def test_a_run_may_be_moved_to_such_a_folder_and_training_into_one_is_refused_at_once(capfd):
    assert main(["train", "tblock", "--out", LATIN_1]) == 2
    assert "not UTF-8" in capfd.readouterr().err and not any(Path().iterdir())
    shutil.copytree(Run.open("tblock").folder, LATIN_1)
    assert Controller.load(LATIN_1, method="dr").period == 0.4
