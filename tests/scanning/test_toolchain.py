"""A machine with a GPU, on which gsplat cannot compile. The device's name is all that these tests need of one."""

import pytest

from phys2real.scanning import rasteriser, reconstruction, toolchain
from phys2real.scanning.options import Options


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
    def fails(device):
        raise RuntimeError("Error building extension 'gsplat_cuda'")

    programs("c++", "nvcc")
    monkeypatch.setattr(rasteriser, "_draw_one_gaussian", fails)
    assert rasteriser.splat_device("cuda:0") == "cpu"
    assert "Error building extension" in capsys.readouterr().err


def test_it_is_said_before_the_first_stage(programs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reconstruction, "_frames", lambda *_: pytest.fail("reached the first stage"))
    with pytest.raises(pytest.fail.Exception, match="first stage"):
        reconstruction.reconstruct(tmp_path, "digest", Options(), "cuda:0", None, None)
    assert "fitted on the CPU, more coarsely, as gsplat needs nvcc and c++" in capsys.readouterr().err
