"""`scripts/check_gpu` as a program, with parts that fail in the ways that a GPU makes a process fail."""

import os
import signal
import subprocess
import sys

import pytest

FAULTS = """
import os, signal, sys
from pathlib import Path

if "parity" in sys.orig_argv and "benchmarks.gpu.parts" in sys.orig_argv:
    print("last words, from", Path.home() / "project", flush=True)
    os.kill(os.getpid(), signal.SIGSEGV)
if "graphs" in sys.orig_argv and "benchmarks.gpu.parts" in sys.orig_argv:
    if os.path.exists("has-started"):
        Path("has-started").write_text("yes")
    signal.pause()
if "pytest" in sys.orig_argv:
    print("1 failed", flush=True)
    os._exit(1)
"""
"""Run at the start of every Python: the part `parity` crashes, `graphs` hangs, and `tests` finds a fault."""

CHECK_GPU = [sys.executable, "-m", "benchmarks.gpu.check"]
"""What the script runs once it has set up its environment."""


@pytest.fixture(autouse=True)
def faulty_machine(checkout, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    for folder in (checkout / "scripts", tmp_path):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def check_gpu(*options):
    return subprocess.run([*CHECK_GPU, *options], capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_it_carries_on_past_a_crash_a_hang_and_a_fault_and_reports_each(monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-secret")
    (tmp_path / "gpu-report.md").write_text("mine")
    done = check_gpu("--device", "cpu", "--parts", "parity", "graphs", "tests", "--patience", "0.04")
    assert done.returncode == 1
    assert "Failed: parity, graphs, tests. Attach gpu-report-2.md" in done.stderr

    report = (tmp_path / "gpu-report-2.md").read_text()
    expected = (
        "last words, from ~/project",
        "Segmentation fault",
        "not ended after 3 s",
        'summary: "1 failed"',
        "torch 2",
    )
    assert [text for text in expected if text not in report] == []
    assert "sk-secret" not in report
    assert (tmp_path / "gpu-report.md").read_text() == "mine"


def test_ctrl_c_ends_the_check_and_the_report_names_the_part(tmp_path):
    os.mkfifo(tmp_path / "has-started")
    with subprocess.Popen(
        [*CHECK_GPU, "--device", "cpu", "--parts", "graphs", "sizes"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    ) as check:
        (tmp_path / "has-started").read_text()
        check.send_signal(signal.SIGINT)
        assert "Stopped in the part graphs" in check.communicate()[1]
    assert "stopped by hand |\n| sizes | skipped" in (tmp_path / "gpu-report.md").read_text()


def test_without_a_gpu_the_report_says_why(tmp_path):
    done = check_gpu()
    assert done.returncode == 1
    assert "add --device cpu" in done.stderr
    assert "| CUDA | FAILED |" in (tmp_path / "gpu-report.md").read_text()


@pytest.mark.parametrize(
    ("options", "remedy"),
    [(["--out", "sitecustomize.py"], "--out"), (["--parts", "all"], "Choose from"), (["--patience", "0"], "above 0")],
)
def test_bad_options_are_refused(options, remedy):
    done = check_gpu(*options)
    assert done.returncode == 2
    assert remedy in done.stderr


WITHOUT_ISAAC_LAB = """
import sys
sys.modules.update(dict.fromkeys(["isaaclab", "newton", "mujoco", "pxr", "trimesh", "open3d", "phys2real_tasks"]))
"""


@pytest.mark.parametrize("parts", [["parity"], pytest.param(["graphs", "sizes", "train"], marks=pytest.mark.long)])
@pytest.mark.slow
def test_the_planar_parts_pass_without_isaac_lab_or_usd(parts, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_ISAAC_LAB)
    done = check_gpu("--planar", "--device", "cpu", "--parts", *parts)
    report = (tmp_path / "gpu-report.md").read_text()
    assert done.returncode == 0, report
    assert all(f"| {part} | passed |" in report for part in parts)
