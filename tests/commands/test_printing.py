"""What reaches the terminal: results alone on standard output, a user's own prints, and unusual names."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import trimesh

from phys2real import Controller
from phys2real.commands.main import main
from phys2real.commands.output import print_table
from phys2real.core.terminal import console
from phys2real.runs.run import Run
from phys2real.sim.cuda_graphs import Graphed

LATIN_1 = os.fsdecode(b"pi\xe8ce")
TALKATIVE = """
    import pprint
    import warnings

    from phys2real import Method

    print("imported")

    class Talkative:
        def __init__(self, run):
            pass

        def reset(self, scene, prior):
            pprint.pprint({"through": "a library"})
            warnings.warn("a doubt")
            self.prior = prior

        def update(self, frame):
            print("updated")
            return self.prior

    method = Method(estimator=Talkative)
"""
TERM = """
    import os

    def spin(scene, state):
        print(f"term in {os.getpid()}")
        return state.truth.pose[:, 2].abs()
"""
EVAL = ["eval", "tblock", "--scenarios", "top", "--episodes", "1", "--seconds", "2", "--json"]


def assert_is_heard(printed):
    assert "summary" in json.loads(printed.out)
    assert all(text in printed.err for text in ("imported\n", "{'through': 'a library'}\n", "UserWarning: a doubt"))
    assert printed.err.count("updated\n") >= 3


def test_a_methods_prints_are_seen_in_eval_and_a_librarys_are_not(capfd, monkeypatch, own_module):
    own_module("talkative", TALKATIVE)
    library = {"__name__": "library"}
    source = "import warnings\ndef start():\n    print('banner')\n    warnings.warn('banner')"
    exec(compile(source, str(Path(sys.prefix, "library.py")), "exec"), library)
    monkeypatch.setattr("phys2real.commands.evaluate.start_warp_quietly", library["start"])

    assert main([*EVAL, "--methods", "talkative:method"]) == 0
    printed = capfd.readouterr()
    assert_is_heard(printed)
    assert "banner" not in printed.err


def test_a_method_in_an_installed_package_is_heard_too(capfd, monkeypatch, own_module):
    Path("site-packages").mkdir()
    own_module("site-packages/installed_method", TALKATIVE)
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    assert main([*EVAL, "--methods", "installed_method:method"]) == 0
    assert_is_heard(capfd.readouterr())


@pytest.mark.slow
def test_a_methods_prints_are_seen_in_deploy(capfd, own_module):
    own_module("talkative", TALKATIVE)
    assert (
        main(["deploy", "tblock", "--robot", "sim", "--method", "talkative:method", "--seconds", "1.3", "--json"]) == 0
    )
    assert_is_heard(capfd.readouterr())


def test_a_function_that_prints_is_not_replaced_by_its_silent_replay(capsys):
    def double(values):
        print("called")
        return 2 * values

    recorded = Graphed(double, "a talkative step", "cpu")
    assert [recorded(torch.tensor(float(n))).item() for n in range(12)] == list(range(0, 24, 2))
    printed = capsys.readouterr()
    assert printed.out.count("called") == 12 and "a talkative step eagerly" in printed.err


@pytest.mark.long
def test_a_terms_prints_are_seen_at_every_step_of_train_also_from_its_second_process(
    capfd, monkeypatch, own_module, tiny
):
    own_module("terms", TERM)
    Path("task.toml").write_text('[rewards]\n"terms:spin" = -0.1')
    monkeypatch.setattr("phys2real.learning.pipeline.is_worthwhile", lambda *_: True)
    assert main(["train", "tblock", "--task", "task.toml", "--json", *tiny, "--teacher-iterations", "4"]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["summary"].startswith("The method filter succeeded in ")
    processes = re.findall(r"term in (\d+)", printed.err)
    assert len(set(processes)) == 2 and min(map(processes.count, set(processes))) >= 4 * 6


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
