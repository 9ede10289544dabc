"""`scripts/check_gpu`, with parts that stand for what a GPU may do to a process."""

import io
import subprocess
from pathlib import Path

import pytest
from benchmarks.gpu import check

from phys2real.core.errors import InputError, Phys2RealError

PARTS = """
    import os, signal, time
    from pathlib import Path
    from benchmarks.gpu.finding import require

    def crashes(device):
        print("last words, from", Path.home() / "project")
        os.kill(os.getpid(), signal.SIGSEGV)
    def is_wrong(device): require(False, "it differs", {"gap": 0.123456})
    def hangs(device): time.sleep(600)
"""


@pytest.mark.slow
def test_it_carries_on_past_a_crash_a_fault_and_a_hang_and_reports_each(own_module, tmp_path, monkeypatch):
    own_module("faulty", PARTS)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-secret")
    limits = {"crashes": 60, "hangs": 0.2, "is_wrong": 60}
    monkeypatch.setattr(check, "PARTS", {name: check.Part(f"faulty:{name}", limit) for name, limit in limits.items()})
    Path("gpu-report.md").write_text("mine")
    with pytest.raises(Phys2RealError, match=r"Failed: crashes, hangs, is_wrong\. Attach gpu-report-2\.md"):
        check.CheckGpu(device="cpu").run(io.StringIO())

    report = Path("gpu-report-2.md").read_text()
    expected = "last words, from ~/project", "Segmentation fault", "had not ended after 1 s", "gap: 0.1235", "torch 2."
    assert [text for text in expected if text not in report] == []
    assert "sk-secret" not in report
    assert Path("gpu-report.md").read_text() == "mine"


def test_a_part_that_is_stopped_by_hand_is_named_as_such(tmp_path, monkeypatch):
    def ctrl_c(process, timeout=None):
        if timeout and "benchmarks.gpu.part" in process.args:
            raise KeyboardInterrupt
        return wait(process, timeout)

    wait = subprocess.Popen.wait
    monkeypatch.setattr(subprocess.Popen, "wait", ctrl_c)
    command = check.CheckGpu(planar=True, out=tmp_path / "report.md", device="cpu")
    with pytest.raises(Phys2RealError, match="Stopped in the part parity"):
        command.run(io.StringIO())
    assert "stopped by hand |\n| graphs | skipped" in command.out.read_text()


def test_without_a_gpu_the_report_says_why_and_a_taken_name_is_refused(tmp_path):
    command = check.CheckGpu(out=tmp_path / "report.md")
    with pytest.raises(Phys2RealError, match="add --device cpu"):
        command.run(io.StringIO())
    assert "| CUDA | FAILED |" in command.out.read_text()
    with pytest.raises(InputError, match="--out"):
        command.run(io.StringIO())


def test_the_planar_parts_cannot_outlast_eight_minutes():
    assert sum(part.seconds for part in check.PARTS.values() if part.is_planar) < 8 * 60


@pytest.mark.slow
def test_the_planar_parts_train_without_isaac_lab_or_usd(program, checkout, tiny, tmp_path):
    script = f"""
import sys
sys.path.append({str(checkout / "scripts")!r})
sys.modules.update(dict.fromkeys(["isaaclab", "newton", "mujoco", "pxr", "trimesh", "open3d", "phys2real_tasks"]))
from benchmarks.gpu import agreement, check, throughput
from phys2real.commands.main import main
sys.exit(main(sys.argv[1:]))
"""
    program("python", "-c", script, "train", "tblock", *tiny, cwd=tmp_path)
    assert (tmp_path / "runs/tblock/report.html").is_file()
