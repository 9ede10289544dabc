"""What is said of a GPU that cannot be used. A script stands in for nvidia-smi."""

import json
import os
import subprocess

import pytest

from phys2real import InputError
from phys2real.commands.main import main
from phys2real.sim import devices
from phys2real.sim.devices import choose_device, driver_version


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def with_gpu(line):
        program = tmp_path / "nvidia-smi"
        program.write_text(f'#!/bin/sh\ncase $1 in *name*) echo "{line}";; *) echo "{line.split(",")[0]}";; esac')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.setattr(devices, "driver_version", driver_version)

    return with_gpu


def test_an_old_driver_is_named_by_auto_by_cuda_and_by_doctor(machine, capfd):
    machine("535.216.01, 8.9, NVIDIA L4")
    assert choose_device("auto") == "cpu"
    assert "the NVIDIA driver is 535.216.01" in capfd.readouterr().err
    with pytest.raises(InputError, match=r"535\.216\.01.* needs 580"):
        choose_device("cuda")
    assert main(["doctor", "--json"]) == 0
    (row,) = (row for row in json.loads(capfd.readouterr().out)["checks"] if row["name"] == "CUDA")
    assert "needs 580" in row["detail"]


def test_a_gpu_for_which_torch_has_no_kernels_is_not_used(monkeypatch, capfd):
    found = {"is_available": True, "device_count": 1, "get_device_capability": (7, 0), "get_device_name": "Tesla V100"}
    for name, value in found.items():
        monkeypatch.setattr(f"torch.cuda.{name}", lambda *_, value=value: value)
    assert choose_device("auto") == "cpu"
    assert "Tesla V100 has compute capability 7.0" in capfd.readouterr().err


def test_a_machine_without_a_gpu_gets_no_warning(monkeypatch, capfd):
    monkeypatch.setenv("PATH", "")
    assert (choose_device("auto"), capfd.readouterr().err) == ("cpu", "")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("580.65.06, 7.5, Tesla T4", ""),
        ("590.1, 12.0, NVIDIA RTX PRO 6000", ""),
        ("535.216.01, 8.9, NVIDIA L4", "the NVIDIA driver is 535.216.01"),
        ("580.65.06, 7.0, Tesla V100-SXM2", "the Tesla V100-SXM2 has compute capability 7.0"),
    ],
)
def test_a_cloud_machines_set_up_fails_before_it_installs(machine, checkout, line, complaint):
    machine(line)
    done = subprocess.run([checkout / "docker/require_gpu.sh"], capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == ((1, 1) if complaint else (0, 0))
    assert complaint in done.stderr
