"""A machine with a GPU, on which gsplat cannot compile. The device's name is all that these tests need of one."""

import pytest

from phys2real.core.errors import InputError
from phys2real.scanning import rasteriser, reconstruction, toolchain
from phys2real.scanning.options import ScanOptions
from phys2real.scanning.stages import Stages


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Leave only these on the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "nowhere"))
    monkeypatch.delenv("CXX", raising=False)
    return lambda *names: [(tmp_path / name).touch(0o755) for name in names]


def test_ninja_is_found_in_an_environment_that_was_not_activated(programs):
    programs("c++")
    assert toolchain.missing_programs() == ["nvcc"]


def test_a_compilation_that_fails_leaves_the_splat_to_the_cpu(programs, monkeypatch, capsys):
    def fails(*arguments, **options):
        raise RuntimeError("Error building extension 'gsplat_cuda'")

    programs("c++", "nvcc")
    monkeypatch.setattr("gsplat.rasterization", fails)
    assert rasteriser.splat_device("meta") == "cpu"
    assert "Error building extension" in capsys.readouterr().err


def test_it_is_said_before_the_first_stage(programs, tmp_path, capsys):
    with pytest.raises(InputError, match="too few photos"):
        reconstruction.reconstruct(tmp_path, "digest", ScanOptions(), "cuda:0", Stages(tmp_path, print), print)
    assert "fitted on the CPU, more coarsely, as gsplat needs nvcc and c++" in capsys.readouterr().err
