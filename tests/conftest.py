import csv
import functools
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from phys2real.control.scenarios import choose_scenarios
from phys2real.core.episode import MAX_OBJECTS
from phys2real.core.logs.objects import object_columns
from phys2real.core.logs.writing import COLUMNS
from phys2real.evaluation.trials import run_trials, standard_trials
from phys2real.objects.model import load_object
from phys2real.runs.run import SHIPPED_RUNS, ConfiguredRun
from phys2real.task.settings import TaskSettings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

RELEASED_COLUMNS = tuple(name for name in COLUMNS if name not in ("force_x", "force_y", "confidence", "pusher_height"))
YCB = {
    "hammer": ("hammer/textured.obj", 0.665, None),
    "hammer_mm": ("hammer_mm.stl", 0.665, "mm"),
    "drill": ("power_drill/textured.obj", 0.895, None),
    "wrench": ("adjustable_wrench_inch.stl", 0.252, "in"),
    "banana": ("banana_cm.ply", 0.066, "cm"),
    "sugar_box": ("sugar_box/004_sugar_box_textured.gltf", 0.514, None),
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Start the slowest files first: the whole scans, and test_franka.py, which compiles Isaac Lab's kernels.

    Isaac Lab's other tests come last, or a second worker would compile the same kernels at the same time.
    """
    for item in items:
        if item.get_closest_marker("isaaclab"):
            item.add_marker(pytest.mark.slow)
    first = {"test_franka.py": -2, "test_scan.py": -1}
    items.sort(key=lambda item: first.get(item.path.name, item.get_closest_marker("isaaclab") is not None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only tests that are marked `cuda` see a GPU. With one, `auto` would give the others another plan and budget."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available() and not item.get_closest_marker("cuda"):
            torch.cuda.init()  # the driver reads the variable once, and later tests need the GPU
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr("torch.cuda.is_available", lambda: False)
            patch.setattr("phys2real.sim.devices.driver_version", lambda: None)
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA")
    if item.get_closest_marker("long") and not os.environ.get("PHYS2REAL_LONG_TESTS"):
        pytest.skip("it takes minutes; set PHYS2REAL_LONG_TESTS=1")


@pytest.fixture(autouse=True)
def scheduling_is_left_alone():
    """libfranka makes the thread that connects real-time. Later tests would inherit that, and starve the machine."""
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    yield
    if os.sched_getscheduler(0) != policy:
        os.sched_setscheduler(0, policy, parameters)
        pytest.fail("The test changed its thread's scheduling. Connect to an arm from a thread of its own.")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def released(checkout):
    """The files that were written with format 1."""
    return checkout / "tests/released/format-1"


@pytest.fixture(scope="session")
def real_data(checkout):
    folder = Path(os.environ.get("PHYS2REAL_DATA", checkout.parent / "shared/data"))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent; see docs/development.md")
    return folder


@pytest.fixture(scope="session")
def ycb(real_data, tmp_path_factory):
    """The folder that a YCB scan imports to, by name. Each is imported when it is first asked for."""
    from phys2real.objects.importing.pipeline import import_mesh  # the tests of CUDA run without Open3D

    @functools.cache
    def imported(name):
        file, mass, units = YCB[name]
        folder = tmp_path_factory.mktemp(name)
        return folder, import_mesh(real_data / "meshes" / file, folder, name, mass, units=units)

    return imported


@pytest.fixture(scope="session", params=["tblock", "hammer"])
def obj(request):
    return load_object(request.param)


@pytest.fixture(scope="session")
def tblock():
    return load_object("tblock")


@pytest.fixture(scope="session")
def simulate():
    """Planar episodes of a method on the scenario `top`, by default with the shipped T-block run and prior."""

    def episodes_of(method, episodes, steps, seed=11, run=None, prior=None):
        run = run or ConfiguredRun.open("tblock")
        scenarios = choose_scenarios(run.obj, ["top"], prior)
        trials = standard_trials(run, scenarios, episodes, seed)
        (batch,) = run_trials(run, scenarios, [method], trials, engine="planar", steps=steps, seed=seed, device="cpu")
        return batch.episodes

    return episodes_of


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """Write a user's module into an empty current folder, and forget it afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = []

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        names.append(name)
        importlib.invalidate_caches()

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def run_copy(tmp_path):
    """The shipped T-block run, moved elsewhere, for a test to damage."""
    return Path(shutil.copytree(SHIPPED_RUNS / "tblock", tmp_path / "moved run"))


@pytest.fixture(scope="session")
def tiny():
    """Options that take `train` through every phase in seconds. A later option overrides one of them."""
    iterations = ["--teacher-iterations", "2", "--noise-iterations", "1", "--student-iterations", "1"]
    return [*iterations, "--num-envs", "16", "--episodes", "2", "--window", "4", "--device", "cpu", "--no-verify"]


@pytest.fixture(scope="session")
def program():
    """Run one of the environment's programs in its own process, and return what it printed."""

    def run(name, *args, cwd, status=0):
        command = [Path(sys.executable).with_name(name), *map(str, args)]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1500, check=False)
        assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
        return done

    return run


@pytest.fixture(scope="session")
def cell(tblock):
    """The simulated cell's settings, fitted to the T-block."""
    from phys2real.hardware.compatibility import fit_cell
    from phys2real.hardware.simulated_cell.client import DEFAULT_CELL

    return fit_cell(DEFAULT_CELL, tblock, TaskSettings())


@pytest.fixture(scope="session")
def whole_log():
    """Read a push log as columns, after checking that no row of it is cut short."""

    def read(path):
        text = path.read_text()
        header, *rows = csv.reader(text.splitlines())
        assert text.endswith("\n")
        usual = [name for name in header if name in COLUMNS]
        assert set(RELEASED_COLUMNS) <= set(usual) and usual == [name for name in COLUMNS if name in usual]
        assert set(header) <= {*COLUMNS, *object_columns(MAX_OBJECTS)}
        assert all(len(row) == len(header) and row[-1] == "1" for row in rows)
        columns = {name: [row[index] for row in rows] for index, name in enumerate(header)}
        texts = {name: np.array(columns.pop(name)) for name in header if name == "stop" or name.endswith("_name")}
        return texts | {name: np.array([float(x or "nan") for x in cells]) for name, cells in columns.items()}

    return read


@pytest.fixture
def free_port():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def udp(free_port):
    """A UDP tracker, and a function that sends it bytes or a JSON message."""
    from phys2real.perception.cell_layout import UdpSettings
    from phys2real.perception.trackers.udp import UdpTracker

    tracker = UdpTracker(UdpSettings(port=free_port), ["block"])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.bind(("127.0.0.1", 0))

        def send(raw=None, **message):
            sender.sendto(json.dumps(message).encode() if raw is None else raw, ("127.0.0.1", free_port))

        yield tracker, send
    tracker.close()
