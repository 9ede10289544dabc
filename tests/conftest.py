import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from phys2real.control.run import SHIPPED_RUNS
from phys2real.objects.model import load_object

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Isaac Lab's tests take longest, so they start first and the rest run beside them."""
    items.sort(key=lambda item: item.get_closest_marker("isaaclab") is None)


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session", params=["tblock", "hammer"])
def obj(request):
    return load_object(request.param)


@pytest.fixture(scope="session")
def tblock():
    return load_object("tblock")


@pytest.fixture
def run_copy(tmp_path):
    """The shipped T-block run, moved elsewhere, for a test to damage."""
    return Path(shutil.copytree(SHIPPED_RUNS / "tblock", tmp_path / "moved run"))


@pytest.fixture(scope="session")
def tiny():
    """Options that take `train` through every phase in seconds."""
    iterations = ["--teacher-iterations", "2", "--noise-iterations", "1", "--student-iterations", "1"]
    return [*iterations, "--num-envs", "16", "--episodes", "2", "--window", "4", "--no-verify"]


@pytest.fixture(scope="session")
def program():
    """Run one of the environment's programs in its own process, and return what it printed."""

    def run(name, *args, cwd, status=0):
        command = [Path(sys.executable).with_name(name), *map(str, args)]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1500, check=False)
        assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
        return done

    return run
