"""What every command does with bad input and with Ctrl-C; and `doctor`."""

import contextlib
import json
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from phys2real.commands import doctor
from phys2real.commands.main import execute, main
from phys2real.core.terminal import Progress


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_eval_takes_a_prior_and_sweeps_it_and_never_overwrites_a_report(capfd):
    Path("prior.json").write_text('{"mean": [0.01, 0.0], "sigma": [0.02, 0.02]}')
    command = ["eval", "tblock", "--prior", "prior.json", "--scenarios", "top", "--methods", "vlm", "--episodes", "2"]
    for number in (1, 2):
        assert main([*command, "--sweep-prior", "0.06", "-0.02", "--json"]) == 0
        printed = json.loads(capfd.readouterr().out)
        assert printed["report"] == f"evals/tblock-{number}/report.html"
    assert [result["com_error"] for result in printed["results"]] == pytest.approx([0.01005, 0.0816], abs=1e-4)


BAD_INPUT = [
    ("train teapot", "Unknown object 'teapot'"),
    ("train tblock --out notes", "already exists and is not a run"),
    ("train tblock --out notes --resume", "already exists and is not a run"),
    ("train tblock --out notes/mine.txt/run", "Cannot create"),
    ("train tblock --out RUN", "Add --resume"),
    ("train hammer --out RUN --resume", "another object"),
    ("train tblock --out RUN --resume --rate 1", "not started with --rate 1"),
    ("train hammer --from tblock", "another outline"),
    ("train tblock --rate 20 --max-step 0.04", "exceed the pusher's"),
    ("train tblock --rate 0", "--rate"),
    ("train tblock --rate nan", "--rate"),
    ("train tblock --teacher-iterations 0", "--teacher-iterations"),
    ("train tblock --seed -1", "--seed"),
    ("train tblock --engine mujoco", "eval --engine mujoco"),
    ("train tblock --verify-episodes 0", "--verify-episodes must be from 1"),
    ("eval tblock --suite --sweep-prior 0.01", "takes no --sweep-prior"),
    ("train tblock --device cuda", "CUDA was asked for"),
    ("train tblock --no-verfy", "--no-verify"),
    ("train", "OBJECT"),
    ("trian tblock", "train"),
    ("eval tblock --device cuda", "CUDA was asked for"),
    ("eval notes", "is not a run"),
    ("eval tblock --out notes", "already exists"),
    ("eval tblock --methods fuzed", "fused"),
    ("eval tblock hammer", "another object"),
    ("eval tblock RUN --sweep", "take one run"),
    ("eval --episodes 2", "Give 1 to"),
    ("eval tblock --episode 2", "2. Perhaps you meant"),
    ("eval tblock --task notes/mine.txt", "as TOML"),
    ("eval LOG", "phys2real export"),
    ("deploy LOG --robot sim", "phys2real export"),
    ("deploy tblock --robot sim --method fuzed", "fused"),
    ("deploy tblock --robot sim --task absent.toml", "Cannot read absent.toml"),
    ("train tblock --task absent.toml", "Cannot read absent.toml"),
    ("train tblock --cell absent.toml", "no cell file"),
    ("train tblock --from LOG", "phys2real export"),
    ("export notes --out new", "not a log of `isaaclab train`"),
    ("export LOG --out new", "holds no checkpoint"),
    ("export LOG --out notes", "already exists"),
    ("eval tblock --episodes 0", "--episodes"),
    ("eval tblock --episodes 1000000000", "Lower --episodes"),
    ("eval tblock --seconds nan", "--seconds"),
    ("eval tblock --scenarios side", "top, bottom, random"),
    ("eval tblock --prior absent.json", "Cannot read absent.json"),
    ("eval tblock --prior zero.json", "sigma must be above zero"),
    ("eval tblock --sweep-prior 6", "in metres"),
]


@pytest.mark.parametrize(("command", "cause"), BAD_INPUT)
def test_bad_input_gets_one_line_and_loses_nothing(capfd, monkeypatch, released, run_copy, command, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    Path("zero.json").write_text('{"mean": [0, 0], "sigma": [0, 0.01]}')
    before = contents(".")

    folders = {"RUN": str(run_copy), "LOG": str(released / "isaaclab-log")}
    assert main([folders.get(word, word) for word in command.split()]) == 2
    printed = capfd.readouterr()
    (line,) = printed.err.splitlines()
    assert cause in line
    assert not printed.out
    assert contents(".") == before


def test_a_damaged_asset_is_reported_before_isaac_lab_starts(capfd, run_copy):
    (run_copy / "object/object.usda").write_text("#usda 1.0\ndef Xform")
    assert main(["eval", str(run_copy), "--engine", "isaaclab"]) == 2
    assert "object.usda is missing or damaged" in capfd.readouterr().err


def test_doctor_reports_this_install_and_how_to_mend_a_broken_one(capfd, monkeypatch):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["ok"], report["cuda"]) == (True, torch.cuda.is_available())

    monkeypatch.setitem(doctor.PACKAGES, "lost", "no_such_module")
    monkeypatch.setitem(doctor.SYSTEM_LIBRARIES, "libnone.so.9", "libnone9")
    assert main(["doctor", "--json"]) == 1
    remedies = {check["name"]: check["remedy"] for check in json.loads(capfd.readouterr().out)["checks"]}
    assert "scripts/run" in remedies["lost"]
    assert remedies["libnone.so.9"] == "sudo apt-get install libnone9"


def test_ctrl_c_during_the_slow_imports_gives_no_traceback(program):
    script = """
import sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] in ("numpy", "rich", "tyro"):
        raise KeyboardInterrupt
sys.addaudithook(interrupt)
from phys2real.commands.main import main
print(main(["doctor"]))
"""
    done = program("python", "-c", script, cwd=".")
    assert (done.stdout, done.stderr) == ("1\n", "phys2real: Stopped.\n")


def test_a_ctrl_c_that_lands_in_a_destructor_still_stops_the_command(capfd, monkeypatch):
    class Array:
        def __del__(self):
            raise KeyboardInterrupt

    def work(self, stdout):
        Array()
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:  # work, until the Ctrl-C is sent again
            pass

    monkeypatch.setattr(doctor.DoctorConfig, "main", work)
    assert main(["doctor"]) == 1
    assert capfd.readouterr().err == "phys2real: Stopped.\n"


def test_a_ctrl_c_that_a_library_swallows_still_stops_the_command(capfd):
    def run(stdout):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        with Progress() as progress:
            progress.show("work", 0, 1)

    assert execute(lambda: SimpleNamespace(run=run)) == 1
    assert "Stopped" in capfd.readouterr().err
